//! Follows the files that an operation has opened for writing, until `capture` can look at them.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use base::logging::LogError;
use nix::fcntl::{AT_FDCWD, readlinkat};
use sys::fs;
use sys::fs::Stat;

use super::capture::{UNSEEN_WRITER, open_at};
use super::transaction::{Planned, Writer};
use super::writers::{Name, WatchId, Written};
use super::{Log, PathKey, key_of};
use crate::journal::Line;
use crate::state::State;

/// With more files than this waiting to be looked at, the broker helps out.
const MAX_WAITING: usize = 512;

pub(super) fn has_writer(path: &Path) -> bool {
    open_at(path).is_ok_and(|(file, _)| fs::has_writer(file) == Some(true))
}

/// The kernel sends the event of a close before it stops counting the writer, and ext4 starts to write the file out in
/// between. So only a writer that stays is another one.
fn has_lasting_writer(path: &Path) -> bool {
    const STEP: Duration = Duration::from_micros(200);
    let start: Instant = Instant::now();
    while has_writer(path) {
        if start.elapsed() > UNSEEN_WRITER {
            return true;
        }
        std::thread::sleep(STEP);
    }
    false
}

impl Log {
    /// The session is about to touch a path whose file it has written, and which has not been looked at yet.
    pub(super) fn catch_up(&mut self, id: WatchId, path: &Path, now: Option<&Stat>) {
        self.writers.read_events();
        let Some(written) = self.writers.files.get_mut(&id) else { return };
        written.uses = written.uses.wrapping_add(1);
        if now.is_some_and(|now| now.is_file() && now.id.inode == written.inode) {
            let file: Option<File> = (!written.remnant.is_empty()).then(|| Some(open_at(path).ok()?.0)).flatten();
            written.is_shared |= file.is_some_and(|file| written.remnant.is_missing_from(&file));
            self.settle_if_quick(id);
            self.look_for_uncounted_writer(id, path);
            return;
        }
        written.names.retain(|name| name.path != path);
        self.give_up(path);
    }

    /// A file that seems closed may still have a writer. Then either the close that was counted was someone else's, or
    /// the descriptor that is still open is.
    pub(super) fn look_for_uncounted_writer(&mut self, id: WatchId, path: &Path) {
        let is_in_doubt = |written: &&mut Written| written.seems_closed() && !written.had_other_writer();
        if let Some(written) = self.writers.files.get_mut(&id).filter(is_in_doubt) {
            written.is_shared = if written.writes.is_some() { has_writer(path) } else { has_lasting_writer(path) };
            self.writers.read_events();
        }
    }

    /// Takes back the doubt about the removed files that have turned out to have had no other writer.
    pub(super) fn record_unshared(&mut self) {
        for id in self.writers.take_unshared() {
            // Without the line, undo brings the file back and says that it cannot tell whose it is.
            self.write(&Line::Unshared { file: id.0 }).log_error();
        }
    }

    /// The operation has happened.
    pub(super) fn adopt(&mut self, planned: Vec<Planned>, writer: Writer) {
        let mut written: Vec<WatchId> = Vec::new();
        let mut pending: Vec<(PathKey, Name, bool)> = Vec::new();
        for Planned { key, mut known, pending: name } in planned {
            if let Some(old) = self.known.get(&key) {
                // An arrival knows nothing of the path's past.
                known.was_absent = old.was_absent;
                // A path that the user's work has arrived at stays covered.
                known.is_rebuildable &= old.is_rebuildable;
                let ended: Option<WatchId> = old.watch.filter(|_| known.watch.is_none());
                if let Some(file) = ended.and_then(|id| self.writers.files.get_mut(&id)) {
                    file.names.retain(|name| key_of(&name.path) != key);
                }
            }
            written.extend(known.watch);
            pending.extend(name.map(|(name, is_shared)| (key, name, is_shared)));
            self.known.insert(key, known);
        }
        for (key, name, is_shared) in pending {
            written.extend(self.follow(key, name, is_shared, writer));
            if writer != Writer::Opened {
                self.help_out();
            }
        }
        if writer == Writer::Opened {
            // One open writes the file under all of its names.
            written.dedup();
            for id in written {
                self.writers.files.entry(id).and_modify(|file| file.count_open());
            }
            self.help_out();
        } else {
            // The operation itself may have written the file, with no open to count.
            for id in written {
                self.writers.files.entry(id).and_modify(|file| file.note_write(true));
            }
        }
    }

    /// Closes the change of anything but a regular file at once, and watches a regular file.
    fn follow(&mut self, key: PathKey, name: Name, is_shared: bool, writer: Writer) -> Option<WatchId> {
        let early: Option<(WatchId, bool)> = (writer == Writer::Opened).then(|| self.writers.watch(&name.path));
        let Ok(stat) = fs::stat_at(AT_FDCWD, &name.path) else {
            self.give_up(&name.path);
            return None;
        };
        if !stat.is_file() {
            let after: State = State::of(&stat, || readlinkat(AT_FDCWD, &name.path)).unwrap_or_default();
            // Without its line the change stays open, and undo keeps the path.
            self.write(&Line::Close { path: name.path, after: Some(after), shared: false, file: None }).log_error();
            return None;
        }
        let (id, is_new) = early.unwrap_or_else(|| self.writers.watch(&name.path));
        let is_open: bool = is_new && writer == Writer::Earlier && has_writer(&name.path);
        if is_new && writer == Writer::Earlier {
            self.writers.read_events();
        }
        let file = self.writers.files.get_mut(&id)?;
        // The session has not got the descriptor of a new file yet, so any bytes in it are someone else's.
        file.is_shared |= is_shared || is_new && writer == Writer::Opened && stat.size > 0;
        if is_new && writer == Writer::Earlier {
            // The session may have closed the file between the start of the watch and the lease.
            file.opens = u32::from(is_open || file.closes > 0);
        }
        file.mode.get_or_insert(stat.permissions() as u16);
        file.inode = stat.id.inode;
        file.names.push(name);
        self.known.entry(key).and_modify(|known| known.watch = Some(id));
        Some(id)
    }

    /// Keeps the number of watches small when files are written faster than the capturing thread reads them.
    fn help_out(&mut self) {
        let count: usize = self.writers.files.len();
        if self.suspended == 0 && count >= MAX_WAITING && count.is_multiple_of(MAX_WAITING) {
            self.writers.read_events();
            for id in self.writers.files.keys().copied().collect::<Vec<WatchId>>() {
                self.settle_if_quick(id);
            }
        }
    }
}
