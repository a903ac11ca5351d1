//! The policy, which judges every action. It does no I/O: the caller supplies all facts about the machine.

pub mod arguments;
mod backups;
pub mod ceiling;
pub mod commands;
pub mod debug;
pub mod deletion;
pub mod files;
pub mod git_command;
pub mod git_config;
mod glob_prefilter;
pub mod grant;
pub mod hints;
pub mod hosts;
pub mod identity;
pub mod inspection;
pub mod interpreters;
pub mod irreplaceable;
pub mod landing;
pub mod masks;
pub mod mixed;
pub mod path_set;
pub mod pipes;
pub mod programs;
pub mod requests;
pub mod rule;
pub mod script;
pub mod secrets;
pub mod shape;
pub mod shell;
pub mod sql;
pub mod tools;

use std::path::Path;

use base::text;
use commands::{Command, CommandPolicy};
use deletion::DeletionPolicy;
use files::{Access, FileFacts, FilePolicy};
use hosts::{Destination, NetworkPolicy};
use rule::Remedy;
pub use rule::{Decision, Layer, Rule, Verdict};

#[derive(Clone, Default)]
pub struct Policy {
    pub files: FilePolicy,
    pub commands: CommandPolicy,
    pub deletion: DeletionPolicy,
    pub network: NetworkPolicy,
    pub requests: rule::Rules<requests::RequestRule>,
    pub identity: identity::IdentityPolicy,
    pub secrets: base::secrets::Scanner,
    pub tools: tools::ToolPolicy,
    pub bounds: grant::Bounds,
    pub hints: hints::HintPolicy,
    /// Whether a process may change the memory and the registers of another, with no question.
    pub allows_debugging: bool,
}

/// Something that a session attempts, and that the policy gives a verdict on.
pub enum Action<'a> {
    /// A file access. `path` is absolute and contains no symlink.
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
    /// A lookup of a host name. No port is known yet.
    Resolve(&'a str),
    /// A part of a request that goes out without encryption.
    Send {
        destination: &'a Destination,
        bytes: &'a [u8],
    },
    /// An HTTP request that the proxy can read.
    Request(&'a requests::Request<'a>),
    /// Something that the supervisor would do as the user.
    AsUser(&'a identity::Act<'a>),
    /// A connection to a Unix socket that the session did not create. An abstract name starts with `@`.
    Socket(&'a Path),
    /// A request that passes the MCP gateway.
    Call(&'a tools::Call<'a>),
    /// The session asks for a grant.
    Ask(&'a grant::Asked),
    /// This program changes the memory or the registers of another process of the session.
    Debug(&'a Path),
}

pub fn decide<'p>(policy: &'p Policy, action: &Action<'_>) -> Verdict<'p> {
    match *action {
        Action::File { path, access, facts } => policy.files.decide(path, access, facts),
        Action::Exec(command) => commands::decide(policy, command),
        Action::Connect { destination, programs } => policy.network.decide(destination, programs),
        Action::Resolve(name) => policy.network.decide_name(name),
        Action::Send { bytes, .. } => {
            match policy.network.reviews_secrets.then(|| policy.secrets.find_encoded(bytes)) {
                Some(Some(name)) => Verdict::about(&secrets::IN_REQUEST, name.to_owned()),
                _ => (&hosts::GRANTED).into(),
            }
        }
        Action::Request(request) => policy.requests.decide(request),
        Action::AsUser(identity::Act::Access(_)) if policy.bounds.ceiling.forbids_git => (&ceiling::BEYOND).into(),
        Action::AsUser(act) => policy.identity.decide(act),
        Action::Socket(path) => policy.network.decide_socket(path),
        Action::Call(call) => tools::decide(policy, call),
        Action::Ask(asked) => grant::decide(policy, asked),
        Action::Debug(_) => debug::decide(policy),
    }
}

/// Returns the number and the name of the step in the first-match order that a rule belongs to.
pub fn step_of(rule: &Rule) -> (u8, &'static str) {
    let is = |other: &Rule| std::ptr::eq(rule, other);
    match () {
        () if rule.locked || rule.permit == Remedy::Never && rule.decision == Decision::Block => {
            (1, "self-protection and locked rules")
        }
        () if is(&commands::IN_SANDBOX) => (4, "sandbox paths"),
        () if is(&commands::DANGEROUS_WORD) => (5, "dangerous words"),
        () if rule.permit == Remedy::Never || files::lacks_grant(rule) || hosts::lacks_grant(rule) => {
            (6, "the default")
        }
        () if rule.decision == Decision::Block => (2, "block rules"),
        () => (3, "the other rules"),
    }
}

impl Action<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::File { access: Access::Read, .. } => "read",
            Self::File { .. } => "write",
            Self::Exec(_) => "exec",
            Self::Connect { .. } | Self::Resolve(_) | Self::Socket(_) => "connect",
            Self::Send { .. } => "send",
            Self::Request(_) => "request",
            Self::AsUser(act) => act.name(),
            Self::Call(call) => call.action(),
            Self::Ask(_) => "ask",
            Self::Debug(_) => "debug",
        }
    }

    pub fn target(&self) -> String {
        match self {
            Self::File { path, .. } | Self::Socket(path) | Self::Debug(path) => text::path(path),
            Self::Exec(command) => text::command_line(command.arguments),
            Self::Connect { destination, .. } | Self::Send { destination, .. } => {
                text::escape(destination.to_string().as_bytes())
            }
            Self::Request(it) => text::escape(format!("{} {}{}", it.method, it.destination, it.path).as_bytes()),
            Self::AsUser(act) => act.target(),
            Self::Resolve(name) => text::escape(name.as_bytes()),
            Self::Call(call) => call.shown(),
            Self::Ask(asked) => asked.grant.to_string(),
        }
    }

    /// Returns the command as it was given, if an agent has wrapped it in a script, or supervise has added to it.
    pub fn unwrapped(&self, policy: &Policy) -> Option<String> {
        let Self::Exec(command) = self else { return None };
        if let Some(typed) = policy.commands.as_typed(command.arguments) {
            return Some(typed);
        }
        let is_shell = command.names.iter().any(|name| str::from_utf8(name).is_ok_and(interpreters::is_shell));
        let script: &[u8] = command.arguments.last().filter(|_| is_shell)?;
        policy
            .commands
            .wrappers
            .iter()
            .find_map(|wrapper| wrapper.command_in(script))
            .map(|inner| text::escape(inner.trim_ascii()))
    }

    /// The flag that grants exactly this action.
    pub fn flag(&self) -> Option<String> {
        let word = |path: &Path| text::word(base::paths::bytes(path));
        match self {
            Self::File { path, .. } => Some(format!("--{} {}", self.name(), word(files::without_temp_suffix(path)))),
            Self::Exec(_) | Self::Send { .. } | Self::Request(_) | Self::AsUser(_) | Self::Debug(_) => None,
            Self::Call(_) => Some("give `supervise mcp` a --read, --write or --allow-host for it".to_owned()),
            Self::Connect { .. } | Self::Resolve(_) => Some(format!("--allow-host {}", self.target())),
            Self::Ask(asked) => Some(asked.grant.start_flag()),
            Self::Socket(path) => Some(format!("--allow-socket {}", word(path))),
        }
    }
}
