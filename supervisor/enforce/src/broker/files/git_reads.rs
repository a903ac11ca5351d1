//! Git's reads of the files of a working tree, which it may store or compare.

use std::fs::File;
use std::os::fd::OwnedFd;

use base::{paths, text};
use bstr::ByteSlice;
use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::ftruncate;
use policy::masks::{Mask, Syntax};
use sys::fs;

use super::Files;
use super::losses::is_git;
use super::masks::may_be_committed;
use super::mixed::is_in_working_tree;
use super::open::descriptor;
use crate::broker::Outcome;
use crate::broker::call::Call;
use crate::broker::request::PathAt;
use crate::broker::resolve::Node;
use crate::gate::Exemption;

/// An open by git of a file that it may store or compare.
#[derive(Default)]
pub struct GitRead {
    /// The content, if the file has a mask. It is read once, so that git gets what was judged.
    pub content: Option<Vec<u8>>,
    /// The verdict lets git see the masked values.
    pub is_shown: bool,
    pub is_refused: bool,
}

/// Whether the caller is git, and is not merely reading or changing a file of settings.
pub(super) fn works_on_tree(call: &Call<'_>) -> bool {
    is_git(call) && !call.caller.image.names.iter().any(|name| name == b"git-config")
}

/// Git opens a file of a working tree by its path in the index, and its own configuration never so.
fn is_spelled_as_in_index(at: &PathAt) -> bool {
    at.path.split_str("/").all(|name| !matches!(name, b"" | b"." | b".." | b".git"))
}

/// `None` unless the caller is git, and could take a masked copy of `node` for the file's content.
pub(super) fn git_read(call: &Call<'_>, at: &PathAt, node: &Node, mask: Option<&Mask>) -> Option<GitRead> {
    // `git hash-object` and `git diff --no-index` take any path.
    let by_other_path = || {
        mask.is_some_and(|mask| mask.syntax != Syntax::GitConfig)
            && may_be_committed(&call.session.policy.files, &node.path)
    };
    let is_work = || is_spelled_as_in_index(at) && is_in_working_tree(&node.path) || by_other_path();
    (works_on_tree(call) && node.stat.is_file() && is_work()).then(GitRead::default)
}

fn unreadable() -> nix::Result<OwnedFd> {
    let file = File::from(memfd_create(c"supervise", MFdFlags::MFD_CLOEXEC)?);
    // Git does not read an empty file.
    ftruncate(&file, 1).and_then(|()| fs::reopen(&file, OFlag::O_WRONLY))
}

impl Files {
    /// In a diff, git takes a file that it cannot open for empty, and succeeds. It does fail if it cannot read the file, so
    /// it gets a descriptor that allows no reading in place of the refusal.
    ///
    /// Its other opens have a flag: that for `git status`, which rightly takes the file for changed, and those for
    /// `.gitignore` and the like, which warn.
    pub(super) fn fail_git_at_reading(&self, call: &Call<'_>, at: &PathAt, flags: OFlag, outcome: Outcome) -> Outcome {
        let is_refused: bool = call.git_read.take().is_some_and(|read| read.is_refused);
        if !is_refused || flags.intersects(OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW) || !is_spelled_as_in_index(at) {
            return outcome;
        }
        self.tell(call, || {
            let why: Option<String> = call.session.explanations.take_last(call.caller.pid);
            let name: String = text::path(paths::path(&at.path));
            let advice: String = format!("supervise: git cannot read `{name}`; the pathspec `:/!{name}` leaves it out");
            why.into_iter().chain([advice]).map(|line| line + "\n").collect()
        });
        Ok(descriptor(call.exempt(Exemption::Unreadable), unreadable()?, flags))
    }
}
