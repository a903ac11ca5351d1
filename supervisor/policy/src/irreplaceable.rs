//! The files that are saved for undo although they lie where undo saves nothing else, since no tool can make them again.

use std::path::Path;

use base::paths;

use super::path_set::PathSet;

/// A package manager fills a directory within this many nanoseconds of making it. A file that is newer has been edited.
pub const INSTALL_TIME: i64 = 30_000_000_000;

#[derive(Clone, Default)]
pub struct Irreplaceable {
    /// An agent's records of earlier conversations.
    pub records: PathSet,
    /// The names of the directories that hold installed packages.
    pub packages: Vec<String>,
}

impl Irreplaceable {
    /// Whether `path` is a file of an installed package. Caches lie there too, and packages that are about to be removed. Those have
    /// a name that is in `skipped`, or that starts with a dot or a tilde.
    pub fn is_in_package(&self, path: &Path, skipped: &[String]) -> bool {
        let is_one_of = |names: &[String], path: &Path| names.iter().any(|name| name.as_bytes() == paths::name(path));
        let is_cache = |path: &Path| matches!(paths::name(path), [b'.' | b'~', ..]) || is_one_of(skipped, path);
        let depth: Option<usize> = path.ancestors().position(|above| is_one_of(&self.packages, above));
        depth.is_some_and(|depth| depth >= 2 && !path.ancestors().take(depth).any(is_cache))
    }
}
