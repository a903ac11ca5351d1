//! The profile file format. The doc comments on its types are also the help text in the JSON Schema.

use std::borrow::Cow;
use std::collections::BTreeMap;

use policy::shell::{Launcher, Wrapper};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use toml::Spanned;

use super::settings;
pub use super::settings::rules::{CommandRule, FileAccess, FileRule, HostRule, MixedFile, RequestRule, Words};

pub const VERSION: u32 = 1;

pub fn schema() -> String {
    let settings = schemars::generate::SchemaSettings::draft07();
    format!("{:#}\n", settings.into_generator().into_root_schema_for::<Document>().as_value())
}

/// A value that knows its place in the file, for error messages.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Placed<T>(pub Spanned<T>);

pub type Text = Placed<String>;

impl<T> std::ops::Deref for Placed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get_ref()
    }
}

impl<T: JsonSchema> JsonSchema for Placed<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

/// A supervise profile or configuration file.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    /// The version of this format. It is 1, also when left out.
    pub version: Option<Placed<u32>>,
    pub description: String,
    /// Profiles that this one builds on, by name or path. By default, the one that the command picks.
    pub extends: Option<Vec<Text>>,
    /// Sets of rules to add, such as `aws` or `postgres`.
    pub shields: Vec<Text>,
    /// The ids of earlier rules to switch off.
    pub disable: Vec<Text>,
    pub ceiling: Option<settings::ceiling::Settings>,
    pub files: Files,
    pub network: Network,
    pub commands: Commands,
    pub deletion: Deletion,
    pub masks: policy::masks::Programs,
    pub environment: Environment,
    pub launch: Launch,
    pub programs: settings::programs::Settings,
    pub undo: Undo,
    pub cache: Cache,
    pub approval: settings::approval::Settings,
    pub audit: settings::audit::Settings,
    pub limits: settings::limits::Settings,
    pub rollout: settings::rollout::Settings,
    pub stage: settings::stage::Settings,
    /// By program: the flags that take a value, so that the value is not read as a flag or a path.
    pub value_flags: BTreeMap<String, Vec<String>>,
    pub registry: Vec<settings::registry::Registry>,
    pub file_rule: Vec<FileRule>,
    pub mixed_file: Vec<MixedFile>,
    pub command_rule: Vec<Placed<CommandRule>>,
    pub host_rule: Vec<HostRule>,
    pub request_rule: Vec<RequestRule>,
    pub tool_rule: Vec<super::tools::ToolRule>,
    pub credential: Vec<Credential>,
    pub forge: Vec<settings::forge::Forge>,
    pub notice: Vec<Notice>,
    pub mirror: Vec<settings::mirror::Mirror>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    /// Paths to read and run.
    pub read: Vec<Text>,
    /// Like `read`, for installed software. Hard links there are not traced.
    pub system: Vec<Text>,
    /// Names of files to read in each directory above the workspace.
    pub above: Vec<String>,
    /// Programs that may make a new directory beside the workspace. The session can then change it.
    pub sibling_makers: Vec<String>,
    /// The names, in lower case, that such a directory may not have.
    pub reserved_siblings: Vec<String>,
    /// The files that such a directory may not hold unless its name has a hyphen, because they make it a module to import.
    pub module_markers: Vec<String>,
    /// Paths to change. Undo covers them.
    pub write: Vec<Text>,
    /// Paths to change that undo does not cover: caches, devices and an agent's own records.
    pub state: Vec<Text>,
    /// Directories to make before the start, if their parent exists.
    pub create: Vec<Text>,
    /// Paths that a program tries and does without. Their refusal is in the audit trail, and not in the summary.
    pub quiet: Vec<Text>,
    /// Directories in which many programs or people each have an entry. A hint never names one of them as a whole.
    pub shared: Vec<Text>,
    /// Files whose change the exit summary points out.
    pub notable: Vec<Text>,
    /// Settings and directories that run programs. A change between two sessions is reported.
    pub watched: Vec<Text>,
    /// Programs that refuse a file whose descriptor has another inode than its path, as the session's version has.
    pub compare_inodes: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// Hosts, such as `example.com`, `*.example.com:443`, `10.0.0.0/8`, a URL, or a group such as `@npm`.
    pub allow: Vec<Text>,
    /// Hosts that a program tries and does without. Their refusal is in the audit trail, and not in the summary.
    pub quiet: Vec<Text>,
    /// Like `quiet`, but a command that the agent runs is told of as usual.
    pub background: Vec<Text>,
    /// Programs that cannot start without a UDP socket. They get one that cannot send.
    pub inert_udp: Vec<String>,
    /// Unix sockets of programs outside the session.
    pub sockets: Vec<Text>,
    /// Ports on which a server of the session may be reached from the network.
    pub listen: Vec<u16>,
    /// Allows UDP, to any host.
    pub udp: bool,
    /// Whether a host that nothing grants is a question, or is refused. By default it is one if a person is at the terminal.
    pub ask: Option<bool>,
    /// The variables that name a file of trusted certificates. They get one that has the session's authority too.
    pub roots_variables: Vec<String>,
    /// Like `roots_variables`, for a file that adds to a program's own certificates.
    pub extra_roots_variables: Vec<String>,
}

/// A message at the start, about a setting that will not work as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notice {
    /// It is printed if the session has this variable, and none of `unless`.
    pub variable: String,
    pub unless: Vec<String>,
    pub text: String,
}

/// A key that the supervisor adds on the way to one host. The session gets a placeholder.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    pub id: Text,
    /// The environment variables that may hold the key.
    pub variables: Vec<String>,
    /// The API's base URL, unless `url_variable` is set.
    pub url: Text,
    /// The variable that programs take the base URL from. It points them at the proxy without TLS.
    pub url_variable: Option<String>,
    /// Put before the command's own, for a program that has no such variable. `{url}` is the base URL.
    #[serde(default)]
    pub arguments: Vec<String>,
    /// The request headers in which the placeholder is replaced, beside `Authorization`.
    #[serde(default)]
    pub headers: Vec<Text>,
    /// The file in which the agent lists the last 20 characters of the keys that you have accepted.
    pub accepted_in: Option<Text>,
    /// The agent's own settings, which the next two keys are about.
    pub settings: Option<Text>,
    /// With this text in them, `arguments` are left out, since they would override the user's own base URL.
    pub own_url_text: Option<String>,
    /// By a text that they must have for a base URL to work: what to tell the user if they lack it.
    #[serde(default)]
    pub needed_text: BTreeMap<String, String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    /// A command whose paths all lie here is not held up by a dangerous word.
    pub sandbox_paths: Vec<Text>,
    /// A command with one of these as its program or as an operand needs a review.
    pub dangerous_words: Vec<String>,
    /// Programs whose operands are only text or names, and are not searched for dangerous words.
    pub text_programs: Vec<String>,
    /// Programs that start the command in their arguments, which the analysis of shell text follows.
    pub launchers: Vec<Launcher>,
    /// The text that agents put around a command, which messages leave out.
    pub wrappers: Vec<Wrapper>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Deletion {
    /// How many files that git could not restore may be deleted within ten minutes.
    pub limit: Option<usize>,
    /// Build output and caches, whose deletion loses no work.
    pub disposable: Vec<Text>,
    /// Programs under which the files that git ignores are build output too.
    pub cleaners: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Environment {
    /// Variables to inherit. `*` is a wildcard.
    pub pass: Vec<String>,
    /// Variables to inherit if their value is a switch, a number or a few words, and does not look like a secret.
    pub pass_if_plain: Vec<String>,
    /// Variables that are not named when they are withheld.
    pub quiet: Vec<String>,
    /// Variables to set.
    pub set: BTreeMap<String, Text>,
    /// If the directory is missing and the variable unset, the variable points into the private temp directory.
    pub fallback: BTreeMap<String, Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Launch {
    /// This table holds only for a command of this name.
    pub program: Option<String>,
    /// This table holds only if one of these files has the text `if_text` in it.
    pub if_files: Vec<Text>,
    pub if_text: String,
    /// Put before the command's own arguments.
    pub arguments: Vec<String>,
    /// In place of `arguments`, if none of `if_files` has the text.
    pub otherwise: Vec<String>,
    /// Printed at the start.
    pub notice: Option<String>,
    /// Options that are taken out of the command, since they would undo `arguments`.
    pub drop: Vec<DroppedOption>,
    /// An option whose value is JSON or a file of JSON, and of which the program takes only the last. All its values
    /// are merged into one.
    pub merge: Option<String>,
    /// Options that name directories for the agent to work in. The session may change those.
    pub grant: Vec<GrantingOption>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GrantingOption {
    pub flag: String,
    /// Whether it takes every word up to the next option.
    #[serde(default)]
    pub many: bool,
    /// What separates several directories in one word.
    pub separator: Option<char>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DroppedOption {
    /// Its spellings, such as `-s` and `--sandbox`.
    pub flags: Vec<String>,
    /// For an option that takes a value: the values to drop it with. `*` is a wildcard.
    pub value: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    /// The cap on the caches of all sessions together, such as `"10 GiB"`. Only in the user's or the machine's `config.toml`.
    pub max_size: Option<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Undo {
    /// The cap on all snapshots together, such as `"2 GiB"`. Only in the user's or the machine's `config.toml`.
    pub max_size: Option<Text>,
    /// How long snapshots are kept, such as `"30 days"`. Only in the user's or the machine's `config.toml`.
    pub max_age: Option<Text>,
    /// Directories that undo skips, each with the files of which one must lie beside it.
    pub rebuildable: BTreeMap<String, Vec<String>>,
    /// For such a directory, the entries of which its tool makes one first. One that began with another entry is saved,
    /// unless the file beside it is older.
    pub first_entries: BTreeMap<String, Vec<String>>,
    /// Files that make a directory of any name rebuildable, each with the other entries that the directory may hold.
    pub environments: BTreeMap<String, Vec<String>>,
    /// The names of the directories that hold installed packages. A package's file is saved if it is overwritten, or if it
    /// has been edited since the install.
    pub packages: Vec<String>,
    /// Paths in `files.state` whose older files are saved if one of the agent's commands deletes or overwrites them.
    pub records: Vec<Text>,
}
