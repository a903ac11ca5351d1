//! Watches the directories in which a symlink with a protected name can appear, and lists the new entries that must be
//! searched. It also tells where a file with such a name has gone.
//!
//! The broker reads the events itself, before each verdict on a file. So no thread wakes for the files that a session
//! makes, and no verdict overtakes an event.

use std::fs::Metadata;
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, SystemTime};

use base::recent::Recent;
use base::text::say;
use base::{files, paths};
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
/// Some file systems keep times to two seconds.
const CLOCK_SLACK: Duration = Duration::from_secs(3);

/// The entries that have appeared.
#[derive(Default)]
pub struct News {
    /// The symlinks and directories that have a protected name, or lie on the way to one.
    pub protected: FxHashSet<PathBuf>,
    /// The other directories of the workspace.
    pub directories: FxHashSet<PathBuf>,
    /// The paths that rules name in full must be searched too.
    pub has_fixed_path: bool,
    /// The number of the newest.
    pub number: u64,
}

/// A device and an inode.
type DirectoryId = (u64, u64);

/// The first name of each renamed file, by its present one.
type Arrived = FxHashMap<PathBuf, PathBuf>;

struct Watched {
    id: DirectoryId,
    /// A directory has several names if symlinks lead to it.
    names: Vec<PathBuf>,
}

#[derive(Default)]
struct State {
    watches: FxHashMap<WatchDescriptor, Watched>,
    ids: FxHashSet<DirectoryId>,
    /// The protected names that files have left, by the number that links the two events of a rename.
    departed: Recent<u32, PathBuf, 56>,
    /// The first name of each renamed secret, by its present one. An editor that saves it there makes a new inode.
    renamed_secrets: Recent<PathBuf, PathBuf, 896>,
    news: News,
    searched: u64,
}

pub struct LinkWatch {
    inotify: Inotify,
    max_watches: usize,
    state: Mutex<State>,
    changed: Condvar,
}

/// Tells the user, once, that a directory is left to the repeated search.
pub fn complain(errno: Errno) {
    static TOLD: Once = Once::new();
    let why: &str = if errno == Errno::ENOSPC { "raise fs.inotify.max_user_watches" } else { errno.desc() };
    TOLD.call_once(|| say(&format!("a symlink that you make may be found late, since inotify cannot be used: {why}")));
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
        let flags: AddWatchFlags = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_ONLYDIR;
        let Ok(id) = directory.metadata().map(|it| (it.dev(), it.ino())) else { return };
        // A directory that has a watch may have been renamed, so it gets its new name even at the limit.
        if state.watches.len() >= self.max_watches && !state.ids.contains(&id) {
            return;
        }
        let watch: WatchDescriptor = match self.inotify.add_watch(directory, flags) {
            Ok(watch) => watch,
            // The directory has gone, or cannot be searched either.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => return,
            Err(errno) => return complain(errno),
        };
        state.ids.insert(id);
        let names: &mut Vec<PathBuf> =
            &mut state.watches.entry(watch).or_insert(Watched { id, names: Vec::new() }).names;
        names.retain(|name| name != directory && name.is_dir());
        names.push(directory.to_owned());
    }

    /// Watches the `directories` that were listed with no watch, from the time `since` on, and notes what is new in them.
    /// The fixed paths were searched before that, so they are searched again. Calls wait for all of that once `publish` has run.
    pub fn catch_up(&self, policy: &FilePolicy, directories: &[PathBuf], since: SystemTime, publish: impl FnOnce()) {
        let mut state = self.state.lock();
        publish();
        directories.iter().for_each(|directory| self.add_to(&mut state, directory));
        let known: FxHashSet<&Path> = directories.iter().map(PathBuf::as_path).collect();
        let is_unchanged = |directory: &Path| {
            let changed = |it: Metadata| SystemTime::UNIX_EPOCH + Duration::from_secs(it.ctime().max(0) as u64);
            directory.metadata().is_ok_and(|it| changed(it) + CLOCK_SLACK < since)
        };
        for directory in directories.iter().filter(|directory| !is_unchanged(directory)) {
            for entry in files::list(&files::real(directory)).unwrap_or_default() {
                let name: PathBuf = paths::join(directory, paths::name(&entry.path));
                if entry.is_symlink || entry.is_dir && !known.contains(&*name) {
                    self.take_entry(&mut state, policy, name, entry.is_dir);
                }
            }
        }
        state.news.has_fixed_path = true;
        self.announce(&mut state);
    }

    fn announce(&self, state: &mut State) {
        state.news.number += 1;
        self.changed.notify_all();
    }

    fn take_entry(&self, state: &mut State, policy: &FilePolicy, entry: PathBuf, is_directory: bool) {
        let is_protected: bool = links::is_worth_a_search(policy, &entry);
        if !(is_protected || is_directory && links::is_walked(policy, &entry)) {
            return;
        }
        if is_directory {
            self.add_to(state, &entry);
            // The session's own directories are empty still, and need nothing but the watch.
            if files::list(&entry).is_ok_and(|entries| entries.is_empty()) {
                return;
            }
        }
        state.news.has_fixed_path |= is_protected;
        if is_protected { &mut state.news.protected } else { &mut state.news.directories }.insert(entry);
        self.announce(state);
    }

    fn take_event(&self, state: &mut State, policy: &FilePolicy, event: &InotifyEvent, arrived: &mut Arrived) {
        if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            state.news.has_fixed_path = true;
            state.news.directories.insert(policy.workspace.clone());
            return self.announce(state);
        }
        if event.mask.contains(AddWatchFlags::IN_IGNORED) {
            state.watches.remove(&event.wd).inspect(|watched| _ = state.ids.remove(&watched.id));
        }
        let Some((watched, name)) = state.watches.get(&event.wd).zip(event.name.as_ref()) else { return };
        for entry in watched.names.iter().map(|directory| directory.join(name)).collect::<Vec<PathBuf>>() {
            let is_directory: bool = event.mask.contains(AddWatchFlags::IN_ISDIR);
            if event.mask.contains(AddWatchFlags::IN_MOVED_FROM) {
                let first: PathBuf =
                    arrived.remove(&entry).or_else(|| state.renamed_secrets.get(&entry).cloned()).unwrap_or(entry);
                if !is_directory && policy.is_guarded(&first) {
                    *state.departed.renew(event.cookie) = first;
                }
            } else {
                let first: Option<&PathBuf> = state.departed.get(&event.cookie).or(state.renamed_secrets.get(&entry));
                arrived.extend(first.map(|first| (entry.clone(), first.clone())));
                self.take_entry(state, policy, entry, is_directory);
            }
        }
    }

    /// Sleeps until there are entries to search, and takes them.
    pub fn next_news(&self) -> News {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.news.number == state.searched);
        let empty: News = News { number: state.news.number, ..News::default() };
        mem::replace(&mut state.news, empty)
    }

    pub fn finish(&self, news: &News) {
        self.state.lock().searched = news.number;
        self.changed.notify_all();
    }
}

impl Watcher for LinkWatch {
    fn unsearched(&self, policy: &FilePolicy, renamed: &dyn Fn(&Path, &Path) -> bool) -> Option<u64> {
        let (mut state, mut arrived) = (self.state.lock(), Arrived::default());
        loop {
            match self.inotify.read_events() {
                Ok(events) => events.iter().for_each(|event| self.take_event(&mut state, policy, event, &mut arrived)),
                Err(Errno::EAGAIN) => break,
                Err(Errno::EINTR) => {}
                Err(errno) => enforce::abort(&format!("cannot watch for new symlinks: {}", errno.desc())),
            }
        }
        for (last, first) in arrived.into_iter().filter(|(last, first)| renamed(first, last)) {
            *state.renamed_secrets.renew(last) = first;
        }
        Some(state.news.number).filter(|number| *number > state.searched)
    }

    fn wait_for(&self, number: u64, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.searched < number, timeout);
        state.searched >= number
    }
}
