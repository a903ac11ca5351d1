//! Gives a caller its descriptor without waking another core.
//!
//! The kernel has the caller install the descriptor, and for that wakes first it and then the broker on an idle core.
//! Where an idle core sleeps deeply, that costs four times the rest of an open. So both are held on one core meanwhile.

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::sys::notify::{Listener, Notification};

const THIS_THREAD: Pid = Pid::from_raw(0);
/// After this many calls in a row from one caller, it is taken to be the only one at work.
const LONE_RUN: u32 = 8;
/// Once in this many calls both are let go, so that the scheduler can move them off a busy core.
const LONGEST_STAY: u32 = 256;

thread_local! {
    /// Holding a thread that runs costs far more than one that sleeps, so the broker stays held from call to call.
    static STAY: RefCell<Option<Held>> = const { RefCell::new(None) };
}

pub struct Handover(Mutex<State>);

struct State {
    /// `None` if nobody is to be held.
    cores: Option<Cores>,
    caller: Pid,
    run: u32,
}

#[derive(Clone, Copy)]
struct Cores {
    /// Where the session was started to run.
    usual: CpuSet,
    /// What to ask for to get that back. The kernel remembers the request, so one for all cores lets a cpuset grow.
    request: CpuSet,
}

/// A thread that is held on one core until this is dropped.
struct Held {
    tid: Pid,
    request: CpuSet,
}

impl Cores {
    fn find() -> Option<Self> {
        let usual: CpuSet = sched_getaffinity(THIS_THREAD).ok()?;
        (0..CpuSet::count()).filter(|&core| usual.is_set(core) == Ok(true)).nth(1)?;
        let mut all: CpuSet = CpuSet::new();
        (0..CpuSet::count()).try_for_each(|core| all.set(core)).ok()?;
        let restores =
            |request: &CpuSet| sched_setaffinity(THIS_THREAD, request).and(sched_getaffinity(THIS_THREAD)) == Ok(usual);
        [all, usual].into_iter().find(restores).map(|request| Self { usual, request })
    }

    /// Holds `tid` and this thread on the present core, unless either has cores of its own.
    fn hold(&self, tid: Pid) -> Option<Held> {
        let mut here: CpuSet = CpuSet::new();
        here.set(sched_getcpu().ok()?).ok()?;
        let hold = |tid: Pid| -> Option<Held> {
            let is_held: bool = sched_getaffinity(tid) == Ok(self.usual) && sched_setaffinity(tid, &here).is_ok();
            is_held.then(|| Held { tid, request: self.request })
        };
        let stay: Held = STAY.take().or_else(|| hold(THIS_THREAD))?;
        hold(tid).inspect(|_| STAY.set(Some(stay)))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Even if its cores have changed meanwhile: after a move of its cpuset, the kernel would return it to the one.
        // It fails only for a thread that has died, or that may use none of the cores.
        let _ = sched_setaffinity(self.tid, &self.request);
    }
}

/// Gives this thread its cores back. It must come before the start of another, which would inherit the one core.
pub fn let_go() {
    STAY.set(None);
}

impl State {
    fn holds(&self, tid: Pid) -> bool {
        self.caller == tid && self.run >= LONE_RUN && !self.run.is_multiple_of(LONGEST_STAY)
    }
}

impl Handover {
    pub fn new(listener: &Listener) -> Self {
        let cores: Option<Cores> = listener.can_share_core().then(Cores::find).flatten();
        Self(Mutex::new(State { cores, caller: THIS_THREAD, run: 0 }))
    }

    /// Counts a call. A caller with other threads is never held, since one of them could ask where it may run.
    pub fn count(&self, tid: Pid, has_threads: bool) {
        let mut state = self.0.lock();
        state.run = if state.caller == tid && !has_threads { state.run.wrapping_add(1) } else { 0 };
        state.caller = tid;
        if !state.holds(tid) {
            let_go();
        }
    }

    /// Holds nobody from now on, since a release could undo the cores that a member chooses for a thread by its id.
    pub fn hold_no_more(&self) {
        self.0.lock().cores = None;
    }

    /// Answers the call with a copy of `fd`. The caller has its cores back before it runs on.
    pub fn give(&self, listener: &Listener, note: &Notification, fd: OwnedFd, cloexec: bool) -> nix::Result<()> {
        let state = self.0.lock();
        let cores: Option<&Cores> = state.cores.as_ref().filter(|_| state.holds(note.tid));
        // An id is that of the caller only while it waits.
        let Some(held) = cores.filter(|_| listener.is_live(note.id)).and_then(|cores| cores.hold(note.tid)) else {
            drop(state);
            return listener.inject(note.id, fd.as_fd(), cloexec);
        };
        let number: i32 = listener.add_on_this_core(note.id, fd.as_fd(), cloexec)?;
        drop((held, fd));
        listener.succeed(note.id, number.into())
    }
}
