//! Judges a value by its name and its shape: whether it is a secret, plainly harmless, or neither.

use std::ops::Range;

use bstr::ByteSlice;

use super::names::*;
pub use super::names::{is_of_known_tool, is_secret_name};
use super::vocabulary::{has_only_known_words, is_known_word};
use super::{formats, prose};

/// What becomes of a value that neither seems to be a secret nor is plainly harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    Hide,
    /// It is shown if it has the form of a setting, such as options, a host or a list.
    ShowSettings,
    /// It is also shown if it is a common word, as the choices of an option are, unless its name suggests a login.
    ShowChoices,
    /// It is also shown if it has the form of the name of a program or a package.
    ShowNames,
    Show,
}

impl Doubt {
    fn hides(self, name: &str, value: &[u8]) -> bool {
        let is_of_tool = || {
            TOOL_ENDINGS.end(name.trim_end_matches("[]")) || TOOL_NAMES.has(name.as_bytes()) || is_of_known_tool(name)
        };
        let is_setting = || names_setting(name) || is_of_tool() || has_form_of_setting(value);
        let is_choice =
            || value.fields().all(|word| prose::kind_of(word) == prose::Kind::Ordinary) && !LOGIN_WORDS.are_in(name);
        !is_plainly_harmless(name, value)
            && match self {
                Self::Hide => !((names_setting(name) || is_of_tool()) && has_only_common_words(value)),
                Self::ShowSettings => !is_setting(),
                Self::ShowChoices => !is_setting() && !is_choice(),
                Self::ShowNames => !is_setting() && !has_form_of_name(value),
                Self::Show => false,
            }
    }
}

/// As in `--max-old-space-size=4096`, and not in `user=me password=test`.
fn has_only_common_words(value: &[u8]) -> bool {
    // Java's `-Xmx2g` and `-Xss4m` give sizes.
    let is_size = |word: &[u8]| word.starts_with(b"-X") && word.get(4..).is_some_and(is_number);
    let is_common = |word: &[u8]| is_number(word) || is_size(word) || prose::kind_of(word) == prose::Kind::Ordinary;
    value.split(|byte| b" ,=".contains(byte)).all(is_common) && !words(&value.to_str_lossy()).any(is_secret_word)
}

/// A name such as `my-server-01` is made of words and numbers, and a key is not.
fn looks_random(value: &[u8]) -> bool {
    let is_mixed =
        |part: &[u8]| part.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit()).count() >= 3;
    value.len() >= 16
        && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_+=".contains(byte))
        && value.split(|byte| b"-_".contains(byte)).any(|part| is_mixed(part) && !is_known_word(part))
}

fn is_path(name: &str, value: &[u8]) -> bool {
    let starts: [&str; 8] = ["/", "~/", "./", "../", "$HOME/", "$PWD/", "${HOME}/", "${PWD}/"];
    // A password or a key in base64 may start with a slash too.
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"/._-~${}:@ ".contains(byte);
    let is_base64: bool = value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte))
        && value.iter().filter(|byte| byte.is_ascii_uppercase()).count() > value.len() / 5;
    let signs: &str = if PASSWORD_WORDS.are_in(name) { "/" } else { "/." };
    let is_likely =
        || !is_secret_name(name) || value.rfind_byteset(signs).is_some_and(|at| at > 0) && value.iter().all(is_plain);
    starts.iter().any(|start| value.starts_with(start.as_bytes()))
        && (name.ends_with("OLDPWD") || name == "PWD" || !is_base64 && is_likely())
}

/// Whether the whole value is a secret, as far as its name and shape tell.
pub(super) fn seems_secret(name: &str, value: &[u8]) -> bool {
    !is_path(name, value) && (is_secret_name(name) || looks_random(value) && !PLAIN_ENDINGS.end(name))
}

/// Whether the value only says where to get the real one, as `${TOKEN}`, `$(pass show a)` and `{env:TOKEN}` do.
fn is_reference(value: &[u8]) -> bool {
    let is_name =
        |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_');
    let between = |start: &str, end: &str| value.strip_prefix(start.as_bytes())?.strip_suffix(end.as_bytes());
    between("${", "}").is_some_and(|name| {
        name.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"_:-?".contains(&byte)) && !name.contains_str(":-")
    }) || between("$", "")
        .is_some_and(|name| is_name(name) && (name.contains(&b'_') || name.to_str().is_ok_and(is_secret_word)))
        || [("$(", ")"), ("{env:", "}"), ("{file:", "}")].iter().any(|(start, end)| between(start, end).is_some())
}

/// A count, a port, a duration such as `30s`, a version or an IPv4 address.
fn is_number(value: &[u8]) -> bool {
    let number: &[u8] = value.trim_end_with(|it| it.is_ascii_alphabetic());
    let is_short = |part: &[u8]| (1..=7).contains(&part.len()) && part.iter().all(u8::is_ascii_digit);
    (value.len() - number.len() <= 2 || !number.is_empty() && UNITS.has(&value[number.len()..]))
        && number.len() <= 21
        && number.split(|byte| b".:,".contains(byte)).all(is_short)
}

/// Whether each piece between two signs is a word or a number, with at most so many `changes` between letters and digits.
fn is_made_of_words(value: &[u8], changes: usize) -> bool {
    let is_word = |piece: &[u8]| {
        let count = |kind: fn(&u8) -> bool| piece.windows(2).filter(|pair| kind(&pair[0]) != kind(&pair[1])).count();
        piece.len() <= 32
            && count(u8::is_ascii_digit) <= changes
            && count(u8::is_ascii_uppercase) <= 1 + piece.len() / 2
    };
    value.find_byteset("!#&^?%$").is_none()
        && value.split(|it| it.is_ascii() && !it.is_ascii_alphanumeric()).all(is_word)
}

fn has_form_of_name(value: &[u8]) -> bool {
    !value.iter().any(u8::is_ascii_uppercase) && is_made_of_words(value.trim_start_with(|it| it == '!'), 3)
}

/// A host, a file's name, a relative path or a scoped package. Dots and slashes alone do not make one.
fn is_location(value: &[u8]) -> bool {
    let parts = || value.split_str("/").filter(|part| !part.is_empty());
    let has_known_ending = |part: &[u8]| part.rsplit_once_str(".").is_some_and(|(_, ending)| is_known_word(ending));
    let has_known_start: bool =
        value.starts_with(b"@") || value.starts_with(b".") || parts().take(1).any(is_known_word);
    is_made_of_words(value, 2) && (parts().any(has_known_ending) || has_known_start && value.contains(&b'/'))
}

/// Options, escape sequences, what the shell works out, dates, locations, and lists of those.
fn has_form_of_setting(value: &[u8]) -> bool {
    let is_date: bool =
        value.len() >= 10 && value[4] == b'-' && value.iter().all(|it| b"0123456789-:.+TZ ".contains(it));
    let is_option = |word: &[u8]| {
        word.starts_with(b"--") || word.starts_with(b"-") && (word.len() <= 5 || word.len() < value.len())
    };
    let is_item = |item: &[u8]| {
        let item: &[u8] = item.trim_with(|it| "[]\"' ".contains(it)).trim_start_with(|it| "^!".contains(it));
        has_only_known_words(item) || is_location(item)
    };
    value.fields().take(3).any(is_option) && is_made_of_words(value, 2)
        || value.fields().any(|word| word.starts_with(b"$") && is_reference(word))
        || ["\\e[", "\\E[", "\\033", "\\x1b", "\\[", "\\n", "\\t"]
            .iter()
            .any(|start| value.starts_with(start.as_bytes()))
        || [("${", "}"), ("$(", ")")]
            .iter()
            .any(|(start, end)| value.split_once_str(start).is_some_and(|it| it.1.contains_str(end)))
        || is_date
        || value.split_str(",").all(is_item)
}

fn is_plainly_harmless(name: &str, value: &[u8]) -> bool {
    let is_ordinary = |word: &[u8]| word.len() <= 24 && word.find_byteset("=;").is_none() && !looks_random(word);
    let is_host =
        |text: &[u8]| text.iter().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || b".-".contains(it));
    // `admin:1234` has the form of an address too, so the name or the host must say that it is one.
    let is_known_host = |host: &[u8]| {
        ADDRESS_ENDINGS.end(name)
            || host.is_empty()
            || is_number(host)
            || is_location(host)
            || has_only_known_words(host.trim_end_with(|it| it.is_ascii_digit())) && host.len() > 3
            || is_known_word(host)
    };
    let is_address = |one: &[u8]| {
        one.split_once_str(":").is_some_and(|(host, port)| {
            is_host(host) && is_known_host(host) && port.to_str().is_ok_and(|port| port.parse::<u16>().is_ok())
        })
    };
    let is_schedule: bool =
        value.contains(&b'*') && value.iter().all(|it| it.is_ascii_digit() || b"*/,- ".contains(it));
    has_only_known_words(value)
        || value.split_str(",").all(is_address)
        || is_schedule
        || value.strip_prefix(b"file:").is_some_and(|path| is_path(name, path) && !path.contains(&b'?'))
        || is_path(name, value)
        || names_setting(name)
            && !looks_random(value)
            && value.split(|byte| b" ,./:@_-".contains(byte)).all(is_ordinary)
}

/// The parts of `value` that must not be shown. They may overlap, and are in no order.
pub fn secret_parts(name: &str, value: &[u8], doubt: Doubt) -> Vec<Range<usize>> {
    let start: usize = value.find_byte(b' ').filter(|&at| SCHEMES.has(&value[..at])).map_or(0, |at| at + 1);
    shifted(parts_after_scheme(name, &value[start..], doubt), start).collect()
}

fn parts_after_scheme(name: &str, value: &[u8], doubt: Doubt) -> Vec<Range<usize>> {
    let has_only_digits: bool = value.iter().all(u8::is_ascii_digit);
    let is_round = |units: [u64; 2]| {
        value
            .to_str()
            .is_ok_and(|it| it.parse::<u64>().is_ok_and(|it| units.iter().any(|unit| it.is_multiple_of(*unit))))
    };
    let is_amount = || AMOUNT_WORDS.are_in(name) && is_round([1000, 1024]);
    let is_pin = || {
        let last: &str = words(name).next_back().unwrap_or_default();
        // As in `TOKEN_TTL=3599` and `TOKEN_REFRESH=3600`.
        let is_quantity = || {
            AMOUNT_WORDS.has(last.as_bytes())
                || !PASSWORD_WORDS.are_in(name) && !STAGE_WORDS.has(last.as_bytes()) && is_round([60, 100])
        };
        !value.contains(&b',') && is_secret_word(last) && !last.to_ascii_uppercase().ends_with("TOKENS")
            || has_only_digits && value.len() > 3 && is_secret_name(name) && !is_quantity()
    };
    if value.is_empty() || SWITCHES.has(value) {
        return Vec::new();
    }
    if doubt != Doubt::Show && may_be_code(name, value) {
        return std::iter::once(0..value.len()).collect();
    }
    if (is_number(value) || is_amount()) && !is_pin() {
        return Vec::new();
    }
    match value
        .find("://")
        .filter(|&at| value[..at].iter().all(|it| it.is_ascii_alphanumeric() || b"+:.-".contains(it)))
    {
        Some(at) if !value.iter().any(u8::is_ascii_whitespace) => in_url(name, value, at + 3, doubt),
        _ if is_reference(value) => in_text(value),
        _ if is_choice_about_secret(name, value) => Vec::new(),
        _ if seems_secret(name, value) || doubt.hides(name, value) => std::iter::once(0..value.len()).collect(),
        _ if doubt != Doubt::Show => in_text(value).into_iter().chain(passwords_in_logins(name, value)).collect(),
        _ => in_text(value),
    }
}

/// As in `DOOR_CODE=4839`, and not in `VERSION_CODE=1042`.
fn may_be_code(name: &str, value: &[u8]) -> bool {
    let mut words = words(name);
    value.len() > 3
        && value.iter().all(u8::is_ascii_alphanumeric)
        && words.next_back().is_some_and(|last| CODE_WORDS.has(last.as_bytes()))
        && !words.next_back().is_some_and(names_setting)
}

/// `AUTH_DRIVER=session` chooses how a secret is used, and is none itself. `DB_PASSWORD_PROD=master` is one.
fn is_choice_about_secret(name: &str, value: &[u8]) -> bool {
    let names_value = |word: &str| is_secret_word(word) && !METHOD_WORDS.has(word.as_bytes());
    is_known_word(value)
        && !value.iter().any(u8::is_ascii_uppercase)
        && !words(name).any(names_value)
        && !words(name).next_back().is_some_and(is_secret_word)
}

/// The passwords in words such as `user:password@host`. Under some names, `user/password@host` and `user:password` count too.
fn passwords_in_logins(name: &str, value: &[u8]) -> Vec<Range<usize>> {
    let signs: &str = if CONNECTION_ENDINGS.end(name) { ":/" } else { ":" };
    let password = |word: Range<usize>| {
        let text: &[u8] = &value[word.clone()];
        let end: usize = text.rfind_byte(b'@').or(USER_ENDINGS.end(name).then_some(text.len()))?;
        let start: usize = text[..end].find_byteset(signs)? + 1;
        let is_id: bool = end == text.len() && is_number(&text[start..]);
        let is_paths: bool = text[..end].contains(&b'/') && b"/$~.".contains(&text[0]);
        // A prompt has `\u@\h` or `%n@%m`.
        let is_prompt: bool = matches!(text.get(end + 1), Some(b'\\' | b'%')) || PROMPT_ENDINGS.end(name);
        let is_login: bool =
            !is_prompt && !text.contains_str("://") && !is_id && !is_paths && !is_reference(&text[start..end]);
        is_login.then_some(word.start + start..word.start + end)
    };
    pieces(value, 0..value.len(), b" \t").filter_map(password).collect()
}

pub fn shifted(ranges: Vec<Range<usize>>, by: usize) -> impl Iterator<Item = Range<usize>> {
    ranges.into_iter().map(move |range| range.start + by..range.end + by)
}

/// The pieces of `text[within]` between any of the `separators`.
pub fn pieces<'a>(
    text: &'a [u8],
    within: Range<usize>,
    separators: &'a [u8],
) -> impl Iterator<Item = Range<usize>> + 'a {
    text[within.clone()].split(|byte| separators.contains(byte)).scan(within.start, |start, piece| {
        let range: Range<usize> = *start..*start + piece.len();
        *start = range.end + 1;
        Some(range)
    })
}

/// The host and the port of a URL whose `://` ends at `start`.
pub fn host_of_url(url: &[u8], start: usize) -> Range<usize> {
    let end_after = |from: usize| url[from..].find_byteset("/?#;").map_or(url.len(), |length| from + length);
    let first: &[u8] = &url[start..end_after(start)];
    // People write a `/` or a `#` into a password as it is. The text after the colon is then no port.
    let is_cut_short: bool =
        !first.contains(&b'@') && first.rsplit_once_str(":").is_some_and(|(_, port)| !is_number(port));
    // The path of a database's URL has no `@`, so there the last one ends the password.
    let is_web: bool = url.starts_with(b"http") || url.starts_with(b"ssh") || url.starts_with(b"git");
    let before_query: &[u8] = &url[start..url[start..].find_byte(b'?').map_or(url.len(), |length| start + length)];
    let searched: &[u8] = match () {
        () if !is_web && first.contains(&b':') && before_query.contains(&b'@') => before_query,
        () if is_cut_short => &url[start..],
        () => first,
    };
    let host: usize = searched.rfind_byte(b'@').map_or(start, |at| start + at + 1);
    host..end_after(host)
}

/// A URL keeps its scheme, its host and the words of its path, so that programs can still parse it.
fn in_url(name: &str, url: &[u8], start: usize, doubt: Doubt) -> Vec<Range<usize>> {
    let host: Range<usize> = host_of_url(url, start);
    let query: usize = url[host.end..].find_byteset("?#;").map_or(url.len(), |length| host.end + length);
    let login: Range<usize> = start..host.start.saturating_sub(1).max(start);
    let colon: Option<usize> = url[login.clone()].find_byte(b':').map(|at| start + at);
    let user: Range<usize> = start..colon.unwrap_or(login.end);
    let has_no_users: bool = ["redis", "nats"].iter().any(|scheme| url.starts_with(scheme.as_bytes()));
    let name_of_user: &[u8] = &url[user.clone()];
    let is_odd: bool = !is_made_of_words(name_of_user, 2) && !name_of_user.contains_str("%40")
        || name_of_user.len() >= 16 && name_of_user.iter().any(u8::is_ascii_digit);
    // A package index takes a token as the user's name.
    let may_be_token: bool =
        names_secret_url(name) || has_no_users || is_odd || doubt != Doubt::Show && url.starts_with(b"http");
    let is_token: bool = user.len() >= 20 || looks_random(&url[user.clone()]) || colon.is_none() && may_be_token;
    let mut found: Vec<Range<usize>> = colon.map(|colon| colon + 1..login.end).into_iter().collect();
    found.extend(is_token.then_some(user));
    let is_capability = |piece: &Range<usize>| {
        let piece: &[u8] = &url[piece.clone()];
        match name.to_ascii_uppercase().contains("WEBHOOK") {
            true => !piece.iter().all(u8::is_ascii_lowercase) || piece.len() > 12,
            false => !name.is_empty() && looks_random(piece),
        }
    };
    found.extend(pieces(url, host.end..query, b"/:").filter(is_capability));
    for parameter in pieces(url, query..url.len(), b"?&#;") {
        let (key, value) = url[parameter.clone()].split_once_str("=").unwrap_or((b"", &url[parameter.clone()]));
        // A URL inside a URL counts as one value, which bounds the depth.
        let parts: Vec<Range<usize>> = match value.contains_str("://") {
            true => formats::matches(value).map(|found| found.range).collect(),
            // A driver checks its options, whose names say what they are.
            false if doubt != Doubt::Show && !key.is_empty() && !url.starts_with(b"http") => {
                secret_parts(&key.to_str_lossy(), value, Doubt::ShowNames)
            }
            false => secret_parts(&key.to_str_lossy(), value, doubt),
        };
        found.extend(shifted(parts, parameter.end - value.len()));
    }
    found.retain(|range| !range.is_empty() && !is_reference(&url[range.clone()]));
    found
}

/// The keys of known formats in any text, and the secrets in its URLs.
pub fn in_text(text: &[u8]) -> Vec<Range<usize>> {
    let is_key = |found: &formats::Match| found.name != "password";
    let without_scheme =
        |range: Range<usize>| range.start + if text[range.clone()].starts_with(b"Bearer ") { 7 } else { 0 }..range.end;
    let mut found: Vec<Range<usize>> =
        formats::matches(text).filter(is_key).map(|it| without_scheme(it.range)).collect();
    let mut done: usize = 0;
    while let Some(at) = text[done..].find("://").map(|at| done + at) {
        done = text[at..].find_byteset(" \t\r\n\"'`<>\\").map_or(text.len(), |length| at + length);
        let scheme: usize = text[..at].iter().rev().take(16).take_while(|byte| byte.is_ascii_alphabetic()).count();
        found.extend(shifted(in_url("", &text[at - scheme..done], scheme + 3, Doubt::Show), at - scheme));
    }
    found
}

/// The words of free text that look like keys.
pub fn random_words(text: &[u8]) -> Vec<Range<usize>> {
    pieces(text, 0..text.len(), b" \t\r\n\"'`,;:()").filter(|word| looks_random(&text[word.clone()])).collect()
}
