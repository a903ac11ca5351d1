//! Starts a session, traces it, and cleans up after it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use base::logging::LogError;
use base::state::Places;
use base::text::say;
use base::{files, text};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use enforce::broker::Broker;
use enforce::confine::Reads;
use enforce::tasks::Image;
use enforce::tracer;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use profile::Options;
use store::Recorder;
use store::cap::Store;
use sys::launch;
use sys::launch::Plan;

use super::command::Command;
use super::setup::{Resources, Start, set_up};
use super::{FAILED, LiveSession, Reporter, deadline, ending, limits, new_links, record, run_limits, signals, summary};
use crate::canary::Report;
use crate::report::Outcome;
use crate::snapshot::collect::Occasion;
use crate::{audit, snapshot};

// The flags that concern how a session runs, and not its policy.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// Who judges reads
    #[arg(long, value_parser = reads_parser(), default_value = "brokered")]
    pub reads: Reads,
    /// Check the broker with eBPF probes; needs root, and drops its privilege once they are loaded
    #[arg(long)]
    pub probes: bool,
    /// Ask nobody on this machine; implied where there is no terminal
    #[arg(long)]
    pub headless: bool,
    /// Put a gateway in front of every stdio MCP server that the command starts
    #[arg(long)]
    pub wrap_mcp: bool,
    /// Print no summary
    #[arg(long)]
    pub quiet: bool,
    #[command(flatten)]
    pub run_limits: run_limits::Flags,
}

fn reads_parser() -> impl TypedValueParser<Value = Reads> {
    let values: [PossibleValue; 2] = [
        PossibleValue::new("brokered").help("The supervisor: every secret is closed"),
        PossibleValue::new("kernel").help("Landlock alone: faster, but secrets in the workspace can be read"),
    ];
    PossibleValuesParser::new(values).map(|name| if name == "kernel" { Reads::Kernel } else { Reads::Brokered })
}

impl Flags {
    /// Whether someone is likely to sit at the terminal. A CI job can have one too.
    pub fn has_person(&self) -> bool {
        !self.is_headless() && io::stdin().is_terminal() && std::env::var_os("CI").is_none_or(|it| it.is_empty())
    }

    pub fn is_headless(&self) -> bool {
        self.headless || !(io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal())
    }
}

pub struct Request<'a> {
    pub places: &'a Places,
    pub workspace: &'a Path,
    pub options: &'a Options,
    pub audit: &'a audit::Options,
    pub flags: &'a Flags,
    pub on_start: Option<OnStart<'a>>,
    /// One more way to ask questions.
    pub channel: Option<&'a Arc<dyn approval::Channel>>,
    /// The secrets whose placeholders the command is given.
    pub secrets: &'a [enforce::vault::Secret],
}

/// A callback that runs outside Landlock once the first process has been released. The session is closed only after it
/// returns.
pub type OnStart<'a> = &'a dyn Fn(&Arc<LiveSession>, Pid);

struct Ending {
    canary: Report,
    status: u8,
    exec_error: Option<Errno>,
    broker: Arc<Broker>,
}

/// Runs the command `words` in a new session, and returns the exit status.
pub fn run(request: &Request<'_>, words: &[OsString], reporter: &mut Reporter) -> anyhow::Result<u8> {
    let name = text::word(words[0].as_bytes());
    let mut complain = |problem: String| {
        say(&problem);
        reporter.report.add_problem(&problem);
    };
    let Some(command) = Command::find(words) else {
        complain(format!("{name}: command not found"));
        reporter.report.end(Outcome::Failed, 127);
        return reporter.write().map(|()| 127);
    };
    let (resources, Ending { canary, status, exec_error, broker }) = supervise(request, Some(command))?;
    let Resources { session, directory, parsers, store, notable, git, temp, .. } = resources;
    let mut failure: Option<u8> = exec_error.map(|error| {
        complain(format!("cannot run {name}: {}", error.desc()));
        if error == Errno::ENOENT { 127 } else { 126 }
    });
    if !canary.ok || session.probe_check.as_ref().is_some_and(|probe_check| !probe_check.finish(&session)) {
        failure = Some(FAILED);
    }
    reporter.report.command = Some(directory.record.command.clone());
    let conclude = |report: &mut _| ending::conclude(report, &session, status, failure);
    // The report is written early, because a runner that has cancelled the job may not wait for the remaining steps.
    conclude(&mut reporter.report);
    reporter.write().log_error();

    session.approvals.close().iter().for_each(|warning| say(warning));
    let recorder: anyhow::Result<Recorder> = broker.close().context("the broker does not answer");
    parsers.stop();
    // The temp directory is removed first, because nothing cleans it up once the session is marked as ended.
    drop(temp);
    let changes = recorder.and_then(|recorder| snapshot::finish(&recorder, &store, &directory));
    ending::add_changes(&mut reporter.report, &session, &changes, &notable);
    // Closing the broker judged the files that were still open, which may have added refusals.
    let status: u8 = conclude(&mut reporter.report);
    let written = reporter.write();
    let report = &reporter.report;
    record::end(&session, if written.is_ok() { status } else { FAILED }, report.outcome);
    let is_quiet = request.flags.quiet && exec_error.is_none();
    summary::print(&session, &directory, changes, (&notable, &git), is_quiet);
    session.run_limits.rollout.print_summary(&session.audit_only, is_quiet);
    if let (Outcome::Timeout, Some(timeout)) = (report.outcome, session.run_limits.deadline.timeout) {
        say(&format!("the session timed out after {}", humantime::format_duration(timeout)));
    } else if report.command_status.is_some_and(|own| own != 0) && !is_quiet {
        summary::point_at_unused_key(&session);
        if let Some(cause) = session.failures.last_quiet() {
            let what: String = format!("{} {}", cause.action, text::shorten(cause.shown(), 160));
            say(&format!("a program failed after rule {} refused {what}; `supervise why` has the details", cause.rule));
        }
    }
    // A failure is harmless, because `gc` and the next session do the same work.
    let _ = crate::snapshot::collect::is_due(&store).then(|| crate::snapshot::collect::collect(&store, Occasion::End));
    store.report_evictions();
    canary.require_ok()?;
    reporter.session = Some(session);
    written.map(|()| status)
}

/// Runs only the canary, in a session that has no command and leaves no session directory.
pub fn run_canary(request: &Request<'_>) -> anyhow::Result<Report> {
    ensure!(request.flags.run_limits.report.is_empty(), "the canary writes no report; use `--json`");
    let (resources, ending) = supervise(request, None)?;
    resources.parsers.stop();
    record::end(&resources.session, ending.status, Outcome::Exited);
    files::remove_tree(&resources.directory.path)?;
    Ok(ending.canary)
}

fn supervise(request: &Request<'_>, command: Option<Command>) -> anyhow::Result<(Resources, Ending)> {
    ensure!(
        !sys::notify::already_supervised(),
        "this is already a supervised session, and the kernel allows one supervisor; run the command directly"
    );
    std::panic::set_hook(Box::new(|panic| enforce::abort(&format!("internal error: {panic}"))));
    let (resources, start) = set_up(request, command)?;
    let ending = follow(request, &resources, start);
    limits::close(&resources.session);
    resources.grants.close();
    Ok((resources, ending?))
}

fn follow(request: &Request<'_>, resources: &Resources, start: Start) -> anyhow::Result<Ending> {
    prctl::set_child_subreaper(true)?;
    let (started, root) = mpsc::channel::<Pid>();
    let (core, broker): (Arc<enforce::Session>, Arc<Broker>) = (resources.session.core.clone(), start.broker.clone());
    base::threads::spawn("new-links", move || new_links::follow(core, broker))?;
    thread::scope(|scope| {
        let tracer = thread::Builder::new().name("tracer".to_owned());
        let tracer = tracer.spawn_scoped(scope, || confined(resources, start, started))?;
        if let (Ok(root), session) = (root.recv(), resources.session.clone()) {
            if let Err(error) = base::threads::spawn("signals", move || signals::forward(&session, root)) {
                enforce::abort(&format!("cannot start a thread: {error}"));
            }
            resources.grants.serve(&resources.session.core);
            collect_in_background(resources.store.clone());
            let remembered = resources.settings.iter().try_for_each(|settings| settings.remember());
            remembered
                .unwrap_or_else(|error| say(&format!("cannot remember the settings for the next session: {error}")));
            request.on_start.iter().for_each(|on_start| on_start(&resources.session, root));
        }
        tracer.join().map_err(|_| anyhow!("the tracer failed"))?
    })
}

/// The body of the tracer thread. If it returns early, the kernel kills the first process.
fn confined(resources: &Resources, mut start: Start, started: mpsc::Sender<Pid>) -> anyhow::Result<Ending> {
    let session = &resources.session;
    let plan = Plan {
        exec: start.exec.as_ref(),
        attempts: &start.decoys.attempts(),
        ruleset: start.layers.session.as_fd(),
        filter: &start.filter,
        signal_mask: start.signal_mask,
        file_size: session.run_limits.limits.most.file_size,
    };
    start.layers.outer.apply()?;
    session.probe_check.iter().try_for_each(|probe_check| probe_check.adopt_next_child())?;
    let (child, listener) = launch::launch(&plan)?;
    session.tasks.write().begin(child.pid, Image::supervisor(), session.run_limits.limits.most.processes);
    // These two settings are changed only after the fork, because the command must not inherit them.
    prctl::set_dumpable(false)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let broker: Arc<Broker> = start.broker;
    broker.serve(listener)?;

    let canary = start.decoys.watch(session, &child)?;
    broker.save_with(start.recorder);
    start.details["canary"] = serde_json::to_value(&canary)?;
    record::start(session, resources.directory.record.command.clone(), Some(start.details))?;
    let first = trail::Follower::new(&resources.directory.path).poll().ok().flatten();
    ensure!(
        first.is_some_and(|event| event.entry.action == "start"),
        "audit trail: the start record cannot be read back"
    );
    session.probe_check.iter().try_for_each(|probe_check| probe_check.start(session.clone()))?;
    session.run_limits.limits.admit(child.pid)?;
    if canary.ok {
        resources.parsers.pin_head()?;
    }
    deadline::start(session)?;
    child.release(canary.ok)?;
    started.send(child.pid)?;
    let status = tracer::follow(&session.core, child.pid, &**session)?;
    Ok(Ending { canary, status, exec_error: child.exec_error(), broker })
}

/// Archives earlier sessions while this one runs. It is safe for the thread to be interrupted, or never to start.
fn collect_in_background(store: Store) {
    const DELAY: Duration = Duration::from_secs(5);
    let work = move || {
        thread::sleep(DELAY);
        sys::process::lower_own_priority().log_error();
        crate::snapshot::collect::collect(&store, Occasion::Background).log_error();
        sys::libraries::return_free_memory();
    };
    base::threads::spawn("collect", work).log_error();
}
