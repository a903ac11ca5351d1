//! The old state of what a session changes, and the way back to it. `docs/undo.md` describes the format.

mod archive;
pub mod diff;
mod finish;
mod git_folder;
pub mod journal;
pub mod plan;
mod rebuildable;
mod recorder;
mod restore;
mod space;
pub mod store;
mod tree;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

pub use finish::finish;
pub use journal::Image;
pub use rebuildable::{Coverage, Rebuildable};
pub use recorder::{INLINE_SIZE, LargeCopy, Recorder};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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

/// The agent, or a command that it started. Its first change opens a checkpoint, and so does its first after each
/// command that it starts in turn.
#[derive(Debug, Default)]
pub struct Author {
    pub command: String,
    /// The hash of all of its words, of which `command` may be only the start.
    pub identity: [u8; 32],
    pub program: String,
    pub has_checkpoint: AtomicBool,
    pub has_started_commands: AtomicBool,
    /// A person has let it delete past the limit.
    pub may_delete: AtomicBool,
}

/// The `.git` folder that `path` is, or lies in.
pub fn git_folder_of(path: &Path) -> Option<&Path> {
    let whole = crate::paths::bytes(path);
    let end = bstr::ByteSlice::find(whole, "/.git/")
        .map(|start| start + 5)
        .or(whole.ends_with(b"/.git").then_some(whole.len()))?;
    Some(crate::paths::path(&whole[..end]))
}

pub fn is_git_index(path: &Path) -> bool {
    crate::paths::name(path) == b"index" && git_folder_of(path).is_some()
}
