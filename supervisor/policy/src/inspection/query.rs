//! What can be asked of the parsers, and what they answer. All of it crosses a process boundary.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Discarded, Overwrite, path_bytes};
use crate::git_command::{Discard, Push};
use crate::mixed::{Division, Format, GuardedKeys, KeyChange, KeyChanges, Proposal};
use crate::shell::{Analysis, Launcher, Purpose, Script};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Query {
    Shell(ShellQuery),
    /// Asks why `new` may not replace `old` in a settings file.
    Objection {
        keys: GuardedKeys,
        old: ByteBuf,
        new: ByteBuf,
    },
    /// The guarded keys of a settings file, in a form that does not depend on its layout.
    GuardedPart {
        keys: GuardedKeys,
        content: ByteBuf,
    },
    Divide(Proposal),
    /// Asks for the session's version of a settings file, unless that is the real `content`.
    Overlay {
        rules: Vec<GuardedKeys>,
        content: ByteBuf,
        changes: KeyChanges,
    },
    /// Asks for a settings file with held changes made to it, unless one of their keys has another value by now.
    Merge {
        format: Format,
        content: ByteBuf,
        changes: Vec<KeyChange>,
    },
    Git(GitQuery),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShellQuery {
    pub text: ByteBuf,
    #[serde(with = "path_bytes")]
    pub home: PathBuf,
    pub launchers: Vec<Launcher>,
    pub purpose: Purpose,
    /// The contents of the files that the script names. The parser does not open them itself, because the policy
    /// decides which of them the shell could read.
    pub files: BTreeMap<ByteBuf, Script>,
}

/// A query about the workspace's repository. All paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GitQuery {
    /// Lists a directory in `HEAD` as it was at the session's start. One answer serves all of the directory's files.
    HeadEntries {
        directory: ByteBuf,
    },
    /// Lists a directory in the index.
    StagedEntries {
        directory: ByteBuf,
    },
    /// Asks for a file of that `HEAD`, unless it is too large to compare.
    HeadContent {
        path: ByteBuf,
    },
    /// The same for the index as it is now.
    StagedContent {
        path: ByteBuf,
    },
    HeadHas {
        path: ByteBuf,
        content: ByteBuf,
    },
    /// Asks whether a commit from before the session has this content at this path.
    HistoryHas {
        path: ByteBuf,
        content: ByteBuf,
    },
    /// Asks whether the commit `old` leads to the commit `new`. Both are in hex.
    IsAncestor {
        old: String,
        new: String,
    },
    CanRestore {
        path: ByteBuf,
        content: ByteBuf,
    },
    /// Asks which of these files git could not restore in their current state.
    Unrestorable {
        paths: Vec<ByteBuf>,
    },
    Ignores {
        path: ByteBuf,
    },
    WouldAdd {
        path: ByteBuf,
    },
    HasRef {
        name: ByteBuf,
    },
    Discarded {
        directory: ByteBuf,
        discard: Discard,
    },
    Overwritten {
        directory: ByteBuf,
        push: Push,
    },
}

/// The size and the time of modification that the index has for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedFile {
    pub size: u64,
    /// In nanoseconds since the epoch.
    pub modified: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Analysis(Analysis),
    /// The analysis needs these files too.
    NeedsFiles(Vec<ByteBuf>),
    Text(Option<ByteBuf>),
    Flag(bool),
    Division(Division),
    Names(Vec<ByteBuf>),
    /// The names are sorted, for binary search.
    SortedNames(Vec<ByteBuf>),
    Staged(BTreeMap<ByteBuf, StagedFile>),
    Discarded(Discarded),
    Overwritten(Vec<Overwrite>),
}

impl GitQuery {
    /// Whether it is about the repository around its path, which may be another than the workspace's.
    pub fn finds_its_repository(&self) -> bool {
        matches!(
            self,
            Self::StagedContent { .. } | Self::WouldAdd { .. } | Self::Discarded { .. } | Self::Overwritten { .. }
        )
    }
}

impl Query {
    /// About how many bytes it takes to send.
    pub fn size(&self) -> usize {
        let script_size = |script: &Script| if let Script::Text(text) = script { text.len() } else { 0 };
        match self {
            Self::Shell(query) => query.text.len() + query.files.values().map(script_size).sum::<usize>(),
            Self::Objection { old, new, .. } => old.len() + new.len(),
            Self::Divide(proposal) => proposal.real.len() + proposal.new.len(),
            Self::GuardedPart { content, .. }
            | Self::Overlay { content, .. }
            | Self::Merge { content, .. }
            | Self::Git(
                GitQuery::HeadHas { content, .. }
                | GitQuery::HistoryHas { content, .. }
                | GitQuery::CanRestore { content, .. },
            ) => content.len(),
            Self::Git(GitQuery::Unrestorable { paths }) => paths.iter().map(|path| path.len()).sum(),
            Self::Git(_) => 0,
        }
    }
}
