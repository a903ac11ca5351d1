//! Makes a git fail whose change to a working tree was refused, before it can record that change as made.

use std::path::{Path, PathBuf};

use base::logging::LogError;
use base::repository::Layout;
use base::text;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::pwrite;
use policy::files::Access;
use policy::mixed::MAX_SIZE;
use store::Writer;
use sys::fs;

use super::checkouts::is_checkout;
use super::save::Prepared;
use super::{Files, replace};
use crate::broker::call::Call;
use crate::broker::resolve::{Location, Node};
use crate::broker::{Outcome, Stop};
use crate::gate::Permit;

/// Git prints the line that it cannot parse.
const BLOCKED: &[u8] = b" supervise-refused-a-file so this cannot go on; use --abort, and start again\n";

impl Files {
    /// A git that cannot write its index fails by itself, and a rebase then tries the step again. Any other is ended.
    pub fn fail_git_if_refused(&self, call: &Call<'_>) {
        let Some(path) = call.refused_checkout.take() else { return };
        let why: String = call.session.explanations.take_last(call.caller.pid).unwrap_or_default();
        let directory: Option<PathBuf> = Layout::around(&path).map(|layout| layout.directory);
        let lock: Option<Node> = directory.as_ref().and_then(|it| Node::at(&it.join("index.lock")).ok());
        let lock: Option<Node> = lock.filter(|lock| self.origins.made(&lock.stat));
        // Git goes on to the other files of the step, and those may be refused too.
        if lock.as_ref().is_some_and(|lock| !self.untrue_indexes.lock().insert(lock.stat.id)) {
            return self.tell(call, || vec![why + "\n"]);
        }
        let is_safe: bool = directory.is_none_or(|it| self.block_picks(call, &it).is_ok());
        self.end_call(call);
        let failed: String = format!(
            "supervise: git fails, since it could not change {}; `git status` shows how far it got{}\n",
            text::relative(&path, &call.session.policy.files.workspace),
            if is_safe { "" } else { ", and `--continue` would skip this commit" }
        );
        self.tell(call, || vec![why + "\n", failed]);
        if lock.is_none() && call.confirm().is_ok() {
            // Git removes its lock files on this signal. It gets it before the call returns.
            kill(call.caller.pid, Signal::SIGTERM).log_error();
        }
    }

    /// `git cherry-pick --continue` would take the failed step for done, and drop its commit without a word. So the list of
    /// steps gets a first line at which git stops with an error, and only `--abort` and `--quit` are left.
    fn block_picks(&self, call: &Call<'_>, git_directory: &Path) -> Outcome<()> {
        let names: &[Vec<u8>] = &call.caller.image.names;
        let path: PathBuf = git_directory.join("sequencer/todo");
        if !names.iter().any(|name| name == b"git-cherry-pick" || name == b"git-revert") || !path.exists() {
            return Ok(());
        }
        self.lock_changes(call);
        self.prepend_block(call, &path).or_else(|_| self.spoil_first_step(call, &path))
    }

    /// For when no new list can be made, as on a full disk. Git has just written this one in the session, so nothing of the
    /// user's changes, and the write takes no room.
    fn spoil_first_step(&self, call: &Call<'_>, path: &Path) -> Outcome<()> {
        let node: Node = Node::at(path)?;
        if !node.stat.is_file() || node.stat.links != 1 || !self.origins.made(&node.stat) {
            return Err(Errno::EACCES.into());
        }
        let permit: Permit = Self::announce(call, path, self.judge_file(call, &node, Access::ONLY_THE_NAME)?)?;
        let spoil = move || pwrite(fs::reopen(&node.handle, OFlag::O_WRONLY)?, b"STOP", 0).map(drop);
        Ok(self.perform(&permit, &[path], spoil)?)
    }

    fn prepend_block(&self, call: &Call<'_>, path: &Path) -> Outcome<()> {
        let directory: Node = Node::at(path.parent().unwrap_or(path))?;
        let location: Location = Location { directory: directory.handle, path: path.to_owned(), slash: false };
        let node: Node = location.node()?.filter(|node| node.stat.is_file()).ok_or(Errno::ENOENT)?;
        drop(self.judge_file(call, &node, Access::Read)?);
        let steps: Vec<u8> = self.content(&node, MAX_SIZE)?;
        let verb: &[u8] = if steps.starts_with(b"revert") { b"revert" } else { b"pick" };
        let blocked: Vec<u8> = [verb, BLOCKED, &steps].concat();
        // The new line runs nothing, so the content needs no verdict.
        let prepared: Prepared = self.prepare(call, path, Some(&node), Access::ONLY_THE_NAME)?;
        let mode: u32 = node.stat.permissions();
        let install = move || {
            let copy = replace::write_copy(&location, base::random::draft_name(), &blocked, mode)?;
            replace::install(&location, copy, None)
        };
        let effect = |permit: &Permit| {
            self.names.change(|| self.perform(permit, &[path], install).map(|stat| self.origins.add(&stat)))
        };
        prepared.commit(call, path, Writer::Nobody, effect).map(drop)
    }

    /// Fails if `source`, which is about to be renamed, is an index that lists a refused file as checked out.
    pub(super) fn require_truthful_index(&self, source: &Node) -> nix::Result<()> {
        if self.untrue_indexes.lock().remove(&source.stat.id) { Err(Errno::EACCES) } else { Ok(()) }
    }
}

/// Notes that the call was refused a change of `path`, if git would not take that for a failure.
pub(super) fn note_refusal(call: &Call<'_>, path: &Path, stop: &Stop) {
    if matches!(stop, Stop::Fail(_)) && is_checkout(call, path) && call.session.policy.files.write.contains(path) {
        call.refused_checkout.replace(Some(path.to_owned()));
    }
}
