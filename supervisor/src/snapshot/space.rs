//! One session's share of the store. It is reserved in steps, so that few changes wait for the store's lock.

use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::store::Store;
use crate::errands::Errands;

const STEP: u64 = 8 << 20;

pub struct Space {
    store: Store,
    folder: PathBuf,
    /// Outside Landlock: the broker cannot see other sessions.
    errands: Errands,
    /// What has been reserved, and what of that is not used.
    bytes: Mutex<(u64, u64)>,
}

impl Space {
    pub fn start(store: Store, folder: PathBuf) -> io::Result<Self> {
        Ok(Self { store, folder, errands: Errands::start()?, bytes: Mutex::default() })
    }

    pub fn limit(&self) -> u64 {
        self.store.limits.max_size
    }

    pub fn take(&self, bytes: u64) -> io::Result<()> {
        self.take_with(bytes, true)
    }

    pub fn take_if_free(&self, bytes: u64) -> io::Result<()> {
        self.take_with(bytes, false)
    }

    fn take_with(&self, wanted: u64, evicts: bool) -> io::Result<()> {
        let (reserved, spare) = &mut *self.bytes.lock();
        if let Some(missing) = wanted.checked_sub(*spare).filter(|&missing| missing > 0) {
            let reserve = |bytes: u64| {
                let (store, folder) = (self.store.clone(), self.folder.clone());
                let reserved = self.errands.run(move || store.reserve(&folder, bytes, evicts));
                reserved.ok_or_else(|| io::Error::other("the store's thread has ended"))?.map(|()| bytes)
            };
            let granted = reserve(missing + STEP.min(self.limit() / 64)).or_else(|_| reserve(missing))?;
            (*reserved, *spare) = (*reserved + granted, *spare + granted);
        }
        *spare -= wanted;
        Ok(())
    }

    pub fn give_back(&self, bytes: u64) {
        self.bytes.lock().1 += bytes;
    }

    /// At the end, on a thread that is not confined: counts the session by what it really holds.
    pub fn settle(&self) -> io::Result<()> {
        match std::mem::take(&mut *self.bytes.lock()) {
            (0, _) => Ok(()),
            (reserved, _) => self.store.settle(&self.folder, reserved),
        }
    }
}
