//! Supplies the facts about a file that the policy asks for. Sessions, staged copies and `check` all use this module,
//! so their verdicts agree.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use base::{files, sha256, text};
use bstr::ByteSlice;
use policy::Verdict;
use policy::files::{Doubts, Fact, FileFacts, MAX_COMPARED, is_public_pem};
use policy::inspection::{FirstFailure, Inspector};
use policy::masks::{Found, Mask, are_mere_doubts};

use super::MaskedFile;
use super::masked::unless_meant_for_git;
use crate::vault::Vault;

/// How many values a question names.
const NAMED: usize = 5;

/// What only a running session knows about a file.
pub trait Provenance {
    /// Whether the session made the file, or would make it.
    fn is_own(&self) -> bool;

    fn is_in_new_checkout(&self, _path: &Path) -> bool {
        false
    }

    /// Whether `entry`, directly in a shared temp directory, is absent or was made by the session.
    fn owns_entry(&self, entry: &Path) -> bool {
        entry.symlink_metadata().is_err()
    }

    fn is_in_own_records(&self, _entry: &Path, _records: &Path) -> bool {
        false
    }

    /// The names of the program that asks.
    fn programs(&self) -> &[Vec<u8>] {
        &[]
    }

    /// Whether git asks, about a file of a working tree that has no other name.
    fn is_gits_work(&self, _path: &Path) -> bool {
        false
    }

    /// The session's vault, and whether the file is its own.
    fn vault(&self) -> Option<(&Vault, bool)> {
        None
    }

    /// Whether there is something at the path that could hold someone else's secret.
    fn may_hold_secrets(&self) -> bool {
        !self.is_own()
    }

    fn content(&self, path: &Path) -> Option<Vec<u8>> {
        files::read_small(path, MAX_COMPARED).ok()
    }
}

/// The [`Provenance`] for use outside a session. It answers as a session that has only just started would.
pub struct NoSession {
    /// Whether the file is about to be created.
    pub is_new: bool,
}

impl Provenance for NoSession {
    fn is_own(&self) -> bool {
        self.is_new
    }
}

/// The [`FileFacts`] for one path, computed on demand from the parser and a [`Provenance`].
pub struct Facts<'a> {
    pub path: &'a Path,
    inspector: &'a dyn Inspector,
    provenance: &'a dyn Provenance,
    failure: FirstFailure,
    is_same_as_head: Cell<bool>,
    is_masking: bool,
}

impl<'a> Facts<'a> {
    pub fn new(path: &'a Path, inspector: &'a dyn Inspector, provenance: &'a dyn Provenance) -> Self {
        Self {
            path,
            inspector,
            provenance,
            failure: FirstFailure::default(),
            is_same_as_head: Cell::new(false),
            is_masking: false,
        }
    }

    pub fn masking(self, is_masking: bool) -> Self {
        Self { is_masking, ..self }
    }

    /// Whether a rule asked if the file matches `HEAD`, and it did.
    pub fn was_found_in_head(&self) -> bool {
        self.is_same_as_head.get()
    }

    fn secrets_in(&self, mask: &Mask, content: &[u8]) -> Result<Vec<Found>, String> {
        match self.provenance.vault() {
            Some((vault, is_own)) => {
                MaskedFile { path: self.path, mask, vault, inspector: self.inspector, is_own }.secrets(content)
            }
            None => mask.find(content).map(|found| unless_meant_for_git(found, (self.path, mask), self.inspector)),
        }
    }

    fn is_in_head(&self) -> bool {
        let content = || self.provenance.content(self.path);
        self.is_same_as_head.set(self.failure.or(self.inspector.head_has(self.path, content), false));
        self.is_same_as_head.get()
    }

    /// Git would show what its index has anyway. It reads the file in place of that object, and replaces it to stash it.
    fn is_staged_for_git(&self) -> bool {
        let Some((vault, _)) = self.provenance.vault().filter(|_| self.programs().iter().any(|it| it == b"git")) else {
            return false;
        };
        self.failure.or(self.inspector.staged_content(self.path), None).inspect(|it| vault.note_staged(it));
        self.provenance.content(self.path).is_some_and(|content| vault.was_staged(&content))
    }

    pub(super) fn tighten<'p>(&self, verdict: Verdict<'p>) -> Verdict<'p> {
        self.failure.tighten(verdict)
    }
}

impl FileFacts for Facts<'_> {
    fn holds(&self, fact: Fact) -> bool {
        let content = || self.provenance.content(self.path);
        match fact {
            Fact::MadeBySession => self.provenance.is_own(),
            Fact::InNewCheckout => self.provenance.is_in_new_checkout(self.path),
            // The rule works this one out itself, since it depends on the rule's paths.
            Fact::InOwnEntry => false,
            Fact::PublicPem => content().is_some_and(|content| is_public_pem(&content)),
            // A key that git had written again would be the session's own, so git may only read a staged one.
            Fact::SameAsHead => {
                self.is_in_head() || self.provenance.is_gits_work(self.path) && self.is_staged_for_git()
            }
        }
    }

    fn owns_entry(&self, entry: &Path) -> bool {
        self.provenance.owns_entry(entry)
    }

    fn is_in_own_records(&self, entry: &Path, records: &Path) -> bool {
        self.provenance.is_in_own_records(entry, records)
    }

    fn is_direct(&self, path: &Path) -> bool {
        files::is_direct(path)
    }

    fn programs(&self) -> &[Vec<u8>] {
        self.provenance.programs()
    }

    fn marker(&self, path: &Path) -> Option<Vec<u8>> {
        files::read_small(path, libc::PATH_MAX as u64).ok()
    }

    fn has_secrets(&self, mask: &Mask) -> bool {
        let Some(content) = self.provenance.content(self.path) else { return self.provenance.may_hold_secrets() };
        let found: Result<Vec<Found>, String> = self.secrets_in(mask, &content);
        if found.as_ref().is_ok_and(Vec::is_empty) || self.is_in_head() {
            return false;
        }
        let is_staged: bool = self.is_staged_for_git();
        if let (true, Some((vault, _)), Ok(found)) = (is_staged, self.provenance.vault(), &found) {
            vault.note_staged_secrets(self.path, &content, found);
        }
        !is_staged
    }

    fn has_secrets_on_disk(&self, mask: &Mask) -> bool {
        let Ok(content) = files::read_small(self.path, MAX_COMPARED) else { return false };
        let is_own: bool = self.provenance.vault().is_some_and(|(vault, _)| vault.has_written(&content));
        !is_own && self.secrets_in(mask, &content).is_ok_and(|found| !found.is_empty())
    }

    fn doubts_for_git(&self, mask: &Mask) -> Option<Doubts> {
        let content: Vec<u8> =
            self.provenance.is_gits_work(self.path).then(|| self.provenance.content(self.path))??;
        let (vault, _) = self.provenance.vault()?;
        let found: Vec<Found> = self.secrets_in(mask, &content).ok()?;
        // A secret that the session has given another name is still one.
        let was_sure = |one: &Found| vault.was_sure(self.path, &content[one.range.clone()]);
        if found.is_empty() || !are_mere_doubts(&found) || found.iter().any(was_sure) {
            return None;
        }
        let describe = |one: &Found| format!("{} in line {}", one.name, content[..=one.range.start].lines().count());
        let mut named: Vec<String> = found.iter().take(NAMED).map(describe).collect();
        named.dedup();
        named.extend(text::more(found.len(), NAMED, ""));
        Some(Doubts { names: text::escape(named.join(", ").as_bytes()), version: sha256::digest(&content) })
    }

    fn is_masking(&self) -> bool {
        self.is_masking
    }

    fn git_alias(&self, path: &Path) -> Option<PathBuf> {
        super::git_alias::of(path)
    }

    fn inspector(&self) -> &dyn Inspector {
        self.inspector
    }
}
