//! The changes that a session made to mixed files and that were held back: how they look, and how they land.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use base::draft::Draft;
use base::random::draft_name;
use base::state::SessionDir;
use base::{files, paths, proc, text};
use bstr::ByteSlice;
use enforce::gate::{self, Gate, Permit};
use enforce::held::{Change, Content, Held, HeldStore};
use enforce::tasks::Caller;
use inspect::ParserPool;
use nix::fcntl::OFlag;
use policy::Policy;
use policy::inspection::Inspector;
use policy::landing::RELEASED;
use policy::masks::placeholders_in;
use policy::mixed::{KeyChange, MAX_SIZE};
use store::Kind;
use sys::fs::Stat;

use crate::snapshot::diff::{Blob, blob_of};
use crate::stage::{ApplyLog, Side};

const CHANGED_MEANWHILE: &str = "it has changed since, in the same place";

/// A held change, set against the file as it is now.
pub struct Pending {
    held: Held,
    /// Where the file is today. The workspace may have been moved.
    pub path: PathBuf,
    seen: Option<Stat>,
    old: Option<Vec<u8>>,
    new: Option<Vec<u8>>,
    /// Why it cannot land. `old` and `new` then show what the session had in mind.
    pub conflict: Option<String>,
}

/// The changes of `session` that still differ from the files, and a sentence for each record that cannot be read.
pub fn pending(session: &SessionDir) -> anyhow::Result<(Vec<Pending>, Vec<String>)> {
    let (all, damage) = HeldStore::of_session(session).list();
    if all.is_empty() {
        return Ok((Vec::new(), damage));
    }
    let (parsers, root) = (ParserPool::new(None)?, Side::open(Path::new("/"), false)?);
    let found = all.into_iter().map(|held| Pending::new(held, session, &root, &parsers));
    Ok((found.filter(|one| one.conflict.is_some() || !one.is_done()).collect(), damage))
}

/// Names exactly these changes, so that what lands can be tied to what a person has read.
pub fn digest(changes: &[Pending]) -> String {
    let parts: Vec<_> = changes.iter().map(|one| (&one.path, one.mode(), &one.old, &one.new)).collect();
    base::sha256::digest(format!("{parts:?}").as_bytes())
}

fn below_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

impl Pending {
    fn new(held: Held, session: &SessionDir, root: &Side, parsers: &dyn Inspector) -> Self {
        let moved: Option<&[u8]> = session.moved_from.as_ref().and_then(|old| paths::below(&held.path, old));
        let path: PathBuf = moved.map_or(held.path.clone(), |inside| paths::join(&session.record.workspace, inside));
        let mut pending = Self { held, path, seen: None, old: None, new: None, conflict: None };
        pending.conflict = pending.compare(root, parsers).err().map(|error| text::escape(error.to_string().as_bytes()));
        pending
    }

    fn compare(&mut self, root: &Side, parsers: &dyn Inspector) -> io::Result<()> {
        let bytes = |content: &Option<Content>| content.clone().map(|content| content.0);
        if let Change::Whole { old, new } = &self.held.change {
            (self.old, self.new) = (bytes(old), bytes(new));
        }
        let found = root.find(below_root(&self.path))?;
        self.seen = found.as_ref().map(|(_, stat)| *stat);
        let now: Option<Vec<u8>> = match found {
            Some((handle, stat)) if stat.is_file() => {
                Some(files::read_limited(&sys::fs::reopen(handle, OFlag::O_RDONLY)?.into(), MAX_SIZE)?)
            }
            Some(_) => return Err(io::Error::other("it is no regular file")),
            None => None,
        };
        match &self.held.change {
            Change::Keys { format, changes } => {
                let merge =
                    |content: &[u8], changes: &[_]| parsers.merge(*format, content, changes).map_err(io::Error::other);
                let Some(merged) = merge(now.as_deref().unwrap_or_default(), changes)? else {
                    // The changed keys alone, as they were and as they were to be.
                    let side = |value: fn(&KeyChange) -> &Option<String>| {
                        let set = changes.iter().map(|it| KeyChange {
                            key: it.key.clone(),
                            from: None,
                            to: value(it).clone(),
                        });
                        merge(b"", &set.collect::<Vec<_>>())
                    };
                    (self.old, self.new) = (side(|change| &change.from)?, side(|change| &change.to)?);
                    return Err(io::Error::other(CHANGED_MEANWHILE));
                };
                (self.old, self.new) = (now, Some(merged));
            }
            Change::Whole { .. } if now == self.new || now == self.old => self.old = now,
            // An empty file may be the placeholder of a session that still runs, or was killed.
            Change::Whole { .. } if self.old.is_none() && now.as_deref() == Some(b"") => {}
            Change::Whole { .. } => return Err(io::Error::other(CHANGED_MEANWHILE)),
        }
        Ok(())
    }

    /// A change of keys leaves the mode alone. No file becomes writable for others.
    fn mode(&self) -> u32 {
        match (&self.held.change, self.seen) {
            (Change::Keys { .. }, Some(seen)) => seen.permissions(),
            (_, seen) => self.held.mode & (0o775 | seen.map_or(0, |seen| seen.permissions() & 0o002)),
        }
    }

    fn is_done(&self) -> bool {
        self.old == self.new && self.seen.is_none_or(|seen| seen.permissions() == self.mode())
    }

    pub fn rule(&self) -> &str {
        &self.held.rule
    }

    pub fn reason(&self) -> &'static str {
        self.held.reason()
    }

    fn old_shown(&self) -> Option<&[u8]> {
        match (&self.held.masked, &self.held.change) {
            // The user may have put the real values in by now.
            (Some(_), Change::Whole { old, .. }) => old.as_ref().map(|old| &old.0[..]),
            _ => self.old.as_deref(),
        }
    }

    fn shown(&self) -> Option<&[u8]> {
        self.held.masked.as_ref().map(|masked| &masked.0[..]).or(self.new.as_deref())
    }

    pub fn is_locked(&self) -> bool {
        self.held.is_locked
    }

    pub fn is_staged(&self) -> bool {
        self.held.is_staged
    }

    pub fn kind(&self) -> Kind {
        match (&self.old, &self.new) {
            (None, _) => Kind::Created,
            (_, None) => Kind::Deleted,
            _ => Kind::Modified,
        }
    }

    /// The file as it is, and as it would be.
    pub fn sides(&self) -> [Option<Blob>; 2] {
        let old_mode: u32 = self.seen.map_or(self.mode(), |seen| seen.permissions());
        [(self.old_shown(), old_mode), (self.shown(), self.mode())]
            .map(|(bytes, mode)| Some(blob_of(Some(mode), bytes?.to_vec())))
    }

    /// The lines of the change, as a diff that is safe to show.
    pub fn lines(&self, workspace: &Path) -> anyhow::Result<Vec<String>> {
        let name: String = text::relative(&self.path, workspace);
        let mut lines: Vec<String> = vec![format!("held back: {} {name} (rule {})", self.kind(), self.rule())];
        lines.extend(self.conflict.as_ref().map(|why| format!("it cannot land: {why}")));
        if self.new.is_some() && self.seen.map_or(self.mode() & 0o111 != 0, |seen| seen.permissions() != self.mode()) {
            lines.push(format!("new mode {:o}", self.mode()));
        }
        let [old, new] = [self.old_shown(), self.shown()].map(Option::unwrap_or_default);
        let filled = self.shown().into_iter().filter(|_| self.held.masked.is_some()).flat_map(ByteSlice::lines);
        let filled = filled.filter(|line| placeholders_in(line).next().is_some());
        lines.extend(filled.map(|line| format!("gets its real value: {}", text::visible_line(line))));
        // What is to run later must be shown, even if a NUL byte makes it look binary.
        let mut patch =
            git2::Patch::from_buffers(old, None, new, None, Some(git2::DiffOptions::new().force_text(true)))?;
        patch.print(&mut |_, _, line| {
            let content: String = text::visible_line(line.content().strip_suffix(b"\n").unwrap_or(line.content()));
            match line.origin() {
                sign @ ('+' | '-' | ' ') => lines.push(format!("{sign}{content}")),
                'H' => lines.push(content),
                _ => {}
            }
            true
        })?;
        Ok(lines)
    }

    /// Makes the change, so that undo can take it back, and forgets it.
    pub fn land(&self, session: &SessionDir, policy: &Policy, log: &mut ApplyLog) -> io::Result<()> {
        let entry =
            gate::entry(&Caller::supervisor(), "apply", "write", text::path(&self.path), &(&RELEASED).into(), || None);
        let log_cell = std::cell::RefCell::new(&mut *log);
        let write = |entry: trail::Entry| log_cell.borrow_mut().record(entry, None).map_err(io::Error::other);
        let permit: Permit =
            Gate::new(policy, Some(&write)).record(entry).map_err(|_| io::Error::other("it cannot be recorded"))?;
        self.change_real(&permit, log)?;
        HeldStore::of_session(session).remove(&self.held.path)
    }

    fn change_real(&self, _permit: &Permit, log: &mut ApplyLog) -> io::Result<()> {
        let (root, path) = (Side::open(Path::new("/"), false)?, below_root(&self.path));
        let mut draft: Option<Draft> = None;
        if let Some(new) = &self.new {
            let above: &Path = path.parent().unwrap_or(path);
            let directory =
                root.make_directory_through(above, &mut |made, make| log.change(&root, made, false, make))?;
            let (made, mut file) = Draft::file(directory, draft_name())?;
            file.write_all(new).and_then(|()| file.set_permissions(Permissions::from_mode(self.mode())))?;
            // The record of the change is removed next, so a power cut must not leave the file empty.
            file.sync_all()?;
            draft = Some(made);
        }
        let require = |expected: Option<Stat>| -> io::Result<()> {
            let brief = |stat: Stat| (stat.id, stat.size, stat.modified);
            let is_same: bool = root.find(path)?.map(|(_, stat)| brief(stat)) == expected.map(brief);
            if is_same { Ok(()) } else { Err(io::Error::other(CHANGED_MEANWHILE)) }
        };
        // A placeholder is no old state, which an undo of this change should bring back.
        let replaced: Option<Stat> = self.seen.filter(|_| self.old.is_some());
        if self.seen != replaced {
            require(self.seen).and_then(|()| Ok(root.remove(path, false)?))?;
        }
        log.change(&root, path, self.new.is_none(), || {
            require(replaced)?;
            root.require_no_writer(path, &proc::Writers::default())?;
            match draft {
                Some(mut draft) => Ok(draft.install(path.file_name().unwrap_or_default(), replaced.is_some())?),
                None => Ok(root.remove(path, false).map(drop)?),
            }
        })
    }
}
