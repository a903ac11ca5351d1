//! Finds the secrets in shell text: in its assignments, and in what it hands to a program.
//!
//! The code must still run, so the words of a command are shown unless their place or their shape says that they are data.

use std::ops::Range;

use base::paths;
use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::Found;
use super::lines::{LINE_ENDS, assignments, judged, past, until, word_at};

/// Programs, what stands before a password on their line, and the signs that end a user's name in the same word. Nothing in
/// the names of these options gives their meaning away.
const PASSWORD_OPTIONS: [(&str, &[&str], &str); 13] = [
    ("mysql mariadb 7z rar", &["-p"], ""),
    ("sshpass mongo rdesktop login", &["-p "], ""),
    ("redis-cli valkey-cli", &["-a "], ""),
    ("curl", &["-u ", "--user ", "-U ", "--proxy-user "], ":"),
    ("http xh", &["-a "], ":"),
    ("lftp", &["-u "], ","),
    ("sqlplus", &[""], "/"),
    ("sqlcmd ipmitool zip mosquitto", &["-P "], ""),
    ("ldap", &["-w "], ""),
    ("openssl", &["-k ", "pass:"], ""),
    ("freerdp", &["/p:"], ""),
    ("nmcli", &["password ", "wifi-sec.psk "], ""),
    ("smbclient rpcclient", &["-U "], "%"),
];
/// These take text or code on their input, and no login.
const TEXT_READERS: &str = "grep egrep fgrep rg sed awk gawk tr cut sort uniq head tail wc tee cat column fmt fold rev nl paste bc \
    xargs read mapfile readarray done while jq less more fzf lolcat cowsay figlet source . sh bash zsh \
    gpg-connect-agent";
/// A command is looked at this far, which keeps the time linear in a text with no line end.
const MAX_COMMAND: usize = 1024;
const MAX_OPERANDS: usize = 8;

pub fn find(text: &[u8], doubt: Doubt) -> Vec<Found> {
    let mut found: Vec<Found> = assignments(text, 0, doubt);
    found.extend(settings(text, doubt));
    found.extend(after_options(text));
    found.extend(inputs(text));
    let is_bare = |word: &Range<usize>| {
        !text[word.clone()].contains(&b'=')
            && text[word.start] != b'-'
            && !text[..word.start].trim_end_with(|it| "\"'".contains(it)).ends_with(b"=")
    };
    found.extend(Found::all("", values::random_words(text).into_iter().filter(is_bare).collect(), 0));
    found
}

/// `text` up to the end of the command that goes on at `start`.
fn through_command(text: &[u8], start: usize) -> &[u8] {
    let near: &[u8] = &text[..text.len().min(start + MAX_COMMAND)];
    &near[..until(near, start, LINE_ENDS)]
}

fn is_literal(text: &[u8], word: &Range<usize>) -> bool {
    let is_computed: bool = text[word.clone()].find_byteset("$`").is_some() && !text[..word.start].ends_with(b"'");
    !is_computed && !text[word.clone()].starts_with(b"$")
}

/// The variables of fish and csh, which are set with no equals sign: `set -gx NAME value`.
fn settings(text: &[u8], doubt: Doubt) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    for verb in ["set", "setenv", "SETUVAR"] {
        let is_verb = |&at: &usize| {
            let before: &[u8] = &text[at.saturating_sub(MAX_COMMAND)..at];
            let last: &[u8] = before.trim_end_with(|it| " \t#".contains(it));
            let is_after_keyword: bool =
                ["and", "or", "not", "if", "else", "begin"].iter().any(|it| last.ends_with(it.as_bytes()));
            matches!(text.get(at + verb.len()), Some(b' ' | b'\t'))
                && (last.last().is_none_or(|last| b"\n\r;&|'\"".contains(last)) || is_after_keyword && last != before)
        };
        for at in text.find_iter(verb).filter(is_verb) {
            let near: &[u8] = &text[..text.len().min(at + MAX_COMMAND)];
            // A backslash at the end of a line continues the command.
            let next = |from: usize| {
                let mut at: usize = past(near, from, " \t");
                while near[at..].starts_with(b"\\\n") || near[at..].starts_with(b"\\\r\n") {
                    at = past(near, at + 1, " \t\r\n");
                }
                at
            };
            let (mut start, mut options): (usize, Vec<&[u8]>) = (next(at + verb.len()), Vec::new());
            while near[start..].starts_with(b"-") {
                options.push(&near[start..until(near, start, " \t\r\n")]);
                start = next(until(near, start, " \t\r\n"));
            }
            let has = |letter: u8, long: &[u8]| {
                options.iter().any(|it| *it == long || !it.starts_with(b"--") && it.contains(&letter))
            };
            if has(b'q', b"--query") || has(b'e', b"--erase") {
                continue;
            }
            let end: usize = until(near, start, " \t:\r\n");
            let is_name = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            let name: Option<&str> = near[start..end].trim_with(|it| "\"'".contains(it)).to_str().ok().filter(is_name);
            // These are about the keyboard, or about the words of a command line.
            let is_code = |name: &&str| {
                name.ends_with("key_bindings")
                    || has(b'l', b"--local") && ["key", "keys", "token", "tokens"].contains(name)
            };
            let Some(name) = name.filter(|name| !is_code(name)) else { continue };
            // Only a variable in capitals holds a setting. The others belong to the code.
            let doubt: Doubt = if name.bytes().any(|byte| byte.is_ascii_lowercase()) { Doubt::Show } else { doubt };
            let value = word_at(&text[..text.len().min(at + 8 * MAX_COMMAND)], next(past(near, end, ":")))
                .filter(|it| is_literal(text, it) && ![&b"&&"[..], b"||", b"|"].contains(&&text[it.clone()]));
            found.extend(value.into_iter().flat_map(|value| judged(text, name, value, doubt)));
        }
    }
    found
}

fn after_options(text: &[u8]) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    // The program may be named only by the variable that has its options, as in `MYSQL_OPTS`.
    let lower_case: Vec<u8> = text.to_ascii_lowercase();
    for (programs, options, signs) in PASSWORD_OPTIONS {
        for (program, start) in programs.split(' ').flat_map(|it| lower_case.find_iter(it).map(move |at| (it, at))) {
            // `rar` is a part of `library`, but `unrar` and `xfreerdp` are programs.
            let before: &[u8] = &lower_case[..start];
            let before: &[u8] = before.strip_suffix(b"un").or(before.strip_suffix(b"x")).unwrap_or(before);
            if before.last().is_some_and(u8::is_ascii_alphabetic) {
                continue;
            }
            let line: &[u8] = through_command(text, start);
            let end: usize = ["&&", "||", " | ", "; "]
                .iter()
                .filter_map(|it| line[start..].find(it))
                .min()
                .map_or(line.len(), |at| start + at);
            for option in options {
                let at: Option<usize> = line[start..end].find_iter(option).find(|&at| {
                    at > 0
                        && b" \"'".contains(&line[start + at - 1])
                        && !(option.is_empty() && line[start + at..].starts_with(b"-"))
                });
                let Some(word) = at.and_then(|at| word_at(line, start + at + option.len())) else { continue };
                let after_user = || text[word.clone()].find_byteset(signs).filter(|&at| at > 0).map(|at| at + 1);
                let password: Option<usize> =
                    if signs.is_empty() { Some(0) } else { after_user().or((program == "curl").then_some(0)) };
                // The name may be that of a host or a container, and `-p` then gives a port.
                let is_port = |word: &[u8]| {
                    ["login", "mongo"].contains(&program)
                        && word.iter().all(|it| it.is_ascii_digit() || b".:".contains(it))
                };
                let is_password =
                    |it: &Range<usize>| !text[it.clone()].starts_with(b"$") && !is_port(&text[it.clone()]);
                let password: Option<Range<usize>> = password.map(|at| word.start + at..word.end).filter(is_password);
                found.extend(Found::all(program, password.into_iter().collect(), 0));
            }
        }
    }
    found
}

/// What a command does with its input.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Text,
    Password,
    /// It may take a password, which is then its whole input and one word.
    Unknown,
}

impl Reader {
    fn of(command: &[u8]) -> Self {
        let command: &[u8] = &command[..until(command, 0, "|;&")];
        let words = || command.fields().map(|word| paths::base_name(word.trim_with(|it| "\\\"'()".contains(it))));
        let asks = |word: &[u8]| {
            word.contains_str("stdin") && word.starts_with(b"-")
                || word.contains_str("passw")
                || word.contains_str("passphrase")
        };
        let is_sudo_option = |word: &[u8]| word.starts_with(b"-") && word.contains(&b'S');
        let after_sudo = words().skip_while(|word| *word != b"sudo").skip(1);
        let is_program = |word: &&[u8]| !word.contains(&b'=') && ![&b"command"[..], b"sudo"].contains(word);
        let program: &[u8] = words().find(is_program).unwrap_or_default();
        // A name with an underscore is that of a function.
        let is_text: bool = program.contains(&b'_') || TEXT_READERS.split(' ').any(|it| it.as_bytes() == program);
        match () {
            () if after_sudo.take_while(|word| word.starts_with(b"-")).any(is_sudo_option) => Self::Password,
            () if words().any(asks) && (!is_text || words().any(|word| word == b"sudo")) => Self::Password,
            () if is_text => Self::Text,
            () => Self::Unknown,
        }
    }

    fn secrets(self, text: &[u8], words: &[Range<usize>]) -> Vec<Found> {
        let literal = words.iter().filter(|word| is_literal(text, word)).cloned();
        match (self, words) {
            (Self::Password, _) => Found::all("input", literal.collect(), 0).collect(),
            (Self::Unknown, [word]) if !text[word.clone()].contains(&b' ') => {
                literal.flat_map(|word| judged(text, "input", word, Doubt::Hide)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The literal words that are fed to a program, as in `echo word | sudo -S` and `login <<< word`.
fn inputs(text: &[u8]) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    for writer in ["echo ", "printf "] {
        let mut done: usize = 0;
        while let Some(start) = text[done..].find(writer).map(|at| done + at + writer.len()) {
            let line: &[u8] = through_command(text, start);
            let (mut words, end): (Vec<Range<usize>>, usize) = operands(line, start);
            // A format stays, so that the command still works.
            words.retain(|word| writer == "echo " || !text[word.clone()].starts_with(b"%"));
            let is_piped: bool = line[end..].starts_with(b"|") && !line[end..].starts_with(b"||");
            found.extend(is_piped.then(|| Reader::of(&line[end + 1..]).secrets(text, &words)).into_iter().flatten());
            // A quote that seemed to open may have closed an alias, after which another one follows.
            done = if is_piped { end } else { words.first().map_or(end, |word| word.end.min(end)) };
        }
    }
    for at in text.find_iter("<<<") {
        let before: &[u8] = &text[at.saturating_sub(MAX_COMMAND)..at];
        let command: &[u8] = &before[before.rfind_byteset("\n;|&({<").map_or(0, |end| end + 1)..];
        let line: &[u8] = through_command(text, at);
        let word: Option<Range<usize>> = word_at(line, past(line, line.len().min(at + 3), " \t"));
        found.extend(Reader::of(command).secrets(text, word.as_slice()));
    }
    found
}

/// The operands of the command from `start` on, without their quotes and a final `\n`, and where they end.
fn operands(line: &[u8], start: usize) -> (Vec<Range<usize>>, usize) {
    let (mut words, mut at): (Vec<Range<usize>>, usize) = (Vec::new(), past(line, start, " \t"));
    while words.len() < MAX_OPERANDS && !matches!(line.get(at), None | Some(b'|' | b';' | b'&' | b'>' | b'#')) {
        let quote: usize = at + usize::from(line[at..].starts_with(b"\\\""));
        let word: Range<usize> = match line[quote] {
            b'"' | b'\'' => {
                quote + 1..line[quote + 1..].find(&line[at..=quote]).map_or(line.len(), |it| quote + 1 + it)
            }
            _ => at..until(line, at + 1, " \t|;&>"),
        };
        // A lone quote at the end of a word closes the alias, and with it the command.
        if word.start == at && matches!(&line[word.clone()], [rest @ .., last @ (b'"' | b'\'')] if !rest.contains(last))
        {
            return (words, word.end - 1);
        }
        at = past(line, line.len().min(word.end + word.start - at), " \t");
        let kept: usize = if line[word.clone()].ends_with(b"\\n") { 2 } else { 0 };
        if !matches!(line[word.clone()], [b'-', _] | [b'-', _, _]) {
            words.push(word.start..word.end - kept);
        }
    }
    (words, at)
}
