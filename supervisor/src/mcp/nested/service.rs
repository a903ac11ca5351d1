//! The supervisor's side of the gateways in its session.
//!
//! Any process of the session can connect. It can ask for a verdict, and add a refusal under the one rule that is kept for
//! its reports. It cannot give a verdict or an answer.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use approval::{Question, subject};
use base::logging::LogError;
use base::state::SessionDir;
use base::{files, paths, random, text};
use bstr::ByteSlice;
use enforce::gate::Attempt;
use enforce::held::{Change, Held, HeldStore};
use enforce::tasks::Caller;
use policy::files::{Access, Assume, FilePolicy};
use policy::rule::Remedy;
use policy::{Decision, Policy, Rule, Verdict, landing};
use profile::Profile;
use profile::registries::Registry;
use profile::servers::ServerList;
use profile::settings::approval::Config;
use trail::Entry;

use super::wire::{self, Answer, Asked, Hello, Objection, Request, Welcome};
use crate::check::Checker;
use crate::mcp::judge::{self, Ruling, Server, Wait};
use crate::mcp::methods::{self, Subject};
use crate::mcp::withheld::Keeper;
use crate::mcp::{entry, message};
use crate::session::LiveSession;

const MAX_GATEWAYS: usize = 128;
const MAX_NAMES: usize = 16;
const MAX_TICKETS: usize = 512;

const REPORTED: &str = "a gateway in the session reports a rule of its own";
const BY_ITS_RULE: Remedy = Remedy::By("see docs/mcp.md for the rule that the gateway names");
static REFUSED: Rule = Rule::block("mcp-gateway", REPORTED, BY_ITS_RULE);
static REVIEWED: Rule = Rule::fixed("mcp-gateway", Decision::Review, REPORTED, BY_ITS_RULE);

pub struct Service {
    server_lists: Vec<ServerList>,
    registries: Vec<Registry>,
    /// What the profile sets for the session's tools.
    variables: BTreeMap<OsString, OsString>,
    approval: Config,
    keeper: Keeper,
}

/// The connection of one gateway.
struct Connection {
    service: Arc<Service>,
    session: Arc<LiveSession>,
    caller: Caller,
    /// The server, under each of its names.
    servers: Vec<Server>,
    tickets: BTreeMap<u64, Wait>,
    last_ticket: u64,
}

fn shown(claim: &str) -> String {
    text::shorten(&text::escape(claim.as_bytes()), 300)
}

impl Service {
    pub fn new(profile: &Profile, directory: &SessionDir) -> Self {
        let places: [&Path; 2] = [&profile.own.cache, &profile.policy.files.temp];
        let is_for_tools = |(name, value): &(&OsString, &OsString)| {
            places.iter().any(|place| value.as_bytes().contains_str(paths::bytes(place)))
                || *name == "NODE_USE_ENV_PROXY"
        };
        let variables = profile.set.iter().filter(is_for_tools).map(|(name, value)| (name.clone(), value.clone()));
        Self {
            server_lists: profile.server_lists.clone(),
            registries: profile.registries.clone(),
            variables: variables.chain([("TMPDIR".into(), profile.policy.files.temp.clone().into())]).collect(),
            approval: profile.approval.clone(),
            keeper: Keeper::new(HeldStore::of_session(directory)),
        }
    }

    /// Serves each gateway that connects, on a thread of its own.
    pub fn start(self, session: &Arc<LiveSession>) {
        let service: Arc<Self> = Arc::new(self);
        let served: Weak<LiveSession> = Arc::downgrade(session);
        let accept = move |caller: Caller, stream: TcpStream| {
            let Some(session) = served.upgrade().filter(|_| Arc::strong_count(&service) <= MAX_GATEWAYS) else {
                return;
            };
            let (servers, tickets, last_ticket) = Default::default();
            let connection: Connection =
                Connection { service: service.clone(), session, caller, servers, tickets, last_ticket };
            base::threads::spawn("mcp-verdicts", move || connection.serve(&stream)).map(drop).log_error();
        };
        session.network.gateways.get_or_init(|| Box::new(accept));
    }
}

impl Connection {
    fn serve(mut self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        let mut reader: BufReader<&TcpStream> = BufReader::new(stream);
        loop {
            let answer: Answer = self.answer(wire::receive(&mut reader)?)?;
            wire::send(stream, &answer)?;
        }
    }

    fn answer(&mut self, asked: Asked) -> io::Result<Answer> {
        let is_so: bool = match asked {
            Asked::Hello(hello) => return Ok(Answer::Welcome(self.welcome(hello))),
            Asked::Judge(request) => return self.judge(request),
            Asked::IsOver(number) => self.tickets.get(&number).is_none_or(Wait::is_over),
            Asked::Withdraw(number) => self.tickets.remove(&number).is_some(),
            Asked::Refused { rule, reason, what } => {
                let verdict: Verdict<'_> = Verdict::about(&REFUSED, shown(&format!("{rule}: {reason}")));
                self.session.trail.record(judge::message_entry(&self.caller, &verdict, &what)).is_ok()
            }
            Asked::AllowedOnForm(name) => {
                let target: String =
                    format!("a gateway in the session says that its client's form allowed `{}`", shown(&name));
                let pid: i32 = self.caller.pid.as_raw();
                self.session.record(Entry { pid, action: "warning".into(), target, ..Entry::default() }).is_ok()
            }
            Asked::Keep(held) => self.keep(held),
            Asked::MayRead(path) => {
                let checker = Checker::new(&self.session.policy, &*self.session.inspector, Path::new("/"));
                checker.open(path.as_ref(), false).verdict.allows()
            }
        };
        Ok(if is_so { Answer::Yes } else { Answer::No })
    }

    fn welcome(&mut self, Hello { names, command, directory, arguments }: Hello) -> Welcome {
        let policy: &Policy = &self.session.policy;
        // No answer that was stored for a gateway outside a session, or in another workspace, applies.
        // The session chooses the name that a question shows, so an answer holds for that name alone.
        let identity = |name: &str| {
            [
                b"\0",
                paths::bytes(&policy.files.workspace),
                format!("{name:?}{directory:?}").as_bytes(),
                &command.join(&0),
            ]
            .concat()
        };
        let server = |name: String| Server {
            name: name.chars().take(128).collect(),
            identity: identity(&name),
            directory: Path::new("/").join(&directory),
            inspector: self.session.inspector.clone(),
            // This thread is not confined, and a refusal quotes what it refuses. The script is judged if it runs.
            reads_scripts: false,
        };
        self.servers = names.into_iter().take(MAX_NAMES).map(server).collect();
        let mut variables: BTreeMap<OsString, OsString> = self.service.variables.clone();
        self.session.network.add_variables(&mut variables);
        let own: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        let registries = self.service.registries.iter().filter(|_| !policy.network.asks);
        Welcome {
            session: self.session.id.clone(),
            variables: variables.into_iter().collect(),
            offline: registries.flat_map(|registry| registry.offline(policy, &own)).collect(),
            // The session may have these files only with their secrets masked.
            declared: match arguments.first().map(|first| OsStr::from_bytes(first) == "mcp") {
                Some(true) => entry::declared(&entry::fitting(&self.service.server_lists, &arguments, &[])),
                _ => Vec::new(),
            }
            .into_iter()
            .map(|(name, _)| (name, None))
            .collect(),
            patience: self.service.approval.timeout,
        }
    }

    fn judge(&mut self, request: Request) -> io::Result<Answer> {
        let Request { method, kind, name, arguments, objection, may_ask, waited } = request;
        let subject: Subject = Subject { kind, name, arguments: message::bounded(arguments.get().as_bytes())? };
        let waited: Option<Wait> = waited.and_then(|number| self.tickets.remove(&number));
        let (session, policy): (&LiveSession, &Policy) = (&self.session, &self.session.policy);
        let decision = |server: &&Server| server.with_verdict(policy, &subject, |_, verdict| verdict.decision());
        let server: &Server = match &self.servers[..] {
            [only] => only,
            all => all.iter().max_by_key(decision).ok_or_else(|| io::Error::other("the server has no name"))?,
        };
        let claimed = objection.map(|Objection { decision, rule, reason }| {
            let under: &Rule = if decision == Decision::Review { &REVIEWED } else { &REFUSED };
            Verdict::about(under, shown(&format!("{rule}: {reason}")))
        });
        let may_ask: bool = may_ask && self.tickets.len() < MAX_TICKETS;
        let (ruling, question) = server.with_verdict(policy, &subject, |action, verdict| {
            let verdict: &Verdict<'_> = &claimed.into_iter().fold(verdict, Verdict::or_stricter);
            let attempt: Attempt<'_> = Attempt { caller: &self.caller, call: methods::known(&method), action, verdict };
            (judge::admit(session, attempt, waited, may_ask), self.question_for_form(attempt))
        });
        Ok(match ruling {
            Ruling::Pass(_permit) => Answer::Yes,
            Ruling::Refuse(refusal) => Answer::Refuse(refusal, question.map(Box::new)),
            Ruling::Wait(wait) => {
                self.last_ticket += 1;
                self.tickets.insert(self.last_ticket, wait);
                Answer::Wait(self.last_ticket)
            }
        })
    }

    /// The session could fill a form in by itself, so that is a last resort, and none where a rule is locked.
    fn question_for_form(&self, Attempt { action, verdict, .. }: Attempt<'_>) -> Option<Question> {
        let policy: &Policy = &self.session.policy;
        let is_locked: bool = verdict.rule.locked || policy.tools.rules.iter().any(|(rule, _)| rule.locked);
        let is_closed: bool = is_locked || self.service.approval.remote_only || self.session.approvals.can_ask();
        if is_closed || verdict.decision() != Decision::Review {
            return None;
        }
        let subject = subject::Subject::new(policy, &self.caller, action, verdict);
        let workspace: String = text::path(&policy.files.workspace);
        (!subject.is_too_long()).then(|| Question { id: random::id(), workspace, ..subject.question(None) })
    }

    /// Stores a change only if the user could permit the session itself to make it. It lands only where they name it.
    fn keep(&self, held: Held) -> bool {
        let policy: &FilePolicy = &self.session.policy.files;
        let path: PathBuf = files::real_but_last(&held.path);
        let verdict: Verdict<'_> = policy.decide(&path, Access::Write, &Assume(false));
        let is_permissible: bool = (verdict.allows() || landing::is_releasable(verdict.rule))
            && policy.mixed_rules(&path, &Assume(false)).iter().all(|mixed| landing::is_releasable(&mixed.rule));
        let is_in_workspace: bool = policy.origin.is_none() && paths::within(&path, &policy.workspace);
        let rule: String = REFUSED.id.to_string();
        is_permissible
            && is_in_workspace
            && matches!(held.change, Change::Whole { .. })
            && self.service.keeper.keep(&Held { path, rule, is_locked: false, is_staged: true, masked: None, ..held })
    }
}
