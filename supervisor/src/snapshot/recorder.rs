//! Saves the state of a path before its first change in each checkpoint. Nothing here compresses or syncs.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::Author;
use super::journal::{self, Checkpoint, Content, Image, Version};
use super::space::Space;
use super::store::Store;
use crate::recent::Recent;
use crate::state::SessionFolder;
use crate::sys::fs::{FileId, Stat};
use crate::{files, paths};

/// Files up to this size go into one pack, at once. A larger one gets a file of its own.
pub const INLINE_SIZE: u64 = 1 << 20;
/// How many contents are remembered, to be stored once.
const MAX_PACKED: usize = 3584;
const MAX_INDEXES: usize = 256;
/// A file that a loop rewrites keeps this many versions, and after that one in each [`PAUSE`].
const CLOSE_VERSIONS: u32 = 8;
const PAUSE: Duration = Duration::from_secs(2);
const AGAIN: Duration = Duration::from_millis(250);
const TINY_SIZE: u64 = 256;
/// For the later versions of one path. Its first is always kept.
const MAX_LATER_BYTES: u64 = 64 << 20;

struct History {
    checkpoint: u32,
    was_absent: bool,
    records: u32,
    later_bytes: u64,
    kept_at: Instant,
    noted_at: Instant,
    /// A program outside replaced the file between two of the session's changes.
    is_mingled: bool,
}

pub struct Recorder {
    folder: PathBuf,
    pub(super) space: Arc<Space>,
    journal: (File, u64),
    checkpoints: (File, u64),
    pack: (File, u64),
    checkpoint: u32,
    saved: FxHashMap<Vec<u8>, History>,
    /// By hash: where in the pack such content starts.
    packed: Recent<u64, u64, MAX_PACKED>,
    later_bytes: u64,
    /// The files that the session changed, moved or made at saved paths.
    touched: FxHashSet<FileId>,
    indexes: FxHashMap<PathBuf, Arc<OwnedFd>>,
}

/// A large file that is to be saved, with no lock held.
pub struct LargeCopy {
    folder: PathBuf,
    space: Arc<Space>,
    /// How many records the path had when the copy was asked for.
    records: u32,
}

impl Recorder {
    /// Call it on a thread that is not confined.
    pub fn create(store: &Store, session: &SessionFolder) -> anyhow::Result<Self> {
        Self::create_in(store, session.snapshots())
    }

    pub fn create_in(store: &Store, folder: PathBuf) -> anyhow::Result<Self> {
        let create = || -> io::Result<Self> {
            files::private_folder(&folder)?;
            let file = |name: &str| files::private_file(&folder.join(name)).map(|file| (file, 0));
            Ok(Self {
                space: Arc::new(Space::start(store.clone(), folder.clone())?),
                journal: file(journal::SAVED)?,
                checkpoints: file(journal::CHECKPOINTS)?,
                pack: file(journal::PACK)
                    .and_then(|_| File::options().read(true).write(true).open(folder.join(journal::PACK)))
                    .map(|file| (file, 0))?,
                folder: folder.clone(),
                checkpoint: 0,
                saved: FxHashMap::default(),
                packed: Recent::default(),
                later_bytes: 0,
                touched: FxHashSet::default(),
                indexes: FxHashMap::default(),
            })
        };
        create().context("cannot start the snapshots")
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Before each change: opens a checkpoint, if this is the first change of a command.
    pub fn enter(&mut self, author: &Author) -> io::Result<()> {
        if self.checkpoint > 0 && author.has_checkpoint.load(Ordering::Relaxed) {
            return Ok(());
        }
        let command = match author.has_started_commands.load(Ordering::Relaxed) {
            true => format!("(edits by {} itself)", author.program),
            false => author.command.clone(),
        };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let line = journal::line(&Checkpoint { number: self.checkpoint + 1, time, command })?;
        self.space.take(line.len() as u64)?;
        files::append_whole(&self.checkpoints.0, &mut self.checkpoints.1, &line)?;
        self.checkpoint += 1;
        author.has_checkpoint.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether `path` is saved for this checkpoint.
    pub fn has(&self, path: &Path) -> bool {
        self.saved.get(paths::bytes(path)).is_some_and(|history| history.checkpoint == self.checkpoint)
    }

    /// Whether it is saved for any.
    pub fn knows(&self, path: &Path) -> bool {
        self.saved.contains_key(paths::bytes(path))
    }

    pub fn was_absent(&self, path: &Path) -> bool {
        self.saved.get(paths::bytes(path)).is_some_and(|history| history.was_absent)
    }

    /// Whether this version of a file is worth its room. Later versions never take more than a quarter of the store.
    pub fn wants(&self, path: &Path, size: u64, is_deleted: bool) -> bool {
        let Some(history) = self.saved.get(paths::bytes(path)) else { return true };
        let is_looping = size > TINY_SIZE && history.records >= CLOSE_VERSIONS && history.kept_at.elapsed() < PAUSE;
        let is_costly = history.later_bytes + size > MAX_LATER_BYTES;
        (is_deleted || !is_looping && !is_costly) && self.later_bytes + size <= self.space.limit() / 4
    }

    pub fn touch(&mut self, file: FileId) {
        self.touched.insert(file);
    }

    /// The file has lost its last name.
    pub fn forget(&mut self, file: FileId) {
        self.touched.remove(&file);
    }

    pub fn has_touched(&self, file: FileId) -> bool {
        self.touched.contains(&file)
    }

    /// Keeps hold of the git index that the session has just put at `path`.
    pub fn hold_index(&mut self, path: &Path, handle: Arc<OwnedFd>) {
        let has_room = self.indexes.len() < MAX_INDEXES || self.indexes.contains_key(path);
        if self.knows(path) && !self.was_absent(path) && has_room {
            self.indexes.insert(path.to_owned(), handle);
        }
    }

    pub(super) fn own_index(&self, path: &Path) -> Option<&OwnedFd> {
        self.indexes.get(path).map(Arc::as_ref)
    }

    /// Keeps content that was refused after its writer had gone, and returns where.
    pub fn keep_refused(&self, content: &[u8]) -> io::Result<PathBuf> {
        let path = self.folder.join(format!("refused-{:016x}", xxh3_64(content)));
        if !path.exists() {
            self.space.take(content.len() as u64)?;
            io::Write::write_all(&mut files::private_file(&path)?, content)?;
        }
        Ok(path)
    }

    fn append(&mut self, path: &Path, state: Image) -> io::Result<()> {
        let time = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let line = journal::line_at(path, Version { checkpoint: self.checkpoint, time, state })?;
        // The rest is for the line that will tell how the session left it.
        self.space.take(3 * line.len() as u64)?;
        files::append_whole(&self.journal.0, &mut self.journal.1, &line)
    }

    /// Notes the time of a further change, so that the undo of another session does not take it for its own.
    pub fn record_again(&mut self, path: &Path) -> io::Result<()> {
        let due = self.saved.get_mut(paths::bytes(path)).filter(|history| history.noted_at.elapsed() > AGAIN);
        match due.map(|history| history.noted_at = Instant::now()) {
            Some(()) => self.append(path, Image::Skipped),
            None => Ok(()),
        }
    }

    /// The session is about to change the regular file that is at `path` now.
    pub fn meet(&mut self, path: &Path, file: FileId) {
        if let Some(history) = self.saved.get_mut(paths::bytes(path)) {
            history.is_mingled |= !self.touched.contains(&file) && !super::is_git_index(path);
        }
    }

    pub(super) fn is_mingled(&self, path: &Path) -> bool {
        self.saved.get(paths::bytes(path)).is_some_and(|history| history.is_mingled)
    }

    pub fn record(&mut self, path: &Path, image: Image) -> io::Result<()> {
        let (was_absent, is_kept) = (image.is_absent(), image != Image::Skipped);
        let size = if let Image::File { content, .. } = &image { content.size } else { 0 };
        self.append(path, image)?;
        let first = History {
            checkpoint: 0,
            was_absent,
            records: 0,
            later_bytes: 0,
            kept_at: Instant::now(),
            noted_at: Instant::now(),
            is_mingled: false,
        };
        let history = self.saved.entry(paths::bytes(path).to_vec()).or_insert(first);
        if history.records > 0 && is_kept {
            (history.later_bytes, history.kept_at) = (history.later_bytes + size, Instant::now());
            self.later_bytes += size;
        }
        (history.checkpoint, history.records) = (self.checkpoint, history.records + 1);
        Ok(())
    }

    pub fn record_file(&mut self, path: &Path, file: &File, stat: &Stat) -> io::Result<()> {
        if stat.size > INLINE_SIZE {
            let content = self.large_copy(path).make(file, stat)?;
            return self.record(path, Image::of_file(stat, content));
        }
        // Only as much as it had: another program may be appending without end.
        let mut bytes = Vec::with_capacity(stat.size as usize);
        file.take(stat.size).read_to_end(&mut bytes)?;
        let content = self.add_to_pack(&bytes, true)?;
        self.record(path, Image::of_file(stat, content))
    }

    /// Content that is not `needed` never pushes an older session out.
    pub(super) fn add_to_pack(&mut self, bytes: &[u8], needed: bool) -> io::Result<Content> {
        let (hash, size) = (xxh3_64(bytes), bytes.len() as u64);
        // Compared in full, since a session could forge a collision.
        let is_same = |offset: &u64| {
            let mut packed = vec![0; bytes.len()];
            self.pack.0.read_exact_at(&mut packed, *offset).is_ok() && packed == bytes
        };
        let known: Option<u64> = self.packed.get(&hash).copied().filter(is_same);
        let offset: u64 = known.unwrap_or(self.pack.1);
        if known.is_none() {
            if needed { self.space.take(size) } else { self.space.take_if_free(size) }?;
            files::append_whole(&self.pack.0, &mut self.pack.1, bytes)?;
        }
        *self.packed.renew(hash) = offset;
        Ok(Content { store: journal::PACK.to_owned(), offset, size })
    }

    pub fn large_copy(&self, path: &Path) -> LargeCopy {
        LargeCopy { folder: self.folder.clone(), space: self.space.clone(), records: self.records(path) }
    }

    fn records(&self, path: &Path) -> u32 {
        self.saved.get(paths::bytes(path)).map_or(0, |history| history.records)
    }

    /// Records the copy, unless another call has saved the path meanwhile and may have changed it since.
    pub fn adopt(&mut self, path: &Path, stat: &Stat, copy: &LargeCopy, content: Content) -> io::Result<()> {
        if self.records(path) == copy.records {
            return self.record(path, Image::of_file(stat, content));
        }
        self.space.give_back(content.size);
        std::fs::remove_file(self.folder.join(content.store))
    }
}

impl LargeCopy {
    pub fn make(&self, file: &File, stat: &Stat) -> io::Result<Content> {
        let copy = || -> io::Result<Content> {
            let mut copy = tempfile::Builder::new().prefix("large-").tempfile_in(&self.folder)?;
            // The broker may be creating a file under the session's umask just now.
            copy.as_file().set_permissions(Permissions::from_mode(0o600))?;
            let size = io::copy(&mut file.take(stat.size), copy.as_file_mut())?;
            Ok(Content { store: String::from_utf8_lossy(paths::name(&copy.keep()?.1)).into_owned(), offset: 0, size })
        };
        self.space.take(stat.size)?;
        copy().inspect_err(|_| self.space.give_back(stat.size))
    }
}
