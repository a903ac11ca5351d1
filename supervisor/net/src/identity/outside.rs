//! Runs the user's own git, ssh and signing programs outside the session.
//!
//! Nothing that the session can write may decide what they run. So they start in `/`, with no writable directory on
//! their `PATH`, and with the git directory that the workspace had at the start.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use base::{files, text};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bstr::ByteSlice;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use policy::files::FilePolicy;
use policy::identity::remote::Remote;
use profile::Profile;
use sys::fs::Stat;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::dial::Failure;
use crate::echo::Echoes;
use crate::swap::basic_login;

/// A person may have to touch a key, or log in with a browser.
const PATIENCE: Duration = Duration::from_secs(180);
/// A program may leave a daemon behind that keeps its stderr open.
const LAST_WORDS: Duration = Duration::from_millis(100);
const MAX_OUTPUT: u64 = 4 << 20;

/// The value of an `Authorization` header, and the secrets in it.
#[derive(Clone)]
pub struct Login {
    pub header: HeaderValue,
    /// The password, or the token.
    pub token: Vec<u8>,
    pub echoes: Echoes,
}

impl Login {
    pub fn new(header: &[u8]) -> Option<Self> {
        let mut echoes = Echoes::default();
        let word: &[u8] = header.rsplit_str(" ").next()?;
        let login: Vec<u8> = basic_login(header).unwrap_or_default();
        // A token can stand in place of the user's name, with a short or empty password.
        let token: &[u8] = login.split_once_str(":").map_or(word, |(user, password)| {
            if user.len() >= 20 && user.len() > password.len() && !user.contains(&b'@') { user } else { password }
        });
        [word, token].iter().for_each(|secret| echoes.add(secret));
        let mut header: HeaderValue = HeaderValue::from_bytes(header).ok()?;
        header.set_sensitive(true);
        Some(Self { header, token: token.to_vec(), echoes })
    }

    fn basic(user: &[u8], password: &[u8]) -> Option<Self> {
        Self::new(format!("Basic {}", STANDARD.encode([user, b":", password].concat())).as_bytes())
    }
}

/// A program that runs outside. The tracer's thread reaps every child of the supervisor, so there is no exit status.
pub struct Child {
    pub stdin: Sender,
    pub stdout: Receiver,
    pub stderr: Receiver,
}

pub async fn last_words(stderr: &mut Receiver) -> String {
    let mut words: Vec<u8> = Vec::new();
    drop(tokio::time::timeout(LAST_WORDS, stderr.take(MAX_OUTPUT).read_to_end(&mut words)).await);
    words.to_str_lossy().lines().collect::<Vec<&str>>().join("\n")
}

pub fn failure(message: String) -> Failure {
    Failure::new(StatusCode::FORBIDDEN, text::shorten(&message, 1000))
}

/// When the file was made, or else last changed.
fn birth_of(path: &Path) -> Option<i64> {
    let stat: Stat = sys::fs::stat_at(nix::fcntl::AT_FDCWD, path).ok()?;
    Some(if stat.id.born == 0 { stat.changed } else { stat.id.born })
}

pub struct Outside {
    search_path: OsString,
    /// The variables that name a program which the session could change.
    unsafe_variables: Vec<&'static str>,
    /// The time of the session's start, by the clock that stamps files.
    started: i64,
    directories: Option<[PathBuf; 2]>,
    /// A directory that the session cannot read.
    pub hidden: PathBuf,
    pub home: PathBuf,
    /// The user's addresses at the start. A session may change them, and must not choose another of their keys that way.
    pub emails: Vec<String>,
}

impl Outside {
    pub fn new(profile: &Profile, temp: &Path, hidden: &Path) -> Self {
        let policy: &FilePolicy = &profile.policy.files;
        let is_needed: bool = profile.policy.identity.signs || !profile.policy.identity.remotes.is_empty();
        let mut outside = Self {
            search_path: OsString::new(),
            unsafe_variables: Vec::new(),
            started: birth_of(temp).unwrap_or_default(),
            directories: profile.git.directories.clone(),
            hidden: hidden.to_owned(),
            home: policy.home.clone(),
            emails: ["GIT_COMMITTER_EMAIL", "EMAIL"]
                .iter()
                .flat_map(std::env::var)
                .chain(profile.git.emails.clone())
                .collect(),
        };
        let variable = |name: &str| std::env::var_os(name).filter(|_| is_needed);
        let is_safe = |path: &PathBuf| path.is_absolute() && !outside.is_in_reach(policy, path);
        let search_path =
            std::env::join_paths(std::env::split_paths(&variable("PATH").unwrap_or_default()).filter(is_safe));
        let is_unsafe = |name: &&str| variable(name).is_some_and(|it| outside.is_in_reach(policy, it.as_ref()));
        outside.unsafe_variables = ["GIT_ASKPASS", "SSH_ASKPASS"].into_iter().filter(is_unsafe).collect();
        outside.search_path = search_path.unwrap_or_default();
        outside
    }

    /// Whether the session could change what `path` leads to. In a shared temp directory, it can make any new entry.
    pub fn is_in_reach(&self, policy: &FilePolicy, path: &Path) -> bool {
        let mut way = [files::real(path), path.to_owned()].into_iter().chain(files::links_on_the_way(path));
        let is_new = |entry: &Path| birth_of(entry).is_none_or(|birth| birth >= self.started);
        !path.starts_with("/dev/null")
            && way.any(|it| policy.is_writable(&it) || policy.temp_entry(&it).is_some_and(is_new))
    }

    /// Fails if a word of `command` names a program or a file that the session could have changed.
    pub fn require_trusted(&self, policy: &FilePolicy, command: &str) -> Result<(), Failure> {
        let command = shellexpand::env_with_context_no_errors(command, |name| std::env::var(name).ok());
        let quoted: Vec<String> = shlex::split(&command).unwrap_or_default();
        let bare = command.split(|it: char| it.is_whitespace() || "\"'`;|&()<>!=".contains(it));
        for word in quoted.iter().map(|word| word.trim_start_matches('!')).chain(bare).filter(|word| !word.is_empty()) {
            let in_root =
                |path: &str| path.strip_prefix("~/").map_or(Path::new("/").join(path), |it| self.home.join(it));
            let named: Vec<PathBuf> = match word.find(['/', '~']) {
                // A path can follow a short option with no space.
                Some(start) => vec![in_root(word), in_root(&word[start..])],
                // Git puts this before the name of a credential helper.
                None => ["", "git-credential-"]
                    .iter()
                    .filter_map(|it| files::find_program(format!("{it}{word}").as_ref(), &self.search_path))
                    .collect(),
            };
            if let Some(path) = named.iter().find(|path| self.is_in_reach(policy, path)) {
                return Err(failure(format!(
                    "the session can change {}, so it is not used as you; move it elsewhere",
                    text::path(path)
                )));
            }
        }
        Ok(())
    }

    /// Starts the shell text `program` with `arguments`.
    pub fn start(&self, program: &str, arguments: &[&OsStr], variables: &[(&str, &str)]) -> Result<Child, Failure> {
        let mut command = Command::new("/bin/sh");
        // The shell gets `SIGHUP` when the supervisor ends, and passes that on to its own process group.
        let script: String = format!("trap 'kill 0' HUP; exec 3<&0; {{ {program} \"$@\"; }} <&3 3<&- & wait");
        self.unsafe_variables.iter().for_each(|name| _ = command.env_remove(name));
        command.arg("-c").arg(script).arg("sh").args(arguments).current_dir("/");
        command.env("PATH", &self.search_path).env("GIT_TERMINAL_PROMPT", "0").envs(variables.iter().copied());
        let directories = self.directories.iter().flatten().filter(|_| program.starts_with("git "));
        command.envs(["GIT_DIR", "GIT_COMMON_DIR"].into_iter().zip(directories));
        command.env_remove("GIT_WORK_TREE").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut start = || -> io::Result<Child> {
            let mut child: std::process::Child = sys::process::detach(&mut command).spawn()?;
            let pipe = |end: Option<OwnedFd>| end.ok_or(io::ErrorKind::BrokenPipe);
            Ok(Child {
                stdin: Sender::from_owned_fd(pipe(child.stdin.take().map(Into::into))?)?,
                stdout: Receiver::from_owned_fd(pipe(child.stdout.take().map(Into::into))?)?,
                stderr: Receiver::from_owned_fd(pipe(child.stderr.take().map(Into::into))?)?,
            })
        };
        start().map_err(|error| failure(format!("cannot start {program}: {error}")))
    }

    /// What a program prints for `input`, and its stderr.
    pub async fn run(&self, program: &str, arguments: &[&str], input: &[u8]) -> Result<(String, Receiver), Failure> {
        let arguments: Vec<&OsStr> = arguments.iter().map(OsStr::new).collect();
        let Child { mut stdin, stdout, stderr } = self.start(program, &arguments, &[])?;
        let (mut output, mut stdout): (Vec<u8>, _) = (Vec::new(), stdout.take(MAX_OUTPUT));
        // A program that needs no input may be gone before it is written.
        let feed = async move { drop(stdin.write_all(input).await) };
        match tokio::time::timeout(PATIENCE, async { tokio::join!(feed, stdout.read_to_end(&mut output)).1 }).await {
            Ok(Ok(_)) => Ok((output.to_str_lossy().into_owned(), stderr)),
            _ => Err(failure(format!("{program} gave no answer within {} seconds", PATIENCE.as_secs()))),
        }
    }

    /// The values that `git config` prints with these arguments.
    pub async fn config(&self, arguments: &[&str]) -> Result<Vec<String>, Failure> {
        let (output, _) = self.run("git config -z", arguments, b"").await?;
        Ok(output.split_terminator('\0').map(str::to_owned).collect())
    }

    pub async fn setting(&self, key: &str) -> Result<Option<String>, Failure> {
        Ok(self.config(&["--get", key]).await?.pop().filter(|value| !value.is_empty()))
    }

    /// The login that the user's own git would send to `remote`: from a header, from the URL, or from a helper.
    pub async fn login(&self, policy: &FilePolicy, remote: &Remote) -> Result<Option<Login>, Failure> {
        let url: String = remote.to_string();
        let headers: Vec<String> = self.config(&["--get-urlmatch", "http.extraheader", &url]).await?;
        let mut named = headers.iter().filter_map(|header| header.split_once(':'));
        if let Some((_, value)) = named.find(|(name, _)| name.eq_ignore_ascii_case("authorization")) {
            return Ok(Login::new(value.trim().as_bytes()));
        }
        let decoded = |text: &str| percent_decode_str(text).collect::<Vec<u8>>();
        let (user, password) = remote.login.as_deref().map_or(("", ""), |it| it.split_once(':').unwrap_or((it, "")));
        if !password.is_empty() || user.len() >= 20 && !user.contains("%40") {
            return Ok(Login::basic(&decoded(user), &decoded(password)));
        }
        self.config(&["--get-regexp", r"^(credential\..*helper|core\.askpass)$"])
            .await?
            .iter()
            .try_for_each(|it| self.require_trusted(policy, it))?;
        let user: String = if user.is_empty() { String::new() } else { format!("{user}@") };
        let asked: String = format!("url={}\n\n", url.replacen("://", &format!("://{user}"), 1));
        let (answer, _) = self.run("git credential fill", &[], asked.as_bytes()).await?;
        let field = |name: &str| answer.lines().find_map(|line| line.strip_prefix(name)).map(str::as_bytes);
        Ok(field("username=").zip(field("password=")).and_then(|(user, password)| Login::basic(user, password)))
    }
}
