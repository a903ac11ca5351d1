//! Stores the changes that were held back from servers, so that `supervise apply --allow` can release them.

use std::path::PathBuf;

use base::text::{self, say};
use enforce::held::{Held, HeldStore};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::stage::Landing;

const MAX_FILES: usize = 1000;
const MAX_TOTAL: usize = 64 << 20;

pub struct Keeper {
    store: HeldStore,
    /// The size and the digest of each record that was stored here.
    sizes: Mutex<FxHashMap<PathBuf, (usize, Option<String>)>>,
}

/// The files whose held changes a session has stored.
pub struct Kept {
    session: String,
    pub paths: FxHashSet<PathBuf>,
}

impl Kept {
    /// `keeps` tries to store one change in `session`.
    pub fn of(landing: &Landing, session: &str, keeps: impl Fn(&Held) -> bool) -> Self {
        let paths = landing.withheld.iter().filter(|held| keeps(held)).map(|held| held.path.clone());
        Self { session: session.to_owned(), paths: paths.collect() }
    }

    /// Says how to release them.
    pub fn advice(&self) -> Option<String> {
        let session: &str = Some(&self.session).filter(|_| !self.paths.is_empty())?;
        Some(format!(
            "The user can read a file with `supervise diff {session}`, and land it with `supervise apply {session} --allow PATH`."
        ))
    }
}

fn digest(held: &Held) -> Option<String> {
    serde_json::to_vec(held).ok().map(|bytes| base::sha256::digest(&bytes))
}

impl Keeper {
    pub fn new(store: HeldStore) -> Self {
        Self { store, sizes: Mutex::default() }
    }

    /// Stores a change in place of a server's earlier one to that file. Returns false if it cannot be stored.
    pub fn keep(&self, held: &Held) -> bool {
        let mut sizes = self.sizes.lock();
        let others = || sizes.iter().filter(|(path, _)| **path != held.path).map(|(_, (size, _))| size);
        let fits: bool = others().count() < MAX_FILES && others().sum::<usize>() + held.change.size() <= MAX_TOTAL;
        // A record that the broker made stays, since the session still sees that version of the file.
        let is_own =
            |stored: &Held| sizes.get(&held.path).is_some_and(|(_, own)| own.is_some() && *own == digest(stored));
        let is_free: bool = self.store.get(&held.path).is_ok_and(|stored| stored.as_ref().is_none_or(is_own));
        if !fits || !is_free {
            return false;
        }
        sizes.insert(held.path.clone(), (held.change.size(), digest(held)));
        let complain = |error: &std::io::Error| say(&format!("cannot keep {}: {error}", text::path(&held.path)));
        self.store.put(held).inspect_err(complain).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use enforce::held::{Change, Content};

    use super::*;

    #[test]
    fn a_servers_change_replaces_its_own_earlier_one_and_never_the_brokers() {
        let directory = tempfile::tempdir().unwrap();
        let (store, keeper) = (HeldStore(directory.path().into()), Keeper::new(HeldStore(directory.path().into())));
        let held = |content: &str| Held {
            masked: None,
            path: "/w/a".into(),
            rule: "r".into(),
            is_locked: false,
            is_staged: true,
            mode: 0o644,
            change: Change::Whole { old: None, new: Some(Content(content.into())) },
        };
        assert!(keeper.keep(&held("first")) && keeper.keep(&held("second")));
        store.put(&held("the broker's")).unwrap();
        assert!(!keeper.keep(&held("third")));
        assert_eq!(store.list().0, [held("the broker's")]);
    }
}
