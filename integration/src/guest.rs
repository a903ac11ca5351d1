//! Runs a shell script as root on an older kernel, under QEMU, with no network.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::Ran;
use crate::rootfs::{Rootfs, entries, succeed};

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
    rootfs: Rootfs,
    limit: Duration,
}

impl Guest {
    /// `series` is one that `scripts/kernels` knows. It is downloaded the first time.
    pub fn new(series: &'static str) -> Self {
        let kernels = crate::build_folder().join("kernels");
        succeed(Command::new(crate::repository().join("scripts/kernels")).arg(&kernels));
        let folder = TempDir::new().expect("a folder");
        let rootfs = Rootfs::new(folder.path().join("root"));
        for entry in entries(&kernels.join(series)).filter(|entry| !entry.ends_with("vmlinuz")) {
            let name = entry.file_name().expect("a name");
            fs::copy(&entry, rootfs.vacate(Path::new("guest").join(name))).expect("a kernel module");
        }
        rootfs.busybox();
        Self { series, folder, rootfs, limit: Duration::from_secs(300) }.file("/init", INIT)
    }

    /// Puts a stripped copy of a program on the guest's `PATH` as `name`, with its shared libraries.
    pub fn program(self, name: &str, program: &Path) -> Self {
        self.rootfs.program(name, program);
        self
    }

    /// Copies programs from the host's `PATH`, with their shared libraries. Add their data with [`Self::tree`].
    pub fn tools(self, names: &[&str]) -> Self {
        names.iter().for_each(|name| self.rootfs.tool(name));
        self
    }

    /// Copies a file or folder of the host to the same path, with the shared libraries of every program in it.
    pub fn tree(self, path: impl AsRef<Path>) -> Self {
        self.rootfs.copy(path.as_ref());
        self
    }

    /// Makes a file that everyone can read and run.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.rootfs.file(path, content);
        self
    }

    /// How long the script may take. The default is five minutes.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Boots, runs `script` in `/root`, and shuts down. The status is 137 if it ran out of time.
    pub fn run(self, script: &str) -> Ran {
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
        Ran { status, stdout, stderr, command: script.to_owned() }
    }

    /// Writes the initramfs, and returns its size.
    fn pack(&self) -> u64 {
        let archive = "chmod -R a+rX . && find . -print0 | cpio --null --quiet -o -H newc -R 0:0 > ../initramfs";
        succeed(Command::new("sh").args(["-c", archive]).current_dir(self.rootfs.inside("")));
        fs::metadata(self.folder.path().join("initramfs")).expect("the initramfs").len()
    }

    fn qemu(&self, initramfs_size: u64) -> Command {
        // The archive and its files are both in memory, and the files may take only half of it.
        let megabytes = 768 + 4 * (initramfs_size >> 20);
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--signal=KILL", &(self.limit + BOOT_LIMIT).as_secs().to_string()]);
        qemu.args(["qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", &megabytes.to_string()]);
        qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-initrd", "initramfs"]);
        qemu.arg("-kernel").arg(crate::build_folder().join("kernels").join(self.series).join("vmlinuz"));
        // The timer check fails at random on a busy host, and the mitigations are slow to emulate.
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off"]);
        for port in PORTS {
            qemu.args(["-serial", &format!("file:{port}")]);
        }
        qemu.current_dir(self.folder.path()).stdin(Stdio::null());
        qemu
    }
}
