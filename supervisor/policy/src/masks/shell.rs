//! Finds the secrets in shell text: in its assignments, and in what it hands to a program.
//!
//! The code must still run, so the words of a command are shown unless their place or their shape says that they are data.

use std::ops::Range;

use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::Found;
use super::lines::{LINE_ENDS, assignments, judged, past, until, word_at};

/// What stands before a password on the line of these programs. Nothing in its name gives that away.
const PASSWORD_OPTIONS: [(&str, &[&str]); 10] = [
    ("mysql mariadb 7z rar", &["-p"]),
    ("sshpass mongo rdesktop login", &["-p "]),
    ("redis-cli valkey-cli", &["-a "]),
    ("curl", &["-u ", "--user ", "-U ", "--proxy-user "]),
    ("sqlcmd ipmitool zip mosquitto", &["-P "]),
    ("ldap", &["-w "]),
    ("openssl", &["-k ", "pass:"]),
    ("freerdp", &["/p:"]),
    ("nmcli", &["password ", "wifi-sec.psk "]),
    ("smbclient rpcclient", &["-U "]),
];
/// These only transform text, so what they are fed is no login.
const FILTERS: &str = "grep egrep fgrep rg sed awk gawk tr cut sort uniq head tail wc tee cat column fmt fold rev nl paste bc \
    xargs read jq less more fzf lolcat cowsay figlet xclip xsel pbcopy wl-copy";
/// A command is looked at this far, which keeps the time linear in a text with no line end.
const MAX_COMMAND: usize = 1024;

pub fn find(text: &[u8], doubt: Doubt) -> Vec<Found> {
    let mut found: Vec<Found> = assignments(text, 0, doubt);
    found.extend(after_options(text));
    found.extend(inputs(text).flat_map(|input| judged(text, "", input, Doubt::Hide)));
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

fn after_options(text: &[u8]) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    // The program may be named only by the variable that has its options, as in `MYSQL_OPTS`.
    let lower_case: Vec<u8> = text.to_ascii_lowercase();
    for (programs, options) in PASSWORD_OPTIONS {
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
                let at: Option<usize> =
                    line[start..end].find_iter(option).find(|at| b" \"'".contains(&line[start + at - 1]));
                let Some(word) = at.and_then(|at| word_at(line, start + at + option.len())) else { continue };
                let password: Option<usize> = match *option {
                    "-u " | "-U " | "--user " | "--proxy-user " => {
                        text[word.clone()].find_byteset(":%").map(|at| at + 1).or((program == "curl").then_some(0))
                    }
                    _ => Some(0),
                };
                let password =
                    password.map(|at| word.start + at..word.end).filter(|it| !text[it.clone()].starts_with(b"$"));
                found.extend(Found::all(program, password.into_iter().collect(), 0));
            }
        }
    }
    found
}

fn is_filter(command: &[u8]) -> bool {
    let program: &[u8] = command.fields().find(|word| !word.contains(&b'=') && *word != b"command").unwrap_or_default();
    FILTERS.split(' ').any(|filter| program.trim_with(|it| "\\\"'();".contains(it)) == filter.as_bytes())
        || command.contains_str(" tee ") && !command.contains_str(" -S")
}

/// The literal words that are fed to a program, as in `echo word | sudo -S` and `login <<< word`.
fn inputs(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let piped = ["echo ", "printf "].into_iter().flat_map(|it| text.find_iter(it).map(|at| at + it.len()));
    let here = text.find_iter("<<<").filter_map(|at| {
        let before: &[u8] = &text[at.saturating_sub(MAX_COMMAND)..at];
        let command: &[u8] = &before[before.rfind_byteset("\n;|&({").map_or(0, |end| end + 1)..];
        let line: &[u8] = through_command(text, at);
        let is_read: bool = command.fields().any(|word| word == b"read" || word == b"done");
        word_at(line, past(line, line.len().min(at + 3), " \t")).filter(|_| !is_filter(command) && !is_read)
    });
    piped
        .flat_map(|start| piped_words(through_command(text, start), start))
        .chain(here)
        .filter(|it| is_literal(text, it))
}

/// The operands from `start` on, if their command's output is piped into a program that is no filter.
fn piped_words(line: &[u8], start: usize) -> Vec<Range<usize>> {
    let (mut words, mut at): (Vec<Range<usize>>, usize) = (Vec::new(), past(line, start, " \t"));
    while !matches!(line.get(at), None | Some(b'|' | b';' | b'&' | b'>' | b'#')) {
        let quote: usize = at + usize::from(line[at..].starts_with(b"\\\""));
        let word: Range<usize> = match line[quote] {
            b'"' | b'\'' => {
                quote + 1..line[quote + 1..].find(&line[at..=quote]).map_or(line.len(), |it| quote + 1 + it)
            }
            _ => at..until(line, at + 1, " \t|;&>"),
        };
        at = past(line, line.len().min(word.end + word.start - at), " \t");
        // A line end, an option and a format stay, so that the command still works.
        let kept: usize = if line[word.clone()].ends_with(b"\\n") { 2 } else { 0 };
        if !matches!(line[word.clone()], [b'-', _] | [b'-', _, _] | [b'%', ..]) {
            words.push(word.start..word.end - kept);
        }
    }
    let is_fed: bool = line[at..].starts_with(b"|") && !line[at..].starts_with(b"||") && !is_filter(&line[at + 1..]);
    if is_fed { words } else { Vec::new() }
}
