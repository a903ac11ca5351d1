//! The folder that holds one copy and its records, and the sweep of those that nobody needs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::pair::{Agreed, Base};
use super::settings::Terms;
use crate::profile::Profile;
use crate::random;
use crate::state::{Places, SessionFolder};
use crate::{files, paths, text};

const VERSION: u32 = 1;
const RECORD: &str = "stage.json";
/// What was copied. A copy whose changes land as they come has none, and is of no use once its process is gone.
const BASE: &str = "base.json";
const SESSION: &str = "session";
/// Locked by whoever applies or removes the copy.
const CLAIM: &str = "claim";

/// The flags of the session that bear on an apply. Paths are absolute.
#[derive(Default, Serialize, Deserialize)]
pub struct Recipe {
    pub profile: Option<String>,
    pub shields: Vec<String>,
    pub program: Option<OsString>,
    pub collector: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    v: u32,
    #[serde(with = "paths::json")]
    pub workspace: PathBuf,
    kept_seconds: u64,
    pub recipe: Recipe,
}

#[derive(Serialize, Deserialize)]
struct Line(#[serde(with = "paths::json")] PathBuf, Agreed);

#[derive(Serialize, Deserialize)]
struct StoredBase {
    v: u32,
    paths: Vec<Line>,
}

pub struct Shelf {
    path: PathBuf,
    pub record: Record,
    /// The folder itself, locked for as long as its session lives. With it, a drop removes the folder.
    life: Option<File>,
    is_kept: bool,
    claim: Option<File>,
}

/// Inside a supervised session there are no `places` to write to.
fn home_of(places: Option<&Places>) -> PathBuf {
    let temp = || files::real(&std::path::absolute(std::env::temp_dir()).unwrap_or_default()).join("supervise-stages");
    places.map_or_else(temp, |places| places.state.join("stages"))
}

fn claim_file(folder: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(folder.join(CLAIM))
}

/// The base goes first, so that a kill cannot leave half a copy that reads as deletions.
fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_file(folder.join(BASE))
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    files::remove_tree(folder)
}

/// Ties the copy at `copy` to the session that runs in it.
pub fn note_session(copy: &Path, id: &str) -> anyhow::Result<()> {
    let folder: &Path = copy.ancestors().nth(2).context("this is no staged copy")?;
    fs::write(folder.join(SESSION), id).context("cannot write beside the copy")
}

impl Shelf {
    pub(super) fn create(places: Option<&Places>, profile: &Profile, recipe: Recipe) -> anyhow::Result<Self> {
        let (home, workspace) = (home_of(places), &profile.policy.files.workspace);
        let temp: PathBuf = files::real(&std::path::absolute(std::env::temp_dir())?);
        for (folder, variable) in [(&home, "XDG_STATE_HOME"), (&temp, "TMPDIR")] {
            ensure!(
                !paths::within(folder, workspace),
                "cannot stage a workspace that holds {}; start in a project's folder, or point {variable} elsewhere",
                text::path(folder)
            );
        }
        let kept_seconds: u64 = Terms::of(profile)?.max_age.as_secs();
        let record = Record { v: VERSION, workspace: workspace.clone(), kept_seconds, recipe };
        let create = || -> io::Result<Self> {
            files::private_folder(&home)?;
            sweep_in(&home, places);
            // No sweep looks at a folder between its making and its lock.
            let making = File::open(&home)?;
            making.lock_shared()?;
            let path: PathBuf = home.join(random::id());
            fs::create_dir(&path)?;
            let life = File::open(&path)?;
            life.lock()?;
            let shelf = Self { path, record, life: Some(life), is_kept: false, claim: None };
            files::replace_json(&shelf.path.join(RECORD), &shelf.record)?;
            files::private_folder(&shelf.copy()).map(|()| shelf)
        };
        create().with_context(|| format!("cannot make a copy in {}", text::path(&home)))
    }

    fn open(path: PathBuf) -> anyhow::Result<Self> {
        let record: Record = serde_json::from_slice(&fs::read(path.join(RECORD))?)?;
        ensure!(record.v <= VERSION, "a newer supervise wrote it");
        Ok(Self { path, record, life: None, is_kept: true, claim: None })
    }

    /// The copy that waits for `supervise apply`, if the session has one.
    pub fn of(places: &Places, session: &SessionFolder) -> Option<Self> {
        let mut folders = files::list(&home_of(Some(places))).ok()?.into_iter().map(|entry| entry.path);
        let is_wanted = |folder: &PathBuf| {
            fs::read(folder.join(SESSION)).is_ok_and(|id| id == session.record.id.as_bytes())
                && folder.join(BASE).exists()
        };
        Self::open(folders.find(is_wanted)?).ok()
    }

    /// It has the workspace's name, which tools take for the project's.
    pub fn copy(&self) -> PathBuf {
        self.path.join("copy").join(self.record.workspace.file_name().unwrap_or("workspace".as_ref()))
    }

    pub fn is_live(&self) -> bool {
        files::is_locked(&self.path)
    }

    pub fn kept_for(&self) -> Duration {
        Duration::from_secs(self.record.kept_seconds)
    }

    pub(super) fn has_session(&self) -> bool {
        self.path.join(SESSION).exists()
    }

    /// Whether the copy outlasts its process.
    pub(super) fn keep(&mut self, is_kept: bool) {
        self.is_kept = is_kept;
    }

    pub fn claim(&mut self) -> anyhow::Result<()> {
        let claim: Option<File> = files::lock_soon(|| claim_file(&self.path)).context("cannot lock the copy")?;
        self.claim = Some(claim.context("another `supervise apply` is at work on this copy")?);
        Ok(())
    }

    /// The caller has claimed it.
    pub fn remove(self) -> anyhow::Result<()> {
        remove(&self.path).with_context(|| format!("cannot remove {}", text::path(&self.path)))
    }

    pub(super) fn base(&self) -> anyhow::Result<Base> {
        let read = || -> anyhow::Result<Base> {
            let stored: StoredBase = serde_json::from_slice(&fs::read(self.path.join(BASE))?)?;
            ensure!(stored.v <= VERSION, "a newer supervise wrote it");
            Ok(stored.paths.into_iter().map(|Line(path, agreed)| (path, agreed)).collect())
        };
        read().with_context(|| format!("cannot read {}", text::path(&self.path.join(BASE))))
    }

    pub(super) fn save_base(&self, base: &Base) -> anyhow::Result<()> {
        let paths: Vec<Line> = base.iter().map(|(path, agreed)| Line(path.clone(), agreed.clone())).collect();
        files::replace_json(&self.path.join(BASE), &StoredBase { v: VERSION, paths })
            .context("cannot write beside the copy")
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        // What stays is swept later.
        if self.life.is_some()
            && !self.is_kept
            && claim_file(&self.path).and_then(files::try_lock).is_ok_and(|claim| claim.is_some())
        {
            let _ = remove(&self.path);
        }
    }
}

/// Removes the copies whose process is gone, but for those that wait for an apply and are still young.
/// Returns how many went, and what failed.
pub fn sweep(places: &Places) -> (usize, Vec<String>) {
    sweep_in(&home_of(Some(places)), Some(places))
}

fn sweep_in(home: &Path, places: Option<&Places>) -> (usize, Vec<String>) {
    let list = || File::open(home).ok().filter(|home| home.lock().is_ok()).and_then(|_lock| files::list(home).ok());
    let (mut removed, mut failures): (usize, Vec<String>) = (0, Vec::new());
    for folder in list().unwrap_or_default().into_iter().filter(|entry| entry.is_dir).map(|entry| entry.path) {
        if files::is_locked(&folder) || is_awaited(&folder, places) {
            continue;
        }
        match claim_file(&folder)
            .and_then(files::try_lock)
            .and_then(|claim| claim.map(|_claim| remove(&folder)).transpose())
        {
            Ok(done) => removed += usize::from(done.is_some()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failures.push(format!("cannot remove {}: {error}", text::path(&folder))),
        }
    }
    (removed, failures)
}

/// Whether it may hold work that the user has yet to apply. One that cannot be read may be a newer version's.
fn is_awaited(folder: &Path, places: Option<&Places>) -> bool {
    let (Ok(id), Ok(base)) = (fs::read_to_string(folder.join(SESSION)), folder.join(BASE).metadata()) else {
        return false;
    };
    let by_session = places.and_then(|places| SessionFolder::named(places, &id).ok()).map(|session| session.age());
    let age: Duration = by_session.or_else(|| base.modified().ok()?.elapsed().ok()).unwrap_or_default();
    Shelf::open(folder.to_owned()).map_or(true, |shelf| age <= shelf.kept_for())
}
