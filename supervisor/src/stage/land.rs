//! Applies the allowed changes to the real workspace. Each path changes in one step, after its old state is saved.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::attributes::Attributes;
use base::draft::Draft;
use base::paths::git_directory_of;
use base::random::copy_name;
use base::{proc, text};
use enforce::gate::{Gate, Permit};
use enforce::tasks::Caller;
use nix::sys::stat::{Mode, fchmod};
use policy::rule::Remedy;
use policy::{Rule, Verdict, landing};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;
use sys::fs::Stat;
use trail::{Entry, Trail};

use super::apply_log::ApplyLog;
use super::changes::{Change, Judged, UNSTEADY, digest};
use super::pair::{Pair, subtree};
use super::side::{Fingerprint, draft_copy};
use super::{Conflict, Held, Landing, PathMap};

static CONFLICT: Rule = Rule::block("conflict", "it did not land", Remedy::By("merge the two versions by hand"));
const CHANGED_MEANWHILE: &str = "it was changed in the workspace meanwhile";

/// Where applied changes are saved and recorded. It is `None` in a dry run.
pub type Logs<'a> = Option<(&'a mut ApplyLog, Option<&'a Trail>)>;

struct Applier<'a> {
    pair: &'a mut Pair,
    logs: Logs<'a>,
    landing: Landing,
    writers: proc::Writers,
}

impl Pair {
    /// Applies the copy's allowed changes to the workspace. With `is_thorough` it reads every file, and trusts neither
    /// inotify events nor timestamps.
    pub fn land(&mut self, is_thorough: bool, released: &[PathBuf], logs: Logs<'_>) -> anyhow::Result<Landing> {
        if is_thorough {
            self.copy.rescan_all();
        }
        let logs = logs.map(|(apply_log, trail)| (&mut *apply_log, trail));
        let mut applier = Applier { pair: self, logs, landing: Landing::default(), writers: proc::Writers::default() };
        let result: anyhow::Result<Landing> = applier.run(released).map(|()| applier.landing);
        result.inspect_err(|_| self.copy.rescan_all())
    }
}

impl Applier<'_> {
    fn run(&mut self, released: &[PathBuf]) -> anyhow::Result<()> {
        let changes: Vec<Change> = self.pair.changes()?;
        for named in released {
            let is_changed: bool = changes.iter().any(|change| change.path.starts_with(named));
            ensure!(is_changed, "the copy has no change at {}", text::path(named));
        }
        for Conflict { path, reason } in std::mem::take(&mut self.pair.overwritten) {
            self.conflict(&path, reason)?;
        }
        if changes.is_empty() {
            return Ok(());
        }
        let profile = self.pair.profile.clone();
        let judged: Vec<Judged<'_>> = self.pair.judge(&profile, changes, released)?;
        // A directory is reported only if no other change lies below it.
        let is_leaf = |index: usize| {
            !judged.get(index + 1).is_some_and(|next| next.change.path.starts_with(&judged[index].change.path))
        };
        let (goes, comes): (Vec<usize>, Vec<usize>) =
            (0..judged.len()).partition(|&index| judged[index].change.new == Fingerprint::Absent);
        let coming = || comes.iter().map(|&index| &judged[index].change);
        let places: FxHashSet<&Path> = coming().map(|change| change.path.as_path()).collect();
        let arrivals: FxHashMap<&str, &Change> = coming().filter_map(|it| Some((digest(&it.new)?, it))).collect();
        // Children are deleted before their parents. Deletions come last, so that a moved file is never lost, except
        // for those that make room for a new entry.
        let makes_room = |index: &usize| judged[*index].change.path.ancestors().any(|above| places.contains(above));
        let (early, late): (Vec<usize>, Vec<usize>) = goes.into_iter().rev().partition(makes_room);
        for index in early.into_iter().chain(comes.iter().copied()).chain(late) {
            let (one, change) = (&judged[index], &judged[index].change);
            let is_shown: bool = !change.is_of_directory() || is_leaf(index);
            let is_moved: bool = change.new == Fingerprint::Absent && !makes_room(&index);
            let arrival: Option<&&Change> = digest(&change.old.copy).and_then(|old| arrivals.get(old));
            let stuck = arrival.filter(|arrival| is_moved && self.pair.baseline(&arrival.path).copy != arrival.new);
            match stuck {
                _ if std::ptr::eq(one.verdict.rule, &UNSTEADY) => self.retry_later(&change.path)?,
                _ if !one.verdict.allows() => self.hold(one, is_shown)?,
                Some(arrival) => {
                    self.pair.reported.insert(change.path.clone(), Fingerprint::Absent);
                    self.conflict(
                        &change.path,
                        format!("it moved to {}, which did not land", text::path(&arrival.path)),
                    )?;
                }
                // The directory is created when the first file in it is applied.
                None if !is_shown && change.new == Fingerprint::Directory => {
                    self.pair.reported.insert(change.path.clone(), Fingerprint::Directory);
                }
                None => self.carry_over(one, is_shown)?,
            }
        }
        self.landing.landed.sort_by(|a, b| a.0.cmp(&b.0));
        self.landing.held.sort_by(|a, b| a.path.cmp(&b.path));
        self.landing.conflicts.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }

    /// Writes the verdict to the audit trail, and returns a permit if the verdict allows the change.
    fn record(
        &mut self,
        path: &Path,
        verdict: &Verdict<'_>,
        details: Option<serde_json::Value>,
    ) -> anyhow::Result<Option<Permit>> {
        let Some((apply_log, trail)) = &mut self.logs else { return Ok(self.pass_unrecorded(verdict)) };
        let target: String = text::path(&self.pair.real.side.absolute(path));
        let mut entry: Entry = enforce::gate::entry(&Caller::supervisor(), "apply", "land", target, verdict, || None);
        if let Some(refusal) =
            entry.refusal.as_mut().filter(|_| landing::is_releasable(verdict.rule) && verdict.rule.id != CONFLICT.id)
        {
            // Only a gateway passes its own trail. Its session is seldom the last one, and only files are kept of its copy.
            refusal.permit = match trail {
                Some(_) => "for a file, `supervise apply SESSION --allow PATH`; or use --no-stage".to_owned(),
                None => format!("supervise apply --allow {}", text::word(base::paths::bytes(path))),
            };
        }
        let (apply_log, written) = (RefCell::new(apply_log), Cell::new(Ok(())));
        let log = |entry: Entry| {
            let result: anyhow::Result<()> = apply_log.borrow_mut().record(entry, *trail);
            let for_gate: io::Result<()> =
                result.as_ref().copied().map_err(|error| io::Error::other(error.to_string()));
            written.set(result);
            for_gate
        };
        let permit: Option<Permit> =
            Gate::new(&self.pair.profile.policy, Some(&log)).record(Entry { details, ..entry }).ok();
        written.into_inner().map(|()| permit).context("cannot write the audit trail, so no more can land")
    }

    fn pass_unrecorded(&self, verdict: &Verdict<'_>) -> Option<Permit> {
        Gate::new(&self.pair.profile.policy, None).allow_unrecorded(verdict)
    }

    fn hold(&mut self, Judged { change, verdict, .. }: &Judged<'_>, is_shown: bool) -> anyhow::Result<()> {
        let rule: &Rule = verdict.rule;
        // A git directory or a rebuildable directory is reported once, instead of once for each file in it.
        let unit: Option<&Path> = match () {
            () if std::ptr::eq(rule, &landing::GIT_DIRECTORY) => git_directory_of(&change.path),
            () if std::ptr::eq(rule, &landing::REBUILDABLE) => change.rebuildable.as_deref(),
            () => None,
        };
        let is_new: bool = match unit {
            Some(unit) => self.pair.reported_directories.insert(unit.to_owned()),
            None => true,
        };
        if is_new && (is_shown || unit.is_some()) {
            let path: &Path = unit.unwrap_or(&change.path);
            self.record(path, verdict, Some(json!({"change": change.kind()})))?;
            self.landing.held.push(Held {
                path: path.to_owned(),
                rule: rule.id.to_string(),
                reason: text::escape(verdict.reason().as_bytes()),
                is_releasable: landing::is_releasable(rule),
                is_quiet: std::ptr::eq(rule, &landing::REBUILDABLE) && unit.is_some(),
            });
        }
        self.pair.reported.insert(change.path.clone(), change.new.clone());
        Ok(())
    }

    fn conflict(&mut self, path: &Path, reason: String) -> anyhow::Result<()> {
        self.record(path, &Verdict::about(&CONFLICT, reason.clone()), None)?;
        self.landing.conflicts.push(Conflict { path: path.to_owned(), reason });
        Ok(())
    }

    fn retry_later(&mut self, path: &Path) -> anyhow::Result<()> {
        self.pair.copy.watch.mark_changed(path);
        self.conflict(path, UNSTEADY.reason.to_string())
    }

    fn carry_over(&mut self, one: &Judged<'_>, is_shown: bool) -> anyhow::Result<()> {
        let (change, path) = (&one.change, one.change.path.as_path());
        let seen: Option<Stat> = self.pair.real.side.find(path).ok().flatten().map(|(_, stat)| stat);
        let present: Fingerprint = self.pair.real.side.fingerprint(path)?;
        if present == change.new {
            self.pair.set_baseline(path, present, change.new.clone());
            return Ok(());
        }
        if present != change.old.real {
            self.pair.reported.insert(path.to_owned(), change.new.clone());
            return self.conflict(path, CHANGED_MEANWHILE.to_owned());
        }
        // A directory is not deleted while it still holds something, such as a secret that was never copied.
        let holds_more = || subtree(&self.pair.base, path).nth(1).is_some();
        if change.new == Fingerprint::Absent && (holds_more() || self.logs.is_none() && !is_shown) {
            return Ok(());
        }
        let permit: Option<Permit> = if is_shown {
            let blake3 = if let Fingerprint::File { blake3, .. } = &change.new { Some(blake3) } else { None };
            let details = json!({"change": change.kind(), "blake3": blake3, "held_by": one.verdict.detail});
            self.record(path, &one.verdict, Some(details))?
        } else {
            self.pass_unrecorded(&one.verdict)
        };
        let Some(permit) = permit else { return self.hold(one, is_shown) };
        match self.change_real(&permit, change, seen) {
            Ok(Some(real)) => {
                self.pair.set_baseline(path, real, change.new.clone());
                self.pair.losses.1.extend(one.is_loss.then(|| self.pair.losses.0.elapsed()));
                self.landing.landed.extend(is_shown.then(|| (path.to_owned(), change.kind())));
                Ok(())
            }
            Ok(None) => self.retry_later(path),
            Err(error) if change.is_of_directory() && error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            Err(error) => {
                self.pair.reported.insert(path.to_owned(), change.new.clone());
                self.conflict(path, text::escape(error.to_string().as_bytes()))
            }
        }
    }

    /// Makes one change in the workspace. Returns the new fingerprint of the real path, or `None` if the copy no longer
    /// has the bytes that were judged.
    fn change_real(
        &mut self,
        _permit: &Permit,
        change: &Change,
        seen: Option<Stat>,
    ) -> io::Result<Option<Fingerprint>> {
        let Some((apply_log, _)) = &mut self.logs else { return Ok(Some(change.new.clone())) };
        let (real, copy, path) = (&self.pair.real.side, &self.pair.copy.side, change.path.as_path());
        let mut made: Vec<PathBuf> = Vec::new();
        let mut directory = || {
            real.make_directory_through(path.parent().unwrap_or(path), &mut |directory, make| {
                made.push(directory.to_owned());
                apply_log.change(real, directory, false, make)
            })
        };
        let (draft, fingerprint): (Option<Draft>, Fingerprint) = match &change.new {
            Fingerprint::File { mode, size, blake3 } => {
                let is_same_size = |(_, stat): &(_, Stat)| stat.is_file() && stat.size == *size;
                let Some(source) = copy.find(path)?.filter(is_same_size) else { return Ok(None) };
                // A file does not become world-writable unless it already was.
                let mode: u32 = mode & !(0o002 & !seen.filter(Stat::is_file).map_or(0, |old| old.mode));
                let (draft, copied, file) = draft_copy(directory()?, &source)?;
                // A new file may be one that the session has renamed in the copy.
                let present: Option<(OwnedFd, Stat)> = real.find(path)?.filter(|(_, stat)| stat.is_file());
                let attributes: Attributes = Attributes::behind(&present.as_ref().unwrap_or(&source).0)?;
                if present.is_some() || !attributes.is_usual() {
                    attributes.give_to(&file)?;
                }
                fchmod(&file, Mode::from_bits_truncate(mode))?;
                if copied != change.new {
                    return Ok(None);
                }
                (Some(draft), Fingerprint::File { mode, size: *size, blake3: blake3.clone() })
            }
            Fingerprint::Symlink { target } => {
                let path_map: PathMap = PathMap::between(&self.pair.path_map.origin, &self.pair.first_place);
                let target: PathBuf = path_map.to_workspace(target).unwrap_or_else(|| target.clone());
                (Some(Draft::symlink(directory()?, copy_name(), &target)?), Fingerprint::Symlink { target })
            }
            Fingerprint::Directory => directory().map(|_| (None, Fingerprint::Directory))?,
            Fingerprint::Absent => (None, Fingerprint::Absent),
            Fingerprint::Special | Fingerprint::Closed => {
                return Err(io::Error::other("it is no file, directory or symlink"));
            }
        };
        apply_log.change(real, path, fingerprint == Fingerprint::Absent, || {
            // A directory's timestamps change with its contents, so only its inode is compared.
            let brief = |stat: Stat| (stat.id, stat.is_file().then_some((stat.size, stat.modified, stat.changed)));
            if real.find(path)?.map(|(_, stat)| brief(stat)) != seen.map(brief) {
                return Err(io::Error::other(CHANGED_MEANWHILE));
            }
            real.require_no_writer(path, &self.writers)?;
            let was_directory: bool = change.old.real == Fingerprint::Directory;
            if seen.is_some() && (was_directory || draft.is_none()) && !real.remove(path, was_directory)? {
                return Err(io::ErrorKind::DirectoryNotEmpty.into());
            }
            match draft {
                Some(mut draft) => {
                    Ok(draft.install(path.file_name().unwrap_or_default(), seen.is_some() && !was_directory)?)
                }
                None if fingerprint == Fingerprint::Directory => real.make_directory(path).map(drop),
                None => Ok(()),
            }
        })?;
        made.iter()
            .for_each(|directory| self.pair.set_baseline(directory, Fingerprint::Directory, Fingerprint::Directory));
        Ok(Some(fingerprint))
    }
}
