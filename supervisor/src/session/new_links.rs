//! Protects the targets of the symlinks that the start has not seen: those deep in the workspace, and those that someone
//! makes while the session runs.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use enforce::Session;
use enforce::broker::Broker;
use enforce::link_search::{Part, Watcher};
use policy::Policy;
use policy::files::Link;
use profile::links::{Found, Search};
use rustc_hash::FxHashSet;

use super::link_watch::{LinkWatch, News, complain};

/// A process that has had a watch takes many milliseconds longer to exit, and a short session is over by this time.
const FIRST_WATCH: Duration = Duration::from_millis(100);
/// The search is repeated after this pause, or after a multiple of the time that it took.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_FACTOR: u32 = 200;

#[derive(Clone)]
struct Protector {
    session: Arc<Session>,
    broker: Arc<Broker>,
}

impl Protector {
    /// A search that has failed may have missed a link, so it ends the session.
    fn protect(&self, found: Found) {
        let links: Vec<Link> = found.unwrap_or_else(|failure| enforce::abort(&failure));
        // The session's own links were judged when it made them. With those it could close any file to itself.
        let is_from_outside = |link: &Link| {
            let own: PathBuf = base::files::real_but_last(&link.name);
            let named: Option<&PathBuf> = link.on_the_way.iter().find(|it| **it == own).or(link.on_the_way.first());
            !named.is_some_and(|named| self.broker.has_made(named))
        };
        if let Err(error) = self.session.policy.protect_targets(links, is_from_outside) {
            enforce::abort(&format!("cannot protect the target of a new symlink: {error}"));
        }
    }

    /// Searches the sources and then the build output, and calls `done` after each.
    fn search_workspace(&self, search: Search<'_>, done: impl Fn(Part)) {
        let (policy, mut output): (&Policy, Vec<PathBuf>) = (self.session.policy.first(), Vec::new());
        self.protect(search.in_sources(policy, &mut output));
        done(Part::Sources);
        self.protect(search.below(policy, &output));
        done(Part::Output);
    }

    fn search_news(&self, watch: &LinkWatch, news: &News) {
        let policy: &Policy = self.session.policy.first();
        let above: FxHashSet<&Path> = news.protected.iter().flat_map(|entry| entry.ancestors()).collect();
        // An entry that is protected only because another link leads to it is found by way of that link, wherever it is.
        let is_on_a_way = |entry: &PathBuf| !policy.files.protects(entry) && self.session.policy.files.protects(entry);
        let is_everywhere: bool = news.protected.iter().any(is_on_a_way);
        let enters = |directory: &Path| {
            watch.add(directory);
            true
        };
        let enters_if_new = |directory: &Path| {
            let is_new = || directory.ancestors().any(|it| news.protected.contains(it));
            (is_everywhere || above.contains(directory) || is_new()) && enters(directory)
        };
        let search: Search<'_> = Search { enters: &enters, ..Search::EVERYWHERE };
        if news.has_fixed_path {
            self.protect(search.at_fixed_paths(&policy.files));
        }
        self.protect(search.below(policy, &Vec::from_iter(news.directories.iter().cloned())));
        // What a protected entry stands for depends on the directories above it.
        self.protect(Search { enters: &enters_if_new, ..search }.in_workspace(policy));
    }

    /// `listed` are the directories that the first search has listed since it `started`.
    fn start_watch(&self, listed: &[PathBuf], started: SystemTime) -> Option<Arc<LinkWatch>> {
        let watch: Arc<LinkWatch> = Arc::new(LinkWatch::new().map_err(complain).ok()?);
        let (protector, own): (Self, Arc<LinkWatch>) = (self.clone(), watch.clone());
        let work = move || {
            for news in std::iter::repeat_with(|| own.next_news()) {
                protector.search_news(&own, &news);
                own.finish(&news);
            }
        };
        if let Err(error) = base::threads::spawn("link-events", work) {
            enforce::abort(&format!("cannot start a thread: {error}"));
        }
        let publish = || _ = self.session.link_search.watcher.get_or_init(|| watch.clone());
        watch.catch_up(&self.session.policy.first().files, listed, started, publish);
        Some(watch)
    }

    /// The first search, and the watch that follows it. A long search starts the watch on its way.
    fn begin(&self) -> Option<Arc<LinkWatch>> {
        let (started, due): (SystemTime, Instant) = (SystemTime::now(), Instant::now() + FIRST_WATCH);
        let (listed, watch): (RefCell<Vec<PathBuf>>, OnceCell<Option<Arc<LinkWatch>>>) = Default::default();
        let watch = || watch.get_or_init(|| self.start_watch(&listed.take(), started)).clone();
        let enters = |directory: &Path| {
            match Instant::now() < due {
                true => listed.borrow_mut().push(directory.to_owned()),
                false => watch().iter().for_each(|watch| watch.add(directory)),
            }
            true
        };
        // Until this search has ended, the session changes no mode.
        let search: Search<'_> = Search { opens_closed: true, enters: &enters, ..Search::EVERYWHERE };
        self.search_workspace(search, |part| self.session.link_search.finish(part));
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        watch()
    }
}

/// Runs until the process ends. Call it outside Landlock.
pub fn follow(session: Arc<Session>, broker: Arc<Broker>) {
    let protector: Protector = Protector { session: session.clone(), broker };
    let watch: Option<Arc<LinkWatch>> = protector.begin();
    let enters = |directory: &Path| {
        watch.iter().for_each(|watch| watch.add(directory));
        true
    };
    let pin = |name: &Path, path: &Path| protector.broker.pin_if_secret(name, path);
    let passes = |file: &Path| _ = pin(file, file);
    let search: Search<'_> = Search { opens_closed: false, enters: &enters, passes: &passes };
    loop {
        let started: Instant = Instant::now();
        protector.protect(search.at_fixed_paths(&session.policy.first().files));
        protector.search_workspace(search, drop);
        let next: Instant = Instant::now() + PAUSE.max(PAUSE_FACTOR * started.elapsed());
        while Instant::now() < next {
            std::thread::sleep(PAUSE);
            // The events must not pile up while the session makes no call.
            watch.iter().for_each(|watch| _ = watch.unsearched(&session.policy.files, &pin));
        }
    }
}
