//! Handles the server's replies and notifications.

use std::time::Instant;

use base::sha256::digest;
use base::text;
use base::text::say;
use serde_json::{Value, json};

use super::{Gateway, PROTOCOL, Pending, Phase, stateless};
use crate::mcp::message::{Message, Outcome, failure};
use crate::mcp::methods::{CANCELLED, PROGRESS, only};
use crate::mcp::withheld::Kept;
use crate::mcp::{message, methods};
use crate::stage::{Landing, Stage};

/// How many cursors and tasks are remembered.
const MAX_KEPT: usize = 1024;
/// The most unapplied changes that are listed in one result.
const MAX_TOLD: usize = 20;

/// The notes that the gateway appends to a call's result.
#[derive(Default)]
pub(super) struct Remarks {
    lines: Vec<String>,
    has_landed: bool,
    has_lost: bool,
}

impl Gateway<'_> {
    pub(super) fn server_replies(&mut self, id: &Value, mut outcome: Outcome) {
        // A null id marks an error about a message that the server could not parse.
        if id.is_null() {
            self.judge.refuse(&PROTOCOL, "the server sent an error with no id");
        }
        let only_one =
            self.state.pending.keys().next().copied().filter(|_| id.is_null() && self.state.pending.len() == 1);
        // The request may have been cancelled or may have timed out.
        let Some(pending) = id.as_u64().or(only_one).and_then(|number| self.state.pending.remove(&number)) else {
            return;
        };
        let is_stateless: bool = !pending.capabilities.is_null();
        outcome.iter_mut().for_each(|result| self.hide_cursor(result));
        let (Ok(body) | Err(body)) = &mut outcome;
        // It goes back to the server alone, and redaction could damage it.
        let state: Value = body.as_object_mut().and_then(|body| body.remove("requestState")).unwrap_or_default();
        self.translator.clean(body);
        stateless::name_subscription(body, &pending.id);
        // What the gateway lets through depends on this user's policy.
        body.get_mut("cacheScope").into_iter().for_each(|scope| *scope = "private".into());
        let needs_input: bool = is_stateless && body["resultType"] == "input_required";
        let is_complete: bool =
            body.get("inputRequests").is_none() && body.get("resultType").is_none_or(|kind| kind == "complete");
        let remarks = if pending.method.uses_files { self.land(&pending, !needs_input) } else { Remarks::default() };
        let outcome = match (pending.method.name, outcome) {
            ("initialize", outcome) => self.open(outcome).map_err(|error| self.server_error(error)),
            (_, Err(error)) => Err(self.server_error(error)),
            (_, Ok(result)) if needs_input => return self.server_needs_input(pending, result, state),
            // A client might act on it, which would bypass the policy.
            (_, Ok(_)) if !is_complete => {
                self.judge.refuse(&PROTOCOL, "a result has `inputRequests`, or a `resultType` that is not known");
                failure(message::INTERNAL_ERROR, "the server's result belongs to a revision that was not agreed on")
            }
            (methods::DISCOVER, Ok(result)) => stateless::discovered(result),
            ("tools/list", Ok(result)) => return self.list(pending, result),
            (_, Ok(result)) => Ok(result),
        };
        if outcome.as_ref().is_ok_and(|result| result["task"].is_object()) && !pending.progress_token.is_null() {
            self.state.task_tokens.truncate(MAX_KEPT);
            self.state.task_tokens.insert(0, pending.progress_token);
        }
        self.reply(pending.id, remarks.added_to(outcome));
    }

    /// Replaces a cursor that redaction would damage with a handle. A cursor is often base64 of JSON, which looks like
    /// a token.
    fn hide_cursor(&mut self, result: &mut Value) {
        let Some(cursor) = result["nextCursor"].as_str().filter(|it| self.translator.clean_text(it) != *it) else {
            return;
        };
        if self.state.cursors.len() >= MAX_KEPT {
            self.state.cursors.clear();
        }
        let handle = digest(cursor.as_bytes());
        self.state.cursors.insert(handle.clone(), std::mem::replace(&mut result["nextCursor"], handle.into()));
    }

    /// Filters the result of `initialize` down to known fields. That drops `instructions`, which a client would put
    /// into its system prompt.
    fn open(&mut self, outcome: Outcome) -> Outcome {
        self.state.phase = Phase::Unopened;
        let mut result = outcome?;
        let version = result["protocolVersion"].take();
        if !methods::VERSIONS.iter().any(|known| version == *known) {
            let shown = text::shorten(&text::escape(version.to_string().as_bytes()), 40);
            let why = format!("the server speaks revision {shown}, and the gateway {}", methods::VERSIONS.join(", "));
            self.judge.refuse(&PROTOCOL, &why);
            return failure(message::INVALID_PARAMS, &why);
        }
        self.state.phase = Phase::Open;
        Ok(json!({
            "protocolVersion": version,
            "capabilities": only(result["capabilities"].take(), &methods::SERVER_CAPABILITIES),
            "serverInfo": only(result["serverInfo"].take(), &methods::SERVER_INFO),
        }))
    }

    /// Filters a server's error. One kind of error sends the user to web pages, so those URLs are judged.
    fn server_error(&self, mut error: Value) -> Value {
        if let Some(Value::Array(pages)) = error.pointer_mut("/data/elicitations") {
            pages.retain(|page| self.allows("elicitation/create", &page["url"]));
            pages.iter_mut().for_each(|page| self.mark_as_the_servers(page));
        }
        let is_about_revision: bool = error["code"] == message::UNSUPPORTED_VERSION;
        if let Some(Value::Array(versions)) = error.pointer_mut("/data/supported").filter(|_| is_about_revision) {
            stateless::keep_known_versions(versions);
        }
        error
    }

    fn land(&mut self, pending: &Pending, is_final: bool) -> Remarks {
        let mut remarks = Remarks::default();
        let is_alone: bool = !self.has_calls();
        let land = |stage: &mut &mut Stage| -> anyhow::Result<(Landing, Kept)> {
            let landing: Landing = stage.land(&pending.cause, self.judge.trail())?;
            let kept: Kept = self.judge.keep(&landing);
            stage.revert_refused(&landing, &kept.paths)?;
            Ok((landing, kept))
        };
        match self.stage.as_mut().map(land) {
            Some(Ok((landing, kept))) if !landing.objections().is_empty() => {
                let (all, landed) = (landing.objections(), text::count(landing.landed.len(), "change"));
                let mut lines = vec![format!("{landed} reached the workspace, and {} did not:", all.len())];
                lines.extend(all.iter().take(MAX_TOLD).cloned());
                lines.extend(kept.advice());
                remarks = Remarks { lines, has_landed: !landing.landed.is_empty(), has_lost: !landing.is_whole() };
            }
            Some(Err(error)) => {
                let line = format!("the server's changes did not all reach the workspace: {error:#}");
                remarks = Remarks { lines: vec![line], has_landed: false, has_lost: true };
            }
            _ => {}
        }
        if !remarks.lines.is_empty() {
            say(&remarks.lines.join("\n  "));
            remarks.lines[0].insert_str(0, "supervise: ");
        }
        // Only a tool's result can carry the notes, so they are kept until the next one.
        let pending_explanations: &mut Remarks = &mut self.state.pending_explanations;
        pending_explanations
            .lines
            .extend(remarks.lines.into_iter().take(MAX_KEPT.saturating_sub(pending_explanations.lines.len())));
        pending_explanations.has_landed |= remarks.has_landed;
        // If another call is open, the change that was not applied may belong to that call.
        pending_explanations.has_lost |= remarks.has_lost && is_alone;
        if !is_final || !["tools/call", "tasks/result"].contains(&pending.method.name) {
            return Remarks::default();
        }
        pending_explanations
            .lines
            .extend(self.judge.pending_explanations().lines().map(|line| self.translator.clean_text(line)));
        std::mem::take(pending_explanations)
    }

    pub(super) fn server_notifies(&mut self, method: String, mut params: Value) {
        match method.as_str() {
            CANCELLED if self.end_subscription(&params["requestId"]) => return,
            CANCELLED => return self.server_cancels(&params["requestId"]),
            PROGRESS => {
                let token: &mut Value = &mut params["progressToken"];
                match self.state.pending.values_mut().find(|it| !token.is_null() && it.progress_token == *token) {
                    Some(pending) => (pending.heard, *token) = (Instant::now(), pending.client_token.clone()),
                    None if self.state.task_tokens.contains(token) => {}
                    None => return,
                }
                if token.is_null() {
                    return;
                }
            }
            known if methods::SERVER_NOTIFICATIONS.contains(&known) => {}
            _ => return self.judge.refuse(&PROTOCOL, &format!("the server's notification {method} is not known")),
        }
        self.translator.clean(&mut params);
        if self.route_to_subscription(&mut params) {
            self.send_client(Message::Notification { method, params });
        }
    }
}

impl Remarks {
    fn added_to(self, mut outcome: Outcome) -> Outcome {
        let text = self.lines.join("\n");
        match &mut outcome {
            _ if text.is_empty() => {}
            Ok(result) if result["content"].is_array() || result.get("structuredContent").is_some() => {
                // Some clients show the model `structuredContent` alone, unless the call has failed.
                if self.has_lost && (!self.has_landed || result.get("structuredContent").is_some()) {
                    result["isError"] = true.into();
                }
                let mut content: Vec<Value> = serde_json::from_value(result["content"].take()).unwrap_or_default();
                content.push(json!({"type": "text", "text": text}));
                result["content"] = content.into();
            }
            Ok(_) => {}
            Err(error) => error["message"] = format!("{}\n{text}", error["message"].as_str().unwrap_or("")).into(),
        }
        outcome
    }
}
