//! The names that editors and people give to the backup of a file.

use std::path::{Path, PathBuf};

use base::paths;
use bstr::ByteSlice;

const ENDINGS: [&str; 6] = ["bak", "backup", "old", "orig", "save", "copy"];

fn is_separator(byte: &u8) -> bool {
    b"._- ".contains(byte)
}

/// `name` without a date or a count that is set off at its end.
fn without_numbers(name: &[u8]) -> &[u8] {
    let length: usize = name.iter().rev().take_while(|byte| byte.is_ascii_digit() || is_separator(byte)).count();
    let start: usize = name.len() - length;
    &name[..name[start..].iter().position(is_separator).map_or(name.len(), |at| start + at)]
}

fn without_ending(name: &[u8]) -> Option<&[u8]> {
    let name: &[u8] = without_numbers(name).trim_end_with(|it| it.is_ascii_digit());
    let (rest, ending) = name.split_at(name.iter().rposition(is_separator)? + 1);
    ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known.as_bytes())).then(|| without_numbers(rest))
}

/// The files of which `path` could be a backup.
pub fn originals_of(path: &Path) -> Vec<PathBuf> {
    let whole: &[u8] = paths::bytes(path);
    // Every open asks this of many sets, and few names end like a backup.
    let may_end = |last: &u8| b"~#kpdgey".contains(&last.to_ascii_lowercase()) || last.is_ascii_digit();
    if !whole.last().is_some_and(may_end) && !matches!(whole, [.., b'.', b's', b'w', _]) {
        return Vec::new();
    }
    let name: &[u8] = paths::name(path);
    let originals: [Option<&[u8]>; 2] = match name {
        // Vim's swap file starts with a dot, and gets no second one.
        [dotted @ .., b'.', b's', b'w', b'a'..=b'p'] if name[0] == b'.' => [Some(dotted), dotted.get(1..)],
        [b'.', original @ .., b'.', b'u', b'n', b'~'] | [b'#', original @ .., b'#'] => [Some(original), None],
        [rest @ .., b'~'] => [rest.trim_end_with(|it| it.is_ascii_digit()).strip_suffix(b".~").or(Some(rest)), None],
        _ => [without_ending(name), None],
    };
    let beside = |original: &[u8]| paths::owned([&whole[..whole.len() - name.len()], original].concat());
    originals.into_iter().flatten().filter(|original| !original.is_empty()).map(beside).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_is_told_from_a_name_that_ends_alike() {
        let endings = ["~", ".~1~", ".BAK", "-backup", "_old2", " copy 2", ".bak.2026-01-02", ".1700000000.backup"];
        for name in endings
            .map(|it| format!(".p12{it}"))
            .into_iter()
            .chain(["#.p12#", "..p12.un~", ".p12.swp", "..p12.swo"].map(String::from))
        {
            assert!(originals_of(&Path::new("/a").join(&name)).contains(&"/a/.p12".into()), "{name}");
        }
        for path in ["/a/.envold", "/a/.env2", "/a/.bak", "/a/~", "/a/#", "/a.bak/b", "/"] {
            assert!(originals_of(Path::new(path)).is_empty(), "{path}");
        }
    }
}
