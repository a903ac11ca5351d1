//! The words that settings usually have as their values. Any other word could be a password.

use std::sync::LazyLock;

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

static WORDS: LazyLock<FxHashSet<&[u8]>> = LazyLock::new(|| words_in(include_str!("vocabulary.txt")));

/// Settings have these words in lower case. With a capital they are more likely to be a password.
const PASSWORDS: [&[u8]; 6] = [b"master", b"test", b"demo", b"google", b"private", b"default"];

pub(super) fn words_in(list: &str) -> FxHashSet<&[u8]> {
    list.lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_ascii_whitespace)
        .map(str::as_bytes)
        .collect()
}

pub fn is_known_word(word: &[u8]) -> bool {
    WORDS.contains(&word.to_ascii_lowercase()[..])
}

/// Whether `value` is too short to be a secret, or is made of known words and version numbers, as `read-only` is.
pub fn has_only_known_words(value: &[u8]) -> bool {
    let is_version = |piece: &[u8]| piece.len() <= 2 && piece.iter().all(u8::is_ascii_digit);
    let mut pieces = value.split(|byte| b"-_.:,/ *".contains(byte)).filter(|piece| !piece.is_empty());
    let has_both_cases: bool = value.iter().any(u8::is_ascii_uppercase) && value.iter().any(u8::is_ascii_lowercase);
    value.len() <= 3
        || pieces.clone().count() <= 2 + 2 * value.find_iter(",").count() + value.find_iter(".").count()
            && !pieces.clone().any(|piece| has_both_cases && PASSWORDS.contains(&&piece.to_ascii_lowercase()[..]))
            && !pieces.clone().all(|piece| is_version(piece) && !value.contains(&b'.'))
            && pieces.all(|piece| is_known_word(piece) || is_version(piece))
}
