//! Tells the words that start an MCP server from the values that are handed to it.
//!
//! A server cannot start if its name is masked, and nothing in the shape of a word tells a name from a password.

use base::secrets::values::Doubt;
use base::secrets::vocabulary::is_known_word;
use bstr::ByteSlice;

use super::Programs;

/// The options of launchers such as `npx`, `python` and `docker run` that can stand just before the server's name.
const BEFORE_SERVER: [&str; 13] =
    ["-y", "--yes", "-q", "--quiet", "-i", "-t", "-it", "--rm", "--init", "-m", "-u", "-jar", "--"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    /// The list is no command line.
    Elsewhere,
    BeforeServer,
    AfterServer,
}

pub struct Arguments<'a> {
    programs: &'a Programs,
    position: Position,
    previous: &'a [u8],
}

/// What stands before the value in `NAME=value`, `--name=value` or `--env=NAME=value`.
fn assigned_name(word: &str) -> Option<&str> {
    let start: usize = if word.starts_with("--env=") { "--env=".len() } else { 0 };
    let end: usize = start + word[start..].find('=')?;
    word[start..end].bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)).then(|| &word[..end])
}

impl<'a> Arguments<'a> {
    /// For the list under the key `name`, in a table whose `command` is `program`.
    pub fn of(name: &str, program: Option<&[u8]>, programs: &'a Programs) -> Self {
        let position: Position = match name {
            "args" if program.is_some_and(|program| !programs.is_launcher(program)) => Position::AfterServer,
            "args" | "command" => Position::BeforeServer,
            _ => Position::Elsewhere,
        };
        Self { programs, position, previous: b"" }
    }

    /// Whether the next word is a command line for a shell, as after `sh -c`.
    pub fn is_code(&self, word: &[u8]) -> bool {
        self.position == Position::BeforeServer && word.contains(&b' ') && !word.starts_with(b"/")
    }

    /// Takes the next word. Returns where its value starts, the name of that value, and what to do if the value is not
    /// plainly harmless.
    pub fn next(&mut self, word: &'a [u8]) -> (usize, &'a str, Doubt) {
        let previous: &str = std::mem::replace(&mut self.previous, word).to_str().unwrap_or_default();
        let is_value: bool = previous.starts_with('-') && !previous.contains('=') && !BEFORE_SERVER.contains(&previous);
        let option: &str = if is_value && previous.starts_with("--") { previous } else { "" };
        let is_variable = |name: &str| !name.trim_start_matches("--env=").bytes().any(|byte| byte.is_ascii_lowercase());
        // The options of a launcher are its own, and text with spaces is code for a shell.
        let assigned: Option<&str> = word.to_str().ok().filter(|it| !it.contains(' ')).and_then(assigned_name);
        let assigned: Option<&str> =
            assigned.filter(|name| self.position == Position::AfterServer || is_variable(name));
        let doubt: Doubt = match (self.position, assigned) {
            (Position::Elsewhere, _) => Doubt::Show,
            _ if word == b"--" || self.programs.is_launcher(word) => {
                self.position = Position::BeforeServer;
                Doubt::Show
            }
            // `acme==1.2` names a release of a package, and a word in base64 ends in the sign.
            (_, Some(name)) if !matches!(word[name.len() + 1..], [] | [b'=', ..]) => {
                return (
                    name.len() + 1,
                    name,
                    if is_variable(name) { Doubt::ShowSettings } else { Doubt::ShowChoices },
                );
            }
            _ if word.starts_with(b"-") => Doubt::Show,
            (Position::BeforeServer, _) => {
                if !is_value && word != b"." && !is_known_word(word) {
                    self.position = Position::AfterServer;
                }
                Doubt::Show
            }
            (Position::AfterServer, _) if word.contains_str("mcp") || word.contains_str("server") => Doubt::ShowNames,
            (Position::AfterServer, _) if !option.is_empty() => Doubt::ShowChoices,
            (Position::AfterServer, _) => Doubt::ShowSettings,
        };
        (0, option, doubt)
    }
}
