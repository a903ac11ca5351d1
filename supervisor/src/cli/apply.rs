//! `supervise apply`.

use crate::state::Places;

#[derive(clap::Args)]
pub struct Apply {}

impl Apply {
    pub fn run(&self, _places: &Places) -> anyhow::Result<u8> {
        anyhow::bail!("this is not available")
    }
}
