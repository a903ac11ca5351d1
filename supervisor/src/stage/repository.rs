//! Gives a copy a git repository of its own, with the workspace's history and none of its logins or hooks.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use base::repository::Layout;
use base::secrets::values::{self, Doubt};
use base::{files, paths};
use bstr::ByteSlice;
use policy::git_config;
use wildmatch::WildMatch;

const MAX_CONFIG: u64 = 4 << 20;
/// The settings that the copy gets. None of them names a program, a file or a login.
const SETTINGS: &str = "core.repositoryformatversion core.filemode core.ignorecase core.symlinks core.autocrlf core.eol \
    core.sparsecheckout* extensions.objectformat extensions.refstorage extensions.partialclone index.sparse user.name \
    user.email user.signingkey gpg.format commit.gpgsign tag.gpgsign branch.*.remote branch.*.merge remote.*.url \
    remote.*.fetch remote.*.promisor remote.*.partialclonefilter";

/// What is copied of the repository's shared directory, and of the working tree's own.
const COMMON: [&str; 7] =
    ["refs", "packed-refs", "reftable", "shallow", "info/exclude", "info/attributes", "logs/refs/stash"];
const OWN: [&str; 3] = ["HEAD", "index", "info/sparse-checkout"];

pub fn git_directory(copy: &Path) -> PathBuf {
    copy.join(".git")
}

pub fn alternates(copy: &Path) -> PathBuf {
    git_directory(copy).join("objects/info/alternates")
}

/// Lets the copy's git read the workspace's objects. Returns their directory.
pub fn borrow_objects(layout: &Layout, copy: &Path) -> io::Result<PathBuf> {
    let objects: PathBuf = files::real(&layout.common.join("objects"));
    fs::write(alternates(copy), [paths::bytes(&objects), b"\n"].concat()).map(|()| objects)
}

/// The workspace's own repository. One that lies above the workspace has files that the copy lacks.
pub fn layout_of(workspace: &Path) -> Option<Layout> {
    Layout::around(workspace).filter(|layout| layout.root == workspace && layout.directory.join("HEAD").is_file())
}

/// Makes the repository. It borrows the workspace's objects, whose directory it returns for the session to read.
pub fn create(layout: &Layout, copy: &Path) -> anyhow::Result<PathBuf> {
    ensure!(
        layout.directory == layout.common || !layout.common.join("reftable").exists(),
        "a linked worktree of a reftable repository cannot be copied"
    );
    let directory: PathBuf = git_directory(copy);
    let fill = || -> anyhow::Result<PathBuf> {
        for name in ["objects/info", "objects/pack", "refs", "hooks", "info"] {
            fs::create_dir_all(directory.join(name))?;
        }
        let shared_indexes = files::list(&layout.directory)?.into_iter().map(|entry| paths::name(&entry.path).to_vec());
        let own = shared_indexes.filter(|name| name.starts_with(b"sharedindex.")).chain(OWN.map(Vec::from));
        for (from, name) in
            own.map(|name| (&layout.directory, name)).chain(COMMON.map(|it| (&layout.common, it.into())))
        {
            copy_entry(&paths::join(from, &name), &paths::join(&directory, &name))?;
        }
        let config: Vec<u8> = files::read_small(&layout.common.join("config"), MAX_CONFIG)?;
        fs::write(directory.join("config"), harmless_config(&config).map_err(|mistake| anyhow!(mistake))?)?;
        Ok(borrow_objects(layout, copy)?)
    };
    fill().inspect_err(|_| drop(files::remove_tree(&directory)))
}

/// Copies a file, or a directory with its files. A link could lead to a secret, so it is left out.
fn copy_entry(from: &Path, to: &Path) -> io::Result<()> {
    match from.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            files::list(from)?.iter().try_for_each(|it| copy_entry(&it.path, &paths::join(to, paths::name(&it.path))))
        }
        Ok(found) if found.is_file() && files::is_direct(from) && from.extension().is_none_or(|it| it != "lock") => {
            fs::create_dir_all(to.parent().unwrap_or(to))?;
            fs::copy(from, to).map(drop)
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn without_login(value: &[u8]) -> Vec<u8> {
    let Some(start) = value.find("://").map(|at| at + 3) else { return value.to_vec() };
    let host: usize = values::host_of_url(value, start).start;
    // ssh needs its user, and takes no password.
    if value.starts_with(b"ssh") { value.to_vec() } else { [&value[..start], &value[host..]].concat() }
}

fn harmless_config(content: &[u8]) -> Result<Vec<u8>, String> {
    let listed: Vec<WildMatch> = SETTINGS.split(' ').map(WildMatch::new).collect();
    let quoted =
        |text: &[u8]| [b"\"", &*text.replace("\\", "\\\\").replace("\"", "\\\"").replace("\n", "\\n"), b"\""].concat();
    let mut config: Vec<u8> = Vec::new();
    for (key, value) in git_config::parse(content)? {
        let value: Vec<u8> = without_login(value.as_deref().unwrap_or(b"true"));
        let has_secret: bool =
            value.contains_str("://") && !values::secret_parts("url", &value, Doubt::Show).is_empty();
        let Some((above, name)) = key.rsplit_once_str(".") else { continue };
        if has_secret || above.contains_str("://") || !listed.iter().any(|it| it.matches(&key.to_str_lossy())) {
            continue;
        }
        let section: Vec<u8> = match above.split_once_str(".") {
            Some((section, subsection)) => [section, b" ", &quoted(subsection)].concat(),
            None => above.to_vec(),
        };
        config.extend([b"[", &section[..], b"]\n\t", name, b" = ", &quoted(&value), b"\n"].concat());
    }
    Ok(config)
}

/// Whether git may have stored anything in the copy, such as a commit. What cannot be listed may hold anything.
pub fn has_objects(copy: &Path) -> bool {
    let may_hold = |entry: &files::Entry| !entry.is_dir || !files::list(&entry.path).is_ok_and(|all| all.is_empty());
    match files::list(&git_directory(copy).join("objects")) {
        Ok(entries) => entries.iter().filter(|entry| paths::name(&entry.path) != b"info").any(may_hold),
        Err(error) => error != nix::Error::ENOENT,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copys_configuration_has_no_login_and_no_program() {
        let real = "[core]\nbare = false\nfilemode\nhooksPath = x\n[http]\nextraheader = Authorization: Bearer x
            [remote \"a.\\\"b\"]\nurl = https://me:token@h/r\n[remote \"c\"]\nurl = https://h/r?token=x\nurl = git@h:r";
        let copied = git_config::parse(&harmless_config(real.as_bytes()).unwrap()).unwrap();
        let shown: Vec<String> = copied
            .iter()
            .map(|(key, value)| format!("{} {}", key.as_bstr(), value.as_ref().unwrap().as_bstr()))
            .collect();
        assert_eq!(shown, ["core.filemode true", "remote.a.\"b.url https://h/r", "remote.c.url git@h:r"]);
    }
}
