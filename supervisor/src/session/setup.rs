//! Everything that a session needs before its first process starts.

use std::fs::File;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::{Context, anyhow, ensure};
use approval::Approvals;
use base::disk::RealDisk;
use base::logging::LogError;
use base::state::{Record, SessionDir};
use base::text::say;
use base::{files, random, text};
use enforce::broker::{Broker, UnconfinedWorker, Versions};
use enforce::confine::filter::Filter;
use enforce::confine::kernel::Kernel;
use enforce::confine::landlock::Layers;
use enforce::confine::table::Mode;
use enforce::confine::{Reads, kernel, landlock};
use enforce::gate::{AuditOnly, Explanations, Failures};
use enforce::held::HeldStore;
use enforce::limits::Limits;
use enforce::listeners::Listeners;
use enforce::vault::Vault;
use enforce::wrapping::Wrapping;
use enforce::{CurrentPolicy, ExecObserver, Session};
use inspect::ParserPool;
use net::Network;
use nix::sys::signal::SigSet;
use parking_lot::{Mutex, RwLock};
use policy::files::FilePolicy;
use policy::grant::Grant;
use policy::path_set::PathSet;
use profile::{Options, Profile, Setting};
use rustc_hash::FxHashSet;
use serde_json::{Value, json};
use store::cap::Store;
use store::{Rebuildable, Recorder};
use sys::launch::Exec;

use super::command::Command;
use super::grants::Grants;
use super::probe_check::ProbeCheck;
use super::{LiveSession, Request, record, signals};
use crate::cache::{self, Mirrors};
use crate::canary::integrity::Comparison;
use crate::canary::{Decoys, integrity};
use crate::mcp::Service;
use crate::stage::PathMap;

/// The session's private temp directory. Dropping it removes the directory and its contents.
pub struct Temp(PathBuf);

impl Temp {
    /// Picks the path, which the policy needs. The directory is created later, so that an interrupted start leaves none
    /// behind.
    fn choose_path() -> anyhow::Result<PathBuf> {
        let parent: PathBuf = std::path::absolute(std::env::temp_dir()).context("cannot find the temp directory")?;
        Ok(files::real(&parent).join(format!("supervise-{}", random::token::<5>()?)))
    }

    fn create(path: &Path) -> anyhow::Result<Self> {
        let made = std::fs::DirBuilder::new().mode(0o700).create(path);
        made.context("cannot make a temp directory; set TMPDIR to a writable directory")?;
        Ok(Self(path.to_owned()))
    }
}

impl Drop for Temp {
    fn drop(&mut self) {
        if let Err(error) = files::remove_tree(&self.0) {
            say(&format!("cannot remove {}: {error}", text::path(&self.0)));
        }
    }
}

/// The resources that are needed until the session is over.
pub struct Resources {
    pub session: Arc<LiveSession>,
    pub directory: SessionDir,
    pub parsers: Arc<ParserPool>,
    pub store: Store,
    pub notable: PathSet,
    pub git: profile::git::Settings,
    pub settings: Option<Comparison>,
    pub grants: Grants,
    pub temp: Temp,
    _cache_lock: File,
}

/// The values that the tracer thread consumes to start the session.
pub struct Start {
    /// The command to execute, or `None` if only the canary runs.
    pub exec: Option<Exec>,
    pub layers: Layers,
    pub filter: Vec<u8>,
    pub signal_mask: SigSet,
    pub broker: Arc<Broker>,
    pub decoys: Decoys,
    /// The snapshot recorder that replaces the canary's recorder once the canary has run.
    pub recorder: Recorder,
    /// The details for the start record.
    pub details: Value,
}

pub fn set_up(request: &Request<'_>, mut command: Option<Command>) -> anyhow::Result<(Resources, Start)> {
    let kernel = Kernel::probe()?;
    let probe_check = request.flags.probes.then(ProbeCheck::load).transpose()?.map(Arc::new);
    kernel::drop_capabilities().context("cannot drop capabilities")?;
    sys::fs::withhold_inherited_descriptors()?;
    let (signal_mask, reads, places) = (signals::block()?, request.flags.reads, request.places.clone());
    let compile = move |udp: bool| -> anyhow::Result<(Filter, Vec<u8>)> {
        let filter = Filter::new(Mode { reads, scoped_signals: kernel.scopes_signals(), udp })?;
        filter.program().map(|program| (filter, program))
    };
    // A repository above a staged copy has nothing to do with it.
    let may_have_git: bool = request.options.origin.is_none() || request.workspace.join(".git").is_dir();
    let parsers = Arc::new(ParserPool::new(may_have_git.then_some(request.workspace))?);
    let udp: bool = request.options.allow_udp;
    parsers.start_early()?;
    let aside = move || (compile(udp), integrity::binary(&places));
    let aside = base::threads::spawn("compile-filter", aside)?;

    let current_directory = std::env::current_dir().context("cannot find the current directory")?;
    let path_map = request.options.origin.as_ref().map(|origin| PathMap::between(origin, request.workspace));
    let temp_path: PathBuf = Temp::choose_path()?;
    path_map.iter().zip(&mut command).for_each(|(path_map, command)| command.move_into(path_map, &current_directory));
    let program = command.as_ref().map(|command| current_directory.join(&command.program));
    let (places, workspace) = (request.places, request.workspace);
    let setting = Setting {
        places,
        workspace,
        current_directory: &current_directory,
        temp: &temp_path,
        program: program.as_deref(),
    };
    let options = profile::Options { kernel_reads: reads == Reads::Kernel, ..request.options.clone() };
    let mut profile = signals::interruptible(&signal_mask, || Profile::load(&options, &setting))??;
    let accounts: Vec<(PathBuf, Vec<u8>)> = signals::interruptible(&signal_mask, super::accounts::substitutes)?;
    signals::interruptible(&signal_mask, base::account::user)?;
    let temp = Temp::create(&temp_path)?;
    check_enforceable(request, &profile)?;
    let cache_lock: File = cache::open(&profile.own).with_context(|| {
        format!("cannot make {}; set XDG_CACHE_HOME to a writable directory", text::path(&profile.own.cache))
    })?;
    // Errors are ignored: a directory that cannot be created leaves a grant of a missing path, which weakens nothing.
    for directory in &profile.create {
        match directory.starts_with(&profile.own.data) {
            true => files::private_directory(directory).log_error(),
            false => nix::unistd::mkdir(directory, nix::sys::stat::Mode::S_IRWXU).log_error(),
        }
    }
    let run_limits = super::run_limits::RunLimits::new(request, &mut profile)?;
    let audit_only: AuditOnly = run_limits.rollout.apply(&mut profile.policy)?;
    announce(request, &profile);
    let is_asked: bool = !profile.never_asks && !profile.approval.remote_only && !request.options.is_server;
    profile.policy.network.asks |= is_asked && request.flags.has_person();
    let given: Vec<Grant> = command.iter().flat_map(|command| command.grants(&profile)).collect();

    let wrapping: Option<Wrapping> = command.as_ref().map(|it| crate::mcp::wrapping(request, &profile, &it.words()));
    command.iter_mut().for_each(|command| command.adapt(&profile));
    let shown = command.as_ref().map_or("(the canary alone)".to_owned(), Command::shown);
    let (home, here): (PathBuf, PathBuf) = (places.home.clone(), std::env::current_dir().unwrap_or_default());
    let resolve = move |file: &str| files::real(&file.strip_prefix("~/").map_or(here.join(file), |it| home.join(it)));
    let key: String = super::placeholder_key::load(places)?;
    let vault: Arc<Vault> = Arc::new(Vault::new(key, request.options.reveal.clone(), resolve));
    request.secrets.iter().for_each(|secret| vault.add(secret.clone()));
    let (network, server) = Network::new(&profile, &vault, &temp.0, &places.state)?;
    (reads == Reads::Kernel).then(|| network.write_roots()).transpose()?;
    let network: Arc<Network> = Arc::new(network);
    let approvals = Arc::new(Approvals::new(places, profile.approval.clone(), request.flags.is_headless())?);
    request.channel.iter().for_each(|&channel| approvals.add_channel(channel.clone()));
    let exec = command.map(|command| command.prepare(&mut profile, &temp.0, &network)).transpose()?;
    // A temp path that is not UTF-8 cannot be stored in JSON. The only effect is that it is not removed after a kill.
    let real_workspace = request.options.origin.as_deref().unwrap_or(workspace);
    let directory = SessionDir::create(
        places,
        Record { temp: temp.0.to_str().map(PathBuf::from), ..Record::new(real_workspace, shown) },
    )?;
    // In a staged session, the watched settings are those of the real workspace and not those of the copy.
    let unstaged = || Options { origin: None, ..request.options.clone() };
    let real = path_map
        .as_ref()
        .map(|path_map| Profile::load(&unstaged(), &Setting { workspace: &path_map.origin, ..setting }));
    let real: Option<Profile> = real.transpose()?;
    let settings = exec.as_ref().map(|_| compare_settings(request, real.as_ref().unwrap_or(&profile), &parsers));
    if !request.flags.quiet {
        super::news::tell(places, &profile.launch_notices, settings.as_ref());
    }
    let (withheld, has_agent): (Vec<String>, bool) = (profile.withheld_variables(), profile.is_for_agent());
    let mut details = json!({
        "withheld_variables": withheld,
        "version": env!("CARGO_PKG_VERSION"),
        "policy_sha256": profile.hash(&temp.0),
        "reads": if reads == Reads::Kernel { "kernel" } else { "brokered" },
        "kernel": kernel.describe(),
        "staged_from": path_map.as_ref().map(|path_map| text::path(&path_map.origin)),
        "probes": probe_check.as_deref().map(ProbeCheck::describe),
        "settings": settings.as_ref().map(|settings| json!({"sha256": settings.now, "changes": settings.changes()})),
    });
    record::describe_policy(&mut details, places, &profile)?;
    let trail = record::open(request, &mut profile, &directory, exec.is_some())?;
    let (decoys, canary_recorder) =
        Decoys::create(&mut profile.policy, places, &directory, &temp.0, reads == Reads::Brokered)?;
    let grants: Grants = Grants::start(request, &directory, &mut profile, given);
    details["grants"] = grants.describe().into();
    let private_paths: FxHashSet<PathBuf> = profile.policy.files.with_private_keys().cloned().collect();
    let private_store: HeldStore = HeldStore::of_workspace(places, real_workspace);
    files::private_directory(&private_store.0)
        .with_context(|| format!("cannot make {}", text::path(&private_store.0)))?;
    let mut layers =
        landlock::build(kernel, &profile.policy, reads, [&directory.path, &private_store.0], &grants.spare)?;
    let versions: Versions =
        Versions::new(HeldStore::of_session(&directory), private_store, private_paths, places.clone());
    let mirrors: Mirrors = Mirrors::new(std::mem::take(&mut profile.mirrors))?;
    let (early, binary_hash) = aside.join().map_err(|_| anyhow!("cannot compile the filter"))?;
    let (filter, compiled) = if profile.policy.network.udp == udp { early } else { compile(true) }?;
    details["binary_blake3"] = binary_hash.context("cannot hash the binary")?.into();
    let exec_observer: Option<ExecObserver> = probe_check
        .clone()
        .map(|probe_check| -> ExecObserver { Box::new(move |pid, name| probe_check.expect_exec(pid, name)) });
    let gateways: Service = Service::new(&profile, &directory);
    let core: Arc<Session> = Arc::new(Session {
        id: directory.record.id.clone(),
        kernel,
        filter,
        policy: CurrentPolicy::new(profile.policy),
        link_search: Default::default(),
        limits: Limits { processes: run_limits.limits.most.processes, file_size: run_limits.limits.most.file_size },
        audit_only,
        trail,
        tasks: RwLock::default(),
        pause: Default::default(),
        debug_orders: Default::default(),
        listeners: Listeners::new(places),
        vault,
        // An MCP server is meant to get next to no variables.
        explanations: Explanations::new(if request.options.is_server { &[] } else { &withheld }),
        failures: Failures::new(has_agent),
        disk: RealDisk::for_session()?,
        accounts,
        inspector: parsers.clone(),
        approver: approvals.clone(),
        dialer: network.clone(),
        exec_observer,
        caches: Box::new(mirrors),
        wrapping: wrapping.unwrap_or_default(),
        answering: RwLock::default(),
        canary_events: Mutex::new(Some(Vec::new())),
    });
    approvals.record_in(&core);
    grants.live.iter().for_each(|live| approvals.grant_through(live.clone()));
    server.start(network.clone())?;
    let session =
        Arc::new(LiveSession { core, network, approvals, run_limits, probe_check, signals: signals::Seen::default() });
    gateways.start(&session);
    let store = Store { places: places.clone(), limits: profile.limits };
    let recorder = Recorder::create(&store, &directory)?;
    let watched: Weak<LiveSession> = Arc::downgrade(&session);
    recorder.watch_writers(move || watched.upgrade().map(|it| it.tasks.read().processes()).unwrap_or_default())?;
    let outside = UnconfinedWorker::start(session.core.clone(), std::mem::take(&mut layers.non_landlock_grants))?;
    let broker = Broker::new(
        session.core.clone(),
        canary_recorder,
        Rebuildable::new(profile.rebuildable, profile.environments).with_first_entries(profile.first_entries),
        outside,
        versions,
        grants.spare.clone(),
    )?;
    if let Some(path_map) = &path_map {
        crate::stage::note_session(workspace, &directory.record.id)?;
        // This comes last, so that relative paths in flags are resolved against the real current directory.
        std::env::set_current_dir(path_map.current_directory()).context("cannot enter the copy")?;
    }
    let start = Start { exec, layers, filter: compiled, signal_mask, broker, decoys, recorder, details };
    Ok((
        Resources {
            session,
            directory,
            parsers,
            store,
            notable: profile.notable,
            git: profile.git,
            settings,
            grants,
            temp,
            _cache_lock: cache_lock,
        },
        start,
    ))
}

fn compare_settings(request: &Request<'_>, profile: &Profile, parsers: &ParserPool) -> Comparison {
    let now = integrity::settings(&profile.watched, &profile.policy.files, parsers);
    Comparison::new(request.places, &profile.policy.files.workspace, now)
}

fn check_enforceable(request: &Request<'_>, profile: &Profile) -> anyhow::Result<()> {
    let policy: &FilePolicy = &profile.policy.files;
    let secret = profile.approval.remote.as_ref().and_then(|remote| remote.secret_file.as_deref());
    ensure!(
        request.flags.reads == Reads::Brokered || !secret.is_some_and(|file| policy.is_writable(&files::real(file))),
        "with `--reads kernel` the session could read `approval.secret_file`; move it out of the writable directories"
    );
    for (directory, variable) in
        [(&request.places.state, "XDG_STATE_HOME"), (&request.places.config, "XDG_CONFIG_HOME")]
    {
        ensure!(
            !policy.is_writable(directory),
            "the session could change {}, where supervise keeps its own files; start in a project's directory and \
             grant no parent of it, or point {variable} elsewhere",
            text::path(directory)
        );
    }
    ensure!(
        request.flags.reads == Reads::Brokered
            || !policy.rules.iter().any(|(rule, condition)| rule.locked && condition.on_read),
        "the machine's policy locks a rule about reading, which `--reads kernel` would not enforce"
    );
    Ok(())
}

fn announce(request: &Request<'_>, profile: &Profile) {
    crate::container::warn_of_owner(request.workspace);
    // A warning about a weaker guarantee is printed even with `--quiet`.
    if request.flags.reads == Reads::Kernel {
        say("--reads kernel: secrets in the workspace and all of an agent's own directory can be read, nothing is \
             masked, and host names resolve only through the proxy");
    }
    if profile.policy.network.udp {
        say("UDP is allowed: the session can send datagrams to any host, unjudged and unrecorded");
    }
    for port in &profile.policy.network.listen {
        say(&format!("port {port} is open: whoever connects to it can be sent anything"));
    }
    if !request.flags.quiet {
        profile.notices.iter().for_each(|notice| say(&text::escape(notice.as_bytes())));
    }
}
