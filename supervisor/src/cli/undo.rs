//! `supervise undo`.

use std::io::Write;
use std::path::Path;

use anyhow::ensure;

use super::Which;
use crate::audit::Trail;
use crate::session::say;
use crate::snapshot::undo::Plan;
use crate::snapshot::{self, Recorder, git_folder_of};
use crate::state::{Places, SessionFolder};
use crate::{repository, text};

#[derive(clap::Args)]
pub struct Undo {
    #[command(flatten)]
    which: Which,
    /// Only show what would be put back
    #[arg(long)]
    dry_run: bool,
    /// Also put back files that were changed after the session
    #[arg(long)]
    force: bool,
}

impl Undo {
    /// The status is 1 if anything was not put back.
    pub fn run(&self, places: &Places) -> anyhow::Result<u8> {
        let wanted =
            |session: &SessionFolder| session.record.undoes.is_none() && snapshot::may_have_changes(&session.path);
        let mut session = self.which.find(places, "session that changed a file", wanted)?;
        ensure!(session.claim()?, "session {} is still running; end it first", session.record.id);
        let (id, workspace) = (&session.record.id, session.record.workspace.as_path());
        let plan = Plan::new(&session.path, self.force)?;
        if plan.unfinished {
            say("that session was killed, so changes made after it cannot be told from its own");
        }
        let mut failed: Vec<&Path> = Vec::new();
        let mut closing = None;
        if plan.steps.is_empty() && plan.kept.is_empty() {
            say(&format!("nothing to undo in session {id}"));
        } else if !plan.steps.is_empty() && !self.dry_run {
            let own = SessionFolder::create(places, workspace, format!("undo {id}"), Some(id.clone()))?;
            Trail::create(&own.path, &own.record.id)?;
            let head = repository::head(workspace);
            let mut recorder = Recorder::create(&own.path)?;
            for (path, error) in plan.carry_out(&mut recorder)? {
                say(&format!("cannot put back {}: {error}", text::relative(path, workspace)));
                failed.push(path);
            }
            snapshot::finish(&recorder)?;
            if let Some(left) = head.filter(|&head| repository::head(workspace).is_some_and(|now| now != head)) {
                say(&format!("HEAD had moved in the session, and is back; the session left it at {left}"));
            }
            closing = Some(format!("undid session {id}; `supervise undo {}` takes that back", own.record.id));
        }
        self.list(&plan, &failed, workspace)?;
        for path in &plan.kept {
            say(&format!(
                "kept {}, which was changed outside the session; --force puts it back too",
                text::relative(path, workspace)
            ));
        }
        closing.inspect(|line| say(line));
        Ok(u8::from(!failed.is_empty() || !plan.kept.is_empty()))
    }

    fn list(&self, plan: &Plan, failed: &[&Path], workspace: &Path) -> std::io::Result<()> {
        let done = plan.steps.iter().filter(|(path, _)| !failed.contains(&path.as_path()));
        let mut lines: Vec<(&Path, bool)> = done.map(|(path, removes)| (path.as_path(), *removes)).collect();
        for line in &mut lines {
            *line = git_folder_of(line.0).map_or(*line, |folder| (folder, line.1 && folder == line.0));
        }
        lines.dedup_by_key(|(path, _)| *path);
        let mut out = std::io::stdout().lock();
        lines.into_iter().try_for_each(|(path, removes)| {
            let verb = match (self.dry_run, removes) {
                (true, true) => "would remove",
                (true, false) => "would restore",
                (false, true) => "removed",
                (false, false) => "restored",
            };
            writeln!(out, "{verb} {}", text::relative(path, workspace))
        })
    }
}
