//! Gives a server what its entry in the client's settings has for it, with placeholders for the secrets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Range;

use base::random;
use base::secrets::values::{self, Doubt};
use enforce::vault::Secret;
use enforce::wrapping::may_stand_for;
use policy::hosts::HostPattern;
use policy::masks;
use profile::servers::{self, Entry, ServerList};
use profile::{Options, Profile};

use super::client::Client;

/// The headers in which APIs take a key, beside `Authorization`.
const KEY_HEADERS: [&str; 4] = ["x-api-key", "api-key", "x-goog-api-key", "private-token"];

/// A variable's name, and its value as the entry writes it.
pub type Declared = (String, Option<String>);

/// The entries that start `supervise` with these arguments. `client` is the command that may name more settings.
pub fn fitting(lists: &[ServerList], arguments: &[Vec<u8>], client: &[OsString]) -> Vec<Entry> {
    let is_ours = |words: &[String]| {
        words.len() > arguments.len()
            && words.iter().any(|word| word == "mcp")
            && words.iter().rev().zip(arguments.iter().rev()).all(|(written, given)| may_stand_for(written, given))
    };
    servers::entries(lists, client).0.into_iter().filter(|entry| is_ours(&entry.words)).collect()
}

/// The variables that all of `entries` have. A cloned repository can add an entry like the user's, which must not hand
/// the server more of the user's variables.
pub fn declared(entries: &[Entry]) -> Vec<Declared> {
    let is_in_all = |(name, _): &&Declared| entries.iter().all(|entry| entry.variables.iter().any(|it| it.0 == *name));
    entries.iter().flat_map(|entry| &entry.variables).filter(is_in_all).cloned().collect()
}

/// The variables that the server is to get from its entry.
///
/// If only a project's file has the entry, an unknown client may have used one of the user's that lies elsewhere. A
/// variable then counts only if the file spells its value out, or if the client has not merely passed its own on.
fn of_entry(lists: &[ServerList], arguments: &[Vec<u8>]) -> BTreeMap<String, String> {
    let client: Client = Client::of_this_process();
    let entries: Vec<Entry> = fitting(lists, arguments, &client.command);
    let is_known: bool = lists.iter().flat_map(|list| &list.clients).any(|name| client.is_called(name));
    let is_certain: bool = is_known || entries.iter().any(|entry| !entry.is_projects);
    let declared: Vec<Declared> = declared(&entries);
    let mut variables: BTreeMap<String, String> = present(declared.clone());
    variables.retain(|name, value| {
        let is_spelled_out: bool = declared.iter().any(|(known, written)| known == name && written.as_ref() == Some(value));
        let counts: bool = is_certain || is_spelled_out || !client.may_have(name, value);
        if !counts {
            let name: String = base::text::word(name.as_bytes());
            base::text::say(&format!(
                "the server does not get your {name}, since only a file of the project asks for it; add `--env {name}` to \
                 the arguments, or let the entry take it from a variable of another name"
            ));
        }
        counts
    });
    variables
}

/// Those that the client has set. A variable with another value came from the user's shell, and not from the entry.
pub fn present(declared: Vec<Declared>) -> BTreeMap<String, String> {
    let with_value = |(name, written): Declared| {
        let value: String = std::env::var(&name).ok()?;
        written.is_none_or(|written| may_stand_for(&written, value.as_bytes())).then_some((name, value))
    };
    declared.into_iter().filter_map(with_value).collect()
}

/// Returns `value` with a placeholder for each secret in it, and adds those to `secrets`, for use where `usable` says.
pub fn mask(name: &str, value: &str, usable: &Secret, secrets: &mut Vec<Secret>) -> anyhow::Result<String> {
    let mut parts: Vec<Range<usize>> = values::secret_parts(name, value.as_bytes(), Doubt::Show);
    if parts.is_empty() && masks::holds_secret(name.as_ref(), value.as_ref()) {
        parts.push(0..value.len());
    }
    let mut replacements: Vec<(Range<usize>, String)> = Vec::new();
    for part in parts {
        let digits: String = hex::encode(random::bytes::<{ masks::DIGITS / 2 }>()?);
        let placeholder: String = format!("{}{digits}", masks::PLACEHOLDER);
        let real: Vec<u8> = value.as_bytes()[part.clone()].to_vec();
        secrets.push(Secret { placeholder: placeholder.clone(), value: real, ..usable.clone() });
        replacements.push((part, placeholder));
    }
    Ok(String::from_utf8_lossy(&masks::replace(value.as_bytes(), replacements).0).into_owned())
}

/// Adds the entry's variables to `options`, and returns the secrets that their placeholders stand for.
pub fn pass(profile: &Profile, arguments: &[Vec<u8>], options: &mut Options) -> anyhow::Result<Vec<Secret>> {
    // A group or a wildcard has hosts that belong to others.
    let named = options.allow_host.iter().filter(|hosts| !hosts.to_string().contains(['@', '*', '/']));
    let hosts: Vec<HostPattern> = named.flat_map(|hosts| hosts.patterns.clone()).collect();
    let passed: BTreeMap<OsString, OsString> = profile.environment();
    let mut secrets: Vec<Secret> = Vec::new();
    for (name, value) in of_entry(&profile.server_lists, arguments) {
        let is_chosen: bool = passed.get(OsStr::new(&name)).is_some_and(|it| *it == *value)
            || options.env.iter().any(|given| given.split('=').next() == Some(&name))
            || profile.credentials.iter().flat_map(|it| &it.keys).any(|key| key.variable == name);
        if is_chosen {
            continue;
        }
        let own: String = name.to_lowercase().replace('_', "-");
        let headers: Vec<String> = KEY_HEADERS.into_iter().map(str::to_owned).chain([own]).collect();
        let usable: Secret = Secret { hosts: hosts.clone(), headers, ..Secret::default() };
        let masked: String = mask(&name, &value, &usable, &mut secrets)?;
        if masked != value && hosts.is_empty() {
            let name: String = base::text::word(name.as_bytes());
            base::text::say(&format!(
                "the server has a placeholder for {name}; name its host with --allow-host, or give the real value with \
                 `--reveal {name}`"
            ));
        }
        options.env.push(format!("{name}={masked}"));
    }
    Ok(secrets)
}
