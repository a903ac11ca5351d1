//! Follows every process of the session, and checks what each exec loaded.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::tasks::Expected;
use super::{Session, limits, signals};
use crate::policy::Rule;
use crate::policy::rule::Permit;
use crate::proc::Status;
use crate::report::Outcome;
use crate::sys::trace::{self, Event};
use crate::{sys, text};

static SWAPPED: Rule =
    Rule::block("exec-swapped", "the kernel loaded something other than what was judged", Permit::Never);

/// What the command leaves running gets a moment to finish, as git's detached maintenance needs, and then to clean up.
const ENDING: [(Duration, i32); 3] = [
    (Duration::from_millis(100), libc::SIGTERM),
    (Duration::ZERO, libc::SIGCONT),
    (Duration::from_millis(1000), libc::SIGKILL),
];

/// Returns the exit status of `root`, once no process of the session is left.
pub fn follow(session: &Arc<Session>, root: Pid) -> anyhow::Result<u8> {
    let (mut ending, mut stopped_by) = (None, None);
    loop {
        // Children that we inherited, such as that of `> >(tee log)`, are not waited for.
        if let Some(status) = ending.filter(|_| !trace::has_tracees()) {
            return Ok(status);
        }
        // Before we stop too, the other members must be let into their own stops.
        let (tid, event) = match trace::wait(stopped_by.is_none()) {
            Ok(Some(found)) => found,
            Ok(None) => {
                stopped_by.take().into_iter().for_each(|signal| signals::stop_with(session, root, signal));
                continue;
            }
            Err(Errno::EINTR) => continue,
            Err(error) => return ending.filter(|_| error == Errno::ECHILD).ok_or(error.into()),
        };
        // Each request below fails only if the tracee was killed meanwhile, and then its end comes next.
        let _ = match event {
            Event::Exited(code) | Event::Killed(code) => {
                session.tasks.lock().remove(tid);
                if tid == root && ending.is_none() {
                    let signalled = matches!(event, Event::Killed(_));
                    (ending, stopped_by) = (Some(if signalled { 128 + code } else { code } as u8), None);
                    end_the_rest(session)?;
                }
                Ok(())
            }
            Event::Woken => {
                session.tasks.lock().notice(tid);
                stopped_by = stopped_by.filter(|_| tid != root);
                trace::resume(tid, 0)
            }
            Event::GroupStop(signal) => {
                session.tasks.lock().notice(tid);
                stopped_by = if tid == root && ending.is_none() { Some(signal) } else { stopped_by };
                trace::listen(tid)
            }
            // Now, while the parent cannot end and leave the child with no known program.
            Event::Forked => ptrace::getevent(tid).and_then(|child| {
                session.tasks.lock().add(Pid::from_raw(child as i32), None);
                trace::resume(tid, 0)
            }),
            Event::Signal(signal) => {
                let is_root = session.tasks.lock().caller(tid).is_some_and(|caller| caller.pid == root);
                if let Some(Ok(sender)) = is_root.then(|| trace::sender(tid)) {
                    session.signals.note(root, signal, sender);
                }
                if let Some(caller) = (signal == libc::SIGXFSZ).then(|| session.tasks.lock().caller(tid)).flatten() {
                    limits::note_file_size(session, &caller);
                }
                if !session.tasks.lock().set_cancelled(tid, false) {
                    let is_ignored = || Status::of(tid).is_some_and(|status| status.ignored() >> (signal - 1) & 1 == 1);
                    let _ =
                        trace::restart_interrupted(tid, |number, args| session.filter.traps(number, args), is_ignored);
                }
                trace::resume(tid, signal)
            }
            Event::Execed => after_exec(session, tid),
        };
        let culprit = session.terms.limits.most.processes.and_then(|_| session.tasks.lock().take_culprit());
        culprit.iter().for_each(|culprit| limits::note_processes(session, culprit));
    }
}

fn end_the_rest(session: &Arc<Session>) -> std::io::Result<()> {
    let session = session.clone();
    // The other steps are the deadline's, within its grace.
    let steps: usize = match session.terms.deadline.settle() {
        Outcome::Timeout => 0,
        Outcome::Cancelled => 2,
        _ => ENDING.len(),
    };
    if !trace::has_tracees() {
        return Ok(());
    }
    let end = move || {
        for (delay, signal) in ENDING.into_iter().take(steps) {
            thread::sleep(delay);
            session.tasks.lock().signal_all(signal);
        }
    };
    thread::Builder::new().spawn(end).map(drop)
}

/// The new program has not run yet, and no other thread is left to change its arguments.
fn after_exec(session: &Session, pid: Pid) -> nix::Result<()> {
    let former = Pid::from_raw(ptrace::getevent(pid)? as i32);
    let expected = session.tasks.lock().take_expected(former, pid);
    if let Some(expected) = expected.filter(|expected| was_loaded(pid, expected)) {
        session.tasks.lock().set_image(pid, expected.image);
        return trace::resume(pid, 0);
    }
    let loaded = fs::read_link(format!("/proc/{pid}/exe"));
    // A process that someone else has just killed is no longer stopped, and has swapped nothing.
    let is_stopped = ptrace::getevent(pid).is_ok();
    let caller = session.tasks.lock().caller(pid);
    if let Some(caller) = caller.filter(|_| is_stopped) {
        session.refuse(&caller, "execve", "exec", text::path(&loaded.unwrap_or_default()), &SWAPPED);
    }
    sys::process::signal(pid, libc::SIGKILL)
}

fn was_loaded(pid: Pid, expected: &Expected) -> bool {
    let in_folder =
        |folder: &PathBuf| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|current| current == *folder);
    sys::fs::stat_following(AT_FDCWD, format!("/proc/{pid}/exe").as_str()).is_ok_and(|stat| stat.id == expected.file)
        && fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == expected.command_line)
        && expected.folder.as_ref().is_none_or(in_folder)
}
