//! The subcommands about the audit trail.

mod log;

use crate::state::Places;

#[derive(clap::Subcommand)]
pub enum AuditTask {
    /// Show what a session did, and what it was refused
    Log(log::Log),
}

impl AuditTask {
    pub fn run(&self, places: &Places) -> anyhow::Result<u8> {
        match self {
            Self::Log(log) => log.run(places).map(|()| 0),
        }
    }
}
