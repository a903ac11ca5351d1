//! Decides on an MCP request, asks a person if the verdict needs that, and records the result in the audit trail.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use approval::elicitation::Elicitation;
use approval::{Answer, Channel};
use base::text;
use enforce::Session;
use enforce::gate::{Attempt, Gate, Permit, Stopped, Waiter};
use enforce::tasks::Caller;
use policy::inspection::Inspector;
use policy::tools::{Call, Kind};
use policy::{Action, Policy, Rule, Verdict};
use profile::Profile;
use serde_json::Value;
use trail::{Entry, Trail};

use super::methods::Subject;
use super::nested::Ticket;
use super::withheld::{Keeper, Kept};
use crate::check::Arguments;
use crate::session::LiveSession;
use crate::stage::Landing;

/// Where a gateway gets its verdicts: from its server's own session, or from the session that it runs in.
pub trait Judge {
    fn rule(&self, method: &'static str, subject: &Subject, waited: Option<Wait>) -> Ruling;

    /// Like [`Self::rule`], but nobody is asked, so a `review` verdict refuses.
    fn allows(&self, method: &'static str, subject: &Subject) -> bool;

    /// Records a refusal that comes from the gateway itself and not from the policy.
    fn refuse(&self, rule: &Rule, what: &str);

    /// Takes the client's form as a way to reach a person.
    fn offer_form(&mut self, form: Elicitation);

    /// Stores what was held back.
    fn keep(&mut self, landing: &Landing) -> Kept;

    /// The trail in which the changes that land are recorded.
    fn trail(&self) -> Option<&Trail> {
        None
    }

    /// Returns the explanations for the server's system calls that were refused since the last call of this function.
    fn pending_explanations(&self) -> String {
        String::new()
    }

    fn has_open_questions(&self) -> bool {
        false
    }
}

/// A question that is waiting for its answer. Dropping it withdraws the question.
pub enum Wait {
    InSession(Waiter),
    InOuterSession(Ticket),
    /// The second part is the refusal that holds unless the form allows the request.
    OnForm(Arc<OnceLock<Answer>>, String),
}

pub enum Ruling {
    /// In a nested gateway there is no permit, since that stays with the supervisor.
    Pass(Option<Permit>),
    /// The request is refused, with this message for the client.
    Refuse(String),
    /// The request must be judged again once this wait is over.
    Wait(Wait),
}

impl Wait {
    pub fn is_over(&self) -> bool {
        match self {
            Self::InSession(waiter) => waiter.wait(Duration::ZERO),
            Self::InOuterSession(ticket) => ticket.is_over(),
            Self::OnForm(answer, _) => answer.get().is_some(),
        }
    }
}

impl Subject {
    /// A URI that appears inside a message.
    pub fn of_uri(uri: &Value) -> Option<Self> {
        Some(Self { kind: Kind::Resource, name: uri.as_str()?.to_owned(), arguments: Value::Null })
    }
}

/// What the policy needs to know of a server.
pub struct Server {
    pub name: String,
    pub identity: Vec<u8>,
    pub directory: PathBuf,
    pub inspector: Arc<dyn Inspector>,
    /// Whether the scripts that shell text names are read.
    pub reads_scripts: bool,
}

impl Server {
    pub fn with_verdict<'p, T>(
        &self,
        policy: &'p Policy,
        Subject { kind, name, arguments }: &Subject,
        then: impl FnOnce(&Action<'_>, Verdict<'p>) -> T,
    ) -> T {
        let facts: &Arguments<'_> =
            &Arguments { inspector: &*self.inspector, directory: &self.directory, reads_scripts: self.reads_scripts };
        let call: Call<'_> = Call { kind: *kind, server: &self.name, identity: &self.identity, name, arguments, facts };
        let action: Action<'_> = Action::Call(&call);
        then(&action, Gate::new(policy, None).decide(&action))
    }
}

/// Takes a request through the session's gate.
pub fn admit(session: &Session, attempt: Attempt<'_>, waited: Option<Wait>, may_ask: bool) -> Ruling {
    let Attempt { caller, action, verdict, .. } = attempt;
    let admitted: Result<Permit, Stopped> = match waited {
        _ if !may_ask => session.gate().conclude(attempt, None),
        Some(Wait::InSession(waiter)) => session.gate().admit(attempt, &[waiter], &|| None),
        _ => session.gate().admit(attempt, &[], &|| None),
    };
    let denial: String = match admitted {
        Ok(permit) => return Ruling::Pass(Some(permit)),
        Err(Stopped::Asking(waiter)) => return Ruling::Wait(Wait::InSession(waiter)),
        Err(Stopped::Unrecorded) => {
            return Ruling::Refuse("refused, since the audit trail cannot be written".to_owned());
        }
        Err(Stopped::Refused(denial)) => denial.map(|denial| format!(", and {denial}")).unwrap_or_default(),
    };
    // The client gets this refusal now, so it must not be repeated later with the server's own refusals.
    session.explanations.take_last(caller.pid);
    let rule: &Rule = verdict.rule;
    let instead = rule.instead.as_ref().map(|instead| format!(" Instead: {}.", text::escape(instead.as_bytes())));
    Ruling::Refuse(format!(
        "refused `{}` by rule {}: {}{denial}.{} Do not look for a way around it; the user can permit it: {}",
        text::shorten(&action.target(), 200),
        rule.id,
        text::shorten(&verdict.reason(), 400),
        instead.unwrap_or_default(),
        rule.remedy(action.flag())
    ))
}

/// The event for a refusal that is about a message as a whole.
pub fn message_entry(caller: &Caller, verdict: &Verdict<'_>, what: &str) -> Entry {
    let target: String = text::shorten(&text::escape(what.as_bytes()), 300);
    enforce::gate::entry(caller, "mcp", "message", target, verdict, || None)
}

/// The judge of a gateway whose server is a session of its own.
pub struct OwnSession {
    /// The profile of the real workspace, because the secrets are there and the client uses its paths.
    pub profile: Arc<Profile>,
    pub server: Server,
    pub caller: Caller,
    pub session: Arc<LiveSession>,
    pub keeper: Keeper,
    /// The local approval channels, kept here until a person is known to be present.
    pub local_channels: Vec<Arc<dyn Channel>>,
}

impl OwnSession {
    pub fn enable_local_channels(&mut self) {
        self.session.approvals.enable_local_channels(std::mem::take(&mut self.local_channels));
    }

    fn admit(&self, call: &'static str, subject: &Subject, waited: Option<Wait>, may_ask: bool) -> Ruling {
        self.server.with_verdict(&self.profile.policy, subject, |action, verdict| {
            admit(&self.session, Attempt { caller: &self.caller, call, action, verdict: &verdict }, waited, may_ask)
        })
    }
}

impl Judge for OwnSession {
    fn rule(&self, method: &'static str, subject: &Subject, waited: Option<Wait>) -> Ruling {
        self.admit(method, subject, waited, true)
    }

    fn allows(&self, method: &'static str, subject: &Subject) -> bool {
        matches!(self.admit(method, subject, None, false), Ruling::Pass(_))
    }

    fn refuse(&self, rule: &Rule, what: &str) {
        self.session.trail.record_without_waiting(message_entry(&self.caller, &rule.into(), what));
    }

    fn offer_form(&mut self, form: Elicitation) {
        self.local_channels.push(Arc::new(form));
        self.enable_local_channels();
    }

    fn keep(&mut self, landing: &Landing) -> Kept {
        Kept::of(landing, &self.session.id, |held| self.keeper.keep(held))
    }

    fn trail(&self) -> Option<&Trail> {
        Some(&self.session.trail)
    }

    fn pending_explanations(&self) -> String {
        self.session.explanations.take_all()
    }

    fn has_open_questions(&self) -> bool {
        self.session.approvals.has_open_questions()
    }
}
