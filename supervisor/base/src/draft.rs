//! Puts a new file or symlink at a name in one step, so that a reader finds the old or the new, and never a part.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags, openat, renameat, renameat2};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};
use sys::fs;

/// Something that is ready to take a name in its directory. It leaves nothing behind unless it is installed.
pub struct Draft {
    directory: OwnedFd,
    temporary_name: String,
    /// A file that does not have the temporary name. Once it has, and for a symlink, this is `None`.
    unnamed: Option<OwnedFd>,
    is_installed: bool,
}

impl Draft {
    /// An empty file with mode 600. Where the file system allows that, it has no name, so a kill leaves nothing.
    pub fn file(directory: OwnedFd, temporary_name: String) -> nix::Result<(Self, File)> {
        let (flags, mode) = (OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::S_IRUSR | Mode::S_IWUSR);
        let (file, unnamed): (OwnedFd, Option<OwnedFd>) = match openat(&directory, ".", flags | OFlag::O_TMPFILE, mode)
        {
            // NFS and FUSE have no nameless files.
            Err(Errno::EOPNOTSUPP) => {
                (openat(&directory, &*temporary_name, flags | OFlag::O_CREAT | OFlag::O_EXCL, mode)?, None)
            }
            opened => opened.and_then(|file| Ok((file.try_clone().map_err(|_| Errno::EMFILE)?, Some(file))))?,
        };
        Ok((Self { directory, temporary_name, unnamed, is_installed: false }, file.into()))
    }

    /// A further name for a file that exists.
    pub fn link(directory: OwnedFd, temporary_name: String, file: OwnedFd) -> Self {
        Self { directory, temporary_name, unnamed: Some(file), is_installed: false }
    }

    pub fn symlink(directory: OwnedFd, temporary_name: String, target: &Path) -> nix::Result<Self> {
        symlinkat(target, &directory, &*temporary_name)?;
        Ok(Self { directory, temporary_name, unnamed: None, is_installed: false })
    }

    /// Unless it `replaces`, it fails with `EEXIST` if the name is taken.
    pub fn install(&mut self, name: &OsStr, replaces: bool) -> nix::Result<()> {
        let (directory, temporary): (&OwnedFd, &OsStr) = (&self.directory, self.temporary_name.as_ref());
        if let Some(file) = &self.unnamed {
            // A link cannot take a name that is in use.
            let first: &OsStr = if replaces { temporary } else { name };
            linkat(AT_FDCWD, &fs::handle_path(file), directory, first, AtFlags::AT_SYMLINK_FOLLOW)?;
            self.unnamed = None;
            if !replaces {
                self.is_installed = true;
                return Ok(());
            }
        }
        let flags: RenameFlags = if replaces { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
        match renameat2(directory, temporary, directory, name, flags) {
            // NFS takes no flags.
            Err(Errno::EINVAL) if fs::stat_at(directory, name) == Err(Errno::ENOENT) => {
                renameat(directory, temporary, directory, name)
            }
            other => other,
        }?;
        self.is_installed = true;
        Ok(())
    }

    /// Leaves it under its temporary name, after an `install` that has failed.
    pub fn keep(mut self) {
        self.is_installed = true;
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_installed
            && self.unnamed.is_none()
            && let Err(error) = unlinkat(&self.directory, &*self.temporary_name, UnlinkatFlags::NoRemoveDir)
        {
            tracing::warn!(%error, name = self.temporary_name, "a temporary file stays behind");
        }
    }
}
