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

/// The links that a search has found. The error names a directory that could not be searched.
pub type Found = Result<Vec<Link>, String>;

#[derive(Clone, Copy)]
pub struct Search<'a> {
    /// See [`tree_search::search`].
    pub opens_closed: bool,
    /// It is called for each directory in which an entry could be such a link, before that directory is listed, and
    /// returns whether to list it.
    pub enters: &'a dyn Fn(&Path) -> bool,
    /// It is called for each file that the search of the workspace passes.
    pub passes: &'a dyn Fn(&Path),
}

impl Search<'_> {
    pub const EVERYWHERE: Self = Self { opens_closed: false, enters: &|_| true, passes: &|_| () };

    fn run(self, work: impl FnOnce(&mut Finder<'_>)) -> Found {
        let mut finder: Finder<'_> = Finder { search: self, links: Vec::new(), failure: None };
        work(&mut finder);
        finder.failure.map_or(Ok(finder.links), Err)
    }

    /// Searches the workspace for the protected names that rules match at any depth. The directories of build output are
    /// added to `output`, and left to [`Self::below`].
    pub fn in_sources(self, policy: &Policy, output: &mut Vec<PathBuf>) -> Found {
        self.run(|finder| finder.walk(policy, &policy.files.workspace, Some(output)))
    }

    /// Searches these directories of the workspace, whose own names are not protected.
    pub fn below(self, policy: &Policy, directories: &[PathBuf]) -> Found {
        self.run(|finder| directories.iter().for_each(|directory| finder.walk(policy, directory, None)))
    }

    pub fn in_workspace(self, policy: &Policy) -> Found {
        self.run(|finder| finder.walk(policy, &policy.files.workspace, None))
    }

    /// Searches the paths that rules name in full.
    pub fn at_fixed_paths(self, policy: &FilePolicy) -> Found {
        self.run(|finder| {
            let roots: BTreeSet<PathBuf> = roots(policy);
            let around: BTreeSet<&Path> = roots.iter().flat_map(|root| root.ancestors().skip(1)).collect();
            for directory in around.into_iter().filter(|it| is_near(policy, it)) {
                (self.enters)(directory);
            }
            finder.add_top(policy);
            roots.iter().for_each(|root| finder.add_root(policy, root));
        })
    }
}

struct Finder<'a> {
    search: Search<'a>,
    links: Vec<Link>,
    failure: Option<String>,
}

impl Finder<'_> {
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
            if root.ancestors().any(|above| searched.contains(above)) || !(self.search.enters)(&top) {
                continue;
            }
            let opens_closed: bool = self.search.opens_closed && paths::within(&root, &policy.workspace);
            let result: Result<(), String> = tree_search::search(&root, opens_closed, &mut |entry, _| {
                let name: PathBuf = paths::join(&top, paths::below(&entry.path, &root).unwrap_or_default());
                let link: Option<&Link> = entry.is_symlink.then(|| self.add(policy, &name, Some(&root))).flatten();
                let target: Option<PathBuf> =
                    link.filter(|it| it.leads_out && it.real.is_dir()).map(|it| it.real.clone());
                pending.extend(target.filter(|_| is_searched(policy, &name)).map(|target| (name.clone(), target)));
                entry.is_dir && is_searched(policy, &name) && (self.search.enters)(&name)
            });
            self.failure = self.failure.take().or(result.err());
            searched.insert(root);
        }
    }

    /// Adds the links to files at the top of the workspace.
    fn add_top(&mut self, policy: &FilePolicy) {
        let result: Result<(), String> = tree_search::search(&policy.workspace, false, &mut |entry, _| {
            if entry.is_symlink && !entry.path.is_dir() && policy.protects(&entry.path) {
                self.add(policy, &entry.path, None);
            }
            false
        });
        self.failure = self.failure.take().or(result.err());
    }

    fn add_root(&mut self, policy: &FilePolicy, path: &Path) {
        let real: Option<PathBuf> = match files::is_direct(path) {
            true => Some(path.to_owned()),
            false => self.add(policy, path, None).map(|link| link.real.clone()),
        };
        // If the start has seen the link, its target is a root of its own.
        let real: Option<PathBuf> =
            real.filter(|it| it == path || !policy.closed_paths(false).any(|known| known == it));
        real.into_iter().filter(|real| is_near(policy, real)).for_each(|real| self.search(policy, path, real));
    }

    fn walk(
        &mut self,
        Policy { files: policy, deletion, .. }: &Policy,
        root: &Path,
        mut output: Option<&mut Vec<PathBuf>>,
    ) {
        if !(self.search.enters)(root) {
            return;
        }
        let is_output = |path: &Path| policy.origin.is_none() && deletion.disposable.contains(path);
        let result: Result<(), String> =
            tree_search::search(root, self.search.opens_closed, &mut |entry, is_opened| {
                let path: &Path = &entry.path;
                let real: Option<PathBuf> = match (entry.is_symlink, &mut output) {
                    (true, _) if policy.protects(path) => self.add(policy, path, None).map(|link| link.real.clone()),
                    _ if !entry.is_dir => {
                        (self.search.passes)(path);
                        None
                    }
                    _ if !is_walked(policy, path) => None,
                    _ if !path.ends_with(".git") && is_searched(policy, path) => Some(path.to_owned()),
                    (_, Some(output)) if !is_opened && is_output(path) => {
                        output.push(path.to_owned());
                        None
                    }
                    _ => return (self.search.enters)(path),
                };
                real.into_iter().for_each(|real| self.search(policy, path, real));
                false
            });
        self.failure = self.failure.take().or(result.err());
    }
}

/// Whether the search of the workspace goes on from the directory above into `directory`. Installed packages, which the
/// rules exempt, are left out, and so are the parts of a git directory that lead to no hooks.
pub fn is_walked(policy: &FilePolicy, directory: &Path) -> bool {
    let is_in_git: bool = directory.parent().is_some_and(|above| paths::git_directory_of(above) == Some(above));
    paths::within(directory, &policy.workspace)
        && !policy.unsearched.iter().any(|name| paths::name(directory) == name.as_bytes())
        && (!is_in_git || ["hooks", "modules"].iter().any(|name| directory.ends_with(name)))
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

/// Whether the new entry at `path` is a link that [`Search::at_fixed_paths`] would find, or could hold one.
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

pub(super) fn protect(policy: &mut FilePolicy, found: Found) -> anyhow::Result<()> {
    found.map_err(anyhow::Error::msg)?.iter().for_each(|link| policy.protect_target(link));
    Ok(())
}

/// Protects the targets of the symlinks below the protected `directory`.
pub(super) fn alias_below(policy: &mut FilePolicy, directory: &Path) -> anyhow::Result<()> {
    let found: Found = Search::EVERYWHERE.run(|finder| finder.search(policy, directory, directory.to_owned()));
    protect(policy, found)
}

pub(super) fn alias_top(policy: &mut FilePolicy) -> anyhow::Result<()> {
    let found: Found = Search::EVERYWHERE.run(|finder| finder.add_top(policy));
    protect(policy, found)
}

pub(super) fn protect_targets(policy: &mut FilePolicy) -> anyhow::Result<()> {
    roots(policy).iter().try_for_each(|directory| alias_below(policy, directory))
}
