//! Reads the entries for MCP servers in the settings of clients.
//!
//! A project's files count too, so nothing here may grant a path or a host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::Layer;
use policy::path_set::Pattern;
use serde_json::Value;

use super::compile::Reader;
use super::named_programs::{items, matches_of, parse, values_at};

const MAX_ENTRIES: usize = 1000;

/// One kind of settings file. It is read only when its entries are needed, since some are large.
#[derive(Clone)]
pub struct ServerList {
    files: Vec<Pattern>,
    keys: Vec<String>,
    options: Vec<String>,
    pub clients: Vec<String>,
    /// The directories whose files may have come with a repository.
    project: Vec<PathBuf>,
    /// The values of the variables in `keys`.
    variables: BTreeMap<String, Vec<u8>>,
}

pub struct Entry {
    pub name: String,
    /// Its command. A server on the web has none.
    pub words: Vec<String>,
    /// It is in a file of the project.
    pub is_projects: bool,
    /// Each variable that the client sets, with its value as written. `None` passes the client's own value on.
    pub variables: Vec<(String, Option<String>)>,
}

pub(super) fn lists(readers: &[Reader<'_>]) -> anyhow::Result<Vec<ServerList>> {
    let mut lists: Vec<ServerList> = Vec::new();
    for reader in readers.iter().filter(|reader| reader.source.layer != Layer::Untrusted) {
        for written in &reader.source.document.programs.servers {
            let files = written.files.iter().filter_map(|text| reader.pattern(text, false).transpose());
            let parts = written.keys.iter().flat_map(|key| key.split('.')).filter(|part| part.starts_with('$'));
            lists.push(ServerList {
                files: files.collect::<anyhow::Result<_>>()?,
                keys: written.keys.clone(),
                options: written.options.clone(),
                clients: written.clients.clone(),
                project: [reader.variables.workspace.to_owned(), std::env::current_dir()?]
                    .into_iter()
                    .filter(|directory| !reader.variables.home.starts_with(directory))
                    .collect(),
                variables: parts.filter_map(|it| Some((it.to_owned(), reader.variables.text(it).ok()??))).collect(),
            });
        }
    }
    Ok(lists)
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn entry(name: &str, written: &Value, is_projects: bool) -> Option<Entry> {
    ["command", "url", "httpUrl"].into_iter().find_map(|key| written.get(key))?;
    let words = written.get("command").into_iter().chain(written.get("args").filter(|it| !it.is_null()));
    let set = ["env", "environment"].into_iter().filter_map(|key| written[key].as_object()).flatten();
    let passed = items(&written["env_vars"]).iter().filter_map(Value::as_str).map(|name| (name.to_owned(), None));
    Some(Entry {
        name: name.to_owned(),
        is_projects,
        words: words.flat_map(items).map(text_of).collect(),
        variables: set.map(|(name, value)| (name.clone(), Some(text_of(value)))).chain(passed).collect(),
    })
}

impl ServerList {
    /// The documents that the client's own options name or hold. One is `None` if it is a file that cannot be read.
    fn given_in(&self, command: &[OsString]) -> Vec<Option<Value>> {
        let mut documents: Vec<Option<Value>> = Vec::new();
        let mut is_value: bool = false;
        for word in command.iter().filter_map(|word| word.to_str()) {
            let mut value: Option<&str> = Some(word);
            if word.starts_with('-') {
                let (option, attached) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
                is_value = self.options.iter().any(|known| known == option);
                value = attached;
            }
            let in_file = |path: &Path| path.is_file().then(|| parse(path));
            let read = |value: &str| serde_json::from_str(value).ok().map(Some).or_else(|| in_file(Path::new(value)));
            documents.extend(value.filter(|_| is_value).and_then(read));
        }
        documents
    }
}

/// The entries in all of `lists`, and in what the client's `command` names. Also returns whether every file could be read.
pub fn entries(lists: &[ServerList], command: &[OsString]) -> (Vec<Entry>, bool) {
    let mut found: Vec<Entry> = Vec::new();
    let mut is_whole: bool = true;
    for list in lists {
        let mut files: Vec<PathBuf> = list.files.iter().cloned().flat_map(matches_of).collect();
        files.dedup();
        let present = files.iter().filter(|file| file.metadata().is_ok_and(|it| it.len() > 0));
        let is_projects = |file: &Path| list.project.iter().any(|project| file.starts_with(project));
        let given = list.given_in(command).into_iter().map(|document| (document, false));
        for (document, is_projects) in present.map(|file| (parse(file), is_projects(file))).chain(given) {
            is_whole &= document.is_some();
            let Some(document) = document else { continue };
            let variable = |name: &str| list.variables.get(name).cloned();
            let tables = list.keys.iter().flat_map(|key| values_at(&document, key, &variable));
            let named = tables.filter_map(|(_, table)| table.as_object()).flatten();
            found.extend(named.filter_map(|(name, written)| entry(name, written, is_projects)).take(MAX_ENTRIES));
        }
    }
    (found, is_whole)
}
