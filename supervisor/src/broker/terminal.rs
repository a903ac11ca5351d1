//! Terminals. A session reaches its own, and no other of the user's.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::call::Call;
use super::open::descriptor;
use super::resolve::Node;
use super::{Broker, Outcome};
use crate::proc::{Process, Status};
use crate::sys::fs;

const CURRENT: (u32, u32) = (5, 0);
const MULTIPLEXER: (u32, u32) = (5, 2);
const PTY_MAJOR: u32 = 136;

pub struct Terminals {
    /// The supervisor's controlling terminal.
    shared: Option<(u32, u32)>,
    /// By number. A handle's link count drops to 0 when its master is closed, and the number is free again.
    made: FxHashMap<u32, Node>,
}

fn controlling(process: Pid) -> Option<(u32, u32)> {
    Process::of(process)?.terminal
}

impl Terminals {
    pub fn new() -> Self {
        Self { shared: controlling(Pid::this()), made: FxHashMap::default() }
    }

    fn own(&self, number: u32) -> Option<&Node> {
        self.made.get(&number).filter(|node| fs::stat(&node.handle).is_ok_and(|stat| stat.links > 0))
    }

    pub fn is_own(&self, node: &Node) -> bool {
        node.stat.kind() == libc::S_IFCHR
            && self.own(node.stat.special.1).is_some_and(|own| own.stat.id == node.stat.id)
    }

    /// Opens `node` if it is a terminal that needs no grant.
    pub fn open(&self, call: &Call<'_>, node: &Node, flags: OFlag) -> nix::Result<Option<OwnedFd>> {
        let handle = match node.stat.special {
            _ if node.stat.kind() != libc::S_IFCHR => return Ok(None),
            // To the kernel, `/dev/tty` would be the terminal of the broker.
            CURRENT => match controlling(call.caller.pid).ok_or(Errno::ENXIO)? {
                device if Some(device) == self.shared => &node.handle,
                (PTY_MAJOR, number) => &self.own(number).ok_or(Errno::ENXIO)?.handle,
                _ => return Err(Errno::ENXIO),
            },
            device if self.is_own(node) || Some(device) == self.shared && node.path.starts_with("/dev") => &node.handle,
            _ => return Ok(None),
        };
        fs::reopen(handle, flags).map(Some)
    }

    pub fn opened(&mut self, node: &Node, device: &OwnedFd) -> nix::Result<()> {
        if node.stat.kind() == libc::S_IFCHR && node.stat.special == MULTIPLEXER {
            let number = fs::pty_number(device)?;
            self.made.insert(number, Node::at(Path::new(&format!("/dev/pts/{number}")))?);
        }
        Ok(())
    }
}

impl Broker {
    pub(super) fn ioctl(&mut self, call: &Call<'_>) -> Outcome {
        if call.int(1) != libc::TIOCGPTPEER as i32 {
            return Err(call.unlisted(Errno::ENOTTY));
        }
        let number: Option<u64> =
            Status::of_descriptor(call.note.tid, call.int(0)).ok_or(Errno::EBADF)?.number("tty-index", 10);
        let peer = number.and_then(|number| self.terminals.own(number as u32)).ok_or(Errno::ENOTTY)?;
        let flags = OFlag::from_bits_truncate(call.int(2)) & (OFlag::O_ACCMODE | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK);
        Ok(descriptor(fs::reopen(&peer.handle, flags)?, flags))
    }
}
