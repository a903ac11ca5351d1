//! Finds the secrets in files that are made of lines: dotenv files, INI files and simple XML.

use std::ops::Range;

use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use super::free_text::in_comment;
use super::{Found, Programs, shell, site_of};

pub(super) const LINE_ENDS: &str = "\r\n";
/// In these sections of git's, a key such as `keys` says nothing of its value.
const FREE_SECTIONS: [&str; 3] = ["alias", "trailer", "pretty"];
pub(super) const MAX_NAME: usize = 200;

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)
}

/// The position of the first of `bytes` from `start` on, or the end of `text`.
pub(super) fn until(text: &[u8], start: usize, bytes: &str) -> usize {
    text[start..].find_byteset(bytes).map_or(text.len(), |length| start + length)
}

pub(super) fn past(text: &[u8], start: usize, bytes: &str) -> usize {
    text[start..].find_not_byteset(bytes).map_or(text.len(), |length| start + length)
}

/// The position of the quote that closes the one at `start`.
pub(super) fn closing_quote(text: &[u8], start: usize) -> Option<usize> {
    let mut at: usize = start + 1;
    while *text.get(at)? != text[start] {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at)
}

fn is_quote(byte: Option<&u8>) -> bool {
    byte.is_some_and(|byte| b"\"'`".contains(byte))
}

pub(super) fn judged(text: &[u8], name: &str, value: Range<usize>, doubt: Doubt) -> impl Iterator<Item = Found> {
    let site: Option<String> = site_of(&text[value.clone()]);
    Found::in_value(text, name, value, doubt).map(move |one| Found { site: site.clone(), ..one })
}

/// The value that starts at `start` and ends with its line or its closing quote, and where what follows it starts.
fn line_value(text: &[u8], start: usize, comments: &[&str]) -> (Range<usize>, usize) {
    let closing: Option<usize> = is_quote(text.get(start)).then(|| closing_quote(text, start)).flatten();
    let end: usize = until(text, closing.unwrap_or(start), LINE_ENDS);
    let from: usize = closing.unwrap_or(start.saturating_sub(1)).min(end);
    let comment: usize = comments.iter().filter_map(|it| text[from..end].find(it)).min().map_or(end, |at| from + at);
    let last: usize = start + text[start..comment.max(start)].trim_ascii_end().len();
    (
        closing.filter(|closing| closing + 1 == last).map_or(start..last, |closing| start + 1..closing),
        comment.max(start),
    )
}

/// The secrets in what follows a value on its line. After a secret that is all of it, since not every reader takes it for a
/// comment, and people keep an old value there.
fn tail_of(text: &[u8], last: Option<&Found>, value: &Range<usize>, rest: Range<usize>) -> Vec<Found> {
    let range: Range<usize> = past(&text[..rest.end], rest.start, " \t\r\n#;")..rest.end;
    match last.is_some_and(|one| one.range == *value) {
        true => vec![Found { range, ..Found::default() }],
        false => in_comment(text, range, Doubt::Show),
    }
}

/// A line that is no assignment could be the rest of a secret, so it makes the file unreadable.
pub fn dotenv(text: &[u8]) -> Result<Vec<Found>, String> {
    let (mut found, mut at): (Vec<Found>, usize) = (Vec::new(), past(text, 0, " \t\r\n"));
    let mistake = |at: usize, what: &str| format!("line {} {what}", text[..at].find_iter("\n").count() + 1);
    while at < text.len() {
        if text[at] == b'#' {
            let comment: Range<usize> = at..until(text, at, LINE_ENDS);
            at = past(text, comment.end, " \t\r\n");
            found.extend(in_comment(text, comment, Doubt::Hide));
            continue;
        }
        if text[at..].starts_with(b"export ") || text[at..].starts_with(b"export\t") {
            at = past(text, at + "export".len(), " \t");
        }
        let line: &[u8] = text[at..until(text, at, LINE_ENDS)].trim_ascii_end();
        // A name alone passes a variable on, and a file that is also sourced has a `set -a`.
        let is_bare: bool = !line.is_empty() && line.iter().all(|&byte| byte.is_ascii_uppercase() || byte == b'_');
        if is_bare || [&b"set -a"[..], b"set +a"].contains(&line) {
            found.extend(Found::all(
                "",
                (is_bare && !line.contains(&b'_')).then_some(at..at + line.len()).into_iter().collect(),
                0,
            ));
            at = past(text, at + line.len(), " \t\r\n");
            continue;
        }
        let name: &[u8] = &text[at..at + text[at..].iter().take_while(|&&byte| is_name_byte(byte)).count()];
        let sign: usize = past(text, at + name.len(), " \t");
        let is_assignment: bool = text.get(sign) == Some(&b'=') || text[sign..].starts_with(b": ");
        if name.is_empty() || !is_assignment || !values::random_words(name).is_empty() {
            return Err(mistake(at, "is not NAME=VALUE"));
        }
        let start: usize = past(text, sign + 1, " \t");
        if is_quote(text.get(start)) && closing_quote(text, start).is_none() {
            return Err(mistake(at, "opens a quote that is never closed"));
        }
        let (value, next) = line_value(text, start, &[" #", "\t#"]);
        found.extend(judged(text, &name.to_str_lossy(), value.clone(), Doubt::Hide));
        found.extend(tail_of(text, found.last(), &value, next..until(text, next, LINE_ENDS)));
        at = past(text, next, " \t\r\n");
    }
    Ok(found)
}

/// Only a variable in capitals holds a setting. The others belong to the code.
pub(super) fn doubt_for(name: &str, doubt: Doubt) -> Doubt {
    if name.bytes().any(|byte| byte.is_ascii_lowercase()) && !name.ends_with("_proxy") { Doubt::Show } else { doubt }
}

/// The `NAME=VALUE`, `NAME: VALUE` and `--name VALUE` anywhere in `text` from `start` on: also in a comment, an alias or
/// a function. `doubt` holds for the names in capitals that get a value with `=`.
pub fn assignments(text: &[u8], start: usize, doubt: Doubt) -> Vec<Found> {
    let (mut found, mut at): (Vec<Found>, usize) = (Vec::new(), start);
    // Values lie inside each other, so the same bytes are judged more than once. Past this much work, the rest is masked.
    let mut budget: usize = 8 * (text.len() - start) + 4096;
    while let Some(first) = text[at..].iter().position(|&byte| is_name_byte(byte)).map(|length| at + length) {
        at = first + text[first..].iter().take_while(|&&byte| is_name_byte(byte)).count();
        let name: &str = text[first..at].to_str().ok().filter(|name| name.len() <= MAX_NAME).unwrap_or_default();
        let is_secret = || values::is_secret_name(name);
        let (skipped, doubt): (usize, Doubt) = match text[at..] {
            // The name of an alias says nothing of its value, which is code.
            _ if text[..first].ends_with(b"alias ") => continue,
            [b'=', ..] => (1, doubt_for(name, doubt)),
            [b' ', b'=', b' ', ..] if !text[..first].ends_with(b"$") && is_secret() => (3, Doubt::Show),
            [b'"', b':', b' ', ..] if is_secret() => (3, Doubt::Show),
            [b'\\', b'"', b':', b' ', b'\\', b'"', ..] if is_secret() => (6, Doubt::Show),
            [b' ', b'i', b's', b' ', ..] if is_secret() && name.len() > 5 => (4, Doubt::Show),
            [b':', next, ..] if next.is_ascii_alphanumeric() && name.contains('-') && is_secret() => (1, Doubt::Show),
            [b':', b' ' | b'-' | b'=', ..] if is_secret() => (2, Doubt::Show),
            [b' ', ..] if name.starts_with("--") && is_secret() && !text[at..].starts_with(b" -") => (1, Doubt::Show),
            _ => continue,
        };
        let Some(value) = word_at(text, at + skipped) else { continue };
        let Some(left) = budget.checked_sub(value.len()) else {
            found.extend(Found::all(name, std::iter::once(value.start..text.len()).collect(), 0));
            break;
        };
        budget = left;
        // The shell works such a value out from something else.
        if text[value.start - 1] != b'\'' && matches!(text.get(value.start), Some(b'$' | b'`')) {
            continue;
        }
        let secrets: Vec<Found> = judged(text, name, value, doubt).collect();
        // A value that is no secret may have an assignment inside it, as an alias does.
        at = secrets.iter().map(|one| one.range.end).fold(at, usize::max);
        found.extend(secrets);
    }
    found
}

/// The shell word at `start`, without the quotes around it.
pub(super) fn word_at(text: &[u8], start: usize) -> Option<Range<usize>> {
    const ENDS: &str = " \t\r\n;`()";
    let is_closing =
        |quote: usize| text.get(quote + 1).is_none_or(|next| ENDS.contains(*next as char) || b"\"',}]".contains(next));
    let quote: usize = start + usize::from(text[start..].starts_with(b"$'"));
    let mut end: usize = start;
    if matches!(*text.get(quote)?, b'"' | b'\'') {
        let closing: usize = closing_quote(text, quote).unwrap_or(text.len());
        match closing {
            _ if closing == text.len() => return Some(quote + 1..until(text, quote, LINE_ENDS)),
            _ if is_closing(closing) => return Some(quote + 1..closing),
            _ => end = closing + 1,
        }
    }
    let first: usize = until(text, start, ENDS);
    if ["bearer ", "basic ", "token "]
        .iter()
        .any(|it| text.get(start..=first).is_some_and(|word| word.eq_ignore_ascii_case(it.as_bytes())))
    {
        end = first + 1;
    }
    // A quote or a brace at the word's end belongs to what is around it, such as an alias. One inside is part of the word.
    loop {
        end = until(text, end, " \t\r\n;`()\"'}\\");
        match text.get(end) {
            Some(b'\\') if text.get(end + 1) != Some(&b'"') => end = text.len().min(end + 2),
            Some(b'}') if !is_closing(end) => end += 1,
            Some(b'"' | b'\'') if !is_closing(end) => {
                end = closing_quote(&text[..until(text, end, LINE_ENDS)], end).unwrap_or(end) + 1
            }
            _ => return Some(start..end),
        }
    }
}

/// The items of a value such as `[a, "b"]`, so that its copy is still a list. Any other value is its only item.
fn items_of(text: &[u8], value: Range<usize>, name: &str) -> Vec<Range<usize>> {
    if !matches!(text[value.clone()], [b'[', .., b']']) || values::is_secret_name(name) {
        return vec![value];
    }
    let (inside, mut items): (&[u8], Vec<Range<usize>>) = (&text[..value.end - 1], Vec::new());
    let mut at: usize = past(inside, value.start + 1, ", \t");
    while at < inside.len() {
        let closing: Option<usize> = is_quote(inside.get(at)).then(|| closing_quote(inside, at)).flatten();
        let end: usize = closing.map_or_else(|| until(inside, at, ","), |closing| closing + 1);
        items.push(closing.map_or(at..end, |closing| at + 1..closing));
        at = past(inside, end, ", \t");
    }
    items
}

/// In the `known_sections`, a value is masked only if its name or its shape suggests a secret.
pub fn ini(text: &[u8], known_sections: &str, programs: &Programs) -> Result<Vec<Found>, String> {
    let (mut doubt, mut has_free_names): (Doubt, bool) = (Doubt::ShowSettings, false);
    let (mut found, mut at): (Vec<Found>, usize) = (Vec::new(), past(text, 0, " \t\r\n"));
    let mut list_key: &[u8] = b"";
    let sites: FxHashSet<String> =
        text.fields_with(|it| it.is_whitespace() || "=\"'".contains(it)).filter_map(site_of).collect();
    while at < text.len() {
        let mut end: usize = until(text, at, LINE_ENDS);
        while end < text.len() && text[end - 1] == b'\\' {
            end = until(text, past(text, end, LINE_ENDS), LINE_ENDS);
        }
        let line: &[u8] = &text[..end];
        if line[at] == b'[' {
            let section: &[u8] = &line[at + 1..until(line, at + 1, "]. \t\"")];
            let is_known: bool =
                known_sections.split_whitespace().any(|known| section.eq_ignore_ascii_case(known.as_bytes()));
            has_free_names = FREE_SECTIONS.iter().any(|free| section.eq_ignore_ascii_case(free.as_bytes()));
            doubt = if is_known { Doubt::Show } else { Doubt::ShowSettings };
            found.extend(in_comment(text, until(line, until(line, at, "]"), "#;")..end, Doubt::Show));
        } else if b"#;".contains(&line[at]) {
            found.extend(in_comment(text, at..end, Doubt::Show));
        } else {
            // npm has a colon inside its keys, such as `//host/path/:_authToken`.
            let key: &[u8] = &line[at..until(line, at, if b"/@\"'".contains(&line[at]) { "= \t" } else { "=: \t" })];
            // An item of a list in YAML is a value of the key above it.
            list_key = if key == b"-" && !text[at..end].contains_str(": ") { list_key } else { key };
            let name = list_key.trim_with(|it| "\"':".contains(it)).to_str_lossy();
            let last: &str = name.rsplit(':').next().filter(|_| !has_free_names).unwrap_or_default();
            let (value, rest) = line_value(line, past(line, at + key.len(), "=: \t"), &[" #", " ;"]);
            let [secure, plain] = ["https:", "http:"].map(|scheme| site_of(format!("{scheme}{name}").as_bytes()));
            let is_named = |site: &Option<String>| site.as_ref().is_some_and(|site| sites.contains(site));
            let registry: Option<String> = if is_named(&plain) && !is_named(&secure) { plain } else { secure };
            let with_key = |one: Found| Found { name: name.to_string(), site: registry.clone().or(one.site), ..one };
            let items: Vec<Range<usize>> = items_of(line, value.clone(), last);
            found.extend(items.into_iter().flat_map(|item| judged(line, last, item, doubt)).map(with_key));
            found.extend(tail_of(line, found.last(), &value, rest..end));
            // Git runs a value that starts with this sign.
            if line[value.clone()].starts_with(b"!") && !known_sections.is_empty() {
                found.extend(shell::in_command(text, value.start + 1..value.end, programs)?);
            }
        }
        let start: usize = if has_free_names { until(line, at, "=") } else { at };
        found.extend(assignments(line, start, Doubt::Show));
        at = past(text, end, " \t\r\n");
    }
    Ok(found)
}

/// The text of each element is judged by the element's name, or by that of the nearest `<name>` if it is a `<value>`.
pub fn xml(text: &[u8]) -> Vec<Found> {
    let (mut found, mut at, mut label): (Vec<Found>, usize, &[u8]) = (Vec::new(), until(text, 0, "<"), b"");
    let marks: Vec<usize> =
        text.find_iter("--").filter(|&at| text[..at].ends_with(b"<!") || text[at..].starts_with(b"-->")).collect();
    let is_in_comment = |at: usize| marks.partition_point(|&mark| mark < at) % 2 == 1;
    while at < text.len() {
        let element: &[u8] = &text[at + 1..until(text, at + 1, "> \t\r\n<")];
        let start: usize = past(text, until(text, at + 1, "><"), "> \t\r\n");
        let is_data: bool = text[start..].starts_with(b"<![CDATA[");
        let end: usize = if is_data {
            text[start..].find("]]>").map_or(text.len(), |it| start + it + 3)
        } else {
            until(text, start, "<")
        };
        let value: Range<usize> = start..start + text[start..end].trim_ascii_end().len();
        label = if element == b"name" { &text[value.clone()] } else { label };
        let name = if element == b"value" { label } else { element }.to_str_lossy();
        // The text of a comment is no value.
        let doubt: Doubt =
            if element.starts_with(b"!") || is_in_comment(at) { Doubt::Show } else { Doubt::ShowSettings };
        found.extend(judged(text, &name, value, doubt).filter(|_| !element.starts_with(b"/")));
        at = until(text, end, "<");
    }
    for comment in marks.chunks_exact(2) {
        let between_tags = values::pieces(text, comment[1].min(comment[0] + 2)..comment[1], b"<>");
        found.extend(between_tags.flat_map(|piece| in_comment(text, piece, Doubt::Show)));
    }
    found
}
