//! A session that does one thing at a time when it is told to, so that a test can act between two of its steps.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::Scene;

/// Killed when it is dropped, unless it has ended.
pub struct Actor {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Actor {
    pub fn start(scene: &Scene) -> Self {
        let mut command = scene.command("supervise");
        command.args(["--quiet", "--", "bash"]).env("TMPDIR", &scene.home);
        let mut child: Child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("supervise starts");
        let answers = BufReader::new(child.stdout.take().expect("its pipe"));
        let mut actor = Self { child, answers };
        actor.does("true");
        actor
    }

    /// Runs shell text in the session's one shell. Returns whether it succeeded.
    pub fn tries(&mut self, script: &str) -> bool {
        let orders = self.child.stdin.as_mut().expect("its pipe");
        writeln!(orders, "{{ {script}\n}} < /dev/null &> /dev/null; echo $?").expect("the session lives");
        let mut status: String = String::new();
        self.answers.read_line(&mut status).expect("its answer");
        status == "0\n"
    }

    #[track_caller]
    pub fn does(&mut self, script: &str) {
        assert!(self.tries(script), "it failed in the session: {script}");
    }

    /// Runs `outside` and then the shell's builtins in `script`, while the supervisor is stopped and can see neither.
    pub fn does_unseen(&mut self, outside: impl FnOnce(), script: &str) {
        let supervisor: Pid = Pid::from_raw(self.child.id() as i32);
        kill(supervisor, Signal::SIGSTOP).expect("the supervisor lives");
        waitpid(supervisor, Some(WaitPidFlag::WUNTRACED)).expect("it stops");
        outside();
        writeln!(self.child.stdin.as_mut().expect("its pipe"), "{script}; echo").expect("the session lives");
        self.answers.read_line(&mut String::new()).expect("its answer");
        kill(supervisor, Signal::SIGCONT).expect("the supervisor lives");
    }

    pub fn end(mut self) {
        self.does("true");
        drop(self.child.stdin.take());
        assert!(self.child.wait().expect("its status").success());
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
