//! Finds the symlinks in protected places, so that their targets get the same protection. Dotfile managers make such
//! links, in directories such as `~/.config/fish`.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base::{files, paths};
use policy::Policy;
use policy::files::{FilePolicy, Link, is_kernels};

use super::surroundings::ON_PATH;
use super::tree_search;

#[derive(Default)]
pub struct Found {
    pub links: Vec<Link>,
    /// The directories in which a new entry could be a further link.
    pub directories: BTreeSet<PathBuf>,
    /// Why a directory could not be searched.
    pub failure: Option<String>,
    /// See [`tree_search::search`].
    opens_closed: bool,
}

impl Found {
    /// Adds the link by which `name` leads elsewhere. `root` is the real path of the directory that is being searched.
    fn add(&mut self, policy: &FilePolicy, name: &Path, root: Option<&Path>) -> Option<&Link> {
        let real: PathBuf = files::real(name);
        let is_run = || real.metadata().is_ok_and(|it| it.mode() & 0o001 != 0);
        // The whole home or project, and the system's programs and directories, would be closed to no purpose.
        let is_system: bool =
            policy.system.contains(&real) && !policy.is_writable(&real) && !is_near(policy, &real) && is_run();
        let is_wide: bool = [&policy.home, &policy.workspace].iter().any(|it| paths::within(it, &real));
        let closes_target: bool = !is_system && !is_wide && !is_kernels(&real);
        // The supervisor itself links the agent's files into the session's data, and those have rules of their own.
        if paths::within(name, &policy.data) {
            return None;
        }
        let on_the_way: Vec<PathBuf> = files::links_on_the_way(name);
        // A package manager makes thousands of links within its own directory, which need nothing more.
        let leads_out: bool =
            root.is_none_or(|root| !on_the_way.iter().chain([&real]).all(|path| paths::within(path, root)));
        let is_file: bool = closes_target && root.is_some() && real.is_file();
        self.links.push(Link { name: name.to_owned(), real, on_the_way, leads_out, closes_target, is_file });
        self.links.last().filter(|_| closes_target)
    }

    /// Searches the directory `top`, and the directories that its links lead to, under the names that they have there.
    fn search(&mut self, policy: &FilePolicy, top: &Path, real: PathBuf) {
        let mut searched: BTreeSet<PathBuf> = BTreeSet::new();
        let mut pending: Vec<(PathBuf, PathBuf)> = vec![(top.to_owned(), real)];
        while let Some((top, root)) = pending.pop() {
            if root.ancestors().any(|above| searched.contains(above)) {
                continue;
            }
            let opens_closed: bool = self.opens_closed && paths::within(&root, &policy.workspace);
            let result: Result<(), String> = tree_search::search(&root, opens_closed, &mut |entry, _| {
                let name: PathBuf = paths::join(&top, paths::below(&entry.path, &root).unwrap_or_default());
                let link: Option<&Link> = entry.is_symlink.then(|| self.add(policy, &name, Some(&root))).flatten();
                let target: Option<PathBuf> =
                    link.filter(|it| it.leads_out && it.real.is_dir()).map(|it| it.real.clone());
                let is_entered: bool = (entry.is_dir || target.is_some()) && is_searched(policy, &name);
                if is_entered {
                    pending.extend(target.map(|target| (name.clone(), target)));
                    self.directories.insert(name);
                }
                is_entered
            });
            self.failure = self.failure.take().or(result.err());
            searched.insert(root);
        }
    }

    /// Adds the links to files at the top of the workspace.
    fn add_top(&mut self, policy: &FilePolicy) {
        for entry in files::list(&policy.workspace).unwrap_or_default() {
            if entry.is_symlink && !entry.path.is_dir() && policy.protects(&entry.path) {
                self.add(policy, &entry.path, None);
            }
        }
    }

    pub(super) fn protect(&self, policy: &mut FilePolicy) {
        self.links.iter().for_each(|link| policy.protect_target(link));
    }

    /// Searches the workspace for the protected names that rules match at any depth. Returns the directories of build output
    /// too, which are left to [`Self::in_output`].
    pub fn in_sources(policy: &Policy, opens_closed: bool) -> (Self, Vec<PathBuf>) {
        let (mut found, mut output) = (Self { opens_closed, ..Self::default() }, Vec::new());
        found.walk(policy, &policy.files.workspace, Some(&mut output));
        (found, output)
    }

    pub fn in_output(policy: &Policy, directories: &[PathBuf], opens_closed: bool) -> Self {
        let mut found: Self = Self { opens_closed, ..Self::default() };
        directories.iter().for_each(|directory| found.walk(policy, directory, None));
        found
    }

    /// Installed packages, which the rules exempt, are left out.
    fn walk(
        &mut self,
        Policy { files: policy, deletion, .. }: &Policy,
        root: &Path,
        mut output: Option<&mut Vec<PathBuf>>,
    ) {
        let is_installed = |path: &Path| policy.unsearched.iter().any(|name| paths::name(path) == name.as_bytes());
        // Of a git directory, only these lead to hooks.
        let is_gits = |path: &Path| {
            let is_inside: bool = path.parent().is_some_and(|above| paths::git_directory_of(above) == Some(above));
            is_inside && !["hooks", "modules"].iter().any(|name| path.ends_with(name))
        };
        let is_output = |path: &Path| policy.origin.is_none() && deletion.disposable.contains(path);
        let result: Result<(), String> = tree_search::search(root, self.opens_closed, &mut |entry, is_opened| {
            let path: &Path = &entry.path;
            let real: Option<PathBuf> = match (entry.is_symlink, &mut output) {
                (true, _) if policy.protects(path) => self.add(policy, path, None).map(|link| link.real.clone()),
                _ if !entry.is_dir || is_installed(path) || is_gits(path) => None,
                _ if !path.ends_with(".git") && is_searched(policy, path) => Some(path.to_owned()),
                (_, Some(output)) if !is_opened && is_output(path) => {
                    output.push(path.to_owned());
                    None
                }
                _ => return true,
            };
            real.into_iter().for_each(|real| self.search(policy, path, real));
            false
        });
        self.failure = self.failure.take().or(result.err());
    }

    /// Searches the paths that rules name in full.
    pub fn at_fixed_paths(policy: &FilePolicy) -> Self {
        let mut found: Self = Self::default();
        found.add_top(policy);
        for path in roots(policy) {
            let real: Option<PathBuf> = match files::is_direct(&path) {
                true => Some(path.clone()),
                false => found.add(policy, &path, None).map(|link| link.real.clone()),
            };
            // If the start has seen the link, its target is a root of its own.
            let real: Option<PathBuf> =
                real.filter(|it| *it == path || !policy.closed_paths(false).any(|known| known == it));
            real.into_iter().filter(|real| is_near(policy, real)).for_each(|real| found.search(policy, &path, real));
            let around = path.ancestors().filter(|it| is_near(policy, it) && it.is_dir());
            found.directories.extend(around.map(Path::to_owned));
        }
        found
    }
}

/// Git's objects, an agent's records and its worktrees are many, and are not loaded as settings.
fn is_searched(policy: &FilePolicy, directory: &Path) -> bool {
    !directory.ends_with(".git/objects") && !policy.state.contains(directory) && policy.protects(directory)
}

fn is_near(policy: &FilePolicy, path: &Path) -> bool {
    paths::within(path, &policy.home) || paths::within(path, &policy.workspace)
}

/// The protected paths of the home and the workspace.
fn roots(policy: &FilePolicy) -> BTreeSet<PathBuf> {
    // The links on `PATH` lead to programs that people build in their projects.
    let on_path = policy.rules.iter().filter(|(rule, _)| rule.id == ON_PATH.id);
    let on_path: Vec<&PathBuf> = on_path.flat_map(|(_, rule)| rule.scope.paths.trees()).collect();
    policy.closed_paths(false).filter(|path| is_near(policy, path) && !on_path.contains(path)).cloned().collect()
}

/// Whether the new entry at `path` is a link that [`Found::at_fixed_paths`] would find, or could hold one.
pub fn is_worth_a_search(policy: &FilePolicy, path: &Path) -> bool {
    let Ok(found) = path.symlink_metadata() else { return false };
    found.is_symlink() && policy.protects(path)
        || found.is_dir() && is_searched(policy, path)
        || !found.is_file() && policy.closed_paths(false).any(|closed| paths::within(closed, path))
}

/// Gives the protection of `name` to the file that `path` leads to, and to the links on the way.
pub(super) fn alias_link(policy: &mut FilePolicy, name: &Path, path: &Path) {
    policy.alias(name, &files::real(path), &files::links_on_the_way(path));
}

/// Protects the targets of the symlinks below the protected `directory`.
pub(super) fn alias_below(policy: &mut FilePolicy, directory: &Path) {
    let mut found: Found = Found::default();
    found.search(policy, directory, directory.to_owned());
    found.protect(policy);
}

pub(super) fn alias_top(policy: &mut FilePolicy) {
    let mut found: Found = Found::default();
    found.add_top(policy);
    found.protect(policy);
}

pub(super) fn protect_targets(policy: &mut FilePolicy) {
    roots(policy).iter().for_each(|directory| alias_below(policy, directory));
}
