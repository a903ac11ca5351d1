//! A bounded look at the upper levels of a directory, where programs keep their logins.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{files, paths};

const MAX_DEPTH: usize = 4;
/// The levels that must fit within the limits. Deeper ones are looked at as far as they fit.
const NEEDED_DEPTH: usize = 2;
const MAX_ENTRIES: usize = 4000;
const MAX_FILE_SIZE: u64 = 64 << 10;
const MAX_TOTAL_SIZE: usize = 1 << 20;
/// The extensions of files that hold settings or records, as opposed to code and documents.
const DATA: &str =
    "json yaml yml toml ini conf cfg config properties xml txt db sqlite sqlite3 dat kdbx token bak pickle pkl session";

/// A file that holds settings or records.
#[derive(Clone, Debug, Default)]
pub struct DataFile {
    pub path: PathBuf,
    /// Only its owner may read it, and it is not one of the files that a cache names by a hash.
    pub is_private: bool,
    /// It is empty for a large file, and for one that lies deep.
    pub content: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Overview {
    pub files: Vec<DataFile>,
    /// Whether there is a git repository below the directory.
    pub has_repositories: bool,
    /// Whether the directory could not be listed, or its first levels hold too much to look at.
    pub is_partial: bool,
}

impl Overview {
    pub fn of(directory: &Path) -> Self {
        let mut overview: Self = Self::default();
        let mut pending: VecDeque<(PathBuf, usize)> = VecDeque::from([(directory.to_owned(), 1)]);
        let (mut seen, mut size): (usize, usize) = (0, 0);
        while let Some((directory, depth)) = pending.pop_front() {
            let listed: nix::Result<Vec<files::Entry>> = files::list(&directory);
            overview.is_partial |= depth == 1 && listed.as_ref().is_err_and(|error| *error != nix::Error::ENOENT);
            for entry in listed.unwrap_or_default() {
                seen += 1;
                if seen > MAX_ENTRIES || size > MAX_TOTAL_SIZE {
                    overview.is_partial |= depth <= NEEDED_DEPTH;
                    return overview;
                }
                match paths::name(&entry.path) {
                    b".git" => overview.has_repositories |= depth > 1,
                    b"node_modules" | b"site-packages" => {}
                    _ if entry.is_dir => pending.extend((depth < MAX_DEPTH).then_some((entry.path, depth + 1))),
                    _ => overview
                        .files
                        .extend(DataFile::at(entry.path, depth).inspect(|file| size += file.content.len())),
                }
            }
        }
        overview
    }
}

impl DataFile {
    /// Takes the file for one of data, whatever its name.
    pub fn read(path: PathBuf) -> Self {
        let content: Vec<u8> = files::read_small(&files::real(&path), MAX_FILE_SIZE).unwrap_or_default();
        Self { path, content, ..Self::default() }
    }

    fn at(path: PathBuf, depth: usize) -> Option<Self> {
        let is_known: Option<bool> =
            path.extension().map(|found| DATA.split(' ').any(|known| found.eq_ignore_ascii_case(known)));
        let found: std::fs::Metadata = path.symlink_metadata().ok().filter(|it| it.is_file() && it.len() > 0)?;
        let is_named: bool = depth == 1 || is_known == Some(true);
        let is_private: bool = is_named && found.mode() & 0o044 == 0;
        if !is_known.unwrap_or(found.mode() & 0o111 == 0) && !is_private {
            return None;
        }
        let is_read: bool = is_named && depth <= NEEDED_DEPTH && found.len() <= MAX_FILE_SIZE;
        let content: Option<Vec<u8>> = is_read.then(|| files::read_small(&path, MAX_FILE_SIZE).ok()).flatten();
        Some(Self { path, is_private, content: content.unwrap_or_default() })
    }
}
