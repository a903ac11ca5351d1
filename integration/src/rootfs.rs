//! A root file system made of the host's programs, for a guest or a container.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Rootfs(PathBuf);

impl Rootfs {
    /// Makes the usual folders in `top`, with the users `root` and `nobody`.
    pub fn new(top: PathBuf) -> Self {
        let rootfs = Self(top);
        for name in ["bin", "sbin", "lib", "lib64"] {
            fs::create_dir_all(rootfs.inside("usr").join(name)).expect("a folder");
            symlink(Path::new("usr").join(name), rootfs.inside(name)).expect("a symlink");
        }
        for name in ["dev", "proc", "sys", "tmp", "root", "home/nobody"] {
            fs::create_dir_all(rootfs.inside(name)).expect("a folder");
        }
        fs::set_permissions(rootfs.inside("tmp"), Permissions::from_mode(0o1777)).expect("a mode");
        rootfs.file("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/home/nobody:/bin/sh\n");
        rootfs.file("/etc/group", "root:x:0:\nnogroup:x:65534:\n");
        rootfs.file("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n");
        rootfs
    }

    /// Adds `/bin/busybox`, with no links to it.
    pub fn busybox(&self) {
        let busybox = on_path("busybox");
        fs::copy(&busybox, self.vacate("bin/busybox")).expect("busybox");
        self.copy_libraries(&busybox);
    }

    /// Puts a stripped copy of a program on `PATH` as `name`, with its shared libraries.
    pub fn program(&self, name: &str, program: &Path) {
        succeed(Command::new("strip").arg("-o").arg(self.vacate(Path::new("usr/local/bin").join(name))).arg(program));
        self.copy_libraries(program);
    }

    /// Copies a program from the host's `PATH`, with its shared libraries.
    pub fn tool(&self, name: &str) {
        let tool = on_path(name);
        self.copy(&tool);
        if !tool.starts_with("/usr/bin") && !tool.starts_with("/bin") && !tool.starts_with("/usr/local/bin") {
            symlink(&tool, self.vacate(Path::new("usr/local/bin").join(name))).expect("a symlink");
        }
    }

    /// Makes a file that everyone can read and run.
    pub fn file(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.vacate(path);
        fs::write(&path, content).expect("a file");
        fs::set_permissions(&path, Permissions::from_mode(0o755)).expect("a mode");
    }

    pub fn inside(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Makes way for a new file. A symlink left there would lead the write back to the host.
    pub fn vacate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.inside(path);
        fs::create_dir_all(path.parent().expect("a parent")).expect("a folder");
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).expect("a file to replace");
        }
        path
    }

    /// Copies a file or folder of the host to the same path, with the shared libraries of every program in it.
    pub fn copy(&self, path: &Path) {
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
            let copy = self.vacate(&real);
            fs::copy(&real, &copy).expect("a copy");
            // Python takes its compiled modules only while the times match.
            let modified = real.metadata().and_then(|file| file.modified()).expect("a time");
            File::open(copy).and_then(|copy| copy.set_modified(modified)).expect("a time");
        }
        if is_missing(path) {
            symlink(&real, self.vacate(path)).expect("a symlink");
        }
        is_new
    }

    pub fn copy_libraries(&self, file: &Path) {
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

pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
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
pub(crate) fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
