//! A forge's API: adds the user's token to the requests that the forge's profile allows.

use bstr::ByteSlice;
use hyper::body::Incoming;
use hyper::header::{
    AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING, USER_AGENT,
};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};
use policy::Verdict;
use policy::identity::forge::{ALLOWED, Forge, Graphql, REFUSED};
use policy::identity::remote::{Remote, Transport};
use serde_json::{Value, json};

use super::graphql;
use super::outside::{Login, failure};
use crate::bodies::{self, Body, whole};
use crate::dial::{Client, Failure, Permitted};
use crate::forward::Exchange;
use crate::senders::{Outgoing, Problem};

const MAX_QUERY: usize = 1 << 20;
/// A forge sends a file of up to 100 MB inside JSON, in base64.
const MAX_ANSWER: usize = 160 << 20;

/// The token that the user's own client would use: from a variable, from its command, or from git's helper.
async fn login(client: &Client, forge: &Forge) -> Result<Login, Failure> {
    let identity = &client.network.identity;
    let mut logins = identity.logins.lock().await;
    if let Some(known) = logins.get(&forge.api.to_string()) {
        return Ok(known.clone());
    }
    let is_token = |token: &String| !token.trim().is_empty();
    let mut token: Option<String> = forge.variables.iter().filter_map(|name| std::env::var(name).ok()).find(is_token);
    if token.is_none() && !forge.token_command.is_empty() {
        identity.outside.require_trusted(&client.session.policy.files, &forge.token_command.join(" "))?;
        let words: Vec<&str> = forge.token_command.iter().map(String::as_str).collect();
        token = Some(identity.outside.run("exec", &words, b"").await?.0).filter(is_token);
    }
    let is_there =
        |remote: &&Remote| remote.transport == Transport::Https && forge.hosts.contains(&remote.destination.host);
    if let (None, Some(remote)) = (&token, client.session.policy.identity.remotes.iter().find(is_there)) {
        token = identity
            .outside
            .login(&client.session.policy.files, remote)
            .await?
            .and_then(|login| String::from_utf8(login.token).ok());
    }
    let missing = || failure(format!("you have no token for {}; log in outside the session", forge.api));
    let login: Login =
        token.and_then(|token| Login::new(format!("Bearer {}", token.trim()).as_bytes())).ok_or_else(missing)?;
    Ok(logins.entry(forge.api.to_string()).or_insert(login).clone())
}

struct Visit<'a> {
    exchange: &'a Exchange<'a>,
    permitted: Permitted,
    login: Login,
}

impl Visit<'_> {
    async fn send(&self, mut head: Parts, body: Body) -> Result<Response<Body>, Problem> {
        head.headers.insert(AUTHORIZATION, self.login.header.clone());
        let to = Outgoing { site: &self.exchange.site, permitted: &self.permitted, has_secret: true };
        self.exchange.send(to, head, body, self.login.echoes.clone()).await
    }

    /// The repository that the forge says the object `id` belongs to.
    async fn owner_of(&self, api: &Graphql, id: &str) -> Option<String> {
        let request = Request::post(&api.path).header(CONTENT_TYPE, "application/json").header(USER_AGENT, "supervise");
        let query: String = json!({"query": api.owner_query, "variables": {"id": id}}).to_string();
        let answer: Response<Body> = self.send(request.body(()).ok()?.into_parts().0, whole(query)).await.ok()?;
        let answer: Value = serde_json::from_slice(&bodies::collect(answer.into_body(), MAX_QUERY).await.ok()?).ok()?;
        let innermost = std::iter::successors(answer.get("data"), |value| value.as_object()?.values().next()).last()?;
        innermost.as_str().map(str::to_lowercase)
    }
}

/// Overwrites the strings that these members have anywhere in a JSON answer. Its length stays the same.
async fn without_members(answer: Response<Body>, members: &[String]) -> Result<Response<Body>, Problem> {
    if members.is_empty() || !answer.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().contains_str("json")) {
        return Ok(answer);
    }
    let (head, body) = answer.into_parts();
    let mut text: Vec<u8> = bodies::collect(body, MAX_ANSWER).await?;
    for name in members.iter().map(|member| format!("\"{member}\"")) {
        for end in text.find_iter(&name).map(|at| at + name.len()).collect::<Vec<usize>>() {
            let value = text[end..].trim_ascii_start().strip_prefix(b":").map(<[u8]>::trim_ascii_start);
            if let Some(rest) = value.and_then(|value| value.strip_prefix(b"\"")).map(<[u8]>::len) {
                let start: usize = text.len() - rest;
                text[start..].iter_mut().take_while(|byte| **byte != b'"').for_each(|byte| *byte = b'*');
            }
        }
    }
    Ok(Response::from_parts(head, whole(text)))
}

pub async fn run(
    exchange: &Exchange<'_>,
    forge: &Forge,
    mut head: Parts,
    body: Incoming,
) -> Result<Response<Body>, Problem> {
    let client: &Client = exchange.client;
    let api: Option<&Graphql> =
        forge.graphql.as_ref().filter(|api| head.method == Method::POST && head.uri == *api.path);
    let is_listed: bool = api.is_some() || forge.allows(head.method.as_str(), head.uri.path());
    let mut default: Verdict<'static> = if is_listed { &ALLOWED } else { &REFUSED }.into();
    let is_refused: bool = std::ptr::eq(exchange.decide(&head, true, &default).rule, &REFUSED);
    // Anyone may read a public repository. And what an agent asks in the background is not worth a question.
    let is_public: bool = is_refused && head.method == Method::GET && client.is_granted(&forge.api);
    let is_probe = || client.session.policy.network.background.iter().any(|host| host.matches(&forge.api));
    if is_public || !client.is_agreed() && !client.caller.image.in_command && is_probe() {
        head.headers.remove(AUTHORIZATION);
        return exchange.ordinary(head, body).await;
    }
    if is_refused {
        exchange.admit(&mut head, true, default.clone()).await?;
    }
    let visit =
        Visit { exchange, permitted: client.permit_as_user(&forge.api).await?, login: login(client, forge).await? };
    let Some(api) = api else {
        exchange.admit(&mut head, true, default).await?;
        return without_members(visit.send(head, bodies::streamed(body)).await?, &forge.secret_members).await;
    };
    let asked: Vec<u8> = bodies::collect(bodies::streamed(body), MAX_QUERY).await?;
    let asked: Value = serde_json::from_slice(&asked).map_err(|_| Failure::bad_request("the query is not JSON"))?;
    match graphql::check(api, &forge.repositories, &asked) {
        Err(why) => default = Verdict::about(&REFUSED, why),
        Ok(objects) => {
            for id in objects {
                if !visit.owner_of(api, &id).await.is_some_and(|owner| forge.repositories.contains(&owner)) {
                    default = Verdict::about(&REFUSED, format!("{id} is not known to belong to this repository"));
                }
            }
        }
    }
    exchange.admit(&mut head, true, default).await?;
    // The forge gets exactly what was judged, also if the JSON had a key twice.
    [CONTENT_LENGTH, TRANSFER_ENCODING, CONTENT_ENCODING].iter().for_each(|name| drop(head.headers.remove(name)));
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let judged: Value =
        json!({"query": asked["query"], "variables": asked["variables"], "operationName": asked["operationName"]});
    visit.send(head, whole(judged.to_string())).await
}
