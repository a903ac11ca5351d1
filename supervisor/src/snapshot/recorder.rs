//! Saves the state of a path before its first change. Nothing here compresses or syncs.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rustc_hash::{FxHashMap, FxHashSet};

use super::journal::{self, Image};
use crate::sys::fs::{FileId, Stat};
use crate::{files, paths, state};

/// Files up to this size go into one pack, at once. A larger one gets a file of its own.
pub const INLINE_SIZE: u64 = 1 << 20;

const MAX_INDEXES: usize = 256;

pub struct Recorder {
    folder: PathBuf,
    journal: (File, u64),
    pack: (File, u64),
    /// Each path that is saved, and whether nothing was there.
    saved: FxHashMap<Vec<u8>, bool>,
    /// The files that the session changed, moved or made at saved paths.
    touched: FxHashSet<FileId>,
    indexes: FxHashMap<PathBuf, Arc<OwnedFd>>,
}

impl Recorder {
    pub fn create(folder: &Path) -> anyhow::Result<Self> {
        let create = |name: &str| state::private_file(&folder.join(name)).context("cannot start the snapshots");
        let (journal, pack) = ((create(journal::SAVED)?, 0), (create(journal::PACK)?, 0));
        Ok(Self {
            folder: folder.to_owned(),
            journal,
            pack,
            saved: FxHashMap::default(),
            touched: FxHashSet::default(),
            indexes: FxHashMap::default(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has(&self, path: &Path) -> bool {
        self.saved.contains_key(paths::bytes(path))
    }

    pub fn was_absent(&self, path: &Path) -> bool {
        self.saved.get(paths::bytes(path)) == Some(&true)
    }

    pub fn touch(&mut self, file: FileId) {
        self.touched.insert(file);
    }

    pub fn has_touched(&self, file: FileId) -> bool {
        self.touched.contains(&file)
    }

    /// Keeps hold of the git index that the session has just put at `path`.
    pub fn hold_index(&mut self, path: &Path, handle: Arc<OwnedFd>) {
        if self.has(path)
            && !self.was_absent(path)
            && (self.indexes.len() < MAX_INDEXES || self.indexes.contains_key(path))
        {
            self.indexes.insert(path.to_owned(), handle);
        }
    }

    pub(super) fn own_index(&self, path: &Path) -> Option<&OwnedFd> {
        self.indexes.get(path).map(Arc::as_ref)
    }

    /// Keeps content that was refused after its writer had gone, and returns where.
    pub fn keep_refused(&self, content: &[u8]) -> io::Result<PathBuf> {
        let path = self.folder.join(format!("refused-{:016x}", xxhash_rust::xxh3::xxh3_64(content)));
        if !path.exists() {
            io::Write::write_all(&mut state::private_file(&path)?, content)?;
        }
        Ok(path)
    }

    pub fn record(&mut self, path: &Path, image: &Image) -> io::Result<()> {
        files::append_whole(&self.journal.0, &mut self.journal.1, &journal::line(path.to_owned(), image)?)?;
        self.saved.insert(paths::bytes(path).to_vec(), matches!(image, Image::Absent { .. }));
        Ok(())
    }

    pub fn record_file(&mut self, path: &Path, file: &File, stat: &Stat) -> io::Result<()> {
        if stat.size > INLINE_SIZE {
            return self.record(path, &Self::copy_large(&self.folder, file, stat)?);
        }
        // Only as much as it had: another program may be appending without end.
        let mut content = Vec::with_capacity(stat.size as usize);
        file.take(stat.size).read_to_end(&mut content)?;
        let (offset, size) = (self.pack.1, content.len() as u64);
        files::append_whole(&self.pack.0, &mut self.pack.1, &content)?;
        self.record(path, &Image::File { mode: stat.permissions(), store: journal::PACK.to_owned(), offset, size })
    }

    /// The slow half of saving a large file, which needs no lock.
    pub fn copy_large(folder: &Path, file: &File, stat: &Stat) -> io::Result<Image> {
        let mut copy = tempfile::Builder::new().prefix("large-").tempfile_in(folder)?;
        // The broker may be creating a file under the session's umask just now.
        copy.as_file().set_permissions(Permissions::from_mode(0o600))?;
        let size = io::copy(&mut file.take(stat.size), copy.as_file_mut())?;
        let store = String::from_utf8_lossy(paths::name(&copy.keep()?.1)).into_owned();
        Ok(Image::File { mode: stat.permissions(), store, offset: 0, size })
    }

    /// Records a copy that [`Self::copy_large`] made, unless another call saved the path meanwhile.
    pub fn adopt(&mut self, path: &Path, image: &Image) -> io::Result<()> {
        match image {
            Image::File { store, .. } if self.has(path) => std::fs::remove_file(self.folder.join(store)),
            _ => self.record(path, image),
        }
    }
}
