//! A typed method for each query. The parser process may be compromised, so each method validates its answer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::{paths, text};
use serde_bytes::ByteBuf;

use super::{Answer, Answered, Discarded, Failure, GitQuery, Inspector, Overwrite, Query, ShellQuery, StagedFile};
use crate::git_command::{Discard, Push};
use crate::mixed::{Division, Format, GuardedKeys, KeyChange, KeyChanges, Proposal};
use crate::shell::{Analysis, Gap, Purpose, Script};
use crate::{Policy, shell};

/// How often an analysis may ask for more files. Each level of scripts that read scripts takes one round.
const MAX_ROUNDS: usize = 24;
/// Past this many bytes of files for one analysis, each further file counts as too large.
const MAX_FILE_BYTES: usize = 4 * shell::MAX_SIZE;
const MAX_FILES: usize = 512;

fn bytes_of(path: &Path) -> ByteBuf {
    ByteBuf::from(paths::bytes(path))
}

impl dyn Inspector + '_ {
    /// Analyses the shell script `text`, and calls `with` on the result. `read` supplies the files that the script
    /// names, relative to its starting directory.
    pub fn analyse<T>(
        &self,
        text: &[u8],
        policy: &Policy,
        purpose: Purpose,
        read: &dyn Fn(&[u8]) -> Script,
        with: impl FnOnce(&Analysis) -> T,
    ) -> Result<T, Failure> {
        let mut query = ShellQuery {
            text: text.to_vec().into(),
            home: policy.files.home.clone(),
            launchers: policy.commands.launchers.clone(),
            purpose,
            files: BTreeMap::new(),
        };
        let mut file_bytes: usize = 0;
        for _ in 0..MAX_ROUNDS {
            let answer: Arc<Answer> = self.answer(Arc::new(Query::Shell(query.clone())))?;
            let names: &[ByteBuf] = match &*answer {
                Answer::Analysis(analysis) if analysis.steps.iter().all(|step| !step.arguments.is_empty()) => {
                    return Ok(with(analysis));
                }
                Answer::NeedsFiles(names) => names,
                _ => return Err(Failure::Garbled),
            };
            for name in names {
                let fits: bool = file_bytes < MAX_FILE_BYTES && query.files.len() < MAX_FILES;
                let script: Script = if fits { read(name) } else { Script::TooLarge };
                if let Script::Text(text) = &script {
                    file_bytes += text.len();
                }
                query.files.insert(name.clone(), script);
            }
        }
        let unanalysed_programs: Vec<String> = match query.purpose {
            Purpose::Prediction => Vec::new(),
            Purpose::Exec { piped_programs } => piped_programs,
        };
        Ok(with(&Analysis { gap: Some(Gap::TooDeep), unanalysed_programs, ..Analysis::default() }))
    }

    /// Why `new` may not replace `old`, if it may not.
    pub fn objection(&self, keys: &GuardedKeys, old: &[u8], new: &[u8]) -> Result<Option<String>, Failure> {
        if old == new {
            return Ok(None);
        }
        let query = Query::Objection { keys: keys.clone(), old: old.to_vec().into(), new: new.to_vec().into() };
        Ok(self.text(query)?.map(|objection| text::escape(&objection)))
    }

    /// The keys that can run code, in a form that does not depend on the file's layout. `None` if it has none.
    pub fn guarded_part(&self, keys: &GuardedKeys, content: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        self.text(Query::GuardedPart { keys: keys.clone(), content: content.to_vec().into() })
    }

    pub fn divide(&self, proposal: Proposal) -> Result<Division, Failure> {
        let rules: usize = proposal.rules.len();
        match &*self.answer(Arc::new(Query::Divide(proposal)))? {
            Answer::Division(division) if division.objection.as_ref().is_none_or(|(rule, _)| *rule < rules) => {
                Ok(division.clone())
            }
            _ => Err(Failure::Garbled),
        }
    }

    /// The session's version of a settings file. `None` if that is the real `content`.
    pub fn overlay(
        &self,
        rules: Vec<GuardedKeys>,
        content: &[u8],
        changes: KeyChanges,
    ) -> Result<Option<Vec<u8>>, Failure> {
        self.text(Query::Overlay { rules, content: content.to_vec().into(), changes })
    }

    /// `content` with the changes made. `None` if one of their keys has another value by now.
    pub fn merge(&self, format: Format, content: &[u8], changes: &[KeyChange]) -> Result<Option<Vec<u8>>, Failure> {
        self.text(Query::Merge { format, content: content.to_vec().into(), changes: changes.to_vec() })
    }

    /// Whether `HEAD` had anything at `path` when it was pinned.
    pub fn tracks(&self, path: &Path) -> Result<bool, Failure> {
        let directory: ByteBuf = bytes_of(path.parent().unwrap_or(path));
        match &*self.git(GitQuery::HeadEntries { directory })? {
            Answer::SortedNames(names) => Ok(names.binary_search_by(|name| name[..].cmp(paths::name(path))).is_ok()),
            _ => Err(Failure::Garbled),
        }
    }

    /// Whether `HEAD` had exactly this content at `path` when it was pinned.
    pub fn head_has(&self, path: &Path, content: impl FnOnce() -> Option<Vec<u8>>) -> Result<bool, Failure> {
        match self.tracks(path)?.then(content).flatten() {
            Some(content) => self.flag(GitQuery::HeadHas { path: bytes_of(path), content: content.into() }),
            None => Ok(false),
        }
    }

    /// What `HEAD` had at `path` when it was pinned.
    pub fn head_content(&self, path: &Path) -> Result<Option<Vec<u8>>, Failure> {
        if self.tracks(path)? {
            self.text(Query::Git(GitQuery::HeadContent { path: bytes_of(path) }))
        } else {
            Ok(None)
        }
    }

    /// Whether `path` lies in a repository that does not ignore it.
    pub fn would_add(&self, path: &Path) -> Result<bool, Failure> {
        self.flag(GitQuery::WouldAdd { path: bytes_of(path) })
    }

    pub fn staged_content(&self, path: &Path) -> Result<Option<Vec<u8>>, Failure> {
        self.text(Query::Git(GitQuery::StagedContent { path: bytes_of(path) }))
    }

    /// Whether a commit from before the session has exactly this content at `path`.
    pub fn history_has(&self, path: &Path, content: &[u8]) -> Result<bool, Failure> {
        self.flag(GitQuery::HistoryHas { path: bytes_of(path), content: content.to_vec().into() })
    }

    pub fn is_ancestor(&self, old: &str, new: &str) -> Result<bool, Failure> {
        self.flag(GitQuery::IsAncestor { old: old.to_owned(), new: new.to_owned() })
    }

    /// Whether git holds the file's content: committed, staged or stashed. `content` is read only if the index does not
    /// know the file by its size and time, and the file is small enough to hash.
    pub fn can_restore(
        &self,
        path: &Path,
        file: StagedFile,
        content: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Result<bool, Failure> {
        if self.has_staged(path, file)? {
            return Ok(true);
        }
        match (file.size <= super::MAX_HASHED).then(content).flatten() {
            Some(content) => self.flag(GitQuery::CanRestore { path: bytes_of(path), content: content.into() }),
            None => Ok(false),
        }
    }

    fn has_staged(&self, path: &Path, file: StagedFile) -> Result<bool, Failure> {
        let directory: ByteBuf = bytes_of(path.parent().unwrap_or(path));
        match &*self.git(GitQuery::StagedEntries { directory })? {
            Answer::Staged(entries) => Ok(entries.get(serde_bytes::Bytes::new(paths::name(path))) == Some(&file)),
            _ => Err(Failure::Garbled),
        }
    }

    /// Those of the files for which [`Self::can_restore`] is false, in one query.
    pub fn unrestorable(&self, files: &[PathBuf]) -> Result<Vec<PathBuf>, Failure> {
        match &*self.git(GitQuery::Unrestorable { paths: files.iter().map(|path| bytes_of(path)).collect() })? {
            Answer::Names(names) if names.len() <= files.len() => {
                Ok(names.iter().map(|name| paths::path(name).to_owned()).collect())
            }
            _ => Err(Failure::Garbled),
        }
    }

    pub fn ignores(&self, path: &Path) -> Result<bool, Failure> {
        self.flag(GitQuery::Ignores { path: bytes_of(path) })
    }

    /// Whether git has a branch or tag of this name. A branch of `origin` counts, since `git checkout` would accept it.
    pub fn has_ref(&self, name: &[u8]) -> Result<bool, Failure> {
        self.flag(GitQuery::HasRef { name: name.to_vec().into() })
    }

    /// What a git command that runs in `directory` would throw away.
    pub fn discarded(&self, directory: &Path, discard: &Discard) -> Result<Discarded, Failure> {
        match &*self.git(GitQuery::Discarded { directory: bytes_of(directory), discard: discard.clone() })? {
            Answer::Discarded(discarded) => Ok(discarded.clone()),
            _ => Err(Failure::Garbled),
        }
    }

    /// The refs that a push from `directory` would overwrite or delete.
    pub fn overwritten(&self, directory: &Path, push: &Push) -> Result<Vec<Overwrite>, Failure> {
        match &*self.git(GitQuery::Overwritten { directory: bytes_of(directory), push: push.clone() })? {
            Answer::Overwritten(overwrites) => Ok(overwrites.clone()),
            _ => Err(Failure::Garbled),
        }
    }

    fn git(&self, query: GitQuery) -> Answered {
        self.answer(Arc::new(Query::Git(query)))
    }

    fn flag(&self, query: GitQuery) -> Result<bool, Failure> {
        match *self.git(query)? {
            Answer::Flag(flag) => Ok(flag),
            _ => Err(Failure::Garbled),
        }
    }

    fn text(&self, query: Query) -> Result<Option<Vec<u8>>, Failure> {
        match &*self.answer(Arc::new(query))? {
            Answer::Text(text) => Ok(text.as_ref().map(|text| text.to_vec())),
            _ => Err(Failure::Garbled),
        }
    }
}
