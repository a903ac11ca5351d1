//! Handles file system calls. The broker resolves a path to an `O_PATH` handle, judges that handle, and acts on that
//! same handle, so the path cannot be swapped in between.
//!
//! Reads run in parallel. [`locks`] explains how they are kept from racing with changes.

mod caches;
mod checkouts;
mod closer;
mod directories;
mod drafts;
mod git_directories;
mod git_failure;
mod git_reads;
mod install;
mod irreplaceable;
mod judge;
mod links;
mod locks;
mod losses;
mod masked_copies;
mod masks;
mod metadata;
mod mixed;
mod names;
mod open;
mod origins;
mod overlay;
mod records;
mod rename;
mod replace;
mod save;
mod stderr;
mod terminal;
mod unconfined;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

pub use git_reads::GitRead;
pub use locks::{ChangeGuard, NameLock, take_time_held};
pub use mixed::Versions;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use store::{Rebuildable, Recorder, Transaction};
use sys::fs::{FileId, Stat};
pub use unconfined::UnconfinedWorker;

use super::call::Call;
use super::procfs::Procfs;
use super::request::FileRequest;
use super::{DONE, Outcome};
use crate::Session;
use crate::gate::Permit;
use crate::tasks::Caller;

/// The state that the file system calls of a session share.
pub struct Files {
    session: Arc<Session>,
    pub procfs: Procfs,
    pub origins: origins::Origins,
    pub terminals: terminal::Terminals,
    pub names: NameLock,
    changes: locks::ChangeLock,
    unconfined: Arc<UnconfinedWorker>,
    links: Arc<links::Links>,
    new_directories: directories::NewDirectories,
    drafts: drafts::Drafts,
    versions: Versions,
    /// The masked files whose reading is in the trail, and whether the model was told of it.
    noted_masked: Mutex<FxHashSet<(PathBuf, bool)>>,
    /// The files with a mask to which placeholders were written, and who wrote them.
    masked_copies: Mutex<FxHashMap<PathBuf, Caller>>,
    recalled_copies: Once,
    /// The masked files that have lost a name. A descriptor may still lead to one, and no path tells what it holds.
    removed_masked: Mutex<FxHashSet<FileId>>,
    checkouts: checkouts::Checkouts,
    /// The `index.lock` of each git that was refused a file.
    untrue_indexes: Mutex<FxHashSet<FileId>>,
    /// The entries that have turned out to belong to this workspace's conversations.
    recorded_entries: Mutex<FxHashSet<FileId>>,
    // The remaining fields are used only by calls that change files.
    recorder: Mutex<Recorder>,
    rebuildable: Mutex<Rebuildable>,
    losses: Mutex<losses::Losses>,
    closer: closer::Closer,
}

/// The locks and handles that a call holds while it is judged. [`Files::end_call`] releases them.
#[derive(Default)]
pub struct Held {
    changes: Option<ChangeGuard>,
    reservation: Option<locks::Reservation>,
    /// The files that the call may have copied up in overlayfs, each with its earlier `stat`.
    copied_up: Vec<(Arc<OwnedFd>, Stat)>,
    /// Handles on deleted files. Closing the last one frees the file's blocks, which can take long.
    deleted: Vec<(Arc<OwnedFd>, Stat)>,
}

impl Files {
    pub fn new(
        session: Arc<Session>,
        recorder: Recorder,
        rebuildable: Rebuildable,
        unconfined: UnconfinedWorker,
        versions: Versions,
        spare: Vec<PathBuf>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            procfs: Procfs::open()?,
            origins: origins::Origins::new(),
            terminals: terminal::Terminals::new(),
            names: NameLock::default(),
            changes: locks::ChangeLock::default(),
            unconfined: Arc::new(unconfined),
            links: Arc::new(links::Links::new(&session.policy.files)),
            new_directories: directories::NewDirectories::new(spare),
            drafts: drafts::Drafts::default(),
            versions,
            noted_masked: Mutex::default(),
            masked_copies: Mutex::default(),
            recalled_copies: Once::new(),
            untrue_indexes: Mutex::default(),
            recorded_entries: Mutex::default(),
            removed_masked: Mutex::default(),
            checkouts: checkouts::Checkouts::default(),
            recorder: Mutex::new(recorder),
            rebuildable: Mutex::new(rebuildable),
            losses: Mutex::new(losses::Losses::new()),
            closer: closer::Closer::default(),
            session,
        })
    }

    pub fn handle(&self, call: &Call<'_>, request: &FileRequest) -> Outcome {
        let changed: Outcome<()> = match request {
            FileRequest::Open { at, flags, mode } => return self.open(call, at, *flags, *mode),
            FileRequest::OpenPeerTerminal { master, flags } => return self.terminals.open_peer(call, *master, *flags),
            FileRequest::Truncate { at, length } => self.truncate(call, at, *length),
            FileRequest::TruncateHeld { fd, length } => return Ok(self.truncate_held(call, *fd, *length)),
            FileRequest::MakeDirectory { at, mode } => self.make_directory(call, at, *mode),
            FileRequest::MakeNode { at, mode } => self.make_node(call, at, *mode),
            FileRequest::Symlink { target, at } => self.make_symlink(call, target, at),
            FileRequest::Link { from, to, flags } => self.link(call, from, to, *flags),
            FileRequest::Remove { at, flags } => self.remove(call, at, *flags),
            FileRequest::Rename { from, to, flags } => self.rename(call, from, to, *flags),
            FileRequest::Metadata { subject, change } => self.change_metadata(call, subject, change),
        };
        changed.map(|()| DONE)
    }

    /// Takes the change lock. Every change calls this before it resolves a path. [`Self::end_call`] releases the lock.
    pub fn lock_changes(&self, call: &Call<'_>) {
        // If the audit collector has fallen behind, the call waits here, before it holds any lock.
        call.session.trail.wait_for_room();
        call.held.borrow_mut().changes = Some(self.changes.lock());
    }

    /// Whether the call has released the change lock, as it does after reserving its paths.
    fn is_unlocked(call: &Call<'_>) -> bool {
        call.held.borrow().changes.is_none()
    }

    /// Takes the change lock again, if the call released it for slow work.
    fn relock(&self, call: &Call<'_>, transaction: &mut Transaction) -> Outcome<()> {
        if Self::is_unlocked(call) {
            // The lock's current holder may be waiting for the recorder, so the recorder is released meanwhile.
            transaction.unlocked(|| self.lock_changes(call));
            call.inspection.wait_in_place(false);
            // The session may have ended meanwhile.
            call.confirm()?;
        }
        Ok(())
    }

    pub fn end_call(&self, call: &Call<'_>) {
        call.is_masking.set(false);
        call.git_read.take();
        let Held { changes, reservation, copied_up, deleted } = call.held.take();
        if reservation.is_some() {
            call.inspection.wait_in_place(false);
        }
        self.follow_copies(&copied_up);
        drop(reservation);
        drop(changes);
        deleted.into_iter().for_each(|(handle, stat)| self.closer.close(handle, &stat));
    }

    pub fn save_with(&self, recorder: Recorder) {
        *self.recorder.lock() = recorder;
    }

    pub fn has_made(&self, path: &Path) -> bool {
        // A new name and the note of its origin are made under this lock.
        let stat: nix::Result<sys::fs::Stat> = self.names.change(|| sys::fs::stat_at(nix::fcntl::AT_FDCWD, path));
        stat.is_ok_and(|stat| self.origins.made(&stat))
    }

    pub fn close(&self) -> Option<Recorder> {
        // Changes that are in progress must finish first.
        self.changes.wait_until_free(Duration::from_secs(10)).then_some(())?;
        self.settle_all_drafts();
        self.settle_last_checkouts();
        self.record_unrecorded(true);
        self.remove_placeholders(Path::new("/"));
        self.hold_real_values();
        Some(self.recorder())
    }

    fn recorder(&self) -> Recorder {
        self.recorder.lock().clone()
    }

    /// Runs `effect` on `paths` for the session. The permit proves that the gate has allowed it.
    pub fn perform<T: Send + 'static>(
        &self,
        _permit: &Permit,
        paths: &[&Path],
        effect: impl FnOnce() -> nix::Result<T> + Send + 'static,
    ) -> nix::Result<T> {
        self.unconfined.run(paths, effect)
    }
}
