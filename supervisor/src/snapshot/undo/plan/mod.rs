//! Decides what an undo puts back, what it merges, and what it leaves as it is.

mod together;
mod unsaved;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use base::paths::git_directory_of;
use base::progress::Progress;
use base::state::SessionDir;
use base::{paths, proc, text};
use bstr::ByteSlice;
use rustc_hash::{FxHashMap, FxHashSet};
use store::HASHED_SIZE;
use store::state::{FileState, Source, State};
use sys::fs;

use super::groups::Groups;
use super::{Action, Conflict, Kept, Reason, database, git_directory, moved};
use crate::snapshot::history::{Histories, History, Selection};
use crate::snapshot::merge;

pub struct Plan {
    /// For a path with a step, `first` is the state that it is to get, and `last` is the one that it has.
    pub(super) histories: Histories,
    /// Sorted so that a directory comes before what it holds.
    pub(super) steps: Vec<(u32, Action)>,
    pub kept: Vec<Kept>,
    /// Paths that get an older version than the checkpoint's, which was not kept.
    pub inexact: Vec<PathBuf>,
    pub was_killed: bool,
    /// The older rebuildable directories that the session changed.
    pub(super) unsaved: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Nothing,
    Go(Action),
    Keep,
}

struct Planner<'a> {
    histories: Histories,
    session: &'a SessionDir,
    is_forced: bool,
    groups: Groups,
    /// By the index of the history.
    verdicts: Vec<Verdict>,
    /// The paths that someone else has changed since the session last did.
    changed_since: FxHashSet<u32>,
    /// The paths from which someone else has taken a file that the session made.
    gone: FxHashSet<u32>,
    /// The paths whose present file is to be renamed back to another path.
    vacated: FxHashSet<u32>,
    /// For each path whose file the session renamed and that someone else changed, the path at which it is now.
    edited_at: FxHashMap<u32, u32>,
    /// For each group that stays, the path that is the cause.
    causes: FxHashMap<usize, u32>,
    reasons: FxHashMap<u32, Reason>,
    writers: proc::Writers,
}

impl Plan {
    /// With `checks_all`, every saved content that would be written is read and checked now.
    pub fn new(
        session: &SessionDir,
        undos: &[SessionDir],
        selection: &Selection,
        is_forced: bool,
        checks_all: bool,
    ) -> anyhow::Result<Self> {
        let mut histories: Histories = Histories::of(session, undos, selection)?;
        unsaved::adopt_bytecode(&mut histories);
        let unsaved: Vec<PathBuf> = store::unsaved::directories(session);
        unsaved::adopt_directories_of_patches(&mut histories, &unsaved);
        let mut planner = Planner {
            groups: Groups::of(&histories),
            verdicts: vec![Verdict::Nothing; histories.list.len()],
            histories,
            session,
            is_forced,
            changed_since: FxHashSet::default(),
            gone: FxHashSet::default(),
            vacated: FxHashSet::default(),
            edited_at: FxHashMap::default(),
            causes: FxHashMap::default(),
            reasons: FxHashMap::default(),
            writers: proc::Writers::default(),
        };
        let mut order: Vec<u32> = planner.select(selection);
        let mut progress = Progress::on_terminal();
        // Every path is looked at before any is judged, since a renamed file's changes count at its old path.
        for (done, &index) in order.iter().enumerate() {
            progress.show("comparing", done, order.len());
            planner.look(index)?;
        }
        planner.follow_moved(&mut order)?;
        planner.find_edited(&order);
        let popped: Vec<PathBuf> = planner.repositories_with_lost_stash(&order);
        let plural: Vec<bool> = planner.groups.plural();
        for (done, &index) in order.iter().enumerate() {
            progress.show("planning", done, order.len());
            planner.judge(index, checks_all || plural[planner.groups.id(index)]);
        }
        planner.refill_vacated(&order);
        planner.check_databases(&order);
        planner.check_repositories(&order);
        planner.provide_directories(&order);
        planner.check_directories(&order);
        for directory in &popped {
            let top: &Path = directory.parent().unwrap_or(directory);
            planner.tie_working_tree(top, directory, "since the session took a stash out of that", &order);
        }
        for (top, directory) in git_directory::linked_working_trees(&planner.histories, &order) {
            planner.tie_working_tree(&top, &directory, "since that holds the repository of its working tree", &order);
        }
        Ok(planner.finish(&order, unsaved))
    }

    pub fn damage(&self) -> &[String] {
        &self.histories.damage
    }

    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn merges(&self) -> bool {
        self.steps.iter().any(|(_, action)| *action == Action::Merge)
    }

    /// The steps as a person is shown them. A git directory or a rebuildable one stands for all that it holds.
    pub fn listed(&self) -> impl Iterator<Item = (&Path, Action)> {
        let mut previous: Option<&Path> = None;
        self.steps.iter().filter_map(move |&(index, action)| {
            let whole: &Path = unit_of(&self.histories, index);
            let action: Action = if *whole == *self.histories[index].path { action } else { Action::Restore };
            (previous.replace(whole) != Some(whole)).then_some((whole, action))
        })
    }

    /// Whether both would do the same to the same files.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |(&(a, action), &(b, other_action)): (&(u32, Action), &(u32, Action))| {
            let (a, b): (&History, &History) = (&self.histories[a], &other.histories[b]);
            action == other_action && a.path == b.path && a.last.looks_like(&b.last)
        };
        self.steps.len() == other.steps.len() && self.steps.iter().zip(&other.steps).all(is_same)
    }
}

/// The git directory or rebuildable directory that the path belongs to, or else the path itself.
pub(super) fn unit_of(histories: &Histories, index: u32) -> &Path {
    let path: &Path = &histories[index].path;
    let rebuildable = || histories[index].is_rebuildable.then(|| &*histories[histories.rebuildable_root(index)].path);
    git_directory_of(path).or_else(rebuildable).unwrap_or(path)
}

/// For each history, whether undo acts on its path at all.
fn covered(histories: &Histories) -> Vec<bool> {
    let is_covered = |index: u32| {
        let history: &History = &histories[index];
        // With no content saved, a rebuildable directory can only be removed whole.
        let root: Option<&History> = history.is_rebuildable.then(|| &histories[histories.rebuildable_root(index)]);
        root.is_none_or(|root| root.is_changed && root.first.is_absent())
            && !(history.first.is_absent() && git_directory::is_in_old_object_store(&history.path, histories))
    };
    let mut covered: Vec<bool> = (0..histories.list.len() as u32).map(is_covered).collect();
    // A renamed file is judged at the path that it left, and fetched from the one that it is at, so both are needed.
    let mut has_grown: bool = true;
    while std::mem::take(&mut has_grown) {
        for (index, history) in histories.list.iter().enumerate() {
            let origin: usize = history.origin as usize;
            if covered[index] != covered[origin] && (covered[index] || !histories.list[origin].first.is_absent()) {
                covered[index] = true;
                covered[origin] = true;
                has_grown = true;
            }
        }
    }
    covered
}

impl Planner<'_> {
    /// The histories to consider, sorted so that a directory comes before what it holds.
    fn select(&self, selection: &Selection) -> Vec<u32> {
        let histories: &Histories = &self.histories;
        let mut order: Vec<u32> = histories.sorted();
        let is_covered: Vec<bool> = covered(histories);
        order.retain(|&index| is_covered[index as usize]);
        if selection.paths.is_empty() {
            return order;
        }
        let named = order.iter().filter(|&&index| selection.has(&histories[index].path));
        let groups: FxHashSet<usize> = named.map(|&index| self.groups.id(index)).collect();
        let mut wanted: FxHashSet<u32> =
            order.iter().copied().filter(|&it| groups.contains(&self.groups.id(it))).collect();
        let above = wanted.iter().flat_map(|&index| histories[index].path.ancestors().skip(1));
        let was_directory =
            |index: u32| histories[index].first.is_directory() || histories.removed_modes.contains_key(&index);
        let is_gone = |&index: &u32| was_directory(index) && !histories[index].last.is_directory();
        let on_the_way: FxHashSet<u32> = above.filter_map(|path| histories.find(path)).filter(is_gone).collect();
        wanted.extend(on_the_way);
        order.retain(|index| wanted.contains(index));
        order
    }

    fn look(&mut self, index: u32) -> anyhow::Result<()> {
        let (history, contents) = (&self.histories[index], &self.histories.contents);
        let mut now: State =
            contents.look(index).with_context(|| format!("cannot look at {}", text::path(&history.path)))?;
        if let (State::File(file), State::File(last)) = (&mut now, &history.last)
            && last.hash.is_some()
            && last.size == file.size
            && file.size <= HASHED_SIZE
        {
            // It is compared twice, and read once.
            file.hash = contents.hash(file);
        }
        // The session was killed while it wrote this. What holds no bytes holds nobody's work.
        let is_empty: bool = now.is_directory() || now.file().is_some_and(|file| file.size == 0);
        if !(history.last.is_unknown() && is_empty) && self.histories.observe(index, &now) {
            self.changed_since.insert(index);
            if now.is_absent() && !self.is_forced && self.is_own_file(index) {
                self.gone.insert(index);
            }
        }
        self.histories[index].last = now;
        Ok(())
    }

    /// Whether the session left a file of its own at the path, which the user would want to hear of.
    fn is_own_file(&self, index: u32) -> bool {
        let history: &History = &self.histories[index];
        let is_new: bool = self.histories[history.origin].first.is_absent() && !history.is_undone;
        let is_incidental: bool = unsaved::is_bytecode(&history.path)
            || git_directory_of(&history.path).is_some()
            || database::has_main_file(&history.path);
        is_new && !is_incidental && (history.last.is_unknown() || history.last.file().is_some())
    }

    /// For a file that is gone, the outermost directory of the session's that has gone with it, or else the file.
    /// `None` for one that is missing from a rebuildable directory, where tools remove files all the time.
    fn gone_with(&self, index: u32) -> Option<&Path> {
        let parent = |&index: &u32| {
            let parent: u32 = self.histories.find(self.histories[index].path.parent()?)?;
            (self.changed_since.contains(&parent) && self.histories[parent].last.is_absent()).then_some(parent)
        };
        let top: u32 = std::iter::successors(Some(index), parent).last().unwrap_or(index);
        (!self.histories[top].is_rebuildable || self.histories.rebuildable_root(top) == top)
            .then(|| &*self.histories[top].path)
    }

    fn follow_moved(&mut self, order: &mut [u32]) -> anyhow::Result<()> {
        let workspace: &Path = &self.session.record.workspace;
        for (index, later) in moved::continuations(&self.histories, order) {
            self.histories.prepend(index, later);
            self.changed_since.remove(&index);
            self.gone.remove(&index);
        }
        for (index, new) in moved::find(&self.histories, order, workspace) {
            if moved::is_followed(&self.histories, index, &new) {
                self.histories.relocate(index, &new);
                self.changed_since.remove(&index);
                self.gone.remove(&index);
                self.look(index)?;
            } else if !self.is_forced {
                self.keep(index, Reason::MovedTo(text::relative(&new, workspace)));
            }
        }
        order.sort_by(|&a, &b| paths::order(&self.histories[a].path, &self.histories[b].path));
        Ok(())
    }

    fn find_edited(&mut self, order: &[u32]) {
        for &index in order {
            let origin: u32 = self.histories[index].origin;
            let is_here: bool = origin != index && !self.histories[index].last.is_absent();
            if is_here && self.histories.outside_changes(origin).any(|change| !change.base.is_absent()) {
                self.edited_at.insert(origin, index);
            }
        }
    }

    /// A path whose file is renamed back needs a step of its own, even if that file has the very content it is to get.
    fn refill_vacated(&mut self, order: &[u32]) {
        let mut pending: Vec<u32> = order.to_vec();
        while let Some(index) = pending.pop() {
            let source: Option<u32> = self.histories.renamed_to(index).filter(|_| self.goes(index));
            let Some(source) = source.filter(|&source| self.vacated.insert(source)) else { continue };
            let target: State = self.histories[source].first.clone();
            if self.verdicts[source as usize] == Verdict::Nothing {
                self.judge(source, true);
                pending.push(source);
            } else if self.histories.needs_only_mode(source, &target)
                && let Some(reason) = self.obstacle(source, &target, true)
            {
                self.keep(source, reason);
            }
            // One file cannot go to two paths.
            let stays: bool = self.histories[source].first.file().is_some_and(|it| it.source == Source::Disk(source));
            if self.verdicts[source as usize] == Verdict::Nothing || stays && self.goes(source) {
                self.keep(source, Reason::Conflict(Conflict::Whole));
            }
        }
    }

    fn judge(&mut self, index: u32, checks_content: bool) {
        if self.verdicts[index as usize] == Verdict::Keep {
            return;
        }
        let decided: Result<Option<(State, Action)>, Reason> = self.target(index).and_then(|target| {
            let obstacle = target.as_ref().and_then(|(state, _)| self.obstacle(index, state, checks_content));
            obstacle.map_or(Ok(target), Err)
        });
        match decided {
            Ok(None) => {}
            Ok(Some((state, action))) => {
                self.histories[index].first = state;
                self.verdicts[index as usize] = Verdict::Go(action);
            }
            // The user knows a file of the session's by the name that it has now.
            Err(reason @ Reason::Conflict(_)) if self.histories[index].first.is_absent() => {
                let is_free: bool = self.histories[index].last.is_absent();
                self.keep(self.edited_at.get(&index).copied().filter(|_| is_free).unwrap_or(index), reason);
            }
            Err(reason) => self.keep(index, reason),
        }
    }

    /// The state that the path is to get, if it does not have it.
    fn target(&mut self, index: u32) -> Result<Option<(State, Action)>, Reason> {
        let history: &History = &self.histories[index];
        let (path, now): (&Path, &State) = (&history.path, &history.last);
        let is_vacated: bool = self.vacated.contains(&index);
        let is_now = |state: &State| !is_vacated && self.histories.contents.is_same(path, state, now);
        if history.is_damaged {
            return Err(Reason::Lost("the record of its first change is damaged".to_owned()));
        }
        let first: State = self.histories.resolve(&history.first);
        // A file that was never read is back if someone has renamed it back.
        let is_unread: bool = first.file().is_some_and(|file| matches!(file.source, Source::Unread(_)));
        // The other end of the rename would be cleared away, and with it the changes that someone else made there.
        let is_edited_elsewhere: bool = !self.is_forced && self.edited_at.contains_key(&index);
        let is_back = || !is_edited_elsewhere && (is_now(&first) || is_unread && !is_vacated && first.looks_like(now));
        if history.is_undone && is_back() {
            return Ok(None);
        }
        let is_forced: bool = self.is_forced || history.is_rebuildable && unsaved::is_bytecode(path);
        let has_changed_since: bool = self.changed_since.contains(&index);
        let (state, is_merged): (State, bool) =
            match merge::without_session(&self.histories, index, git_directory_of(path).is_none()) {
                Ok(rebased) if is_now(&rebased.state) => return Ok(None),
                Ok(rebased) if !is_forced => (rebased.state, rebased.is_merged),
                Err(_) if (has_changed_since || is_forced || history.is_rebuildable) && is_back() => return Ok(None),
                Err(conflict) if !is_forced => {
                    let is_sessions_turn: bool = !has_changed_since && !history.is_renamed;
                    let theirs: Option<State> = self.removed_version(index, &conflict).filter(|_| is_sessions_turn);
                    let theirs: State = theirs.ok_or(Reason::Conflict(conflict))?;
                    self.reasons.insert(index, Reason::PartlyRestored);
                    (theirs, false)
                }
                _ if is_back() => return Ok(None),
                _ => (first, false),
            };
        Ok(match state {
            State::Other => None,
            State::Absent => Some((state, Action::Remove)),
            _ => Some((state, if is_merged { Action::Merge } else { Action::Restore })),
        })
    }

    /// The file as someone else last left it, if the session has deleted that. A file that was put in its place counts as
    /// a deletion where no conflict shows the other's lines, which would otherwise be left only in the store.
    fn removed_version(&self, index: u32, conflict: &Conflict) -> Option<State> {
        let history: &History = &self.histories[index];
        let theirs: FileState = *self.histories.outside_changes(index).last()?.result.file()?;
        let has_their_lines = |now: &FileState| {
            let [Ok(theirs), Ok(now)] = [&theirs, now].map(|file| self.histories.contents.bytes(file)) else {
                return false;
            };
            let present: FxHashSet<&[u8]> = now.lines().collect();
            theirs.lines().all(|line| present.contains(line))
        };
        let is_replaced = |now: &FileState| {
            *conflict == Conflict::Unattributed && now.identity != theirs.identity && !has_their_lines(now)
        };
        let is_removed: bool = history.last.is_absent() || history.last.file().is_some_and(is_replaced);
        let is_saved: bool = matches!(theirs.source, Source::Stored { .. });
        (is_removed && is_saved && git_directory_of(&history.path).is_none()).then_some(State::File(theirs))
    }

    /// What stands in the way of giving the path this state. `--force` overrides none of it.
    fn obstacle(&self, index: u32, target: &State, checks_content: bool) -> Option<Reason> {
        let history: &History = &self.histories[index];
        if !self.vacated.contains(&index) && self.histories.needs_only_mode(index, target) {
            return None;
        }
        let lost: Option<String> = match target {
            State::Unknown => Some("that version was not saved".to_owned()),
            State::File(file) if !file.source.has_bytes() => Some("its old content was not saved".to_owned()),
            State::File(file) if checks_content && matches!(file.source, Source::Stored { .. }) => {
                self.histories.contents.copy(file, &mut io::sink()).err().map(|error| error.to_string())
            }
            _ => None,
        };
        if let Some(why) = lost {
            return Some(Reason::Lost(why));
        }
        (history.last.file().is_some() && self.has_writer(&history.path)).then_some(Reason::OpenForWriting)
    }

    fn has_writer(&self, path: &Path) -> bool {
        let found = self.histories.contents.tree.borrow_mut().find(path).ok().flatten();
        self.writers.exist(path, found.and_then(|(handle, stat)| fs::open_own(&handle, &stat).ok()))
    }

    fn keep(&mut self, index: u32, reason: Reason) {
        self.verdicts[index as usize] = Verdict::Keep;
        let history: &History = &self.histories[index];
        let is_end_of_rename: bool = history.is_renamed || history.origin != index;
        let always_counts: bool = matches!(reason, Reason::OpenForWriting | Reason::Conflict(Conflict::Lines(_)));
        // Any reader writes to a database's shared memory, so that is no cause and gets no line.
        if is_end_of_rename || always_counts || !database::is_shared_memory(&history.path) {
            self.causes.entry(self.groups.id(index)).or_insert(index);
            self.reasons.insert(index, reason);
        }
    }

    fn goes(&self, index: u32) -> bool {
        matches!(self.verdicts[index as usize], Verdict::Go(_)) && !self.causes.contains_key(&self.groups.id(index))
    }

    /// What the path will be after the undo.
    fn outcome(&self, index: u32) -> &State {
        if self.goes(index) { &self.histories[index].first } else { &self.histories[index].last }
    }

    fn finish(mut self, order: &[u32], unsaved: Vec<PathBuf>) -> Plan {
        let mut steps: Vec<(u32, Action)> = Vec::new();
        let mut kept: Vec<Kept> = Vec::new();
        for &index in order {
            let own: Option<Reason> = self.reasons.remove(&index);
            let cause: Option<u32> = self.causes.get(&self.groups.id(index)).copied();
            let reason: Option<Reason> = match (self.verdicts[index as usize], cause) {
                (Verdict::Go(action), None) => {
                    steps.push((index, action));
                    own
                }
                (Verdict::Go(_), Some(cause)) if unit_of(&self.histories, cause) != unit_of(&self.histories, index) => {
                    Some(Reason::TiedTo(text::relative(
                        unit_of(&self.histories, cause),
                        &self.session.record.workspace,
                    )))
                }
                (Verdict::Keep, _) => own,
                (Verdict::Nothing, _) if self.gone.contains(&index) => self.gone_with(index).map(|_| Reason::Gone),
                _ => None,
            };
            let gone: Option<&Path> = (reason == Some(Reason::Gone)).then(|| self.gone_with(index)).flatten();
            let path: &Path = gone.unwrap_or_else(|| unit_of(&self.histories, index));
            // The line names the whole directory, which is still there.
            let is_part_removed: bool = reason == Some(Reason::Conflict(Conflict::Removed))
                && self.histories.contents.tree.borrow_mut().look(path).is_ok_and(|now| now.is_directory())
                && *path != *self.histories[index].path;
            let reason: Option<Reason> = if is_part_removed { Some(Reason::Conflict(Conflict::Whole)) } else { reason };
            // A directory needs no line if a path in it has one.
            if reason.is_some()
                && kept.last().is_some_and(|it| it.reason == Reason::HoldsMore && paths::within(path, &it.path))
            {
                kept.pop();
            }
            if let Some(reason) = reason.filter(|_| kept.last().is_none_or(|last| last.path != path)) {
                kept.push(Kept { path: path.to_owned(), reason });
            }
        }
        let is_inexact = |&&index: &&u32| self.histories[index].is_inexact;
        let inexact: Vec<PathBuf> =
            order.iter().filter(is_inexact).map(|&it| self.histories[it].path.to_path_buf()).collect();
        let was_killed: bool = !self.session.has_ended() && !self.histories.list.is_empty();
        Plan { histories: self.histories, steps, kept, inexact, was_killed, unsaved }
    }
}

impl Histories {
    /// Whether the file at the path has the content of `target` already.
    pub(super) fn needs_only_mode(&self, index: u32, target: &State) -> bool {
        let both = self[index].last.file().zip(target.file());
        // A new mode shows under every name, which is right only if they named one file before too.
        let both = both.filter(|(now, wanted)| !now.linked || now.identity == wanted.identity);
        both.is_some_and(|(now, wanted)| self.contents.is_same_content(&self[index].path, now, wanted))
    }
}
