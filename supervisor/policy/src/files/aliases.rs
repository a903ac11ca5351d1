//! Extends the protection of a path to the other paths that it leads to.

use std::path::{Path, PathBuf};

use base::paths;

use super::{Assume, FilePolicy, Scope};
use crate::mixed::MixedFile;
use crate::path_set::Pattern;
use crate::rule::Decision;

impl FilePolicy {
    /// Whether a rule protects `name`, and does not exempt it.
    pub fn protects(&mut self, name: &Path) -> bool {
        self.scopes_that_protect(name).next().is_some()
    }

    fn scopes_that_protect(&mut self, name: &Path) -> impl Iterator<Item = &mut Scope> {
        let rules = self.rules.iter_mut().filter(|(rule, _)| rule.decision != Decision::Allow);
        let scopes = rules.map(|(_, rule)| &mut rule.scope).chain(self.mixed.iter_mut().map(|mixed| &mut mixed.scope));
        scopes.filter(move |scope| scope.paths.contains(name) && !scope.is_excepted(name))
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

    /// Lifts the exemptions of the regular file `real`, to which the symlink `name` leads.
    pub fn link_file(&mut self, name: &Path, real: &Path) {
        // The link is the same settings file in another directory, as in the `CODEX_HOME` of a session.
        let has_own_rule = |mixed: &MixedFile| mixed.keys.harmless.is_some() && mixed.scope.paths.names(real);
        if paths::name(name) == paths::name(real) && self.mixed.iter().any(has_own_rule) {
            return;
        }
        let ruling: Vec<&MixedFile> = self.mixed_rules(name, &Assume(false));
        let ids: Vec<String> = ruling.iter().map(|mixed| mixed.rule.id.to_string()).collect();
        for mixed in self.mixed.iter_mut().filter(|mixed| ids.iter().any(|id| *id == mixed.rule.id)) {
            mixed.scope.linked.add_tree(real.to_owned());
        }
    }

    /// Gives `real` the protection of `name`, which leads to it by a symlink or a setting.
    pub fn alias(&mut self, name: &Path, real: &Path, links: &[PathBuf]) {
        for scope in self.scopes_that_protect(name) {
            scope.paths.add_tree(real.to_owned());
            links.iter().for_each(|link| scope.paths.add_link(link.clone()));
        }
    }
}
