//! Finds the secrets in shell text: in its assignments, in what it hands to a program, and in its comments.
//!
//! The code must still run, so the names of programs are shown, and so are the operands of those that take no secret.

mod named;
mod operands;
mod script;

use std::ops::Range;

use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;
use rustc_hash::FxHashSet;
use script::{Command, Script, Word};

use super::lines::MAX_NAME;
use super::{Found, MAX_FOUND, Programs, Syntax};

/// The shells' words that a command follows.
const KEYWORDS: &str = "if then else elif while until do ! time and or not begin command builtin exec eval trap noglob";
/// How deep code in quotes is followed, as in an alias that calls `sh -c`.
const MAX_QUOTING: usize = 4;

fn is_one_of(list: &str, word: &[u8]) -> bool {
    list.split(' ').any(|it| it.as_bytes() == word)
}

struct Search<'a> {
    text: &'a [u8],
    programs: &'a Programs,
    doubt: Doubt,
    quoting: usize,
    /// The values that a name or an option marks as secret.
    named: Vec<Found>,
    /// The words that are merely not plainly harmless.
    doubtful: Vec<Found>,
    /// The words that the code uses as names, patterns or choices.
    code: FxHashSet<&'a [u8]>,
}

/// The secrets in a file of shell text.
pub fn find(text: &[u8], syntax: Syntax, programs: &Programs) -> Result<Vec<Found>, String> {
    let doubt: Doubt = if syntax == Syntax::Envrc { Doubt::Hide } else { Doubt::ShowSettings };
    let mut search: Search<'_> = Search::new(text, programs, doubt);
    search.run(0..text.len())?;
    let Search { named, mut doubtful, code, .. } = search;
    // The search has stopped at the limit, which the caller must see.
    let is_cut_short: bool = doubtful.len() > MAX_FOUND;
    // A value must stay as it is if the code tests for it. A session can write to `.envrc`, and could try guesses that way.
    doubtful.retain(|one| match syntax {
        Syntax::Shell => is_cut_short || !code.contains(&text[one.range.clone()]),
        _ => syntax != Syntax::ShellVariables,
    });
    let is_bare = |word: &Range<usize>| {
        !text[word.clone()].contains(&b'=')
            && text[word.start] != b'-'
            && !text[..word.start].trim_end_with(|it| "\"'".contains(it)).ends_with(b"=")
    };
    let random = Found::all("", values::random_words(text).into_iter().filter(is_bare).collect(), 0);
    Ok(named.into_iter().chain(doubtful).chain(random).collect())
}

/// The secrets in the operands of a command line that a setting holds.
pub fn in_command(text: &[u8], line: Range<usize>, programs: &Programs) -> Result<Vec<Found>, String> {
    let mut search: Search<'_> = Search::new(text, programs, Doubt::ShowSettings);
    search.run(line)?;
    Ok(search.named.into_iter().chain(search.doubtful).collect())
}

impl<'a> Search<'a> {
    fn new(text: &'a [u8], programs: &'a Programs, doubt: Doubt) -> Self {
        Self { text, programs, doubt, quoting: 0, named: Vec::new(), doubtful: Vec::new(), code: FxHashSet::default() }
    }

    fn spelling(&self, word: &Word) -> &'a [u8] {
        self.text[word.whole.clone()].trim_with(|it| "\\\"'".contains(it))
    }

    fn run(&mut self, range: Range<usize>) -> Result<(), String> {
        let script: Script = script::parse(self.text, range)?;
        self.named_in(&script, self.doubt, 0);
        self.doubtful_in(&script)
    }

    /// The name that `word` assigns to, and the literals of the value.
    fn assigned(&self, word: &Word) -> Option<(&'a str, Vec<Range<usize>>)> {
        let first: &Range<usize> = word.literals.first().filter(|first| first.start <= word.whole.start + 1)?;
        let sign: usize = first.start + self.text[first.clone()].find_byte(b'=')?;
        let name: &str = self.text[first.start..sign].to_str().ok().filter(|name| !name.contains(' '))?;
        let value = word.literals.iter().map(|it| it.start.max(sign + 1)..it.end).filter(|it| !it.is_empty());
        Some((name.trim_end_matches('+'), value.collect()))
    }

    /// Whether the shell works a part of `value` out. Any other dollar sign in it may be that of a password.
    fn is_computed(&self, value: Range<usize>) -> bool {
        let value: &[u8] = &self.text[value];
        let has_expansion = || ["$(", "${", "`"].iter().any(|it| value.contains_str(it));
        !value.starts_with(b"'")
            && !value.starts_with(b"$'")
            && (value.trim_start_with(|it| it == '"').starts_with(b"$") || has_expansion())
    }

    /// Where the program's name stands: after the keywords, the assignments, and the launchers with their options.
    fn program_in(&self, words: &[Word]) -> usize {
        let mut previous: &[u8] = b"";
        let is_before = |word: &&Word| {
            let (spelling, option): (&[u8], &[u8]) = (self.spelling(word), previous);
            previous = spelling;
            spelling.starts_with(b"-")
                || option.starts_with(b"--") && option.len() > 2 && !option.contains(&b'=') && !spelling.contains(&b' ')
                || spelling.first().is_some_and(u8::is_ascii_digit) && self.programs.is_launcher(option)
                || is_one_of(KEYWORDS, spelling)
                || self.programs.is_launcher(spelling) && !spelling.contains(&b' ')
                || self.assigned(word).is_some()
        };
        words.iter().take_while(is_before).count()
    }

    fn is_plain(&self, command: &Command) -> bool {
        let program: Option<&Word> = command.words.get(self.program_in(&command.words));
        program.is_some_and(|program| self.programs.is_plain(self.spelling(program)))
    }

    /// The variable that fish and csh set with no equals sign, as in `set -gx NAME value`, and its values.
    fn variable_of(&self, operands: &[Word]) -> Option<(&'a str, Vec<Range<usize>>)> {
        let (options, words) =
            operands.split_at(operands.iter().take_while(|it| self.spelling(it).starts_with(b"-")).count());
        let has = |letter: u8, long: &[u8]| {
            options
                .iter()
                .map(|it| self.spelling(it))
                .any(|it| it == long || !it.starts_with(b"--") && it.contains(&letter))
        };
        let (first, values) = words.split_first().filter(|_| !has(b'q', b"--query") && !has(b'e', b"--erase"))?;
        let name: &str = self.spelling(first).to_str().ok()?.split(':').next().filter(|name| name.len() <= MAX_NAME)?;
        // These are about the keyboard, or about the words of a command line.
        let is_code: bool = name.ends_with("key_bindings")
            || has(b'l', b"--local") && is_one_of("key keys token tokens", name.as_bytes());
        let after_colon: Range<usize> = first.whole.start + name.len() + 1..first.whole.end;
        let joined: Option<Range<usize>> = self.spelling(first).contains(&b':').then_some(after_colon);
        (!is_code).then(|| (name, joined.into_iter().chain(values.iter().flat_map(|it| it.literals.clone())).collect()))
    }
}
