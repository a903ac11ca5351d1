//! Saves the old state before a change. A change that cannot be saved needs a person's consent.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use base::{paths, text};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use policy::files::{Access, Assume};
use policy::rule::Remedy;
use policy::{Action, Decision, Rule, Verdict};
use store::cap::WouldEvict;
use store::state::State;
use store::{Consent, Coverage, Existing, Keeps, Target, Transaction, Unsaved, Writer};
use sys::fs;
use sys::fs::Stat;

use super::Files;
use super::irreplaceable::Effect;
use super::judge::Judged;
use crate::broker::call::Call;
use crate::broker::resolve::{Node, too_long};
use crate::broker::wait::Wait;
use crate::broker::{Outcome, Stop, errno_of};
use crate::gate::{self, Permit};
use crate::tasks::Image;

const MORE_ROOM: Remedy = Remedy::By(
    "raise `undo.max_size` in ~/.config/supervise/config.toml, free disk space, or list the directory under `files.state`",
);
static UNSAVED: Rule =
    Rule::fixed("cannot-save", Decision::Review, "its old state cannot be saved for undo", MORE_ROOM);
static EVICTS: Rule = Rule::fixed(
    "evict-snapshots",
    Decision::Review,
    "saving its old state takes the room of a session from the last day",
    MORE_ROOM,
);
static UNRECORDED: Rule = Rule::block(
    "cannot-save",
    "the change cannot be recorded for undo",
    Remedy::By("raise `undo.max_size` or free disk space; if the state directory was removed, start a new session"),
);

/// Lets the undo recorder read a [`Node`].
pub(super) struct Readable<'a> {
    node: &'a Node,
    files: &'a Files,
}

impl Existing for Readable<'_> {
    fn stat(&self) -> &Stat {
        &self.node.stat
    }

    fn open(&self) -> nix::Result<File> {
        self.files.open_for_reading(self.node)
    }

    fn link_target(&self) -> nix::Result<OsString> {
        nix::fcntl::readlinkat(&self.node.handle, "")
    }
}

/// A change that modifies an inode, rather than a directory entry.
#[derive(Clone, Copy)]
pub(super) enum InPlace {
    Content(Keeps),
    Mode(u32),
}

/// A change that has been judged and recorded, and whose old state is saved.
pub(super) struct Prepared {
    pub permit: Permit,
    pub transaction: Transaction,
}

impl Prepared {
    /// Writes the undo journal's records for `path`, and then runs `effect`.
    pub fn commit<T>(
        self,
        call: &Call<'_>,
        path: &Path,
        writer: Writer,
        effect: impl FnOnce(&Permit) -> nix::Result<T>,
    ) -> Outcome<(Permit, T)> {
        let committed: io::Result<nix::Result<T>> = self.transaction.commit(writer, || effect(&self.permit));
        Ok((self.permit, committed.map_err(|error| unrecorded(call, path, &error))??))
    }
}

impl Files {
    pub(super) fn begin(&self, call: &Call<'_>) -> Transaction {
        let image: &Image = &call.caller.image;
        let mut transaction: Transaction = self.recorder().begin(&image.author);
        transaction.brings_work_of_others = image.names.iter().chain(&image.ancestors).any(|name| name == b"git-stash");
        transaction
    }

    pub(super) fn readable<'a>(&'a self, node: &'a Node) -> Readable<'a> {
        Readable { node, files: self }
    }

    /// Judges a change to one path, saves the old state, and records the event. The new state is recorded as unknown,
    /// and is read from disk later.
    pub(super) fn prepare(
        &self,
        call: &Call<'_>,
        path: &Path,
        node: Option<&Node>,
        access: Access<'_>,
    ) -> Outcome<Prepared> {
        let judged: Judged<'_> = self.judge_name(call, path, node, access)?;
        let mut transaction: Transaction = self.begin(call);
        self.save_replaced(call, &mut transaction, path, node, State::Unknown)?;
        Ok(Prepared { permit: Self::announce(call, path, judged)?, transaction })
    }

    /// Like [`Self::prepare`], for a change to the inode, which affects every hard link to it.
    pub(super) fn prepare_in_place(
        &self,
        call: &Call<'_>,
        node: &Node,
        access: Access<'_>,
        change: InPlace,
    ) -> Outcome<Prepared> {
        let judged: Judged<'_> = self.judge_file(call, node, access)?;
        self.expect_copy(call, node);
        let others: Vec<PathBuf> = self.other_names(call, node)?;
        for name in &others {
            self.judge_name(call, name, Some(node), access)?;
        }
        let mut transaction: Transaction = self.begin(call);
        for name in others.iter().chain((!node.unlinked).then_some(&node.path)) {
            self.save_in_place(call, &mut transaction, name, node, change)?;
        }
        self.links.changing(&node.stat);
        Ok(Prepared { permit: Self::announce(call, &node.path, judged)?, transaction })
    }

    /// Records the event of a change that is about to happen.
    pub(super) fn announce(call: &Call<'_>, path: &Path, judged: Judged<'_>) -> Outcome<Permit> {
        call.confirm()?;
        Self::admit(call, path, Access::Write, &judged.verdict)
    }

    pub(super) fn save_in_place(
        &self,
        call: &Call<'_>,
        transaction: &mut Transaction,
        path: &Path,
        node: &Node,
        change: InPlace,
    ) -> Outcome<()> {
        let effect: Effect<'_> = match change {
            InPlace::Content(Keeps::Content) => Effect::Appends,
            InPlace::Content(_) => Effect::Overwrites,
            InPlace::Mode(_) => Effect::Keeps,
        };
        let Some(target) = self.target(call, transaction, path, Some(node), effect)? else { return Ok(()) };
        save(call, transaction, path, |transaction| match change {
            InPlace::Content(keeps) => transaction.write(target, &self.readable(node), keeps),
            InPlace::Mode(mode) => transaction.set_mode(target, &self.readable(node), mode),
        })
    }

    /// Saves the current state of `path` before it becomes `after`. `node` is the file there now, if any.
    pub(super) fn save_replaced(
        &self,
        call: &Call<'_>,
        transaction: &mut Transaction,
        path: &Path,
        node: Option<&Node>,
        after: State,
    ) -> Outcome<()> {
        let effect: Effect<'_> = if after.is_absent() { Effect::Removes } else { Effect::Overwrites };
        let Some(target) = self.target(call, transaction, path, node, effect)? else { return Ok(()) };
        self.save_target(call, transaction, target, node, after)
    }

    pub(super) fn save_target(
        &self,
        call: &Call<'_>,
        transaction: &mut Transaction,
        target: Target<'_>,
        node: Option<&Node>,
        after: State,
    ) -> Outcome<()> {
        let readable: Option<Readable<'_>> = node.map(|node| self.readable(node));
        let existing: Option<&dyn Existing> = readable.as_ref().map(|readable| readable as _);
        save(call, transaction, target.path, |transaction| transaction.replace(target, existing, after.clone()))
    }

    /// Returns how undo covers `path`, or `None` if it does not. `node` is the file there now, if any.
    pub(super) fn target<'p>(
        &self,
        call: &Call<'_>,
        transaction: &mut Transaction,
        path: &'p Path,
        node: Option<&Node>,
        effect: Effect<'_>,
    ) -> Outcome<Option<Target<'p>>> {
        let Some(granted) = call.session.policy.files.saved_below(path) else {
            return Ok(self.is_record_at_stake(call, transaction, path, node, effect).then(|| path.into()));
        };
        if paths::bytes(path).len() >= libc::PATH_MAX as usize {
            return Err(too_long(call).into());
        }
        if let Some(is_rebuildable) = transaction.known_as_rebuildable(path) {
            return Ok(Some(Target { path, is_rebuildable }));
        }
        // A marker file that the session created does not count, or it could disguise existing work as build output.
        let is_old = |path: &Path| fs::stat_at(AT_FDCWD, path).is_ok_and(|stat| !self.origins.made(&stat));
        let vouches = |marker: &Path, directory: &Path| {
            match marker.exists() {
                true if is_old(directory) => {
                    !transaction.was_absent(marker) && is_made_by_tool(call, marker, directory)
                }
                true => true,
                // Some tools write the marker last.
                false => marker == path && node.is_none() && !is_old(directory),
            }
        };
        let mut rebuildable = self.rebuildable.lock();
        let root: &Path = match rebuildable.coverage(path, granted, vouches) {
            Coverage::Saved => return Ok(Some(path.into())),
            Coverage::Root if node.is_some_and(|node| !node.stat.is_dir()) => return Ok(Some(path.into())),
            Coverage::Root => path,
            Coverage::Skipped(length) => paths::path(&paths::bytes(path)[..length]),
        };
        // Undo would otherwise remove an old directory under its new name.
        if matches!(effect, Effect::Moves { top, .. } if paths::within(root, top)) && is_old(root) {
            return Ok(Some(path.into()));
        }
        let is_new: bool = match transaction.known_as_rebuildable(root) {
            // Nothing told what the directory would be when the session made it.
            Some(false) if rebuildable.is_environment(root) => {
                if !transaction.was_absent(root) || is_old(root) {
                    return Ok(Some(path.into()));
                }
                transaction.mark_rebuildable(root).map_err(|error| unrecorded(call, path, &error))?;
                true
            }
            Some(is_rebuildable) => is_rebuildable,
            None if root != path => false,
            None if node.is_some() => {
                rebuildable.old.insert(path.to_owned());
                false
            }
            None => !rebuildable.old.contains(path),
        };
        if !is_new && node.is_some_and(|node| self.is_patch_at_stake(call, path, node, effect)) {
            return Ok(Some(path.into()));
        }
        if !is_new && base::paths::git_directory_of(root).is_none() && !rebuildable.changed.contains(root) {
            // What git tracks is source, whatever its directory is called.
            if call.inspector().tracks(root) != Ok(false) {
                return Ok(Some(path.into()));
            }
            transaction.note_unsaved(root).map_err(|error| unrecorded(call, path, &error))?;
            rebuildable.changed.insert(root.to_owned());
        }
        Ok(is_new.then_some(Target { path, is_rebuildable: true }))
    }
}

/// An earlier session may have left `marker` in the user's sources. So a directory is not taken for a tool's output if git
/// tracks it, or if a marker inside it is younger than the directory itself.
pub(super) fn is_made_by_tool(call: &Call<'_>, marker: &Path, directory: &Path) -> bool {
    const SECOND: i64 = 1_000_000_000;
    let came_together = || {
        let [Ok(marker), Ok(directory)] = [marker, directory].map(|path| fs::stat_at(AT_FDCWD, path)) else {
            return false;
        };
        // An old file that is renamed keeps its birth time. virtualenv writes the marker again after it has installed pip.
        (marker.id.born - directory.id.born).abs() <= 2 * SECOND && marker.changed - directory.id.born <= 60 * SECOND
    };
    (marker.parent() != Some(directory) || came_together()) && call.inspector().tracks(directory) == Ok(false)
}

/// Runs one step of saving `path`. If the step would lose the content or evict recent sessions, a person is asked.
pub(super) fn save<T>(
    call: &Call<'_>,
    transaction: &mut Transaction,
    path: &Path,
    mut step: impl FnMut(&mut Transaction) -> Result<T, Unsaved>,
) -> Outcome<T> {
    transaction.consent = Consent::Nothing;
    loop {
        let error: io::Error = match step(transaction) {
            Ok(done) => return Ok(done),
            Err(Unsaved::Large(copy)) if Files::is_unlocked(call) => {
                transaction.unlocked(|| copy.make());
                continue;
            }
            Err(Unsaved::Large(copy)) => return Err(Stop::Wait(Wait::Work(Box::new(move || copy.make())))),
            Err(Unsaved::Content(error)) if transaction.consent != Consent::LoseContent => error,
            Err(Unsaved::Content(error) | Unsaved::Record(error)) => return Err(unrecorded(call, path, &error)),
        };
        let (rule, consent, loss): (&Rule, Consent, &str) = match WouldEvict::of(&error) {
            Some(_) if transaction.consent == Consent::Nothing => {
                (&EVICTS, Consent::EvictRecentSessions, "those sessions can no longer be undone")
            }
            _ => (&UNSAVED, Consent::LoseContent, "its present content, for good: `supervise undo` cannot put it back"),
        };
        let action = Action::File { path, access: Access::Write, facts: &Assume(false) };
        match call.admit_with(&action, &Verdict::about(rule, error.to_string()), &|| Some(loss.to_owned())) {
            Err(stop @ Stop::Fail(Errno::EACCES)) => {
                super::git_failure::note_refusal(call, path, &stop);
                return Err(errno_for(&error).into());
            }
            answered => drop(answered?),
        }
        transaction.consent = consent;
    }
}

fn errno_for(error: &io::Error) -> Errno {
    if error.kind() == io::ErrorKind::StorageFull { Errno::ENOSPC } else { errno_of(error) }
}

fn unrecorded(call: &Call<'_>, path: &Path, error: &io::Error) -> Stop {
    let verdict: Verdict<'_> = Verdict::about(&UNRECORDED, error.to_string());
    call.session.record_refusal(gate::entry(&call.caller, call.name, "write", text::path(path), &verdict, || None));
    errno_for(error).into()
}
