//! What the choice of a hint needs to know about the file system.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::overview::{DataFile, Overview};
use crate::threads::Worker;

/// A command is often refused many files of one directory in a row.
const KEPT_FOR: Duration = Duration::from_secs(5);
const MAX_KEPT: usize = 16;

/// The policy does no I/O, so it asks through this.
pub trait Disk {
    fn exists(&self, path: &Path) -> bool;
    fn is_directory(&self, path: &Path) -> bool;
    fn overview(&self, directory: &Path) -> Arc<Overview>;
    /// `None` unless there is a regular file with something in it.
    fn file(&self, path: &Path) -> Option<DataFile>;
}

/// The default looks at directories on the calling thread.
#[derive(Default)]
pub struct RealDisk {
    worker: Option<Worker>,
    recent: Mutex<Vec<(PathBuf, Instant, Arc<Overview>)>>,
}

impl RealDisk {
    /// Call it before Landlock is applied, since the directories in question are those that are not granted.
    pub fn for_session() -> std::io::Result<Self> {
        Ok(Self { worker: Some(Worker::start("hints")?), recent: Mutex::default() })
    }
}

impl Disk for RealDisk {
    fn exists(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok()
    }

    fn is_directory(&self, path: &Path) -> bool {
        path.is_dir()
    }

    fn file(&self, path: &Path) -> Option<DataFile> {
        let owned: PathBuf = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0).then(|| path.to_owned())?;
        match &self.worker {
            Some(worker) => {
                let unread = || DataFile { path: path.to_owned(), ..DataFile::default() };
                Some(worker.run(move || DataFile::read(owned)).unwrap_or_else(unread))
            }
            None => Some(DataFile::read(owned)),
        }
    }

    fn overview(&self, directory: &Path) -> Arc<Overview> {
        let mut recent = self.recent.lock();
        recent.retain(|(_, made, _)| made.elapsed() < KEPT_FOR);
        if let Some((.., overview)) = recent.iter().find(|(known, ..)| known == directory) {
            return overview.clone();
        }
        let owned: PathBuf = directory.to_owned();
        let overview: Arc<Overview> = Arc::new(match &self.worker {
            Some(worker) => {
                worker.run(move || Overview::of(&owned)).unwrap_or(Overview { is_partial: true, ..Overview::default() })
            }
            None => Overview::of(directory),
        });
        recent.truncate(MAX_KEPT - 1);
        recent.insert(0, (directory.to_owned(), Instant::now(), overview.clone()));
        overview
    }
}
