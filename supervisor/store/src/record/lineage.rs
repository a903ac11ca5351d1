//! Remembers which content of a path was made from which, so that a running session can tell whose work a file holds.
//!
//! A content keeps the origin with which it was first seen. The user's work therefore stays the user's when the session
//! puts it aside and brings it back, as `git stash` and `git stash pop` do.

use std::path::Path;

use base::paths;
use nix::fcntl::{AT_FDCWD, readlinkat};
use rustc_hash::FxHashMap;
use sys::fs::{self, Stat};

use super::capture::open_at;
use super::{Known, Log, PathKey, Recorder, Target, key_of};
use crate::HASHED_SIZE;
use crate::journal::{Line, Step};
use crate::state::{FileState, Hash, State};

/// Beyond this many contents of one path, the newest takes the place of the one before.
const MAX_VERSIONS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Absent,
    Known(Hash),
    /// It has not been looked at. In a question, it is whatever the path holds now.
    Unread,
}

impl Content {
    pub(super) fn of(state: &State) -> Self {
        match state {
            State::File(file) => Self::Known(file.hash.unwrap_or_else(|| stamp(file))),
            State::Symlink(target) => Self::Known(Hash::of(paths::bytes(target))),
            State::Unknown => Self::Unread,
            State::Absent | State::Directory(_) | State::Fifo(_) | State::Other => Self::Absent,
        }
    }
}

/// Stands for the hash of a file that was not read.
fn stamp(file: &FileState) -> Hash {
    Hash::of([file.size.to_le_bytes(), file.modified.to_le_bytes()].as_flattened())
}

/// What a content was made from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Origin {
    #[default]
    Nothing,
    /// Someone else has had a share in it.
    Outside,
    /// The session made it from the content with this index, which is always an earlier one.
    Version(u8),
}

/// One step in the life of a path.
#[derive(Clone, Copy)]
pub(super) struct Note {
    pub before: Content,
    pub after: Content,
    /// Someone else has had a share in what was there before, or in what is there afterwards.
    pub is_before_shared: bool,
    pub is_after_shared: bool,
}

#[derive(Default)]
struct Lineage {
    versions: Vec<(Hash, Origin)>,
    /// What the session's next content is made from.
    last: Origin,
    is_removed: bool,
    /// The session is writing the file. The flag says that the result will not be its own.
    writing: Option<bool>,
}

impl Lineage {
    fn find(&self, hash: Hash) -> Option<Origin> {
        self.versions.iter().position(|(known, _)| *known == hash).map(|index| Origin::Version(index as u8))
    }

    fn add(&mut self, hash: Hash, is_shared: bool) {
        let mut origin: Origin = if is_shared { Origin::Outside } else { self.last };
        if self.versions.len() == MAX_VERSIONS && self.find(hash).is_none() {
            let dropped: Option<Origin> = self.versions.pop().map(|(_, origin)| origin);
            origin = dropped.filter(|_| origin == Origin::Version(MAX_VERSIONS as u8 - 1)).unwrap_or(origin);
        }
        self.last = self.find(hash).unwrap_or_else(|| {
            self.versions.reserve_exact(1);
            self.versions.push((hash, origin));
            Origin::Version(self.versions.len() as u8 - 1)
        });
    }

    fn accept(&mut self, note: Note) {
        let was_writing: Option<bool> = self.writing.take();
        match note.before {
            Content::Known(hash) => self.add(hash, was_writing.unwrap_or(true) || note.is_before_shared),
            Content::Unread if was_writing == Some(true) || note.is_before_shared => self.last = Origin::Outside,
            // A file that is replaced by a rename is absent for a moment, and its successor is still made from it.
            Content::Absent if !self.is_removed => self.last = Origin::Nothing,
            Content::Unread | Content::Absent => {}
        }
        self.is_removed = note.after == Content::Absent;
        match note.after {
            Content::Known(hash) => self.add(hash, note.is_after_shared),
            Content::Unread => self.writing = Some(note.is_after_shared),
            Content::Absent => {}
        }
    }

    fn close(&mut self, after: Option<Content>, is_shared: bool) {
        let is_shared: bool = self.writing.take().unwrap_or(true) || is_shared;
        match after {
            Some(Content::Known(hash)) => self.add(hash, is_shared),
            Some(Content::Unread) => self.last = Origin::Outside,
            Some(Content::Absent) | None => {}
        }
    }

    /// Whether nothing but the session's changes lies between `base`, or an empty path, and `version`.
    fn descends(&self, mut version: Origin, base: Option<Hash>) -> bool {
        while let Origin::Version(index) = version {
            let (hash, origin) = self.versions[usize::from(index)];
            if Some(hash) == base {
                return true;
            }
            version = origin;
        }
        version == Origin::Nothing
    }
}

#[derive(Default)]
pub(super) struct Lineages(FxHashMap<PathKey, Lineage>);

impl Lineages {
    pub fn accept(&mut self, key: PathKey, note: Note) {
        self.0.entry(key).or_default().accept(note);
    }

    /// For a change that leaves the content as it is.
    pub fn begin(&mut self, key: PathKey) {
        self.0.entry(key).or_default();
    }

    pub fn forget(&mut self, key: PathKey) {
        self.0.remove(&key);
    }

    /// Takes note of a line that ends a write, or that gives a large file new times.
    pub fn follow(&mut self, line: &Line) {
        match line {
            Line::Close { path, after, shared, .. } => {
                self.0.entry(key_of(path)).and_modify(|it| it.close(after.as_ref().map(Content::of), *shared));
            }
            Line::Event(event) => {
                if let (Step::Change { after: State::File(file), .. }, Some(lineage)) =
                    (&event.step, self.0.get_mut(&key_of(&event.path)))
                {
                    lineage.add(stamp(file), false);
                }
            }
            Line::Rename { .. } | Line::Unshared { .. } | Line::Attributes { .. } => {}
        }
    }
}

impl Target<'_> {
    pub(super) fn has_lineage(&self) -> bool {
        !self.is_rebuildable && paths::git_directory_of(self.path).is_none()
    }
}

impl Log {
    /// Where the file with `stat` stands in the lineage of its path, if that is known without reading it.
    fn position(&self, key: PathKey, stat: &Stat) -> Option<Origin> {
        let (lineage, known): (&Lineage, &Known) = (self.lineages.0.get(&key)?, self.known.get(&key)?);
        let now: FileState = FileState::of(stat);
        let Some(written) = known.watch.and_then(|id| self.writers.files.get(&id)) else {
            let is_as_left = |last: FileState| last.has_size_and_time_of(&now) && last.identity == now.identity;
            return known.last.is_some_and(is_as_left).then_some(lineage.last).or_else(|| lineage.find(stamp(&now)));
        };
        let is_own: bool = lineage.writing == Some(false) && !written.had_other_writer();
        (is_own && written.inode == stat.id.inode).then_some(lineage.last)
    }

    /// For a file that is about to be renamed: whether it is as the session left it, and whether it is all its own.
    pub(super) fn standing(&self, key: PathKey, stat: &Stat) -> (bool, bool) {
        let Some(lineage) = self.lineages.0.get(&key) else { return (false, false) };
        let position: Option<Origin> = if stat.is_file() { self.position(key, stat) } else { Some(lineage.last) };
        (position.is_some(), position.is_some_and(|position| lineage.descends(position, None)))
    }
}

fn hash_at(path: &Path, stat: &Stat) -> Option<Hash> {
    if stat.is_symlink() {
        return readlinkat(AT_FDCWD, path).ok().map(|target| Hash::of(target.as_encoded_bytes()));
    }
    let (file, _) = (stat.is_file() && stat.size <= HASHED_SIZE).then(|| open_at(path).ok())??;
    Hash::of_reader(std::io::Read::take(file, HASHED_SIZE)).ok()
}

impl Recorder {
    /// Whether the session alone has turned `base` into `content` at `path`. With no `base`, it must have started from
    /// nothing. It is `None` if no change of the path is known, as in a git directory or a rebuildable one.
    pub fn is_own_work(&self, path: &Path, base: Option<Hash>, content: Content) -> Option<bool> {
        let key: PathKey = key_of(path);
        let stat: Option<Stat> = fs::stat_at(AT_FDCWD, path).ok();
        let present: Option<bool> = {
            let log: &mut Log = &mut self.0.lock();
            log.lineages.0.get(&key)?;
            if let Some(id) = log.known.get(&key).and_then(|known| known.watch) {
                log.writers.read_events();
                log.look_for_uncounted_writer(id, path);
                log.writers.wake();
                // Someone who has opened it since, and not closed it yet, shows in no count.
                if log.writers.files.get(&id).is_some_and(|file| file.was_opened && !file.seems_closed()) {
                    return Some(false);
                }
            }
            let lineage: &Lineage = log.lineages.0.get(&key)?;
            let present: Option<Origin> = stat.and_then(|stat| log.position(key, &stat));
            let position: Option<Origin> = match content {
                Content::Absent => return Some(lineage.is_removed),
                Content::Known(hash) => lineage.find(hash),
                Content::Unread => present.filter(|_| lineage.writing.is_none()),
            };
            if let Some(position) = position {
                return Some(lineage.descends(position, base));
            }
            present.map(|position| lineage.descends(position, base))
        };
        // The file is read without the lock, which every change of the session's needs.
        let Some(hash) = stat.and_then(|stat| hash_at(path, &stat)) else {
            return Some(content == Content::Unread && present == Some(true));
        };
        let log: &Log = &self.0.lock();
        let lineage: &Lineage = log.lineages.0.get(&key)?;
        let is_own: Option<bool> = lineage.find(hash).map(|position| lineage.descends(position, base)).or(present);
        Some((is_own == Some(true) || Some(hash) == base) && [Content::Unread, Content::Known(hash)].contains(&content))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(number: usize) -> Hash {
        Hash::of(&number.to_le_bytes())
    }

    fn change(lineage: &mut Lineage, before: usize, after: usize) {
        let [before, after] = [before, after].map(|number| Content::Known(hash(number)));
        lineage.accept(Note { before, after, is_before_shared: false, is_after_shared: false });
    }

    #[test]
    fn an_outside_change_is_not_forgotten_however_many_versions_follow() {
        for outside in [3, MAX_VERSIONS - 2, MAX_VERSIONS - 1, MAX_VERSIONS, 150] {
            let mut lineage = Lineage::default();
            for number in (0..300).filter(|number| *number != outside) {
                change(&mut lineage, number, number + 1);
                assert_eq!(lineage.descends(lineage.last, Some(hash(0))), number < outside, "{outside} {number}");
            }
        }
    }

    #[test]
    fn work_that_is_put_aside_and_brought_back_keeps_its_owner() {
        let mut lineage = Lineage::default();
        change(&mut lineage, 1, 0);
        change(&mut lineage, 0, 2);
        assert!(lineage.descends(lineage.last, Some(hash(0))));
        change(&mut lineage, 2, 1);
        assert!(!lineage.descends(lineage.last, Some(hash(0))));
    }
}
