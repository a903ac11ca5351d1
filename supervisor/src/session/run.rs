//! Starts a session, follows it, and clears up after it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use super::command::Command;
use super::setup::{Place, Start, set_up};
use super::tasks::Image;
use super::{FAILED, Session, record, say, signals, summary, tracer};
use crate::broker::Service;
use crate::canary::Report;
use crate::confine::Reads;
use crate::profile::Options;
use crate::progress::Progress;
use crate::snapshot::{self, store::Store};
use crate::state::Places;
use crate::sys::launch::{self, Plan};
use crate::{audit, files, sys, text};

/// The flags that concern how a session runs, and not its policy.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// Who judges reads
    #[arg(long, value_enum, default_value_t)]
    pub reads: Reads,
    /// Check the broker with eBPF probes; needs root, and drops its privilege once they are loaded
    #[arg(long)]
    pub probes: bool,
    /// Ask nobody on this machine; implied where there is no terminal
    #[arg(long)]
    pub headless: bool,
    /// Print no summary
    #[arg(long)]
    pub quiet: bool,
}

impl Flags {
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
    pub beside: Option<Beside<'a>>,
}

/// Runs outside Landlock once the first process is let go. The session is closed only after it returns.
pub type Beside<'a> = &'a dyn Fn(&Arc<Session>, Pid);

struct Ending {
    canary: Report,
    status: u8,
    exec_error: Option<Errno>,
    broker: Arc<Service>,
}

/// Returns the exit status.
pub fn run(request: &Request<'_>, words: &[OsString]) -> anyhow::Result<u8> {
    let name = text::word(words[0].as_bytes());
    let Some(command) = Command::find(words) else {
        say(&format!("{name}: command not found"));
        return Ok(127);
    };
    let (place, Ending { canary, mut status, exec_error, broker }) = supervise(request, Some(command))?;
    let Place { session, folder, store, notable, temp, .. } = place;
    if let Some(error) = exec_error {
        say(&format!("cannot run {name}: {}", error.desc()));
        status = if error == Errno::ENOENT { 127 } else { 126 };
    }
    if !canary.ok || session.witness.as_ref().is_some_and(|witness| !witness.finish(&session)) {
        status = FAILED;
    }
    session.approvals.close().iter().for_each(|warning| say(warning));
    let changes = broker.close().context("the broker does not answer");
    let changes = changes.and_then(|mut recorder| snapshot::finish(&mut recorder, &store, &folder, true));
    record::end(&session, status);
    let is_quiet = request.flags.quiet && exec_error.is_none();
    summary::print(&session, changes, &notable, is_quiet);
    if status != 0 && canary.ok && exec_error.is_none() && !is_quiet {
        summary::point_at_unused_key(&session);
    }
    drop(temp);
    // Without these, `gc` and the next session do the same.
    let _ = folder.mark_ended();
    let _ = store.is_collection_due().then(|| store.collect(None));
    canary.require_ok()?;
    signals::end_as_interrupted(&session, status);
    Ok(status)
}

/// A session with no command, which leaves no folder.
pub fn run_canary(request: &Request<'_>) -> anyhow::Result<Report> {
    let (place, ending) = supervise(request, None)?;
    record::end(&place.session, ending.status);
    files::remove_tree(&place.folder.path)?;
    Ok(ending.canary)
}

fn supervise(request: &Request<'_>, command: Option<Command>) -> anyhow::Result<(Place, Ending)> {
    ensure!(
        !sys::notify::already_supervised(),
        "this is already a supervised session, and the kernel allows one supervisor; run the command directly"
    );
    std::panic::set_hook(Box::new(|panic| super::abort(&format!("internal error: {panic}"))));
    let (place, start) = set_up(request, command)?;
    keep_house(place.store.clone())?;
    prctl::set_child_subreaper(true)?;
    let (started, root) = mpsc::channel::<Pid>();
    let ending = thread::scope(|scope| {
        let tracer = scope.spawn(|| confined(&place, start, started));
        if let (Ok(root), session) = (root.recv(), place.session.clone()) {
            thread::spawn(move || signals::forward(&session, root));
            let remembered = place.settings.iter().try_for_each(|settings| settings.remember());
            remembered
                .unwrap_or_else(|error| say(&format!("cannot remember the settings for the next session: {error}")));
            request.beside.iter().for_each(|beside| beside(&place.session, root));
        }
        tracer.join()
    });
    Ok((place, ending.map_err(|_| anyhow!("the tracer failed"))??))
}

/// The tracer's thread. If it returns early, the kernel kills the first process.
fn confined(place: &Place, mut start: Start, started: mpsc::Sender<Pid>) -> anyhow::Result<Ending> {
    let session = &place.session;
    let plan = Plan {
        exec: start.exec.as_ref(),
        attempts: &start.stage.attempts(),
        ruleset: start.layers.session.as_fd(),
        filter: &start.filter.join().map_err(|_| anyhow!("cannot compile the filter"))??,
        signal_mask: start.signal_mask,
    };
    start.layers.outer.apply()?;
    session.witness.iter().try_for_each(|witness| witness.adopt_next_child())?;
    let (child, listener) = launch::launch(&plan)?;
    session.tasks.lock().begin(child.pid, Image::supervisor());
    // Only now, because the command must not inherit either.
    prctl::set_dumpable(false)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let broker = start.broker.serve(listener)?;

    let canary = start.stage.watch(session, &child)?;
    broker.save_with(start.recorder);
    let binary_hash = start.binary_hash.join().map_err(|_| anyhow!("cannot hash the binary"))?;
    start.details["binary_blake3"] = binary_hash.context("cannot hash the binary")?.into();
    start.details["canary"] = serde_json::to_value(&canary)?;
    record::start(session, place.folder.record.command.clone(), Some(start.details))?;
    let first = audit::Follower::new(&place.folder.path).poll().ok().flatten();
    ensure!(
        first.is_some_and(|event| event.entry.action == "start"),
        "audit trail: the start record cannot be read back"
    );
    session.witness.iter().try_for_each(|witness| witness.start(session.clone()))?;
    child.release(canary.ok)?;
    started.send(child.pid)?;
    let status = tracer::follow(session, child.pid)?;
    Ok(Ending { canary, status, exec_error: child.exec_error(), broker })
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
