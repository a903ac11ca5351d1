//! `waitpid` and `ptrace` with plain signal numbers, because nix rejects real-time signals.

use nix::errno::Errno;
use nix::unistd::Pid;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Exited(i32),
    Killed(i32),
    /// About to receive this signal.
    Signal(i32),
    /// Stopped by job control, with this signal.
    GroupStop(i32),
    /// New, or continued after a group stop.
    Woken,
    /// Made a process or a thread.
    Forked,
    Execed,
}

/// The next event of any tracee or child. `None` only when `block` is false.
pub fn wait(block: bool) -> nix::Result<Option<(Pid, Event)>> {
    let flags = libc::__WALL | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    // SAFETY: `status` is a writable integer.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags) })?;
    if pid == 0 {
        return Ok(None);
    }
    let event = if libc::WIFEXITED(status) {
        Event::Exited(libc::WEXITSTATUS(status))
    } else if libc::WIFSIGNALED(status) {
        Event::Killed(libc::WTERMSIG(status))
    } else {
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => Event::Forked,
            (libc::PTRACE_EVENT_EXEC, _) => Event::Execed,
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Event::Woken,
            (libc::PTRACE_EVENT_STOP, signal) => Event::GroupStop(signal),
            (_, signal) => Event::Signal(signal),
        }
    };
    Ok(Some((Pid::from_raw(pid), event)))
}

/// Lets a stopped tracee run, and delivers `signal` unless it is 0.
pub fn resume(tid: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: PTRACE_CONT takes the signal by value and touches no memory.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_CONT, tid.as_raw(), 0_usize, signal as usize) }).map(drop)
}

/// Leaves a tracee in its group stop, where `SIGCONT` can reach it.
pub fn listen(tid: Pid) -> nix::Result<()> {
    // SAFETY: PTRACE_LISTEN takes no arguments.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_LISTEN, tid.as_raw(), 0_usize, 0_usize) }).map(drop)
}

/// At a signal stop: if the signal cut short a call for which `was_trapped` holds, runs that call
/// again after the handler. Natively, such a call does not sleep and never fails with `EINTR`.
#[cfg(target_arch = "x86_64")]
pub fn restart_interrupted(tid: Pid, was_trapped: impl FnOnce(i32, &[u64; 6]) -> bool) -> nix::Result<()> {
    const ERESTARTNOINTR: i64 = 513;
    let mut regs = nix::sys::ptrace::getregs(tid)?;
    let args = [regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9];
    if regs.orig_rax as i64 >= 0
        && regs.rax as i64 == -i64::from(super::notify::ERESTARTSYS)
        && was_trapped(regs.orig_rax as i32, &args)
    {
        regs.rax = -ERESTARTNOINTR as u64;
        nix::sys::ptrace::setregs(tid, regs)?;
    }
    Ok(())
}

/// arm64 settles the restart before the tracer sees the stop, so there is nothing to rewrite.
#[cfg(not(target_arch = "x86_64"))]
pub fn restart_interrupted(_: Pid, _: impl FnOnce(i32, &[u64; 6]) -> bool) -> nix::Result<()> {
    Ok(())
}
