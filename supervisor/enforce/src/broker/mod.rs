//! The broker, which answers the system calls that the seccomp filter traps.
//!
//! A worker of the [`pool`] receives a call and [`decode`]s it once into a [`Request`]. The handler for that kind of
//! request turns it into policy actions and passes them to the gate. It acts only with the permits that the gate
//! returns.

mod call;
mod debug;
mod decode;
mod execs;
mod files;
mod inspection;
mod ipc;
mod pool;
mod processes;
mod procfs;
mod request;
mod resolve;
mod sockets;
mod wait;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use call::Call;
use execs::Execs;
use files::Files;
pub use files::{UnconfinedWorker, Versions};
use ipc::IpcObjects;
use nix::errno::Errno;
use policy::Rule;
use policy::rule::Remedy;
use pool::Pool;
use request::{FileRequest, Request};
use sockets::Sockets;
use store::{Rebuildable, Recorder};
use sys::notify::{Listener, Notification};
use wait::Wait;

use crate::confine::filter::{self, Entry};
use crate::confine::table::Treatment;
use crate::gate::Permit;
use crate::link_search::Part;
use crate::{Session, abort};

static UNLISTED: Rule =
    Rule::block("unlisted-call", "this system call, or this use of it, is not listed", Remedy::Never).quietly();

/// Work that may block. It runs on a thread of its own, and `EINTR` from it means that it was cancelled.
type Job = Box<dyn FnOnce() -> nix::Result<Reply> + Send>;

/// How the broker answers a trapped call that succeeds.
enum Reply {
    Value(i64),
    Descriptor {
        fd: OwnedFd,
        cloexec: bool,
        _permit: Permit,
    },
    /// The kernel runs the caller's original call. Another thread can rewrite the arguments in memory first, so this is
    /// safe only if the verdict did not depend on them, or is checked again afterwards.
    Proceed {
        _permit: Permit,
    },
    Blocking(Job),
    /// The caller runs its call again, after the tracer has changed it.
    Restart,
}

impl Reply {
    fn descriptor(permit: Permit, fd: OwnedFd, cloexec: bool) -> Self {
        Self::Descriptor { fd, cloexec, _permit: permit }
    }

    fn proceed(permit: Permit) -> Self {
        Self::Proceed { _permit: permit }
    }
}

/// Why a call has no reply yet, or fails.
enum Stop {
    Fail(Errno),
    /// The call releases every lock, waits, and is then judged again from the start.
    Wait(Wait),
    /// The call has something to record, which it may not while it looks at a name without a lock.
    NeedsLock,
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Fail(errno)
    }
}

type Outcome<T = Reply> = Result<T, Stop>;

const DONE: Reply = Reply::Value(0);

fn errno_of(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// Judges the trapped calls of one session, and performs those that are allowed.
pub struct Broker {
    session: Arc<Session>,
    files: Arc<Files>,
    execs: Execs,
    sockets: Sockets,
    ipc: IpcObjects,
    is_closed: AtomicBool,
}

impl Broker {
    pub fn new(
        session: Arc<Session>,
        recorder: Recorder,
        rebuildable: Rebuildable,
        unconfined: UnconfinedWorker,
        versions: Versions,
        spare: Vec<PathBuf>,
    ) -> anyhow::Result<Arc<Self>> {
        let files: Arc<Files> =
            Arc::new(Files::new(session.clone(), recorder, rebuildable, unconfined, versions, spare)?);
        Ok(Arc::new(Self {
            execs: Execs::new(files.clone()),
            sockets: Sockets::new(&session, files.clone()),
            ipc: IpcObjects::default(),
            is_closed: AtomicBool::new(false),
            files,
            session,
        }))
    }

    /// Answers calls on new threads, which inherit the Landlock layer of this one.
    pub fn serve(self: &Arc<Self>, listener: Listener) -> io::Result<()> {
        Pool::start(self.clone(), listener)
    }

    pub fn save_with(&self, recorder: Recorder) {
        self.files.save_with(recorder);
    }

    /// Whether the session has made what is at `path`.
    pub fn has_made(&self, path: &std::path::Path) -> bool {
        self.files.has_made(path)
    }

    /// Keeps the file at `path` protected as `name`, if that is the name of a secret.
    pub fn pin_if_secret(&self, name: &std::path::Path, path: &std::path::Path) -> bool {
        self.files.pin_if_secret(name, path)
    }

    /// Stops the broker and returns its recorder. Returns `None` if a change hangs, as on an unresponsive file system.
    pub fn close(&self) -> Option<Recorder> {
        self.is_closed.store(true, Ordering::SeqCst);
        self.files.close()
    }

    /// Handles one notification, and returns the reply or an errno. It may block for as long as a person takes to
    /// answer.
    fn handle(&self, pool: &Arc<Pool>, notification: &Notification) -> Result<Reply, i32> {
        let caller = self.session.tasks.read().caller(notification.tid).ok_or(libc::EPERM)?;
        let entry: Option<Entry> = self.session.filter.find(notification.number);
        let name: &'static str = entry.map_or("unlisted", |entry| entry.name);
        let _span = tracing::debug_span!("call", name, pid = caller.pid.as_raw()).entered();
        let mut call: Call<'_> = Call::new(&self.session, &pool.listener, notification, name, caller);
        let decoded: nix::Result<Request> = match entry.map(|entry| entry.treatment) {
            Some(Treatment::Trap(trapped)) => decode::decode(trapped, &call),
            Some(Treatment::Refuse(errno)) => Ok(Request::Unlisted(errno)),
            Some(Treatment::Pass) | None => {
                self.session.refuse(&call.caller, name, "syscall", filter::name_of(notification.number), &UNLISTED);
                Err(Errno::ENOSYS)
            }
        };
        let request: Request = decoded.map_err(|errno| errno as i32)?;
        loop {
            if matches!(request, Request::File(_)) {
                wait::for_new_links(pool, &call, &self.files)?;
            }
            let outcome: Outcome = self.judge(&call, &request);
            self.files.end_call(&call);
            self.files.fail_git_if_refused(&call);
            self.files.tell_of_held(&call);
            let (reads, is_over) = (call.reads.take(), !matches!(outcome, Err(Stop::Wait(_) | Stop::NeedsLock)));
            if is_over && reads > 0 {
                self.session.trail.count_reads(reads);
            }
            match outcome {
                Ok(Reply::Blocking(job)) => return pool.while_blocked(|| wait::run(&call, job)),
                Ok(reply) => return Ok(reply),
                Err(Stop::Fail(errno)) => return Err(errno as i32),
                Err(Stop::Wait(wait)) => pool.while_blocked(|| wait.finish(&mut call))?,
                Err(Stop::NeedsLock) => {}
            }
        }
    }

    fn judge(&self, call: &Call<'_>, request: &Request) -> Outcome {
        if self.is_closed.load(Ordering::SeqCst) {
            return Err(Errno::EPERM.into());
        }
        self.files.settle_drafts();
        self.files.settle_checkouts(call)?;
        match request {
            Request::File(request) if self.awaits_links(request) => Err(Stop::Wait(wait::Wait::Links(Part::Sources))),
            Request::File(request) => self.files.handle(call, request),
            Request::Exec(request) => self.execs.handle(call, request),
            Request::Socket(request) => self.sockets.handle(call, request),
            Request::Process(request) => processes::handle(call, request),
            Request::Debug(request) => debug::handle(call, request),
            Request::Ipc(request) => self.ipc.handle(call, request),
            Request::Unlisted(errno) => Err(call.unlisted(*errno)),
        }
    }

    /// The canary and the loading of a program go ahead, so that a start does not take longer in a large workspace.
    fn awaits_links(&self, request: &FileRequest) -> bool {
        !self.session.link_search.has_covered(Part::Sources)
            && self.session.canary_events.lock().is_none()
            && !request.loads_software(&self.session.policy.files)
    }

    fn reply(&self, listener: &Listener, id: u64, result: Result<Reply, i32>) {
        let _answering = self.session.answering.read_recursive();
        let sent: nix::Result<()> = match result {
            Ok(Reply::Value(value)) => listener.succeed(id, value),
            Ok(Reply::Descriptor { fd, cloexec, .. }) => {
                // Our copy is closed before the caller runs on. If it outlived the caller's, it would keep a `flock`
                // held, or make an exec of the file fail with `ETXTBSY`.
                let added: nix::Result<i32> = listener.add(id, fd.as_fd(), cloexec);
                drop(fd);
                added.map_or_else(|errno| listener.fail(id, errno as i32), |number| listener.succeed(id, number.into()))
            }
            Ok(Reply::Proceed { .. }) => listener.proceed(id),
            Ok(Reply::Restart) => listener.fail(id, sys::notify::ERESTARTNOINTR),
            Ok(Reply::Blocking(_)) => listener.fail(id, libc::EIO),
            Err(errno) => listener.fail(id, errno),
        };
        match sent {
            Ok(()) => {}
            Err(error @ (Errno::ENOENT | Errno::EINPROGRESS)) => tracing::debug!(%error, "the caller no longer waits"),
            // Without a reply, the caller would block forever.
            Err(error) => abort(&format!("seccomp notification: cannot answer a system call: {error}")),
        }
    }
}
