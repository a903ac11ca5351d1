//! eBPF probes: a second witness of what the processes of one session do, which ignores every other task.
//!
//! Only [`Probes::load`] needs privilege. Call [`Probes::adopt_next_child`], fork, and read [`Probes::next_event`].

#![forbid(unsafe_code)]

mod error;
mod event;
mod hooks;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use aya::maps::{Array, Map, MapData, MapError, RingBuf};
use aya::{Btf, Ebpf, EbpfLoader};

pub use error::Error;
pub use event::{Address, Event};
use hooks::Hooks;

const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));

/// Whether this build has the probes, which takes clang and libbpf's headers.
pub const BUILT_IN: bool = !OBJECT.is_empty();

/// The probes, attached until this is dropped. Its descriptor polls as readable while an event waits.
pub struct Probes {
    hooks: Hooks,
    records: RingBuf<MapData>,
    launcher: Array<MapData, u32>,
    lost: Array<MapData, u64>,
    unreadable: u64,
}

impl Probes {
    /// Needs `CAP_BPF` and `CAP_PERFMON`. It starts no thread, and its descriptors are close-on-exec.
    pub fn load() -> Result<Self, Error> {
        if !BUILT_IN {
            return Err(Error::NotBuiltIn);
        }
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_err(Error::at("find our PID namespace"))?.ino();
        let namespace = u32::try_from(namespace).map_err(Error::at("find our PID namespace"))?;
        let btf = Btf::from_sys_fs().map_err(Error::at("read the kernel's BTF (CONFIG_DEBUG_INFO_BTF)"))?;
        let mut programs = EbpfLoader::new()
            .btf(Some(&btf))
            .override_global("pid_namespace", &namespace, true)
            .load(OBJECT)
            .map_err(Error::at("load the probes"))
            .map_err(Error::or_not_permitted)?;
        Ok(Self {
            records: take_map(&mut programs, "records")?,
            launcher: take_map(&mut programs, "launcher")?,
            lost: take_map(&mut programs, "lost")?,
            hooks: Hooks::attach(programs, &btf).map_err(Error::or_not_permitted)?,
            unreadable: 0,
        })
    }

    /// What this kernel lets the probes see: always `exec`, and any of `connect` (TCP), `udp-connect`, `unix-connect`
    /// (stream and seqpacket), `write` and `landlock-denial`.
    pub fn watched(&self) -> &[&'static str] {
        &self.hooks.watched
    }

    /// The kernel's hooks that are in use, such as `lsm/file_open`.
    pub fn hooks(&self) -> &[String] {
        &self.hooks.attached
    }

    /// Makes the next process that the calling thread forks a member, and so all of its descendants.
    /// Threads that the caller starts do not count.
    pub fn adopt_next_child(&mut self) -> Result<(), Error> {
        let thread = nix::unistd::gettid().as_raw().cast_unsigned();
        self.launcher.set(0, thread, 0).map_err(Error::at("name the session's launcher to the probes"))
    }

    /// The oldest unread event. It never blocks.
    pub fn next_event(&mut self) -> Option<Event> {
        while let Some(record) = self.records.next() {
            match Event::parse(&record) {
                Some(event) => return Some(event),
                None => self.unreadable += 1,
            }
        }
        None
    }

    /// The total so far of events that found the buffer full, members that could not be tracked, and runs of a probe
    /// that the kernel skipped. Such a run may have been for a task outside the session.
    pub fn lost(&self) -> Result<u64, Error> {
        let dropped = self.lost.get(&0, 0).map_err(Error::at("count the probes' lost events"))?;
        Ok(dropped + self.unreadable + self.hooks.skipped()?)
    }
}

impl AsFd for Probes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}

fn take_map<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<T, Error> {
    let step = format!("open the probes' map {name}");
    let map = programs.take_map(name).ok_or("it is not in this build").map_err(Error::at(&step))?;
    T::try_from(map).map_err(Error::at(&step))
}
