//! Finds out which project an entry in an agent's shared directory belongs to, from the transcripts that name it.
//!
//! A session can put any name into its own transcripts. It cannot take a name out of another project's.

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
    let mut reader = BufReader::new(File::from(fs::open_exact(AT_FDCWD, record, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?));
    let mut line: Vec<u8> = Vec::new();
    while reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        if has_string_for(&line, stem(entry)) {
            return Ok(true);
        }
        line.clear();
    }
    Ok(false)
}

fn is_named_in(projects: &[PathBuf], entry: &Path, stat: &Stat) -> io::Result<bool> {
    for project in projects {
        for record in files::list(project)? {
            if names(&record.path, entry, stat)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Files {
    /// Whether the records that this session may write name `entry`, and no others below `records` do.
    pub(super) fn is_in_own_records(&self, entry: &Path, records: &Path) -> bool {
        let (Ok(stat), Ok(projects)) = (fs::stat_at(AT_FDCWD, entry), files::list(records)) else { return false };
        if self.recorded_entries.lock().contains(&stat.id) {
            return true;
        }
        let projects = projects.into_iter().filter(|project| project.is_dir).map(|project| project.path);
        let (own, others): (Vec<PathBuf>, Vec<PathBuf>) =
            projects.partition(|project| self.session.policy.files.state.contains(project));
        let is_own: bool = is_named_in(&own, entry, &stat).is_ok_and(|is_named| is_named)
            && is_named_in(&others, entry, &stat).is_ok_and(|is_named| !is_named);
        self.recorded_entries.lock().extend(is_own.then_some(stat.id));
        is_own
    }
}
