//! Finds the words of comments and of operands that are not plainly harmless.

use std::ops::Range;

use base::secrets::prose::{self, Kind};
use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::lines::{self, MAX_NAME};
use super::{Certainty, Found, MAX_FOUND};

/// The name that `--reveal` takes for the words of comments and messages.
pub const COMMENTS: &str = "comments";
/// A comment with one of these words may well quote a password.
const ABOUT_LOGINS: [&str; 11] =
    ["password", "passwd", "passphrase", "pass", "pwd", "pw", "pin", "login", "creds", "credentials", "secret"];

/// What separates the name from the value in `NAME=value` and `--name=value`.
fn equals_sign(word: &[u8]) -> Option<usize> {
    let is_name = |name: &[u8]| name.iter().all(|it| it.is_ascii_alphanumeric() || b"-_.+[]".contains(it));
    word.find_byte(b'=').filter(|&at| {
        (1..=MAX_NAME).contains(&at) && is_name(&word[..at]) && prose::kind_of(&word[..at]) < Kind::PasswordLike
    })
}

/// The words of `text[within]`, without the quotes and the punctuation around each.
fn words_of(text: &[u8], within: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    values::pieces(text, within, b" \t\r\n\"'`").filter_map(|word| {
        let start: usize = word.start + text[word.clone()].find_not_byteset("\\([{<#;")?;
        let word: Range<usize> = word.start..word.end - if text[word].ends_with(b"\\n") { 2 } else { 0 };
        Some(start..word.start + text[word].rfind_not_byteset("\\)]}>.,:;")? + 1).filter(|word| !word.is_empty())
    })
}

/// The parts of a word that are not plainly harmless as a value of `name`, and how much they look like a password.
fn doubtful(text: &[u8], word: Range<usize>, name: &str) -> Option<(Vec<Range<usize>>, Kind)> {
    let spelling: &[u8] = &text[word.clone()];
    if let Some(at) = equals_sign(spelling).filter(|&at| at + 2 < spelling.len() && name.is_empty()) {
        return doubtful(text, word.start + at + 1..word.end, &spelling[..at].to_str_lossy());
    }
    let (skipped, value): (usize, &[u8]) = match spelling {
        [b'-', b'-', ..] => return None,
        [b'-', letters @ ..] if letters.len() <= 5 || prose::kind_of(letters) == Kind::Ordinary => return None,
        [b'-', _, value @ ..] => (2, value),
        _ => (0, spelling),
    };
    // A variable, or a function or constant of the code.
    let is_name: bool =
        matches!(value, [b'$' | b'_', ..]) || value.contains(&b'_') && value.to_ascii_uppercase() == value;
    let harmless: Kind = if is_name { Kind::Unknown } else { Kind::Ordinary };
    let kind: Kind = Some(prose::kind_of(value)).filter(|kind| *kind > harmless)?;
    let parts: Vec<Range<usize>> =
        match name.is_empty() && (value.iter().all(u8::is_ascii_digit) || is_name && !value.contains(&b'/')) {
            true => std::iter::once(0..value.len()).collect(),
            false => values::secret_parts(name, value, Doubt::ShowSettings),
        };
    let kind: Kind = if value.contains_str("://") { Kind::Unknown } else { kind };
    Some((values::shifted(parts, word.start + skipped).collect(), kind))
}

/// The doubtful words in an operand of `program`. `name` is that of its option or variable, if it has one.
pub fn in_operand(text: &[u8], operand: Range<usize>, program: &str, name: &str) -> Vec<Found> {
    let is_port = |word: &Range<usize>| text[word.clone()].to_str().is_ok_and(|word| word.parse::<u16>().is_ok());
    let name: &str = if name.len() > MAX_NAME { "" } else { name };
    let words = words_of(text, operand).filter(|word| !is_port(word));
    let parts = words.filter_map(|word| doubtful(text, word, name)).flat_map(|(parts, _)| parts);
    Found::all(program, parts.take(MAX_FOUND + 1).collect(), 0)
        .map(|one| Found { certainty: Certainty::Doubtful, ..one })
        .collect()
}

/// The doubtful words in text that is meant for people. Those that follow each other get one placeholder.
pub fn in_prose(text: &[u8], prose: Range<usize>) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    for line in values::pieces(text, prose, b"\r\n") {
        let is_about_login = |word: &[u8]| ABOUT_LOGINS.iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()));
        let names_login: bool =
            text[line.clone()].fields_with(|it| !it.is_alphanumeric() && it != '_').any(is_about_login);
        for (parts, kind) in words_of(text, line).filter_map(|word| doubtful(text, word, "")) {
            let certainty: Certainty =
                if kind == Kind::Unknown && !names_login { Certainty::Faint } else { Certainty::Doubtful };
            for one in Found::all(COMMENTS, parts, 0) {
                match found.last_mut().filter(|last| text.get(last.range.end..one.range.start) == Some(b" ")) {
                    Some(last) => (last.range.end, last.certainty) = (one.range.end, last.certainty.max(certainty)),
                    None => found.push(Found { certainty, ..one }),
                }
            }
            if found.len() > MAX_FOUND {
                return found;
            }
        }
    }
    found
}

/// The secrets in a comment, where people keep old values. `doubt` is that of the file's own assignments.
pub fn in_comment(text: &[u8], comment: Range<usize>, doubt: Doubt) -> Vec<Found> {
    let mut found: Vec<Found> = lines::assignments(&text[..comment.end], comment.start, doubt);
    // What follows a secret on its line stays masked when the line is made a comment.
    let after: usize =
        found.last().map_or(comment.end, |last| lines::past(&text[..comment.end], last.range.end, "\"' \t"));
    if text[after..comment.end].starts_with(b"#") {
        let range: Range<usize> = lines::past(&text[..comment.end], after, " \t#;")..comment.end;
        found.push(Found { range, ..Found::default() });
    }
    let is_assignment = |word: &[u8]| equals_sign(word).is_some_and(|at| at + 2 < word.len());
    let random = values::shifted(values::random_words(&text[comment.clone()]), comment.start);
    found.extend(Found::all("", random.filter(|word| !is_assignment(&text[word.clone()])).collect(), 0));
    found.extend(in_prose(text, comment));
    found
}
