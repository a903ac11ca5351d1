//! Makes a call wait, with no lock held, in a way that the caller's signals can interrupt.
//!
//! Only a fatal signal wakes a thread that is blocked in a received notification. The worker therefore polls `/proc`
//! for the caller's other pending signals.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use base::proc::Status;
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use sys::notify::ERESTARTSYS;
use sys::process;

use super::call::Call;
use super::files::Files;
use super::pool::Pool;
use super::{Job, Reply};
use crate::gate::Waiter;
use crate::link_search::Part;

const TICK: Duration = Duration::from_millis(20);
/// For how many ticks a signal to the whole process may stay pending before this thread is taken to be its receiver.
const PATIENCE: u32 = 5;

pub enum Wait {
    /// A person is being asked.
    Answer(Waiter),
    /// The parser process has not answered yet.
    Parser,
    /// This part of the workspace has not been searched for symlinks yet.
    Links(Part),
    /// Slow work that ends by itself, such as a large copy or a search for hard links.
    Work(Box<dyn FnOnce()>),
}

impl Wait {
    /// Waits until the call can be judged again. Fails with an errno if the call is cancelled.
    pub fn finish(self, call: &mut Call<'_>) -> Result<(), i32> {
        match self {
            Self::Answer(waiter) => {
                let _span = tracing::debug_span!("wait", reason = "answer").entered();
                // After a signal that is not meant to end the program, the call restarts, since no program expects
                // `EINTR`.
                until(call, || waiter.wait(TICK), true)?;
                call.answered.retain(|earlier| earlier.key() != waiter.key());
                call.answered.push(waiter);
                // Files may have changed during the wait, so the cached parser answers are dropped.
                call.forget_parses();
            }
            Self::Parser => {
                let _span = tracing::debug_span!("wait", reason = "parser").entered();
                // Other signals stay pending, since a query has a deadline. A periodic timer could otherwise restart
                // the call forever.
                until(call, || call.inspection.wait(TICK), false)?;
            }
            Self::Links(part) => until(call, || call.session.link_search.wait_for(part), false)?,
            Self::Work(work) => tracing::debug_span!("wait", reason = "work").in_scope(work),
        }
        Ok(())
    }
}

fn until(call: &Call<'_>, is_done: impl Fn() -> bool, restarts_on_any_signal: bool) -> Result<(), i32> {
    let mut shared_ticks: u32 = 0;
    while !is_done() {
        let Some(errno) = reason_to_cancel(call, &mut shared_ticks) else { continue };
        let is_meant: bool = Status::of(call.tid()).is_none_or(|status| status.is_told_to_end());
        // In a paused session neither the handler nor the restart could run, and a question would lose its caller.
        let restarts: bool = restarts_on_any_signal && errno == ERESTARTSYS && !call.session.pause.is_on();
        if is_meant || restarts || call.confirm().is_err() {
            call.session.tasks.write().set_cancelled(call.tid(), is_meant && errno == ERESTARTSYS);
            return Err(errno);
        }
    }
    Ok(())
}

/// Waits until the symlinks that were made before this call have been searched for. It waits for no later ones, so that a
/// busy program outside the session cannot hold the call for ever.
pub fn for_new_links(pool: &Arc<Pool>, call: &Call<'_>, files: &Files) -> Result<(), i32> {
    let Some(watcher) = call.session.link_search.watcher.get() else { return Ok(()) };
    let Some(number) = watcher.unsearched(&call.session.policy.files, &|name, path| files.pin_if_secret(name, path))
    else {
        return Ok(());
    };
    pool.while_blocked(|| until(call, || watcher.wait_for(number, TICK), false))
}

/// Runs a job that may block in the kernel, on a thread that can be interrupted.
pub fn run(call: &Call<'_>, job: Job) -> Result<Reply, i32> {
    let _span = tracing::debug_span!("wait", reason = "blocking call").entered();
    let (done, finished) = mpsc::channel::<nix::Result<Reply>>();
    let work = move || drop(done.send(SigSet::from(process::INTERRUPT).thread_unblock().and_then(|()| job())));
    let worker = base::threads::spawn("blocking-call", work).map_err(|_| libc::EAGAIN)?;
    let mut cancelled: Option<i32> = None;
    let mut shared_ticks: u32 = 0;
    loop {
        match finished.recv_timeout(TICK) {
            Ok(Err(Errno::EINTR)) if cancelled == Some(ERESTARTSYS) => {
                call.session.tasks.write().set_cancelled(call.tid(), true);
                return Err(ERESTARTSYS);
            }
            Ok(result) => return result.map_err(|errno| errno as i32),
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(libc::EIO),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
        cancelled = cancelled.or_else(|| reason_to_cancel(call, &mut shared_ticks));
        // The signal is sent at every tick, in case the last one arrived just before the thread blocked.
        if let Some(Err(error)) = cancelled.map(|_| process::interrupt(&worker)) {
            tracing::debug!(%error, "cannot interrupt a blocking call");
        }
    }
}

fn reason_to_cancel(call: &Call<'_>, shared_ticks: &mut u32) -> Option<i32> {
    let Some(status) = Status::of(call.tid()).filter(|_| call.confirm().is_ok()) else { return Some(libc::EINTR) };
    let signals = |name: &str| status.number(name, 16).unwrap_or(0);
    let heeded: u64 = !signals("SigBlk") & !status.ignored();
    let for_thread: u64 = signals("SigPnd") & heeded;
    let for_process: u64 = signals("ShdPnd") & heeded;
    // `ERESTARTSYS` would reach the program itself unless the kernel has a signal for this very thread.
    let is_interrupted: bool = call.session.tasks.read().is_interrupted(call.tid());
    if is_interrupted || for_thread != 0 || for_process != 0 && status.number("Threads", 10) == Some(1) {
        return Some(ERESTARTSYS);
    }
    *shared_ticks = if for_process != 0 { *shared_ticks + 1 } else { 0 };
    let is_leader: bool = status.pid("Tgid") == Some(call.tid());
    (*shared_ticks >= PATIENCE).then_some(if is_leader { ERESTARTSYS } else { libc::EINTR })
}
