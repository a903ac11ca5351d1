//! Puts the real values in place of the placeholders in what a session writes to a masked file.

use std::hash::BuildHasher;
use std::ops::Range;

use bstr::ByteSlice;
use policy::masks::{self, Certainty, Found};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::MaskedFile;
use crate::vault::Masked;

const MAX_PLACEHOLDERS: usize = 2000;

/// Tells a placeholder from the others of its name.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Line {
    /// A hash of what stands around it on its line, and of its number there.
    hash: u64,
    /// How many before it have the same hash, and how many in all.
    earlier: usize,
    total: usize,
}

/// A secret of the file as it is.
struct Present {
    placeholder: String,
    secret: Masked,
    /// Its name in the masked copy, as [`name_at`] gives it.
    name: String,
    line: Option<Line>,
}

/// The files whose values may take the place of a placeholder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sources {
    SameFile,
    /// A person agrees to the write.
    AllFiles,
}

impl MaskedFile<'_> {
    /// What is to land of `new`, which the session has written in place of `old`. `is_read_masked` is false if the user has
    /// granted the reading of the file as it is.
    pub fn restore(&self, old: &[u8], new: &[u8], is_read_masked: bool) -> Result<Vec<u8>, String> {
        let written: Result<Vec<Found>, String> = self.mask.find(new);
        self.vault.note_written(self.path, new, written.as_deref().unwrap_or_default());
        if masks::placeholders_in(new).next().is_none() {
            return Ok(new.to_vec());
        }
        let is_asked = || self.mask.question.is_some() && self.secrets(old).is_ok_and(|found| !found.is_empty());
        self.fill(
            old,
            (new, &written?),
            if is_read_masked && is_asked() { Sources::AllFiles } else { Sources::SameFile },
        )
    }

    /// `new`, in which the mask finds `written`, with the real values in place of their placeholders.
    ///
    /// It fails if a value would end up where it is shown or where it would be sent to another host, or if a value of `old`
    /// would give way to a placeholder that stands for nothing here.
    pub fn fill(&self, old: &[u8], (new, written): (&[u8], &[Found]), sources: Sources) -> Result<Vec<u8>, String> {
        if masks::placeholders_in(new).count() > MAX_PLACEHOLDERS {
            return Err(format!("it has more than {MAX_PLACEHOLDERS} placeholders"));
        }
        let (present, lines): (Vec<Present>, FxHashMap<usize, Line>) = (self.present(old), lines_of_placeholders(new));
        let in_old: FxHashSet<&[u8]> = masks::placeholders_in(old).map(|place| &old[place]).collect();
        let mut values: Vec<(Range<usize>, Masked)> = Vec::new();
        let mut has_stray: bool = false;
        for place in masks::placeholders_in(new) {
            let (placeholder, name): (&[u8], &str) = (&new[place.clone()], name_at(written, &place));
            let namesakes: Vec<&Present> = present.iter().filter(|one| one.name == name).collect();
            let counterpart: Option<&Present> = match namesakes[..] {
                [only] if !name.is_empty() => Some(only),
                _ => namesakes.iter().copied().find(|one| one.line.as_ref() == lines.get(&place.start)),
            };
            let has_name = |(_, was): &Masked| was.name == name || name.is_empty() && is_free_text(&was.name);
            let elsewhere = || self.vault.recall_from_any(self.mask.syntax, placeholder).filter(has_name);
            let secret: Option<Masked> = self
                .value_for(&present, placeholder, counterpart)?
                .or_else(|| (sources == Sources::AllFiles).then(elsewhere).flatten());
            let is_stray: bool = secret.is_none() && !in_old.contains(placeholder);
            if is_stray && (counterpart.is_some() || sources == Sources::AllFiles && !name.is_empty()) {
                let name: &str = if name.is_empty() { "a masked word" } else { name };
                return Err(format!("the placeholder for {name} stands for no value that this file can have"));
            }
            has_stray |= is_stray;
            if secret.is_some() && !present.iter().any(|one| one.placeholder.as_bytes() == placeholder) {
                self.vault.note_placed(self.path, placeholder);
            }
            values.extend(secret.map(|secret| (place, secret)));
        }
        let kept: FxHashSet<(&[u8], &str)> = values.iter().map(|(_, (value, was))| (&value[..], &*was.name)).collect();
        let mut secrets = present.iter().filter(|_| has_stray).map(|one| &one.secret);
        if let Some((_, lost)) = secrets.find(|(value, one)| !kept.contains(&(value, &one.name))) {
            let name: &str = name_of(lost);
            return Err(format!("it drops the value of {name}, which a placeholder from elsewhere may stand for"));
        }
        let (restored, places) = masks::replace(new, values.iter().map(|(place, (value, _))| (place.clone(), value)));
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
        let (lines, names) = (lines_of_placeholders(&seen), self.mask.find(&seen).unwrap_or_default());
        let present = |((placeholder, one), place): ((String, Found), Range<usize>)| Present {
            placeholder,
            secret: (content[one.range.clone()].to_vec(), one),
            name: name_at(&names, &place).to_owned(),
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
                let is_switched_off = || now.site.is_none() && is_in_comment(restored, place.start);
                (now.site == was.site || is_switched_off())
                    && now.login == was.login
                    && (now.name == was.name || now.name != masks::COMMENTS)
                    && now.certainty >= was.certainty.min(Certainty::Doubtful)
            };
            let is_known = || self.may_show(restored, &Found { range: place.clone(), ..was.clone() });
            // A person agrees to remove the file's last secret, and a file without one may show such words.
            let is_freed: bool = was.certainty == Certainty::Faint && hidden.is_empty() && self.mask.question.is_some();
            if !around(&hidden, &place).is_some_and(is_safe) && !is_known() && !is_freed {
                return Err(format!(
                    "it would put the value of {} where it is masked less, or for another host",
                    name_of(&was)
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
        counterpart: Option<&Present>,
    ) -> Result<Option<Masked>, String> {
        let same: Option<Masked> =
            present.iter().find(|it| it.placeholder.as_bytes() == placeholder).map(|it| it.secret.clone());
        if let Some(found) = same.or_else(|| self.vault.issued_for(self.path, placeholder)) {
            return Ok(Some(found));
        }
        let Some(former) = self.vault.recall(self.path, placeholder) else { return Ok(None) };
        match counterpart.filter(|now| !self.vault.was_placed(self.path, now.placeholder.as_bytes())) {
            // It may be an edit of the old text, or a copy of another file that still has the old value.
            Some(now) if self.mask.question.is_some() && self.vault.is_in_several_files(placeholder) => Err(format!(
                "the value of {} has been changed since it was read; read it again",
                name_of(&now.secret.1)
            )),
            // The user has changed the value since it was read.
            Some(now) => Ok(Some(now.secret.clone())),
            None => Ok(Some(former)),
        }
    }
}

fn is_free_text(name: &str) -> bool {
    name.is_empty() || name == masks::COMMENTS
}

/// The name of the secret that `place` lies in. It is empty in free text.
fn name_at<'a>(found: &'a [Found], place: &Range<usize>) -> &'a str {
    around(found, place).map(|one| &*one.name).filter(|name| !is_free_text(name)).unwrap_or_default()
}

fn name_of(found: &Found) -> &str {
    if is_free_text(&found.name) { "a masked word" } else { &found.name }
}

fn is_in_comment(text: &[u8], at: usize) -> bool {
    let line: &[u8] = &text[text[..at].rfind_byteset("\r\n").map_or(0, |end| end + 1)..];
    matches!(line.trim_ascii_start(), [b'#' | b';', ..])
}

/// The line of each placeholder in `text`, by its start.
fn lines_of_placeholders(text: &[u8]) -> FxHashMap<usize, Line> {
    let (mut starts, mut start): (FxHashMap<u64, Vec<usize>>, usize) = Default::default();
    for line in text.lines_with_terminator() {
        let places: Vec<Range<usize>> = masks::placeholders_in(line).collect();
        let rest: Vec<u8> = masks::replace(line, places.iter().map(|place| (place.clone(), "\0"))).0;
        let hash: u64 = FxBuildHasher.hash_one(rest.trim_ascii());
        for (index, place) in places.iter().enumerate() {
            starts.entry(FxBuildHasher.hash_one((hash, index))).or_default().push(start + place.start);
        }
        start += line.len();
    }
    let alike = starts.iter().flat_map(|(&hash, all)| all.iter().enumerate().map(move |one| (hash, all.len(), one)));
    alike.map(|(hash, total, (earlier, &start))| (start, Line { hash, earlier, total })).collect()
}

/// The secret that `place` lies in.
fn around<'a>(found: &'a [Found], place: &Range<usize>) -> Option<&'a Found> {
    found.get(found.partition_point(|one| one.range.end < place.end)).filter(|one| one.range.start <= place.start)
}
