//! Asks on the terminal that the session itself runs in.
//!
//! Every task of the session is stopped first, so none can write over the question, read the answer or change the
//! terminal's settings. [`screen`] deals with what they did before.

mod page;
mod screen;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use base::logging::LogError;
use base::proc::{self, Status};
use enforce::Session;
use enforce::pause::Paused;
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use parking_lot::Mutex;

use super::keyboard::Keyboard;
use super::{Answer, Channel, Choice, Open, Question};
use page::Page;
use screen::Screen;

const TICK: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Terminal {
    /// The terminal shows one question at a time.
    turn: Mutex<()>,
}

/// Returns the channel if the supervisor has a terminal.
pub fn channel() -> Option<Arc<dyn Channel>> {
    (std::env::var_os("TERM").is_some_and(|name| !name.is_empty()) && File::open("/dev/tty").is_ok())
        .then(|| Arc::new(Terminal::default()) as Arc<dyn Channel>)
}

/// The process group that has the terminal, if it is ours or one of the session's. Any other is another job's.
fn own_foreground(session: &Session, terminal: &File) -> Option<Pid> {
    let in_session = |group: &Pid| {
        let processes: Vec<Pid> = session.tasks.read().processes();
        processes.into_iter().any(|pid| nix::unistd::getpgid(Some(pid)) == Ok(*group))
    };
    tcgetpgrp(terminal).ok().filter(|group| *group == getpgrp() || in_session(group))
}

/// Whether a process of another session could write to our terminal. Each is traced by its supervisor, which has that
/// terminal even if the process has given it up.
fn has_other_session() -> bool {
    let terminal_of = |pid: Pid| proc::Process::of(pid).and_then(|process| process.terminal);
    let (own, terminal): (Pid, Option<(u32, u32)>) = (Pid::this(), terminal_of(Pid::this()));
    proc::all().into_iter().filter(|pid| *pid != own).any(|pid| {
        let tracer: Option<Pid> = Status::of(pid).and_then(|it| Status::of(it.pid("TracerPid")?)?.pid("Tgid"));
        tracer.is_some_and(|tracer| tracer != own && terminal_of(tracer) == terminal) && proc::is_running(pid)
    })
}

impl Channel for Terminal {
    fn name(&self) -> &'static str {
        "own-terminal"
    }

    fn ask(&self, question: &Question, open: &Open) -> anyhow::Result<Option<Answer>> {
        let (_turn, terminal, session) = (self.turn.lock(), File::open("/dev/tty")?, &*open.session);
        // A session in the background asks once it is brought to the foreground.
        while own_foreground(session, &terminal).is_none() && open.settled(TICK).is_none() {}
        if open.settled(Duration::ZERO).is_some() {
            return Ok(None);
        }
        if std::env::var_os("TERM").is_some_and(|name| name == "dumb") || has_other_session() {
            return Ok(point_elsewhere(question).map(|()| None)?);
        }
        let paused: Paused<'_> = Paused::begin(session).context("the session does not stop")?;
        let Some(group) = own_foreground(session, &terminal) else { return Ok(None) };
        tcsetpgrp(&terminal, getpgrp())?;
        let is_open = || open.settled(Duration::ZERO).is_none() && !paused.should_end();
        let asked: anyhow::Result<(Option<Choice>, bool)> = ask_on_screen(question, &is_open);
        tcsetpgrp(&terminal, group).log_error();
        let (choice, needs_redraw) = asked.inspect_err(|_| point_elsewhere(question).log_error())?;
        // A stopped session may have been continued meanwhile.
        match choice {
            Some(_) if has_other_session() => point_elsewhere(question).log_error(),
            Some(choice) => open.propose(Answer::local(choice, self.name())),
            None => {}
        }
        drop(paused);
        needs_redraw.then(|| screen::ask_for_redraw(&terminal).log_error());
        Ok(None)
    }
}

/// Says how to answer, on a terminal that cannot show the question.
fn point_elsewhere(question: &Question) -> std::io::Result<()> {
    let line: String = format!(
        "\r\nsupervise: rule {} has a question; run `supervise pending` in another terminal\r\n",
        question.rule
    );
    File::options().write(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty")?.write_all(line.as_bytes())
}

/// Returns the choice, and whether the program has to draw its screen again.
fn ask_on_screen(question: &Question, is_open: &dyn Fn() -> bool) -> anyhow::Result<(Option<Choice>, bool)> {
    let keyboard: Keyboard = Keyboard::open()?;
    let mut needs_redraw: bool = false;
    // After a resize the question is laid out again, so that no part of it is cut off.
    loop {
        let size: (u16, u16) = sys::terminal::size(&keyboard.terminal)?;
        let is_current = || is_open() && sys::terminal::size(&keyboard.terminal) == Ok(size);
        let screen: Screen<'_> = Screen::take(&keyboard)?;
        let mut page: Page<'_> = Page::new(question, screen.size, &is_current);
        let position: std::io::Result<Option<usize>> = keyboard.choose(&mut page);
        needs_redraw |= screen.give_back()?;
        match position? {
            None if is_open() => needs_redraw = true,
            position => return Ok((position.map(|position| page.choice_at(position)), needs_redraw)),
        }
    }
}
