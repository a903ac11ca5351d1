//! `supervise approver`.

#[derive(clap::Args)]
pub struct Approver {}

impl Approver {
    pub fn run(&self) -> anyhow::Result<()> {
        anyhow::bail!("this build has no approver")
    }
}
