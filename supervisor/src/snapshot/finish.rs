//! Notes how a session left each path, so that undo can tell the session's work from someone else's.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::journal::{self, Image, Journal};
use super::tree::{Print, Tree, staged};
use super::{Change, Kind, Recorder};
use crate::sys::fs::{handle_path, stat};

/// Returns the session's changes, sorted.
pub fn finish(recorder: &Recorder) -> anyhow::Result<Vec<Change>> {
    let journal = Journal::read(recorder.folder())?;
    let (mut tree, mut changes, mut left) = (Tree::default(), Vec::new(), Vec::new());
    for (path, image) in &journal.saved {
        let mut print = tree.print(path)?;
        if tree.is_as_saved(path, &print, image, &journal)? {
            print = Print::Untouched;
        } else if let Some(own) = recorder.own_index(path).and_then(|handle| own_index(handle, image, &journal)) {
            print = own;
        } else if matches!(print, Print::File { .. })
            && tree.find(path)?.is_some_and(|(_, now)| !recorder.has_touched(now.id))
        {
            print = Print::Foreign;
        }
        let kind = match (image, &print) {
            (_, Print::Untouched | Print::Foreign) => None,
            (Image::Absent { .. }, _) => Some(Kind::Created),
            (_, Print::Absent) => Some(Kind::Deleted),
            _ => Some(Kind::Modified),
        };
        changes.extend(kind.map(|kind| Change { path: path.clone(), kind }));
        left.push((path.as_path(), print));
    }
    match left.iter().all(|(_, print)| *print == Print::Untouched) {
        true => journal.discard(),
        false => journal::write_left(recorder.folder(), left),
    }?;
    Ok(changes)
}

/// The last index that the session itself wrote. An editor's `git status` may have replaced it since.
fn own_index(handle: &std::os::fd::OwnedFd, image: &Image, journal: &Journal) -> Option<Print> {
    let before = || {
        let Image::File { store, offset, size, .. } = image else { return None };
        let mut copy = File::from(memfd_create(c"index", MFdFlags::MFD_CLOEXEC).ok()?);
        io::copy(&mut journal.content(store, *offset, *size).ok()?, &mut copy).ok()?;
        staged(&handle_path(&copy))
    };
    let (digest, mode) = (staged(Path::new(&handle_path(handle)))?, stat(handle).ok()?.permissions());
    Some(if before().as_ref() == Some(&digest) { Print::Untouched } else { Print::File { mode, digest } })
}
