//! Judges a destination, resolves it once, and connects to it. A refused name is never resolved.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper_util::client::proxy::matcher::Intercept;
use nix::errno::Errno;
use tokio::net::TcpStream;

use super::{Stream, upstream};
use crate::approval::{Consulted, Waiter};
use crate::policy::hosts::{self, Destination, Host};
use crate::policy::{self, Action, Verdict};
use crate::session::Session;
use crate::session::tasks::Caller;

/// How long an address is tried while the name has another.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

const ANSWER_TICK: Duration = Duration::from_millis(25);

/// A process of the session, on whose behalf the supervisor connects.
#[derive(Clone)]
pub struct Client {
    pub session: Arc<Session>,
    pub caller: Caller,
    /// What the trail shows as the call.
    pub call: &'static str,
}

/// What the client is told in place of the host's answer.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub errno: Errno,
    pub message: String,
    pub rule: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, errno: Errno::EHOSTUNREACH, message, rule: None }
    }

    pub fn unreachable(what: &impl std::fmt::Display, error: &io::Error) -> Self {
        let errno = error.raw_os_error().map_or(Errno::EHOSTUNREACH, Errno::from_raw);
        Self { errno, ..Self::new(StatusCode::BAD_GATEWAY, format!("cannot reach {what}: {error}")) }
    }
}

pub struct Link {
    pub stream: Box<dyn Stream>,
    /// Set if the stream ends at the user's own proxy, which takes whole URLs.
    pub via: Option<Intercept>,
}

impl Client {
    /// The action is made on demand, since an [`Action`] cannot be kept across an `await`.
    pub async fn enforce<'a>(&self, action: impl Fn() -> Action<'a>, verdict: &Verdict<'_>) -> Result<(), Failure> {
        let mut passes: Vec<Waiter> = Vec::new();
        let answer = loop {
            let consulted = self.session.consult(&self.caller, (&action(), verdict), &passes, || None);
            passes = match consulted {
                Consulted::Settled(answer) => break answer,
                Consulted::Wait(waiter) => vec![waiter],
            };
            while passes[0].settled(Duration::ZERO).is_none() {
                tokio::time::sleep(ANSWER_TICK).await;
            }
        };
        self.session.enforce(&self.caller, self.call, &action(), verdict, answer.as_ref()).map_err(|errno| {
            let action = action();
            if errno != Errno::EACCES {
                let message = "the audit trail cannot be written".to_owned();
                return Failure { errno, ..Failure::new(StatusCode::SERVICE_UNAVAILABLE, message) };
            }
            let (rule, remedy) = (verdict.rule, verdict.rule.remedy(action.flag()));
            let denial = answer.map(|answer| format!(", and {}", answer.denial())).unwrap_or_default();
            let message = format!(
                "{} is refused by rule {}: {}{denial}. To permit: {remedy}",
                action.target(),
                rule.id,
                verdict.reason()
            );
            Failure { status: StatusCode::FORBIDDEN, errno, message, rule: Some(rule.id.to_string()) }
        })
    }

    fn connecting<'a>(&'a self, destination: &'a Destination) -> Action<'a> {
        Action::Connect { destination, programs: &self.caller.image.names }
    }

    /// Returns the destination that was allowed.
    pub async fn permit(&self, destination: &Destination) -> Result<Destination, Failure> {
        let mut destination = destination.clone();
        let mut verdict = policy::decide(&self.session.policy, &self.connecting(&destination));
        if !self.caller.image.in_command {
            verdict = self.session.policy.network.hush(verdict, &destination);
        }
        if hosts::lacks_grant(verdict.rule) && destination.host == Host::Name("localhost".to_owned()) {
            destination.host = Host::Address(Ipv4Addr::LOCALHOST.into());
        }
        if let Host::Address(address) = destination.host {
            let amended = self.session.network.listeners.amend(verdict, SocketAddr::new(address, destination.port));
            verdict = amended.map_err(|errno| Failure::unreachable(&destination, &errno.into()))?;
        }
        self.enforce(|| self.connecting(&destination), &verdict).await?;
        Ok(destination)
    }

    /// For a destination that is allowed. Whoever controls a name could point it at this machine or its network.
    pub async fn resolve(&self, destination: &Destination) -> Result<Vec<SocketAddr>, Failure> {
        let name = match &destination.host {
            Host::Address(address) => return Ok(vec![SocketAddr::new(*address, destination.port)]),
            Host::Name(name) => name.as_str(),
        };
        let unreachable = |error: io::Error| Failure::unreachable(destination, &error);
        let (mut allowed, mut refused) = (Vec::new(), None);
        for mut address in tokio::net::lookup_host((name, destination.port)).await.map_err(unreachable)? {
            address.set_ip(hosts::normalise(address.ip()));
            let verdict = self.session.policy.network.decide_resolved(address, &self.caller.image.names);
            match self.session.network.listeners.amend(verdict, address) {
                Ok(verdict) if verdict.allows() => allowed.push(address),
                Ok(verdict) => refused = refused.or(Some((address, verdict))),
                Err(_) => {}
            }
        }
        if let Some((address, verdict)) = refused.filter(|_| allowed.is_empty()) {
            let verdict = Verdict::about(verdict.rule, format!("{name} has this address"));
            let resolved = Destination::from(address);
            self.enforce(|| self.connecting(&resolved), &verdict).await?;
            allowed.push(address);
        }
        if allowed.is_empty() { Err(unreachable(Errno::ECONNREFUSED.into())) } else { Ok(allowed) }
    }

    /// Connects to a destination that is allowed, through the user's own proxy if that applies.
    pub async fn open(&self, destination: &Destination, is_plain_http: bool) -> Result<Link, Failure> {
        match self.session.network.upstream.to(destination, is_plain_http) {
            Some(proxy) => upstream::connect(proxy, destination, is_plain_http).await,
            None => connect(destination.clone(), self.resolve(destination).await?).await,
        }
    }
}

pub async fn connect(destination: Destination, addresses: Vec<SocketAddr>) -> Result<Link, Failure> {
    let mut failure = io::Error::other("it has no address");
    for (index, address) in addresses.iter().enumerate() {
        let patience = if index + 1 < addresses.len() { CONNECT_TIMEOUT } else { Duration::MAX };
        match tokio::time::timeout(patience, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                let _ = stream.set_nodelay(true);
                return Ok(Link { stream: Box::new(stream), via: None });
            }
            Ok(Err(error)) => failure = error,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(Failure::unreachable(&destination, &failure))
}
