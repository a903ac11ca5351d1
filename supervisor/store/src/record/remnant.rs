//! Notices a `truncate(2)` from outside. That call opens nothing, so the count of closes does not show it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::unistd::{Whence, lseek};
use sys::fs;

const TAIL_SIZE: u64 = 64;

/// What a write by the session is sure to leave of a file.
#[derive(Clone, Copy)]
pub enum Keeps {
    /// It may overwrite any byte, but does not make the file shorter than this.
    Length(u64),
    /// It only appends.
    Content,
}

impl Keeps {
    pub const NOTHING: Self = Self::Length(0);
    pub const WHOLE_LENGTH: Self = Self::Length(u64::MAX);
}

/// The part of a file that must still be there if only the session has written it.
#[derive(Default)]
pub struct Remnant {
    length: u64,
    /// The bytes just before `length`, as long as the session only appends. They show a cut that has been filled again.
    tail: Vec<u8>,
    /// It starts and ends as text.
    is_text: bool,
    /// It has no hole before this offset. A write past a cut leaves one, and a write of zeros does not.
    first_hole: u64,
}

impl Remnant {
    pub fn new(length: u64, keeps: Keeps, open: impl FnOnce() -> Option<File>) -> Self {
        let mut remnant = Self { length, ..Self::default() };
        remnant.reduce_to(keeps);
        let Some(file) = (!remnant.is_empty()).then(open).flatten() else { return remnant };
        let tail: Option<Vec<u8>> = tail_of(&file, remnant.length);
        let has_no_zero = |bytes: &Option<Vec<u8>>| bytes.as_ref().is_some_and(|bytes| !bytes.contains(&0));
        remnant.is_text = has_no_zero(&tail) && has_no_zero(&tail_of(&file, remnant.length.min(TAIL_SIZE)));
        remnant.first_hole = first_hole(&file).unwrap_or(0);
        remnant.tail = tail.filter(|_| matches!(keeps, Keeps::Content)).unwrap_or_default();
        remnant
    }

    pub fn reduce_to(&mut self, keeps: Keeps) {
        if let Keeps::Length(length) = keeps {
            *self = Self { length: self.length.min(length), tail: Vec::new(), ..*self };
        }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Whether a write of the session's would hide a cut, so that the length must be looked at after each change.
    pub fn can_be_refilled(&self) -> bool {
        !self.is_empty() && self.tail.is_empty()
    }

    pub fn is_longer_than(&self, size: u64) -> bool {
        size < self.length
    }

    pub fn is_missing_from(&self, file: &File) -> bool {
        if self.is_empty() {
            return false;
        }
        match tail_of(file, self.length) {
            None => true,
            _ if first_hole(file).is_ok_and(|hole| hole < self.first_hole.min(self.length)) => true,
            Some(tail) if self.tail.is_empty() => tail.ends_with(&[0]) && self.is_followed_by_text(file),
            Some(tail) => tail != self.tail,
        }
    }

    /// A write past a cut leaves zeros between two texts. Zeros that the session wrote itself rarely have text after them.
    fn is_followed_by_text(&self, file: &File) -> bool {
        let size: u64 = fs::stat(file).map_or(0, |stat| stat.size);
        let added: usize = size.saturating_sub(self.length).min(TAIL_SIZE) as usize;
        self.is_text && added > 0 && tail_of(file, size).is_some_and(|tail| !tail[tail.len() - added..].contains(&0))
    }
}

fn first_hole(file: &File) -> nix::Result<u64> {
    lseek(file, 0, Whence::SeekHole).map(|offset| offset as u64)
}

fn tail_of(file: &File, length: u64) -> Option<Vec<u8>> {
    let start: u64 = length.saturating_sub(TAIL_SIZE);
    let mut tail: Vec<u8> = vec![0; (length - start) as usize];
    file.read_exact_at(&mut tail, start).ok().map(|()| tail)
}
