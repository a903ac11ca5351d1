//! Turns repeats of an event into a count.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::Entry;

/// How often an event is written in full: in a row by one process, and by all together.
const FROM_ONE: u64 = 3;
const FROM_ALL: u64 = 256;
const MAX_KNOWN: usize = 1024;
/// Others, such as approvals, are rare and each one matters.
const ACTIONS: [&str; 6] = ["exec", "read", "write", "connect", "process", "syscall"];

/// The last of some repeats, and how many they were.
pub type Folded = (Entry, u64);

struct Known {
    entry: Entry,
    written: u64,
    in_a_row: u64,
    folded: u64,
    is_recent: bool,
}

#[derive(Default)]
pub struct Folder {
    known: HashMap<u64, Known>,
    hasher: RandomState,
}

fn identity(entry: &Entry) -> [&str; 5] {
    [&entry.exe, &entry.action, &entry.call, &entry.target, &entry.rule]
}

fn is_repeat(a: &Entry, b: &Entry) -> bool {
    identity(a) == identity(b)
        && (a.verdict, &a.command, &a.refusal, &a.details) == (b.verdict, &b.command, &b.refusal, &b.details)
}

impl Folder {
    /// Counts `entry` if it need not be written.
    pub fn absorbs(&mut self, entry: &Entry) -> bool {
        let Some(known) = self.known.get_mut(&self.hasher.hash_one(identity(entry))) else { return false };
        let is_flood: bool = known.written >= FROM_ALL || known.entry.pid == entry.pid && known.in_a_row >= FROM_ONE;
        if !is_flood || !is_repeat(&known.entry, entry) {
            return false;
        }
        (known.entry.pid, known.folded, known.is_recent) = (entry.pid, known.folded + 1, true);
        true
    }

    /// Takes note of an entry that was written. Returns the counts that had to make room for it.
    pub fn note(&mut self, entry: Entry) -> Vec<Folded> {
        if !ACTIONS.contains(&&*entry.action) {
            return Vec::new();
        }
        let key: u64 = self.hasher.hash_one(identity(&entry));
        if let Some(known) = self.known.get_mut(&key).filter(|known| is_repeat(&known.entry, &entry)) {
            known.in_a_row = if known.entry.pid == entry.pid { known.in_a_row + 1 } else { 1 };
            (known.entry.pid, known.written, known.is_recent) = (entry.pid, known.written + 1, true);
            return Vec::new();
        }
        let mut evicted: Vec<Known> = Vec::new();
        if self.known.len() >= MAX_KNOWN {
            // A flood stays folded while other events pass through.
            self.known.retain(|_, known| known.folded > 0);
            if self.known.len() >= MAX_KNOWN / 2 {
                evicted.extend(self.known.drain().map(|(_, known)| known));
            }
        }
        evicted.extend(self.known.insert(key, Known { entry, written: 1, in_a_row: 1, folded: 0, is_recent: true }));
        evicted.into_iter().filter(|known| known.folded > 0).map(|known| (known.entry, known.folded)).collect()
    }

    /// Returns the counts since the last time, and forgets the events that have not come up since then.
    pub fn flush(&mut self) -> Vec<Folded> {
        self.known.retain(|_, known| std::mem::take(&mut known.is_recent));
        let counted = self.known.values_mut().filter(|known| known.folded > 0);
        counted.map(|known| (known.entry.clone(), std::mem::take(&mut known.folded))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_event_is_written_or_counted_and_the_first_of_its_kind_is_written() {
        let mut random = fastrand::Rng::with_seed(6);
        for kinds in [1, 5, 700, 3000] {
            let mut folder = Folder::default();
            let (mut happened, mut told, mut lines) = (vec![0_u64; kinds], vec![0_u64; kinds], 0);
            let mut tell = |(entry, count): Folded| {
                told[entry.target.parse::<usize>().unwrap()] += count;
                lines += 1;
            };
            for _ in 0..4000 {
                let (kind, pid) = (random.usize(..kinds), random.i32(..3).max(0));
                for _ in 0..random.u8(1..9) {
                    let entry = Entry { pid, action: "read".into(), target: kind.to_string(), ..Entry::default() };
                    happened[kind] += 1;
                    if folder.absorbs(&entry) {
                        assert!(happened[kind] > FROM_ONE);
                    } else {
                        tell((entry.clone(), 1));
                        folder.note(entry).into_iter().for_each(&mut tell);
                    }
                }
                if random.u16(..2000) == 0 {
                    folder.flush().into_iter().for_each(&mut tell);
                }
                assert!(folder.known.len() <= MAX_KNOWN);
            }
            folder.flush().into_iter().for_each(&mut tell);
            assert_eq!(happened, told);
            assert!(kinds > 1 || lines < 300, "{lines}");
        }
    }
}
