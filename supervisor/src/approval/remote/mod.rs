//! A signed webhook, whose answer is polled for.

use std::sync::Arc;

use super::{Channel, Remote};

pub const SECRET_VARIABLE: &str = "SUPERVISE_APPROVAL_SECRET";

pub fn channel(remote: &Remote) -> anyhow::Result<Arc<dyn Channel>> {
    anyhow::bail!("this build cannot ask {}", remote.url)
}
