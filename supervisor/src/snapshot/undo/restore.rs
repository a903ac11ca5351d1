//! Carries an undo out. Each path changes in one step, so a kill leaves it as it was or as it should be.
//!
//! The undo has a journal of its own. So it can be undone in turn, and the next undo knows how far it got.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base::attributes::Attributes;
use base::draft::Draft;
use base::logging::LogError;
use base::progress::Progress;
use nix::errno::Errno;
use nix::fcntl::{OFlag, RenameFlags, renameat, renameat2};
use nix::sys::stat::{Mode, fchmod, mkdirat};
use nix::unistd::{UnlinkatFlags, mkfifoat, symlinkat, unlinkat};
use policy::irreplaceable::INSTALL_TIME;
use rustc_hash::{FxHashMap, FxHashSet};
use store::cap::Room;
use store::state::{FileState, Hash, Identity, Source, State};
use store::{Author, Consent, Existing, Recorder, Target, Transaction, Writer};
use sys::fs::{Stat, open_exact, set_mode, stat};

use super::Plan;
use super::plan::unit_of;
use crate::snapshot::history::{Histories, History};

/// Always the same, so that the next undo finds what a killed one left.
const DRAFT: &str = ".supervise-undo";
/// The most that the journal takes for one path, beyond the path itself.
const RECORD_SIZE: u64 = 600;

type Found = (OwnedFd, Stat);
/// What the names that are to be links to one file have in common.
type LinkKey = (Identity, u16, Option<Hash>, Source);

fn link_key(file: &FileState) -> LinkKey {
    // Each name is merged on its own, so only the hash shows that the results are the same.
    let source: Source = if matches!(file.source, Source::Merged(_)) { Source::Missing } else { file.source };
    (file.identity, file.mode, file.hash, source)
}

/// Where the present state goes before it is replaced.
pub struct Saving<'a> {
    pub recorder: &'a Recorder,
    pub author: Arc<Author>,
    pub keeps_content: bool,
}

struct Restorer<'a> {
    histories: &'a Histories,
    unsaved: &'a [PathBuf],
    saving: &'a Saving<'a>,
    /// Renamed files that wait under another name for their old path to be free, by the index of that path.
    parked: FxHashMap<u32, PathBuf>,
    /// The paths that a renamed file has been taken from.
    vacated: FxHashSet<u32>,
    done: FxHashSet<u32>,
    failed: BTreeMap<u32, io::Error>,
    /// Files with several names that have been restored under one.
    linked: FxHashMap<LinkKey, (u32, Hash)>,
}

impl Plan {
    /// All at once, so that no older session is pushed out for an undo that then does not fit.
    pub fn reserve(&self, recorder: &Recorder, room: Room) -> io::Result<()> {
        let renamed: FxHashSet<u32> =
            self.steps.iter().filter_map(|&(index, _)| self.histories.renamed_to(index)).collect();
        let cost = |&(index, _): &(u32, _)| {
            let history: &History = &self.histories[index];
            let is_free: bool = history.is_rebuildable
                || renamed.contains(&index)
                || self.histories.needs_only_mode(index, &history.first);
            let content: u64 = history.last.file().filter(|_| !is_free).map_or(0, |file| file.size);
            content + RECORD_SIZE + history.path.as_os_str().len() as u64
        };
        recorder.reserve(self.steps.iter().map(cost).sum(), room)
    }

    /// Returns what could not be put back, and why. `resumes` says that an earlier undo was killed.
    pub fn carry_out(&self, saving: &Saving<'_>, resumes: bool) -> BTreeMap<&Path, io::Error> {
        let (parked, vacated, done, failed, linked) = Default::default();
        let mut restorer = Restorer {
            histories: &self.histories,
            unsaved: &self.unsaved,
            saving,
            parked,
            vacated,
            done,
            failed,
            linked,
        };
        let steps = || self.steps.iter().map(|&(index, _)| index);
        if resumes {
            for history in &self.histories.list {
                restorer
                    .parent(&history.path)
                    .map(|(it, _)| unlinkat(it, DRAFT, UnlinkatFlags::NoRemoveDir))
                    .log_error();
            }
        }
        // Directories come first where nothing is in their way, so that most renamed files go straight back.
        for index in
            steps().filter(|&it| self.histories[it].first.is_directory() && self.histories[it].last.is_absent())
        {
            if restorer.restore(index).is_ok() {
                restorer.done.insert(index);
            }
        }
        steps().for_each(|index| restorer.attempt(index, Restorer::fetch_renamed));
        steps().rev().for_each(|index| restorer.attempt(index, Restorer::clear));
        let mut progress = Progress::on_terminal();
        for (done, index) in steps().enumerate() {
            progress.show("restoring", done, self.steps.len());
            restorer.attempt(index, Restorer::restore);
        }
        restorer.failed.into_iter().map(|(index, error)| (unit_of(&self.histories, index), error)).collect()
    }
}

impl Histories {
    /// Where the file is now that is to go back to this path.
    pub(super) fn renamed_to(&self, index: u32) -> Option<u32> {
        match self[index].first.file()?.source {
            Source::Disk(now) if now != index => Some(now),
            _ => None,
        }
    }
}

impl<'a> Restorer<'a> {
    fn attempt(&mut self, index: u32, phase: fn(&mut Self, u32) -> io::Result<()>) {
        if !self.done.contains(&index)
            && !self.failed.contains_key(&index)
            && let Err(error) = phase(self, index)
        {
            self.failed.insert(index, error);
        }
        // The plan holds every path already, and the recorder would take more than half as much again.
        self.saving.recorder.forget(&self.histories[index].path);
    }

    fn find(&self, path: &Path) -> io::Result<Option<Found>> {
        self.histories.contents.tree.borrow_mut().find(path)
    }

    fn parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
        let gone = || io::Error::other("its directory is gone, or has become a symlink");
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(gone)?;
        Ok((self.histories.contents.tree.borrow_mut().open_up(parent, 0o300)?.ok_or_else(gone)?, name))
    }

    /// What is at the path, unless that is something else than the plan was made for.
    fn expected(&self, index: u32) -> io::Result<Option<Found>> {
        let history: &History = &self.histories[index];
        let Some(found) = self.find(&history.path)? else { return Ok(None) };
        let is_as_planned: bool = match (State::of(&found.1, || found.link_target())?, &history.last) {
            // This undo may have changed its mode under another name.
            (State::File(now), State::File(planned)) if planned.linked => now.has_size_and_time_of(planned),
            (now, planned) => now.looks_like(planned),
        };
        if !is_as_planned || self.vacated.contains(&index) {
            return Err(io::Error::other("it was changed while the undo ran"));
        }
        // A process may have opened it since the plan was made. A new mode takes nothing away from that process.
        let has_writer: bool = found.1.is_file() && found.open().ok().and_then(sys::fs::has_writer) == Some(true);
        if has_writer && !self.histories.needs_only_mode(index, &history.first) {
            return Err(io::Error::other("a running process has opened it for writing"));
        }
        Ok(Some(found))
    }

    fn target(&self, index: u32) -> Target<'a> {
        Target { path: &self.histories[index].path, is_rebuildable: self.histories[index].is_rebuildable }
    }

    fn begin(&self) -> Transaction {
        let mut transaction: Transaction = self.saving.recorder.begin(&self.saving.author);
        if !self.saving.keeps_content {
            transaction.consent = Consent::LoseContent;
        }
        transaction
    }

    /// Saves what is `found` at the path, and then runs `effect`, which leaves the state `after` there.
    fn replace(
        &self,
        index: u32,
        found: Option<&Found>,
        after: State,
        effect: impl FnOnce() -> nix::Result<()>,
    ) -> io::Result<()> {
        let mut transaction: Transaction = self.begin();
        transaction
            .patiently(|it| it.replace(self.target(index), found.map(|it| it as &dyn Existing), after.clone()))?;
        Ok(transaction.commit(Writer::Nobody, effect)??)
    }

    fn change_mode(&self, index: u32, mode: u16) -> io::Result<()> {
        let path: &Path = &self.histories[index].path;
        let mut found: Found = self.find(path)?.ok_or(Errno::ENOENT)?;
        // A mode that was changed under another name of the file is still a change of this path.
        let planned = self.histories[self.histories.renamed_to(index).unwrap_or(index)].last.file();
        if let Some(planned) = planned.filter(|planned| planned.linked) {
            found.1.mode = libc::S_IFREG | u32::from(planned.mode);
        }
        if found.1.permissions() != u32::from(mode) {
            let mut transaction: Transaction = self.begin();
            transaction.patiently(|it| it.set_mode(self.target(index), &found, mode.into()))?;
            transaction.commit(Writer::Nobody, || set_mode(&found.0, mode.into()))??;
            self.histories.contents.tree.borrow_mut().forget(path);
        }
        Ok(())
    }

    /// Renames the file `found` at `from`, in the place of what is `present` at `to`.
    fn rename(&self, from: Target<'_>, found: &Found, to: Target<'_>, present: Option<&Found>) -> io::Result<()> {
        let (old_directory, old_name) = self.parent(from.path)?;
        let (new_directory, new_name) = self.parent(to.path)?;
        let mut transaction: Transaction = self.begin();
        transaction.describe_rename(from.path, found.1.id.inode);
        if let Some(present) = present {
            transaction.patiently(|it| it.replace(to, Some(present), State::Absent))?;
        }
        let departure = transaction.patiently(|it| it.leave(from, found, present.is_some()))?;
        transaction.patiently(|it| it.arrive(to, &departure))?;
        let flags: RenameFlags = if present.is_some() { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
        let rename = || match renameat2(&old_directory, old_name, &new_directory, new_name, flags) {
            // NFS and some FUSE file systems know no flags.
            Err(Errno::EINVAL) => renameat(&old_directory, old_name, &new_directory, new_name),
            renamed => renamed,
        };
        Ok(transaction.commit(Writer::Nobody, rename)??)
    }

    /// Takes a renamed file from where it is: back to its old path if that is free, and else out of everyone's way.
    fn fetch_renamed(&mut self, index: u32) -> io::Result<()> {
        let Some(source) = self.histories.renamed_to(index) else { return Ok(()) };
        let mut fetch = || -> io::Result<()> {
            let found: Found = self.expected(source)?.ok_or(Errno::ENOENT)?;
            let history: &History = &self.histories[index];
            if self.find(&history.path)?.is_none() && self.parent(&history.path).is_ok() {
                self.rename(self.target(source), &found, self.target(index), None)?;
                self.done.insert(index);
            } else {
                let parked: PathBuf = self.parking_place(source);
                self.rename(self.target(source), &found, parked.as_path().into(), None)?;
                self.parked.insert(index, parked);
            }
            Ok(())
        };
        if let Err(error) = fetch() {
            // It is the only copy, so it must not be cleared away.
            self.done.insert(source);
            return Err(error);
        }
        self.vacated.insert(source);
        match self.histories[index].first.file() {
            Some(file) if self.done.contains(&index) => self.change_mode(index, file.mode),
            _ => Ok(()),
        }
    }

    /// Beside the file, or beside the outermost directory around it that the session changed.
    fn parking_place(&self, source: u32) -> PathBuf {
        let path: &Path = &self.histories[source].path;
        let outermost: Option<&Path> = path.ancestors().take_while(|it| self.histories.find(it).is_some()).last();
        outermost.unwrap_or(path).with_file_name(base::random::draft_name())
    }

    /// Removes what stands in the way, unless a rename can replace it.
    fn clear(&mut self, index: u32) -> io::Result<()> {
        let history: &History = &self.histories[index];
        let is_in_the_way: bool =
            history.first.is_absent() || history.first.is_directory() != history.last.is_directory();
        if history.last.is_absent() || !is_in_the_way || self.vacated.contains(&index) {
            return Ok(());
        }
        let Some(found) = self.expected(index)? else { return Ok(()) };
        let (directory, name) = self.parent(&history.path)?;
        let how: UnlinkatFlags = if found.1.is_dir() { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        self.replace(index, Some(&found), State::Absent, || unlinkat(&directory, name, how))?;
        self.histories.contents.tree.borrow_mut().forget(&history.path);
        Ok(())
    }

    fn restore(&mut self, index: u32) -> io::Result<()> {
        let history: &'a History = &self.histories[index];
        if history.first.is_absent() {
            return Ok(());
        }
        let present: Option<Found> = self.expected(index)?;
        let (directory, name) = self.parent(&history.path)?;
        // What has appeared at a free path since we looked is not saved, so it is not replaced.
        let first_name: &OsStr = if present.is_some() { DRAFT.as_ref() } else { name };
        let install = |make: &dyn Fn() -> nix::Result<()>| -> nix::Result<()> {
            make()?;
            if first_name == name {
                return Ok(());
            }
            renameat(&directory, DRAFT, &directory, name)
                .inspect_err(|_| _ = unlinkat(&directory, DRAFT, UnlinkatFlags::NoRemoveDir))
        };
        match &history.first {
            State::Directory(mode) => {
                if present.is_none() {
                    self.replace(index, None, State::Unknown, || mkdirat(&directory, name, Mode::S_IRWXU))?;
                }
                self.change_mode(index, *mode)
            }
            State::File(file) if self.parked.contains_key(&index) => {
                let parked: &PathBuf = &self.parked[&index];
                let found: Found = self.find(parked)?.ok_or(Errno::ENOENT)?;
                self.rename(parked.as_path().into(), &found, self.target(index), present.as_ref())?;
                self.change_mode(index, file.mode)
            }
            State::File(file) if present.is_some() && self.histories.needs_only_mode(index, &history.first) => {
                self.change_mode(index, file.mode)
            }
            State::File(file) => {
                let (mut draft, after, hash) = self.write((&history.path, &directory), file, present.as_ref())?;
                let after = FileState { hash: Some(hash), ..FileState::of(&after) };
                self.replace(index, present.as_ref(), State::File(after), || draft.install(name, present.is_some()))?;
                self.linked.extend(file.linked.then_some((link_key(file), (index, hash))));
                Ok(())
            }
            State::Symlink(target) => {
                let make = || symlinkat(target, &directory, first_name);
                self.replace(index, present.as_ref(), history.first.clone(), || install(&make))
            }
            State::Fifo(mode) => {
                let make = || {
                    mkfifoat(&directory, first_name, Mode::from_bits_truncate((*mode).into()))?;
                    set_mode(open_exact(&directory, first_name, OFlag::O_PATH)?, (*mode).into())
                };
                self.replace(index, present.as_ref(), history.first.clone(), || install(&make))
            }
            State::Absent | State::Other | State::Unknown => Ok(()),
        }
    }

    /// The file gets its name only when it is whole, and has passed its check.
    fn write(
        &self,
        (path, directory): (&Path, &OwnedFd),
        file: &FileState,
        present: Option<&Found>,
    ) -> io::Result<(Draft, Stat, Hash)> {
        let sibling = self.linked.get(&link_key(file));
        if let Some(&(index, hash)) = sibling
            && let Some((handle, found)) = self.find(&self.histories[index].path)?
        {
            return Ok((Draft::link(directory.try_clone()?, DRAFT.to_owned(), handle), found, hash));
        }
        let (draft, mut new) = Draft::file(directory.try_clone()?, DRAFT.to_owned())?;
        let hash: Hash = self.histories.contents.copy(file, &mut new)?;
        // If the file is still the same one, the user may have changed its attributes since they were saved.
        let present: Option<&Found> = present.filter(|(_, stat)| stat.is_file());
        let saved: Option<&Attributes> = self.histories.contents.attributes_of(file)?;
        match (saved, present) {
            (Some(saved), _) if present.is_none_or(|(_, stat)| Identity::of(stat) != file.identity) => {
                saved.give_to(&new)?
            }
            (_, Some((handle, _))) => Attributes::behind(handle)?.give_to(&new)?,
            (_, None) => {}
        }
        // In a package that has just been installed, a patch would pass for a part of it, and not be saved again.
        if self.unsaved.iter().any(|root| path.starts_with(root)) {
            let installed: Duration = Duration::from_nanos((stat(directory)?.id.born + INSTALL_TIME) as u64);
            new.set_modified(SystemTime::now().max(SystemTime::UNIX_EPOCH + installed))?;
        }
        fchmod(&new, Mode::from_bits_retain(file.mode.into()))?;
        Ok((draft, stat(&new)?, hash))
    }
}
