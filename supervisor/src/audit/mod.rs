//! The record of a session: one JSON object a line.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::policy::Decision;
use crate::{state, text};

const VERSION: u32 = 1;
pub const FILE: &str = "audit.jsonl";
/// How many different refusals the exit summary keeps. The trail has them all.
const MAX_REFUSALS: usize = 1000;

/// The flags of a session that concern its trail.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "audit")]
pub struct Options {}

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {}

/// What happened. Every text is already escaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub pid: i32,
    pub exe: String,
    pub action: Cow<'static, str>,
    /// The system call, or what stands for one.
    pub call: Cow<'static, str>,
    pub target: String,
    /// The command that the agent was asked to run, if `target` is the agent's wrapper around it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    pub verdict: Decision,
    pub rule: Cow<'static, str>,
    #[serde(flatten)]
    pub refusal: Option<Refusal>,
    /// What only this kind of event has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<serde_json::Value>,
}

impl Entry {
    /// What a person is shown.
    pub fn shown(&self) -> &str {
        self.command.as_ref().unwrap_or(&self.target)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    /// How the user can permit the action.
    pub permit: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead: Option<String>,
    /// A probe that programs recover from, which the summary leaves out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quiet: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event<'a> {
    pub v: u32,
    pub seq: u64,
    pub time: String,
    pub session: Cow<'a, str>,
    #[serde(flatten)]
    pub entry: Cow<'a, Entry>,
}

pub struct Trail {
    session: String,
    written: Mutex<Written>,
}

struct Written {
    file: File,
    length: u64,
    count: u64,
    refusals: Vec<(Entry, usize)>,
    failure: Option<String>,
}

impl Trail {
    pub fn create(folder: &Path, session: &str) -> anyhow::Result<Self> {
        let file = state::private_file(&folder.join(FILE)).context("cannot start the audit trail")?;
        let written = Written { file, length: 0, count: 0, refusals: Vec::new(), failure: None };
        Ok(Self { session: session.to_owned(), written: Mutex::new(written) })
    }

    /// Returns once the line is with the kernel, so that it outlives a kill of the supervisor.
    pub fn record(&self, entry: Entry) -> io::Result<()> {
        let mut written = self.written.lock();
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let (session, seq) = (Cow::Borrowed(self.session.as_str()), written.count);
        let mut line = serde_json::to_vec(&Event { v: VERSION, seq, time, session, entry: Cow::Borrowed(&entry) })?;
        line.push(b'\n');
        if entry.refusal.as_ref().is_some_and(|refusal| !refusal.quiet) {
            written.note_refusal(entry);
        }
        written.append(&line).inspect_err(|error| written.failure = Some(error.to_string()))
    }

    /// Each refusal that is worth telling, with how often it happened.
    pub fn refusals(&self) -> Vec<(Entry, usize)> {
        self.written.lock().refusals.clone()
    }

    /// Why an event could not be written, if that ever happened.
    pub fn failure(&self) -> Option<String> {
        self.written.lock().failure.clone()
    }
}

impl Written {
    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        crate::files::append_whole(&self.file, &mut self.length, line)?;
        self.count += 1;
        Ok(())
    }

    fn note_refusal(&mut self, entry: Entry) {
        let same =
            |known: &Entry| (known.shown(), &known.action, &known.rule) == (entry.shown(), &entry.action, &entry.rule);
        // A flood under one rule must not hide the first refusal under another.
        let has_room =
            self.refusals.len() < MAX_REFUSALS || !self.refusals.iter().any(|(known, _)| known.rule == entry.rule);
        match self.refusals.iter_mut().find(|(known, _)| same(known)) {
            Some((_, count)) => *count += 1,
            None if has_room => self.refusals.push((entry, 1)),
            None => {}
        }
    }
}

/// Calls `each` with every event of a session and its line. A last line that a crash cut short is no event.
pub fn read(folder: &Path, mut each: impl FnMut(&Event<'_>, &[u8]) -> io::Result<()>) -> anyhow::Result<()> {
    let path = folder.join(FILE);
    let mut reader = BufReader::new(File::open(&path).with_context(|| format!("cannot read {}", text::path(&path)))?);
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            break;
        }
        let event: Event<'_> = serde_json::from_slice(&line)
            .with_context(|| format!("{}:{number}: this is no event", text::path(&path)))?;
        ensure!(event.v <= VERSION, "{}: a newer supervise wrote this trail", text::path(&path));
        each(&event, &line)?;
    }
    Ok(())
}
