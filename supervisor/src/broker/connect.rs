//! `connect`. The broker connects with its own copy of the address, since another thread can rewrite the caller's.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use nix::errno::Errno;

use super::call::Call;
use super::resolve::Node;
use super::sockets::{file_name, split_address, unix_address};
use super::tcp::Connecting;
use super::{Broker, DONE, Outcome, Reply};
use crate::net::Purpose;
use crate::net::listeners::OWN_SERVER;
use crate::paths;
use crate::policy::hosts::{self, Host};
use crate::policy::{self, Action};
use crate::sys::{fs, socket};

impl Broker {
    pub(super) fn connect(&mut self, call: &Call<'_>, socket: OwnedFd, inode: u64, mut address: Vec<u8>) -> Outcome {
        let is_datagram = socket::kind(&socket)? == libc::SOCK_DGRAM;
        let connecting = Connecting::new(call, socket, inode, self.sockets.copies.clone().filter(|_| !is_datagram))?;
        let mut target: Option<Node> = None;
        match split_address(&address)? {
            (libc::AF_UNSPEC | libc::AF_NETLINK, _) => {}
            (libc::AF_INET | libc::AF_INET6, _) => {
                let (network, literal) = (&call.session.network, normalise_in_place(&mut address)?);
                let destination = network.names.destination(literal);
                let is_name = matches!(destination.host, Host::Name(_));
                if is_name || !is_datagram && network.relays(&destination) {
                    return Ok(Reply::Later(Box::new(move || connecting.reach_host(destination).map(|()| DONE))));
                }
                // With UDP allowed, a send could name this address unjudged.
                if is_datagram {
                    return Ok(socket::connect(&connecting.socket, &address).map(|()| DONE)?);
                }
                if literal == network.proxy {
                    return connecting.when_possible(|connecting| connecting.reach_supervisor("proxy", Purpose::Proxy));
                }
                if network.names.is_server(literal) {
                    return connecting
                        .when_possible(|connecting| connecting.reach_supervisor("resolve", Purpose::Names));
                }
                let action = Action::Connect { destination: &destination, programs: &call.caller.image.names };
                call.enforce(
                    &action,
                    &network.listeners.amend(policy::decide(&call.session.policy, &action), literal)?,
                )?;
            }
            (libc::AF_UNIX, name) => match file_name(name) {
                Some(name) => {
                    address = unix_address(&fs::handle_path(&target.insert(self.judge_socket_file(call, name)?).handle))
                }
                None => {
                    let name = name.get(1..).ok_or(Errno::EINVAL)?;
                    self.judge_abstract_name(call, socket::kind(&connecting.socket)?, name)?;
                }
            },
            _ => return Err(Errno::EAFNOSUPPORT.into()),
        }
        connecting.when_possible(move |connecting| {
            let _open_until_connected = target;
            connecting.reach_address(&address)
        })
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
        call.enforce(&action, &verdict)?;
        Ok(node)
    }

    fn judge_abstract_name(&self, call: &Call<'_>, kind: i32, name: &[u8]) -> Outcome<()> {
        let shown = paths::owned([b"@", name].concat());
        let action = Action::Socket(&shown);
        let is_own =
            self.sockets.abstract_names.get(&(kind, name.to_vec())).is_some_and(|&inode| is_open_unix_socket(inode));
        let verdict = if is_own { (&OWN_SERVER).into() } else { policy::decide(&call.session.policy, &action) };
        call.enforce(&action, &verdict)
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

/// An abstract name is free for anyone once its socket is closed.
fn is_open_unix_socket(inode: u64) -> bool {
    let (table, inode) = (std::fs::read("/proc/net/unix").unwrap_or_default(), inode.to_string());
    String::from_utf8_lossy(&table).lines().any(|line| line.split_whitespace().nth(6) == Some(&inode))
}
