//! Grants and protections that follow from this machine, not from a profile's text.

use std::path::{Path, PathBuf};

use anyhow::bail;

use super::Setting;
use super::compile::real_grant;
use super::source::Source;
use crate::policy::files::{FilePolicy, FileRule, Scope};
use crate::policy::path_set::PathSet;
use crate::policy::rule::Permit;
use crate::policy::{Rule, git_config};
use crate::{files, paths, text};

pub const PROJECT_FILE: &str = ".supervise.toml";

static ON_PATH: Rule = Rule::block("programs-on-path", "your shell runs the programs in this folder", Permit::Grant);

pub fn add(policy: &mut FilePolicy, setting: &Setting<'_>) {
    for temp in ["/tmp", "/var/tmp", "/dev/shm"] {
        policy.shared_temp.push(files::real(Path::new(temp)));
    }
    add_path_folders(policy, setting);
    if let Some(program) = setting.program {
        let installation = installation(&files::real(program), setting);
        for tree in installation.into_iter().filter(|tree| !paths::within(tree, setting.workspace)) {
            policy.system.add_tree(tree.clone());
            policy.read.add_tree(tree);
        }
    }
    let config = setting.places.home.join(".config");
    let config = std::env::var_os("XDG_CONFIG_HOME").map_or(config, PathBuf::from);
    let named = std::env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from);
    for file in named.into_iter().chain([setting.places.home.join(".gitconfig"), config.join("git/config")]) {
        add_git_config(policy, &file, setting, 0);
    }
    add_repository(policy, setting);
    alias_symlinks(policy, setting.workspace);
}

/// Whether granting `folder` would give away far more than a program.
fn is_too_wide(folder: &Path, setting: &Setting<'_>) -> bool {
    let holds = |inner: &Path| paths::within(inner, folder);
    holds(&setting.places.home) || holds(&setting.places.state) || holds(setting.temp)
}

fn add_path_folders(policy: &mut FilePolicy, setting: &Setting<'_>) {
    let mut folders = PathSet::refusing();
    for folder in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        let real = real_grant(&folder, setting.workspace);
        let overlaps = paths::within(&real, setting.workspace) || paths::within(setting.workspace, &real);
        if folder.is_absolute() && !overlaps && !is_too_wide(&real, setting) {
            policy.read.add_tree(real.clone());
            folders.add_tree(real);
        }
    }
    let scope = Scope { paths: folders, ..Scope::default() };
    policy.rules.add(ON_PATH.clone(), FileRule { scope, on_read: false, on_write: true });
}

/// What a program needs of its own files: its npm tree, the libraries beside its `bin`, or just itself.
fn installation(program: &Path, setting: &Setting<'_>) -> Vec<PathBuf> {
    if let Some(modules) = program.ancestors().filter(|folder| folder.ends_with("node_modules")).last() {
        return vec![modules.to_owned()];
    }
    let prefix = program.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
    let libraries = prefix
        .filter(|prefix| !is_too_wide(prefix, setting))
        .into_iter()
        .flat_map(|prefix| ["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"].map(|name| prefix.join(name)));
    libraries.filter(|path| path.exists()).chain([program.to_owned()]).collect()
}

/// Git stops at a configuration file that it cannot read, so those that the user's own names are granted.
fn add_git_config(policy: &mut FilePolicy, file: &Path, setting: &Setting<'_>, depth: usize) {
    const MAX_INCLUDE_DEPTH: usize = 10;
    let real = real_grant(file, setting.workspace);
    if depth > MAX_INCLUDE_DEPTH || !file.is_absolute() {
        return;
    }
    policy.alias(&setting.workspace.join(".git/config"), &real);
    let Ok(content) = files::read_small(&real, 1 << 20) else { return };
    policy.read.add_tree(real);
    for (key, value) in git_config::parse(&content).unwrap_or_default() {
        let Some(value) = value else { continue };
        let named = match value.strip_prefix(b"~/") {
            Some(rest) => setting.places.home.join(paths::path(rest)),
            None => file.with_file_name("").join(paths::path(&value)),
        };
        match key.as_slice() {
            key if key.starts_with(b"include") && key.ends_with(b".path") => {
                add_git_config(policy, &named, setting, depth + 1);
            }
            b"core.excludesfile"
            | b"core.attributesfile"
            | b"commit.template"
            | b"init.templatedir"
            | b"core.hookspath"
            | b"gpg.ssh.allowedsignersfile" => {
                let real = real_grant(&named, setting.workspace);
                if !is_too_wide(&real, setting) && (value.starts_with(b"/") || value.starts_with(b"~/")) {
                    policy.read.add_tree(real);
                }
            }
            _ => {}
        }
    }
}

fn add_repository(policy: &mut FilePolicy, setting: &Setting<'_>) {
    let Some(repository) = setting.repository else { return };
    if let Some(folder) = repository.linked_folder(setting.workspace) {
        policy.write.add_tree(folder);
    }
    // Wherever git really looks, these files are what they would be in `.git`.
    let (usual, common) = (setting.workspace.join(".git"), repository.common_folder());
    for name in ["config", "config.worktree", "commondir"] {
        policy.alias(&usual.join(name), &files::real(&common.join(name)));
    }
    let configured = repository.configured_hooks().filter(|hooks| !paths::within(setting.workspace, hooks));
    for hooks in configured.into_iter().chain([files::real(&common.join("hooks"))]) {
        policy.alias(&usual.join("hooks"), &hooks);
        alias_symlinks(policy, &hooks);
    }
    let included = files::read_small(&common.join("config"), 1 << 20).map(|content| git_config::parse(&content));
    for (key, value) in included.into_iter().flatten().flatten() {
        if let Some(value) = value.filter(|_| key.starts_with(b"include") && key.ends_with(b".path")) {
            policy.alias(&usual.join("config"), &files::real(&common.join(paths::path(&value))));
        }
    }
}

/// A protected name that is a symlink protects the file that it leads to.
fn alias_symlinks(policy: &mut FilePolicy, folder: &Path) {
    for link in files::list(folder).unwrap_or_default().iter().filter(|entry| entry.is_symlink) {
        if !link.path.is_dir() {
            policy.alias(&link.path, &files::real(&link.path));
        }
    }
}

/// Runs last: it needs to know every grant.
pub fn protect(policy: &mut FilePolicy, sources: &[Source], setting: &Setting<'_>) -> anyhow::Result<()> {
    let places = setting.places;
    for (folder, variable) in [(&places.state, "XDG_STATE_HOME"), (&places.config, "XDG_CONFIG_HOME")] {
        if policy.is_writable(folder) {
            bail!(
                "the session could change {}, where supervise keeps its own files; start in a project's folder and \
                 grant no parent of it, or point {variable} elsewhere",
                text::path(folder)
            );
        }
    }
    (policy.hidden, policy.frozen) = (PathSet::refusing(), PathSet::refusing());
    policy.hidden.add_tree(places.state.clone());
    let project = setting.workspace.join(PROJECT_FILE);
    let own = [places.config.clone(), places.machine.clone(), files::real(&project), project];
    for path in own.into_iter().chain(sources.iter().filter_map(|source| source.file.clone())) {
        policy.frozen.add_tree(path);
    }
    policy.frozen.add_tree(std::env::current_exe()?);

    // Dotfile managers link single files into folders such as `~/.config/fish`.
    let in_home = |path: &&PathBuf| paths::within(path, &places.home) && !policy.read.trees().contains(path);
    let folders: Vec<PathBuf> = policy.closed_paths(false).filter(in_home).cloned().collect();
    folders.iter().for_each(|folder| alias_symlinks(policy, folder));
    Ok(())
}
