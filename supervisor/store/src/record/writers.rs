//! Counts who has opened and closed the files that the session is writing.
//!
//! The broker makes every open of the session's, and inotify tells of every close, whoever's. So the session has
//! finished with a file when the two counts meet, and one close more means that someone else wrote it as well.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::logging::LogError;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use sys::fs::{self, Stat};

use super::large::LargeCopy;
use super::remnant::Remnant;
use super::removed::Removed;
use crate::state::FileState;

/// Watches count against a limit that the user's editor shares.
const MAX_DIRECTORIES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub u32);

/// A path whose change waits for its `Close` line.
pub struct Name {
    pub path: PathBuf,
    /// What the file was when it was opened, if it may turn out to be unchanged.
    pub before: Option<Before>,
}

pub struct Before {
    pub file: FileState,
    /// The content was saved for this open alone.
    pub is_new: bool,
    pub copy: Option<Arc<LargeCopy>>,
    /// The path had no event before.
    pub is_first: bool,
}

/// When inotify saw a file being written. It does not see writes through a mapping.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    /// The session had the file open, so they may be its own.
    pub while_open: bool,
    pub while_closed: bool,
}

/// One file that the session has opened for writing.
pub struct Written {
    descriptor: Option<WatchDescriptor>,
    pub inode: u64,
    pub names: SmallVec<[Name; 1]>,
    pub opens: u32,
    pub closes: u32,
    /// Someone else may have written it too.
    pub is_shared: bool,
    /// Anyone has opened it since the watch began, for reading or writing.
    pub was_opened: bool,
    /// The session is removing it while it is open, and a writer that has not closed it yet shows in no count.
    pub is_in_doubt: bool,
    pub remnant: Remnant,
    /// The mode that it would have if only the session had set it.
    pub mode: Option<u16>,
    /// Only for a file that someone else had open for writing before the session did.
    pub writes: Option<Writes>,
    /// How often it has been dealt with. What was read with the lock released holds only if this is the same.
    pub uses: u32,
    /// It is not looked at before this time.
    pub due: Instant,
    /// Since when it has had a writer although all of the session's seemed closed.
    pub busy_since: Option<Instant>,
    /// It was left alone for a while after it was first found closed.
    pub has_rested: bool,
}

impl Written {
    pub fn seems_closed(&self) -> bool {
        self.closes >= self.opens || self.descriptor.is_none()
    }

    pub fn count_open(&mut self) {
        self.opens += 1;
        self.uses = self.uses.wrapping_add(1);
        self.has_rested = false;
        self.busy_since = None;
    }

    /// The session's own share of the mode that the file has `now`. The kernel takes set-id bits away on a write.
    pub fn own_mode(&self, now: u16) -> u16 {
        const SET_ID: u16 = 0o6000;
        self.mode.map_or(now, |own| own & (now | !SET_ID))
    }

    pub fn note_write(&mut self, is_open: bool) {
        if let Some(writes) = &mut self.writes {
            writes.while_open |= is_open;
            writes.while_closed |= !is_open;
        }
    }

    pub fn look_again(&mut self, after: Duration) {
        self.uses = self.uses.wrapping_add(1);
        self.busy_since.get_or_insert_with(Instant::now);
        self.due = Instant::now() + after;
    }

    /// The session is about to remove the file, which has this `stat`.
    pub fn prepare_removal(&mut self, stat: &Stat) {
        self.is_in_doubt = !self.seems_closed() && !self.had_other_writer() && stat.links == 1 && stat.size > 0;
    }

    fn look_for_cut(&mut self) {
        let mut files = self.names.iter().filter_map(|name| fs::stat_at(AT_FDCWD, &name.path).ok());
        self.is_shared |= files.any(|file| file.id.inode == self.inode && self.remnant.is_longer_than(file.size));
    }

    pub fn had_other_writer(&self) -> bool {
        self.is_shared || self.closes > self.opens
    }
}

pub struct Events {
    inotify: nix::Result<Inotify>,
    /// For what the broker has found out while the capturing thread slept.
    bell: EventFd,
}

impl Events {
    /// Sleeps until a file may have been closed.
    pub fn wait(&self, limit: Option<Duration>) {
        let sources = self.inotify.iter().map(AsFd::as_fd).chain([self.bell.as_fd()]);
        let mut fds: SmallVec<[PollFd<'_>; 2]> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout: Option<PollTimeout> = limit.and_then(|limit| limit.try_into().ok());
        // After an error the caller merely looks once too often.
        poll(&mut fds, timeout.unwrap_or(PollTimeout::NONE)).log_error();
        self.bell.read().log_error();
    }
}

#[derive(Default)]
pub struct Writers {
    events: Option<Arc<Events>>,
    pub files: FxHashMap<WatchId, Written>,
    by_descriptor: FxHashMap<WatchDescriptor, WatchId>,
    directories: FxHashMap<PathBuf, WatchDescriptor>,
    removed: FxHashMap<WatchDescriptor, Removed>,
    next_id: u32,
    /// The capturing thread sleeps with no limit.
    pub is_unattended: bool,
    /// Why a file could not be watched.
    failure: Option<Errno>,
}

impl Writers {
    pub fn start(&mut self) -> nix::Result<Arc<Events>> {
        let inotify: nix::Result<Inotify> = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let bell: EventFd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(self.events.insert(Arc::new(Events { inotify, bell })).clone())
    }

    /// Returns what the user should know.
    pub fn stop(&mut self) -> Option<String> {
        self.is_unattended = true;
        self.wake();
        self.failure.map(|error| {
            format!(
                "inotify could not watch some files ({}), so undo cannot tell whose their changes are, and needs \
                 --force for them; raise fs.inotify.max_user_watches and fs.inotify.max_user_instances",
                error.desc()
            )
        })
    }

    pub fn wake(&mut self) {
        if let (true, Some(events)) = (std::mem::take(&mut self.is_unattended), &self.events) {
            // It fails only if the bell has been rung already.
            events.bell.write(1).log_error();
        }
    }

    fn add_watch(&self, path: &Path, flags: AddWatchFlags) -> nix::Result<WatchDescriptor> {
        let inotify: &Inotify = self.events.as_ref().ok_or(Errno::ENOSYS)?.inotify.as_ref().map_err(|error| *error)?;
        let keeps_flags: AddWatchFlags = AddWatchFlags::from_bits_retain(libc::IN_MASK_ADD);
        inotify.add_watch(path, flags | keeps_flags | AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_DONT_FOLLOW)
    }

    fn remove_watch(&self, descriptor: WatchDescriptor) {
        // It has gone by itself if the file has.
        let _ = self.events.as_ref().and_then(|events| events.inotify.as_ref().ok()).map(|it| it.rm_watch(descriptor));
    }

    /// inotify folds an event into an equal one that is last in the queue, which would hide the second of two closes.
    /// With the directory watched too, each close gives two different events, and none is folded.
    fn watch_directory(&mut self, directory: &Path) {
        if self.directories.contains_key(directory) {
            return;
        }
        if self.directories.len() >= MAX_DIRECTORIES + self.files.len() {
            let names = self.files.values().flat_map(|file| &file.names);
            let of_removed = self.removed.values().map(|file| file.directory.as_path());
            let in_use: Vec<&Path> = names.filter_map(|name| name.path.parent()).chain(of_removed).collect();
            let unused: Vec<_> = self.directories.extract_if(|path, _| !in_use.contains(&path.as_path())).collect();
            for (_, descriptor) in unused {
                self.remove_watch(descriptor);
            }
        }
        if let Ok(descriptor) = self.add_watch(directory, AddWatchFlags::IN_ONLYDIR) {
            self.directories.insert(directory.to_owned(), descriptor);
        }
    }

    /// The directory is gone or has moved, and another may take its path.
    pub fn forget_directory(&mut self, directory: &Path) {
        let is_in_use: bool = self.removed.values().any(|file| file.directory == directory);
        if let Some(descriptor) = self.directories.remove(directory).filter(|_| !is_in_use) {
            self.remove_watch(descriptor);
        }
    }

    /// Counts the closes of the file at `path` from now on. Returns its id, and whether it was not watched before.
    pub fn watch(&mut self, path: &Path) -> (WatchId, bool) {
        self.watch_directory(path.parent().unwrap_or(path));
        let watch = || self.add_watch(path, AddWatchFlags::IN_OPEN);
        let watched: nix::Result<WatchDescriptor> = match watch() {
            Err(Errno::EACCES) => fs::open_exact(AT_FDCWD, path, OFlag::O_PATH)
                .and_then(|handle| fs::while_readable(&handle, &fs::stat(&handle)?, watch)),
            watched => watched,
        };
        if let Some(id) = watched.ok().and_then(|descriptor| self.by_descriptor.get(&descriptor)) {
            return (*id, false);
        }
        self.next_id = self.next_id.wrapping_add(1);
        let id = WatchId(self.next_id);
        self.by_descriptor.extend(watched.ok().map(|descriptor| (descriptor, id)));
        self.failure = self.failure.or(watched.err().filter(|error| matches!(error, Errno::ENOSPC | Errno::EMFILE)));
        let file = Written {
            descriptor: watched.ok(),
            inode: 0,
            names: SmallVec::new(),
            opens: 0,
            closes: 0,
            is_shared: watched.is_err(),
            was_opened: false,
            is_in_doubt: false,
            remnant: Remnant::default(),
            mode: None,
            writes: None,
            uses: 0,
            due: Instant::now(),
            busy_since: None,
            has_rested: false,
        };
        self.files.insert(id, file);
        (id, true)
    }

    /// Notes each write from now on. That costs an event a write, so it is only for a file that has another writer.
    pub fn watch_writes(&mut self, id: WatchId, path: &Path) {
        let watched: Option<WatchDescriptor> = self.add_watch(path, AddWatchFlags::IN_MODIFY).ok();
        if let Some(file) = self.files.get_mut(&id).filter(|file| watched.is_some() && file.descriptor == watched) {
            file.writes = Some(Writes::default());
        }
    }

    /// Looks at the file's length after each change from now on.
    pub fn watch_length(&mut self, id: WatchId, path: &Path) {
        let watched: Option<WatchDescriptor> = self.add_watch(path, AddWatchFlags::IN_MODIFY).ok();
        self.files.entry(id).and_modify(|file| file.is_shared |= file.descriptor != watched);
    }

    /// The file has lost its last name, which was `path`. Its closes are counted until it is known who wrote it.
    pub fn follow_removed(&mut self, id: WatchId, path: &Path, handle: Option<File>) {
        let Some(file) = self.files.remove(&id) else { return };
        let Some(descriptor) = file.descriptor else { return };
        self.by_descriptor.remove(&descriptor);
        let own_closes: i64 = i64::from(file.opens) - i64::from(file.closes);
        self.removed.insert(descriptor, Removed::new(id, path, own_closes, handle));
    }

    /// Whether the session has closed a removed file of which it is not known yet whether it had another writer.
    pub fn awaits_removed(&self) -> bool {
        self.removed.values().any(Removed::is_due)
    }

    /// Returns the removed files that have turned out to be the session's alone.
    pub fn take_unshared(&mut self) -> Vec<WatchId> {
        if self.removed.is_empty() {
            return Vec::new();
        }
        // The order matters. Whoever wrote the file has either still got it open, or has closed it before the events are read.
        self.removed.values_mut().for_each(Removed::look_for_writer);
        self.read_events();
        let decided: Vec<_> = self.removed.extract_if(|_, file| file.is_unshared().is_some()).collect();
        decided.iter().for_each(|(descriptor, _)| self.remove_watch(*descriptor));
        decided.iter().filter(|(_, file)| file.is_unshared() == Some(true)).map(|(_, file)| file.id).collect()
    }

    pub fn remove(&mut self, id: WatchId) -> Option<Written> {
        let file: Written = self.files.remove(&id)?;
        if let Some(descriptor) = file.descriptor {
            self.by_descriptor.remove(&descriptor);
            self.remove_watch(descriptor);
        }
        Some(file)
    }

    /// Counts the closes that have happened so far.
    pub fn read_events(&mut self) {
        let Some(events) = self.events.clone() else { return };
        let Ok(inotify) = &events.inotify else { return };
        while let Ok(batch) = inotify.read_events() {
            for event in batch {
                if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                    self.lose_count();
                }
                if let Some(file) = self.removed.get_mut(&event.wd) {
                    file.note(event.mask);
                }
                let Some(file) = self.by_descriptor.get(&event.wd).and_then(|id| self.files.get_mut(id)) else {
                    continue;
                };
                if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                    // The file is gone, and one with the same inode number is not the session's.
                    file.descriptor = None;
                    file.inode = 0;
                    self.by_descriptor.remove(&event.wd);
                } else if event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE) {
                    file.closes += 1;
                } else if event.mask.contains(AddWatchFlags::IN_OPEN) {
                    file.was_opened = true;
                } else if event.mask.contains(AddWatchFlags::IN_MODIFY) {
                    file.note_write(!file.seems_closed());
                    if file.remnant.can_be_refilled() {
                        file.look_for_cut();
                    }
                }
            }
        }
    }

    fn lose_count(&mut self) {
        self.removed.clear();
        for file in self.files.values_mut() {
            file.is_shared = true;
            file.note_write(true);
            file.closes = file.closes.max(file.opens);
        }
    }
}
