//! Puts back what a session changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::fcntl::{OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, mkfifoat, symlinkat, unlinkat};

use super::journal::{Image, Journal};
use super::tree::{Print, Tree};
use super::{Recorder, git_folder_of};
use crate::sys::fs::{open_exact, open_own, set_mode};
use crate::{files, paths, text};

pub struct Plan {
    journal: Journal,
    /// Each path to put back, sorted, and whether that means removing it.
    pub steps: Vec<(PathBuf, bool)>,
    /// Paths that were changed after the session, and stay as they are.
    pub kept: Vec<PathBuf>,
    /// The session was killed, so later changes cannot be told from its own.
    pub unfinished: bool,
}

impl Plan {
    pub fn new(session: &Path, force: bool) -> anyhow::Result<Self> {
        let journal = Journal::read(session)?;
        let left = journal.left()?;
        let (mut tree, mut steps, mut kept) = (Tree::default(), Vec::new(), BTreeSet::new());
        for (path, image) in &journal.saved {
            if left.as_ref().is_some_and(|left| left.get(path) == Some(&Print::Untouched)) {
                continue;
            }
            let print = tree.print(path)?;
            if *image == Image::Other
                || is_new_git_object(path, &journal.saved)
                || tree.is_as_saved(path, &print, image, &journal)?
            {
                continue;
            }
            if force || left.as_ref().is_none_or(|left| left.get(path) == Some(&print)) {
                steps.push((path.clone(), matches!(image, Image::Absent { .. })));
            } else {
                // Half of a git folder from before and half from after would be a corrupt repository.
                kept.insert(git_folder_of(path).unwrap_or(path).to_owned());
            }
        }
        steps.retain(|(path, _)| !git_folder_of(path).is_some_and(|folder| kept.contains(folder)));
        let unfinished = left.is_none() && !journal.saved.is_empty();
        Ok(Self { journal, steps, kept: kept.into_iter().collect(), unfinished })
    }

    /// Saves the present state in `recorder`, and then restores. Returns what could not be put back, and why.
    pub fn carry_out(&self, recorder: &mut Recorder) -> anyhow::Result<BTreeMap<&Path, io::Error>> {
        let mut tree = Tree::default();
        for (path, _) in &self.steps {
            save(&mut tree, recorder, path)
                .with_context(|| format!("nothing was undone: cannot save {} first", text::path(path)))?;
        }
        let steps = || self.steps.iter().map(|(path, _)| (path.as_path(), &self.journal.saved[path]));
        let mut failed = BTreeMap::new();
        for (path, image) in steps().rev() {
            failed.extend(clear(&mut tree, path, image).err().map(|error| (path, error)));
        }
        for (path, image) in steps() {
            if !failed.contains_key(path) {
                failed.extend(self.restore(&mut tree, path, image).err().map(|error| (path, error)));
            }
            tree.find(path)?.iter().for_each(|(_, stat)| recorder.touch(stat.id));
        }
        Ok(failed)
    }

    fn restore(&self, tree: &mut Tree, path: &Path, image: &Image) -> io::Result<()> {
        if matches!(image, Image::Absent { .. } | Image::Other) {
            return Ok(());
        }
        let (folder, name) = parent(tree, path)?;
        if let Image::Folder { mode } = image {
            if tree.find(path)?.is_none() {
                mkdirat(&folder, name, Mode::S_IRWXU)?;
            }
            tree.leave_with(path, *mode);
            return Ok(());
        }
        // Made beside it and renamed, so that the path is never half restored and a hard link is not written through.
        let draft = format!(".supervise-undo-{:08x}", fastrand::u32(..));
        let make = || -> io::Result<()> {
            match image {
                Image::File { mode, store, offset, size } => {
                    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
                    let mut file = File::from(openat(&folder, draft.as_str(), flags, Mode::S_IRUSR)?);
                    io::copy(&mut self.journal.content(store, *offset, *size)?, &mut file)?;
                    nix::sys::stat::fchmod(&file, Mode::from_bits_retain(*mode))?;
                }
                Image::Symlink { target } => symlinkat(target, &folder, draft.as_str())?,
                Image::Fifo { mode } => {
                    mkfifoat(&folder, draft.as_str(), Mode::empty())?;
                    set_mode(open_exact(&folder, draft.as_str(), OFlag::O_PATH)?, *mode)?;
                }
                Image::Absent { .. } | Image::Folder { .. } | Image::Other => {}
            }
            Ok(renameat(&folder, draft.as_str(), &folder, name)?)
        };
        make().inspect_err(|_| _ = unlinkat(&folder, draft.as_str(), UnlinkatFlags::NoRemoveDir))
    }
}

/// Objects harm nothing, later commits may rest on them, and they keep the session's commits reachable by id.
fn is_new_git_object(path: &Path, saved: &BTreeMap<PathBuf, Image>) -> bool {
    let is_new = |path: &Path| matches!(saved.get(path), Some(Image::Absent { .. }));
    let in_git = |folder: &&Path| paths::name(folder) == b"objects" && git_folder_of(folder).is_some();
    let is_store = |objects: &Path| {
        !is_new(objects) && objects.with_file_name("HEAD").exists() && objects.with_file_name("config").exists()
    };
    is_new(path) && path.ancestors().skip(1).find(in_git).is_some_and(is_store)
}

fn parent<'a>(tree: &mut Tree, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
    let folder = tree.open_up(path.parent().unwrap_or(path), 0o300)?;
    folder.zip(path.file_name()).ok_or_else(|| io::Error::other("its folder is gone, or has become a symlink"))
}

fn save(tree: &mut Tree, recorder: &mut Recorder, path: &Path) -> io::Result<()> {
    match tree.find(path)? {
        None => recorder.record(path, &Image::Absent { rebuildable: false }),
        Some((handle, stat)) if stat.is_file() => recorder.record_file(path, &open_own(&handle, &stat)?, &stat),
        Some((handle, stat)) => recorder.record(path, &Image::of_special(&stat, || readlinkat(&handle, ""))?),
    }
}

/// Removes what stands in the way of `image`.
fn clear(tree: &mut Tree, path: &Path, image: &Image) -> io::Result<()> {
    let Some((_, stat)) = tree.find(path)? else { return Ok(()) };
    let replaced_in_one_step = match image {
        Image::Absent { .. } => false,
        Image::Folder { .. } => stat.is_dir(),
        _ => !stat.is_dir(),
    };
    if replaced_in_one_step {
        return Ok(());
    }
    let (folder, name) = parent(tree, path)?;
    match (stat.is_dir(), image) {
        (true, Image::Absent { rebuildable: true }) => files::remove_tree(path),
        (true, _) => Ok(unlinkat(&folder, name, UnlinkatFlags::RemoveDir)?),
        (false, _) => Ok(unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir)?),
    }
}
