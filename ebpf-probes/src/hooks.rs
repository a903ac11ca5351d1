//! Attaches each probe to the best hook that this kernel offers.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use aya::programs::{Program, ProgramError};
use aya::{Btf, Ebpf};

use crate::Error;

/// Landlock's tracepoints, each after its program.
const DENIALS: [(&str, &str); 5] = [
    ("denied_file", "landlock_deny_access_fs"),
    ("denied_network", "landlock_deny_access_net"),
    ("denied_trace", "landlock_deny_ptrace"),
    ("denied_signal", "landlock_deny_scope_signal"),
    ("denied_socket", "landlock_deny_scope_abstract_unix_socket"),
];

/// A kind of event, the stem of its programs' names, and their security hook.
const SECURITY_HOOKS: [(&str, &str, &str); 3] = [
    ("udp-connect", "udp", "socket_connect"),
    ("unix-connect", "unix", "unix_stream_connect"),
    ("write", "write", "file_open"),
];

pub struct Hooks {
    /// The programs stay attached while this lives.
    programs: Ebpf,
    pub watched: Vec<&'static str>,
    pub attached: Vec<String>,
    /// The `fdinfo` of each program, opened before Landlock can forbid that.
    statistics: Vec<File>,
}

impl Hooks {
    pub fn attach(programs: Ebpf, btf: &Btf) -> Result<Self, Error> {
        let mut hooks = Self { programs, watched: vec!["exec"], attached: Vec::new(), statistics: Vec::new() };
        hooks.add("task_exit", "sched_process_exit", btf)?;
        hooks.add("task_new", "task_newtask", btf)?;
        hooks.add("exec", "sched_process_exec", btf)?;
        if hooks.add("tcp_connect", "inet_sock_set_state", btf).is_ok() {
            hooks.watched.push("connect");
        }
        let prefers_lsm = bpf_judges_last();
        for (kind, stem, hook) in SECURITY_HOOKS {
            if (prefers_lsm && hooks.add(&format!("{stem}_lsm"), hook, btf).is_ok())
                || hooks.add(&format!("{stem}_fexit"), &format!("security_{hook}"), btf).is_ok()
            {
                hooks.watched.push(kind);
            }
        }
        if DENIALS.iter().all(|(program, hook)| hooks.add(program, hook, btf).is_ok()) {
            hooks.watched.push("landlock-denial");
        }
        Ok(hooks)
    }

    fn add(&mut self, name: &str, hook: &str, btf: &Btf) -> Result<(), Error> {
        let step = format!("attach a probe to {hook}");
        let program = self.programs.program_mut(name).ok_or("it is not in this build").map_err(Error::at(&step))?;
        let (family, attached): (&str, Result<(), ProgramError>) = match program {
            Program::BtfTracePoint(it) => ("tp_btf", it.load(hook, btf).and_then(|()| it.attach().map(drop))),
            Program::Lsm(it) => ("lsm", it.load(hook, btf).and_then(|()| it.attach().map(drop))),
            Program::FExit(it) => ("fexit", it.load(hook, btf).and_then(|()| it.attach().map(drop))),
            _ => ("", Err(ProgramError::UnexpectedProgramType)),
        };
        attached.map_err(Error::at(&step))?;
        // A missed exit is made up for, and what `tcp_connect` misses are mostly softirqs, which it would ignore.
        if !matches!(name, "task_exit" | "tcp_connect") {
            let fd = program.fd().map_err(Error::at(&step))?.as_fd().as_raw_fd();
            self.statistics.push(File::open(format!("/proc/self/fdinfo/{fd}")).map_err(Error::at(&step))?);
        }
        self.attached.push(format!("{family}/{hook}"));
        Ok(())
    }

    /// How often the kernel skipped a probe, because a task was preempted in it on the same CPU.
    pub fn skipped(&self) -> Result<u64, Error> {
        let count = |statistics: &File| -> Option<u64> {
            let mut text = [0_u8; 1024];
            let length = statistics.read_at(&mut text, 0).ok()?;
            let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
            lines.find_map(|line| line.strip_prefix("recursion_misses:"))?.trim().parse().ok()
        };
        let total: Option<u64> = self.statistics.iter().map(count).sum();
        total.ok_or("the kernel gives no count").map_err(Error::at("count the probes' missed runs"))
    }
}

/// An LSM program attaches even if it will never run, and cannot know what a later module will refuse.
fn bpf_judges_last() -> bool {
    let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap_or_default();
    // The integrity modules may come later, and refuse nothing at these hooks.
    modules.trim().rsplit(',').find(|module| !matches!(*module, "integrity" | "ipe" | "ima" | "evm")) == Some("bpf")
}
