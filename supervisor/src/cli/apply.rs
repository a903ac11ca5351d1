//! `supervise apply`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::logging::LogError;
use base::state::{Places, SessionDir};
use base::text::say;
use base::{files, paths, text};
use enforce::held::HeldStore;
use profile::{Options, Profile};
use serde_json::json;

use super::confirm::confirm;
use super::{Which, Workspace};
use crate::held::{self, Pending};
use crate::stage::{ApplyLog, Branch, Conflict, Held, Landing, StageDir, StagedCopy};

const VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(after_help = "The status is 0 if every change landed, and 1 if one was held back or is a conflict.\n\n\
    Examples:\n  supervise apply --dry-run\n  supervise apply\n  supervise apply --allow scripts/release.sh")]
pub struct Apply {
    /// An id from `supervise sessions` [default: the workspace's last session with staged or held changes]
    session: Option<String>,
    #[command(flatten)]
    workspace: Workspace,
    /// Land this held-back file, or all that is held back in this directory. Read it first
    #[arg(long, value_name = "PATH")]
    allow: Vec<PathBuf>,
    /// Land the commits of a staged session as this new branch, and leave the workspace's files as they are
    #[arg(long, value_name = "NAME", conflicts_with_all = ["discard", "json"])]
    branch: Option<String>,
    /// The copy's branch or other ref that --branch lands [default: HEAD]
    #[arg(long, value_name = "REF", requires = "branch")]
    from: Option<String>,
    /// Only show what would land, and what would not
    #[arg(long)]
    dry_run: bool,
    /// Remove the copy and all that is held back. That cannot be undone
    #[arg(long, conflicts_with_all = ["allow", "dry_run", "json"])]
    discard: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// The digest of the held changes that the user has read in the monitor. No others land
    #[arg(long, value_name = "DIGEST", hide = true)]
    reviewed: Option<String>,
}

impl Apply {
    /// Returns the exit status, which is 1 if a change was not applied.
    pub fn run(&self, places: &Places) -> anyhow::Result<u8> {
        let session: SessionDir = self.find(places)?;
        let id: &str = &session.record.id;
        let mut stage_dir: Option<StageDir> = StageDir::of(places, &session);
        let store: HeldStore = HeldStore::of_session(&session);
        ensure!(
            stage_dir.is_some() || !store.is_empty(),
            "session {id} has nothing held back, and no copy: it was not staged, or its copy was applied or discarded"
        );
        stage_dir.as_mut().map(StageDir::claim).transpose()?;
        let is_live: bool = stage_dir.as_ref().is_some_and(StageDir::is_live);
        // A running session could replace a file after the user has reviewed it.
        let needs_end: bool = self.discard || !self.allow.is_empty() || self.branch.is_some();
        ensure!(!is_live || !needs_end, "session {id} is still running; end it first");
        if self.discard {
            let what: &str = if stage_dir.is_some() { "the copy" } else { "the held changes" };
            stage_dir.map(StageDir::remove).transpose()?;
            store.0.exists().then(|| files::remove_tree(&store.0)).transpose()?;
            say(&format!("discarded {what} of session {id}"));
            return Ok(0);
        }
        let mut kept: Option<StagedCopy> =
            stage_dir.map(|stage_dir| StagedCopy::open(places, stage_dir)).transpose()?;
        let named = self.allow.iter().map(|path| absolute(path, &session.record.workspace));
        let named: Vec<PathBuf> = named.collect::<anyhow::Result<_>>()?;
        let (pending, damage) = held::pending(&session)?;
        damage.iter().for_each(|sentence| say(sentence));
        let mut released: Vec<PathBuf> = Vec::new();
        for path in &named {
            let inside: Option<&[u8]> = paths::below(path, &session.record.workspace).filter(|_| kept.is_some());
            let is_held: bool = pending.iter().any(|one| paths::within(&one.path, path));
            ensure!(
                inside.is_some() || is_held,
                "{} lies outside the workspace, or has nothing held back",
                text::path(path)
            );
            released.extend(
                inside.filter(|_| !pending.iter().any(|one| one.path == *path)).map(|it| paths::path(it).to_owned()),
            );
        }
        if let Some(name) = &self.branch {
            let kept: StagedCopy =
                kept.with_context(|| format!("session {id} has no copy, so it has no commits to land"))?;
            return self.land_branch(places, id, kept, name, &released);
        }
        let mut landing: Landing = match &mut kept {
            Some(kept) if self.dry_run => kept.dry_run(&released)?,
            Some(kept) => kept.apply(places, format!("apply {id}"), &released)?,
            None => Landing::default(),
        };
        let is_copy_done: bool = landing.is_whole();
        self.land_held(places, &session, pending, &named, &mut landing)?;
        // A failure to print the list, such as a closed pipe, must not affect the notes or the exit status.
        self.list(&landing).log_error();
        match (landing.landed.len(), self.dry_run) {
            (_, true) => {}
            (0, false) => say("nothing landed"),
            (count, false) => say(&format!("{} landed; `supervise undo` takes it back", text::count(count, "change"))),
        }
        if landing.held.iter().any(|held| held.is_releasable && !held.is_quiet) {
            say(&format!("read a change with `supervise diff {id} PATH`; `supervise apply --allow PATH` lands it"));
        }
        match kept {
            Some(kept) if !is_copy_done => {
                let copy: String = text::path(&kept.stage_dir.copy());
                say(&format!("the rest is in {copy}; `supervise apply --discard` removes it"));
            }
            Some(kept) if !self.dry_run && !is_live => match kept.unlanded_refs() {
                Ok(names) if names.is_empty() => kept.remove_landed()?,
                Ok(names) if names == ["stash"] => say(
                    "the session has stashed changes, which may include your own uncommitted work, so the copy stays; \
                     `supervise apply --branch NAME --from stash` saves them, and `git stash apply NAME` then brings them back",
                ),
                Ok(names) => say(&format!(
                    "the copy still has commits on {}; `supervise apply --branch NAME --from REF` lands those of one ref, \
                     and `--discard` removes the copy",
                    text::shorten(&names.join(", "), 200)
                )),
                Err(error) => say(&format!("the copy stays, since its commits cannot be read: {error:#}")),
            },
            _ => {}
        }
        Ok(u8::from(!landing.is_whole() || !damage.is_empty()))
    }

    fn land_branch(
        &self,
        places: &Places,
        id: &str,
        mut kept: StagedCopy,
        name: &str,
        released: &[PathBuf],
    ) -> anyhow::Result<u8> {
        let label: Option<String> = (!self.dry_run).then(|| format!("apply {id}"));
        let Branch { held, commits, is_whole } =
            kept.land_branch(places, (name, self.from.as_deref().unwrap_or("HEAD")), released, label)?;
        let what: String = format!("{} as the branch {}", text::count(commits, "commit"), text::word(name.as_bytes()));
        if !held.is_empty() {
            self.list(&Landing { held, ..Landing::default() }).log_error();
            say("no branch was made; `--allow PATH` lets the changes to a path land with it");
            return Ok(1);
        }
        say(&format!("{} {what}", if self.dry_run { "would land" } else { "landed" }));
        match is_whole {
            true => kept.remove_landed()?,
            false if self.dry_run => {}
            false => say("the copy stays, since it has more work than that; `supervise apply --discard` removes it"),
        }
        Ok(0)
    }

    /// Held changes run later, so they land without an id only if they are the last session's.
    fn find(&self, places: &Places) -> anyhow::Result<SessionDir> {
        let which = Which { session: self.session.clone(), workspace: self.workspace.clone() };
        let mut passed_over: usize = 0;
        let session: SessionDir = which.find(places, "staged changes to apply, and none held back", |session| {
            let is_wanted: bool = StageDir::of(places, session).is_some() || !HeldStore::of_session(session).is_empty();
            // An undo and an apply have no temp directory.
            passed_over += usize::from(!is_wanted && session.record.temp.is_some());
            is_wanted
        })?;
        let id: &str = &session.record.id;
        ensure!(
            passed_over == 0 || StageDir::of(places, &session).is_some(),
            "the last session has nothing to apply; for what an earlier one held back, run `supervise apply {id}`"
        );
        ensure!(
            self.session.is_some() || self.discard || session.undos(places)?.is_empty(),
            "session {id} was undone; to land what it held back all the same, run `supervise apply {id}`"
        );
        Ok(session)
    }

    /// Adds the changes that the session held back to `landing`. After a staged session, only `named` paths land.
    fn land_held(
        &self,
        places: &Places,
        session: &SessionDir,
        pending: Vec<Pending>,
        named: &[PathBuf],
        landing: &mut Landing,
    ) -> anyhow::Result<()> {
        let workspace: &Path = &session.record.workspace;
        let shown = |one: &Pending| {
            paths::below(&one.path, workspace).map_or(one.path.clone(), |it| paths::path(it).to_owned())
        };
        let is_chosen = |one: &Pending| {
            !one.is_locked()
                && (named.is_empty() && !one.is_staged() || named.iter().any(|it| paths::within(&one.path, it)))
        };
        let (chosen, left): (Vec<Pending>, Vec<Pending>) = pending.into_iter().partition(is_chosen);
        landing.held.extend(left.iter().map(|one| Held {
            path: shown(one),
            rule: one.rule().to_owned(),
            reason: if one.is_locked() { "the machine's policy locks this rule" } else { one.reason() }.to_owned(),
            is_releasable: !one.is_locked(),
            is_quiet: false,
        }));
        if let Some(reviewed) = &self.reviewed {
            ensure!(*reviewed == held::digest(&chosen), "what is held back has changed since you read it");
        } else if !chosen.is_empty() && session.is_running() && !self.dry_run {
            agree_to(&chosen, session)?;
        }
        let profile: Option<Profile> = (!chosen.is_empty() && !self.dry_run)
            .then(|| Profile::without_session(&Options::default(), places, workspace, None))
            .transpose()?;
        let mut log =
            profile.as_ref().map(|it| (it, ApplyLog::new(places, it, format!("apply {}", session.record.id))));
        for one in &chosen {
            let landed = |(profile, log): &mut (&Profile, ApplyLog)| one.land(session, &profile.policy, log).err();
            match one
                .conflict
                .clone()
                .or_else(|| Some(text::escape(log.as_mut().and_then(landed)?.to_string().as_bytes())))
            {
                Some(reason) => landing.conflicts.push(Conflict { path: shown(one), reason }),
                None => landing.landed.push((shown(one), one.kind())),
            }
        }
        log.map_or(Ok(()), |(_, mut log)| log.close(u8::from(!landing.is_whole())))
    }

    fn list(&self, landing: &Landing) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            let landed = landing.landed.iter().map(|(path, kind)| (path, json!({"result": "landed", "change": kind})));
            let held = landing.held.iter().map(|held| {
                let (rule, reason) = (&held.rule, &held.reason);
                (
                    &held.path,
                    json!({"result": "held", "rule": rule, "reason": reason, "releasable": held.is_releasable}),
                )
            });
            let conflicts =
                landing.conflicts.iter().map(|one| (&one.path, json!({"result": "conflict", "reason": one.reason})));
            for (path, mut fields) in landed.chain(held).chain(conflicts) {
                (fields["v"], fields["path"]) = (VERSION.into(), text::path(path).into());
                writeln!(out, "{fields}")?;
            }
        } else {
            let verb: &str = if self.dry_run { "would land" } else { "landed   " };
            landing.landed.iter().try_for_each(|(path, kind)| writeln!(out, "{verb} {} ({kind})", text::path(path)))?;
            landing.objections().iter().try_for_each(|line| writeln!(out, "{line}"))?;
        }
        out.flush()
    }
}

/// A running session could change what is held back after the user has read it, so they are shown what will land.
fn agree_to(chosen: &[Pending], session: &SessionDir) -> anyhow::Result<()> {
    let id: &str = &session.record.id;
    ensure!(io::stdin().is_terminal(), "session {id} is still running; end it first, or run this in a terminal");
    for one in chosen {
        one.lines(&session.record.workspace)?.iter().try_for_each(|line| writeln!(io::stderr(), "{line}"))?;
    }
    ensure!(confirm("Land these changes?")?, "nothing landed");
    Ok(())
}

/// Outside the workspace, a relative path starts at the workspace's root.
fn absolute(path: &Path, workspace: &Path) -> anyhow::Result<PathBuf> {
    let current: PathBuf = std::env::current_dir().context("cannot find the current directory")?;
    let start: &Path = if paths::within(&current, workspace) { &current } else { workspace };
    let spelled: PathBuf = paths::join(start, paths::bytes(path));
    Ok(if paths::within(&spelled, workspace) { spelled } else { files::real_but_last(&spelled) })
}
