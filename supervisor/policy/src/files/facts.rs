//! What the file policy can ask about a file. The caller finds the answers, so that the policy does no I/O.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::inspection::{Inspector, NoInspector};
use crate::masks::Mask;

/// Facts about a file, which the caller supplies. They are requested only when a rule needs them.
pub trait FileFacts {
    fn holds(&self, fact: Fact) -> bool;
    /// Whether `entry`, in a directory that others use too, is absent or was created by the session.
    fn owns_entry(&self, entry: &Path) -> bool;
    /// Whether `entry` is named by the session's own records below `records`, and by no others there.
    fn is_in_own_records(&self, _entry: &Path, _records: &Path) -> bool {
        false
    }
    /// Whether no component of `path` is a symlink.
    fn is_direct(&self, path: &Path) -> bool;
    /// The names of the program that makes the access.
    fn programs(&self) -> &[Vec<u8>];
    /// The content of a small file other than the one that is judged.
    fn marker(&self, _path: &Path) -> Option<Vec<u8>> {
        None
    }
    /// Whether the file holds a value that the session may not see.
    fn has_secrets(&self, _mask: &Mask) -> bool {
        true
    }
    /// Whether what is at the path now is sure to hold such a value, also where only a new content is judged.
    fn has_secrets_on_disk(&self, _mask: &Mask) -> bool {
        false
    }
    /// The masked values of a file that git may commit, if none of them seems to be a secret.
    fn doubts_for_git(&self, _mask: &Mask) -> Option<Doubts> {
        None
    }
    /// Whether the caller will put placeholders in what is read, and take them out of what is written.
    fn is_masking(&self) -> bool {
        false
    }
    /// If git would read `path` as a part of a git directory or as a hook, the path that it would have below `.git`.
    fn git_alias(&self, _path: &Path) -> Option<PathBuf> {
        None
    }
    /// The parser for the contents of an [`super::Access::Replace`]. With the default, every change to a mixed file is
    /// refused.
    fn inspector(&self) -> &dyn Inspector {
        &NoInspector
    }
}

/// The values of a file that are masked only because they are not plainly harmless.
pub struct Doubts {
    pub names: String,
    /// The hash of the file's content.
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Fact {
    /// The file does not exist yet, or this session made it.
    MadeBySession,
    /// Its content is what `HEAD` had at that path when the session started, or git reads it and has it staged.
    SameAsHead,
    /// Git writes it in a repository or worktree that this session made, in a directory whose name has no leading dot.
    InNewCheckout,
    /// It is PEM text, such as a certificate, with no private key in it.
    PublicPem,
    /// It lies in a match of `paths` that this session made, whose `marker` file names the workspace, or
    /// that only this workspace's `records` name.
    InOwnEntry,
}

/// [`FileFacts`] that give one answer to every question: false for a file of unknown origin, true for the session's
/// own.
pub struct Assume(pub bool);

impl FileFacts for Assume {
    fn holds(&self, _: Fact) -> bool {
        self.0
    }

    fn owns_entry(&self, _: &Path) -> bool {
        self.0
    }

    fn is_direct(&self, _: &Path) -> bool {
        self.0
    }

    fn programs(&self) -> &[Vec<u8>] {
        &[]
    }
}

/// Whether `content` is made of PEM blocks that are meant to be public, and of comments.
pub fn is_public_pem(content: &[u8]) -> bool {
    const PUBLIC: [&[u8]; 5] = [b"CERTIFICATE", b"CERTIFICATE REQUEST", b"PUBLIC KEY", b"X509 CRL", b"DH PARAMETERS"];
    let mut blocks = 0;
    let mut inside = false;
    for line in content.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        if let Some(label) = line.strip_prefix(b"-----BEGIN ").and_then(|rest| rest.strip_suffix(b"-----")) {
            if !PUBLIC.iter().any(|public| label.ends_with(public)) {
                return false;
            }
            (blocks, inside) = (blocks + 1, true);
        } else if line.starts_with(b"-----END ") {
            inside = false;
        } else if !inside && !line.is_empty() && !line.starts_with(b"#") {
            return false;
        }
    }
    blocks > 0 && !inside
}
