//! `supervise sessions`.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use serde_json::json;

use super::Which;
use crate::snapshot::git_folder_of;
use crate::snapshot::journal::Journal;
use crate::snapshot::plan::Selection;
use crate::snapshot::store::has_expired;
use crate::stage::{Kept, Shelf};
use crate::state::{Places, SessionFolder};
use crate::text;

const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Sessions {
    #[command(flatten)]
    which: Which,
    /// List the checkpoints of the last session that has any
    #[arg(long)]
    checkpoints: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

/// How many files outside `.git` it changed.
fn changed(session: &SessionFolder) -> anyhow::Result<usize> {
    let journal = Journal::read(&session.snapshots())?;
    let left = journal.left()?;
    let is_changed = |index: usize| left.as_ref().is_none_or(|left| left[index].change.is_some());
    Ok(journal
        .saved
        .iter()
        .enumerate()
        .filter(|(index, (path, _))| is_changed(*index) && git_folder_of(path).is_none())
        .count())
}

impl Sessions {
    pub fn run(&self, places: &Places) -> anyhow::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if self.checkpoints || self.which.session.is_some() {
            let wanted = |session: &SessionFolder| {
                session.record.undoes.is_none() && crate::snapshot::store::has_snapshots(session)
            };
            self.list_checkpoints(&self.which.find(places, "session that changed a file", wanted)?, &mut out)?;
            return Ok(out.flush()?);
        }
        for session in SessionFolder::all(places, &self.which.workspace.find(places)?)? {
            let (record, shelf) = (&session.record, Shelf::of(places, &session));
            let copy: Option<String> = shelf.as_ref().map(|shelf| text::path(&shelf.copy()));
            // A copy over its quota is not read, and can still be discarded.
            let staged = |shelf: Shelf| Ok(Kept::open(places, shelf).and_then(|mut kept| kept.count()).unwrap_or(0));
            let count = shelf.map_or_else(|| changed(&session), staged);
            let state = match () {
                () if count.is_err() => "damaged",
                () if has_expired(&session) => "expired",
                () if copy.is_some() && !session.is_running() => "staged",
                () if session.has_ended() => "ended",
                () if session.is_running() => "running",
                () => "killed",
            };
            let count = count.unwrap_or(0);
            if self.json {
                let fields = json!({
                    "v": VERSION, "id": record.id, "started": record.started, "state": state, "changed": count,
                    "command": record.command, "undoes": record.undoes, "copy": copy,
                });
                writeln!(out, "{fields}")?;
            } else {
                writeln!(
                    out,
                    "{}  {state:7} {:>11}  {}",
                    record.id,
                    text::count(count, "path"),
                    text::shorten(&record.command, 80)
                )?;
            }
        }
        Ok(out.flush()?)
    }

    fn list_checkpoints(&self, session: &SessionFolder, out: &mut impl Write) -> anyhow::Result<()> {
        let journal = Selection::default().open(session)?;
        let mut counts: HashMap<u32, usize> = HashMap::new();
        for (_, versions) in journal.saved.iter().filter(|(path, _)| git_folder_of(path).is_none()) {
            versions
                .chunk_by(|a, b| a.checkpoint == b.checkpoint)
                .for_each(|same| *counts.entry(same[0].checkpoint).or_default() += 1);
        }
        for checkpoint in journal.checkpoints()? {
            let (number, count) = (checkpoint.number, counts.get(&checkpoint.number).copied().unwrap_or(0));
            if self.json {
                let fields = json!({"v": VERSION, "checkpoint": number, "time": checkpoint.time, "changed": count, "command": checkpoint.command});
                writeln!(out, "{fields}")?;
            } else {
                let amount = if count == 0 { "only .git".to_owned() } else { text::count(count, "path") };
                writeln!(out, "{number:4}  {}  {amount:>11}  {}", checkpoint.time, checkpoint.command)?;
            }
        }
        Ok(())
    }
}
