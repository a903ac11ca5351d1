//! What the probes report, and how a record of the ring buffer is read.

use std::ffi::OsStr;
use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Something that a member of the session did itself.
///
/// `pid` is its process, as numbered in the loader's PID namespace. Names are cut at 1,023 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// `name` is as given to `execve`. `inode` is that of `/proc/PID/exe`: for a script, its interpreter.
    Exec { pid: u32, name: PathBuf, inode: u64 },
    /// A connection that every security module let through. The peer may yet refuse it.
    Connect { pid: u32, address: Address },
    /// An open for writing that every security module let through. Of a path that is too long, only the last name.
    Write { pid: u32, path: PathBuf, inode: u64 },
    /// `what` holds Landlock's names for the missing rights, such as `fs.write_file,fs.truncate`.
    /// `name` is a path, an address or a process's name, and may hold control characters.
    Denied { pid: u32, what: String, name: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Inet(SocketAddr),
    /// As the listener spelled it.
    Unix(PathBuf),
    Abstract(Vec<u8>),
    /// Too short for its family, or of another family.
    Unknown,
}

const FILE_RIGHTS: [&str; 17] = [
    "execute",
    "write_file",
    "read_file",
    "read_dir",
    "remove_dir",
    "remove_file",
    "make_char",
    "make_dir",
    "make_reg",
    "make_sock",
    "make_fifo",
    "make_block",
    "make_sym",
    "refer",
    "truncate",
    "ioctl_dev",
    "resolve_unix",
];
const NETWORK_RIGHTS: [&str; 4] = ["bind_tcp", "connect_tcp", "bind_udp", "connect_send_udp"];

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

impl Event {
    /// Reads a `struct record` of `bpf/members.h`.
    pub(crate) fn parse(record: &[u8]) -> Option<Self> {
        let kind = u32::from_ne_bytes(field(record, 0)?);
        let pid = u32::from_ne_bytes(field(record, 4)?);
        let number = u64::from_ne_bytes(field(record, 8)?);
        let length = usize::try_from(u64::from_ne_bytes(field(record, 16)?)).ok()?;
        let data = record.get(24..)?.get(..length)?;

        let text = || String::from_utf8_lossy(data).into_owned();
        let address = || Address::parse(data).unwrap_or(Address::Unknown);
        let denied = |what: &str, name: String| Self::Denied { pid, what: what.to_owned(), name };
        Some(match kind {
            0 => Self::Exec { pid, name: OsStr::from_bytes(data).into(), inode: number },
            1 => Self::Connect { pid, address: address() },
            2 => Self::Write { pid, path: OsStr::from_bytes(data).into(), inode: number },
            // A refused mount has no right that would permit it.
            3 if number == 0 => denied("fs.change_topology", text()),
            3 => denied(&rights("fs", &FILE_RIGHTS, number), text()),
            4 => denied(&rights("net", &NETWORK_RIGHTS, number), address().to_string()),
            5 => denied("ptrace", text()),
            6 => denied("scope.signal", text()),
            7 => denied("scope.abstract_unix_socket", address().to_string()),
            _ => return None,
        })
    }
}

impl Address {
    fn parse(sockaddr: &[u8]) -> Option<Self> {
        let port = || field(sockaddr, 2).map(u16::from_be_bytes);
        Some(match (u16::from_ne_bytes(field(sockaddr, 0)?), sockaddr.get(2..)?) {
            (AF_INET, _) => Self::Inet((Ipv4Addr::from(field::<4>(sockaddr, 4)?), port()?).into()),
            (AF_INET6, _) => Self::Inet((Ipv6Addr::from(field::<16>(sockaddr, 8)?), port()?).into()),
            (AF_UNIX, [0, name @ ..]) => Self::Abstract(name.to_vec()),
            (AF_UNIX, path) => Self::Unix(OsStr::from_bytes(path.split(|&byte| byte == 0).next()?).into()),
            _ => return None,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inet(address) => address.fmt(out),
            Self::Unix(path) => path.display().fmt(out),
            Self::Abstract(name) => write!(out, "@{}", name.escape_ascii()),
            Self::Unknown => out.write_str("an unknown address"),
        }
    }
}

fn field<const SIZE: usize>(bytes: &[u8], offset: usize) -> Option<[u8; SIZE]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn rights(family: &str, names: &[&str], mask: u64) -> String {
    let name = |bit: usize| names.get(bit).map_or_else(|| format!("{family}.{bit}"), |name| format!("{family}.{name}"));
    (0..64).filter(|bit| mask >> bit & 1 == 1).map(name).collect::<Vec<String>>().join(",")
}
