//! Protects the targets of the symlinks that the start has not seen: those deep in the workspace, and those that someone
//! makes while the session runs.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use base::logging::LogError;
use enforce::Session;
use enforce::broker::Broker;
use enforce::link_search::Part;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use policy::Policy;
use policy::files::{FilePolicy, Link};
use profile::links::{self, Found};
use rustc_hash::FxHashMap;

/// The start has just searched the fixed paths, and a short session is over by then.
const FIRST_SEARCH: Duration = Duration::from_millis(100);
/// Watches count against a limit that the user's editor shares. The directories nearest to the root get them.
const MAX_WATCHES: usize = 512;
/// The workspace has no watches, so it is searched again after this pause, or after a multiple of the time that it took.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_FACTOR: u32 = 200;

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

    /// Sleeps until the `deadline`, or until a link may have been made. Returns whether it was the latter.
    fn wait(&self, policy: &FilePolicy, deadline: Instant) -> bool {
        let is_news = |event: &InotifyEvent| {
            let entry: Option<PathBuf> =
                self.directories.get(&event.wd).zip(event.name.as_ref()).map(|(path, name)| path.join(name));
            event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)
                || entry.is_some_and(|entry| links::is_worth_a_search(policy, &entry))
        };
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let timeout: PollTimeout = (left + Duration::from_millis(1)).try_into().unwrap_or(PollTimeout::MAX);
            let mut sources: Vec<PollFd<'_>> =
                self.inotify.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
            poll(&mut sources, timeout).log_error();
            let mut has_news: bool = false;
            while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
                has_news = has_news || events.iter().any(is_news);
            }
            if has_news {
                return true;
            }
            // A session that makes many files would wake this thread for each.
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }
}

fn protect(session: &Session, broker: &Broker, links: Vec<Link>) {
    // The session's own links were judged when it made them. With those it could close any file to itself.
    let is_from_outside = |link: &Link| {
        let own: PathBuf = base::files::real_but_last(&link.name);
        let named: Option<&PathBuf> = link.on_the_way.iter().find(|it| **it == own).or(link.on_the_way.first());
        !named.is_some_and(|named| broker.has_made(named))
    };
    if let Err(error) = session.policy.protect_targets(links, is_from_outside) {
        enforce::abort(&format!("cannot protect the target of a new symlink: {error}"));
    }
}

/// The searches of the workspace. Its build output has a time of its own, so that its size does not delay the other search.
struct Searches {
    /// The directories of build output that the last search of the sources passed.
    output: Vec<PathBuf>,
    due: [Instant; 2],
}

impl Searches {
    fn run_due(&mut self, session: &Session, broker: &Broker) {
        let policy: &Policy = session.policy.first();
        for (part, due) in [Part::Sources, Part::Output].into_iter().zip(&mut self.due) {
            let (started, is_first) = (Instant::now(), !session.link_search.has_covered(part));
            if started < *due {
                continue;
            }
            // Until the first search has ended, the session changes no mode.
            let found: Found = match part {
                Part::Sources => {
                    let (found, output) = Found::in_sources(policy, is_first);
                    self.output = output;
                    found
                }
                Part::Output => Found::in_output(policy, &self.output, is_first),
            };
            if let Some(failure) = found.failure.filter(|_| is_first) {
                enforce::abort(&failure);
            }
            protect(session, broker, found.links);
            is_first.then(|| session.link_search.finish(part));
            *due = Instant::now() + PAUSE.max(PAUSE_FACTOR * started.elapsed());
        }
    }
}

/// Runs until the process ends. Call it outside Landlock.
pub fn follow(session: &Session, broker: &Broker) {
    let mut searches = Searches { output: Vec::new(), due: [Instant::now(); 2] };
    searches.run_due(session, broker);
    std::thread::sleep(FIRST_SEARCH);
    let inotify: Option<Inotify> = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
    let mut watches = Watches { inotify, directories: FxHashMap::default() };
    let policy: &FilePolicy = &session.policy.first().files;
    loop {
        let started: Instant = Instant::now();
        let Found { links, directories, .. } = Found::at_fixed_paths(policy);
        let duration: Duration = started.elapsed();
        protect(session, broker, links);
        let mut directories: Vec<PathBuf> = directories.into_iter().collect();
        directories.sort_by_key(|directory| directory.components().count());
        // A session that keeps making entries cannot keep this thread busy.
        std::thread::sleep(duration);
        // A link that was made between the search and a new watch has no event.
        if watches.add(&directories) {
            continue;
        }
        let is_complete: bool = watches.directories.len() == directories.len();
        let is_due = || !is_complete && started.elapsed() > PAUSE_FACTOR * duration;
        loop {
            let has_news: bool = watches.wait(policy, searches.due[0].min(searches.due[1]));
            searches.run_due(session, broker);
            if has_news || is_due() {
                break;
            }
        }
    }
}
