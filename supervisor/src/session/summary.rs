//! What the user reads on stderr when a session ends.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base::paths::git_directory_of;
use base::state::SessionDir;
use base::text::{more, say};
use base::{files, paths, text};
use enforce::held::{self, Held, HeldStore};
use policy::files::Assume;
use policy::masks::placeholders_in;
use policy::path_set::PathSet;
use profile::git;
use store::{Change, Kind};
use trail::Entry;

use super::LiveSession;

/// How many paths are named in a list and in one line, and how many targets of one rule.
const SHOWN_CHANGES: usize = 8;
const CHANGES_IN_LINE: usize = 3;
const SHOWN_TARGETS: usize = 4;
/// A larger file is not taken for the copy of a masked one.
const MAX_SEARCHED: u64 = 1 << 20;

pub fn print(
    session: &LiveSession,
    directory: &SessionDir,
    changes: anyhow::Result<Vec<Change>>,
    (notable, git): (&PathSet, &git::Settings),
    quiet: bool,
) {
    if let Some(error) = session.trail.failure() {
        say(&format!("the audit trail could not be written ({error}), so some actions were refused"));
    }
    let changes = changes.inspect_err(|error| say(&format!("cannot list the changes: {error:#}")));
    let workspace = &session.policy.files.workspace;
    // The programs that wrote these got no error, so they are named even with `--quiet`. So is a write that was
    // refused at its close.
    let held: Option<Vec<String>> = held(directory, &session.trail.refusals());
    let mut refusals: Vec<(Entry, usize)> = session.trail.refusals();
    refusals.retain(|(entry, _)| !entry.is_held() && (!quiet || entry.call == "close"));
    let changes: Vec<Change> = changes.unwrap_or_default();
    let mut changed: Option<Vec<String>> = changed(&changes, workspace, notable);
    // `diff` leaves git's own files out, and the user's next push may go there.
    let is_config = |it: &Change| git_directory_of(&it.path).is_some() && paths::name(&it.path).starts_with(b"config");
    if let Some(lines) = changed.as_mut().filter(|_| changes.iter().any(is_config)) {
        let all: Vec<String> = git.new_destinations();
        let shown = all.iter().take(SHOWN_CHANGES).map(|it| text::shorten(&text::escape(it.as_bytes()), 200));
        lines.extend(shown.map(|it| format!("  {it}  (a push can go there: check it)")));
        lines.extend(more(all.len(), SHOWN_CHANGES, "  "));
    }
    if let Some(lines) = changed.as_mut().filter(|_| session.trail.has_pushed()) {
        lines[0] += "; what was pushed stays on the remote";
    }
    match (&mut changed, unsaved(directory)) {
        (Some(lines), Some(unsaved)) => lines[0] += &format!("; {unsaved}"),
        (_, unsaved) => changed = changed.or(unsaved.map(|line| vec![line])),
    }
    let copies: Option<Vec<String>> = masked_copies(session, directory, &changes);
    let parts = [changed.filter(|_| !quiet), refused(&refusals, workspace), held, copies];
    parts.into_iter().flatten().for_each(|lines| say(&lines.join("\n")));
}

/// Names the files to which placeholders were copied. The user might take one for a backup of the real values.
fn masked_copies(session: &LiveSession, directory: &SessionDir, changes: &[Change]) -> Option<Vec<String>> {
    let has_mask = |path: &Path| session.policy.files.mask_of(path, false, &Assume(false)).is_some();
    // In a masked file, the placeholder of any session takes the place of a secret.
    let has_one = |path: &Path, content: &[u8]| {
        placeholders_in(content).any(|place| session.vault.has_masked(&content[place]) || has_mask(path))
    };
    let written = changes.iter().filter(|it| it.kind != Kind::Deleted && git_directory_of(&it.path).is_none());
    let landed = written
        .filter(|it| session.vault.has_masked_any() || has_mask(&it.path))
        .filter(|it| files::read_small(&it.path, MAX_SEARCHED).is_ok_and(|content| has_one(&it.path, &content)));
    let is_copy = |held: &Held| match &held.change {
        held::Change::Whole { new, .. } => held.masked.iter().chain(new).any(|new| has_one(&held.path, &new.0)),
        held::Change::Keys { changes, .. } => {
            changes.iter().flat_map(|it| &it.to).any(|to| has_one(&held.path, to.as_bytes()))
        }
    };
    let held = HeldStore::of_session(directory).list().0.into_iter().filter(is_copy).map(|held| held.path);
    let all: BTreeSet<PathBuf> = landed.map(|change| change.path.to_path_buf()).chain(held).collect();
    let shown = all.iter().take(SHOWN_CHANGES).map(|path| text::relative(path, &directory.record.workspace));
    let names: Vec<String> = shown.chain(more(all.len(), SHOWN_CHANGES, "")).collect();
    (!all.is_empty()).then(|| vec![format!("copied with placeholders in place of your secrets: {}", names.join(", "))])
}

/// Names the rebuildable directories that the session has changed. Their code runs later, and `diff` does not show it.
fn unsaved(session: &SessionDir) -> Option<String> {
    let mut directories: Vec<PathBuf> = store::unsaved::directories(session);
    // The outermost come first, since each package has a directory of bytecode.
    directories.sort_by_key(|it| (it.starts_with(&session.record.workspace), it.iter().count()));
    let shown = directories.iter().take(CHANGES_IN_LINE).map(|it| text::relative(it, &session.record.workspace));
    let names: Vec<String> = shown.chain(more(directories.len(), CHANGES_IN_LINE, "")).collect();
    (!names.is_empty()).then(|| format!("changed, and not saved for undo: {}", names.join(", ")))
}

fn held(directory: &SessionDir, events: &[(Entry, usize)]) -> Option<Vec<String>> {
    let (all, damage) = HeldStore::of_session(directory).list();
    let apply: &str = if all.first()?.is_staged { "apply --allow PATH" } else { "apply" };
    let count: String = text::count(all.len(), "change");
    let mut lines = vec![format!("{count} held back; `supervise diff` shows and `supervise {apply}` lands that")];
    let mut last_rule: &str = "";
    for one in all.iter().take(SHOWN_CHANGES) {
        if std::mem::replace(&mut last_rule, &one.rule) != one.rule {
            let reason = events.iter().find(|(entry, _)| entry.is_held() && entry.rule == one.rule);
            let reason: Option<&str> = reason.and_then(|(entry, _)| entry.refusal.as_ref()?.reason.split(" (").next());
            lines.push(format!("  rule {}: {}", one.rule, reason.unwrap_or(one.reason())));
        }
        let keys: Vec<String> = match &one.change {
            held::Change::Keys { changes, .. } => changes.iter().map(|change| change.key.join(".")).collect(),
            held::Change::Whole { .. } => one.masked.iter().map(|_| "(with your real secrets)".to_owned()).collect(),
        };
        let keys: String = text::shorten(&text::escape(keys.join(", ").as_bytes()), 100);
        lines.push(
            format!("    {}  {keys}", text::relative(&one.path, &directory.record.workspace)).trim_end().to_owned(),
        );
    }
    lines.extend(more(all.len(), SHOWN_CHANGES, "  ").into_iter().chain(damage));
    Some(lines)
}

/// Prints a hint if the placeholder for an API key was never used. Call it when the command has failed.
pub fn point_at_unused_key(session: &LiveSession) {
    if let Some(name) = session.network.unused_keys().first() {
        say(&format!(
            "${name} held a placeholder, which was never used; if the agent has its own base URL, see `--env {name}`"
        ));
    }
}

fn changed(changes: &[Change], workspace: &Path, notable: &PathSet) -> Option<Vec<String>> {
    let (in_git, plain): (Vec<&Change>, Vec<&Change>) =
        changes.iter().partition(|change| git_directory_of(&change.path).is_some());
    // A directory is listed only if no other change lies below it.
    let leaves = plain
        .iter()
        .enumerate()
        .filter(|(index, change)| !plain.get(index + 1).is_some_and(|next| next.path.starts_with(&change.path)));
    let plain: Vec<&Change> = leaves.map(|(_, change)| *change).collect();
    let what = match (plain.len(), in_git.is_empty()) {
        (0, true) => return None,
        (0, false) => "git's own files".to_owned(),
        (count, true) => text::count(count, "file"),
        (count, false) => format!("{} and git's own files", text::count(count, "file")),
    };
    let runs_later = |change: &Change| change.kind != Kind::Deleted && notable.contains(&change.path);
    let (to_check, others): (Vec<&Change>, Vec<&Change>) = plain.into_iter().partition(|change| runs_later(change));
    let describe = |change: &Change| format!("{} {}", change.kind, text::relative(&change.path, workspace));
    let mut named: Vec<String> =
        others.iter().take(CHANGES_IN_LINE).map(|it| text::shorten(&describe(it), 100)).collect();
    named.extend(more(others.len(), CHANGES_IN_LINE, ""));
    let named: String = if named.is_empty() { String::new() } else { format!(": {}", named.join(", ")) };
    let mut lines: Vec<String> = vec![format!("{what} changed; `supervise undo` takes it back{named}")];
    lines
        .extend(to_check.iter().take(SHOWN_CHANGES).map(|it| format!("  {}  (can run later: check it)", describe(it))));
    lines.extend(more(to_check.len(), SHOWN_CHANGES, "  "));
    Some(lines)
}

fn refused(refusals: &[(Entry, usize)], workspace: &Path) -> Option<Vec<String>> {
    let total: usize = refusals.iter().map(|(_, count)| count).sum();
    let mut lines = vec![format!("{} refused; `supervise why` has the details", text::count(total, "action"))];
    let inside = format!("{}/", text::path(workspace));
    let mut done: Vec<&str> = Vec::new();
    for (first, _) in refusals {
        let Some(refusal) = first.refusal.as_ref().filter(|_| !done.contains(&&*first.rule)) else { continue };
        done.push(&first.rule);
        lines.push(format!("  rule {}: {}", first.rule, text::shorten(&refusal.reason, 300)));
        let same: Vec<&(Entry, usize)> = refusals.iter().filter(|(entry, _)| entry.rule == first.rule).collect();
        for (entry, count) in same.iter().take(SHOWN_TARGETS) {
            let target = entry.shown().strip_prefix(&inside).unwrap_or(entry.shown());
            let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
            lines.push(format!("    {} {}{times}", entry.action, text::shorten(target, 160)));
        }
        lines.extend(more(same.len(), SHOWN_TARGETS, "    "));
        lines.extend(refusal.instead.iter().map(|instead| format!("    instead: {instead}")));
        let mut permits: Vec<&String> = Vec::new();
        for other in same.iter().take(SHOWN_TARGETS).flat_map(|(entry, _)| &entry.refusal) {
            permits.extend((!permits.contains(&&other.permit)).then_some(&other.permit));
        }
        lines.extend(permits.iter().map(|permit| format!("    to permit: {permit}")));
    }
    (total > 0).then_some(lines)
}
