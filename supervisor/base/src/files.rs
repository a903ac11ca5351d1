//! Small helpers on the real file system, for the supervisor's own use.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, access};
use serde::Serialize;

use crate::paths;

/// Resolves the symlinks in `path`, which must be absolute but need not exist.
pub fn real(path: &Path) -> PathBuf {
    real_through(path, &|_| true)
}

/// Like [`real`], but does not follow a symlink in the last component.
pub fn real_but_last(path: &Path) -> PathBuf {
    match path.parent().zip(path.file_name()) {
        Some((directory, name)) => real(directory).join(name),
        None => real(path),
    }
}

/// The symlinks that [`real`] follows.
pub fn links_on_the_way(path: &Path) -> Vec<PathBuf> {
    let links = std::cell::RefCell::new(Vec::new());
    real_through(path, &|link| {
        links.borrow_mut().push(link.to_owned());
        true
    });
    links.into_inner()
}

/// Like [`real`], but a symlink that is not `trusted` stays as it is.
pub fn real_through(path: &Path, trusted: &dyn Fn(&Path) -> bool) -> PathBuf {
    if is_direct(path) {
        return paths::join(Path::new("/"), paths::bytes(path));
    }
    let (mut resolved, mut links) = (PathBuf::from("/"), 0);
    let mut pending: Vec<Vec<u8>> = paths::components_reversed(paths::bytes(path));
    while let Some(name) = pending.pop() {
        let next = paths::join(&resolved, &name);
        match fs::read_link(&next) {
            Ok(target) if links < paths::MAX_LINKS && trusted(&next) => {
                links += 1;
                pending.extend(paths::components_reversed(paths::bytes(&target)));
                if target.is_absolute() {
                    resolved = PathBuf::from("/");
                }
            }
            _ => resolved = next,
        }
    }
    resolved
}

/// A handle on `path` itself, and its status. It is `None` if the path is missing, or lies behind a symlink.
pub fn find(from: impl AsFd, path: &Path) -> nix::Result<Option<(OwnedFd, sys::fs::Stat)>> {
    match sys::fs::open_exact(from, path, OFlag::O_PATH | OFlag::O_NOFOLLOW) {
        Ok(handle) => sys::fs::stat(&handle).map(|stat| Some((handle, stat))),
        Err(nix::Error::ENOENT | nix::Error::ENOTDIR | nix::Error::ELOOP) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether no component of `path` that exists is a symlink.
pub fn is_direct(path: &Path) -> bool {
    matches!(sys::fs::open_exact(AT_FDCWD, path, OFlag::O_PATH), Ok(_) | Err(nix::Error::ENOENT))
}

/// Reads a regular file of at most `limit` bytes. If the path is a FIFO, it fails instead of blocking.
pub fn read_small(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let flags: OFlag = OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let file = File::from(sys::fs::retry_while_leased(|| openat(AT_FDCWD, path, flags, Mode::empty()))?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read_limited(&file, limit)
}

pub fn read_limited(file: &File, limit: u64) -> io::Result<Vec<u8>> {
    let mut content: Vec<u8> = Vec::with_capacity(8192);
    file.take(limit + 1).read_to_end(&mut content)?;
    match content.len() as u64 > limit {
        true => Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {limit} bytes"))),
        false => Ok(content),
    }
}

/// The file that a shell would run for `name`.
pub fn find_program(name: &OsStr, search: &OsStr) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    std::env::split_paths(search).map(|directory| directory.join(name)).find(runnable)
}

/// Like [`find_program`], with our own `PATH`. A `name` that contains a slash is returned as it is.
pub fn find_command(name: &OsStr) -> Option<PathBuf> {
    let search = || std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    if name.as_encoded_bytes().contains(&b'/') { Some(name.into()) } else { find_program(name, &search()) }
}

pub struct Entry {
    pub path: PathBuf,
    pub inode: u64,
    pub is_dir: bool,
    pub is_symlink: bool,
}

/// Lists a directory. Its path must contain no symlink.
pub fn list(directory: &Path) -> nix::Result<Vec<Entry>> {
    let mut dir = Dir::from_fd(sys::fs::open_exact(AT_FDCWD, directory, OFlag::O_RDONLY | OFlag::O_DIRECTORY)?)?;
    let mut entries = Vec::new();
    for entry in dir.iter() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name == b"." || name == b".." {
            continue;
        }
        let path = paths::join(directory, name);
        let (is_dir, is_symlink) = match entry.file_type() {
            Some(kind) => (kind == Type::Directory, kind == Type::Symlink),
            None => sys::fs::stat_at(AT_FDCWD, &path).map(|stat| (stat.is_dir(), stat.is_symlink()))?,
        };
        entries.push(Entry { path, inode: entry.ino(), is_dir, is_symlink });
    }
    Ok(entries)
}

/// Walks the tree below `root`, and enters a directory if `visit` returns true for it. Returns the directories that could
/// not be listed.
pub fn search(root: &Path, mut visit: impl FnMut(&Entry) -> bool) -> Vec<(PathBuf, Errno)> {
    let (mut pending, mut unlisted) = (vec![root.to_owned()], Vec::new());
    while let Some(directory) = pending.pop() {
        for entry in list(&directory).inspect_err(|&errno| unlisted.push((directory, errno))).unwrap_or_default() {
            if visit(&entry) && entry.is_dir {
                pending.push(entry.path);
            }
        }
    }
    unlisted
}

/// Removes a tree, even if it contains read-only directories.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    fs::remove_dir_all(root).or_else(|_| {
        if root.symlink_metadata()?.is_dir() {
            fs::set_permissions(root, fs::Permissions::from_mode(0o700))?;
        }
        search(root, |entry| {
            entry.is_dir && fs::set_permissions(&entry.path, fs::Permissions::from_mode(0o700)).is_ok()
        });
        fs::remove_dir_all(root)
    })
}

/// Writes `bytes` at offset `length`, and advances `length`. If the write fails, the partial data is truncated away.
pub fn append_whole(file: &File, length: &mut u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, *length).inspect_err(|_| drop(file.set_len(*length)))?;
    *length += bytes.len() as u64;
    Ok(())
}

/// Creates a directory and its missing parents, with mode 0700.
pub fn private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates a file with mode 0600. Fails if it exists.
pub fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Replaces a JSON file atomically, so that a reader never sees partial content.
pub fn replace_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    private_directory(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    io::Write::write_all(&mut draft, &serde_json::to_vec(value)?)?;
    draft.persist(path).map(drop).map_err(|error| error.error)
}

/// Opens or creates a file that holds one number.
pub fn open_number(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

pub fn read_number(file: &File) -> Option<u64> {
    let mut text: String = String::new();
    file.take(64).read_to_string(&mut text).ok().and_then(|_| text.trim().parse().ok())
}

/// Overwrites the number in one write of fixed width, so that being killed cannot leave a shortened number.
pub fn write_number(file: &File, number: u64) -> io::Result<()> {
    file.write_all_at(format!("{number:020}\n").as_bytes(), 0)
}

/// Takes an exclusive `flock` without waiting. Returns `None` if someone else holds the lock.
pub fn try_lock(file: File) -> io::Result<Option<File>> {
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Like [`try_lock`], but retries for a second, because [`is_locked`] in another process holds the lock briefly.
pub fn lock_soon(open: impl Fn() -> io::Result<File>) -> io::Result<Option<File>> {
    for _ in 0..40 {
        if let Some(file) = try_lock(open()?)? {
            return Ok(Some(file));
        }
        std::thread::sleep(Duration::from_millis(25));
    }
    Ok(None)
}

/// Whether someone holds an exclusive lock on `path`. It also returns true if the file cannot be opened or tested.
pub fn is_locked(path: &Path) -> bool {
    !File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
}
