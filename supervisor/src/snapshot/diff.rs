//! A session's changes as a git diff, made in memory.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use git2::{Diff, DiffOptions, Index, ObjectType, Odb, Repository};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, readlinkat};

use super::Kind;
use super::archive::{file_mode, index_entry};
use super::journal::{Image, Journal, Left};
use super::plan::Selection;
use super::tree::{HASHED_SIZE, Print, Tree};
use crate::progress::Progress;
use crate::sys::fs::{handle_path, open_exact, stat};
use crate::{files, paths};

const SYMLINK: u32 = 0o120000;
pub const MAX_SHOWN: u64 = HASHED_SIZE;

/// A git mode and the bytes.
pub type Blob = (u32, Vec<u8>);
/// `Err` says why it cannot be shown.
type Side = Result<Option<Blob>, &'static str>;

/// A path, and its two sides or why they cannot be shown.
pub type Compared = (PathBuf, Result<[Option<Blob>; 2], &'static str>);

/// With no mode, it is a symlink.
pub fn blob_of(mode: Option<u32>, bytes: Vec<u8>) -> Blob {
    (mode.map_or(SYMLINK, file_mode), bytes)
}

fn before(image: &Image, journal: &Journal) -> anyhow::Result<Side> {
    Ok(match image {
        Image::File { content, .. } if content.size > HASHED_SIZE => Err("it is larger than 16 MiB"),
        Image::File { mode, content, .. } => Ok(Some((file_mode(*mode), journal.bytes(content)?))),
        Image::Symlink { target } => Ok(Some((SYMLINK, paths::bytes(target).to_vec()))),
        _ => Ok(None),
    })
}

/// As the session left it, or as it is now if the session has not ended.
fn after(path: &Path, left: Option<&Left>, journal: &Journal, tree: &mut Tree) -> anyhow::Result<Side> {
    let (print, bytes) = match left {
        Some(Left { state, content: Some(content), .. }) => (state.clone(), Some(journal.bytes(content)?)),
        Some(Left { state, .. }) if !matches!(state, Print::File { .. }) => (state.clone(), None),
        _ => match tree.look(path)? {
            look if left.is_some_and(|left| left.state != look.print) => {
                return Ok(Err("its new content was not kept, and has changed since"));
            }
            look => (look.print, look.bytes),
        },
    };
    Ok(match print {
        Print::File { mode, .. } => {
            bytes.map(|bytes| Some((file_mode(mode), bytes))).ok_or("it is larger than 16 MiB, or cannot be read")
        }
        Print::Symlink { target } => Ok(Some((SYMLINK, paths::bytes(&target).to_vec()))),
        _ => Ok(None),
    })
}

/// The selected changes of a session.
pub fn compare(
    journal: &Journal,
    selection: &Selection,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Compared>>> {
    let (left, mut tree, mut progress) = (journal.left()?, Tree::default(), Progress::on_terminal());
    Ok(journal.saved.iter().enumerate().filter_map(move |(number, (path, versions))| {
        progress.show("comparing", number, journal.saved.len());
        let left = left.as_ref().map(|left| &left[number]);
        let (image, _) =
            selection.image(versions).filter(|_| selection.has(path) && super::git_folder_of(path).is_none())?;
        if left.is_some_and(|left| left.change.is_none() && (left.foreign || *image == versions[0].state)) {
            return None;
        }
        let sides = before(image, journal).and_then(|old| Ok((old, after(path, left, journal, &mut tree)?)));
        Some(sides.map(|(old, new)| (path.clone(), old.and_then(|old| Ok([old, new?])))))
    }))
}

/// Calls `show` with the diff. Returns the changed files that are not in it, and why.
pub fn with_diff(
    changes: impl Iterator<Item = anyhow::Result<Compared>>,
    workspace: &Path,
    binary: bool,
    show: impl FnOnce(&Diff<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<(PathBuf, &'static str)>> {
    let odb = Odb::new()?;
    let _memory = odb.add_new_mempack_backend(1)?;
    let git = Repository::from_odb(Odb::new()?)?;
    git.set_odb(&odb)?;
    let (mut indexes, mut omitted) = ([Index::new()?, Index::new()?], Vec::new());
    for change in changes {
        let (path, sides) = change?;
        let sides = match (sides, paths::below(&path, workspace)) {
            (Ok([None, None]), _) => continue,
            (_, None) => Err("it lies outside the workspace"),
            (sides, Some(name)) => sides.map(|sides| (name, sides)),
        };
        let mut add = |(name, sides): (&[u8], [Option<Blob>; 2])| {
            let mut present = indexes.iter_mut().zip(sides).filter_map(|(index, side)| Some((index, side?)));
            present.try_for_each(|(index, (mode, bytes))| {
                index.add(&index_entry(name.to_vec(), mode, odb.write(ObjectType::Blob, &bytes)?))
            })
        };
        if let Err(why) = sides.and_then(|sides| add(sides).map_err(|_| "git cannot hold its name")) {
            omitted.push((path.clone(), why));
        }
    }
    let [old, new] = indexes.map(|mut index| index.write_tree_to(&git).and_then(|id| git.find_tree(id)));
    let mut options = DiffOptions::new();
    let mut diff = git.diff_tree_to_tree(
        Some(&old?),
        Some(&new?),
        Some(options.show_binary(binary).old_prefix("a").new_prefix("b")),
    )?;
    if !binary {
        diff.find_similar(Some(git2::DiffFindOptions::new().renames(true).exact_match_only(true)))?;
    }
    show(&diff)?;
    Ok(omitted)
}

/// Compares one file at a time, while the session may still run. Unlike [`Tree`], it changes no mode to get at one.
pub struct Onlooker<'j> {
    journal: &'j Journal,
    left: Option<Vec<Left>>,
    /// A larger file is not read.
    limit: u64,
}

const TOO_LARGE: &str = "it is too large";

impl<'j> Onlooker<'j> {
    pub fn new(journal: &'j Journal, limit: u64) -> anyhow::Result<Self> {
        Ok(Self { journal, left: journal.left()?, limit })
    }

    /// The changed files and symlinks outside `.git`.
    pub fn changes(&self) -> impl Iterator<Item = (&'j Path, Kind)> {
        let saved = self.journal.saved.iter().enumerate().filter(|(_, (path, _))| super::git_folder_of(path).is_none());
        saved.filter_map(|(index, (path, _))| Some((path.as_path(), self.kind(index)?)))
    }

    fn kind(&self, index: usize) -> Option<Kind> {
        let (path, versions) = &self.journal.saved[index];
        let was_there: bool = matches!(versions[0].state, Image::File { .. } | Image::Symlink { .. });
        if let Some(left) = self.left.as_ref().map(|left| &left[index]) {
            return left
                .change
                .filter(|_| was_there || matches!(left.state, Print::File { .. } | Print::Symlink { .. }));
        }
        // A new file need not be read to know that it is new.
        match (was_there, present(path, if was_there { self.limit } else { 0 })) {
            (_, Ok(None)) => was_there.then_some(Kind::Deleted),
            (false, _) => Some(Kind::Created),
            (true, now) if now.is_ok() && self.old(index).is_ok_and(|old| old == now) => None,
            (true, _) => Some(Kind::Modified),
        }
    }

    fn old(&self, index: usize) -> anyhow::Result<Side> {
        match &self.journal.saved[index].1[0].state {
            Image::File { content, .. } if content.size > self.limit => Ok(Err(TOO_LARGE)),
            image => before(image, self.journal),
        }
    }

    fn new_side(&self, index: usize) -> anyhow::Result<Side> {
        let (path, left) = (&self.journal.saved[index].0, self.left.as_ref().map(|left| &left[index]));
        match left {
            None => return Ok(present(path, self.limit)),
            Some(Left { content: Some(content), .. }) if content.size > self.limit => return Ok(Err(TOO_LARGE)),
            Some(Left { state: Print::File { .. }, content: None, .. }) => {
                if let Err(why) = present(path, self.limit) {
                    return Ok(Err(why));
                }
            }
            Some(_) => {}
        }
        after(path, left, self.journal, &mut Tree::default())
    }

    /// The file before and after, or why it cannot be shown.
    pub fn sides(&self, index: usize) -> anyhow::Result<Result<[Option<Blob>; 2], &'static str>> {
        let (old, new): (Side, Side) = (self.old(index)?, self.new_side(index)?);
        Ok(old.and_then(|old| Ok([old, new?])))
    }
}

/// What is at `path` now. No symlink is followed, since the session may have made it.
fn present(path: &Path, limit: u64) -> Side {
    const UNREADABLE: &str = "it cannot be read";
    let handle = match open_exact(AT_FDCWD, path, OFlag::O_PATH | OFlag::O_NOFOLLOW) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => return Ok(None),
        other => other.map_err(|_| UNREADABLE)?,
    };
    let found = stat(&handle).map_err(|_| UNREADABLE)?;
    match found.kind() {
        libc::S_IFREG if found.size > limit => Err(TOO_LARGE),
        libc::S_IFREG => {
            let read = std::fs::File::open(handle_path(&handle)).and_then(|file| files::read_limited(&file, limit));
            let why =
                |error: std::io::Error| if error.kind() == ErrorKind::FileTooLarge { TOO_LARGE } else { UNREADABLE };
            Ok(Some((file_mode(found.permissions()), read.map_err(why)?)))
        }
        libc::S_IFLNK => Ok(Some((SYMLINK, readlinkat(&handle, "").map_err(|_| UNREADABLE)?.into_encoded_bytes()))),
        _ => Ok(None),
    }
}
