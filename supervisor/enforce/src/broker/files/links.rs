//! Tracks hard links, so that a protected file cannot be reached through another of its names.
//!
//! The kernel cannot list the names of an inode, so they have to be searched for. A search holds no lock that blocks
//! other calls. Its results are cached, so that work on many hard-linked files walks each tree once.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use base::{files, paths, text};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use parking_lot::{Mutex, RwLock};
use policy::Rule;
use policy::files::{Access, Assume, FilePolicy};
use policy::rule::Remedy;
use rustc_hash::{FxHashMap, FxHashSet};
use sys::fs::{self, FileId, Stat};

use super::Files;
use super::rename::Move;
use crate::broker::call::Call;
use crate::broker::resolve::Node;
use crate::broker::wait::Wait;
use crate::broker::{Outcome, Stop};
use crate::{abort, hard_links};

/// The margin for comparing a ctime with the current time. File times come from a coarse clock that lags behind.
const CLOCK_SLACK: Duration = Duration::from_millis(20);

static SHARED_FILE: Rule = Rule::block(
    "shared-file",
    "the file has another name outside the writable directories, and would change there too",
    Remedy::By("replace it with a copy first (cp FILE new; mv new FILE), or grant the other name with --write"),
);

/// When a search began.
#[derive(Clone, Copy)]
struct Search {
    started: Instant,
    /// The search has seen every name of a file whose ctime is earlier than this, in nanoseconds since the epoch.
    covers_until: i64,
}

impl Search {
    fn begin() -> Self {
        let time = (SystemTime::now() - CLOCK_SLACK).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { started: Instant::now(), covers_until: time.as_nanos() as i64 }
    }

    /// A search that began after the call came in has seen every name that the caller could know of.
    fn is_after(&self, call: &Call<'_>) -> bool {
        self.started >= call.received
    }
}

#[derive(Default)]
struct Known {
    /// Protected files, with the names under which they were seen.
    protected: FxHashMap<FileId, Vec<PathBuf>>,
    protected_search: Option<Search>,
    /// Files to which the session added a link. They were judged at that time, so they need no new search.
    linked: FxHashSet<FileId>,
    /// Files that the session changed in place, with their link counts. The change updated their ctime, which would
    /// otherwise trigger a new search.
    changed: FxHashMap<FileId, u32>,
    /// The names seen for each file with several links. A name may be stale, so it is checked before use.
    names: FxHashMap<FileId, BTreeSet<PathBuf>>,
    /// The directory trees that have been searched to fill `names`.
    name_searches: FxHashMap<PathBuf, Search>,
}

pub struct Links {
    known: RwLock<Known>,
    /// Calls that need the same search wait for one another, and the later ones find it done.
    searching: Mutex<()>,
}

fn is_name_of(path: &Path, id: FileId) -> bool {
    Node::at(path).is_ok_and(|node| node.stat.id == id)
}

fn has_secret_name(policy: &FilePolicy, path: &Path) -> bool {
    policy.is_guarded(path) && !policy.decide(path, Access::Read, &Assume(false)).allows()
}

impl Known {
    fn add_protected(&mut self, id: FileId, path: &Path) {
        let names: &mut Vec<PathBuf> = self.protected.entry(id).or_default();
        if !names.iter().any(|name| name == path) {
            names.push(path.to_owned());
        }
    }

    fn drop_name(&mut self, id: FileId, name: &Path) {
        if let Some(names) = self.names.get_mut(&id) {
            names.remove(name);
        }
    }
}

impl Links {
    /// Records the inodes of the secrets at the top of the workspace, so that they stay protected even if a process
    /// outside the session renames them. [`Files::pin_if_secret`] adds the others.
    pub fn new(policy: &FilePolicy) -> Self {
        let links = Self { known: RwLock::default(), searching: Mutex::default() };
        let entries = files::list(&policy.workspace).unwrap_or_default().into_iter().filter(|entry| !entry.is_dir);
        links.protect(entries.map(|entry| entry.path).filter(|path| has_secret_name(policy, path)));
        links
    }

    fn protect(&self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if let Some(stat) = fs::stat_at(AT_FDCWD, &path).ok().filter(Stat::is_file) {
                self.known.write().add_protected(stat.id, &path);
            }
        }
    }

    pub fn is_protected(&self, id: FileId) -> bool {
        self.known.read().protected.get(&id).is_some_and(|names| !names.is_empty())
    }

    pub fn copied(&self, old: FileId, new: FileId) {
        let mut known = self.known.write();
        for name in known.protected.get(&old).cloned().unwrap_or_default() {
            known.add_protected(new, &name);
        }
    }

    pub fn linked(&self, node: &Node, new: &Path) {
        let mut known = self.known.write();
        known.linked.insert(node.stat.id);
        known.names.entry(node.stat.id).or_default().extend([node.path.clone(), new.to_owned()]);
    }

    /// Notes that the session is changing a file that has been judged under all of its names.
    pub fn changing(&self, stat: &Stat) {
        if stat.is_file() && stat.links > 1 {
            self.known.write().changed.insert(stat.id, stat.links);
        }
    }

    /// The names of a file that are known without a search.
    pub fn known_names(&self, node: &Node) -> Vec<PathBuf> {
        let mut names: BTreeSet<PathBuf> = self.known.read().names.get(&node.stat.id).cloned().unwrap_or_default();
        names.insert(node.path.clone());
        names.into_iter().collect()
    }

    pub(super) fn moved(&self, policy: &FilePolicy, moves: &[Move]) {
        let mut known = self.known.write();
        // All old names are removed first, because after `RENAME_EXCHANGE` one may be the new name of another link.
        for Move { stat, old, is_free, .. } in moves {
            known.drop_name(stat.id, old);
            if let Some(names) = known.protected.get_mut(&stat.id).filter(|_| *is_free) {
                names.retain(|name| name != old);
            }
        }
        for Move { stat, new, .. } in moves.iter().filter(|moved| moved.stat.is_file()) {
            if stat.links > 1 || known.names.contains_key(&stat.id) {
                known.names.entry(stat.id).or_default().insert(new.clone());
            }
            // A search that runs at this moment can miss a secret whose directory moves, and would count as complete.
            if stat.links > 1 && policy.is_guarded(new) {
                known.add_protected(stat.id, new);
            }
        }
    }

    pub fn unlinked(&self, node: &Node) {
        let mut known = self.known.write();
        known.changed.remove(&node.stat.id);
        if node.stat.links <= 1 {
            known.linked.remove(&node.stat.id);
            known.names.remove(&node.stat.id);
            known.protected.remove(&node.stat.id);
        }
        known.drop_name(node.stat.id, &node.path);
    }

    /// `wanted` may have only one name left, and be reached through a descriptor under a name that it has lost.
    fn search_names(&self, root: &Path, wanted: FileId, wanted_since: Instant) {
        let _alone = self.searching.lock();
        if self.known.read().name_searches.get(root).is_some_and(|search| search.started >= wanted_since) {
            return;
        }
        let search: Search = Search::begin();
        files::search(root, |entry| {
            let stat: Option<Stat> = (!entry.is_dir).then(|| fs::stat_at(AT_FDCWD, &entry.path).ok()).flatten();
            if let Some(stat) = stat.filter(|stat| stat.is_file() && (stat.links > 1 || stat.id == wanted)) {
                self.known.write().names.entry(stat.id).or_default().insert(entry.path.clone());
            }
            true
        });
        self.known.write().name_searches.insert(root.to_owned(), search);
    }
}

impl Files {
    /// If `name` is that of a secret, the user's file at `path` stays protected under any name that it gets. Returns
    /// whether it does.
    pub fn pin_if_secret(&self, name: &Path, path: &Path) -> bool {
        let policy: &FilePolicy = &self.session.policy.files;
        // Programs replace their files in the home by way of names that are closed, and so does the broker anywhere.
        let counts: bool = paths::within(path, &policy.workspace) && !base::random::is_draft_name(paths::name(name));
        let stat = (counts && has_secret_name(policy, name)).then(|| fs::stat_at(AT_FDCWD, path).ok());
        // The broker makes a new file when it puts the real values back into one that the session has written.
        let is_users = |stat: &Stat| !self.origins.made(stat) || self.session.vault.has_masked_in(name);
        let secret: Option<Stat> = stat.flatten().filter(|stat| stat.is_file() && is_users(stat));
        secret.inspect(|stat| self.links.known.write().add_protected(stat.id, name)).is_some()
    }

    /// The same for a file in which secrets have just been masked.
    pub(super) fn pin(&self, node: &Node) {
        self.links.known.write().add_protected(node.stat.id, &node.path);
    }

    /// The other names of `node` that a rule may protect.
    pub(super) fn protected_names(&self, call: &Call<'_>, node: &Node) -> Outcome<Vec<PathBuf>> {
        let (stat, policy) = (&node.stat, &call.session.policy.files);
        let is_shared: bool = stat.is_file() && stat.links > u32::from(!node.unlinked);
        let is_installed = || policy.system.contains(&node.path) && !policy.is_writable(&node.path);
        let may_have_more: bool = is_shared && !self.origins.made(stat) && !is_installed();
        let known = self.links.known.read();
        // A new grant can add a tree that the last search left out.
        let is_covered = |search: Search| {
            stat.changed < search.covers_until && search.started >= call.session.policy.since() || search.is_after(call)
        };
        if may_have_more
            && !known.protected_search.is_some_and(is_covered)
            && !known.linked.contains(&stat.id)
            && known.changed.get(&stat.id) != Some(&stat.links)
        {
            return Err(self.search_protected(call.received));
        }
        let mut names: Vec<PathBuf> =
            known.protected.get(&stat.id).into_iter().flatten().filter(|name| **name != node.path).cloned().collect();
        drop(known);
        // An editor saves `.env.example` by way of a name such as `.env.example.tmp`.
        let is_temporary =
            |name: &Path| paths::bytes(name).starts_with(paths::bytes(&node.path)) && policy.exempts(&node.path, name);
        // A former name adds nothing if the file is masked under its present one, or if the secrets have been taken out.
        if stat.links == 1 && !node.unlinked {
            names.retain(|name| {
                !(self.has_mask(call, &node.path) || is_temporary(name) || self.is_free_of_secrets(call, name, node))
            });
        }
        Ok(names)
    }

    /// Makes the call wait for a search for protected hard links. The search is slow, and runs only once the session
    /// meets a hard link that it did not create.
    fn search_protected(&self, wanted_since: Instant) -> Stop {
        let (links, unconfined, session) = (self.links.clone(), self.unconfined.clone(), self.session.clone());
        Stop::Wait(Wait::Work(Box::new(move || {
            let _alone = links.searching.lock();
            if links.known.read().protected_search.is_some_and(|search| search.started >= wanted_since) {
                return;
            }
            let search: Search = Search::begin();
            // Landlock denies most of these directories to the broker, so an unconfined thread searches them.
            let found: Option<Vec<PathBuf>> =
                unconfined.search(move || hard_links::guarded_names(&session.policy.files));
            links.protect(found.unwrap_or_else(|| abort("the search for hard links has failed")));
            links.known.write().protected_search = Some(search);
        })))
    }

    /// Returns every other name of a file that is about to change in place. The change is refused unless all are found.
    pub(super) fn other_names(&self, call: &Call<'_>, node: &Node) -> Outcome<Vec<PathBuf>> {
        let wanted: usize = node.stat.links.saturating_sub(u32::from(!node.unlinked)) as usize;
        if !node.stat.is_file() || wanted == 0 {
            return Ok(Vec::new());
        }
        let mut names: Vec<PathBuf> = self.links.known_names(node);
        names.retain(|name| *name != node.path);
        let remembered: usize = names.len();
        names.retain(|name| is_name_of(name, node.stat.id));
        if names.len() >= wanted {
            return Ok(names);
        }
        let policy: &FilePolicy = &call.session.policy.files;
        // Trees that contain the file are searched first. State directories, such as a large package store, come last.
        let mut roots: Vec<&Path> =
            policy.write.trees().iter().chain(policy.state.trees()).map(PathBuf::as_path).collect();
        roots.extend(policy.temp_entry(&node.path));
        roots.sort_by_key(|root| !paths::within(&node.path, root));
        // Another process may have renamed a directory above one of the names, which does not update the file's ctime.
        let has_lost_name: bool = names.len() < remembered || node.unlinked;
        let is_covered =
            |search: &Search| search.is_after(call) || !has_lost_name && node.stat.changed < search.covers_until;
        let known = self.links.known.read();
        let unsearched: Option<&Path> =
            roots.into_iter().find(|root| !known.name_searches.get(*root).is_some_and(is_covered));
        drop(known);
        let Some(root) = unsearched.map(Path::to_owned) else {
            self.links.known.write().names.insert(node.stat.id, names.into_iter().collect());
            return Err(call.refuse("write", text::path(&node.path), &SHARED_FILE, Errno::EACCES));
        };
        let (links, id, since) = (self.links.clone(), node.stat.id, call.received);
        Err(Stop::Wait(Wait::Work(Box::new(move || links.search_names(&root, id, since)))))
    }
}
