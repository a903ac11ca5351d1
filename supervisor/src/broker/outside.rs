//! The one thread that acts for the session outside Landlock, for the grants that Landlock cannot hold.

use std::path::{Path, PathBuf};

use nix::errno::Errno;

use crate::errands::Errands;
use crate::policy::path_set::PathSet;

pub struct Outside {
    loose: PathSet,
    errands: Errands,
}

impl Outside {
    /// Call it on a thread that is not confined.
    pub fn start(loose: PathSet) -> std::io::Result<Self> {
        Ok(Self { loose, errands: Errands::start()? })
    }

    pub fn is_loose(&self, path: &Path) -> bool {
        self.loose.contains(path)
    }

    /// Runs an effect on `paths`. It leaves Landlock only if a loose grant names one of them.
    pub fn run<T: Send + 'static>(
        &self,
        paths: &[&Path],
        effect: impl FnOnce() -> nix::Result<T> + Send + 'static,
    ) -> nix::Result<T> {
        if !paths.iter().any(|path| self.is_loose(path)) {
            return effect();
        }
        self.errands.run(effect).ok_or(Errno::EIO)?
    }

    /// Lists names in folders that are closed to the broker. Nothing that it finds reaches the session.
    pub fn look(&self, search: impl FnOnce() -> Vec<PathBuf> + Send + 'static) -> nix::Result<Vec<PathBuf>> {
        self.errands.run(search).ok_or(Errno::EIO)
    }
}
