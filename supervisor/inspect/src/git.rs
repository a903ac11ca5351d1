//! What git knows about the workspace, read with libgit2.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base::{files, paths};
use git2::{ErrorCode, IndexEntry, ObjectFormat, ObjectType, Oid, RepositoryOpenFlags, Tree};
use gix_index::entry::Stage;
use nix::fcntl::AT_FDCWD;
use policy::files::MAX_COMPARED;
use policy::inspection::{Answer, GitQuery, MAX_HASHED, StagedFile};
use rustc_hash::FxHashMap;
use serde_bytes::ByteBuf;

use super::channel::Start;
use super::git_paths::{GitPaths, is_git_directory};
use super::{git_history, git_losses, git_push};

pub const MAX_COMMITS: usize = 1000;
const MAX_TIPS: usize = 10_000;

pub type GitResult<T> = Result<T, git2::Error>;
pub type Aliases = FxHashMap<Vec<u8>, Vec<u8>>;

pub struct Repository {
    git: git2::Repository,
    root: PathBuf,
    /// The commit that `HEAD` named before the session could move it.
    head: Option<Oid>,
    /// What the branches, tags and stashes named then.
    tips: Vec<Oid>,
}

/// What is missing is an answer. Any other error is none, and must not pass for "git does not track it".
pub fn unless_missing<T>(result: GitResult<T>) -> GitResult<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn open_exactly(directory: &Path) -> GitResult<git2::Repository> {
    git2::Repository::open_ext(directory, RepositoryOpenFlags::NO_SEARCH, [] as [&Path; 0])
}

/// Opens the repository that git would find from `directory`.
pub fn open_around(directory: &Path) -> GitResult<git2::Repository> {
    let is_repository = |above: &&Path| above.join(".git").symlink_metadata().is_ok() || is_git_directory(above);
    let found: Option<&Path> = directory.ancestors().find(is_repository);
    open_exactly(found.ok_or_else(|| git2::Error::from_str("there is no repository"))?)
}

/// Calls `with` on the tree that `commit` has at `directory`, also inside a submodule.
fn with_tree<T>(
    git: &git2::Repository,
    commit: Oid,
    directory: &Path,
    with: impl FnOnce(&Tree<'_>) -> T,
) -> GitResult<Option<T>> {
    let Some(mut tree) = unless_missing(git.find_commit(commit).and_then(|commit| commit.tree()))? else {
        return Ok(None);
    };
    let mut names = directory.iter();
    let mut reached = PathBuf::new();
    while let Some(name) = names.next() {
        reached.push(name);
        let entry = tree.get_name_bytes(name.as_encoded_bytes()).map(|entry| (entry.kind(), entry.id()));
        match entry {
            Some((Some(ObjectType::Tree), id)) => match unless_missing(git.find_tree(id))? {
                Some(inner) => tree = inner,
                None => return Ok(None),
            },
            Some((Some(ObjectType::Commit), id)) => {
                let submodule = git.workdir().and_then(|root| open_exactly(&root.join(&reached)).ok());
                return submodule.map_or(Ok(None), |submodule| with_tree(&submodule, id, names.as_path(), with));
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(with(&tree)))
}

fn tips_of(git: &git2::Repository) -> Vec<Oid> {
    let references = git.references().into_iter().flatten().filter_map(|reference| reference.ok()?.target());
    // Only the newest stash has a ref. libgit2 would create a log that is missing, which this process may not.
    let log = git.reference_has_log("refs/stash").is_ok_and(|has| has).then(|| git.reflog("refs/stash").ok()).flatten();
    let stashes: Vec<Oid> = log.iter().flat_map(|log| log.iter()).map(|it| it.id_new()).collect();
    stashes.into_iter().chain(references).take(MAX_TIPS).collect()
}

fn blob(git: &git2::Repository, id: Oid) -> Option<ByteBuf> {
    let blob: git2::Blob<'_> = git.find_blob(id).ok().filter(|blob| blob.size() as u64 <= MAX_COMPARED)?;
    Some(blob.content().to_vec().into())
}

/// The repository around `path`, and the path as that spells it.
fn place_of(path: &Path) -> Option<(git2::Repository, &Path)> {
    let git: git2::Repository = open_around(path.parent()?).ok()?;
    let inside: &Path = path.strip_prefix(git.workdir()?.canonicalize().ok()?).ok()?;
    Some((git, inside))
}

/// With no answer, git is refused the file. The index is read with gitoxide, which knows split and sparse ones.
fn staged_content(path: &Path) -> Option<ByteBuf> {
    let (git, inside) = place_of(path)?;
    let hash = match git.object_format() {
        ObjectFormat::Sha1 => gix_hash::Kind::Sha1,
        ObjectFormat::Sha256 => gix_hash::Kind::Sha256,
        _ => return None,
    };
    let index = gix_index::File::at(git.path().join("index"), hash, true, Default::default()).ok()?;
    let entry: &gix_index::Entry = index.entry_by_path_and_stage(paths::bytes(inside).into(), Stage::Unconflicted)?;
    blob(&git, Oid::from_bytes(entry.id.as_bytes()).ok()?)
}

fn staged_file(entry: &IndexEntry) -> StagedFile {
    let modified: i64 = i64::from(entry.mtime.seconds()) * 1_000_000_000 + i64::from(entry.mtime.nanoseconds());
    StagedFile { size: entry.file_size.into(), modified }
}

impl Repository {
    pub fn open(directory: &Path, pinned: Option<&Start>) -> Option<Self> {
        let git: git2::Repository = open_exactly(directory).ok()?;
        let root: PathBuf = git.workdir().unwrap_or(git.path()).canonicalize().ok()?;
        let id = |bytes: &ByteBuf| Oid::from_bytes(bytes).ok();
        let (head, tips): (Option<Oid>, Vec<Oid>) = match pinned {
            Some(start) => (start.head.as_ref().and_then(id), start.tips.iter().filter_map(id).collect()),
            None => (git.refname_to_id("HEAD").ok(), tips_of(&git)),
        };
        Some(Self { git, root, head, tips })
    }

    pub fn start(&self) -> Start {
        let bytes = |id: &Oid| ByteBuf::from(id.as_bytes());
        Start { head: self.head.as_ref().map(bytes), tips: self.tips.iter().map(bytes).collect() }
    }

    fn id_of(&self, content: &[u8]) -> GitResult<Oid> {
        Oid::hash_object_ext(ObjectType::Blob, content, self.git.object_format())
    }

    fn history_has(&self, path: &Path, content: &[u8]) -> GitResult<bool> {
        let wanted: Oid = self.id_of(content)?;
        let Some(inside) = self.inside(path) else { return Ok(false) };
        let find = |tree: &Tree<'_>| tree.get_name_bytes(paths::name(path)).map(|entry| entry.id());
        let has = |commit: Oid| with_tree(&self.git, commit, inside.parent().unwrap_or(inside), find);
        git_history::any_commit(&self.git, self.head.iter().chain(&self.tips), |commit| {
            Ok(has(commit)? == Some(Some(wanted)))
        })
    }

    pub fn answer(&self, query: &GitQuery) -> GitResult<Answer> {
        Ok(match query {
            GitQuery::HeadEntries { directory } => Answer::SortedNames(self.head_entries(paths::path(directory))?),
            GitQuery::StagedEntries { directory } => Answer::Staged(self.staged_entries(paths::path(directory))?),
            GitQuery::HeadContent { path } => {
                Answer::Text(self.at_head(paths::path(path))?.and_then(|id| blob(&self.git, id)))
            }
            GitQuery::HeadHas { path, content } => {
                Answer::Flag(self.at_head(paths::path(path))? == Some(self.id_of(content)?))
            }
            GitQuery::HistoryHas { path, content } => Answer::Flag(self.history_has(paths::path(path), content)?),
            GitQuery::IsAncestor { old, new } => {
                let [old, new] = [old, new].map(|hex| Oid::from_str_ext(hex, self.git.object_format()));
                let old: Oid = old?;
                Answer::Flag(git_history::any_commit(&self.git, [new?].iter(), |commit| Ok(commit == old))?)
            }
            GitQuery::CanRestore { path, content } => Answer::Flag(self.can_restore(paths::path(path), content)?),
            GitQuery::Unrestorable { paths: files } => {
                Answer::Names(files.iter().filter(|file| !self.can_restore_file(paths::path(file))).cloned().collect())
            }
            GitQuery::Ignores { path } => Answer::Flag(self.ignores(paths::path(path))),
            GitQuery::HasRef { name } => Answer::Flag(self.has_ref(name)),
            GitQuery::Discarded { directory, discard } => {
                Answer::Discarded(git_losses::discarded(paths::path(directory), discard, &self.tips)?)
            }
            GitQuery::StagedContent { .. } | GitQuery::WouldAdd { .. } | GitQuery::Overwritten { .. } => {
                answer_without_repository(query)?
            }
        })
    }

    /// `path` as git spells it. `None` for the root itself, and for a path outside.
    fn inside<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        paths::below(path, &self.root).filter(|inside| !inside.is_empty()).map(paths::path)
    }

    fn with_head_tree<T>(&self, directory: &Path, with: impl FnOnce(&Tree<'_>) -> T) -> GitResult<Option<T>> {
        match (self.head, paths::below(directory, &self.root)) {
            (Some(head), Some(inside)) => with_tree(&self.git, head, paths::path(inside), with),
            _ => Ok(None),
        }
    }

    fn head_entries(&self, directory: &Path) -> GitResult<Vec<ByteBuf>> {
        if self.head.is_some() && self.root.parent() == Some(directory) {
            return Ok(vec![ByteBuf::from(paths::name(&self.root))]);
        }
        let list = |tree: &Tree<'_>| tree.iter().map(|entry| ByteBuf::from(entry.name_bytes())).collect();
        let mut names: Vec<ByteBuf> = self.with_head_tree(directory, list)?.unwrap_or_default();
        // Git sorts a directory as if its name ended in a slash.
        names.sort();
        Ok(names)
    }

    fn at_head(&self, path: &Path) -> GitResult<Option<Oid>> {
        let find = |tree: &Tree<'_>| tree.get_name_bytes(paths::name(path)).map(|entry| entry.id());
        Ok(self.with_head_tree(path.parent().unwrap_or(path), find)?.flatten())
    }

    fn staged_entries(&self, directory: &Path) -> GitResult<BTreeMap<ByteBuf, StagedFile>> {
        const STAGE_MASK: u16 = 0x3000;
        let mut entries: BTreeMap<ByteBuf, StagedFile> = BTreeMap::new();
        let prefix: Vec<u8> = match paths::below(directory, &self.root) {
            None => return Ok(entries),
            Some(b"") => Vec::new(),
            Some(inside) => [inside, b"/"].concat(),
        };
        // libgit2 cannot read a split or a sparse index. Each file is then looked up by its content.
        let Ok(index) = self.git.index() else { return Ok(entries) };
        let Some(first) = unless_missing(index.find_prefix(prefix.clone()))? else { return Ok(entries) };
        for entry in (first..index.len()).map_while(|position| index.get(position)) {
            let Some(name) = entry.path.strip_prefix(prefix.as_slice()) else { break };
            if !name.contains(&b'/') && entry.flags & STAGE_MASK == 0 {
                entries.insert(ByteBuf::from(name), staged_file(&entry));
            }
        }
        Ok(entries)
    }

    fn can_restore(&self, path: &Path, content: &[u8]) -> GitResult<bool> {
        let id: Oid = self.id_of(content)?;
        Ok(self.git.odb()?.exists(id) || self.at_head(path)? == Some(id))
    }

    /// Any doubt is a no.
    fn can_restore_file(&self, path: &Path) -> bool {
        let Some(stat) = sys::fs::stat_at(AT_FDCWD, path).ok().filter(|stat| stat.is_file()) else { return false };
        let staged: Option<IndexEntry> =
            self.inside(path).and_then(|inside| self.git.index().ok()?.get_path(inside, 0));
        staged.is_some_and(|entry| staged_file(&entry) == StagedFile { size: stat.size, modified: stat.modified })
            || stat.size <= MAX_HASHED
                && files::read_small(path, MAX_HASHED).is_ok_and(|content| self.can_restore(path, &content) == Ok(true))
    }

    /// An ignore file that cannot be read ignores nothing, so its files count as work.
    fn ignores(&self, path: &Path) -> bool {
        self.inside(path).is_some_and(|inside| self.git.is_path_ignored(inside).unwrap_or(false))
    }

    fn has_ref(&self, name: &[u8]) -> bool {
        let exists = |name: &str| self.git.resolve_reference_from_short_name(name).is_ok();
        str::from_utf8(name).is_ok_and(|name| exists(name) || exists(&format!("origin/{name}")))
    }
}

/// Nothing is tracked, ignored or restorable. The supervisor may call it, unless the query finds a repository of its own.
pub fn answer_without_repository(query: &GitQuery) -> GitResult<Answer> {
    Ok(match query {
        GitQuery::HeadEntries { .. } => Answer::SortedNames(Vec::new()),
        GitQuery::StagedEntries { .. } => Answer::Staged(BTreeMap::new()),
        GitQuery::Unrestorable { paths } => Answer::Names(paths.clone()),
        GitQuery::HeadContent { .. } => Answer::Text(None),
        GitQuery::StagedContent { path } => Answer::Text(staged_content(paths::path(path))),
        GitQuery::WouldAdd { path } => Answer::Flag(
            place_of(paths::path(path)).is_some_and(|(git, inside)| git.is_path_ignored(inside) == Ok(false)),
        ),
        GitQuery::Discarded { directory, discard } => {
            Answer::Discarded(git_losses::discarded(paths::path(directory), discard, &[])?)
        }
        GitQuery::Overwritten { directory, push } => {
            Answer::Overwritten(git_push::overwritten(paths::path(directory), push)?)
        }
        GitQuery::HeadHas { .. }
        | GitQuery::HistoryHas { .. }
        | GitQuery::IsAncestor { .. }
        | GitQuery::CanRestore { .. }
        | GitQuery::Ignores { .. }
        | GitQuery::HasRef { .. } => Answer::Flag(false),
    })
}

/// Git's aliases by name: the user's, and the repository's.
pub fn aliases(repository: Option<&Repository>) -> Aliases {
    let mut aliases = Aliases::default();
    let config = repository.map_or_else(git2::Config::open_default, |repository| repository.git.config());
    let _ = config.and_then(|config| {
        config.entries(Some("^alias\\."))?.for_each(|entry| {
            let name = entry.name_bytes().strip_prefix(b"alias.").filter(|_| entry.has_value());
            aliases.extend(name.map(|name| (name.to_vec(), entry.value_bytes().to_vec())));
        })
    });
    aliases
}

/// The commit that `HEAD` names now. It is read in the calling process, so this is not for a running session.
pub fn current_head(workspace: &Path) -> Option<Oid> {
    Repository::open(&GitPaths::find(Some(workspace), None, None).repository?, None)?.head
}
