//! What the masks know about programs. It comes from the `[masks]` table of the profiles.

use base::paths;
use bstr::ByteSlice;
use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::Deserialize;

/// What a masked copy shows of the command lines in a file.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Programs {
    /// Programs that take no secret, so that their operands are shown.
    #[schemars(with = "Vec<String>")]
    plain_programs: FxHashSet<String>,
    /// Programs and subcommands that start the program which is named after them.
    #[schemars(with = "Vec<String>")]
    launchers: FxHashSet<String>,
    password_options: Vec<PasswordOptions>,
}

/// Options whose value is masked even if it is an ordinary word or a number.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PasswordOptions {
    /// The starts of the programs' names.
    programs: Vec<String>,
    /// What stands before the password. If it ends in a space, the password is the next word.
    pub options: Vec<String>,
    /// The sign between a user's name and the password, if the value has both.
    pub after: Option<char>,
}

fn lists(names: &FxHashSet<String>, word: &[u8]) -> bool {
    let is_listed = |name: &[u8]| name.to_str().is_ok_and(|name| names.contains(name));
    let name: &[u8] = paths::base_name(word.trim_with(|it| "\\\"'".contains(it)));
    is_listed(name) || is_listed(name.trim_end_with(|it| it == '.' || it.is_ascii_digit()))
}

impl Programs {
    pub fn extend(&mut self, more: &Self) {
        self.plain_programs.extend(more.plain_programs.iter().cloned());
        self.launchers.extend(more.launchers.iter().cloned());
        self.password_options.extend(more.password_options.iter().cloned());
    }

    pub(super) fn password_options(&self, program: &[u8]) -> impl Iterator<Item = &PasswordOptions> {
        let is_named =
            |name: &String| program.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name.as_bytes()));
        self.password_options.iter().filter(move |entry| entry.programs.iter().any(is_named))
    }

    pub(super) fn is_plain(&self, word: &[u8]) -> bool {
        lists(&self.plain_programs, word)
    }

    pub(super) fn is_launcher(&self, word: &[u8]) -> bool {
        lists(&self.launchers, word)
    }
}
