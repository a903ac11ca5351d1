//! Makes the supervisor transparent to signals and job control.

use std::fs::File;
use std::sync::Arc;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp, tcsetpgrp};

use super::Session;
use crate::sys;

const FORWARDED: [Signal; 9] = {
    use Signal::*;
    [SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGCONT, SIGTSTP, SIGWINCH]
};

/// Blocks what must not end or stop the supervisor, and returns the mask that the command should get.
pub fn block() -> nix::Result<SigSet> {
    sys::process::install_interrupt()?;
    let others = [Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGIO, Signal::SIGXFSZ, sys::process::INTERRUPT];
    FORWARDED.into_iter().chain(others).collect::<SigSet>().thread_swap_mask(SigmaskHow::SIG_BLOCK)
}

/// Passes on to the command the signals that were meant for it. Never returns.
pub fn forward(session: &Arc<Session>, root: Pid) -> nix::Result<()> {
    let signals = SignalFd::with_flags(&FORWARDED.into_iter().collect(), SfdFlags::SFD_CLOEXEC)?;
    let leads_terminal = nix::unistd::getsid(None) == Ok(nix::unistd::getpid());
    loop {
        let Some(received) =
            signals.read_signal().or_else(|error| if error == nix::Error::EINTR { Ok(None) } else { Err(error) })?
        else {
            continue;
        };
        let signal = received.ssi_signo as i32;
        // The terminal signals the whole group, so the command has its own copy. A hang-up goes to the leader alone.
        let has_copy =
            received.ssi_code == libc::SI_KERNEL && !(leads_terminal && matches!(signal, libc::SIGHUP | libc::SIGCONT));
        let tasks = session.tasks.lock();
        if !has_copy && tasks.caller(root).is_some() {
            let _ = sys::process::signal(root, signal);
        }
    }
}

/// Stops the supervisor as its command has stopped, so that the shell shows its prompt.
pub fn stop_with(session: &Session, root: Pid, signal: i32) {
    // With no terminal there is no shell to wake us, and whoever stopped the command will continue only it.
    let (Ok(terminal), Ok(signal)) = (File::open("/dev/tty"), Signal::try_from(signal)) else { return };
    let is_member = |group: &Pid| *group != getpgrp() && session.tasks.lock().is_member(*group);
    let foreground = tcgetpgrp(&terminal).ok().filter(is_member);
    {
        let _answering = session.answering.lock();
        let only = SigSet::from(signal);
        // The signal stays pending for this thread until it is unblocked, and stops us then.
        let _ = raise(signal).and_then(|()| only.thread_unblock()).and_then(|()| only.thread_block());
    }
    // A command that made its own group gets neither the terminal nor the signal from the shell's `fg`.
    if let Some(group) = foreground.filter(|_| tcgetpgrp(&terminal) == Ok(getpgrp())) {
        let _ = tcsetpgrp(&terminal, group);
    }
    let group = getpgid(Some(root));
    let processes = session.tasks.lock().processes();
    for pid in processes.into_iter().filter(|&pid| getpgid(Some(pid)) == group) {
        let _ = sys::process::signal(pid, libc::SIGCONT);
    }
}
