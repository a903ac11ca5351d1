//! Runs a shell script as root on an older kernel, under QEMU, with no network.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

/// The series that `scripts/kernels` unpacks.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// For the boot and the shutdown, on top of the script's own limit.
const BOOT_LIMIT: Duration = Duration::from_secs(180);

/// Each is a serial port in the guest, in this order, and a file on the host.
const PORTS: [&str; 4] = ["console", "stdout", "stderr", "status"];

/// The script writes to files, since a serial port would look like a terminal to it.
const INIT: &str = r#"#!/bin/busybox sh
set -e
/bin/busybox --install -s /usr/bin
export PATH=/usr/local/bin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t securityfs securityfs /sys/kernel/security
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 1777 /tmp
chown nobody:nogroup /home/nobody
ip link set lo up
echo 1 > /proc/sys/kernel/yama/ptrace_scope
insmod /guest/overlay.ko*
cd /root
status=0
timeout -s KILL "$(cat /guest/limit)" sh /guest/script < /dev/null > /guest/1 2> /guest/2 || status=$?
echo $status > /guest/3
for port in 1 2 3; do
  { stty raw <&1; cat /guest/$port; } > /dev/ttyS$port
done
reboot -f
"#;

/// A machine with busybox, to which programs are added. `su nobody -c '...'` gives an ordinary user with a home.
///
/// Busybox's `sh` prefers its own commands to those on `PATH`, so name a copied `grep` by its path, or use `bash`.
pub struct Guest {
    series: &'static str,
    folder: TempDir,
    limit: Duration,
}

pub struct Outcome {
    /// 137 if the script ran out of time.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status == 0, "{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "status {}\n--- stdout\n{}--- stderr\n{}", self.status, self.stdout, self.stderr)
    }
}

impl Guest {
    /// `series` is one of [`KERNELS`], and is downloaded the first time.
    pub fn new(series: &'static str) -> Self {
        let kernels = crate::build_folder().join("kernels");
        succeed(Command::new(crate::repository().join("scripts/kernels")).arg(&kernels));
        let guest = Self { series, folder: TempDir::new().expect("a folder"), limit: Duration::from_secs(300) };
        for name in ["bin", "sbin", "lib", "lib64"] {
            fs::create_dir_all(guest.inside("usr").join(name)).expect("a folder");
            symlink(Path::new("usr").join(name), guest.inside(name)).expect("a symlink");
        }
        for name in ["dev", "proc", "sys", "tmp", "root", "home/nobody"] {
            fs::create_dir_all(guest.inside(name)).expect("a folder");
        }
        for entry in entries(&kernels.join(series)).filter(|entry| !entry.ends_with("vmlinuz")) {
            let name = entry.file_name().expect("a name");
            fs::copy(&entry, guest.vacate(Path::new("guest").join(name))).expect("a kernel module");
        }
        let busybox = on_path("busybox");
        fs::copy(&busybox, guest.vacate("bin/busybox")).expect("busybox");
        guest.copy_libraries(&busybox);
        guest
            .file("/init", INIT)
            .file("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/home/nobody:/bin/sh\n")
            .file("/etc/group", "root:x:0:\nnogroup:x:65534:\n")
            .file("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")
    }

    /// Puts a stripped copy of a program on the guest's `PATH` as `name`, with its shared libraries.
    pub fn program(self, name: &str, program: &Path) -> Self {
        succeed(Command::new("strip").arg("-o").arg(self.vacate(Path::new("usr/local/bin").join(name))).arg(program));
        self.copy_libraries(program);
        self
    }

    /// Copies programs from the host's `PATH`, with their shared libraries. Add their data with [`Self::tree`].
    pub fn tools(self, names: &[&str]) -> Self {
        for name in names {
            let tool = on_path(name);
            self.copy(&tool);
            if !tool.starts_with("/usr/bin") && !tool.starts_with("/bin") && !tool.starts_with("/usr/local/bin") {
                symlink(&tool, self.vacate(Path::new("usr/local/bin").join(name))).expect("a symlink");
            }
        }
        self
    }

    /// Copies a file or folder of the host to the same path, with the shared libraries of every program in it.
    pub fn tree(self, path: impl AsRef<Path>) -> Self {
        self.copy(path.as_ref());
        self
    }

    /// Makes a file that everyone can read and run.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.vacate(path);
        fs::write(&path, content).expect("a file");
        fs::set_permissions(&path, Permissions::from_mode(0o755)).expect("a mode");
        self
    }

    /// How long the script may take. The default is five minutes.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Boots, runs `script` in `/root`, and shuts down. Panics with the console's text if the guest breaks.
    pub fn run(self, script: &str) -> Outcome {
        let seconds = self.limit.as_secs().to_string();
        let guest = self.file("/guest/script", script).file("/guest/limit", seconds);
        let ended = guest.qemu(guest.pack()).output().expect("timeout");
        let [console, stdout, stderr, status] = PORTS.map(|port| {
            String::from_utf8_lossy(&fs::read(guest.folder.path().join(port)).unwrap_or_default()).into_owned()
        });
        let Ok(status) = status.trim().parse() else {
            let complaint = String::from_utf8_lossy(&ended.stderr);
            panic!("Linux {} did not finish the script. QEMU: {}\n{complaint}{console}", guest.series, ended.status);
        };
        Outcome { status, stdout, stderr }
    }

    /// Writes the initramfs, and returns its size.
    fn pack(&self) -> u64 {
        let archive = "chmod -R a+rX . && find . -print0 | cpio --null --quiet -o -H newc -R 0:0 > ../initramfs";
        succeed(Command::new("sh").args(["-c", archive]).current_dir(self.inside("")));
        fs::metadata(self.folder.path().join("initramfs")).expect("the initramfs").len()
    }

    fn qemu(&self, initramfs_size: u64) -> Command {
        // The archive and its files are both in memory, and the files may take only half of it.
        let megabytes = 768 + 4 * (initramfs_size >> 20);
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--signal=KILL", &(self.limit + BOOT_LIMIT).as_secs().to_string()]);
        qemu.args(["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", &megabytes.to_string()]);
        qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-initrd", "initramfs"]);
        qemu.arg("-kernel").arg(crate::build_folder().join("kernels").join(self.series).join("vmlinuz"));
        // The timer check fails at random on a busy host.
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 no_timer_check"]);
        for port in PORTS {
            qemu.args(["-serial", &format!("file:{port}")]);
        }
        qemu.current_dir(self.folder.path()).stdin(Stdio::null());
        qemu
    }

    fn inside(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.folder.path().join("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Makes way for a new file. A symlink left there would lead the write back to the host.
    fn vacate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.inside(path);
        fs::create_dir_all(path.parent().expect("a parent")).expect("a folder");
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).expect("a file to replace");
        }
        path
    }

    fn copy(&self, path: &Path) {
        if path.is_dir() {
            fs::create_dir_all(self.inside(path)).expect("a folder");
            entries(path).filter(|entry| entry.exists()).for_each(|entry| self.copy(&entry));
        } else if self.copy_file(path) {
            self.copy_libraries(path);
        }
    }

    /// Copies what `path` leads to, and links `path` to that. Returns whether the file is new to the guest.
    fn copy_file(&self, path: &Path) -> bool {
        let is_missing = |path: &Path| self.inside(path).symlink_metadata().is_err();
        let real = path.canonicalize().unwrap_or_else(|error| panic!("cannot copy {}: {error}", path.display()));
        let is_new = is_missing(&real);
        if is_new {
            fs::copy(&real, self.vacate(&real)).expect("a copy");
        }
        if is_missing(path) {
            symlink(&real, self.vacate(path)).expect("a symlink");
        }
        is_new
    }

    fn copy_libraries(&self, file: &Path) {
        let mut magic = [0_u8; 4];
        if File::open(file).and_then(|mut file| file.read_exact(&mut magic)).is_err() || &magic != b"\x7fELF" {
            return;
        }
        // It fails for a static program, and then names no library.
        let listing = Command::new("ldd").arg(file).output().expect("ldd").stdout;
        for line in String::from_utf8_lossy(&listing).lines() {
            let library = line.rsplit("=>").next().and_then(|rest| rest.rsplit_once(" (")).map(|(path, _)| path.trim());
            if let Some(library) = library.filter(|library| library.starts_with('/')) {
                self.copy_file(Path::new(library));
            }
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("cannot list {}: {error}", folder.display()));
    entries.map(|entry| entry.expect("an entry").path())
}

/// The system's own comes first, because a version manager's shim would not work in the guest.
fn on_path(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::iter::once(PathBuf::from("/usr/bin")).chain(std::env::split_paths(&path));
    let found = folders.map(|folder| folder.join(name)).find(|tool| tool.is_absolute() && tool.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed"))
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
