//! What git knows about the workspace, read once before the session can change it.

use std::path::{Path, PathBuf};

use git2::{ObjectType, Oid, RepositoryOpenFlags};

use crate::{files, paths};

/// The enclosing repository, else `folder` itself. A repository of dotfiles at home does not count.
pub fn workspace_around(folder: &Path, home: &Path) -> PathBuf {
    let mut candidates = folder.ancestors().take_while(|candidate| !paths::within(home, candidate));
    candidates.find(|candidate| candidate.join(".git").exists()).unwrap_or(folder).to_owned()
}

pub struct Repository {
    git: git2::Repository,
    root: PathBuf,
    head: Option<Oid>,
}

impl Repository {
    pub fn around(workspace: &Path) -> Option<Self> {
        let git = git2::Repository::open_ext(workspace, RepositoryOpenFlags::empty(), [] as [&Path; 0]).ok()?;
        let root = files::real(git.workdir().unwrap_or(git.path()));
        let head = git.refname_to_id("HEAD").ok();
        Some(Self { git, root, head })
    }

    pub fn common_folder(&self) -> PathBuf {
        files::real(self.git.commondir())
    }

    /// The git folder of a linked worktree or submodule, if it names this workspace in turn.
    /// Without that, a `.git` file in a download could claim any repository of the user's.
    pub fn linked_folder(&self, workspace: &Path) -> Option<PathBuf> {
        let folder = files::real(self.git.path());
        let named = match self.git.is_worktree() {
            true => {
                let link = files::read_small(&folder.join("gitdir"), 8192).ok()?;
                paths::join(&folder, link.trim_ascii_end()).parent()?.to_owned()
            }
            false => folder.join(self.git.config().ok()?.get_path("core.worktree").ok()?),
        };
        (!paths::within(&folder, workspace) && files::real(&named) == workspace).then(|| self.common_folder())
    }

    /// The folder that `core.hooksPath` names.
    pub fn configured_hooks(&self) -> Option<PathBuf> {
        Some(files::real(&self.root.join(self.git.config().ok()?.get_path("core.hooksPath").ok()?)))
    }

    /// Whether `HEAD` had exactly this content at `path` when the session started.
    pub fn head_has(&self, path: &Path, content: impl FnOnce() -> Option<Vec<u8>>) -> bool {
        let compare = || -> Option<bool> {
            let tree = self.git.find_commit(self.head?).ok()?.tree().ok()?;
            let entry = tree.get_path(paths::path(paths::below(path, &self.root)?)).ok()?;
            Some(entry.id() == Oid::hash_object(ObjectType::Blob, &content()?).ok()?)
        };
        compare().unwrap_or(false)
    }
}

/// The commit that `HEAD` names now.
pub fn head(workspace: &Path) -> Option<Oid> {
    Repository::around(workspace)?.head
}
