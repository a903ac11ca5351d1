//! Saves the old state before a change, and refuses a change that cannot be saved.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;

use super::call::Call;
use super::resolve::Node;
use super::{Broker, Outcome, Service, Stop};
use crate::approval::Waiter;
use crate::policy::files::Access;
use crate::policy::rule::Permit;
use crate::policy::{Rule, Verdict};
use crate::session::tasks::Caller;
use crate::snapshot::{Coverage, INLINE_SIZE, Image, LargeCopy, git_folder_of};
use crate::sys::fs::{self, Stat};
use crate::sys::notify::Notification;
use crate::{paths, session, text};

static UNSAVED: Rule = Rule::block(
    "cannot-save",
    "its old state could not be saved for undo",
    Permit::By(
        "raise `undo.max_size` in ~/.config/supervise/config.toml, free disk space, or list the folder under `files.state`",
    ),
);

pub struct LargeFile {
    path: PathBuf,
    file: File,
    stat: Stat,
    copy: LargeCopy,
    caller: Caller,
    call: &'static str,
}

impl Broker {
    /// Judges, saves and records a change to one name. The effect may follow.
    pub(super) fn prepare(
        &mut self,
        call: &Call<'_>,
        path: &Path,
        node: Option<&Node>,
        access: Access<'_>,
    ) -> Outcome<()> {
        let verdict = self.judge_name(call, path, node, access)?;
        self.save(call, path, node)?;
        Self::announce(call, path, &verdict)
    }

    /// Like [`Self::prepare`], for a change to the file itself, which shows under each of its names.
    pub(super) fn prepare_in_place(&mut self, call: &Call<'_>, node: &Node, access: Access<'_>) -> Outcome<()> {
        let verdict = self.judge_file(call, node, access)?;
        self.expect_copy(node);
        let others = self.other_names(call, node)?;
        for name in &others {
            self.judge_name(call, name, Some(node), access)?;
        }
        for name in others.iter().chain((!node.unlinked).then_some(&node.path)) {
            self.save(call, name, Some(node))?;
        }
        Self::announce(call, &node.path, &verdict)
    }

    /// After the session has made a file.
    pub(super) fn made(&mut self, path: &Path, stat: &Stat) {
        self.origins.add(stat);
        if self.recorder.knows(path) {
            self.recorder.touch(stat.id);
        }
    }

    pub(super) fn announce(call: &Call<'_>, path: &Path, verdict: &Verdict<'_>) -> Outcome<()> {
        call.confirm()?;
        Self::enforce(call, path, Access::Write, verdict)
    }

    /// Saves what `path` is now: `node`, or nothing.
    pub(super) fn save(&mut self, call: &Call<'_>, path: &Path, node: Option<&Node>) -> Outcome<()> {
        self.save_moving(call, path, node, None)
    }

    /// A rebuildable folder that lies in the `moving` one is saved too: undo would remove it under its new name.
    pub(super) fn save_moving(
        &mut self,
        call: &Call<'_>,
        path: &Path,
        node: Option<&Node>,
        moving: Option<&Path>,
    ) -> Outcome<()> {
        let Some(granted) = call.session.policy.files.saved_below(path) else { return Ok(()) };
        if let Some(node) = node {
            if node.stat.is_file() && !self.origins.made(&node.stat) {
                self.recorder.meet(path, node.stat.id);
            }
            self.recorder.touch(node.stat.id);
        }
        if paths::bytes(path).len() >= libc::PATH_MAX as usize {
            return Err(Errno::ENAMETOOLONG.into());
        }
        // A marker that the session put there could pass old work off as build output.
        let is_old = |path: &Path| fs::stat_at(AT_FDCWD, path).is_ok_and(|stat| !self.origins.made(&stat));
        let vouches =
            |marker: &Path, folder: &Path| marker.exists() && (!self.recorder.was_absent(marker) || !is_old(folder));
        let is_carried = |root: &Path| moving.is_some_and(|moving| paths::within(root, moving)) && is_old(root);
        let coverage = match self.rebuildable.coverage(path, granted, vouches) {
            Coverage::Root if is_carried(path) => Coverage::Saved,
            Coverage::Skipped(root) if is_carried(paths::path(&paths::bytes(path)[..root])) => Coverage::Saved,
            coverage => coverage,
        };
        if coverage == Coverage::Root && node.is_some_and(|node| node.stat.is_dir()) && !self.recorder.was_absent(path)
        {
            self.rebuildable.old.insert(path.to_owned());
        }
        let is_root = coverage == Coverage::Root;
        if matches!(coverage, Coverage::Skipped(_))
            || is_root && (self.rebuildable.old.contains(path) || node.is_some_and(|node| node.stat.is_dir()))
        {
            return Ok(());
        }
        let result = match (self.recorder.enter(&call.caller.image.author), node) {
            (Err(error), _) => Err(error),
            _ if self.recorder.has(path) => self.recorder.record_again(path),
            (_, None) => self.recorder.record(path, Image::Absent { rebuildable: is_root }),
            (_, Some(node)) if node.stat.is_file() => self.save_file(call, path, node, moving.is_some())?,
            (_, Some(node)) => {
                let image = Image::of_special(&node.stat, || nix::fcntl::readlinkat(&node.handle, ""))?;
                self.recorder.record(path, image)
            }
        };
        result.map_err(|error| unsaved(call.session, &call.caller, call.name, path, &error).into())
    }

    fn save_file(&mut self, call: &Call<'_>, path: &Path, node: &Node, is_moved: bool) -> Outcome<std::io::Result<()>> {
        // A git folder is only of use with all of its files from one moment.
        let is_vital = is_moved || call.name.starts_with("unlink") || git_folder_of(path).is_some();
        if !self.recorder.wants(path, node.stat.size, is_vital) {
            return Ok(self.recorder.record(path, Image::Skipped));
        }
        match self.open_for_reading(node) {
            Ok(file) if node.stat.size > INLINE_SIZE => {
                let (copy, path, caller) = (self.recorder.large_copy(path), path.to_owned(), call.caller.clone());
                Err(Stop::SaveFirst(Box::new(LargeFile { path, file, stat: node.stat, copy, caller, call: call.name })))
            }
            Ok(file) => Ok(self.recorder.record_file(path, &file, &node.stat)),
            Err(error) => Ok(Err(error.into())),
        }
    }
}

fn unsaved(
    session: &session::Session,
    caller: &Caller,
    call: &'static str,
    path: &Path,
    error: &std::io::Error,
) -> Errno {
    let verdict = Verdict::about(&UNSAVED, error.to_string());
    let _ = session.record(session::entry(caller, call, "write", text::path(path), &verdict, || None));
    if error.kind() == std::io::ErrorKind::StorageFull { Errno::ENOSPC } else { super::errno_of(error) }
}

/// Copies a large file while other calls go on, and then judges the call afresh.
pub fn in_background(service: &Arc<Service>, note: &Notification, large: Box<LargeFile>, passes: Vec<Waiter>) {
    let (worker, waiting) = (service.clone(), *note);
    let copy = move || {
        let saved = large.copy.make(&large.file, &large.stat).and_then(|content| {
            let mut broker = worker.broker.lock();
            if broker.closed { Ok(()) } else { broker.recorder.adopt(&large.path, &large.stat, &large.copy, content) }
        });
        match saved {
            Ok(()) => worker.answer(&waiting, passes),
            Err(error) => {
                let errno = unsaved(&worker.session, &large.caller, large.call, &large.path, &error);
                worker.reply(&waiting, Err(errno as i32));
            }
        }
    };
    if std::thread::Builder::new().spawn(copy).is_err() {
        service.reply(note, Err(libc::EAGAIN));
    }
}
