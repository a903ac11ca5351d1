//! Paths as bytes. Nothing here touches the file system.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

/// How many symlinks the kernel follows in one path.
pub const MAX_LINKS: usize = 40;

pub fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn owned(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

/// Returns the last component, which is empty for the root.
pub fn name(path: &Path) -> &[u8] {
    base_name(bytes(path))
}

pub fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Returns `path` relative to `root`, which is empty for `root` itself. Both must be normalised and absolute.
pub fn below<'a>(path: &'a Path, root: &Path) -> Option<&'a [u8]> {
    let root = bytes(root);
    match bytes(path).strip_prefix(root)? {
        rest if rest.is_empty() || root == b"/" => Some(rest),
        [b'/', rest @ ..] => Some(rest),
        _ => None,
    }
}

/// The outermost `.git` directory that `whole` is, or lies in. Git refuses that name in any case, and so does this.
pub fn git_directory_of(whole: &Path) -> Option<&Path> {
    let mut end: usize = 0;
    bytes(whole).split(|&byte| byte == b'/').find_map(|component| {
        end += component.len() + 1;
        component.eq_ignore_ascii_case(b".git").then(|| path(&bytes(whole)[..end - 1]))
    })
}

pub fn within(path: &Path, root: &Path) -> bool {
    below(path, root).is_some()
}

/// Joins `relative` to `base`, and resolves `.` and `..` lexically. The result is right only if no symlink is involved.
pub fn join(base: &Path, relative: &[u8]) -> PathBuf {
    let mut joined: Vec<u8> = Vec::with_capacity(bytes(base).len() + relative.len() + 1);
    if !relative.starts_with(b"/") && bytes(base) != b"/" {
        joined.extend_from_slice(bytes(base));
    }
    for component in relative.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => joined.truncate(joined.iter().rposition(|&b| b == b'/').unwrap_or(0)),
            name => {
                joined.push(b'/');
                joined.extend_from_slice(name);
            }
        }
    }
    if joined.is_empty() {
        joined.push(b'/');
    }
    owned(joined)
}

/// Follows the rename of the directory `from` in a map of the files below it.
pub fn move_keys<V>(map: &mut FxHashMap<PathBuf, V>, from: &Path, to: &Path) {
    let moved: Vec<(PathBuf, V)> = map.extract_if(|path, _| within(path, from)).collect();
    map.extend(moved.into_iter().map(|(path, value)| (join(to, below(&path, from).unwrap_or_default()), value)));
}

/// Compares like `Path::cmp`, in which a directory comes just before its contents, but without parsing components.
pub fn order(a: &Path, b: &Path) -> std::cmp::Ordering {
    let (a, b) = (bytes(a), bytes(b));
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let rank = |bytes: &[u8]| bytes.get(same).map(|&byte| if byte == b'/' { 0 } else { byte });
    rank(a).cmp(&rank(b))
}

/// Returns the components of `path` in reverse, so that `pop` yields the first.
pub fn components_reversed(path: &[u8]) -> Vec<Vec<u8>> {
    path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec).collect()
}

/// Stores a path in JSON without loss: as a string if it is UTF-8, else as an array of bytes.
pub mod json {
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => serializer.serialize_bytes(super::bytes(path)),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Text(String),
            Bytes(Vec<u8>),
        }
        Ok(match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text.into(),
            Stored::Bytes(bytes) => super::owned(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sibling_with_the_same_prefix_is_not_within() {
        assert!(within(path(b"/a/b"), path(b"/a")));
        assert!(within(path(b"/a"), path(b"/a")));
        assert!(within(path(b"/a"), path(b"/")));
        assert!(!within(path(b"/ab"), path(b"/a")));
    }

    #[test]
    fn join_agrees_with_walking_a_component_at_a_time() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let parts: Vec<_> =
                (0..random.usize(1..8)).map(|_| ["a", "b.", "..", ".", "", "..."][random.usize(..6)]).collect();
            let relative = parts.join("/");
            let mut expected = PathBuf::from(if relative.starts_with('/') { "/" } else { "/x/y" });
            for part in parts {
                match part {
                    "" | "." => {}
                    ".." => drop(expected.pop()),
                    name => expected.push(name),
                }
            }
            let joined = join(path(b"/x/y"), relative.as_bytes());
            assert_eq!(bytes(&joined), bytes(&expected), "{relative}");
        }
    }
}
