//! Sessions that run in a copy of the workspace.

use std::ffi::OsString;

use crate::session::Request;

#[derive(Clone, Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Stage")]
pub struct Settings {}

pub fn run(_request: &Request<'_>, _words: &[OsString]) -> anyhow::Result<u8> {
    anyhow::bail!("staging is not available")
}
