//! One of the two trees, reached through a handle. Paths are relative, and no link on the way is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base::draft::Draft;
use base::random::copy_name;
use base::{files, paths, proc};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, readlinkat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};
pub use policy::landing::Fingerprint;
use sys::fs;
use sys::fs::Stat;

/// With the workspace's own path, this stays below what the kernel takes.
const MAX_PATH: usize = 3000;

#[derive(Clone, Copy, Debug)]
pub enum Found {
    Absent,
    Is(Stat),
    /// What it holds cannot be seen.
    Closed,
    /// It was replaced while we looked.
    Unsteady,
}

pub struct Side {
    pub root: PathBuf,
    handle: OwnedFd,
    /// The copy, whose directories we may open up.
    is_ours: bool,
}

pub fn is_too_deep(path: &Path) -> bool {
    path.as_os_str().len() > MAX_PATH
}

fn is_gone(error: Errno) -> bool {
    matches!(error, Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP)
}

fn split(path: &Path) -> nix::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)
}

/// Passes a file's bytes to `out`, and returns the fingerprint of just those. A file that grows is cut at its first size.
pub fn copy_and_hash(handle: impl AsFd, stat: &Stat, out: &mut impl Write) -> io::Result<Fingerprint> {
    let (mut file, mut hasher) = (fs::open_own(handle, stat)?.take(stat.size), blake3::Hasher::new());
    let mut buffer: Vec<u8> = vec![0; stat.size.min(1 << 18) as usize];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        out.write_all(&buffer[..count])?;
    }
    Ok(Fingerprint::File { mode: stat.mode & 0o777, size: hasher.count(), blake3: hasher.finalize().to_string() })
}

impl Side {
    pub fn open(root: &Path, is_ours: bool) -> nix::Result<Self> {
        let handle = sys::fs::open_exact(AT_FDCWD, root, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
        Ok(Self { root: root.to_owned(), handle, is_ours })
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        paths::join(&self.root, paths::bytes(path))
    }

    pub fn directory(&self, path: &Path) -> nix::Result<OwnedFd> {
        if path.as_os_str().is_empty() {
            return self.handle.try_clone().map_err(|_| Errno::EMFILE);
        }
        sys::fs::open_exact(&self.handle, path, OFlag::O_PATH | OFlag::O_DIRECTORY)
    }

    /// A handle on `path` itself. `None` if it is missing, or lies behind a symlink.
    pub fn find(&self, path: &Path) -> nix::Result<Option<(OwnedFd, Stat)>> {
        files::find(&self.handle, path)
    }

    /// Call it before a file is replaced. What its writer wrote later would go to a file with no name.
    pub fn require_no_writer(&self, path: &Path, writers: &proc::Writers) -> io::Result<()> {
        let file: Option<(OwnedFd, Stat)> = self.find(path)?.filter(|(_, stat)| stat.is_file());
        match file.is_some_and(|(handle, stat)| writers.exist(&self.absolute(path), fs::open_own(&handle, &stat).ok()))
        {
            true => Err(io::Error::other("a running process has it open for writing")),
            false => Ok(()),
        }
    }

    /// What is at `path` now. The content of a file of at most `limit` bytes comes with it, from the same reading.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<(Fingerprint, Option<Vec<u8>>)> {
        let read = || -> io::Result<(Fingerprint, Option<Vec<u8>>)> {
            let Some((handle, stat)) = self.find(path)? else { return Ok((Fingerprint::Absent, None)) };
            let mut bytes: Vec<u8> = Vec::new();
            Ok(match stat.kind() {
                libc::S_IFREG if !self.is_ours && stat.mode & 0o444 == 0 => (Fingerprint::Closed, None),
                libc::S_IFREG if stat.size <= limit => (copy_and_hash(&handle, &stat, &mut bytes)?, Some(bytes)),
                libc::S_IFREG => (copy_and_hash(&handle, &stat, &mut io::sink())?, None),
                libc::S_IFDIR => (Fingerprint::Directory, None),
                libc::S_IFLNK => (Fingerprint::Symlink { target: readlinkat(&handle, "")?.into() }, None),
                _ => (Fingerprint::Special, None),
            })
        };
        read().or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => Ok((Fingerprint::Closed, None)),
            _ => Err(error),
        })
    }

    pub fn fingerprint(&self, path: &Path) -> io::Result<Fingerprint> {
        self.read(path, 0).map(|(fingerprint, _)| fingerprint)
    }

    /// Visits `start`, unless it is the root, and what lies below. It enters a directory if `visit` returns true, and gives
    /// it to `entering` before it is listed. A directory that cannot be listed is visited a second time.
    pub fn walk(
        &self,
        start: &Path,
        entering: &mut dyn FnMut(&Path, &OwnedFd),
        visit: &mut dyn FnMut(&Path, Found) -> bool,
    ) -> io::Result<()> {
        let is_root: bool = start.as_os_str().is_empty();
        if !is_root {
            let found = match self.find(start) {
                Ok(found) => found.map_or(Found::Absent, |(_, stat)| Found::Is(stat)),
                Err(Errno::EACCES | Errno::ENAMETOOLONG) => Found::Closed,
                Err(error) => return Err(error.into()),
            };
            if !(visit(start, found) && matches!(found, Found::Is(stat) if stat.is_dir())) {
                return Ok(());
            }
        }
        let mut pending: Vec<PathBuf> = vec![start.to_owned()];
        while let Some(directory) = pending.pop() {
            match self.list(&directory, entering) {
                Ok(entries) => {
                    pending.extend(
                        entries.into_iter().filter_map(|(path, stat)| {
                            (visit(&path, Found::Is(stat)) && stat.is_dir()).then_some(path)
                        }),
                    );
                }
                Err(error) if directory.as_os_str().is_empty() => return Err(error.into()),
                Err(Errno::EACCES | Errno::ENAMETOOLONG) => _ = visit(&directory, Found::Closed),
                Err(error) if is_gone(error) => _ = visit(&directory, Found::Unsteady),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn list(&self, path: &Path, entering: &mut dyn FnMut(&Path, &OwnedFd)) -> nix::Result<Vec<(PathBuf, Stat)>> {
        if is_too_deep(path) {
            return Err(Errno::ENAMETOOLONG);
        }
        let directory: OwnedFd = self.directory(path)?;
        let stat: Stat = fs::stat(&directory)?;
        // A directory that was removed lists as empty, which would read as if each file had been deleted.
        if stat.links == 0 {
            return Err(Errno::ENOENT);
        }
        if self.is_ours && stat.mode & 0o500 != 0o500 {
            fs::set_mode(&directory, stat.permissions() | 0o500)?;
        }
        entering(path, &directory);
        let mut entries: Vec<(PathBuf, Stat)> = Vec::new();
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        for entry in Dir::openat(&directory, ".", flags, Mode::empty())? {
            let entry = entry?;
            let name: &[u8] = entry.file_name().to_bytes();
            match (name != b"." && name != b"..").then(|| fs::stat_at(&directory, name)) {
                Some(Ok(stat)) => entries.push((path.join(paths::path(name)), stat)),
                None | Some(Err(Errno::ENOENT)) => {}
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(entries)
    }

    /// Makes the directories that are missing, by giving each to `making` with the call that makes it.
    pub fn make_directory_through(&self, path: &Path, making: Making<'_>) -> io::Result<OwnedFd> {
        match self.directory(path) {
            Err(Errno::ENOENT) => {
                let (above, name) = split(path)?;
                let above: OwnedFd = self.make_directory_through(above, making)?;
                making(path, &|| Ok(mkdirat(&above, name, Mode::from_bits_truncate(0o777))?))?;
                Ok(self.directory(path)?)
            }
            Err(error) if is_gone(error) => Err(io::Error::other("a file or symlink is in the place of its directory")),
            other => Ok(other?),
        }
    }

    pub fn make_directory(&self, path: &Path) -> io::Result<OwnedFd> {
        self.make_directory_through(path, &mut |_, make| make())
    }

    /// A directory goes only if it is empty. Returns whether the path is free now.
    pub fn remove(&self, path: &Path, is_directory: bool) -> nix::Result<bool> {
        let (above, name) = split(path)?;
        let how = if is_directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        match self.directory(above).and_then(|above| unlinkat(above, name, how)) {
            Err(Errno::ENOTEMPTY | Errno::EISDIR | Errno::ENOTDIR | Errno::ELOOP) => Ok(false),
            Ok(()) | Err(Errno::ENOENT) => Ok(true),
            Err(error) => Err(error),
        }
    }

    pub fn remove_tree(&self, path: &Path) -> io::Result<()> {
        let (above, name) = split(path)?;
        let above: OwnedFd = self.directory(above)?;
        std::fs::remove_dir_all(fs::handle_path(&above).join(name))
    }
}

type Making<'a> = &'a mut dyn FnMut(&Path, &dyn Fn() -> io::Result<()>) -> io::Result<()>;

/// A copy of an open file in `directory`, the fingerprint of the bytes that went into it, and the new file itself.
pub fn draft_copy(directory: OwnedFd, (source, stat): &(OwnedFd, Stat)) -> io::Result<(Draft, Fingerprint, File)> {
    let (draft, mut file) = Draft::file(directory, copy_name())?;
    let fingerprint: Fingerprint = copy_and_hash(source, stat, &mut file)?;
    Ok((draft, fingerprint, file))
}

pub fn time_of(nanoseconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds.max(0) as u64)
}
