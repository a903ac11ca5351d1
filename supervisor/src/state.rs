//! Where supervise keeps things, and the folder that each session has there.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{files, paths, text};

const VERSION: u32 = 1;
const RECORD: &str = "session.json";
/// An empty file, whose time is that of the session's end. A killed session has none.
const ENDED: &str = "ended";

/// All real paths.
#[derive(Clone, Debug)]
pub struct Places {
    pub home: PathBuf,
    pub machine: PathBuf,
    pub config: PathBuf,
    pub state: PathBuf,
}

impl Places {
    pub fn find() -> anyhow::Result<Self> {
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        let home = files::real(&home.context("cannot find the home folder; set HOME to an absolute path")?);
        let ours = |variable: &str, default: &str| {
            let set = std::env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
            files::real(&set.unwrap_or_else(|| home.join(default)).join("supervise"))
        };
        Ok(Self {
            machine: files::real(Path::new("/etc/supervise")),
            config: ours("XDG_CONFIG_HOME", ".config"),
            state: ours("XDG_STATE_HOME", ".local/state"),
            home,
        })
    }

    fn sessions(&self) -> PathBuf {
        self.state.join("sessions")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    pub id: String,
    pub started: String,
    #[serde(with = "paths::json")]
    pub workspace: PathBuf,
    pub command: String,
    /// The session that this one undid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoes: Option<String>,
    /// Its private temp folder, so that it can be removed after a kill.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub temp: Option<PathBuf>,
}

impl Record {
    pub fn new(workspace: &Path, command: String) -> Self {
        let started = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let digits: String = started.chars().filter(char::is_ascii_digit).collect();
        let id = format!("{}-{}-{:06x}", &digits[..8], &digits[8..14], fastrand::u32(..1 << 24));
        Self { v: VERSION, id, started, workspace: workspace.to_owned(), command, undoes: None, temp: None }
    }
}

pub fn looks_like_id(word: &str) -> bool {
    word.split('-').map(str::len).eq([8, 6, 6]) && word.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

pub struct SessionFolder {
    pub path: PathBuf,
    pub record: Record,
    /// The record's file, locked for as long as the session lives.
    lock: Option<File>,
}

impl SessionFolder {
    pub fn create(places: &Places, record: Record) -> anyhow::Result<Self> {
        let path = places.sessions().join(&record.id);
        let write = || -> io::Result<File> {
            files::private_folder(&path)?;
            let file = files::private_file(&path.join(RECORD))?;
            file.lock()?;
            io::Write::write_all(&mut &file, &serde_json::to_vec(&record)?)?;
            Ok(file)
        };
        let file = write().with_context(|| {
            format!("cannot write to {}; set XDG_STATE_HOME to a writable folder", text::path(&places.state))
        })?;
        Ok(Self { path, record, lock: Some(file) })
    }

    fn open(path: PathBuf) -> anyhow::Result<Self> {
        let read = || -> anyhow::Result<Record> {
            let record: Record = serde_json::from_slice(&fs::read(path.join(RECORD))?)?;
            ensure!(record.v <= VERSION, "a newer supervise wrote it");
            Ok(record)
        };
        let record = read().with_context(|| format!("cannot read the session in {}", text::path(&path)))?;
        Ok(Self { path, record, lock: None })
    }

    /// The newest first.
    pub fn everywhere(places: &Places) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(places.sessions()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other?,
        };
        let mut found: Vec<Self> = entries.filter_map(|entry| Self::open(entry.ok()?.path()).ok()).collect();
        found.sort_unstable_by(|a, b| b.record.started.cmp(&a.record.started));
        Ok(found)
    }

    pub fn all(places: &Places, workspace: &Path) -> anyhow::Result<Vec<Self>> {
        let mut found =
            Self::everywhere(places).with_context(|| format!("cannot read {}", text::path(&places.sessions())))?;
        found.retain(|session| session.record.workspace == workspace);
        Ok(found)
    }

    pub fn named(places: &Places, id: &str) -> anyhow::Result<Self> {
        let path = places.sessions().join(id);
        if id.is_empty() || id.contains(['/', '.']) || !path.is_dir() {
            bail!("there is no session {}; `supervise sessions` lists them", text::word(id.as_bytes()));
        }
        Self::open(path)
    }

    pub fn snapshots(&self) -> PathBuf {
        self.path.join("snapshots")
    }

    /// Takes the session for ourselves. False while it, or an undo of it, still runs.
    pub fn try_claim(&mut self) -> io::Result<bool> {
        self.release();
        self.lock = files::try_lock(File::open(self.path.join(RECORD))?)?;
        Ok(self.lock.is_some())
    }

    /// The same, with a little patience.
    pub fn claim(&mut self) -> io::Result<bool> {
        self.release();
        self.lock = files::lock_soon(|| File::open(self.path.join(RECORD)))?;
        Ok(self.lock.is_some())
    }

    pub fn release(&mut self) {
        self.lock = None;
    }

    pub fn is_running(&self) -> bool {
        files::is_locked(&self.path.join(RECORD))
    }

    pub fn mark_ended(&self) -> io::Result<()> {
        files::private_file(&self.path.join(ENDED))?.set_modified(SystemTime::now())
    }

    pub fn ended(&self) -> Option<SystemTime> {
        self.path.join(ENDED).metadata().and_then(|mark| mark.modified()).ok()
    }

    pub fn has_ended(&self) -> bool {
        self.path.join(ENDED).exists()
    }

    /// From its start to its end, or to the last that was heard of it.
    fn lifetime(&self) -> (SystemTime, SystemTime) {
        let started = humantime::parse_rfc3339(&self.record.started).unwrap_or(SystemTime::UNIX_EPOCH);
        let last_heard = || crate::audit::last_written(&self.path);
        let unmarked = || (self.lock.is_none() && self.is_running()).then(SystemTime::now).or_else(last_heard);
        (started, self.ended().or_else(unmarked).unwrap_or(started))
    }

    pub fn age(&self) -> Duration {
        self.lifetime().1.elapsed().unwrap_or_default()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.lifetime(), other.lifetime());
        own.0 < other.1 && other.0 < own.1
    }
}
