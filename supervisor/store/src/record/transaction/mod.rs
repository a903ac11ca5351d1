//! One operation on the file system: its old states are saved and its lines written, and only then does it happen.

mod save;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::logging::LogError;
use parking_lot::{ArcMutexGuard, RawMutex};
use save::Saved;
use sys::fs::{FileId, Stat};

use super::capture::open_at;
use super::existing::{Current, Existing};
use super::follow::has_writer;
use super::large::LargeCopy;
use super::lineage::{Content, Note};
use super::remnant::{Keeps, Remnant};
use super::syncer::Syncer;
use super::writers::{Before, Name, WatchId, Written};
use super::{Known, Log, PathKey, key_of};
use crate::journal::{Event, Line, Step};
use crate::state::{FileState, State};
use crate::{Author, SMALL_SIZE};

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub path: &'a Path,
    /// It lies in a rebuildable directory that the session made. Its changes are recorded, but not its content.
    pub is_rebuildable: bool,
}

impl<'a> From<&'a Path> for Target<'a> {
    fn from(path: &'a Path) -> Self {
        Self { path, is_rebuildable: false }
    }
}

/// Why an old state has not been saved.
pub enum Unsaved {
    /// It will be, when the same is asked again after [`LargeCopy::make`].
    Large(Arc<LargeCopy>),
    /// Its content cannot be saved. With [`Consent`] the change can go ahead.
    Content(io::Error),
    /// Not even the fact of the change can be recorded.
    Record(io::Error),
}

/// What a person has agreed to, for the sake of one change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consent {
    #[default]
    Nothing,
    EvictRecentSessions,
    LoseContent,
}

/// Who writes the files of an operation whose result is not known beforehand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writer {
    /// The operation opens the file for writing.
    Opened,
    /// Nobody does once the operation is over.
    Nobody,
    /// The file gets a new name, and the session may have it open from earlier.
    Earlier,
}

/// What has left its path in a rename.
pub struct Departure {
    carried: Carried,
    /// It may be the user's work, so undo must cover its new path, also inside a rebuildable directory.
    pub needs_cover: bool,
    /// Someone else has had a share in its content.
    is_shared: bool,
}

enum Carried {
    Unread(u32, FileState),
    Known(State),
    Unknown,
}

impl Departure {
    /// For what comes from a path that undo does not cover.
    pub const UNRECORDED: Self = Self { carried: Carried::Unknown, needs_cover: false, is_shared: false };
}

/// What holds for a path once the operation has happened.
pub(super) struct Planned {
    pub key: PathKey,
    pub known: Known,
    /// Its new state is to be looked at. The flag says that someone else is writing it.
    pub pending: Option<(Name, bool)>,
}

pub struct Transaction {
    log: ArcMutexGuard<RawMutex, Log>,
    author: Arc<Author>,
    pub consent: Consent,
    /// What the operation writes may be someone else's work, as when a stash is applied.
    pub brings_work_of_others: bool,
    notes: Vec<(PathKey, Note)>,
    /// All events go into one checkpoint, although another may be opened while the lock is let go.
    checkpoint: Option<u32>,
    lines: Vec<u8>,
    planned: Vec<Planned>,
    copies: Vec<(FileId, Arc<LargeCopy>)>,
    /// The modes that the operation gives to files that are still being written.
    modes: Vec<(WatchId, u16)>,
    /// The files that the operation removes while they may have a writer that is not known yet.
    in_doubt: Vec<(WatchId, PathBuf, Option<File>)>,
    renamed: Option<(PathBuf, u64)>,
    /// It has saved content that is not the session's own.
    needs_sync: bool,
}

impl Transaction {
    pub(super) fn new(log: ArcMutexGuard<RawMutex, Log>, author: Arc<Author>) -> Self {
        let (lines, planned, copies) = Default::default();
        Self {
            log,
            author,
            checkpoint: None,
            consent: Consent::Nothing,
            brings_work_of_others: false,
            notes: Vec::new(),
            lines,
            planned,
            copies,
            modes: Vec::new(),
            in_doubt: Vec::new(),
            renamed: None,
            needs_sync: false,
        }
    }

    /// Whether nothing was at `path` before the session first changed it.
    pub fn was_absent(&self, path: &Path) -> bool {
        self.log.known.get(&key_of(path)).is_some_and(|known| known.was_absent)
    }

    /// Whether `path` has an event, and if so, whether as a rebuildable one.
    pub fn known_as_rebuildable(&self, path: &Path) -> Option<bool> {
        self.log.known.get(&key_of(path)).map(|known| known.is_rebuildable)
    }

    /// `existing` is about to be replaced by `after`, or removed. With [`State::Unknown`], the result is looked at.
    pub fn replace(
        &mut self,
        target: Target<'_>,
        existing: Option<&dyn Existing>,
        after: State,
    ) -> Result<(), Unsaved> {
        let (key, mut known, is_first) = self.start(target, existing)?;
        if let Some((id, existing)) = known.watch.zip(existing).filter(|_| !target.is_rebuildable) {
            let stat: Stat = *Current::of(existing, target.path).stat();
            self.log.writers.files.entry(id).and_modify(|file| file.prepare_removal(&stat));
        }
        let saved: Saved = self.save(target, &mut known, existing, true)?;
        self.note_change(target, (key, &known), &saved.state, &after);
        if let Some(file) = saved.state.file() {
            self.close_before_removal(target.path, &mut known, file)?;
        }
        self.plan_change(target, (key, known, is_first), saved, after, None)
    }

    fn note(&mut self, target: Target<'_>, key: PathKey, note: Note) {
        if [note.before, note.after] != [Content::Absent; 2] && target.has_lineage() {
            self.notes
                .push((key, Note { is_after_shared: note.is_after_shared || self.brings_work_of_others, ..note }));
        }
    }

    fn note_change(&mut self, target: Target<'_>, (key, known): (PathKey, &Known), before: &State, after: &State) {
        let is_before_shared: bool = self.written(known).is_some_and(Written::had_other_writer);
        let (before, after): (Content, Content) = (Content::of(before), Content::of(after));
        self.note(target, key, Note { before, after, is_before_shared, is_after_shared: false });
    }

    fn written(&self, known: &Known) -> Option<&Written> {
        self.log.writers.files.get(&known.watch?)
    }

    /// If someone else may have had a share in a `file` that is still being written, its change is closed as it stands.
    /// The removal is then a change of its own, which undo can take back.
    fn close_before_removal(&mut self, path: &Path, known: &mut Known, file: &FileState) -> Result<(), Unsaved> {
        let Some((id, written)) = known.watch.zip(self.written(known)) else { return Ok(()) };
        let in_doubt: Option<WatchId> = written.is_in_doubt.then_some(id);
        let shared: bool = written.had_other_writer() || written.is_in_doubt;
        let own: FileState = FileState { mode: written.own_mode(file.mode), ..*file };
        if !shared && own.mode == file.mode {
            return Ok(());
        }
        known.watch = None;
        self.in_doubt.extend(in_doubt.map(|id| (id, path.to_owned(), open_at(path).ok().map(|(file, _)| file))));
        let after: Option<State> = Some(State::File(own));
        let line: Line = Line::Close { path: path.to_owned(), after, shared, file: in_doubt.map(|id| id.0) };
        line.write_to(&mut self.lines).map_err(Unsaved::Record)
    }

    /// The regular file `existing` is about to be written in place.
    pub fn write(&mut self, target: Target<'_>, existing: &dyn Existing, keeps: Keeps) -> Result<(), Unsaved> {
        let (key, mut known, is_first) = self.start(target, Some(existing))?;
        // Before the file is read, so that a write by someone else is either in the copy or counted.
        let (id, is_new) = self.log.writers.watch(target.path);
        if is_new && !target.is_rebuildable && has_writer(target.path) {
            self.log.writers.watch_writes(id, target.path);
        }
        if let Some(written) = self.log.writers.files.get_mut(&id) {
            // While it had no name to be followed by, the session's changes of mode were recorded elsewhere.
            written.mode = written.mode.filter(|_| !written.names.is_empty());
            if is_new {
                let size: u64 = Current::of(existing, target.path).stat().size;
                written.remnant = Remnant::new(size, keeps, || existing.open().ok());
            }
            written.remnant.reduce_to(keeps);
            if written.remnant.can_be_refilled() {
                self.log.writers.watch_length(id, target.path);
            }
        }
        let is_continued: bool = known.watch.is_some();
        let mut saved: Saved = self.save(target, &mut known, Some(existing), false)?;
        // This state also ends the change that is still open, which must not take in someone else's mode.
        if let (State::File(file), Some(written)) = (&mut saved.state, self.written(&known)) {
            file.mode = written.own_mode(file.mode);
        }
        if is_continued && known.checkpoint == self.log.checkpoint {
            self.planned.push(Planned { key, known, pending: None });
            return Ok(());
        }
        self.note_change(target, (key, &known), &saved.state, &State::Unknown);
        let before: Option<Before> = saved.state.file().filter(|_| !is_continued).map(|file| Before {
            file: *file,
            // Each name of a file saves it, and one copy of a large file serves them all.
            is_new: saved.is_new && (saved.copy.is_none() || existing.stat().links == 1),
            copy: saved.copy.as_ref().map(|(_, copy)| copy.clone()),
            is_first,
        });
        self.plan_change(target, (key, known, is_first), saved, State::Unknown, before)
    }

    pub fn set_mode(&mut self, target: Target<'_>, existing: &dyn Existing, mode: u32) -> Result<(), Unsaved> {
        let stat: &Stat = existing.stat();
        if mode == stat.permissions() {
            return Ok(());
        }
        if !stat.is_file() {
            let changed = Stat { mode: stat.kind() | mode, ..*stat };
            let after: State = State::of(&changed, || existing.link_target()).map_err(unreadable)?;
            return self.replace(target, Some(existing), after);
        }
        let (key, mut known, is_first) = self.start(target, Some(existing))?;
        let (old, new): (u16, u16) = (stat.permissions() as u16, mode as u16);
        // The mode of a file that is still being written is noted when it is closed.
        if let Some((id, written)) = known.watch.zip(self.written(&known)) {
            let changed: u16 = old ^ new;
            self.modes.push((id, written.own_mode(old) & !changed | new & changed));
            return Ok(());
        }
        known.last = known.last.map(|last| FileState { mode: new, ..last });
        let file: FileState = FileState::of(Current::of(existing, target.path).stat());
        self.add_event(target, is_first, Step::Mode { file, to: new })?;
        if target.has_lineage() {
            self.log.lineages.begin(key);
        }
        self.planned.push(Planned { key, known, pending: None });
        Ok(())
    }

    /// The operation is a rename, of the file with this inode away from `path`, and of all that lies below it.
    pub fn describe_rename(&mut self, path: &Path, inode: u64) {
        self.renamed = Some((path.to_owned(), inode));
    }

    /// `existing` is about to be renamed to a path that undo covers. `replaces` says that something is there.
    pub fn leave(&mut self, target: Target<'_>, existing: &dyn Existing, replaces: bool) -> Result<Departure, Unsaved> {
        let (key, mut known, is_first) = self.start(target, Some(existing))?;
        let now = FileState::of(Current::of(existing, target.path).stat());
        let (is_as_left, is_own) = self.log.standing(key, Current::of(existing, target.path).stat());
        let before: Content = if existing.stat().is_dir() { Content::Absent } else { Content::Unread };
        self.note(
            target,
            key,
            Note { before, after: Content::Absent, is_before_shared: !is_as_left, is_after_shared: false },
        );
        let is_shared: bool = !is_own && !target.is_rebuildable;
        // A draft that takes the place of a file is a change of that file, so the draft's own path is of no interest.
        let is_draft = |last: &FileState| known.was_absent && !known.is_mixed && (replaces || last.size <= SMALL_SIZE);
        let own: Option<FileState> = known.last.filter(|last| is_draft(last) && last.has_size_and_time_of(&now));
        let (before, carried): (State, Carried) = match own {
            _ if !existing.stat().is_file() => {
                let state: State = self.save(target, &mut known, Some(existing), false)?.state;
                (state.clone(), Carried::Known(state))
            }
            _ if known.watch.is_some() => (State::Unknown, Carried::Unknown),
            Some(own) if own.mode == now.mode && own.hash.is_some() && !own.source.is_missing() => {
                (State::File(own), Carried::Known(State::File(own)))
            }
            Some(own) if own.mode == now.mode => (State::File(own), Carried::Unknown),
            _ => {
                let number: u32 = self.log.renames;
                self.log.renames = number.wrapping_add(1);
                self.add_event(target, is_first, Step::Leave { file: now, number })?;
                self.planned.push(Planned { key, known: Known { last: None, ..known }, pending: None });
                return Ok(Departure {
                    carried: Carried::Unread(number, now),
                    needs_cover: !target.is_rebuildable,
                    is_shared,
                });
            }
        };
        self.plan_change(target, (key, known, is_first), before.into(), State::Absent, None)?;
        Ok(Departure { carried, needs_cover: !target.is_rebuildable && !known.was_absent, is_shared })
    }

    /// Call it after every [`Self::leave`] of the rename, and after what was at the path has been replaced by nothing.
    pub fn arrive(&mut self, target: Target<'_>, departure: &Departure) -> Result<(), Unsaved> {
        self.log.enter(&self.author).map_err(Unsaved::Record)?;
        let key: PathKey = key_of(target.path);
        // It is looked up when the operation is committed, since this very one may have emptied the path.
        let known = Known { was_absent: true, is_rebuildable: target.is_rebuildable, ..Known::default() };
        let is_first: bool = !self.log.known.contains_key(&key);
        let after: Content = match &departure.carried {
            Carried::Unread(_, file) => Content::of(&State::File(*file)),
            Carried::Known(state) => Content::of(state),
            Carried::Unknown => Content::Unread,
        };
        let is_after_shared: bool = departure.is_shared;
        self.note(target, key, Note { before: Content::Absent, after, is_before_shared: false, is_after_shared });
        let after: State = match &departure.carried {
            Carried::Unread(number, _) => {
                self.add_event(target, is_first, Step::Arrive { number: *number })?;
                self.planned.push(Planned { key, known, pending: None });
                return Ok(());
            }
            Carried::Known(state) => state.clone(),
            Carried::Unknown => State::Unknown,
        };
        self.plan_change(target, (key, known, is_first), State::Absent.into(), after, None)
    }

    /// Opens the checkpoint, and brings what is known of the path up to date.
    fn start(
        &mut self,
        target: Target<'_>,
        existing: Option<&dyn Existing>,
    ) -> Result<(PathKey, Known, bool), Unsaved> {
        self.log.enter(&self.author).map_err(Unsaved::Record)?;
        let key: PathKey = key_of(target.path);
        if let Some(id) = self.log.known.get(&key).and_then(|known| known.watch) {
            self.log.catch_up(id, target.path, existing.map(Existing::stat));
        }
        let known: Option<Known> = self.log.known.get(&key).copied();
        let new = Known { was_absent: existing.is_none(), is_rebuildable: target.is_rebuildable, ..Known::default() };
        Ok((key, known.unwrap_or(new), known.is_none()))
    }

    fn add_event(&mut self, target: Target<'_>, first: bool, step: Step) -> Result<(), Unsaved> {
        let (checkpoint, rebuildable) = (*self.checkpoint.get_or_insert(self.log.checkpoint), target.is_rebuildable);
        let event = Event { path: target.path.to_owned(), checkpoint, first, rebuildable, step };
        Line::Event(event).write_to(&mut self.lines).map_err(Unsaved::Record)
    }

    fn plan_change(
        &mut self,
        target: Target<'_>,
        (key, known, is_first): (PathKey, Known, bool),
        saved: Saved,
        after: State,
        before: Option<Before>,
    ) -> Result<(), Unsaved> {
        if saved.state.is_directory() && !after.is_directory() {
            self.log.writers.forget_directory(target.path);
        }
        // The file is not looked at under this name again, so this is the last chance to say who else wrote it.
        let shared: bool = self.written(&known).is_some_and(Written::had_other_writer);
        let known = Known { last: after.file().copied(), watch: None, checkpoint: self.log.checkpoint, ..known };
        let name: Option<Name> = after.is_unknown().then(|| Name { path: target.path.to_owned(), before });
        self.add_event(target, is_first, Step::Change { before: saved.state, after, shared })?;
        self.planned.push(Planned { key, known, pending: name.map(|name| (name, saved.is_unsteady)) });
        self.copies.extend(saved.copy);
        Ok(())
    }

    /// Notes that the operation changes something in a rebuildable directory that was there before the session.
    pub fn note_unsaved(&self, directory: &Path) -> io::Result<()> {
        crate::unsaved::note(&self.log.directory, directory)
    }

    /// Makes a directory that the session has made a rebuildable one, with all that it holds by now.
    pub fn mark_rebuildable(&mut self, directory: &Path) -> io::Result<()> {
        let (path, checkpoint): (PathBuf, u32) = (directory.to_owned(), self.log.checkpoint);
        self.log.write(&Line::Event(Event {
            path,
            checkpoint,
            first: false,
            rebuildable: true,
            step: Step::Rebuildable,
        }))?;
        self.log.known.entry(key_of(directory)).and_modify(|known| known.is_rebuildable = true);
        Ok(())
    }

    /// Runs `work` while other transactions go on. The caller must keep them away from the paths of this one.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.log.suspended += 1;
        let result: T = ArcMutexGuard::unlocked(&mut self.log, work);
        self.log.suspended -= 1;
        result
    }

    /// Like [`Self::unlocked`], for as long as the transactions take that are waiting now.
    pub fn let_others_in(&mut self) {
        self.log.suspended += 1;
        ArcMutexGuard::bump(&mut self.log);
        self.log.suspended -= 1;
    }

    /// For a caller that has nothing else to do while a large file is copied.
    pub fn patiently<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T, Unsaved>) -> io::Result<T> {
        loop {
            match step(self) {
                Ok(done) => return Ok(done),
                Err(Unsaved::Large(copy)) => copy.make(),
                Err(Unsaved::Content(error) | Unsaved::Record(error)) => return Err(error),
            }
        }
    }

    /// Writes the lines, and then runs `effect`. If that fails, the lines are taken back.
    /// The outer error means that the lines could not be written, and that `effect` has not run.
    pub fn commit<T, E>(mut self, writer: Writer, effect: impl FnOnce() -> Result<T, E>) -> io::Result<Result<T, E>> {
        let result: Result<T, E> = if self.planned.is_empty() { effect() } else { self.record(writer, effect)? };
        if result.is_ok() {
            for &(id, mode) in &self.modes {
                self.log.writers.files.entry(id).and_modify(|file| file.mode = Some(mode));
            }
        }
        Ok(result)
    }

    fn record<T, E>(&mut self, writer: Writer, effect: impl FnOnce() -> Result<T, E>) -> io::Result<Result<T, E>> {
        self.log.require_store()?;
        let start: (u64, u32) = (self.log.journal.length, self.log.lines);
        if let Some((path, inode)) = self.renamed.take() {
            let mut head: Vec<u8> = Vec::new();
            Line::Rename { path, inode, bytes: self.lines.len() as u64 }.write_to(&mut head)?;
            self.lines.splice(..0, head);
        }
        self.log.allocate_for(self.lines.len(), self.planned.iter().filter(|it| it.pending.is_some()).count())?;
        self.log.append(&mut self.lines)?;
        self.log.has_saved_work |= self.needs_sync;
        self.log.syncer.iter().filter(|_| self.needs_sync).for_each(Syncer::request);
        let result: Result<T, E> = effect();
        if result.is_err() {
            // Lines that stay make the path look changed from outside, which undo keeps.
            self.log.journal.truncate(start.0).map(|()| self.log.lines = start.1).log_error();
            self.log.allocate_for(0, 0).log_error();
            return Ok(result);
        }
        for (id, copy) in &self.copies {
            copy.keep();
            self.log.copies.remove(id);
        }
        for (key, note) in self.notes.drain(..) {
            self.log.lineages.accept(key, note);
        }
        for (id, path, handle) in self.in_doubt.drain(..) {
            self.log.writers.follow_removed(id, &path, handle);
        }
        self.log.adopt(std::mem::take(&mut self.planned), writer);
        Ok(result)
    }
}

impl Drop for Transaction {
    /// The broker may have read the event that the capturing thread was waiting for.
    fn drop(&mut self) {
        if !self.log.writers.files.is_empty() || self.log.writers.awaits_removed() {
            self.log.writers.wake();
        }
    }
}

fn unreadable(error: nix::Error) -> Unsaved {
    Unsaved::Content(error.into())
}
