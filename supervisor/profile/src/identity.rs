//! Decides for which remotes and forges the supervisor may act as the user.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use base::files;
use policy::Layer;
use policy::hosts::Host;
use policy::identity::forge::Forge;
use policy::identity::remote::{Remote, Transport};
use policy::identity::{self, AS_USER, SIGNING};
use wildmatch::WildMatch;

use super::compile::Reader;
use super::format::Text;
use super::rules::{self, Disabled};
use super::{Options, Profile, git, settings};

const MAX_REMOTES: usize = 64;
/// What a forge's variable holds in a session.
const PLACEHOLDER: &str = "supervise-forge-placeholder";

/// Git would use only one rewrite of a URL. It may depend on a condition, so each counts.
fn remotes(git: &git::Settings) -> Vec<Remote> {
    let mut found: Vec<Remote> = Vec::new();
    for url in git.urls.iter().take(MAX_REMOTES) {
        let rewritten =
            git.rewrites.iter().filter_map(|(start, base)| Some(format!("{base}{}", url.strip_prefix(start)?)));
        for remote in rewritten.take(MAX_REMOTES).chain([url.clone()]).filter_map(|url| Remote::parse(&url)) {
            found.extend((!found.iter().any(|known| known.to_string() == remote.to_string())).then_some(remote));
        }
    }
    found
}

/// Whether the user has handed the session a login of theirs, with which git works by itself.
fn has_own_access(profile: &Profile, readers: &[Reader<'_>]) -> bool {
    let (policy, environment) = (&profile.policy, profile.environment());
    let agent: Option<PathBuf> =
        environment.get(std::ffi::OsStr::new("SSH_AUTH_SOCK")).map(|it| files::real(it.as_ref()));
    let mut variables = readers.iter().flat_map(|reader| &reader.source.document.forge).flat_map(|it| &it.variables);
    let is_handed_over =
        |path: &Path| policy.files.rules.iter().any(|(_, rule)| rule.scope.readable.reaches_into(path));
    agent.is_some_and(|agent| policy.network.sockets.contains(&agent))
        || [".ssh", ".git-credentials", ".netrc", ".config/gh"]
            .iter()
            .any(|it| is_handed_over(&policy.files.home.join(it)))
        || variables.any(|name| environment.contains_key(std::ffi::OsStr::new(name)))
}

/// Call it once all grants have been added.
pub(super) fn add(
    profile: &mut Profile,
    readers: &[Reader<'_>],
    disabled: &Disabled<'_>,
    options: &Options,
) -> anyhow::Result<()> {
    for rule in identity::RULES {
        profile.policy.identity.disabled.extend(disabled.has(rule)?.then_some(rule));
    }
    let policy: &identity::IdentityPolicy = &profile.policy.identity;
    let is_off: bool =
        options.is_server || policy.is_disabled(&AS_USER) || !options.allow_git && has_own_access(profile, readers);
    let policy: &mut identity::IdentityPolicy = &mut profile.policy.identity;
    policy.signs = profile.git.signs && !options.is_server && !policy.is_disabled(&SIGNING);
    (policy.is_allowed, policy.remotes) = (options.allow_git, if is_off { Vec::new() } else { remotes(&profile.git) });
    if options.allow_git {
        profile.notices.push(match &policy.remotes[..] {
            [] => "--allow-git has no effect: the workspace has no remote over HTTP or ssh".to_owned(),
            remotes => format!("git acts as you for {}", identity::Act::Access(remotes).target()),
        });
    }
    // A later layer's forge comes first, and so replaces an earlier one with the same API.
    for reader in readers.iter().rev().filter(|reader| reader.source.layer != Layer::Untrusted) {
        for written in reader.source.document.forge.iter().filter(|written| !disabled.names(&written.id)) {
            add_forge(profile, reader, written)?;
        }
    }
    Ok(())
}

fn add_forge(profile: &mut Profile, reader: &Reader<'_>, written: &settings::forge::Forge) -> anyhow::Result<()> {
    rules::check_id(reader.source, &written.id)?;
    let api = written.api.trim().parse().map_err(|error: String| reader.source.error(&written.api, error))?;
    let host = |text: &Text| text.trim().parse().map_err(|error: String| reader.source.error(text, error));
    let hosts: Vec<Host> = written.hosts.iter().map(host).collect::<anyhow::Result<_>>()?;
    let is_there = |remote: &&Remote| {
        let name: String = remote.destination.host.to_string();
        let is_alias = |alias: &String| {
            WildMatch::new(alias).matches(&name) && alias.matches('.').count() == name.matches('.').count()
        };
        hosts.contains(&remote.destination.host)
            || remote.transport == Transport::Ssh && written.aliases.iter().any(is_alias)
    };
    let there = profile.policy.identity.remotes.iter().filter(is_there);
    let repositories: Vec<String> =
        there.map(|remote| remote.name().to_lowercase()).filter(|it| it.contains('/')).collect();
    if repositories.is_empty() {
        return Ok(());
    }
    let for_each = |request: &String| -> Vec<WildMatch> {
        repositories.iter().map(|name| WildMatch::new(&request.to_lowercase().replace("{repository}", name))).collect()
    };
    let allowed: Vec<WildMatch> = written.allow.iter().flat_map(for_each).collect();
    let passed = profile.environment();
    if let Some(variable) = written.variables.first().filter(|name| !passed.contains_key(std::ffi::OsStr::new(name))) {
        profile.set.insert(variable.into(), PLACEHOLDER.into());
    }
    for (name, text) in &written.set {
        if let Some(value) = reader.text(text)? {
            profile.set.entry(name.into()).or_insert(OsStringExt::from_vec(value));
        }
    }
    let settings::forge::Forge { variables, token_command, graphql, .. } = written;
    let (variables, token_command, graphql) = (variables.clone(), token_command.clone(), graphql.clone());
    let secret_members: Vec<String> = written.secret_members.clone();
    let forge = Forge { api, hosts, repositories, variables, token_command, allowed, secret_members, graphql };
    profile.policy.identity.forges.push(forge);
    Ok(())
}
