//! Puts placeholders into the copy of a file that a session reads.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base::{files, paths, repository};
use policy::files::MAX_COMPARED;
use policy::inspection::Inspector;
use policy::masks::{self, Found, Mask, Syntax, Usage};
use rustc_hash::FxHashSet;

use crate::vault::{Secret, Vault};

/// The headers in which model APIs take a key.
const KEY_HEADERS: [&str; 3] = ["x-api-key", "x-goog-api-key", "api-key"];

const SKELETON: &str = "/etc/skel";

fn read_public(path: &Path) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(|it| it.is_file() && it.mode() & 0o004 != 0)?;
    files::read_small(path, MAX_COMPARED).ok()
}

/// A file that git would commit is meant for others to read, so a plain word in its comments is not its only secret.
pub(super) fn unless_meant_for_git(
    found: Vec<Found>,
    (path, mask): (&Path, &Mask),
    inspector: &dyn Inspector,
) -> Vec<Found> {
    // A session can change what git ignores, and people keep their files of variables out of git.
    let would_add = || !matches!(mask.syntax, Syntax::Dotenv | Syntax::Envrc) && inspector.would_add(path) == Ok(true);
    let is_meant = || {
        paths::git_directory_of(path).is_none()
            && repository::nearest_root(path).is_some()
            && (inspector.tracks(path) == Ok(true) || would_add())
    };
    if !found.is_empty() && masks::are_all_faint(&found) && is_meant() { Vec::new() } else { found }
}

/// A file that has a mask.
pub struct MaskedFile<'a> {
    pub path: &'a Path,
    pub mask: &'a Mask,
    pub vault: &'a Vault,
    pub inspector: &'a dyn Inspector,
    /// Whether the session has made the file, or written to it. Someone else may have filled it in since.
    pub is_own: bool,
}

impl MaskedFile<'_> {
    /// The values in `content` that the session may not see. The error says why the file cannot be masked.
    pub fn secrets(&self, content: &[u8]) -> Result<Vec<Found>, String> {
        let mut found: Result<Vec<Found>, String> = self.mask.find(content);
        found.iter_mut().for_each(|all| all.retain(|one| self.is_hidden(content, one)));
        let has_token = || found.iter().flatten().any(|one| self.is_issued_token(one));
        let is_known = || self.is_own && self.vault.has_written(content) && !has_token();
        if found.as_ref().is_ok_and(Vec::is_empty) || is_known() {
            return Ok(Vec::new());
        }
        // Git would show what is committed anyway, and everyone can read what a new account starts with.
        let tracked = masks::examples_of(self.path).filter(|example| example.exists()).chain([self.path.to_owned()]);
        let committed = tracked.filter_map(|path| self.inspector.head_content(&path).ok().flatten());
        let skeleton = std::iter::once_with(|| paths::join(Path::new(SKELETON), paths::name(self.path)));
        for public in committed.chain(skeleton.filter_map(|path| read_public(&path))) {
            if public == content {
                return Ok(Vec::new());
            }
            let known: Vec<Found> = self.mask.find(&public).unwrap_or_default();
            let known: FxHashSet<(&str, &[u8])> =
                known.iter().map(|it| (&*it.name, &public[it.range.clone()])).collect();
            found.iter_mut().for_each(|all| all.retain(|it| !known.contains(&(&*it.name, &content[it.range.clone()]))));
        }
        found.map(|found| unless_meant_for_git(found, (self.path, self.mask), self.inspector))
    }

    pub(super) fn is_hidden(&self, content: &[u8], found: &Found) -> bool {
        !masks::is_placeholder(&content[found.range.clone()]) && !self.may_show(content, found)
    }

    /// An agent that logs in during the session stores the user's token itself. Its other programs must not read that.
    fn is_issued_token(&self, found: &Found) -> bool {
        found.login.is_some_and(|index| self.mask.logins[index].refresh.is_some())
    }

    pub(super) fn may_show(&self, content: &[u8], found: &Found) -> bool {
        self.vault.is_revealed(self.path, found)
            || !self.is_issued_token(found) && self.vault.is_written(self.path, content, found)
    }

    pub(super) fn placeholder(&self, content: &[u8], found: &Found) -> String {
        self.vault.placeholder(&found.name, &content[found.range.clone()])
    }

    pub fn with_placeholders(&self, content: &[u8], secrets: &[Found]) -> Vec<u8> {
        masks::replace(content, secrets.iter().map(|one| (one.range.clone(), self.placeholder(content, one)))).0
    }

    /// Lets the proxy use the secrets at their hosts. `real` must be the user's own file and not the session's version,
    /// in which the session could have named another host.
    pub fn make_usable(&self, real: &[u8], secrets: &[Found]) {
        for found in secrets {
            let login: Option<&masks::Login> = found.login.map(|index| &self.mask.logins[index]);
            let named = found.site.iter().filter(|_| self.mask.usage != Usage::Never).flat_map(|site| site.parse());
            let value: &[u8] = &real[found.range.clone()];
            // A start-up file sets a variable again that the session has a working placeholder for.
            let named = named.chain(self.vault.hosts_of_variable(value));
            let secret = Secret {
                placeholder: self.placeholder(real, found),
                value: value.to_vec(),
                hosts: login.iter().flat_map(|login| login.hosts.clone()).chain(named).collect(),
                headers: KEY_HEADERS.into_iter().chain([found.short_name()]).map(str::to_lowercase).collect(),
                only_reads: self.mask.usage == Usage::Reads,
                refresh: login.and_then(|login| login.refresh.clone()),
                home: Some((self.path.to_owned(), found.clone())),
                is_issued: false,
            };
            self.vault.remember((self.path, self.mask.syntax), &secret.placeholder, value, found);
            if !secret.hosts.is_empty() {
                self.vault.add(secret);
            }
        }
    }
}
