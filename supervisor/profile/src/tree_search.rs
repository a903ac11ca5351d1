//! Walks a tree in which symlinks must not be overlooked.

use std::path::{Path, PathBuf};

use base::files::{self, Entry};
use base::text;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, access};

/// Takes an entry, and whether it can be reached only for the moment. Returns whether to enter it.
type Visitor<'a> = &'a mut dyn FnMut(&Entry, bool) -> bool;

/// Without the right to enter it, a directory can be listed, but its links cannot be read.
fn is_closed(directory: &Path) -> bool {
    access(directory, AccessFlags::R_OK | AccessFlags::X_OK) == Err(Errno::EACCES)
}

/// The error names a directory that could not be searched. The rest has been searched all the same.
///
/// A session could hide a link from the next one by taking a right from its directory. With `opens_closed`, such a directory
/// has the right back while it is searched. If we cannot give it, the directory is another user's, and no session has done that.
pub fn search(root: &Path, opens_closed: bool, visit: Visitor<'_>) -> Result<(), String> {
    match opens_closed && is_closed(root) {
        true => search_closed(root, visit),
        false => search_open(root, opens_closed, false, visit),
    }
}

fn failure(directory: &Path, errno: Errno) -> String {
    format!("cannot search {} for symlinks: {}", text::path(directory), errno.desc())
}

fn search_open(root: &Path, opens_closed: bool, is_opened: bool, visit: Visitor<'_>) -> Result<(), String> {
    let mut closed: Vec<PathBuf> = Vec::new();
    let unlisted: Vec<(PathBuf, Errno)> = files::search(root, |entry| {
        let enters: bool = visit(entry, is_opened) && entry.is_dir;
        let waits: bool = enters && opens_closed && is_closed(&entry.path);
        closed.extend(waits.then(|| entry.path.clone()));
        enters && !waits
    });
    // It is gone or closed, no program can reach a link in it by its path, or it is a mount whose server has ended.
    let harmless = [Errno::ENOENT, Errno::ENOTDIR, Errno::EACCES, Errno::ELOOP, Errno::ENAMETOOLONG, Errno::ENOTCONN];
    let failed: Option<&(PathBuf, Errno)> = unlisted.iter().find(|(_, errno)| !harmless.contains(errno));
    let result: Result<(), String> = failed.map_or(Ok(()), |(directory, errno)| Err(failure(directory, *errno)));
    closed.iter().map(|directory| search_closed(directory, visit)).fold(result, Result::and)
}

fn search_closed(directory: &Path, visit: Visitor<'_>) -> Result<(), String> {
    let flags: OFlag = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let Ok(handle) = nix::fcntl::open(directory, flags, Mode::empty()) else { return Ok(()) };
    let mode = || sys::fs::stat(&handle).map(|stat| stat.permissions()).map_err(|errno| failure(directory, errno));
    let own: u32 = mode()?;
    if own & 0o500 == 0o500 || sys::fs::set_mode(&handle, own | 0o500).is_err() {
        return Ok(());
    }
    let result: Result<(), String> = search_open(directory, true, true, visit);
    // A mode that someone has set meanwhile stays.
    if mode()? == own | 0o500 {
        sys::fs::set_mode(&handle, own).map_err(|errno| failure(directory, errno))?;
    }
    result
}
