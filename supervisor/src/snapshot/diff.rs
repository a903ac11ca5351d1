//! A session's changes as a git diff, made in memory.

use std::path::{Path, PathBuf};

use git2::{Diff, DiffOptions, Index, ObjectType, Odb, Repository};

use super::archive::{file_mode, index_entry};
use super::journal::{Image, Journal, Left};
use super::plan::Selection;
use super::tree::{HASHED_SIZE, Print, Tree};
use crate::paths;
use crate::progress::Progress;

const SYMLINK: u32 = 0o120000;

/// A git mode and the bytes.
type Blob = (u32, Vec<u8>);
/// `Err` says why it cannot be shown.
type Side = Result<Option<Blob>, &'static str>;

fn before(image: &Image, journal: &Journal) -> anyhow::Result<Side> {
    Ok(match image {
        Image::File { content, .. } if content.size > HASHED_SIZE => Err("it is larger than 16 MiB"),
        Image::File { mode, content, .. } => Ok(Some((file_mode(*mode), journal.bytes(content)?))),
        Image::Symlink { target } => Ok(Some((SYMLINK, paths::bytes(target).to_vec()))),
        _ => Ok(None),
    })
}

/// As the session left it, or as it is now if the session has not ended.
fn after(path: &Path, left: Option<&Left>, journal: &Journal, tree: &mut Tree) -> anyhow::Result<Side> {
    let (print, bytes) = match left {
        Some(Left { state, content: Some(content), .. }) => (state.clone(), Some(journal.bytes(content)?)),
        Some(Left { state, .. }) if !matches!(state, Print::File { .. }) => (state.clone(), None),
        _ => match tree.look(path)? {
            look if left.is_some_and(|left| left.state != look.print) => {
                return Ok(Err("its new content was not kept, and has changed since"));
            }
            look => (look.print, look.bytes),
        },
    };
    Ok(match print {
        Print::File { mode, .. } => {
            bytes.map(|bytes| Some((file_mode(mode), bytes))).ok_or("it is larger than 16 MiB, or cannot be read")
        }
        Print::Symlink { target } => Ok(Some((SYMLINK, paths::bytes(&target).to_vec()))),
        _ => Ok(None),
    })
}

/// Calls `show` with the diff. Returns the changed files that are not in it, and why.
pub fn with_diff(
    journal: &Journal,
    selection: &Selection,
    workspace: &Path,
    binary: bool,
    show: impl FnOnce(&Diff<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<(PathBuf, &'static str)>> {
    let odb = Odb::new()?;
    let _memory = odb.add_new_mempack_backend(1)?;
    let git = Repository::from_odb(Odb::new()?)?;
    git.set_odb(&odb)?;
    let (left, mut indexes, mut omitted) = (journal.left()?, [Index::new()?, Index::new()?], Vec::new());
    let (mut tree, mut progress) = (Tree::default(), Progress::on_terminal());
    for (number, (path, versions)) in journal.saved.iter().enumerate() {
        progress.show("comparing", number, journal.saved.len());
        let left = left.as_ref().map(|left| &left[number]);
        let Some((image, _)) =
            selection.image(versions).filter(|_| selection.has(path) && super::git_folder_of(path).is_none())
        else {
            continue;
        };
        if left.is_some_and(|left| left.change.is_none() && (left.foreign || *image == versions[0].state)) {
            continue;
        }
        let sides =
            match (before(image, journal)?, after(path, left, journal, &mut tree)?, paths::below(path, workspace)) {
                (Ok(None), Ok(None), _) => continue,
                (.., None) => Err("it lies outside the workspace"),
                (Ok(old), Ok(new), Some(name)) => Ok((name, [old, new])),
                (Err(why), ..) | (_, Err(why), _) => Err(why),
            };
        let mut add = |(name, sides): (&[u8], [Option<Blob>; 2])| {
            let mut present = indexes.iter_mut().zip(sides).filter_map(|(index, side)| Some((index, side?)));
            present.try_for_each(|(index, (mode, bytes))| {
                index.add(&index_entry(name.to_vec(), mode, odb.write(ObjectType::Blob, &bytes)?))
            })
        };
        if let Err(why) = sides.and_then(|sides| add(sides).map_err(|_| "git cannot hold its name")) {
            omitted.push((path.clone(), why));
        }
    }
    drop((tree, progress));
    let [old, new] = indexes.map(|mut index| index.write_tree_to(&git).and_then(|id| git.find_tree(id)));
    let mut options = DiffOptions::new();
    let mut diff = git.diff_tree_to_tree(
        Some(&old?),
        Some(&new?),
        Some(options.show_binary(binary).old_prefix("a").new_prefix("b")),
    )?;
    if !binary {
        diff.find_similar(Some(git2::DiffFindOptions::new().renames(true).exact_match_only(true)))?;
    }
    show(&diff)?;
    Ok(omitted)
}
