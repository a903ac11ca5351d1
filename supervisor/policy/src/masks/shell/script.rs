//! Splits the text of bash, zsh or fish into commands and words. It takes any text, valid or not.

use std::ops::Range;

use bstr::ByteSlice;

use crate::masks::lines::{LINE_ENDS, past, until};

const MAX_DEPTH: usize = 64;
const MAX_EXPRESSION: usize = 1024;
const WORD_ENDS: &[u8] = b" \t\r\n;&|<>()";

#[derive(Clone, Default)]
pub struct Word {
    pub whole: Range<usize>,
    /// The text between its quotes and its expansions.
    pub literals: Vec<Range<usize>>,
    /// If it assigns an array, the words in the parentheses.
    pub items: Vec<Word>,
}

#[derive(Default)]
pub struct Command {
    pub words: Vec<Word>,
    /// Its here-strings and here-documents.
    pub inputs: Vec<Word>,
    /// The index of the command that it is piped into.
    pub reader: Option<usize>,
    pub writes_file: bool,
}

#[derive(Default)]
pub struct Script {
    /// All commands, those in substitutions too.
    pub commands: Vec<Command>,
    pub comments: Vec<Range<usize>>,
    /// The literals of all words.
    pub literals: Vec<Range<usize>>,
    /// The name and the value of each `${NAME:-value}` and its kin.
    pub defaults: Vec<[Range<usize>; 2]>,
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    depth: usize,
    is_too_deep: bool,
    script: Script,
    /// The here-documents that start after this line: the index of the command, and the word that ends each.
    documents: Vec<(usize, Vec<u8>)>,
}

/// Parses `text[range]`. The positions in the result are those in `text`.
pub fn parse(text: &[u8], range: Range<usize>) -> Result<Script, String> {
    let (script, documents) = Default::default();
    let mut parser =
        Parser { text: &text[..range.end], at: range.start, depth: 0, is_too_deep: false, script, documents };
    parser.list(None);
    if parser.is_too_deep { Err(format!("it nests more than {MAX_DEPTH} commands")) } else { Ok(parser.script) }
}

fn name_length(text: &[u8]) -> usize {
    text.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_').count()
}

impl Parser<'_> {
    fn rest(&self) -> &[u8] {
        &self.text[self.at..]
    }

    fn skip(&mut self, count: usize) {
        self.at = self.text.len().min(self.at + count);
    }

    fn begin_command(&mut self) -> usize {
        self.script.commands.push(Command::default());
        self.script.commands.len() - 1
    }

    /// Reads commands up to and including `closer`. Returns the indexes of those that are not nested further.
    fn list(&mut self, closer: Option<u8>) -> Vec<usize> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            (self.is_too_deep, self.at) = (true, self.text.len());
        }
        let mut commands: Vec<usize> = vec![self.begin_command()];
        // Between `[[` and `]]`, the operators join no commands.
        let mut is_in_test: bool = false;
        while let Some(&byte) = self.rest().first() {
            let index: usize = commands[commands.len() - 1];
            let is_empty: bool = self.script.commands[index].words.is_empty();
            let mut ends_command: bool = false;
            match (byte, self.rest().get(1)) {
                _ if is_in_test && b"&|<>()".contains(&byte) => self.skip(1),
                _ if Some(byte) == closer => break,
                (b' ' | b'\t' | b'\r', _) | (b'&', Some(b'>')) | (b'\\', Some(b'\r')) => self.skip(1),
                (b'\\', Some(b'\n')) => self.skip(2),
                // In zsh, `(#i)` is a flag of a pattern.
                (b'#', _) if !self.text[..self.at].ends_with(b"(") => self.comment(),
                (b'(', _) => self.parentheses(),
                (b'<' | b'>', _) => self.redirection(index, closer),
                (b'|', next) if next != Some(&b'|') && !self.text[..self.at].ends_with(b"|") => {
                    self.skip(1);
                    self.script.commands[index].reader = Some(self.script.commands.len());
                    commands.push(self.begin_command());
                }
                (b'\n', _) if self.text[..self.at].ends_with(b"\\\r") => self.skip(1),
                (b'\n' | b';' | b'&' | b'|' | b')', _) => {
                    self.skip(1);
                    (byte == b'\n').then(|| self.read_documents());
                    is_in_test &= byte != b';';
                    ends_command = !is_in_test;
                }
                _ => {
                    let word: Word = self.word(closer);
                    match &self.text[word.whole.clone()] {
                        b"{" | b"}" => (ends_command, is_in_test) = (true, false),
                        spelling => {
                            is_in_test = spelling == b"[[" || is_in_test && spelling != b"]]";
                            ends_command = spelling == b"]]";
                            self.script.commands[index].words.push(word);
                        }
                    }
                }
            }
            if ends_command && !is_empty {
                commands.push(self.begin_command());
            }
        }
        self.skip(1);
        self.depth -= 1;
        commands
    }

    fn comment(&mut self) {
        let end: usize = until(self.text, self.at, LINE_ENDS);
        self.script.comments.push(self.at + 1..end);
        self.at = end;
    }

    fn redirection(&mut self, index: usize, closer: Option<u8>) {
        let end: usize = past(self.text, past(self.text, self.at, "<>"), "&|-");
        let operator: &[u8] = &self.text[self.at..end];
        self.at = past(self.text, end, " \t");
        let word: Word = self.word(closer);
        let command: &mut Command = &mut self.script.commands[index];
        match operator {
            b"<<<" => command.inputs.push(word),
            b"<<" | b"<<-" => self
                .documents
                .push((index, word.literals.iter().flat_map(|it| &self.text[it.clone()]).copied().collect())),
            b">" | b">>" | b">|" => command.writes_file |= !self.text[word.whole].starts_with(b"/dev/"),
            _ => {}
        }
    }

    fn read_documents(&mut self) {
        for (command, end) in std::mem::take(&mut self.documents) {
            let start: usize = self.at;
            let lines = self.rest().lines_with_terminator().take_while(|line| line.trim_ascii() != end);
            let whole: Range<usize> = start..start + lines.map(<[u8]>::len).sum::<usize>();
            self.at = until(self.text, whole.end, "\n");
            self.script.literals.push(whole.clone());
            self.script.commands[command].inputs.push(Word { literals: vec![whole.clone()], whole, items: Vec::new() });
        }
    }

    /// Skips from an `opener` past its `closer`, to the end of the line, or as far as an expression is taken to go.
    fn skip_nested(&mut self, opener: u8, closer: u8) {
        let (mut open, end): (usize, usize) = (0, self.at + MAX_EXPRESSION);
        while let Some(&byte) = self.rest().first().filter(|&&byte| byte != b'\n' && self.at < end) {
            self.skip(if byte == b'\\' { 2 } else { 1 });
            open = open + usize::from(byte == opener) - usize::from(byte == closer);
            if open == 0 {
                break;
            }
        }
    }

    /// Reads the expansion that starts here, if one does. A default value in it is a literal of `word`.
    fn expansion(&mut self, word: &mut Word) {
        let start: usize = self.at;
        let is_backquote: bool = self.rest().starts_with(b"`");
        self.skip(1);
        match self.rest() {
            _ if is_backquote => drop(self.list(Some(b'`'))),
            [b'(', ..] => self.parentheses(),
            [b'{', ..] => {
                self.skip_nested(b'{', b'}');
                self.default_value(start + 2..self.at, word);
            }
            [b'#' | b'?' | b'@' | b'*' | b'$' | b'!', ..] => self.skip(1),
            rest => self.skip(name_length(rest)),
        }
    }

    /// `inside` is the text after a `${`, with the closing brace.
    fn default_value(&mut self, inside: Range<usize>, word: &mut Word) {
        let text: &[u8] = self.text[..inside.end].strip_suffix(b"}").unwrap_or(&self.text[..inside.end]);
        let name: Range<usize> = inside.start..inside.start + name_length(&text[inside.start..]);
        let sign: usize = past(text, name.end, ":");
        if matches!(text.get(sign), Some(b'-' | b'=' | b'+')) {
            let start: usize = past(text, sign + 1, "\"'");
            let value: Range<usize> = start..until(text, start, "$`\"'");
            self.script.defaults.extend((text[sign] != b'+').then(|| [name, value.clone()]));
            word.literals.push(value);
        }
    }

    /// Skips `((…))` if it is arithmetic, and not a list that starts with another.
    fn skip_arithmetic(&mut self) -> bool {
        let start: usize = self.at;
        let is_arithmetic: bool = self.rest().starts_with(b"((") && {
            self.skip(1);
            self.skip_nested(b'(', b')');
            self.rest().starts_with(b")")
        };
        self.at = if is_arithmetic { self.at + 1 } else { start };
        is_arithmetic
    }

    /// Reads what starts with the parenthesis here.
    fn parentheses(&mut self) {
        if !self.skip_arithmetic() {
            self.skip(1);
            self.list(Some(b')'));
        }
    }

    fn word(&mut self, closer: Option<u8>) -> Word {
        let mut word = Word { whole: self.at..self.at, ..Word::default() };
        let (mut start, mut quote, mut has_escapes): (usize, Option<u8>, bool) = (self.at, None, false);
        while let Some(&byte) = self.rest().first() {
            let is_single: bool = quote == Some(b'\'');
            // fish escapes a quote inside quotes, as in 'it\'s'.
            let is_escape = || !is_single || has_escapes || matches!(self.rest(), [_, b'\'', b'a'..=b'z', ..]);
            let is_quote: bool = quote.map_or(b"'\"".contains(&byte), |quote| quote == byte);
            let is_expansion: bool = !is_single && b"$`".contains(&byte);
            if quote.is_none() && (WORD_ENDS.contains(&byte) || Some(byte) == closer) {
                break;
            } else if !is_quote && !is_expansion {
                self.skip(if byte == b'\\' && is_escape() { 2 } else { 1 });
                continue;
            }
            word.literals.push(start..self.at);
            if is_quote {
                has_escapes = self.text[..self.at].ends_with(b"$");
                quote = quote.xor(Some(byte));
                self.skip(1);
            } else {
                self.expansion(&mut word);
            }
            start = self.at;
        }
        word.literals.push(start..self.at);
        word.literals.retain(|literal| !literal.is_empty());
        word.whole.end = self.at;
        self.script.literals.extend(word.literals.iter().cloned());
        if self.text[word.whole.clone()].ends_with(b"=") && self.rest().starts_with(b"(") {
            self.skip(1);
            let lines: Vec<usize> = self.list(Some(b')'));
            word.items =
                lines.into_iter().flat_map(|line| std::mem::take(&mut self.script.commands[line].words)).collect();
        }
        word
    }
}
