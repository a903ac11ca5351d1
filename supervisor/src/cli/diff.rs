//! `supervise diff`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use base::state::{Places, SessionDir};
use base::text::say;
use base::{paths, text};
use bstr::ByteSlice;
use clap::ColorChoice;
use git2::DiffFormat;
use store::cap::had_snapshots;

use super::changes::{Changes, Found};
use crate::held::{self, Pending};
use crate::snapshot::diff;
use crate::snapshot::diff::{Compared, MAX_SHOWN, with_diffs};
use crate::snapshot::history::{Histories, Selection};
use crate::stage::{StageDir, StagedCopy};

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    changes: Changes,
    /// Only how much each file changed
    #[arg(long, conflicts_with = "patch")]
    stat: bool,
    /// The exact bytes, for `git apply`. This is the default when stdout is no terminal
    #[arg(long, conflicts_with = "color")]
    patch: bool,
    /// Whether to colour it
    #[arg(long, value_name = "WHEN", default_value = "auto", num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    color: ColorChoice,
}

impl Diff {
    /// The status is 1 if a changed file is left out of a patch.
    pub fn run(&self, places: &Places) -> anyhow::Result<u8> {
        let Found { session, selection, .. } = self.changes.find(places, "diff", false)?;
        let (mut held, damage) = held::pending(&session)?;
        let is_at = |one: &Pending, path: &PathBuf| paths::within(&one.path, path);
        held.retain(|one| selection.paths.is_empty() || selection.paths.iter().any(|path| is_at(one, path)));
        // A path that names only what is held back is no mistake.
        let is_all_held: bool =
            !selection.paths.is_empty() && selection.paths.iter().all(|path| held.iter().any(|one| one.path == *path));
        let has_landed: bool = had_snapshots(&session) || StageDir::of(places, &session).is_some();
        let status: u8 = match self.print_landed(places, &session, &selection) {
            Err(_) if is_all_held || !has_landed && !held.is_empty() => 0,
            status => status?,
        };
        self.print_held(&held, &session.record.workspace)?;
        damage.iter().for_each(|sentence| say(sentence));
        Ok(status.max(u8::from(!damage.is_empty())))
    }

    /// In a patch these are comments, so that `git apply` cannot land them unread.
    fn print_held(&self, held: &[Pending], workspace: &Path) -> anyhow::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        for one in held {
            for line in one.lines(workspace)?.iter().take(if self.stat { 1 } else { usize::MAX }) {
                writeln!(out, "{}{line}", if self.is_read() || self.stat { "" } else { "# " })?;
            }
        }
        Ok(out.flush()?)
    }

    /// Whether the output is for a person, and not for `git apply`.
    fn is_read(&self) -> bool {
        !self.patch && (io::stdout().is_terminal() || self.color == ColorChoice::Always)
    }

    fn print_landed(&self, places: &Places, session: &SessionDir, selection: &Selection) -> anyhow::Result<u8> {
        let (id, workspace) = (&session.record.id, &session.record.workspace);
        if let Some(stage_dir) = StageDir::of(places, session) {
            ensure!(selection.from.is_none(), "session {id} is staged, and a copy has no checkpoints");
            let is_patch: bool = !self.is_read() && !self.stat;
            return self.print(StagedCopy::open(places, stage_dir)?.compare(&selection.paths, is_patch)?, workspace);
        }
        let changes = diff::Changes::new(Histories::of(session, &[], selection)?, MAX_SHOWN);
        let status: u8 = self.print(changes.compare(selection).map(Ok), workspace)?;
        for damage in &changes.histories.damage {
            say(&format!("the session's record is damaged, so some of its changes may be missing: {damage}"));
        }
        Ok(status.max(u8::from(!changes.histories.damage.is_empty())))
    }

    fn print(&self, changes: impl Iterator<Item = anyhow::Result<Compared>>, workspace: &Path) -> anyhow::Result<u8> {
        let is_read: bool = self.is_read();
        let is_coloured = match self.color {
            ColorChoice::Auto => is_read && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            choice => choice == ColorChoice::Always,
        };
        let mut out = BufWriter::new(io::stdout().lock());
        let mut rows: Vec<Row> = Vec::new();
        let omitted = with_diffs(changes, workspace, !is_read && !self.stat, |diff| {
            let mut result = Ok(());
            if self.stat {
                return count_lines(diff, &mut rows);
            }
            let printed = diff.print(DiffFormat::Patch, |_, _, line| {
                let sign =
                    Some(line.origin()).filter(|sign| "+- ".contains(*sign)).map(String::from).unwrap_or_default();
                let colour = match line.origin() {
                    _ if !is_coloured => None,
                    '+' => Some(32),
                    '-' => Some(31),
                    'H' => Some(36),
                    'F' => Some(1),
                    _ => None,
                };
                let (start, end) = colour.map_or((String::new(), ""), |code| (format!("\x1b[{code}m"), "\x1b[m"));
                let lines = line.content().strip_suffix(b"\n").unwrap_or(line.content()).split_str("\n");
                result = match is_read {
                    true => lines
                        .filter(|text| !sign.is_empty() || !text.is_empty())
                        .try_for_each(|text| writeln!(out, "{start}{sign}{}{end}", text::visible_line(text))),
                    false => out.write_all(sign.as_bytes()).and_then(|()| out.write_all(line.content())),
                };
                result.is_ok()
            });
            result?;
            Ok(printed?)
        })?;
        print_stat(&rows, &mut out)?;
        out.flush()?;
        omitted.iter().for_each(|(path, why)| say(&format!("{} is left out: {why}", text::relative(path, workspace))));
        Ok(u8::from(!omitted.is_empty() && !is_read && !self.stat))
    }
}

/// A file's name, and unless it is binary, how many lines it gained and lost.
type Row = (String, Option<(usize, usize)>);

fn count_lines(diff: &git2::Diff<'_>, rows: &mut Vec<Row>) -> anyhow::Result<()> {
    for index in 0..diff.deltas().len() {
        let Some(patch) = git2::Patch::from_diff(diff, index)? else { continue };
        let [old, new] = [patch.delta().old_file(), patch.delta().new_file()]
            .map(|file| text::escape(file.path_bytes().unwrap_or_default()));
        let (_, added, removed) = patch.line_stats()?;
        rows.push((
            if old == new { new } else { format!("{old} => {new}") },
            (!patch.delta().flags().is_binary()).then_some((added, removed)),
        ));
    }
    Ok(())
}

/// Not libgit2's table, which prints names as they are.
fn print_stat(rows: &[Row], out: &mut impl Write) -> io::Result<()> {
    const BAR: usize = 40;
    if rows.is_empty() {
        return Ok(());
    }
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(60);
    let most =
        rows.iter().filter_map(|(_, lines)| *lines).map(|(added, removed)| added + removed).max().unwrap_or(0).max(BAR);
    for (name, lines) in rows {
        let bar = |sign: &str, count: usize| sign.repeat((count * BAR).div_ceil(most));
        let amount =
            lines.map(|(added, removed)| format!("{:4} {}{}", added + removed, bar("+", added), bar("-", removed)));
        writeln!(out, " {name:width$} | {}", amount.as_deref().unwrap_or(" Bin").trim_end())?;
    }
    let lines = rows.iter().filter_map(|(_, lines)| *lines);
    let (added, removed): (usize, usize) = lines.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    write!(out, " {} changed", text::count(rows.len(), "file"))?;
    if added > 0 || removed == 0 {
        write!(out, ", {}(+)", text::count(added, "insertion"))?;
    }
    if removed > 0 || added == 0 {
        write!(out, ", {}(-)", text::count(removed, "deletion"))?;
    }
    writeln!(out)
}
