//! `supervise monitor`: a web page on loopback that shows the sessions and their questions, and acts on them.

mod actions;
mod auth;
mod changes;
mod diff;
mod feed;
mod routes;
mod sessions;
mod team;
mod trail;

use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use auth::RequestAuth;
use base::secrets::Scanner;
use base::state::Places;
use base::{paths, sha256, text};
use enforce::listeners::close_to_sessions;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use net::next_connection;
use parking_lot::Mutex;
use sessions::Sessions;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD: usize = 32 << 10;
/// How long a request's headers may take to arrive. Its body gets the same time again.
const PATIENCE: Duration = Duration::from_secs(10);

struct Shared {
    places: Places,
    auth: RequestAuth,
    scanner: Scanner,
    sessions: Sessions,
    /// Held while an action is previewed or carried out.
    acting: Mutex<()>,
}

/// Returns the id by which the page names a file or a trail.
fn key(path: &Path) -> String {
    sha256::digest(paths::bytes(path))[..32].to_owned()
}

pub struct Server {
    listener: TcpListener,
    shared: Arc<Shared>,
}

impl Server {
    /// With `collector`, it shows the trails in that directory, and can change nothing.
    pub fn bind(places: &Places, port: u16, collector: Option<&Path>) -> anyhow::Result<Self> {
        let sessions: Sessions = Sessions::new(places, collector)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("cannot listen on 127.0.0.1:{port}; leave out --port to take a free one"))?;
        close_to_sessions(places, &listener).context("cannot close the monitor's port to sessions")?;
        let mut scanner = Scanner::default();
        std::env::vars_os()
            .for_each(|(name, value)| scanner.consider(&name.to_string_lossy(), value.as_bytes(), false));
        text::redact_with(&scanner);
        let auth = RequestAuth::new(listener.local_addr()?.port())?;
        let shared = Shared { places: places.clone(), auth, scanner, sessions, acting: Mutex::default() };
        Ok(Self { listener, shared: Arc::new(shared) })
    }

    pub fn url(&self) -> String {
        self.shared.auth.url()
    }

    /// Serves until the process is ended.
    pub fn run(self) -> anyhow::Result<()> {
        self.listener.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.accept())
    }

    async fn accept(self) -> anyhow::Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = room.clone().acquire_owned().await?;
            let (stream, client) = next_connection(&listener).await;
            let shared: Arc<Shared> = self.shared.clone();
            let is_own_user: bool = shared.auth.is_own_user(client);
            let service = service_fn(move |request| {
                let responding = routes::respond(shared.clone(), request);
                async move { Ok::<_, Infallible>(if is_own_user { responding.await } else { routes::other_user() }) }
            });
            let mut server = hyper::server::conn::http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD);
            let serving = server.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { drop((serving.await, place)) });
        }
    }
}
