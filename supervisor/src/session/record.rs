//! The first and the last record of a session's trail.

use anyhow::Context;
use serde_json::Value;

use super::tasks::Caller;
use super::{Request, Session};
use crate::audit::{Entry, Trail};
use crate::policy::Rule;
use crate::profile::Profile;
use crate::state::SessionFolder;

static LIFE_CYCLE: Rule = Rule::allow("session", "");

pub fn open(_request: &Request<'_>, _profile: &Profile, folder: &SessionFolder) -> anyhow::Result<Trail> {
    Trail::create(&folder.path, &folder.record.id)
}

fn mark(action: &'static str, target: String) -> Entry {
    super::entry(&Caller::supervisor(), "session", action, target, &(&LIFE_CYCLE).into(), || None)
}

/// `details` is what is known of the policy, the kernel and the canary.
pub fn start(session: &Session, command_line: String, details: Option<Value>) -> anyhow::Result<()> {
    session.trail.record(Entry { details, ..mark("start", command_line) }).context("cannot write the audit trail")
}

/// The summary tells of a trail that failed.
pub fn end(session: &Session, status: u8) {
    let _ = session.trail.record(mark("end", format!("exit status {status}")));
}
