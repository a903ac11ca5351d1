//! Starts a program from a directory that was granted after the session began.
//!
//! Landlock cannot be widened, so the kernel refuses to load such a file. The broker therefore turns the caller's exec
//! into that of a script in memory, whose interpreter is `supervise` and whose text is a [`Plan`]. That process, which is
//! one of the session's, starts a script's interpreter or a copy of a compiled program. Each of these execs is judged like
//! any other, so nothing trusts the plan.
//!
//! An MCP server is started in the same way, to [put a gateway in front of it](crate::wrapping).

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Context;
use base::{files, paths, text};
use bstr::ByteSlice;
use nix::sys::memfd::{MFdFlags, memfd_create};
use policy::Rule;
use policy::rule::Remedy;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const ARGUMENT: &str = "--start-granted-program";
/// The directory of the copies, in the session's temp directory.
const COPIES: &str = "programs";

pub(crate) static BESIDE_COPY: Rule = Rule::block(
    "beside-granted-program",
    "a program that was granted in mid-session runs from a copy, and a file beside that would end with the session",
    Remedy::By("keep the grant with `supervise allow --always`, and the next session runs the program in its place"),
);

/// Whether `directory`, with this `mode`, is one of those that [`Copying::make`] puts above a copy.
pub(crate) fn is_above_copy(directory: &Path, temp: &Path, mode: impl FnOnce() -> Option<u32>) -> bool {
    paths::below(directory, temp).is_some_and(|rest| paths::path(rest).starts_with(COPIES)) && mode() == Some(0o500)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    /// The compiled program at the end of all `#!` lines.
    #[serde(with = "paths::json")]
    pub program: PathBuf,
    pub arguments: Vec<Vec<u8>>,
    pub copy: Option<Copying>,
    /// If the program may be an MCP server, the names that settings have for it.
    pub gateway: Option<Vec<String>>,
}

/// Puts a gateway on this process's stdin and stdout, for a server with these names. It may add to the command's variables.
pub type Interpose = fn(Vec<String>, &[Vec<u8>], &mut Command) -> anyhow::Result<()>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Copying {
    /// The granted path that is, or holds, the program.
    #[serde(with = "paths::json")]
    pub granted: PathBuf,
    #[serde(with = "paths::json")]
    pub temp: PathBuf,
}

impl Plan {
    /// `own` is the caller's descriptor of the supervisor's binary, whose path may not fit into a `#!` line.
    pub fn as_script(&self, own: RawFd) -> io::Result<File> {
        let mut script: File = File::from(memfd_create(c"start", MFdFlags::MFD_CLOEXEC)?);
        writeln!(script, "#!/proc/self/fd/{own} {ARGUMENT}\n{}", serde_json::to_string(self)?)?;
        Ok(sys::fs::reopen(&script, nix::fcntl::OFlag::O_RDONLY)?.into())
    }
}

/// If this process is the interpreter of a plan, carries it out. It returns only if that fails.
pub fn start_if_asked(interpose: Interpose) -> Option<ExitCode> {
    let [_, first, script]: [OsString; 3] = std::env::args_os().collect::<Vec<OsString>>().try_into().ok()?;
    let Err(error) = (first == ARGUMENT).then(|| start(Path::new(&script), interpose))?;
    text::say(&format!("{error:#}"));
    Some(ExitCode::from(126))
}

fn start(script: &Path, interpose: Interpose) -> anyhow::Result<std::convert::Infallible> {
    let content: Vec<u8> = fs::read(script)?;
    nix::unistd::close(paths::name(script).to_str()?.parse::<RawFd>()?)?;
    let Plan { program, arguments, copy, gateway } =
        serde_json::from_slice(content.lines().nth(1).unwrap_or_default())?;
    let failure = || format!("cannot start {}", text::path(&program));
    let file: PathBuf = copy.map_or(Ok(program.clone()), |copy| copy.make(&program)).with_context(failure)?;
    let mut words = arguments.iter().map(|word| OsStr::from_bytes(word));
    let mut command: Command = Command::new(file);
    command.arg0(words.next().unwrap_or_default()).args(words);
    gateway.map_or(Ok(()), |names| interpose(names, &arguments, &mut command)).with_context(failure)?;
    Err(command.exec()).with_context(failure)
}

impl Copying {
    /// Copies `program`. Programs find their libraries and data relative to their own file, so the copy gets the same
    /// directories above it, with a symlink to everything else that they hold. Those directories are read-only, since a
    /// file that the program wrote there would end with the session.
    fn make(&self, program: &Path) -> io::Result<PathBuf> {
        let root: PathBuf = self.temp.join(COPIES).join(hex::encode(&Sha256::digest(paths::bytes(program))[..8]));
        let mirrored = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let copy: PathBuf = mirrored(program);
        fs::create_dir_all(copy.parent().unwrap_or(&root))?;
        // Starts take turns. One that replaced the copy during another's exec would get that one killed as a swap.
        let lock: File = File::open(&root)?;
        lock.lock()?;
        let directories = program.ancestors().skip(1).take_while(|above| paths::within(above, &self.granted));
        for entry in directories.flat_map(files::list).flatten().filter(|entry| entry.path != program) {
            let link: PathBuf = mirrored(&entry.path);
            if link.symlink_metadata().is_err() {
                set_mode_above(&link, 0o700)?;
                std::os::unix::fs::symlink(&entry.path, &link)?;
            }
        }
        let real: Metadata = program.metadata()?;
        if !copy.metadata().is_ok_and(|old| old.len() == real.len() && old.modified().ok() == real.modified().ok()) {
            let draft: PathBuf = root.with_extension(std::process::id().to_string());
            fs::copy(program, &draft)?;
            File::open(&draft)?.set_modified(real.modified()?)?;
            set_mode_above(&copy, 0o700)?;
            fs::rename(&draft, &copy)?;
        }
        for below in copy.ancestors().take_while(|below| *below != root) {
            set_mode_above(below, 0o500)?;
        }
        Ok(copy)
    }
}

fn set_mode_above(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path.parent().unwrap_or(path), Permissions::from_mode(mode))
}
