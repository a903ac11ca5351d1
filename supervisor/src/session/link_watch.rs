//! Watches the directories in which a symlink with a protected name can appear, and lists the new entries that must be
//! searched.
//!
//! The broker reads the events itself, before each verdict on a file. So no thread wakes for the files that a session
//! makes, and no verdict overtakes an event.

use std::mem;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::logging::LogError;
use enforce::link_search::Watcher;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use parking_lot::{Condvar, Mutex};
use policy::files::FilePolicy;
use profile::links;
use rustc_hash::{FxHashMap, FxHashSet};

/// Watches count against a limit that the user's editor and other sessions share. A session takes this part of it.
const SHARE: usize = 16;
/// The least that the kernel sets that limit to by itself.
const LEAST_LIMIT: usize = 8192;

/// The entries that have appeared.
#[derive(Default)]
pub struct News {
    pub entries: FxHashSet<PathBuf>,
    /// One of them may matter to a path that a rule names in full.
    pub has_fixed_path: bool,
    /// The number of the newest.
    pub number: u64,
}

#[derive(Default)]
struct State {
    /// A directory has several names if symlinks lead to it.
    names: FxHashMap<WatchDescriptor, Vec<PathBuf>>,
    news: News,
    searched: u64,
}

pub struct LinkWatch {
    inotify: Inotify,
    max_watches: usize,
    state: Mutex<State>,
    changed: Condvar,
}

impl LinkWatch {
    pub fn new() -> nix::Result<Self> {
        let limit: Option<usize> =
            std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok().and_then(|it| it.trim().parse().ok());
        Ok(Self {
            inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?,
            max_watches: limit.unwrap_or(LEAST_LIMIT) / SHARE,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    /// A directory that gets no watch is left to the repeated search.
    pub fn add(&self, directory: &Path) {
        self.add_to(&mut self.state.lock(), directory);
    }

    fn add_to(&self, state: &mut State, directory: &Path) {
        let flags: AddWatchFlags = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONLYDIR;
        let Ok(watch) = self.inotify.add_watch(directory, flags) else { return };
        // A directory that has a watch may have been renamed, so it gets its new name even at the limit.
        if state.names.len() >= self.max_watches && !state.names.contains_key(&watch) {
            return self.inotify.rm_watch(watch).log_error();
        }
        let names: &mut Vec<PathBuf> = state.names.entry(watch).or_default();
        names.retain(|name| name != directory && name.is_dir());
        names.push(directory.to_owned());
    }

    fn note(&self, state: &mut State, entry: PathBuf, is_fixed: bool) {
        state.news.entries.insert(entry);
        state.news.has_fixed_path |= is_fixed;
        state.news.number += 1;
        self.changed.notify_all();
    }

    fn take_event(&self, state: &mut State, policy: &FilePolicy, event: &InotifyEvent) {
        if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            return self.note(state, policy.workspace.clone(), true);
        }
        if event.mask.contains(AddWatchFlags::IN_IGNORED) {
            state.names.remove(&event.wd);
        }
        let Some((directories, name)) = state.names.get(&event.wd).zip(event.name.as_ref()) else { return };
        let is_directory: bool = event.mask.contains(AddWatchFlags::IN_ISDIR);
        for entry in directories.iter().map(|directory| directory.join(name)).collect::<Vec<PathBuf>>() {
            let is_fixed: bool = links::is_worth_a_search(policy, &entry);
            let is_searched: bool = is_fixed || is_directory && links::is_walked(policy, &entry);
            // The session's own directories are empty still, and need nothing but a watch.
            let mut is_empty = || {
                self.add_to(state, &entry);
                base::files::list(&entry).is_ok_and(|entries| entries.is_empty())
            };
            if is_searched && !(is_directory && is_empty()) {
                self.note(state, entry, is_fixed);
            }
        }
    }

    /// Sleeps until there are entries to search, and takes them.
    pub fn next_news(&self) -> News {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.news.entries.is_empty());
        let empty: News = News { number: state.news.number, ..News::default() };
        mem::replace(&mut state.news, empty)
    }

    pub fn finish(&self, news: &News) {
        self.state.lock().searched = news.number;
        self.changed.notify_all();
    }
}

impl Watcher for LinkWatch {
    fn unsearched(&self, policy: &FilePolicy) -> Option<u64> {
        let mut state = self.state.lock();
        loop {
            match self.inotify.read_events() {
                Ok(events) => events.iter().for_each(|event| self.take_event(&mut state, policy, event)),
                Err(Errno::EAGAIN) => return Some(state.news.number).filter(|number| *number > state.searched),
                Err(Errno::EINTR) => {}
                Err(errno) => enforce::abort(&format!("cannot watch for new symlinks: {}", errno.desc())),
            }
        }
    }

    fn wait_for(&self, number: u64, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.searched < number, timeout);
        state.searched >= number
    }
}
