//! Writes the journal while a session runs. Nothing here compresses, and no change waits for a sync of the journal.
//!
//! A [`Transaction`] saves the state before a change. Where the broker makes the change itself, the state after it is
//! known at once. Where the session gets a descriptor to write through, `writers` waits for the close, and `capture`
//! then looks at the file.

mod capture;
mod existing;
mod follow;
mod large;
mod lineage;
mod pack;
mod rebuildable;
mod remnant;
mod removed;
mod space;
mod syncer;
mod transaction;
mod writers;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use base::logging::LogError;
use base::state::SessionDir;
use base::{files, paths};
pub use existing::Existing;
pub use large::LargeCopy;
pub use lineage::Content;
use lineage::Lineages;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FallocateFlags, fallocate};
use nix::unistd::Pid;
use pack::Pack;
use parking_lot::Mutex;
pub use rebuildable::{Coverage, Rebuildable};
pub use remnant::Keeps;
use rustc_hash::FxHashMap;
use space::Space;
use syncer::Syncer;
use sys::fs;
use sys::fs::{FileId, Stat};
pub use transaction::{Consent, Departure, Target, Transaction, Unsaved, Writer};
use writers::{WatchId, Writers};

use super::Author;
use super::cap::{Room, Store};
use super::journal::{self, Checkpoint, Event, Line, Step};
use super::state::{FileState, Hash, State};

/// A file that a loop rewrites keeps this many versions, and after that there is a pause between two.
const CLOSE_VERSIONS: u8 = 8;
/// What someone else writes during a pause cannot be merged, so it grows with the room that the file's versions take.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const BYTES_FOR_LONGEST_PAUSE: u32 = 8 << 20;
/// Every version of a file up to this size is kept, since it costs no more than its line in the journal.
const TINY_SIZE: u64 = 256;
/// For the versions of one path that the session made itself.
const MAX_OWN_BYTES: u64 = 64 << 20;

/// A path is known by its hash, so that a session which changes many holds little.
type PathKey = Hash;

fn key_of(path: &Path) -> PathKey {
    Hash::of(paths::bytes(path))
}

/// What is remembered of a path that has an event.
#[derive(Clone, Copy, Default)]
struct Known {
    /// The regular file that the session left here.
    last: Option<FileState>,
    /// The session may still be writing the file.
    watch: Option<WatchId>,
    /// The last checkpoint for which its state was recorded, content included.
    checkpoint: u32,
    was_absent: bool,
    /// Someone else has had a share in its content.
    is_mixed: bool,
    is_rebuildable: bool,
    /// How many of the session's own versions were kept, how large they are together, and when the last one was.
    versions: u8,
    own_bytes: u32,
    kept_at_milliseconds: u32,
}

/// A file that only grows, and holds no torn record unless the process is killed.
struct Appender {
    file: File,
    length: u64,
    /// Up to this offset, the file system has set blocks aside.
    allocated: u64,
}

impl Appender {
    fn create(path: &Path) -> io::Result<Self> {
        files::private_file(path)?;
        Ok(Self { file: File::options().read(true).write(true).open(path)?, length: 0, allocated: 0 })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        files::append_whole(&self.file, &mut self.length, bytes)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        // It frees the blocks beyond the end too.
        self.file.set_len(length).map(|()| (self.length, self.allocated) = (length, length))
    }

    /// Makes sure that the next `bytes` can be appended, even if the disk fills up meanwhile.
    fn allocate(&mut self, bytes: u64) -> io::Result<()> {
        const STEP: u64 = 64 << 10;
        if self.length + bytes > self.allocated {
            match fallocate(&self.file, FallocateFlags::FALLOC_FL_KEEP_SIZE, self.length as i64, (bytes + STEP) as i64)
            {
                // Where that cannot be done, a full disk loses the line, and undo keeps its file.
                Ok(()) | Err(Errno::EOPNOTSUPP) => self.allocated = self.length + bytes + STEP,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// Everything behind the recorder's lock.
struct Log {
    directory: PathBuf,
    space: Arc<Space>,
    journal: Appender,
    /// How many lines the journal has.
    lines: u32,
    journal_path: PathBuf,
    journal_id: FileId,
    checkpoints: Appender,
    checkpoint: u32,
    pack: Pack,
    /// Large files that are being copied, or have been for a call that is about to be tried again.
    copies: FxHashMap<FileId, Arc<LargeCopy>>,
    known: FxHashMap<PathKey, Known>,
    lineages: Lineages,
    writers: Writers,
    syncer: Option<Syncer>,
    /// Content has been saved that is not the session's own.
    has_saved_work: bool,
    /// The size of all versions that the session made itself.
    own_bytes: u64,
    renames: u32,
    started: Instant,
    /// How many transactions have let go of the lock before their commit. What they have read of `known` must hold.
    suspended: usize,
    is_finished: bool,
}

#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Log>>);

impl Recorder {
    /// Call it on a thread that is not confined.
    pub fn create(store: &Store, session: &SessionDir) -> anyhow::Result<Self> {
        let recorder: Self = Self::create_in(store, session.snapshots())?;
        session.write_spare_record().context("cannot start the snapshots")?;
        Ok(recorder)
    }

    pub fn create_in(store: &Store, directory: PathBuf) -> anyhow::Result<Self> {
        let create = || -> io::Result<Log> {
            files::private_directory(&directory)?;
            let journal_path: PathBuf = directory.join(journal::JOURNAL);
            let journal: Appender = Appender::create(&journal_path)?;
            Ok(Log {
                space: Arc::new(Space::start(store.clone(), directory.clone())?),
                journal_id: fs::stat(&journal.file)?.id,
                journal,
                lines: 0,
                journal_path,
                checkpoints: Appender::create(&directory.join(journal::CHECKPOINTS))?,
                checkpoint: 0,
                pack: Pack::create(&directory)?,
                copies: FxHashMap::default(),
                known: FxHashMap::default(),
                lineages: Lineages::default(),
                writers: Writers::default(),
                syncer: None,
                has_saved_work: false,
                own_bytes: 0,
                renames: 0,
                started: Instant::now(),
                suspended: 0,
                is_finished: false,
                directory: directory.clone(),
            })
        };
        let log: Log = create().context("cannot start the snapshots")?;
        Ok(Self(Arc::new(Mutex::new(log))))
    }

    /// Starts to look at each file when the session has closed it, and to sync what is saved. `members` lists the
    /// session's processes. Call it on a thread that is not confined.
    pub fn watch_writers(&self, members: impl Fn() -> Vec<Pid> + Send + Sync + 'static) -> anyhow::Result<()> {
        let syncer: Syncer = Syncer::start(self.0.lock().directory.clone()).context("cannot start the snapshots")?;
        self.0.lock().syncer = Some(syncer);
        capture::start(self.0.clone(), Arc::new(members)).context("cannot start the snapshots")
    }

    /// The transaction holds the recorder's lock until it is committed or dropped.
    pub fn begin(&self, author: &Arc<Author>) -> Transaction {
        Transaction::new(self.0.lock_arc(), author.clone())
    }

    /// Whether the present checkpoint has changed `path`.
    pub fn has(&self, path: &Path) -> bool {
        let log = self.0.lock();
        log.known.get(&key_of(path)).is_some_and(|known| known.checkpoint == log.checkpoint)
    }

    /// Whether nothing was at `path` before the session first changed it.
    pub fn was_absent(&self, path: &Path) -> bool {
        self.0.lock().known.get(&key_of(path)).is_some_and(|known| known.was_absent)
    }

    /// Frees what is remembered of `path`. A further change to it is recorded as if it were the first.
    pub fn forget(&self, path: &Path) {
        let key: PathKey = key_of(path);
        let log: &mut Log = &mut self.0.lock();
        if log.known.get(&key).is_some_and(|known| known.watch.is_none()) {
            log.known.remove(&key);
            log.lineages.forget(key);
        }
    }

    /// Sets room aside all at once, so that no session is pushed out for work that then does not fit.
    pub fn reserve(&self, bytes: u64, room: Room) -> io::Result<()> {
        let space: Arc<Space> = self.0.lock().space.clone();
        space.take(bytes, room).map(|()| space.give_back(bytes))
    }

    /// The session has set the times of the file at `path`, which must not make the file look like someone else's.
    pub fn note_new_times(&self, path: &Path, before: &Stat, after: impl FnOnce() -> Option<Stat>) -> io::Result<()> {
        let log: &mut Log = &mut self.0.lock();
        let Some(known) = log.known.get_mut(&key_of(path)) else { return Ok(()) };
        if let Some(id) = known.watch {
            log.writers.files.entry(id).and_modify(|file| file.uses = file.uses.wrapping_add(1));
            return Ok(());
        }
        let Some(old) = known.last.filter(|last| last.has_size_and_time_of(&FileState::of(before))) else {
            return Ok(());
        };
        let new = FileState { modified: after().map_or(old.modified, |stat| stat.modified), ..old };
        known.last = Some(new);
        if new.hash.is_some() {
            return Ok(());
        }
        let step = Step::Change { before: State::File(old), after: State::File(new), shared: false };
        let (checkpoint, rebuildable) = (log.checkpoint, known.is_rebuildable);
        log.write(&Line::Event(Event { path: path.to_owned(), checkpoint, first: false, rebuildable, step }))
    }

    /// The session is about to set the length of the file with this inode, through a descriptor.
    pub fn note_new_length(&self, inode: u64, length: u64) {
        let log: &mut Log = &mut self.0.lock();
        for file in log.writers.files.values_mut().filter(|file| file.inode == inode) {
            file.remnant.reduce_to(Keeps::Length(length));
        }
    }

    /// Looks at the files that are still open, once the session has no process left, and ends the recording.
    pub fn close(&self) -> Closed {
        capture::settle_all(&self.0);
        let log: &mut Log = &mut self.0.lock();
        log.is_finished = true;
        log.syncer = None;
        log.journal.truncate(log.journal.length).log_error();
        log.known = FxHashMap::default();
        log.lineages = Lineages::default();
        log.copies.clear();
        let warning: Option<String> = log.writers.stop();
        Closed {
            directory: log.directory.clone(),
            journal_size: log.journal.length,
            space: log.space.clone(),
            has_saved_work: log.has_saved_work,
            warning,
        }
    }
}

pub struct Closed {
    pub directory: PathBuf,
    pub journal_size: u64,
    space: Arc<Space>,
    has_saved_work: bool,
    pub warning: Option<String>,
}

impl Closed {
    /// Waits until the journal and the saved work of others are on the disk. The session's own versions can wait.
    pub fn sync(&self) -> io::Result<()> {
        syncer::sync(&self.directory, self.has_saved_work)
    }

    /// From now on the store counts the session by what it really holds.
    pub fn give_back_room(&self) -> io::Result<()> {
        self.space.settle()
    }
}

impl Log {
    /// Opens a checkpoint, if this is the first change of a command.
    fn enter(&mut self, author: &Author) -> io::Result<()> {
        if self.checkpoint > 0 && author.has_checkpoint.load(Ordering::Relaxed) {
            return Ok(());
        }
        let command: String = match author.has_started_commands.load(Ordering::Relaxed) {
            true => format!("(edits by {} itself)", author.program),
            false => author.command.clone(),
        };
        let time: String = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut line: Vec<u8> = serde_json::to_vec(&Checkpoint { v: 1, number: self.checkpoint + 1, time, command })?;
        line.push(b'\n');
        self.space.take(line.len() as u64, Room::ForRecords)?;
        self.checkpoints.append(&line)?;
        self.checkpoint += 1;
        author.has_checkpoint.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// A file that has lost its name still takes writes, which nobody could read back.
    fn require_store(&self) -> io::Result<()> {
        let is_there: bool = fs::stat_at(AT_FDCWD, &self.journal_path).is_ok_and(|stat| stat.id == self.journal_id);
        match is_there && self.pack.has_name() {
            true => Ok(()),
            false => Err(io::Error::other("the session's snapshots were removed from the state directory")),
        }
    }

    fn write(&mut self, line: &Line) -> io::Result<()> {
        self.lineages.follow(line);
        let mut bytes: Vec<u8> = Vec::with_capacity(512);
        line.write_to(&mut bytes)?;
        self.append(&mut bytes)
    }

    /// A change is closed by a second line, which comes when it is too late to refuse the change. So room is set aside
    /// for the `bytes` of an operation, for the closes of its `paths`, and for those of the files that are still open.
    fn allocate_for(&mut self, bytes: usize, paths: usize) -> io::Result<()> {
        const CLOSE_SIZE: usize = 1024;
        self.journal.allocate((2 * bytes + (paths + self.writers.files.len()) * CLOSE_SIZE) as u64)
    }

    fn append(&mut self, lines: &mut [u8]) -> io::Result<()> {
        self.space.take(lines.len() as u64, Room::ForRecords)?;
        let next: u32 = journal::seal(lines, self.lines)?;
        self.journal.append(lines).map(|()| self.lines = next)
    }

    fn milliseconds(&self) -> u32 {
        self.started.elapsed().as_millis() as u32
    }

    /// How long it is until another version may be kept. That is zero unless a loop is rewriting the file.
    fn pause_left(&self, known: &Known, size: u64) -> Duration {
        if size <= TINY_SIZE || known.versions < CLOSE_VERSIONS {
            return Duration::ZERO;
        }
        let pause: Duration = LONGEST_PAUSE * known.own_bytes / BYTES_FOR_LONGEST_PAUSE;
        let since: u32 = self.milliseconds().wrapping_sub(known.kept_at_milliseconds);
        pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE).saturating_sub(Duration::from_millis(since.into()))
    }

    /// The session's own versions never take more than a quarter of the store.
    fn can_afford(&self, size: u64) -> bool {
        self.own_bytes + size <= self.space.limit() / 4
    }

    fn is_worth_keeping(&self, known: &Known, size: u64) -> bool {
        self.pause_left(known, size).is_zero()
            && u64::from(known.own_bytes) + size <= MAX_OWN_BYTES
            && self.can_afford(size)
    }

    fn count_version(&mut self, known: &mut Known, size: u64) {
        known.versions = known.versions.saturating_add(1);
        known.own_bytes = known.own_bytes.saturating_add(size.try_into().unwrap_or(u32::MAX));
        known.kept_at_milliseconds = self.milliseconds();
        self.own_bytes += size;
    }
}
