//! Stops every task of the session, so that its terminal can carry a question.
//!
//! The tracer interrupts each thread, and then leaves all their stops unanswered. No signal is involved, so the session
//! can neither see the stop nor end it. A task that is being created starts in such a stop too.

use std::time::{Duration, Instant};

use base::logging::LogError;
use base::proc::Status;
use nix::sys::ptrace;
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};
use sys::process::INTERRUPT;

use crate::Session;

const TICK: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Running,
    Wanted,
    Paused,
}

#[derive(Default)]
pub struct Pause {
    state: Mutex<State>,
    changed: Condvar,
}

/// While this exists, no task of the session runs.
pub struct Paused<'a>(&'a Session);

impl Pause {
    pub fn is_on(&self) -> bool {
        *self.state.lock() != State::Running
    }

    /// The tracer calls this before each wait. It returns once the session may go on.
    pub(crate) fn hold_if_wanted(&self, session: &Session) {
        let mut state = self.state.lock();
        if *state == State::Wanted {
            session.tasks.read().threads().into_iter().for_each(|tid| ptrace::interrupt(tid).log_error());
            *state = State::Paused;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| *state == State::Paused);
        }
    }
}

impl<'a> Paused<'a> {
    /// Returns `None` if the session is paused already, or has not come to rest in time.
    pub fn begin(session: &'a Session) -> Option<Self> {
        let (pause, start, tracer) = (&session.pause, Instant::now(), session.tasks.read().tracer());
        let mut state = Some(pause.state.lock()).filter(|state| **state == State::Running)?;
        *state = State::Wanted;
        // The signal is repeated, in case the last one arrived just before the tracer blocked.
        while *state == State::Wanted && start.elapsed() < PATIENCE {
            sys::trace::signal_thread(Pid::this(), tracer, INTERRUPT as i32).log_error();
            pause.changed.wait_for(&mut state, TICK);
        }
        let is_held: bool = *state == State::Paused;
        drop(state);
        let paused: Self = Some(Self(session)).filter(|_| is_held)?;
        // A thread that sleeps in the kernel will stop before it returns to its program.
        let runs =
            |tid: &Pid| Status::of(*tid).is_some_and(|it| it.field("State").is_some_and(|it| it.starts_with('R')));
        let threads: Vec<Pid> = session.tasks.read().threads();
        while threads.iter().any(runs) {
            (start.elapsed() < PATIENCE).then(|| std::thread::sleep(TICK))?;
        }
        Some(paused)
    }

    /// Whether the command has been killed, or told to end. It cannot do so while it is paused.
    pub fn should_end(&self) -> bool {
        let root: Option<Status> = Status::of(self.0.tasks.read().root());
        root.is_none_or(|root| root.is_told_to_end() || root.field("State").is_some_and(|it| it.starts_with('Z')))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        *self.0.pause.state.lock() = State::Running;
        self.0.pause.changed.notify_all();
    }
}
