//! The one place where an action is judged. No I/O: facts about the machine come from the caller.

pub mod arguments;
pub mod commands;
pub mod files;
pub mod git_config;
pub mod hosts;
pub mod mixed;
pub mod path_set;
pub mod programs;
pub mod rule;

use std::path::Path;

use commands::{Command, CommandPolicy};
use files::{Access, FileFacts, FilePolicy};
use hosts::{Destination, NetworkPolicy};
pub use rule::{Decision, Layer, Rule, Verdict};

use crate::text;

#[derive(Default)]
pub struct Policy {
    pub files: FilePolicy,
    pub commands: CommandPolicy,
    pub network: NetworkPolicy,
}

pub enum Action<'a> {
    /// `path` is absolute and crosses no symlink.
    File {
        path: &'a Path,
        access: Access<'a>,
        facts: &'a dyn FileFacts,
    },
    Exec(&'a Command<'a>),
    Connect {
        destination: &'a Destination,
        programs: &'a [Vec<u8>],
    },
    /// A Unix socket that the session did not make. An abstract name starts with `@`.
    Socket(&'a Path),
}

pub fn decide<'p>(policy: &'p Policy, action: &Action<'_>) -> Verdict<'p> {
    match *action {
        Action::File { path, access, facts } => policy.files.decide(path, access, facts),
        Action::Exec(command) => policy.commands.decide(command),
        Action::Connect { destination, programs } => policy.network.decide(destination, programs),
        Action::Socket(path) => policy.network.decide_socket(path),
    }
}

impl Action<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::File { access: Access::Read, .. } => "read",
            Self::File { .. } => "write",
            Self::Exec(_) => "exec",
            Self::Connect { .. } | Self::Socket(_) => "connect",
        }
    }

    pub fn target(&self) -> String {
        match self {
            Self::File { path, .. } | Self::Socket(path) => text::path(path),
            Self::Exec(command) => text::command_line(command.arguments),
            Self::Connect { destination, .. } => destination.to_string(),
        }
    }

    /// The flag that grants exactly this action.
    pub fn flag(&self) -> Option<String> {
        let word = |path: &Path| text::word(crate::paths::bytes(path));
        match self {
            Self::File { path, .. } => Some(format!("--{} {}", self.name(), word(files::drafted(path)))),
            Self::Exec(_) => None,
            Self::Connect { destination, .. } => Some(format!("--allow-host {destination}")),
            Self::Socket(path) => Some(format!("--allow-socket {}", word(path))),
        }
    }
}
