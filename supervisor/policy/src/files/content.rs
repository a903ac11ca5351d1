//! Judges a change to a [mixed file](crate::mixed) by its content.

use std::path::{Path, PathBuf};

use base::{paths, text};

use super::{Access, Assume, FileFacts, FilePolicy};
use crate::git_config;
use crate::inspection::{Failure, Inspector};
use crate::mixed::{Format, MixedFile};
use crate::rule::{Layer, Verdict};

const MAX_NAMES: usize = 64;

/// The path that `file` names as `named`, if it is certain where that leads.
fn plain_target(file: &Path, named: &[u8], facts: &dyn FileFacts) -> Option<PathBuf> {
    let target: PathBuf = paths::join(file.parent().unwrap_or(file), named);
    let is_plain: bool = !named.iter().any(u8::is_ascii_control)
        // After a symlink, `..` cannot be resolved lexically, so it is allowed only at the start of the path.
        && !named.split(|&byte| byte == b'/').skip_while(|part| *part == b"..").any(|part| part == b"..")
        && facts.is_direct(&target)
        // What `/proc` will hold later cannot be checked now.
        && !paths::within(&target, Path::new("/proc"));
    is_plain.then_some(target)
}

impl FilePolicy {
    pub(super) fn by_content(&self, path: &Path, access: Access<'_>, facts: &dyn FileFacts) -> Option<Verdict<'_>> {
        let covering = || self.mixed_rules(path, facts).into_iter();
        let about =
            |mixed: &'_ MixedFile, detail: &str| (mixed.keys.format != Format::Opaque).then(|| detail.to_owned());
        match access {
            Access::Read | Access::Directory | Access::RemoveDirectory => None,
            Access::Metadata => covering().find(|it| it.keys.format == Format::Opaque).map(|it| (&it.rule).into()),
            Access::Write => covering()
                .next()
                .map(|mixed| Verdict::with(&mixed.rule, about(mixed, "its content cannot be judged this way"))),
            Access::Symlink(target) => {
                let names: Vec<PathBuf> = [path.to_owned()].into_iter().chain(facts.git_alias(path)).collect();
                let is_redirected = |mixed: &&MixedFile| {
                    !self.spares(mixed, path)
                        && names.iter().any(|name| mixed.scope.is_redirected_by(name, target, facts))
                };
                let found: &MixedFile = self.mixed.iter().find(is_redirected)?;
                Some(Verdict::about(&found.rule, "a symlink would hide its changes".to_owned()))
            }
            Access::Replace { old, new } if old == new => None,
            Access::Replace { old, new } => {
                covering().find_map(|mixed| match self.objection(mixed, path, (old, new), facts, facts.inspector()) {
                    Ok(objection) => objection.map(|detail| Verdict::with(&mixed.rule, about(mixed, &detail))),
                    Err(failure) => Some(failure.verdict()),
                })
            }
        }
    }

    pub fn objection(
        &self,
        mixed: &MixedFile,
        path: &Path,
        (old, new): (&[u8], &[u8]),
        facts: &dyn FileFacts,
        inspector: &dyn Inspector,
    ) -> Result<Option<String>, Failure> {
        match mixed.keys.format {
            Format::Opaque => Ok((old != new).then(String::new)),
            Format::GitLink => Ok(self.check_git_link(path, new, facts)),
            Format::GitConfig => {
                Ok(inspector.objection(&mixed.keys, old, new)?.or_else(|| self.check_work_tree(path, old, new, facts)))
            }
            _ => inspector.objection(&mixed.keys, old, new),
        }
    }

    /// Git names the working tree of each submodule. One outside the project would let a later `git reset` write there.
    fn check_work_tree(&self, path: &Path, old: &[u8], new: &[u8], facts: &dyn FileFacts) -> Option<String> {
        let named = |content: &[u8]| {
            let settings: Vec<git_config::Setting> = git_config::parse(content).ok()?;
            settings.into_iter().rfind(|(key, _)| key == b"core.worktree")?.1
        };
        let value: Vec<u8> = named(new).filter(|value| named(old).as_ref() != Some(value))?;
        let top: Option<&Path> = path.ancestors().filter(|above| paths::name(above) == b".git").last();
        let is_inside = |target: &PathBuf| {
            [top.and_then(Path::parent), Some(&self.workspace)].iter().flatten().any(|it| paths::within(target, it))
        };
        let target: Option<PathBuf> = plain_target(path, &value, facts).filter(is_inside);
        target.is_none().then(|| "it names a working tree outside the project".to_owned())
    }

    /// Returns an objection unless a `.git` or `commondir` file points to a directory whose hooks and config are
    /// protected.
    fn check_git_link(&self, path: &Path, content: &[u8], facts: &dyn FileFacts) -> Option<String> {
        if content.is_empty() {
            return None;
        }
        let line = content.strip_suffix(b"\n").unwrap_or(content);
        let named = line.strip_prefix(b"gitdir: ").unwrap_or(line);
        let objection = || Some(format!("it points git at {}", text::escape(named)));
        let Some(target) = plain_target(path, named, facts) else { return objection() };
        let guarded = |name: &str| {
            let file: PathBuf = target.join(name);
            [facts.git_alias(&file), Some(file)]
                .iter()
                .flatten()
                .any(|it| !self.decide(it, Access::Write, &Assume(true)).allows())
        };
        let is_sound: bool = ["hooks/pre-commit", "config", "config.worktree", "commondir"].into_iter().all(guarded);
        if is_sound { None } else { objection() }
    }

    fn spares(&self, mixed: &MixedFile, path: &Path) -> bool {
        mixed.spares_state && self.state.contains(path)
    }

    /// The rules for mixed files that cover `path` under one of its names. Each name counts by itself, so that a symlink
    /// with the name of a settings file does not make settings of a hook.
    pub fn mixed_rules(&self, path: &Path, facts: &dyn FileFacts) -> Vec<&MixedFile> {
        let mut found: Vec<&MixedFile> = self.mixed_rules_by_name(path, path, facts);
        match self.names_by_links(path) {
            Some(names) => found.extend(names.iter().flat_map(|name| self.mixed_rules_by_name(name, path, facts))),
            None => found.extend(self.mixed.iter().filter(|it| it.scope.covers(path, false, facts))),
        }
        // They lie in one list, whose order decides among them.
        found.sort_by_key(|&mixed| std::ptr::from_ref(mixed));
        found.dedup_by_key(|&mut mixed| std::ptr::from_ref(mixed));
        let is_asked = || {
            self.mask_of(path, false, facts)
                .is_some_and(|(_, mask)| mask.question.is_some() && facts.has_secrets_on_disk(mask))
        };
        for mixed in &mut found {
            *mixed = mixed.if_asked.as_deref().filter(|_| is_asked()).unwrap_or(mixed);
        }
        // A change that several rules object to is held back under the first.
        found.sort_by_key(|mixed| !mixed.rule.locked);
        found
    }

    /// The other names of `path`, also by way of several symlinks. It is `None` if they are too many to be judged apart.
    fn names_by_links(&self, path: &Path) -> Option<Vec<PathBuf>> {
        let of = |path: &Path| -> Vec<PathBuf> {
            self.mixed.iter().flat_map(|mixed| mixed.scope.paths.names_by_links(path).take(MAX_NAMES + 1)).collect()
        };
        let (mut names, mut pending): (Vec<PathBuf>, Vec<PathBuf>) = (Vec::new(), of(path));
        while let Some(name) = pending.pop() {
            if name != path && !names.contains(&name) {
                pending.extend(of(&name));
                names.push(name);
            }
            (names.len() < MAX_NAMES).then_some(())?;
        }
        Some(names)
    }

    /// The rules for the file at `path` when it is used as `name`.
    fn mixed_rules_by_name(&self, name: &Path, path: &Path, facts: &dyn FileFacts) -> Vec<&MixedFile> {
        let covering = |name: &Path| -> Vec<&MixedFile> {
            let covers = |MixedFile { scope, .. }: &MixedFile| {
                scope.covers(name, false, facts)
                    && (scope.paths.contains_by_name(name) || scope.paths.has_link(name))
                    // A grant of the real path must lift the rule for its other names too.
                    && !scope.writable.contains(path)
            };
            self.mixed.iter().filter(|it| covers(it) && !self.spares(it, name)).collect()
        };
        let mut found: Vec<&MixedFile> = covering(name);
        found.extend(facts.git_alias(name).iter().flat_map(|alias| covering(alias)));
        // A rule for all files of a directory gives way to one of the same layer that knows the file's harmless keys.
        // A list for dotenv files allows names that it does not know, which an agent's own variables may be among.
        let knows = |mixed: &&&MixedFile| mixed.keys.harmless.is_some() && mixed.keys.format != Format::Dotenv;
        let knowing: Vec<Layer> = found.iter().filter(knows).map(|it| it.rule.layer).collect();
        found.retain(|mixed| {
            mixed.keys.format != Format::Opaque
                || !knowing.contains(&mixed.rule.layer)
                || mixed.scope.linked.contains(name)
        });
        found
    }

    /// Whether the verdict is a mixed file's objection to some content.
    pub fn is_about_content(&self, verdict: &Verdict<'_>) -> bool {
        let mut all = self.mixed.iter().flat_map(|mixed| mixed.if_asked.as_deref().into_iter().chain([mixed]));
        all.any(|mixed| std::ptr::eq(&mixed.rule, verdict.rule))
    }

    /// Whether `path` is a mixed file by a fixed path, which a program really loads, rather than by a glob on its name.
    pub fn is_named_mixed_file(&self, path: &Path) -> bool {
        self.mixed.iter().any(|mixed| mixed.scope.paths.names(path))
    }

    /// The files of which sessions have a version of their own. Only fixed paths can have one.
    pub fn with_private_keys(&self) -> impl Iterator<Item = &PathBuf> {
        self.mixed
            .iter()
            .filter(|mixed| mixed.keys.has_private_keys())
            .flat_map(|mixed| mixed.scope.paths.fixed_paths())
    }
}
