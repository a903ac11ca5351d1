//! Decides whether a change in a staged copy may be applied to the real workspace.

mod manifests;

use super::masks::Mask;
use std::path::{Path, PathBuf};

use base::paths;
use base::secrets::Scanner;
use bstr::ByteSlice;
pub use manifests::Manifest;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::files::{Access, Fact, FileFacts, is_public_pem};
use super::inspection::Inspector;
use super::path_set::PathSet;
use super::rule::Remedy;
use super::{Action, Decision, Policy, Rule, Verdict};

/// A larger file is not read to be judged.
pub const MAX_JUDGED: u64 = super::mixed::MAX_SIZE;

/// Makes a rule that holds a change back until the user names it in `supervise apply --allow`.
pub const fn held(id: &'static str, reason: &'static str) -> Rule {
    Rule::block(id, reason, Remedy::By("read it with `supervise diff PATH`, then `supervise apply --allow PATH`"))
}

const STAGED: Rule = Rule::block(
    "staged",
    "it lies in the real workspace, and this session works in a copy",
    Remedy::By("use the same path in the copy, and land it with `supervise apply`"),
);
pub static REAL_WORKSPACE: Rule = STAGED;
pub static REAL_WORKSPACE_PROBE: Rule = STAGED.quietly();
pub static RELEASED: Rule = Rule::allow("released", "the user named it");
pub static UNREADABLE: Rule = Rule::block("unreadable", "it cannot be read, or lies too deep", Remedy::Never);
pub static REBUILDABLE: Rule = held("rebuildable", "a tool makes this directory; run that in the workspace").quietly();
pub static GIT_DIRECTORY: Rule = Rule::block("git-folder", "git's own files never land", Remedy::Never);
static GIT_DIRECTORY_HOOKS: Rule =
    Rule::block("git-hooks", "git would run it later, outside the session", Remedy::Never);
static LEFT_OUT: Rule =
    Rule::block("left-out", "the workspace has a secret or unreadable file here, which was not copied", Remedy::Never);
static SPECIAL: Rule = Rule::block("special-files", "a FIFO, socket or device never lands", Remedy::Never);
static SYMLINK: Rule = held("symlinks", "a symlink can lead a later read or write anywhere");
static EXECUTABLE: Rule = held("new-executables", "it was not executable before");
static TOO_LARGE: Rule = held("too-large", "a file over 64 MiB is not searched for secrets");
static SECRET: Rule = held("secret-content", "it adds a secret");
static RUNS_LATER: Rule = held("runs-later", "it can run later, outside any session");

/// A rule that holds back a change because of the file's name.
pub struct Hold {
    pub rule: Rule,
    /// Any change to one of these is held back.
    pub names: PathSet,
    /// A change to one of these is held back if it touches a key that runs code.
    pub manifests: Vec<Manifest>,
}

/// The real workspace of a session that runs in a copy.
#[derive(Clone)]
pub struct Origin {
    pub path: PathBuf,
    /// The paths in it that the user explicitly granted for reading.
    pub readable: PathSet,
}

impl Origin {
    /// Whether the access would reach the real workspace. A grant of a parent directory does not override this.
    pub fn refuses(&self, path: &Path, access: Access<'_>) -> bool {
        match access {
            Access::Read => paths::within(path, &self.path) && !self.readable.contains(path),
            Access::Symlink(_) | Access::RemoveDirectory => {
                paths::within(path, &self.path) || paths::within(&self.path, path)
            }
            _ => paths::within(path, &self.path),
        }
    }
}

/// Enough of a path's state to tell whether it has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Fingerprint {
    #[default]
    Absent,
    #[serde(rename = "folder")]
    Directory,
    File {
        mode: u32,
        size: u64,
        blake3: String,
    },
    Symlink {
        #[serde(with = "paths::json")]
        target: PathBuf,
    },
    Special,
    /// It cannot be read, or was left out of the copy.
    Closed,
}

/// A path before or after a change.
#[derive(Clone, Copy, Debug)]
pub struct Version<'a> {
    pub fingerprint: &'a Fingerprint,
    /// The content of a file, unless it is larger than [`MAX_JUDGED`].
    pub content: Option<&'a [u8]>,
}

impl<'a> Version<'a> {
    fn bytes(self) -> &'a [u8] {
        self.content.unwrap_or_default()
    }

    fn is_file(self) -> bool {
        matches!(self.fingerprint, Fingerprint::File { .. })
    }

    fn is_too_large(self) -> bool {
        self.is_file() && self.content.is_none()
    }

    fn is_executable(self) -> bool {
        matches!(self.fingerprint, Fingerprint::File { mode, .. } if mode & 0o111 != 0)
    }
}

/// One change from a staged copy. All paths are those in the real workspace.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub path: &'a Path,
    /// The other paths that lead to the file through the workspace's symlinks.
    pub aliases: &'a [PathBuf],
    pub old: Version<'a>,
    pub new: Version<'a>,
    /// Whether the path, or a directory above it, was left out of the copy.
    pub is_left_out: bool,
    pub is_rebuildable: bool,
}

/// The [`FileFacts`] for a file that is judged by its content alone, with no session known to have created it.
pub struct Content<'a> {
    pub read: &'a dyn Fn() -> Option<Vec<u8>>,
    pub is_in_head: &'a dyn Fn() -> bool,
    pub inspector: &'a dyn Inspector,
}

impl FileFacts for Content<'_> {
    fn holds(&self, fact: Fact) -> bool {
        match fact {
            Fact::PublicPem => (self.read)().is_some_and(|content| is_public_pem(&content)),
            Fact::SameAsHead => (self.is_in_head)(),
            Fact::MadeBySession | Fact::InNewCheckout | Fact::InOwnEntry => false,
        }
    }

    fn has_secrets(&self, mask: &Mask) -> bool {
        !(self.read)().is_some_and(|content| mask.find(&content).is_ok_and(|found| super::masks::are_all_faint(&found)))
            && !(self.is_in_head)()
    }

    fn owns_entry(&self, _: &Path) -> bool {
        false
    }

    fn is_direct(&self, _: &Path) -> bool {
        false
    }

    fn programs(&self) -> &[Vec<u8>] {
        &[]
    }

    fn inspector(&self) -> &dyn Inspector {
        self.inspector
    }
}

/// Whether the user can apply a change that this rule holds back, by naming its path.
pub fn is_releasable(rule: &Rule) -> bool {
    !rule.locked && rule.permit != Remedy::Never
}

/// Judges the changes of a staged copy before they are applied.
pub struct Judge<'p, 'i> {
    policy: &'p Policy,
    notable: &'p PathSet,
    holds: &'p [Hold],
    inspector: &'i dyn Inspector,
}

impl<'p, 'i> Judge<'p, 'i> {
    /// `policy` must be the policy for the real workspace, not for the copy.
    pub fn new(policy: &'p Policy, notable: &'p PathSet, holds: &'p [Hold], inspector: &'i dyn Inspector) -> Self {
        Self { policy, notable, holds, inspector }
    }

    /// Judges one change. If several rules object, it returns the first that the user cannot override, or else the
    /// first.
    pub fn decide(&self, change: &Change<'_>) -> Verdict<'p> {
        let by_policy = self.by_policy(change.path, change);
        let inside = paths::path(paths::below(change.path, &self.policy.files.workspace).unwrap_or_default());
        if paths::git_directory_of(inside).is_some() {
            let is_hook = by_policy.rule.id == "git-hooks";
            return if is_hook { &GIT_DIRECTORY_HOOKS } else { &GIT_DIRECTORY }.into();
        }
        let mut verdicts: Vec<Verdict<'p>> = Vec::new();
        verdicts.extend(change.is_left_out.then(|| (&LEFT_OUT).into()));
        verdicts.push(by_policy.clone());
        verdicts.extend(change.is_rebuildable.then(|| (&REBUILDABLE).into()));
        verdicts.extend(change.aliases.iter().map(|alias| self.by_policy(alias, change)));
        let names = [change.path].into_iter().chain(change.aliases.iter().map(PathBuf::as_path));
        verdicts.extend(names.filter_map(|name| self.by_name(name, change)));
        verdicts.extend(self.by_kind(change));
        verdicts.retain(|verdict| verdict.decision() != Decision::Allow);
        verdicts.sort_by_key(|verdict| is_releasable(verdict.rule));
        verdicts.into_iter().next().unwrap_or(by_policy)
    }

    fn by_policy(&self, path: &Path, change: &Change<'_>) -> Verdict<'p> {
        let (old, new) = (change.old.bytes(), change.new.bytes());
        let access = match (change.old.fingerprint, change.new.fingerprint) {
            (_, Fingerprint::Symlink { target }) => Access::Symlink(paths::bytes(target)),
            (Fingerprint::Absent, Fingerprint::Directory) => Access::Directory,
            (Fingerprint::Directory, Fingerprint::Absent) => Access::RemoveDirectory,
            _ if change.old.is_too_large() || change.new.is_too_large() => Access::Write,
            _ => Access::Replace { old, new },
        };
        let facts = Content {
            read: &|| Some(if new.is_empty() { old } else { new }.to_vec()),
            is_in_head: &|| false,
            inspector: self.inspector,
        };
        super::decide(self.policy, &Action::File { path, access, facts: &facts })
    }

    fn by_name(&self, path: &Path, change: &Change<'_>) -> Option<Verdict<'p>> {
        if matches!(
            (change.old.fingerprint, change.new.fingerprint),
            (Fingerprint::Absent, Fingerprint::Directory) | (Fingerprint::Directory, Fingerprint::Absent)
        ) {
            return None;
        }
        if let Some(hold) = self.holds.iter().find(|hold| hold.names.contains(path)) {
            return Some((&hold.rule).into());
        }
        let is_file: bool = change.new.is_file();
        let mut notable_name: &Path = path;
        for hold in self.holds.iter().filter(|_| is_file) {
            for manifest in hold.manifests.iter().filter(|manifest| manifest.has_name(paths::name(path))) {
                match manifest.objection(change.old.bytes(), change.new.bytes(), self.inspector) {
                    Ok(None) => {}
                    Ok(Some(detail)) => return Some(Verdict::about(&hold.rule, detail)),
                    Err(failure) => return Some(failure.verdict()),
                }
                // The manifest's guarded keys are unchanged, so it is held back only if a directory above it is
                // notable.
                notable_name = path.parent()?;
            }
        }
        self.notable.contains(notable_name).then(|| (&RUNS_LATER).into())
    }

    fn by_kind(&self, change: &Change<'_>) -> Option<Verdict<'p>> {
        match change.new.fingerprint {
            Fingerprint::Absent | Fingerprint::Directory => None,
            Fingerprint::Special | Fingerprint::Closed => Some((&SPECIAL).into()),
            Fingerprint::Symlink { target } => {
                Some(Verdict::about(&SYMLINK, format!("to {}", base::text::path(target))))
            }
            _ if change.new.is_executable() && !change.old.is_executable() => Some((&EXECUTABLE).into()),
            _ if change.new.is_too_large() => Some((&TOO_LARGE).into()),
            Fingerprint::File { .. } => new_secret(&self.policy.secrets, change.old.bytes(), change.new.bytes())
                .map(|name| Verdict::about(&SECRET, name.to_owned())),
        }
    }
}

/// Returns the name of a secret that `new` adds. If `old` had a secret already, only the added lines are searched.
fn new_secret<'s>(scanner: &'s Scanner, old: &[u8], new: &[u8]) -> Option<&'s str> {
    let found: &str = scanner.find_any(new)?;
    if scanner.find_any(old).is_none() {
        return Some(found);
    }
    let known: FxHashSet<&[u8]> = old.lines().collect();
    // PEM header lines are kept, because the scanner recognises a private key by its header.
    let gained = new.lines().filter(|line| !known.contains(line) || line.trim_ascii().starts_with(b"-----"));
    scanner.find_any(&bstr::join("\n", gained))
}
