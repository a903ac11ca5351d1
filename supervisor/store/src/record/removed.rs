//! Finds out whether someone else wrote a file that the session removed while it still had it open.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::inotify::AddWatchFlags;
use sys::fs;

use super::capture::UNSEEN_WRITER;
use super::writers::WatchId;

pub struct Removed {
    pub id: WatchId,
    pub directory: PathBuf,
    /// How many more closes the session's own opens explain.
    own_closes: i64,
    /// For a lease, which tells a remaining writer from a reader such as `tail -f`.
    handle: Option<File>,
    /// When the session's last close was seen.
    closed: Option<Instant>,
    has_no_writer: bool,
}

impl Removed {
    pub fn new(id: WatchId, path: &Path, own_closes: i64, handle: Option<File>) -> Self {
        // NFS and FUSE keep a removed file under a hidden name while it is open, which would fail an `rmdir`.
        let handle: Option<File> = handle.filter(|handle| fs::is_local(handle));
        let directory: PathBuf = path.parent().unwrap_or(path).to_owned();
        Self { id, directory, own_closes, handle, closed: (own_closes == 0).then(Instant::now), has_no_writer: false }
    }

    pub fn note(&mut self, event: AddWatchFlags) {
        self.own_closes -= i64::from(event.contains(AddWatchFlags::IN_CLOSE_WRITE));
        self.closed = self.closed.or((self.own_closes <= 0).then(Instant::now));
        // The kernel has freed the file, so everyone has closed it.
        self.has_no_writer |= event.contains(AddWatchFlags::IN_IGNORED);
    }

    /// The kernel sends the event of a close a moment before it stops counting the writer.
    pub fn is_due(&self) -> bool {
        self.closed.is_some_and(|closed| closed.elapsed() < UNSEEN_WRITER)
    }

    pub fn look_for_writer(&mut self) {
        let Some(handle) = self.handle.as_ref().filter(|_| self.closed.is_some()) else { return };
        let has_writer: Option<bool> = fs::has_writer(handle);
        self.has_no_writer |= has_writer == Some(false);
        // The handle keeps the file's blocks in use, and the kernel from freeing it.
        if has_writer != Some(true) || !self.is_due() {
            self.handle = None;
        }
    }

    /// `None` while that cannot be told.
    pub fn is_unshared(&self) -> Option<bool> {
        (self.own_closes < 0 || self.has_no_writer).then_some(self.own_closes == 0)
    }
}
