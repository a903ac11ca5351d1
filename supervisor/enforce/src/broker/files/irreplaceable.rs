//! Tells when a change puts one of the [`policy::irreplaceable`] files at stake.

use std::path::Path;

use nix::fcntl::AT_FDCWD;
use policy::files::FilePolicy;
use policy::irreplaceable::INSTALL_TIME;
use store::Transaction;
use sys::fs;

use super::Files;
use super::losses::is_git;
use crate::broker::call::Call;
use crate::broker::resolve::Node;

/// What a change does to the content at a path.
#[derive(Clone, Copy)]
pub(super) enum Effect<'a> {
    Keeps,
    Appends,
    Overwrites,
    Removes,
    /// It moves to the path `to`, since the file or directory `top` is renamed.
    Moves {
        top: &'a Path,
        to: &'a Path,
    },
}

impl Files {
    /// The agent itself adds to its records and removes those that have expired, which undo must not take back.
    pub(super) fn is_record_at_stake(
        &self,
        call: &Call<'_>,
        transaction: &Transaction,
        path: &Path,
        node: Option<&Node>,
        effect: Effect<'_>,
    ) -> bool {
        let is_lost: bool =
            !matches!(effect, Effect::Keeps | Effect::Appends) && node.is_some_and(|it| !self.origins.made(&it.stat));
        call.caller.image.in_command
            && call.session.policy.files.irreplaceable.records.contains(path)
            && (is_lost || transaction.known_as_rebuildable(path).is_some())
    }

    /// Whether the change edits an installed package, or removes a file of one that someone has edited. A package manager
    /// removes the old files before it writes new ones.
    pub(super) fn is_patch_at_stake(&self, call: &Call<'_>, path: &Path, node: &Node, effect: Effect<'_>) -> bool {
        let policy: &FilePolicy = &call.session.policy.files;
        let was_edited = || {
            let born: Option<i64> = path.parent().and_then(|it| fs::stat_at(AT_FDCWD, it).ok()).map(|it| it.id.born);
            born.is_none_or(|born| born != 0 && node.stat.modified >= born + INSTALL_TIME)
        };
        node.stat.is_file()
            && !self.origins.made(&node.stat)
            && policy.irreplaceable.is_in_package(path, &policy.unsearched)
            && match effect {
                Effect::Keeps => false,
                Effect::Appends | Effect::Overwrites => true,
                // Git removes a file that it patches.
                Effect::Removes => is_git(call) || was_edited(),
                // Some editors rename a file aside before they write it.
                Effect::Moves { top, to } => top == path && to.parent() == path.parent() || was_edited(),
            }
    }
}
