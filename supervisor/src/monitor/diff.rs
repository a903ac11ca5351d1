//! Produces the diff of one file for the page, with secrets redacted.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Context;
use base::secrets::Scanner;
use base::state::Places;
use base::text;
use bstr::ByteSlice;
use enforce::gate::Gate;
use policy::Action;
use policy::files::{Access, Assume, lacks_grant};
use policy::inspection::NoInspector;
use policy::landing::Content;
use policy::masks::Mask;
use profile::{Options, Profile, Setting};
use serde::Serialize;

use super::Shared;
use crate::snapshot::diff::{Blob, Sides};

const MAX_LINES: usize = 3000;
const MAX_LINE_LENGTH: usize = 1000;
const PLAIN_MODE: u32 = 0o100644;

/// A line's sign, its old and new number, and its text.
type Line = (char, Option<u32>, Option<u32>, String);

#[derive(Serialize)]
pub struct Diff {
    lines: Vec<Line>,
    note: String,
    /// Whether it shows every new line in full. Nobody may land from the page what they could not read there.
    pub is_whole: bool,
}

pub struct Source<'a> {
    pub workspace: &'a Path,
    pub path: &'a Path,
    pub sides: &'a [Sides],
}

/// Returns the id of the rule that denies reading this file, if there is one. Grants are ignored, and so is whether the
/// session created the file. A rule with a mask counts if one of the sides holds a secret.
fn closing_rule(places: &Places, &Source { workspace, path, sides }: &Source<'_>) -> anyhow::Result<Option<String>> {
    let temp = std::env::temp_dir().join("supervise-session");
    let setting = Setting { places, workspace, current_directory: workspace, temp: &temp, program: None };
    let profile = Profile::load(&Options::default(), &setting).context("cannot tell which files hold secrets")?;
    let mask: Option<&Mask> = profile.policy.files.mask_of(path, true, &Assume(false)).map(|(_, mask)| mask);
    let mut contents = sides.iter().flatten().flatten().flatten().map(|(_, content)| content);
    let is_plain: bool = mask
        .is_some_and(|mask| contents.all(|it| mask.find(it).is_ok_and(|found| policy::masks::are_all_faint(&found))));
    let facts = Content { read: &|| is_plain.then(Vec::new), is_in_head: &|| false, inspector: &NoInspector };
    let verdict = Gate::new(&profile.policy, None).decide(&Action::File { path, access: Access::Read, facts: &facts });
    Ok((!verdict.allows() && !lacks_grant(verdict.rule)).then(|| text::escape(verdict.rule.id.as_bytes())))
}

/// Whether redaction has hidden a line that is new. A session could dress a command up as a key.
fn hides_new_line(old: &[u8], new: &[u8], redacted: &[u8]) -> bool {
    let known: HashSet<&[u8]> = ByteSlice::lines(old).chain(ByteSlice::lines(redacted)).collect();
    ByteSlice::lines(new).any(|line| !known.contains(line))
}

impl Diff {
    pub fn withheld(why: &str) -> Self {
        Self { lines: Vec::new(), note: format!("Not shown: {why}."), is_whole: false }
    }

    pub fn of(shared: &Shared, source: &Source<'_>) -> anyhow::Result<Self> {
        if let Some(rule) = closing_rule(&shared.places, source)? {
            return Ok(Self::withheld(&format!("it may hold secrets (rule {rule})")));
        }
        let mut whole: Option<Self> = None;
        for sides in source.sides {
            let part: Self = match sides {
                Ok(sides) => Self::compare(&shared.scanner, sides)?,
                Err(why) => Self::withheld(why),
            };
            match &mut whole {
                Some(whole) => {
                    whole.lines.extend(part.lines);
                    whole.is_whole &= part.is_whole;
                }
                None => whole = Some(part),
            }
        }
        Ok(whole.unwrap_or(Self { lines: Vec::new(), note: "No line changed.".to_owned(), is_whole: true }))
    }

    fn compare(scanner: &Scanner, sides: &[Option<Blob>; 2]) -> anyhow::Result<Self> {
        let raw: [&[u8]; 2] = sides.each_ref().map(|side| side.as_ref().map_or(&[][..], |(_, bytes)| bytes));
        if raw.iter().any(|bytes| bytes.contains(&0)) {
            return Ok(Self::withheld("it is binary"));
        }
        // Redaction comes before the diff, because a hunk could show the middle of a key without the header that
        // identifies it.
        let [old, new] = raw.map(|bytes| scanner.redact(bytes));
        let mut options = git2::DiffOptions::new();
        let patch = git2::Patch::from_buffers(&old, None, &new, None, Some(options.force_text(true)))?;
        let mut diff = Self { lines: Vec::new(), note: String::new(), is_whole: !hides_new_line(raw[0], raw[1], &new) };
        let mut notes: Vec<String> = Vec::new();
        for number in 0..patch.num_hunks() {
            let (hunk, length) = patch.hunk(number)?;
            diff.push('@', None, None, hunk.header());
            for index in 0..length.min(MAX_LINES.saturating_sub(diff.lines.len()) + 1) {
                let line = patch.line_in_hunk(number, index)?;
                match line.origin() {
                    sign @ ('+' | '-' | ' ') => diff.push(sign, line.old_lineno(), line.new_lineno(), line.content()),
                    _ => diff.push('\\', None, None, b"No newline at end of file"),
                }
            }
            if diff.lines.len() > MAX_LINES {
                diff.lines.truncate(MAX_LINES);
                diff.is_whole = false;
                notes.push(format!("Only the first {MAX_LINES} lines are shown; `supervise diff` has them all."));
                break;
            }
        }
        match sides {
            [Some((old, _)), Some((new, _))] if old != new => {
                notes.push(format!("Its mode went from {old:o} to {new:o}."));
            }
            [None, Some((mode, _))] if *mode != PLAIN_MODE => notes.push(format!("Its mode is {mode:o}.")),
            _ if !diff.lines.is_empty() => {}
            _ if raw[0] != raw[1] => notes.push("Only redacted text changed.".to_owned()),
            _ => notes.push("No line changed.".to_owned()),
        }
        Ok(Self { note: notes.join(" "), ..diff })
    }

    fn push(&mut self, sign: char, old: Option<u32>, new: Option<u32>, content: &[u8]) {
        let full: String = text::visible_line(content.strip_suffix(b"\n").unwrap_or(content));
        let shown: String = text::shorten(&full, MAX_LINE_LENGTH);
        self.is_whole &= shown == full;
        self.lines.push((sign, old, new, shown));
    }
}
