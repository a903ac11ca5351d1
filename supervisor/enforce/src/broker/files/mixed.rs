//! Divides a change to a mixed file into what lands and what is held back, and shows the session what it wrote.
//!
//! The real file never has anything that was held back. The session's opens get a copy that does, so that its programs
//! go on as usual. `stat` and exec see the real file, and so does git in a working tree.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base::logging::LogError;
use base::state::Places;
use base::{paths, text};
use bstr::ByteSlice;
use nix::errno::Errno;
use parking_lot::Mutex;
use policy::files::Access;
use policy::inspection::{Failure, Inspector};
use policy::mixed::{Division, Format, GuardedKeys, KeyChange, KeyChanges, MAX_SIZE, MixedFile, Proposal};
use policy::{Decision, Rule, Verdict};
use rustc_hash::{FxHashMap, FxHashSet};
use sys::fs::FileId;

use super::Files;
use super::losses::is_git;
use crate::broker::call::Call;
use crate::broker::resolve::{Location, Node};
use crate::broker::{Outcome, Stop};
use crate::confine::Reads;
use crate::gate::{Facts, git_alias};
use crate::held::{Change, Content, Held, HeldStore};
use crate::tasks::Caller;

/// What one session may have held back, in files and in bytes.
const MAX_HELD: (usize, usize) = (2000, 64 << 20);

static UNRESOLVED: Rule = Rule::block(
    "git-conflict",
    "the resolution of its conflict is held back, so git would commit the conflict markers",
    policy::rule::Remedy::By("run `supervise apply`"),
);

fn has_conflict(content: &[u8]) -> bool {
    content.lines().any(|line| line.starts_with(b"<<<<<<< "))
}

/// The session's own versions of mixed files.
pub struct Versions {
    pub store: HeldStore,
    pub private_store: HeldStore,
    /// Where the workspace's other sessions are found.
    pub(super) places: Places,
    /// The files of which the session may have a version from its start.
    private_paths: FxHashSet<PathBuf>,
    held: Mutex<FxHashMap<PathBuf, Arc<Held>>>,
    /// Reads check this first, to avoid taking the lock.
    has_held: AtomicBool,
    /// What has no event yet, since it will probably be taken back: the removal of a hook that an installer is about to
    /// write again, and a temporary file that is about to be renamed.
    unrecorded: Mutex<FxHashMap<PathBuf, (Caller, Rule)>>,
    /// The empty files that stand for new files whose content is held back, so that `stat` finds those.
    placeholders: Mutex<Vec<(Location, FileId, Caller)>>,
}

impl Versions {
    pub fn new(store: HeldStore, private_store: HeldStore, private_paths: FxHashSet<PathBuf>, places: Places) -> Self {
        let (held, has_held, unrecorded, placeholders) = Default::default();
        Self { store, private_store, places, private_paths, held, has_held, unrecorded, placeholders }
    }

    pub(super) fn held(&self, path: &Path) -> Option<Arc<Held>> {
        self.has_held.load(Ordering::SeqCst).then(|| self.held.lock().get(path).cloned())?
    }

    pub(super) fn has_any_below(&self, directory: &Path) -> bool {
        self.held.lock().keys().any(|path| paths::within(path, directory))
    }

    /// Whether the session may see something other than the real file at `path`.
    pub(super) fn may_differ(&self, path: &Path) -> bool {
        !self.private_paths.is_empty() && self.private_paths.contains(path) || self.held(path).is_some()
    }

    pub(super) fn is_removed(&self, path: &Path) -> bool {
        self.held(path).is_some_and(|held| held.change.is_removal())
    }

    /// What is held back for `path`, and its private values.
    fn changes(&self, path: &Path) -> [Option<Change>; 2] {
        let private = self.private_paths.contains(path).then(|| self.private_store.get(path).ok()).flatten().flatten();
        [self.held(path).map(|held| held.change.clone()), private.map(|private| private.change)]
    }
}

fn key_changes([held, private]: &[Option<Change>; 2]) -> KeyChanges {
    let keys = |change: &Option<Change>| match change {
        Some(Change::Keys { changes, .. }) => changes.clone(),
        _ => Vec::new(),
    };
    KeyChanges { held: keys(held), private: keys(private) }
}

/// The keys of the rules, if they agree on a format that has keys.
fn keys_of(rules: &[&MixedFile]) -> Option<Vec<GuardedKeys>> {
    let format: Format = rules.first()?.keys.format;
    let has_keys: bool = !matches!(format, Format::Opaque | Format::GitLink);
    (has_keys && rules.iter().all(|it| it.keys.format == format))
        .then(|| rules.iter().map(|it| it.keys.clone()).collect())
}

/// What the session has made of a mixed file. A content is `None` where there is no file.
pub(super) struct Write<'a> {
    pub path: &'a Path,
    pub caller: &'a Caller,
    pub real: Option<&'a [u8]>,
    pub real_mode: u32,
    pub new: Option<&'a [u8]>,
    pub mode: u32,
    /// Whether the writer is shown the session's version of the file.
    pub sees_own: bool,
}

/// What is to become of a [`Write`].
pub(super) struct Plan<'s> {
    pub landing: Vec<u8>,
    pub mode: u32,
    /// The file is new, and nothing of it lands.
    pub is_placeholder: bool,
    is_from_history: bool,
    held: Option<(&'s Rule, Change)>,
    private: Option<Change>,
    /// Set if this write adds to what is held back.
    objection: Option<Verdict<'s>>,
}

impl Write<'_> {
    /// The write as a change from `old`.
    fn whole(&self, old: Option<&[u8]>) -> Change {
        let [old, new] = [old, self.new].map(|content| content.map(|bytes| Content(bytes.to_vec())));
        Change::Whole { old, new }
    }
}

impl<'s> Plan<'s> {
    pub fn landing_all(write: &Write<'_>) -> Self {
        let landing: Vec<u8> = write.new.unwrap_or_default().to_vec();
        Self {
            landing,
            mode: write.mode,
            is_placeholder: false,
            is_from_history: false,
            held: None,
            private: None,
            objection: None,
        }
    }

    /// What the gate is asked before the plan is carried out.
    pub fn access<'a>(&'a self, write: &Write<'a>) -> Access<'a> {
        match self.is_from_history {
            true => Access::ONLY_THE_NAME,
            false => Access::Replace { old: write.real.unwrap_or_default(), new: &self.landing },
        }
    }

    pub fn holding_all(write: &Write<'_>, verdict: Verdict<'s>) -> Self {
        Self {
            landing: write.real.unwrap_or_default().to_vec(),
            mode: if write.real.is_some() { write.real_mode } else { write.mode },
            is_placeholder: write.real.is_none(),
            is_from_history: false,
            held: Some((verdict.rule, write.whole(write.real))),
            private: None,
            objection: Some(verdict),
        }
    }
}

impl Files {
    pub(super) fn mixed_rules(&self, caller: &Caller, path: &Path, node: Option<&Node>) -> Vec<&MixedFile> {
        let seen = self.provenance(caller, node);
        self.session.policy.files.mixed_rules(path, &Facts::new(path, &*self.session.inspector, &seen))
    }

    pub(super) fn is_mixed(&self, call: &Call<'_>, path: &Path, node: Option<&Node>) -> bool {
        !self.mixed_rules(&call.caller, path, node).is_empty()
    }

    /// Git trusts the size that `stat` gives, so it must get the real content of a file that it may commit.
    pub(super) fn sees_own_version(&self, call: &Call<'_>, path: &Path) -> bool {
        let may_commit = || paths::within(path, &call.session.policy.files.workspace) && is_in_working_tree(path);
        call.session.filter.mode.reads == Reads::Brokered && !(is_git(call) && may_commit())
    }

    /// The content that the caller is to read, unless that is the real one.
    pub(super) fn own_version(&self, call: &Call<'_>, node: &Node) -> Outcome<Option<Vec<u8>>> {
        if !node.stat.is_file() || !self.versions.may_differ(&node.path) {
            return Ok(None);
        }
        let real: Vec<u8> = self.readable_content(node, MAX_SIZE)?;
        match self.sees_own_version(call, &node.path) {
            true => self.version_of(call, &node.path, &real),
            false if has_conflict(&real) => {
                Err(call.refuse("read", text::path(&node.path), &UNRESOLVED, Errno::EACCES))
            }
            false => Ok(None),
        }
    }

    pub(super) fn version_of(&self, call: &Call<'_>, path: &Path, real: &[u8]) -> Outcome<Option<Vec<u8>>> {
        let changes: [Option<Change>; 2] = self.versions.changes(path);
        let rules: Vec<&MixedFile> = self.mixed_rules(&call.caller, path, None);
        // Once someone else has changed the real file, the session sees that.
        let is_seen = |old: &Option<Content>| {
            old.as_ref().map_or(&[][..], |old| &old.0) == real && !rules.iter().any(|it| it.keys.is_unseen)
        };
        match (&changes, keys_of(&rules)) {
            ([Some(Change::Whole { old, new }), _], _) if is_seen(old) => Ok(Some(new.clone().ok_or(Errno::ENOENT)?.0)),
            ([_, Some(Change::Whole { new: Some(new), .. })], None) => Ok(Some(new.0.clone())),
            (_, None) => Ok(rules.iter().any(|mixed| mixed.keys.has_private_keys()).then(Vec::new)),
            (_, Some(keys)) => {
                call.inspector().overlay(keys, real, key_changes(&changes)).map_err(|it| unanswered(call, path, &it))
            }
        }
    }

    /// What the session has made of the file in the end, with all that is held back. `real` is what has landed.
    pub(super) fn last_version(&self, caller: &Caller, path: &Path, real: Option<&[u8]>) -> Option<Vec<u8>> {
        match self.versions.held(path).map(|held| held.change.clone()) {
            None => real.map(<[u8]>::to_vec),
            Some(Change::Whole { old, new }) => new.filter(|_| old.as_ref().map(|it| &it.0[..]) == real).map(|it| it.0),
            Some(Change::Keys { changes, .. }) => {
                let keys: Vec<GuardedKeys> = keys_of(&self.mixed_rules(caller, path, None))?;
                let changes = KeyChanges { held: changes, private: Vec::new() };
                self.session.inspector.overlay(keys, real.unwrap_or_default(), changes).ok()?
            }
        }
    }

    pub(super) fn plan(&self, write: &Write<'_>, inspector: &dyn Inspector) -> Result<Plan<'_>, Failure> {
        let rules: Vec<&MixedFile> = self.mixed_rules(write.caller, write.path, None);
        // To resolve a conflict with one side's version is to check that version out.
        if let Some(new) = write.new.filter(|_| write.real.is_some_and(has_conflict) && write.mode == write.real_mode)
            && inspector.history_has(write.path, new)?
        {
            return Ok(Plan { is_from_history: true, ..Plan::landing_all(write) });
        }
        // A copy of the project's committed example is what its authors ask for.
        if rules.iter().all(|it| it.keys.format == Format::Dotenv && !it.rule.locked) && !rules.is_empty() {
            for example in policy::masks::examples_of(write.path).filter(|example| example.exists()) {
                if write.new.is_some() && inspector.head_content(&example)?.as_deref() == write.new {
                    return Ok(Plan { is_from_history: true, ..Plan::landing_all(write) });
                }
            }
        }
        match keys_of(&rules).filter(|_| write.new.is_some()) {
            Some(keys) => self.plan_by_keys(write, &rules, keys, inspector),
            None => Ok(self.plan_whole(write, &rules, inspector)),
        }
    }

    fn plan_whole<'s>(&'s self, write: &Write<'_>, rules: &[&'s MixedFile], inspector: &dyn Inspector) -> Plan<'s> {
        let is_changed: bool = write.real != write.new || write.real_mode != write.mode;
        match rules.iter().find(|mixed| mixed.keys.format == Format::Opaque) {
            // Its empty file stays, or a later session would find nothing to open.
            Some(mixed) if mixed.keys.has_private_keys() => {
                let plan: Plan<'_> = Plan::holding_all(write, (&mixed.rule).into());
                Plan { private: Some(write.whole(None)), is_placeholder: false, held: None, objection: None, ..plan }
            }
            Some(mixed) if is_changed => Plan::holding_all(write, (&mixed.rule).into()),
            _ if rules.is_empty() => Plan::landing_all(write),
            _ => {
                let seen = self.provenance(write.caller, None);
                let access =
                    Access::Replace { old: write.real.unwrap_or_default(), new: write.new.unwrap_or_default() };
                match self.session.gate().decide_file(&Facts::new(write.path, inspector, &seen), access) {
                    verdict if verdict.decision() == Decision::Block => Plan::holding_all(write, verdict),
                    _ => Plan::landing_all(write),
                }
            }
        }
    }

    fn plan_by_keys<'s>(
        &'s self,
        write: &Write<'_>,
        rules: &[&'s MixedFile],
        keys: Vec<GuardedKeys>,
        inspector: &dyn Inspector,
    ) -> Result<Plan<'s>, Failure> {
        let (real, new) = (write.real.unwrap_or_default(), write.new.unwrap_or_default());
        let format: Format = rules[0].keys.format;
        let earlier: KeyChanges = key_changes(&self.versions.changes(write.path));
        let proposal = Proposal {
            rules: keys,
            real: real.to_vec().into(),
            new: new.to_vec().into(),
            earlier,
            saw_earlier: write.sees_own,
        };
        let Division { landing, changes, objection } = inspector.divide(proposal)?;
        let objection: Option<Verdict<'_>> = objection.map(|(rule, detail)| Verdict::about(&rules[rule].rule, detail));
        let by_keys = |changes: Vec<KeyChange>| Change::Keys { format, changes };
        let is_placeholder: bool = write.real.is_none() && landing.is_empty() && !new.is_empty();
        let (held, private): (Option<Change>, Option<Change>) = match changes {
            Some(KeyChanges { held, private }) => ((!held.is_empty()).then(|| by_keys(held)), Some(by_keys(private))),
            None => (Some(write.whole((!is_placeholder).then_some(&landing[..]))), None),
        };
        let known = || {
            rules
                .iter()
                .map(|it| &it.rule)
                .find(|it| self.versions.held(write.path).is_some_and(|held| held.rule == it.id))
        };
        // The record has one rule for all its keys, so a locked one must stay.
        let latest: Option<&Rule> = objection.as_ref().map(|verdict| verdict.rule);
        let rule: &Rule = known().filter(|rule| rule.locked).or(latest).or_else(known).unwrap_or(&rules[0].rule);
        Ok(Plan {
            landing: landing.into_vec(),
            is_placeholder,
            is_from_history: false,
            held: held.map(|it| (rule, it)),
            private,
            objection,
            mode: write.mode,
        })
    }

    /// Stores what the plan does not let land. After an error, the write must not seem to have succeeded.
    pub(super) fn keep(&self, write: &Write<'_>, plan: &Plan<'_>, call: &'static str) -> io::Result<()> {
        let (versions, path) = (&self.versions, write.path);
        let record = |rule: &str, is_locked: bool, change: &Change| Held {
            path: path.to_owned(),
            rule: rule.to_owned(),
            is_locked,
            is_staged: self.session.policy.files.origin.is_some(),
            mode: write.mode,
            change: change.clone(),
            masked: None,
        };
        if let Some(private) = plan.private.as_ref().filter(|_| versions.private_paths.contains(path)) {
            match private.size() {
                0 => versions.private_store.remove(path)?,
                _ => versions.private_store.put(&record("", false, private))?,
            }
        }
        let Some((rule, change)) = &plan.held else {
            // The writer was not shown a change that was made to another version of the file, so it has not undone that.
            let is_unshown = |held: Arc<Held>| match &held.change {
                Change::Whole { old: Some(old), .. } => Some(&old.0[..]) != write.real,
                _ => false,
            };
            if !versions.held(path).is_some_and(is_unshown) {
                self.forget_held(path);
            }
            return Ok(());
        };
        let held: Held = record(&rule.id, rule.locked, change);
        let mut all = versions.held.lock();
        let others = all.values().filter(|other| other.path != path);
        let (count, size) = others.fold((1, change.size()), |sum, other| (sum.0 + 1, sum.1 + other.change.size()));
        if count > MAX_HELD.0 || size > MAX_HELD.1 {
            let limit: String = format!("{} files or {} MiB", MAX_HELD.0, MAX_HELD.1 >> 20);
            return Err(io::Error::other(format!("no more than {limit} can be held back")));
        }
        if let Some(outside) = self.path_for_apply(path).filter(|_| !rule.quiet) {
            versions.store.put(&Held { path: outside, ..held.clone() })?;
        }
        let is_first: bool = all.insert(path.to_owned(), Arc::new(held)).is_none();
        versions.has_held.store(true, Ordering::SeqCst);
        drop(all);
        let mut unrecorded = versions.unrecorded.lock();
        let is_new: bool = unrecorded.remove(path).is_some() || is_first;
        // A verdict with no detail would say nothing that the first one on this file did not.
        match plan.objection.as_ref().filter(|verdict| is_new || verdict.detail.is_some()) {
            _ if change.is_removal() || write.real.is_none() && looks_temporary(path) => {
                unrecorded.insert(path.to_owned(), (write.caller.clone(), (*rule).clone()));
            }
            Some(verdict) => self.session.gate().hold(write.caller, call, path, verdict),
            None => {}
        }
        Ok(())
    }

    /// Records the removals that are still held back when their command is over, and at the end the temporary files.
    pub fn record_unrecorded(&self, is_end: bool) {
        let mut unrecorded = self.versions.unrecorded.lock();
        for (path, (caller, rule)) in unrecorded.extract_if(|path, _| is_end || !looks_temporary(path)) {
            let detail: Option<String> = self.versions.is_removed(&path).then(|| "it removes the file".to_owned());
            self.session.gate().hold(&caller, "close", &path, &Verdict::with(&rule, detail));
        }
    }

    /// Where a held change would land. A staged copy's own git files have no such place.
    fn path_for_apply(&self, path: &Path) -> Option<PathBuf> {
        let policy = &self.session.policy.files;
        match policy.origin.as_ref().zip(paths::below(path, &policy.workspace)) {
            Some((origin, inside)) => is_in_working_tree(path).then(|| paths::join(&origin.path, inside)),
            None => Some(path.to_owned()),
        }
    }

    pub(super) fn forget_held(&self, path: &Path) {
        if self.versions.held(path).is_some() {
            self.versions.held.lock().remove(path);
            self.versions.unrecorded.lock().remove(path);
            self.path_for_apply(path).iter().for_each(|outside| self.versions.store.remove(outside).log_error());
        }
    }

    /// Holds back the removal of `node`, or with `mode` a change of its mode. The call succeeds, and nothing changes.
    pub(super) fn hold_in_place(&self, call: &Call<'_>, node: &Node, mode: Option<u32>) -> Outcome<()> {
        drop(self.judge_file(call, node, Access::ONLY_THE_NAME)?);
        let real: Vec<u8> = self.content(node, MAX_SIZE)?;
        let new: Option<Vec<u8>> = match mode {
            Some(_) => Some(self.version_of(call, &node.path, &real)?.unwrap_or(real.clone())),
            None => None,
        };
        let real_mode: u32 = node.stat.permissions();
        let write = Write {
            path: &node.path,
            caller: &call.caller,
            real: (!self.is_placeholder(node)).then_some(&real[..]),
            real_mode,
            new: new.as_deref(),
            mode: mode.unwrap_or(real_mode),
            sees_own: true,
        };
        let plan: Plan<'_> = self.plan(&write, call.inspector()).map_err(|it| unanswered(call, &node.path, &it))?;
        call.require_answers()?;
        call.confirm()?;
        self.keep(&write, &plan, call.name).map_err(|error| unkept(call, &node.path, &error))
    }

    pub(super) fn add_placeholder(&self, location: &Location, id: FileId, caller: &Caller) {
        let mut all = self.versions.placeholders.lock();
        all.retain(|(known, ..)| known.path != location.path);
        all.push((location.clone(), id, caller.clone()));
    }

    pub(super) fn is_placeholder(&self, node: &Node) -> bool {
        node.stat.size == 0 && self.versions.placeholders.lock().iter().any(|(_, id, _)| *id == node.stat.id)
    }

    /// Removes the placeholders below `directory`. No lock may be held.
    pub fn remove_placeholders(&self, directory: &Path) {
        let is_below = |(location, ..): &mut (Location, FileId, Caller)| paths::within(&location.path, directory);
        let found: Vec<(Location, FileId, Caller)> =
            self.versions.placeholders.lock().extract_if(.., is_below).collect();
        found.iter().for_each(|(location, id, caller)| self.remove_if_empty(caller, *id, location));
    }
}

/// Only the time of an event depends on this guess.
fn looks_temporary(path: &Path) -> bool {
    let name: &[u8] = paths::name(path);
    name.contains_str("tmp") || name.starts_with(b"sed") && name.len() == 9
}

/// Whether git could take the file for part of a project.
pub(super) fn is_in_working_tree(path: &Path) -> bool {
    !git_alias::is_in_dot_git(path) && git_alias::unnamed_git_directory_of(path).is_none()
}

/// Makes the call wait for the parser, or refuses it if the parser has failed.
pub(super) fn unanswered(call: &Call<'_>, path: &Path, failure: &Failure) -> Stop {
    Files::admit(call, path, Access::Write, &failure.verdict()).err().unwrap_or(Errno::EIO.into())
}

pub(super) static UNKEPT: Rule =
    Rule::block("cannot-hold", "the change must be held back, and cannot be stored", policy::rule::Remedy::Never);

pub(super) fn unkept(call: &Call<'_>, path: &Path, error: &io::Error) -> Stop {
    Files::admit(call, path, Access::Write, &Verdict::about(&UNKEPT, error.to_string()))
        .err()
        .unwrap_or(Errno::EIO.into())
}
