//! Notes how a session left each path, so that undo can tell the session's work from someone else's.

use std::os::fd::OwnedFd;

use super::journal::{Image, Journal, Left, Version};
use super::store::{Store, size_of};
use super::tree::{Print, Tree, staged};
use super::{Change, INLINE_SIZE, Kind, Recorder};
use crate::files;
use crate::progress::Progress;
use crate::state::SessionFolder;
use crate::sys::fs::{handle_path, stat};

/// A session that is larger is archived later, so that its end does not wait.
const ARCHIVED_AT_ONCE: (usize, u64) = (400, 2 << 20);

/// Returns the session's changes, sorted. With `for_diff`, their new content is kept too.
pub fn finish(
    recorder: &mut Recorder,
    store: &Store,
    session: &SessionFolder,
    for_diff: bool,
) -> anyhow::Result<Vec<Change>> {
    // One later content tells that a path has a history. A long session has too many to hold.
    let is_wanted = |taken: &[Version], later: &Version| taken.len() < 2 && matches!(later.state, Image::File { .. });
    let journal = Journal::read_some(recorder.folder(), is_wanted)?;
    let (mut tree, mut progress, mut left, mut has_room) =
        (Tree::default(), Progress::on_terminal(), Vec::new(), for_diff);
    for (done, (path, versions)) in journal.saved.iter().enumerate() {
        progress.show("noting the changes", done, journal.saved.len());
        let (first, look) = (&versions[0].state, tree.look(path)?);
        let own = recorder.own_index(path).and_then(own_index);
        let is_foreign = own.is_none() && look.file.is_some_and(|file| !recorder.has_touched(file));
        let state = own.unwrap_or(look.print);
        let is_same = tree.is_as_saved(path, &state, first, &journal)?;
        let change = match (first, &state) {
            _ if is_same || is_foreign => None,
            (Image::Absent { .. }, _) => Some(Kind::Created),
            (_, Print::Absent) => Some(Kind::Deleted),
            _ => Some(Kind::Modified),
        };
        let is_shown = has_room && change.is_some() && super::git_folder_of(path).is_none();
        let kept = look
            .bytes
            .filter(|bytes| is_shown && bytes.len() as u64 <= INLINE_SIZE)
            .map(|bytes| recorder.add_to_pack(&bytes, false));
        has_room &= !matches!(kept, Some(Err(_)));
        left.push(Left {
            state,
            change,
            foreign: (is_foreign || recorder.is_mingled(path)) && !is_same,
            content: kept.and_then(Result::ok),
        });
    }
    drop(tree);
    let has_refused =
        files::list(&journal.folder)?.iter().any(|entry| crate::paths::name(&entry.path).starts_with(b"refused-"));
    // What one command made and a later one removed can still be had from a checkpoint.
    let has_history =
        journal.saved.iter().any(|(path, versions)| versions.len() > 1 && super::git_folder_of(path).is_none());
    if has_refused || has_history || left.iter().any(|left| left.change.is_some() || left.foreign) {
        journal.write_left(&left)?;
    } else {
        files::remove_tree(&journal.folder)?;
    }
    recorder.space.settle()?;
    if journal.saved.len() <= ARCHIVED_AT_ONCE.0 && size_of(&journal.folder) <= ARCHIVED_AT_ONCE.1 {
        // If it fails, the raw files serve until `gc` tries again.
        let _ = store.archive(session, &mut progress);
    }
    let changes = journal.saved.into_iter().zip(left);
    Ok(changes.filter_map(|((path, _), left)| Some(Change { path, kind: left.change? })).collect())
}

/// The last index that the session itself wrote. An editor's `git status` may have replaced it since.
fn own_index(handle: &OwnedFd) -> Option<Print> {
    Some(Print::File { mode: stat(handle).ok()?.permissions(), digest: staged(&handle_path(handle))? })
}
