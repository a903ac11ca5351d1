//! An open question, and the calls that wait for its answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use base::proc::{Process, Status};
use enforce::Session;
use enforce::gate::{Ruling, Waiting};
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};
use policy::grant::Grant;

use super::subject::{Key, Subject};
use super::{Answer, Question};

/// How long a question stays open with no call waiting. A call that a signal interrupts is restarted within this time.
const GRACE: Duration = Duration::from_secs(1);

struct Progress {
    /// The first answer that a channel gave.
    proposed: Option<Answer>,
    /// The final answer, which is set once it has been recorded in the audit trail.
    settled: Option<Answer>,
    waiters: usize,
    last_left: Instant,
}

/// A question that has been asked, shared between the channels and the waiting calls.
pub struct Open {
    pub(super) key: Key,
    pub(super) rule_key: Option<Key>,
    /// What the session is given if the answer allows.
    pub(super) grant: Option<Grant>,
    pub(super) session: Arc<Session>,
    pub(super) pid: Pid,
    pub(super) question: Question,
    asked: Instant,
    progress: Mutex<Progress>,
    changed: Condvar,
    /// Whether an "allow once" has been used. It lets one command start or one MCP request pass, however many are
    /// waiting.
    is_used: AtomicBool,
}

impl Open {
    pub(super) fn new(session: Arc<Session>, subject: &Subject<'_>, question: Question) -> Self {
        let progress = Mutex::new(Progress { proposed: None, settled: None, waiters: 0, last_left: Instant::now() });
        Self {
            key: subject.key(),
            rule_key: subject.rule_key(),
            grant: subject.grant(),
            session,
            pid: Pid::from_raw(question.pid),
            question,
            asked: Instant::now(),
            progress,
            changed: Condvar::new(),
            is_used: AtomicBool::new(false),
        }
    }

    /// Waits up to `time` for the final answer. Once there is one, a channel must withdraw its question.
    pub fn settled(&self, time: Duration) -> Option<Answer> {
        let mut progress = self.progress.lock();
        self.changed.wait_while_for(&mut progress, |progress| progress.settled.is_none(), time);
        progress.settled.clone()
    }

    pub(super) fn proposed(&self, time: Duration) -> Option<Answer> {
        let mut progress = self.progress.lock();
        self.changed.wait_while_for(&mut progress, |progress| progress.proposed.is_none(), time);
        progress.proposed.clone()
    }

    pub(super) fn propose(&self, answer: Answer) {
        self.progress.lock().proposed.get_or_insert(answer);
        self.changed.notify_all();
    }

    pub(super) fn settle(&self, answer: Answer) {
        self.progress.lock().settled = Some(answer);
        self.changed.notify_all();
    }

    pub(super) fn age(&self) -> Duration {
        self.asked.elapsed()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        let mut progress = self.progress.lock();
        let is_alive = || {
            Process::of(self.pid).is_some_and(|caller| !caller.is_zombie)
                && Status::of(self.pid).is_some_and(|caller| !caller.is_told_to_end())
        };
        // A call that a signal interrupted just before the pause cannot restart until the pause is over.
        if self.session.pause.is_on() && is_alive() {
            progress.last_left = Instant::now();
        }
        progress.waiters == 0 && progress.last_left.elapsed() > GRACE
    }
}

/// One call that waits for a question. When no waiter is left, the question is withdrawn.
pub(super) struct Waiter {
    open: Arc<Open>,
    has_taken: AtomicBool,
}

impl Waiter {
    pub(super) fn new(open: &Arc<Open>) -> Self {
        open.progress.lock().waiters += 1;
        Self { open: open.clone(), has_taken: AtomicBool::new(false) }
    }
}

impl Waiting for Waiter {
    fn key(&self) -> [u8; 32] {
        self.open.key.0
    }

    fn wait(&self, timeout: Duration) -> bool {
        self.settled(timeout).is_some()
    }

    fn take(&self) -> Option<Ruling> {
        let answer = self.settled(Duration::ZERO).filter(|answer| answer.channel != "withdrawn")?;
        let is_single = answer.choice == super::Choice::Once
            && !["read", "write", "connect", "send", "ask"].contains(&&*self.question.action);
        if is_single && !self.has_taken.load(Ordering::SeqCst) && self.is_used.swap(true, Ordering::SeqCst) {
            return None;
        }
        self.has_taken.store(true, Ordering::SeqCst);
        Some((&answer).into())
    }
}

impl From<&Answer> for Ruling {
    fn from(answer: &Answer) -> Self {
        Self {
            allows: answer.choice.allows(),
            is_lasting: matches!(answer.choice, super::Choice::Always | super::Choice::Never),
            denial: answer.denial(),
            answer: serde_json::json!(answer),
        }
    }
}

impl std::ops::Deref for Waiter {
    type Target = Open;

    fn deref(&self) -> &Open {
        &self.open
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut progress = self.open.progress.lock();
        (progress.waiters, progress.last_left) = (progress.waiters - 1, Instant::now());
    }
}
