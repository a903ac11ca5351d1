//! Whether putting a `.git` folder back would leave a sound repository.

use std::path::Path;
use std::time::SystemTime;

use bstr::ByteSlice;

use super::journal::{Image, Journal};
use super::plan::Step;
use crate::{files, paths};

/// Objects harm nothing, later commits may rest on them, and they keep the session's commits reachable by id.
pub fn is_in_old_object_store(path: &Path, journal: &Journal) -> bool {
    let is_new = |path: &Path| journal.versions(path).is_some_and(|versions| versions[0].state.is_absent());
    let is_beside = |folder: &Path, name: &str| {
        let file = folder.with_file_name(name);
        file.exists() || journal.versions(&file).is_some()
    };
    let is_store = |folder: &Path| {
        paths::name(folder) == b"objects" && !is_new(folder) && is_beside(folder, "HEAD") && is_beside(folder, "config")
    };
    super::git_folder_of(path).is_some() && path.ancestors().skip(1).any(is_store)
}

/// `steps` are those in `folder`. `ended` is when the session did.
pub fn can_go_back(folder: &Path, steps: &[&Step], journal: &Journal, ended: Option<SystemTime>) -> bool {
    // Git has moved the refs into this file since, and it would hide the ones that we put back or remove.
    let packed = folder.join("packed-refs");
    let written = packed.metadata().and_then(|file| file.modified()).ok();
    let is_repacked =
        journal.versions(&packed).is_none() && written.zip(ended).is_some_and(|(written, ended)| written > ended);
    let holds_later_work = |step: &&Step| {
        let entries = step.image.is_absent().then(|| files::list(&step.path).ok()).flatten();
        entries.is_some_and(|entries| entries.iter().any(|entry| journal.versions(&entry.path).is_none()))
    };
    !is_repacked && !steps.iter().any(holds_later_work) && has_objects_for_refs(folder, steps, journal)
}

fn has_objects_for_refs(folder: &Path, steps: &[&Step], journal: &Journal) -> bool {
    let restores_objects =
        steps.iter().any(|step| !step.image.is_absent() && paths::within(&step.path, &folder.join("objects")));
    let Some(git) = git2::Repository::open_bare(folder).ok().filter(|_| !restores_objects) else { return true };
    let is_there = |line: &[u8]| {
        let id = line.get(..40).and_then(|id| str::from_utf8(id).ok()?.parse::<git2::Oid>().ok());
        id.is_none_or(|id| git.odb().is_ok_and(|objects| objects.exists(id)))
    };
    steps.iter().all(|step| match (&step.image, paths::below(&step.path, folder)) {
        (Image::File { content, .. }, Some(name))
            if name.starts_with(b"refs/") || name == b"packed-refs" || name == b"HEAD" =>
        {
            journal.bytes(content).is_ok_and(|text| ByteSlice::lines(&text[..]).all(is_there))
        }
        _ => true,
    })
}
