//! Finds the words that a command hands to a program, and that are not plainly harmless.

use std::ops::Range;

use base::paths;
use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::script::{self, Command, Script, Word};
use super::{MAX_QUOTING, Search, is_one_of};
use crate::masks::lines::doubt_for;
use crate::masks::{Found, MAX_FOUND, free_text};

const DECLARATIONS: &str = "export local declare typeset readonly integer float";

impl<'a> Search<'a> {
    pub(super) fn doubtful_in(&mut self, script: &Script) -> Result<(), String> {
        script.commands.iter().try_for_each(|command| self.command(command, script))?;
        self.prose(script.comments.iter());
        Ok(())
    }

    fn command(&mut self, command: &Command, script: &Script) -> Result<(), String> {
        let (before, words) = command.words.split_at(self.program_in(&command.words));
        before.iter().try_for_each(|word| self.assignment(word))?;
        let Some((first, operands)) = words.split_first() else { return Ok(()) };
        let program: &[u8] = self.spelling(first);
        let name = paths::base_name(program).to_str_lossy();
        let is_text: bool = command.reader.map_or(!command.writes_file, |it| self.is_plain(&script.commands[it]));
        let is_quoted_code: bool = first.literals.first().is_some_and(|it| self.text[it.clone()].contains(&b' '));
        match program {
            _ if is_quoted_code && self.is_other_language(before) => self.strings_in(&first.literals)?,
            _ if is_quoted_code => {
                self.quoted_code(&first.literals)?;
                self.operands(operands, "alias");
            }
            b"alias" | b"abbr" => operands.iter().try_for_each(|word| {
                self.quoted_code(&self.assigned(word).map_or_else(|| word.literals.clone(), |(_, value)| value))
            })?,
            b"echo" | b"printf" | b"print" if is_text => self.prose(operands.iter().flat_map(|word| &word.literals)),
            b"set" | b"setenv" | b"SETUVAR" => self.setting(operands),
            _ if is_one_of(DECLARATIONS, program) => operands.iter().try_for_each(|word| self.assignment(word))?,
            _ if self.programs.is_plain(program) => self.plain_operands(operands, &name),
            _ => self.operands(operands, &name),
        }
        self.code.insert(program);
        if self.is_plain(command) && is_text {
            self.prose(command.inputs.iter().flat_map(|word| &word.literals))
        } else {
            self.operands(&command.inputs, &name)
        }
        Ok(())
    }

    /// Notes the doubtful words in a value that [`Self::value_in`] has not judged as a whole.
    fn assignment(&mut self, word: &Word) -> Result<(), String> {
        let Some((name, value)) = self.assigned(word) else { return Ok(()) };
        let whole: Range<usize> = word.whole.end.min(word.whole.start + name.len() + 1)..word.whole.end;
        self.code.insert(name.as_bytes());
        word.items.iter().for_each(|item| self.operand(&item.literals, name, name));
        match name.rsplit('_').next().unwrap_or_default() {
            _ if values::is_of_known_tool(name) => {}
            "CMD" | "COMMAND" => self.quoted_code(&value)?,
            "OPTS" | "ARGS" => {
                for literal in value {
                    for Command { words, .. } in script::parse(self.text, literal)?.commands {
                        self.operands(&words, name);
                    }
                }
            }
            _ if doubt_for(name, self.doubt) != Doubt::Show && !self.is_computed(whole) => {}
            _ => self.operand(&value, name, name),
        }
        Ok(())
    }

    fn setting(&mut self, operands: &[Word]) {
        if let Some((name, values)) = self.variable_of(operands) {
            self.code.insert(name.as_bytes());
            (doubt_for(name, self.doubt) == Doubt::Show).then(|| self.operand(&values, name, name));
        }
    }

    /// Whether code after these words is for an interpreter that is no shell, as after `python -c`.
    fn is_other_language(&self, before: &[Word]) -> bool {
        let [.., interpreter, option] = before else { return false };
        is_one_of("-c -e -r", self.spelling(option))
            && self.programs.is_launcher(self.spelling(interpreter))
            && !self.spelling(interpreter).ends_with(b"sh")
    }

    /// In such code, only the quoted strings are data.
    fn strings_in(&mut self, literals: &[Range<usize>]) -> Result<(), String> {
        for literal in literals {
            let mut parts = script::parse(self.text, literal.clone())?.literals;
            parts.retain(|part| {
                self.text[part.clone()].contains(&b'"')
                    || matches!(self.text[..part.start], [.., b'"' | b'\''] if part.start > literal.start)
            });
            self.operand(&parts, "alias", "");
        }
        Ok(())
    }

    /// Reads a word as code. A part that goes on with a command, and code that lies too deep, count as operands.
    fn quoted_code(&mut self, literals: &[Range<usize>]) -> Result<(), String> {
        for (index, literal) in literals.iter().enumerate() {
            let starts_command: bool =
                index == 0 || matches!(self.text[literal.clone()].trim_ascii_start(), [b'&' | b';' | b'|', ..]);
            if starts_command && self.quoting < MAX_QUOTING {
                self.quoting += 1;
                self.doubtful_in(&script::parse(self.text, literal.clone())?)?;
                self.quoting -= 1;
            } else {
                self.operand(std::slice::from_ref(literal), "alias", "");
            }
        }
        Ok(())
    }

    fn operands(&mut self, words: &[Word], program: &str) {
        let mut option: &str = "";
        for word in words {
            self.operand(&word.literals, program, option);
            option =
                self.spelling(word).to_str().ok().filter(|it| it.starts_with("--") && !it.contains('=')).unwrap_or("");
        }
    }

    /// It stops past the limit of a file, which is then refused.
    fn add_doubtful(&mut self, found: impl Iterator<Item = Found>) {
        self.doubtful.extend(found.take((MAX_FOUND + 1).saturating_sub(self.doubtful.len())));
    }

    fn operand(&mut self, literals: &[Range<usize>], program: &str, name: &str) {
        let text: &'a [u8] = self.text;
        self.add_doubtful(literals.iter().flat_map(|it| free_text::in_operand(text, it.clone(), program, name)));
    }

    fn prose<'r>(&mut self, parts: impl Iterator<Item = &'r Range<usize>>) {
        let text: &'a [u8] = self.text;
        self.add_doubtful(parts.flat_map(|part| free_text::in_prose(text, part.clone())));
    }

    /// Even a plain program may be handed a setting's name and its value, as in `git config a.password word`.
    fn plain_operands(&mut self, words: &[Word], program: &str) {
        let (text, mut is_value): (&'a [u8], bool) = (self.text, false);
        for word in words {
            if is_value {
                self.operand(&word.literals, program, "");
            } else {
                let names =
                    |it: &Range<usize>| text[it.clone()].fields_with(|it| !it.is_alphanumeric() && !"-_".contains(it));
                self.code.extend(word.literals.iter().flat_map(names));
            }
            let name: Option<&str> =
                self.spelling(word).to_str().ok().filter(|it| it.contains('.') && !it.contains(['/', ' ']));
            is_value = name.is_some_and(values::is_secret_name);
        }
    }
}
