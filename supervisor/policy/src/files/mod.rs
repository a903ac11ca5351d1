//! The file policy: which files a session may read and change.

mod aliases;
mod content;
mod facts;
mod scope;

use std::path::{Path, PathBuf};

pub use aliases::{Link, is_kernels};
use base::paths;
use bstr::ByteSlice;
pub use facts::{Assume, Doubts, Fact, FileFacts, is_public_pem};
pub use scope::Scope;
use wildmatch::WildMatch;

use super::irreplaceable::Irreplaceable;
use super::landing::{REAL_WORKSPACE, REAL_WORKSPACE_PROBE};
use super::masks::Mask;
use super::mixed::MixedFile;
use super::path_set::PathSet;
use super::programs::any_named;
use super::rule::{Decision, Remedy, Rule, Rules, Verdict};

pub static GRANTED: Rule = Rule::allow("granted", "it lies in a granted path");
pub static OUTSIDE: Rule =
    Rule::block("not-granted", "it lies outside the workspace and the granted paths", Remedy::Grant);
pub static OUTSIDE_PROBE: Rule =
    Rule::block("not-granted", "it lies outside the workspace and the granted paths", Remedy::Grant).quietly();
static FOREIGN_TEMP: Rule =
    Rule::block("shared-temp", "in a shared temp directory a session may use only what it made", Remedy::Grant);
pub static SELF_PROTECTION: Rule = Rule::block("self-protection", "it belongs to supervise itself", Remedy::Never);
/// The broker gives a file such a name for a moment, with the content that the session may not see.
static DRAFT: Rule = Rule::block("self-protection", "it belongs to supervise itself", Remedy::Never).quietly();
static GRANT_ROOT: Rule =
    Rule::block("grant-root", "a later session would be granted whatever took this path's place", Remedy::Never);

static GIT_UNMASKED: Rule = Rule::fixed(
    "git-unmasked",
    Decision::Review,
    "git needs this file as it is, so the session would see values that are masked because they might be secrets",
    Remedy::By("answer the question, commit the file yourself, or pass --reveal NAME"),
);

static IMPORTABLE: Rule = Rule::block(
    "importable-worktree",
    "with this file, a program that you run beside the workspace would import the new directory",
    Remedy::By("give the worktree a name with a hyphen in it"),
);

/// A larger file is never recognised as a certificate, or as matching `HEAD`.
pub const MAX_COMPARED: u64 = 4 << 20;

/// A glob for the suffixes of the temporary files that agents and git write and then rename into place.
pub const TEMP_SUFFIXES: &str = "{.tmp,.tmp.*,.*.tmp,.lock}";

/// Strips a `.tmp.*` suffix, to get the file that a temporary file will replace. Other paths are returned unchanged.
pub fn without_temp_suffix(path: &Path) -> &Path {
    let (whole, name) = (paths::bytes(path), paths::name(path));
    let suffix = name.rfind(".tmp.").filter(|&start| start > 0).map_or(0, |start| name.len() - start);
    paths::path(&whole[..whole.len() - suffix])
}

/// Whether the rule refuses only because no grant covers the path.
pub fn lacks_grant(rule: &Rule) -> bool {
    [&OUTSIDE, &OUTSIDE_PROBE, &FOREIGN_TEMP].into_iter().any(|known| std::ptr::eq(rule, known))
}

/// Whether the rule lets git read a masked file as it is.
pub fn unmasks(rule: &Rule) -> bool {
    std::ptr::eq(rule, &GIT_UNMASKED)
}

/// Whether the rule comes from a profile, and so would apply to the same file in another directory.
pub fn goes_by_name(rule: &Rule) -> bool {
    !lacks_grant(rule) && rule.permit == Remedy::Grant
}

#[derive(Clone, Copy, Debug)]
pub enum Access<'a> {
    Read,
    /// Create a file, write to it in place, or give it another name.
    Write,
    /// Remove a directory or move it away. Its contents are judged separately.
    RemoveDirectory,
    /// Change its mode, owner, times or attributes.
    Metadata,
    /// Create an empty directory.
    Directory,
    /// Put a symlink with this target here.
    Symlink(&'a [u8]),
    /// Replace the whole content. A missing file counts as empty.
    Replace {
        old: &'a [u8],
        new: &'a [u8],
    },
}

impl Access<'_> {
    /// A change whose content is judged later, or needs no verdict. Only the rules about the path apply.
    pub const ONLY_THE_NAME: Self = Self::Replace { old: b"", new: b"" };
}

#[derive(Clone)]
pub struct FileRule {
    pub scope: Scope,
    /// A rule that refuses reading refuses writing too, and one that allows writing allows reading.
    pub on_read: bool,
    pub on_write: bool,
}

#[derive(Clone, Default)]
pub struct FilePolicy {
    pub home: PathBuf,
    pub workspace: PathBuf,
    /// The real workspace, if `workspace` is a staged copy.
    pub origin: Option<super::landing::Origin>,
    pub read: PathSet,
    /// Paths that only the broker may read for the session, since it masks them.
    pub read_masked: PathSet,
    /// Paths that are writable, and saved for undo.
    pub write: PathSet,
    /// Paths that are writable but not saved: caches, temp directories, devices and the agent's own records.
    pub state: PathSet,
    /// The granted paths that Landlock was not set up with, because the session was running already.
    pub late: PathSet,
    /// The programs that may make a new directory beside the workspace, and the names that it may not have.
    pub sibling_makers: Vec<WildMatch>,
    pub reserved_siblings: Vec<WildMatch>,
    /// The files that make a directory a module, if its name has no hyphen.
    pub module_markers: Vec<WildMatch>,
    /// The paths in `write` that are granted only as such new directories.
    pub siblings: Vec<PathBuf>,
    /// Installed software. Files here are not searched for other hard links.
    pub system: PathSet,
    /// Paths that programs probe but do not need. Refusals there are quiet.
    pub quiet: PathSet,
    pub shared_temp: Vec<PathBuf>,
    /// The session's own temp directory.
    pub temp: PathBuf,
    /// The cache that the sessions of this workspace have in place of the user's.
    pub cache: PathBuf,
    /// The directory that `$SESSION_DATA` names.
    pub data: PathBuf,
    /// The programs that compare the inode of a path with that of its descriptor.
    pub compare_inodes: Vec<WildMatch>,
    /// The names of directories, such as `node_modules`, that the search for hard links skips.
    pub unsearched: Vec<String>,
    pub irreplaceable: Irreplaceable,
    /// The supervisor's own files. A session can neither read nor change `hidden`, and cannot change `frozen`.
    pub hidden: PathSet,
    pub frozen: PathSet,
    /// The file in the private temp directory that the canary self-test writes. No rule can refuse that write.
    pub canary: PathBuf,
    pub rules: Rules<FileRule>,
    pub mixed: Vec<MixedFile>,
    /// Git may check out mixed files in a new clone with no question.
    pub trusts_clones: bool,
}

impl FilePolicy {
    pub fn decide(&self, path: &Path, access: Access<'_>, facts: &dyn FileFacts) -> Verdict<'_> {
        let reading = matches!(access, Access::Read);
        let link = matches!(access, Access::Symlink(_));
        let uproot = matches!(access, Access::RemoveDirectory);
        let own = |set: &PathSet| set.contains(path) || (link || uproot) && set.reaches_into(path);
        if own(&self.hidden) && !self.is_in_copy(path) || !reading && own(&self.frozen) {
            return (&SELF_PROTECTION).into();
        }
        if base::random::is_draft_name(paths::name(path)) {
            return (&DRAFT).into();
        }
        if self.origin.as_ref().is_some_and(|origin| origin.refuses(path, access)) {
            return if self.quiet.contains(path) { &REAL_WORKSPACE_PROBE } else { &REAL_WORKSPACE }.into();
        }
        if path.as_os_str() == self.canary.as_os_str() && matches!(access, Access::Write) {
            return (&GRANTED).into();
        }
        if uproot && self.write.reaches_into(path) && !self.is_sibling(path)
            || link && [&self.read, &self.write, &self.state].iter().any(|set| set.reaches_into(path))
        {
            return (&GRANT_ROOT).into();
        }
        if let Some(rule) = self.objection_in_sibling(path, access, facts) {
            return rule.into();
        }
        let granted = || self.by_grants(path, reading, facts);
        // A file that lacks a grant is refused by its own rule, whose advice hands over no secret.
        let can_mask = || granted().decision == Decision::Allow && !self.has_rival_masks(path, reading, facts);
        let is_masking: bool = facts.is_masking() && can_mask();
        let is_harmless = |mask: &Mask| mask.question.is_none() && matches!(access, Access::Metadata);
        let matches = |lifts_masks: bool, rule: &Rule, condition: &FileRule| match access {
            _ if condition.scope.mask.as_ref().is_some_and(|mask| lifts_masks || is_harmless(mask)) => false,
            Access::Read => condition.on_read && condition.scope.covers(path, true, facts),
            _ if !condition.on_write => false,
            _ if rule.decision == Decision::Allow => condition.scope.covers(path, false, facts),
            Access::Directory | Access::RemoveDirectory => false,
            Access::Symlink(target) => condition.scope.is_redirected_by(path, target, facts),
            _ => condition.scope.covers(path, false, facts),
        };
        let by_rules = |lifts_masks: bool| self.rules.first_match(|rule, it| matches(lifts_masks, rule, it), granted);
        let mut verdict = Verdict::from(by_rules(is_masking));
        if verdict.decision() == Decision::Block
            && reading
            && !is_masking
            && let Some((_, mask)) = self.mask_of(path, reading, facts).filter(|(rule, _)| !rule.locked)
            && can_mask()
            && let Some(Doubts { names, version }) = facts.doubts_for_git(mask)
        {
            let question = Verdict { version: Some(version), ..Verdict::about(&GIT_UNMASKED, names) };
            let others: Verdict<'_> = by_rules(true).into();
            verdict = if others.allows() { question } else { others };
        }
        if verdict.decision() == Decision::Review {
            verdict = verdict.or_stricter(granted().into());
        }
        let masked = (is_masking && !reading).then(|| self.mask_of(path, false, facts)).flatten();
        if let Some(question) = masked.and_then(|(_, mask)| mask.question.as_ref().filter(|_| facts.has_secrets(mask)))
        {
            verdict = verdict.or_stricter(question.into());
        }
        match self.by_content(path, access, facts) {
            Some(by_content) => verdict.or_stricter(by_content),
            None => verdict,
        }
    }

    /// The mask for a file at `path`, whatever it holds, and its rule.
    pub fn mask_of(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> Option<(&Rule, &Mask)> {
        self.masks_of(path, reading, facts).into_iter().next()
    }

    /// The first mask that is for the file's own name, or else those of all the symlinks that lead to it. A symlink with
    /// the name of another format must not choose how the file is read, since that format would miss its secrets.
    fn masks_of(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> Vec<(&Rule, &Mask)> {
        let mut by_links: Vec<(&Rule, &Mask)> = Vec::new();
        for (rule, FileRule { scope, .. }) in self.rules.iter() {
            let covers = |_: &&Mask| scope.paths.contains(path) && scope.applies_to_any_content(path, reading, facts);
            match scope.mask.as_ref().filter(covers) {
                Some(mask) if scope.paths.contains_by_name(path) => return vec![(rule, mask)],
                mask => by_links.extend(mask.map(|mask| (rule, mask))),
            }
        }
        by_links
    }

    /// Whether symlinks give the file several formats, so that no masked copy is sure to hide its secrets.
    fn has_rival_masks(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> bool {
        let format = |mask: &Mask| (mask.syntax, mask.keys.clone());
        self.masks_of(path, reading, facts).windows(2).any(|pair| format(pair[0].1) != format(pair[1].1))
    }

    fn by_grants(&self, path: &Path, reading: bool, facts: &dyn FileFacts) -> &'static Rule {
        if self.is_writable(path) || reading && (self.read.contains(path) || self.read_masked.contains(path)) {
            return &GRANTED;
        }
        match self.temp_entry(path) {
            None if reading && self.shared_temp.iter().any(|temp| temp == path) => &GRANTED,
            Some(entry) if facts.owns_entry(entry) => &GRANTED,
            _ if self.quiet.contains(path) => &OUTSIDE_PROBE,
            Some(_) => &FOREIGN_TEMP,
            None => &OUTSIDE,
        }
    }

    /// Whether a program with these names may make a directory at `path`, and have it granted.
    pub fn may_make_sibling(&self, path: &Path, programs: &[Vec<u8>]) -> bool {
        any_named(&self.sibling_makers, programs)
            && self.origin.is_none()
            && path.parent().is_some_and(|above| Some(above) == self.workspace.parent() && above.parent().is_some())
            && !any_named(&self.reserved_siblings, &[paths::name(path).to_ascii_lowercase()])
            && !self.is_guarded(path)
    }

    pub fn is_sibling(&self, path: &Path) -> bool {
        self.siblings.iter().any(|sibling| sibling == path)
    }

    /// A sibling is a directory that the session made. A file there, such as `go.work`, would count for all the projects
    /// around it, and what someone else has put there since is theirs.
    fn objection_in_sibling(&self, path: &Path, access: Access<'_>, facts: &dyn FileFacts) -> Option<&'static Rule> {
        let sibling: &Path = self.siblings.iter().find(|sibling| paths::within(path, sibling))?;
        let makes_file: bool = matches!(access, Access::Write | Access::Replace { .. } | Access::Symlink(_));
        if path == sibling && makes_file || !facts.owns_entry(sibling) {
            return (!matches!(access, Access::Read) || !self.read.contains(path)).then_some(&OUTSIDE);
        }
        let is_marker: bool =
            path.parent() == Some(sibling) && any_named(&self.module_markers, &[paths::name(path).to_vec()]);
        (makes_file && is_marker && !paths::name(sibling).contains(&b'-')).then_some(&IMPORTABLE)
    }

    /// Whether a rule allows `path`, for any program.
    pub fn is_allowed_by_rule(&self, path: &Path) -> bool {
        self.rules.iter().any(|(rule, it)| rule.decision == Decision::Allow && it.scope.paths.contains(path))
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.write.contains(path) || self.state.contains(path)
    }

    /// Whether `path` is in this session's staged copy. The copy lies in the state directory, which is otherwise
    /// hidden.
    pub fn is_in_copy(&self, path: &Path) -> bool {
        self.origin.is_some() && paths::within(path, &self.workspace)
    }

    /// If undo covers `path`, returns the length of the granted directory's path. The most specific grant decides.
    pub fn saved_below(&self, path: &Path) -> Option<usize> {
        let allowed = |(rule, condition): &(Rule, FileRule)| {
            (rule.decision == Decision::Allow && condition.on_write).then(|| condition.scope.paths.depth(path))?
        };
        match (self.write.depth(path), self.state.depth(path)) {
            _ if self.is_in_copy(path) => None,
            (None, None) => self.rules.iter().find_map(allowed),
            (write, None) => write,
            (write, Some(_)) => write.filter(|_| self.write.closest_match(path) >= self.state.closest_match(path)),
        }
    }

    /// Returns the top-level entry of a shared temp directory that is or contains `path`.
    pub fn temp_entry<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let rest = self.shared_temp.iter().find_map(|temp| paths::below(path, temp))?;
        let deeper = rest.iter().position(|&byte| byte == b'/').map_or(0, |end| rest.len() - end);
        let whole = paths::bytes(path);
        (!rest.is_empty()).then(|| paths::path(&whole[..whole.len() - deeper]))
    }

    /// Whether some rule may restrict this name, whatever is known about the file.
    pub fn is_guarded(&self, path: &Path) -> bool {
        let refuses = |(rule, condition): &(Rule, FileRule)| {
            rule.decision != Decision::Allow && condition.scope.paths.contains(path)
        };
        self.frozen.contains(path)
            || self.rules.iter().any(refuses)
            || self.mixed.iter().any(|mixed| mixed.scope.paths.contains(path))
    }

    /// Returns the fixed paths that rules protect from reading if `reading` is true, and otherwise from changes.
    pub fn closed_paths(&self, reading: bool) -> impl Iterator<Item = &PathBuf> {
        let rules = self
            .rules
            .iter()
            .filter(move |(rule, condition)| rule.decision != Decision::Allow && (condition.on_read || !reading));
        let unchangeable = self.mixed.iter().flat_map(|mixed| mixed.scope.paths.fixed_paths());
        rules
            .flat_map(|(_, condition)| condition.scope.paths.fixed_paths())
            .chain(unchangeable.chain(self.frozen.trees()).filter(move |_| !reading))
    }
}
