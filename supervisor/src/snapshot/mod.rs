//! What a session changed, and the way back. The `store` crate writes what this module reads.
//!
//! [`history`] replays the journal. A path that is not in the state in which the session last left it was changed
//! by someone else, and [`undo`] and [`diff`] both keep such changes apart from the session's.

mod archive;
pub mod checkpoints;
pub mod collect;
mod contents;
pub mod diff;
mod finish;
pub mod history;
pub mod merge;
pub mod undo;
pub mod verify;
mod version1;

pub use finish::{finish, finish_undo};
use store::journal::{Event, Journal, SAVED_V1};

pub trait ReadJournal {
    /// Like [`Journal::read_v2`], for a session of any released version.
    fn read(&self, take: &mut dyn FnMut(Event)) -> anyhow::Result<Vec<String>>;
}

impl ReadJournal for Journal {
    fn read(&self, take: &mut dyn FnMut(Event)) -> anyhow::Result<Vec<String>> {
        if self.directory.join(SAVED_V1).exists() { version1::read(self, take) } else { self.read_v2(take) }
    }
}
