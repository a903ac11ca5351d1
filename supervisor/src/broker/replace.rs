//! Puts new content at a name, so that whoever opens it finds the old or the new, and never a part.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};

use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::errno_of;
use super::resolve::{Node, Place};
use crate::sys::fs::{self, Stat};

fn fill(file: &File, content: &[u8], mode: u32) -> io::Result<()> {
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)?;
    file.set_permissions(Permissions::from_mode(mode))
}

/// The program may have synced its own copy.
fn sync(file: &File, filled: io::Result<()>) -> nix::Result<Stat> {
    filled.and_then(|()| file.sync_data()).map_err(|error| errno_of(&error))?;
    fs::stat(file)
}

/// `None` if it has written nothing: someone has the file open, or has changed it since it was judged.
fn rewrite(place: &Place, kept: &Node, content: &[u8], mode: u32) -> Option<nix::Result<Stat>> {
    let file = File::from(fs::past_lease(|| fs::reopen(&kept.handle, OFlag::O_WRONLY | OFlag::O_NONBLOCK)).ok()?);
    // That open gives a file of an overlay's lower layer a new identity.
    let expected = (fs::stat(&file).ok()?.id, kept.stat.size, kept.stat.modified, 1);
    let is_judged = |named: Stat| (named.id, named.size, named.modified, named.links) == expected;
    let write = || fs::stat_at(&place.folder, place.name()).is_ok_and(is_judged).then(|| fill(&file, content, mode));
    Some(sync(&file, fs::alone(&file, write).ok()??))
}

/// Returns the file that is there in the end. If it can be, that is `kept`, which is there now.
pub fn replace(place: &Place, content: &[u8], mode: u32, kept: Option<&Node>) -> nix::Result<Stat> {
    let name: String = crate::random::draft_name();
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let copy = File::from(openat(&place.folder, name.as_str(), flags, Mode::S_IRUSR)?);
    let rename = |copied: Stat| renameat(&place.folder, name.as_str(), &place.folder, place.name()).map(|()| copied);
    // The copy comes first in any case.
    let result = match sync(&copy, fill(&copy, content, mode)) {
        Err(error) => Err(error),
        Ok(copied) => match kept.and_then(|kept| rewrite(place, kept, content, mode)) {
            None => rename(copied),
            Some(Ok(rewritten)) => Ok(rewritten),
            // It is the only whole version now, so it stays even if it cannot take the name.
            Some(Err(_)) => return rename(copied),
        },
    };
    let _ = unlinkat(&place.folder, name.as_str(), UnlinkatFlags::NoRemoveDir);
    result
}
