//! Which files a rule is about.

use std::path::{Path, PathBuf};

use base::paths;
use bstr::ByteSlice;
use wildmatch::WildMatch;

use super::{Fact, FileFacts};
use crate::masks::Mask;
use crate::path_set::PathSet;
use crate::programs::any_named;

/// The files that a rule is about.
#[derive(Clone, Default)]
pub struct Scope {
    pub paths: PathSet,
    /// The directories that lead to `paths`. A symlink at one of them would move the files out of scope.
    pub parents: PathSet,
    pub except: PathSet,
    /// Files that a symlink in `paths` leads to. They are used under that name, so nothing about their own exempts them.
    pub linked: PathSet,
    /// The names of files that are exempt, and of directories in which a match of `paths` is exempt.
    pub except_names: Vec<WildMatch>,
    pub except_in: Vec<WildMatch>,
    /// Paths that the user granted explicitly, which are exempt from the rule.
    pub readable: PathSet,
    pub writable: PathSet,
    pub unless: Vec<Fact>,
    /// For [`Fact::InOwnEntry`]: the name of the marker file, and the workspace.
    pub marker: Option<(String, PathBuf)>,
    /// For the same: the directory that has a subdirectory of records for each project.
    pub records: Option<PathBuf>,
    pub programs: Vec<WildMatch>,
    pub except_programs: Vec<WildMatch>,
    /// With a mask, the rule is only about files that hold secrets, and a masked copy of one can be read.
    pub mask: Option<Mask>,
}

impl Scope {
    pub fn is_limited(&self) -> bool {
        !self.programs.is_empty() || !self.except_programs.is_empty()
    }

    pub fn covers(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> bool {
        (self.paths.contains(path) || !reading && self.paths.has_link(path)) && self.applies(path, reading, facts)
    }

    pub(super) fn protects(&self, path: &Path) -> bool {
        self.paths.contains(path) && !self.is_excepted(path)
    }

    pub fn is_excepted(&self, path: &Path) -> bool {
        let is_named = |names: &[WildMatch], path: &Path| any_named(names, &[paths::name(path).to_vec()]);
        let is_around_match = |above: &Path| is_named(&self.except_in, above) && !self.paths.contains(above);
        let is_exempt: bool = self.except.contains(path)
            || is_named(&self.except_names, path)
            || self.paths.originals_of(path).iter().any(|original| is_named(&self.except_names, original))
            || !self.paths.names(path) && path.ancestors().skip(1).any(is_around_match);
        is_exempt && !self.linked.contains(path)
    }

    fn applies(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> bool {
        self.applies_to_any_content(path, reading, facts) && self.mask.as_ref().is_none_or(|it| facts.has_secrets(it))
    }

    pub(super) fn applies_to_any_content(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> bool {
        !(self.is_excepted(path)
            || self.writable.contains(path)
            || reading && self.readable.contains(path)
            || !self.programs.is_empty() && !any_named(&self.programs, facts.programs())
            || any_named(&self.except_programs, facts.programs())
            || self.unless.iter().any(|&fact| self.is_spared_by(fact, path, facts)))
    }

    fn is_spared_by(&self, fact: Fact, path: &Path, facts: &dyn FileFacts) -> bool {
        match fact {
            // The files that an agent really loads are listed by fixed path. A new checkout does not exempt those.
            Fact::InNewCheckout if self.paths.names(path) => false,
            Fact::InOwnEntry => {
                let is_marked = |entry: &Path, (name, workspace): &(String, PathBuf)| {
                    let content: Vec<u8> = facts.marker(&entry.join(name)).unwrap_or_default();
                    let mut named = content.lines().filter_map(|line| Some(line[line.find_byte(b'/')?..].trim_ascii()));
                    named.any(|named| paths::within(paths::path(named), workspace))
                };
                let entry: Option<&Path> = path.ancestors().take_while(|above| self.paths.contains(above)).last();
                entry.is_some_and(|entry| {
                    facts.owns_entry(entry)
                        || self.marker.iter().any(|marker| is_marked(entry, marker))
                        || self.records.iter().any(|records| facts.is_in_own_records(entry, records))
                })
            }
            _ => facts.holds(fact),
        }
    }

    pub(super) fn is_redirected_by(&self, link: &Path, target: &[u8], facts: &dyn FileFacts) -> bool {
        // If all names in the directory are guarded alike, a symlink to a sibling is harmless. `git init` creates one.
        let harmless = || {
            !target.contains(&b'/') && !target.starts_with(b".") && self.parents.contains(&link.with_file_name("\0"))
        };
        (self.paths.contains(link) || self.paths.reaches_into(link) || self.parents.contains(link) && !harmless())
            && self.applies(link, false, facts)
    }
}
