//! Gets what was saved onto the disk soon, on a thread of its own.
//!
//! A file system commits a deletion within seconds, and may keep new content in memory for half a minute. A power cut in
//! between would leave neither the file nor its snapshot. Waiting for the disk before each change would be far too slow.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use base::logging::LogError;

use crate::journal::{CHECKPOINTS, JOURNAL};
use crate::state::StoreName;

/// Each sync makes the file system commit, which holds up the session's own writes.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Syncer(SyncSender<()>);

impl Syncer {
    /// Call it on a thread that is not confined. The new thread ends when the result is dropped.
    pub fn start(directory: PathBuf) -> io::Result<Self> {
        let (sender, requests): (SyncSender<()>, Receiver<()>) = mpsc::sync_channel(1);
        let work = move || {
            for () in requests {
                // The end of the session tries again, and reports an error.
                sync(&directory, true).log_error();
                std::thread::sleep(PAUSE);
            }
        };
        base::threads::spawn("sync", work).map(|_| Self(sender))
    }

    pub fn request(&self) {
        // If the queue is full, a sync is still to come.
        let _ = self.0.try_send(());
    }
}

/// Syncs the records in `directory` and the names that lead to them, and `with_pack` the contents of the small files. A
/// large copy is synced when it is made.
pub fn sync(directory: &Path, with_pack: bool) -> io::Result<()> {
    let pack: Option<PathBuf> = with_pack.then(|| directory.join(StoreName::PACK.file_name()));
    let records = [JOURNAL, CHECKPOINTS].map(|name| directory.join(name));
    let session = directory.ancestors().take(2).map(|above| above.join("session.json")).filter(|file| file.exists());
    let directories = directory.ancestors().take(3).map(Path::to_owned);
    pack.into_iter().chain(records).chain(session).chain(directories).try_for_each(|path| File::open(path)?.sync_data())
}
