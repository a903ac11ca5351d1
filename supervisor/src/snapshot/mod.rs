//! The old state of what a session changes, and the way back to it.

mod journal;
mod rebuildable;
mod recorder;
mod tree;
pub mod undo;

use std::fmt;
use std::path::{Path, PathBuf};

pub use journal::Image;
use journal::Journal;
pub use rebuildable::{Coverage, Rebuildable};
pub use recorder::{INLINE_SIZE, Recorder};
use tree::{Print, Tree};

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

/// Notes how the session left each path, so that undo can tell a later change. Returns the changes, sorted.
pub fn finish(folder: &Path) -> anyhow::Result<Vec<Change>> {
    let journal = Journal::read(folder)?;
    let (mut tree, mut changes, mut left) = (Tree::default(), Vec::new(), Vec::new());
    for (path, image) in &journal.saved {
        let print = tree.print(path)?;
        if !tree.is_as_saved(path, &print, image, &journal)? {
            let kind = match (image, &print) {
                (Image::Absent { .. }, _) => Kind::Created,
                (_, Print::Absent) => Kind::Deleted,
                _ => Kind::Modified,
            };
            changes.push(Change { path: path.clone(), kind });
        }
        left.push((path.clone(), print));
    }
    if changes.is_empty() { journal.discard() } else { journal::write_left(folder, left) }?;
    Ok(changes)
}
