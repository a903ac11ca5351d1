//! The changes to mixed files that did not land, as they are stored for `supervise diff` and `supervise apply`.

use std::io;
use std::path::{Path, PathBuf};

use base::sha256::digest;
use base::state::{Places, SessionDir};
use base::{files, paths};
use policy::mixed::{Format, KeyChange};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content(#[serde(with = "hex")] pub Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Keys {
        format: Format,
        changes: Vec<KeyChange>,
    },
    /// A side is `None` where there is no file.
    Whole {
        old: Option<Content>,
        new: Option<Content>,
    },
}

impl Change {
    pub fn is_removal(&self) -> bool {
        matches!(self, Self::Whole { new: None, .. })
    }

    /// About how many bytes it takes.
    pub fn size(&self) -> usize {
        let size = |change: &KeyChange| {
            change.key.iter().chain(&change.from).chain(&change.to).map(String::len).sum::<usize>()
        };
        match self {
            Self::Keys { changes, .. } => changes.iter().map(size).sum(),
            Self::Whole { old, new } => old.iter().chain(new).map(|content| content.0.len()).sum(),
        }
    }
}

/// All that is held back for one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    #[serde(with = "paths::json")]
    pub path: PathBuf,
    pub rule: String,
    /// The machine's policy locks the rule, so `supervise apply` leaves the change alone.
    pub is_locked: bool,
    /// The session was staged. Pipelines apply such a session unread, so the change lands only if it is named.
    pub is_staged: bool,
    /// The mode that the file was to get.
    pub mode: u32,
    pub change: Change,
    /// The new content as the session wrote it, if `change` has real values in place of its placeholders. This is what is
    /// shown, since a session could otherwise put any secret into a diff.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masked: Option<Content>,
}

impl Held {
    /// Why it is held back, where nothing more is known of its rule.
    pub fn reason(&self) -> &'static str {
        if self.masked.is_some() {
            "it puts your real secrets into a copy that has placeholders"
        } else {
            "it can run later"
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    v: u32,
    #[serde(flatten)]
    held: T,
}

/// A directory with one record for each file.
#[derive(Clone)]
pub struct HeldStore(pub PathBuf);

impl HeldStore {
    pub fn of_session(session: &SessionDir) -> Self {
        Self(session.path.join("held"))
    }

    /// The values of private keys, which all sessions in `workspace` share.
    pub fn of_workspace(places: &Places, workspace: &Path) -> Self {
        Self(places.state.join("private").join(digest(paths::bytes(workspace))))
    }

    fn file_for(&self, path: &Path) -> PathBuf {
        self.0.join(digest(paths::bytes(path))).with_extension("json")
    }

    fn read(file: &Path) -> io::Result<Held> {
        let stored: Stored<Held> = serde_json::from_slice(&std::fs::read(file)?)?;
        if stored.v > VERSION { Err(io::Error::other("a newer supervise wrote it")) } else { Ok(stored.held) }
    }

    pub fn get(&self, path: &Path) -> io::Result<Option<Held>> {
        unless_missing(Self::read(&self.file_for(path)))
    }

    pub fn put(&self, held: &Held) -> io::Result<()> {
        files::replace_json(&self.file_for(&held.path), &Stored { v: VERSION, held })
    }

    pub fn remove(&self, path: &Path) -> io::Result<()> {
        unless_missing(std::fs::remove_file(self.file_for(path))).map(drop)
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let all = files::list(&self.0).unwrap_or_default().into_iter().map(|entry| entry.path);
        all.filter(|file| file.extension().is_some_and(|extension| extension == "json"))
    }

    pub fn is_empty(&self) -> bool {
        self.files().next().is_none()
    }

    /// Every record, sorted by path, and a sentence for each that cannot be read.
    pub fn list(&self) -> (Vec<Held>, Vec<String>) {
        let (mut found, mut damage): (Vec<Held>, Vec<String>) = Default::default();
        for file in self.files() {
            match Self::read(&file) {
                Ok(held) => found.push(held),
                Err(error) => {
                    damage.push(format!("cannot read the held change in {}: {error}", base::text::path(&file)))
                }
            }
        }
        found.sort_by(|one, other| paths::order(&one.path, &other.path));
        (found, damage)
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
