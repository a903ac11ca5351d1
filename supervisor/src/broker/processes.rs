//! Calls that can reach another process. They take plain numbers, so the caller's own call may go on.

use nix::errno::Errno;
use nix::unistd::{Pid, getpgid};
use rustc_hash::FxHashSet;

use super::call::Call;
use super::procfs::OUTSIDE_PROCESS;
use super::{DONE, Outcome, Reply};
use crate::policy::Rule;
use crate::proc::Status;
use crate::session;
use crate::sys::attempt::PR_SUPERVISOR;
use crate::sys::process::{self, IpcKind};

static ASKED: Rule = Rule::allow("session", "");

pub fn process_call(call: &Call<'_>) -> Outcome {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    match (call.name, call.int(0)) {
        ("umask", mask) => {
            call.session.tasks.lock().set_umask(call.caller.pid, mask as u32 & 0o777);
            Ok(Reply::Proceed)
        }
        ("prctl", libc::PR_SET_DUMPABLE | libc::PR_SET_PTRACER) => Ok(DONE),
        ("prctl", PR_SUPERVISOR) if call.word(1) != 0 => {
            let lines = call.session.untold.take_all();
            let lines = &lines.as_bytes()[..lines.len().min(call.word(2) as usize)];
            call.confirm().and_then(|()| call.write(call.word(1), lines))?;
            Ok(Reply::Value(lines.len() as i64))
        }
        ("prctl", PR_SUPERVISOR) => {
            let entry = session::entry(
                &call.caller,
                call.name,
                "canary",
                "supervision is live".to_owned(),
                &(&ASKED).into(),
                || None,
            );
            call.session.record(entry).map_err(|_| Errno::EIO)?;
            Ok(Reply::Value(call.session.tasks.lock().tracer().as_raw().into()))
        }
        ("fcntl", _) if call.int(1) == libc::F_SETOWN => match call.int(2) {
            0 => Ok(Reply::Proceed),
            ..0 if call.session.kernel.scopes_signals() => Ok(Reply::Proceed),
            owner => for_member(call, owner),
        },
        ("prctl" | "fcntl", _) => Err(call.unlisted(Errno::EINVAL)),
        ("setpriority", 0) | ("ioprio_set", IOPRIO_WHO_PROCESS) => for_member(call, call.int(1)),
        ("setpriority" | "ioprio_set", _) => Err(call.unlisted(Errno::EPERM)),
        ("kill", group @ ..=0) => signal_group(call, group),
        ("tgkill" | "rt_tgsigqueueinfo", _) => for_member(call, call.int(1)),
        ("sched_setaffinity", pid) => {
            call.handover.hold_no_more();
            for_member(call, pid)
        }
        (_, pid) => for_member(call, pid),
    }
}

fn for_member(call: &Call<'_>, pid: i32) -> Outcome {
    let pid = Pid::from_raw(pid);
    if call.session.tasks.lock().is_member(pid) {
        return Ok(Reply::Proceed);
    }
    Err(match Status::of(pid) {
        None => Errno::ESRCH.into(),
        // Only asking whether it lives, which this answer tells.
        Some(_) if call.name == "kill" && call.int(1) == 0 => Errno::EPERM.into(),
        Some(_) => call.refuse("process", format!("{} {pid}", call.name), &OUTSIDE_PROCESS, Errno::EPERM),
    })
}

/// The group may hold outside processes too: the supervisor, or the rest of its pipeline.
fn signal_group(call: &Call<'_>, target: i32) -> Outcome {
    let group = match target {
        -1 => None,
        _ if call.session.kernel.scopes_signals() => return Ok(Reply::Proceed),
        0 => Some(getpgid(Some(call.caller.pid))?),
        _ => Some(Pid::from_raw(target.wrapping_neg())),
    };
    let tasks = call.session.tasks.lock();
    let is_target = |pid: &Pid| group.map_or(*pid != call.caller.pid, |group| getpgid(Some(*pid)) == Ok(group));
    let results = tasks.processes().into_iter().filter(is_target).map(|pid| process::signal(pid, call.int(1)));
    results.reduce(Result::or).unwrap_or(Err(Errno::ESRCH))?;
    Ok(DONE)
}

/// The System V objects that the session made.
#[derive(Default)]
pub struct IpcObjects(FxHashSet<(IpcKind, i32)>);

impl IpcObjects {
    pub fn call(&mut self, call: &Call<'_>) -> Outcome {
        let kind = match &call.name[..3] {
            "shm" => IpcKind::Memory,
            "sem" => IpcKind::Semaphores,
            _ => IpcKind::Queue,
        };
        let (id, reply) = match call.name.ends_with("get") {
            true => self.get(call, kind).map(|id| (id, Reply::Value(id.into())))?,
            false => (call.int(0), Reply::Proceed),
        };
        // Once it is removed, its id is free for an outside program.
        let removes = call.name.ends_with("ctl")
            && call.int(if kind == IpcKind::Semaphores { 2 } else { 1 }) & 0xff == libc::IPC_RMID;
        match if removes { self.0.remove(&(kind, id)) } else { self.0.contains(&(kind, id)) } {
            true => Ok(reply),
            false => Err(call.refuse("process", format!("{} {id}", call.name), &OUTSIDE_PROCESS, Errno::EACCES)),
        }
    }

    fn get(&mut self, call: &Call<'_>, kind: IpcKind) -> nix::Result<i32> {
        let (key, size, flags) = (call.int(0), call.word(1), call.int(if kind == IpcKind::Queue { 1 } else { 2 }));
        if key == libc::IPC_PRIVATE || flags & libc::IPC_CREAT != 0 {
            match process::ipc_get(kind, key, size, flags | libc::IPC_EXCL) {
                Err(Errno::EEXIST) if flags & libc::IPC_EXCL == 0 => {}
                made => return made.inspect(|&id| _ = self.0.insert((kind, id))),
            }
        }
        process::ipc_get(kind, key, size, flags & !libc::IPC_CREAT)
    }
}
