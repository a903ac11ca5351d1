//! Grants and protections that follow from git's configuration.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use base::repository::Layout;
use base::secrets::values;
use base::{files, paths, text};
use bstr::ByteSlice;
use policy::files::FilePolicy;
use policy::git_config;

use super::Setting;
use super::compile::real_grant;
use super::links::{alias_below, alias_link};
use super::surroundings::is_too_wide;

const MAX_INCLUDE_DEPTH: usize = 10;
/// Git reads a file each time it is included, so a few small files can expand to billions. These limits count every
/// inclusion.
const MAX_FILES: usize = 500;
const MAX_TOTAL_SIZE: u64 = 4 << 20;
/// The limit on the total length of those files' paths, and of the other paths in the configuration.
const MAX_PATH_BYTES: usize = 64 << 10;
const MAX_HOOK_DIRECTORIES: usize = 64;

/// What git's configuration says about reaching other machines, as it is at the start.
#[derive(Clone, Default)]
pub struct Settings {
    /// The workspace's own git directory, and the one that has its configuration.
    pub directories: Option<[PathBuf; 2]>,
    /// The file of certificates that the user's git trusts.
    pub roots: Option<PathBuf>,
    pub emails: Vec<String>,
    pub(super) urls: Vec<String>,
    /// The start of a URL, and what git puts in its place.
    pub(super) rewrites: Vec<(String, String)>,
    pub(super) signs: bool,
    destinations: BTreeSet<(String, String)>,
}

/// `url` without its user, its password and its query, any of which may be a token.
fn without_login(url: &str) -> String {
    let Some(start) = url.find("://").map(|at| at + "://".len()) else { return url.to_owned() };
    let rest: &str = &url[values::host_of_url(url.as_bytes(), start).start..];
    [&url[..start], rest.split(['?', '#']).next().unwrap_or_default()].concat()
}

/// A branch can have a URL in place of a remote's name.
fn is_destination(key: &str, value: &str) -> bool {
    let names_remote: bool = key == "remote.pushdefault" || key.starts_with("branch.") && key.ends_with("remote");
    key.starts_with("remote.") && key.ends_with("url") || names_remote && value.contains([':', '/'])
}

impl Settings {
    /// The repository's settings that name a URL to push to, and that are not as they were at the start.
    pub fn new_destinations(&self) -> Vec<String> {
        let files =
            self.directories.iter().flat_map(|[own, common]| [common.join("config"), own.join("config.worktree")]);
        let contents = files.filter_map(|file| files::read_small(&file, MAX_TOTAL_SIZE).ok());
        let describe = |(key, value): git_config::Setting| {
            let setting: (String, String) = (key.to_str_lossy().into(), value?.to_str_lossy().into());
            let is_new: bool = is_destination(&setting.0, &setting.1) && !self.destinations.contains(&setting);
            is_new.then(|| format!("{} = {}", setting.0, without_login(&setting.1)))
        };
        contents.flat_map(|content| git_config::parse(&content).unwrap_or_default()).filter_map(describe).collect()
    }

    fn note(&mut self, key: &str, value: &str) {
        let between =
            |start: &str, ends: [&str; 2]| ends.iter().find_map(|end| key.strip_prefix(start)?.strip_suffix(end));
        self.urls.extend(between("remote.", [".url", ".pushurl"]).map(|_| value.to_owned()));
        self.destinations.extend(is_destination(key, value).then(|| (key.to_owned(), value.to_owned())));
        self.rewrites
            .extend(between("url.", [".insteadof", ".pushinsteadof"]).map(|base| (value.to_owned(), base.to_owned())));
        self.emails.extend(["user.email", "committer.email"].contains(&key).then(|| value.to_owned()));
        self.signs |= ["user.signingkey", "commit.gpgsign", "tag.gpgsign"].contains(&key) && value != "false";
    }
}

struct Reading<'a> {
    settings: Settings,
    policy: &'a mut FilePolicy,
    setting: &'a Setting<'a>,
    hooks: BTreeSet<PathBuf>,
    work_tree: Option<Vec<u8>>,
    files: usize,
    total_size: u64,
    path_bytes: usize,
}

/// Returns the error message for a configuration that exceeds a limit in `file`.
fn excess(file: &Path, what: &str) -> String {
    format!("{}: git's configuration has {what}; remove some", text::shorten(&text::path(file), 300))
}

impl Reading<'_> {
    fn count_path(&mut self, file: &Path, named: &Path) -> anyhow::Result<()> {
        self.path_bytes += paths::bytes(named).len();
        ensure!(
            self.path_bytes <= MAX_PATH_BYTES,
            excess(file, &format!("over {} KiB of paths", MAX_PATH_BYTES >> 10))
        );
        Ok(())
    }

    /// Reads a configuration file. Returns `None` if it is unreadable, as it would be for git.
    fn content(&mut self, file: &Path, is_users: bool) -> anyhow::Result<Option<Vec<u8>>> {
        match files::read_small(&files::real(file), MAX_TOTAL_SIZE - self.total_size) {
            Ok(content) => {
                self.total_size += content.len() as u64;
                Ok(Some(content))
            }
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                bail!(excess(file, &format!("more than {} MiB with its includes", MAX_TOTAL_SIZE >> 20)))
            }
            Err(_) if !is_users && file.metadata().is_ok_and(|found| found.file_type().is_fifo()) => {
                bail!("{}: git would wait for ever to read this FIFO as its configuration; remove it", text::path(file))
            }
            Err(_) => Ok(None),
        }
    }

    /// Reads a configuration file and its includes. Git fails on a file that it may not read, so the files that the
    /// user's own configuration names are granted.
    fn read(&mut self, file: &Path, is_users: bool, depth: usize) -> anyhow::Result<()> {
        let (workspace, home) = (self.setting.workspace, &self.setting.places.home);
        if depth > MAX_INCLUDE_DEPTH || !file.is_absolute() {
            return Ok(());
        }
        self.files += 1;
        ensure!(self.files <= MAX_FILES, excess(file, &format!("more than {MAX_FILES} includes")));
        self.count_path(file, file)?;
        alias_link(self.policy, &workspace.join(".git/config"), file);
        let real = real_grant(file, workspace);
        let Some(content) = self.content(file, is_users)? else { return Ok(()) };
        // A file in the workspace could come from a session or a download, so it grants nothing.
        let is_users = is_users && !paths::within(&real, workspace);
        if is_users {
            self.policy.read.add_tree(real.clone());
        }
        let entries = match git_config::parse(&content) {
            // Git follows the includes before a syntax error, but we could not count or protect them.
            Err(mistake) if !is_users && content.to_ascii_lowercase().contains_str("[include") => {
                bail!("{}: {}; correct it", text::path(file), text::escape(mistake.as_bytes()))
            }
            parsed => parsed.unwrap_or_default(),
        };
        // A CI checkout keeps its token in such a file. Any other file that a repository names stays closed.
        let is_about_hosts =
            |(key, _): &git_config::Setting| [&b"http."[..], b"url."].iter().any(|it| key.starts_with(it));
        if !is_users && !entries.is_empty() && entries.iter().all(is_about_hosts) {
            self.policy.read_masked.add_tree(real);
        }
        for (key, value) in entries {
            self.settings.note(&key.to_str_lossy(), &value.as_deref().unwrap_or_default().to_str_lossy());
            let Some(value) = value else { continue };
            let named = value
                .strip_prefix(b"~/")
                .map_or_else(|| paths::path(&value).to_owned(), |rest| home.join(paths::path(rest)));
            let grants = match key.as_slice() {
                b"core.hookspath" => {
                    self.hooks.insert(named.clone());
                    let is_within_limit: bool = self.hooks.len() <= MAX_HOOK_DIRECTORIES;
                    ensure!(is_within_limit, excess(file, &format!("more than {MAX_HOOK_DIRECTORIES} hook paths")));
                    true
                }
                b"http.sslcainfo" if is_users => {
                    self.settings.roots = Some(named.clone());
                    true
                }
                b"core.worktree" => {
                    self.work_tree = Some(value);
                    false
                }
                key if key.starts_with(b"include") && key.ends_with(b".path") => {
                    self.read(&file.with_file_name(&named), is_users, depth + 1)?;
                    false
                }
                key => matches!(
                    key,
                    b"core.excludesfile"
                        | b"core.attributesfile"
                        | b"commit.template"
                        | b"init.templatedir"
                        | b"gpg.ssh.allowedsignersfile"
                ),
            };
            if grants {
                self.count_path(file, &named)?;
            }
            if grants && is_users && named.is_absolute() && !is_too_wide(&real_grant(&named, workspace), self.setting) {
                self.policy.read.add_tree(real_grant(&named, workspace));
            }
        }
        Ok(())
    }
}

pub(super) fn add(policy: &mut FilePolicy, setting: &Setting<'_>) -> anyhow::Result<Settings> {
    let (workspace, home) = (setting.workspace, &setting.places.home);
    let mut reading = Reading {
        settings: Settings::default(),
        policy,
        setting,
        hooks: BTreeSet::new(),
        work_tree: None,
        files: 0,
        total_size: 0,
        path_bytes: 0,
    };
    let config = std::env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
    let named = std::env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from);
    for file in named.into_iter().chain(["/etc/gitconfig".into(), home.join(".gitconfig"), config.join("git/config")]) {
        reading.read(&file, true, 0)?;
    }
    // A relative path in the user's own configuration holds in every repository.
    for directory in reading.hooks.iter().filter(|directory| directory.is_relative()) {
        reading.policy.alias_everywhere(&workspace.join(".git/hooks"), directory);
    }
    let Some(layout) = Layout::around(workspace) else { return Ok(reading.settings) };
    reading.work_tree = None;
    for file in [layout.common.join("config"), layout.directory.join("config.worktree")] {
        reading.read(&file, false, 0)?;
    }
    let Reading { settings, policy, hooks, work_tree, .. } = reading;
    if layout.is_linked_to(workspace, work_tree.as_deref()) {
        policy.write.add_tree(layout.common.clone());
    }
    // Wherever git is configured to find these files, they get the protection that they would have in `.git`.
    alias_link(policy, &workspace.join(".git/commondir"), &layout.common.join("commondir"));
    for directory in hooks.iter().map(|directory| layout.root.join(directory)).chain([layout.common.join("hooks")]) {
        if !paths::within(workspace, &files::real(&directory)) {
            alias_link(policy, &workspace.join(".git/hooks"), &directory);
            alias_below(policy, &files::real(&directory))?;
        }
    }
    Ok(Settings { directories: Some([layout.directory, layout.common]), ..settings })
}
