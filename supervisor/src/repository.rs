//! What git knows about the workspace. `HEAD` is read before the session can move it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use git2::{ObjectType, Oid, RepositoryOpenFlags};
use rustc_hash::FxHashMap;

use crate::sys::fs::Stat;
use crate::{files, paths, text};

/// The enclosing repository, else `folder` itself. A repository of dotfiles at home does not count, nor a stranger's.
pub fn workspace_around(folder: &Path, home: &Path) -> PathBuf {
    let mut candidates = folder.ancestors().take_while(|candidate| !paths::within(home, candidate));
    candidates
        .find(|candidate| candidate.join(".git").exists())
        .filter(|root| !is_strangers(root, folder))
        .unwrap_or(folder)
        .to_owned()
}

/// Where git keeps its files. Found without libgit2, so that a format which it rejects loses no protection.
pub struct Layout {
    pub root: PathBuf,
    pub folder: PathBuf,
    /// For a linked worktree, the main repository's folder.
    pub common: PathBuf,
}

/// The path that a one-line file names, seen from the file's folder.
fn named_in(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let content = files::read_small(file, 8192).ok()?;
    Some(files::real(&file.with_file_name(paths::path(content.strip_prefix(prefix)?.trim_ascii_end()))))
}

fn nearest_root(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|folder| folder.join(".git").exists())
}

impl Layout {
    pub fn around(workspace: &Path) -> Option<Self> {
        let root = nearest_root(workspace)?.to_owned();
        let folder = named_in(&root.join(".git"), b"gitdir: ").unwrap_or_else(|| files::real(&root.join(".git")));
        let common = named_in(&folder.join("commondir"), b"").unwrap_or_else(|| folder.clone());
        Some(Self { root, folder, common })
    }

    /// Whether the repository lies elsewhere and names this workspace in turn, as a worktree or as a submodule.
    /// Without that, a `.git` file could claim any repository of the user's.
    pub fn is_linked_to(&self, workspace: &Path, configured_tree: Option<&[u8]>) -> bool {
        let named = match self.folder.parent() == Some(&self.common.join("worktrees")) {
            true => named_in(&self.folder.join("gitdir"), b"").and_then(|link| link.parent().map(Path::to_owned)),
            false if self.folder == self.common => {
                configured_tree.map(|tree| files::real(&self.folder.join(paths::path(tree))))
            }
            false => None,
        };
        !paths::within(&self.common, workspace) && named.as_deref() == Some(workspace)
    }
}

/// Whether the repository at `root` is neither ours nor that of the workspace's owner.
/// Anyone can make one in a shared folder, and have it call all files below ignored.
pub fn is_strangers(root: &Path, workspace: &Path) -> bool {
    let owner = |path: &Path| path.symlink_metadata().ok().map(|found| found.uid());
    let known = [Some(nix::unistd::geteuid().as_raw()), owner(workspace)];
    owner(&root.join(".git")).is_some_and(|uid| !known.contains(&Some(uid)))
}

/// Each answer is "no" if the repository cannot be read.
pub struct Repository {
    git: git2::Repository,
    root: PathBuf,
    head: Option<Oid>,
}

fn blob_id(content: &[u8]) -> Option<Oid> {
    Oid::hash_object(ObjectType::Blob, content).ok()
}

/// The id that `commit` has at `path`, also inside a submodule.
fn entry_in(git: &git2::Repository, commit: Oid, path: &Path) -> Option<Oid> {
    let tree = git.find_commit(commit).ok()?.tree().ok()?;
    if let Ok(entry) = tree.get_path(path) {
        return Some(entry.id());
    }
    let (folder, entry) = path.ancestors().find_map(|folder| Some((folder, tree.get_path(folder).ok()?)))?;
    let inner = (entry.kind() == Some(ObjectType::Commit))
        .then(|| git2::Repository::open(git.workdir()?.join(folder)).ok())??;
    entry_in(&inner, entry.id(), path.strip_prefix(folder).ok()?)
}

impl Repository {
    pub fn around(workspace: &Path) -> Option<Self> {
        // Not libgit2's own search, which would also take a stranger's folder for a bare repository.
        let open = |folder: &Path| {
            let opened = git2::Repository::open_ext(folder, RepositoryOpenFlags::NO_SEARCH, [] as [&Path; 0]);
            opened.ok().filter(|_| !is_strangers(folder, workspace))
        };
        let above = || workspace.parent().and_then(nearest_root);
        let is_own_root: bool = workspace.join(".git").exists();
        let git = open(workspace).or_else(|| open(above().filter(|_| !is_own_root)?))?;
        let root = files::real(git.workdir().unwrap_or(git.path()));
        let head = git.refname_to_id("HEAD").ok();
        Some(Self { git, root, head })
    }

    fn at_head(&self, path: &Path) -> Option<Oid> {
        match paths::below(path, &self.root)? {
            b"" => self.head,
            inside => entry_in(&self.git, self.head?, paths::path(inside)),
        }
    }

    pub fn tracks(&self, path: &Path) -> bool {
        self.at_head(path).is_some()
    }

    /// Whether `HEAD` had exactly this content at `path` when the session started.
    pub fn head_has(&self, path: &Path, content: impl FnOnce() -> Option<Vec<u8>>) -> bool {
        self.at_head(path).is_some_and(|id| content().and_then(|content| blob_id(&content)) == Some(id))
    }

    /// Whether git holds this content: committed, staged or stashed.
    pub fn can_restore(&self, path: &Path, content: &[u8]) -> bool {
        blob_id(content)
            .is_some_and(|id| self.git.odb().is_ok_and(|objects| objects.exists(id)) || self.at_head(path) == Some(id))
    }

    /// Whether the index knows the file by its size and time, which saves reading it.
    pub fn has_staged(&self, path: &Path, stat: &Stat) -> bool {
        let entry = paths::below(path, &self.root)
            .filter(|inside| !inside.is_empty())
            .and_then(|inside| self.git.index().ok()?.get_path(paths::path(inside), 0));
        entry.is_some_and(|entry| {
            let modified = i64::from(entry.mtime.seconds()) * 1_000_000_000 + i64::from(entry.mtime.nanoseconds());
            (u64::from(entry.file_size), modified) == (stat.size, stat.modified)
        })
    }

    pub fn ignores(&self, path: &Path) -> bool {
        let inside = paths::below(path, &self.root).filter(|inside| !inside.is_empty());
        inside.is_some_and(|inside| self.git.is_path_ignored(paths::path(inside)).unwrap_or(false))
    }

    pub fn holds(&self, folder: &Path) -> bool {
        nearest_root(folder) == Some(&self.root)
    }

    /// The names of the files that are changed or new, escaped.
    pub fn uncommitted(&self, with_ignored: bool) -> Option<Vec<String>> {
        let mut options = git2::StatusOptions::new();
        options
            .include_untracked(true)
            .recurse_untracked_dirs(true)
            .include_ignored(with_ignored)
            .exclude_submodules(true);
        let statuses = self.git.statuses(Some(&mut options)).ok()?;
        Some(statuses.iter().map(|entry| text::escape(entry.path_bytes())).collect())
    }

    /// The upstream of the current branch, and the titles of the commits that only it has, escaped.
    pub fn only_upstream(&self) -> Option<(String, Vec<String>)> {
        const MAX_COMMITS: usize = 1000;
        let upstream = git2::Branch::wrap(self.git.head().ok()?).upstream().ok()?;
        let mut walk = self.git.revwalk().ok()?;
        walk.push(upstream.get().target()?).and_then(|()| walk.hide_head()).ok()?;
        let title =
            |id: Result<Oid, git2::Error>| Some(text::word(self.git.find_commit(id.ok()?).ok()?.summary_bytes()?));
        Some((text::escape(upstream.name_bytes().ok()?), walk.take(MAX_COMMITS).filter_map(title).collect()))
    }

    /// Also a branch of `origin`, which `git checkout` would take.
    pub fn has_ref(&self, name: &[u8]) -> bool {
        let exists = |name: &str| self.git.resolve_reference_from_short_name(name).is_ok();
        str::from_utf8(name).is_ok_and(|name| exists(name) || exists(&format!("origin/{name}")))
    }
}

/// Git's aliases by name: the user's, and the repository's.
pub fn aliases(repository: Option<&Repository>) -> FxHashMap<Vec<u8>, Vec<u8>> {
    let mut aliases = FxHashMap::default();
    let config = repository.map_or_else(git2::Config::open_default, |repository| repository.git.config());
    let _ = config.and_then(|config| {
        config.entries(Some("^alias\\."))?.for_each(|entry| {
            let name = entry.name_bytes().strip_prefix(b"alias.").filter(|_| entry.has_value());
            aliases.extend(name.map(|name| (name.to_vec(), entry.value_bytes().to_vec())));
        })
    });
    aliases
}

/// The commit that `HEAD` names now.
pub fn head(workspace: &Path) -> Option<Oid> {
    Repository::around(workspace)?.head
}
