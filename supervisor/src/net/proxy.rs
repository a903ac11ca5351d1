//! An HTTP proxy for this session alone. A name is resolved here, once, and only if it is granted.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

use crate::policy::hosts::{Destination, Host};
use crate::policy::{self, Action, Verdict};
use crate::session::Session;
use crate::session::tasks::Caller;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Answer = Response<Either<Incoming, Full<Bytes>>>;
/// What the client is told in place of the host's answer.
type Failure = (StatusCode, String);

/// Serves on a thread of its own, until the process ends.
pub fn start(session: Arc<Session>, listener: std::net::TcpListener) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    std::thread::Builder::new().spawn(move || runtime.block_on(accept(session, listener))).map(drop)
}

async fn accept(session: Arc<Session>, listener: TcpListener) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Some(caller) = session.proxy_clients.lock().remove(&peer) else { continue };
        let _ = stream.set_nodelay(true);
        let client = Arc::new(Client { session: session.clone(), caller });
        let service = service_fn(move |request| client.clone().answer(request));
        let mut server = hyper::server::conn::http1::Builder::new();
        server.preserve_header_case(true).half_close(true);
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service).with_upgrades());
    }
}

struct Client {
    session: Arc<Session>,
    caller: Caller,
}

impl Client {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Answer, Infallible> {
        let result = match *request.method() {
            Method::CONNECT => self.tunnel(request).await,
            _ => self.forward(request).await,
        };
        Ok(result.unwrap_or_else(|(status, message)| {
            let mut answer = Response::new(Either::Right(format!("supervise: {message}\n").into()));
            *answer.status_mut() = status;
            answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
            answer
        }))
    }

    async fn tunnel(&self, request: Request<Incoming>) -> Result<Answer, Failure> {
        let mut upstream = self.connect(request.uri(), 443).await?;
        tokio::spawn(async move {
            if let Ok(upgraded) = hyper::upgrade::on(request).await {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(upgraded), &mut upstream).await;
            }
        });
        Ok(Response::new(Either::Right(Full::default())))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Answer, Failure> {
        let bad = |message: &str| (StatusCode::BAD_REQUEST, message.to_owned());
        let uri = request.uri().clone();
        if uri.scheme_str() != Some("http") {
            return Err(bad("the proxy takes CONNECT, or a whole http:// URL"));
        }
        let upstream = self.connect(&uri, 80).await?;
        // Another `Host` would reach another site on the same server.
        let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok());
        request.headers_mut().insert(HOST, host.ok_or_else(|| bad("the host is no header value"))?);
        request.headers_mut().remove("proxy-connection");
        request.headers_mut().remove("proxy-authorization");
        *request.uri_mut() = uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        let failed = |error: hyper::Error| (StatusCode::BAD_GATEWAY, format!("the host did not answer: {error}"));
        let mut client = hyper::client::conn::http1::Builder::new();
        let handshake = client.preserve_header_case(true).handshake(TokioIo::new(upstream));
        let (mut sender, connection) = handshake.await.map_err(failed)?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await.map_err(failed)?.map(Either::Left))
    }

    async fn connect(&self, uri: &Uri, default_port: u16) -> Result<TcpStream, Failure> {
        let host: Host = uri.host().unwrap_or_default().parse().map_err(|error| (StatusCode::BAD_REQUEST, error))?;
        let destination = Destination { host, port: uri.port_u16().unwrap_or(default_port) };
        let programs = &self.caller.image.names;
        self.enforce(
            &destination,
            &policy::decide(&self.session.policy, &Action::Connect { destination: &destination, programs }),
        )?;
        let unreachable =
            |error: std::io::Error| (StatusCode::BAD_GATEWAY, format!("cannot reach {destination}: {error}"));
        let addresses: Vec<SocketAddr> = match &destination.host {
            Host::Address(address) => vec![SocketAddr::new(*address, destination.port)],
            Host::Name(name) => {
                let found = tokio::net::lookup_host((name.as_str(), destination.port)).await.map_err(unreachable)?;
                self.permitted(found.collect())?
            }
        };
        let mut failure = std::io::Error::other("it has no address");
        for address in addresses {
            match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream).map_err(unreachable),
                Ok(Err(error)) => failure = error,
                Err(elapsed) => failure = elapsed.into(),
            }
        }
        Err(unreachable(failure))
    }

    /// Whoever controls a granted name could point it at this machine or its network.
    fn permitted(&self, addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, Failure> {
        let judge =
            |address: SocketAddr| self.session.policy.network.decide_resolved(address, &self.caller.image.names);
        let (allowed, refused): (Vec<SocketAddr>, Vec<SocketAddr>) =
            addresses.into_iter().partition(|&address| judge(address).allows());
        if let Some(&address) = refused.first().filter(|_| allowed.is_empty()) {
            self.enforce(&address.into(), &judge(address))?;
        }
        Ok(allowed)
    }

    fn enforce(&self, destination: &Destination, verdict: &Verdict<'_>) -> Result<(), Failure> {
        let action = Action::Connect { destination, programs: &self.caller.image.names };
        self.session.enforce(&self.caller, "proxy", &action, verdict).map_err(|_| {
            let (rule, remedy) = (verdict.rule, verdict.rule.remedy(action.flag()));
            match verdict.allows() {
                true => (StatusCode::SERVICE_UNAVAILABLE, "the audit trail cannot be written".to_owned()),
                false => (
                    StatusCode::FORBIDDEN,
                    format!("{destination} is refused by rule {}: {}. To permit: {remedy}", rule.id, rule.reason),
                ),
            }
        })
    }
}
