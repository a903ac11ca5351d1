//! Reads the bytes of a [`FileState`] from wherever they are, checks them, and compares states.

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use base::attributes::Attributes;
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustc_hash::FxHashMap;
use store::journal::{Journal, Step};
use store::state::{FileState, Hash, Identity, Source, State, StoreName};
use store::{HASHED_SIZE, SMALL_SIZE, Tree};
use sys::fs::{handle_path, open_own};
use xxhash_rust::xxh3::Xxh3Default;

use crate::snapshot::ReadJournal;
use crate::snapshot::archive::{Archive, ContentLocation};

/// The saved contents of one session.
pub struct Saved {
    directory: PathBuf,
    /// Opened at once, since another process may compress the session and remove this file meanwhile.
    pack: Option<File>,
    archive: OnceCell<Result<Archive, String>>,
}

/// Hashes and counts what passes through it.
struct Checked<'a> {
    out: &'a mut dyn Write,
    hasher: blake3::Hasher,
}

impl Write for Checked<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

fn damaged() -> io::Error {
    io::Error::other("its saved content is damaged")
}

/// Runs `copy`, and fails unless it wrote exactly the content of `file`. Returns the hash.
fn checked(
    file: &FileState,
    out: &mut dyn Write,
    copy: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<Option<Hash>> {
    let mut checked = Checked { out, hasher: blake3::Hasher::new() };
    copy(&mut checked)?;
    let hash: Hash = checked.hasher.finalize().into();
    Ok((checked.hasher.count() == file.size && file.hash.is_none_or(|wanted| wanted == hash)).then_some(hash))
}

fn copy_range(mut from: &File, offset: u64, size: u64, out: &mut dyn Write) -> io::Result<()> {
    if size <= SMALL_SIZE {
        let mut bytes: Vec<u8> = vec![0; size as usize];
        // A file that is too short fails the check that follows.
        return from.read_exact_at(&mut bytes, offset).map_or(Ok(()), |()| out.write_all(&bytes));
    }
    from.seek(SeekFrom::Start(offset))?;
    io::copy(&mut io::BufReader::with_capacity(1 << 18, from.take(size)), out).map(drop)
}

impl Saved {
    pub fn of(journal: &Journal) -> Self {
        let directory: PathBuf = journal.directory.clone();
        let pack: Option<File> = File::open(directory.join(StoreName::PACK.file_name())).ok();
        Self { directory, pack, archive: OnceCell::new() }
    }

    /// Writes the content to `out` in constant memory, and returns its hash. After an error, `out` may hold wrong bytes.
    pub fn copy(&self, file: &FileState, out: &mut dyn Write) -> io::Result<Hash> {
        let Source::Stored { store, offset, .. } = file.source else {
            return Err(io::Error::other("its content was not saved"));
        };
        let copy = |out: &mut dyn Write| match (&self.pack, store) {
            (Some(pack), StoreName::PACK) => copy_range(pack, offset, file.size, out),
            _ => match File::open(self.directory.join(store.file_name())) {
                Ok(raw) => copy_range(&raw, offset, file.size, out),
                Err(_) => match self.archive.get_or_init(|| Archive::open(&self.directory)) {
                    Ok(archive) => archive.copy(ContentLocation(store, offset, file.size), out),
                    Err(why) => Err(io::Error::other(why.clone())),
                },
            },
        };
        checked(file, out, copy)?.ok_or_else(damaged)
    }
}

/// The contents of a session that was undone. Its undo wrote them, and has only their hashes.
struct Undone {
    journal: Journal,
    saved: Saved,
    by_hash: OnceCell<FxHashMap<Hash, Source>>,
}

impl Undone {
    fn find(&self, hash: Hash) -> Option<Source> {
        let read = || {
            let mut by_hash: FxHashMap<Hash, Source> = FxHashMap::default();
            // What cannot be read counts as not saved.
            let _ = self.journal.read(&mut |event| {
                let Step::Change { before, after, .. } = &event.step else { return };
                let stored = before.file().into_iter().chain(after.file()).filter(|file| file.source.has_bytes());
                by_hash.extend(stored.filter_map(|file| Some((file.hash?, file.source))));
            });
            by_hash
        };
        self.by_hash.get_or_init(read).get(&hash).copied()
    }
}

/// Every place that bytes can come from in one replay.
pub struct Contents {
    saved: Vec<Saved>,
    pub tree: RefCell<Tree>,
    /// The path of each history, which [`Source::Disk`] refers to.
    pub paths: Vec<Rc<Path>>,
    merged: OnceCell<File>,
    undone: Option<Undone>,
    journal: Option<Journal>,
    attributes: OnceCell<FxHashMap<Identity, Attributes>>,
}

impl Contents {
    pub fn new(journals: &[Journal], tree: Tree) -> Self {
        let saved: Vec<Saved> = journals.iter().map(Saved::of).collect();
        let journal: Option<Journal> = journals.first().map(|it| Journal::just_written(&it.directory));
        let (paths, merged, undone, attributes) = Default::default();
        Self { saved, tree: RefCell::new(tree), paths, merged, undone, journal, attributes }
    }

    /// What `file` had when it was saved, if that was unusual.
    pub fn attributes_of(&self, file: &FileState) -> io::Result<Option<&Attributes>> {
        if let (None, Some(journal)) = (self.attributes.get(), &self.journal) {
            let all: FxHashMap<Identity, Attributes> = journal.attributes().map_err(io::Error::other)?;
            self.attributes.get_or_init(|| all);
        }
        Ok(self.attributes.get().and_then(|all| all.get(&file.identity)))
    }

    /// The replay is of an undo, which took back the session with this journal.
    pub fn add_undone(&mut self, journal: Journal) {
        self.undone = Some(Undone { saved: Saved::of(&journal), journal, by_hash: OnceCell::new() });
    }

    /// What is at the path of a history now. A file is read only when its bytes are asked for.
    pub fn look(&self, index: u32) -> io::Result<State> {
        let mut state: State = self.tree.borrow_mut().look(&self.paths[index as usize])?;
        if let State::File(file) = &mut state {
            file.source = Source::Disk(index);
        }
        Ok(state)
    }

    /// As [`Saved::copy`], from any source.
    pub fn copy(&self, file: &FileState, out: &mut dyn Write) -> io::Result<Hash> {
        let has_changed = || io::Error::other("it has changed meanwhile");
        match file.source {
            Source::Stored { journal, .. } => self.saved[usize::from(journal)].copy(file, out),
            Source::Missing | Source::Unread(_) => match self.undone.as_ref().zip(file.hash) {
                Some((undone, hash)) => {
                    undone.saved.copy(&FileState { source: undone.find(hash).unwrap_or_default(), ..*file }, out)
                }
                None => Err(io::Error::other("its content was not saved")),
            },
            Source::Merged(offset) => {
                let merged: &File = self.merged.get().ok_or_else(damaged)?;
                checked(file, out, |out| copy_range(merged, offset, file.size, out))?.ok_or_else(damaged)
            }
            Source::Disk(index) => {
                let path: &Path = &self.paths[index as usize];
                let found = self.tree.borrow_mut().find(path)?.filter(|(_, stat)| stat.is_file());
                let (handle, stat) = found.ok_or_else(has_changed)?;
                let opened: File = open_own(&handle, &stat)?;
                checked(file, out, |out| copy_range(&opened, 0, file.size, out))?.ok_or_else(has_changed)
            }
        }
    }

    pub fn bytes(&self, file: &FileState) -> io::Result<Vec<u8>> {
        if file.size > HASHED_SIZE {
            return Err(io::Error::other("it is larger than 16 MiB"));
        }
        let mut bytes: Vec<u8> = Vec::with_capacity(file.size as usize);
        self.copy(file, &mut bytes).map(|_| bytes)
    }

    /// Keeps the result of a merge. It goes to a nameless file, since a formatter may have touched thousands.
    pub fn keep_merged(&self, present: &FileState, bytes: &[u8]) -> io::Result<FileState> {
        let mut merged: &File = match self.merged.get() {
            Some(merged) => merged,
            None => tempfile::tempfile().map(|made| self.merged.get_or_init(|| made))?,
        };
        let source: Source = Source::Merged(merged.seek(SeekFrom::End(0))?);
        merged.write_all(bytes)?;
        Ok(FileState { source, modified: 0, ..*present }.holding(bytes))
    }

    pub fn hash(&self, file: &FileState) -> Option<Hash> {
        file.hash.or_else(|| self.copy(file, &mut io::sink()).ok())
    }

    /// Whether the two are known to have the same bytes. For git's index, it is enough that they stage the same.
    pub fn is_same_content(&self, path: &Path, a: &FileState, b: &FileState) -> bool {
        let is_same_source: bool = a.source == b.source && !a.source.is_missing();
        let can_hash = |file: &FileState| file.hash.is_some() || file.source.has_bytes();
        let is_same_hash = || can_hash(a) && can_hash(b) && self.hash(a).is_some_and(|hash| Some(hash) == self.hash(b));
        let staged = |file: &FileState| staged_entries(&self.bytes(file).ok()?);
        a.size == b.size && (is_same_source || is_same_hash())
            || store::is_git_index(path) && staged(a).is_some_and(|entries| Some(entries) == staged(b))
    }

    pub fn is_same(&self, path: &Path, a: &State, b: &State) -> bool {
        match (a, b) {
            (State::File(a), State::File(b)) => a.mode == b.mode && self.is_same_content(path, a, b),
            _ => a.looks_like(b),
        }
    }

    /// Whether a path that the session `left` in one state, and that was next `seen` in another, is unchanged.
    ///
    /// Size and time serve here for a file that was not hashed. They serve nowhere else, since a session can set them.
    pub fn is_as_left(&self, path: &Path, left: &State, seen: &State) -> bool {
        let is_unhashed = |state: &State| state.file().is_some_and(|it| it.hash.is_none() && !it.source.has_bytes());
        let is_huge: bool = left.file().is_some_and(|file| file.size > HASHED_SIZE);
        (is_unhashed(left) || is_unhashed(seen) || is_huge) && left.looks_like(seen) || self.is_same(path, left, seen)
    }
}

/// A digest of what an index has staged. `git status` rewrites the file without changing that.
pub fn staged_entries(index: &[u8]) -> Option<u128> {
    let mut copy = File::from(memfd_create(c"index", MFdFlags::MFD_CLOEXEC).ok()?);
    copy.write_all(index).ok()?;
    let mut hasher = Xxh3Default::new();
    for entry in git2::Index::open(&handle_path(&copy)).ok()?.iter() {
        // The stage and assume-unchanged; skip-worktree and intent-to-add.
        let flags = [entry.flags & 0xb000, entry.flags_extended & 0x6000].map(u16::to_le_bytes);
        hasher.update(
            &[entry.id.as_bytes(), &entry.mode.to_le_bytes(), flags.as_flattened(), &entry.path, b"\0"].concat(),
        );
    }
    Some(hasher.digest128())
}
