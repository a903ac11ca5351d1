//! Decides which API keys in the user's environment are replaced by placeholders, and which values the scanner knows.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use base::files;
use base::secrets::Scanner;
use bstr::ByteSlice;
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use policy::Layer;
use policy::hosts::Destination;

use super::compile::Reader;
use super::{Options, Profile, format};

/// Claude Code remembers the keys that the user has accepted by this many of their last characters.
const REMEMBERED: usize = 20;
const MAX_REMEMBERING_FILE: u64 = 64 << 20;

#[derive(Clone)]
pub struct Key {
    pub variable: String,
    pub placeholder: String,
    pub value: Vec<u8>,
}

/// An API, and those of its keys that the environment has.
#[derive(Clone)]
pub struct Credential {
    pub id: String,
    pub keys: Vec<Key>,
    pub headers: Vec<HeaderName>,
    pub url: Uri,
    pub destination: Destination,
    pub url_variable: Option<String>,
    pub arguments: Vec<String>,
}

impl Key {
    /// Whether the key is long enough to search for. A short one is usually a dummy for a local model, and could occur
    /// anywhere.
    pub fn is_distinct(&self) -> bool {
        self.value.len() >= 12
    }
}

impl Credential {
    pub fn is_tls(&self) -> bool {
        self.url.scheme_str() == Some("https")
    }

    /// Whether programs are pointed at the proxy for it. Otherwise they go to its own URL.
    pub fn has_base_url(&self) -> bool {
        !self.keys.is_empty() && (self.url_variable.is_some() || !self.arguments.is_empty())
    }

    pub fn base_path(&self) -> &str {
        self.url.path().trim_end_matches('/')
    }
}

impl Reader<'_> {
    /// Compiles a credential. Returns `None` if the environment has no key for it and sets a base URL that we cannot
    /// use.
    fn credential(&self, written: &format::Credential, options: &Options) -> anyhow::Result<Option<Credential>> {
        let id = &written.id;
        super::rules::check_id(self.source, id)?;
        if written.variables.is_empty() || written.variables.iter().any(|name| name.contains(['$', ' ', '='])) {
            return Err(self.source.error(id, "a credential needs `variables`, as names with no `$`"));
        }
        let given = written.url_variable.as_ref().and_then(|name| Some((name, variable(name, options)?)));
        let url = match &given {
            Some((_, url)) => url.as_bytes().to_vec(),
            None => self.text(&written.url)?.unwrap_or_default(),
        };
        let header =
            |name: &format::Text| name.trim().parse().map_err(|_| self.source.error(name, "this is no header name"));
        let mut keys = Vec::new();
        // A variable that is named with `--env` or `--reveal` goes to the session with its real value.
        let is_handed_over =
            |name: &str| options.env.iter().chain(&options.reveal).any(|given| given.split('=').next() == Some(name));
        for name in written.variables.iter().filter(|name| !is_handed_over(name)) {
            let Some(value) = variable(name, options).map(|value| value.as_bytes().trim_ascii().to_vec()) else {
                continue;
            };
            anyhow::ensure!(
                HeaderValue::from_bytes(&value).is_ok(),
                "${name} holds a control character; correct the key"
            );
            keys.push(Key { variable: name.clone(), placeholder: self.placeholder(written, name, &value)?, value });
        }
        let (url, destination) = match (base_url(&url), given, keys.first()) {
            (Ok(found), ..) => found,
            (Err(_), None, None) if written.url.contains('$') => return Ok(None),
            (Err(error), None, _) => return Err(self.source.error(&written.url, error)),
            (Err(_), Some(_), None) => return Ok(None),
            (Err(error), Some((name, _)), Some(key)) => {
                anyhow::bail!("${name}: {error}, or hand the key over with `--env {}`", key.variable)
            }
        };
        Ok(Some(Credential {
            id: id.to_string(),
            keys,
            headers: written.headers.iter().map(header).chain([Ok(AUTHORIZATION)]).collect::<anyhow::Result<_>>()?,
            url,
            destination,
            url_variable: written.url_variable.clone(),
            arguments: written.arguments.clone(),
        }))
    }

    /// Returns the placeholder for a key, which is the same in every session. It ends with the key's last characters
    /// only if the agent's own file already contains them.
    fn placeholder(&self, written: &format::Credential, name: &str, value: &[u8]) -> anyhow::Result<String> {
        let file = written.accepted_in.as_ref().map(|text| self.pattern(text, false)).transpose()?.flatten();
        let content =
            file.and_then(|file| files::read_small(&file.base, MAX_REMEMBERING_FILE).ok()).unwrap_or_default();
        let end = value.len().checked_sub(REMEMBERED).filter(|&start| start > 0).map(|start| &value[start..]);
        // Without the quotes, the end of the whole key would match, which the file may hold masked.
        let end = end.and_then(|end| str::from_utf8(end).ok()).filter(|end| content.contains_str(format!("\"{end}\"")));
        Ok(format!("supervise-{name}-{}", end.unwrap_or("placeholder")))
    }
}

pub(super) fn add(
    profile: &mut Profile,
    reader: &Reader<'_>,
    written: &format::Credential,
    options: &Options,
    program: Option<&Path>,
) -> anyhow::Result<()> {
    profile.credentials.retain(|earlier| earlier.id != *written.id);
    let Some(mut credential) = reader.credential(written, options)? else { return Ok(()) };
    let has_text = |text: &String| {
        Ok::<bool, anyhow::Error>(written.settings.is_some() && reader.finds(written.settings.as_slice(), text)?)
    };
    if !reader.is_for(program) || written.own_url_text.as_ref().map(has_text).transpose()? == Some(true) {
        credential.arguments.clear();
    }
    if !credential.keys.is_empty() {
        profile.policy.network.hosts.push((&credential.destination).into());
        for (text, notice) in &written.needed_text {
            profile.notices.extend((!has_text(text)?).then(|| notice.clone()));
        }
    }
    profile.credentials.push(credential);
    Ok(())
}

/// Tells of the settings that lack a credential, and of the variables that a wildcard has passed over.
pub(super) fn add_notices(profile: &mut Profile, readers: &[Reader<'_>]) {
    let passed: BTreeMap<OsString, OsString> = profile.environment();
    let is_set = |name: &String| {
        passed.get(OsStr::new(name)).is_some_and(|value| !["", "0", "false"].iter().any(|off| value == off))
    };
    let trusted = readers.iter().filter(|reader| reader.source.layer != Layer::Untrusted);
    for notice in trusted.flat_map(|reader| &reader.source.document.notice) {
        profile
            .notices
            .extend((is_set(&notice.variable) && !notice.unless.iter().any(is_set)).then(|| notice.text.clone()));
    }
    let names = std::env::vars_os()
        .filter(|(name, _)| !passed.contains_key(name))
        .filter_map(|(name, _)| name.into_string().ok());
    let withheld: Vec<String> =
        names.filter(|name| profile.pass_unless_secret.iter().any(|it| it.matches(name))).collect();
    if !withheld.is_empty() {
        profile.notices.push(format!(
            "withheld, since it looks like a secret: {}; `--reveal NAME` passes one",
            withheld.join(", ")
        ));
    }
}

fn variable(name: &str, options: &Options) -> Option<OsString> {
    let set = options.env.iter().rev().find_map(|given| given.strip_prefix(name)?.strip_prefix('='));
    set.map(OsString::from).or_else(|| std::env::var_os(name)).filter(|value| !value.as_bytes().trim_ascii().is_empty())
}

fn base_url(text: &[u8]) -> Result<(Uri, Destination), String> {
    let is_whole = |url: &Uri| {
        let has_login = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
        matches!(url.scheme_str(), Some("http" | "https")) && url.query().is_none() && !has_login
    };
    let url = Uri::try_from(text.trim_ascii()).ok().filter(is_whole);
    let url = url.ok_or("this is no base URL; write one like https://api.example.com/v1")?;
    url.to_string().parse().map(|destination| (url, destination))
}

/// Builds the secret scanner from the environment. Call it once the profile knows which variables it passes on.
pub(super) fn scanner(profile: &Profile) -> Scanner {
    let (mut scanner, passed) = (Scanner::default(), profile.environment());
    for (name, value) in std::env::vars_os().filter(|(name, value)| passed.get(name) != Some(value)) {
        scanner.consider(&name.to_string_lossy(), value.as_bytes(), false);
    }
    for (name, value) in &passed {
        scanner.consider(&name.to_string_lossy(), value.as_bytes(), true);
    }
    scanner
}
