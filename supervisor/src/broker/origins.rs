//! Which files are the session's own.

use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, umask};
use rustc_hash::FxHashSet;

use crate::recent::Recent;
use crate::sys::fs::{self, FileId, Stat};

const MAX_NAMELESS: usize = 7168;

pub struct Origins {
    made: FxHashSet<FileId>,
    /// Files that the session could read, and then wrote or gave a protected name.
    claimed: FxHashSet<FileId>,
    /// Its files that have no name. Kept apart, since their inode may be reused within the same clock tick.
    nameless: Recent<FileId, (), MAX_NAMELESS>,
    /// The files on descriptors 0 to 2, and how they were opened.
    streams: Vec<(FileId, OFlag)>,
    umask: Mode,
}

impl Origins {
    pub fn new() -> Self {
        let streams = [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()].map(|fd| {
            Some((
                fs::stat(fd).ok()?.id,
                OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL).ok()?) & OFlag::O_ACCMODE,
            ))
        });
        let own = umask(Mode::S_IRWXG | Mode::S_IRWXO);
        umask(own);
        let (made, claimed, nameless) = Default::default();
        Self { made, claimed, nameless, streams: streams.into_iter().flatten().collect(), umask: own }
    }

    /// Creates something under the caller's umask. A real one, because a default ACL overrides it.
    pub fn masked<T>(&self, mask: u32, create: impl FnOnce() -> T) -> T {
        let mask = Mode::from_bits_truncate(mask);
        if mask == self.umask {
            return create();
        }
        umask(mask);
        let created = create();
        umask(self.umask);
        created
    }

    pub fn add(&mut self, stat: &Stat) {
        if stat.links > 0 {
            self.made.insert(stat.id);
        } else {
            self.nameless.renew(stat.id);
        }
    }

    pub fn claim(&mut self, stat: &Stat) {
        if !self.made.contains(&stat.id) {
            self.claimed.insert(stat.id);
        }
    }

    /// After one name of this file has been removed. `stat` is from before.
    pub fn unlinked(&mut self, stat: &Stat) {
        if (stat.links <= 1 || stat.is_dir()) && self.made.remove(&stat.id) | self.claimed.remove(&stat.id) {
            self.add(&Stat { links: 0, ..*stat });
        }
    }

    pub fn made(&self, stat: &Stat) -> bool {
        if stat.links == 0 { self.nameless.get(&stat.id).is_some() } else { self.made.contains(&stat.id) }
    }

    pub fn owns(&self, stat: &Stat) -> bool {
        self.made(stat) || self.claimed.contains(&stat.id)
    }

    /// Whether the session was handed this file as a standard stream, for at least this access.
    pub fn inherited(&self, stat: &Stat, access: OFlag) -> bool {
        !stat.is_dir()
            && self.streams.iter().any(|&(id, mode)| id == stat.id && (mode == access || mode == OFlag::O_RDWR))
    }
}
