//! Puts new content at a name, so that whoever opens it finds the old or the new, and never a part.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::errno_of;
use super::resolve::{Node, Place};
use crate::sys::fs::{self, Stat};

/// Synced, as the program may have synced its own copy.
fn fill(file: &File, content: &[u8], mode: u32) -> nix::Result<Stat> {
    file.write_all_at(content, 0)
        .and_then(|()| file.set_len(content.len() as u64))
        .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
        .and_then(|()| file.sync_data())
        .map_err(|error| errno_of(&error))?;
    fs::stat(file)
}

/// Only while nobody has the file open, and whoever opens it meanwhile waits.
fn rewrite(place: &Place, kept: &Node, content: &[u8], mode: u32) -> Option<Stat> {
    let file = File::from(fs::reopen(&kept.handle, OFlag::O_WRONLY | OFlag::O_NONBLOCK).ok()?);
    // Another thread of the agent may be reading it just now.
    (0..10).find(|_| {
        let is_ours: bool = fs::take_alone(&file);
        if !is_ours {
            std::thread::sleep(Duration::from_millis(2));
        }
        is_ours
    })?;
    fs::stat_at(&place.folder, place.name()).ok().filter(|named| *named == kept.stat)?;
    fill(&file, content, mode).ok()
}

/// Returns the file that is there in the end. If it can be, that is `kept`, which is there now.
pub fn replace(place: &Place, content: &[u8], mode: u32, kept: Option<&Node>) -> nix::Result<Stat> {
    let name: String = format!(".supervise-{:016x}", fastrand::u64(..));
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let copy = File::from(openat(&place.folder, name.as_str(), flags, Mode::S_IRUSR)?);
    // The copy comes first in any case: it takes over from a rewrite that fails half-way.
    let result = fill(&copy, content, mode).and_then(|copied| {
        let rename = || renameat(&place.folder, name.as_str(), &place.folder, place.name()).map(|()| copied);
        kept.and_then(|kept| rewrite(place, kept, content, mode)).map_or_else(rename, Ok)
    });
    let _ = unlinkat(&place.folder, name.as_str(), UnlinkatFlags::NoRemoveDir);
    result
}
