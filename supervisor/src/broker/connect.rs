//! `connect`. The broker connects with its own copy of the address, since another thread can rewrite the caller's.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{SockaddrStorage, bind, getsockname};

use super::call::Call;
use super::resolve::Node;
use super::sockets::{file_name, split_address, unix_address};
use super::{Broker, DONE, Outcome, Reply};
use crate::paths;
use crate::policy::hosts::{self, Destination};
use crate::policy::{self, Action, Rule};
use crate::sys::{fs, socket};

static OWN_SERVER: Rule = Rule::allow("own-server", "the session itself listens there");

impl Broker {
    pub(super) fn connect(&mut self, call: &Call<'_>, socket: OwnedFd, inode: u64, mut address: Vec<u8>) -> Outcome {
        let mut target: Option<Node> = None;
        match split_address(&address)? {
            (libc::AF_UNSPEC | libc::AF_NETLINK, _) => {}
            (libc::AF_INET | libc::AF_INET6, _) => {
                let destination = normalise_in_place(&mut address)?;
                self.judge_host(call, &socket, destination)?;
            }
            (libc::AF_UNIX, name) => match file_name(name) {
                Some(name) => {
                    address = unix_address(&fs::handle_path(&target.insert(self.judge_socket_file(call, name)?).handle))
                }
                None => self.judge_abstract_name(call, socket::kind(&socket)?, name.get(1..).ok_or(Errno::EINVAL)?)?,
            },
            _ => return Err(Errno::EAFNOSUPPORT.into()),
        }
        let release = self.sockets.release(inode);
        let blocks = fcntl(&socket, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0;
        let connect = move || {
            let _open_until_connected = target;
            let result = socket::connect(&socket, &address);
            // After a failure the caller may try the same socket again.
            if matches!(result, Ok(()) | Err(Errno::EINPROGRESS | Errno::EISCONN)) {
                release();
            }
            result.map(|()| DONE)
        };
        if blocks { Ok(Reply::Later(Box::new(connect))) } else { Ok(connect()?) }
    }

    fn judge_host(&mut self, call: &Call<'_>, socket: &OwnedFd, address: SocketAddr) -> Outcome<()> {
        if address == call.session.proxy {
            call.session.proxy_clients.lock().insert(source_of(socket)?, call.caller.clone());
            return Ok(());
        }
        let destination = Destination::from(address);
        let action = Action::Connect { destination: &destination, programs: &call.caller.image.names };
        let mut verdict = policy::decide(&call.session.policy, &action);
        if hosts::lacks_grant(verdict.rule) && address.ip().is_loopback() {
            let listening = listeners_at(address).map_err(|error| super::errno_of(&error))?;
            // What a program that waits for its own server to come up expects to hear.
            if listening.is_empty() {
                return Err(Errno::ECONNREFUSED.into());
            }
            if listening.iter().all(|inode| self.sockets.listeners.contains(inode)) {
                verdict = (&OWN_SERVER).into();
            }
        }
        Ok(call.session.enforce(&call.caller, call.name, &action, &verdict)?)
    }

    fn judge_socket_file(&self, call: &Call<'_>, name: &[u8]) -> Outcome<Node> {
        let node = self.procfs.lookup(call, libc::AT_FDCWD, name, true)?;
        if node.stat.kind() != libc::S_IFSOCK {
            return Err(Errno::ECONNREFUSED.into());
        }
        let action = Action::Socket(&node.path);
        let verdict = match (self.origins.made(&node.stat), self.origins.owns(&node.stat)) {
            (true, _) => (&OWN_SERVER).into(),
            // The session moved someone else's socket here, perhaps onto a granted name.
            (false, true) => (&hosts::UNKNOWN_SOCKET).into(),
            (false, false) => policy::decide(&call.session.policy, &action),
        };
        call.session.enforce(&call.caller, call.name, &action, &verdict)?;
        Ok(node)
    }

    fn judge_abstract_name(&self, call: &Call<'_>, kind: i32, name: &[u8]) -> Outcome<()> {
        let shown = paths::owned([b"@", name].concat());
        let action = Action::Socket(&shown);
        let is_own =
            self.sockets.abstract_names.get(&(kind, name.to_vec())).is_some_and(|&inode| is_open_unix_socket(inode));
        let verdict = if is_own { (&OWN_SERVER).into() } else { policy::decide(&call.session.policy, &action) };
        Ok(call.session.enforce(&call.caller, call.name, &action, &verdict)?)
    }
}

/// Reads an IP address, and rewrites "any" as loopback: the kernel might take it for another local address.
fn normalise_in_place(address: &mut [u8]) -> nix::Result<SocketAddr> {
    let is_v4 = split_address(address)?.0 == libc::AF_INET;
    let (head, rest) = address.split_at_mut_checked(if is_v4 { 4 } else { 8 }).ok_or(Errno::EINVAL)?;
    let ip = match is_v4 {
        true => IpAddr::from(*rest.first_chunk::<4>().ok_or(Errno::EINVAL)?),
        false => IpAddr::from(*rest.first_chunk::<16>().ok_or(Errno::EINVAL)?),
    };
    let ip = hosts::normalise(ip);
    match ip {
        IpAddr::V4(v4) if is_v4 => rest[..4].copy_from_slice(&v4.octets()),
        IpAddr::V4(v4) => rest[..16].copy_from_slice(&v4.to_ipv6_mapped().octets()),
        IpAddr::V6(v6) => rest[..16].copy_from_slice(&v6.octets()),
    }
    Ok(SocketAddr::new(ip, u16::from_be_bytes([head[2], head[3]])))
}

/// The address that the proxy will see this socket come from.
fn source_of(socket: &OwnedFd) -> nix::Result<SocketAddr> {
    let bound = || -> nix::Result<SocketAddr> {
        let address: SockaddrStorage = getsockname(socket.as_raw_fd())?;
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6))).ok_or(Errno::EAFNOSUPPORT)
    };
    let mut source = bound()?;
    if source.port() == 0 {
        let loopback = if source.is_ipv4() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()
        };
        bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(loopback, 0)))?;
        source = bound()?;
    }
    Ok(SocketAddr::new(hosts::normalise(source.ip()), source.port()))
}

/// The inodes of the sockets that could accept a connection to `address`.
fn listeners_at(address: SocketAddr) -> std::io::Result<Vec<u64>> {
    const LISTENING: &str = "0A";
    let mut inodes = Vec::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().skip(usize::from(address.is_ipv6())) {
        let file = match File::open(table) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && table.ends_with('6') => continue,
            other => other?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let line = line?;
            let fields: Vec<&str> = line.split_whitespace().collect();
            // The kernel lists listeners first.
            if fields.get(3) != Some(&LISTENING) {
                break;
            }
            let (local, inode) = table_row(&fields).ok_or_else(|| std::io::Error::other("a row is not understood"))?;
            if local.port() == address.port() && (local.ip().is_unspecified() || local.ip() == address.ip()) {
                inodes.push(inode);
            }
        }
    }
    Ok(inodes)
}

fn table_row(fields: &[&str]) -> Option<(SocketAddr, u64)> {
    let (ip, port) = fields.get(1)?.split_once(':')?;
    let words = hex::decode(ip).ok()?;
    let bytes: Vec<u8> =
        words.as_chunks::<4>().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
        .ok()?;
    Some((SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?), fields.get(9)?.parse().ok()?))
}

/// An abstract name is free for anyone once its socket is closed.
fn is_open_unix_socket(inode: u64) -> bool {
    let (table, inode) = (std::fs::read("/proc/net/unix").unwrap_or_default(), inode.to_string());
    String::from_utf8_lossy(&table).lines().any(|line| line.split_whitespace().nth(6) == Some(&inode))
}
