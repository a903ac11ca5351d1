//! `supervise mcp`.

use crate::state::Places;

#[derive(clap::Args)]
pub struct Mcp {}

impl Mcp {
    pub fn run(&self, _places: &Places) -> anyhow::Result<u8> {
        anyhow::bail!("this is not available")
    }
}
