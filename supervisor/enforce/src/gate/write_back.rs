//! Puts the real values in place of the placeholders in what a session writes to a masked file.

use std::hash::BuildHasher;
use std::ops::Range;

use bstr::ByteSlice;
use policy::masks::{self, Certainty, Found};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::MaskedFile;
use crate::vault::Masked;

const MAX_PLACEHOLDERS: usize = 2000;

/// A hash of what stands around a placeholder on its line, and its number on that line.
type Line = (u64, usize);

/// A secret of the file as it is.
struct Present {
    placeholder: String,
    secret: Masked,
    line: Option<Line>,
}

impl MaskedFile<'_> {
    /// `new` with the real values of `old` in place of their placeholders.
    ///
    /// It fails if a value would end up where it is shown or where it would be sent to another host, or if it would give way
    /// to a placeholder that stands for nothing here.
    pub fn restore(&self, old: &[u8], new: &[u8]) -> Result<Vec<u8>, String> {
        let written: Result<Vec<Found>, String> = self.mask.find(new);
        self.vault.note_written(self.path, new, written.as_deref().unwrap_or_default());
        match masks::placeholders_in(new).count() {
            0 => return Ok(new.to_vec()),
            1..=MAX_PLACEHOLDERS => {}
            _ => return Err(format!("it has more than {MAX_PLACEHOLDERS} placeholders")),
        }
        let written: Vec<Found> = written?;
        let (present, lines): (Vec<Present>, FxHashMap<usize, Line>) = (self.present(old), lines_of_placeholders(new));
        let in_old: FxHashSet<&[u8]> = masks::placeholders_in(old).map(|place| &old[place]).collect();
        let mut values: Vec<(Range<usize>, Masked)> = Vec::new();
        let mut has_stray: bool = false;
        for place in masks::placeholders_in(new) {
            let name: &str = around(&written, &place).map_or("", |one| &one.name);
            let counterpart: Option<&Masked> = counterpart(&present, name, lines.get(&place.start).copied());
            match self.value_for(&present, &new[place.clone()], counterpart)? {
                Some(secret) => values.push((place, secret)),
                None => has_stray |= !in_old.contains(&new[place]),
            }
        }
        let (restored, places) = masks::replace(new, values.iter().map(|(place, (value, _))| (place.clone(), value)));
        let mut secrets = present.iter().filter(|_| has_stray).map(|one| &one.secret);
        if let Some((_, lost)) = secrets.find(|(value, _)| !restored.contains_str(value)) {
            return Err(format!("a placeholder from another session or file would take the place of {}", lost.name));
        }
        self.require_hidden(&restored, places.into_iter().zip(values.into_iter().map(|(_, (_, was))| was)))?;
        Ok(restored)
    }

    fn present(&self, content: &[u8]) -> Vec<Present> {
        let all =
            self.mask.find(content).unwrap_or_default().into_iter().map(|one| (self.placeholder(content, &one), one));
        // A value that the session knows by now still belongs to the placeholder that it has read for it.
        let all: Vec<(String, Found)> = all
            .filter(|(placeholder, one)| self.is_hidden(content, one) || self.vault.has_masked(placeholder.as_bytes()))
            .collect();
        let (seen, places) =
            masks::replace(content, all.iter().map(|(placeholder, one)| (one.range.clone(), placeholder)));
        let lines: FxHashMap<usize, Line> = lines_of_placeholders(&seen);
        let present = |((placeholder, one), place): ((String, Found), Range<usize>)| Present {
            placeholder,
            secret: (content[one.range.clone()].to_vec(), one),
            line: lines.get(&place.start).copied(),
        };
        all.into_iter().zip(places).map(present).collect()
    }

    /// Fails unless each value is masked at its new place in `restored` as well as it was at its old one.
    fn require_hidden(
        &self,
        restored: &[u8],
        values: impl Iterator<Item = (Range<usize>, Found)>,
    ) -> Result<(), String> {
        let hidden: Vec<Found> = self.secrets(restored)?;
        for (place, was) in values.filter(|(place, _)| !masks::is_placeholder(&restored[place.clone()])) {
            let is_safe = |now: &Found| {
                (&now.site, now.login) == (&was.site, was.login)
                    && (now.name == was.name || now.name != masks::COMMENTS)
                    && now.certainty >= was.certainty
            };
            let is_known = || self.may_show(restored, &Found { range: place.clone(), ..was.clone() });
            // A person agrees to remove the file's last secret, and a file without one shows such words.
            let is_freed: bool = was.certainty == Certainty::Faint && hidden.is_empty() && self.mask.question.is_some();
            if !around(&hidden, &place).is_some_and(is_safe) && !is_known() && !is_freed {
                return Err(format!(
                    "it would put the value of {} where it is masked less, or for another host",
                    was.name
                ));
            }
        }
        Ok(())
    }

    /// The value that `placeholder` stands for, if it has one in this file. `counterpart` is the secret that
    /// stands where the placeholder was written.
    fn value_for(
        &self,
        present: &[Present],
        placeholder: &[u8],
        counterpart: Option<&Masked>,
    ) -> Result<Option<Masked>, String> {
        let same: Option<Masked> =
            present.iter().find(|it| it.placeholder.as_bytes() == placeholder).map(|it| it.secret.clone());
        if let Some(found) = same.or_else(|| self.vault.issued_for(self.path, placeholder)) {
            return Ok(Some(found));
        }
        match (counterpart, self.vault.recall(self.path, placeholder)) {
            (Some((_, was)), None) if self.vault.has_masked(placeholder) => {
                Err(format!("the placeholder for {} stands for a value of another file", was.name))
            }
            // The user has changed the value since it was read, or the placeholder is from another session.
            (Some(secret), _) => Ok(Some(secret.clone())),
            (None, former) => Ok(former),
        }
    }
}

/// The only secret that has this name, or else the only one that also has this line. Words in free text go by the line alone.
fn counterpart<'a>(present: &'a [Present], name: &str, line: Option<Line>) -> Option<&'a Masked> {
    let is_free_text = |name: &str| name.is_empty() || name == masks::COMMENTS;
    let fits = |one: &&Present| one.secret.1.name == name || is_free_text(name) && is_free_text(&one.secret.1.name);
    let mut fitting: Vec<&Present> = present.iter().filter(fits).collect();
    if fitting.len() > 1 || is_free_text(name) {
        fitting.retain(|one| one.line == line);
    }
    if let [one] = fitting[..] { Some(&one.secret) } else { None }
}

/// The line of each placeholder in `text`, by its start.
fn lines_of_placeholders(text: &[u8]) -> FxHashMap<usize, Line> {
    let (mut found, mut start): (FxHashMap<usize, Line>, usize) = Default::default();
    for line in text.lines_with_terminator() {
        let places: Vec<Range<usize>> = masks::placeholders_in(line).collect();
        let rest: Vec<u8> = masks::replace(line, places.iter().map(|place| (place.clone(), "\0"))).0;
        let hash: u64 = FxBuildHasher.hash_one(rest.trim_ascii());
        found.extend(places.iter().enumerate().map(|(index, place)| (start + place.start, (hash, index))));
        start += line.len();
    }
    found
}

/// The secret that `place` lies in.
fn around<'a>(found: &'a [Found], place: &Range<usize>) -> Option<&'a Found> {
    found.get(found.partition_point(|one| one.range.end < place.end)).filter(|one| one.range.start <= place.start)
}
