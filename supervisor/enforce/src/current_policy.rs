//! The policy of a running session, which a grant or a new symlink in a protected place replaces.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::ensure;
use parking_lot::Mutex;
use policy::Policy;
use policy::files::Link;
use rustc_hash::FxHashSet;

const MAX_CHANGES: usize = 256;

/// A policy, and when it took effect.
type Version = (Box<Policy>, Instant);

/// It dereferences to the newest policy. The earlier ones are kept, because a verdict borrows its rule from one.
pub struct CurrentPolicy {
    versions: Box<[OnceLock<Version>]>,
    newest: AtomicUsize,
    /// The links that were found after the start. Each new version protects their targets, and is made under this lock.
    links: Mutex<Vec<Link>>,
}

impl CurrentPolicy {
    pub fn new(first: Policy) -> Self {
        let later = std::iter::repeat_with(OnceLock::new).take(MAX_CHANGES);
        let first = OnceLock::from((Box::new(first), Instant::now()));
        Self {
            versions: [first].into_iter().chain(later).collect(),
            newest: AtomicUsize::new(0),
            links: Mutex::default(),
        }
    }

    pub fn first(&self) -> &Policy {
        &self.versions[0].wait().0
    }

    fn newest(&self) -> &Version {
        self.versions[self.newest.load(Ordering::Acquire)].wait()
    }

    /// When the newest policy took effect.
    pub fn since(&self) -> Instant {
        self.newest().1
    }

    pub fn replace(&self, policy: Policy) -> anyhow::Result<()> {
        self.publish(policy, &self.links.lock())
    }

    /// `found` are the links that exist now. One whose target the session cannot reach takes no new version.
    ///
    /// `counts` is asked about each link that is not known yet, with no lock held.
    pub fn protect_targets(&self, mut found: Vec<Link>, counts: impl Fn(&Link) -> bool) -> anyhow::Result<()> {
        {
            let links = self.links.lock();
            let known: FxHashSet<&Link> = links.iter().collect();
            found.retain(|link| !known.contains(link));
        }
        found.retain(counts);
        let mut links = self.links.lock();
        let is_needed: bool = found.iter().any(|link| self.files.is_open_behind(link));
        links.extend(found);
        if is_needed { self.publish(Policy::clone(self), &links) } else { Ok(()) }
    }

    fn publish(&self, mut policy: Policy, links: &[Link]) -> anyhow::Result<()> {
        links.iter().for_each(|link| policy.files.protect_target(link));
        let next: usize = self.newest.load(Ordering::Acquire) + 1;
        let is_set: bool = self.versions.get(next).is_some_and(|it| it.set((Box::new(policy), Instant::now())).is_ok());
        ensure!(is_set, "a session's policy can change {MAX_CHANGES} times; end it, and start another");
        self.newest.store(next, Ordering::Release);
        Ok(())
    }
}

impl Deref for CurrentPolicy {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.newest().0
    }
}
