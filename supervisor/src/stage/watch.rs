//! Uses inotify to find which paths of a tree may have changed, without walking it. When in doubt, it reports the whole
//! tree.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use rustc_hash::FxHashMap;
use sys::fs::{handle_path, is_local};

/// A writer that never pauses must not keep us reading.
const MAX_EVENTS: usize = 1 << 17;

/// The inotify watches on one tree. The default value watches nothing, and so always reports the whole tree.
#[derive(Default)]
pub struct Watch {
    inotify: Option<Inotify>,
    directories: FxHashMap<WatchDescriptor, PathBuf>,
    maybe_changed: BTreeSet<PathBuf>,
}

impl Watch {
    pub fn new() -> Self {
        Self { inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok(), ..Self::default() }
    }

    /// Watches a directory. Call it before the directory is listed, so that no change is missed. A directory that has
    /// moved keeps its watch, under the new path.
    pub fn add(&mut self, path: &Path, directory: &OwnedFd) {
        use AddWatchFlags as On;
        let Some(inotify) = &self.inotify else { return };
        // A write through a shared mapping shows only when the mapping ends, as a close.
        let events = On::IN_MODIFY | On::IN_ATTRIB | On::IN_CLOSE_WRITE | On::IN_MOVE | On::IN_CREATE | On::IN_DELETE;
        // Another machine can change a remote file system without causing an event.
        match inotify.add_watch(&handle_path(directory), events) {
            Ok(watch) if is_local(directory) => _ = self.directories.insert(watch, path.to_owned()),
            // The directory cannot be listed either, and the watch on its parent reports when its mode changes.
            Err(Errno::EACCES) => {}
            _ => self.inotify = None,
        }
    }

    /// Whether inotify is not in use, so that every scan must walk the whole tree.
    pub fn is_disabled(&self) -> bool {
        self.inotify.is_none()
    }

    /// Adds `path` to the result of the next [`Self::take`]. The empty path stands for the whole tree.
    pub fn mark_changed(&mut self, path: &Path) {
        self.maybe_changed.insert(path.to_owned());
    }

    /// The paths at or below which something may have changed since the last call.
    pub fn take(&mut self) -> BTreeSet<PathBuf> {
        let mut count: usize = 0;
        loop {
            let events = match self.inotify.as_ref().filter(|_| count < MAX_EVENTS).map(Inotify::read_events) {
                Some(Ok(events)) => events,
                Some(Err(Errno::EAGAIN)) => break,
                _ => {
                    self.maybe_changed.insert(PathBuf::new());
                    break;
                }
            };
            count += events.len();
            for event in events {
                if event.mask.intersects(AddWatchFlags::IN_Q_OVERFLOW | AddWatchFlags::IN_UNMOUNT) {
                    self.maybe_changed.insert(PathBuf::new());
                } else if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                    self.directories.remove(&event.wd);
                } else if let (Some(directory), Some(name)) = (self.directories.get(&event.wd), event.name) {
                    self.maybe_changed.insert(directory.join(name));
                }
            }
        }
        std::mem::take(&mut self.maybe_changed)
    }
}
