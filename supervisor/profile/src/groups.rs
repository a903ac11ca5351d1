//! The ready-made groups of hosts.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use base::text;
use policy::hosts::HostPattern;

use super::source::suggestion;

pub static GROUPS: LazyLock<BTreeMap<String, Vec<String>>> =
    LazyLock::new(|| toml::from_str(supervise_profiles::HOST_GROUPS).unwrap_or_default());

/// The groups that name no other group, with their hosts.
pub fn smallest() -> Vec<(String, Vec<HostPattern>)> {
    let hosts = |members: &[String]| {
        members.iter().map(|member| member.parse().ok().filter(|_| !member.starts_with('@'))).collect::<Option<_>>()
    };
    GROUPS.iter().filter_map(|(name, members)| Some((name.clone(), hosts(members)?))).collect()
}

/// One pattern, or those that `@group` stands for.
#[derive(Clone, Debug)]
pub struct Hosts {
    written: String,
    pub patterns: Vec<HostPattern>,
}

impl FromStr for Hosts {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let Some(name) = written.trim().strip_prefix('@').map(str::to_ascii_lowercase) else {
            return written.parse().map(|one: HostPattern| Self { written: one.to_string(), patterns: vec![one] });
        };
        let members = GROUPS.get(&name).ok_or_else(|| {
            let hint = suggestion(&name, GROUPS.keys().map(String::as_str));
            format!("there is no group `@{}` (see `supervise profile list`){hint}", text::escape(name.as_bytes()))
        })?;
        let members: Vec<Self> = members.iter().map(|member| member.parse()).collect::<Result<_, _>>()?;
        Ok(Self {
            written: format!("@{name}"),
            patterns: members.into_iter().flat_map(|hosts| hosts.patterns).collect(),
        })
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}
