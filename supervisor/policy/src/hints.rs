//! Chooses the grant that a refusal recommends: wide enough that the command then works, and never so wide that it
//! opens the home or a secret.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::disk::Disk;
use base::overview::{DataFile, Overview};
use base::secrets::values;
use base::{paths, text};
use bstr::ByteSlice;

use super::files::{self, Access, Assume};
use super::hosts::{self, Destination, HostPattern};
use super::path_set::PathSet;
use super::{Action, Policy, Rule, masks};

/// Beside the names of secrets, these words mark a file as personal.
const PERSONAL_WORDS: [&str; 4] = ["history", "wallet", "login", "keyring"];
/// The extensions of source code, documents and media, which speak of keys and tokens without holding one.
const CONTENT: &str =
    "c h cc cpp hpp rs go java kt cs py rb php js mjs jsx ts tsx css html md rst pdf png jpg jpeg gif svg webp";
/// The advice for a file whose grant would hand over a secret.
const OUTSIDE: &str = "it seems to hold a secret, so do this outside the session; for git and gh, pass --allow-git; for \
    an API, add a [[credential]]";

#[derive(Clone, Default)]
pub struct HintPolicy {
    /// The directories in which many programs, projects or people each have an entry.
    pub shared: PathSet,
    /// The groups of hosts that name no other group.
    pub groups: Vec<(String, Vec<HostPattern>)>,
}

/// How the user can permit `action`, which `rule` refuses.
pub fn advice(policy: &Policy, action: &Action<'_>, rule: &Rule, disk: &dyn Disk) -> String {
    let wider: Option<String> = match *action {
        Action::File { path, access, .. } if files::lacks_grant(rule) => {
            Some(path_advice(policy, path, !matches!(access, Access::Read), rule.quiet, disk))
        }
        Action::Connect { destination, .. } if hosts::lacks_grant(rule) => {
            policy.hints.group_of(destination).map(|group| format!("--allow-host {group}"))
        }
        Action::Resolve(name) if hosts::lacks_grant(rule) => {
            let destination: Option<Destination> = format!("{name}:443").parse().ok();
            destination.and_then(|it| policy.hints.group_of(&it)).map(|group| format!("--allow-host {group}"))
        }
        Action::File { path, .. } if rule.advice.is_none() && would_show_secret(policy, path, disk) => {
            Some(OUTSIDE.to_owned())
        }
        // A rule is lifted only by a grant of the very path or host.
        _ => None,
    };
    rule.remedy(wider.or_else(|| action.flag()))
}

fn path_advice(policy: &Policy, path: &Path, writes: bool, is_probe: bool, disk: &dyn Disk) -> String {
    let path: &Path = files::without_temp_suffix(path);
    // Probes are frequent, and their advice is seldom read.
    let is_searched: bool = !is_probe || disk.is_directory(path);
    let granted: &Path = match is_searched.then(|| directory_for(policy, path, writes, disk)).flatten() {
        Some(directory) => directory,
        None if disk.is_directory(path) => {
            return "grant only what is needed in it, since the whole directory may hold secrets".to_owned();
        }
        None if !disk.exists(path) && is_shared(policy, path) => {
            return "make it outside the session, and grant only what is needed in it".to_owned();
        }
        None if disk.file(path).is_some_and(|file| is_login(&file)) => return OUTSIDE.to_owned(),
        None => path,
    };
    format!("--{} {}", if writes { "write" } else { "read" }, text::word(paths::bytes(granted)))
}

/// Whether the file has masked values, which a grant of it would uncover.
fn would_show_secret(policy: &Policy, path: &Path, disk: &dyn Disk) -> bool {
    let Some((_, mask)) = policy.files.mask_of(path, true, &Assume(false)) else { return false };
    // A file that was not read may hold anything.
    let is_clean = |content: &[u8]| !content.is_empty() && mask.find(content).is_ok_and(|found| found.is_empty());
    disk.file(path).is_some_and(|file| !is_clean(&file.content))
}

/// Whether a file that no rule knows seems to be a key or a login.
fn is_login(file: &DataFile) -> bool {
    let is_content = |extension: &OsStr| CONTENT.split(' ').any(|known| extension.eq_ignore_ascii_case(known));
    // `.netrc` and the settings of mail programs have no sign between a name and its value.
    let is_label = |word: &[u8]| word.eq_ignore_ascii_case(b"password") || word.eq_ignore_ascii_case(b"pass");
    let has_password = || file.path.extension().is_none() && file.content.fields().any(is_label);
    match file.path.extension().is_some_and(is_content) {
        true => file.content.contains_str("PRIVATE KEY-----"),
        false => file.path.file_name().is_some_and(is_suspect_name) || has_secret(file) || has_password(),
    }
}

fn is_suspect_name(name: &OsStr) -> bool {
    let stem: String = Path::new(name).file_stem().unwrap_or(name).to_string_lossy().into_owned();
    values::is_secret_name(&stem) || PERSONAL_WORDS.iter().any(|word| stem.contains(word))
}

fn has_secret(file: &DataFile) -> bool {
    masks::holds_secret(OsStr::new(""), OsStr::from_bytes(file.content.trim_ascii()))
}

impl HintPolicy {
    /// The group that holds `destination`, as `@name`.
    pub fn group_of(&self, destination: &Destination) -> Option<String> {
        let (name, _) = self.groups.iter().find(|(_, hosts)| hosts.iter().any(|host| host.matches(destination)))?;
        Some(format!("@{name}"))
    }
}

/// Whether `directory` holds much more than the files of one tool or one project.
pub fn is_shared(policy: &Policy, directory: &Path) -> bool {
    let (files, shared) = (&policy.files, &policy.hints.shared);
    let real_workspace: Option<&PathBuf> = files.origin.as_ref().map(|origin| &origin.path);
    let mut own = [&files.home, &files.workspace].into_iter().chain(real_workspace).chain(&files.shared_temp);
    own.any(|inner| paths::within(inner, directory))
        || files.hidden.reaches_into(directory)
        || shared.contains(directory)
        || shared.reaches_into(directory)
}

/// The widest directory at or above `path` that belongs to one tool or one project, and shows no sign of a secret.
pub fn directory_for<'p>(policy: &Policy, path: &'p Path, writes: bool, disk: &dyn Disk) -> Option<&'p Path> {
    if writes && policy.files.system.contains(path) && !disk.is_directory(path) {
        return None;
    }
    let mut candidates: Vec<&Path> =
        path.ancestors().skip(usize::from(!disk.is_directory(path))).take_while(|it| !is_shared(policy, it)).collect();
    if let Some(project) = candidates.iter().rposition(|directory| is_project(policy, directory, disk)) {
        candidates.truncate(project + 1);
    }
    candidates.into_iter().rev().find(|directory| {
        let overview: Arc<Overview> = disk.overview(directory);
        let has_projects: bool =
            overview.has_repositories && !is_hidden(policy, directory) && !is_project(policy, directory, disk);
        !(overview.is_partial || has_projects || has_protected_path(policy, directory, writes, disk))
            && secrets_in(policy, directory, disk, true).is_empty()
    })
}

/// Whether `path` lies in a dot directory, where a repository is a tool's own and not a project of the user's.
fn is_hidden(policy: &Policy, path: &Path) -> bool {
    let rest: &[u8] = paths::below(path, &policy.files.home).unwrap_or(paths::bytes(path));
    rest.starts_with(b".") || rest.contains_str("/.")
}

pub fn is_project(policy: &Policy, directory: &Path, disk: &dyn Disk) -> bool {
    !is_hidden(policy, directory) && disk.exists(&directory.join(".git"))
}

/// A directory with such a path, like a repository of dotfiles, is likely to hold more of the kind than the rules know.
fn has_protected_path(policy: &Policy, directory: &Path, writes: bool, disk: &dyn Disk) -> bool {
    let mut inside = policy.files.closed_paths(false).filter(|path| paths::within(path, directory));
    inside.any(|path| writes || !policy.files.read.contains(path) && disk.exists(path))
}

/// The files that seem to hold a secret, and that no rule would keep closed under a grant of `directory`. `is_asked` says
/// that a person decides on the grant.
pub fn secrets_in(policy: &Policy, directory: &Path, disk: &dyn Disk, is_asked: bool) -> Vec<PathBuf> {
    // What a repository has is shared with others, and is full of dummy passwords and of directories called `auth`.
    let is_project: bool = directory.ancestors().any(|it| !is_shared(policy, it) && is_project(policy, it, disk));
    let is_suspect = |file: &&DataFile| {
        let inner: &Path = file.path.strip_prefix(directory).unwrap_or(&file.path);
        // A list of packages has names such as `js-tokens`.
        let lists_packages: bool = ["package", "lock"].iter().any(|it| paths::name(inner).contains_str(it));
        file.is_private
            || inner.iter().rev().take(if is_project { 1 } else { usize::MAX }).any(is_suspect_name)
            || !(lists_packages || is_project && is_asked) && has_secret(file)
    };
    let is_open = |file: &&DataFile| {
        let rule: &Rule = policy.files.decide(&file.path, Access::Read, &Assume(false)).rule;
        files::lacks_grant(rule)
    };
    disk.overview(directory).files.iter().filter(is_suspect).filter(is_open).map(|file| file.path.clone()).collect()
}
