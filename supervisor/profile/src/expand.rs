//! Expands a path in a profile into a pattern. It handles `~`, variables, wildcards and relative paths.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use base::paths;
use base64::prelude::{BASE64_URL_SAFE, Engine};
use policy::path_set::Pattern;
use rustc_hash::FxHashSet;
use sha2::{Digest, Sha256};

use super::mirrors::OwnDirectories;

const WILDCARDS: &[u8] = b"*?[{";
/// This is the kernel's `PATH_MAX`.
const MAX_PATH: usize = 4096;
/// A rule also compiles each of a glob's prefixes, so its cost is its length times its depth.
const MAX_GLOB: usize = 512;
const MAX_GLOB_DEPTH: usize = 16;
const MAX_WILDCARDS: usize = 32;

pub struct Variables<'a> {
    pub home: &'a Path,
    pub workspace: &'a Path,
    pub temp: &'a Path,
    pub current_directory: &'a Path,
    /// The main working tree, if the workspace is a linked one.
    pub repository: &'a Path,
    pub own: &'a OwnDirectories,
    pub environment: &'a dyn Fn(&str) -> Option<OsString>,
    /// The paths that are known to have no symlink on their way. Many rules name the same ones.
    pub direct: RefCell<FxHashSet<PathBuf>>,
}

/// Each byte, and whether it was written in the profile itself. A byte from a variable is never a wildcard.
type Expanded = Vec<(u8, bool)>;

impl Variables<'_> {
    fn value(&self, name: &str) -> Option<Vec<u8>> {
        match name {
            "HOME" => Some(paths::bytes(self.home).to_vec()),
            "WORKSPACE" => Some(paths::bytes(self.workspace).to_vec()),
            "TMPDIR" => Some(paths::bytes(self.temp).to_vec()),
            "PWD" => Some(paths::bytes(self.current_directory).to_vec()),
            "REPOSITORY" => Some(paths::bytes(self.repository).to_vec()),
            "SESSION_CACHE" => Some(paths::bytes(&self.own.cache).to_vec()),
            "SESSION_DATA" => Some(paths::bytes(&self.own.data).to_vec()),
            _ if name.ends_with("|slug") => self.value(name.trim_end_matches("|slug")).map(|path| slug(&path).into()),
            _ if name.ends_with("|hash") => self.value(name.trim_end_matches("|hash")).map(|path| short_hash(&path)),
            _ => (self.environment)(name).map(OsString::into_vec).filter(|value| !value.is_empty()),
        }
    }

    /// Expands `~` and variables. Returns `None` if the entry is to be skipped, because of an unset variable with an
    /// empty default.
    fn substitute(&self, text: &str) -> Result<Option<Expanded>, String> {
        let given = |bytes: Vec<u8>| bytes.into_iter().map(|byte| (byte, false));
        let (mut expanded, mut rest) = match text.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                (given(paths::bytes(self.home).to_vec()).collect(), rest)
            }
            _ => (Expanded::new(), text),
        };
        while let Some((before, after)) = rest.split_once('$') {
            expanded.extend(before.bytes().map(|byte| (byte, true)));
            let (reference, later) = match after.strip_prefix('{') {
                Some(inner) => split_at_closing_brace(inner).ok_or("`${` is not closed; add `}`")?,
                None => {
                    after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()))
                }
            };
            rest = later;
            let (name, default) =
                reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
            match (self.value(name), default) {
                _ if reference.is_empty() => {
                    expanded.push((b'$', false));
                    rest = rest.strip_prefix('$').unwrap_or(rest);
                }
                (Some(value), _) => expanded.extend(given(value)),
                (None, Some("")) => return Ok(None),
                (None, Some(default)) => expanded.extend(self.substitute(default)?.unwrap_or_default()),
                (None, None) => {
                    return Err(format!(
                        "${name} is not set; write ${{{name}:-DEFAULT}}, or ${{{name}:-}} to skip the entry"
                    ));
                }
            }
        }
        expanded.extend(rest.bytes().map(|byte| (byte, true)));
        Ok(Some(expanded))
    }

    pub fn text(&self, text: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.substitute(text)?.map(|expanded| expanded.into_iter().map(|(byte, _)| byte).collect()))
    }

    /// Expands a path into a pattern. Relative paths start at the workspace. With `by_name`, a name without a slash
    /// matches in any directory.
    pub fn pattern(&self, text: &str, by_name: bool) -> Result<Option<Pattern>, String> {
        let text = text.trim();
        if text.is_empty() {
            return Err("the path is empty; write `.` for the workspace".to_owned());
        }
        if text.starts_with('~') && text != "~" && !text.starts_with("~/") {
            return Err("only your own home directory can be written with `~`; write the whole path".to_owned());
        }
        let Some(mut expanded) = self.substitute(text)? else { return Ok(None) };
        if expanded.len() > MAX_PATH {
            return Err(format!("the path is longer than {MAX_PATH} bytes"));
        }
        while expanded.len() > 1 && expanded.last().is_some_and(|&(byte, _)| byte == b'/') {
            expanded.pop();
        }
        let bytes: Vec<u8> = expanded.iter().map(|&(byte, _)| byte).collect();
        let is_name = by_name && !bytes.contains(&b'/') && bytes != b"." && bytes != b"..";
        let wildcard = expanded.iter().position(|&(byte, own)| own && WILDCARDS.contains(&byte));
        let Some(first) = wildcard.or(is_name.then_some(0)) else {
            return Ok(Some(Pattern::tree(paths::join(self.workspace, &bytes))));
        };
        let split = bytes[..first].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        check_cost(&expanded[split..])?;
        let mut glob: Vec<u8> = if is_name { b"**/".to_vec() } else { Vec::new() };
        for &(byte, own) in &expanded[split..] {
            glob.extend((!own && b"*?[]{},\\".contains(&byte)).then_some(b'\\'));
            glob.push(byte);
        }
        let glob = String::from_utf8(glob).map_err(|_| "a variable after a wildcard must be UTF-8")?;
        let base = paths::join(self.workspace, &bytes[..split]);
        let anywhere = by_name && split == 0 && glob.starts_with("**/");
        Ok(Some(if glob == "**" { Pattern::tree(base) } else { Pattern { base, glob: Some(glob), anywhere } }))
    }
}

/// A default can hold another variable.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let end: usize =
        text.match_indices('}').enumerate().find(|(closed, (at, _))| text[..*at].matches("${").count() == *closed)?.1.0;
    Some((&text[..end], &text[end + 1..]))
}

/// Turns a path into the name of a directory in the way that Claude Code does, which counts in UTF-16.
fn slug(path: &[u8]) -> String {
    const LONGEST: usize = 200;
    let units: Vec<u16> = String::from_utf8_lossy(path).encode_utf16().collect();
    let plain = |&unit: &u16| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric).map_or('-', char::from);
    let start: String = units.iter().take(LONGEST).map(plain).collect();
    if units.len() <= LONGEST {
        return start;
    }
    let hash: i32 = units.iter().fold(0, |hash, &unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    let rests = std::iter::successors(Some(hash.unsigned_abs()), |rest| (*rest >= 36).then_some(rest / 36));
    let digits: Vec<char> = rests.filter_map(|rest| char::from_digit(rest % 36, 36)).collect();
    format!("{start}-{}", String::from_iter(digits.into_iter().rev()))
}

/// The first eight characters of the SHA-256 in URL-safe base64, by which Poetry names the environment of a directory.
fn short_hash(path: &[u8]) -> Vec<u8> {
    BASE64_URL_SAFE.encode(&Sha256::digest(path)[..6]).into_bytes()
}

/// Checks a glob that has no variables against the complexity limits.
pub fn check_glob(glob: &str) -> Result<(), String> {
    check_cost(&glob.bytes().map(|byte| (byte, true)).collect::<Expanded>())
}

/// Checks the complexity limits. `glob` starts at the component that has the first wildcard.
fn check_cost(glob: &[(u8, bool)]) -> Result<(), String> {
    let wildcards: usize = glob.iter().filter(|(byte, own)| *own && WILDCARDS.contains(byte)).count();
    let depth: usize = glob.iter().filter(|(byte, _)| *byte == b'/').count();
    let excess: String = if wildcards > MAX_WILDCARDS {
        format!("more than {MAX_WILDCARDS} wildcards and braces")
    } else if depth > MAX_GLOB_DEPTH {
        format!("more than {MAX_GLOB_DEPTH} slashes after its first wildcard")
    } else if glob.len() > MAX_GLOB {
        format!("more than {MAX_GLOB} bytes after its fixed part")
    } else {
        return Ok(());
    };
    Err(format!("the pattern has {excess}; write it as several simpler ones"))
}
