//! Gives the session a [`Draft`] to write to, in place of a mixed or masked file. It never gets a writable descriptor on one.

use std::fs::{File, Permissions};
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base::logging::LogError;
use base::{files, paths};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use policy::files::{Access, Assume, GRANTED};
use policy::inspection::Inspector;
use policy::mixed::MAX_SIZE;
use policy::rule::Remedy;
use policy::{Action, Decision, Rule, Verdict};
use store::{Keeps, Writer};
use sys::fs;

use super::Files;
use super::mixed::{Plan, UNKEPT, Write};
use super::open::descriptor;
use super::save::Prepared;
use crate::broker::call::Call;
use crate::broker::inspection::Inspection;
use crate::broker::resolve::{Location, Node};
use crate::broker::{Outcome, Reply, errno_of};
use crate::confine::Reads;
use crate::gate::{Attempt, Facts, Permit};
use crate::tasks::Caller;

/// The most drafts that may be open. It is small because every trapped call checks every open draft.
const MAX_DRAFTS: usize = 64;

static OVERTAKEN: Rule =
    Rule::block("changed-meanwhile", "someone else changed the file while the session had it open", Remedy::Never);

/// The new content of a mixed file, held in a memfd. It is judged when the session closes it, and only then written to
/// disk.
pub struct Draft {
    memory: File,
    real: File,
    path: PathBuf,
    /// `None` if the file is new, or is a placeholder.
    old: Option<Vec<u8>>,
    /// Where the file was created, if it is new.
    location: Option<Location>,
    /// The mode that `memory` had at first.
    mode: u32,
    sees_own: bool,
    caller: Caller,
    /// The id of the rule under which a person approved the open. `close` is not trapped, so it cannot wait for an
    /// answer.
    approved: Option<String>,
    inspection: Inspection,
}

#[derive(Default)]
pub struct Drafts {
    open: Mutex<Vec<Draft>>,
    /// Whether any draft is open. Calls check this first, to avoid taking the lock.
    any: AtomicBool,
}

impl Files {
    pub(super) fn create_mixed(&self, call: &Call<'_>, location: &Location, flags: OFlag, mode: u32) -> Outcome {
        let is_continued: bool =
            self.versions.may_differ(&location.path) && !flags.intersects(OFlag::O_TRUNC | OFlag::O_EXCL);
        // What is held back may have real values in it.
        let is_continued: bool = is_continued && !self.has_mask(call, &location.path);
        let content: Option<Vec<u8>> = if is_continued { self.version_of(call, &location.path, b"")? } else { None };
        self.require_room_for_draft()?;
        let prepared: Prepared = self.prepare(call, &location.path, None, Access::ONLY_THE_NAME)?;
        let (permit, real) = self.create_file(call, prepared, location, OFlag::O_WRONLY, mode)?;
        let draft: Draft = self.new_draft(call, (&location.path, None), real, &content.unwrap_or_default())?;
        self.hand_out(permit, Draft { location: Some(location.clone()), ..draft }, flags)
    }

    pub(super) fn rewrite_mixed(&self, call: &Call<'_>, node: &Node, flags: OFlag) -> Outcome {
        Self::begin_masking(call, &node.path);
        if let Some(shared) = self.open_draft(call, node, flags, Access::ONLY_THE_NAME)? {
            return Ok(shared);
        }
        let old: Vec<u8> = self.mixed_content(node)?;
        let is_removed: bool = self.versions.is_removed(&node.path) && flags.contains(OFlag::O_CREAT);
        let content: Vec<u8> = match flags.contains(OFlag::O_TRUNC) || is_removed {
            true => Vec::new(),
            false if self.versions.may_differ(&node.path) && self.sees_own_version(call, &node.path) => {
                self.version_of(call, &node.path, &old)?.unwrap_or(old.clone())
            }
            false => old.clone(),
        };
        drop(self.judge_file(call, node, Access::ONLY_THE_NAME)?);
        let content: Vec<u8> = self.masked_version(call, node, content)?;
        self.require_room_for_draft()?;
        let prepared: Prepared = self.prepare_write(call, node, Access::ONLY_THE_NAME, Keeps::NOTHING)?;
        let handle = node.handle.clone();
        let open = |permit: &Permit| self.perform(permit, &[&node.path], move || fs::reopen(handle, OFlag::O_WRONLY));
        let (permit, real) = prepared.commit(call, &node.path, Writer::Opened, open)?;
        let draft: Draft = self.new_draft(call, (&node.path, Some(node)), real, &content)?;
        self.hand_out(permit, Draft { old: (!self.is_placeholder(node)).then_some(old), ..draft }, flags)
    }

    fn require_room_for_draft(&self) -> nix::Result<()> {
        if self.drafts.open.lock().len() < MAX_DRAFTS { Ok(()) } else { Err(Errno::ENFILE) }
    }

    fn new_draft(
        &self,
        call: &Call<'_>,
        (path, node): (&Path, Option<&Node>),
        real: OwnedFd,
        content: &[u8],
    ) -> Outcome<Draft> {
        let memory = File::from(memfd_create(c"draft", MFdFlags::MFD_CLOEXEC)?);
        memory.write_all_at(content, 0).map_err(|error| errno_of(&error))?;
        let held_mode: Option<u32> = self.versions.held(path).filter(|_| node.is_some()).map(|held| held.mode);
        let opened: Verdict<'_> = self.verdict(call, path, node, Access::ONLY_THE_NAME);
        Ok(Draft {
            approved: (opened.decision() == Decision::Review).then(|| opened.rule.id.to_string()),
            inspection: Inspection::new(call.session.inspector.clone()),
            memory,
            mode: held_mode.unwrap_or(fs::stat(&real)?.permissions()),
            real: real.into(),
            path: path.to_owned(),
            old: None,
            location: None,
            sees_own: self.sees_own_version(call, path),
            caller: call.caller.clone(),
        })
    }

    fn hand_out(&self, permit: Permit, draft: Draft, flags: OFlag) -> Outcome {
        let theirs: OwnedFd = open_with_lock(&draft.memory, flags - OFlag::O_TRUNC)?;
        fs::set_mode(&draft.memory, draft.mode)?;
        let mut drafts = self.drafts.open.lock();
        self.drafts.any.store(true, Ordering::SeqCst);
        drafts.push(draft);
        Ok(descriptor(permit, theirs, flags))
    }

    pub(super) fn has_draft(&self, path: &Path) -> bool {
        self.drafts.any.load(Ordering::SeqCst) && self.drafts.open.lock().iter().any(|draft| draft.path == path)
    }

    pub(super) fn has_draft_below(&self, directory: &Path) -> bool {
        self.drafts.open.lock().iter().any(|draft| draft.path != directory && paths::within(&draft.path, directory))
    }

    /// Opens the draft of `node` once more, if the session is still writing one. A database needs that.
    pub(super) fn open_draft(
        &self,
        call: &Call<'_>,
        node: &Node,
        flags: OFlag,
        access: Access<'_>,
    ) -> Outcome<Option<Reply>> {
        if !self.has_draft(&node.path) || !self.sees_own_version(call, &node.path) {
            return Ok(None);
        }
        let permit: Permit = self.judge_file(call, node, access)?.permit;
        let drafts = self.drafts.open.lock();
        let is_same = |draft: &&Draft| fs::stat(&draft.real).is_ok_and(|real| real.id == node.stat.id);
        let Some(draft) = drafts.iter().find(is_same).filter(|draft| draft.sees_own) else { return Ok(None) };
        let theirs: OwnedFd = match access {
            Access::Read => {
                call.pass_off(&draft.memory, node)?;
                fs::reopen(&draft.memory, OFlag::O_RDONLY)?
            }
            _ => open_with_lock(&draft.memory, flags)?,
        };
        Ok(Some(descriptor(permit, theirs, flags)))
    }

    /// Judges and installs the drafts that have been closed. The caller holds no lock.
    pub fn settle_drafts(&self) {
        if self.drafts.any.load(Ordering::SeqCst) {
            self.settle(false);
        }
    }

    /// Judges and installs all drafts, including those still open. It is called when the session has ended.
    pub(super) fn settle_all_drafts(&self) {
        self.settle(true);
    }

    fn settle(&self, all: bool) {
        let is_due =
            |draft: &mut Draft| all || draft.inspection.wait(Duration::ZERO) && draft.memory.try_lock().is_ok();
        let mut drafts = self.drafts.open.lock();
        for draft in drafts.extract_if(.., is_due).collect::<Vec<Draft>>() {
            // At the end of the session, a slow parse can delay no other call, so we wait for it.
            let inspector: &dyn Inspector = if all { &*self.session.inspector } else { &draft.inspection };
            let is_placeholder: bool = match self.install_draft(&draft, inspector, all) {
                Ok(Some(is_placeholder)) => is_placeholder,
                Ok(None) => {
                    // The lock that told of the close would keep the file from being opened again.
                    draft.memory.unlock().log_error();
                    drafts.push(draft);
                    continue;
                }
                Err(error) => {
                    tracing::debug!(%error, path = %draft.path.display(), "a draft was not installed");
                    true
                }
            };
            if let (true, Some(location), Ok(real)) = (is_placeholder, &draft.location, fs::stat(&draft.real)) {
                self.add_placeholder(location, real.id, &draft.caller);
            }
        }
        self.drafts.any.store(!drafts.is_empty(), Ordering::SeqCst);
    }

    /// Makes `call` wait if a closed draft of this file is still being parsed. Returns whether one is.
    pub(super) fn wait_for_draft(&self, call: &Call<'_>, path: &Path, node: Option<&Node>) -> bool {
        if !self.drafts.any.load(Ordering::SeqCst) {
            return false;
        }
        // With `--reads kernel`, the broker does not see the new program's reads, so an exec waits for every draft.
        let reads_unseen: bool = call.session.filter.mode.reads == Reads::Kernel && call.name.starts_with("execve");
        let is_same = |draft: &&Draft| {
            reads_unseen
                || draft.path == path
                || node.is_some_and(|node| fs::stat(&draft.real).is_ok_and(|real| real.id == node.stat.id))
        };
        let drafts = self.drafts.open.lock();
        let parsed: Option<&Draft> = drafts.iter().filter(|draft| draft.inspection.is_waiting()).find(is_same);
        parsed.inspect(|draft| call.inspection.wait_like(&draft.inspection)).is_some()
    }

    /// Judges a draft, and writes what lands of it to the real file. Returns whether that file is a placeholder now, or
    /// `None` if the parser has not answered yet.
    fn install_draft(
        &self,
        draft: &Draft,
        inspector: &dyn Inspector,
        is_last_chance: bool,
    ) -> io::Result<Option<bool>> {
        let record = |verdict: &Verdict<'_>| -> io::Result<Permit> {
            let action = Action::File { path: &draft.path, access: Access::Write, facts: &Assume(false) };
            let attempt = Attempt { caller: &draft.caller, call: "close", action: &action, verdict };
            Ok(self.session.gate().conclude(attempt, None).map_err(|_| Errno::EACCES)?)
        };
        let unkept = |error: &io::Error| drop(record(&Verdict::about(&UNKEPT, error.to_string())));
        let new: Vec<u8> = content_of(&draft.memory).inspect_err(unkept)?;
        let old: &[u8] = draft.old.as_deref().unwrap_or_default();
        let new: Vec<u8> = match self.with_real_values((&draft.caller, inspector), &draft.path, old, new) {
            Ok(new) => new,
            Err(refusal) => return record(&refusal).map(|_| Some(false)),
        };
        let (real, own): (fs::Stat, u32) = (fs::stat(&draft.real)?, fs::stat(&draft.memory)?.permissions() & 0o777);
        // The session has removed the file, or put another in its place.
        if real.links == 0 {
            return Ok(Some(false));
        }
        let held_mode: Option<u32> =
            self.versions.held(&draft.path).filter(|_| draft.location.is_none()).map(|it| it.mode);
        let write = Write {
            path: &draft.path,
            caller: &draft.caller,
            real: draft.old.as_deref(),
            real_mode: real.permissions(),
            new: Some(&new),
            mode: if own == draft.mode & 0o777 { held_mode.unwrap_or(real.permissions()) } else { own },
            sees_own: draft.sees_own,
        };
        let seen = self.provenance(&draft.caller, None);
        let facts: Facts<'_> = Facts::new(&draft.path, inspector, &seen);
        let planned: Result<Plan<'_>, _> = self.plan(&write, inspector);
        let mut verdict: Verdict<'_> = match &planned {
            Ok(_) if self.was_changed_meanwhile(draft)? => (&OVERTAKEN).into(),
            Ok(plan) => self.session.gate().decide_file(&facts, plan.access(&write)),
            Err(failure) => failure.verdict(),
        };
        if !is_last_chance && draft.inspection.is_waiting() {
            return Ok(None);
        }
        if verdict.decision() == Decision::Review && draft.approved.as_deref() == Some(&verdict.rule.id) {
            verdict = (&GRANTED).into();
        }
        // The writer's `write` and `close` succeeded, so it may have discarded its own copy of the content.
        let Some(plan) = planned.ok().filter(|_| verdict.allows()) else {
            return self
                .keep(&write, &Plan::holding_all(&write, verdict), "close")
                .inspect_err(unkept)
                .map(|()| Some(true));
        };
        self.keep(&write, &plan, "close").inspect_err(unkept)?;
        if write.real.unwrap_or_default() != plan.landing {
            let _permit: Permit = record(&verdict)?;
            draft.real.write_all_at(&plan.landing, 0)?;
            draft.real.set_len(plan.landing.len() as u64)?;
        }
        if plan.mode != real.permissions() && !plan.is_placeholder {
            draft.real.set_permissions(Permissions::from_mode(plan.mode))?;
        }
        Ok(Some(plan.is_placeholder))
    }

    fn was_changed_meanwhile(&self, draft: &Draft) -> io::Result<bool> {
        let (real, stat): (File, fs::Stat) = (draft.real.try_clone()?, fs::stat(&draft.real)?);
        let old: &[u8] = draft.old.as_deref().unwrap_or_default();
        let open = || self.unconfined.run(&[&draft.path], move || fs::open_own(real, &stat));
        let has_moved: bool = fs::name_of(&draft.real)? != draft.path;
        Ok(has_moved || stat.size != old.len() as u64 || stat.size > 0 && content_of(&open()?)? != old)
    }

    /// What the session has written so far to `node`, if it still has a draft of it open.
    pub(super) fn content_of_draft(&self, node: &Node) -> nix::Result<Option<Vec<u8>>> {
        let drafts = self.drafts.open.lock();
        let found = drafts.iter().find(|draft| fs::stat(&draft.real).is_ok_and(|real| real.id == node.stat.id));
        found.map(|draft| content_of(&draft.memory).map_err(|error| errno_of(&error))).transpose()
    }

    /// The content of a mixed file. It is never one that a draft is halfway through replacing.
    pub(super) fn mixed_content(&self, node: &Node) -> nix::Result<Vec<u8>> {
        let _drafts = self.drafts.open.lock();
        self.content(node, MAX_SIZE)
    }
}

pub(super) fn content_of(mut file: &File) -> io::Result<Vec<u8>> {
    file.rewind().and_then(|()| files::read_limited(file, MAX_SIZE))
}

/// The `flock` is released when the session closes its last descriptor, which is how we detect the close.
pub(super) fn open_with_lock(file: &File, flags: OFlag) -> nix::Result<OwnedFd> {
    let theirs = File::from(fs::reopen(file, flags & (OFlag::O_ACCMODE | OFlag::O_APPEND | OFlag::O_TRUNC))?);
    theirs.try_lock_shared().map_err(|_| Errno::EAGAIN)?;
    Ok(theirs.into())
}
