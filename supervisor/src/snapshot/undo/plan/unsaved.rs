//! Adds the paths in rebuildable directories that an undo has to change although the journal does not have them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base::{files, paths};
use store::state::State;

use crate::snapshot::history::Histories;

/// The mode that package managers give their directories.
const DIRECTORY_MODE: u16 = 0o755;

/// Python rewrites its cache whenever anyone runs anything, so that counts as nobody's work.
pub(super) fn is_bytecode(path: &Path) -> bool {
    paths::bytes(path).ends_with(b".pyc") && path.parent().is_some_and(|parent| paths::name(parent) == b"__pycache__")
}

pub(super) fn adopt_bytecode(histories: &mut Histories) {
    let caches = histories.list.iter().filter(|one| one.is_rebuildable && paths::name(&one.path) == b"__pycache__");
    let entries: Vec<files::Entry> = caches.flat_map(|cache| files::list(&cache.path).unwrap_or_default()).collect();
    for entry in entries.iter().filter(|entry| !entry.is_dir && is_bytecode(&entry.path)) {
        let index: u32 = histories.find(&entry.path).unwrap_or_else(|| histories.add(&entry.path, true, false));
        histories[index].first = State::Absent;
        histories[index].is_changed = true;
    }
}

/// A patched file of a package is saved when it is deleted, and the directories that went with it are not.
pub(super) fn adopt_directories_of_patches(histories: &mut Histories, roots: &[PathBuf]) {
    let deleted = histories.list.iter().filter(|it| it.is_changed && it.first.file().is_some() && it.last.is_absent());
    let is_unsaved = |path: &&Path| roots.iter().any(|root| paths::within(path, root));
    let is_missing = |path: &&Path| path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let above = deleted.flat_map(|it| it.path.ancestors().skip(1).take_while(is_unsaved).take_while(is_missing));
    for directory in above.map(Path::to_owned).collect::<Vec<PathBuf>>() {
        if histories.find(&directory).is_none() {
            let index: u32 = histories.add(&directory, false, false);
            (histories[index].first, histories[index].last) = (State::Directory(DIRECTORY_MODE), State::Absent);
            histories[index].is_changed = true;
        }
    }
}
