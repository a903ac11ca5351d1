//! Looks at what a session left behind, without following its symlinks or stopping at its modes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, readlinkat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::journal::{Content, Image, Journal};
use crate::sys::fs::{FileId, Stat, handle_path, open_exact, open_own, set_mode, stat};
use crate::{paths, text};

/// A larger file is known by its size and time, so that a session's end does not wait for it.
pub const HASHED_SIZE: u64 = 16 << 20;

/// Enough of a path's state to tell whether it has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Print {
    Absent,
    File {
        mode: u32,
        digest: String,
    },
    Folder {
        mode: u32,
    },
    Symlink {
        #[serde(with = "paths::json")]
        target: PathBuf,
    },
    Fifo {
        mode: u32,
    },
    Other,
}

pub struct Look {
    pub print: Print,
    /// For a regular file: which it is, and its content if that was read.
    pub file: Option<FileId>,
    pub bytes: Option<Vec<u8>>,
    pub size: u64,
}

/// Folders that had to be opened up get their modes back when this is dropped.
#[derive(Default)]
pub struct Tree {
    modes: BTreeMap<PathBuf, u32>,
}

impl Tree {
    /// A handle on `path` itself. `None` if it is missing, or lies behind a symlink.
    pub fn find(&mut self, path: &Path) -> io::Result<Option<(OwnedFd, Stat)>> {
        let open = || open_exact(AT_FDCWD, path, OFlag::O_PATH | OFlag::O_NOFOLLOW);
        let found = match (open(), path.parent()) {
            (Err(Errno::EACCES), Some(parent)) => self.open_up(parent, 0o100).map(|_| open())?,
            (found, _) => found,
        };
        match found {
            Ok(handle) => {
                let mut stat = stat(&handle)?;
                if let Some(mode) = self.modes.get(path).filter(|_| stat.is_dir()) {
                    stat.mode = libc::S_IFDIR | mode;
                }
                Ok(Some((handle, stat)))
            }
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// A handle on a folder, which has the owner's `rights` for now. `None` if there is no folder.
    pub fn open_up(&mut self, folder: &Path, rights: u32) -> io::Result<Option<OwnedFd>> {
        let Some((handle, found)) = self.find(folder)?.filter(|(_, stat)| stat.is_dir()) else { return Ok(None) };
        let mode = found.permissions();
        if mode & rights != rights && set_mode(&handle, mode | 0o700).is_ok() {
            self.modes.insert(folder.to_owned(), mode);
        }
        Ok(Some(handle))
    }

    /// Gives a folder this mode in the end.
    pub fn leave_with(&mut self, folder: &Path, mode: u32) {
        self.modes.insert(folder.to_owned(), mode);
    }

    pub fn look(&mut self, path: &Path) -> anyhow::Result<Look> {
        let mut look = || -> io::Result<Look> {
            let only = |print: Print| Ok(Look { print, file: None, bytes: None, size: 0 });
            let Some((handle, stat)) = self.find(path)? else { return only(Print::Absent) };
            let mode = stat.permissions();
            match stat.kind() {
                libc::S_IFREG => {
                    let (digest, bytes) = digest(path, &handle, &stat)?;
                    Ok(Look { print: Print::File { mode, digest }, file: Some(stat.id), bytes, size: stat.size })
                }
                libc::S_IFDIR => only(Print::Folder { mode }),
                libc::S_IFLNK => only(Print::Symlink { target: readlinkat(&handle, "")?.into() }),
                libc::S_IFIFO => only(Print::Fifo { mode }),
                _ => only(Print::Other),
            }
        };
        look().with_context(|| format!("cannot look at {}", text::path(path)))
    }

    /// Whether `path`, which now has this `print`, is what `image` holds.
    pub fn is_as_saved(
        &mut self,
        path: &Path,
        print: &Print,
        image: &Image,
        journal: &Journal,
    ) -> anyhow::Result<bool> {
        Ok(match (print, image) {
            (Print::Absent, Image::Absent { .. }) | (Print::Other, Image::Other) => true,
            (Print::Folder { mode: now }, Image::Folder { mode })
            | (Print::Fifo { mode: now }, Image::Fifo { mode }) => now == mode,
            (Print::Symlink { target: now }, Image::Symlink { target }) => paths::bytes(now) == paths::bytes(target),
            (Print::File { mode: now, digest }, Image::File { mode, content, .. }) if now == mode => {
                if let Some(saved) = super::is_git_index(path).then(|| staged_in(content, journal)).flatten() {
                    return Ok(saved == *digest);
                }
                match self.find(path)?.filter(|(_, stat)| stat.size == content.size) {
                    // A snapshot that cannot be read is reported when it is restored.
                    Some((handle, stat)) => {
                        open_own(&handle, &stat).is_ok_and(|file| journal.copy(content, &mut SameAs(file)).is_ok())
                    }
                    None => false,
                }
            }
            _ => false,
        })
    }
}

/// Takes what is written to it only as long as the file has the same bytes.
struct SameAs(File);

impl Write for SameAs {
    fn write(&mut self, saved: &[u8]) -> io::Result<usize> {
        let mut now = vec![0; saved.len()];
        self.0.read_exact(&mut now)?;
        if now == saved { Ok(saved.len()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        for (folder, mode) in self.modes.iter().rev() {
            let _ = open_exact(AT_FDCWD, folder, OFlag::O_PATH | OFlag::O_DIRECTORY)
                .and_then(|handle| set_mode(handle, *mode));
        }
    }
}

fn digest(path: &Path, handle: impl AsFd, stat: &Stat) -> io::Result<(String, Option<Vec<u8>>)> {
    if let Some(digest) = super::is_git_index(path).then(|| staged(path)).flatten() {
        return Ok((digest, None));
    }
    let Some(file) = (stat.size <= HASHED_SIZE).then(|| open_own(handle, stat).ok()).flatten() else {
        return Ok((format!("{} bytes at {}", stat.size, stat.modified), None));
    };
    let mut content = Vec::with_capacity(stat.size as usize);
    file.take(stat.size).read_to_end(&mut content)?;
    Ok((format!("{:032x}", xxh3_128(&content)), Some(content)))
}

fn staged_in(content: &Content, journal: &Journal) -> Option<String> {
    let mut copy = File::from(memfd_create(c"index", MFdFlags::MFD_CLOEXEC).ok()?);
    journal.copy(content, &mut copy).ok()?;
    staged(&handle_path(&copy))
}

/// A digest of what an index has staged. `git status` rewrites the file without changing that.
pub fn staged(index: &Path) -> Option<String> {
    let mut hasher = Xxh3Default::new();
    for entry in git2::Index::open(index).ok()?.iter() {
        // The stage and assume-unchanged; skip-worktree and intent-to-add.
        let flags = [entry.flags & 0xb000, entry.flags_extended & 0x6000].map(u16::to_le_bytes);
        hasher.update(
            &[entry.id.as_bytes(), &entry.mode.to_le_bytes(), flags.as_flattened(), &entry.path, b"\0"].concat(),
        );
    }
    Some(format!("{:032x}", hasher.digest128()))
}
