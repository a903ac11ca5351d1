//! Finds the values that a name, an option or the reader of a pipe marks as secret, whatever they look like.

use std::ops::Range;

use base::paths;
use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::script::{self, Command, Script, Word};
use super::{MAX_QUOTING, Search};
use crate::masks::lines::{MAX_NAME, assignments, doubt_for, is_name_byte, judged, word_at};
use crate::masks::programs::PasswordOptions;
use crate::masks::{Found, MAX_FOUND};

/// A program's name is looked for among this many words of a command, which keeps the time linear.
const MAX_WORDS: usize = 32;
const MAX_VALUE: usize = 1024;

impl Search<'_> {
    /// `doubt` holds for the variables in capitals. `quoting` counts the quotes and comments around the script.
    pub(super) fn named_in(&mut self, script: &Script, doubt: Doubt, quoting: usize) {
        script.commands.iter().for_each(|command| self.passwords(command, script, doubt));
        for [name, value] in script.defaults.iter().filter(|[name, _]| name.len() <= MAX_NAME) {
            self.named.extend(judged(self.text, &self.text[name.clone()].to_str_lossy(), value.clone(), Doubt::Show));
        }
        for part in script.literals.iter().chain(&script.comments) {
            if quoting == 0 {
                self.named.extend(assignments(&self.text[..part.end], part.start, doubt));
            }
            // Any text may be code, such as a command for another program, or a line that is switched off.
            if quoting < MAX_QUOTING && self.text[part.clone()].contains(&b' ') {
                self.named_in(&script::parse(self.text, part.clone()).unwrap_or_default(), Doubt::Show, quoting + 1);
            }
        }
    }

    fn passwords(&mut self, command: &Command, script: &Script, doubt: Doubt) {
        for (at, word) in command.words.iter().enumerate().take(MAX_WORDS) {
            self.after_options(paths::base_name(self.spelling(word)), &command.words[at + 1..]);
        }
        command.words.iter().for_each(|word| self.options_in_variable(word));
        let is_alias: bool = command.words.first().is_some_and(|first| self.spelling(first) == b"alias");
        let words = command.words.iter().flat_map(|word| word.items.iter().chain([word])).chain(&command.inputs);
        words.filter(|_| !is_alias).for_each(|word| self.value_in(word, doubt));
        for pair in command.words.windows(2) {
            let option = self.spelling(&pair[0]).to_str_lossy();
            let is_secret: bool = option.starts_with("--")
                && option.len() <= MAX_NAME
                && !option.contains('=')
                && values::is_secret_name(&option);
            let values = pair[1]
                .literals
                .iter()
                .filter(|_| is_secret && !self.spelling(&pair[1]).starts_with(b"-"))
                .map(|it| self.trimmed(it.clone()));
            self.named
                .extend(values.flat_map(|it| judged(self.text, &option, it, Doubt::Show)).collect::<Vec<Found>>());
        }
        let is_fed: bool = !command.inputs.is_empty() && self.reads_password(command);
        let mut fed: Vec<&Word> = command.inputs.iter().filter(|_| is_fed).collect();
        match command.words[self.program_in(&command.words)..].split_first().map(|(it, rest)| (self.spelling(it), rest))
        {
            Some((b"set" | b"setenv" | b"SETUVAR", operands)) => {
                let Some((name, values)) = self.variable_of(operands) else { return };
                let doubt: Doubt = doubt_for(name, doubt);
                self.named.extend(values.into_iter().flat_map(|value| judged(self.text, name, value, doubt)));
            }
            Some((writer @ (b"echo" | b"printf"), operands))
                if command.reader.is_some_and(|reader| self.reads_password(&script.commands[reader])) =>
            {
                // The options and the format stay, so that the command still works.
                let is_data = |word: &&Word| match self.spelling(word) {
                    [b'-', _] | [b'-', _, _] => false,
                    spelling => writer == b"echo" || !spelling.starts_with(b"%"),
                };
                fed.extend(operands.iter().filter(is_data));
            }
            _ => {}
        }
        let literals = fed.into_iter().flat_map(|word| &word.literals).map(|literal| self.trimmed(literal.clone()));
        self.named.extend(Found::all("input", literals.collect(), 0).collect::<Vec<Found>>());
    }

    /// Notes the value that follows `NAME=` in `word`, however it is quoted.
    fn value_in(&mut self, word: &Word, doubt: Doubt) {
        for (index, literal) in word.literals.iter().enumerate() {
            let sign: Option<usize> = match index {
                0 if !self.text[literal.clone()].contains(&b' ') => self.text[literal.clone()].find_byte(b'='),
                _ => self.text[literal.clone()].strip_suffix(b"=").map(<[u8]>::len),
            };
            let Some(sign) = sign.map(|at| literal.start + at) else { continue };
            let length: usize = self.text[literal.start..sign].iter().rev().take_while(|&&it| is_name_byte(it)).count();
            let Some(name) = Some(sign - length..sign).filter(|name| (1..=MAX_NAME).contains(&name.len())) else {
                continue;
            };
            let name = self.text[name].to_str_lossy();
            let (doubt, end): (Doubt, usize) = (doubt_for(&name, doubt), word.whole.end.min(sign + MAX_VALUE));
            let rest = || word.literals[index..].iter().map(|it| it.start.max(sign + 1)..it.end);
            let values: Vec<Range<usize>> = match self.is_computed(sign + 1..end) {
                false => word_at(&self.text[..word.whole.end], sign + 1).into_iter().collect(),
                true if !values::is_secret_name(&name) => Vec::new(),
                true => {
                    rest().filter(|it| self.text[it.clone()].first().is_some_and(u8::is_ascii_alphanumeric)).collect()
                }
            };
            self.named.extend(values.into_iter().flat_map(|value| judged(self.text, &name, value, doubt)));
            if index == 0 || self.named.len() > MAX_FOUND {
                break;
            }
        }
    }

    /// `literal` without the line end after it, and without the escaped quotes that it has in an alias.
    fn trimmed(&self, literal: Range<usize>) -> Range<usize> {
        let start: usize = literal.start + if self.text[literal.clone()].starts_with(b"\\\"") { 2 } else { 0 };
        let value: &[u8] = &self.text[start..literal.end];
        let ending: Option<&str> = ["\\\"", "\\n", "\r\n", "\n"].into_iter().find(|it| value.ends_with(it.as_bytes()));
        start..literal.end - ending.map_or(0, str::len)
    }

    /// Whether the command takes a password on its input, as `sudo -S` and `--password-stdin` do.
    fn reads_password(&self, command: &Command) -> bool {
        let words = || command.words.iter().map(|word| paths::base_name(self.spelling(word)));
        let asks = |word: &[u8]| {
            word.contains_str("stdin") && word.starts_with(b"-")
                || word.contains_str("passw")
                || word.contains_str("passphrase")
        };
        let mut of_sudo = words().skip_while(|word| *word != b"sudo").skip(1).take_while(|word| word.starts_with(b"-"));
        of_sudo.any(|option| option.contains(&b'S') || asks(option)) || words().any(asks) && !self.is_plain(command)
    }

    /// The variable's name may tell the program, as `MYSQL_OPTS` does.
    fn options_in_variable(&mut self, word: &Word) {
        let is_known = |(name, _): &(&str, _)| self.programs.password_options(name.as_bytes()).next().is_some();
        let Some((name, value)) = self.assigned(word).filter(is_known) else { return };
        for literal in value {
            let commands: Vec<Command> = script::parse(self.text, literal).unwrap_or_default().commands;
            commands.iter().for_each(|command| self.after_options(name.as_bytes(), &command.words));
        }
    }

    fn after_options(&mut self, program: &[u8], words: &[Word]) {
        for entry in self.programs.password_options(program) {
            let passwords = (0..words.len()).filter_map(|at| self.password_at(&words[at..], entry));
            self.named.extend(Found::all(&program.to_str_lossy(), passwords.collect(), 0).collect::<Vec<Found>>());
        }
    }

    fn password_at(&self, words: &[Word], entry: &PasswordOptions) -> Option<Range<usize>> {
        let spelling: &[u8] = self.spelling(&words[0]);
        let (word, skipped): (&Word, usize) =
            entry.options.iter().find_map(|option| match option.strip_suffix(' ') {
                Some(option) => words.get(1).filter(|_| spelling == option.as_bytes()).map(|word| (word, 0)),
                None => spelling.starts_with(option.as_bytes()).then_some((&words[0], option.len())),
            })?;
        let start: usize = word.literals.first()?.start + skipped;
        let mut parts = word.literals.iter().map(|it| self.trimmed(it.start.max(start).min(it.end)..it.end));
        match entry.after {
            Some(sign) => parts.find_map(|it| Some(it.start + self.text[it.clone()].find_char(sign)? + 1..it.end)),
            None => parts.find(|part| !part.is_empty()),
        }
    }
}
