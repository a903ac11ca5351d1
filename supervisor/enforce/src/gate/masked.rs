//! Puts placeholders into the copy of a file that a session reads, and takes them out of what it writes.

use std::ops::Range;
use std::path::Path;

use policy::inspection::Inspector;
use policy::masks::{self, Found, Mask, Usage};
use rustc_hash::FxHashSet;

use crate::vault::{Masked, Secret, Vault};

const MAX_PLACEHOLDERS: usize = 2000;
/// The headers in which model APIs take a key.
const KEY_HEADERS: [&str; 3] = ["x-api-key", "x-goog-api-key", "api-key"];

/// A file that has a mask.
pub struct MaskedFile<'a> {
    pub path: &'a Path,
    pub mask: &'a Mask,
    pub vault: &'a Vault,
    pub inspector: &'a dyn Inspector,
    /// Whether the session has made the file, or written to it. Someone else may have filled it in since.
    pub is_own: bool,
}

impl MaskedFile<'_> {
    /// The values in `content` that the session may not see. The error says why the file cannot be masked.
    pub fn secrets(&self, content: &[u8]) -> Result<Vec<Found>, String> {
        let mut found: Result<Vec<Found>, String> = self.mask.find(content);
        found.iter_mut().for_each(|all| all.retain(|one| self.is_hidden(content, one)));
        found.iter_mut().for_each(masks::drop_if_all_faint);
        let has_token = || found.iter().flatten().any(|one| self.is_issued_token(one));
        let is_known = || self.is_own && self.vault.has_written(content) && !has_token();
        if found.as_ref().is_ok_and(Vec::is_empty) || is_known() {
            return Ok(Vec::new());
        }
        // Git would show what is committed anyway.
        for path in masks::examples_of(self.path).filter(|example| example.exists()).chain([self.path.to_owned()]) {
            let Ok(Some(committed)) = self.inspector.head_content(&path) else { continue };
            if committed == content {
                return Ok(Vec::new());
            }
            let known: Vec<Found> = self.mask.find(&committed).unwrap_or_default();
            let known: FxHashSet<(&str, &[u8])> =
                known.iter().map(|it| (&*it.name, &committed[it.range.clone()])).collect();
            found.iter_mut().for_each(|all| all.retain(|it| !known.contains(&(&*it.name, &content[it.range.clone()]))));
        }
        found.iter_mut().for_each(masks::drop_if_all_faint);
        found
    }

    fn is_hidden(&self, content: &[u8], found: &Found) -> bool {
        !masks::is_placeholder(&content[found.range.clone()]) && !self.may_show(content, found)
    }

    /// An agent that logs in during the session stores the user's token itself. Its other programs must not read that.
    fn is_issued_token(&self, found: &Found) -> bool {
        found.login.is_some_and(|index| self.mask.logins[index].refresh.is_some())
    }

    fn may_show(&self, content: &[u8], found: &Found) -> bool {
        self.vault.is_revealed(found)
            || !self.is_issued_token(found) && self.vault.is_written(self.path, content, found)
    }

    fn placeholder(&self, content: &[u8], found: &Found) -> String {
        self.vault.placeholder(&found.name, &content[found.range.clone()])
    }

    pub fn with_placeholders(&self, content: &[u8], secrets: &[Found]) -> Vec<u8> {
        masks::replace(content, secrets.iter().map(|one| (one.range.clone(), self.placeholder(content, one)))).0
    }

    /// Lets the proxy use the secrets at their hosts. `real` must be the user's own file and not the session's version,
    /// in which the session could have named another host.
    pub fn make_usable(&self, real: &[u8], secrets: &[Found]) {
        for found in secrets {
            let login: Option<&masks::Login> = found.login.map(|index| &self.mask.logins[index]);
            let named = found.site.iter().filter(|_| self.mask.usage != Usage::Never).flat_map(|site| site.parse());
            let value: &[u8] = &real[found.range.clone()];
            // A start-up file sets a variable again that the session has a working placeholder for.
            let named = named.chain(self.vault.hosts_of_variable(value));
            let secret = Secret {
                placeholder: self.placeholder(real, found),
                value: value.to_vec(),
                hosts: login.iter().flat_map(|login| login.hosts.clone()).chain(named).collect(),
                headers: KEY_HEADERS.into_iter().chain([found.short_name()]).map(str::to_lowercase).collect(),
                only_reads: self.mask.usage == Usage::Reads,
                refresh: login.and_then(|login| login.refresh.clone()),
                home: Some((self.path.to_owned(), found.clone())),
                is_issued: false,
            };
            self.vault.remember(self.path, &secret.placeholder, value, found);
            if !secret.hosts.is_empty() {
                self.vault.add(secret);
            }
        }
    }

    /// `new` with the real values of `old` in place of their placeholders.
    ///
    /// It fails if a value would end up where it is shown, or where it would be sent to another host.
    pub fn restore(&self, old: &[u8], new: &[u8]) -> Result<Vec<u8>, String> {
        let written: Result<Vec<Found>, String> = self.mask.find(new);
        self.vault.note_written(self.path, new, written.as_deref().unwrap_or_default());
        match masks::placeholders_in(new).count() {
            0 => return Ok(new.to_vec()),
            1..=MAX_PLACEHOLDERS => {}
            _ => return Err(format!("it has more than {MAX_PLACEHOLDERS} placeholders")),
        }
        let written: Vec<Found> = written?;
        // A value that the session knows by now still belongs to the placeholder that it has read for it.
        let real = self.mask.find(old).unwrap_or_default().into_iter();
        let real =
            real.filter(|one| self.is_hidden(old, one) || self.vault.has_masked(self.placeholder(old, one).as_bytes()));
        let real: Vec<(String, Masked)> =
            real.map(|one| (self.placeholder(old, &one), (old[one.range.clone()].to_vec(), one))).collect();
        let mut values: Vec<(Range<usize>, Vec<u8>)> = Vec::new();
        let mut origins: Vec<Found> = Vec::new();
        for place in masks::placeholders_in(new) {
            if let Some((value, was)) = self.value_for(&real, &new[place.clone()], occurrence(&written, &place))? {
                values.push((place, value));
                origins.push(was);
            }
        }
        let (restored, places) = masks::replace(new, values);
        let hidden: Vec<Found> = self.secrets(&restored)?;
        for (place, was) in
            places.into_iter().zip(origins).filter(|(place, _)| !masks::is_placeholder(&restored[place.clone()]))
        {
            let is_safe = |now: &Found| {
                (&now.site, now.login) == (&was.site, was.login)
                    && (now.name == was.name || now.name != masks::COMMENTS)
                    && (was.is_faint || !now.is_faint)
            };
            let is_known = || self.may_show(&restored, &Found { range: place.clone(), ..was.clone() });
            if !around(&hidden, &place).is_some_and(is_safe) && !is_known() {
                return Err(format!(
                    "it would put the value of {} where it is not masked, or for another host",
                    was.name
                ));
            }
        }
        Ok(restored)
    }

    /// The value that `placeholder` stands for, if it has one in this file. `real` has the file's present secrets, and
    /// `under` is the name under which the placeholder was written, with the number of its earlier uses.
    fn value_for(
        &self,
        real: &[(String, Masked)],
        placeholder: &[u8],
        under: Option<(&str, usize)>,
    ) -> Result<Option<Masked>, String> {
        let same: Option<Masked> =
            real.iter().find(|(known, _)| known.as_bytes() == placeholder).map(|it| it.1.clone());
        if let Some(found) = same.or_else(|| self.vault.issued_for(self.path, placeholder)) {
            return Ok(Some(found));
        }
        let by_name =
            |(name, earlier): (&str, usize)| real.iter().filter(|it| it.1.1.name == name).take(earlier + 1).last();
        match (under.and_then(by_name), self.vault.recall(self.path, placeholder)) {
            (Some((_, (_, was))), None) if self.vault.has_masked(placeholder) => {
                Err(format!("the placeholder for {} stands for a value of another file", was.name))
            }
            // The user has changed the value since it was read, or the placeholder is from another session.
            (Some((_, present)), _) => Ok(Some(present.clone())),
            (None, former) => Ok(former),
        }
    }
}

/// The name of the secret that `place` lies in, and how many before it have that name.
fn occurrence<'a>(found: &'a [Found], place: &Range<usize>) -> Option<(&'a str, usize)> {
    let name: &str = &around(found, place)?.name;
    Some((name, found.iter().filter(|it| it.name == name && it.range.end <= place.start).count()))
}

/// The secret that `place` lies in.
fn around<'a>(found: &'a [Found], place: &Range<usize>) -> Option<&'a Found> {
    found.get(found.partition_point(|one| one.range.end < place.end)).filter(|one| one.range.start <= place.start)
}
