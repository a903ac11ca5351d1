//! `open`, `creat` and `truncate`.
//!
//! A read opens its file twice: as an `O_PATH` handle, which is judged, and then for reading. `OPENAT2_REGULAR` would
//! save one of those, but it would open the file before its verdict.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base::paths;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, ftruncate, unlinkat};
use policy::files::Access;
use store::state::State;
use store::{Keeps, Target, Transaction, Writer};
use sys::fs;

use super::Files;
use super::caches::discard;
use super::checkouts::is_checkout;
use super::directories::is_listing;
use super::git_reads::git_read;
use super::masks::Masking;
use super::metadata::note_set_id;
use super::save::{InPlace, Prepared};
use crate::broker::call::Call;
use crate::broker::procfs::outside_command_line;
use crate::broker::request::PathAt;
use crate::broker::resolve::{Found, Location, Node};
use crate::broker::{Outcome, Reply, Stop, errno_of};
use crate::gate::{Exemption, Permit};
use crate::limits;
use crate::tasks::Caller;

/// The mode bits that a new file may have. A set-id program would let other users act with this user's rights.
pub const PLAIN_MODE: u32 = 0o1777;
/// How often a create is tried, when a process outside the session creates the name between our lookup and our open.
const ATTEMPTS: usize = 4;

pub fn descriptor(permit: Permit, fd: OwnedFd, flags: OFlag) -> Reply {
    Reply::descriptor(permit, fd, flags.contains(OFlag::O_CLOEXEC))
}

fn is_writing(flags: OFlag) -> bool {
    flags.intersects(OFlag::O_ACCMODE | OFlag::O_TRUNC)
}

/// An open with `O_TRUNC` or `O_CREAT` can change a file and still give no descriptor to write through.
fn writer_of(flags: OFlag) -> Writer {
    if matches!(flags & OFlag::O_ACCMODE, OFlag::O_WRONLY | OFlag::O_RDWR) { Writer::Opened } else { Writer::Nobody }
}

/// A file with this content, and with the mode and the time of `real`.
fn in_memory(content: &[u8], real: &fs::Stat, flags: OFlag) -> nix::Result<OwnedFd> {
    let file = File::from(memfd_create(c"supervise", MFdFlags::MFD_CLOEXEC)?);
    let modified: SystemTime = SystemTime::UNIX_EPOCH + Duration::from_nanos(real.modified.max(0) as u64);
    file.write_all_at(content, 0).and_then(|()| file.set_modified(modified)).map_err(|error| errno_of(&error))?;
    fs::reopen(&file, flags).and_then(|theirs| fs::set_mode(&file, real.permissions() & 0o777).map(|()| theirs))
}

/// Returns the errors that the kernel gives for this file type before it checks permissions.
fn check_kind(node: &Node, flags: OFlag) -> nix::Result<()> {
    match node.stat.kind() {
        libc::S_IFDIR if is_writing(flags) || flags.contains(OFlag::O_CREAT) => Err(Errno::EISDIR),
        libc::S_IFDIR => Ok(()),
        _ if flags.contains(OFlag::O_DIRECTORY) => Err(Errno::ENOTDIR),
        libc::S_IFLNK => Err(Errno::ELOOP),
        libc::S_IFSOCK => Err(Errno::ENXIO),
        _ => Ok(()),
    }
}

/// How a file that has been judged is opened.
enum Opening<'s> {
    /// No old state needs saving, so the open needs no lock.
    Plain(Node, Permit, Option<Masking<'s>>),
    Terminal(Node, Permit),
    /// A regular file is opened for writing. It has yet to be judged and saved.
    Change(Node),
}

impl Files {
    pub(super) fn open(&self, call: &Call<'_>, at: &PathAt, flags: OFlag, mode: u32) -> Outcome {
        let creates: bool = flags.contains(OFlag::O_CREAT);
        let is_nameless: bool = flags.intersects(OFlag::O_TMPFILE - OFlag::O_DIRECTORY);
        if creates && flags.contains(OFlag::O_DIRECTORY)
            || is_nameless && !(flags.contains(OFlag::O_DIRECTORY) && flags.intersects(OFlag::O_ACCMODE))
        {
            return Err(Errno::EINVAL.into());
        }
        if flags.contains(OFlag::O_PATH) {
            return self.open_handle(call, at, flags);
        }
        // Another thread could rewrite the flags of an `openat2` before the kernel reads them.
        let may_go_on: bool = is_listing(flags) && call.name != "openat2";
        if let Some(reply) = may_go_on.then(|| self.leave_listing_to_landlock(call, at, flags)).flatten() {
            return Ok(reply);
        }
        let is_exclusive: bool = creates && flags.contains(OFlag::O_EXCL);
        let follows: bool = !is_exclusive && !flags.contains(OFlag::O_NOFOLLOW);
        if !creates && !is_writing(flags) {
            let judge =
                || self.judge_open(call, at, self.procfs.resolve_at(call, at, follows, false)?.existing()?, flags);
            let opened: Outcome =
                self.names.look(call, judge).and_then(|opening| self.finish_open(call, opening, flags));
            return self.fail_git_at_reading(call, at, flags, opened);
        }

        self.lock_changes(call);
        if creates && at.path.ends_with(b"/") {
            self.procfs.location(call, at.directory, &at.path, Errno::EISDIR)?;
            return Err(Errno::EISDIR.into());
        }
        for _ in 0..ATTEMPTS {
            return match self.procfs.resolve_at(call, at, follows, creates)? {
                Found::Node(node) if is_exclusive && !self.versions.is_removed(&node.path) => Err(Errno::EEXIST.into()),
                Found::Node(node) if is_nameless && node.stat.is_dir() => {
                    self.create_nameless(call, &node, flags, mode)
                }
                Found::Node(node) if is_writing(flags) && call.session.caches.discards(&node.path) => {
                    discard(call, flags)
                }
                Found::Node(node) => self.finish_open(call, self.judge_open(call, at, node, flags)?, flags),
                Found::Free(_) if !creates => Err(Errno::ENOENT.into()),
                Found::Free(location) => match self.create(call, &location, flags, mode) {
                    Err(Stop::Fail(Errno::EEXIST)) if !is_exclusive => continue,
                    outcome => outcome,
                },
            };
        }
        Err(Errno::EAGAIN.into())
    }

    /// An `openat2` with `O_PATH`. The kernel injects no such descriptor, so the caller gets one for reading, or repeats the
    /// call as an `openat` if that leads to the same file. Only the first is proof against a rename in between.
    fn open_handle(&self, call: &Call<'_>, at: &PathAt, flags: OFlag) -> Outcome {
        let (follows, for_reading): (bool, OFlag) = (!flags.contains(OFlag::O_NOFOLLOW), flags - OFlag::O_PATH);
        let judge = || {
            let node: Node = self.procfs.resolve_at(call, at, follows, false)?.existing()?;
            if flags.contains(OFlag::O_DIRECTORY) && !node.stat.is_dir() {
                return Err(Errno::ENOTDIR.into());
            }
            let is_readable =
                || fs::may_read(&node.handle) && self.verdict(call, &node.path, Some(&node), Access::Read).allows();
            let is_same: bool =
                self.procfs.lookup(call, at.directory, &at.path, follows).is_ok_and(|it| it.stat.id == node.stat.id);
            match (node.stat.is_dir() || node.stat.is_file() && !is_same) && is_readable() {
                true => self.judge_open(call, at, node, for_reading).map(Some),
                false if is_same => Ok(None),
                false => call.require_answers().and_then(|()| Err(call.unlisted(Errno::ENOSYS))),
            }
        };
        match self.names.look(call, judge)? {
            Some(opening) => self.finish_open(call, opening, for_reading),
            None => call.restart_as(libc::SYS_openat, [call.word(0), call.word(1), flags.bits() as u64, 0, 0]),
        }
    }

    fn judge_open(&self, call: &Call<'_>, at: &PathAt, node: Node, flags: OFlag) -> Outcome<Opening<'_>> {
        check_kind(&node, flags)?;
        call.git_read.take();
        self.require_filled(call, &node.path, is_writing(flags))?;
        if let Some(terminal) = self.terminals.find(call, &node)? {
            return Ok(Opening::Terminal(terminal, call.exempt(Exemption::OwnTerminal)));
        }
        let writes: bool = is_writing(flags);
        let access: Access<'_> = if writes { Access::Write } else { Access::Read };
        let empties: bool = writes && !flags.intersects(OFlag::O_ACCMODE) && !node.stat.is_device();
        let is_inherited: bool =
            self.origins.inherited(&node.stat, if empties { OFlag::O_RDWR } else { flags & OFlag::O_ACCMODE });
        let mut masking: Option<Masking<'_>> = None;
        let permit: Permit = if is_inherited || !node.stat.is_device() && self.procfs.is_anonymous(&node) {
            call.exempt(Exemption::HeldFile)
        } else if node.stat.is_device() {
            if !paths::within(&node.path, Path::new("/dev")) {
                Self::refuse_device(call, &node)?;
            }
            self.judge_name(call, &node.path, Some(&node), access)?.permit
        } else if let Some(permit) = self.procfs.judge_entry(call, &node, writes)? {
            permit
        } else if writes && node.stat.is_file() {
            return Ok(Opening::Change(node));
        } else {
            masking = self.mask_for_reading(call, &node);
            call.is_masking.set(false);
            call.git_read.replace(git_read(call, at, &node, masking.map(|(_, mask)| mask)));
            match masking {
                Some(_) => self.judge_masked(call, &node, access)?,
                None => self.judge_file(call, &node, access)?.permit,
            }
        };
        Ok(Opening::Plain(node, permit, masking))
    }

    fn finish_open(&self, call: &Call<'_>, opening: Opening<'_>, flags: OFlag) -> Outcome {
        let (node, permit, masking): (Node, Permit, Option<Masking<'_>>) = match opening {
            Opening::Change(node)
                if node.stat.links == 1 && !node.unlinked && self.needs_draft(call, &node.path, Some(&node)) =>
            {
                return self.rewrite_mixed(call, &node, flags);
            }
            Opening::Change(node) => return self.open_for_writing(call, &node, flags),
            Opening::Terminal(node, permit) => return Ok(descriptor(permit, fs::reopen(&node.handle, flags)?, flags)),
            Opening::Plain(node, permit, masking) => (node, permit, masking),
        };
        // The open can be slow. It needs no lock, because it reopens the handle that was judged.
        call.held.borrow_mut().changes = None;
        let handle = node.handle.clone();
        if node.stat.is_device() {
            // Without `O_NONBLOCK`, opening a serial line would wait for its carrier.
            let device = self.perform(&permit, &[&node.path], move || fs::reopen(handle, flags | OFlag::O_NONBLOCK))?;
            fcntl(&device, FcntlArg::F_SETFL(flags - OFlag::O_ASYNC))?;
            self.terminals.opened(&node, &device)?;
            return Ok(descriptor(permit, device, flags));
        }
        if node.stat.kind() == libc::S_IFIFO && node.path.is_absolute() && !flags.contains(OFlag::O_NONBLOCK) {
            return Ok(Reply::Blocking(Box::new(move || Ok(descriptor(permit, fs::reopen(handle, flags)?, flags)))));
        }
        let mut substitute: Option<Vec<u8>> = None;
        if !is_writing(flags) {
            if let Some(shared) = self.open_draft(call, &node, flags, Access::Read)? {
                return Ok(shared);
            }
            substitute = match (masking, self.own_version(call, &node)?) {
                (Some(masking), version) => Some(self.masked_copy(call, &node, masking, version)?),
                (None, None) => outside_command_line(call, &node)?
                    .or_else(|| Some(call.session.accounts.iter().find(|(path, _)| *path == node.path)?.1.clone()))
                    .or_else(|| call.session.dialer.substitute(&node.path, &call.session.policy.network))
                    .or_else(|| self.with_sessions_cache(call, &node)),
                (None, version) => version,
            };
        }
        let file: OwnedFd = match substitute {
            Some(content) => {
                in_memory(&content, &node.stat, flags).and_then(|it| call.pass_off(&it, &node).map(|()| it))?
            }
            None => self.perform(&permit, &[&node.path], move || fs::reopen(handle, flags))?,
        };
        Ok(descriptor(permit, file, flags))
    }

    fn create(&self, call: &Call<'_>, location: &Location, flags: OFlag, mode: u32) -> Outcome {
        if location.slash {
            return Err(Errno::EISDIR.into());
        }
        self.require_filled(call, &location.path, true)?;
        if call.session.caches.discards(&location.path) {
            return discard(call, flags);
        }
        if self.needs_draft(call, &location.path, None) {
            // Git checks a file out with `O_EXCL`, after removing the old one.
            return match flags.contains(OFlag::O_EXCL) && is_checkout(call, &location.path) {
                true => self.create_for_checkout(call, location, flags, mode),
                false => self.create_mixed(call, location, flags, mode),
            };
        }
        let prepared: Prepared = self.prepare(call, &location.path, None, Access::Write)?;
        let (permit, file) = self.create_file(call, prepared, location, flags, mode)?;
        note_set_id(call, &location.path, mode);
        call.held.borrow_mut().changes = None;
        let added: nix::Result<i32> = call.add_descriptor(&permit, file.as_fd(), flags.contains(OFlag::O_CLOEXEC));
        // The kernel creates no file for a caller that has no free descriptor, so we remove ours.
        if added == Err(Errno::EMFILE) {
            self.remove_if_empty(&call.caller, fs::stat(&file)?.id, location);
        }
        Ok(Reply::Value(added?.into()))
    }

    /// Removes a file that the broker created for `caller`, if it is still at `location` and empty. No lock may be held.
    pub(super) fn remove_if_empty(&self, caller: &Caller, id: fs::FileId, location: &Location) {
        let _changes = self.changes.lock_for(&location.path);
        let remove = || -> std::io::Result<()> {
            let Some(node) = location.node()?.filter(|node| node.stat.id == id && node.stat.size == 0) else {
                return Ok(());
            };
            let mut transaction: Transaction = self.recorder().begin(&caller.image.author);
            if let Some(is_rebuildable) = transaction.known_as_rebuildable(&location.path) {
                let target = Target { path: &location.path, is_rebuildable };
                transaction.patiently(|it| it.replace(target, Some(&self.readable(&node)), State::Absent))?;
            }
            let at: Location = location.clone();
            let unlink = move || unlinkat(&at.directory, at.name(), UnlinkatFlags::NoRemoveDir);
            transaction.commit(Writer::Nobody, || self.unconfined.run(&[&location.path], unlink))??;
            self.origins.unlinked(&node.stat);
            Ok(())
        };
        if let Err(error) = remove() {
            tracing::warn!(%error, path = %location.path.display(), "an empty file stays behind");
        }
    }

    fn open_for_writing(&self, call: &Call<'_>, node: &Node, flags: OFlag) -> Outcome {
        let keeps: Keeps = match flags & (OFlag::O_ACCMODE | OFlag::O_APPEND) == OFlag::O_WRONLY | OFlag::O_APPEND {
            _ if flags.contains(OFlag::O_TRUNC) => Keeps::NOTHING,
            true => Keeps::Content,
            false => Keeps::WHOLE_LENGTH,
        };
        let prepared: Prepared = self.prepare_write(call, node, Access::Write, keeps)?;
        // The file is emptied only once the caller is known to have a free descriptor.
        let empties: bool = flags.contains(OFlag::O_TRUNC) && flags.intersects(OFlag::O_ACCMODE) && node.stat.size > 0;
        let (handle, first) = (node.handle.clone(), if empties { flags - OFlag::O_TRUNC } else { flags });
        let open = |permit: &Permit| self.perform(permit, &[&node.path], move || fs::reopen(handle, first));
        let (permit, file) = prepared.commit(call, &node.path, writer_of(flags), open)?;
        if !empties {
            return Ok(descriptor(permit, file, flags));
        }
        call.held.borrow_mut().changes = None;
        let number: i32 = call.add_descriptor(&permit, file.as_fd(), flags.contains(OFlag::O_CLOEXEC))?;
        ftruncate(&file, 0)?;
        Ok(Reply::Value(number.into()))
    }

    pub(super) fn create_file(
        &self,
        call: &Call<'_>,
        prepared: Prepared,
        location: &Location,
        flags: OFlag,
        mode: u32,
    ) -> Outcome<(Permit, OwnedFd)> {
        let (at, flags) = (location.clone(), flags | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC);
        let create = move || openat(&at.directory, at.name(), flags, Mode::from_bits_retain(mode & PLAIN_MODE));
        prepared.commit(call, &location.path, writer_of(flags), |permit| {
            self.names.change(|| {
                let file =
                    self.origins.masked(call.caller.umask, || self.perform(permit, &[&location.path], create))?;
                self.origins.add(&fs::stat(&file)?);
                Ok(file)
            })
        })
    }

    fn create_nameless(&self, call: &Call<'_>, directory: &Node, flags: OFlag, mode: u32) -> Outcome {
        let path: PathBuf = paths::join(&directory.path, b"#unnamed");
        let permit: Permit = self.judge_name(call, &path, None, Access::Write)?.permit;
        let handle = directory.handle.clone();
        let create = move || openat(handle, ".", flags | OFlag::O_CLOEXEC, Mode::from_bits_retain(mode & PLAIN_MODE));
        let file: OwnedFd = self.origins.masked(call.caller.umask, || self.perform(&permit, &[&path], create))?;
        self.origins.add(&fs::stat(&file)?);
        Ok(descriptor(permit, file, flags))
    }

    pub(super) fn prepare_write(
        &self,
        call: &Call<'_>,
        node: &Node,
        access: Access<'_>,
        keeps: Keeps,
    ) -> Outcome<Prepared> {
        let prepared: Prepared = self.prepare_in_place(call, node, access, InPlace::Content(keeps))?;
        // After this write, a tracked key no longer matches `HEAD`. It holds nothing that the session did not know,
        // so it stays accessible.
        if call.session.policy.files.is_guarded(&node.path) || self.links.is_protected(node.stat.id) {
            self.origins.claim(&node.stat);
        }
        Ok(prepared)
    }

    /// The descriptor was judged when it was opened. A caller that swaps it now only makes undo keep the file.
    pub(super) fn truncate_held(&self, call: &Call<'_>, fd: i32, length: u64) -> Reply {
        if let Ok(node) = self.procfs.descriptor(call, fd) {
            self.recorder().note_new_length(node.stat.id.inode, length);
        }
        Reply::proceed(call.exempt(Exemption::HeldFile))
    }

    pub(super) fn truncate(&self, call: &Call<'_>, at: &PathAt, length: i64) -> Outcome<()> {
        self.lock_changes(call);
        let node: Node = self.procfs.lookup(call, at.directory, &at.path, true)?;
        if !node.stat.is_file() {
            return Err(if node.stat.is_dir() { Errno::EISDIR } else { Errno::EINVAL }.into());
        }
        limits::check_growth(call.session, &call.caller, node.stat.size, length as u64)?;
        let exempt: Option<Permit> = match self.procfs.is_anonymous(&node) {
            true => Some(call.exempt(Exemption::HeldFile)),
            false => self.procfs.judge_entry(call, &node, true)?,
        };
        let prepared: Prepared = match exempt {
            Some(permit) => Prepared { permit, transaction: self.begin(call) },
            None => self.prepare_write(call, &node, Access::Write, Keeps::Length(length as u64))?,
        };
        let handle = node.handle.clone();
        let truncate = move || nix::unistd::truncate(&fs::handle_path(&handle), length);
        let effect = |permit: &Permit| self.perform(permit, &[&node.path], truncate);
        prepared.commit(call, &node.path, Writer::Nobody, effect).map(drop)
    }
}
