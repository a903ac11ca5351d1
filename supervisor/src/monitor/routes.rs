//! Routes the monitor's HTTP requests.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Context;
use approval::{Answer, Choice, pending};
use base::state::SessionDir;
use base::text;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Channel, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::changes::{Change, Wanted};
use super::{PATIENCE, Shared, actions, changes, feed, team};

type Reply = Response<BoxBody<Bytes, Infallible>>;

const MAX_BODY: usize = 1024;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("page/", $name)))),*] };
}

/// The page's static files. They hold no data, and are served without the token because only the page's script can send
/// it.
const PAGE: &[(&str, &str)] = embedded![
    "index.html",
    "style.css",
    "icon.svg",
    "actions.js",
    "api.js",
    "changes.js",
    "decisions.js",
    "diff.js",
    "dom.js",
    "list.js",
    "main.js",
    "outcomes.js",
    "place.js",
    "processes.js",
    "questions.js",
    "sessions.js",
    "tabs.js",
    "team.js",
    "timeline.js"
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Given {
    id: String,
    choice: Choice,
}

fn reply(status: StatusCode, kind: &'static str, body: BoxBody<Bytes, Infallible>) -> Reply {
    let mut reply: Reply = Response::new(body);
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    for (name, value) in HEADERS {
        reply.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    reply
}

fn data(status: StatusCode, value: &Value) -> Reply {
    reply(status, "application/json", Full::from(value.to_string()).boxed())
}

fn refusal(status: StatusCode, why: &str) -> Reply {
    data(status, &json!({"error": text::escape(why.as_bytes())}))
}

pub fn other_user() -> Reply {
    refusal(StatusCode::FORBIDDEN, "only the programs of the user who started the monitor can connect to it")
}

fn asset(name: &str) -> Option<Reply> {
    let (name, content) = PAGE.iter().find(|(known, _)| *known == name)?;
    let kind: &str = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(reply(StatusCode::OK, kind, Full::from(*content).boxed()))
}

pub async fn respond(shared: Arc<Shared>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    if !shared.auth.is_own_site(&head.headers, head.method != Method::GET) {
        return refusal(
            StatusCode::FORBIDDEN,
            "this request is not from the monitor's own page; a forwarded port needs the same number at both ends",
        );
    }
    let path: &str = head.uri.path().strip_prefix('/').unwrap_or_default();
    if let Some(asset) = asset(if path.is_empty() { "index.html" } else { path }).filter(|_| head.method == Method::GET)
    {
        return asset;
    }
    if !shared.auth.has_token(&head.headers) {
        return refusal(StatusCode::UNAUTHORIZED, "the token is missing or wrong");
    }
    let words: Vec<String> = path.split('/').map(str::to_owned).collect();
    match (head.method, &words.iter().map(String::as_str).collect::<Vec<&str>>()[..], &shared.sessions.collector) {
        (Method::GET, ["api", "stream", session @ ..], _) if session.len() <= 1 => {
            let (sender, body) = Channel::<Bytes>::new(2);
            tokio::spawn(feed::run(shared.clone(), session.first().map(|key| key.to_string()), sender));
            reply(StatusCode::OK, "text/event-stream", body.boxed())
        }
        (Method::POST, ["api", "team"], Some(dir)) => {
            let (shared, dir) = (shared.clone(), dir.clone());
            with_body(body, move |report| team::report(&shared.places, &dir, &report)).await
        }
        (_, _, Some(_)) => refusal(StatusCode::FORBIDDEN, "this monitor only reads a collector's directory"),
        (Method::GET, ["api", "changes", _, ..], None) => {
            let query: Option<String> = head.uri.query().map(str::to_owned);
            blocking(move || show_changes(&shared, &words[2], &words[3..], query.as_deref())).await
        }
        (Method::GET, ["api", "answer", _], None) => {
            blocking(move || Ok(json!({"answer": pending::outcome(&shared.places, &words[2])}))).await
        }
        (Method::POST, ["api", "answer"], None) => {
            let answer = move |Given { id, choice }| {
                pending::answer(&shared.places, &id, Answer::local(choice, "browser")).map(|_| json!({}))
            };
            with_body(body, answer).await
        }
        (Method::POST, ["api", "act"], None) => with_body(body, move |asked| actions::perform(&shared, &asked)).await,
        _ => refusal(StatusCode::NOT_FOUND, "there is no such page"),
    }
}

/// Serves `changes/SESSION` and `changes/SESSION/PLACE/KEY`. Both take `?checkpoint=NUMBER`.
fn show_changes(shared: &Shared, id: &str, file: &[String], query: Option<&str>) -> anyhow::Result<Value> {
    let session: SessionDir = SessionDir::named(&shared.places, id)?;
    let number = |query: &str| query.strip_prefix("checkpoint=").and_then(|digits| digits.parse::<u32>().ok());
    let from: Option<u32> = query.map(|query| number(query).context("this is no checkpoint")).transpose()?;
    let wanted: Wanted = match file {
        [] => return changes::list(&shared.places, &session, from),
        [place, key] => serde_json::from_value(json!({"place": place, "key": key}))?,
        _ => anyhow::bail!("the session has no such change"),
    };
    Ok(json!(Change::find(&shared.places, &session, &wanted, from)?.diff(shared, &session)?))
}

async fn with_body<T: DeserializeOwned + Send + 'static>(
    body: Incoming,
    work: impl FnOnce(T) -> anyhow::Result<Value> + Send + 'static,
) -> Reply {
    let bytes: Bytes = match tokio::time::timeout(PATIENCE, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(collected)) => collected.to_bytes(),
        Ok(Err(_)) => return refusal(StatusCode::PAYLOAD_TOO_LARGE, "the request is too long, or was cut off"),
        Err(_) => return refusal(StatusCode::REQUEST_TIMEOUT, "the request did not arrive"),
    };
    match serde_json::from_slice::<T>(&bytes) {
        Ok(given) => blocking(move || work(given)).await,
        Err(error) => refusal(StatusCode::BAD_REQUEST, &format!("cannot read the request: {error}")),
    }
}

async fn blocking(work: impl FnOnce() -> anyhow::Result<Value> + Send + 'static) -> Reply {
    match tokio::task::spawn_blocking(work).await {
        Ok(Ok(value)) => data(StatusCode::OK, &value),
        Ok(Err(error)) => refusal(StatusCode::CONFLICT, &format!("{error:#}")),
        Err(_) => refusal(StatusCode::INTERNAL_SERVER_ERROR, "the monitor failed"),
    }
}
