//! What exactly a question is about. An answer holds for the same bytes, under the same rule, in the same workspace.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::{paths, random, text};
use enforce::Session;
use enforce::tasks::Caller;
use policy::deletion::MASS_DELETION;
use policy::grant::{Asked, Grant};
use policy::identity::Act;
use policy::mixed::{CHECKOUT, CLONE};
use policy::tools::Kind;
use policy::{Action, Policy, Rule, Verdict, commands};
use sha2::{Digest, Sha256};

use super::question::VERSION;
use super::{Config, Question};

/// A longer command or input is not put to a person, who could not be shown all of it.
pub const MAX_SHOWN: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(crate) [u8; 32]);

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

pub struct Subject<'a> {
    policy: &'a Policy,
    caller: &'a Caller,
    action: &'a Action<'a>,
    verdict: &'a Verdict<'a>,
    /// For a command, its working directory and its input.
    setting: Option<(PathBuf, Vec<u8>)>,
}

impl<'a> Subject<'a> {
    pub fn new(policy: &'a Policy, caller: &'a Caller, action: &'a Action<'a>, verdict: &'a Verdict<'a>) -> Self {
        let setting = match action {
            Action::Exec(command) => Some((command.facts.resolve(b"."), commands::fed(policy, command))),
            _ => None,
        };
        Self { policy, caller, action, verdict, setting }
    }

    fn is_mass_deletion(&self) -> bool {
        std::ptr::eq(self.verdict.rule, &MASS_DELETION)
    }

    /// Returns the command's executable if the first word could mislead: the file has another name, or the session
    /// could have written it.
    fn odd_program(&self) -> Option<&Path> {
        let Action::Exec(command) = self.action else { return None };
        let is_renamed = paths::base_name(&command.arguments[0]) != command.names[0];
        let is_own = |file: &Path| self.policy.files.is_writable(file) || self.policy.files.temp_entry(file).is_some();
        command.facts.file().filter(|file| is_renamed || is_own(file))
    }

    pub fn grant(&self) -> Option<Grant> {
        if let Action::Ask(asked) = self.action { Some(asked.grant.clone()) } else { None }
    }

    pub fn is_too_long(&self) -> bool {
        self.action.target().len() > MAX_SHOWN
            || self.setting.as_ref().is_some_and(|(_, input)| input.len() > MAX_SHOWN)
    }

    /// Returns the key under which an answer is remembered. It hashes the raw bytes, because two different actions can
    /// look alike once they are redacted.
    pub fn key(&self) -> Key {
        let mut hasher = Sha256::new();
        let mut add = |part: &[u8]| hasher.update([&part.len().to_le_bytes(), part].concat());
        match self.action {
            Action::Call(call) => add(call.identity),
            _ => add(paths::bytes(&self.policy.files.workspace)),
        }
        [&self.verdict.rule.id, self.action.name()].into_iter().for_each(|part| add(part.as_bytes()));
        match self.action {
            _ if self.is_mass_deletion() => add(&self.caller.image.author.identity),
            // The reason has the hash of the new content.
            Action::File { path, .. } if std::ptr::eq(self.verdict.rule, &CHECKOUT) => {
                [paths::bytes(path), self.verdict.reason().as_bytes()].into_iter().for_each(&mut add)
            }
            Action::File { path, .. } | Action::Socket(path) | Action::Debug(path) => add(paths::bytes(path)),
            Action::Exec(command) => {
                command.names[..1].iter().chain(&command.arguments[1..]).for_each(|word| add(word))
            }
            Action::Connect { destination, .. } => add(destination.to_string().as_bytes()),
            Action::Send { destination, .. } => add(format!("{destination} {:?}", self.verdict.detail).as_bytes()),
            Action::Ask(asked) => add(serde_json::json!(asked.grant).to_string().as_bytes()),
            Action::Request(_) | Action::AsUser(_) => add(self.action.target().as_bytes()),
            Action::Resolve(name) => add(name.as_bytes()),
            Action::Call(call) => {
                [call.name, &call.arguments.to_string()].into_iter().for_each(|part| add(part.as_bytes()))
            }
        }
        self.verdict.version.iter().for_each(|version| add(version.as_bytes()));
        self.odd_program().into_iter().for_each(|file| add(paths::bytes(file)));
        if let Some((directory, input)) = &self.setting {
            [paths::bytes(directory), input, self.verdict.reason().as_bytes()].into_iter().for_each(add);
        }
        Key(hasher.finalize().into())
    }

    /// The key of an answer that covers a whole rule for commands, if one can. It names every rule that would ask, so that
    /// the answer to one hides no other. An administrator who has locked a rule wants each case to be seen.
    pub fn rule_key(&self) -> Option<Key> {
        let Action::Exec(command) = self.action else { return None };
        let rules: Vec<&Rule> = policy::commands::reviews(self.policy, command).chain([self.verdict.rule]).collect();
        let names: String = rules.iter().map(|rule| format!("{} {}\n", rule.id, rule.layer)).collect();
        rules.iter().all(|rule| !rule.locked).then(|| Key(Sha256::digest(names).into()))
    }

    /// Builds the question. `loss` describes what would be lost, if the caller has worked that out.
    pub fn question(&self, loss: Option<String>) -> Question {
        let (image, rule) = (&self.caller.image, self.verdict.rule);
        let (covers, usual): (&str, &str) = match self.action {
            _ if self.is_mass_deletion() => (
                "deleting any number of files by this command",
                "every file that it goes on to delete; `supervise undo` can put them back",
            ),
            Action::Exec(_) => (
                "this command, with these arguments and this input, in this directory",
                "not known; `supervise undo` can put back this workspace's files, and nothing else",
            ),
            Action::File { .. } if std::ptr::eq(rule, &CLONE) => (
                "all that git checks out in this new clone",
                "nothing now; read such files before you open the clone in an editor or an agent",
            ),
            Action::File { .. } if self.action.name() == "read" => {
                ("reading this file", "its content, which the agent could pass on")
            }
            Action::File { .. } => ("changing this file", "its present content; `supervise undo` can put it back"),
            Action::Send { .. } => {
                ("sending such a secret to this host and port", "the secret, to that host and to anyone on the way")
            }
            Action::Debug(_) => (
                "debugging with this program",
                "it could turn an allowed command into another; files, hosts and secrets stay guarded",
            ),
            Action::Request(_) => ("requests with this method to this path", "whatever the host does with it"),
            Action::AsUser(Act::Push { .. }) => {
                ("this push", "what the remote has now; `supervise undo` cannot put it back")
            }
            Action::AsUser(_) => (
                "fetching from these remotes, pushing branches other than the default, and opening pull requests",
                "anything that the session can read could be pushed there",
            ),
            Action::Call(call) if call.kind == Kind::Definitions => {
                ("these definitions of this server", "the model reads them, and may do what they say")
            }
            Action::Call(_) => {
                ("this request to this server, with these arguments", "whatever the server does with it")
            }
            Action::Ask(Asked { grant, .. }) => (
                "this grant",
                match grant {
                    Grant::Read(_) => "what is there, which the agent could pass on; secrets stay closed",
                    Grant::Write(_) | Grant::Sibling(_) => {
                        "what is there; `supervise undo` can put it back, and secrets stay closed"
                    }
                    Grant::Socket(_) => "all that the program behind the socket will do for you, outside the session",
                    Grant::Host(_) | Grant::Git => "anything that the session can read could be sent there",
                },
            ),
            _ => ("this host and port", "anything that the session can read could be sent there"),
        };
        // The full command is shown, including an agent's wrapper, because any command can be disguised as a wrapper.
        let program = self.odd_program().map(|file| format!("{} as ", text::word(paths::bytes(file))));
        let target = program.unwrap_or_default() + &self.action.target();
        let input = self.setting.as_ref().map(|(_, input)| text::escape(input)).filter(|input| !input.is_empty());
        Question {
            action: self.action.name().to_owned(),
            target,
            directory: self.setting.as_ref().map(|(directory, _)| text::path(directory)),
            input,
            pid: self.caller.pid.as_raw(),
            parents: image.lineage.iter().map(|command| command.to_string()).collect(),
            rule: rule.id.to_string(),
            reason: text::shorten(&self.verdict.reason(), MAX_SHOWN),
            instead: rule.instead.as_ref().map(|instead| text::escape(instead.as_bytes())),
            loss: loss.unwrap_or_else(|| usual.to_owned()),
            covers: format!("{covers}, in this workspace"),
            offers_rule: self.rule_key().is_some(),
            ..Question::default()
        }
    }
}

impl Question {
    pub(super) fn stamped(self, session: &Session, config: &Config, remote_only: bool) -> Self {
        let time = |time: SystemTime| humantime::format_rfc3339_millis(time).to_string();
        Self {
            v: VERSION,
            id: random::id(),
            session: session.id.clone(),
            workspace: text::path(&session.policy.files.workspace),
            user: base::account::user().to_owned(),
            host: base::account::host(),
            asked: time(SystemTime::now()),
            expires: time(SystemTime::now() + config.timeout),
            remote_only,
            ..self
        }
    }
}
