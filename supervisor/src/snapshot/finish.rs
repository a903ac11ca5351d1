//! Ends the recording of a session, and lists what it changed.

use anyhow::{Context, anyhow};
use base::files;
use base::logging::LogError;
use base::paths::git_directory_of;
use base::progress::Progress;
use base::state::SessionDir;
use base::text::say;
use store::cap::{Store, size_of};
use store::journal::Journal;
use store::{Change, Closed, Recorder, Tree};

use crate::snapshot::history::Histories;

/// A session with a longer journal or more bytes in all is compressed later, so that its end does not wait.
const ARCHIVED_AT_ONCE: (u64, u64) = (160 << 10, 2 << 20);

/// Marks the session as ended. Returns its changes, sorted.
pub fn finish(recorder: &Recorder, store: &Store, session: &SessionDir) -> anyhow::Result<Vec<Change>> {
    let closed: Closed = recorder.close();
    if let Some(warning) = &closed.warning {
        say(warning);
    }
    if !closed.directory.is_dir() {
        // The size of the journal tells a later undo that there were changes. The mark may have no place left either.
        session.mark_ended(None, closed.journal_size).log_error();
        return Err(anyhow!("the session's snapshots were removed from the state directory"));
    }

    if closed.journal_size > ARCHIVED_AT_ONCE.0 {
        // What the recorder has just freed lies in other threads' arenas, where the replay could not use it.
        sys::libraries::return_free_memory();
    }
    let histories: Histories = Histories::replay(&[Journal::just_written(&closed.directory)], 0, Tree::default())?;
    let listed = histories.sorted().into_iter().filter(|&index| histories.is_listed(index));
    let change = |index: u32| Some(Change { kind: histories.kind(index)?, path: histories[index].path.clone() });
    let changes: Vec<Change> = listed.filter_map(change).collect();
    // What one command made and a later one removed can still be had from a checkpoint.
    let has_history: bool = histories.list.iter().any(|one| one.has_versions && git_directory_of(&one.path).is_none());
    drop(histories);

    let is_kept: bool = has_history || !changes.is_empty();
    if !is_kept {
        files::remove_tree(&closed.directory)?;
    }
    let changed: usize = changes.iter().filter(|change| git_directory_of(&change.path).is_none()).count();
    seal(&closed, store, session, changed, is_kept).map(|()| changes)
}

/// The same for an undo, which knows how many paths it `changed`.
pub fn finish_undo(recorder: &Recorder, store: &Store, session: &SessionDir, changed: usize) -> anyhow::Result<()> {
    seal(&recorder.close(), store, session, changed, true)
}

fn seal(closed: &Closed, store: &Store, session: &SessionDir, changed: usize, is_kept: bool) -> anyhow::Result<()> {
    closed.give_back_room()?;
    session.mark_ended(Some(changed), if is_kept { closed.journal_size } else { 0 })?;
    let is_small: bool = closed.journal_size <= ARCHIVED_AT_ONCE.0 && size_of(&closed.directory) <= ARCHIVED_AT_ONCE.1;
    // If that fails, the raw files serve until `gc` tries again.
    if !is_kept || is_small && super::collect::archive(store, session, &mut Progress::hidden()).unwrap_or(false) {
        return Ok(());
    }
    closed.sync().context("cannot write the snapshots to the disk")
}
