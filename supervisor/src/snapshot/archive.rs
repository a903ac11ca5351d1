//! The lasting store of a session's contents: a bare git repository, written when no call waits for it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use git2::{IndexEntry, IndexTime, ObjectType, Oid, Repository, RepositoryInitOptions, Signature};
use serde::{Deserialize, Serialize};

use super::INLINE_SIZE;
use super::journal::{Content, Journal, PACK, VERSION};
use crate::progress::Progress;
use crate::{files, paths};

const FOLDER: &str = "store.git";
const DRAFT: &str = "store.part";
/// In the repository's folder: the object that holds each content.
const OBJECTS: &str = "contents.json";
/// How much is held in memory for one git pack. A large session takes more, since a reader keeps each pack open.
const BATCH: RangeInclusive<u64> = 2 << 20..=32 << 20;
const FEW_PACKS: u64 = 64;

pub struct Archive {
    git: Repository,
    objects: HashMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Objects {
    v: u32,
    objects: HashMap<String, String>,
}

fn key(content: &Content) -> String {
    format!("{}:{}:{}", content.store, content.offset, content.size)
}

impl Archive {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let missing = |error| io::Error::other(format!("its saved content is missing ({error})"));
        let Objects { v, objects } =
            serde_json::from_slice(&fs::read(folder.join(FOLDER).join(OBJECTS)).map_err(missing)?)?;
        if v > VERSION {
            return Err(io::Error::other("a newer supervise saved its content"));
        }
        Ok(Self { git: Repository::open_bare(folder.join(FOLDER)).map_err(io::Error::other)?, objects })
    }

    pub fn copy(&self, content: &Content, out: &mut impl Write) -> io::Result<u64> {
        let id = self.objects.get(&key(content)).ok_or_else(|| io::Error::other("its saved content is missing"))?;
        let (id, odb) = id.parse().and_then(|id: Oid| Ok((id, self.git.odb()?))).map_err(io::Error::other)?;
        // Only a loose object can be streamed. A large one is loose, unless someone has run `git gc` here.
        match (content.size > INLINE_SIZE).then(|| odb.reader(id)).and_then(Result::ok) {
            Some((reader, size, _)) => io::copy(&mut reader.take(size as u64), out),
            None => {
                let object = odb.read(id).map_err(io::Error::other)?;
                out.write_all(object.data()).map(|()| object.len() as u64)
            }
        }
    }
}

/// A lock against a second writer, if the contents in `folder` are still raw.
pub fn lock_if_due(folder: &Path) -> io::Result<Option<File>> {
    match File::open(folder.join(PACK)) {
        Ok(pack) => Ok(pack.try_lock().is_ok().then_some(pack).filter(|_| folder.join(PACK).exists())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The raw files go only once the repository is on the disk, so a kill or a power cut at any point loses nothing.
pub fn write(journal: &Journal, workspace: &Path, progress: &mut Progress) -> anyhow::Result<()> {
    let (folder, draft) = (&journal.folder, journal.folder.join(DRAFT));
    if !folder.join(FOLDER).exists() {
        let _ = files::remove_tree(&draft);
        fill(journal, workspace, &draft, progress).inspect_err(|_| drop(files::remove_tree(&draft)))?;
        seal(folder)?;
        fs::rename(draft, folder.join(FOLDER))?;
        File::open(folder)?.sync_all()?;
    }
    for entry in files::list(folder)?.iter().filter(|entry| paths::name(&entry.path).starts_with(b"large-")) {
        fs::remove_file(&entry.path)?;
    }
    Ok(fs::remove_file(folder.join(PACK))?)
}

/// Makes every record and every file of the repository private, and syncs it.
fn seal(folder: &Path) -> io::Result<()> {
    let mut result = Ok(());
    files::search(folder, |entry| {
        let name = paths::name(&entry.path);
        if result.is_ok() && !name.starts_with(b"large-") && entry.path != folder.join(PACK) {
            let mode = fs::Permissions::from_mode(if entry.is_dir { 0o700 } else { 0o600 });
            result = File::open(&entry.path).and_then(|file| file.set_permissions(mode).and_then(|()| file.sync_all()));
        }
        true
    });
    result
}

/// A commit for each checkpoint, with the files as they were before it, and a last one with what the session left.
fn fill(journal: &Journal, workspace: &Path, draft: &Path, progress: &mut Progress) -> anyhow::Result<()> {
    let mut options = RepositoryInitOptions::new();
    let git =
        Repository::init_opts(draft, options.bare(true).mkpath(false).external_template(false).initial_head("main"))?;
    let _ = fs::remove_dir_all(draft.join("hooks"));
    // A second handle, since all that the first one writes goes to memory.
    let (odb, loose) = (git.odb()?, Repository::open_bare(draft)?);
    let memory = odb.add_new_mempack_backend(1000)?;
    let flush = |ids: &mut Vec<Oid>| -> Result<(), git2::Error> {
        let mut pack = git.packbuilder()?;
        ids.drain(..).try_for_each(|id| pack.insert_recursive(id, None))?;
        if pack.object_count() > 0 {
            pack.write(&draft.join("objects/pack"), 0o600)?;
        }
        memory.reset().and_then(|()| odb.refresh())
    };

    let left = journal.left()?.unwrap_or_default();
    let contents = journal.contents(&left);
    let total: u64 = contents.iter().map(|(.., content)| content.size).filter(|&size| size <= INLINE_SIZE).sum();
    let batch: u64 = (total / FEW_PACKS).clamp(*BATCH.start(), *BATCH.end());
    let (mut objects, mut pending, mut held) = (HashMap::<String, Oid>::new(), Vec::new(), 0);
    let mut trees: BTreeMap<u32, Vec<IndexEntry>> = BTreeMap::new();
    for (done, (checkpoint, path, mode, content)) in contents.iter().enumerate() {
        progress.show("compressing", done, contents.len());
        let id = match objects.get(&key(content)) {
            Some(id) => *id,
            None if content.size > INLINE_SIZE => {
                let odb = loose.odb()?;
                let mut writer = odb.writer(content.size as usize, ObjectType::Blob)?;
                journal.copy(content, &mut io::BufWriter::with_capacity(1 << 16, &mut writer))?;
                writer.finalize()?
            }
            None => {
                pending.push(odb.write(ObjectType::Blob, &journal.bytes(content)?)?);
                held += content.size;
                pending[pending.len() - 1]
            }
        };
        if held > batch {
            flush(&mut pending).map(|()| held = 0)?;
        }
        objects.insert(key(content), id);
        trees.entry(checkpoint.unwrap_or(u32::MAX)).or_default().push(index_entry(
            tree_path(path, workspace),
            file_mode(*mode),
            id,
        ));
    }
    flush(&mut pending)?;

    let (checkpoints, author) = (journal.checkpoints()?, Signature::now("supervise", "supervise@localhost")?);
    let (mut head, mut pack): (Option<git2::Commit<'_>>, _) = (None, git.packbuilder()?);
    for (number, entries) in trees {
        let mut index = git2::Index::new()?;
        // A name that git will not have in a tree is kept under its object's id.
        let renamed = |entry: &IndexEntry| index_entry(format!("other/{}", entry.id).into(), entry.mode, entry.id);
        entries.iter().try_for_each(|entry| index.add(entry).or_else(|_| index.add(&renamed(entry))))?;
        let message = match checkpoints.get((number as usize).wrapping_sub(1)) {
            Some(checkpoint) => format!("Before checkpoint {number}: {}", checkpoint.command),
            None => "As the session left them".to_owned(),
        };
        let tree = git.find_tree(index.write_tree_to(&git)?)?;
        let commit = git.commit(None, &author, &author, &message, &tree, &head.iter().collect::<Vec<_>>())?;
        // Not recursively, which would pack every file a second time.
        let mut inserted = pack.insert_object(commit, None).and_then(|()| pack.insert_object(tree.id(), None));
        tree.walk(git2::TreeWalkMode::PreOrder, |_, entry| {
            if entry.kind() == Some(ObjectType::Tree) && inserted.is_ok() {
                inserted = pack.insert_object(entry.id(), None);
            }
            git2::TreeWalkResult::Ok
        })
        .and(inserted)?;
        head = Some(git.find_commit(commit)?);
    }
    if let Some(head) = head {
        pack.write(&draft.join("objects/pack"), 0o600)?;
        git.reference("refs/heads/main", head.id(), true, "")?;
    }
    let objects = Objects { v: VERSION, objects: objects.into_iter().map(|(key, id)| (key, id.to_string())).collect() };
    files::private_file(&draft.join(OBJECTS))?
        .write_all(&serde_json::to_vec(&objects)?)
        .context("cannot write the list of contents")
}

pub fn file_mode(mode: u32) -> u32 {
    if mode & 0o100 == 0 { 0o100644 } else { 0o100755 }
}

pub fn index_entry(path: Vec<u8>, mode: u32, id: Oid) -> IndexEntry {
    let time = IndexTime::new(0, 0);
    IndexEntry {
        ctime: time,
        mtime: time,
        dev: 0,
        ino: 0,
        mode,
        uid: 0,
        gid: 0,
        file_size: 0,
        id,
        flags: 0,
        flags_extended: 0,
        path,
    }
}

/// `workspace/...` or `outside/...`, in plain ASCII, and with no name that means something to git.
fn tree_path(path: &Path, workspace: &Path) -> Vec<u8> {
    let (top, rest) =
        paths::below(path, workspace).map_or(("outside", &paths::bytes(path)[1..]), |rest| ("workspace", rest));
    let mut name = format!("{top}/").into_bytes();
    for (index, &byte) in rest.iter().enumerate() {
        let is_gits =
            name.ends_with(b"/") && rest[index..].get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".git"));
        match is_gits || !(byte.is_ascii_graphic() || byte == b' ') || b"%\\~".contains(&byte) {
            true => name.extend(format!("%{byte:02x}").bytes()),
            false => name.push(byte),
        }
    }
    name
}
