//! The code that enforces the security guarantees: the seccomp filter, Landlock, the broker, the tracer and the gate.
//!
//! It calls the rest of the program only through four traits: [`policy::inspection::Inspector`] for parsing,
//! [`gate::Approver`] for questions, [`Dialer`] for the network, and [`caches::Caches`] for the session's caches.
//! `docs/architecture.md` gives an overview.

pub mod broker;
pub mod caches;
pub mod confine;
mod core_files;
mod current_policy;
pub mod debuggers;
pub mod deletion_scan;
mod dialer;
pub mod gate;
pub mod hard_links;
pub mod held;
mod inode_swap;
pub mod late_exec;
pub mod limits;
pub mod link_search;
pub mod listeners;
pub mod pause;
mod redirection;
mod session;
pub mod tasks;
pub mod tracer;
pub mod vault;
pub mod wrapping;

pub use current_policy::CurrentPolicy;
pub use dialer::{Dialer, Expectation, Requester, Service};
pub use session::{ExecObserver, Session, abort};

/// The exit status when supervise itself fails, or refuses to start.
pub const FAILED: u8 = 125;
