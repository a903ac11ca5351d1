//! Directories that a tool can make again, which undo skips.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base::{files, paths};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use rustc_hash::FxHashSet;
use sys::fs::{self, FileId, Stat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Saved,
    /// The rebuildable directory itself.
    Root,
    /// Below the rebuildable directory whose path has this length.
    Skipped(usize),
}

#[derive(Default)]
pub struct Rebuildable {
    /// A directory's name, and the files of which one must lie beside it.
    markers: BTreeMap<String, Vec<String>>,
    /// A directory's name, and the entries of which a tool makes one first.
    first_entries: BTreeMap<String, Vec<String>>,
    confirmed: FxHashSet<Vec<u8>>,
    /// The directories that no tool began. The answer is kept, or a session could change it by renaming an entry.
    refuted: FxHashSet<FileId>,
    /// The file that makes a directory of any name an environment, and the other entries that such a one has.
    environments: BTreeMap<String, Vec<String>>,
    confirmed_environments: FxHashSet<PathBuf>,
    /// Those that were there before the session, so that one which is made anew is not the session's to remove.
    pub old: FxHashSet<PathBuf>,
    /// Those of them in which the session has changed something.
    pub changed: FxHashSet<PathBuf>,
}

impl Rebuildable {
    pub fn new(markers: BTreeMap<String, Vec<String>>, environments: BTreeMap<String, Vec<String>>) -> Self {
        Self { markers, environments, ..Self::default() }
    }

    pub fn with_first_entries(self, first_entries: BTreeMap<String, Vec<String>>) -> Self {
        Self { first_entries, ..self }
    }

    /// An earlier session may have put `marker` beside a directory of the user's. So if the marker has changed since the
    /// directory got its first entry, that entry must be one that the tool makes.
    fn was_begun_by_tool(&self, directory: &Path, marker: &Path) -> nix::Result<bool> {
        let Some(usual) = str::from_utf8(paths::name(directory)).ok().and_then(|name| self.first_entries.get(name))
        else {
            return Ok(true);
        };
        let age = |entry: &files::Entry| {
            let stat: Stat = fs::stat_at(AT_FDCWD, &entry.path)?;
            let is_unusual: bool = !usual.iter().any(|name| name.as_bytes() == paths::name(&entry.path));
            Ok((if stat.id.born == 0 { stat.changed } else { stat.id.born }, is_unusual))
        };
        let ages: nix::Result<Vec<(i64, bool)>> = files::list(directory).and_then(|all| all.iter().map(age).collect());
        ages.map(|ages| {
            ages.into_iter().min().is_none_or(|(first, is_unusual)| {
                !is_unusual || fs::stat_at(AT_FDCWD, marker).is_ok_and(|marker| marker.changed <= first)
            })
        })
    }

    /// The environment that `path` is a part of. People keep sources in such a directory too, so one that holds
    /// anything else is none, and an entry that is added later is no part of it.
    pub fn environment_of<'p>(
        &self,
        path: &'p Path,
        granted: usize,
        vouches: impl Fn(&Path, &Path) -> bool,
    ) -> Option<&'p Path> {
        let is_one = |entry: &Path, directory: &Path, (marker, others): (&String, &Vec<String>)| {
            let is_listed =
                |entry: &Path| others.iter().chain([marker]).any(|name| name.as_bytes() == paths::name(entry));
            let holds_only_listed = || files::list(directory).is_ok_and(|all| all.iter().all(|it| is_listed(&it.path)));
            is_listed(entry)
                && (self.confirmed_environments.contains(directory)
                    || vouches(&directory.join(marker), directory) && holds_only_listed())
        };
        let steps = path.ancestors().zip(path.ancestors().skip(1));
        let mut steps = steps.take_while(|(_, directory)| paths::bytes(directory).len() > granted);
        let found =
            steps.find(|(entry, directory)| self.environments.iter().any(|kind| is_one(entry, directory, kind)));
        found.map(|(_, directory)| directory).filter(|directory| paths::git_directory_of(directory).is_none())
    }

    pub fn is_environment(&self, directory: &Path) -> bool {
        self.confirmed_environments.contains(directory)
    }

    /// Only the names after the first `granted` bytes count. `vouches` tells whether a marker speaks for a directory.
    pub fn coverage(&mut self, path: &Path, granted: usize, vouches: impl Fn(&Path, &Path) -> bool) -> Coverage {
        let by_name: Coverage = self.coverage_by_name(path, granted, &vouches);
        // Of two such directories, the outer one counts.
        let outer: &Path = match by_name {
            Coverage::Skipped(length) => paths::path(&paths::bytes(path)[..length]),
            Coverage::Root | Coverage::Saved => path,
        };
        match self.environment_of(outer, granted, vouches) {
            Some(directory) => {
                if !self.is_environment(directory) {
                    self.confirmed_environments.insert(directory.to_owned());
                }
                Coverage::Skipped(paths::bytes(directory).len())
            }
            None if self.is_environment(path) => Coverage::Root,
            None => by_name,
        }
    }

    fn coverage_by_name(&mut self, path: &Path, granted: usize, vouches: impl Fn(&Path, &Path) -> bool) -> Coverage {
        let whole = paths::bytes(path);
        let ends = (granted + 1..=whole.len()).filter(|&end| whole.get(end).is_none_or(|&byte| byte == b'/'));
        for directory in ends.map(|end| paths::path(&whole[..end])) {
            let Some(markers) = str::from_utf8(paths::name(directory)).ok().and_then(|name| self.markers.get(name))
            else {
                continue;
            };
            if !markers.is_empty() && !self.confirmed.contains(paths::bytes(directory)) {
                let id: nix::Result<FileId> = fs::stat_at(AT_FDCWD, directory).map(|stat| stat.id);
                if id.is_ok_and(|id| self.refuted.contains(&id)) {
                    continue;
                }
                let markers = markers.iter().map(|marker| directory.with_file_name(marker));
                let answer = |marker: PathBuf| match id {
                    Err(Errno::ENOENT) => Ok(true),
                    _ => self.was_begun_by_tool(directory, &marker),
                };
                let answers: Vec<nix::Result<bool>> = markers.filter(|it| vouches(it, directory)).map(answer).collect();
                if !answers.contains(&Ok(true)) {
                    self.refuted.extend(id.ok().filter(|_| answers.contains(&Ok(false))));
                    continue;
                }
                self.confirmed.insert(paths::bytes(directory).to_vec());
            }
            // A branch may be called `node_modules`.
            return match base::paths::git_directory_of(directory) {
                Some(_) => Coverage::Saved,
                None if directory == path => Coverage::Root,
                None => Coverage::Skipped(paths::bytes(directory).len()),
            };
        }
        Coverage::Saved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_named_directories_below_the_grant_are_skipped() {
        let markers = [("node_modules".to_owned(), vec![]), ("target".to_owned(), vec!["Cargo.toml".to_owned()])];
        let mut rebuildable = Rebuildable::new(markers.into(), BTreeMap::new());
        let mut of = |path: &str, granted: &str| {
            rebuildable.coverage(Path::new(path), granted.len(), |marker, _| marker == Path::new("/w/Cargo.toml"))
        };
        assert_eq!(of("/w/a/node_modules/x", "/w"), Coverage::Skipped(17));
        assert_eq!(of("/w/target", "/w"), Coverage::Root);
        assert_eq!(of("/w/src/target/x", "/w"), Coverage::Saved);
        assert_eq!(of("/node_modules/w/x", "/node_modules/w"), Coverage::Saved);
        assert_eq!(of("/w/node_modules/x", "/w/node_modules"), Coverage::Saved);
        assert_eq!(of("/w/.git/refs/heads/node_modules/x", "/w"), Coverage::Saved);
    }
}
