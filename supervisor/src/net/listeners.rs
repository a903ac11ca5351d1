//! Whose server it is that listens on a loopback port.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::policy::{Rule, Verdict, hosts};

pub static OWN_SERVER: Rule = Rule::allow("own-server", "the session itself listens there");

/// The inodes of the sockets that the session has listened on.
#[derive(Default)]
pub struct Listeners(Mutex<FxHashSet<u64>>);

impl Listeners {
    pub fn add(&self, inode: u64) {
        self.0.lock().insert(inode);
    }

    pub fn has(&self, inode: u64) -> bool {
        self.0.lock().contains(&inode)
    }

    /// The session's own servers need no grant.
    pub fn amend<'p>(&self, verdict: Verdict<'p>, address: SocketAddr) -> nix::Result<Verdict<'p>> {
        let address = SocketAddr::new(hosts::normalise(address.ip()), address.port());
        if !hosts::lacks_grant(verdict.rule) || !address.ip().is_loopback() {
            return Ok(verdict);
        }
        match listeners_at(address).map_err(|_| Errno::EIO)? {
            // What a program that waits for its own server to come up expects to hear.
            listening if listening.is_empty() => Err(Errno::ECONNREFUSED),
            listening if listening.iter().all(|&inode| self.has(inode)) => Ok((&OWN_SERVER).into()),
            _ => Ok(verdict),
        }
    }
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
