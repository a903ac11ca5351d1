//! File system calls that act on handles, which are usually `O_PATH` descriptors.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

/// Identifies a file for its whole lifetime. The birth time distinguishes files that reuse an inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
    pub born: i64,
}

/// The fields of `statx` that we use. Times are in nanoseconds since the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub id: FileId,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub size: u64,
    pub modified: i64,
    pub changed: i64,
    /// The major and minor number of a device node.
    pub special: (u32, u32),
}

impl Stat {
    pub fn kind(&self) -> u32 {
        self.mode & libc::S_IFMT
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn is_file(&self) -> bool {
        self.kind() == libc::S_IFREG
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == libc::S_IFDIR
    }

    pub fn is_device(&self) -> bool {
        matches!(self.kind(), libc::S_IFCHR | libc::S_IFBLK)
    }

    pub fn is_symlink(&self) -> bool {
        self.kind() == libc::S_IFLNK
    }
}

pub fn stat(fd: impl AsFd) -> nix::Result<Stat> {
    statx(fd.as_fd(), c"", libc::AT_EMPTY_PATH)
}

/// Returns the status of `name` in `dir`, without following a final symlink.
pub fn stat_at<P: NixPath + ?Sized>(dir: impl AsFd, name: &P) -> nix::Result<Stat> {
    name.with_nix_path(|name| statx(dir.as_fd(), name, libc::AT_SYMLINK_NOFOLLOW))?
}

pub fn stat_following<P: NixPath + ?Sized>(dir: impl AsFd, name: &P) -> nix::Result<Stat> {
    name.with_nix_path(|name| statx(dir.as_fd(), name, 0))?
}

fn statx(dir: BorrowedFd<'_>, name: &CStr, flags: i32) -> nix::Result<Stat> {
    // SAFETY: the structure holds only integers.
    let mut raw: libc::statx = unsafe { std::mem::zeroed() };
    let mask = libc::STATX_BASIC_STATS | libc::STATX_BTIME;
    // SAFETY: `name` ends in NUL, and `raw` is a writable `statx`.
    Errno::result(unsafe { libc::statx(dir.as_raw_fd(), name.as_ptr(), flags, mask, &mut raw) })?;
    let nanoseconds =
        |time: libc::statx_timestamp| time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into());
    Ok(Stat {
        id: FileId {
            device: libc::makedev(raw.stx_dev_major, raw.stx_dev_minor),
            inode: raw.stx_ino,
            born: nanoseconds(raw.stx_btime),
        },
        mode: raw.stx_mode.into(),
        links: raw.stx_nlink,
        uid: raw.stx_uid,
        size: raw.stx_size,
        modified: nanoseconds(raw.stx_mtime),
        changed: nanoseconds(raw.stx_ctime),
        special: (raw.stx_rdev_major, raw.stx_rdev_minor),
    })
}

/// Opens `name` only if no component is a symlink, which proves the name canonical.
pub fn open_exact<P: NixPath + ?Sized>(dir: impl AsFd, name: &P, flags: OFlag) -> nix::Result<OwnedFd> {
    let how = nix::fcntl::OpenHow::new()
        .flags(flags | OFlag::O_CLOEXEC)
        .resolve(nix::fcntl::ResolveFlag::RESOLVE_NO_SYMLINKS);
    nix::fcntl::openat2(dir, name, how)
}

/// Lets the kernel check the `open_how` of an `openat2`, which it does before it looks at the path.
pub fn check_open_how(how: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the given size, and opens nothing for an empty path.
    match Errno::result(unsafe { libc::syscall(libc::SYS_openat2, -1, c"".as_ptr(), how.as_ptr(), how.len()) }) {
        Err(Errno::ENOENT | Errno::EBADF) => Ok(()),
        other => other.map(drop),
    }
}

/// Returns the `/proc/self/fd` path of `fd`, for calls that do not accept an `O_PATH` descriptor.
pub fn handle_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Whether the file's mode lets us read it.
pub fn may_read(handle: impl AsFd) -> bool {
    nix::unistd::access(&handle_path(handle), nix::unistd::AccessFlags::R_OK).is_ok()
}

pub fn set_mode(handle: impl AsFd, mode: u32) -> nix::Result<()> {
    fchmodat(AT_FDCWD, &handle_path(handle.as_fd()), Mode::from_bits_retain(mode), FchmodatFlags::FollowSymlink)
}

pub fn set_times(handle: impl AsFd, times: [TimeSpec; 2]) -> nix::Result<()> {
    let (fd, times) = (handle.as_fd().as_raw_fd(), times.map(|time| *time.as_ref()));
    // SAFETY: the name ends in NUL, and `times` holds the two values that the call reads.
    Errno::result(unsafe { libc::utimensat(fd, c"".as_ptr(), times.as_ptr(), libc::AT_EMPTY_PATH) }).map(drop)
}

fn descriptors() -> nix::Result<&'static OwnedFd> {
    static DESCRIPTORS: LazyLock<nix::Result<OwnedFd>> =
        LazyLock::new(|| nix::fcntl::open("/proc/self/fd", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()));
    DESCRIPTORS.as_ref().map_err(|error| *error)
}

/// Returns the path that the kernel reports for a handle.
pub fn name_of(handle: impl AsFd) -> nix::Result<PathBuf> {
    nix::fcntl::readlinkat(descriptors()?, handle.as_fd().as_raw_fd().to_string().as_str()).map(PathBuf::from)
}

/// Opens the file behind a handle again, with new flags.
pub fn reopen(handle: impl AsFd, flags: OFlag) -> nix::Result<OwnedFd> {
    let flags = (flags | OFlag::O_CLOEXEC | OFlag::O_NOCTTY) - OFlag::O_NOFOLLOW - OFlag::O_CREAT;
    nix::fcntl::openat(descriptors()?, handle.as_fd().as_raw_fd().to_string().as_str(), flags, Mode::empty())
}

/// Retries `attempt` briefly while it fails with `EAGAIN` because of a file lease. A supervisor holds such a lease
/// while it rewrites an agent's settings.
pub fn retry_while_leased<T>(attempt: impl Fn() -> nix::Result<T>) -> nix::Result<T> {
    for _ in 0..10 {
        match attempt() {
            Err(Errno::EAGAIN) => std::thread::sleep(Duration::from_millis(2)),
            other => return other,
        }
    }
    attempt()
}

/// Opens a regular file for reading, even if we own it and its mode forbids reading.
pub fn open_own(handle: impl AsFd, stat: &Stat) -> nix::Result<File> {
    let open = || retry_while_leased(|| reopen(&handle, OFlag::O_RDONLY | OFlag::O_NONBLOCK)).map(File::from);
    match open() {
        Err(Errno::EACCES) => while_readable(&handle, stat, open),
        other => other,
    }
}

/// Temporarily adds the owner's read bit to a file that lacks it, and runs `attempt` meanwhile.
pub fn while_readable<T>(handle: impl AsFd, stat: &Stat, attempt: impl Fn() -> nix::Result<T>) -> nix::Result<T> {
    if stat.mode & 0o400 != 0 || set_mode(&handle, stat.permissions() | 0o400).is_err() {
        return Err(Errno::EACCES);
    }
    let result: nix::Result<T> = attempt();
    set_mode(&handle, stat.permissions()).and(result)
}

/// Whether any process has `file` open for writing or mapped shared, at this moment. `file` must be open for reading.
/// `None` if a lease cannot tell, as for the file of another user or on a network file system.
pub fn has_writer(file: impl AsFd) -> Option<bool> {
    const F_SETSIG: i32 = 10;
    /// The magic numbers of NFS, CIFS and SMB2, which refuse a lease unless the server has delegated the file.
    const NETWORK: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    // SAFETY: both commands take an integer.
    let set =
        |command: i32, value: i32| Errno::result(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, value) });
    // An open by another process during the lease sends us a signal. The default, `SIGIO`, would kill us.
    match set(F_SETSIG, libc::SIGURG).and_then(|_| set(libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(_) => set(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|_| false),
        Err(Errno::EAGAIN) => {
            let kind: u32 = nix::sys::statfs::fstatfs(&file).ok()?.filesystem_type().0 as u32;
            (!NETWORK.contains(&kind)).then_some(true)
        }
        Err(_) => None,
    }
}

/// Whether `file` is on a file system that only this kernel changes.
pub fn is_local(file: impl AsFd) -> bool {
    /// The magic numbers of NFS, SMB (three), 9P, FUSE, Ceph and VirtualBox.
    const REMOTE: [u32; 8] =
        [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x6573_5546, 0x00c3_6400, 0x786f_4256];
    nix::sys::statfs::fstatfs(file).is_ok_and(|on| !REMOTE.contains(&(on.filesystem_type().0 as u32)))
}

/// Gives `to` the content of `from` without copying it, on a file system that can share blocks between files.
pub fn reflink(from: impl AsFd, to: impl AsFd) -> nix::Result<()> {
    // SAFETY: FICLONE takes a descriptor by value.
    Errno::result(unsafe { libc::ioctl(to.as_fd().as_raw_fd(), libc::FICLONE, from.as_fd().as_raw_fd()) }).map(drop)
}

/// Runs `work` under a write lease, which blocks other opens of `file`. Fails if someone else has it open.
pub fn with_write_lease<T>(file: impl AsFd, work: impl FnOnce() -> T) -> nix::Result<T> {
    // SAFETY: F_SETLEASE takes an integer.
    let lease = |kind: i32| Errno::result(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_SETLEASE, kind) });
    retry_while_leased(|| lease(libc::F_WRLCK))?;
    let result: T = work();
    // A failure is harmless, because closing the file also ends the lease.
    let _ = lease(libc::F_UNLCK);
    Ok(result)
}

pub fn set_attribute(fd: impl AsFd, name: &CStr, value: &[u8], flags: i32) -> nix::Result<()> {
    let result = handle_path(fd.as_fd()).with_nix_path(|path| {
        // SAFETY: both strings end in NUL, and `value` is readable for its length.
        unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags) }
    })?;
    Errno::result(result).map(drop)
}

pub fn remove_attribute(fd: impl AsFd, name: &CStr) -> nix::Result<()> {
    let result = handle_path(fd.as_fd()).with_nix_path(|path| {
        // SAFETY: both strings end in NUL.
        unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) }
    })?;
    Errno::result(result).map(drop)
}

/// Returns the `/dev/pts` number of the terminal that belongs to a pty master.
pub fn pty_number(master: impl AsFd) -> nix::Result<u32> {
    let mut number: libc::c_uint = 0;
    // SAFETY: TIOCGPTN writes one unsigned integer.
    Errno::result(unsafe { libc::ioctl(master.as_fd().as_raw_fd(), libc::TIOCGPTN, &mut number) })?;
    Ok(number)
}

/// Keeps every inherited descriptor above stderr from reaching a program that we start.
pub fn withhold_inherited_descriptors() -> nix::Result<()> {
    // SAFETY: with CLOSE_RANGE_CLOEXEC nothing is closed, so no owner loses its descriptor.
    let result = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Errno::result(result).map(drop)
}

/// Takes over a descriptor above stderr that this process was started with. It fails with `EBADF` for any other.
pub fn take_inherited(number: std::os::fd::RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: F_GETFD touches no memory.
    if number < 3 || Errno::result(unsafe { libc::fcntl(number, libc::F_GETFD) })? & libc::FD_CLOEXEC != 0 {
        return Err(Errno::EBADF);
    }
    // SAFETY: this process opens everything with close-on-exec, so nothing in it owns a descriptor without that flag.
    let taken: OwnedFd = unsafe { super::adopt(number.into()) }?;
    nix::fcntl::fcntl(&taken, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::FD_CLOEXEC)).map(|_| taken)
}

/// Gives this thread a descriptor table of its own, which holds `kept`, and `/dev/null` as its standard streams.
/// Call it first on a new thread, which must never use a descriptor that another thread has opened.
pub fn isolate_descriptors(kept: std::os::fd::RawFd) -> std::io::Result<OwnedFd> {
    for (first, last) in [(kept as u32 + 1, u32::MAX), (0, kept as u32 - 1)] {
        // SAFETY: the table is unshared before anything is closed, so no owner on another thread loses its descriptor.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) })?;
    }
    for _ in 0..3 {
        std::mem::forget(File::options().read(true).write(true).open("/dev/null")?);
    }
    // SAFETY: this is the new table's own copy, which nothing else owns.
    Ok(unsafe { super::adopt(kept.into()) }?)
}

/// The newest Landlock ABI that the kernel offers.
pub fn landlock_abi() -> nix::Result<i32> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory and only returns a number.
    let result = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION) };
    Errno::result(result).map(|abi| abi as i32)
}
