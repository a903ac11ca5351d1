//! Takes the changes that were held back out of a gateway's copy, which does not outlast its server.

use std::io;
use std::path::Path;

use enforce::held::{Change, Content, Held};

use super::Landing;
use super::pair::Pair;
use super::side::{Fingerprint, Side};

const MAX_FILE: u64 = 4 << 20;
const MAX_TOTAL: usize = 32 << 20;

/// A file's mode and content, or `None` within where there is no file. It is `None` for anything else.
fn read(side: &Side, path: &Path) -> io::Result<Option<Option<(u32, Content)>>> {
    Ok(match side.read(path, MAX_FILE)? {
        (Fingerprint::Absent, _) => Some(None),
        (Fingerprint::File { mode, .. }, Some(bytes)) => Some(Some((mode, Content(bytes)))),
        _ => None,
    })
}

impl Pair {
    /// Fills [`Landing::withheld`]. Call it before the copy's files are reverted.
    pub(super) fn collect_withheld(&self, landing: &mut Landing) -> io::Result<()> {
        let mut total: usize = 0;
        for held in landing.held.iter().filter(|held| held.is_releasable && !held.is_quiet) {
            // A change to an older version of the file would undo the user's edit.
            if total > MAX_TOTAL || self.real.side.fingerprint(&held.path)? != self.baseline(&held.path).real {
                continue;
            }
            let sides = read(&self.real.side, &held.path)?.zip(read(&self.copy.side, &held.path)?);
            let Some((old, new)) = sides else { continue };
            let mode: u32 = new.as_ref().map_or(0, |(mode, _)| *mode);
            let change: Change = Change::Whole { old: old.map(|it| it.1), new: new.map(|it| it.1) };
            total += change.size();
            landing.withheld.push(Held {
                masked: None,
                path: self.real.side.absolute(&held.path),
                rule: held.rule.clone(),
                is_locked: false,
                is_staged: true,
                mode,
                change,
            });
        }
        Ok(())
    }
}
