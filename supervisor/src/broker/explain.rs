//! Tells a refused program why, so that a model does not try ten other ways.

use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::termios::{LocalFlags, tcgetattr};

use super::call::Call;
use super::{Broker, Outcome, Reply, Stop};
use crate::proc::Status;
use crate::sys::{fs, process};

impl Broker {
    /// Prints the line on the stderr of a command that was refused, and then fails its exec.
    pub(super) fn explain_exec(&mut self, call: &Call<'_>) -> Outcome {
        // The summary tells of the session's own command.
        let has_started = !call.caller.image.lineage.is_empty();
        let line = call.session.untold.take_last(call.caller.pid).filter(|_| has_started);
        let told = line.map(|line| (call.caller.pid, line));
        // A search along `PATH` is refused once for each folder.
        let Some((_, line)) = told.clone().filter(|_| told != self.last_told) else { return Err(Errno::EACCES.into()) };
        self.last_told = told;
        let stderr = self.stderr_of(call).ok_or(Stop::Fail(Errno::EACCES))?;
        call.confirm()?;
        Ok(Reply::Later(Box::new(move || {
            let _ = nix::unistd::write(stderr.as_fd(), format!("{line}\n").as_bytes());
            Err(Errno::EACCES)
        })))
    }

    fn stderr_of(&self, call: &Call<'_>) -> Option<OwnedFd> {
        let stderr =
            process::borrow_descriptor(call.caller.pid, call.note.tid, libc::STDERR_FILENO).ok().or_else(|| {
                // Opened anew, it would have a position of its own, and could have rights that the caller lacks.
                let flags = Status::of_descriptor(call.note.tid, 2);
                let node = self.procfs.descriptor(call, libc::STDERR_FILENO).ok()?;
                let flags = OFlag::from_bits_retain(flags?.number("flags", 8)? as i32);
                let is_stream = node.stat.kind() == libc::S_IFIFO && !node.path.is_absolute()
                    || self.terminals.is_own(&node)
                    || self.origins.inherited(&node.stat, OFlag::O_WRONLY) && !node.stat.is_file();
                let is_own_log =
                    node.stat.is_file() && flags.contains(OFlag::O_APPEND) && self.origins.made(&node.stat);
                (is_stream || is_own_log)
                    .then(|| fs::reopen(&node.handle, OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_NONBLOCK).ok())?
            })?;
        // A full-screen program owns a terminal that is in raw mode.
        let is_owned = tcgetattr(&stderr).is_ok_and(|terminal| !terminal.local_flags.contains(LocalFlags::ICANON));
        (!is_owned).then_some(stderr)
    }
}
