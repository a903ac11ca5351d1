//! Lets go of deleted files on another thread. The last handle frees a file's blocks, which may wait for the disk.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use nix::sys::stat::fstat;
use nix::sys::statfs::{EXT4_SUPER_MAGIC, fstatfs};
use rustc_hash::FxHashMap;

use super::resolve::Node;

/// Only so few and so small, since a program may count on the room.
const MAX_WAITING: usize = 8;
/// Of 512 bytes.
const MAX_BLOCKS: i64 = 128;

#[derive(Default)]
pub struct Releaser {
    handles: Option<SyncSender<Arc<OwnedFd>>>,
    /// By device. XFS and Btrfs put that work off themselves, and on NFS a held file keeps its folder from being removed.
    is_ext4: FxHashMap<u64, bool>,
}

impl Releaser {
    /// What the thread cannot take is let go of here.
    pub fn release(&mut self, deleted: Node) {
        let ask = || fstatfs(&deleted.handle).is_ok_and(|found| found.filesystem_type() == EXT4_SUPER_MAGIC);
        if !deleted.stat.is_file()
            || !*self.is_ext4.entry(deleted.stat.id.device).or_insert_with(ask)
            || !fstat(&deleted.handle).is_ok_and(|stat| stat.st_blocks <= MAX_BLOCKS)
        {
            return;
        }
        let start = || {
            let (handles, received) = sync_channel::<Arc<OwnedFd>>(MAX_WAITING);
            let _ = std::thread::Builder::new().spawn(move || received.into_iter().for_each(drop));
            handles
        };
        let _ = self.handles.get_or_insert_with(start).try_send(deleted.handle);
    }
}
