//! The copies of masked files that a session makes under the name of such a file, as with `cp .env .env.local`.
//!
//! A copy has placeholders, so that a session cannot spread the user's secrets unasked. The version with the real values
//! is held back when the session ends.

use std::io;
use std::path::{Path, PathBuf};

use base::logging::LogError;
use base::paths;
use nix::errno::Errno;
use policy::mixed::MAX_SIZE;

use super::Files;
use crate::broker::resolve::Node;
use crate::gate::{MaskedFile, Sources};
use crate::held::{Change, Content, Held, MASKED_COPY};
use crate::tasks::Caller;

impl Files {
    pub(super) fn note_moved_copies(&self, from: &Path, to: &Path) {
        let mut copies = self.masked_copies.lock();
        let moved: Vec<(PathBuf, Caller)> = copies.extract_if(|path, _| paths::within(path, from)).collect();
        for (path, caller) in moved {
            copies.insert(paths::join(to, paths::below(&path, from).unwrap_or_default()), caller);
        }
    }

    /// A copy for which this fails keeps its placeholders, and the summary names it.
    pub(super) fn hold_real_values(&self) {
        let copies: Vec<(PathBuf, Caller)> = self.masked_copies.lock().drain().collect();
        copies.iter().for_each(|(path, caller)| self.hold_real_values_of(path, caller).log_error());
    }

    fn hold_real_values_of(&self, path: &Path, caller: &Caller) -> io::Result<()> {
        let (Some((_, mask)), Some(outside)) = (self.mask_at(caller, path, false), self.path_for_apply(path)) else {
            return Ok(());
        };
        let node: Option<Node> = match Node::at(path) {
            Ok(node) if node.stat.is_file() => Some(node),
            Err(Errno::ENOENT) => None,
            _ => return Ok(()),
        };
        let landed: Option<Vec<u8>> = node.as_ref().map(|node| self.readable_content(node, MAX_SIZE)).transpose()?;
        let Some(written) = self.last_version(caller, path, landed.as_deref()) else { return Ok(()) };
        let file =
            MaskedFile { path, mask, vault: &self.session.vault, inspector: &*self.session.inspector, is_own: false };
        let real: Vec<u8> =
            file.fill(landed.as_deref().unwrap_or_default(), &written, Sources::AllFiles).map_err(io::Error::other)?;
        if real == written {
            return Ok(());
        }
        let change = Change::Whole { old: landed.map(Content), new: Some(Content(real)) };
        self.versions.store.put(&match self.versions.held(path) {
            Some(held) => Held { path: outside, change, ..(*held).clone() },
            None => Held {
                path: outside,
                rule: MASKED_COPY.to_owned(),
                is_locked: false,
                is_staged: self.session.policy.files.origin.is_some(),
                mode: node.map_or(0o600, |node| node.stat.permissions()),
                change,
            },
        })
    }
}
