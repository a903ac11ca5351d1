//! The `[programs]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::format::Text;

/// Makes the programs that the user's own settings name, such as MCP servers, readable and runnable.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Programs")]
pub struct Settings {
    pub named_in: Vec<NamedIn>,
    /// Where clients list their MCP servers. That grants nothing.
    pub servers: Vec<Servers>,
    /// The extensions of scripts, which need not be executable.
    pub extensions: Vec<String>,
    /// The files that mark the top of a program's package.
    pub manifests: Vec<String>,
    /// The options whose value is the directory of the program to run.
    pub directory_flags: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Servers {
    /// Files of JSON, or of TOML if they end in `.toml`.
    pub files: Vec<Text>,
    /// Dotted keys whose values are tables of servers by name. A server has `command`, `args` and `env`.
    pub keys: Vec<String>,
    /// The client's options whose values are more such files, or their content.
    #[serde(default)]
    pub options: Vec<String>,
    /// The clients of which every such file is listed, so that an entry that is in none is not theirs.
    #[serde(default)]
    pub clients: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NamedIn {
    /// Files of JSON, or of TOML if they end in `.toml`. One that a session could have written is ignored.
    pub files: Vec<Text>,
    /// Dotted keys whose values are commands, or lists of arguments. `*` and `a|b` match within one name.
    #[serde(default)]
    pub commands: Vec<String>,
    /// The key beside a command that holds the directory in which it starts.
    pub cwd: Option<String>,
    /// Dotted keys whose values are the directories of programs.
    #[serde(default)]
    pub directories: Vec<String>,
}
