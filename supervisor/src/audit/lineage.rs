//! Asks the kernel where a process comes from. It waits for its verdict meanwhile, so its id is still its own.

use std::fs::File;
use std::io::Read;

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use super::Entry;

const MAX_SEEN: usize = 1024;
const MAX_FORKS: usize = 32;

#[derive(Default)]
pub struct Lineage {
    seen: FxHashSet<i32>,
}

/// The parent, and whether the process still runs the program that it was forked from.
fn status(pid: i32) -> Option<(i32, bool)> {
    let mut buffer = [0_u8; 256];
    let length: usize = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut buffer).ok()?;
    // The name before this can hold anything.
    let mut fields = buffer[..length].rsplit_once_str(") ")?.1.to_str().ok()?.split(' ');
    let (parent, flags): (i32, u32) = (fields.nth(1)?.parse().ok()?, fields.nth(4)?.parse().ok()?);
    Some((parent, flags & libc::PF_FORKNOEXEC as u32 != 0))
}

impl Lineage {
    /// `ppid` and `origin`, for the events that carry them.
    pub fn of(&mut self, entry: &Entry) -> Option<(i32, i32)> {
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        if !self.seen.insert(entry.pid) && entry.action != "exec" || entry.call == "session" {
            return None;
        }
        let (ppid, is_fork) = status(entry.pid)?;
        let mut origin: i32 = if is_fork { ppid } else { entry.pid };
        for _ in (0..MAX_FORKS).take_while(|_| is_fork) {
            let Some((parent, true)) = status(origin) else { break };
            origin = parent;
        }
        Some((ppid, origin))
    }
}
