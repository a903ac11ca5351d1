//! How the recorder reads what is at a path before it changes.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, readlinkat};
use sys::fs::{self, Stat};

/// Something that is at a path now.
pub trait Existing {
    fn stat(&self) -> &Stat;
    /// For a regular file.
    fn open(&self) -> nix::Result<File>;
    /// For a symlink.
    fn link_target(&self) -> nix::Result<OsString>;
}

/// An `O_PATH` handle with its `stat`.
impl Existing for (OwnedFd, Stat) {
    fn stat(&self) -> &Stat {
        &self.1
    }

    fn open(&self) -> nix::Result<File> {
        fs::open_own(&self.0, &self.1)
    }

    fn link_target(&self) -> nix::Result<OsString> {
        readlinkat(&self.0, "")
    }
}

/// A file with the size and times that it has now. The caller looked before it had the lock, and a writer of the
/// session's may have finished since. With the old size, that writer's last bytes would seem to be removed from outside.
pub(super) struct Current<'a> {
    existing: &'a dyn Existing,
    stat: Stat,
}

impl<'a> Current<'a> {
    pub fn of(existing: &'a dyn Existing, path: &Path) -> Self {
        let old: Stat = *existing.stat();
        let now: Option<Stat> = old.is_file().then(|| fs::stat_at(AT_FDCWD, path).ok()).flatten();
        let now: Stat = now.filter(|now| now.id == old.id).unwrap_or(old);
        Self { existing, stat: Stat { size: now.size, modified: now.modified, changed: now.changed, ..old } }
    }
}

impl Existing for Current<'_> {
    fn stat(&self) -> &Stat {
        &self.stat
    }

    fn open(&self) -> nix::Result<File> {
        self.existing.open()
    }

    fn link_target(&self) -> nix::Result<OsString> {
        self.existing.link_target()
    }
}
