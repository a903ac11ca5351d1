//! The rules as a profile writes them.

use policy::Decision;
use policy::files::Fact;
use policy::mixed::Format;
use policy::rule::LossKind;
use policy::shape::Target;
use policy::sql::Statement;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::format::{Placed, Text};
use crate::settings;

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileAccess {
    /// A rule that refuses reading refuses writing too.
    Read,
    /// A rule that allows writing allows reading too.
    Write,
    #[default]
    Any,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileRule {
    pub id: Text,
    pub verdict: Decision,
    #[serde(default)]
    pub reason: String,
    /// A safer way to do the same.
    pub instead: Option<String>,
    /// In the machine's configuration: no later layer can override or disable the rule.
    #[serde(default)]
    pub locked: bool,
    /// Keeps refusals out of the exit summary. They stay in the audit trail.
    #[serde(default)]
    pub quiet: bool,
    #[serde(default)]
    pub access: FileAccess,
    /// A name with no slash matches in any directory. A match covers all that lies below it.
    pub paths: Vec<Text>,
    #[serde(default)]
    pub except: Vec<Text>,
    /// The names of files that are exempt. A directory with such a name exempts nothing in it.
    #[serde(default)]
    pub except_names: Vec<String>,
    /// The rule does not apply to a file of which one of these is true.
    #[serde(default)]
    pub unless: Vec<Fact>,
    pub mask: Option<settings::mask::Mask>,
    /// What a refusal tells the user, in place of the flag that would grant the file.
    pub advice: Option<String>,
    /// For `in-own-entry`: the name of the file in which an entry names its project.
    pub marker: Option<String>,
    /// For `in-own-entry`: a directory with a subdirectory for each project, whose files name the project's entries.
    pub records: Option<Text>,
    /// The rule applies to these programs alone.
    #[serde(default)]
    pub programs: Vec<String>,
    #[serde(default)]
    pub except_programs: Vec<String>,
    /// Paths that the rule must match. They are checked when the profile is read.
    #[serde(default)]
    pub examples: Vec<Text>,
    /// Paths that the rule must not match.
    #[serde(default)]
    pub counterexamples: Vec<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MixedFile {
    pub id: Text,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub locked: bool,
    pub format: Format,
    pub paths: Vec<Text>,
    #[serde(default)]
    pub except: Vec<Text>,
    /// The names of files that are exempt. Unlike `except`, they exempt nothing below a directory of that name.
    #[serde(default)]
    pub except_names: Vec<String>,
    /// A match of `paths` is exempt if it lies in a directory with one of these names.
    #[serde(default)]
    pub except_in: Vec<String>,
    #[serde(default)]
    pub unless: Vec<Fact>,
    /// The keys that may change. With this list, a change to any other key is held back.
    pub harmless: Option<Vec<String>>,
    /// Further keys that may change in a file with secrets, to which a person must agree anyway.
    #[serde(default)]
    pub harmless_if_asked: Vec<String>,
    /// Dotted keys whose change is held back in any case, or `key=value`. `*` is a wildcard.
    #[serde(default)]
    pub keys: Vec<String>,
    /// A value that holds one of these texts is not harmless.
    #[serde(default)]
    pub guarded_text: Vec<String>,
    /// Keys for which the sessions in a workspace have values of their own, which never reach the real file.
    #[serde(default)]
    pub private: Vec<String>,
    /// Like `private`, and the sessions do not see the real values.
    #[serde(default)]
    pub hidden: Vec<String>,
    /// The files among `paths` that may be deleted, whatever they hold.
    #[serde(default)]
    pub removable: Vec<Text>,
    /// Spares the paths in `files.state`.
    #[serde(default)]
    pub except_state: bool,
    /// The session does not see what is held back, so that it has no effect there either.
    #[serde(default)]
    pub unseen: bool,
    /// What is held back lasts only as long as the session, and is not reported.
    #[serde(default)]
    pub quiet: bool,
    /// Profiles of version 1 may have it. Every mixed file can be written in place.
    #[serde(default, rename = "in_place")]
    #[schemars(skip)]
    _in_place: bool,
    /// Contents that the rule must match, or paths if it is `opaque`. They are checked when the profile is read.
    #[serde(default)]
    pub examples: Vec<Text>,
    /// Contents that the rule must not match.
    #[serde(default)]
    pub counterexamples: Vec<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRule {
    pub id: Text,
    pub verdict: Decision,
    #[serde(default)]
    pub reason: String,
    pub instead: Option<String>,
    #[serde(default)]
    pub locked: bool,
    #[serde(default)]
    pub quiet: bool,
    pub hosts: Vec<Text>,
    #[serde(default)]
    pub programs: Vec<String>,
    #[serde(default)]
    pub except_programs: Vec<String>,
    /// Destinations, as HOST:PORT, that the rule must match. They are checked when the profile is read.
    #[serde(default)]
    pub examples: Vec<Text>,
    /// Destinations, as HOST:PORT, that the rule must not match.
    #[serde(default)]
    pub counterexamples: Vec<Text>,
}

/// A rule about single HTTP requests. The proxy ends TLS for the hosts of a rule that can refuse.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestRule {
    pub id: Text,
    pub verdict: Decision,
    #[serde(default)]
    pub reason: String,
    pub instead: Option<String>,
    #[serde(default)]
    pub locked: bool,
    pub hosts: Vec<Text>,
    /// By default, every method.
    #[serde(default)]
    pub methods: Words,
    /// Paths without a query, in any case. `*` matches slashes too. By default, every path.
    #[serde(default)]
    pub paths: Words,
    /// The rule is only about requests into which the proxy puts a secret, and does not make it end TLS.
    #[serde(default)]
    pub only_with_secret: bool,
    /// Requests, as `METHOD URL`, that the rule must match. They are checked when the profile is read.
    #[serde(default)]
    pub examples: Vec<Text>,
    /// Requests that the rule must not match.
    #[serde(default)]
    pub counterexamples: Vec<Text>,
}

/// One word, or a list of them.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a string, or a list of strings")]
pub enum Words {
    One(String),
    Many(Vec<String>),
}

impl Default for Words {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl Words {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(word) => std::slice::from_ref(word),
            Self::Many(words) => words,
        }
    }
}

/// All the conditions that are given must hold.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandRule {
    pub id: Option<Text>,
    pub verdict: Option<Decision>,
    pub reason: String,
    /// A safer way to do the same.
    pub instead: Option<String>,
    /// In the machine's configuration: no later layer can override or disable the rule.
    pub locked: bool,
    /// What to count for the person who is asked.
    pub at_stake: Option<LossKind>,
    /// The program's name, or one of several. `*` is a wildcard.
    pub program: Words,
    /// The first operands, such as `"stash drop"`, or one of several.
    pub subcommand: Words,
    /// Flags that must all be given. Write the spellings of one flag as `"-f|--force"`.
    pub flags: Words,
    pub without_flags: Words,
    /// Wildcards, of which an operand must match one.
    pub arguments: Words,
    pub without_arguments: Words,
    /// Paths, in which an operand must lie once it is resolved.
    pub paths: Vec<Text>,
    /// What an operand must be, once it is resolved.
    pub target: Option<Target>,
    /// SQL statements, of which one must be in an argument, in the input, or in the file of `-f`.
    pub sql: Vec<Statement>,
    /// What the command prints goes to a shell or an interpreter, as code.
    pub output_is_run: bool,
    /// The command does not work in a temp directory or a cache.
    pub outside_scratch: bool,
    /// It is not known that the command is git, and throws away nothing or only the session's own work.
    pub may_lose_work: bool,
    /// A key or a withheld value is in an argument, in the input, or in a file that the command is told to send.
    pub carries_secret: bool,
    /// A last resort: each must be found in the program's name and arguments, joined by spaces.
    pub regex: Option<Placed<Words>>,
    pub without_regex: Option<Placed<Words>>,
    /// A program that led to this one.
    pub parent: Words,
    pub without_parent: Words,
    /// Further conditions, of which one set must hold.
    pub any: Vec<CommandRule>,
    /// Shell text that the rule must match. They are checked when the profile is read.
    pub examples: Vec<Text>,
    /// Shell text that the rule must not match.
    pub counterexamples: Vec<Text>,
}
