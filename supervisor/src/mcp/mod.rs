//! The gateway: a stdio MCP server in front of the real one. `docs/mcp.md` describes it.

mod client;
mod entry;
mod gateway;
mod http;
mod judge;
mod message;
mod methods;
mod nested;
mod pins;
pub(crate) mod server;
mod stdio;
mod translate;
mod transport;
mod withheld;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use base::logging::LogError;
use base::sha256::digest;
use base::state::{Places, SessionDir};
use base::text::say;
use base::{paths, text};
use enforce::held::HeldStore;
use enforce::tasks::Caller;
use enforce::vault::Secret;
use gateway::{Gateway, Settings};
pub use http::run_if_asked as run_bridge_if_asked;
pub(crate) use http::{Endpoint, endpoint};
use inspect::ParserPool;
use judge::{Judge, OwnSession, Server};
pub use nested::interpose;
use nested::{Hello, Link, OuterSession};
pub(crate) use nested::{Service, may_read, wrapping};
use nix::unistd::Pid;
pub(crate) use pins::Pins;
use profile::{Options, Profile};
use translate::Translator;
use transport::{BlockingIo, PipeUntilExit};
use withheld::Keeper;

use crate::session;
use crate::session::{LiveSession, Request};
use crate::stage::{Landing, PathMap, Stage};

pub(crate) struct Plan<'a> {
    /// The session request, which describes the real workspace.
    pub request: &'a Request<'a>,
    /// The server's command, or its URL.
    pub words: &'a [OsString],
    /// For a server that is reached over HTTP, its endpoint and the values of `--header`.
    pub remote: Option<(&'a Endpoint, &'a [String])>,
    pub name: String,
    pub pins: Pins,
    pub is_staged: bool,
    pub call_timeout: Duration,
}

/// Everything that is set up before the server starts.
struct Prepared {
    settings: Settings,
    stage: Option<Stage>,
    client: [File; 3],
}

/// Runs the server behind the gateway, and returns the server's exit status.
pub(crate) fn run(plan: Plan<'_>) -> anyhow::Result<u8> {
    if sys::notify::already_supervised() { run_nested(plan) } else { run_session(plan) }
}

fn own_arguments() -> Vec<Vec<u8>> {
    std::env::args_os().skip(1).map(OsString::into_vec).collect()
}

impl Plan<'_> {
    fn identity(&self) -> Vec<u8> {
        let words = self.words.iter().map(|word| word.as_bytes());
        words.chain([paths::bytes(self.request.workspace)]).collect::<Vec<&[u8]>>().join(&0)
    }

    fn server(&self, directory: PathBuf) -> anyhow::Result<Server> {
        let inspector: Arc<ParserPool> = Arc::new(ParserPool::pinned(self.request.workspace)?);
        Ok(Server { name: self.name.clone(), identity: self.identity(), directory, inspector, reads_scripts: true })
    }

    /// Makes the copy. Also returns `command` with the paths of that copy.
    fn prepare(mut self, profile: &Arc<Profile>, command: &[OsString]) -> anyhow::Result<(Prepared, Vec<OsString>)> {
        self.pins.load()?;
        let Self { request, name, pins, is_staged, call_timeout, .. } = self;
        let create = || Stage::create(request.places, profile.clone(), format!("mcp {name}"));
        let stage: Option<Stage> = is_staged.then(create).transpose()?;
        let translator: Translator = Translator {
            path_map: stage.as_ref().map(|stage| stage.path_map().clone()),
            home: request.places.home.clone(),
            secrets: profile.policy.secrets.clone(),
        };
        let path_in_copy = |word: &OsString| {
            translator.path_in_copy(word.as_bytes()).map_or_else(|| word.clone(), PathBuf::into_os_string)
        };
        // The program's path is not resolved, because a program that is a symlink into the workspace must still be started
        // by its own name.
        let words: Vec<OsString> = command[..1].iter().cloned().chain(command[1..].iter().map(path_in_copy)).collect();
        let settings: Settings = Settings { name, translator, pins, call_timeout, is_headless: request.flags.headless };
        Ok((Prepared { settings, stage, client: stdio::copies()? }, words))
    }

    /// The directory of the real workspace that the server's relative paths start from.
    fn directory(&self) -> anyhow::Result<PathBuf> {
        let current: PathBuf = std::env::current_dir().context("cannot find the current directory")?;
        let is_kept: bool = !self.is_staged || paths::within(&current, self.request.workspace);
        Ok(if is_kept { current } else { self.request.workspace.to_owned() })
    }
}

fn run_session(plan: Plan<'_>) -> anyhow::Result<u8> {
    let given: &Request<'_> = plan.request;
    let mut options: Options = Options { server_id: Some(digest(&plan.identity())), ..given.options.clone() };
    options.allow_host.extend(plan.remote.map(|(endpoint, _)| endpoint.hosts.clone()));
    let profile: Arc<Profile> =
        Arc::new(Profile::without_session(&options, given.places, given.workspace, None)?.with_all_links()?);
    let mut secrets: Vec<Secret> = Vec::new();
    let command: Vec<OsString> = match plan.remote {
        Some((endpoint, headers)) => endpoint.command(headers, Some(&mut secrets))?,
        None => {
            secrets = entry::pass(&profile, &own_arguments(), &mut options)?;
            plan.words.to_vec()
        }
    };
    let server: Server = plan.server(plan.directory()?)?;
    let local_channels = approval::local_channels(given.places, &profile.approval);
    let (prepared, words) = plan.prepare(&profile, &command)?;
    let has_terminal = stdio::leave_terminal().context("cannot leave the client's terminal")?;
    let path_map: Option<PathMap> = prepared.settings.translator.path_map.clone();
    let (swap, pipes) = stdio::Swap::new().context("cannot make the server's pipes")?;
    let (waiting, served) = (RefCell::new(Some((prepared, pipes, server, local_channels))), RefCell::new(Ok(())));
    let on_start = |session: &Arc<LiveSession>, root: Pid| {
        let Some((prepared, pipes, server, local_channels)) = waiting.take() else { return };
        let signal = |signal: i32| session.tasks.write().signal_all(signal);
        let directory = SessionDir::named(given.places, &session.id).inspect_err(|_| signal(libc::SIGKILL));
        *served.borrow_mut() = directory.and_then(|directory| {
            let mut judge: OwnSession = OwnSession {
                profile: profile.clone(),
                server,
                caller: Caller::supervisor(),
                session: session.clone(),
                keeper: Keeper::new(HeldStore::of_session(&directory)),
                local_channels,
            };
            if has_terminal && !prepared.settings.is_headless {
                judge.enable_local_channels();
            }
            prepared.serve(Box::new(judge), root, pipes, || swap.restore_stderr(), signal)
        });
    };
    let request = Request { options: &options, secrets: &secrets, on_start: Some(&on_start), ..*given };
    let status = session::reported(&request, |reporter| match path_map {
        Some(path_map) => path_map.run(&request, &words, reporter),
        None => session::run(&request, &words, reporter),
    });
    served.into_inner().and(status)
}

/// The profile of a gateway inside a session, which serves for its copy and its server's variables. The files that are
/// closed to the session are left out. Their rules hold all the same, since the supervisor has read them.
fn nested_profile(request: &Request<'_>) -> anyhow::Result<Arc<Profile>> {
    let nowhere: &Path = Path::new("/nonexistent/supervise");
    let has_configuration: bool = may_read(&request.places.config.join("config.toml"));
    let config: PathBuf = if has_configuration { request.places.config.clone() } else { nowhere.join("config") };
    let places: Places = Places { config, state: nowhere.join("state"), ..request.places.clone() };
    let options: Options = Options { is_nested: true, ..request.options.clone() };
    Profile::without_session(&options, &places, request.workspace, None).map(Arc::new).map_err(|error| {
        match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => anyhow!("{error:#}; start the outer session with `--read` for it"),
            _ => error,
        }
    })
}

/// Runs the gateway inside another session. The kernel allows only one supervisor, so the server is a plain child that
/// the outer session confines.
fn run_nested(plan: Plan<'_>) -> anyhow::Result<u8> {
    let options: &Options = plan.request.options;
    let (link, welcome) = Link::open(Hello {
        names: vec![plan.name.clone()],
        command: plan.words.iter().map(|word| word.as_bytes().to_vec()).collect(),
        directory: plan.directory()?.into(),
        arguments: own_arguments(),
    })?;
    // The copy belongs in the session's temp directory, and most clients do not pass the variable for that on.
    let temp = welcome.variables.iter().find(|(name, _)| name == "TMPDIR" && std::env::var_os(name).is_none());
    if let Some((name, value)) = temp {
        let error: io::Error =
            Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).env(name, value).exec();
        return Err(error).context("cannot start the gateway again");
    }
    let profile: Arc<Profile> = nested_profile(plan.request)?;
    // A warning about a weaker guarantee is printed even with `--quiet`.
    say(
        "inside a session: that judges and records the calls, but the server can do all that the session can, and tools \
         are pinned for this run alone",
    );
    profile.notices.iter().for_each(|notice| say(&text::escape(notice.as_bytes())));
    let mut variables: BTreeMap<OsString, OsString> = profile.environment();
    // The bridge is this program, and reads the variables that its headers name.
    variables.extend(std::env::vars_os().filter(|_| plan.remote.is_some()));
    variables.extend(welcome.variables.iter().chain(&welcome.offline).cloned());
    let given = options.env.iter().filter_map(|given| given.split_once('=')).map(|(a, b)| (a.to_owned(), b.to_owned()));
    variables
        .extend(entry::present(welcome.declared.clone()).into_iter().chain(given).map(|(a, b)| (a.into(), b.into())));
    let has_own_rules: bool = options.profile.is_some() || !options.shield.is_empty();
    let own_server: Option<Server> = has_own_rules.then(|| plan.server(plan.directory()?)).transpose()?;
    let judge: OuterSession = OuterSession::new(link, welcome, own_server.map(|server| (profile.clone(), server)));
    let command: Vec<OsString> =
        plan.remote.map_or_else(|| Ok(plan.words.to_vec()), |(endpoint, headers)| endpoint.command(headers, None))?;
    let (prepared, words) = plan.prepare(&profile, &command)?;
    let path_map: Option<&PathMap> = prepared.settings.translator.path_map.as_ref();
    let to_copy = |word: &OsString| {
        path_map.map_or_else(|| word.clone(), |path_map| OsString::from_vec(path_map.inward_word(word.as_bytes())))
    };
    let mut command = Command::new(to_copy(&words[0]));
    command.args(words[1..].iter().map(to_copy)).env_clear();
    command.envs(variables.iter().map(|(name, value)| (name, to_copy(value))));
    path_map.iter().for_each(|path_map| _ = command.current_dir(path_map.current_directory()));
    let mut child = match command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
        Ok(child) => child,
        Err(error) => {
            say(&format!("cannot run {}: {error}", text::word(words[0].as_bytes())));
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((input, output), log) = pipes.context("the server has no pipes")?;
    let pid = Pid::from_raw(child.id() as i32);
    let signal = |signal: i32| sys::process::signal(pid, signal).log_error();
    let served = prepared.serve(Box::new(judge), pid, [input.into(), output.into(), log.into()], || (), signal);
    let status = child.wait()?;
    served.map(|()| status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)
}

impl Prepared {
    /// Serves until the server has ended. `has_run` is called once the server no longer shares our file descriptor
    /// table.
    fn serve(
        self,
        judge: Box<dyn Judge>,
        root: Pid,
        [input, output, log]: [OwnedFd; 3],
        has_run: impl Fn(),
        signal: impl Fn(i32),
    ) -> anyhow::Result<()> {
        let Self { settings, mut stage, client: [from_client, to_client, stderr] } = self;
        let process = match sys::process::pidfd(root) {
            Err(nix::Error::ESRCH) => None,
            process => Some(Arc::new(process.inspect_err(|_| signal(libc::SIGKILL))?)),
        };
        // Only a session of our own writes to the server's stderr too.
        let (log_translator, is_foreign) = (settings.translator.clone(), AtomicBool::new(judge.trail().is_none()));
        let copy: Option<&mut Stage> = stage.as_mut();
        let mut judge: Box<dyn Judge> = std::thread::scope(|scope| {
            let log = PipeUntilExit::new(log, process.clone());
            let relay = || stdio::relay_log(log, stderr, &log_translator, || is_foreign.load(Ordering::SeqCst));
            let relay = std::thread::Builder::new().name("mcp-relay".to_owned()).spawn_scoped(scope, relay);
            let client = (BlockingIo(from_client), BlockingIo(to_client));
            let server = (PipeUntilExit::new(output, process), input.into());
            let mut started =
                relay.and_then(|relay| Ok((relay, Gateway::start(settings, judge, copy, client, server)?)));
            if let Ok((_, gateway)) = &mut started {
                let has_run = |is_alive: bool| {
                    has_run();
                    is_foreign.fetch_or(is_alive, Ordering::SeqCst);
                };
                gateway.serve(has_run, &signal);
            }
            // A server whose output has ended is of no more use, and nothing may change the copy from here on.
            signal(libc::SIGKILL);
            started.map(|(relay, mut gateway)| {
                gateway.after_server(&relay.join().unwrap_or_default());
                gateway.judge
            })
        })?;
        if let Some(stage) = stage {
            let landing: Landing = stage.finish(judge.trail())?;
            landing.objections().iter().filter(|_| !landing.is_whole()).for_each(|line| say(line));
            judge.keep(&landing).advice().iter().for_each(|advice| say(advice));
        }
        Ok(())
    }
}
