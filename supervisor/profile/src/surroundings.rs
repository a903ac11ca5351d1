//! Grants and protections that follow from this machine, not from a profile's text.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base::{files, paths};
use policy::files::{Access, Assume};
use policy::files::{FilePolicy, FileRule, Scope};
use policy::landing::Origin;
use policy::path_set::{PathSet, Pattern};
use policy::rule::Remedy;
use policy::{Policy, Rule};

use super::compile::real_grant;
use super::source::Source;
use super::{Setting, git, links, project};

pub(super) static ON_PATH: Rule =
    Rule::block("programs-on-path", "your shell runs the programs in this directory", Remedy::Grant);

pub fn add(policy: &mut FilePolicy, setting: &Setting<'_>) -> anyhow::Result<git::Settings> {
    for temp in ["/tmp", "/var/tmp", "/dev/shm"] {
        policy.shared_temp.push(files::real(Path::new(temp)));
    }
    add_path_directories(policy, setting);
    if let Some(program) = setting.program {
        let installation = installation(&files::real(program), setting);
        for tree in installation.into_iter().filter(|tree| !paths::within(tree, setting.workspace)) {
            policy.system.add_tree(tree.clone());
            policy.read.add_tree(tree);
        }
    }
    let git: git::Settings = git::add(policy, setting)?;
    links::alias_top(policy)?;
    Ok(git)
}

/// Whether granting `directory` would give away far more than a program.
pub fn is_too_wide(directory: &Path, setting: &Setting<'_>) -> bool {
    let holds = |inner: &Path| paths::within(inner, directory);
    holds(&setting.places.home) || holds(&setting.places.state) || holds(setting.temp)
}

/// Whether what lies at `path` may have come with a repository, or from a session.
pub fn is_untrusted(policy: &FilePolicy, path: &Path) -> bool {
    paths::within(path, &policy.workspace)
        || policy.origin.as_ref().is_some_and(|origin| paths::within(path, &origin.path))
        || policy.temp_entry(path).is_some() && !paths::within(path, &policy.home)
        || policy.decide(path, Access::Write, &Assume(false)).allows()
}

/// Whether `file` exists, and a session could have chosen neither its content nor a symlink on the way to it.
pub fn is_users_own(policy: &FilePolicy, file: &Path) -> bool {
    file.exists()
        && !files::links_on_the_way(file).iter().chain([&files::real(file)]).any(|it| is_untrusted(policy, it))
}

fn add_path_directories(policy: &mut FilePolicy, setting: &Setting<'_>) {
    let mut directories = PathSet::refusing();
    for directory in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        let real = real_grant(&directory, setting.workspace);
        let overlaps = paths::within(&real, setting.workspace) || paths::within(setting.workspace, &real);
        if directory.is_absolute() && !overlaps && !is_too_wide(&real, setting) {
            policy.read.add_tree(real.clone());
            directories.add_tree(real);
        }
    }
    for directory in directories.trees().iter().filter(|directory| paths::within(directory, &setting.places.home)) {
        add_linked_programs(policy, directory, setting);
    }
    let scope = Scope { paths: directories, ..Scope::default() };
    policy.rules.add(ON_PATH.clone(), FileRule { scope, on_read: false, on_write: true });
}

/// Grants the programs that the user has put into `directory` as symlinks, as many installers do.
fn add_linked_programs(policy: &mut FilePolicy, directory: &Path, setting: &Setting<'_>) {
    for link in files::list(directory).unwrap_or_default().into_iter().filter(|entry| entry.is_symlink) {
        // A session in another project may have put a symlink there, to have any program's libraries granted.
        let is_project = |it: &Path| {
            paths::below(it, &setting.places.home).is_some_and(|rest| !matches!(rest, [] | [b'.', ..]))
                && it.join(".git").exists()
        };
        let is_trusted = |it: &Path| {
            it == link.path || !paths::within(it, setting.workspace) && !it.ancestors().skip(1).any(is_project)
        };
        let program: PathBuf = files::real_through(&link.path, &is_trusted);
        let is_program = |it: Metadata| it.is_file() && it.mode() & 0o100 != 0;
        if policy.read.contains(&program)
            || !files::is_direct(&program)
            || !program.symlink_metadata().is_ok_and(is_program)
        {
            continue;
        }
        // `share` may be `~/.local/share`, with the data of every other program.
        for tree in installation(&program, setting).into_iter().filter(|tree| !tree.ends_with("share")) {
            policy.read.add_tree(tree);
        }
    }
}

/// Returns the paths that a program needs in order to run: its npm tree, the libraries beside its `bin`, or only
/// itself.
fn installation(program: &Path, setting: &Setting<'_>) -> Vec<PathBuf> {
    if let Some(modules) = program.ancestors().filter(|directory| directory.ends_with("node_modules")).last() {
        return vec![modules.to_owned()];
    }
    let prefix = program.parent().filter(|directory| directory.ends_with("bin")).and_then(Path::parent);
    let libraries = prefix
        .filter(|prefix| !is_too_wide(prefix, setting))
        .into_iter()
        .flat_map(|prefix| ["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"].map(|name| prefix.join(name)));
    libraries.filter(|path| path.exists()).chain([program.to_owned()]).collect()
}

/// Adjusts the policy for a session whose workspace is a staged copy, so that it cannot reach the real one at `origin`.
pub fn isolate_origin(policy: &mut Policy, origin: &Path, granted: &[PathBuf], setting: &Setting<'_>) {
    let mut readable = PathSet::default();
    let granted = granted.iter().map(|path| files::real(&setting.current_directory.join(path)));
    for path in granted
        .chain(std::env::current_exe())
        .filter(|path| paths::below(path, origin).is_some_and(|rest| !rest.is_empty()))
    {
        readable.add_tree(path);
    }
    policy.files.origin = Some(Origin { path: origin.to_owned(), readable });
    // The copy borrows these objects. Git tries to renew the time of one that it needs again, and otherwise writes its own.
    if let Some(layout) = base::repository::Layout::around(origin) {
        let base: PathBuf = files::real(&layout.common.join("objects"));
        // This glob always compiles.
        drop(policy.files.quiet.add(Pattern { base, glob: Some("**".to_owned()), anywhere: false }));
    }
    // Deletions in the copy are judged later, when they are applied to the real workspace.
    if !policy.commands.rules.iter().any(|(rule, _)| rule.locked) {
        policy.deletion.disposable.add_tree(setting.workspace.to_owned());
    }
}

/// Protects the supervisor's own files. It must run after all grants have been added.
pub fn protect(policy: &mut FilePolicy, sources: &[Source], setting: &Setting<'_>) -> anyhow::Result<()> {
    let places = setting.places;
    (policy.hidden, policy.frozen) = (PathSet::refusing(), PathSet::refusing());
    // Inside a staged session, the workspace lies in the state directory, and the outer supervisor protects the rest.
    if !(paths::within(setting.workspace, &places.state) && sys::notify::already_supervised()) {
        policy.hidden.add_tree(places.state.clone());
    }
    let project = setting.workspace.join(project::FILE);
    let own = [places.config.clone(), places.machine.clone(), files::real(&project), project];
    files::links_on_the_way(&own[3]).into_iter().for_each(|link| policy.frozen.add_tree(link));
    for path in own.into_iter().chain(sources.iter().filter_map(|source| source.file.clone())) {
        policy.frozen.add_tree(path);
    }
    let binary: PathBuf = std::env::current_exe()?;
    policy.frozen.add_tree(binary.clone());
    policy.read.add_tree(binary);
    Ok(())
}
