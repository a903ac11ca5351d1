//! Tells the ordinary words of comments and command lines from those that could be a password.

use std::sync::LazyLock;

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use super::vocabulary::{is_known_word, words_in};

static WORDS: LazyLock<FxHashSet<&[u8]>> = LazyLock::new(|| words_in(include_str!("prose.txt")));

/// Each ending, and what the word has in its place.
const ENDINGS: [(&str, &str); 11] = [
    ("", ""),
    ("s", ""),
    ("es", ""),
    ("ies", "y"),
    ("ed", ""),
    ("ed", "e"),
    ("ied", "y"),
    ("ing", ""),
    ("ing", "e"),
    ("ly", ""),
    ("ally", ""),
];
const STARTS: [&str; 8] = ["", "un", "re", "de", "pre", "non", "auto", "sub"];
const IN_PASSWORDS: [&str; 7] = ["pass", "key", "secret", "test", "user", "login", "master"];
const MAX_LENGTH: usize = 24;
/// Passwords have these signs, and names do not.
const ODD_SIGNS: &str = "!@#$%^&*+?~";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// It is made of common words, abbreviations and short numbers.
    Ordinary,
    /// It has a word or a number that is on no list.
    Unknown,
    /// It mixes such a word with digits or odd signs.
    PasswordLike,
}

fn is_common(word: &[u8]) -> bool {
    let is_listed = |stem: &[u8]| WORDS.contains(stem) || is_known_word(stem);
    let has_stem = |word: &[u8], (ending, replacement): &(&str, &str)| {
        word.strip_suffix(ending.as_bytes()).filter(|stem| stem.len() > 1).is_some_and(|stem| {
            let is_doubled: bool = ending.len() > 1 && stem[stem.len() - 1] == stem[stem.len() - 2];
            is_listed(&[stem, replacement.as_bytes()].concat()) || is_doubled && is_listed(&stem[..stem.len() - 1])
        })
    };
    let word: Vec<u8> = word.to_ascii_lowercase();
    let mut rests = STARTS.iter().filter_map(|start| word.strip_prefix(start.as_bytes()));
    word.len() <= MAX_LENGTH && rests.any(|rest| ENDINGS.iter().any(|ending| has_stem(rest, ending)))
}

/// Whether `word` joins two common words, as `makemigrations` does, and not as `testpass` does.
fn is_compound(word: &[u8]) -> bool {
    let is_half = |half: &[u8]| is_common(half) && !IN_PASSWORDS.iter().any(|it| half.starts_with(it.as_bytes()));
    (8..=MAX_LENGTH).contains(&word.len()) && (3..word.len() - 2).any(|at| is_half(&word[..at]) && is_half(&word[at..]))
}

/// `piece` has only letters and digits.
fn kind_of_piece(piece: &[u8], has_odd_sign: bool) -> Kind {
    let count = |kind: fn(&u8) -> bool| piece.iter().filter(|byte| kind(byte)).count();
    let (digits, capitals): (usize, usize) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
    let letters: &[u8] = piece.trim_with(|it| it.is_ascii_digit());
    let is_short: bool = letters.len() <= if has_odd_sign { 1 } else { 3 };
    let camel_case = || letters.chunk_by(|_, next| !next.is_ascii_uppercase());
    // As in `k8s`, `512m`, `python3` and `p10k`.
    let is_numbered = || match letters.iter().any(u8::is_ascii_digit) {
        true => piece.len() <= 4 && capitals == 0 && !has_odd_sign,
        false if piece[0].is_ascii_digit() => is_short && digits <= 4 && piece.len() <= 6,
        false if is_short => piece.len() <= 5 && !has_odd_sign && (capitals == 0 || capitals == letters.len()),
        false => digits <= 2 && capitals != 1 && is_common(letters),
    };
    match () {
        () if digits == 0 && is_short || letters.is_empty() && digits <= 3 || is_common(piece) => Kind::Ordinary,
        () if letters.is_empty() => Kind::Unknown,
        () if digits > 0 && is_numbered() => Kind::Ordinary,
        () if digits > 0 => Kind::PasswordLike,
        () if capitals < 5 && camel_case().all(|part| part.len() == 1 || is_common(part)) => Kind::Ordinary,
        () if has_odd_sign => Kind::PasswordLike,
        () if capitals == 0 && is_compound(piece) => Kind::Ordinary,
        () => Kind::Unknown,
    }
}

/// Judges text with no white space in it by its most doubtful part.
pub fn kind_of(word: &[u8]) -> Kind {
    let is_letter = |character: char| character.is_alphanumeric() || character == char::REPLACEMENT_CHARACTER;
    let has_odd_sign: bool = word.trim_with(|it| !is_letter(it)).find_byteset(ODD_SIGNS).is_some();
    let pieces = word.fields_with(|character| !is_letter(character));
    // Short pieces add up, as in `qwe-asd-zxc`.
    let unlisted: usize = pieces.clone().filter(|piece| piece.len() > 1 && !is_common(piece)).count();
    let least: Kind = if unlisted > 2 { Kind::Unknown } else { Kind::Ordinary };
    pieces.map(|piece| kind_of_piece(piece, has_odd_sign)).fold(least, Kind::max)
}

/// Whether `key` is what people give where no key is needed, as for a local model.
pub fn is_dummy(key: &[u8]) -> bool {
    let mut pieces = key.split(|byte| b"-_".contains(byte));
    key.len() <= 3 || key.len() < 12 && pieces.clone().any(is_common) && pieces.all(|it| it.len() <= 2 || is_common(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_told_from_passwords() {
        for (kind, words) in [
            (
                Kind::Ordinary,
                "Running settings libraries read-only python3 makemigrations k8s 512m useAndroidX +%H:%M API_KEY ── v1.2.3",
            ),
            (
                Kind::Unknown,
                "sesame Sesame! admin testpass qwe-asd-zxc 123-456-789 open-sesame 482913 Größe CorrectHorse",
            ),
            (Kind::PasswordLike, "hunter2 Summer2024! p@ssw Zq8!x Server1 abc123 xK9-mP2 test123 a1b2c3 x/Pa$$word"),
        ] {
            words.split(' ').for_each(|word| assert_eq!(kind_of(word.as_bytes()), kind, "{word}"));
        }
    }
}
