//! Sets of paths: whole trees, and globs below a fixed directory.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base::paths;
use globset::{Candidate, Glob, GlobBuilder, GlobSet};
use rustc_hash::{FxHashMap, FxHashSet};

use super::backups;
use super::glob_prefilter::{GlobPrefilter, Pairs};

/// A fixed directory with an optional glob below it. The directory is not part of the glob, so a home directory with a
/// `[` or invalid UTF-8 in its name still matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub base: PathBuf,
    /// The glob, relative to `base`. If it is `None`, the pattern is `base` itself.
    pub glob: Option<String>,
    /// Whether the glob also applies outside `base`. Inside `base`, the components above it are ignored, so a workspace
    /// that lies in a `.cache` directory is not treated as a cache.
    pub anywhere: bool,
}

impl Pattern {
    pub fn tree(base: impl Into<PathBuf>) -> Self {
        Self { base: base.into(), glob: None, anywhere: false }
    }

    /// Returns patterns for the directories that lead to a match, starting at the first one that the glob names.
    pub fn parents(&self) -> Vec<Self> {
        let Some(glob) = &self.glob else { return Vec::new() };
        let named = |prefix: &&str| prefix.contains(|c| c != '*' && c != '/');
        glob.match_indices('/')
            .map(|(end, _)| &glob[..end])
            .filter(named)
            .map(|prefix| Self { glob: Some(prefix.to_owned()), ..self.clone() })
            .collect()
    }
}

#[derive(Clone)]
struct Globs {
    base: PathBuf,
    anywhere: bool,
    sources: Vec<Glob>,
    prefilters: Vec<GlobPrefilter>,
    /// It is compiled at first use, because most sessions never need most sets.
    compiled: OnceLock<Option<GlobSet>>,
}

#[derive(Clone)]
struct Target {
    path: PathBuf,
    /// The names of the symlinks that lead there.
    names: BTreeSet<PathBuf>,
}

/// A set of paths. A pattern in it covers what it matches, and everything below that.
#[derive(Clone, Default)]
pub struct PathSet {
    trees: Vec<PathBuf>,
    /// The trees that are in the set because a symlink leads to them, by their path in lower case. A repository can have
    /// thousands.
    targets: FxHashMap<Vec<u8>, Target>,
    /// Symlinks on the way to a tree. They matter only when the symlink itself is changed.
    links: FxHashSet<PathBuf>,
    globs: Vec<Globs>,
    /// Whether the set is used to refuse. Such a set ignores ASCII case, because some file systems open `.env` as
    /// `.ENV`.
    refuses: bool,
    exact: bool,
    covers_backups: bool,
}

impl PathSet {
    pub fn refusing() -> Self {
        Self { refuses: true, ..Self::default() }
    }

    /// Makes the set cover only its matches, and nothing below them.
    pub fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    /// Makes the set cover the backups of its files too.
    pub fn cover_backups(&mut self) {
        self.covers_backups = true;
    }

    pub fn add_tree(&mut self, tree: PathBuf) {
        if !self.has_tree(&tree) {
            self.trees.push(tree);
        }
    }

    /// Adds the tree at `path`, to which the symlink `name` leads. A repository or a session may have made that link.
    pub fn add_target(&mut self, path: PathBuf, name: &Path) {
        let key: Vec<u8> = paths::bytes(&path).to_ascii_lowercase();
        self.targets
            .entry(key)
            .or_insert_with(|| Target { path, names: BTreeSet::new() })
            .names
            .insert(name.to_owned());
    }

    fn targets_around(&self, path: &Path) -> Vec<&Target> {
        if self.targets.is_empty() {
            return Vec::new();
        }
        let lower: Vec<u8> = paths::bytes(path).to_ascii_lowercase();
        let found = paths::path(&lower).ancestors().filter_map(|above| self.targets.get(paths::bytes(above)));
        found.filter(|target| self.is_in(path, &target.path)).collect()
    }

    /// The names that `path` has by way of the symlinks of [`Self::add_target`].
    pub fn names_by_links<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        self.targets_around(path).into_iter().flat_map(move |target| {
            let rest: &[u8] = self.below(path, &target.path).unwrap_or_default();
            target.names.iter().map(move |name| paths::join(name, rest))
        })
    }

    /// Whether it would contain `path` without [`Self::add_target`].
    pub fn contains_by_name(&self, path: &Path) -> bool {
        let has = |path: &Path| {
            self.trees.iter().any(|it| self.is_in(path, it)) || self.globs.iter().any(|it| self.matches(it, path))
        };
        has(path) || self.originals_of(path).iter().any(|original| has(original))
    }

    /// The files of which `path` could be a backup, if the set covers backups.
    pub fn originals_of(&self, path: &Path) -> Vec<PathBuf> {
        if self.covers_backups { backups::originals_of(path) } else { Vec::new() }
    }

    /// The trees and the targets of symlinks.
    pub fn fixed_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.trees.iter().chain(self.targets.values().map(|target| &target.path))
    }

    pub fn has_tree(&self, tree: &Path) -> bool {
        self.trees.iter().any(|known| known.as_os_str() == tree.as_os_str())
    }

    pub fn add_link(&mut self, link: PathBuf) {
        self.links.insert(link);
    }

    pub fn has_link(&self, path: &Path) -> bool {
        !self.links.is_empty() && self.links.contains(path)
    }

    /// Whether a fixed path covers `path`. Globs are not considered.
    pub fn names(&self, path: &Path) -> bool {
        self.trees.iter().any(|tree| self.is_in(path, tree)) || !self.targets_around(path).is_empty()
    }

    pub fn add(&mut self, pattern: Pattern) -> Result<(), globset::Error> {
        let Pattern { base, glob, anywhere } = pattern;
        let Some(mut text) = glob else {
            self.add_tree(base);
            return Ok(());
        };
        if self.refuses {
            text.make_ascii_lowercase();
        }
        let glob = GlobBuilder::new(&text).literal_separator(true).build()?;
        self.add_globs(Globs {
            base,
            anywhere,
            sources: vec![glob],
            prefilters: GlobPrefilter::all_of(&text),
            compiled: OnceLock::new(),
        });
        Ok(())
    }

    fn add_globs(&mut self, new: Globs) {
        match self
            .globs
            .iter_mut()
            .find(|globs| globs.base.as_os_str() == new.base.as_os_str() && globs.anywhere == new.anywhere)
        {
            Some(globs) => {
                globs.sources.extend(new.sources);
                globs.prefilters.extend(new.prefilters);
                globs.compiled.take();
            }
            None => self.globs.push(new),
        }
    }

    pub fn add_all_of(&mut self, other: &Self) {
        other.trees.iter().for_each(|tree| self.add_tree(tree.clone()));
        self.links.extend(other.links.iter().cloned());
        self.add_globs_of(other);
    }

    pub fn add_globs_of(&mut self, other: &Self) {
        other.globs.iter().for_each(|globs| self.add_globs(globs.clone()));
    }

    pub fn is_empty(&self) -> bool {
        self.trees.is_empty() && self.globs.is_empty()
    }

    pub fn trees(&self) -> &[PathBuf] {
        &self.trees
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.contains_by_name(path) || !self.targets_around(path).is_empty()
    }

    /// The length of the deepest directory at or above `path` that a pattern names, which tells how specific it is.
    pub fn closest_match(&self, path: &Path) -> Option<usize> {
        let top = |globs: &Globs| path.ancestors().take_while(|above| self.matches(globs, above)).last();
        let trees = self.trees.iter().map(PathBuf::as_path).filter(|tree| self.is_in(path, tree));
        trees.chain(self.globs.iter().filter_map(top)).map(|found| paths::bytes(found).len()).max()
    }

    /// Returns the length of the longest fixed prefix that covers `path`.
    pub fn depth(&self, path: &Path) -> Option<usize> {
        let trees = self.trees.iter().filter(|tree| self.is_in(path, tree));
        let globs = self.globs.iter().filter(|globs| self.matches(globs, path));
        trees.chain(globs.map(|globs| &globs.base)).map(|base| paths::bytes(base).len()).max()
    }

    /// Whether one of the fixed paths lies at or below `directory`.
    pub fn reaches_into(&self, directory: &Path) -> bool {
        let bases = self.globs.iter().filter(|globs| !globs.anywhere).map(|globs| &globs.base);
        self.fixed_paths().chain(&self.links).chain(bases).any(|base| self.below(base, directory).is_some())
    }

    fn is_in(&self, path: &Path, tree: &Path) -> bool {
        self.below(path, tree).is_some_and(|rest| !self.exact || rest.is_empty())
    }

    #[inline]
    fn below<'a>(&self, path: &'a Path, root: &Path) -> Option<&'a [u8]> {
        let (start, rest) = paths::bytes(path).split_at_checked(paths::bytes(root).len())?;
        // Most roots share a prefix with the path, so comparing their last byte first rejects them sooner.
        let last = |bytes: &[u8]| bytes.last().map(u8::to_ascii_lowercase);
        if start.len() > 1 && rest.first().is_some_and(|&byte| byte != b'/') || last(start) != last(paths::bytes(root))
        {
            return None;
        }
        if self.refuses && start.eq_ignore_ascii_case(paths::bytes(root)) {
            return paths::below(path, paths::path(start));
        }
        paths::below(path, root)
    }

    fn matches(&self, globs: &Globs, path: &Path) -> bool {
        let outside = || paths::bytes(path).strip_prefix(b"/").filter(|_| globs.anywhere);
        let Some(rest) = self.below(path, &globs.base).or_else(outside).filter(|rest| !rest.is_empty()) else {
            return false;
        };
        let pairs: Pairs = Pairs::of_recent(rest);
        if !globs.prefilters.iter().any(|glob_prefilter| glob_prefilter.fits(pairs)) {
            return false;
        }
        let rest = match self.refuses && rest.iter().any(u8::is_ascii_uppercase) {
            true => Cow::Owned(rest.to_ascii_lowercase()),
            false => Cow::Borrowed(rest),
        };
        if !globs.prefilters.iter().any(|glob_prefilter| glob_prefilter.may_be_in(&rest, pairs)) {
            return false;
        }
        // A set too large to compile refuses everything, or grants nothing.
        let Some(set) = globs.compiled.get_or_init(|| GlobSet::new(&globs.sources).ok()) else { return self.refuses };
        let matches = |end: usize| set.is_match_candidate(&Candidate::from_bytes(&rest[..end]));
        matches(rest.len()) || !self.exact && (0..rest.len()).any(|end| rest[end] == b'/' && matches(end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn glob(base: &[u8], glob: &str) -> Pattern {
        Pattern { base: paths::path(base).into(), glob: Some(glob.to_owned()), anywhere: false }
    }

    #[test]
    fn odd_bytes_and_newlines_do_not_hide_a_match() {
        let mut set = PathSet::refusing();
        set.add(glob(b"/h[\xff", "**/.git/hooks")).unwrap();
        set.add(glob(b"/", "**/.env.*")).unwrap();
        assert!(set.contains(paths::path(b"/h[\xff/a\n\xfe/.git/hooks/x\n")));
        assert!(set.contains(paths::path(b"/a\n/.env.\xff")));
        assert!(!set.contains(paths::path(b"/a/.envoy/file")));
    }

    #[test]
    fn only_a_refusing_set_ignores_case() {
        for (mut set, folds) in [(PathSet::refusing(), true), (PathSet::default(), false)] {
            set.add(glob(b"/", "**/.env")).unwrap();
            set.add_tree("/home/.ssh".into());
            assert_eq!(set.contains(Path::new("/a/.ENV")), folds);
            assert_eq!(set.contains(Path::new("/home/.SSH/key")), folds);
        }
    }

    #[test]
    fn the_names_above_the_workspace_do_not_count() {
        let mut set = PathSet::default();
        set.add(Pattern { anywhere: true, ..glob(b"/h/.cache/work", "**/.cache") }).unwrap();
        assert!(set.contains(Path::new("/h/.cache/other/file")));
        assert!(set.contains(Path::new("/h/.cache/work/.cache/file")));
        assert!(!set.contains(Path::new("/h/.cache/work/file")));
    }

    #[test]
    fn parents_start_at_the_first_named_directory() {
        let parents = glob(b"/", "**/.git/hooks/**").parents();
        assert_eq!(parents, [glob(b"/", "**/.git"), glob(b"/", "**/.git/hooks")]);
    }
}
