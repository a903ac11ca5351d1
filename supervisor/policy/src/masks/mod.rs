//! Finds the secret values in a file of a known syntax, so that a session can be given a copy with placeholders.
//!
//! This runs in the supervisor, so that an open does not wait for the parser process. It is all safe Rust.

mod arguments;
mod free_text;
mod lines;
mod programs;
mod shell;
mod tables;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::recent::Recent;
use base::secrets::values;
use base::{paths, text};
use bstr::ByteSlice;
pub use free_text::COMMENTS;
use parking_lot::Mutex;
pub use programs::Programs;
use schemars::JsonSchema;
use serde::Deserialize;
use wildmatch::WildMatch;

use super::hosts::HostPattern;
use super::rule::Rule;

/// The start of every placeholder. Hexadecimal digits follow.
pub const PLACEHOLDER: &str = "supervise-masked-";
pub const DIGITS: usize = 16;
/// Each secret gets a copy of its name and its site, so these limits bound the memory that a file can take.
const MAX_FOUND: usize = 10_000;
const MAX_NAME: usize = 512;
const MAX_LINES_SIZE: usize = 1 << 20;
const MAX_REMEMBERED: usize = 16 << 10;
/// Git's own sections hold names of branches, remotes and programs, which can be anything.
const GIT_SECTIONS: &str = "add advice alias am apply attr author bitmappseudomerge blame branch browser bundle checkout clean \
    color column commit commitgraph committer completion core diff difftool extensions fastimport feature fetch filter format \
    fsck fsmonitor gc gitweb gpg grep gui guitool help http i18n include includeif index init instaweb interactive lfs log \
    lsrefs mailinfo mailmap maintenance man merge mergetool notes pack pager pretty promisor protocol pull push rebase receive \
    reftable remote remotes repack rerere revert safe sequence showbranch sparse splitindex ssh stash status submodule tag tar \
    trace2 trailer transfer uploadarchive uploadpack url user versionsort web worktree delta gitflow";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Syntax {
    /// Every value is masked unless it is plainly harmless.
    Dotenv,
    /// Shell text. What it exports is masked unless it is plainly harmless.
    Envrc,
    /// Shell text. In this syntax and the ones below, a value that has the form of a setting is harmless too.
    Shell,
    /// Shell text that a package has installed. The operands of its commands are shown.
    ShellVariables,
    /// A key and a value on each line, as in `.npmrc`, properties and simple YAML.
    Ini,
    GitConfig,
    /// JSON, with or without comments.
    Json,
    Toml,
    Xml,
}

/// What a session may do with a secret at the host that its file names for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Usage {
    #[default]
    Never,
    /// `GET` and `HEAD`. Any other request is a question.
    Reads,
    Any,
}

/// Keys that are always secrets, and where they may be used.
#[derive(Clone)]
pub struct Login {
    pub keys: Vec<WildMatch>,
    pub hosts: Vec<HostPattern>,
    /// The path at which those hosts exchange a refresh token.
    pub refresh: Option<String>,
}

#[derive(Clone)]
pub struct Mask {
    pub syntax: Syntax,
    /// In JSON and TOML, the dotted keys whose values are judged.
    pub keys: Vec<WildMatch>,
    pub except_keys: Vec<WildMatch>,
    pub logins: Vec<Login>,
    pub usage: Usage,
    /// The question before a file that holds secrets is changed, if there is one.
    pub question: Option<Rule>,
    pub programs: Arc<Programs>,
    pub searched: Searched,
}

/// The secrets of the small files that were searched last, by their content. Programs open the same few again and again.
pub type Searched = Arc<Mutex<Recent<Vec<u8>, Vec<Found>, 14>>>;

/// A secret value in a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// Its variable or key. It is empty for a secret in free text.
    pub name: String,
    pub range: Range<usize>,
    /// The URL, with no path, for which the file has it.
    pub site: Option<String>,
    /// The index of its entry in [`Mask::logins`].
    pub login: Option<usize>,
    pub certainty: Certainty,
}

/// How sure it is that a masked value is a secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// It is a plain word in a comment, which does not by itself keep git from committing a file.
    Faint,
    /// It is masked only because it is not plainly harmless.
    Doubtful,
    /// Its name, its place or its shape says that it is a secret.
    #[default]
    Sure,
}

impl Found {
    fn all(name: &str, ranges: Vec<Range<usize>>, start: usize) -> impl Iterator<Item = Self> {
        let name: String = name.chars().take(MAX_NAME).collect();
        values::shifted(ranges, start).map(move |range| Self { name: name.clone(), range, ..Self::default() })
    }

    /// The parts of `text[value]` that must not be shown.
    fn in_value(text: &[u8], name: &str, value: Range<usize>, doubt: values::Doubt) -> impl Iterator<Item = Self> {
        let parts = |doubt: values::Doubt| values::secret_parts(name, &text[value.clone()], doubt);
        let sure: Vec<Range<usize>> = parts(values::Doubt::Show);
        let certainty: Certainty = if sure.is_empty() { Certainty::Doubtful } else { Certainty::Sure };
        // Most secrets are a whole value, and every open of the file waits for this.
        let is_all: bool = doubt == values::Doubt::Show || sure.first() == Some(&(0..value.len()));
        let all: Vec<Range<usize>> = if is_all { sure } else { parts(doubt) };
        Self::all(name, all, value.start).map(move |one| Self { certainty, ..one })
    }

    /// The last part of its name, such as `_authToken`.
    pub fn short_name(&self) -> &str {
        self.name.rsplit(['.', ':']).next().unwrap_or_default()
    }
}

/// The scheme, the host and the port of `url`.
fn site_of(url: &[u8]) -> Option<String> {
    let start: usize =
        url.find("://").filter(|&at| url[..at].iter().all(|it| it.is_ascii_alphanumeric() || b"+:.-".contains(it)))?
            + 3;
    let site: Vec<u8> = [&url[..start], &url[values::host_of_url(url, start)]].concat();
    (site.len() <= MAX_NAME).then(|| site.to_str_lossy().into_owned())
}

impl Mask {
    fn login_of(&self, key: &str) -> Option<usize> {
        self.logins.iter().position(|login| login.keys.iter().any(|pattern| pattern.matches(key)))
    }

    /// The secrets in `content`, in order and with no overlap. The error says why it cannot be read, and quotes nothing.
    pub fn find(&self, content: &[u8]) -> Result<Vec<Found>, String> {
        if content.len() > MAX_REMEMBERED {
            return self.search(content);
        }
        let key: Vec<u8> = content.to_vec();
        let known: Option<Vec<Found>> = self.searched.lock().get(&key).cloned();
        known
            .map_or_else(|| self.search(content).inspect(|found| self.searched.lock().renew(key).clone_from(found)), Ok)
    }

    fn search(&self, content: &[u8]) -> Result<Vec<Found>, String> {
        if content.contains(&0) {
            return Err("it holds a NUL byte, as UTF-16 text does".to_owned());
        }
        let body: &[u8] = text::without_bom(content);
        let mut found: Vec<Found> = match self.syntax {
            Syntax::Json | Syntax::Toml => tables::find(self, body)?,
            _ if body.len() > MAX_LINES_SIZE => return Err("it is larger than 1 MiB".to_owned()),
            Syntax::Dotenv => lines::dotenv(body)?,
            Syntax::Envrc | Syntax::Shell | Syntax::ShellVariables => shell::find(body, self.syntax, &self.programs)?,
            Syntax::Ini => lines::ini(body, "", &self.programs)?,
            Syntax::GitConfig => super::git_config::parse(body).and(lines::ini(body, GIT_SECTIONS, &self.programs))?,
            Syntax::Xml => lines::xml(body),
        };
        // A search stops past the limit. What it found must not be merged into fewer, as if that were all.
        let is_cut_short: bool = found.len() > MAX_FOUND;
        // All text is searched for known formats. What a login shows of a token stays.
        let claimed: Vec<Range<usize>> = merged(&mut found)
            .iter()
            .filter(|one| self.login_of(&one.name).is_some())
            .map(|one| one.range.clone())
            .collect();
        let is_free = |range: &Range<usize>| {
            let next: usize = claimed.partition_point(|known| known.end <= range.start);
            claimed.get(next).is_none_or(|known| known.start >= range.end)
        };
        found.extend(Found::all("", values::in_text(body).into_iter().filter(is_free).collect(), 0));
        if is_cut_short || found.len() > MAX_FOUND {
            return Err(format!("it has more than {MAX_FOUND} secrets"));
        }
        let skipped: usize = content.len() - body.len();
        let shift = |one: &Found| Found {
            range: one.range.start + skipped..one.range.end + skipped,
            login: self.login_of(&one.name),
            certainty: self.login_of(&one.name).map_or(one.certainty, |_| Certainty::Sure),
            ..one.clone()
        };
        Ok(merged(&mut found).iter().map(shift).collect())
    }
}

pub fn are_all_faint(found: &[Found]) -> bool {
    found.iter().all(|one| one.certainty == Certainty::Faint)
}

pub fn are_mere_doubts(found: &[Found]) -> bool {
    found.iter().all(|one| one.certainty < Certainty::Sure)
}

/// The paths at which projects commit an example of the file at `path`.
pub fn examples_of(path: &Path) -> impl Iterator<Item = PathBuf> {
    [".example", ".sample", ".template", ".dist"]
        .into_iter()
        .map(|end| paths::owned([paths::bytes(path), end.as_bytes()].concat()))
}

/// Whether an environment variable looks like a secret, or has one in it.
pub fn holds_secret(name: &OsStr, value: &OsStr) -> bool {
    !values::secret_parts(&name.to_string_lossy(), value.as_bytes(), values::Doubt::Show).is_empty()
        || !lines::assignments(value.as_bytes(), 0, values::Doubt::Show).is_empty()
}

fn merged(found: &mut Vec<Found>) -> &[Found] {
    found.retain(|one| !one.range.is_empty());
    found.sort_by_key(|one| one.range.start);
    found.dedup_by(|next, kept| {
        let overlaps: bool = next.range.start < kept.range.end;
        kept.range.end = if overlaps { kept.range.end.max(next.range.end) } else { kept.range.end };
        kept.certainty = if overlaps { kept.certainty.max(next.certainty) } else { kept.certainty };
        overlaps
    });
    found
}

/// The places of the placeholders in `text`, whichever session they are from.
pub fn placeholders_in(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    text.find_iter(PLACEHOLDER).map(|start| {
        let digits = text[start + PLACEHOLDER.len()..].iter().take(DIGITS).take_while(|it| it.is_ascii_hexdigit());
        start..start + PLACEHOLDER.len() + digits.count()
    })
}

pub fn is_placeholder(value: &[u8]) -> bool {
    placeholders_in(value).next() == Some(0..value.len())
}

/// The secret part of a token. Programs read the claims of a JSON Web Token, and only its signature makes it usable.
pub fn secret_of_token(token: &[u8]) -> Range<usize> {
    let is_jwt: bool = token.starts_with(b"eyJ") && token.iter().filter(|&&byte| byte == b'.').count() == 2;
    token.rfind_byte(b'.').filter(|_| is_jwt).map_or(0, |dot| dot + 1)..token.len()
}

/// `content` with each range replaced, and where the replacements lie in the result. The ranges are in order.
pub fn replace<T: AsRef<[u8]>>(
    content: &[u8],
    replacements: impl IntoIterator<Item = (Range<usize>, T)>,
) -> (Vec<u8>, Vec<Range<usize>>) {
    let (mut result, mut places, mut done) = (Vec::with_capacity(content.len()), Vec::new(), 0);
    for (range, replacement) in replacements {
        result.extend_from_slice(&content[done..range.start]);
        places.push(result.len()..result.len() + replacement.as_ref().len());
        result.extend_from_slice(replacement.as_ref());
        done = range.end;
    }
    result.extend_from_slice(&content[done..]);
    (result, places)
}
