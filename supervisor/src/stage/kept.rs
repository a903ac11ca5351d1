//! Implements `--stage`: a copy that is kept after its session ends, until it is applied or discarded.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use base::paths::git_directory_of;
use base::state::Places;
use base::text::say;
use base::{files, paths, text};
use profile::{Options, Profile};

use super::apply_log::ApplyLog;
use super::changes::Change;
use super::commits::Commits;
use super::pair::Pair;
use super::shrink::Plan;
use super::side::{Fingerprint, Side};
use super::stage_dir::{SessionFlags, StageDir};
use super::{Held, Landing, repository};
use crate::report::Changed;
use crate::session;
use crate::session::{FAILED, Reporter, Request};
use crate::snapshot::diff::{Blob, Compared, MAX_SHOWN, blob_of};

/// The maximum number of changes that the summary lists.
const SHOWN: usize = 8;

/// Loads the profile for the real workspace. An apply passes no grants in `read`, because only `--allow` may release a
/// change to a secret.
fn load(places: &Places, workspace: &Path, recipe: &SessionFlags, read: &[PathBuf]) -> anyhow::Result<Arc<Profile>> {
    let program: Option<&Path> = recipe.program.as_ref().map(Path::new);
    let (profile, shield) = (recipe.profile.clone(), recipe.shields.clone());
    let options = Options { profile, shield, read: read.to_vec(), ..Options::default() };
    Profile::without_session(&options, places, workspace, program).and_then(Profile::with_all_links).map(Arc::new)
}

fn recipe_of(request: &Request<'_>, name: &OsString) -> anyhow::Result<SessionFlags> {
    let is_path = |name: &Path| paths::bytes(name).contains(&b'/');
    let profile =
        request.options.profile.as_ref().map(|profile| match is_path(profile.as_ref()) || profile.ends_with(".toml") {
            true if !profile.starts_with('~') => {
                std::path::absolute(profile).map(|path| path.to_string_lossy().into_owned())
            }
            _ => Ok(profile.clone()),
        });
    let program: Option<PathBuf> = files::find_command(name);
    let whole = |path: Option<&PathBuf>| path.map(|path| std::path::absolute(path).map(OsString::from)).transpose();
    Ok(SessionFlags {
        profile: profile.transpose()?,
        shields: request.options.shield.clone(),
        program: whole(program.as_ref())?,
        collector: whole(request.audit.collector.as_ref())?,
    })
}

/// Runs the command in a new copy. Returns the exit status.
pub fn run(request: &Request<'_>, words: &[OsString], reporter: &mut Reporter) -> anyhow::Result<u8> {
    // Sessions cannot be nested. `session::run` refuses, and explains why.
    if sys::notify::already_supervised() {
        return session::run(request, words, reporter);
    }
    let recipe: SessionFlags = recipe_of(request, &words[0])?;
    let profile: Arc<Profile> = load(request.places, request.workspace, &recipe, &request.options.read)?;
    let mut stage_dir = StageDir::create(Some(request.places), &profile, recipe)?;
    if !stage_dir.take_stable_path().context("cannot move the copy")? && !request.flags.quiet {
        say(
            "another copy of this workspace is in use, so the agent will not find its earlier conversations in this one",
        );
    }
    let mut pair = Pair::fill(profile, &stage_dir.copy(), false)?;
    match repository::layout_of(request.workspace).map(|layout| repository::create(&layout, &stage_dir.copy())) {
        Some(Ok(objects)) => {
            pair.path_map.fixtures.push(objects);
            pair.note_git();
            stage_dir.record.has_git = true;
            stage_dir.save_record().context("cannot write beside the copy")?;
        }
        Some(Err(error)) => say(&format!("the copy has no git repository: {error:#}")),
        None => {}
    }
    stage_dir.save_base(&pair.base)?;
    if !request.flags.quiet {
        let left_out = pair.base.iter().filter(|(path, it)| it.real == Fingerprint::Closed && !pair.is_skipped(path));
        let names: Vec<String> = left_out.map(|(path, _)| text::path(path)).collect();
        let without = (!names.is_empty()).then(|| format!(", without {}", text::shorten(&names.join(", "), 200)));
        say(&format!("working in a copy{}", without.unwrap_or_default()));
    }
    let status: anyhow::Result<u8> = pair.path_map.clone().run(request, words, reporter);
    stage_dir.keep(stage_dir.has_session());
    let status: u8 = status?;
    // A concurrent `supervise apply` may have applied some of the changes, so the base is read again.
    pair.base = stage_dir.base()?;
    let changes: Vec<Change> =
        pair.changes().map_err(|error| anyhow!("{error:#}\n`supervise apply --discard` removes the copy"))?;
    let may_have_commits: bool = pair.may_have_commits();
    stage_dir.keep(!changes.is_empty() || may_have_commits);
    let listed = |(path, change): (&Path, &Change)| Changed {
        path: text::path(path),
        kind: change.kind(),
        runs_later: change.new != Fingerprint::Absent && pair.profile.notable.contains(&pair.real.side.absolute(path)),
    };
    reporter.report.changes = Some(headlines(&changes).into_iter().map(listed).collect());
    if !request.flags.quiet {
        say(&summary(&changes, may_have_commits));
    }
    reporter.write().map(|()| status)
}

/// Picks the paths to list in a summary. A directory is listed only if no change lies below it, or if it stands for all
/// its contents, as `.git` and rebuildable directories do.
fn headlines(changes: &[Change]) -> Vec<(&Path, &Change)> {
    let mut lines: Vec<(&Path, &Change)> = Vec::new();
    for change in changes {
        let path: &Path = change.rebuildable.as_deref().or(git_directory_of(&change.path)).unwrap_or(&change.path);
        match lines.last() {
            Some((last, _)) if *last == path => continue,
            Some((last, above)) if above.is_of_directory() && path.starts_with(last) => _ = lines.pop(),
            _ => {}
        }
        lines.push((path, change));
    }
    lines
}

fn summary(changes: &[Change], may_have_commits: bool) -> String {
    let lines: Vec<(&Path, &Change)> = headlines(changes);
    let as_branch: &str = "`supervise apply --branch NAME` lands the copy's commits as a branch";
    if lines.is_empty() {
        return if may_have_commits { as_branch } else { "nothing is left to apply, so the copy is removed" }
            .to_owned();
    }
    let mut summary: String = format!(
        "{} staged; `supervise diff` shows and `supervise apply` lands that",
        text::count(lines.len(), "change")
    );
    for (path, change) in lines.iter().take(SHOWN) {
        summary += &format!("\n  {:8} {}", change.kind(), text::path(path));
    }
    summary.extend(text::more(lines.len(), SHOWN, "\n  "));
    summary.extend(may_have_commits.then(|| format!("\n{as_branch}")));
    summary
}

/// The result of landing a copy's commits.
pub struct Branch {
    /// If anything is held back, no branch was made.
    pub held: Vec<Held>,
    pub commits: usize,
    /// The branch has all of the session's work.
    pub is_whole: bool,
}

/// The copy of a staged session. The session may still be running.
pub struct StagedCopy {
    pub stage_dir: StageDir,
    pair: Pair,
}

impl StagedCopy {
    pub fn open(places: &Places, mut stage_dir: StageDir) -> anyhow::Result<Self> {
        let profile: Arc<Profile> = load(places, &stage_dir.record.workspace, &stage_dir.record.recipe, &[])?;
        let mut pair: Pair = Pair::open(profile, &stage_dir.copy(), stage_dir.base()?)?;
        pair.first_place = stage_dir.first_place();
        if stage_dir.record.has_git {
            pair.note_git();
        }
        Ok(Self { pair, stage_dir })
    }

    /// Removes the copy, once what has landed from it would survive a power cut.
    pub fn remove_landed(self) -> anyhow::Result<()> {
        nix::unistd::syncfs(std::fs::File::open(&self.pair.path_map.origin)?).context("cannot sync the workspace")?;
        self.stage_dir.remove()
    }

    /// The copy's refs that have commits which the workspace lacks. The session must have ended.
    pub fn unlanded_refs(&self) -> anyhow::Result<Vec<String>> {
        if self.pair.may_have_commits() { Commits::open(&self.pair, "HEAD")?.unlanded() } else { Ok(Vec::new()) }
    }

    /// Makes a branch of the copy's ref `source`, unless a rule holds back a change of one of its new commits. With no `label`
    /// for its session it only judges. The caller must have claimed the copy.
    pub fn land_branch(
        &mut self,
        places: &Places,
        (name, source): (&str, &str),
        released: &[PathBuf],
        label: Option<String>,
    ) -> anyhow::Result<Branch> {
        ensure!(self.pair.has_git, "the copy has no git repository; `supervise apply` lands its files");
        let changes: Vec<Change> = self.pair.changes()?;
        let commits: Commits<'_> = Commits::open(&self.pair, source)?;
        commits.require_free(name)?;
        let (held, count): (Vec<Held>, usize) = commits.judge(released)?;
        ensure!(
            count > 0,
            "the copy's {} has no commit that the workspace lacks; `--from REF` takes another ref, and a plain `supervise \
             apply` lands the files",
            text::word(source.as_bytes())
        );
        let Some(label) = label.filter(|_| held.is_empty()) else {
            return Ok(Branch { held, commits: count, is_whole: false });
        };
        let mut apply_log: ApplyLog = self.apply_log(places, label);
        let details = serde_json::json!({"commits": count, "released": released.iter().map(|it| text::path(it)).collect::<Vec<String>>()});
        let entry = trail::note("land", format!("branch {}", text::escape(name.as_bytes())), Some(details));
        let landed: anyhow::Result<()> = apply_log.record(entry, None).and_then(|()| commits.land(name));
        landed.and(apply_log.close(0))?;
        Ok(Branch { held, commits: count, is_whole: commits.unlanded()?.is_empty() && commits.has_all(&changes)? })
    }

    fn apply_log(&self, places: &Places, label: String) -> ApplyLog {
        let mut apply_log = ApplyLog::new(places, &self.pair.profile, label);
        apply_log.audit.collector = self.stage_dir.record.recipe.collector.as_ref().map(PathBuf::from);
        apply_log
    }

    /// Returns how many changes are waiting to be applied, counted as the summary lists them.
    pub fn count(&mut self) -> anyhow::Result<usize> {
        Ok(headlines(&self.pair.changes()?).len())
    }

    pub(super) fn plan_shrinking(&mut self) -> anyhow::Result<Option<Plan>> {
        self.pair.plan_shrinking()
    }

    /// Returns what an apply would do, and changes nothing. `released` holds the relative paths that the user named
    /// with `--allow`.
    pub fn dry_run(&mut self, released: &[PathBuf]) -> anyhow::Result<Landing> {
        self.pair.land(true, released, None)
    }

    /// Applies the allowed changes, and records them as a session called `label`. The caller must have called
    /// [`StageDir::claim`].
    pub fn apply(&mut self, places: &Places, label: String, released: &[PathBuf]) -> anyhow::Result<Landing> {
        let mut apply_log: ApplyLog = self.apply_log(places, label);
        let landing: anyhow::Result<Landing> = self.pair.land(true, released, Some((&mut apply_log, None)));
        let status: u8 = landing.as_ref().map_or(FAILED, |landing| u8::from(!landing.is_whole()));
        let closed: anyhow::Result<()> = apply_log.close(status).and(self.stage_dir.save_base(&self.pair.base));
        landing.and_then(|landing| closed.map(|()| landing))
    }

    /// Returns the files that [`Self::compare`] yields by default, relative to the workspace.
    pub fn changed_files(&mut self) -> anyhow::Result<Vec<(PathBuf, store::Kind)>> {
        let mut changes: Vec<Change> = self.pair.changes()?;
        // A scan yields only what is new since the last one, and the caller may go on to compare a file.
        self.pair.copy.rescan_all();
        changes.retain(|change| can_be_shown(change) && change.rebuildable.is_none());
        Ok(changes.iter().map(|change| (change.path.clone(), change.kind())).collect())
    }

    /// Yields each changed file as it was copied and as it is in the copy. If `wanted` is not empty, only files at or
    /// below those absolute paths are included. `is_patch` says that the result may be applied.
    pub fn compare(
        &mut self,
        wanted: &[PathBuf],
        is_patch: bool,
    ) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Compared>>> {
        let (mut changes, pair): (Vec<Change>, &Pair) = (self.pair.changes()?, &self.pair);
        let whole = |path: &Path| pair.real.side.absolute(path);
        for path in wanted {
            let is_changed: bool = changes.iter().any(|change| paths::within(&whole(&change.path), path));
            ensure!(is_changed, "the copy has no change at {}", text::relative(path, &pair.path_map.origin));
        }
        changes.retain(|change| match (wanted, &change.rebuildable) {
            _ if !can_be_shown(change) => false,
            ([], unit) => unit.is_none(),
            _ => wanted.iter().any(|path| paths::within(&whole(&change.path), path)),
        });
        Ok(changes.into_iter().map(move |change| {
            let read = |side: &Side| side.read(&change.path, MAX_SHOWN);
            // A file that was not copied may be a secret, so the workspace's version is not read.
            let was_copied: bool = change.old.copy != Fingerprint::Absent;
            let mut old = if was_copied { read(&pair.real.side)? } else { (Fingerprint::Absent, None) };
            if was_copied && old.0 != change.old.real {
                match committed_as_copied(pair, &change) {
                    Some(content) => old = (change.old.real.clone(), Some(content)),
                    // Compared with the present file, the patch would take the user's own lines out.
                    None if is_patch => return Ok((whole(&change.path), Err(CHANGED_TOO)).into()),
                    None => say(&format!(
                        "{} was changed in the workspace too, so your own lines show as removed",
                        text::path(&change.path)
                    )),
                }
            }
            let new = read(&pair.copy.side)?;
            Ok((whole(&change.path), shown(old).and_then(|old| Ok([old, shown(new)?]))).into())
        }))
    }
}

const CHANGED_TOO: &str = "it was changed in the workspace too, and git does not have the version that was copied";

fn can_be_shown(change: &Change) -> bool {
    !change.is_of_directory() && git_directory_of(&change.path).is_none()
}

/// The content that the file had when it was copied, if `HEAD` has that. Only its hash was kept.
fn committed_as_copied(pair: &Pair, change: &Change) -> Option<Vec<u8>> {
    let Fingerprint::File { blake3, .. } = &change.old.real else { return None };
    let content: Vec<u8> = pair.copy_filter.inspector.head_content(&pair.real.side.absolute(&change.path)).ok()??;
    (blake3::hash(&content).to_string() == *blake3).then_some(content)
}

fn shown((fingerprint, bytes): (Fingerprint, Option<Vec<u8>>)) -> Result<Option<Blob>, &'static str> {
    match fingerprint {
        Fingerprint::File { mode, .. } => {
            bytes.map(|bytes| Some(blob_of(Some(mode), bytes))).ok_or("it is larger than 16 MiB")
        }
        Fingerprint::Symlink { target } => Ok(Some(blob_of(None, paths::bytes(&target).to_vec()))),
        Fingerprint::Absent | Fingerprint::Directory => Ok(None),
        Fingerprint::Special | Fingerprint::Closed => Err("it is no file that can be read"),
    }
}
