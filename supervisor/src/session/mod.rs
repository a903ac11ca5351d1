//! One `supervise -- COMMAND`, from its start to its summary.

mod accounts;
mod arguments;
mod cgroup;
mod command;
mod deadline;
mod ending;
mod grants;
pub mod limits;
mod link_watch;
mod new_links;
mod news;
mod placeholder_key;
mod probe_check;
mod record;
mod reporter;
pub mod rollout;
mod rule_ids;
mod run;
mod run_limits;
mod setup;
mod signals;
mod summary;

use std::ops::Deref;
use std::sync::Arc;

use approval::Approvals;
pub use enforce::FAILED;
use enforce::Session;
use enforce::tracer::{Cleanup, Observer};
use net::Network;
use nix::unistd::Pid;
pub use reporter::{Reporter, reported};
pub use run::{Flags, Request, run, run_canary};

use crate::report::Outcome;

/// A running session: the enforcing [`Session`], plus the network, approval, deadline and signal state around it.
pub struct LiveSession {
    pub core: Arc<Session>,
    pub network: Arc<Network>,
    pub approvals: Arc<Approvals>,
    run_limits: run_limits::RunLimits,
    probe_check: Option<Arc<probe_check::ProbeCheck>>,
    signals: signals::Seen,
}

impl Deref for LiveSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.core
    }
}

impl Observer for LiveSession {
    fn stopped(&self, root: Pid, signal: i32) {
        signals::stop_with(self, root, signal);
    }

    fn signalled(&self, root: Pid, signal: i32, sender: Pid) {
        self.signals.note(root, signal, sender);
    }

    /// After a timeout or a cancellation, the deadline thread sends the remaining signals within its grace period.
    fn ended(&self) -> Cleanup {
        match self.run_limits.deadline.settle() {
            Outcome::Timeout => Cleanup::Nothing,
            Outcome::Cancelled => Cleanup::Terminate,
            _ => Cleanup::TerminateAndKill,
        }
    }
}
