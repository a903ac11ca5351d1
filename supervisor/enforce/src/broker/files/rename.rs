//! Handles `rename`. For a directory, the old and the new path of everything below it are judged.

use std::path::{Path, PathBuf};

use base::{files, paths};
use nix::errno::Errno;
use nix::fcntl::{RenameFlags, renameat2};
use nix::unistd::UnlinkatFlags;
use policy::files::Access;
use policy::mixed::MAX_SIZE;
use policy::{Decision, Verdict, files as rules};
use rustc_hash::FxHashSet;
use store::state::State;
use store::{Departure, SMALL_SIZE, Target, Transaction, Writer};
use sys::fs;
use sys::fs::Stat;

use super::Files;
use super::irreplaceable::Effect;
use super::judge::Judged;
use super::mixed::is_in_working_tree;
use super::save::{Prepared, save};
use crate::broker::call::Call;
use crate::broker::request::PathAt;
use crate::broker::resolve::{Location, Node};
use crate::broker::{Outcome, Stop};
use crate::gate::{Permit, git_alias};

/// One path that a rename changes. It holds no handle, because a directory may have more files than we can keep open.
pub(super) struct Move {
    pub old: PathBuf,
    pub new: PathBuf,
    pub stat: Stat,
    /// Whether the file becomes the session's own. The session could use it before, so its new name must not lock it
    /// out.
    claims: bool,
    /// Whether no rule protected the file under its old name.
    pub is_free: bool,
}

impl Files {
    pub(super) fn rename(&self, call: &Call<'_>, from: &PathAt, to: &PathAt, flags: u32) -> Outcome<()> {
        let (exchange, no_replace) = (flags == libc::RENAME_EXCHANGE, flags == libc::RENAME_NOREPLACE);
        if flags != 0 && !exchange && !no_replace {
            return Err(Errno::EINVAL.into());
        }
        self.lock_changes(call);
        let from = self.procfs.location(call, from.directory, &from.path, Errno::EBUSY);
        let to =
            self.procfs.location(call, to.directory, &to.path, if no_replace { Errno::EEXIST } else { Errno::EBUSY });
        let (from, to) = match (from, to) {
            (Err(Stop::Fail(Errno::EBUSY)), Err(other)) => return Err(other),
            (from, to) => (from?, to?),
        };
        if fs::stat(&from.directory)?.id.device != fs::stat(&to.directory)?.id.device {
            return Err(Errno::EXDEV.into());
        }
        let (source, present) = (from.node()?.ok_or(Errno::ENOENT)?, to.node()?);
        match &present {
            Some(_) if no_replace => return Err(Errno::EEXIST.into()),
            None if exchange => return Err(Errno::ENOENT.into()),
            _ if from.path != to.path && paths::within(&to.path, &from.path) => return Err(Errno::EINVAL.into()),
            _ if from.path != to.path && paths::within(&from.path, &to.path) => {
                return Err(if exchange { Errno::EINVAL } else { Errno::ENOTEMPTY }.into());
            }
            Some(present) if exchange && to.slash && !present.stat.is_dir() => return Err(Errno::ENOTDIR.into()),
            _ if !source.stat.is_dir() && (from.slash || to.slash && !exchange) => return Err(Errno::ENOTDIR.into()),
            Some(present) if present.stat.id == source.stat.id => return Ok(()),
            Some(present) if !exchange => {
                self.check_replaceable(&source, present).map_err(|error| from.failure(to.failure(error)))?;
            }
            _ => {}
        }
        self.require_truthful_index(&source)?;
        let is_copied =
            || self.needs_copy(call, &source, &to, present.as_ref()) || self.is_mixed(call, &from.path, Some(&source));
        if !exchange && source.stat.is_file() && is_copied() {
            return self.rename_by_copy(call, from, &source, &to, present.as_ref());
        }
        // A draft and what is held back go by their paths, and `mv` copies the files one by one after this error.
        let is_bound = |node: &Node| self.versions.has_any_below(&node.path) || self.has_draft_below(&node.path);
        if present.iter().filter(|_| exchange).chain([&source]).any(is_bound) {
            return Err(Errno::EXDEV.into());
        }

        // A directory can hold any number of files, and other calls go on while they are judged and saved.
        if present.iter().chain([&source]).any(|node| node.stat.is_dir() || node.stat.size > SMALL_SIZE) {
            self.changes.reserve_and_unlock(call, &[&from.path, &to.path])?;
        }
        let judged: Judged<'_> = self.judge_removal(call, &source)?;
        let mut moves: Vec<Move> = self.judge_move(call, &source, &to.path)?;
        if let Some(present) = &present {
            self.judge_removal(call, present)?;
            if exchange {
                moves.extend(self.judge_move(call, present, &from.path)?);
            }
        }
        let mut transaction: Transaction = self.begin(call);
        transaction.describe_rename(&source.path, source.stat.id.inode);
        let mut replaced: Option<Target<'_>> = None;
        if let Some(present) = present.as_ref().filter(|_| !exchange) {
            replaced = self.target(call, &mut transaction, &present.path, Some(present), Effect::Overwrites)?;
            replaced
                .map(|it| self.save_target(call, &mut transaction, it, Some(present), State::Absent))
                .transpose()?;
        }
        self.save_moves(call, &mut transaction, &moves, [&source.path, &to.path], (present.is_some(), replaced))?;
        self.relock(call, &mut transaction)?;
        let arrival: Verdict<'_> =
            if judged.verdict.allows() { judged.verdict.clone() } else { (&rules::GRANTED).into() };
        let permit: Permit = Self::announce(call, &from.path, judged)?;
        let permit: Permit = Self::announce(call, &to.path, Judged { verdict: arrival, permit })?;

        present.iter().chain([&source]).for_each(|node| self.expect_copy(call, node));
        let (old, new) = (from.clone(), to.clone());
        let flags: RenameFlags = RenameFlags::from_bits_retain(flags);
        let rename = move || renameat2(&old.directory, old.name(), &new.directory, new.name(), flags);
        let rename = |permit: &Permit| {
            self.perform(permit, &[&from.path, &to.path], rename)?;
            present.iter().filter(|_| !exchange).for_each(|present| self.removed(call, present));
            if source.stat.is_dir() {
                call.session.vault.moved(&from.path, &to.path);
                paths::move_keys(&mut self.masked_copies.lock(), &from.path, &to.path);
            }
            self.links.moved(&call.session.policy.files, &moves);
            moves.iter().filter(|moved| moved.claims).for_each(|moved| self.origins.claim(&moved.stat));
            Ok(())
        };
        let prepared = Prepared { permit, transaction };
        prepared.commit(call, &from.path, Writer::Earlier, |permit| self.names.rename(|| rename(permit))).map(drop)?;
        // The lock is released first, because freeing a long list of moves is slow.
        call.held.borrow_mut().changes = None;
        Ok(())
    }

    /// Saves the moves for undo. All old paths are recorded before any new one, because `RENAME_EXCHANGE` has the same
    /// paths on both sides. `replaced` is the file at `to`, if it has been saved.
    fn save_moves(
        &self,
        call: &Call<'_>,
        transaction: &mut Transaction,
        moves: &[Move],
        [from, to]: [&Path; 2],
        (replaces, replaced): (bool, Option<Target<'_>>),
    ) -> Outcome<()> {
        let is_covered = |path: &Path| call.session.policy.files.saved_below(path).is_some();
        let mut departures: Vec<Departure> = Vec::with_capacity(moves.len());
        let let_others_record = |transaction: &mut Transaction| {
            if Self::is_unlocked(call) {
                transaction.let_others_in();
            }
        };
        let mut is_top_recorded: bool = true;
        for moved in moves {
            let_others_record(transaction);
            let node: Node = Node::at(&moved.old)?;
            let top: &Path = if paths::within(&moved.old, from) { from } else { to };
            let effect: Effect<'_> = Effect::Moves { top, to: &moved.new };
            let target: Option<Target<'_>> = self.target(call, transaction, &moved.old, Some(&node), effect)?;
            // Undo will not move this directory back, so it must not take single files out of it.
            if moved.old == top {
                is_top_recorded = target.is_some();
            }
            departures.push(match target {
                Some(target) if is_top_recorded && is_covered(&moved.new) => {
                    save(call, transaction, &moved.old, |transaction| {
                        transaction.leave(target, &self.readable(&node), replaces)
                    })?
                }
                // Nothing would save the file at its new path, so for undo this is a deletion.
                Some(target) => {
                    self.save_target(call, transaction, target, Some(&node), State::Absent)?;
                    Departure::UNRECORDED
                }
                None => Departure::UNRECORDED,
            });
        }
        // The transaction knows a new rebuildable directory only once it is committed.
        let mut new_roots: FxHashSet<&Path> = FxHashSet::default();
        for (moved, departure) in moves.iter().zip(&departures) {
            let_others_record(transaction);
            let is_in_new_root: bool = !new_roots.is_empty() && moved.new.ancestors().any(|it| new_roots.contains(it));
            let target: Option<Target<'_>> = match self.target(call, transaction, &moved.new, None, Effect::Keeps)? {
                _ if departure.needs_cover => Some(moved.new.as_path().into()),
                None if is_in_new_root => Some(Target { path: &moved.new, is_rebuildable: true }),
                target => target.or(replaced.filter(|it| it.path == moved.new)),
            };
            let Some(target) = target else { continue };
            if target.is_rebuildable && !is_in_new_root {
                new_roots.insert(&moved.new);
            }
            save(call, transaction, &moved.new, |transaction| transaction.arrive(target, departure))?;
        }
        Ok(())
    }

    /// Checks that `source` can replace `present`. The kernel would refuse these cases too, but only after we had
    /// recorded existing paths as absent.
    fn check_replaceable(&self, source: &Node, present: &Node) -> nix::Result<()> {
        match (source.stat.is_dir(), present.stat.is_dir()) {
            (true, false) => Err(Errno::ENOTDIR),
            (false, true) => Err(Errno::EISDIR),
            (true, true) if !self.list(&present.path)?.is_empty() => Err(Errno::ENOTEMPTY),
            _ => Ok(()),
        }
    }

    fn list(&self, directory: &Path) -> nix::Result<Vec<files::Entry>> {
        let listed = directory.to_owned();
        self.unconfined.run(&[directory], move || files::list(&listed))
    }

    fn rename_by_copy(
        &self,
        call: &Call<'_>,
        from: Location,
        source: &Node,
        to: &Location,
        present: Option<&Node>,
    ) -> Outcome<()> {
        let name: String = self.reserve_for_copy(call, &from.path, to)?;
        let leaving: Verdict<'_> = self.removal_verdict(call, source)?;
        if Self::holds_removal(call, source, &leaving) {
            self.install_copy(call, source, to, present, name)?;
            return self.hold_in_place(call, source, None);
        }
        let permit: Permit = Self::pass(call, &source.path, Access::Write, leaving)?.permit;
        // This first save is a trial. If the source cannot be saved, the rename fails before it is half done.
        let mut transaction: Transaction = self.begin(call);
        self.save_replaced(call, &mut transaction, &source.path, Some(source), State::Absent)?;
        drop(transaction);
        self.install_copy(call, source, to, present, name)?;
        let mut transaction: Transaction = self.begin(call);
        self.save_replaced(call, &mut transaction, &source.path, Some(source), State::Absent)?;
        self.unlink(call, Prepared { permit, transaction }, from, source, UnlinkatFlags::NoRemoveDir)
    }

    /// Judges `top` at its new path `destination`, and the move of everything below it.
    fn judge_move(&self, call: &Call<'_>, top: &Node, destination: &Path) -> Outcome<Vec<Move>> {
        let mut moves = vec![self.judge_arrival(call, top, destination.to_owned())?];
        let mut next = 0;
        while let Some(directory) = moves.get(next) {
            next += 1;
            let (entries, new_directory) = match directory.stat.is_dir() {
                true => (self.list(&directory.old)?, directory.new.clone()),
                false => continue,
            };
            for entry in entries {
                let (node, new) = (Node::at(&entry.path)?, paths::join(&new_directory, paths::name(&entry.path)));
                moves.push(self.judge_descendant(call, &node, new, &top.path)?);
            }
        }
        Ok(moves)
    }

    /// Judges a file that moves with its directory. A protected file may move if the same rule protects it afterwards.
    fn judge_descendant(&self, call: &Call<'_>, node: &Node, new: PathBuf, top: &Path) -> Outcome<Move> {
        let leaving = self.removal_verdict(call, node)?;
        // The new git directory does not exist yet, so only the old one can tell that this is one of its files.
        for directory in git_alias::possible_git_directories(&node.path).filter(|it| paths::within(it, top)) {
            let inside: &[u8] = paths::below(&node.path, directory).unwrap_or_default();
            let moved: &Path = new.ancestors().nth(paths::path(inside).iter().count()).unwrap_or(&new);
            if !git_alias::is_known_by_name(moved) && git_alias::is_git_directory(directory, b"") {
                self.judge_arrival(call, node, git_alias::below_dot_git(moved, inside))?;
            }
        }
        let rule_by_name =
            |path| call.session.policy.files.mixed_rules(path, &rules::Assume(false)).first().map(|it| &it.rule.id);
        let keeps_its_standing = || {
            let mut directories =
                node.path.ancestors().zip(new.ancestors()).take_while(|(old, _)| paths::within(old, top));
            // What was guarded all along holds nothing of the session's, and a clone that moves whole is still its own.
            rule_by_name(&new).is_some_and(|rule| Some(rule) == rule_by_name(&node.path))
                && is_in_working_tree(&node.path)
                && (!self.origins.made(&node.stat) && self.is_mixed(call, &node.path, Some(node))
                    || directories.any(|(old, new)| self.is_new_checkout(old, new)))
        };
        let is_named = call.session.policy.files.is_named_mixed_file(&new);
        if leaving.allows() && !node.stat.is_symlink() && !is_named && keeps_its_standing() {
            return Ok(Move { old: node.path.clone(), new, stat: node.stat, claims: false, is_free: false });
        }
        if leaving.allows() {
            return self.judge_arrival(call, node, new);
        }
        let there = self.verdict(call, &new, Some(node), Access::Write);
        if !std::ptr::eq(there.rule, leaving.rule)
            || node.stat.is_dir()
            || is_named
            || !rules::goes_by_name(leaving.rule)
        {
            // Both paths are judged, so that approving the old path does not bypass a rule on the new one.
            let arrival = (leaving.decision() == Decision::Review)
                .then(|| self.judge_arrival(call, node, new.clone()))
                .transpose()?;
            drop(Self::admit(call, &node.path, Access::Write, &leaving)?);
            return Ok(arrival.ok_or(Errno::EACCES)?);
        }
        Ok(Move { old: node.path.clone(), new, stat: node.stat, claims: false, is_free: false })
    }

    fn judge_arrival(&self, call: &Call<'_>, node: &Node, new: PathBuf) -> Outcome<Move> {
        let policy = &call.session.policy.files;
        if node.stat.is_dir() {
            self.judge_name(call, &new, None, Access::Directory)?;
        } else if node.stat.is_symlink() {
            self.judge_name(call, &new, None, Access::Symlink(&node.link_target()?))?;
        } else if node.stat.is_file() && self.is_mixed(call, &new, None) && self.has_no_writer(node) {
            self.judge_name(call, &new, None, Access::Replace { old: b"", new: &self.content(node, MAX_SIZE)? })?;
        } else {
            self.judge_name(call, &new, None, Access::Write)?;
        }
        // Renaming a hard link to a secret must not make the secret the session's own.
        let is_plain = node.stat.is_dir() || node.stat.links == 1 && !self.links.is_protected(node.stat.id);
        let matters = policy.is_guarded(&new) || policy.temp_entry(&new) == Some(&new);
        let claims = is_plain && matters || node.stat.kind() == libc::S_IFSOCK;
        Ok(Move { old: node.path.clone(), new, stat: node.stat, claims, is_free: true })
    }

    /// Whether the content cannot change after it is judged: the file has one link, and nobody has it open for writing.
    pub(super) fn has_no_writer(&self, node: &Node) -> bool {
        node.stat.links == 1 && self.open_for_reading(node).is_ok_and(|file| fs::has_writer(file) == Some(false))
    }
}
