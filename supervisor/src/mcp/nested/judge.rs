//! The judge of a gateway inside a session, which passes each request to the supervisor.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use approval::Question;
use approval::elicitation::Elicitation;
use base::logging::LogError;
use base::text::{self, say};
use policy::Rule;
use profile::Profile;

use super::link::{Link, Ticket};
use super::wire::{Answer, Asked, Objection, Request, Welcome};
use crate::mcp::judge::{Judge, Ruling, Server, Wait};
use crate::mcp::methods::Subject;
use crate::mcp::withheld::Kept;
use crate::stage::Landing;

pub struct OuterSession {
    link: Arc<Link>,
    welcome: Welcome,
    /// The rules that the gateway's own `--profile` or `--shield` brings.
    own_rules: Option<(Arc<Profile>, Server)>,
    form: Option<Arc<Elicitation>>,
}

impl OuterSession {
    pub fn new(link: Arc<Link>, welcome: Welcome, own_rules: Option<(Arc<Profile>, Server)>) -> Self {
        Self { link, welcome, own_rules, form: None }
    }

    fn objection(&self, subject: &Subject) -> Option<Objection> {
        let (profile, server) = self.own_rules.as_ref()?;
        server.with_verdict(&profile.policy, subject, |_, verdict| {
            let rule: String = verdict.rule.id.to_string();
            (!verdict.allows()).then(|| Objection { decision: verdict.decision(), rule, reason: verdict.reason() })
        })
    }

    fn ask(&self, method: &str, subject: &Subject, waited: Option<u64>, may_ask: bool) -> std::io::Result<Answer> {
        self.link.ask(&Asked::Judge(Request {
            method: method.to_owned(),
            kind: subject.kind,
            name: subject.name.clone(),
            arguments: serde_json::value::to_raw_value(&subject.arguments)?,
            objection: self.objection(subject),
            may_ask,
            waited,
        }))
    }

    fn ask_on_form(&self, question: Question) -> Option<Arc<OnceLock<approval::Answer>>> {
        let form: Arc<Elicitation> = self.form.clone()?;
        let answer: Arc<OnceLock<approval::Answer>> = Arc::default();
        let (awaited, deadline) = (Arc::downgrade(&answer), Instant::now() + self.welcome.patience);
        let ask = move || {
            let given = form.put(&question, || awaited.strong_count() == 0 || Instant::now() > deadline);
            let given: approval::Answer = given.ok().flatten().unwrap_or(approval::Answer::by_nobody("error"));
            awaited.upgrade().map(|awaited| awaited.set(given))
        };
        base::threads::spawn("mcp-form", ask).ok().map(|_| answer)
    }

    fn report(&self, rule: &str, reason: &str, what: &str) {
        let asked: Asked = Asked::Refused { rule: rule.to_owned(), reason: reason.to_owned(), what: what.to_owned() };
        self.link.ask(&asked).map(drop).log_error();
    }
}

impl Judge for OuterSession {
    fn rule(&self, method: &'static str, subject: &Subject, waited: Option<Wait>) -> Ruling {
        let number: Option<u64> = match &waited {
            Some(Wait::OnForm(answer, refusal)) => {
                let allows: bool = answer.get().is_some_and(|answer| answer.choice.allows());
                let is_recorded =
                    || matches!(self.link.ask(&Asked::AllowedOnForm(subject.name.clone())), Ok(Answer::Yes));
                return if allows && is_recorded() { Ruling::Pass(None) } else { Ruling::Refuse(refusal.clone()) };
            }
            Some(Wait::InOuterSession(ticket)) => Some(ticket.number),
            _ => None,
        };
        match self.ask(method, subject, number, true) {
            Ok(Answer::Yes) => Ruling::Pass(None),
            Ok(Answer::Wait(number)) => Ruling::Wait(Wait::InOuterSession(Ticket { link: self.link.clone(), number })),
            Ok(Answer::Refuse(refusal, question)) => match question.and_then(|it| self.ask_on_form(*it)) {
                Some(answer) => Ruling::Wait(Wait::OnForm(answer, refusal)),
                None => Ruling::Refuse(refusal),
            },
            Ok(_) => Ruling::Refuse("refused, since the supervisor gave no verdict".to_owned()),
            Err(error) => Ruling::Refuse(format!("refused, since the supervisor cannot be asked: {error}")),
        }
    }

    fn allows(&self, method: &'static str, subject: &Subject) -> bool {
        matches!(self.ask(method, subject, None, false), Ok(Answer::Yes))
    }

    fn refuse(&self, rule: &Rule, what: &str) {
        // A server's banner is no reason to fail the session's job.
        match rule.quiet {
            true => say(&text::shorten(&text::escape(what.as_bytes()), 300)),
            false => self.report(&rule.id, &rule.reason, what),
        }
    }

    fn offer_form(&mut self, form: Elicitation) {
        self.form = Some(Arc::new(form));
    }

    fn keep(&mut self, landing: &Landing) -> Kept {
        for held in landing.held.iter().filter(|held| !held.is_quiet) {
            self.report(&held.rule, &held.reason, &format!("held back {}", text::path(&held.path)));
        }
        Kept::of(landing, &self.welcome.session, |held| {
            matches!(self.link.ask(&Asked::Keep(held.clone())), Ok(Answer::Yes))
        })
    }
}
