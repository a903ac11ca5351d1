//! Protects the target of a symlink that someone puts in a protected place while the session runs.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use base::logging::LogError;
use enforce::Session;
use enforce::broker::Broker;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use policy::files::FilePolicy;
use profile::links::{self, Found};
use rustc_hash::FxHashMap;

/// The start has just made the same search, and a short session is over by then.
const FIRST_SEARCH: Duration = Duration::from_millis(100);
/// Watches count against a limit that the user's editor shares. The directories nearest to the root get them.
const MAX_WATCHES: usize = 512;
/// The pause between two searches where some directory has no watch. It is longer if a search is slow.
const PAUSE: Duration = Duration::from_secs(1);

struct Watches {
    inotify: Option<Inotify>,
    directories: FxHashMap<WatchDescriptor, PathBuf>,
}

impl Watches {
    /// Returns whether a directory is watched now that was not before.
    fn add(&mut self, directories: &[PathBuf]) -> bool {
        let flags: AddWatchFlags = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONLYDIR;
        let watch = |path: &PathBuf| Some((self.inotify.as_ref()?.add_watch(path, flags).ok()?, path.clone()));
        let now: FxHashMap<WatchDescriptor, PathBuf> = directories.iter().take(MAX_WATCHES).filter_map(watch).collect();
        let has_new: bool = now.keys().any(|descriptor| !self.directories.contains_key(descriptor));
        self.directories = now;
        has_new
    }

    /// Sleeps until a link may have been made, or until the `deadline`.
    fn wait(&self, policy: &FilePolicy, deadline: Option<Instant>) {
        let is_news = |event: &InotifyEvent| {
            let entry: Option<PathBuf> =
                self.directories.get(&event.wd).zip(event.name.as_ref()).map(|(path, name)| path.join(name));
            event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)
                || entry.is_some_and(|entry| links::is_worth_a_search(policy, &entry))
        };
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let left: Option<Duration> = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout: PollTimeout = left.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE);
            let mut sources: Vec<PollFd<'_>> =
                self.inotify.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
            poll(&mut sources, timeout).log_error();
            let mut has_news: bool = false;
            while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
                has_news = has_news || events.iter().any(is_news);
            }
            if has_news {
                return;
            }
            // A session that makes many files would wake this thread for each.
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Runs until the process ends. Call it outside Landlock.
pub fn follow(session: &Session, broker: &Broker) {
    std::thread::sleep(FIRST_SEARCH);
    let inotify: Option<Inotify> = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
    let mut watches = Watches { inotify, directories: FxHashMap::default() };
    let policy: &FilePolicy = &session.policy.first().files;
    loop {
        let started: Instant = Instant::now();
        let Found { mut links, directories } = Found::everywhere(policy);
        let duration: Duration = started.elapsed();
        // The session's own links were judged when it made them. With those it could close any file to itself.
        links.retain(|link| {
            let own: PathBuf = base::files::real_but_last(&link.name);
            let named: Option<&PathBuf> = link.on_the_way.iter().find(|it| **it == own).or(link.on_the_way.first());
            !named.is_some_and(|named| broker.has_made(named))
        });
        if let Err(error) = session.policy.protect_targets(links) {
            enforce::abort(&format!("cannot protect the target of a new symlink: {error}"));
        }
        let mut directories: Vec<PathBuf> = directories.into_iter().collect();
        directories.sort_by_key(|directory| directory.components().count());
        // A session that keeps making entries cannot keep this thread busy.
        std::thread::sleep(duration);
        // A link that was made between the search and the new watch has no event.
        if !watches.add(&directories) {
            let is_complete: bool = watches.directories.len() == directories.len();
            watches.wait(policy, (!is_complete).then(|| Instant::now() + PAUSE.max(20 * duration)));
        }
    }
}
