//! From profile files, flags and the state of this machine to one policy.

mod compile;
mod expand;
pub mod format;
mod rules;
pub mod source;
mod surroundings;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use crate::policy::path_set::PathSet;
use crate::policy::{Layer, Policy};
use crate::repository::Repository;
use crate::state::Places;
use source::{Source, Sources};

/// The flags that shape the policy.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Profile to use [default: the one with the command's name, else `default`]
    #[arg(long, value_name = "NAME|FILE")]
    pub profile: Option<String>,
    /// Let the session read this path
    #[arg(long, value_name = "PATH")]
    pub read: Vec<PathBuf>,
    /// Let the session read and change this path
    #[arg(long, value_name = "PATH")]
    pub write: Vec<PathBuf>,
    /// Let the session connect to this host
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<crate::policy::hosts::HostPattern>,
    /// Let the session connect to this Unix socket
    #[arg(long, value_name = "PATH")]
    pub allow_socket: Vec<PathBuf>,
    /// Pass this environment variable on, or set it with NAME=VALUE
    #[arg(long, value_name = "NAME")]
    pub env: Vec<String>,
}

/// Where and for what a policy is made. All paths but `program` are real.
pub struct Setting<'a> {
    pub places: &'a Places,
    pub workspace: &'a Path,
    pub current_folder: &'a Path,
    pub temp: &'a Path,
    pub repository: Option<&'a Repository>,
    /// The command's file, as the shell found it.
    pub program: Option<&'a Path>,
}

#[derive(Default)]
pub struct Profile {
    pub policy: Policy,
    pub pass: Vec<WildMatch>,
    pub set: BTreeMap<OsString, OsString>,
    pub create: Vec<PathBuf>,
    pub notable: PathSet,
    pub rebuildable: BTreeMap<String, Vec<String>>,
    pub notices: Vec<String>,
}

impl Profile {
    pub fn load(options: &Options, setting: &Setting<'_>) -> anyhow::Result<Self> {
        let mut sources = Sources::new(setting.places, setting.program);
        sources.add_profile("base", Path::new("/"), Layer::BuiltIn)?;
        match &options.profile {
            Some(profile) => sources.add_profile(profile, setting.current_folder, Layer::User)?,
            None => sources.add_picked()?,
        }
        for (folder, layer) in [(&setting.places.machine, Layer::Machine), (&setting.places.config, Layer::User)] {
            sources.add_configuration(Source::read(&folder.join("config.toml"), layer)?)?;
        }
        compile::compile(&sources.list, options, setting)
    }

    /// The environment that the session starts with, before the proxy and the temp folder are added.
    pub fn environment(&self) -> BTreeMap<OsString, OsString> {
        let passed = |name: &OsString| name.to_str().is_some_and(|name| self.pass.iter().any(|p| p.matches(name)));
        std::env::vars_os().filter(|(name, _)| passed(name)).chain(self.set.clone()).collect()
    }
}
