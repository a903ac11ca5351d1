//! How far the searches for symlinks have got. A verdict on a file waits for them, since the file may be the target of a
//! link with a protected name.

use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use policy::files::FilePolicy;

/// A call that has waited this long tells the user why.
const LONG_SEARCH: Duration = Duration::from_secs(3);

/// The parts of the workspace, in the order in which they are searched.
#[derive(Clone, Copy)]
pub enum Part {
    Sources = 1,
    /// The directories in `deletion.disposable`, which can be large. Only a change waits for them.
    Output = 2,
}

/// Follows the entries that appear while the session runs, and numbers those that must be searched.
pub trait Watcher: Send + Sync {
    /// The number of the newest such entry, unless it has been searched. `renamed` is told the first and the last path of each
    /// file with a protected name that was renamed, and returns whether it is a secret.
    fn unsearched(&self, policy: &FilePolicy, renamed: &dyn Fn(&Path, &Path) -> bool) -> Option<u64>;
    /// Returns whether the entries up to `number` have been searched by the end of the `timeout`.
    fn wait_for(&self, number: u64, timeout: Duration) -> bool;
}

pub struct LinkSearch {
    pub watcher: OnceLock<Arc<dyn Watcher>>,
    started: Instant,
    done: AtomicU8,
    explanation: Once,
}

impl Default for LinkSearch {
    fn default() -> Self {
        Self { watcher: OnceLock::new(), started: Instant::now(), done: AtomicU8::new(0), explanation: Once::new() }
    }
}

impl LinkSearch {
    pub fn has_covered(&self, part: Part) -> bool {
        self.done.load(Ordering::Acquire) >= part as u8
    }

    pub fn finish(&self, part: Part) {
        self.done.store(part as u8, Ordering::Release);
    }

    /// Waits a moment, and returns whether the search has covered `part`.
    pub fn wait_for(&self, part: Part) -> bool {
        let age: Duration = self.started.elapsed();
        if age > LONG_SEARCH {
            self.explanation.call_once(|| base::text::say("still searching the workspace for symlinks"));
        }
        std::thread::sleep((age / 20).clamp(Duration::from_micros(200), Duration::from_millis(20)));
        self.has_covered(part)
    }
}
