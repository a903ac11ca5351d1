//! Finds the symlinks in protected places, so that their targets get the same protection. Dotfile managers make such
//! links, in directories such as `~/.config/fish`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base::{files, paths};
use policy::files::{FilePolicy, Link};

#[derive(Default)]
pub struct Found {
    pub links: Vec<Link>,
    /// The directories in which a new entry could be a further link.
    pub directories: BTreeSet<PathBuf>,
}

impl Found {
    /// Adds the symlink at `name`, which was found in a search of `root`.
    fn add(&mut self, policy: &FilePolicy, name: &Path, root: &Path) {
        let real: PathBuf = files::real(name);
        if paths::within(&policy.home, &real) {
            return;
        }
        let on_the_way: Vec<PathBuf> = files::links_on_the_way(name);
        // A package manager makes thousands of links within its own directory, which need nothing more.
        let leads_out: bool = !on_the_way.iter().chain([&real]).all(|path| paths::within(path, root));
        // The supervisor itself links the agent's files into the session's data, where they are the same settings.
        let is_file: bool = real.is_file() && !paths::within(name, &policy.data);
        self.links.push(Link { name: name.to_owned(), real, on_the_way, leads_out, is_file });
    }

    fn search(&mut self, policy: &FilePolicy, root: &Path) {
        files::search(root, |entry| {
            if entry.is_symlink {
                self.add(policy, &entry.path, root);
            }
            let enters: bool = entry.is_dir && is_searched(policy, &entry.path);
            self.directories.extend(enters.then(|| entry.path.clone()));
            enters
        });
    }

    fn protect(&self, policy: &mut FilePolicy) {
        self.links.iter().for_each(|link| policy.protect_target(link));
    }

    /// Searches all that a session's start does, and also the protected paths themselves.
    pub fn everywhere(policy: &FilePolicy) -> Self {
        let mut found: Self = Self::default();
        let top = files::list(&policy.workspace).unwrap_or_default().into_iter();
        let top = top.filter(|it| it.is_symlink && !it.path.is_dir() && policy.protects(&it.path)).map(|it| it.path);
        for path in roots(policy).into_iter().chain(top) {
            if files::is_direct(&path) {
                found.search(policy, &path);
            } else {
                let (real, on_the_way) = (files::real(&path), files::links_on_the_way(&path));
                found.links.push(Link { name: path.clone(), real, on_the_way, leads_out: true, is_file: false });
            }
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
    policy.closed_paths(false).filter(|path| is_near(policy, path) && !policy.read.has_tree(path)).cloned().collect()
}

/// Whether the new entry at `path` is a link that [`Found::everywhere`] would find, or could hold one.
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
    found.search(policy, directory);
    found.protect(policy);
}

pub(super) fn protect_targets(policy: &mut FilePolicy) {
    roots(policy).iter().for_each(|directory| alias_below(policy, directory));
}
