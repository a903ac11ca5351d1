//! Finds the words that a command hands to a program, and that are not plainly harmless.

use std::ops::Range;

use base::paths;
use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;

use super::script::{self, Command, Script, Word};
use super::{Search, is_one_of};
use crate::masks::free_text;
use crate::masks::lines::doubt_for;

const DECLARATIONS: &str = "export local declare typeset readonly integer float";
/// How deep code in quotes is followed, as in an alias that calls `sh -c`. Deeper text counts as operands.
const MAX_QUOTING: usize = 4;

impl<'a> Search<'a> {
    pub(super) fn command(&mut self, command: &Command, script: &Script) -> Result<(), String> {
        let (before, words) = command.words.split_at(self.program_in(&command.words));
        before.iter().try_for_each(|word| self.assignment(word))?;
        let Some((first, operands)) = words.split_first() else { return Ok(()) };
        let program: &[u8] = self.spelling(first);
        let name = paths::base_name(program).to_str_lossy();
        let is_text: bool = command.reader.map_or(!command.writes_file, |it| self.is_plain(&script.commands[it]));
        match program {
            _ if self.text[first.literals.first().cloned().unwrap_or_default()].contains(&b' ') => {
                self.quoted_code(&first.literals)?;
                self.operands(operands, "alias");
            }
            b"alias" | b"abbr" => operands.iter().try_for_each(|word| {
                self.quoted_code(&self.assigned(word).map_or_else(|| word.literals.clone(), |(_, value)| value))
            })?,
            b"echo" | b"printf" | b"print" if is_text => self.prose(operands),
            b"set" | b"setenv" | b"SETUVAR" => self.setting(operands),
            _ if is_one_of(DECLARATIONS, program) => operands.iter().try_for_each(|word| self.assignment(word))?,
            _ if self.programs.is_plain(program) => self.note_code(operands),
            _ => self.operands(operands, &name),
        }
        self.code.insert(program);
        if self.is_plain(command) && is_text {
            self.prose(&command.inputs)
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
                        self.after_options(name.as_bytes(), &words);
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

    /// Reads the first part of a word as code. The other parts are what that code is joined to.
    fn quoted_code(&mut self, literals: &[Range<usize>]) -> Result<(), String> {
        let is_code: bool = self.quoting < MAX_QUOTING && !literals.is_empty();
        if is_code {
            self.quoting += 1;
            self.script(literals[0].clone())?;
            self.quoting -= 1;
        }
        self.operand(&literals[usize::from(is_code)..], "alias", "");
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

    fn operand(&mut self, literals: &[Range<usize>], program: &str, name: &str) {
        let found = literals.iter().flat_map(|it| free_text::in_operand(self.text, it.clone(), program, name));
        self.doubtful.extend(found);
    }

    fn prose(&mut self, words: &[Word]) {
        let literals = words.iter().flat_map(|word| word.literals.clone());
        self.doubtful.extend(literals.flat_map(|literal| free_text::in_prose(self.text, literal)));
    }

    fn note_code(&mut self, words: &[Word]) {
        let text: &'a [u8] = self.text;
        let literals = words.iter().flat_map(|word| &word.literals).map(|literal| &text[literal.clone()]);
        self.code.extend(literals.flat_map(|it| it.fields_with(|it| !it.is_alphanumeric() && !"-_".contains(it))));
    }
}
