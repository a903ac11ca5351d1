//! Takes back a session's changes, and nobody else's.

mod database;
mod git_directory;
mod groups;
mod moved;
mod plan;
mod restore;

use std::fmt;
use std::path::PathBuf;

pub use plan::Plan;
pub use restore::Saving;

pub use super::merge::Conflict;

/// What undo does at one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Remove,
    Restore,
    /// The session's lines go, and those of someone else stay.
    Merge,
}

/// A path at which a change of the session's stays.
#[derive(Debug, PartialEq, Eq)]
pub struct Kept {
    pub path: PathBuf,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Conflict(Conflict),
    /// The session deleted a file that someone else had changed too. That version is brought back.
    PartlyRestored,
    /// Someone else has renamed the file to this path.
    MovedTo(String),
    /// The session made it, and someone else has taken it away, perhaps to another path.
    Gone,
    OpenForWriting,
    /// A directory that would go holds something that is not the session's.
    HoldsMore,
    NoDirectory,
    /// Why its old state cannot be had.
    Lost(String),
    /// Someone else has changed this other file of the same database.
    DatabaseChanged(String),
    /// It goes back together with this path or not at all, and this path is kept.
    TiedTo(String),
}

impl Reason {
    /// Whether `--force` would put the path back.
    pub fn yields_to_force(&self) -> bool {
        matches!(self, Self::Conflict(_) | Self::PartlyRestored)
    }
}

impl fmt::Display for Reason {
    /// It follows the name of the path.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Conflict(Conflict::Unattributed) => {
                "since someone else may have written it too, and their changes cannot be told from the session's"
            }
            Self::Conflict(Conflict::Lines(_)) => "whose same lines were changed outside the session",
            Self::Conflict(Conflict::Removed) => "which was removed or moved outside the session",
            Self::Conflict(Conflict::Whole) => "which was changed outside the session",
            Self::PartlyRestored => {
                "by bringing it back as someone else last left it before the session deleted or replaced it"
            }
            Self::Gone => "wherever it is now; the session made it, and it was moved or removed outside the session",
            Self::OpenForWriting => "which a running process has open for writing; stop that, and undo again",
            Self::HoldsMore => "which holds files that are not the session's",
            Self::NoDirectory => "whose directory was removed or replaced outside the session",
            Self::MovedTo(new) => return write!(formatter, "which was moved to {new} outside the session"),
            Self::Lost(why) => return write!(formatter, "since {why}"),
            Self::DatabaseChanged(other) => {
                return write!(
                    formatter,
                    "since {other}, a part of the same database, was changed outside the session"
                );
            }
            Self::TiedTo(other) => return write!(formatter, "which goes back only together with {other}"),
        })
    }
}
