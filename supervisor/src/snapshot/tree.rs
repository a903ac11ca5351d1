//! Looks at what a session left behind, without following its symlinks or stopping at its modes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, readlinkat};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::journal::{Image, Journal};
use crate::sys::fs::{Stat, open_exact, open_own, set_mode, stat};
use crate::{paths, text};

/// A larger file is known by its size and time, so that a session's end does not wait for it.
const HASHED_SIZE: u64 = 16 << 20;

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
    /// The session left it as it was.
    Untouched,
    /// A program outside put its own file there while the session ran.
    Foreign,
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

    pub fn print(&mut self, path: &Path) -> anyhow::Result<Print> {
        let mut print = || -> io::Result<Print> {
            let Some((handle, stat)) = self.find(path)? else { return Ok(Print::Absent) };
            let mode = stat.permissions();
            Ok(match stat.kind() {
                libc::S_IFREG => Print::File { mode, digest: digest(path, &handle, &stat)? },
                libc::S_IFDIR => Print::Folder { mode },
                libc::S_IFLNK => Print::Symlink { target: readlinkat(&handle, "")?.into() },
                libc::S_IFIFO => Print::Fifo { mode },
                _ => Print::Other,
            })
        };
        print().with_context(|| format!("cannot look at {}", text::path(path)))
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
            (Print::File { mode: now, .. }, Image::File { mode, store, offset, size }) if now == mode => {
                match self.find(path)?.filter(|(_, stat)| stat.size == *size) {
                    // A snapshot that cannot be read is reported when it is restored.
                    Some((handle, stat)) => match journal.content(store, *offset, *size) {
                        Ok(saved) => same_content(open_own(&handle, &stat)?, saved, *size)?,
                        Err(_) => false,
                    },
                    None => false,
                }
            }
            _ => false,
        })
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

fn digest(path: &Path, handle: impl AsFd, stat: &Stat) -> io::Result<String> {
    let by_time = || format!("{} bytes at {}", stat.size, stat.modified);
    if stat.size > HASHED_SIZE {
        return Ok(by_time());
    }
    if let Some(digest) = super::is_git_index(path).then(|| staged(path)).flatten() {
        return Ok(digest);
    }
    let Ok(file) = open_own(handle, stat) else { return Ok(by_time()) };
    let mut content = Vec::with_capacity(stat.size as usize);
    file.take(stat.size).read_to_end(&mut content)?;
    Ok(format!("{:032x}", xxh3_128(&content)))
}

/// A digest of what an index has staged. `git status` rewrites the file without changing that.
pub fn staged(index: &Path) -> Option<String> {
    let mut hasher = Xxh3Default::new();
    for entry in git2::Index::open(index).ok()?.iter() {
        hasher.update(&[entry.id.as_bytes(), &entry.mode.to_le_bytes(), &entry.path, b"\0"].concat());
    }
    Some(format!("{:032x}", hasher.digest128()))
}

fn same_content(mut file: File, mut saved: impl Read, mut size: u64) -> io::Result<bool> {
    let chunk = size.min(1 << 16) as usize;
    let (mut now, mut before) = (vec![0; chunk], vec![0; chunk]);
    while size > 0 {
        let length = size.min(chunk as u64) as usize;
        saved.read_exact(&mut before[..length])?;
        if file.read_exact(&mut now[..length]).is_err() || now[..length] != before[..length] {
            return Ok(false);
        }
        size -= length as u64;
    }
    Ok(true)
}
