//! What a session may ask of a forge's API with the user's token.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::hosts::{Destination, Host};
use crate::requests::plain_path;
use crate::rule::{Remedy, Rule};

pub static ALLOWED: Rule = Rule::allow("forge-api", "it reads this repository, or opens or comments on a pull request");
pub static REFUSED: Rule = Rule::block(
    "forge-api",
    "with your token, a session may only read this repository, and open or comment on a pull request",
    Remedy::By("do it outside the session, or add a [[request_rule]] that allows it"),
);

#[derive(Clone)]
pub struct Forge {
    pub api: Destination,
    /// The hosts of the remotes that are its own.
    pub hosts: Vec<Host>,
    /// The workspace's repositories there, such as `owner/name`, in lower case.
    pub repositories: Vec<String>,
    /// The variables that may hold the user's token. The first holds the placeholder in a session.
    pub variables: Vec<String>,
    pub token_command: Vec<String>,
    /// Each allowed request as `method path`, in lower case.
    pub allowed: Vec<WildMatch>,
    pub secret_members: Vec<String>,
    pub graphql: Option<Graphql>,
}

/// The parts of a GraphQL API that a session may use. A field with no fields of its own is allowed, except in a summary.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Graphql {
    pub path: String,
    /// The top-level field that selects a repository, and then the arguments that make up its name.
    pub repository: Vec<String>,
    /// The top-level field that selects any object by its argument `id`.
    pub node: String,
    /// The allowed mutations, each with the member of its `input` that names an object of the repository.
    pub mutations: BTreeMap<String, String>,
    /// A query that gives the name of the repository that the object `$id` belongs to, and no other text.
    pub owner_query: String,
    /// The fields that lead to other objects of the same repository.
    pub inside: Vec<String>,
    /// The fields that may lead out of it. They are also allowed at the top level.
    pub summaries: Vec<String>,
    /// The fields that a summary may have, beside other summaries, and the arguments that they may take.
    pub in_summaries: Vec<String>,
    pub summary_arguments: Vec<String>,
    /// The fields that hold a secret.
    pub never: Vec<String>,
}

impl Forge {
    pub fn allows(&self, method: &str, path: &str) -> bool {
        let request: Option<String> = plain_path(path).map(|path| format!("{} {path}", method.to_lowercase()));
        request.is_some_and(|request| self.allowed.iter().any(|pattern| pattern.matches(&request)))
    }
}
