//! The journal of one session: its format, and how it is read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use base::attributes::Attributes;
use base::state::{Ending, SessionDir};
use base::{paths, text};
use nix::fcntl::{AT_FDCWD, readlinkat};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use sys::fs;
use xxhash_rust::xxh3::xxh3_64;

use super::state::{FileState, Identity, State};

pub const JOURNAL: &str = "journal.jsonl";
/// What version 1 had in place of the journal.
pub const SAVED_V1: &str = "saved.jsonl";
pub const CHECKPOINTS: &str = "checkpoints.jsonl";

/// Each line starts with this and a checksum of the rest, in hex. Next comes its number, which shows if one is missing.
const LINE_START: &[u8] = br#"{"v":2,"sum":""#;
const SUM_END: usize = LINE_START.len() + 16;
const NUMBER_START: usize = SUM_END + r#"","n":""#.len();
const HEAD_LENGTH: usize = NUMBER_START + 8 + 2;

fn is_false(flag: &bool) -> bool {
    !flag
}

/// One thing that the session did to one path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    #[serde(with = "paths::json")]
    pub path: PathBuf,
    pub checkpoint: u32,
    /// The journal has no earlier event for this path. If the first one that is read lacks this mark, one was lost.
    #[serde(default, skip_serializing_if = "is_false")]
    pub first: bool,
    /// The path lies in a rebuildable directory that the session made, so no content is saved.
    #[serde(default, skip_serializing_if = "is_false")]
    pub rebuildable: bool,
    pub step: Step,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// In the file, `after` is left out while the session still writes, and a [`Line::Close`] brings it.
    Change {
        before: State,
        #[serde(default, skip_serializing_if = "State::is_unknown")]
        after: State,
        /// Someone else may have written the file at the same time.
        #[serde(default, skip_serializing_if = "is_false")]
        shared: bool,
    },
    /// The mode of a regular file changed. Its content was not read.
    Mode {
        file: FileState,
        to: u16,
    },
    /// A regular file was renamed away, and its content was not read. The `Arrive` with the same number says where to.
    Leave {
        file: FileState,
        number: u32,
    },
    Arrive {
        number: u32,
    },
    /// A directory that the session made has turned out to be rebuildable, and so has what the session made in it.
    Rebuildable,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    Event(Event),
    /// The session's last writer has closed the file. With no `after`, it changed nothing.
    Close {
        #[serde(with = "paths::json")]
        path: PathBuf,
        after: Option<State>,
        #[serde(default, skip_serializing_if = "is_false")]
        shared: bool,
        /// It is called shared only because the session removed it while it was open.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        file: Option<u32>,
    },
    /// The `file` of an earlier [`Line::Close`] had no other writer after all.
    Unshared {
        file: u32,
    },
    /// What the saved file with this `identity` had beside its content and mode, if that is unusual.
    Attributes {
        identity: Identity,
        attributes: Attributes,
    },
    /// The next `bytes` describe one rename, of this inode away from this path.
    Rename {
        #[serde(with = "paths::json")]
        path: PathBuf,
        inode: u64,
        bytes: u64,
    },
}

impl Line {
    /// Leaves the head of the line blank, for [`seal`] to fill in.
    pub fn write_to(&self, out: &mut Vec<u8>) -> io::Result<()> {
        // The comma of the head takes the place of the record's opening brace.
        out.resize(out.len() + HEAD_LENGTH - 1, 0);
        serde_json::to_writer(&mut *out, self)?;
        out.push(b'\n');
        Ok(())
    }

    /// Returns the line's number too.
    fn parse(line: &mut [u8]) -> Option<(u32, Self)> {
        let hex = |digits: Range<usize>| u64::from_str_radix(str::from_utf8(line.get(digits)?).ok()?, 16).ok();
        if !line.starts_with(LINE_START) || hex(LINE_START.len()..SUM_END)? != xxh3_64(line.get(SUM_END..)?) {
            return None;
        }
        let number: u32 = hex(NUMBER_START..HEAD_LENGTH - 2)? as u32;
        *line.get_mut(HEAD_LENGTH - 1)? = b'{';
        Some((number, serde_json::from_slice(&line[HEAD_LENGTH - 1..]).ok()?))
    }
}

/// Gives each of `lines` its number, from `first` on, and its checksum. Returns the next number.
pub fn seal(lines: &mut [u8], first: u32) -> io::Result<u32> {
    let mut number: u32 = first;
    for line in lines.split_mut(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        let (mut head, rest) = line.split_at_mut(SUM_END);
        write!(&mut *rest, r#"","n":"{number:08x}","#)?;
        head.write_all(LINE_START)?;
        write!(head, "{:016x}", xxh3_64(rest))?;
        number = number.wrapping_add(1);
    }
    Ok(number)
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub v: u32,
    pub number: u32,
    pub time: String,
    pub command: String,
}

#[derive(Clone)]
pub struct Journal {
    pub directory: PathBuf,
    /// Where the workspace was while the session ran, and where it is now, if those differ.
    moved: Option<(PathBuf, PathBuf)>,
    /// When the session ended, and what it noted then. `None` if it runs or was killed.
    pub end: Option<(SystemTime, Ending)>,
}

impl Journal {
    pub fn of(session: &SessionDir) -> Self {
        Self {
            directory: session.snapshots(),
            moved: session.moved_from.clone().map(|old| (old, session.record.workspace.clone())),
            end: session.ended().map(|time| (time, session.ending())),
        }
    }

    /// One that this process has just written, and whose every operation is over.
    pub fn just_written(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), moved: None, end: Some((SystemTime::now(), Ending::default())) }
    }

    pub fn has_records(directory: &Path) -> bool {
        [JOURNAL, SAVED_V1].iter().any(|name| directory.join(name).metadata().is_ok_and(|it| it.len() > 0))
    }

    /// Where a recorded path is today.
    pub fn place(&self, path: PathBuf) -> PathBuf {
        let moved = self.moved.as_ref().and_then(|(old, new)| Some(paths::join(new, paths::below(&path, old)?)));
        moved.unwrap_or(path)
    }

    /// A damaged line only costs the name of a command, so it is passed over.
    pub fn checkpoints(&self) -> anyhow::Result<Vec<Checkpoint>> {
        let path: PathBuf = self.directory.join(CHECKPOINTS);
        let mut found: Vec<Checkpoint> = Vec::new();
        each_line(&path, |line, _| {
            found.extend(serde_json::from_slice::<Checkpoint>(line).ok());
            Ok(())
        })?;
        Ok(found)
    }

    /// Calls `take` with each event that took effect. The events of one path come in their order.
    /// Returns a sentence for each piece of damage, around which it has read on.
    pub fn read_v2(&self, take: &mut dyn FnMut(Event)) -> anyhow::Result<Vec<String>> {
        let path: PathBuf = self.directory.join(JOURNAL);
        let length: u64 = path.metadata().map_or(0, |file| file.len());
        // These lines correct earlier ones, so they are read first.
        let file_of = |line: Line| if let Line::Unshared { file } = line { Some(file) } else { None };
        let unshared: FxHashSet<u32> = lines_of(&path, "unshared", file_of)?.into_iter().collect();
        let mut reader = Reader { journal: self, length, open: FxHashMap::default(), unshared, is_over: false, take };
        let mut damaged: Damage = Damage::default();
        self.each_record(|record, end| match record {
            Some(line) => reader.accept(line, end),
            None => damaged.add(end),
        })?;
        // These files are still being written, or were when the session was killed.
        reader.open.into_values().for_each(take);
        let mut found: Vec<String> = damaged.describe(JOURNAL).into_iter().collect();
        if self.end.as_ref().is_some_and(|(_, ending)| length < ending.journal_size) {
            found.push(format!("the end of {JOURNAL} is missing"));
        }
        Ok(found)
    }

    /// The attributes that each file had when it was first saved, where they are unusual.
    pub fn attributes(&self) -> anyhow::Result<FxHashMap<Identity, Attributes>> {
        let pick = |line: Line| match line {
            Line::Attributes { identity, attributes } => Some((identity, attributes)),
            _ => None,
        };
        Ok(lines_of(&self.directory.join(JOURNAL), "attributes", pick)?.into_iter().rev().collect())
    }

    /// For a damaged journal: the paths of which a write may have lost its close. Such a write would seem to go on
    /// until the next one ends, and what someone else did between the two would pass for the session's work.
    pub fn paths_with_gaps(&self) -> anyhow::Result<FxHashSet<PathBuf>> {
        let mut open: FxHashSet<PathBuf> = FxHashSet::default();
        let mut gaps: FxHashSet<PathBuf> = FxHashSet::default();
        self.each_record(|record, _| match record {
            Some(Line::Event(Event { path, step: Step::Change { after: State::Unknown, .. }, .. })) => {
                open.insert(path);
            }
            Some(Line::Event(Event { path, .. }) | Line::Close { path, .. }) => drop(open.remove(&path)),
            Some(Line::Rename { .. } | Line::Unshared { .. } | Line::Attributes { .. }) => {}
            None => gaps.extend(open.drain().map(|path| self.place(path))),
        })?;
        Ok(gaps)
    }

    /// Calls `take` with each line and the offset at which it ends, and with `None` where one is damaged or missing.
    fn each_record(&self, mut take: impl FnMut(Option<Line>, u64)) -> anyhow::Result<()> {
        let path: PathBuf = self.directory.join(JOURNAL);
        let mut expected: Option<u32> = Some(0);
        each_line(&path, |bytes, end| {
            refuse_newer(bytes, &path)?;
            let start: u64 = end - bytes.len() as u64 - 1;
            let (number, line): (Option<u32>, Option<Line>) = Line::parse(bytes).unzip();
            if number.zip(expected).is_some_and(|(number, expected)| number != expected) {
                take(None, start);
            }
            expected = number.map(|number| number.wrapping_add(1));
            take(line, end);
            Ok(())
        })
    }
}

/// What `pick` finds in the lines of one `kind`. The other lines are not parsed.
fn lines_of<T>(journal: &Path, kind: &str, pick: impl Fn(Line) -> Option<T>) -> anyhow::Result<Vec<T>> {
    let mut found: Vec<T> = Vec::new();
    each_line(journal, |line, _| {
        if line.get(HEAD_LENGTH + 1..).is_some_and(|record| record.starts_with(kind.as_bytes())) {
            found.extend(Line::parse(line).and_then(|(_, line)| pick(line)));
        }
        Ok(())
    })?;
    Ok(found)
}

struct Reader<'a> {
    journal: &'a Journal,
    length: u64,
    /// The changes that wait for their [`Line::Close`].
    open: FxHashMap<PathBuf, Event>,
    unshared: FxHashSet<u32>,
    /// The rest of the journal describes an operation that never happened.
    is_over: bool,
    take: &'a mut dyn FnMut(Event),
}

impl Reader<'_> {
    /// A line is written before its effect, so the last operation of a killed session may not have happened.
    fn is_in_doubt(&self, end: u64) -> bool {
        self.journal.end.is_none() && end >= self.length
    }

    /// `end` is the offset at which the line ends.
    fn accept(&mut self, line: Line, end: u64) {
        match line {
            _ if self.is_over => {}
            Line::Rename { path, inode, bytes } => {
                let is_unmoved =
                    || fs::stat_at(AT_FDCWD, &self.journal.place(path)).is_ok_and(|it| it.id.inode == inode);
                self.is_over = self.is_in_doubt(end + bytes) && is_unmoved();
            }
            Line::Unshared { .. } | Line::Attributes { .. } => {}
            Line::Close { path, after, shared, file } => {
                let shared: bool = shared && !file.is_some_and(|file| self.unshared.contains(&file));
                if let (Some(event), Some(after)) = (self.open.remove(&self.journal.place(path)), after) {
                    self.close(event, after, shared);
                }
            }
            Line::Event(mut event) => {
                event.path = self.journal.place(event.path);
                if !(self.is_in_doubt(end) && is_as_before(&event)) {
                    self.accept_event(event);
                }
            }
        }
    }

    fn accept_event(&mut self, event: Event) {
        if matches!(event.step, Step::Rebuildable) {
            // These came before it, but are passed on only once their files are closed.
            for open in self.open.values_mut() {
                open.rebuildable |= paths::within(&open.path, &event.path);
            }
        }
        if let Some(earlier) = self.open.remove(&event.path) {
            match &event.step {
                // The session went on to a further change before the file was closed.
                Step::Change { before, .. } => self.close(earlier, before.clone(), false),
                _ => self.close(earlier, State::Unknown, true),
            }
        }
        match event.step {
            Step::Change { after: State::Unknown, .. } => drop(self.open.insert(event.path.clone(), event)),
            _ => (self.take)(event),
        }
    }

    fn close(&mut self, mut event: Event, state: State, is_shared: bool) {
        if let Step::Change { after, shared, .. } = &mut event.step {
            *after = state;
            *shared |= is_shared;
        }
        (self.take)(event);
    }
}

/// Whether the path still looks as it did before the event.
fn is_as_before(event: &Event) -> bool {
    let before: State = match &event.step {
        Step::Change { before, .. } => before.clone(),
        Step::Mode { file, .. } => State::File(*file),
        _ => return false,
    };
    match fs::stat_at(AT_FDCWD, &event.path) {
        Ok(stat) => State::of(&stat, || readlinkat(AT_FDCWD, &event.path)).is_ok_and(|now| now.looks_like(&before)),
        Err(_) => before.is_absent(),
    }
}

/// The damaged lines of one file.
#[derive(Default)]
pub struct Damage {
    count: usize,
    first_end: u64,
}

impl Damage {
    pub fn add(&mut self, end: u64) {
        self.first_end = if self.count == 0 { end } else { self.first_end };
        self.count += 1;
    }

    pub fn describe(&self, file: &str) -> Option<String> {
        let lines: String = text::count(self.count, "damaged or missing line");
        (self.count > 0).then(|| format!("{file} has {lines}; the first ends at byte {}", self.first_end))
    }
}

/// A journal of a later format is not damaged, and no part of it may be acted on.
fn refuse_newer(line: &[u8], path: &Path) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }
    if !line.starts_with(LINE_START) && serde_json::from_slice::<Versioned>(line).is_ok_and(|line| line.v > 2) {
        bail!("a newer supervise wrote {}", text::path(path));
    }
    Ok(())
}

/// Calls `take` with each line, and the offset at which it ends. A file that is missing has none.
pub fn each_line(path: &Path, mut take: impl FnMut(&mut [u8], u64) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let cannot_read = || format!("cannot read {}", text::path(path));
    let mut reader: BufReader<File> = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => BufReader::with_capacity(1 << 16, opened.with_context(cannot_read)?),
    };
    let mut line: Vec<u8> = Vec::new();
    let mut end: u64 = 0;
    loop {
        line.clear();
        end += reader.read_until(b'\n', &mut line).with_context(cannot_read)? as u64;
        // A kill tore this line, so the change that it was written for never happened. A file that ends in zeros
        // was damaged instead.
        if line.pop_if(|last| matches!(last, b'\n' | 0)).is_none() {
            return Ok(());
        }
        take(&mut line, end)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_any_one_bit_flipped_is_not_misread() {
        let path: PathBuf = paths::owned(b"/w/odd\n\xff".to_vec());
        let mut written = Vec::new();
        Line::Close { path, after: Some(State::Directory(0o750)), shared: true, file: None }
            .write_to(&mut written)
            .unwrap();
        assert_eq!(seal(&mut written, 7).unwrap(), 8);
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&written).unwrap()["v"], 2);
        written.pop();
        let whole = format!("{:?}", Line::parse(&mut written.clone()).unwrap());
        for bit in 0..written.len() * 8 {
            let mut line = written.clone();
            line[bit / 8] ^= 1 << (bit % 8);
            assert!(Line::parse(&mut line).is_none_or(|read| format!("{read:?}") == whole), "bit {bit}");
        }
    }
}
