//! The session state that the broker, the tracer and the proxy share.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use base::disk::RealDisk;
use base::text;
use nix::unistd::Pid;
use parking_lot::{Mutex, RwLock};
use policy::Rule;
use policy::inspection::Inspector;
use trail::{Entry, Trail};

use crate::caches::Caches;
use crate::confine::filter::Filter;
use crate::confine::kernel::Kernel;
use crate::debuggers::Orders;
use crate::gate::{self, Approver, AuditOnly, Explanations, Failures, Gate, Log};
use crate::limits::Limits;
use crate::link_search::LinkSearch;
use crate::listeners::Listeners;
use crate::pause::Pause;
use crate::tasks::{Caller, Tasks};
use crate::vault::Vault;
use crate::wrapping::Wrapping;
use crate::{CurrentPolicy, Dialer, FAILED};

/// A callback for each exec that the broker allows. It gets the process and the path that the process passed.
pub type ExecObserver = Box<dyn Fn(Pid, &[u8]) + Send + Sync>;

pub struct Session {
    pub id: String,
    pub kernel: Kernel,
    pub filter: Filter,
    pub policy: CurrentPolicy,
    pub link_search: LinkSearch,
    pub limits: Limits,
    pub audit_only: AuditOnly,
    pub trail: Trail,
    pub tasks: RwLock<Tasks>,
    pub pause: Pause,
    pub debug_orders: Orders,
    pub listeners: Listeners,
    pub vault: Arc<Vault>,
    pub explanations: Explanations,
    pub failures: Failures,
    pub disk: RealDisk,
    /// The lists of users and groups, if the session reads other content in their place.
    pub accounts: Vec<(PathBuf, Vec<u8>)>,
    pub inspector: Arc<dyn Inspector>,
    pub approver: Arc<dyn Approver>,
    pub dialer: Arc<dyn Dialer>,
    pub exec_observer: Option<ExecObserver>,
    pub caches: Box<dyn Caches>,
    pub wrapping: Wrapping,
    /// Each thread holds this lock shared while it replies to a notification. The supervisor takes it exclusively
    /// before it stops itself, because a stop in the middle of a reply would lose the result.
    pub answering: RwLock<()>,
    /// While the canary self-test runs, its events go here instead of the trail. The start record reports them.
    pub canary_events: Mutex<Option<Vec<Entry>>>,
}

impl Session {
    pub fn gate(&self) -> Gate<'_> {
        Gate::of_session(self)
    }

    pub fn end_canary(&self) -> Vec<Entry> {
        self.canary_events.lock().take().unwrap_or_default()
    }

    /// Records a refusal by a rule that no profile can change.
    pub fn refuse(&self, caller: &Caller, call: &'static str, action: &'static str, target: String, rule: &Rule) {
        self.record_refusal(gate::entry(caller, call, action, target, &rule.into(), || None));
    }

    /// Records a refusal. A failure is only logged: the action is refused anyway, and the summary reports a failed
    /// trail.
    pub fn record_refusal(&self, entry: Entry) {
        if let Err(error) = self.record(entry) {
            tracing::warn!(%error, "a refusal was not recorded");
        }
    }

    pub fn record(&self, entry: Entry) -> io::Result<()> {
        if let Some(events) = &mut *self.canary_events.lock() {
            events.push(entry);
            return Ok(());
        }
        self.explanations.note(&entry);
        self.failures.note(&entry, &self.policy);
        self.trail.record(entry)
    }
}

impl Log for Session {
    fn write(&self, entry: Entry) -> io::Result<()> {
        self.record(entry)
    }
}

/// Ends the supervisor, and with it every process that it traces.
pub fn abort(reason: &str) -> ! {
    text::say(&format!("{reason}; the session is ended"));
    std::process::exit(FAILED.into())
}
