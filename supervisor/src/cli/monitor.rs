//! `supervise monitor`.

use crate::state::Places;

#[derive(clap::Args)]
pub struct Monitor {}

impl Monitor {
    pub fn run(&self, _: &Places) -> anyhow::Result<()> {
        anyhow::bail!("this build has no monitor")
    }
}
