//! Lands the commits that a session made in its copy as a branch of the workspace's repository.
//!
//! The copy's repository is the session's work. Only its refs and its objects are read, and git is never run in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::logging::LogError;
use base::{files, paths, text};
use git2::{
    Blob, Commit, DiffDelta, DiffFile, FileMode, ObjectType, Oid, Reference, Repository, RepositoryOpenFlags, Tree,
};
use policy::landing::{self, Judge, MAX_JUDGED, Version};
use policy::{Rule, Verdict};
use rustc_hash::FxHashSet;

use super::changes::{Change, aliases_of};
use super::pair::Pair;
use super::side::Fingerprint;
use super::{Held, repository};

const MAX_COMMITS: usize = 10_000;

static SUBMODULE: Rule = landing::held("runs-later", "it changes which commit of a submodule is used");

pub struct Commits<'p> {
    pair: &'p Pair,
    /// The workspace's repository as it is on disk.
    real: Repository,
    /// The same, with the copy's objects added in memory.
    both: Repository,
    copy: Repository,
    /// The ref of the copy that is to land.
    source: &'p str,
}

fn open(directory: &Path) -> anyhow::Result<Repository> {
    let flags: RepositoryOpenFlags = RepositoryOpenFlags::NO_SEARCH | RepositoryOpenFlags::NO_DOTGIT;
    Repository::open_ext(directory, flags, [] as [&Path; 0])
        .with_context(|| format!("cannot open {}", text::path(directory)))
}

/// With a link, the session could pass the files of another repository of the user's off as its own.
fn require_self_contained(copy: &Path) -> anyhow::Result<()> {
    let directory: PathBuf = repository::git_directory(copy);
    let mut is_plain: bool = !directory.join("commondir").exists();
    let mut pending: Vec<PathBuf> = vec![directory];
    while let Some(directory) = pending.pop() {
        let entries = files::list(&directory).with_context(|| format!("cannot list {}", text::path(&directory)))?;
        for entry in entries.into_iter().filter(|entry| paths::name(&entry.path) != b"hooks" || !entry.is_dir) {
            is_plain &= entry.is_dir || entry.path.symlink_metadata()?.is_file();
            pending.extend(entry.is_dir.then_some(entry.path));
        }
    }
    ensure!(is_plain, "the session has put a link or a special file into the copy's .git");
    Ok(())
}

impl<'p> Commits<'p> {
    /// The session must have ended.
    pub fn open(pair: &'p Pair, source: &'p str) -> anyhow::Result<Self> {
        let (workspace, copy): (&Path, &Path) = (&pair.path_map.origin, &pair.path_map.copy);
        let layout = repository::layout_of(workspace).context("the workspace is no git repository any more")?;
        require_self_contained(copy)?;
        // The session may have named other directories there, and the workspace may have moved.
        // It is removed first, since it may be a hard link to another file.
        std::fs::remove_file(repository::alternates(copy)).log_error();
        repository::borrow_objects(&layout, copy)?;
        let (both, own): (Repository, PathBuf) = (open(&layout.directory)?, repository::git_directory(copy));
        both.odb()?.add_disk_alternate(own.join("objects").to_str().context("the copy's path is not UTF-8")?)?;
        Ok(Self { pair, real: open(&layout.directory)?, both, copy: open(&own)?, source })
    }

    fn head(&self) -> anyhow::Result<Commit<'_>> {
        let found = self.copy.resolve_reference_from_short_name(self.source).and_then(|it| it.peel_to_commit());
        let id: Oid =
            found.with_context(|| format!("{} names no commit in the copy", text::word(self.source.as_bytes())))?.id();
        Ok(self.both.find_commit(id)?)
    }

    /// The commits that `tips` lead to, and that the workspace's repository lacks.
    fn new_commits(&self, mut tips: Vec<Oid>) -> anyhow::Result<Vec<Commit<'_>>> {
        let (known, mut seen, mut found) = (self.real.odb()?, FxHashSet::<Oid>::default(), Vec::new());
        while let Some(id) = tips.pop() {
            if seen.insert(id) && !known.exists(id) {
                ensure!(found.len() < MAX_COMMITS, "the copy has more than {MAX_COMMITS} new commits");
                let commit: Commit<'_> = self.both.find_commit(id).with_context(|| {
                    format!("the copy builds on commit {id}, which may have been pruned from the workspace's history; a plain `supervise apply` still lands the files")
                })?;
                tips.extend(commit.parent_ids());
                found.push(commit);
            }
        }
        Ok(found)
    }

    /// The names of the copy's refs that lead to commits which would be lost with the copy, escaped.
    pub fn unlanded(&self) -> anyhow::Result<Vec<String>> {
        let (known, mut names) = (self.real.odb()?, Vec::new());
        let detached: Option<Reference<'_>> = self.copy.head().ok().filter(|head| !head.is_branch());
        for reference in detached.into_iter().map(Ok).chain(self.copy.references()?) {
            let reference: Reference<'_> = reference.context("cannot read the copy's refs")?;
            // A ref whose object cannot be read may be all that is left of a commit.
            let id: Option<Oid> = reference.peel(ObjectType::Any).ok().map(|object| object.id()).or(reference.target());
            if !reference.is_remote() && id.is_some_and(|id| !known.exists(id)) {
                names.push(text::word(reference.shorthand_bytes()));
            }
        }
        Ok(names)
    }

    /// Whether `tree` has at `path` what `fingerprint` describes.
    fn has(&self, tree: &Tree<'_>, path: &Path, fingerprint: &Fingerprint) -> bool {
        let found = tree.get_path(path).and_then(|it| Ok((it.filemode(), self.both.find_blob(it.id())?))).ok();
        match (fingerprint, found) {
            (Fingerprint::Absent | Fingerprint::Directory, found) => found.is_none(),
            (Fingerprint::File { blake3, mode, .. }, Some((stored, blob))) => {
                blake3::hash(blob.content()).to_string() == *blake3
                    && stored as u32 & 0o100100 == 0o100000 | mode & 0o100
            }
            (Fingerprint::Symlink { target }, Some((_, blob))) => blob.content() == paths::bytes(target),
            _ => false,
        }
    }

    /// Whether the commit that lands has each of these changes of the copy's files, and all that is in its index.
    pub fn has_all(&self, changes: &[Change]) -> anyhow::Result<bool> {
        let tree: Tree<'_> = self.head()?.tree()?;
        let staged = self.copy.index().and_then(|index| self.both.diff_tree_to_index(Some(&tree), Some(&index), None));
        Ok(staged.is_ok_and(|staged| staged.deltas().len() == 0)
            && changes.iter().filter(|it| it.rebuildable.is_none()).all(|it| self.has(&tree, &it.path, &it.new)))
    }

    fn version(&self, file: &DiffFile<'_>) -> anyhow::Result<(Fingerprint, Option<Blob<'_>>)> {
        if !file.exists() {
            return Ok((Fingerprint::Absent, None));
        }
        let size: u64 = self.both.odb()?.read_header(file.id())?.0 as u64;
        let blob: Option<Blob<'_>> = (size <= MAX_JUDGED).then(|| self.both.find_blob(file.id())).transpose()?;
        let fingerprint: Fingerprint = match (file.mode(), &blob) {
            (FileMode::Link, Some(blob)) => Fingerprint::Symlink { target: paths::path(blob.content()).to_owned() },
            (mode, _) => Fingerprint::File { mode: u32::from(mode) & 0o777, size, blake3: String::new() },
        };
        Ok((fingerprint, blob))
    }

    /// Each tree that is to be judged, with the trees that it was made from.
    fn steps(&self, commits: &[Commit<'_>]) -> anyhow::Result<Vec<(Tree<'_>, Vec<Tree<'_>>)>> {
        let tree_of = |id: Oid| self.both.find_commit(id)?.tree();
        let mut steps: Vec<(Tree<'_>, Vec<Tree<'_>>)> = Vec::new();
        for commit in commits {
            steps.push((tree_of(commit.id())?, commit.parent_ids().map(tree_of).collect::<Result<_, _>>()?));
        }
        // A merge can take any old version from one of its parents, so what the whole branch changes is judged too.
        let tip: Oid = self.head()?.id();
        let base: Option<Oid> = self.real.refname_to_id("HEAD").and_then(|head| self.both.merge_base(head, tip)).ok();
        steps.push((tree_of(tip)?, base.map(tree_of).into_iter().collect::<Result<_, _>>()?));
        Ok(steps)
    }

    fn verdict<'v>(
        &self,
        judge: &Judge<'v, '_>,
        links: &[(PathBuf, PathBuf)],
        delta: &DiffDelta<'_>,
    ) -> anyhow::Result<Verdict<'v>> {
        let (old, new): (DiffFile<'_>, DiffFile<'_>) = (delta.old_file(), delta.new_file());
        if [old.mode(), new.mode()].contains(&FileMode::Commit) {
            return Ok((&SUBMODULE).into());
        }
        let relative: &Path = paths::path(new.path_bytes().unwrap_or_default());
        let (path, versions) = (self.pair.real.side.absolute(relative), [self.version(&old)?, self.version(&new)?]);
        // The copy lacks such a file, so `git commit -a` records it as deleted.
        let is_left_out: bool = self.pair.is_left_out(relative) || self.pair.is_skipped(relative) && !new.exists();
        let [old, new] = versions
            .each_ref()
            .map(|(fingerprint, blob)| Version { fingerprint, content: blob.as_ref().map(Blob::content) });
        let aliases: &[PathBuf] = &aliases_of(links, &path);
        Ok(judge.decide(&landing::Change { path: &path, aliases, old, new, is_left_out, is_rebuildable: false }))
    }

    /// What the rules hold back in the commits that are to land, and how many of those there are.
    pub fn judge(&self, released: &[PathBuf]) -> anyhow::Result<(Vec<Held>, usize)> {
        let (profile, links, tip) = (&self.pair.profile, self.pair.real_links(), self.head()?);
        let judge = Judge::new(&profile.policy, &profile.notable, profile.holds()?, &*self.pair.copy_filter.inspector);
        let (commits, mut held): (Vec<Commit<'_>>, Vec<Held>) = (self.new_commits(vec![tip.id()])?, Vec::new());
        for (tree, parents) in self.steps(&commits)? {
            for delta in self.both.diff_tree_to_tree(parents.first(), Some(&tree), None)?.deltas() {
                let (new, mode): (Oid, i32) = (delta.new_file().id(), delta.new_file().mode().into());
                let path: &Path = paths::path(delta.new_file().path_bytes().unwrap_or_default());
                // What a merge has from another parent is that parent's change.
                if parents
                    .iter()
                    .skip(1)
                    .any(|it| it.get_path(path).is_ok_and(|it| (it.id(), it.filemode()) == (new, mode)))
                {
                    continue;
                }
                let mut verdict: Verdict<'_> = self.verdict(&judge, &links, &delta)?;
                if landing::is_releasable(verdict.rule) && released.iter().any(|named| path.starts_with(named)) {
                    // The user has read the file in the copy, so the branch must end with that very content.
                    if verdict.allows() || self.has(&tip.tree()?, path, &self.pair.copy.side.fingerprint(path)?) {
                        continue;
                    }
                    verdict.detail =
                        Some("the branch has another content there than `supervise diff` shows".to_owned());
                }
                if !verdict.allows() {
                    let (rule, reason) = (verdict.rule.id.to_string(), text::escape(verdict.reason().as_bytes()));
                    let is_releasable: bool = landing::is_releasable(verdict.rule);
                    held.push(Held { path: path.to_owned(), rule, reason, is_releasable, is_quiet: false });
                }
            }
        }
        held.sort_by(|a, b| (&a.path, &a.rule).cmp(&(&b.path, &b.rule)));
        held.dedup_by(|a, b| (&a.path, &a.rule) == (&b.path, &b.rule));
        Ok((held, commits.len()))
    }

    pub fn require_free(&self, name: &str) -> anyhow::Result<()> {
        let shown: String = text::word(name.as_bytes());
        ensure!(git2::Branch::name_is_valid(name)?, "{shown} is no name for a branch");
        let is_taken: bool = self.real.find_branch(name, git2::BranchType::Local).is_ok();
        ensure!(!is_taken, "the workspace has a branch {shown} already; choose another name");
        Ok(())
    }

    /// Stores the new objects in one pack, and makes the branch.
    pub fn land(&self, name: &str) -> anyhow::Result<()> {
        let (head, known, mut pack) = (self.head()?.id(), self.real.odb()?, self.both.packbuilder()?);
        let (mut pending, mut seen): (Vec<Oid>, FxHashSet<Oid>) = Default::default();
        for commit in self.new_commits(vec![head])? {
            pack.insert_object(commit.id(), None)?;
            pending.push(commit.tree_id());
        }
        while let Some(id) = pending.pop() {
            if seen.insert(id) && !known.exists(id) {
                pack.insert_object(id, None)?;
                if self.both.odb()?.read_header(id)?.1 == ObjectType::Tree {
                    let tree: Tree<'_> = self.both.find_tree(id)?;
                    pending.extend(tree.iter().filter(|it| it.kind() != Some(ObjectType::Commit)).map(|it| it.id()));
                }
            }
        }
        pack.write(&self.real.commondir().join("objects/pack"), 0)?;
        known.refresh()?;
        self.real.branch(name, &self.real.find_commit(head)?, false)?;
        Ok(())
    }
}
