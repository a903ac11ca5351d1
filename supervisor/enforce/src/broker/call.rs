//! One trapped call: who made it, how its memory is read, and how it reaches the gate.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use base::memory;
use nix::errno::Errno;
use nix::unistd::Pid;
use policy::inspection::Inspector;
use policy::programs::any_named;
use policy::{Action, Rule, Verdict};
use sys::notify::{Listener, Notification};

use super::files::{GitRead, Held};
use super::inspection::Inspection;
use super::resolve::Node;
use super::wait::Wait;
use super::{Outcome, Reply, Stop, UNLISTED};
use crate::Session;
use crate::gate::{Attempt, Exemption, Permit, Stopped, Waiter};
use crate::inode_swap::{self, InodeSwap};
use crate::redirection::{self, Redirection};
use crate::tasks::Caller;

/// The smallest page size. A read that stays inside one such page either succeeds whole or fails whole.
const PAGE: usize = 4096;

/// A trapped system call that the broker is handling. The calling thread is blocked until the broker replies.
pub struct Call<'a> {
    notification: &'a Notification,
    pub name: &'static str,
    pub caller: Caller,
    pub received: Instant,
    pub session: &'a Arc<Session>,
    pub listener: &'a Arc<Listener>,
    /// The questions that this call has waited for.
    pub answered: Vec<Waiter>,
    pub inspection: Inspection,
    pub held: RefCell<Held>,
    /// The call is looking at a name without a lock, and what it concludes may be thrown away.
    pub is_tentative: Cell<bool>,
    /// The caller is git, and was refused this file of a working tree.
    pub refused_checkout: Cell<Option<PathBuf>>,
    /// From here on, the call masks what it gives the session, and restores what it takes from it.
    pub is_masking: Cell<bool>,
    pub git_read: RefCell<Option<GitRead>>,
    /// The reads that have been allowed. They are counted at the end, since a call can be judged several times.
    pub reads: Cell<u64>,
}

impl<'a> Call<'a> {
    pub fn new(
        session: &'a Arc<Session>,
        listener: &'a Arc<Listener>,
        notification: &'a Notification,
        name: &'static str,
        caller: Caller,
    ) -> Self {
        Self {
            notification,
            name,
            caller,
            received: Instant::now(),
            session,
            listener,
            answered: Vec::new(),
            inspection: Inspection::new(session.inspector.clone()),
            held: RefCell::default(),
            is_tentative: Cell::new(false),
            refused_checkout: Cell::new(None),
            is_masking: Cell::new(false),
            git_read: RefCell::default(),
            reads: Cell::new(0),
        }
    }

    pub fn id(&self) -> u64 {
        self.notification.id
    }

    pub fn tid(&self) -> Pid {
        self.notification.tid
    }

    pub fn word(&self, index: usize) -> u64 {
        self.notification.args[index]
    }

    pub fn int(&self, index: usize) -> i32 {
        self.word(index) as i32
    }

    /// Checks that the caller is still blocked in this call. Call it before any effect: a thread id can be reused, so
    /// what was read through that id is the caller's only if the notification is still valid.
    pub fn confirm(&self) -> nix::Result<()> {
        if self.listener.is_live(self.id()) { Ok(()) } else { Err(Errno::ESRCH) }
    }

    fn fill(&self, address: u64, buffer: &mut [u8]) -> nix::Result<()> {
        memory::read(self.tid(), address, buffer)
    }

    pub fn bytes(&self, address: u64, length: usize) -> nix::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub fn words<const N: usize>(&self, address: u64) -> nix::Result<[i64; N]> {
        let mut words = [[0_u8; 8]; N];
        self.fill(address, words.as_flattened_mut()).map(|()| words.map(i64::from_ne_bytes))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> nix::Result<()> {
        // The file stays with this address space, so nothing is written into a program that another thread loads meanwhile.
        let memory: File = memory::open(self.tid()).or(Err(Errno::ESRCH))?;
        self.confirm()?;
        memory.write_all_at(bytes, address).or(Err(Errno::EFAULT))
    }

    /// Reads a string from the caller's memory. Fails with `too_long` unless it fits in `limit` bytes with its NUL.
    pub fn string(&self, address: u64, limit: usize, too_long: Errno) -> nix::Result<Vec<u8>> {
        let mut string: Vec<u8> = Vec::new();
        while string.len() < limit {
            let start = string.len();
            let next = address.wrapping_add(start as u64);
            let wanted = if start == 0 { 256 } else { PAGE };
            string.resize(start + wanted.min(PAGE - next as usize % PAGE).min(limit - start), 0);
            self.fill(next, &mut string[start..])?;
            if let Some(end) = string[start..].iter().position(|&byte| byte == 0) {
                string.truncate(start + end);
                return Ok(string);
            }
        }
        Err(too_long)
    }

    pub fn path(&self, index: usize) -> nix::Result<Vec<u8>> {
        self.string(self.word(index), libc::PATH_MAX as usize, Errno::ENAMETOOLONG)
    }

    /// Reads an `argv` array from the caller's memory, within the kernel's own size limits.
    pub fn strings(&self, mut address: u64) -> nix::Result<Vec<Vec<u8>>> {
        const MAX_STRING: usize = 32 * PAGE;
        const MAX_TOTAL: usize = 6 << 20;
        let (mut strings, mut total) = (Vec::new(), 0);
        while address != 0 {
            let count = ((PAGE - address as usize % PAGE) / 8).clamp(1, 64);
            for pointer in self.bytes(address, count * 8)?.as_chunks::<8>().0 {
                let pointer = u64::from_ne_bytes(*pointer);
                if pointer == 0 {
                    return Ok(strings);
                }
                let string = self.string(pointer, MAX_STRING, Errno::E2BIG)?;
                total += string.len() + 9;
                if total > MAX_TOTAL {
                    return Err(Errno::E2BIG);
                }
                strings.push(string);
            }
            address = address.wrapping_add(count as u64 * 8);
        }
        Ok(strings)
    }

    pub fn inspector(&self) -> &dyn Inspector {
        &self.inspection
    }

    pub fn forget_parses(&mut self) {
        self.inspection = Inspection::new(self.session.inspector.clone());
    }

    /// Makes the call wait if one of its parser queries is unanswered. A verdict reached without the answer is
    /// discarded.
    pub fn require_answers(&self) -> Outcome<()> {
        if self.inspection.is_waiting() { Err(Stop::Wait(Wait::Parser)) } else { Ok(()) }
    }

    pub fn exempt(&self, exemption: Exemption) -> Permit {
        self.session.gate().exempt(exemption)
    }

    /// Records the verdict, and returns a permit if the verdict allows the action or a person approves it.
    pub fn admit(&self, action: &Action<'_>, verdict: &Verdict<'_>) -> Outcome<Permit> {
        self.admit_with(action, verdict, &|| None)
    }

    /// Like [`Self::admit`]. `loss` describes what the action would destroy, for the person who is asked.
    pub fn admit_with(
        &self,
        action: &Action<'_>,
        verdict: &Verdict<'_>,
        loss: &dyn Fn() -> Option<String>,
    ) -> Outcome<Permit> {
        self.require_answers()?;
        if self.is_tentative.get() {
            return Err(Stop::NeedsLock);
        }
        let attempt = Attempt { caller: &self.caller, call: self.name, action, verdict };
        self.session.gate().admit(attempt, &self.answered, loss).map_err(|stopped| match stopped {
            Stopped::Refused(_) => Errno::EACCES.into(),
            Stopped::Unrecorded => Errno::EIO.into(),
            Stopped::Asking(waiter) => Stop::Wait(Wait::Answer(waiter)),
        })
    }

    /// Installs a copy of `fd` in the caller, and returns its number there. The caller stays blocked until the reply.
    pub fn add_descriptor(&self, _permit: &Permit, fd: BorrowedFd<'_>, cloexec: bool) -> nix::Result<i32> {
        let _answering = self.session.answering.read_recursive();
        self.listener.add(self.id(), fd, cloexec)
    }

    /// The caller is about to get `copy` in place of `real`. If it would notice, it is shown the real inode.
    pub fn pass_off(&self, copy: impl AsFd, real: &Node) -> nix::Result<()> {
        if !any_named(&self.session.policy.files.compare_inodes, &self.caller.image.names) {
            return Ok(());
        }
        let swap = InodeSwap { copy: sys::fs::stat(copy)?.id, real: real.stat.id, buffer: None };
        self.session.tasks.write().inode_swap(self.tid()).map(|slot| slot.replace(swap));
        self.confirm().and_then(|()| sys::trace::signal_thread(self.caller.pid, self.tid(), inode_swap::SIGNAL))
    }

    /// Has the tracer turn this call into another, which the filter then judges afresh.
    pub fn restart_as(&self, number: i64, arguments: [u64; 5]) -> Outcome {
        if let Some(slot) = self.session.tasks.write().redirection(self.tid()) {
            let original: [u64; 5] = std::array::from_fn(|index| self.word(index));
            *slot = Redirection::new((self.notification.number.into(), original), (number, arguments));
        }
        self.confirm().and_then(|()| sys::trace::signal_thread(self.caller.pid, self.tid(), redirection::SIGNAL))?;
        Ok(Reply::Restart)
    }

    /// Records that `rule` makes the call do less than it would natively, although it does not fail.
    pub fn note(&self, action: &'static str, target: String, rule: &Rule) {
        self.session.refuse(&self.caller, self.name, action, target, rule);
    }

    pub fn refuse(&self, action: &'static str, target: String, rule: &Rule, errno: Errno) -> Stop {
        if self.is_tentative.get() {
            return Stop::NeedsLock;
        }
        self.session.refuse(&self.caller, self.name, action, target, rule);
        errno.into()
    }

    /// Refuses a system call that is in the table, because the table does not allow these arguments.
    pub fn unlisted(&self, errno: Errno) -> Stop {
        let target = format!("{}({:#x}, {:#x}, {:#x})", self.name, self.int(0), self.int(1), self.int(2));
        self.refuse("syscall", target, &UNLISTED, errno)
    }
}
