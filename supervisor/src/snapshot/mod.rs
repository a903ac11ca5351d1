//! The old state of what a session changes, and the way back to it.

mod finish;
mod journal;
mod rebuildable;
mod recorder;
mod tree;
pub mod undo;

use std::fmt;
use std::path::{Path, PathBuf};

pub use finish::finish;
pub use journal::Image;
pub use rebuildable::{Coverage, Rebuildable};
pub use recorder::{INLINE_SIZE, Recorder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Created,
    Modified,
    Deleted,
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Created => "created",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        })
    }
}

pub struct Change {
    pub path: PathBuf,
    pub kind: Kind,
}

/// The `.git` folder that `path` is, or lies in.
pub fn git_folder_of(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|folder| crate::paths::name(folder) == b".git").last()
}

pub fn may_have_changes(folder: &Path) -> bool {
    folder.join(journal::SAVED).metadata().is_ok_and(|saved| saved.len() > 0)
}

pub fn is_git_index(path: &Path) -> bool {
    crate::paths::name(path) == b"index" && git_folder_of(path).is_some()
}
