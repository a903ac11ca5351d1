//! Grants and protections that follow from git's configuration.

use std::path::{Path, PathBuf};

use super::Setting;
use super::compile::real_grant;
use super::surroundings::{alias_below, alias_link, is_too_wide};
use crate::policy::files::FilePolicy;
use crate::policy::git_config;
use crate::repository::Layout;
use crate::{files, paths};

const MAX_INCLUDE_DEPTH: usize = 10;

struct Reading<'a> {
    policy: &'a mut FilePolicy,
    setting: &'a Setting<'a>,
    hooks: Vec<PathBuf>,
    work_tree: Option<Vec<u8>>,
}

impl Reading<'_> {
    /// Git stops at a configuration file that it cannot read, so those that the user's own names are granted.
    fn read(&mut self, file: &Path, is_users: bool, depth: usize) {
        let (workspace, home) = (self.setting.workspace, &self.setting.places.home);
        if depth > MAX_INCLUDE_DEPTH || !file.is_absolute() {
            return;
        }
        alias_link(self.policy, &workspace.join(".git/config"), file);
        let real = real_grant(file, workspace);
        let Ok(content) = files::read_small(&files::real(file), 1 << 20) else { return };
        // What a session or a download can have written grants nothing.
        let is_users = is_users && !paths::within(&real, workspace);
        if is_users {
            self.policy.read.add_tree(real);
        }
        for (key, value) in git_config::parse(&content).unwrap_or_default() {
            let Some(value) = value else { continue };
            let named = value
                .strip_prefix(b"~/")
                .map_or_else(|| paths::path(&value).to_owned(), |rest| home.join(paths::path(rest)));
            let grants = match key.as_slice() {
                b"core.hookspath" => {
                    self.hooks.push(named.clone());
                    true
                }
                b"core.worktree" => {
                    self.work_tree = Some(value);
                    false
                }
                key if key.starts_with(b"include") && key.ends_with(b".path") => {
                    self.read(&file.with_file_name(&named), is_users, depth + 1);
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
            if grants && is_users && named.is_absolute() && !is_too_wide(&real_grant(&named, workspace), self.setting) {
                self.policy.read.add_tree(real_grant(&named, workspace));
            }
        }
    }
}

pub fn add(policy: &mut FilePolicy, setting: &Setting<'_>) {
    let (workspace, home) = (setting.workspace, &setting.places.home);
    let mut reading = Reading { policy, setting, hooks: Vec::new(), work_tree: None };
    let config = std::env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
    let named = std::env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from);
    for file in named.into_iter().chain(["/etc/gitconfig".into(), home.join(".gitconfig"), config.join("git/config")]) {
        reading.read(&file, true, 0);
    }
    let Some(layout) = Layout::around(workspace) else { return };
    reading.work_tree = None;
    for file in [layout.common.join("config"), layout.folder.join("config.worktree")] {
        reading.read(&file, false, 0);
    }
    let Reading { policy, hooks, work_tree, .. } = reading;
    if layout.is_linked_to(workspace, work_tree.as_deref()) {
        policy.write.add_tree(layout.common.clone());
    }
    // Wherever git really looks, these files are what they would be in `.git`.
    alias_link(policy, &workspace.join(".git/commondir"), &layout.common.join("commondir"));
    for folder in hooks.iter().map(|folder| layout.root.join(folder)).chain([layout.common.join("hooks")]) {
        if !paths::within(workspace, &files::real(&folder)) {
            alias_link(policy, &workspace.join(".git/hooks"), &folder);
            alias_below(policy, &files::real(&folder));
        }
    }
}
