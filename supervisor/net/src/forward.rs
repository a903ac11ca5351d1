//! Judges one request, sends it to its host with the real secrets, and brings the answer back without them.

use std::sync::atomic::Ordering;

use base::logging::LogError;
use enforce::vault::Secret;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use policy::requests::{self, Request};
use policy::{Action, Verdict};

use super::bodies::{self, Body, whole};
use super::dial::{Client, Failure, Permitted};
use super::echo::Echoes;
use super::senders::{Outgoing, Problem, Senders, Site};
use super::swap::{self, Secrets};
use super::{identity, tunnel};

/// With these, a server takes a request for one with another method or path than the rules have seen.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];
const MAX_REFRESH: usize = 256 << 10;

pub struct Exchange<'a> {
    pub client: &'a Client,
    pub senders: &'a Senders,
    pub site: Site,
    /// It is set if the connection's host has been judged already.
    pub permitted: Option<Permitted>,
}

impl Exchange<'_> {
    pub async fn run(&self, head: Parts, body: Incoming) -> Result<Response<Body>, Problem> {
        match identity::claim(self, &head) {
            Some(claim) => claim.run(self, head, body).await,
            None => self.ordinary(head, body).await,
        }
    }

    /// The verdict of the request rules, which is `default` if none matches.
    pub fn decide(&self, head: &Parts, has_secret: bool, default: &Verdict<'static>) -> Verdict<'_> {
        self.client.session.gate().decide(&Action::Request(&self.request(head, has_secret, default)))
    }

    fn request<'r>(&'r self, head: &'r Parts, has_secret: bool, default: &'r Verdict<'static>) -> Request<'r> {
        let (destination, method, path) = (&self.site.destination, head.method.as_str(), head.uri.path());
        Request { destination, method, path, has_secret, default }
    }

    /// Takes the request through the gate, which records it.
    pub async fn admit(&self, head: &mut Parts, has_secret: bool, default: Verdict<'static>) -> Result<(), Failure> {
        OVERRIDES.iter().for_each(|name| drop(head.headers.remove(*name)));
        let (request, verdict) = (self.request(head, has_secret, &default), self.decide(head, has_secret, &default));
        self.client.admit(|| Action::Request(&request), &verdict).await.map(drop)
    }

    /// A request that does not act as the user.
    pub async fn ordinary(&self, mut head: Parts, body: Incoming) -> Result<Response<Body>, Problem> {
        let (client, destination) = (self.client, &self.site.destination);
        let permitted: Permitted = match &self.permitted {
            Some(permitted) => permitted.clone(),
            None => client.permit(destination).await?,
        };
        let secrets = Secrets(client.session.vault.secrets_for(destination, self.site.is_tls));
        let used: Vec<&Secret> = secrets.used_in(&head.headers);
        let may_refresh: bool = head.method == Method::POST && secrets.can_refresh_at(head.uri.path());
        let has_secret: bool = !used.is_empty() || may_refresh;
        if tunnel::reads_requests(&client.session, destination) {
            let is_write: bool =
                used.iter().any(|it| it.only_reads) && ![Method::GET, Method::HEAD].contains(&head.method);
            let default = if is_write { &requests::WRITE_WITH_TOKEN } else { &requests::GRANTED };
            self.admit(&mut head, has_secret, default.into()).await?;
        }
        client.network.has_added_key.fetch_or(used.iter().any(|it| it.home.is_none()), Ordering::Relaxed);
        let to = Outgoing { site: &self.site, permitted: &permitted, has_secret };
        if may_refresh {
            return self.refresh(to, &secrets, head, body).await;
        }
        // The conversation must reach the model whatever it contains, so a request to its API is not scanned.
        let is_api = || client.network.credentials.iter().any(|it| it.destination == *destination);
        let (body, stopped) = match self.site.is_tls || is_api() {
            true => (bodies::streamed(body), None),
            false => bodies::reviewed(client, destination, &head, body).await?,
        };
        let echoes: Echoes = secrets.swap(&mut head.headers);
        let sent: Result<Response<Body>, Problem> = self.send(to, head, body, echoes).await;
        sent.map_err(|problem| stopped.and_then(|mut stopped| stopped.try_recv().ok()).map_or(problem, Problem::from))
    }

    /// Sends a request that has been judged. `echoes` are the secrets that its answer must not hold.
    pub async fn send(
        &self,
        to: Outgoing<'_>,
        mut head: Parts,
        body: Body,
        echoes: Echoes,
    ) -> Result<Response<Body>, Problem> {
        if !echoes.is_empty() {
            // A secret could not be found in a compressed answer.
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        }
        let inside: Option<OnUpgrade> = head.extensions.remove();
        let mut answer: Response<Incoming> = self.senders.send(self.client, to, head, body).await?;
        if let Some(inside) = inside.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS) {
            let (outside, echoes) = (hyper::upgrade::on(&mut answer), echoes.clone());
            tokio::spawn(async move {
                if let (Ok(inside), Ok(outside)) = (inside.await, outside.await) {
                    echoes.splice(TokioIo::new(inside), TokioIo::new(outside)).await.log_error();
                }
            });
        }
        Ok(echoes.clean(answer)?)
    }

    /// Exchanges an OAuth refresh token, so that the session gets placeholders for the new tokens too.
    async fn refresh(
        &self,
        to: Outgoing<'_>,
        secrets: &Secrets,
        mut head: Parts,
        body: Incoming,
    ) -> Result<Response<Body>, Problem> {
        let asked: Vec<u8> = bodies::collect(bodies::streamed(body), MAX_REFRESH).await?;
        let echoes: Echoes = secrets.swap(&mut head.headers);
        let Some((real, old)) = secrets.swap_refresh(head.uri.path(), &asked) else {
            return self.send(to, head, whole(asked), echoes).await;
        };
        [CONTENT_LENGTH, TRANSFER_ENCODING, ACCEPT_ENCODING].iter().for_each(|name| drop(head.headers.remove(name)));
        // The host may send the same refresh token back, which must get its placeholder and not asterisks.
        let (answered, body) = self.senders.send(self.client, to, head, whole(real)).await?.into_parts();
        let answer: Vec<u8> = bodies::collect(bodies::streamed(body), MAX_REFRESH).await?;
        let unreadable = || Failure::new(StatusCode::BAD_GATEWAY, "the answer to the refresh is not JSON".to_owned());
        let hidden: Option<Vec<u8>> = swap::hide_issued(&answer, old, &self.client.session.vault);
        let mut hidden: Vec<u8> =
            hidden.or((!answered.status.is_success()).then_some(answer)).ok_or_else(unreadable)?;
        Secrets(self.client.session.vault.secrets_for(&self.site.destination, self.site.is_tls))
            .swap(&mut Default::default())
            .for_status(answered.status)
            .overwrite(&mut hidden);
        Ok(bodies::response(answered.status, "application/json", hidden))
    }
}
