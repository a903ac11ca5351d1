//! Records the state of a file once the session's last writer has closed it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::logging::LogError;
use base::paths::git_directory_of;
use base::proc;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;
use sys::fs;
use sys::fs::Stat;

use super::large::LargeCopy;
use super::writers::{Before, Name, WatchId, Written};
use super::{Known, Log, key_of};
use crate::cap::Room;
use crate::journal::Line;
use crate::state::{FileState, Hash, State};
use crate::{HASHED_SIZE, SMALL_SIZE, Tree, is_git_index};

/// Closes are gathered for this long, since waking a thread for each would cost the session more than the work itself.
const GATHER: Duration = Duration::from_millis(1);
/// While files are closed in a stream, as when an archive is unpacked, they are gathered for longer. Each wake-up of the
/// capturing thread can push the broker or its caller off their core.
const GATHER_IN_STREAM: Duration = Duration::from_millis(8);
const STREAM: usize = 4;
/// How long a file that cannot be looked at yet is left alone. It is also longer than a tick of the clock that stamps
/// files, so a later write to a large file changes its time.
const LATER: Duration = Duration::from_millis(20);
/// A file that nothing tells of any more is looked at this rarely.
const MUCH_LATER: Duration = Duration::from_millis(250);
/// A writer that no process shows for this long is another user's, and not a close that is still under way.
pub(super) const UNSEEN_WRITER: Duration = Duration::from_millis(500);
/// This many small files are read, and held open, before the lock is taken to record them.
const BATCH: usize = 64;

/// Lists the session's processes.
type Members = Arc<dyn Fn() -> Vec<Pid> + Send + Sync>;

/// The files that processes have open for writing, for the cases in which a lease does not tell enough.
#[derive(Default)]
struct Holders {
    session: FxHashSet<PathBuf>,
    others: FxHashSet<PathBuf>,
}

impl Holders {
    /// Searching the rest of the machine takes far longer, so that is done only `with_others`.
    fn find(mut members: Vec<Pid>, with_others: bool) -> Self {
        // The broker writes mixed files for the session.
        members.push(Pid::this());
        let mut others: Vec<Pid> = if with_others { proc::all() } else { Vec::new() };
        others.retain(|pid| !members.contains(pid));
        Self { session: proc::open_for_writing(&members), others: proc::open_for_writing(&others) }
    }
}

/// Who may have changed the content of a file since the session opened it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Authors {
    Session,
    Others,
    Both,
}

/// A file as it was read.
struct Reading {
    file: Option<File>,
    stat: Stat,
    state: FileState,
    bytes: Option<Vec<u8>>,
    copy: Option<LargeCopy>,
    /// What a lease told after the file was read.
    has_writer: Option<bool>,
}

/// A file that the session seems to have finished with.
struct Due {
    id: WatchId,
    uses: u32,
    was_busy: bool,
    /// Someone else had it open for writing before the session did.
    was_held: bool,
    /// `None` if reading the file now would probably be in vain.
    path: Option<PathBuf>,
    inode: u64,
    is_rebuildable: bool,
}

impl Due {
    /// Reads a small file that is still at its path, which is the usual case. It needs no lock.
    fn read(&self) -> Option<Reading> {
        let (file, stat) = open_at(self.path.as_ref()?).ok()?;
        let is_usual: bool = stat.is_file() && stat.id.inode == self.inode && stat.size <= SMALL_SIZE;
        let mut reading: Reading = is_usual.then(|| Reading::of(Some(file), stat))?;
        reading.read_small(self.is_rebuildable);
        Some(reading)
    }
}

pub(super) fn start(log: Arc<Mutex<Log>>, members: Members) -> io::Result<()> {
    let events = log.lock().writers.start()?;
    let work = move || {
        let mut limit: Option<Duration> = Some(Duration::ZERO);
        let mut settled: usize = 0;
        loop {
            events.wait(limit);
            std::thread::sleep(if settled >= STREAM { GATHER_IN_STREAM } else { GATHER });
            settled = settle_closed(&log, &members);
            let mut log = log.lock();
            if log.is_finished {
                return;
            }
            log.record_unshared();
            let closed = log.writers.files.values().filter(|file| file.seems_closed() || file.names.is_empty());
            limit = closed.map(|file| file.due.saturating_duration_since(Instant::now())).min();
            limit = limit.into_iter().chain(log.writers.awaits_removed().then_some(LATER)).min();
            log.writers.is_unattended = limit.is_none_or(|limit| limit > LATER);
        }
    };
    base::threads::spawn("capture", work).map(drop)
}

/// Returns how many files were due.
fn settle_closed(log: &Mutex<Log>, members: &Members) -> usize {
    let due: Vec<Due> = log.lock().due();
    let with_others: bool = due.iter().any(|one| one.was_busy && !one.was_held);
    let holders: Option<Holders> = due.iter().any(|one| one.was_busy).then(|| Holders::find(members(), with_others));
    for batch in due.chunks(BATCH) {
        // The broker needs the lock for each change, so the session would wait for whatever is done under it.
        let mut readings: Vec<Option<Reading>> = batch.iter().map(Due::read).collect();
        log.lock().conclude_batch(batch, &mut readings, holders.as_ref());
        for (one, _) in batch.iter().zip(readings).filter(|(_, reading)| reading.is_none()) {
            let mut log = log.lock();
            if log.is_unused_since(one.id, one.uses) {
                settle(&mut log, one.id, holders.as_ref(), false);
            }
        }
    }
    due.len()
}

/// The session has no process left, so whoever still writes one of these files is someone else.
pub(super) fn settle_all(log: &Mutex<Log>) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let mut log = log.lock();
    let start: Instant = Instant::now();
    let mut holders: Option<Holders> = None;
    // What is left after that stays open in the journal, and undo keeps it.
    while !log.writers.files.is_empty() && start.elapsed() < PATIENCE {
        for id in log.writers.files.keys().copied().collect::<Vec<WatchId>>() {
            settle(&mut log, id, holders.as_ref(), true);
        }
        if !log.writers.files.is_empty() {
            // The broker may not yet have closed its own copy of the last descriptor that it handed over.
            MutexGuard::unlocked(&mut log, || std::thread::sleep(GATHER));
            // A descriptor of the broker's must not pass for a sign that a close was someone else's.
            holders = Some(Holders { session: FxHashSet::default(), ..Holders::find(Vec::new(), true) });
        }
    }
    log.record_unshared();
    while log.writers.awaits_removed() {
        MutexGuard::unlocked(&mut log, || std::thread::sleep(GATHER));
        log.record_unshared();
    }
}

/// Reads a large file with the lock released.
fn settle(log: &mut MutexGuard<'_, Log>, id: WatchId, holders: Option<&Holders>, is_last_chance: bool) {
    let Some(mut reading) = log.open_written(id, is_last_chance) else { return };
    if !is_last_chance && log.is_early(id, &reading) {
        return;
    }
    let uses: u32 = log.writers.files[&id].uses;
    if reading.stat.size > SMALL_SIZE {
        let wants_hash: bool = log.plan_large(id, &mut reading);
        MutexGuard::unlocked(log, || reading.read_large(wants_hash));
    } else {
        reading.read_small(log.known_of(id).is_rebuildable);
    }
    if log.is_unused_since(id, uses) {
        log.conclude_one(id, &mut reading, holders);
    }
}

impl Reading {
    fn of(file: Option<File>, stat: Stat) -> Self {
        Self { file, stat, state: FileState::of(&stat), bytes: None, copy: None, has_writer: None }
    }

    fn read_small(&mut self, is_rebuildable: bool) {
        let Some(file) = self.file.as_ref().filter(|_| !is_rebuildable) else { return };
        let mut bytes: Vec<u8> = Vec::with_capacity(self.stat.size as usize);
        if file.take(self.stat.size).read_to_end(&mut bytes).is_ok() {
            self.state = self.state.holding(&bytes);
            self.bytes = Some(bytes);
        }
    }

    /// Call it under the lock, since the lease would make an open of the broker's with `O_NONBLOCK` fail.
    fn look_for_writer(&mut self) {
        self.has_writer = self.file.as_ref().and_then(fs::has_writer);
    }

    fn read_large(&mut self, wants_hash: bool) {
        self.copy.iter().for_each(LargeCopy::make);
        match (self.copy.as_ref().and_then(LargeCopy::result), &self.file) {
            (Some(copied), _) => self.state = copied,
            (None, Some(file)) if wants_hash => self.state.hash = Hash::of_reader(file).ok(),
            (None, _) => {}
        }
    }
}

impl Log {
    /// For the broker, which is about to touch the file again. It leaves to the capturing thread what would take long.
    pub(super) fn settle_if_quick(&mut self, id: WatchId) {
        if !self.writers.files.get(&id).is_some_and(Written::seems_closed) {
            return;
        }
        let Some(mut reading) = self.open_written(id, false) else { return };
        if reading.stat.size <= SMALL_SIZE && reading.file.is_some() && !self.is_early(id, &reading) {
            reading.read_small(self.known_of(id).is_rebuildable);
            self.conclude_one(id, &mut reading, None);
        }
    }

    fn due(&mut self) -> Vec<Due> {
        self.writers.read_events();
        let now: Instant = Instant::now();
        let is_due = |file: &Written| file.names.is_empty() || file.seems_closed() && file.due <= now;
        let describe = |(&id, file): (&WatchId, &Written)| {
            let known: Known = self.known_of(id);
            let name: Option<&Name> = file.names.first().filter(|_| self.pause_left(&known, SMALL_SIZE).is_zero());
            Due {
                id,
                uses: file.uses,
                was_busy: file.busy_since.is_some(),
                was_held: file.writes.is_some(),
                path: name.map(|name| name.path.clone()),
                inode: file.inode,
                is_rebuildable: known.is_rebuildable,
            }
        };
        self.writers.files.iter().filter(|(_, file)| is_due(file)).map(describe).collect()
    }

    /// Neither a reading nor a list of holders says anything of what the broker has done after it.
    fn is_unused_since(&self, id: WatchId, uses: u32) -> bool {
        self.suspended == 0 && self.writers.files.get(&id).is_some_and(|file| file.uses == uses)
    }

    fn known_of(&self, id: WatchId) -> Known {
        let name: Option<&Name> = self.writers.files.get(&id).and_then(|file| file.names.first());
        name.and_then(|name| self.known.get(&key_of(&name.path))).copied().unwrap_or_default()
    }

    /// `None` if nothing is left to do for the file, or nothing can be done yet.
    fn open_written(&mut self, id: WatchId, is_last_chance: bool) -> Option<Reading> {
        let written: &mut Written = self.writers.files.get_mut(&id)?;
        // The session may have closed the file or its directory. Those modes must stay as they are while the session runs.
        let opened =
            written.names.iter().find_map(|name| open_if(&name.path, written.inode, is_last_chance).transpose());
        if matches!(opened, Some(Err(_))) && !is_last_chance {
            written.due = Instant::now() + MUCH_LATER;
            return None;
        }
        let Some(Ok((file, stat))) = opened else {
            // Someone else has removed or replaced it, and with it what the session wrote.
            for name in self.writers.remove(id)?.names {
                self.give_up(&name.path);
            }
            return None;
        };
        Some(Reading::of(file, stat))
    }

    /// Closes the change of a path without a state, so that undo keeps whatever is there.
    pub(super) fn give_up(&mut self, path: &Path) {
        self.known.entry(key_of(path)).and_modify(|known| *known = Known { last: None, watch: None, ..*known });
        // Without the line the change stays open, which means the same.
        self.write(&Line::Close { path: path.to_owned(), after: Some(State::Unknown), shared: true, file: None })
            .log_error();
    }

    /// Puts off a file that a loop is rewriting, and a large one that has only just been closed.
    fn is_early(&mut self, id: WatchId, reading: &Reading) -> bool {
        let size: u64 = reading.stat.size;
        let pause: Duration = self.pause_left(&self.known_of(id), size);
        let Some(file) = self.writers.files.get_mut(&id) else { return true };
        let is_early: bool = !pause.is_zero() || size > SMALL_SIZE && !std::mem::replace(&mut file.has_rested, true);
        if is_early {
            file.due = Instant::now() + if pause.is_zero() { LATER } else { pause };
        }
        is_early
    }

    /// Arranges for a copy where a merge may need one. Returns whether the file is to be hashed.
    fn plan_large(&self, id: WatchId, reading: &mut Reading) -> bool {
        let (known, written, size) = (self.known_of(id), &self.writers.files[&id], reading.stat.size);
        let mut befores = written.names.iter().filter_map(|name| name.before.as_ref());
        let may_be_unchanged: bool = befores.any(|before| before.file.size == size);
        let is_readable_later: bool = size <= HASHED_SIZE && !known.is_rebuildable;
        let is_needed: bool = written.names.iter().any(|name| is_content_needed(&name.path, &known, false));
        if is_readable_later && is_needed && self.is_worth_keeping(&known, size) {
            let source: Option<File> = reading.file.as_ref().and_then(|file| fs::open_own(file, &reading.stat).ok());
            let plan = |source: File| LargeCopy::plan(source, reading.stat, &self.directory, &self.space, Room::Free);
            reading.copy = source.and_then(|source| plan(source).ok());
        }
        is_readable_later || may_be_unchanged && !known.is_rebuildable
    }

    /// The order matters. Whoever wrote while the file was read has either still got it open, or has closed it since.
    fn conclude_one(&mut self, id: WatchId, reading: &mut Reading, holders: Option<&Holders>) {
        reading.look_for_writer();
        self.writers.read_events();
        self.conclude(id, reading, holders);
    }

    /// The same steps in the same order, for several files.
    fn conclude_batch(&mut self, batch: &[Due], readings: &mut [Option<Reading>], holders: Option<&Holders>) {
        readings.iter_mut().flatten().for_each(Reading::look_for_writer);
        self.writers.read_events();
        for (one, reading) in batch.iter().zip(readings) {
            if let Some(reading) = reading.as_ref().filter(|_| self.is_unused_since(one.id, one.uses)) {
                self.conclude(one.id, reading, holders);
            }
        }
    }

    fn conclude(&mut self, id: WatchId, reading: &Reading, holders: Option<&Holders>) {
        let Some(file) = self.writers.files.get_mut(&id) else { return };
        let holds = |paths: &FxHashSet<PathBuf>| file.names.iter().any(|name| paths.contains(&name.path));
        let mut is_held_outside: bool = false;
        // The search was made for the files that were busy before, and may have been too narrow for this one.
        match (reading.has_writer, holders.filter(|_| file.busy_since.is_some())) {
            (Some(false), _) => {}
            // The other writer was there first, and can be told from the session only as long as it stays.
            (_, None) if file.writes.is_some() => return file.look_again(Duration::ZERO),
            // The kernel sends the event of a close a moment before it stops counting the writer.
            (_, None) => return file.look_again(LATER),
            (_, Some(holders)) if holds(&holders.session) => {
                // If all seemed closed, one close that was counted was someone else's.
                file.is_shared |= file.seems_closed();
                file.note_write(true);
                file.closes = file.closes.min(file.opens.saturating_sub(1));
                return file.look_again(MUCH_LATER);
            }
            // The event of a write follows its bytes, so a change that none explains yet gets a moment longer.
            (_, Some(_)) if awaits_write_event(file, &reading.state) => return file.look_again(GATHER),
            (_, Some(holders)) if file.writes.is_some() || holds(&holders.others) => is_held_outside = true,
            (Some(true), _) if file.busy_since.is_none_or(|since| since.elapsed() < UNSEEN_WRITER) => {
                return file.look_again(LATER);
            }
            (Some(true), _) => file.is_shared = true,
            (None, _) => {}
        }
        let Some(mut written) = self.writers.remove(id) else { return };
        written.is_shared |= reading.file.as_ref().is_some_and(|file| written.remnant.is_missing_from(file));
        let authors: Authors = match is_held_outside {
            true if was_written_only_outside(&written) => Authors::Others,
            false if !written.had_other_writer() && written.inode == reading.stat.id.inode => Authors::Session,
            _ => Authors::Both,
        };
        // A mode that someone else has set then shows as a change after the session's.
        let mut state: FileState = FileState { mode: written.own_mode(reading.state.mode), ..reading.state };
        for name in written.names {
            // Without its line the change stays open, and undo keeps the file.
            self.close_name(name, reading, &mut state, authors).log_error();
        }
    }

    fn close_name(&mut self, name: Name, reading: &Reading, state: &mut FileState, authors: Authors) -> io::Result<()> {
        let shared: bool = authors != Authors::Session;
        let key = key_of(&name.path);
        let mut known = Known { watch: None, last: None, ..self.known.get(&key).copied().unwrap_or_default() };
        self.known.insert(key, known);
        let is_unchanged = |before: &Before| match (before.file.hash, state.hash) {
            _ if authors == Authors::Others => before.file.mode == state.mode,
            (Some(old), Some(new)) => old == new && before.file.mode == state.mode,
            // Only a file whose content was not saved has no hash.
            _ => before.file.source.is_missing() && State::File(before.file).looks_like(&State::File(*state)),
        };
        if let Some(before) = name.before.filter(is_unchanged) {
            self.write(&Line::Close { path: name.path, after: None, shared: false, file: None })?;
            return self.release(key, known, before);
        }
        let is_needed: bool = is_content_needed(&name.path, &known, true);
        if let (Some(bytes), Some(hash)) = (&reading.bytes, state.hash)
            && state.source.is_missing()
            && is_needed
            && self.is_worth_keeping(&known, state.size)
        {
            // A merge needs it, which is worth an old session's room. For a new file only `diff` does.
            let room: Room = if known.was_absent { Room::Free } else { Room::OfOldSessions };
            state.source = self.pack.add(bytes, hash, &self.space, room).unwrap_or_default();
        }
        if !state.source.is_missing() {
            reading.copy.iter().for_each(LargeCopy::keep);
            self.count_version(&mut known, state.size);
        }
        // What others had a share in must be saved before the session changes it again.
        known.last = Some(*state).filter(|_| !shared);
        known.is_mixed |= shared;
        self.write(&Line::Close { path: name.path, after: Some(State::File(*state)), shared, file: None })?;
        self.known.insert(key, known);
        Ok(())
    }

    /// The open changed nothing, so all is as it was before.
    fn release(&mut self, key: super::PathKey, known: Known, before: Before) -> io::Result<()> {
        let last: Option<FileState> = Some(before.file).filter(|_| !before.is_new);
        match before.is_first {
            true => self.known.remove(&key),
            false => self.known.insert(key, Known { last, checkpoint: 0, ..known }),
        };
        match (before.copy, before.file.hash) {
            _ if !before.is_new => {}
            (Some(copy), _) => copy.release(),
            (None, Some(hash)) => self.pack.release(hash, before.file.source, &self.space)?,
            (None, None) => {}
        }
        Ok(())
    }
}

fn awaits_write_event(written: &Written, now: &FileState) -> bool {
    let mut befores = written.names.iter().filter_map(|name| name.before.as_ref());
    written.writes.is_some_and(|writes| !writes.while_open && !writes.while_closed)
        && written.busy_since.is_some_and(|since| since.elapsed() < LATER)
        && befores.any(|before| before.file.hash != now.hash)
}

/// For a file that only others have open now. If the counts meet, every close was the session's, so it is known which
/// writes came while the session had the file open.
fn was_written_only_outside(written: &Written) -> bool {
    let Some(writes) = written.writes.filter(|_| written.closes == written.opens) else { return false };
    // A change with no write went through a mapping, and may be anyone's. A database's shared memory holds no data.
    let is_shared_memory = |name: &Name| name.path.as_os_str().as_encoded_bytes().ends_with(b"-shm");
    !writes.while_open && (writes.while_closed || written.names.iter().all(is_shared_memory))
}

/// Whether `diff` or a merge could want the content that the session has just left at `path`.
fn is_content_needed(path: &Path, known: &Known, is_small: bool) -> bool {
    is_git_index(path) || git_directory_of(path).is_none() && (is_small || !known.was_absent)
}

pub(super) fn open_at(path: &Path) -> nix::Result<(File, Stat)> {
    let file: File = fs::open_exact(AT_FDCWD, path, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?.into();
    fs::stat(&file).map(|stat| (file, stat))
}

/// The regular file at `path`, if it has this inode. It is not opened if it cannot be read.
fn open_if(path: &Path, inode: u64, may_change_modes: bool) -> io::Result<Option<(Option<File>, Stat)>> {
    let is_it = |stat: &Stat| stat.is_file() && stat.id.inode == inode;
    if let Ok((file, stat)) = open_at(path) {
        return Ok(is_it(&stat).then_some((Some(file), stat)));
    }
    let mut tree: Tree = if may_change_modes { Tree::default() } else { Tree::read_only() };
    let found = tree.find(path)?.filter(|(_, stat)| is_it(stat));
    if !may_change_modes && found.as_ref().is_some_and(|(_, stat)| stat.mode & 0o400 == 0) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(found.map(|(handle, stat)| (fs::open_own(&handle, &stat).ok(), stat)))
}
