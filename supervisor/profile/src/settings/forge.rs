//! The `[[forge]]` tables.

use std::collections::BTreeMap;

use policy::identity::forge::Graphql;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::format::Text;

/// A forge whose API a session may use as the user, if the workspace has a remote there.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Forge {
    pub id: Text,
    /// The hosts of its remotes.
    pub hosts: Vec<Text>,
    /// The names that people give it in `~/.ssh/config`. `*` matches anything but a dot.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The API's host and port. It is reached over TLS.
    pub api: Text,
    /// The variables that may hold your token. In a session, the first holds a placeholder.
    pub variables: Vec<String>,
    /// A command that prints your token, if no variable has it. After that, git's credential helper is asked.
    #[serde(default)]
    pub token_command: Vec<String>,
    /// Further variables to set.
    #[serde(default)]
    pub set: BTreeMap<String, Text>,
    /// The allowed requests, as `METHOD /path`. `{repository}` is a remote's path, and `*` is a wildcard.
    pub allow: Vec<String>,
    /// The members of its JSON answers whose strings are overwritten, since they are logins too.
    #[serde(default)]
    pub secret_members: Vec<String>,
    pub graphql: Option<Graphql>,
}
