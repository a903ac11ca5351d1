//! The copies of masked files that a session makes under the name of such a file, as with `cp .env .env.local`.
//!
//! A copy has placeholders, so that a session cannot spread the user's secrets unasked. The version with the real values
//! is held back when the session ends.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::logging::LogError;
use base::state::SessionDir;
use nix::errno::Errno;
use policy::masks::Found;
use policy::mixed::MAX_SIZE;

use super::Files;
use crate::broker::resolve::Node;
use crate::gate::{MaskedFile, Sources};
use crate::held::{Change, Content, Held, HeldStore};
use crate::tasks::Caller;

impl Files {
    /// A copy for which this fails keeps its placeholders, and the summary names it.
    pub(super) fn hold_real_values(&self) {
        // A staged copy lands as it is.
        let is_direct = |_: &(PathBuf, Caller)| self.session.policy.files.origin.is_none();
        let copies: Vec<(PathBuf, Caller)> = self.masked_copies.lock().drain().filter(is_direct).collect();
        copies.iter().for_each(|(path, caller)| self.hold_real_values_of(path, caller).log_error());
    }

    fn hold_real_values_of(&self, path: &Path, caller: &Caller) -> io::Result<()> {
        let Some((_, mask)) = self.mask_at(caller, path, false) else { return Ok(()) };
        let node: Option<Node> = match Node::at(path) {
            Ok(node) if node.stat.is_file() => Some(node),
            Err(Errno::ENOENT) => None,
            _ => return Ok(()),
        };
        let landed: Option<Vec<u8>> = node.as_ref().map(|node| self.readable_content(node, MAX_SIZE)).transpose()?;
        let Some(written) = self.last_version(caller, path, landed.as_deref()) else { return Ok(()) };
        let file =
            MaskedFile { path, mask, vault: &self.session.vault, inspector: &*self.session.inspector, is_own: false };
        let fill =
            |found: Vec<Found>| file.fill(landed.as_deref().unwrap_or_default(), (&written, &found), Sources::AllFiles);
        let real: Vec<u8> = mask.find(&written).and_then(fill).map_err(io::Error::other)?;
        if real == written {
            return Ok(());
        }
        let held: Option<Arc<Held>> = self.versions.held(path);
        let mode: Option<u32> = held.as_ref().map(|held| held.mode).or(node.map(|node| node.stat.permissions()));
        self.versions.store.put(&Held {
            path: path.to_owned(),
            rule: held.as_ref().map_or("masked-copy", |held| &held.rule).to_owned(),
            is_locked: held.is_some_and(|held| held.is_locked),
            is_staged: false,
            // The file that the secrets come from may have been private.
            mode: mode.unwrap_or_default() & 0o700 | 0o400,
            change: Change::Whole { old: landed.map(Content), new: Some(Content(real)) },
            masked: Some(Content(written)),
        })
    }

    /// Learns the values that earlier sessions still hold back for their copies. A backup may be the only file that is left.
    pub(super) fn recall_earlier_copies(&self, caller: &Caller) {
        self.recalled_copies.call_once(|| {
            let (places, workspace) = (self.versions.places.clone(), self.session.policy.files.workspace.clone());
            let read = move || -> Vec<Held> {
                let sessions: Vec<SessionDir> = SessionDir::all(&places, &workspace).unwrap_or_default();
                sessions
                    .iter()
                    .flat_map(|it| HeldStore::of_session(it).list().0)
                    .filter(|it| it.masked.is_some())
                    .collect()
            };
            for held in self.unconfined.search(read).unwrap_or_default() {
                let (Some((_, mask)), Change::Whole { new: Some(Content(real)), .. }) =
                    (self.mask_at(caller, &held.path, false), &held.change)
                else {
                    continue;
                };
                for found in mask.find(real).unwrap_or_default() {
                    let (vault, value) = (&self.session.vault, &real[found.range.clone()]);
                    // No file has had the value, so none gets it without a person's consent.
                    vault.remember((Path::new(""), mask.syntax), &vault.placeholder(&found.name, value), value, &found);
                }
            }
        });
    }
}
