//! Mixed files, which hold both harmless settings and settings that run code. A write is judged by the keys that
//! change. The harmless part lands, and the rest is held back until the user applies it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::files::Scope;
use super::path_set::PathSet;
use super::rule::{Decision, Remedy, Rule};

pub static CHECKOUT: Rule = Rule::fixed(
    "git-checkout",
    Decision::Review,
    "git is about to change a file that runs later, in a way that no commit from before the session has",
    Remedy::By("answer the question, or run the git command outside the session"),
);

pub static CLONE: Rule = Rule::fixed(
    "git-clone",
    Decision::Review,
    "this new clone has files that an editor or an agent runs when you open it there",
    Remedy::By("answer the question, clone into $TMPDIR, or add `git-clone` to `disable`"),
);

/// The largest mixed file that is read. Claude Code's settings file grows to megabytes.
pub const MAX_SIZE: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Json,
    /// JSON with comments and trailing commas.
    Jsonc,
    Toml,
    GitConfig,
    /// A `.git` file or `commondir`, which names a git directory. It has no keys.
    GitLink,
    /// The steps of a rebase. The key of a line is its first word.
    GitTodo,
    /// Its whole text is its one key.
    Word,
    /// The key of a line is the variable that it sets.
    Dotenv,
    /// The keys are those of its front matter, and `body`.
    Markdown,
    /// Any file. It has no keys, and no change to it is harmless.
    Opaque,
}

#[derive(Clone)]
pub struct MixedFile {
    pub rule: Rule,
    pub scope: Scope,
    pub keys: GuardedKeys,
    /// The files whose removal loosens nothing.
    pub removable: PathSet,
    /// The rule spares the paths in `files.state`.
    pub spares_state: bool,
    /// The rule with more harmless keys, for a file that cannot change at all unless a person agrees.
    pub if_asked: Option<Box<MixedFile>>,
}

/// What the parser must know of a [`MixedFile`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GuardedKeys {
    pub format: Format,
    /// The keys that are guarded in any case. They are matched against dotted keys, and against `key=value`.
    pub patterns: Vec<String>,
    /// If there is such a list, every key that it lacks is guarded. It and the next two are matched name by name.
    pub harmless: Option<Vec<String>>,
    /// Sessions have values of their own for these keys, which never reach the real file.
    pub private: Vec<String>,
    /// The same, and sessions do not see the real values either.
    pub hidden: Vec<String>,
    /// A value that holds one of these texts is guarded.
    pub guarded_text: Vec<String>,
    /// The session does not see what this rule holds back, so it has no effect there either.
    pub is_unseen: bool,
}

impl GuardedKeys {
    pub fn new(format: Format, patterns: Vec<String>) -> Self {
        Self {
            format,
            patterns,
            harmless: None,
            private: Vec::new(),
            hidden: Vec::new(),
            guarded_text: Vec::new(),
            is_unseen: false,
        }
    }

    pub fn has_private_keys(&self) -> bool {
        !self.private.is_empty() || !self.hidden.is_empty()
    }
}

/// The change of one key. Its values are JSON text, and `None` where the key is absent.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyChange {
    pub key: Vec<String>,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// How the session's version of a file differs from the real one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyChanges {
    pub held: Vec<KeyChange>,
    pub private: Vec<KeyChange>,
}

/// A write that is to be divided into what lands and what does not.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proposal {
    /// They all have the same format. A key is guarded if any of them guards it.
    pub rules: Vec<GuardedKeys>,
    pub real: ByteBuf,
    pub new: ByteBuf,
    pub earlier: KeyChanges,
    /// The writer read the session's version of the file, and not the real one.
    pub saw_earlier: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Division {
    /// The next content of the real file.
    pub landing: ByteBuf,
    /// They take the place of the earlier ones. It is `None` if the new content is held back whole.
    pub changes: Option<KeyChanges>,
    /// What this write adds to all that is held back, and the index of a rule that guards it.
    pub objection: Option<(usize, String)>,
}
