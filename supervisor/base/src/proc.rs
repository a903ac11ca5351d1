//! What `/proc` says about a task.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use nix::unistd::Pid;
use rustc_hash::FxHashSet;

use crate::paths;

/// The content of `/proc/TID/status`. The kernel escapes the task's name there, so the name cannot forge a line.
pub struct Status(Vec<u8>);

impl Status {
    pub fn of(tid: Pid) -> Option<Self> {
        Self::read(&format!("/proc/{tid}/status"))
    }

    /// Reads the `fdinfo` of one of a task's descriptors, which has the same format.
    pub fn of_descriptor(tid: Pid, fd: i32) -> Option<Self> {
        Self::read(&format!("/proc/{tid}/fdinfo/{fd}"))
    }

    fn read(path: &str) -> Option<Self> {
        let mut content = Vec::with_capacity(4096);
        File::open(path).ok()?.take(1 << 20).read_to_end(&mut content).ok()?;
        Some(Self(content))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        let value =
            ByteSlice::lines(&self.0[..]).find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
        str::from_utf8(value.trim_ascii()).ok()
    }

    pub fn pid(&self, name: &str) -> Option<Pid> {
        self.field(name)?.parse().ok().map(Pid::from_raw)
    }

    /// Whether it has a signal pending that is meant to end it.
    pub fn is_told_to_end(&self) -> bool {
        const MEANS_END: u64 = 1 << (libc::SIGINT - 1) | 1 << (libc::SIGTERM - 1) | 1 << (libc::SIGHUP - 1);
        ["SigPnd", "ShdPnd"].iter().any(|set| self.number(set, 16).is_none_or(|pending| pending & MEANS_END != 0))
    }

    /// The signals that would have no effect, as a bit set.
    pub fn ignored(&self) -> u64 {
        let by_default: u64 =
            [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH].iter().map(|signal| 1 << (signal - 1)).sum();
        self.number("SigIgn", 16).unwrap_or(0) | by_default & !self.number("SigCgt", 16).unwrap_or(u64::MAX)
    }

    pub fn number(&self, name: &str, radix: u32) -> Option<u64> {
        u64::from_str_radix(self.field(name)?, radix).ok()
    }
}

/// The fields of `/proc/PID/stat` that we use.
pub struct Process {
    pub is_zombie: bool,
    pub parent: Pid,
    /// The major and minor number of its controlling terminal.
    pub terminal: Option<(u32, u32)>,
    /// Whether the process has not called exec since it was forked.
    pub is_fork: bool,
    /// The start time, in clock ticks since boot.
    pub started: u64,
}

impl Process {
    pub fn of(pid: Pid) -> Option<Self> {
        let mut buffer: [u8; 1024] = [0; 1024];
        let length: usize = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut buffer).ok()?;
        Self::parse(&buffer[..length])
    }

    fn parse(line: &[u8]) -> Option<Self> {
        // The process name can contain any character, so the fields are counted from the last parenthesis.
        let fields: Vec<&str> = line.rsplit_once_str(") ")?.1.to_str().ok()?.split(' ').take(20).collect();
        let number = |index: usize| fields.get(index)?.parse::<i64>().ok();
        let device: u64 = u64::from(number(4)? as u32);
        Some(Self {
            is_zombie: fields[0] == "Z",
            parent: Pid::from_raw(number(1)? as i32),
            terminal: (device != 0).then(|| (libc::major(device), libc::minor(device))),
            is_fork: number(6)? & i64::from(libc::PF_FORKNOEXEC) != 0,
            started: number(19)? as u64,
        })
    }
}

/// Lists every process that is visible in `/proc`.
pub fn all() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw).collect()
}

/// Whether a thread of the process is neither stopped nor dead.
pub fn is_running(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|entry| Status::of(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)));
    states.any(|status| !status.field("State").is_some_and(|state| state.starts_with(['T', 't', 'Z', 'X'])))
}

/// Returns the files that these processes have open for writing or mapped shared. Processes that we may not inspect are
/// skipped.
pub fn open_for_writing(processes: &[Pid]) -> FxHashSet<PathBuf> {
    let mut found: FxHashSet<PathBuf> = FxHashSet::default();
    for pid in processes {
        // The mode of the link tells how its descriptor was opened.
        let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let writable = links.filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
        found.extend(writable.filter_map(|link| fs::read_link(link.path()).ok()));
        let maps: Vec<u8> = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let shared = maps.lines().filter(|line| line.fields().nth(1).is_some_and(|rights| rights.ends_with(b"w-s")));
        found.extend(shared.filter_map(|line| Some(paths::path(&line[line.find_byte(b'/')?..]).to_owned())));
    }
    found
}

/// Tells whether any process has a file open for writing.
#[derive(Default)]
pub struct Writers(OnceCell<FxHashSet<PathBuf>>);

impl Writers {
    /// `file` is the one at `path`, if that can be opened. Where no lease can be had, `/proc` is searched, once for all files.
    pub fn exist(&self, path: &Path, file: Option<File>) -> bool {
        let by_search = || self.0.get_or_init(|| open_for_writing(&all())).contains(path);
        file.and_then(sys::fs::has_writer).unwrap_or_else(by_search)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_field() {
        let read = Process::parse(b"9 (\xff) Z 1 1) S 7 9 9 34817 9 4194368 0 0 0 0 0 0 0 0 20 0 1 0 555 0\n").unwrap();
        assert_eq!((read.is_zombie, read.parent.as_raw(), read.terminal), (false, 7, Some((136, 1))));
        assert_eq!((read.is_fork, read.started), (true, 555));
        assert!(Process::parse(b"9 (sh) S 7").is_none());
    }
}
