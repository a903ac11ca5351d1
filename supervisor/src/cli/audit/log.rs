//! `supervise log`.

use std::io::{self, BufWriter, Write};

use crate::audit::{self, Event};
use crate::cli::Which;
use crate::state::Places;

#[derive(clap::Args)]
pub struct Log {
    #[command(flatten)]
    which: Which,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Show only what was refused
    #[arg(long)]
    refused: bool,
}

impl Log {
    pub fn run(&self, places: &Places) -> anyhow::Result<()> {
        let session = self.which.find(places, "session", |session| session.record.undoes.is_none())?;
        let mut out = BufWriter::new(io::stdout().lock());
        audit::read(&session.path, |event, line| match self.json {
            _ if self.refused && event.entry.refusal.is_none() => Ok(()),
            true => out.write_all(line),
            false => show(&mut out, event),
        })?;
        Ok(out.flush()?)
    }
}

fn show(out: &mut impl Write, event: &Event<'_>) -> io::Result<()> {
    let (entry, time) = (&event.entry, event.time.get(11..19).unwrap_or_default());
    write!(out, "{time} {:>7} {:6} {:7} {}", entry.pid, entry.verdict, entry.action, entry.shown())?;
    match &entry.refusal {
        Some(refusal) => {
            writeln!(out, "\n{:17}rule {}: {}\n{:17}to permit: {}", "", entry.rule, refusal.reason, "", refusal.permit)
        }
        None if entry.action == "write" => writeln!(out, " ({})", entry.call),
        None => writeln!(out),
    }
}
