//! Finds out which project an entry in an agent's shared directory belongs to, from the transcripts that name it.
//!
//! A session can put any name into its own transcripts, and the transcript that really names an entry may be gone. So a
//! transcript must also quote the entry, which a session cannot do without knowing what it holds.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use base::{files, paths};
use bstr::ByteSlice;
use nix::fcntl::{AT_FDCWD, OFlag};
use sys::fs::{self, Stat};

use super::Files;

/// An entry may be made a moment before the transcript that names it, or after that transcript's last line.
const SLACK_NANOSECONDS: i64 = 3600 * 1_000_000_000;
/// A transcript is searched in lines of at most this size, so that a long one takes no more memory.
const MAX_LINE: u64 = 16 << 20;
/// The passages of a file come from its first bytes.
const MAX_QUOTED: u64 = 256 << 10;
const MAX_PASSAGES: usize = 4;

fn stem(path: &Path) -> &[u8] {
    paths::name(path).split_str(".").next().unwrap_or_default()
}

/// Whether the JSON in `line` has a string that is `name`, or its first three or more words. A file that belongs to a plan
/// adds words to the plan's name. The output of a tool lies inside a longer string, so a listing names nothing.
fn has_string_for(line: &[u8], name: &[u8]) -> bool {
    let start: &[u8] = &name[..name.find_iter("-").nth(2).unwrap_or(name.len())];
    line.find_iter(&[b"\"", start].concat()).any(|quote| {
        let rest: Option<&[u8]> = line[quote + 1..].split_once_str("\"").and_then(|(text, _)| name.strip_prefix(text));
        matches!(rest, Some([] | [b'-', ..]))
    })
}

/// Whether `record` names `entry`: by its own name, or in its text if it was in use when the entry was made.
fn names(record: &Path, entry: &Path, entry_stat: &Stat) -> io::Result<bool> {
    let (stat, born): (Stat, i64) = (fs::stat_at(AT_FDCWD, record)?, entry_stat.id.born);
    // A record that is younger than the entry may have been made in order to claim it.
    if !stat.is_file() || stem(record).is_empty() || stat.id.born > entry_stat.changed + SLACK_NANOSECONDS {
        return Ok(false);
    }
    if matches!(paths::name(entry).strip_prefix(stem(record)), Some([] | [b'-' | b'.', ..])) {
        return Ok(true);
    }
    if stat.changed < born - SLACK_NANOSECONDS {
        return Ok(false);
    }
    has_line(record, |line| has_string_for(line, stem(entry)))
}

fn open(path: &Path) -> io::Result<File> {
    Ok(fs::open_exact(AT_FDCWD, path, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?.into())
}

fn has_line(record: &Path, matches: impl Fn(&[u8]) -> bool) -> io::Result<bool> {
    let (mut reader, mut line): (BufReader<File>, Vec<u8>) = (BufReader::new(open(record)?), Vec::new());
    while reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        if matches(&line) {
            return Ok(true);
        }
        line.clear();
    }
    Ok(false)
}

/// The longest passages of an entry, or of the files in it, that JSON spells as they are. There are several, since the
/// user may have edited one. Indentation and punctuation are no passage, so an empty list has none.
fn passages(entry: &Path, stat: &Stat) -> io::Result<Vec<Vec<u8>>> {
    let inside = || files::list(entry).map(|all| all.into_iter().filter(|it| !it.is_dir).map(|it| it.path).collect());
    let mut found: Vec<Vec<u8>> = Vec::new();
    for file in if stat.is_dir() { inside()? } else { vec![entry.to_owned()] } {
        let mut content: Vec<u8> = Vec::new();
        open(&file)?.take(MAX_QUOTED).read_to_end(&mut content)?;
        let pieces: Vec<&[u8]> = content.split(|&byte| byte < b' ' || byte == b'"' || byte == b'\\').collect();
        // Anyone knows the keys of a JSON file.
        let is_key =
            |index: usize| content.starts_with_str("{") && pieces.get(index + 1).is_some_and(|it| it.starts_with(b":"));
        let pieces = (0..pieces.len()).filter(|&index| !is_key(index)).map(|index| pieces[index]);
        // An editor may renumber a list or change its marks.
        let pieces = pieces.map(|piece| piece.trim_with(|it| !it.is_alphabetic()));
        found.extend(pieces.filter(|piece| !piece.is_empty()).map(<[u8]>::to_vec));
        found.sort_by_key(|passage| Reverse(passage.len()));
        found.truncate(MAX_PASSAGES);
    }
    let longest: usize = found.first().map_or(0, Vec::len);
    found.retain(|passage| 3 * passage.len() >= 2 * longest);
    Ok(found)
}

/// Whether a record in one of the `projects` names `entry`, and has one of the `passages` if there are any.
fn is_named_in(projects: &[PathBuf], entry: &Path, stat: &Stat, passages: &[Vec<u8>]) -> io::Result<bool> {
    let quotes = |line: &[u8]| passages.iter().any(|passage| line.contains_str(passage));
    for project in projects {
        for record in files::list(project)? {
            if names(&record.path, entry, stat)? && (passages.is_empty() || has_line(&record.path, quotes)?) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Files {
    /// Whether the records that this session may write name and quote `entry`, and no others below `records` name it.
    pub(super) fn is_in_own_records(&self, entry: &Path, records: &Path) -> bool {
        let Ok(stat) = fs::stat_at(AT_FDCWD, entry) else { return false };
        if self.recorded_entries.lock().contains(&stat.id) {
            return true;
        }
        let (Ok(projects), Ok(passages)) = (files::list(records), passages(entry, &stat)) else { return false };
        let projects = projects.into_iter().filter(|project| project.is_dir).map(|project| project.path);
        let (own, others): (Vec<PathBuf>, Vec<PathBuf>) =
            projects.partition(|project| self.session.policy.files.state.contains(project));
        let is_own: bool = is_named_in(&own, entry, &stat, &passages).unwrap_or(false)
            && !is_named_in(&others, entry, &stat, &[]).unwrap_or(true);
        self.recorded_entries.lock().extend(is_own.then_some(stat.id));
        is_own
    }
}
