//! A trapped call with its arguments copied out of the caller's memory.
//!
//! Another thread of the caller can rewrite that memory at any time, so the broker judges and acts on this copy alone.

use std::cell::OnceCell;
use std::ffi::CString;
use std::path::{Component, Path};

use nix::errno::Errno;
use nix::fcntl::{OFlag, ResolveFlag};
use nix::sys::time::TimeSpec;
use policy::files::FilePolicy;
use sys::process::IpcKind;

pub enum Request {
    File(FileRequest),
    Exec(ExecRequest),
    Socket(SocketRequest),
    Process(ProcessRequest),
    Debug(DebugRequest),
    Ipc(IpcRequest),
    /// The call is listed, but not with these arguments. It fails with this error.
    Unlisted(Errno),
}

/// A path, and the caller's descriptor of the directory that it starts in.
pub struct PathAt {
    pub directory: i32,
    pub path: Vec<u8>,
    /// How `openat2` restricts the lookup. It is empty for every other call.
    pub restrictions: ResolveFlag,
}

pub enum FileRequest {
    Open {
        at: PathAt,
        flags: OFlag,
        mode: u32,
    },
    Truncate {
        at: PathAt,
        length: i64,
    },
    TruncateHeld {
        fd: i32,
        length: u64,
    },
    MakeDirectory {
        at: PathAt,
        mode: u32,
    },
    MakeNode {
        at: PathAt,
        mode: u32,
    },
    Symlink {
        target: Vec<u8>,
        at: PathAt,
    },
    Link {
        from: PathAt,
        to: PathAt,
        flags: i32,
    },
    Remove {
        at: PathAt,
        flags: i32,
    },
    Rename {
        from: PathAt,
        to: PathAt,
        flags: u32,
    },
    Metadata {
        subject: Subject,
        change: MetadataChange,
    },
    /// `TIOCGPTPEER`, which opens the terminal behind a master.
    OpenPeerTerminal {
        master: i32,
        flags: OFlag,
    },
}

impl FileRequest {
    /// Whether it only reads installed software, by an absolute name.
    pub fn loads_software(&self, policy: &FilePolicy) -> bool {
        let Self::Open { at, flags, .. } = self else { return false };
        let path: &Path = base::paths::path(&at.path);
        !flags.intersects(OFlag::O_ACCMODE | OFlag::O_CREAT | OFlag::O_TRUNC)
            && !at.restrictions.contains(ResolveFlag::RESOLVE_IN_ROOT)
            && (policy.system.contains(path) || path == Path::new("/etc/ld.so.cache"))
            && !policy.is_writable(path)
            && !path.components().any(|part| part == Component::ParentDir)
    }
}

/// The file whose metadata is to be changed.
pub enum Subject {
    Descriptor(i32),
    Path { at: PathAt, flags: i32 },
}

pub enum MetadataChange {
    Mode(u32),
    Owner { user: u32, group: u32 },
    Times([TimeSpec; 2]),
    SetAttribute { name: CString, value: Vec<u8>, flags: i32 },
    RemoveAttribute(CString),
}

pub struct ExecRequest {
    pub at: PathAt,
    pub flags: i32,
    pub path_address: u64,
    pub arguments_address: u64,
    pub environment_address: u64,
    /// The arguments are copied only once the program is found, because a search along `PATH` fails many times first.
    pub arguments: OnceCell<nix::Result<Vec<Vec<u8>>>>,
}

pub enum SocketRequest {
    Create {
        domain: i32,
        kind: i32,
        protocol: i32,
    },
    /// The two descriptors are written to `result_address`.
    CreatePair {
        domain: i32,
        kind: i32,
        result_address: u64,
    },
    Use {
        fd: i32,
        how: SocketUse,
    },
    /// A `sendto` with an address. The kernel reads that again, so no guard may rest on this copy.
    Send {
        fd: i32,
        address: Vec<u8>,
    },
    /// `SO_PEERCRED`.
    AskForPeer {
        fd: i32,
    },
}

/// An operation on an existing socket. An error from copying the address is kept for later, because the kernel reports
/// a bad descriptor first.
pub enum SocketUse {
    Bind(nix::Result<Vec<u8>>),
    Connect(nix::Result<Vec<u8>>),
    Listen { backlog: i32 },
}

pub enum ProcessRequest {
    SetUmask(u32),
    /// `PR_SET_DUMPABLE`. It is only noted, because the broker must remain able to read the caller's memory.
    SetDumpable(bool),
    /// The call succeeds but does nothing.
    Ignored,
    /// `supervise canary` asks whether supervision is live.
    ConfirmSupervision,
    /// `supervise why` asks for the refusals that the agent has not been told of.
    FetchExplanations {
        address: u64,
        size: usize,
    },
    /// `supervise request` asks for a grant.
    Ask(policy::grant::Asked),
    /// A `clone` with `CLONE_UNTRACED`, with which a leak checker starts the task that inspects its process.
    CloneUntraced,
    /// `F_SETOWN`, with a process, a process group if it is negative, or nobody if it is 0.
    SetOwner(i32),
    /// `kill` with a process group, or with -1.
    SignalGroup {
        target: i32,
        signal: i32,
    },
    /// Any other call that acts on one task. `only_asks` is true for signal 0, which only tests that the task exists.
    ReachTask {
        id: i32,
        only_asks: bool,
    },
}

pub enum DebugRequest {
    Ptrace {
        request: u32,
        target: i32,
        address: u64,
        data: u64,
    },
    /// `process_vm_readv` or `process_vm_writev`.
    UseMemory {
        changes: bool,
        target: i32,
    },
}

pub struct IpcRequest {
    pub kind: IpcKind,
    pub operation: IpcOperation,
}

pub enum IpcOperation {
    Get { key: i32, size: u64, flags: i32 },
    Use { id: i32 },
    Remove { id: i32 },
}
