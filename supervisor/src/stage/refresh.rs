//! Updates the copy from the workspace. The first refresh copies everything.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::attributes::Attributes;
use base::draft::Draft;
use base::progress::Progress;
use base::random::copy_name;
use base::{paths, text};
use sys::fs::Stat;

use super::pair::{Pair, subtree};
use super::side::{Fingerprint, Found, draft_copy, time_of};
use super::{Conflict, quota};

impl Pair {
    pub fn refresh(&mut self) -> anyhow::Result<()> {
        let mut refresh = || -> anyhow::Result<()> {
            // A directory that had to be recreated is filled in the second round.
            for _ in 0..2 {
                let found = self.scan(false).context("cannot read the workspace")?;
                if found.is_empty() || !self.take_over(found)? {
                    break;
                }
            }
            Ok(())
        };
        refresh().inspect_err(|_| self.real.rescan_all())
    }

    /// Replaces a held-back change in the copy with the workspace's version of the file.
    pub fn revert(&mut self, path: &Path) -> io::Result<()> {
        let (real, found): (Fingerprint, _) = (self.baseline(path).real, self.real.side.find(path));
        if let (Fingerprint::File { .. }, Ok(Some((_, stat)))) = (&real, found)
            && self.real.side.fingerprint(path)? == real
        {
            self.base.remove(path);
            self.bring(path, &stat)?;
        }
        Ok(())
    }

    /// Brings the paths in `found` into the copy. Returns whether another scan is needed.
    fn take_over(&mut self, mut found: BTreeMap<PathBuf, Found>) -> anyhow::Result<bool> {
        for path in self.copy_filter.find_left_out(&self.profile.policy, &self.real.side, &found)? {
            found.insert(path, Found::Closed);
        }
        let size: u64 = found.values().map(quota::cost).sum();
        ensure!(size <= self.path_map.max_size, "{}", quota::exceeded("the workspace", self.path_map.max_size));
        let context = |path: &Path| format!("cannot bring {} into the copy", text::path(path));
        for (path, what) in found.iter().rev() {
            let now: Fingerprint = match what {
                Found::Absent => Fingerprint::Absent,
                Found::Closed => Fingerprint::Closed,
                Found::Is(_) | Found::Unsteady => continue,
            };
            self.withdraw(path, now).with_context(|| context(path))?;
        }
        let (mut progress, mut has_more) = (Progress::on_terminal(), false);
        for (done, (path, what)) in found.iter().enumerate() {
            progress.show("copying the workspace", done, found.len());
            if let Found::Is(stat) = what {
                has_more |= self.bring(path, stat).with_context(|| context(path))?;
                self.real.settle(path, stat);
            }
        }
        Ok(has_more)
    }

    /// Returns what the copy has at `path`, which the user's change is about to replace. If the session changed the
    /// path too, a conflict is noted.
    fn note_overwrite(&mut self, path: &Path, now: &Fingerprint) -> io::Result<Fingerprint> {
        let present: Fingerprint = self.copy.side.fingerprint(path)?;
        if present != self.baseline(path).copy && present != *now && !self.reported.contains_key(path) {
            let reason: String = "it was changed in the workspace too, and that version stays".to_owned();
            self.overwritten.push(Conflict { path: path.to_owned(), reason });
        }
        Ok(present)
    }

    /// Removes `path` from the copy, because it is gone from the workspace or must no longer be copied.
    fn withdraw(&mut self, path: &Path, now: Fingerprint) -> io::Result<()> {
        let baseline = self.baseline(path);
        if baseline.real == now {
            return Ok(());
        }
        if baseline.copy != Fingerprint::Absent {
            let present: Fingerprint = self.note_overwrite(path, &Fingerprint::Absent)?;
            self.copy.side.remove(path, present == Fingerprint::Directory)?;
        }
        self.set_baseline(path, now, Fingerprint::Absent);
        Ok(())
    }

    /// Copies one path from the workspace. Returns whether one of its parent directories had to be recreated.
    fn bring(&mut self, path: &Path, stat: &Stat) -> io::Result<bool> {
        let known: Option<Fingerprint> = self.base.get(path).map(|baseline| baseline.real.clone());
        // A new file is not hashed here. It is read only once, while it is copied.
        let now: Fingerprint =
            if known.is_none() && stat.is_file() { Fingerprint::Special } else { self.real.side.fingerprint(path)? };
        if known.as_ref() == Some(&now) {
            return Ok(false);
        }
        let above: &Path = path.parent().unwrap_or(path);
        let was_blocked: bool = self.clear_way(above)?;
        let directory = self.copy.side.make_directory(above)?;
        match (self.note_overwrite(path, &now)?, &now) {
            (Fingerprint::Absent, _) | (Fingerprint::Directory, Fingerprint::Directory) => {}
            (Fingerprint::Directory, _) => self.copy.side.remove_tree(path)?,
            (_, Fingerprint::File { .. } | Fingerprint::Special) => {}
            _ => _ = self.copy.side.remove(path, false)?,
        }
        let (real, copy): (Fingerprint, Fingerprint) = match now {
            Fingerprint::Directory => {
                self.copy.side.make_directory(path).map(|_| (Fingerprint::Directory, Fingerprint::Directory))?
            }
            Fingerprint::Symlink { target } => {
                let in_copy: PathBuf = self.target_in_copy(path, &target);
                Draft::symlink(directory, copy_name(), &in_copy)?
                    .install(path.file_name().unwrap_or_default(), true)?;
                (Fingerprint::Symlink { target }, Fingerprint::Symlink { target: in_copy })
            }
            Fingerprint::Absent | Fingerprint::Closed => (now, Fingerprint::Absent),
            Fingerprint::File { .. } | Fingerprint::Special => self.bring_file(path, stat, directory)?,
        };
        self.set_baseline(path, real, copy);
        Ok(was_blocked)
    }

    fn bring_file(
        &mut self,
        path: &Path,
        stat: &Stat,
        directory: std::os::fd::OwnedFd,
    ) -> io::Result<(Fingerprint, Fingerprint)> {
        // Only the inode that the filter checked may be copied, because another file may have taken its name since.
        let source = self.real.side.find(path)?.filter(|(_, now)| now.id == stat.id && stat.mode & 0o444 != 0);
        match source.as_ref().map(|source| draft_copy(directory, source)) {
            Some(Ok((mut draft, fingerprint, file))) => {
                if let Some((handle, now)) = &source {
                    Attributes::behind(handle)?.give_to(&file)?;
                    file.set_permissions(Permissions::from_mode(now.mode & 0o777))?;
                }
                // So that a build in the copy is as incremental as in the workspace.
                file.set_modified(time_of(stat.modified))?;
                draft.install(path.file_name().unwrap_or_default(), true)?;
                Ok((fingerprint.clone(), fingerprint))
            }
            Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
            _ => self
                .copy
                .side
                .remove(path, false)
                .map(|_| (Fingerprint::Closed, Fingerprint::Absent))
                .map_err(Into::into),
        }
    }

    /// Removes any non-directory that the session put in place of this directory or one of its ancestors. Returns
    /// whether there was one.
    fn clear_way(&mut self, directory: &Path) -> io::Result<bool> {
        let mut is_blocked: bool = false;
        if self.copy.side.directory(directory).is_ok() {
            return Ok(is_blocked);
        }
        for above in directory.ancestors().filter(|above| !above.as_os_str().is_empty()) {
            if self.copy.side.find(above)?.is_some_and(|(_, stat)| !stat.is_dir()) {
                self.copy.side.remove(above, false)?;
                // Otherwise the files that the directory held would now appear to have been deleted.
                for path in subtree(&self.base, above).map(|(path, _)| path.clone()).collect::<Vec<PathBuf>>() {
                    self.set_baseline(&path, Fingerprint::Absent, Fingerprint::Absent);
                }
                self.real.rescan_all();
                is_blocked = true;
            }
        }
        Ok(is_blocked)
    }

    /// Translates a symlink's target for the copy. A link into the workspace then points into the copy, and a link out
    /// of the workspace still points to the same place.
    fn target_in_copy(&self, link: &Path, target: &Path) -> PathBuf {
        let directory: PathBuf = self.real.side.absolute(link.parent().unwrap_or(link));
        let whole: PathBuf = paths::join(&directory, paths::bytes(target));
        match self.path_map.to_copy(&whole) {
            Some(_) if target.is_relative() => target.to_owned(),
            Some(path_in_copy) => path_in_copy,
            None => whole,
        }
    }
}
