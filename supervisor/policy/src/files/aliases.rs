//! Extends the protection of a path to the other paths that it leads to.

use std::path::{Path, PathBuf};

use base::paths;

use super::{Access, Assume, FilePolicy, Scope};
use crate::mixed::MixedFile;
use crate::path_set::Pattern;
use crate::rule::Decision;

/// A protected name that leads elsewhere, by a symlink.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Link {
    pub name: PathBuf,
    pub real: PathBuf,
    /// The symlinks that lead from the one to the other.
    pub on_the_way: Vec<PathBuf>,
    /// Some of those paths lie outside the protected directory that holds the name.
    pub leads_out: bool,
    /// Without this, only the links on the way are protected.
    pub closes_target: bool,
    /// It leads to a regular file, which is then used under this name.
    pub is_file: bool,
}

/// People switch a file off with a link to `/dev/null`, which must not close that to the session.
pub fn is_kernels(target: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|top| target.starts_with(top)) && !target.starts_with("/dev/shm")
}

impl FilePolicy {
    /// Whether a rule protects `name`, and does not exempt it.
    pub fn protects(&self, name: &Path) -> bool {
        let rules = self.rules.iter().filter(|(rule, _)| rule.decision != Decision::Allow);
        let mut scopes = rules.map(|(_, rule)| &rule.scope).chain(self.mixed.iter().map(|mixed| &mixed.scope));
        scopes.any(|scope| scope.protects(name))
    }

    /// Whether a rule against reading `name` matches `path` too, and makes an exception of it.
    pub fn exempts(&self, path: &Path, name: &Path) -> bool {
        let rules = self.rules.iter().filter(|(rule, it)| rule.decision != Decision::Allow && it.on_read);
        rules.map(|(_, it)| &it.scope).any(|it| it.protects(name) && it.paths.contains(path) && it.is_excepted(path))
    }

    fn scopes_that_protect(&mut self, name: &Path) -> impl Iterator<Item = &mut Scope> {
        let rules = self.rules.iter_mut().filter(|(rule, _)| rule.decision != Decision::Allow);
        let scopes = rules.map(|(_, rule)| &mut rule.scope).chain(self.mixed.iter_mut().map(|mixed| &mut mixed.scope));
        scopes.filter(move |scope| scope.protects(name))
    }

    /// Gives the path `relative` in every directory the protection of `name`.
    pub fn alias_everywhere(&mut self, name: &Path, relative: &Path) {
        let plain: PathBuf = paths::join(Path::new("/"), paths::bytes(relative));
        let Some(plain) = plain.to_str().filter(|plain| *plain != "/") else { return };
        let glob: Option<String> = Some(format!("**{}", globset::escape(plain).replace('\\', "\\\\")));
        let pattern = Pattern { base: self.workspace.clone(), glob, anywhere: true };
        // An escaped glob always compiles.
        self.scopes_that_protect(name).for_each(|scope| drop(scope.paths.add(pattern.clone())));
    }

    pub fn protect_target(&mut self, link: &Link) {
        if link.leads_out {
            for scope in self.scopes_that_protect(&link.name) {
                if link.closes_target {
                    scope.paths.add_target(link.real.clone(), &link.name);
                }
                link.on_the_way.iter().for_each(|link| scope.paths.add_link(link.clone()));
            }
        }
        if link.is_file {
            self.link_file(&link.name, &link.real);
        }
    }

    /// Whether the session can do more by way of the target of `link` than by way of its name.
    pub fn is_open_behind(&self, link: &Link) -> bool {
        let allows = |path: &Path, access: Access<'_>| self.decide(path, access, &Assume(false)).allows();
        link.on_the_way.iter().chain([&link.real]).any(|path| self.is_writable(path))
            || allows(&link.real, Access::Read) && !allows(&link.name, Access::Read)
    }

    /// Lifts the exemptions of the regular file `real`, to which the symlink `name` leads.
    fn link_file(&mut self, name: &Path, real: &Path) {
        let ruling: Vec<&MixedFile> = self.mixed_rules(name, &Assume(false));
        let ids: Vec<String> = ruling.iter().map(|mixed| mixed.rule.id.to_string()).collect();
        for mixed in self.mixed.iter_mut().filter(|mixed| ids.iter().any(|id| *id == mixed.rule.id)) {
            mixed.scope.linked.add_tree(real.to_owned());
        }
    }

    /// Gives `real` the protection of `name`, since a setting puts it in the place of `name`.
    pub fn alias(&mut self, name: &Path, real: &Path, links: &[PathBuf]) {
        for scope in self.scopes_that_protect(name) {
            if !is_kernels(real) {
                scope.paths.add_tree(real.to_owned());
            }
            links.iter().for_each(|link| scope.paths.add_link(link.clone()));
        }
    }
}
