//! The gate: the one place where an action gets its verdict, a person is asked, and the result is recorded.
//!
//! Only this module can construct a [`Permit`], and every function that acts for a session takes one. The broker, the
//! proxy, the MCP gateway, staged changes, the monitor and `check` all use the gate.

mod approver;
mod audit_only;
mod explanations;
mod facts;
pub(crate) mod failures;
pub mod git_alias;
mod masked;
mod write_back;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use approver::{Approver, Consulted, Ruling, Waiter, Waiting};
pub use audit_only::AuditOnly;
use base::disk::RealDisk;
use base::text;
pub use explanations::{Explanations, withheld_line};
pub use facts::{Facts, NoSession, Provenance};
pub use failures::Failures;
pub use masked::MaskedFile;
use policy::files::Access;
use policy::{Action, Decision, Policy, Rule, Verdict};
use trail::{Entry, Refusal};
pub use write_back::Sources;

use crate::Session;
use crate::tasks::Caller;

/// How much of a command line the trail keeps.
const MAX_TARGET: usize = 8192;

/// Proof that an action has passed the gate.
#[must_use]
pub struct Permit(());

/// The things that a session may do without a verdict, because no rule could be about them.
#[derive(Clone, Copy, Debug)]
pub enum Exemption {
    /// A descriptor that the caller holds already, such as a pipe or a memory file, or a nameless file that it made.
    HeldFile,
    /// Content that the path had before: in a commit, or until git removed it.
    FormerContent,
    /// The terminal that the session was started on, or one that it made.
    OwnTerminal,
    /// A process of the session, its entries in `/proc`, and what `ps` shows of any process.
    OwnProcess,
    /// A listing of a directory, which Landlock judges.
    Listing,
    /// A descriptor that stands for a refusal, since nothing can be read from it.
    Unreadable,
    /// A System V object that the session made.
    OwnIpcObject,
    /// A socket that is not connected yet, or a listener on loopback.
    LocalSocket,
    /// The supervisor's proxy and name service, which take each request through the gate themselves.
    Supervisor,
    /// A datagram that the kernel keeps inside the session, or any if the user has passed `--allow-udp`.
    Datagrams,
    /// An MCP request that names no tool, resource or prompt, such as `ping`.
    ProtocolMessage,
}

/// Where the gate's events go.
pub trait Log {
    fn write(&self, entry: Entry) -> io::Result<()>;
}

impl<F: Fn(Entry) -> io::Result<()>> Log for F {
    fn write(&self, entry: Entry) -> io::Result<()> {
        self(entry)
    }
}

/// An action, who attempts it, and what the policy says of it.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub caller: &'a Caller,
    /// What the trail shows as the call.
    pub call: &'static str,
    pub action: &'a Action<'a>,
    pub verdict: &'a Verdict<'a>,
}

/// Why there is no permit.
pub enum Stopped {
    /// The action was refused. For a review, the text says why it was not approved.
    Refused(Option<String>),
    /// The action was allowed, but its event could not be recorded, so it must not happen.
    Unrecorded,
    /// A person is being asked. Once they have answered, the action must be judged again.
    Asking(Waiter),
}

/// Decides actions under a policy, records them, and issues a [`Permit`] for those that are allowed.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    pub policy: &'a Policy,
    log: Option<&'a dyn Log>,
    session: Option<&'a Session>,
}

impl<'a> Gate<'a> {
    /// Creates a gate that cannot ask a person. Without a `log` it records nothing, which suits dry runs.
    pub fn new(policy: &'a Policy, log: Option<&'a dyn Log>) -> Self {
        Self { policy, log, session: None }
    }

    pub(crate) fn of_session(session: &'a Session) -> Self {
        Self { policy: &session.policy, log: Some(session), session: Some(session) }
    }

    pub fn decide(&self, action: &Action<'_>) -> Verdict<'a> {
        policy::decide(self.policy, action)
    }

    /// Returns the verdict on a file access. It is a block if the parser failed to supply a fact that a rule needed.
    pub fn decide_file(&self, facts: &Facts<'_>, access: Access<'_>) -> Verdict<'a> {
        facts.tighten(self.decide(&Action::File { path: facts.path, access, facts }))
    }

    /// How the user can permit `action`, which `rule` refuses.
    pub fn advice(&self, action: &Action<'_>, rule: &Rule) -> String {
        let own: RealDisk = RealDisk::default();
        policy::hints::advice(self.policy, action, rule, self.session.map_or(&own, |session| &session.disk))
    }

    /// Whether the action goes ahead despite `rule`, because rules of its kind are in audit-only mode.
    pub fn waives(&self, action: &Action<'_>, rule: &Rule) -> bool {
        self.session.is_some_and(|session| session.audit_only.waives(self.policy, action, rule))
    }

    /// Asks a person if the verdict is a review, and records the result.
    ///
    /// `answered` holds the questions that this attempt has already waited for. `loss` describes what the action would
    /// destroy, and is called only for a new question.
    pub fn admit(
        &self,
        attempt: Attempt<'_>,
        answered: &[Waiter],
        loss: &dyn Fn() -> Option<String>,
    ) -> Result<Permit, Stopped> {
        match self.consult(attempt, answered, loss) {
            Consulted::Settled(ruling) => self.conclude(attempt, ruling.as_ref()),
            Consulted::Wait(waiter) => Err(Stopped::Asking(waiter)),
        }
    }

    fn consult(&self, attempt: Attempt<'_>, answered: &[Waiter], loss: &dyn Fn() -> Option<String>) -> Consulted {
        let rule: &Rule = attempt.verdict.rule;
        // Quiet rules cover probes that programs make in the background, which are not worth interrupting a person for.
        let needs_person: bool = rule.decision == Decision::Review && !rule.quiet && !self.waives(attempt.action, rule);
        match self.session.filter(|session| needs_person && session.canary_events.lock().is_none()) {
            Some(session) => Arc::clone(&session.approver).consult(self.policy, attempt, answered, loss),
            None => Consulted::Settled(None),
        }
    }

    /// Records the verdict, with what a person has said about a review.
    pub fn conclude(&self, attempt: Attempt<'_>, ruling: Option<&Ruling>) -> Result<Permit, Stopped> {
        let Attempt { caller, call, action, verdict } = attempt;
        let mut entry: Entry = entry(caller, call, action.name(), action.target(), verdict, || None);
        entry.refusal.iter_mut().for_each(|refusal| refusal.permit = self.advice(action, verdict.rule));
        entry.command = action.unwrapped(self.policy).map(|command| text::shorten(&command, MAX_TARGET));
        let mut denial: Option<String> = None;
        if let Some(session) = self.session.filter(|_| self.waives(action, verdict.rule)) {
            entry = session.audit_only.let_pass(entry);
        } else if verdict.decision() == Decision::Review {
            denial = apply_ruling(&mut entry, ruling);
        }
        self.record(entry).map_err(|stopped| match stopped {
            Stopped::Refused(_) => Stopped::Refused(denial),
            other => other,
        })
    }

    /// Records that a change was held back. Unlike a refusal, that is no error to the program that made it.
    pub fn hold(&self, caller: &Caller, call: &'static str, path: &Path, verdict: &Verdict<'_>) {
        let mut entry: Entry = entry(caller, call, "write", text::path(path), verdict, || None);
        entry.details = Some(serde_json::json!({"held": true}));
        if let Some(refusal) = entry.refusal.as_mut().filter(|_| !verdict.rule.locked) {
            refusal.permit = "read it with `supervise diff`, then run `supervise apply`".to_owned();
        }
        drop(self.record(entry));
    }

    /// Records that a file was read with `count` placeholders in it.
    pub fn note_masked(&self, caller: &Caller, path: &Path, rule: &Rule, count: usize) -> Result<Permit, Stopped> {
        let allowing = Rule { decision: Decision::Allow, ..rule.clone() };
        let entry: Entry = entry(caller, "open", "read", text::path(path), &(&allowing).into(), || None);
        self.session.filter(|_| !rule.quiet).into_iter().for_each(|it| it.explanations.note_masked(&entry));
        self.record(Entry { details: Some(serde_json::json!({"masked": count})), ..entry })
    }

    /// Records an event that the caller has made with [`entry`], and gives a permit if its verdict allows.
    pub fn record(&self, entry: Entry) -> Result<Permit, Stopped> {
        tracing::debug!(action = %entry.action, target = entry.target, verdict = %entry.verdict, rule = %entry.rule);
        let is_allowed: bool = entry.verdict == Decision::Allow;
        let written: io::Result<()> = self.log.map_or(Ok(()), |log| log.write(entry));
        if let Err(error) = &written {
            tracing::warn!(%error, "an event was not recorded");
        }
        match (is_allowed, written) {
            (true, Ok(())) => Ok(Permit(())),
            (true, Err(_)) => Err(Stopped::Unrecorded),
            (false, _) => Err(Stopped::Refused(None)),
        }
    }

    /// Returns a permit if the verdict allows, without recording an event. It is for frequent actions such as reads.
    pub fn allow_unrecorded(&self, verdict: &Verdict<'_>) -> Option<Permit> {
        verdict.allows().then_some(Permit(()))
    }

    /// Returns a permit without a verdict or an event. `exemption` states why none is needed.
    pub fn exempt(&self, exemption: Exemption) -> Permit {
        tracing::trace!(?exemption);
        Permit(())
    }
}

/// Turns the event of a review into that of its outcome. Returns why it was not approved, if it was not.
fn apply_ruling(entry: &mut Entry, ruling: Option<&Ruling>) -> Option<String> {
    entry.details = ruling.map(|ruling| serde_json::json!({"answer": ruling.answer}));
    if ruling.is_some_and(|ruling| ruling.allows) {
        entry.verdict = Decision::Allow;
        entry.refusal = None;
        return None;
    }
    let denial: String = ruling.map_or("nobody could be asked to approve it".to_owned(), |it| it.denial.clone());
    if let Some(refusal) = &mut entry.refusal {
        refusal.reason = format!("{}, and {denial}", refusal.reason);
        if ruling.is_some_and(|ruling| ruling.is_lasting) {
            refusal.permit = "revoke the answer that `supervise answers` lists".to_owned();
        }
    }
    Some(denial)
}

/// Builds the trail event for a verdict. `flag` returns the command-line flag that would grant the action.
pub fn entry(
    caller: &Caller,
    call: &'static str,
    action: &'static str,
    target: String,
    verdict: &Verdict<'_>,
    flag: impl FnOnce() -> Option<String>,
) -> Entry {
    let rule: &Rule = verdict.rule;
    let refusal: Option<Refusal> = (!verdict.allows()).then(|| Refusal {
        reason: text::shorten(&verdict.reason(), MAX_TARGET),
        permit: rule.remedy(flag()),
        instead: rule.instead.as_ref().map(|instead| text::escape(instead.as_bytes())),
        quiet: rule.quiet,
    });
    Entry {
        pid: caller.pid.as_raw(),
        exe: text::path(&caller.image.file),
        action: action.into(),
        call: call.into(),
        target: if target.len() > MAX_TARGET { text::shorten(&target, MAX_TARGET) } else { target },
        command: None,
        verdict: rule.decision,
        rule: rule.id.clone(),
        refusal,
        details: None,
    }
}
