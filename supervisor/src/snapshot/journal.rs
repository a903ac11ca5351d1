//! The files of one session's snapshots.

use std::cell::OnceCell;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Kind;
use super::archive::Archive;
use super::tree::Print;
use crate::files;
use crate::sys::fs::Stat;
use crate::{paths, text};

pub const VERSION: u32 = 1;
pub const SAVED: &str = "saved.jsonl";
pub const CHECKPOINTS: &str = "checkpoints.jsonl";
pub const PACK: &str = "pack";
const LEFT: &str = "left.jsonl";

/// Where the bytes of a file were first put.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub store: String,
    pub offset: u64,
    pub size: u64,
}

/// What was at a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Image {
    Absent {
        /// What the session put below it was not recorded.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        rebuildable: bool,
    },
    File {
        mode: u32,
        content: Content,
        /// Only for a file with several names.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        inode: Option<u64>,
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
    /// What cannot be made again: a socket, a device, or a file that an undo was told not to save.
    Other,
    /// A version that was not kept. Never a path's first.
    Skipped,
}

impl Image {
    pub fn of_file(stat: &Stat, content: Content) -> Self {
        Self::File { mode: stat.permissions(), content, inode: (stat.links > 1).then_some(stat.id.inode) }
    }

    /// For anything but a regular file.
    pub fn of_special(stat: &Stat, target: impl FnOnce() -> nix::Result<OsString>) -> nix::Result<Self> {
        Ok(match stat.kind() {
            libc::S_IFDIR => Self::Folder { mode: stat.permissions() },
            libc::S_IFLNK => Self::Symlink { target: target()?.into() },
            libc::S_IFIFO => Self::Fifo { mode: stat.permissions() },
            _ => Self::Other,
        })
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent { .. })
    }
}

/// A path just before its first change in a checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct Version {
    pub checkpoint: u32,
    /// Microseconds since the epoch.
    pub time: u64,
    pub state: Image,
}

/// How the session left a path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Left {
    pub state: Print,
    /// None if it is as it was, or is not the session's.
    pub change: Option<Kind>,
    /// A program outside put this file there while the session ran.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
    /// Kept for `diff`, where there was room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub number: u32,
    pub time: String,
    pub command: String,
}

#[derive(Serialize, Deserialize)]
struct AtPath<T> {
    #[serde(with = "paths::json")]
    path: PathBuf,
    entry: T,
}

/// Each line has the version of the format.
pub fn line<T: Serialize>(record: &T) -> io::Result<Vec<u8>> {
    let mut line = format!("{{\"v\":{VERSION},").into_bytes();
    line.extend(&serde_json::to_vec(record)?[1..]);
    line.push(b'\n');
    Ok(line)
}

pub fn line_at<T: Serialize>(path: &Path, entry: T) -> io::Result<Vec<u8>> {
    line(&AtPath { path: path.to_owned(), entry })
}

pub struct Journal {
    pub folder: PathBuf,
    /// Sorted so that a folder comes just before what it holds. No list is empty.
    pub saved: Vec<(PathBuf, Vec<Version>)>,
    pack: Option<File>,
    archive: OnceCell<Archive>,
}

impl Journal {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        Self::read_some(folder, |_, _| true)
    }

    /// Each path's first version, and those later ones that are `wanted` after the ones taken so far.
    pub fn read_some(folder: &Path, wanted: impl Fn(&[Version], &Version) -> bool) -> anyhow::Result<Self> {
        let mut by_path: HashMap<OsString, Vec<Version>> = HashMap::new();
        each_line(&folder.join(SAVED), |AtPath { path, entry }| match by_path.entry(path.into()) {
            Entry::Vacant(free) => _ = free.insert(vec![entry]),
            Entry::Occupied(taken) if wanted(taken.get(), &entry) => taken.into_mut().push(entry),
            Entry::Occupied(_) => {}
        })?;
        let mut saved: Vec<(PathBuf, Vec<Version>)> =
            by_path.into_iter().map(|(path, versions)| (path.into(), versions)).collect();
        saved.sort_unstable_by(|(a, _), (b, _)| paths::order(a, b));
        Ok(Self {
            folder: folder.to_owned(),
            saved,
            pack: File::open(folder.join(PACK)).ok(),
            archive: OnceCell::new(),
        })
    }

    pub fn versions(&self, path: &Path) -> Option<&[Version]> {
        self.saved.binary_search_by(|(known, _)| paths::order(known, path)).ok().map(|index| &self.saved[index].1[..])
    }

    pub fn checkpoints(&self) -> anyhow::Result<Vec<Checkpoint>> {
        Ok(read_lines(&self.folder.join(CHECKPOINTS))?.unwrap_or_default())
    }

    /// In the order of `saved`. `None` if the session runs, or was killed before it could tell.
    pub fn left(&self) -> anyhow::Result<Option<Vec<Left>>> {
        let Some(lines) = read_lines::<AtPath<Left>>(&self.folder.join(LEFT))? else { return Ok(None) };
        let is_whole =
            lines.iter().map(|line| paths::bytes(&line.path)).eq(self.saved.iter().map(|(path, _)| paths::bytes(path)));
        ensure!(is_whole, "the records in {} do not agree", text::path(&self.folder));
        Ok(Some(lines.into_iter().map(|line| line.entry).collect()))
    }

    /// All of it or none: a part would pass for the whole.
    pub fn write_left(&self, left: &[Left]) -> io::Result<()> {
        let draft = self.folder.join("left.part");
        let mut writer = BufWriter::new(files::private_file(&draft)?);
        for ((path, _), left) in self.saved.iter().zip(left) {
            writer.write_all(&line_at(path, left)?)?;
        }
        writer.flush()?;
        std::fs::rename(draft, self.folder.join(LEFT))
    }

    /// Every content that a record names, with its path and its checkpoint. What the session left has none.
    pub fn contents<'a>(&'a self, left: &'a [Left]) -> Vec<(Option<u32>, &'a Path, u32, &'a Content)> {
        let before = self.saved.iter().flat_map(|(path, versions)| {
            versions.iter().filter_map(move |version| match &version.state {
                Image::File { mode, content, .. } => Some((Some(version.checkpoint), path.as_path(), *mode, content)),
                _ => None,
            })
        });
        let after = self.saved.iter().zip(left).filter_map(|((path, _), left)| match left.state {
            Print::File { mode, .. } => Some((None, path.as_path(), mode, left.content.as_ref()?)),
            _ => None,
        });
        before.chain(after).collect()
    }

    /// Writes the bytes to `out`, in constant memory, from where they were first put or from the git repository.
    pub fn copy(&self, content: &Content, out: &mut impl Write) -> io::Result<()> {
        let incomplete = || io::Error::other("its saved content is incomplete");
        if let Some(pack) = self.pack.as_ref().filter(|_| content.store == PACK && content.size <= super::INLINE_SIZE) {
            let mut bytes = vec![0; content.size as usize];
            pack.read_exact_at(&mut bytes, content.offset).map_err(|_| incomplete())?;
            return out.write_all(&bytes);
        }
        let copied = match File::open(self.folder.join(&content.store)) {
            Ok(mut file) => {
                file.seek(SeekFrom::Start(content.offset)).and_then(|_| io::copy(&mut file.take(content.size), out))?
            }
            Err(_) => match self.archive.get() {
                Some(archive) => archive.copy(content, out)?,
                None => Archive::open(&self.folder)
                    .and_then(|opened| self.archive.get_or_init(|| opened).copy(content, out))?,
            },
        };
        if copied == content.size { Ok(()) } else { Err(incomplete()) }
    }

    pub fn bytes(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(content, &mut bytes).map(|()| bytes)
    }
}

fn read_lines<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<Vec<T>>> {
    let mut records: Vec<T> = Vec::new();
    Ok(each_line(path, |record| records.push(record))?.then_some(records))
}

/// Returns whether there is such a file.
fn each_line<T: DeserializeOwned>(path: &Path, mut take: impl FnMut(T)) -> anyhow::Result<bool> {
    let mut reader = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        other => BufReader::new(other.with_context(|| format!("cannot read {}", text::path(path)))?),
    };
    let (mut bytes, ours) = (Vec::new(), format!("{{\"v\":{VERSION},"));
    for number in 1.. {
        bytes.clear();
        reader.read_until(b'\n', &mut bytes)?;
        // The change that a torn line was written for never happened.
        if !bytes.ends_with(b"\n") {
            break;
        }
        let place = || format!("{}:{number}", text::path(path));
        ensure!(
            bytes.starts_with(ours.as_bytes()),
            "{}: the record is damaged, or a newer supervise wrote it",
            place()
        );
        take(serde_json::from_slice(&bytes).with_context(|| format!("{}: the record is damaged", place()))?);
    }
    Ok(true)
}
