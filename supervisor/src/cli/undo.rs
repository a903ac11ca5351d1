//! `supervise undo`.

use super::confirm::confirm;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{bail, ensure};
use base::logging::LogError;
use base::paths::git_directory_of;
use base::state::{Record, SessionDir};
use base::text::say;
use base::{files, text};
use bstr::ByteSlice;
use store::cap::{Room, Store, WouldEvict};
use store::{Author, Recorder, cap};
use trail::Trail;

use super::changes::{Changes, Found};
use crate::snapshot;
use crate::snapshot::undo::{Action, Conflict, Plan, Reason, Saving};
use crate::stage::StageDir;

/// How many plain steps a question lists. Every merge is listed.
const SHOWN_STEPS: usize = 20;

#[derive(clap::Args)]
pub struct Undo {
    #[command(flatten)]
    changes: Changes,
    /// Only show what would be put back
    #[arg(long)]
    dry_run: bool,
    /// Ask nothing: not before a merge, a partial undo, or the removal of a recent session's snapshots
    #[arg(long, short)]
    yes: bool,
    /// Put back each file as it was before the session, and so take back what others changed in it too
    #[arg(long)]
    force: bool,
    /// Do not save the files that it replaces or removes, as when there is no room. That cannot be undone
    #[arg(long)]
    no_save: bool,
}

type Failures<'a> = BTreeMap<&'a Path, io::Error>;

impl Undo {
    /// The status is 1 if anything was not put back.
    pub fn run(&self, store: &Store) -> anyhow::Result<u8> {
        // Each content is checked against its own hash, and checking git's too would double the time.
        sys::libraries::skip_git_hash_checks()?;
        let mut found: Found = self.changes.find(&store.places, "undo", true)?;
        let (id, older): (String, String) = (found.session.record.id.clone(), found.point_at_older("undo"));
        if StageDir::of(&store.places, &found.session).is_some() && !cap::has_snapshots(&found.session) {
            say(&format!(
                "nothing to undo: session {id} changed only its copy, which `supervise apply --discard` removes{older}"
            ));
            return Ok(0);
        }
        ensure!(found.session.claim()?, "session {id} is still running; end it first{older}");
        let mut undos: Vec<SessionDir> = found.session.undos(&store.places)?;
        for undo in &mut undos {
            ensure!(undo.claim()?, "undo {} is still running", undo.record.id);
        }
        let (session, workspace): (&SessionDir, &Path) = (&found.session, &found.session.record.workspace);
        let make_plan = || Plan::new(session, &undos, &found.selection, self.force, self.dry_run);
        let mut plan: Plan = make_plan()?;
        let is_asked: bool =
            self.can_ask() && plan.has_steps() && (plan.merges() || plan.was_killed || !is_whole(&plan));
        if is_asked {
            // Whether or not anyone reads a list, the notes and the status hold.
            list(&mut io::stderr().lock(), &plan, &Failures::new(), workspace, Tense::Asking).log_error();
            explain(&plan, workspace, "would keep");
            if !confirm(&format!("Undo session {id} as shown?"))? {
                say("nothing was undone");
                return Ok(1);
            }
            let shown: Plan = std::mem::replace(&mut plan, make_plan()?);
            ensure!(plan.is_like(&shown), "nothing was undone, since files changed while you were asked; run it again");
        }

        let mut failed: Failures<'_> = Failures::new();
        let mut last_words: Vec<String> = Vec::new();
        if plan.has_steps() && !self.dry_run {
            crate::snapshot::collect::tidy(session)?;
            let head = inspect::current_head(workspace);
            let own: SessionDir;
            (own, failed) = self.carry_out(store, session, &plan, undos.iter().any(|undo| !undo.has_ended()))?;
            if let Some(left) = head.filter(|&head| inspect::current_head(workspace).is_some_and(|now| now != head)) {
                last_words.push(format!("HEAD had moved in the session, and is back; the session left it at {left}"));
            }
            let is_all: bool = found.selection.paths.is_empty() && found.selection.from.is_none_or(|first| first == 1);
            let part: &str = if is_all && failed.is_empty() && is_whole(&plan) { "" } else { "a part of " };
            let way_back: String = format!("; `supervise undo {}` takes that back", own.record.id);
            last_words.push(format!("undid {part}session {id}{}", if self.no_save { "" } else { &way_back }));
        } else if !plan.has_steps() {
            let _ = (!self.dry_run).then(|| crate::snapshot::collect::tidy(session));
            let what: &str = if is_whole(&plan) { "nothing to undo" } else { "nothing was undone" };
            last_words.push(format!("{what} in session {id}{older}"));
        }
        let tense: Tense = if self.dry_run { Tense::Future } else { Tense::Past };
        list(&mut BufWriter::new(io::stdout().lock()), &plan, &failed, workspace, tense).log_error();
        if !is_asked {
            explain(&plan, workspace, "kept");
        }
        name_unsaved(session, &plan, &found.selection.paths);
        for (path, error) in &failed {
            say(&format!("cannot put back {}: {error}", text::relative(path, workspace)));
        }
        store.report_evictions();
        last_words.iter().for_each(|line| say(line));
        Ok(u8::from(!failed.is_empty() || !is_whole(&plan)))
    }

    fn can_ask(&self) -> bool {
        !self.yes && !self.dry_run && io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// Returns the undo's own session, and what could not be put back.
    fn carry_out<'p>(
        &self,
        store: &Store,
        session: &SessionDir,
        plan: &'p Plan,
        resumes: bool,
    ) -> anyhow::Result<(SessionDir, Failures<'p>)> {
        let id: &str = &session.record.id;
        let record =
            Record { undoes: Some(id.to_owned()), ..Record::new(&session.record.workspace, format!("undo {id}")) };
        let own: SessionDir = SessionDir::create(&store.places, record)?;
        Trail::create(&own.path, &own.record.id)?;
        let recorder: Recorder = Recorder::create(store, &own)?;
        if let Some(Err(error)) = (!self.no_save).then(|| self.reserve(plan, &recorder)) {
            files::remove_tree(&own.path)?;
            let consent: &str = if WouldEvict::of(&error).is_some() { ", add --yes to accept that" } else { "" };
            bail!(
                "nothing was undone, since the present files cannot be saved: {error}; raise `undo.max_size`{consent}, or add --no-save"
            );
        }
        let author = Arc::new(Author { command: own.record.command.clone(), ..Author::default() });
        let failed: Failures<'p> =
            plan.carry_out(&Saving { recorder: &recorder, author, keeps_content: !self.no_save }, resumes);
        let done = plan.listed().filter(|(path, _)| !failed.contains_key(path) && git_directory_of(path).is_none());
        snapshot::finish_undo(&recorder, store, &own, done.count())?;
        Ok((own, failed))
    }

    fn reserve(&self, plan: &Plan, recorder: &Recorder) -> io::Result<()> {
        match plan.reserve(recorder, Room::OfOldSessions) {
            Err(error) if WouldEvict::of(&error).is_some() => {
                let question: String = format!("The present files cannot be saved first: {error}. Remove those?");
                let is_agreed: bool = self.yes || self.can_ask() && confirm(&question)?;
                if is_agreed { plan.reserve(recorder, Room::OfAnySession) } else { Err(error) }
            }
            reserved => reserved,
        }
    }
}

/// These do not make the status 1, since nearly every build changes such a directory.
fn name_unsaved(session: &SessionDir, plan: &Plan, wanted: &[PathBuf]) {
    const SHOWN: usize = 5;
    let mut directories: Vec<PathBuf> = store::unsaved::directories(session);
    directories
        .retain(|it| wanted.is_empty() || wanted.iter().any(|path| it.starts_with(path) || path.starts_with(it)));
    // Cargo makes `target` under another name and renames it, so it is noted like an old one, although undo removes it.
    let removed =
        plan.listed().filter(|(path, action)| *action == Action::Remove && directories.iter().any(|it| it == path));
    let removed: Vec<&Path> = removed.map(|(path, _)| path).collect();
    directories.retain(|it| !removed.contains(&it.as_path()));
    let names: Vec<String> =
        directories.iter().take(SHOWN).map(|it| text::relative(it, &session.record.workspace)).collect();
    if !names.is_empty() {
        let more: String = text::more(directories.len(), SHOWN, ", ").unwrap_or_default();
        say(&format!(
            "the session's changes in {}{more} stay, since rebuildable directories are not saved",
            names.join(", ")
        ));
    }
}

/// Whether it takes back all that was asked for.
fn is_whole(plan: &Plan) -> bool {
    plan.kept.is_empty() && plan.inexact.is_empty() && plan.damage().is_empty()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tense {
    Past,
    Future,
    /// As `Future`, and short enough to be read.
    Asking,
}

fn list(out: &mut impl Write, plan: &Plan, failed: &Failures<'_>, workspace: &Path, tense: Tense) -> io::Result<()> {
    let mut plain_steps: usize = 0;
    // These are named among the kept paths.
    let partly = plan.kept.iter().filter(|kept| kept.reason == Reason::PartlyRestored);
    let partly: BTreeSet<&Path> = partly.map(|kept| kept.path.as_path()).collect();
    for (path, action) in plan.listed().filter(|(path, _)| !failed.contains_key(path) && !partly.contains(path)) {
        plain_steps += usize::from(action != Action::Merge);
        let [future, past]: [&str; 2] = match action {
            Action::Remove => ["would remove", "removed"],
            Action::Restore => ["would restore", "restored"],
            Action::Merge => ["would merge", "merged"],
        };
        if tense != Tense::Asking || action == Action::Merge || plain_steps <= SHOWN_STEPS {
            writeln!(out, "{} {}", if tense == Tense::Past { past } else { future }, text::relative(path, workspace))?;
        }
    }
    if let Some(more) = text::more(plain_steps, SHOWN_STEPS, "").filter(|_| tense == Tense::Asking) {
        writeln!(out, "{more}, which --dry-run lists")?;
    }
    out.flush()
}

/// Says what stays, and why.
fn explain(plan: &Plan, workspace: &Path, verb: &str) {
    for damage in plan.damage() {
        say(&format!("the session's record is damaged, so some of its changes may stay: {damage}"));
    }
    if plan.was_killed {
        say("that session was killed; a file that it was writing at the time is kept");
    }
    for path in &plan.inexact {
        let name: String = text::relative(path, workspace);
        say(&format!("that version of {name} was not kept; it gets an earlier one, if there is any"));
    }
    for kept in &plan.kept {
        let mut message: String = format!("{verb} {}, {}", text::relative(&kept.path, workspace), kept.reason);
        if let Reason::Conflict(Conflict::Lines(hunk)) = &kept.reason {
            message.push(':');
            message.extend(
                ByteSlice::lines(&hunk[..]).map(|line| format!("\n    {}", text::shorten(&text::escape(line), 200))),
            );
        }
        say(&message);
    }
    if plan.kept.iter().any(|kept| kept.reason.yields_to_force()) {
        say("`supervise undo --force PATH` puts back the state from before the session, whoever has changed it since");
    }
}
