//! Decides what an undo puts back, and what it leaves to whoever changed it since.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{bail, ensure};
use nix::fcntl::AT_FDCWD;

use super::journal::{Image, Journal, Left, Version};
use super::store::{has_expired, has_snapshots};
use super::tree::{Look, Print, Tree};
use super::{git_folder, git_folder_of};
use crate::progress::Progress;
use crate::state::{Places, SessionFolder};
use crate::sys::fs;
use crate::{files, paths, text};

/// In the snapshots of a session while it is being undone.
pub(super) const UNDOING: &str = "undoing";

/// A part of a session's changes.
#[derive(Default)]
pub struct Selection {
    /// This checkpoint and all after it.
    pub from: Option<u32>,
    /// Absolute. With none, every path.
    pub paths: Vec<PathBuf>,
}

impl Selection {
    /// The session's records, once it is clear that they hold what is selected.
    pub fn open(&self, session: &SessionFolder) -> anyhow::Result<Journal> {
        let id = &session.record.id;
        ensure!(
            !has_expired(session),
            "the snapshots of session {id} were removed to keep within `undo.max_size` and `undo.max_age`"
        );
        let journal = Journal::read(&session.snapshots())?;
        if let Some(number) = self.from {
            let count = journal.checkpoints()?.len();
            ensure!(
                (1..=count).contains(&(number as usize)),
                "session {id} has {}; `supervise sessions {id}` lists them",
                text::count(count, "checkpoint")
            );
        }
        if let Some(path) =
            self.paths.iter().find(|path| !journal.saved.iter().any(|(saved, _)| paths::within(saved, path)))
        {
            bail!("session {id} did not change {}", text::relative(path, &session.record.workspace));
        }
        Ok(journal)
    }

    /// A git folder is taken whole.
    pub(super) fn has(&self, path: &Path) -> bool {
        self.paths.is_empty()
            || self.paths.iter().any(|wanted| paths::within(path, git_folder_of(wanted).unwrap_or(wanted)))
    }

    /// What the path was at the checkpoint, unless it did not change from then on; and whether that is exact.
    pub(super) fn image<'a>(&self, versions: &'a [Version]) -> Option<(&'a Image, bool)> {
        let at = versions.iter().position(|version| Some(version.checkpoint) >= self.from)?;
        let kept = versions[..=at].iter().rposition(|version| version.state != Image::Skipped)?;
        Some((&versions[kept].state, kept == at))
    }
}

pub struct Step {
    pub path: PathBuf,
    pub image: Image,
    /// Nothing is at the path now.
    pub(super) is_free: bool,
    /// Of the file that is there now.
    pub(super) size: u64,
}

pub struct Plan {
    pub(super) journal: Journal,
    /// Sorted so that a folder comes before what it holds.
    pub steps: Vec<Step>,
    /// Paths that were changed outside the session, and stay as they are.
    pub kept: Vec<PathBuf>,
    /// Paths that get an older version than the checkpoint's, which was not kept.
    pub inexact: Vec<PathBuf>,
    /// The session was killed, so later changes cannot be told from its own.
    pub unfinished: bool,
}

struct Judge<'a> {
    tree: Tree,
    journal: &'a Journal,
    /// Other sessions that ran at the same time.
    others: Vec<Journal>,
    /// An undo of this session was killed half-way.
    resumes: bool,
}

impl Judge<'_> {
    /// Whether putting the path back loses nothing but the session's own work.
    fn is_sessions(
        &mut self,
        path: &Path,
        print: &Print,
        versions: &[Version],
        left: Option<&Left>,
    ) -> anyhow::Result<bool> {
        for other in &self.others {
            let later = other.versions(path).into_iter().flatten().find(|version| version.time > versions[0].time);
            if let Some(later) = later.filter(|_| !matches!(print, Print::Folder { .. })) {
                // Only once that session has been undone.
                return self.tree.is_as_saved(path, print, &later.state, other);
            }
        }
        if left.is_none_or(|left| !left.foreign && left.state == *print)
            || self.resumes && matches!(print, Print::Absent | Print::Folder { .. })
        {
            return Ok(true);
        }
        // As an undo to one of its checkpoints leaves it.
        for version in versions.iter().rev() {
            if self.tree.is_as_saved(path, print, &version.state, self.journal)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Plan {
    pub fn new(places: &Places, session: &SessionFolder, selection: &Selection, force: bool) -> anyhow::Result<Self> {
        let journal = selection.open(session)?;
        let left = journal.left()?;
        let overlapping = SessionFolder::all(places, &session.record.workspace)?.into_iter().filter(|other| {
            other.record.id != session.record.id
                && other.record.undoes.is_none()
                && has_snapshots(other)
                && other.overlaps(session)
        });
        let others = overlapping.map(|other| Journal::read(&other.snapshots())).collect::<anyhow::Result<_>>()?;
        let mut judge =
            Judge { tree: Tree::default(), journal: &journal, others, resumes: journal.folder.join(UNDOING).exists() };
        let (mut steps, mut kept, mut inexact) = (Vec::new(), BTreeSet::new(), Vec::new());
        let (mut progress, ended) = (Progress::on_terminal(), session.ended());
        for (index, (path, versions)) in journal.saved.iter().enumerate() {
            progress.show("comparing", index, journal.saved.len());
            let Some((image, is_exact)) = selection.image(versions) else { continue };
            let is_on_the_way = matches!(image, Image::Folder { .. })
                && selection.paths.iter().any(|wanted| paths::within(wanted, path));
            if !(selection.has(path) || is_on_the_way)
                || *image == Image::Other
                || image.is_absent() && git_folder::is_in_old_object_store(path, &journal)
            {
                continue;
            }
            let left = left.as_ref().map(|left| &left[index]);
            let Look { print, size, .. } = judge.tree.look(path)?;
            inexact.extend((!is_exact).then(|| path.clone()));
            let is_untouched =
                left.is_some_and(|left| left.change.is_none() && !left.foreign) && *image == versions[0].state;
            if !selection.has(path) && print != Print::Absent
                || judge.tree.is_as_saved(path, &print, image, &journal)?
            {
                continue;
            }
            // Python rewrites its cache whenever the user runs anything.
            let is_rebuilt = *image == Image::Absent { rebuildable: true }
                && paths::name(path) != b"__pycache__"
                && ended.is_some_and(|ended| has_changed_since(path, ended));
            if !is_rebuilt
                && judge.is_sessions(path, &print, versions, left)?
                && !(is_untouched && versions.iter().all(|version| version.checkpoint == versions[0].checkpoint))
                || force && !is_untouched
            {
                steps.push(Step { path: path.clone(), image: image.clone(), is_free: print == Print::Absent, size });
            } else if !is_untouched {
                // Half of a git folder from before and half from after would be a corrupt repository.
                kept.insert(git_folder_of(path).unwrap_or(path).to_owned());
            }
        }
        drop(judge);
        // So would one with an older version of some file than of the rest.
        kept.extend(inexact.iter().filter_map(|path| git_folder_of(path)).filter(|_| !force).map(Path::to_owned));
        let mut in_git: BTreeMap<&Path, Vec<&Step>> = BTreeMap::new();
        for step in steps.iter().filter(|_| !force) {
            git_folder_of(&step.path).into_iter().for_each(|folder| in_git.entry(folder).or_default().push(step));
        }
        let unsound = in_git.iter().filter(|(folder, steps)| !git_folder::can_go_back(folder, steps, &journal, ended));
        kept.extend(unsound.map(|(folder, _)| folder.to_path_buf()));
        let is_spared = |step: &Step| {
            git_folder_of(&step.path).is_some_and(|folder| kept.contains(folder))
                || !matches!(step.image, Image::Folder { .. })
                    && kept.range(step.path.clone()..).next().is_some_and(|inner| paths::within(inner, &step.path))
        };
        steps.retain(|step| kept.is_empty() || !is_spared(step));
        let unfinished = left.is_none() && !journal.saved.is_empty();
        Ok(Self { journal, steps, kept: kept.into_iter().collect(), inexact, unfinished })
    }
}

/// Whether anything in a folder whose content was not recorded has changed since `time`.
fn has_changed_since(folder: &Path, time: SystemTime) -> bool {
    let (time, mut has_changed) =
        (time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64, false);
    files::search(folder, |entry| {
        has_changed = has_changed || fs::stat_at(AT_FDCWD, &entry.path).is_ok_and(|stat| stat.changed > time);
        !has_changed
    });
    has_changed
}
