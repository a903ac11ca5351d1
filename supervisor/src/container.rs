//! What a container's first process needs.

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "container")]
pub struct Flags {}

/// Comes before all else, while there is one thread.
pub fn enter(_flags: &Flags, _starts_session: bool) -> anyhow::Result<()> {
    Ok(())
}
