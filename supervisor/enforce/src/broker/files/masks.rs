//! Gives the session a masked copy of a file that may hold secrets, and keeps the real values when it writes one.

use std::path::{Path, PathBuf};

use base::{paths, text};
use bstr::ByteSlice;
use policy::files::{Access, FilePolicy, MAX_COMPARED, unmasks};
use policy::inspection::Inspector;
use policy::masks::{Found, Mask, Syntax, placeholders_in};
use policy::mixed::MAX_SIZE;
use policy::{Rule, Verdict};

use super::Files;
use super::git_reads::works_on_tree;
use super::judge::Judged;
use super::losses::is_git;
use super::mixed::is_in_working_tree;
use crate::broker::Outcome;
use crate::broker::call::Call;
use crate::broker::resolve::Node;
use crate::gate::{Facts, MaskedFile, Permit};
use crate::tasks::Caller;

/// A mask, and the rule that has it.
pub(super) type Masking<'s> = (&'s Rule, &'s Mask);

pub(super) fn may_be_committed(policy: &FilePolicy, path: &Path) -> bool {
    policy.is_writable(path) && is_in_working_tree(path)
}

fn is_in_project(policy: &FilePolicy, path: &Path) -> bool {
    paths::within(path, &policy.workspace) && !policy.state.contains(path) && is_in_working_tree(path)
}

impl Files {
    pub(super) fn mask_at(&self, caller: &Caller, path: &Path, reading: bool) -> Option<Masking<'_>> {
        let seen = self.provenance(caller, None);
        self.session.policy.files.mask_of(path, reading, &Facts::new(path, &*self.session.inspector, &seen))
    }

    /// Whether the session writes to a draft in place of the file at `path`.
    pub(super) fn needs_draft(&self, call: &Call<'_>, path: &Path, node: Option<&Node>) -> bool {
        self.is_mixed(call, path, node) || self.has_mask(call, path) || call.session.caches.named_in(path).is_some()
    }

    pub(super) fn has_mask(&self, call: &Call<'_>, path: &Path) -> bool {
        self.mask_at(&call.caller, path, false).is_some()
    }

    pub(super) fn has_same_mask(&self, call: &Call<'_>, one: &Path, other: &Path) -> bool {
        let mask = |path: &Path| self.mask_at(&call.caller, path, true).map(|(_, mask)| std::ptr::from_ref(mask));
        mask(one) == mask(other)
    }

    /// Whether `name` has a mask, and that finds nothing to hide in `node`.
    pub(super) fn is_free_of_secrets(&self, call: &Call<'_>, name: &Path, node: &Node) -> bool {
        // An editor empties a file before it writes it again.
        let is_free = |mask: &Mask, content: Vec<u8>| {
            !content.is_empty() && mask.find(&content).is_ok_and(|found| found.is_empty())
        };
        self.mask_at(&call.caller, name, true).is_some_and(|(_, mask)| {
            self.readable_content(node, MAX_COMPARED).is_ok_and(|content| is_free(mask, content))
        })
    }

    /// The mask for reading `node`, by its own name or by that of a symlink that led to it.
    pub(super) fn mask_for_reading(&self, call: &Call<'_>, node: &Node) -> Option<Masking<'_>> {
        let mut names = [&node.path].into_iter().chain(&node.links).filter(|_| node.stat.is_file());
        names.find_map(|name| self.mask_at(&call.caller, name, true))
    }

    /// Lets the rules with a mask give way for the rest of this call, unless git could commit the placeholders.
    pub(super) fn begin_masking(call: &Call<'_>, path: &Path) {
        call.is_masking.set(!(works_on_tree(call) && may_be_committed(&call.session.policy.files, path)));
    }

    /// Judges the reading of a file that has a mask.
    pub(super) fn judge_masked(&self, call: &Call<'_>, node: &Node, access: Access<'_>) -> Outcome<Permit> {
        call.is_masking.set(call.git_read.borrow().is_none());
        if let Some(read) = call.git_read.borrow_mut().as_mut() {
            read.content = self.readable_content(node, MAX_SIZE).ok();
        }
        let Judged { verdict, permit } = self.judge_file(call, node, access)?;
        call.git_read.borrow_mut().iter_mut().for_each(|read| read.is_shown = unmasks(verdict.rule));
        Ok(permit)
    }

    fn masked_file<'a>(&'a self, call: &'a Call<'_>, node: &'a Node, mask: &'a Mask) -> MaskedFile<'a> {
        let (vault, is_own) = (&*self.session.vault, self.origins.owns(&node.stat));
        MaskedFile { path: &node.path, mask, vault, inspector: call.inspector(), is_own }
    }

    /// What the caller is to read of `node`. `version` is the session's own version of it, if it has one.
    ///
    /// A file with no secret is copied too, since the user could add one while the session holds the descriptor.
    pub(super) fn masked_copy(
        &self,
        call: &Call<'_>,
        node: &Node,
        (rule, mask): Masking<'_>,
        version: Option<Vec<u8>>,
    ) -> Outcome<Vec<u8>> {
        let file: MaskedFile<'_> = self.masked_file(call, node, mask);
        let is_for_git: bool = call.git_read.borrow().is_some();
        let judged = call.git_read.borrow_mut().as_mut().and_then(|read| Some((read.content.take()?, read.is_shown)));
        let (real, is_shown): (Vec<u8>, bool) = match judged {
            Some((content, is_shown)) => {
                let is_shown: bool = is_shown || self.session.vault.was_staged(&content);
                (content, is_shown)
            }
            None => (self.readable_content(node, MAX_SIZE)?, false),
        };
        if is_shown && version.is_none() {
            return Ok(real);
        }
        let mut secrets: Result<Vec<Found>, String> = file.secrets(&real);
        call.require_answers()?;
        file.make_usable(&real, secrets.as_deref().unwrap_or_default());
        version.iter().for_each(|version| secrets = file.secrets(version));
        let mut secrets: Vec<Found> = match secrets {
            Ok(secrets) => secrets,
            Err(why) => {
                let advice: Option<String> = Some("correct the file, so that it can be masked".to_owned());
                let rule = Rule { quiet: false, advice, ..rule.clone() };
                let verdict: Verdict<'_> = Verdict::about(&rule, format!("it cannot be masked: {why}"));
                return Self::admit(call, &node.path, Access::Read, &verdict)
                    .and(Err(nix::errno::Errno::EACCES.into()));
            }
        };
        let content: &[u8] = version.as_ref().unwrap_or(&real);
        secrets.retain(|one| !(is_shown && real.contains_str(&content[one.range.clone()])));
        if !secrets.is_empty() {
            self.pin(node);
        }
        // Another rule has let git read the file, and it would commit the placeholders.
        if is_for_git && !secrets.is_empty() {
            return Self::admit(call, &node.path, Access::Read, &rule.into())
                .and(Err(nix::errno::Errno::EACCES.into()));
        }
        let copy: Vec<u8> = file.with_placeholders(content, &secrets);
        if !secrets.is_empty() {
            self.session.vault.note_copy(&node.path, &copy);
            // A quiet rule is for files that programs read in the background.
            let is_asked_for = || {
                call.caller.image.in_command && !is_git(call) && is_in_project(&call.session.policy.files, &node.path)
            };
            let is_told: bool = !rule.quiet || is_asked_for();
            if self.noted_masked.lock().insert((node.path.clone(), is_told)) {
                let rule = Rule { quiet: !is_told, ..rule.clone() };
                drop(call.session.gate().note_masked(&call.caller, &node.path, &rule, secrets.len()));
            }
        }
        Ok(copy)
    }

    /// The refusal, if `path` is where a git client would store a masked copy as an object. Git itself gets only copies of
    /// its configuration, so any other file that it stores is one that the session has made.
    pub(super) fn objection_to_object(&self, call: &Call<'_>, path: &Path) -> Option<Verdict<'static>> {
        let is_config =
            |file: &Path| self.mask_at(&call.caller, file, true).is_some_and(|it| it.1.syntax == Syntax::GitConfig);
        let file: PathBuf = self.session.vault.copy_stored_at(path).filter(|file| !is_git(call) || is_config(file))?;
        Some(Verdict::about(&STORED, text::relative(&file, &call.session.policy.files.workspace)))
    }

    /// `version` of `node` as the session may see it, whether or not the file has a mask.
    pub(super) fn masked_version(&self, call: &Call<'_>, node: &Node, version: Vec<u8>) -> Outcome<Vec<u8>> {
        match self.mask_for_reading(call, node).filter(|_| !version.is_empty()) {
            Some(masking) => self.masked_copy(call, node, masking, Some(version)),
            None => Ok(self.naming_sessions_cache(&node.path, version)),
        }
    }

    /// Notes that the session knows `content`, which lands at `path` as it is.
    pub(super) fn note_written(&self, call: &Call<'_>, path: &Path, content: &[u8]) {
        if let Some((_, mask)) = self.mask_at(&call.caller, path, false) {
            self.session.vault.note_written(path, content, &mask.find(content).unwrap_or_default());
        }
    }

    /// `new`, which the session has written to `path`, with the real values of `old`. The error is the refusal.
    pub(super) fn with_real_values(
        &self,
        (caller, inspector): (&Caller, &dyn Inspector),
        path: &Path,
        old: &[u8],
        new: Vec<u8>,
    ) -> Result<Vec<u8>, Verdict<'static>> {
        let Some((_, mask)) = self.mask_at(caller, path, false) else { return Ok(self.naming_users_cache(path, new)) };
        let file = MaskedFile { path, mask, vault: &self.session.vault, inspector, is_own: false };
        // An agent keeps backups of its own files, and nobody wants to be asked about those.
        let policy: &FilePolicy = &self.session.policy.files;
        let is_users: bool = mask.question.is_some() || is_in_project(policy, path);
        if is_users && placeholders_in(&new).any(|place| !file.vault.has_masked(&new[place])) {
            self.recall_earlier_copies(caller);
        }
        let is_read_masked: bool = self.mask_at(caller, path, true).is_some();
        let landing: Vec<u8> =
            file.restore(old, &new, is_read_masked).map_err(|why| Verdict::about(&MISPLACED, why))?;
        if is_users && placeholders_in(&landing).next().is_some() {
            self.masked_copies.lock().insert(path.to_owned(), caller.clone());
        }
        Ok(landing)
    }
}

static MISPLACED: Rule = Rule::block(
    "masked-value",
    "the real values cannot be put back in place of the placeholders",
    policy::rule::Remedy::By("make this change yourself"),
);

static STORED: Rule = Rule::block(
    "masked-value",
    "it would put the placeholders of a masked file into the repository, in place of the real values",
    policy::rule::Remedy::By("keep the secret in a file that is ignored and not tracked, or commit it yourself"),
);
