//! The secrets for which the session has placeholders, and where each may be used.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::paths;
use base::recent::Recent;
use gix_hash::{Kind, ObjectId};
use parking_lot::{Mutex, RwLock};
use policy::hosts::{Destination, HostPattern};
use policy::masks::{self, Certainty, DIGITS, Found, PLACEHOLDER, Syntax};
use rustc_hash::{FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};

const MAX_WRITTEN: usize = 14_336;
/// A value that the session wrote is shown, so a real one that equals it would be too. This many can be tried for a name.
const MAX_GUESSES: u8 = 128;
/// It keeps the hash of a staged content apart from that of a written one.
const STAGED: &[u8] = b"staged";

#[derive(Clone, Default)]
pub struct Secret {
    pub placeholder: String,
    pub value: Vec<u8>,
    pub hosts: Vec<HostPattern>,
    /// The request headers in which it may stand, beside `Authorization`, in lower case.
    pub headers: Vec<String>,
    /// A request other than `GET` or `HEAD` needs a person's consent.
    pub only_reads: bool,
    /// The path at which its hosts exchange a refresh token.
    pub refresh: Option<String>,
    /// The file that it belongs in, and its place there.
    pub home: Option<(PathBuf, Found)>,
    /// Its host has issued it during the session, so the file does not have it until the session writes it there.
    pub is_issued: bool,
}

/// A real value, and its place in its file.
pub type Masked = (Vec<u8>, Found);
type ByFile = FxHashMap<PathBuf, (Masked, Syntax)>;
type Hash = [u8; 32];

pub struct Vault {
    /// It keeps a session from testing guesses against a placeholder.
    key: String,
    /// The names whose real values the user has chosen to show in every file.
    revealed: Vec<String>,
    /// The same for single files. Each is resolved at the start, so that a session cannot lead its path to another.
    revealed_in: Mutex<FxHashMap<PathBuf, Vec<String>>>,
    secrets: RwLock<Vec<Arc<Secret>>>,
    /// Each value that has been masked, by its placeholder and its file. A session may empty a file, and write it later.
    masked: Mutex<FxHashMap<Vec<u8>, ByFile>>,
    written: Mutex<Written>,
    /// The masked files, by the ids that git would give their copies.
    blobs: Mutex<Recent<ObjectId, PathBuf, 896>>,
    /// The placeholders whose values the session has brought into a file, each with that file.
    placed: Mutex<FxHashSet<Hash>>,
    /// The secrets of the files that git may have only because they are staged.
    staged_secrets: Mutex<FxHashSet<Hash>>,
}

/// What the session has written itself, and so knows already.
#[derive(Default)]
struct Written {
    hashes: Recent<Hash, (), MAX_WRITTEN>,
    /// How many were noted for each name, by the start of the name's hash. No count is ever dropped.
    guesses: FxHashMap<[u8; 2], u8>,
}

impl Written {
    fn add(&mut self, name: Hash, hash: Hash) {
        let guesses: &mut u8 = self.guesses.entry([name[0], name[1]]).or_default();
        if self.hashes.get(&hash).is_none() {
            if *guesses == MAX_GUESSES {
                return;
            }
            *guesses += 1;
        }
        self.hashes.renew(hash);
    }
}

impl Vault {
    /// Each of `revealed` is `NAME` or `FILE:NAME`, and `resolve` gives the real path of such a `FILE`.
    pub fn new(key: String, revealed: Vec<String>, resolve: impl Fn(&str) -> PathBuf) -> Self {
        let mut by_file: FxHashMap<PathBuf, Vec<String>> = FxHashMap::default();
        for given in &revealed {
            // A name can have a colon too, as in `.npmrc`.
            for (at, _) in given.match_indices(':') {
                by_file.entry(resolve(&given[..at])).or_default().push(given[at + 1..].to_owned());
            }
        }
        let (secrets, masked, written, blobs, placed, staged_secrets) = Default::default();
        Self {
            key,
            revealed,
            revealed_in: Mutex::new(by_file),
            secrets,
            masked,
            written,
            blobs,
            placed,
            staged_secrets,
        }
    }

    fn hash(&self, parts: &[&[u8]]) -> Hash {
        let add = |hasher: Sha256, part: &&[u8]| hasher.chain_update(part.len().to_le_bytes()).chain_update(part);
        parts.iter().fold(Sha256::new_with_prefix(&self.key), add).finalize().into()
    }

    /// It depends on the name, so that a session cannot tell that two secrets are the same.
    pub fn placeholder(&self, name: &str, value: &[u8]) -> String {
        let issued =
            self.secrets.read().iter().find(|it| it.is_issued && it.value == value).map(|it| it.placeholder.clone());
        issued.unwrap_or_else(|| {
            format!("{PLACEHOLDER}{}", hex::encode(&self.hash(&[name.as_bytes(), value])[..DIGITS / 2]))
        })
    }

    pub fn add(&self, secret: Secret) {
        let mut all = self.secrets.write();
        let file = |it: &Secret| it.home.as_ref().map(|(path, _)| path.clone());
        let is_same = |known: &Secret| {
            known.placeholder == secret.placeholder && file(known) == file(&secret) && known.hosts == secret.hosts
        };
        if !all.iter().any(|known| is_same(known)) {
            all.push(Arc::new(secret));
        }
    }

    /// The secrets that may go to `destination`, over TLS or without it.
    pub fn secrets_for(&self, destination: &Destination, is_tls: bool) -> Vec<Arc<Secret>> {
        let fits = |host: &HostPattern| host.matches(destination) && (is_tls || host.is_plain_http);
        self.secrets.read().iter().filter(|secret| secret.hosts.iter().any(fits)).cloned().collect()
    }

    pub fn remember(&self, (file, syntax): (&Path, Syntax), placeholder: &str, value: &[u8], place: &Found) {
        self.masked
            .lock()
            .entry(placeholder.into())
            .or_default()
            .entry(file.to_owned())
            .or_insert_with(|| ((value.to_vec(), place.clone()), syntax));
    }

    /// The value and the place that `placeholder` had when the session read `file`.
    pub fn recall(&self, file: &Path, placeholder: &[u8]) -> Option<Masked> {
        self.masked.lock().get(placeholder)?.get(file).map(|(masked, _)| masked.clone())
    }

    /// The same for any file of this syntax, in which the value is quoted alike.
    pub fn recall_from_any(&self, syntax: Syntax, placeholder: &[u8]) -> Option<Masked> {
        self.masked.lock().get(placeholder)?.values().find(|it| it.1 == syntax).map(|(masked, _)| masked.clone())
    }

    pub fn is_in_several_files(&self, placeholder: &[u8]) -> bool {
        self.masked.lock().get(placeholder).is_some_and(|files| files.len() > 1)
    }

    pub fn note_placed(&self, file: &Path, placeholder: &[u8]) {
        self.placed.lock().insert(self.hash(&[paths::bytes(file), placeholder]));
    }

    pub fn was_placed(&self, file: &Path, placeholder: &[u8]) -> bool {
        self.placed.lock().contains(&self.hash(&[paths::bytes(file), placeholder]))
    }

    /// Notes that the session has read `copy` in place of `file`.
    pub fn note_copy(&self, file: &Path, copy: &[u8]) {
        for mut hasher in Kind::all().iter().map(|kind| gix_hash::hasher(*kind)) {
            hasher.update(format!("blob {}\0", copy.len()).as_bytes());
            hasher.update(copy);
            hasher.try_finalize().into_iter().for_each(|id| file.clone_into(self.blobs.lock().renew(id)));
        }
    }

    /// The file whose masked copy git would store as the loose object at `path`.
    pub fn copy_stored_at(&self, path: &Path) -> Option<PathBuf> {
        let directory: &Path = path.parent().filter(|directory| paths::name(directory).len() == 2)?;
        let id: ObjectId = ObjectId::from_hex(&[paths::name(directory), paths::name(path)].concat()).ok()?;
        self.blobs.lock().get(&id).cloned()
    }

    /// Lets the values that were masked below the directory `from` be recalled below its new path.
    pub fn moved(&self, from: &Path, to: &Path) {
        self.masked.lock().values_mut().for_each(|files| paths::move_keys(files, from, to));
        // What takes the place of a revealed file is not revealed.
        let mut revealed = self.revealed_in.lock();
        revealed.retain(|file, _| from == to || !paths::within(file, to));
        paths::move_keys(&mut revealed, from, to);
    }

    /// Whether `value` has been masked in `file` as a secret, and not out of mere doubt.
    pub fn was_sure(&self, file: &Path, value: &[u8]) -> bool {
        let is_it = |((known, place), _): &(Masked, Syntax)| known == value && place.certainty == Certainty::Sure;
        self.masked.lock().values().filter_map(|files| files.get(file)).any(is_it)
    }

    pub fn has_masked(&self, placeholder: &[u8]) -> bool {
        self.masked.lock().contains_key(placeholder)
    }

    pub fn has_masked_in(&self, file: &Path) -> bool {
        self.masked.lock().values().any(|files| files.contains_key(file))
    }

    pub fn has_masked_any(&self) -> bool {
        !self.masked.lock().is_empty()
    }

    /// The hosts of the variable that has this value, if there is one.
    pub fn hosts_of_variable(&self, value: &[u8]) -> Vec<HostPattern> {
        self.secrets
            .read()
            .iter()
            .filter(|it| it.home.is_none() && it.value == value)
            .flat_map(|it| it.hosts.clone())
            .collect()
    }

    /// The value and the place of a secret that was issued for `file`.
    pub fn issued_for(&self, file: &Path, placeholder: &[u8]) -> Option<Masked> {
        self.secrets.read().iter().filter(|it| it.is_issued && it.placeholder.as_bytes() == placeholder).find_map(
            |secret| {
                secret
                    .home
                    .as_ref()
                    .filter(|(path, _)| path == file)
                    .map(|(_, place)| (secret.value.clone(), place.clone()))
            },
        )
    }

    /// Notes that the session has written `content`, with the values `found`, to `file`.
    pub fn note_written(&self, file: &Path, content: &[u8], found: &[Found]) {
        // Git has brought the user's file back, as from a stash.
        if found.iter().any(|one| self.staged_secrets.lock().contains(&self.hash_of_value(file, content, one))) {
            return;
        }
        let mut written = self.written.lock();
        // A whole file is a guess at each file that differs from it only in its secrets.
        let without_secrets: Vec<u8> = masks::replace(content, found.iter().map(|one| (one.range.clone(), b""))).0;
        written.add(self.hash(&[&without_secrets]), self.hash(&[content]));
        for one in found {
            written.add(self.hash(&[one.name.as_bytes()]), self.hash_of_value(file, content, one));
        }
    }

    fn hash_of_value(&self, file: &Path, content: &[u8], found: &Found) -> Hash {
        self.hash(&[paths::bytes(file), found.name.as_bytes(), &content[found.range.clone()]])
    }

    pub fn has_written(&self, content: &[u8]) -> bool {
        self.written.lock().hashes.get(&self.hash(&[content])).is_some()
    }

    /// Notes that git's index has `content`. A session can stage what it likes, and move a file to any path, so all
    /// staged contents count as guesses at one secret.
    pub fn note_staged(&self, content: &[u8]) {
        self.written.lock().add(self.hash(&[]), self.hash(&[STAGED, content]));
    }

    /// Keeps these values of a staged content masked, also after git has written them again.
    pub fn note_staged_secrets(&self, file: &Path, content: &[u8], found: &[Found]) {
        self.staged_secrets.lock().extend(found.iter().map(|one| self.hash_of_value(file, content, one)));
    }

    pub fn was_staged(&self, content: &[u8]) -> bool {
        self.written.lock().hashes.get(&self.hash(&[STAGED, content])).is_some()
    }

    pub fn is_revealed(&self, file: &Path, found: &Found) -> bool {
        let has_it = |names: &Vec<String>| names.iter().any(|name| *name == found.name || name == found.short_name());
        has_it(&self.revealed) || self.revealed_in.lock().get(file).is_some_and(has_it)
    }

    /// Whether the session has written this value of `file` itself.
    pub fn is_written(&self, file: &Path, content: &[u8], found: &Found) -> bool {
        self.written.lock().hashes.get(&self.hash_of_value(file, content, found)).is_some()
    }
}
