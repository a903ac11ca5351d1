//! The files of one session's snapshots. `docs/undo.md` describes the format.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tree::Print;
use crate::sys::fs::Stat;
use crate::{paths, state, text};

const VERSION: u32 = 1;
pub const SAVED: &str = "saved.jsonl";
pub const PACK: &str = "pack";
const LEFT: &str = "left.jsonl";

/// What was at a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Image {
    Absent {
        /// What the session put below it was not recorded.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        rebuildable: bool,
    },
    File {
        mode: u32,
        /// The file in the session's folder that holds the content.
        store: String,
        offset: u64,
        size: u64,
    },
    Folder {
        mode: u32,
    },
    Symlink {
        #[serde(with = "paths::json")]
        target: PathBuf,
    },
    Fifo {
        mode: u32,
    },
    /// A socket or a device, which cannot be made again.
    Other,
}

impl Image {
    /// For anything but a regular file.
    pub fn of_special(stat: &Stat, target: impl FnOnce() -> nix::Result<OsString>) -> nix::Result<Self> {
        Ok(match stat.kind() {
            libc::S_IFDIR => Self::Folder { mode: stat.permissions() },
            libc::S_IFLNK => Self::Symlink { target: target()?.into() },
            libc::S_IFIFO => Self::Fifo { mode: stat.permissions() },
            _ => Self::Other,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    v: u32,
    #[serde(with = "paths::json")]
    path: PathBuf,
    state: T,
}

pub fn line<T: Serialize>(path: PathBuf, state: T) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Line { v: VERSION, path, state })?;
    line.push(b'\n');
    Ok(line)
}

pub struct Journal {
    folder: PathBuf,
    /// Sorted so that a folder comes just before what it holds.
    pub saved: BTreeMap<PathBuf, Image>,
}

impl Journal {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        Ok(Self { folder: folder.to_owned(), saved: read_lines(&folder.join(SAVED))?.unwrap_or_default() })
    }

    /// `None` if the session was killed before it could tell.
    pub fn left(&self) -> anyhow::Result<Option<BTreeMap<PathBuf, Print>>> {
        read_lines(&self.folder.join(LEFT))
    }

    /// For a session that left everything as it was.
    pub fn discard(&self) -> io::Result<()> {
        let stores = self.saved.values().filter_map(|image| match image {
            Image::File { store, .. } if store != PACK => Some(store.as_str()),
            _ => None,
        });
        [SAVED, PACK].into_iter().chain(stores).try_for_each(|name| std::fs::remove_file(self.folder.join(name)))
    }

    pub fn content(&self, store: &str, offset: u64, size: u64) -> io::Result<io::Take<File>> {
        let mut file = File::open(self.folder.join(store))?;
        if file.metadata()?.len() < offset + size {
            return Err(io::Error::other("its saved content is incomplete"));
        }
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }
}

fn read_lines<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<BTreeMap<PathBuf, T>>> {
    let mut reader = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => BufReader::new(other.with_context(|| format!("cannot read {}", text::path(path)))?),
    };
    let (mut states, mut bytes) = (BTreeMap::new(), Vec::new());
    for number in 1.. {
        bytes.clear();
        reader.read_until(b'\n', &mut bytes)?;
        // The change that a torn line was written for never happened.
        if !bytes.ends_with(b"\n") {
            break;
        }
        let line: Line<T> = serde_json::from_slice(&bytes)
            .with_context(|| format!("{}:{number}: the record is damaged", text::path(path)))?;
        ensure!(line.v <= VERSION, "a newer supervise wrote {}", text::path(path));
        states.entry(line.path).or_insert(line.state);
    }
    Ok(Some(states))
}

/// All of it or none: a part would pass for the whole.
pub fn write_left(folder: &Path, left: Vec<(&Path, Print)>) -> io::Result<()> {
    let draft = folder.join("left.part");
    let mut writer = BufWriter::new(state::private_file(&draft)?);
    for (path, print) in left {
        writer.write_all(&line(path.to_owned(), print)?)?;
    }
    writer.flush()?;
    std::fs::rename(draft, folder.join(LEFT))
}
