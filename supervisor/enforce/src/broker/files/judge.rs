//! Judges a file access: collects what the broker knows about the file, and passes it to the gate.

use std::fs::File;
use std::path::{Path, PathBuf};

use base::{files, paths, text};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use policy::files::{self as rules, Access};
use policy::inspection::{Failure, Inspector};
use policy::rule::Remedy;
use policy::{Action, Rule, Verdict};
use sys::fs;

use super::Files;
use super::git_failure::note_refusal;
use super::git_reads::GitRead;
use crate::broker::call::Call;
use crate::broker::resolve::Node;
use crate::broker::wait::Wait;
use crate::broker::{Outcome, Stop, errno_of};
use crate::gate::{Facts, Permit, Provenance};
use crate::late_exec;
use crate::link_search::Part;
use crate::tasks::Caller;
use crate::vault::Vault;

static DEVICE: Rule = Rule::block("devices", "a device can be opened under /dev, and never changed", Remedy::Never);

static REMOVED_SECRET: Rule = Rule::block("masked-value", "the removed file may hold a secret", Remedy::Never);

/// The broker's [`Provenance`] for a path that `caller` accesses. `node` is the file at that path, if there is one.
pub(super) struct BrokerProvenance<'a> {
    files: &'a Files,
    caller: &'a Caller,
    node: Option<&'a Node>,
    git_read: Option<&'a GitRead>,
}

impl Provenance for BrokerProvenance<'_> {
    fn is_own(&self) -> bool {
        self.node.is_none_or(|node| self.files.origins.owns(&node.stat))
    }

    fn is_in_new_checkout(&self, path: &Path) -> bool {
        self.programs().iter().any(|name| name == b"git") && self.files.new_checkout_of(path).is_some()
    }

    fn owns_entry(&self, entry: &Path) -> bool {
        match fs::stat_at(AT_FDCWD, entry) {
            Ok(stat) => self.files.origins.owns(&stat) && self.node.is_none_or(|node| !node.unlinked),
            // The entry is gone. If we still hold a handle, the file may be someone else's and was only unlinked.
            Err(Errno::ENOENT) => self.node.is_none(),
            Err(_) => false,
        }
    }

    fn is_in_own_records(&self, entry: &Path, records: &Path) -> bool {
        self.node.is_none_or(|node| !node.unlinked) && self.files.is_in_own_records(entry, records)
    }

    fn programs(&self) -> &[Vec<u8>] {
        &self.caller.image.names
    }

    fn is_gits_work(&self, path: &Path) -> bool {
        self.git_read.is_some() && self.node.is_some_and(|node| node.path == path && node.stat.links == 1)
    }

    fn vault(&self) -> Option<(&Vault, bool)> {
        Some((&self.files.session.vault, self.node.is_some_and(|node| self.files.origins.owns(&node.stat))))
    }

    fn may_hold_secrets(&self) -> bool {
        self.node.is_some_and(|node| node.stat.is_file()) || !self.is_own()
    }

    fn content(&self, _: &Path) -> Option<Vec<u8>> {
        let node: &Node = self.node.filter(|node| node.stat.is_file())?;
        match self.git_read.and_then(|read| read.content.as_deref()) {
            Some(content) => (content.len() as u64 <= rules::MAX_COMPARED).then(|| content.to_vec()),
            None => self.files.readable_content(node, rules::MAX_COMPARED).ok(),
        }
    }
}

/// An action that the gate has allowed. If it is a change, its event still has to be recorded.
pub struct Judged<'s> {
    pub verdict: Verdict<'s>,
    pub permit: Permit,
}

impl Files {
    pub(super) fn provenance<'a>(&'a self, caller: &'a Caller, node: Option<&'a Node>) -> BrokerProvenance<'a> {
        BrokerProvenance { files: self, caller, node, git_read: None }
    }

    /// Returns the verdict on a file access, without recording it or asking anyone.
    pub fn verdict<'s>(&self, call: &Call<'s>, path: &Path, node: Option<&Node>, access: Access<'_>) -> Verdict<'s> {
        // The writer has closed a draft of this file, so later calls must wait until it is installed or refused.
        if self.wait_for_draft(call, path, node) {
            return Failure::TimedOut.verdict();
        }
        let read = call.git_read.borrow();
        let seen = BrokerProvenance { git_read: read.as_ref(), ..self.provenance(&call.caller, node) };
        call.session
            .gate()
            .decide_file(&Facts::new(path, call.inspector(), &seen).masking(call.is_masking.get()), access)
    }

    /// Whether `top` is a git checkout that the session created. `name` is the path that it has or is being renamed to.
    /// Dot directories do not count, or creating `.claude/.git` would exempt `.claude` from its rules.
    pub(super) fn is_new_checkout(&self, top: &Path, name: &Path) -> bool {
        let made = |path: &Path| fs::stat_at(AT_FDCWD, path).is_ok_and(|stat| self.origins.made(&stat));
        !paths::name(name).starts_with(b".") && made(top) && made(&top.join(".git"))
    }

    pub(super) fn new_checkout_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        // The user is as likely to start an agent in a new worktree beside the workspace as in the workspace itself.
        let is_sibling = |top: &Path| self.session.policy.files.is_sibling(top);
        path.ancestors().skip(1).find(|top| !is_sibling(top) && self.is_new_checkout(top, top))
    }

    /// Whether a commit from before the session has `content` at this path. In another checkout, which may have the
    /// workspace's history, the same path in the workspace counts too.
    pub(super) fn history_has(&self, inspector: &dyn Inspector, path: &Path, content: &[u8]) -> Result<bool, Failure> {
        let policy = &self.session.policy.files;
        let top: Option<&Path> =
            self.new_checkout_of(path).or_else(|| path.ancestors().find(|it| policy.is_sibling(it)));
        let counterpart: Option<PathBuf> =
            top.and_then(|top| path.strip_prefix(top).ok()).map(|below| policy.workspace.join(below));
        Ok(inspector.history_has(path, content)?
            || counterpart.map_or(Ok(false), |counterpart| inspector.history_has(&counterpart, content))?)
    }

    /// Records a verdict on a file, and fails unless it allows.
    pub(super) fn admit(call: &Call<'_>, path: &Path, access: Access<'_>, verdict: &Verdict<'_>) -> Outcome<Permit> {
        let admitted: Outcome<Permit> =
            call.admit(&Action::File { path, access, facts: &rules::Assume(false) }, verdict);
        admitted.inspect_err(|stop| match (access, stop) {
            (Access::Read, Stop::Fail(_)) => call.git_read.borrow_mut().iter_mut().for_each(|it| it.is_refused = true),
            (Access::Read, _) => {}
            _ => note_refusal(call, path, stop),
        })
    }

    /// Like [`Self::admit`], but a verdict that allows is not recorded.
    pub(super) fn pass<'s>(
        call: &Call<'_>,
        path: &Path,
        access: Access<'_>,
        verdict: Verdict<'s>,
    ) -> Outcome<Judged<'s>> {
        let permit: Permit = match call.session.gate().allow_unrecorded(&verdict) {
            Some(permit) => permit,
            None => Self::admit(call, path, access, &verdict)?,
        };
        Ok(Judged { verdict, permit })
    }

    /// Judges access to one path. `node` is the file that is there now, if any.
    pub(super) fn judge_name<'s>(
        &self,
        call: &Call<'s>,
        path: &Path,
        node: Option<&Node>,
        access: Access<'_>,
    ) -> Outcome<Judged<'s>> {
        let is_read: bool = matches!(access, Access::Read);
        if !is_read {
            // The canary goes ahead, so that a start does not take longer beside a large build directory.
            if !call.session.link_search.has_covered(Part::Output)
                && !call.session.policy.files.state.contains(path)
                && call.session.canary_events.lock().is_none()
            {
                return Err(Stop::Wait(Wait::Links(Part::Output)));
            }
            self.changes.require_unreserved(call, path)?;
        }
        if !is_read && node.is_none() {
            self.judge_new_git_directory(call, path)?;
            if let Some(refusal) = self.objection_to_object(call, path) {
                return Self::pass(call, path, access, refusal);
            }
            let directory: &Path = path.parent().unwrap_or(path);
            let mode = || fs::stat_at(AT_FDCWD, directory).ok().map(|stat| stat.permissions());
            if late_exec::is_above_copy(directory, &call.session.policy.files.temp, mode) {
                return Self::pass(call, path, access, (&late_exec::BESIDE_COPY).into());
            }
        }
        let mut verdict: Verdict<'s> = self.verdict(call, path, node, access);
        // Programs open parent directories to sync or search them, and carry on if that fails, so this refusal is
        // quiet.
        if rules::lacks_grant(verdict.rule) && is_read && node.is_some_and(|node| node.stat.is_dir()) {
            verdict = (&rules::OUTSIDE_PROBE).into();
        }
        Self::pass(call, path, access, verdict)
    }

    /// Judges access to a file under its real path, the symlinks that led to it, and its protected hard links.
    pub fn judge_file<'s>(&self, call: &Call<'s>, node: &Node, access: Access<'_>) -> Outcome<Judged<'s>> {
        if node.stat.links == 0 && self.removed_masked.lock().contains(&node.stat.id) {
            return Self::pass(call, &node.path, access, (&REMOVED_SECRET).into());
        }
        if node.stat.links == 0 && self.origins.made(&node.stat) {
            return Self::pass(call, &node.path, access, (&rules::GRANTED).into());
        }
        let mut judged: Judged<'s> = self.judge_name(call, &node.path, Some(node), access)?;
        let hard_links: Vec<PathBuf> = self.protected_names(call, node)?;
        // The rule for another hard link must not give way to a mask that hides less than its own.
        let is_masking: bool = call.is_masking.get();
        for name in node.links.iter().chain(&hard_links) {
            call.is_masking
                .set(is_masking && (node.links.contains(name) || self.has_same_mask(call, name, &node.path)));
            let by_name: Verdict<'s> = self.verdict(call, name, Some(node), access);
            call.is_masking.set(is_masking);
            // Another name can forbid the access, but it does not need a grant of its own.
            if !by_name.allows() && !rules::lacks_grant(by_name.rule) {
                let detail: String = format!("{} is the same file", text::path(&node.path));
                judged.permit = Self::admit(call, name, access, &Verdict::about(by_name.rule, detail))?;
            }
        }
        if matches!(access, Access::Read) {
            if call.session.trail.logs_reads() {
                judged.permit = Self::admit(call, &node.path, access, &judged.verdict)?;
            }
            call.reads.set(call.reads.get() + 1);
        }
        Ok(judged)
    }

    /// Refuses a device node. Root needs no capability to remove `/dev/null`, or to open a disk whose node is in the
    /// workspace.
    pub(super) fn refuse_device(call: &Call<'_>, node: &Node) -> Outcome<()> {
        match node.stat.is_device() {
            true => Err(call.refuse("write", text::path(&node.path), &DEVICE, Errno::EACCES)),
            false => Ok(()),
        }
    }

    /// Opens a file for the broker's own use. The descriptor never reaches the session.
    pub(super) fn open_for_reading(&self, node: &Node) -> nix::Result<File> {
        let (handle, stat) = (node.handle.clone(), node.stat);
        self.unconfined.run(&[&node.path], move || fs::open_own(handle, &stat))
    }

    /// Reads a whole regular file for the broker's own use. Fails with `EFBIG` if it is larger than `limit`.
    ///
    /// It may add the owner's read bit for a moment, so the call must hold the change lock or a reservation.
    pub(super) fn content(&self, node: &Node, limit: u64) -> nix::Result<Vec<u8>> {
        if node.stat.size > limit {
            return Err(Errno::EFBIG);
        }
        files::read_limited(&self.open_for_reading(node)?, limit).map_err(|error| errno_of(&error))
    }

    /// Like [`Self::content`], for a call that holds no lock. It leaves the file's mode alone.
    pub fn readable_content(&self, node: &Node, limit: u64) -> nix::Result<Vec<u8>> {
        if node.stat.mode & 0o400 == 0 { Err(Errno::EACCES) } else { self.content(node, limit) }
    }
}
