//! What `/proc` tells of the program that has started the gateway.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use base::paths;
use base::proc::Process;
use bstr::ByteSlice;
use nix::unistd::{Pid, getppid};
use policy::interpreters;

pub struct Client {
    pub command: Vec<OsString>,
    /// Its variables as `NAME=VALUE`, unless they cannot be read.
    variables: Option<Vec<OsString>>,
}

fn read_list(pid: Pid, name: &str) -> Option<Vec<OsString>> {
    let content: Vec<u8> = std::fs::read(format!("/proc/{pid}/{name}")).ok()?;
    Some(content.split_str("\0").map(|item| OsString::from_vec(item.to_vec())).collect())
}

impl Client {
    /// The parent, or the parent's parent if the entry's command is a `sh -c`.
    pub fn of_this_process() -> Self {
        let of = |pid: Pid| Self {
            command: read_list(pid, "cmdline").unwrap_or_default(),
            variables: read_list(pid, "environ"),
        };
        let parent: Self = of(getppid());
        let is_shell: bool = parent.names().take(1).any(|name| interpreters::is_shell(&name.to_str_lossy()))
            && parent.command.get(1).is_some_and(|option| option == "-c");
        let above: Option<Self> = Process::of(getppid()).filter(|_| is_shell).map(|shell| of(shell.parent));
        above.filter(|above| above.variables.is_some()).unwrap_or(parent)
    }

    /// The names of its program, and of the script that this may run.
    fn names(&self) -> impl Iterator<Item = &[u8]> {
        let operands = self.command.iter().map(|word| word.as_bytes()).filter(|word| !word.starts_with(b"-"));
        operands.take(2).map(paths::base_name)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.names().any(|own| own == name.as_bytes())
    }

    /// Whether the client may have this variable itself.
    pub fn may_have(&self, name: &str, value: &str) -> bool {
        self.variables.as_ref().is_none_or(|all| all.contains(&format!("{name}={value}").into()))
    }
}
