//! Connects the caller's own socket: to an address, to the supervisor, or to a host that it knows by a stand-in.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::sockopt::SocketError;
use nix::sys::socket::{SockaddrStorage, bind, connect, getsockname, getsockopt};

use super::call::Call;
use super::copies::Copies;
use super::{DONE, Outcome, Reply};
use crate::net::dial::{self, Client, Failure};
use crate::net::{Purpose, Task};
use crate::policy::hosts::{self, Destination};
use crate::proc::Status;
use crate::sys::notify::{Listener, Notification};
use crate::sys::socket;

/// How long a caller that asked not to block is held all the same, to learn whether an address refuses it.
const GLANCE: u8 = 250;

pub struct Connecting {
    pub socket: OwnedFd,
    inode: u64,
    copies: Option<Arc<Copies>>,
    blocks: bool,
    client: Client,
    note: Notification,
    listener: Arc<Listener>,
}

impl Connecting {
    pub fn new(call: &Call<'_>, socket: OwnedFd, inode: u64, copies: Option<Arc<Copies>>) -> nix::Result<Self> {
        let blocks = fcntl(&socket, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0;
        let client = Client { session: call.session.clone(), caller: call.caller.clone(), call: call.name };
        Ok(Self { socket, inode, copies, blocks, client, note: *call.note, listener: call.listener.clone() })
    }

    /// At once, unless the socket blocks.
    pub fn when_possible(self, connect: impl FnOnce(Self) -> nix::Result<()> + Send + 'static) -> Outcome {
        match self.blocks {
            true => Ok(Reply::Later(Box::new(move || connect(self).map(|()| DONE)))),
            false => Ok(connect(self).map(|()| DONE)?),
        }
    }

    fn settle(self, result: nix::Result<()>) -> nix::Result<()> {
        match (&self.copies, result) {
            (Some(copies), Ok(())) => copies.release(self.inode),
            (Some(copies), _) => copies.release_once_connected(self.inode),
            (None, _) => {}
        }
        result
    }

    pub fn reach_address(self, address: &[u8]) -> nix::Result<()> {
        let result = socket::connect(&self.socket, address);
        self.settle(result)
    }

    /// `address` as a socket of this family writes it.
    fn spell(&self, mut address: SocketAddr) -> nix::Result<SockaddrStorage> {
        if let (libc::AF_INET6, IpAddr::V4(v4)) = (socket::domain(&self.socket)?, address.ip()) {
            address.set_ip(v4.to_ipv6_mapped().into());
        }
        Ok(address.into())
    }

    fn connect(&self, address: SocketAddr) -> nix::Result<()> {
        connect(self.socket.as_raw_fd(), &self.spell(address)?)
    }

    /// The address that the supervisor's listener will see this socket come from.
    fn source(&self) -> nix::Result<SocketAddr> {
        let bound = || socket::ip_address(&getsockname(self.socket.as_raw_fd())?).ok_or(Errno::EAFNOSUPPORT);
        if bound()?.port() == 0 {
            bind(self.socket.as_raw_fd(), &self.spell((Ipv4Addr::LOCALHOST, 0).into())?)?;
        }
        bound().map(|source| SocketAddr::new(hosts::normalise(source.ip()), source.port()))
    }

    pub fn reach_supervisor(self, call: &'static str, purpose: Purpose) -> nix::Result<()> {
        let (session, source) = (self.client.session.clone(), self.source()?);
        // Programs call `connect` again to learn how the first call went.
        let is_first = socket::under_way(&self.socket).is_none();
        if is_first {
            session.network.expect(source, Client { call, ..self.client.clone() }, purpose);
        }
        let result = self.connect(session.network.proxy);
        if is_first && !matches!(result, Ok(()) | Err(Errno::EINPROGRESS | Errno::EINTR)) {
            session.network.forget(source);
        }
        self.settle(result)
    }

    /// It waits for the name to resolve, so call it off the broker's thread.
    pub fn reach_host(mut self, destination: Destination) -> nix::Result<()> {
        if let Some(errno) = socket::under_way(&self.socket) {
            return Err(errno);
        }
        let (session, client, asked) = (self.client.session.clone(), self.client.clone(), destination.clone());
        let resolve = async move { client.resolve(&client.permit(&asked).await?).await };
        let mut addresses = session.network.wait_for(resolve)?.map_err(|failure: Failure| failure.errno)?;
        if session.network.relays(&destination) && socket::kind(&self.socket)? == libc::SOCK_STREAM {
            return self.relay(destination, addresses);
        }
        if socket::domain(&self.socket)? == libc::AF_INET {
            match addresses.iter().any(SocketAddr::is_ipv4) {
                true => addresses.retain(SocketAddr::is_ipv4),
                false => self.become_ipv6()?,
            }
        }
        let last = addresses.pop().ok_or(Errno::EHOSTUNREACH)?;
        let mut attempts = addresses.into_iter().filter_map(|address| self.attempt(address));
        let result = attempts.next().unwrap_or_else(|| self.connect(last));
        self.settle(result)
    }

    /// `None` if the next address is to be tried, as the client would have done had it known them all.
    fn attempt(&self, address: SocketAddr) -> Option<nix::Result<()>> {
        let has_failed = || {
            let mut waits = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
            poll(&mut waits, GLANCE) == Ok(1) && getsockopt(&self.socket, SocketError) != Ok(0)
        };
        match self.connect(address) {
            Err(Errno::EINPROGRESS) if !has_failed() => Some(Err(Errno::EINPROGRESS)),
            result @ (Ok(()) | Err(Errno::EINTR)) => Some(result),
            Err(_) => {
                let _ = socket::connect(&self.socket, &(libc::AF_UNSPEC as u16).to_ne_bytes());
                None
            }
        }
    }

    /// A stand-in is an IPv4 address, so for a host that has none the caller's socket is swapped.
    fn become_ipv6(&mut self) -> nix::Result<()> {
        let (tid, fd) = (self.note.tid, self.note.args[0] as i32);
        let flags = Status::of_descriptor(tid, fd).and_then(|info| info.number("flags", 8));
        let cloexec = flags.ok_or(Errno::EBADF)? as i32 & libc::O_CLOEXEC != 0;
        let kind = socket::kind(&self.socket)? | if self.blocks { 0 } else { libc::SOCK_NONBLOCK };
        self.socket = socket::create(libc::AF_INET6, kind, 0)?;
        self.copies.take().into_iter().for_each(|copies| copies.release(self.inode));
        let _answering = self.client.session.answering.lock();
        self.listener.replace(self.note.id, self.socket.as_fd(), fd, cloexec)
    }

    /// Connects to the host first, so that the caller hears of a refusal as it would natively.
    fn relay(self, destination: Destination, addresses: Vec<SocketAddr>) -> nix::Result<()> {
        let patience = if self.blocks { Duration::MAX } else { Duration::from_millis(GLANCE.into()) };
        let mut link: Task<_> = Box::pin(dial::connect(destination.clone(), addresses));
        let started = async move {
            match tokio::time::timeout(patience, &mut link).await {
                Ok(result) => result.map(|link| -> Task<_> { Box::pin(std::future::ready(Ok(link))) }),
                Err(_) => Ok(link),
            }
        };
        let link = self.client.session.network.wait_for(started)?.map_err(|failure| failure.errno)?;
        self.reach_supervisor("connect", Purpose::Relay(destination, link))
    }
}
