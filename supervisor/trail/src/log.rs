//! Writes a session's trail.

use std::borrow::Cow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use anyhow::Context;
use base::logging::LogError;
use base::state::{Places, SessionDir};
use base::text;
use bytesize::ByteSize;
use nix::sys::termios::{LocalFlags, tcgetattr};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::chain::Head;
use super::event::{FAILURE, VERSION};
use super::fold::{Folded, RepeatCounter};
use super::lineage::Lineage;
use super::segments::{self, MAX_RECORD, Position, Writer};
use super::spool::Spool;
use super::{Config, Destination, END, Entry, Event};

/// How many different refusals the exit summary keeps. The trail has them all.
const MAX_REFUSALS: usize = 1000;
/// The interval at which counts of repeats are written. The count of reads is written every `TICKS_FOR_READS` ticks.
const TICK: Duration = Duration::from_secs(5);
const TICKS_FOR_READS: u64 = 12;

/// The writer of a session's audit trail. It is shared by all threads.
pub struct Trail {
    written: Arc<Mutex<Written>>,
    spool: Option<Arc<Spool>>,
    reads: Arc<AtomicU64>,
    logs_reads: bool,
    is_paused: AtomicBool,
    destination: Value,
}

struct Written {
    session: String,
    writer: Writer,
    spool: Option<Arc<Spool>>,
    head: Head,
    size: u64,
    max_size: u64,
    repeats: RepeatCounter,
    lineage: Lineage,
    refusals: Vec<(Entry, usize)>,
    /// The indices of those after which a process failed, the latest first.
    causes: Vec<usize>,
    failure: Option<String>,
    /// Whether the last write failed. Repeats are then not counted, because the count might never be written either.
    is_failing: bool,
    unrecorded: u64,
    has_pushed: bool,
    has_ended: bool,
}

/// Makes the entry for an event that the supervisor itself causes.
pub fn note(action: &'static str, target: String, details: Option<Value>) -> Entry {
    let exe: String = text::path(&std::env::current_exe().unwrap_or_default());
    Entry { pid: nix::unistd::getpid().as_raw(), exe, action: action.into(), target, details, ..Entry::default() }
}

impl Trail {
    /// Creates a local trail with the default limits.
    pub fn create(directory: &Path, session: &str) -> anyhow::Result<Self> {
        Self::new(directory, session, &Config::default(), None, Destination::Local(None).describe())
    }

    /// Starts a session's trail. Call it from a thread that Landlock does not confine.
    pub fn start(places: &Places, directory: &SessionDir, config: &Config, to: Destination) -> anyhow::Result<Self> {
        let described: Value = to.describe();
        let spool: Option<Arc<Spool>> = match to {
            Destination::Local(_) => None,
            Destination::Collector(collector) => {
                Some(Spool::start(places, directory, collector, config.spool_size).context("cannot start the spool")?)
            }
        };
        let trail = Self::new(&directory.path, &directory.record.id, config, spool, described)?;
        let (written, reads) = (Arc::downgrade(&trail.written), trail.reads.clone());
        base::threads::spawn("trail-counts", move || write_counts(&written, &reads))?;
        Ok(trail)
    }

    fn new(
        directory: &Path,
        session: &str,
        config: &Config,
        spool: Option<Arc<Spool>>,
        destination: Value,
    ) -> anyhow::Result<Self> {
        let writer =
            Writer::open(directory, Position::default(), 0o600, segments::rotation_size(config.max_session_size));
        let written = Written {
            session: session.to_owned(),
            writer: writer.context("cannot start the audit trail")?,
            spool: spool.clone(),
            head: Head::default(),
            size: 0,
            max_size: config.max_session_size,
            repeats: RepeatCounter::default(),
            lineage: Lineage::default(),
            refusals: Vec::new(),
            causes: Vec::new(),
            failure: None,
            is_failing: false,
            unrecorded: 0,
            has_pushed: false,
            has_ended: false,
        };
        let (written, logs_reads) = (Arc::new(Mutex::new(written)), config.log_reads);
        Ok(Self { written, spool, reads: Arc::default(), logs_reads, is_paused: AtomicBool::new(false), destination })
    }

    /// Records an event, waiting while the spool is full. On return, the line or an earlier one that it repeats has
    /// been written to the file, so it survives if the supervisor is killed.
    pub fn record(&self, entry: Entry) -> io::Result<()> {
        let has_room: bool = self.wait_for_room();
        let mut written = self.written.lock();
        if written.has_ended {
            return Err(io::Error::other("the session has ended"));
        }
        if entry.refusal.as_ref().is_some_and(|refusal| !refusal.quiet) {
            written.note_refusal(&entry);
        }
        // A refusal is written even if the spool is full, because it has happened either way.
        let result = match has_room || entry.refusal.is_some() {
            true => written.record(entry),
            false => Err(io::Error::other("its spool was full")),
        };
        result.inspect_err(|error| written.fail(error, 1))
    }

    /// Waits while the spool is full. Returns false if the wait was interrupted.
    pub fn wait_for_room(&self) -> bool {
        let has_room: bool = self.spool.as_ref().is_none_or(|spool| spool.wait_for_room(|why| self.tell_pause(&why)));
        self.is_paused.fetch_and(!has_room, Ordering::Relaxed);
        has_room
    }

    /// Records something that has happened already, so it never waits for the spool.
    pub fn record_without_waiting(&self, entry: Entry) {
        let mut written = self.written.lock();
        if entry.refusal.as_ref().is_some_and(|refusal| !refusal.quiet) {
            written.note_refusal(&entry);
        }
        written.record(entry).inspect_err(|error| written.fail(error, 1)).log_error();
    }

    /// Records that a process ended with `status` after the refusal `cause`, which the summary then shows first.
    pub fn record_failure(&self, cause: Entry, status: i32) {
        let mut written = self.written.lock();
        if let Some(index) = written.refusals.iter().position(|(known, _)| known.is_like(&cause)) {
            written.causes.retain(|known| *known != index);
            written.causes.insert(0, index);
        }
        let failure: Entry = Entry {
            pid: cause.pid,
            exe: cause.exe.clone(),
            action: FAILURE.into(),
            call: "exit".into(),
            target: format!("exit status {status} after a refusal"),
            // Without the pid, repeats look alike and are counted.
            details: Some(json!({"status": status, "after": Entry { pid: 0, ..cause }})),
            ..Entry::default()
        };
        written.record(failure).inspect_err(|error| written.fail(error, 1)).log_error();
    }

    fn tell_pause(&self, why: &str) {
        if self.is_paused.swap(true, Ordering::Relaxed) {
            return;
        }
        self.written.lock().append(&note("pause", why.to_owned(), None), None, None).log_error();
        // A terminal in raw mode belongs to a full-screen program, whose display our message would corrupt.
        if !tcgetattr(io::stderr()).is_ok_and(|terminal| !terminal.local_flags.contains(LocalFlags::ICANON)) {
            text::say(&format!("the session is paused, since its spool is full and {why}"));
        }
    }

    /// Makes waits for a full spool fail for a short time, so that a signal can end a paused session.
    pub fn interrupt(&self) {
        self.spool.iter().for_each(|spool| spool.interrupt());
    }

    /// Counts allowed reads.
    pub fn count_reads(&self, count: u64) {
        self.reads.fetch_add(count, Ordering::Relaxed);
    }

    /// Whether each allowed read gets an event too.
    pub fn logs_reads(&self) -> bool {
        self.logs_reads
    }

    /// Where the trail goes, for the start record.
    pub fn destination(&self) -> &Value {
        &self.destination
    }

    /// Writes the counts and the end record, and waits for the collector. Nothing is recorded afterwards. Returns a
    /// description of the problem if the collector did not receive everything.
    pub fn finish(&self, last: Entry) -> Option<String> {
        let mut written = self.written.lock();
        written.flush();
        let mut details: Value = last.details.clone().filter(Value::is_object).unwrap_or_else(|| json!({}));
        details["reads"] = self.reads.load(Ordering::Relaxed).into();
        details["unrecorded"] = written.unrecorded.into();
        if let Err(error) = written.append(&Entry { action: END.into(), details: Some(details), ..last }, None, None) {
            written.fail(&error, 1);
        }
        written.has_ended = true;
        drop(written);
        self.spool.as_ref()?.close()
    }

    /// Returns each distinct refusal that is not quiet, with its count. Those after which a process failed come first.
    pub fn refusals(&self) -> Vec<(Entry, usize)> {
        let written = self.written.lock();
        let others = (0..written.refusals.len()).filter(|index| !written.causes.contains(index));
        written.causes.iter().copied().chain(others).map(|index| written.refusals[index].clone()).collect()
    }

    /// The same refusals, in the order in which they first happened.
    pub fn refusals_by_time(&self) -> Vec<(Entry, usize)> {
        self.written.lock().refusals.clone()
    }

    /// Whether a push to a remote was allowed.
    pub fn has_pushed(&self) -> bool {
        self.written.lock().has_pushed
    }

    /// Why an event could not be written, if that ever happened.
    pub fn failure(&self) -> Option<String> {
        self.written.lock().failure.clone()
    }
}

/// Writes the counts periodically, so that a killed session loses only the most recent ones.
fn write_counts(written: &Weak<Mutex<Written>>, reads: &AtomicU64) {
    let mut told: u64 = 0;
    for tick in 1_u64.. {
        thread::sleep(TICK);
        let Some(written) = written.upgrade() else { return };
        let (mut written, reads) = (written.lock(), reads.load(Ordering::Relaxed));
        written.flush();
        if tick % TICKS_FOR_READS == 0 && reads > told && written.size < written.max_size {
            let target: String = format!("{} so far", text::count(reads as usize, "allowed read"));
            written.append(&note("reads", target, Some(json!({"reads": reads}))), None, None).log_error();
            told = reads;
        }
    }
}

impl Written {
    fn record(&mut self, entry: Entry) -> io::Result<()> {
        // A full trail refuses new events. If it dropped old records instead, a session could erase them with a flood.
        if self.size >= self.max_size {
            let cap = ByteSize(self.max_size);
            return Err(io::Error::other(format!("it has reached `audit.max_session_size`, which is {cap}")));
        }
        self.has_pushed |= entry.action == "push" && entry.refusal.is_none();
        if !self.is_failing && self.repeats.absorbs(&entry) {
            return Ok(());
        }
        let lineage: Option<(i32, i32)> = self.lineage.of(&entry);
        self.append(&entry, lineage, None)?;
        let evicted: Vec<Folded> = self.repeats.note(entry);
        self.append_counts(evicted);
        Ok(())
    }

    fn flush(&mut self) {
        let counts: Vec<Folded> = self.repeats.flush();
        self.append_counts(counts);
    }

    fn append_counts(&mut self, counts: Vec<Folded>) {
        for (entry, count) in counts {
            if let Err(error) = self.append(&entry, None, Some(count)) {
                self.fail(&error, count);
            }
        }
    }

    fn fail(&mut self, error: &io::Error, events: u64) {
        (self.failure, self.unrecorded) = (Some(error.to_string()), self.unrecorded + events);
    }

    fn append(&mut self, entry: &Entry, lineage: Option<(i32, i32)>, repeats: Option<u64>) -> io::Result<()> {
        let (ppid, origin) = lineage.unzip();
        let time: String = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let (session, entry) = (Cow::Borrowed(self.session.as_str()), Cow::Borrowed(entry));
        let event = Event {
            v: VERSION,
            seq: 0,
            time,
            session,
            entry,
            ppid,
            origin,
            repeats,
            prev: None,
            hash: None,
            uid: None,
        };
        let (line, head) = self.head.seal(event)?;
        if line.len() > MAX_RECORD || self.has_ended {
            return Err(io::Error::other(format!("an event came after the end, or had over {MAX_RECORD} bytes")));
        }
        let result = self.writer.append(self.head.next, &line);
        self.is_failing = result.is_err();
        result?;
        (self.head, self.size) = (head, self.size + line.len() as u64);
        self.spool.iter().for_each(|spool| spool.grow_to(self.size));
        Ok(())
    }

    fn note_refusal(&mut self, entry: &Entry) {
        // A flood under one rule must not hide the first refusal under another.
        let has_room =
            self.refusals.len() < MAX_REFUSALS || !self.refusals.iter().any(|(known, _)| known.rule == entry.rule);
        match self.refusals.iter_mut().find(|(known, _)| known.is_like(entry)) {
            Some((known, count)) => {
                // `execvp` goes on to each further directory of the `PATH`, which is still one command.
                let is_same_search: bool = entry.action == "exec" && known.pid == entry.pid;
                *count += usize::from(!is_same_search);
                known.pid = entry.pid;
            }
            None if has_room => self.refusals.push((entry.clone(), 1)),
            None => {}
        }
    }
}
