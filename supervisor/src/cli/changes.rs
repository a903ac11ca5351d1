//! Which session's changes, and which part of them, `undo` and `diff` are about.

use std::path::PathBuf;

use anyhow::Context;

use super::{Which, Workspace};
use crate::files;
use crate::snapshot::plan::Selection;
use crate::snapshot::store::{has_expired, has_snapshots};
use crate::stage::Shelf;
use crate::state::{self, Places, SessionFolder};

#[derive(clap::Args)]
pub struct Changes {
    /// An id from `supervise sessions` [default: the last that changed a file here], and then any paths
    #[arg(value_name = "SESSION|PATH")]
    words: Vec<PathBuf>,
    /// Only what this checkpoint and the later ones changed; `supervise sessions SESSION` lists them
    #[arg(long, value_name = "NUMBER", visible_alias = "to")]
    checkpoint: Option<u32>,
    #[command(flatten)]
    workspace: Workspace,
}

impl Changes {
    pub fn find(&self, places: &Places) -> anyhow::Result<(SessionFolder, Selection)> {
        let id = self.words.first().and_then(|word| word.to_str()).filter(|word| state::looks_like_id(word));
        let which = Which { session: id.map(str::to_owned), workspace: self.workspace.clone() };
        let wanted = |session: &SessionFolder| {
            session.record.undoes.is_none()
                && (has_snapshots(session) || has_expired(session) || Shelf::of(places, session).is_some())
        };
        let session = which.find(places, "session that changed a file", wanted)?;
        let current = std::env::current_dir().context("cannot find the current folder")?;
        // A symlink is the path itself, not what it leads to.
        let absolute = |word: &PathBuf| files::real_but_last(&current.join(word));
        Ok((
            session,
            Selection {
                from: self.checkpoint,
                paths: self.words[usize::from(id.is_some())..].iter().map(absolute).collect(),
            },
        ))
    }
}
