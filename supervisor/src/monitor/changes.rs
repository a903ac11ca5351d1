//! Lists what `supervise diff` shows of a session: the files that it changed, those of its staged copy, and the changes
//! that were held back.

use std::path::{Path, PathBuf};

use anyhow::Context;
use base::state::{Places, SessionDir};
use base::{paths, text};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store::Kind;
use store::cap::had_snapshots;

use super::diff::{Diff, Source};
use super::{Shared, key};
use crate::held::{self, Pending};
use crate::snapshot::diff::{Changes, Compared, Sides};
use crate::snapshot::history::{Histories, Selection};
use crate::snapshot::{checkpoints, merge};
use crate::stage::{Landing, StageDir, StagedCopy};

const MAX_FILES: usize = 5000;
const MAX_CHECKPOINTS: usize = 1000;
const MAX_FILE_SIZE: u64 = 1 << 20;

/// Where a change is. One path can have two: the keys of a settings file that landed, and those that were held back.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Workspace,
    Copy,
    Held,
}

#[derive(Serialize)]
struct File {
    key: String,
    place: Place,
    name: String,
    kind: Kind,
    /// `undone`, `held` or `conflict`.
    mark: Option<&'static str>,
    /// Why it has that mark.
    note: Option<String>,
    /// Whether the user can undo it, or for a change that waits, land it by name.
    can_act: bool,
}

impl File {
    fn new(session: &SessionDir, place: Place, path: &Path, kind: Kind) -> Self {
        let name: String = text::relative(path, &session.record.workspace);
        Self { key: key(path), place, name, kind, mark: None, note: None, can_act: place == Place::Workspace }
    }
}

fn journalled(session: &SessionDir, undos: &[SessionDir], from: Option<u32>) -> anyhow::Result<Changes> {
    let selection = Selection { from, paths: Vec::new() };
    Ok(Changes::new(Histories::of(session, undos, &selection)?, MAX_FILE_SIZE))
}

/// Returns a test for whether undo has left nothing of the session's change to a path.
fn undone(places: &Places, session: &SessionDir, from: Option<u32>) -> anyhow::Result<impl Fn(&Path) -> bool + use<>> {
    let undos: Vec<SessionDir> = session.undos(places)?;
    let after: Option<Changes> = (!undos.is_empty()).then(|| journalled(session, &undos, from)).transpose()?;
    Ok(move |path: &Path| {
        let Some((after, index)) = after.as_ref().and_then(|it| Some((it, it.histories.find(path)?))) else {
            return false;
        };
        // After a merge the file is not as it was, since it keeps what someone else wrote.
        let is_merged_away = || {
            let (histories, last) = (&after.histories, after.histories.resolve(&after.histories[index].last));
            merge::without_session(histories, index, true)
                .is_ok_and(|it| histories.contents.is_same(path, &it.state, &last))
        };
        after.histories.kind(index).is_none() || is_merged_away()
    })
}

/// Returns how many of the session's changed files are undone, and how many are not.
pub fn count_undone(places: &Places, session: &SessionDir) -> anyhow::Result<(usize, usize)> {
    let all: Changes = journalled(session, &[], None)?;
    let is_undone = undone(places, session, None)?;
    let (back, left): (Vec<_>, Vec<_>) = all.list().partition(|(index, _)| is_undone(&all.histories[*index].path));
    Ok((back.len(), left.len()))
}

fn in_workspace(places: &Places, session: &SessionDir, from: Option<u32>) -> anyhow::Result<Vec<File>> {
    let all: Changes = journalled(session, &[], from)?;
    let is_undone = undone(places, session, from)?;
    let describe = |(index, kind): (u32, Kind)| {
        let path: &Path = &all.histories[index].path;
        let file: File = File::new(session, Place::Workspace, path, kind);
        if is_undone(path) { File { mark: Some("undone"), can_act: false, ..file } } else { file }
    };
    Ok(all.list().take(MAX_FILES + 1).map(describe).collect())
}

fn in_copy(session: &SessionDir, mut copy: StagedCopy) -> anyhow::Result<Vec<File>> {
    let changed: Vec<(PathBuf, Kind)> = copy.changed_files()?;
    let Landing { held, conflicts, .. } = copy.dry_run(&[])?;
    let describe = |(path, kind): (PathBuf, Kind)| {
        let file: File = File::new(session, Place::Copy, &session.record.workspace.join(&path), kind);
        if let Some(held) = held.iter().find(|held| held.path == path) {
            let note: String = format!("Held back by rule {}: {}.", held.rule, held.reason);
            return File { mark: Some("held"), note: Some(note), can_act: held.is_releasable, ..file };
        }
        match conflicts.iter().find(|conflict| conflict.path == path) {
            Some(it) => File { mark: Some("conflict"), note: Some(format!("It cannot land: {}.", it.reason)), ..file },
            None => file,
        }
    };
    Ok(changed.into_iter().take(MAX_FILES + 1).map(describe).collect())
}

fn held_back(session: &SessionDir, one: &Pending) -> File {
    let note: String = match &one.conflict {
        Some(why) => format!("It cannot land: {why}."),
        None if one.is_locked() => format!("Held back by rule {}, which the machine's policy locks.", one.rule()),
        None => format!("Held back by rule {}, since {}.", one.rule(), one.reason()),
    };
    File {
        mark: Some(if one.conflict.is_some() { "conflict" } else { "held" }),
        note: Some(note),
        can_act: one.conflict.is_none() && !one.is_locked(),
        ..File::new(session, Place::Held, &one.path, one.kind())
    }
}

fn copy_of(places: &Places, session: &SessionDir) -> anyhow::Result<Option<StagedCopy>> {
    StageDir::of(places, session).map(|stage_dir| StagedCopy::open(places, stage_dir)).transpose()
}

fn list_checkpoints(session: &SessionDir) -> anyhow::Result<Vec<Value>> {
    let all: Vec<(store::journal::Checkpoint, usize)> = checkpoints::list(session)?;
    let latest = all.iter().skip(all.len().saturating_sub(MAX_CHECKPOINTS));
    Ok(latest.map(|(it, _)| json!({"number": it.number, "command": text::shorten(&it.command, 80)})).collect())
}

/// With `from`, it lists only what that checkpoint and the later ones changed.
pub fn list(places: &Places, session: &SessionDir, from: Option<u32>) -> anyhow::Result<Value> {
    let (pending, mut notes) = held::pending(session)?;
    let mut files: Vec<File> = pending.iter().filter(|_| from.is_none()).map(|one| held_back(session, one)).collect();
    let mut checkpoints: Vec<Value> = Vec::new();
    let copy: Option<StagedCopy> = copy_of(places, session)?;
    let has_copy: bool = copy.is_some();
    // What is held back stays readable after the snapshots have expired.
    let others: anyhow::Result<Vec<File>> = match copy {
        Some(copy) => in_copy(session, copy),
        None if had_snapshots(session) => list_checkpoints(session).and_then(|listed| {
            checkpoints = listed;
            in_workspace(places, session, from)
        }),
        None => Ok(Vec::new()),
    };
    files.extend(others.inspect_err(|error| notes.push(format!("{error:#}"))).unwrap_or_default());
    if files.len() > MAX_FILES {
        files.truncate(MAX_FILES);
        notes.push(format!("Only the first {MAX_FILES} files are listed."));
    }
    let notes: Vec<String> = notes.iter().map(|note| text::escape(note.as_bytes())).collect();
    Ok(json!({"files": files, "notes": notes, "checkpoints": checkpoints, "has_copy": has_copy}))
}

/// One change, as the page names it. The page sends no paths, so it reaches only files that the session changed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    pub place: Place,
    pub key: String,
}

pub struct Change {
    pub path: PathBuf,
    sides: Vec<Sides>,
    /// For a held change, what `supervise apply` needs to land this very version of it.
    pub digest: Option<String>,
}

impl Change {
    pub fn find(places: &Places, session: &SessionDir, wanted: &Wanted, from: Option<u32>) -> anyhow::Result<Self> {
        Self::look_for(places, session, wanted, from)?.context("the session has no such change")
    }

    pub fn look_for(
        places: &Places,
        session: &SessionDir,
        wanted: &Wanted,
        from: Option<u32>,
    ) -> anyhow::Result<Option<Self>> {
        let is_wanted = |path: &Path| key(path) == wanted.key;
        match wanted.place {
            Place::Workspace => {
                let all: Changes = journalled(session, &[], from)?;
                let found = (0..).zip(&all.histories.list).find(|(_, history)| is_wanted(&history.path));
                Ok(found.map(|(index, it)| Self { path: it.path.to_path_buf(), sides: all.sides(index), digest: None }))
            }
            Place::Copy => {
                let Some(mut copy) = copy_of(places, session)? else { return Ok(None) };
                let mut changed =
                    copy.changed_files()?.into_iter().map(|(path, _)| session.record.workspace.join(path));
                let Some(path) = changed.find(|path| is_wanted(path)) else { return Ok(None) };
                let mut compared = copy.compare(std::slice::from_ref(&path), false)?;
                let first: Option<Compared> = compared.next().transpose()?;
                // To release the path would release all that lies below it.
                let has_more: bool = compared.next().is_some();
                let sides = |it: Compared| {
                    if has_more { Err("a directory with other changes has taken its place") } else { it.sides }
                };
                Ok(first.map(|it| Self { path: path.clone(), sides: vec![sides(it)], digest: None }))
            }
            Place::Held => {
                let (pending, _) = held::pending(session)?;
                Ok(pending.iter().find(|one| is_wanted(&one.path)).map(|one| Self {
                    path: one.path.clone(),
                    sides: vec![Ok(one.sides())],
                    digest: Some(held::digest(std::slice::from_ref(one))),
                }))
            }
        }
    }

    pub fn diff(&self, shared: &Shared, session: &SessionDir) -> anyhow::Result<Diff> {
        let workspace: &Path = &session.record.workspace;
        // A hook or an agent's setting that was held back lies elsewhere, and must be read before it lands.
        let is_own: bool = paths::within(&self.path, workspace) && paths::git_directory_of(&self.path).is_none();
        if !is_own && self.digest.is_none() {
            return Ok(Diff::withheld("it is not one of the workspace's own files"));
        }
        let is_large = |sides: &Sides| sides.iter().flatten().flatten().any(|it| it.1.len() as u64 > MAX_FILE_SIZE);
        if self.sides.iter().any(is_large) {
            return Ok(Diff::withheld("it is too large"));
        }
        Diff::of(shared, &Source { workspace, path: &self.path, sides: &self.sides })
    }
}
