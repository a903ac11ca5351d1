//! `supervise monitor`.

use std::io::{self, Write};
use std::path::PathBuf;

use base::state::Places;
use base::text::say;

use crate::monitor::Server;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  supervise monitor\n  supervise monitor --port 7700\n  \
                        supervise monitor --dir /var/lib/supervise")]
pub struct Monitor {
    /// Listen on this port of 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "PORT")]
    port: Option<u16>,
    /// Show the sessions of all users in this directory of a collector, read-only
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Monitor {
    pub fn run(&self, places: &Places) -> anyhow::Result<()> {
        anyhow::ensure!(
            sys::attempt::ask_supervisor().is_none(),
            "a session cannot run the monitor; use another terminal"
        );
        let server = Server::bind(places, self.port.unwrap_or(0), self.dir.as_deref())?;
        writeln!(io::stdout(), "{}", server.url())?;
        say("open this address in a browser, and keep it to yourself; Ctrl-C ends the monitor");
        server.run()
    }
}
