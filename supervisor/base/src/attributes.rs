//! What a file has beside its content and its mode, and what a copy of it would lack.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::PathBuf;
use std::sync::LazyLock;

use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use xattr::FileExt;

use crate::logging::LogError;

/// Without it, the group's bits of the mode would give the group what only named users had.
const ACCESS_LIST: &str = "system.posix_acl_access";
/// A larger `user.*` attribute is left out, and so are those past this many.
const MAX_SIZE: usize = 4096;
const MAX_COUNT: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Extended {
    name: String,
    #[serde(with = "hex")]
    value: Vec<u8>,
}

/// A file's owner, group, access list and `user.*` attributes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    owner: u32,
    group: u32,
    extended: Vec<Extended>,
}

impl Attributes {
    pub fn of(file: &File) -> io::Result<Self> {
        Self::read(&file.metadata()?, file.list_xattr(), |name| file.get_xattr(name))
    }

    /// For an `O_PATH` handle on a regular file.
    pub fn behind(handle: impl AsFd) -> io::Result<Self> {
        let path: PathBuf = sys::fs::handle_path(handle.as_fd());
        Self::read(&path.metadata()?, xattr::list_deref(&path), |name| xattr::get_deref(&path, name))
    }

    fn read(
        file: &Metadata,
        names: io::Result<xattr::XAttrs>,
        get: impl Fn(&str) -> io::Result<Option<Vec<u8>>>,
    ) -> io::Result<Self> {
        let names: Vec<OsString> = match names {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Vec::new(),
            names => names?.collect(),
        };
        // A tag on a file that cannot be read must not keep its content from coming back.
        let own = names.iter().filter_map(|name| name.to_str()).filter(|name| name.starts_with("user."));
        let own = own.filter_map(|name| Some(Extended { name: name.to_owned(), value: get(name).ok()?? }));
        let mut extended: Vec<Extended> = own.filter(|one| one.value.len() <= MAX_SIZE).take(MAX_COUNT).collect();
        // The access list comes last, since it may take away the right to set the others.
        if names.iter().any(|name| name == ACCESS_LIST) {
            extended.extend(get(ACCESS_LIST)?.map(|value| Extended { name: ACCESS_LIST.to_owned(), value }));
        }
        Ok(Self { owner: file.uid(), group: file.gid(), extended })
    }

    /// Whether a new file of ours would have the same.
    pub fn is_usual(&self) -> bool {
        static OURS: LazyLock<(u32, u32)> = LazyLock::new(|| (geteuid().as_raw(), getegid().as_raw()));
        (self.owner, self.group) == *OURS && self.extended.is_empty()
    }

    /// Set the mode afterwards, since this can change it.
    pub fn give_to(&self, file: &File) -> io::Result<()> {
        // Only root can give a file away, and others can choose only among their own groups.
        let _ = fchown(file, Some(self.owner), Some(self.group)).or_else(|_| fchown(file, None, Some(self.group)));
        for Extended { name, value } in &self.extended {
            match file.set_xattr(name, value) {
                // A staged copy may lie on a file system that has no access lists, in a directory that is private.
                Err(error) if name == ACCESS_LIST && error.kind() != io::ErrorKind::Unsupported => return Err(error),
                other => other.log_error(),
            }
        }
        Ok(())
    }
}
