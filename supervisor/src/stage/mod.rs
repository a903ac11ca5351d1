//! Sessions that run in a copy of the workspace. `docs/stage.md` describes them.
//!
//! A change "lands" when it is applied from the copy to the real workspace. It is "held" when a rule prevents that.
//!
//! `--stage` calls [`run`], and later commands open the copy as a [`StagedCopy`]. An MCP gateway holds a [`Stage`]:
//!
//! ```text
//! let mut stage = Stage::create(places, profile, "mcp SERVER".to_owned())?;
//! let path_map = stage.path_map().clone();
//! path_map.run(&request, words, ..)    // `request` is for the real workspace; its `beside` does the rest:
//!     stage.refresh()?;  forward one call;  stage.land("write_file", Some(&session.trail))?;  ...
//!     stage.finish(Some(&session.trail))?
//! ```

mod apply_log;
mod changes;
mod commits;
mod copy_filter;
mod kept;
mod land;
mod pair;
mod path_map;
mod quota;
mod refresh;
mod repository;
mod settings;
mod shrink;
mod side;
mod stage_dir;
mod sweep;
mod watch;
mod withheld;

use std::path::PathBuf;
use std::sync::Arc;

pub use apply_log::ApplyLog;
use base::state::Places;
use base::text;
pub use kept::{Branch, StagedCopy, run};
use pair::Pair;
pub use path_map::PathMap;
use profile::Profile;
use rustc_hash::FxHashSet;
pub use side::Side;
pub use stage_dir::{StageDir, note_session};
use store::Kind;
pub use sweep::{Swept, sweep};
use trail::Trail;

/// The result of applying the copy's changes. Each path is relative to the workspace.
#[derive(Debug, Default)]
pub struct Landing {
    pub landed: Vec<(PathBuf, Kind)>,
    pub held: Vec<Held>,
    pub conflicts: Vec<Conflict>,
    /// The content of the held changes that can be released. Only a [`Stage`] fills it.
    pub withheld: Vec<enforce::held::Held>,
}

/// A change that a rule does not allow into the workspace. The strings are escaped for display.
#[derive(Clone, Debug)]
pub struct Held {
    pub path: PathBuf,
    pub rule: String,
    pub reason: String,
    /// Whether `supervise apply --allow` would apply it.
    pub is_releasable: bool,
    /// Whether it is output that a tool can rebuild, so that the user need not act.
    pub is_quiet: bool,
}

/// A change that was allowed but could not be applied. The reason is escaped for display.
#[derive(Clone, Debug)]
pub struct Conflict {
    pub path: PathBuf,
    pub reason: String,
}

impl Landing {
    /// Whether every change was applied, apart from rebuildable output.
    pub fn is_whole(&self) -> bool {
        self.conflicts.is_empty() && self.held.iter().all(|held| held.is_quiet)
    }

    /// Returns one line of plain text for each change that was not applied.
    pub fn objections(&self) -> Vec<String> {
        let held = |held: &Held| format!("held back {}: rule {}: {}", text::path(&held.path), held.rule, held.reason);
        let conflict = |conflict: &Conflict| format!("conflict  {}: {}", text::path(&conflict.path), conflict.reason);
        self.held.iter().map(held).chain(self.conflicts.iter().map(conflict)).collect()
    }
}

/// A copy that is kept in step with the workspace, and whose changes are applied as they are made. Dropping it removes
/// the copy.
pub struct Stage {
    pair: Pair,
    apply_log: ApplyLog,
    _stage_dir: StageDir,
}

impl Stage {
    /// Copies the workspace of `profile`, which must have been loaded for the real workspace. It starts no thread.
    ///
    /// The applied changes are recorded as one session called `label`, for `supervise undo`. Inside a supervised
    /// session the copy is made under `TMPDIR`, and the outer session takes the snapshots.
    pub fn create(places: &Places, profile: Arc<Profile>, label: String) -> anyhow::Result<Self> {
        let is_nested: bool = sys::notify::already_supervised();
        let stage_dir = StageDir::create((!is_nested).then_some(places), &profile, Default::default())?;
        let apply_log = if is_nested { ApplyLog::none() } else { ApplyLog::new(places, &profile, label) };
        Ok(Self { pair: Pair::fill(profile, &stage_dir.copy(), true)?, apply_log, _stage_dir: stage_dir })
    }

    /// Returns the mapping between the workspace and the copy, which can also run a session in the copy.
    pub fn path_map(&self) -> &PathMap {
        &self.pair.path_map
    }

    /// Brings the user's edits into the copy. If both sides changed a path, the user's version wins and the next
    /// [`Self::land`] reports the conflict. After an error the copy may be out of date, so the caller must not forward
    /// a tool call.
    pub fn refresh(&mut self) -> anyhow::Result<()> {
        self.pair.refresh()
    }

    /// Judges what has changed in the copy, and applies the allowed changes as one checkpoint called `cause`. A change
    /// that is held back is reported once. Each change is an event in `trail`, and one that cannot be recorded is not
    /// applied.
    pub fn land(&mut self, cause: &str, trail: Option<&Trail>) -> anyhow::Result<Landing> {
        self.apply_log.begin(cause);
        let mut landing: Landing = self.pair.land(false, &[], Some((&mut self.apply_log, trail)))?;
        self.pair.collect_withheld(&mut landing)?;
        Ok(landing)
    }

    /// Reverts the held changes in the copy that nobody can release, so that they do not hold back later edits of their
    /// files. Those at the `kept` paths stay, and later edits add to them.
    pub fn revert_refused(&mut self, landing: &Landing, kept: &FxHashSet<PathBuf>) -> std::io::Result<()> {
        for held in &landing.held {
            if !kept.contains(&self.pair.real.side.absolute(&held.path)) {
                self.pair.revert(&held.path)?;
            }
        }
        Ok(())
    }

    /// Rescans the whole copy, applies the remaining changes, and removes the copy. Call it once the server has ended.
    pub fn finish(mut self, trail: Option<&Trail>) -> anyhow::Result<Landing> {
        self.apply_log.begin("(at the end)");
        let landing = self.pair.land(true, &[], Some((&mut self.apply_log, trail)));
        let closed: anyhow::Result<()> = self.apply_log.close(0);
        let mut landing: Landing = landing.and_then(|landing| closed.map(|()| landing))?;
        self.pair.collect_withheld(&mut landing)?;
        Ok(landing)
    }
}
