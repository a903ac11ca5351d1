//! Decides whether the old content of a file is needed, and puts it into the store.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use base::attributes::Attributes;
use base::paths::git_directory_of;
use sys::fs::{FileId, Stat};

use super::{Consent, Target, Transaction, Unsaved, unreadable};
use crate::SMALL_SIZE;
use crate::cap::Room;
use crate::journal::Line;
use crate::record::existing::{Current, Existing};
use crate::record::large::{LargeCopy, Progress};
use crate::record::writers::Written;
use crate::record::{Known, Log};
use crate::state::{FileState, State};

/// A large file that is about to be removed is copied again this often, if someone else writes it during the copy.
const MAX_RETRIES: u8 = 2;

/// The state of a path before a change, with its content saved if that is needed.
pub(super) struct Saved {
    pub state: State,
    /// The content was saved just now.
    pub is_new: bool,
    pub copy: Option<(FileId, Arc<LargeCopy>)>,
    /// The file changed while it was copied.
    pub is_unsteady: bool,
}

impl From<State> for Saved {
    fn from(state: State) -> Self {
        Self { state, is_new: false, copy: None, is_unsteady: false }
    }
}

impl Transaction {
    /// Content that is not the session's own is always saved. The session's own is saved once for each checkpoint,
    /// where it is worth its room. `is_removed` says that the file is about to go, so that this version is its last.
    pub(super) fn save(
        &mut self,
        target: Target<'_>,
        known: &mut Known,
        existing: Option<&dyn Existing>,
        is_removed: bool,
    ) -> Result<Saved, Unsaved> {
        let Some(existing) = existing else { return Ok(State::Absent.into()) };
        let existing: &Current<'_> = &Current::of(existing, target.path);
        let state: State = State::of(existing.stat(), || existing.link_target()).map_err(unreadable)?;
        let State::File(mut file) = state else { return Ok(state.into()) };
        let is_all_own = |written: &Written| !written.had_other_writer() && written.own_mode(file.mode) == file.mode;
        let is_in_doubt: bool = is_removed && self.written(known).is_some_and(|written| written.is_in_doubt);
        let is_own_draft: bool = self.written(known).is_some_and(is_all_own) && !is_in_doubt;
        // A git directory is only of use with all of its files from one moment.
        let is_wanted: bool = known.checkpoint != self.log.checkpoint
            && match is_removed || git_directory_of(target.path).is_some() {
                true => self.log.can_afford(file.size),
                false => self.log.is_worth_keeping(known, file.size),
            };
        let unsaved = |file: FileState| if known.watch.is_some() { State::Unknown } else { State::File(file) };
        let is_continued: bool = known.watch.is_some() && !is_removed && known.checkpoint == self.log.checkpoint;
        if target.is_rebuildable || is_continued || is_own_draft && !is_wanted || self.consent == Consent::LoseContent {
            return Ok(unsaved(file).into());
        }
        let mut bytes: Vec<u8> = Vec::new();
        let opened: nix::Result<File> = existing.open();
        if file.size <= SMALL_SIZE {
            bytes.reserve_exact(file.size as usize);
            // Only as much as it had: another program may be appending without end.
            opened
                .as_ref()
                .map_err(|error| unreadable(*error))?
                .take(file.size)
                .read_to_end(&mut bytes)
                .map_err(Unsaved::Content)?;
            file = file.holding(&bytes);
        }
        let is_same = |last: &FileState| match file.hash {
            Some(_) => last.hash == file.hash,
            None => last.has_size_and_time_of(&file),
        };
        let own: Option<FileState> = known.last.filter(is_same);
        if let Some(last) = own {
            file = FileState { hash: last.hash, source: last.source, ..file };
            if !is_wanted || !last.source.is_missing() {
                return Ok(State::File(file).into());
            }
        }
        let is_own: bool = own.is_some() || is_own_draft;
        known.is_mixed |= !is_own;
        self.needs_sync |= !is_own;
        let room: Room = match self.consent {
            _ if is_own => Room::Free,
            Consent::EvictRecentSessions => Room::OfAnySession,
            _ => Room::OfOldSessions,
        };
        match self.store(file, &bytes, existing, room, is_removed && !is_own && !is_in_doubt) {
            Err(Unsaved::Content(_)) if is_own => Ok(unsaved(file).into()),
            Ok(saved) if is_own => {
                self.log.count_version(known, file.size);
                Ok(Saved { is_unsteady: false, ..saved })
            }
            Ok(saved) => {
                let attributes: Attributes = Attributes::of(&opened.map_err(unreadable)?).map_err(Unsaved::Content)?;
                if !attributes.is_usual() {
                    let line = Line::Attributes { identity: file.identity, attributes };
                    line.write_to(&mut self.lines).map_err(Unsaved::Record)?;
                }
                Ok(saved)
            }
            failed => failed,
        }
    }

    /// `must_be_whole` says that what the copy lacks would be lost with the file.
    fn store(
        &mut self,
        file: FileState,
        bytes: &[u8],
        existing: &dyn Existing,
        room: Room,
        must_be_whole: bool,
    ) -> Result<Saved, Unsaved> {
        let log: &mut Log = &mut self.log;
        if let Some(hash) = file.hash.filter(|_| file.size <= SMALL_SIZE) {
            let source = log.pack.add(bytes, hash, &log.space, room).map_err(Unsaved::Content)?;
            return Ok(Saved { is_new: true, ..State::File(FileState { source, ..file }).into() });
        }
        let stat: Stat = *existing.stat();
        log.copies.retain(|_, copy| !copy.is_abandoned());
        let mut retries: u8 = 0;
        if let Some(copy) = log.copies.get(&stat.id).cloned() {
            match copy.progress(&stat) {
                Progress::Running => return Err(Unsaved::Large(copy)),
                Progress::Failed(error) => return Err(Unsaved::Content(error)),
                Progress::Outdated => drop(log.copies.remove(&stat.id)),
                Progress::Done(_, false) if must_be_whole => {
                    log.copies.remove(&stat.id);
                    if copy.retries == MAX_RETRIES {
                        return Err(Unsaved::Content(io::Error::other("it keeps changing while it is copied")));
                    }
                    retries = copy.retries + 1;
                }
                Progress::Done(copied, is_still) => {
                    let state = State::File(FileState { mode: file.mode, ..copied });
                    return Ok(Saved { state, is_new: true, copy: Some((stat.id, copy)), is_unsteady: !is_still });
                }
            }
        }
        let source: File = existing.open().map_err(unreadable)?;
        let mut copy: LargeCopy =
            LargeCopy::plan(source, stat, &log.directory, &log.space, room).map_err(Unsaved::Content)?;
        copy.retries = retries;
        Err(Unsaved::Large(log.copies.entry(stat.id).or_insert(Arc::new(copy)).clone()))
    }
}
