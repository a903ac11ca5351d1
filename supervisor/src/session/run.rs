//! Sets a session up, runs it, and clears up after it.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::tasks::Image;
use super::{Session, record, signals, summary, tracer};
use crate::broker::{Broker, Outside, Service};
use crate::confine::filter::Filter;
use crate::confine::kernel::{self, Kernel};
use crate::confine::table::Mode;
use crate::confine::{Reads, landlock};
use crate::net::Network;
use crate::policy::files::FilePolicy;
use crate::profile::{Options, Profile, Setting};
use crate::progress::Progress;
use crate::repository::Repository;
use crate::snapshot::store::Store;
use crate::snapshot::{self, Rebuildable, Recorder};
use crate::state::{Places, Record, SessionFolder};
use crate::sys::launch::{self, Plan};
use crate::{audit, files, sys, text};

pub struct Request<'a> {
    pub places: &'a Places,
    pub workspace: &'a Path,
    pub options: &'a Options,
    pub audit: &'a audit::Options,
    pub reads: Reads,
    pub quiet: bool,
    pub command: &'a [OsString],
}

/// The session's private temp folder, removed with all that it holds.
struct Temp(PathBuf);

impl Temp {
    fn create() -> anyhow::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let made = builder.prefix("supervise-").permissions(std::fs::Permissions::from_mode(0o700)).tempdir();
        Ok(Self(files::real(&made.context("cannot make a temp folder; set TMPDIR to a writable folder")?.keep())))
    }
}

impl Drop for Temp {
    fn drop(&mut self) {
        if let Err(error) = files::remove_tree(&self.0) {
            summary::say(&format!("cannot remove {}: {error}", text::path(&self.0)));
        }
    }
}

/// Returns the exit status.
pub fn run(request: &Request<'_>) -> anyhow::Result<u8> {
    ensure!(
        !sys::notify::already_supervised(),
        "this is already a supervised session, and the kernel allows one supervisor; run the command directly"
    );
    std::panic::set_hook(Box::new(|panic| super::abort(&format!("internal error: {panic}"))));
    let kernel = Kernel::probe()?;
    kernel::drop_capabilities().context("cannot drop capabilities")?;
    sys::fs::withhold_inherited_descriptors()?;
    let signal_mask = signals::block()?;
    let compile = |udp: bool| -> anyhow::Result<_> {
        let filter =
            Arc::new(Filter::new(Mode { reads: request.reads, scoped_signals: kernel.scopes_signals(), udp })?);
        let compiling = filter.clone();
        Ok((filter, thread::Builder::new().spawn(move || compiling.program())?))
    };
    // A third of the start-up time, so it runs beside the rest.
    let early = compile(request.options.allow_udp)?;
    let name = &request.command[0];
    let Some(mut program) = find(name) else {
        summary::say(&format!("{}: command not found", text::word(name.as_bytes())));
        return Ok(127);
    };

    let current_folder = std::env::current_dir().context("cannot find the current folder")?;
    let (temp, repository) = (Temp::create()?, Repository::around(request.workspace));
    let setting = Setting {
        places: request.places,
        workspace: request.workspace,
        current_folder: &current_folder,
        temp: &temp.0,
        program: Some(&current_folder.join(&program)),
    };
    let mut profile = Profile::load(request.options, &setting)?;
    let (filter, compiled) =
        if profile.policy.network.udp == request.options.allow_udp { early } else { compile(true)? };
    check_enforceable(request, &profile.policy.files)?;
    // One that cannot be made is a grant of a missing path, which weakens nothing.
    profile.create.iter().for_each(|folder| _ = nix::unistd::mkdir(folder, nix::sys::stat::Mode::S_IRWXU));
    announce(request, &profile);

    let mut words: Vec<Vec<u8>> = request.command.iter().map(|word| word.as_bytes().to_vec()).collect();
    words.splice(1..1, profile.arguments.iter().map(|argument| argument.clone().into_bytes()));
    let command_line = text::shorten(&text::command_line(&words), 1000);
    let environment = profile.environment();
    let (network, server) = Network::new(std::mem::take(&mut profile.credentials))?;
    let environment = complete(environment, &temp.0, &network)?;
    for (credential, url) in network.base_urls() {
        words.splice(1..1, credential.arguments.iter().map(|argument| argument.replace("{url}", &url).into_bytes()));
    }
    // A name that JSON cannot hold only means that nobody removes the folder after a kill.
    let record =
        Record { temp: temp.0.to_str().map(PathBuf::from), ..Record::new(request.workspace, command_line.clone()) };
    let folder = SessionFolder::create(request.places, record)?;
    let store = Store { places: request.places.clone(), limits: profile.limits };
    let layers = landlock::build(kernel, &profile.policy, request.reads, &folder.path)?;
    let trail = record::open(request, &profile, &folder)?;
    let session = Arc::new(Session {
        kernel,
        filter,
        policy: profile.policy,
        trail,
        tasks: Mutex::default(),
        network,
        answering: Mutex::default(),
        signals: signals::Seen::default(),
    });
    record::start(&session, command_line, None)?;
    server.start(session.clone())?;
    let recorder = Recorder::create(&store, &folder)?;
    keep_house(store.clone())?;
    let outside = Outside::start(layers.loose)?;
    let broker = Broker::new(session.clone(), recorder, Rebuildable::new(profile.rebuildable), repository, outside)?;

    // As `execvp` does with a script that has no `#!` line.
    if is_bare_script(&program) {
        words.splice(
            ..1,
            [b"sh".to_vec(), std::mem::replace(&mut program, "/bin/sh".into()).into_os_string().into_vec()],
        );
    }
    let plan = Plan {
        program: &CString::new(program.into_os_string().into_vec())?,
        arguments: &words.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?,
        environment: &environment,
        ruleset: layers.session.as_fd(),
        filter: &compiled.join().map_err(|_| anyhow!("cannot compile the filter"))??,
        signal_mask,
    };
    prctl::set_child_subreaper(true)?;
    let (started, root) = mpsc::channel::<Pid>();
    let forwarding = session.clone();
    thread::Builder::new().spawn(move || root.recv().map(|root| signals::forward(&forwarding, root)))?;
    let confined = || -> anyhow::Result<(u8, Option<Errno>, Arc<Service>)> {
        layers.outer.apply()?;
        let (child, listener) = launch::launch(&plan)?;
        session.tasks.lock().begin(child.pid, Image::supervisor());
        // Only now, because the command must not inherit either.
        prctl::set_dumpable(false)?;
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let serving = broker.serve(listener)?;
        started.send(child.pid)?;
        let ending = tracer::follow(&session, child.pid)?;
        Ok((ending, child.exec_error(), serving))
    };
    let Ok(result) = thread::scope(|scope| scope.spawn(confined).join()) else { bail!("the tracer failed") };
    let (ending, exec_error, broker) = result?;

    let status = match exec_error {
        Some(error) => {
            summary::say(&format!("cannot run {}: {}", text::word(name.as_bytes()), error.desc()));
            if error == Errno::ENOENT { 127 } else { 126 }
        }
        None => ending,
    };
    let changes = broker
        .close()
        .context("the broker does not answer")
        .and_then(|mut recorder| snapshot::finish(&mut recorder, &store, &folder, true));
    record::end(&session, status);
    summary::print(&session, changes, &profile.notable, request.quiet && exec_error.is_none());
    if let Some(name) =
        session.network.unused_keys().first().filter(|_| status != 0 && !request.quiet && exec_error.is_none())
    {
        summary::say(&format!(
            "${name} held a placeholder, which was never used; if the agent has its own base URL, see `--env {name}`"
        ));
    }
    drop(temp);
    // Without these, `gc` and the next session do the same.
    let _ = folder.mark_ended();
    let _ = store.is_collection_due().then(|| store.collect(None));
    signals::end_as_interrupted(&session, status);
    Ok(status)
}

fn find(name: &OsString) -> Option<PathBuf> {
    match name.as_bytes().contains(&b'/') {
        true => Some(name.into()),
        false => files::find_program(name, &std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into())),
    }
}

/// Archives earlier sessions while this one runs. It may be cut off at any point.
fn keep_house(store: Store) -> std::io::Result<()> {
    const DELAY: Duration = Duration::from_secs(5);
    let work = move || {
        thread::sleep(DELAY);
        let _ = sys::process::lower_own_priority();
        let _ = store.collect(Some(&mut Progress::hidden()));
    };
    thread::Builder::new().spawn(work).map(drop)
}

fn is_bare_script(program: &Path) -> bool {
    let is_text = |content: Vec<u8>| !content.starts_with(b"#!") && !content.contains(&0);
    let is_small = program.metadata().is_ok_and(|file| file.mode() & 0o111 != 0 && file.len() <= 1 << 16);
    is_small && files::read_small(program, 1 << 16).is_ok_and(is_text)
}

fn check_enforceable(request: &Request<'_>, policy: &FilePolicy) -> anyhow::Result<()> {
    for (folder, variable) in [(&request.places.state, "XDG_STATE_HOME"), (&request.places.config, "XDG_CONFIG_HOME")] {
        ensure!(
            !policy.is_writable(folder),
            "the session could change {}, where supervise keeps its own files; start in a project's folder and \
             grant no parent of it, or point {variable} elsewhere",
            text::path(folder)
        );
    }
    ensure!(
        request.reads == Reads::Brokered
            || !policy.rules.iter().any(|(rule, condition)| rule.locked && condition.on_read),
        "the machine's policy locks a rule about reading, which `--reads kernel` would not enforce"
    );
    Ok(())
}

fn announce(request: &Request<'_>, profile: &Profile) {
    // A weaker promise is told even with `--quiet`.
    if request.reads == Reads::Kernel {
        summary::say(
            "--reads kernel: secrets in the workspace can be read, and host names resolve only through the proxy",
        );
    }
    profile.warnings.iter().for_each(|warning| summary::say(&text::escape(warning.as_bytes())));
    if profile.policy.network.udp {
        summary::say("UDP is allowed: the session can send datagrams to any host, unjudged and unrecorded");
    }
    for port in &profile.policy.network.listen {
        summary::say(&format!("port {port} is open: whoever connects to it can be sent anything"));
    }
    if !request.quiet {
        profile.notices.iter().for_each(|notice| summary::say(&text::escape(notice.as_bytes())));
    }
}

fn complete(
    mut variables: BTreeMap<OsString, OsString>,
    temp: &Path,
    network: &Network,
) -> anyhow::Result<Vec<CString>> {
    network.add_variables(&mut variables);
    variables.insert("TMPDIR".into(), temp.into());
    // Root has no capability here, and tar would fail to give files away.
    if nix::unistd::geteuid().is_root() {
        variables.entry("TAR_OPTIONS".into()).or_insert("--no-same-owner".into());
    }
    let joined = |(name, value): (OsString, OsString)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'='));
    variables.into_iter().map(joined).collect::<Result<_, _>>().context("an environment variable holds a NUL byte")
}
