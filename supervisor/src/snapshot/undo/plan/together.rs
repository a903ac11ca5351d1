//! Corrects the verdicts on single paths for what must go back together: a database, a repository, and a directory with
//! what it holds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::logging::LogError;
use base::paths::git_directory_of;
use base::{files, paths, text};
use store::state::State;

use super::{Planner, Verdict};
use crate::snapshot::history::History;
use crate::snapshot::undo::{Action, Conflict, Reason, database, git_directory};

impl Planner<'_> {
    pub(super) fn check_databases(&mut self, order: &[u32]) {
        for &index in order {
            let history: &History = &self.histories[index];
            let is_file: bool = history.last.file().or(history.first.file()).is_some();
            let may_be_database: bool = is_file && !history.is_rebuildable && git_directory_of(&history.path).is_none();
            if may_be_database
                && self.goes(index)
                && let Some(reason) = self.database_obstacle(&history.path)
                && (self.vacated.contains(&index) || !self.histories.needs_only_mode(index, &history.first))
            {
                self.keep(index, reason);
            }
        }
    }

    /// A part of the database that someone else has changed no longer fits the old state of the rest.
    /// `--force` helps only if it puts that part back too.
    fn database_obstacle(&self, path: &Path) -> Option<Reason> {
        let started: SystemTime = self.session.record.start_time();
        database::members(path).find_map(|member| {
            let found: std::fs::Metadata = member.symlink_metadata().ok().filter(|found| found.is_file())?;
            if self.has_writer(&member) {
                return Some(Reason::OpenForWriting);
            }
            let holds_data: bool = found.len() > 0 && !database::is_shared_memory(&member);
            let is_newer: bool = found.modified().is_ok_and(|modified| modified > started);
            let is_others: bool = match self.histories.find(&member).filter(|&index| self.histories[index].is_changed) {
                Some(index) => {
                    let History { first, last, .. } = &self.histories[index];
                    let is_put_back = || self.goes(index) || self.histories.contents.is_same(&member, first, last);
                    self.histories.outside_changes(index).next().is_some() && !(self.is_forced && is_put_back())
                }
                None => is_newer,
            };
            let name = || text::relative(&member, &self.session.record.workspace);
            (holds_data && is_others).then(|| Reason::DatabaseChanged(name()))
        })
    }

    pub(super) fn check_repositories(&mut self, order: &[u32]) {
        let mut by_directory: BTreeMap<&Path, Vec<u32>> = BTreeMap::new();
        for &index in order.iter().filter(|&&index| !self.is_forced && self.goes(index)) {
            if let Some(directory) = git_directory_of(&self.histories[index].path) {
                by_directory.entry(directory).or_default().push(index);
            }
        }
        let started: SystemTime = self.session.record.start_time();
        by_directory.retain(|directory, steps| !git_directory::can_go_back(directory, steps, &self.histories, started));
        for index in by_directory.into_values().map(|steps| steps[0]).collect::<Vec<u32>>() {
            self.keep(index, Reason::Conflict(Conflict::Whole));
        }
    }

    pub(super) fn repositories_with_lost_stash(&self, order: &[u32]) -> Vec<PathBuf> {
        let mut directories: Vec<&Path> =
            order.iter().filter_map(|&index| git_directory_of(&self.histories[index].path)).collect();
        directories.dedup();
        directories.retain(|directory| git_directory::has_lost_stash(directory, &self.histories));
        directories.into_iter().map(Path::to_owned).collect()
    }

    /// If the git directory stays as it is, so does its working tree at `top`.
    pub(super) fn tie_working_tree(&mut self, top: &Path, directory: &Path, why: &str, order: &[u32]) {
        let is_inside = |index: u32, top: &Path| paths::within(&self.histories[index].path, top);
        if !order.iter().any(|&it| is_inside(it, directory) && self.causes.contains_key(&self.groups.id(it))) {
            return;
        }
        let tied: Vec<u32> = order.iter().copied().filter(|&index| self.goes(index) && is_inside(index, top)).collect();
        let name: String = text::relative(directory, &self.session.record.workspace);
        for index in tied {
            self.keep(index, Reason::TiedTo(format!("{name}, {why}")));
        }
        self.check_directories(order);
    }

    /// Someone else may have put a file into a directory that the session made. If that file is to come back, the
    /// directory stays, or is made again if the session itself removed it.
    pub(super) fn provide_directories(&mut self, order: &[u32]) {
        for &index in order.iter().rev() {
            let history: &History = &self.histories[index];
            let is_needed: bool = self.goes(index) && !history.first.is_absent() && history.last.is_absent();
            let mut child: u32 = index;
            while is_needed
                && let Some(parent) = self.histories[child].path.parent().and_then(|path| self.histories.find(path))
                && self.histories[parent].first.is_absent()
                && self.verdicts[parent as usize] != Verdict::Keep
                && git_directory_of(&self.histories[parent].path).is_none()
            {
                let removed: Option<u16> = self.histories.removed_modes.get(&parent).copied();
                if self.histories[parent].last.is_directory() {
                    self.verdicts[parent as usize] = Verdict::Nothing;
                } else if let Some(mode) = removed.filter(|_| !self.changed_since.contains(&parent)) {
                    self.histories[parent].first = State::Directory(mode);
                    self.verdicts[parent as usize] = Verdict::Go(Action::Restore);
                }
                child = parent;
            }
        }
    }

    /// A directory goes only if all that it holds does, and a file comes back only into a directory.
    /// Keeping one path can keep its group, and so further directories.
    pub(super) fn check_directories(&mut self, order: &[u32]) {
        let mut kept_groups: Option<usize> = None;
        while kept_groups.replace(self.causes.len()) != Some(self.causes.len()) {
            for &index in order.iter().rev() {
                if self.goes(index) && !self.can_be_emptied(index) {
                    self.keep(index, Reason::HoldsMore);
                }
            }
            for &index in order {
                if self.goes(index) && !self.histories[index].first.is_absent() && !self.will_have_directory(index) {
                    self.keep(index, Reason::NoDirectory);
                }
            }
        }
    }

    fn can_be_emptied(&self, index: u32) -> bool {
        let history: &History = &self.histories[index];
        if !history.last.is_directory() || history.first.is_directory() {
            return true;
        }
        // The listing fails too if this does.
        self.histories.contents.tree.borrow_mut().open_up(&history.path, 0o500).log_error();
        let goes = |entry: &files::Entry| {
            self.histories.find(&entry.path).is_some_and(|inner| self.goes(inner) && self.outcome(inner).is_absent())
        };
        files::list(&history.path).is_ok_and(|entries| entries.iter().all(goes))
    }

    fn will_have_directory(&self, index: u32) -> bool {
        let Some(parent) = self.histories[index].path.parent() else { return false };
        match self.histories.find(parent).filter(|&parent| self.goes(parent)) {
            Some(parent) => self.outcome(parent).is_directory(),
            None if !self.histories[index].last.is_absent() => true,
            None => self.histories.contents.tree.borrow_mut().look(parent).is_ok_and(|state| state.is_directory()),
        }
    }
}
