//! Keeps git truthful where it writes to a working tree.
//!
//! Git takes a file that it could not replace for a warning: it moves `HEAD`, exits 0, and the next `commit -a` reverts
//! the file. So nothing that git checks out is held back. It lands whole, after a question if need be, or git fails.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use base::draft::Draft;
use base::logging::LogError;
use base::{paths, text};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use parking_lot::Mutex;
use policy::Verdict;
use policy::files::Access;
use policy::mixed::{CHECKOUT, CLONE, MAX_SIZE};
use rustc_hash::{FxHashMap, FxHashSet};
use store::state::State;
use store::{Transaction, Writer};
use sys::fs::{self, FileId};

use super::drafts::{content_of, open_with_lock};
use super::git_failure::note_refusal;
use super::git_reads::works_on_tree;
use super::losses::is_git;
use super::mixed::{Plan, Write, is_in_working_tree, unanswered};
use super::open::{PLAIN_MODE, descriptor};
use super::save::Prepared;
use super::{Files, replace};
use crate::broker::call::Call;
use crate::broker::resolve::{Location, Node};
use crate::broker::{Outcome, Stop, errno_of};
use crate::gate::{Exemption, Facts, Permit};
use crate::tasks::Caller;

const MAX_WAITING: usize = 64;
/// How many bytes of the files that git has removed are remembered.
const MAX_FORMER: usize = 64 << 20;
/// The end of a second, in which no checkout starts. Git notes the time of a file's last change in whole seconds, and
/// giving the file its name sets that time again. If the two differed, a rebase would take the file for edited.
const END_OF_SECOND: Duration = Duration::from_millis(60);

/// A mixed file that git is writing. It has no name until its content has been judged.
struct Checkout {
    file: File,
    location: Location,
    /// The empty file that has the name meanwhile, because `git am` looks for it before its next trapped call.
    placeholder: FileId,
    caller: Caller,
}

/// The content and the mode of a file that git has removed.
type Former = (Vec<u8>, u32);

#[derive(Default)]
pub struct Checkouts {
    waiting: Mutex<Vec<Arc<Checkout>>>,
    any: AtomicBool,
    /// What each path held before, the latest last. Git may bring any of it back, as `git stash pop` does.
    former: Mutex<FxHashMap<PathBuf, Vec<Former>>>,
    /// The new clones that a person has agreed to, each with the git that asked.
    agreed_clones: Mutex<FxHashSet<(PathBuf, Pid)>>,
}

/// Whether this is git, changing a file of a project.
pub(super) fn is_checkout(call: &Call<'_>, path: &Path) -> bool {
    works_on_tree(call) && is_in_working_tree(path) && paths::name(path) != b".git"
}

/// Whether the directory still has the path that verdicts are about. It may have been renamed since git opened the file.
fn is_in_place(location: &Location) -> bool {
    fs::name_of(&location.directory).ok().as_deref() == location.path.parent()
}

impl Files {
    /// Git's removal of a mixed file needs no question if the file is part of the project, or was once.
    pub(super) fn checkout_removal<'s>(&self, call: &Call<'s>, node: &Node, verdict: Verdict<'s>) -> Verdict<'s> {
        let is_tracked: bool = call.inspector().tracks(&node.path) == Ok(true) || self.origins.made(&node.stat);
        // The index does not count, since the session can put any file there.
        let is_in_history = || {
            self.content(node, MAX_SIZE).is_ok_and(|it| self.history_has(call.inspector(), &node.path, &it) == Ok(true))
        };
        match is_tracked || node.stat.is_file() && is_in_history() {
            true => self.verdict(call, &node.path, Some(node), Access::ONLY_THE_NAME),
            false => self.as_question(call, &node.path, verdict),
        }
    }

    /// Turns the objection of a rule for mixed files into a question, unless the rule is locked.
    fn as_question<'s>(&self, call: &Call<'s>, path: &Path, verdict: Verdict<'s>) -> Verdict<'s> {
        if !call.session.policy.files.is_about_content(&verdict) || verdict.rule.locked {
            return verdict;
        }
        let by_name: Verdict<'s> = self.verdict(call, path, None, Access::ONLY_THE_NAME);
        let detail: String =
            format!("rule {}{}", verdict.rule.id, verdict.detail.map(|it| format!(": {it}")).unwrap_or_default());
        Verdict::about(&CHECKOUT, detail).or_stricter(by_name)
    }

    pub(super) fn remember_for_checkout(&self, node: &Node) {
        let Ok(content) = self.content(node, MAX_SIZE) else { return };
        let mut all = self.checkouts.former.lock();
        if all.values().flatten().map(|(known, _)| known.len()).sum::<usize>() + content.len() > MAX_FORMER {
            all.clear();
        }
        let former: &mut Vec<Former> = all.entry(node.path.clone()).or_default();
        former.retain(|(known, _)| *known != content);
        former.push((content, node.stat.permissions()));
    }

    /// Lets git put `content` at `path` if `access` is harmless, the content is not new, or a person agrees.
    pub(super) fn judge_checkout(
        &self,
        call: &Call<'_>,
        path: &Path,
        content: &[u8],
        access: Access<'_>,
    ) -> Outcome<()> {
        let verdict: Verdict<'_> = self.verdict(call, path, None, access);
        call.require_answers()?;
        let was_there =
            || self.checkouts.former.lock().get(path).is_some_and(|all| all.iter().any(|it| it.0 == content));
        if verdict.allows()
            || was_there()
            || self.history_has(call.inspector(), path, content).map_err(|it| unanswered(call, path, &it))?
        {
            return Ok(());
        }
        let mut verdict: Verdict<'_> = self.as_question(call, path, verdict);
        if let Some(clone) = self.new_checkout_of(path).filter(|_| std::ptr::eq(verdict.rule, &CHECKOUT)) {
            return self.judge_clone(call, clone, path);
        }
        // An answer holds for this content alone.
        verdict.detail =
            verdict.detail.map(|detail| format!("{detail}; SHA-256 {:.12}", base::sha256::digest(content)));
        let action = policy::Action::File { path, access: Access::Write, facts: &policy::files::Assume(false) };
        let shown = || Some(format!("the new content: {}", text::shorten(&text::escape(content), 600)));
        call.admit_with(&action, &verdict, &shown).map(drop).inspect_err(|stop| note_refusal(call, path, stop))
    }

    /// A clone can have dozens of such files, so one answer covers all that this git checks out there. Where the commit
    /// came from does not count, since the session can make any commit and pass it off as fetched.
    fn judge_clone(&self, call: &Call<'_>, clone: &Path, path: &Path) -> Outcome<()> {
        let key: (PathBuf, Pid) = (clone.to_owned(), call.caller.pid);
        let by_name: Verdict<'_> = self.verdict(call, path, None, Access::ONLY_THE_NAME);
        drop(Self::pass(call, path, Access::Write, by_name)?);
        if call.session.policy.files.trusts_clones || self.checkouts.agreed_clones.lock().contains(&key) {
            return Ok(());
        }
        let action = policy::Action::File { path: clone, access: Access::Write, facts: &policy::files::Assume(false) };
        let verdict: Verdict<'_> = Verdict::about(&CLONE, format!("the first is {}", text::relative(path, clone)));
        drop(call.admit(&action, &verdict).inspect_err(|stop| note_refusal(call, path, stop))?);
        self.checkouts.agreed_clones.lock().insert(key);
        Ok(())
    }

    /// Git notes the inode of the descriptor in its index, so it gets the very file that will be at the path.
    pub(super) fn create_for_checkout(&self, call: &Call<'_>, location: &Location, flags: OFlag, mode: u32) -> Outcome {
        if self.checkouts.waiting.lock().len() >= MAX_WAITING {
            return Err(Errno::ENFILE.into());
        }
        let now: Duration = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let left: Duration = Duration::from_secs(1) - Duration::from_nanos(now.subsec_nanos().into());
        if left < END_OF_SECOND {
            // The clock that stamps files can be a tick behind.
            let sleep = move || std::thread::sleep(left + END_OF_SECOND / 5);
            return Err(Stop::Wait(crate::broker::wait::Wait::Work(Box::new(sleep))));
        }
        let prepared: Prepared = self.prepare(call, &location.path, None, Access::ONLY_THE_NAME)?;
        let (permit, empty) = self.create_file(call, prepared, location, OFlag::O_RDONLY, mode)?;
        let placeholder: FileId = fs::stat(empty)?.id;
        let directory: Arc<OwnedFd> = location.directory.clone();
        let file = File::from(self.perform(&permit, &[&location.path], move || replace::nameless_file(&directory))?);
        let theirs: OwnedFd = open_with_lock(&file, flags)?;
        fs::set_mode(&file, mode & PLAIN_MODE & !call.caller.umask)?;
        // A descriptor that could write would hide that of another writer.
        let file = File::from(fs::reopen(&file, OFlag::O_RDONLY)?);
        let mut waiting = self.checkouts.waiting.lock();
        waiting.push(Arc::new(Checkout { file, location: location.clone(), placeholder, caller: call.caller.clone() }));
        self.checkouts.any.store(true, Ordering::SeqCst);
        Ok(descriptor(permit, theirs, flags))
    }

    /// Before git may go on, the files that it has closed get their names. `close` itself is not trapped.
    pub fn settle_checkouts(&self, call: &Call<'_>) -> Outcome<()> {
        while self.checkouts.any.load(Ordering::SeqCst) {
            // Git can have other processes of its own write the files, and `git apply` makes no call after its last.
            let is_due = |one: &&Arc<Checkout>| {
                let is_gone = || !call.session.tasks.read().processes().contains(&one.caller.pid);
                (one.caller.pid == call.caller.pid || is_gone()) && one.file.try_lock().is_ok()
            };
            let Some(checkout) = self.checkouts.waiting.lock().iter().find(is_due).cloned() else { break };
            self.remove_if_empty(&checkout.caller, checkout.placeholder, &checkout.location);
            self.lock_changes(call);
            let landed: Outcome<()> = self.land(call, &checkout);
            if let Err(Stop::Fail(_)) = landed {
                self.hold_checkout(&checkout);
                self.bring_back(call, &checkout.location).map_err(|_| "the former file was not put back").log_error();
            }
            self.end_call(call);
            if let Err(wait @ (Stop::Wait(_) | Stop::NeedsLock)) = landed {
                return Err(wait);
            }
            let mut waiting = self.checkouts.waiting.lock();
            waiting.retain(|other| !Arc::ptr_eq(other, &checkout));
            self.checkouts.any.store(!waiting.is_empty(), Ordering::SeqCst);
            if landed.is_err() && is_git(call) {
                call.refused_checkout.replace(Some(checkout.location.path.clone()));
                return Err(Errno::EACCES.into());
            }
        }
        Ok(())
    }

    /// The session has ended, so nobody can be asked, and there is no call to save an old state for.
    pub(super) fn settle_last_checkouts(&self) {
        for checkout in std::mem::take(&mut *self.checkouts.waiting.lock()) {
            self.land_last(&checkout).log_error();
        }
    }

    fn land_last(&self, checkout: &Checkout) -> std::io::Result<()> {
        let Checkout { file, location, placeholder, caller } = checkout;
        self.remove_if_empty(caller, *placeholder, location);
        let (path, inspector) = (&location.path, &*self.session.inspector);
        let mut content: Former = (content_of(file)?, fs::stat(file)?.permissions());
        let former: Option<Former> = self.last_former(path);
        let seen = self.provenance(caller, None);
        let access = Access::Replace { old: former.as_ref().map_or(&[][..], |former| &former.0), new: &content.0 };
        let verdict: Verdict<'_> = self.session.gate().decide_file(&Facts::new(path, inspector, &seen), access);
        let permit: Permit = match self.session.gate().allow_unrecorded(&verdict) {
            Some(permit) => permit,
            None => {
                if self.history_has(inspector, path, &content.0) != Ok(true) {
                    self.hold_checkout(checkout);
                    let Some(former) = former else { return Ok(()) };
                    content = former;
                }
                self.session.gate().exempt(Exemption::FormerContent)
            }
        };
        if !is_in_place(location) || location.node()?.is_some() {
            return Ok(());
        }
        let mut transaction: Transaction = self.recorder().begin(&caller.image.author);
        if self.session.policy.files.saved_below(path).is_some() {
            transaction.patiently(|it| it.replace(path.as_path().into(), None, State::Unknown))?;
        }
        Ok(transaction.commit(Writer::Nobody, || self.give_name(&permit, location, None, content))??)
    }

    fn land(&self, call: &Call<'_>, checkout: &Checkout) -> Outcome<()> {
        let Checkout { file, location, .. } = checkout;
        let path: &Path = &location.path;
        // Another call has got here first.
        if !self.checkouts.waiting.lock().iter().any(|other| std::ptr::eq(&**other, checkout))
            || fs::stat(file)?.links > 0
        {
            return Ok(());
        }
        if !is_in_place(location) {
            return Err(Errno::ENOENT.into());
        }
        let is_still: bool = fs::has_writer(file) == Some(false);
        let content: Vec<u8> = content_of(file).map_err(|error| errno_of(&error))?;
        let old: Vec<u8> = self.last_former(path).map(|(content, _)| content).unwrap_or_default();
        self.judge_checkout(call, path, &content, Access::Replace { old: &old, new: &content })?;
        self.note_written(call, path, &content);
        let prepared: Prepared = self.prepare(call, path, None, Access::ONLY_THE_NAME)?;
        // Where the file itself cannot get the name, or could still be written, a copy does.
        let is_linkable: bool = is_still && fs::stat(file)?.id.device == fs::stat(&location.directory)?.id.device;
        let original: Option<File> = is_linkable.then(|| file.try_clone().ok()).flatten();
        let content: Former = (content, fs::stat(file)?.permissions());
        prepared
            .commit(call, path, Writer::Nobody, |permit| self.give_name(permit, location, original, content))
            .map(drop)
    }

    /// The caller holds the change lock, or the session has ended.
    fn give_name(
        &self,
        permit: &Permit,
        location: &Location,
        original: Option<File>,
        (content, mode): Former,
    ) -> nix::Result<()> {
        let at: Location = location.clone();
        let install = move || {
            let name: String = base::random::draft_name();
            let mut draft: Draft = match original {
                Some(file) => Draft::link(at.directory.try_clone().map_err(|_| Errno::EMFILE)?, name, file.into()),
                None => replace::write_copy(&at, name, &content, mode)?.0,
            };
            draft
                .install(paths::path(at.name()).as_os_str(), false)
                .and_then(|()| fs::stat_at(&at.directory, at.name()))
        };
        self.names.change(|| self.perform(permit, &[&location.path], install).map(|stat| self.origins.add(&stat)))
    }

    fn last_former(&self, path: &Path) -> Option<Former> {
        self.checkouts.former.lock().get(path)?.last().cloned()
    }

    /// Git has removed the old file already, and it may have held the user's own checks.
    fn bring_back(&self, call: &Call<'_>, location: &Location) -> Outcome<()> {
        let Some(former) = self.last_former(&location.path).filter(|_| matches!(location.node(), Ok(None))) else {
            return Ok(());
        };
        if !is_in_place(location) {
            return Ok(());
        }
        let mut transaction: Transaction = self.begin(call);
        self.save_replaced(call, &mut transaction, &location.path, None, State::Unknown)?;
        let prepared = Prepared { permit: call.exempt(Exemption::FormerContent), transaction };
        prepared
            .commit(call, &location.path, Writer::Nobody, |permit| self.give_name(permit, location, None, former))
            .map(drop)
    }

    /// A git that has exited cannot be ended any more, so what it wrote is held back like anyone's.
    fn hold_checkout(&self, Checkout { file, location, caller, .. }: &Checkout) {
        if self.session.tasks.read().processes().contains(&caller.pid) {
            return;
        }
        let (Ok(new), Ok(stat)) = (content_of(file), fs::stat(file)) else { return };
        let former: Option<Former> = self.last_former(&location.path);
        let (real, real_mode) = former.as_ref().map_or((None, 0), |(content, mode)| (Some(&content[..]), *mode));
        let write = Write {
            path: &location.path,
            caller,
            real,
            real_mode,
            new: Some(&new),
            mode: stat.permissions(),
            sees_own: false,
        };
        if let Some(mixed) = self.mixed_rules(caller, &location.path, None).first() {
            self.keep(&write, &Plan::holding_all(&write, (&mixed.rule).into()), "close").log_error();
        }
    }
}
