//! A popup over the tmux pane that the session runs in. It has a terminal of its own, which the session cannot reach.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use base::files;
use base::logging::LogError;
use base::state::Places;
use parking_lot::Mutex;

use super::{Answer, Channel, Open, Question};

const RETRY: Duration = Duration::from_secs(1);

struct Tmux {
    program: PathBuf,
    pane: String,
    state_home: PathBuf,
    /// Serialises the popups, because a tmux client shows one at a time.
    turn: Mutex<()>,
}

/// Returns the channel if the supervisor runs inside tmux. The program is looked up now, before the session can put
/// another `tmux` on `PATH`.
pub fn channel(places: &Places) -> Option<Arc<dyn Channel>> {
    let pane = std::env::var_os("TMUX").and(std::env::var("TMUX_PANE").ok())?;
    let program =
        files::real(&std::path::absolute(files::find_program("tmux".as_ref(), &std::env::var_os("PATH")?)?).ok()?);
    Some(Arc::new(Tmux { program, pane, state_home: places.state.parent()?.to_owned(), turn: Mutex::default() }))
}

impl Channel for Tmux {
    fn name(&self) -> &'static str {
        "tmux"
    }

    /// The popup writes its answer to the pending directory, and closes when the question is no longer open.
    fn ask(&self, question: &Question, open: &Open) -> anyhow::Result<Option<Answer>> {
        let _turn = self.turn.lock();
        let mut tmux = Command::new(&self.program);
        tmux.args([
            "display-popup",
            "-E",
            "-t",
            &self.pane,
            "-d",
            "/",
            "-w",
            "90%",
            "-h",
            "80%",
            "-T",
            " supervise ",
            "env",
        ]);
        tmux.arg([std::ffi::OsStr::new("XDG_STATE_HOME"), self.state_home.as_os_str()].join("=".as_ref()));
        tmux.arg(std::env::current_exe()?).args(["pending", "--popup", &question.id]);
        // Nothing is shown while no client is attached, or while the client has another popup.
        while open.settled(Duration::ZERO).is_none() {
            show(&mut tmux)?;
            open.settled(RETRY);
        }
        Ok(None)
    }
}

/// Runs the command for a popup until that closes.
fn show(tmux: &mut Command) -> anyhow::Result<()> {
    let mut child =
        tmux.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().context("cannot run tmux")?;
    let complaint = child.stderr.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
    // This can fail, because the tracer may already have reaped the child.
    child.wait().log_error();
    ensure!(complaint.is_empty() || complaint.starts_with("no current client"), "{}", complaint.trim());
    Ok(())
}
