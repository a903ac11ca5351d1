//! The copy of one large file. It is made with no lock held, and serves every call that waits for it.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use base::files;
use base::logging::LogError;
use parking_lot::Mutex;
use sys::fs;
use sys::fs::Stat;

use super::space::Space;
use crate::cap::Room;
use crate::state::{FileState, Hash, StoreName};

/// A file that someone else keeps writing is never still, so a copy this young is offered even if the file has changed.
const FRESH: Duration = Duration::from_secs(1);
/// A copy whose call has not come back by now is dropped.
const ABANDONED: Duration = Duration::from_secs(60);

/// Dropping it removes the copy, unless a record names that.
pub struct LargeCopy {
    source: Mutex<Option<File>>,
    /// Of the source, when the copy was asked for.
    stat: Stat,
    name: StoreName,
    path: PathBuf,
    space: Arc<Space>,
    result: OnceLock<(io::Result<FileState>, Instant)>,
    is_recorded: AtomicBool,
    /// How many copies before this one were dropped because the file had changed meanwhile.
    pub(super) retries: u8,
}

pub(super) enum Progress {
    Running,
    /// With whether the file is still as it was copied.
    Done(FileState, bool),
    Failed(io::Error),
    Outdated,
}

impl LargeCopy {
    pub(super) fn plan(source: File, stat: Stat, directory: &Path, space: &Arc<Space>, room: Room) -> io::Result<Self> {
        space.take(stat.size, room)?;
        let mut name: StoreName = StoreName::random();
        while directory.join(name.file_name()).exists() {
            name = StoreName::random();
        }
        Ok(Self {
            source: Mutex::new(Some(source)),
            stat,
            name,
            path: directory.join(name.file_name()),
            space: space.clone(),
            result: OnceLock::new(),
            is_recorded: AtomicBool::new(false),
            retries: 0,
        })
    }

    /// Makes the copy in constant memory, or waits for the thread that does.
    pub fn make(&self) {
        // Half a copy may have filled the disk, which the audit trail needs too.
        let discard = |_: &io::Error| std::fs::remove_file(&self.path).log_error();
        self.result.get_or_init(|| (self.copy().inspect_err(discard), Instant::now()));
    }

    fn copy(&self) -> io::Result<FileState> {
        let source: File = self.source.lock().take().ok_or(io::ErrorKind::NotFound)?;
        let mut copy: File = files::private_file(&self.path)?;
        // The broker may be creating a file under the session's umask just now.
        copy.set_permissions(Permissions::from_mode(0o600))?;
        if fs::reflink(&source, &copy).is_err() {
            // Only as much as it had: another program may be appending without end.
            io::copy(&mut source.take(self.stat.size), &mut copy)?;
        }
        copy.sync_data()?;
        let size: u64 = copy.metadata()?.len();
        let hash: Hash = Hash::of_reader(File::open(&self.path)?)?;
        Ok(FileState { size, hash: Some(hash), source: self.name.at(0), ..FileState::of(&self.stat) })
    }

    /// `now` is the file as it is at this moment.
    pub(super) fn progress(&self, now: &Stat) -> Progress {
        let Some((result, finished)) = self.result.get() else { return Progress::Running };
        let is_still: bool = (now.size, now.changed) == (self.stat.size, self.stat.changed);
        match result {
            Ok(file) if is_still || finished.elapsed() < FRESH => Progress::Done(*file, is_still),
            Err(error) if finished.elapsed() < FRESH => {
                Progress::Failed(io::Error::new(error.kind(), error.to_string()))
            }
            _ => Progress::Outdated,
        }
    }

    pub(super) fn result(&self) -> Option<FileState> {
        self.result.get()?.0.as_ref().ok().copied()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.result.get().is_some_and(|(_, finished)| finished.elapsed() > ABANDONED)
    }

    /// A record names the copy, so it stays.
    pub(super) fn keep(&self) {
        self.is_recorded.store(true, Ordering::Relaxed);
    }

    /// Frees the room now, though calls that waited for the copy may still hold this.
    pub(super) fn release(&self) {
        self.keep();
        // What stays is removed at the next collection.
        std::fs::remove_file(&self.path).log_error();
        self.space.give_back(self.stat.size);
    }
}

impl Drop for LargeCopy {
    fn drop(&mut self) {
        if !*self.is_recorded.get_mut() {
            self.release();
        }
    }
}
