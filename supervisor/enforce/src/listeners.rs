//! Determines whether the server on a loopback port belongs to the session, to the supervisor, or to someone else.

mod table;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use base::files;
use base::logging::LogError;
use base::state::Places;
use nix::errno::Errno;
use parking_lot::Mutex;
use policy::files::SELF_PROTECTION;
use policy::{Rule, Verdict, hosts};
use rustc_hash::FxHashSet;
pub use table::user_of;

pub static OWN_SERVER: Rule = Rule::allow("own-server", "the session itself listens there");

pub struct Listeners {
    /// The inodes of the sockets that the session has listened on.
    own: Mutex<FxHashSet<u64>>,
    /// The ports on which it has listened at any time.
    ports: Mutex<FxHashSet<u16>>,
    marks: PathBuf,
}

fn marks(places: &Places) -> PathBuf {
    places.state.join("listeners")
}

/// Marks a loopback listener as forbidden to all of this user's sessions, whatever they are granted.
///
/// The mark is a symlink, because Landlock does not restrict `readlink`. Its target is the socket's inode number, so a
/// stale mark does not block a later listener on the same port.
pub fn close_to_sessions(places: &Places, listener: &TcpListener) -> std::io::Result<()> {
    let mark = marks(places).join(listener.local_addr()?.port().to_string());
    files::private_directory(&marks(places))?;
    std::fs::remove_file(&mark).log_error();
    std::os::unix::fs::symlink(sys::fs::stat(listener)?.id.inode.to_string(), mark)
}

impl Listeners {
    pub fn new(places: &Places) -> Self {
        Self { own: Mutex::default(), ports: Mutex::default(), marks: marks(places) }
    }

    pub fn add(&self, inode: u64) {
        self.own.lock().insert(inode);
    }

    pub fn add_port(&self, port: u16) {
        self.ports.lock().insert(port);
    }

    /// Whether a connection to this local port could have reached the session itself, so that no secret may go there.
    pub fn may_be_own(&self, port: u16) -> bool {
        self.ports.lock().contains(&port)
    }

    pub fn has(&self, inode: u64) -> bool {
        self.own.lock().contains(&inode)
    }

    /// Adjusts the verdict on a connection to loopback. The session's own servers need no grant, and a listener marked
    /// by [`close_to_sessions`] is refused despite any grant.
    pub fn amend<'p>(&self, verdict: Verdict<'p>, address: SocketAddr) -> nix::Result<Verdict<'p>> {
        let address = SocketAddr::new(hosts::normalise(address.ip()), address.port());
        let mark =
            || std::fs::read_link(self.marks.join(address.port().to_string())).ok()?.to_str()?.parse::<u64>().ok();
        let marked = address.ip().is_loopback().then(mark).flatten();
        if !address.ip().is_loopback() || !hosts::lacks_grant(verdict.rule) && marked.is_none() {
            return Ok(verdict);
        }
        match listeners_at(address).map_err(|_| Errno::EIO)? {
            listening if marked.is_some_and(|inode| listening.contains(&inode)) => Ok((&SELF_PROTECTION).into()),
            _ if !hosts::lacks_grant(verdict.rule) => Ok(verdict),
            // A program that polls until its own server is up expects `ECONNREFUSED`.
            listening if listening.is_empty() => Err(Errno::ECONNREFUSED),
            listening if listening.iter().all(|&inode| self.has(inode)) => Ok((&OWN_SERVER).into()),
            _ => Ok(verdict),
        }
    }
}

/// The inodes of the sockets that could accept a connection to `address`.
fn listeners_at(address: SocketAddr) -> std::io::Result<Vec<u64>> {
    let accepts = |local: &SocketAddr| {
        local.port() == address.port() && (local.ip().is_unspecified() || local.ip() == address.ip())
    };
    let listening = table::listening(address.is_ipv4())?.into_iter();
    Ok(listening.filter(|(local, _)| accepts(local)).map(|(_, inode)| inode).collect())
}
