//! Builds one policy from the profile files, the command-line flags and the state of this machine.

mod approval;
mod budget;
pub mod ceiling;
mod compile;
pub mod credentials;
mod environment;
mod examples;
pub mod expand;
pub mod format;
pub mod git;
pub mod grants;
pub mod groups;
mod holds;
mod identity;
pub mod links;
pub mod machine;
pub mod mirrors;
mod named_programs;
pub mod node9;
pub mod project;
pub mod registries;
mod rules;
pub mod servers;
pub mod settings;
pub mod source;
mod surroundings;
mod tools;
mod tree_search;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Context;
use base::state::Places;
use base::units;
use policy::inspection::Inspector;
use policy::landing::Hold;
use policy::path_set::PathSet;
use policy::{Layer, Policy};
use sha2::{Digest, Sha256};
use source::{Source, Sources};
use store::cap::Limits;
use wildmatch::WildMatch;

// The flags that shape the policy.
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
    /// Let the session connect to this host, or to a group such as @npm
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<groups::Hosts>,
    /// Ask before connecting to a host that is not granted, and do not refuse it outright
    #[arg(long)]
    pub ask_hosts: bool,
    /// Let the session connect to this Unix socket
    #[arg(long, value_name = "PATH")]
    pub allow_socket: Vec<PathBuf>,
    /// Let the session use UDP, to any host
    #[arg(long)]
    pub allow_udp: bool,
    /// Let debuggers in the session change its programs, as for a breakpoint
    #[arg(long)]
    pub allow_debug: bool,
    /// Let the network reach the session's server on this port
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub listen: Vec<u16>,
    /// Pass this environment variable on, or set it with NAME=VALUE
    #[arg(long, value_name = "NAME")]
    pub env: Vec<String>,
    /// Give the session the real value of this masked variable or key, in one file or in all
    #[arg(long, value_name = "[FILE:]NAME")]
    pub reveal: Vec<String>,
    /// Let git and gh act as you, for the remotes that the workspace has now
    #[arg(long)]
    pub allow_git: bool,
    /// Add a set of rules, such as `aws` or `postgres`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub shield: Vec<String>,
    /// The real workspace, if the session runs in a staged copy of it.
    #[arg(skip)]
    pub origin: Option<PathBuf>,
    /// The command is an MCP server behind the gateway.
    #[arg(skip)]
    pub is_server: bool,
    /// What tells this server from all others, and so names its cache.
    #[arg(skip)]
    pub server_id: Option<String>,
    /// The profile is for a gateway inside a session, where a look into a closed directory would be a refusal.
    #[arg(skip)]
    pub is_nested: bool,
    /// Whether reads are left to Landlock, so that the broker does not see them.
    #[arg(skip)]
    pub kernel_reads: bool,
    /// A file to try as a part of this layer, in place of the one that is installed under its name.
    #[arg(skip)]
    pub candidate: Option<(PathBuf, Layer)>,
    /// What parses the examples of rules, in place of a parser process. A test binary cannot start one. With it, the
    /// built-in profiles are checked too.
    #[arg(skip)]
    pub example_inspector: Option<fn() -> Box<dyn Inspector>>,
}

/// The directories and the command that a policy is built for. All paths except `program` have their symlinks resolved.
pub struct Setting<'a> {
    pub places: &'a Places,
    pub workspace: &'a Path,
    pub current_directory: &'a Path,
    pub temp: &'a Path,
    /// The command's file, as the shell found it.
    pub program: Option<&'a Path>,
}

/// The compiled policy, together with the settings for starting a session under it.
#[derive(Default)]
pub struct Profile {
    pub policy: Policy,
    pub pass: Vec<WildMatch>,
    /// The wildcards of the built-in profiles, which would also match a secret that nobody has thought of.
    pass_unless_secret: Vec<WildMatch>,
    pass_if_plain: Vec<WildMatch>,
    /// The variables that are not worth naming when they are withheld.
    quiet_variables: Vec<WildMatch>,
    pub set: BTreeMap<OsString, OsString>,
    pub registries: Vec<registries::Registry>,
    pub server_lists: Vec<servers::ServerList>,
    pub credentials: Vec<credentials::Credential>,
    pub git: git::Settings,
    /// Each variable that names trusted certificates, and whether those only add to a program's own.
    pub roots_variables: Vec<(String, bool)>,
    pub create: Vec<PathBuf>,
    pub limits: Limits,
    pub approval: settings::approval::Config,
    /// The `[audit]` table of each file.
    pub audit: Vec<(Layer, settings::audit::Settings)>,
    pub notable: PathSet,
    holds: OnceLock<Vec<Hold>>,
    pub watched: Vec<PathBuf>,
    /// A running hash of every file's text and of the flags.
    written: Sha256,
    pub rebuildable: BTreeMap<String, Vec<String>>,
    pub environments: BTreeMap<String, Vec<String>>,
    pub first_entries: BTreeMap<String, Vec<String>>,
    /// What the profile changes in the agent's settings. It is told once.
    pub launch_notices: Vec<String>,
    /// Arguments to insert before the command's own.
    pub arguments: Vec<String>,
    /// Options to take out of the command, and options whose JSON values are to be merged.
    pub dropped: Vec<format::DroppedOption>,
    pub merged: Vec<String>,
    /// Options whose values are directories to grant.
    pub granting: Vec<format::GrantingOption>,
    /// Whether a profile says that a new host is refused even with a person present.
    pub never_asks: bool,
    pub own: mirrors::OwnDirectories,
    pub mirrors: Vec<mirrors::Mirror>,
    pub notices: Vec<String>,
    pub ceiling: ceiling::Written,
    pub rule_ids: Vec<String>,
    /// The names of the machine's and the user's configuration files.
    pub configurations: Vec<String>,
    /// Every file that was read, in order.
    pub documents: Vec<Source>,
    /// For `profile show`: each file, and each grant as it was written.
    pub sources: Vec<(String, Layer)>,
    pub grants: Vec<(&'static str, String, Layer)>,
}

/// Reads the machine's configuration files and then the user's.
pub fn configurations(places: &Places) -> anyhow::Result<Vec<Source>> {
    configurations_with(places, None)
}

fn configurations_with(places: &Places, candidate: Option<&(PathBuf, Layer)>) -> anyhow::Result<Vec<Source>> {
    let tried: Option<&Path> = candidate.filter(|(_, layer)| *layer == Layer::Machine).map(|(path, _)| path.as_path());
    let mut sources: Vec<Source> = Vec::new();
    for path in machine::configuration_files(places)? {
        if tried.is_none_or(|tried| tried.file_name() != path.file_name()) {
            let source: Option<Source> = Source::read(&path, Layer::Machine)?;
            sources.push(source.with_context(|| format!("{} leads nowhere", base::text::path(&path)))?);
        }
    }
    match candidate.filter(|(_, layer)| *layer != Layer::Project) {
        Some((path, layer)) => sources.push(read_candidate(path, *layer)?),
        None => sources.extend(Source::read(&places.config.join("config.toml"), Layer::User)?),
    }
    Ok(sources)
}

fn read_candidate(path: &Path, layer: Layer) -> anyhow::Result<Source> {
    let is_project: bool = layer == Layer::Project;
    let source: Option<Source> = Source::read_unchecked(path, if is_project { Layer::Untrusted } else { layer })?;
    let source: Source = source.with_context(|| format!("{} does not exist", base::text::path(path)))?;
    is_project.then(|| project::check(&source)).transpose()?;
    Ok(Source { layer, ..source })
}

fn limits_in(sources: &[Source]) -> anyhow::Result<Limits> {
    let mut limits = Limits::default();
    for source in sources {
        if let Some(size) = &source.document.undo.max_size {
            limits.max_size = units::bytes(size).map_err(|why| source.error(size, why))?;
        }
        if let Some(size) = &source.document.cache.max_size {
            limits.max_cache_size = units::bytes(size).map_err(|why| source.error(size, why))?;
        }
        if let Some(age) = &source.document.undo.max_age {
            limits.max_age = age.parse::<units::Age>().map_err(|why| source.error(age, why))?.0;
        }
    }
    Ok(limits)
}

/// Returns the limits of the snapshot store. No profile or project file can change them.
pub fn limits(places: &Places) -> anyhow::Result<Limits> {
    limits_in(&configurations(places)?)
}

impl Profile {
    /// Loads the policy that a session would get if it were started in the current directory.
    pub fn without_session(
        options: &Options,
        places: &Places,
        workspace: &Path,
        program: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let current_directory: &Path = &std::env::current_dir().context("cannot find the current directory")?;
        let temp: &Path = &base::files::real(&std::path::absolute(std::env::temp_dir())?).join("supervise-session");
        Self::load(options, &Setting { places, workspace, current_directory, temp, program })
    }

    /// Also protects the targets of the links deep in the workspace, for which a session searches in the background.
    pub fn with_all_links(mut self) -> anyhow::Result<Self> {
        let found: links::Found =
            links::Search { opens_closed: true, ..links::Search::EVERYWHERE }.in_workspace(&self.policy);
        links::protect(&mut self.policy.files, found)?;
        Ok(self)
    }

    pub fn load(options: &Options, setting: &Setting<'_>) -> anyhow::Result<Self> {
        let mut sources = Sources::new(setting.places, setting.program);
        sources.add_profile("base", Path::new("/"), Layer::BuiltIn)?;
        options.is_server.then(|| sources.add_server_profile()).transpose()?;
        match &options.profile {
            Some(profile) => sources.add_profile(profile, setting.current_directory, Layer::User)?,
            None => sources.add_picked()?,
        }
        let configurations = configurations_with(setting.places, options.candidate.as_ref())?;
        let (limits, names) = (
            limits_in(&configurations)?,
            configurations.iter().map(|source| source.name.clone()).collect::<Vec<String>>(),
        );
        configurations.into_iter().try_for_each(|source| sources.add_configuration(Some(source)))?;
        options.shield.iter().try_for_each(|name| sources.add_shield(name, true))?;
        let project: Option<Source> = match &options.candidate {
            Some((path, Layer::Project)) => Some(read_candidate(path, Layer::Project)?),
            Some(_) => None,
            None => project::read(setting.places, options.origin.as_deref().unwrap_or(setting.workspace))?,
        };
        let is_ignored =
            project.as_ref().is_some_and(|file| file.layer == Layer::Untrusted && !project::loosening(file).is_empty());
        sources.add_configuration(project)?;
        // The undo limits apply to the whole store, so one workspace or profile must not set them.
        for source in sources.list.iter().filter(|source| !names.contains(&source.name)) {
            let format::Document { undo, cache, .. } = &source.document;
            if let Some(limit) = [&undo.max_size, &undo.max_age, &cache.max_size].into_iter().flatten().next() {
                return Err(
                    source.error(limit, "this holds for all sessions; move it to ~/.config/supervise/config.toml")
                );
            }
        }
        let mut profile = Self { limits, configurations: names, ..compile::compile(&sources.list, options, setting)? };
        profile.policy.bounds.own.extend([setting.places.state.clone(), setting.places.config.clone()]);
        if let Some(origin) = &options.origin {
            surroundings::isolate_origin(&mut profile.policy, origin, &options.read, setting);
        }
        sources.list.iter().for_each(|source| {
            profile.written.update(format!("{} {}\n{}", source.layer, source.text.len(), source.text))
        });
        // Values of `--env` are left out. One may be a secret, and a hash would let someone test guesses.
        let env = options.env.iter().filter_map(|given| given.split('=').next()).map(str::to_owned).collect();
        profile.written.update(format!("{:?}", Options { env, ..options.clone() }));
        base::text::redact_with(&profile.policy.secrets);
        if is_ignored {
            profile
                .notices
                .push(format!("what {} grants is ignored until you read it and run `supervise trust`", project::FILE));
        }
        profile.documents = sources.list;
        Ok(profile)
    }

    /// Returns a hash of the files and flags, and of the paths and hosts that they grant. The private temp directory is
    /// left out, since it differs in every session.
    pub fn hash(&self, temp: &Path) -> String {
        let (mut hasher, Policy { files, network, .. }) = (self.written.clone(), &self.policy);
        for set in [&files.read, &files.write, &files.state] {
            set.trees()
                .iter()
                .filter(|tree| !tree.starts_with(temp))
                .for_each(|tree| hasher.update([base::paths::bytes(tree), b"\0"].concat()));
            hasher.update("\0");
        }
        network.hosts.iter().for_each(|host| hasher.update(format!("{host}\n")));
        hex::encode(hasher.finalize())
    }

    /// Whether one of these files, or any built-in profile, has a rule with this id.
    pub fn knows_rule(&self, id: &str) -> bool {
        self.rule_ids.iter().any(|known| known == id) || rules::built_in_profile_of(id).is_some()
    }

    /// Whether the command runs under the profile of an agent.
    pub fn is_for_agent(&self) -> bool {
        self.sources.iter().any(|(name, _)| supervise_profiles::AGENTS.iter().any(|(agent, _)| agent == name))
    }
}
