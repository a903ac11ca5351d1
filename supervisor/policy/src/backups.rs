//! The names that editors and people give to the backup of a file.

use std::path::{Path, PathBuf};

use base::paths;

const ENDINGS: [&str; 7] = ["bak", "backup", "old", "orig", "save", "copy", "swp"];

/// The file of which `path` would be a backup.
pub fn original_of(path: &Path) -> Option<PathBuf> {
    let whole: &[u8] = paths::bytes(path);
    // Every open asks this of many sets, and few names end like a backup.
    whole.last().filter(|last| b"~#kpdgey".contains(last) || last.is_ascii_digit())?;
    let name: &[u8] = paths::name(path);
    let is_separator = |byte: &u8| b"._- ".contains(byte);
    let by_ending = || {
        let numbers: usize = name.iter().rev().take_while(|byte| byte.is_ascii_digit() || is_separator(byte)).count();
        let rest: &[u8] = ENDINGS.iter().find_map(|it| name[..name.len() - numbers].strip_suffix(it.as_bytes()))?;
        rest.split_last().filter(|(last, _)| is_separator(last)).map(|(_, original)| original)
    };
    let original: &[u8] = match name {
        [b'#', original @ .., b'#'] | [original @ .., b'~'] => original,
        _ => by_ending()?,
    };
    (!original.is_empty()).then(|| paths::owned([&whole[..whole.len() - name.len()], original].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_is_told_from_a_name_that_ends_alike() {
        for name in [".env~", "#.env#", ".env.bak", ".env-backup", ".env_old", ".env copy 2", ".env.bak.2026-01-02"] {
            assert_eq!(original_of(&Path::new("/a").join(name)), Some("/a/.env".into()), "{name}");
        }
        for path in ["/a/.envold", "/a/.env2", "/a/.bak", "/a/~", "/a/#", "/a.bak/b", "/"] {
            assert_eq!(original_of(Path::new(path)), None, "{path}");
        }
    }
}
