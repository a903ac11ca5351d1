//! Carries an undo out. Each path changes in one step, so a kill leaves it as it was or as it should be.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{Mode, fchmod, mkdirat};
use nix::unistd::{UnlinkatFlags, linkat, mkfifoat, symlinkat, unlinkat};

use super::journal::{Content, Image};
use super::plan::{Plan, Step, UNDOING};
use super::tree::Tree;
use super::{Author, Recorder};
use crate::progress::Progress;
use crate::sys::fs::{handle_path, open_exact, open_own, set_mode, stat};
use crate::{files, text};

/// Always the same, so that the next undo finds what a killed one left.
const DRAFT: &str = ".supervise-undo";

struct Restorer<'a> {
    plan: &'a Plan,
    tree: Tree,
    /// The last folder that was worked in. Most steps share it with the one before.
    folder: Option<(PathBuf, Rc<OwnedFd>)>,
    /// Files with several names that have been restored under one.
    linked: HashMap<&'a Image, &'a Path>,
}

impl Plan {
    /// All at once, so that no older session is pushed out for an undo that then does not fit.
    pub fn reserve(&self, recorder: &Recorder) -> io::Result<()> {
        let bytes = self.steps.iter().map(|step| step.size + 1024).sum();
        recorder.space.take(bytes).map(|()| recorder.space.give_back(bytes))
    }

    /// Saves the present state in `recorder`, without content unless `keeps_content`, and then restores.
    /// Returns what could not be put back, and why.
    pub fn carry_out(
        &self,
        recorder: &mut Recorder,
        author: &Author,
        keeps_content: bool,
    ) -> anyhow::Result<BTreeMap<&Path, io::Error>> {
        let mut restorer = Restorer { plan: self, tree: Tree::default(), folder: None, linked: HashMap::new() };
        let (mut progress, count) = (Progress::on_terminal(), self.steps.len());
        for (done, step) in self.steps.iter().enumerate() {
            progress.show("saving the present state", done, count);
            recorder.enter(author).and_then(|()| restorer.save(recorder, step, keeps_content)).with_context(|| {
                format!(
                    "nothing was undone, since {} could not be saved first (--no-save goes on without)",
                    text::path(&step.path)
                )
            })?;
        }
        let mark = self.journal.folder.join(UNDOING);
        if mark.exists() {
            self.journal.saved.iter().for_each(|(path, _)| drop(restorer.remove_draft(path)));
        }
        File::create(&mark)?;
        let mut failed = BTreeMap::new();
        for step in self.steps.iter().rev().filter(|step| !step.is_free) {
            failed.extend(restorer.clear(step).err().map(|error| (step.path.as_path(), error)));
        }
        restorer.folder = None;
        for (done, step) in self.steps.iter().enumerate() {
            progress.show("restoring", done, count);
            if !failed.contains_key(step.path.as_path()) {
                failed.extend(restorer.restore(recorder, step).err().map(|error| (step.path.as_path(), error)));
            }
        }
        drop(restorer);
        std::fs::remove_file(mark)?;
        Ok(failed)
    }
}

impl<'a> Restorer<'a> {
    fn parent<'p>(&mut self, path: &'p Path) -> io::Result<(Rc<OwnedFd>, &'p OsStr)> {
        let gone = || io::Error::other("its folder is gone, or has become a symlink");
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(gone)?;
        match &self.folder {
            Some((known, handle)) if known.as_os_str() == parent => Ok((handle.clone(), name)),
            _ => {
                let handle = Rc::new(self.tree.open_up(parent, 0o300)?.ok_or_else(gone)?);
                self.folder = Some((parent.to_owned(), handle.clone()));
                Ok((handle, name))
            }
        }
    }

    fn save(&mut self, recorder: &mut Recorder, step: &Step, keeps_content: bool) -> io::Result<()> {
        let path = &step.path;
        match if step.is_free { None } else { self.tree.find(path)? } {
            None => recorder.record(path, Image::Absent { rebuildable: false }),
            Some((_, stat)) if stat.is_file() && !keeps_content => recorder.record(path, Image::Other),
            Some((handle, stat)) if stat.is_file() => recorder.record_file(path, &open_own(&handle, &stat)?, &stat),
            Some((handle, stat)) => recorder.record(path, Image::of_special(&stat, || readlinkat(&handle, ""))?),
        }
    }

    fn remove_draft(&mut self, beside: &Path) -> io::Result<()> {
        Ok(unlinkat(self.parent(beside)?.0, DRAFT, UnlinkatFlags::NoRemoveDir)?)
    }

    /// Removes what stands in the way, unless a rename can replace it.
    fn clear(&mut self, step: &Step) -> io::Result<()> {
        let Some((_, found)) = self.tree.find(&step.path)? else { return Ok(()) };
        if !step.image.is_absent() && found.is_dir() == matches!(step.image, Image::Folder { .. }) {
            return Ok(());
        }
        let (folder, name) = self.parent(&step.path)?;
        match (found.is_dir(), &step.image) {
            (true, Image::Absent { rebuildable: true }) => files::remove_tree(&step.path),
            (true, _) => Ok(unlinkat(folder, name, UnlinkatFlags::RemoveDir)?),
            (false, _) => Ok(unlinkat(folder, name, UnlinkatFlags::NoRemoveDir)?),
        }
    }

    fn restore(&mut self, recorder: &mut Recorder, step: &'a Step) -> io::Result<()> {
        if step.image.is_absent() {
            return Ok(());
        }
        let (folder, name) = self.parent(&step.path)?;
        // What has appeared at a free path since we looked is not saved, so it is not replaced.
        let first = if step.is_free { name } else { DRAFT.as_ref() };
        match &step.image {
            Image::Folder { mode } => {
                if !self.tree.find(&step.path)?.is_some_and(|(_, found)| found.is_dir()) {
                    mkdirat(&folder, name, Mode::S_IRWXU)?;
                }
                self.tree.leave_with(&step.path, *mode);
                return Ok(());
            }
            Image::File { mode, content, inode } => {
                let sibling = self.linked.get(&step.image).and_then(|path| self.tree.find(path).ok()?);
                let is_linked = |(handle, _): (OwnedFd, _)| link(&handle, &folder, first).is_ok();
                if !sibling.is_some_and(is_linked) {
                    recorder.touch(stat(self.write(&folder, first, *mode, content)?)?.id);
                    self.linked.extend(inode.map(|_| (&step.image, step.path.as_path())));
                }
            }
            Image::Symlink { target } => symlinkat(target, &folder, first)?,
            Image::Fifo { mode } => {
                mkfifoat(&folder, first, Mode::from_bits_truncate(*mode))?;
                set_mode(open_exact(&folder, first, OFlag::O_PATH)?, *mode)?;
            }
            Image::Absent { .. } | Image::Other | Image::Skipped => return Ok(()),
        }
        if first != name {
            renameat(&folder, first, &folder, name)
                .inspect_err(|_| _ = unlinkat(&folder, first, UnlinkatFlags::NoRemoveDir))?;
        }
        Ok(())
    }

    /// The file gets its name only when it is whole.
    fn write(&self, folder: &OwnedFd, name: &OsStr, mode: u32, content: &Content) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
        let fill = |fd: OwnedFd| -> io::Result<File> {
            let mut file = File::from(fd);
            self.plan.journal.copy(content, &mut file)?;
            fchmod(&file, Mode::from_bits_retain(mode))?;
            Ok(file)
        };
        match openat(folder, ".", flags | OFlag::O_TMPFILE, Mode::S_IRUSR | Mode::S_IWUSR) {
            // NFS has no nameless files.
            Err(Errno::EOPNOTSUPP) => {
                fill(openat(folder, DRAFT, flags | OFlag::O_CREAT | OFlag::O_EXCL, Mode::S_IRUSR)?)
                    .and_then(|file| Ok(renameat(folder, DRAFT, folder, name).map(|()| file)?))
                    .inspect_err(|_| _ = unlinkat(folder, DRAFT, UnlinkatFlags::NoRemoveDir))
            }
            opened => fill(opened?).and_then(|file| Ok(link(&file, folder, name).map(|()| file)?)),
        }
    }
}

fn link(file: impl std::os::fd::AsFd, folder: &OwnedFd, name: &OsStr) -> nix::Result<()> {
    linkat(AT_FDCWD, &handle_path(file.as_fd()), folder, name, AtFlags::AT_SYMLINK_FOLLOW)
}
