//! The one thread that acts for the session outside Landlock, for the grants that Landlock cannot hold.

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use nix::errno::Errno;

use crate::policy::path_set::PathSet;

type Errand = Box<dyn FnOnce() + Send>;

pub struct Outside {
    loose: PathSet,
    errands: mpsc::Sender<Errand>,
}

impl Outside {
    /// Call it on a thread that is not confined.
    pub fn start(loose: PathSet) -> std::io::Result<Self> {
        let (errands, received) = mpsc::channel::<Errand>();
        std::thread::Builder::new().spawn(move || received.into_iter().for_each(|errand| errand()))?;
        Ok(Self { loose, errands })
    }

    /// Runs an effect on `paths`. It leaves Landlock only if a loose grant names one of them.
    pub fn run<T: Send + 'static>(
        &self,
        paths: &[&Path],
        effect: impl FnOnce() -> nix::Result<T> + Send + 'static,
    ) -> nix::Result<T> {
        if !paths.iter().any(|path| self.loose.contains(path)) {
            return effect();
        }
        self.send(effect)?
    }

    /// Lists names in folders that are closed to the broker. Nothing that it finds reaches the session.
    pub fn look(&self, search: impl FnOnce() -> Vec<PathBuf> + Send + 'static) -> nix::Result<Vec<PathBuf>> {
        self.send(search)
    }

    fn send<T: Send + 'static>(&self, errand: impl FnOnce() -> T + Send + 'static) -> nix::Result<T> {
        let (done, result) = mpsc::sync_channel(1);
        self.errands.send(Box::new(move || drop(done.send(errand())))).map_err(|_| Errno::EIO)?;
        result.recv().map_err(|_| Errno::EIO)
    }
}
