//! Finds the secrets in JSON and TOML.

use std::ops::Range;

use base::secrets::values::{self, Doubt};
use bstr::ByteSlice;
use jsonc_parser::ast::Value as Json;
use jsonc_parser::common::Ranged;
use toml_edit::{Item, TableLike, Value as Toml};

use super::arguments::Arguments;
use super::{Found, MAX_FOUND, Mask, Syntax, lines, secret_of_token, site_of};

const MAX_KEY: usize = 8192;
/// The tables of variables and headers. The other keys of a server name its program and its arguments.
const TABLES_OF_VALUES: [&str; 5] = ["env", "environment", "set", "headers", "http_headers"];

/// A value, with each string as its place in the file.
enum Tree {
    Text(Range<usize>),
    List(Vec<Tree>),
    Table(Vec<(String, Tree)>),
}

impl Tree {
    const OTHER: Self = Self::List(Vec::new());

    fn text(quoted: Range<usize>, file: &str) -> Self {
        let quotes: usize =
            if ["\"\"\"", "\'\'\'"].iter().any(|it| file[quoted.clone()].starts_with(it)) { 3 } else { 1 };
        Self::Text(quoted.start + quotes..quoted.end - quotes)
    }

    fn of_json(value: &Json<'_>, file: &str) -> Self {
        match value {
            Json::StringLit(text) => Self::text(text.start()..text.end(), file),
            Json::Array(list) => Self::List(list.elements.iter().map(|it| Self::of_json(it, file)).collect()),
            Json::Object(table) => Self::Table(
                table
                    .properties
                    .iter()
                    .map(|it| (it.name.as_str().to_owned(), Self::of_json(&it.value, file)))
                    .collect(),
            ),
            _ => Self::OTHER,
        }
    }

    fn of_table(table: &dyn TableLike, file: &str) -> Self {
        let of_item = |item: &Item| match item {
            Item::Value(value) => Self::of_toml(value, file),
            Item::Table(table) => Self::of_table(table, file),
            Item::ArrayOfTables(list) => Self::List(list.iter().map(|table| Self::of_table(table, file)).collect()),
            Item::None => Self::OTHER,
        };
        Self::Table(table.iter().map(|(name, item)| (name.to_owned(), of_item(item))).collect())
    }

    fn of_toml(value: &Toml, file: &str) -> Self {
        match value {
            Toml::String(text) => text.span().map_or(Self::OTHER, |span| Self::text(span, file)),
            Toml::Array(list) => Self::List(list.iter().map(|it| Self::of_toml(it, file)).collect()),
            Toml::InlineTable(table) => Self::of_table(table, file),
            _ => Self::OTHER,
        }
    }
}

struct Search<'a> {
    mask: &'a Mask,
    file: &'a [u8],
    found: Vec<Found>,
    has_long_key: bool,
}

impl<'a> Search<'a> {
    /// `name` is the last part of `key`. `sites` are those that the value's own table and the one above it name.
    fn visit(&mut self, tree: &Tree, key: &str, name: &str, sites: [Option<&str>; 2]) {
        match tree {
            _ if self.found.len() > MAX_FOUND => {}
            _ if key.len() > MAX_KEY => self.has_long_key = true,
            Tree::Text(range) => {
                let table: &str = key.strip_suffix(name).and_then(|above| above.rsplit('.').nth(1)).unwrap_or_default();
                let doubt: Doubt = if TABLES_OF_VALUES.contains(&table) { Doubt::ShowSettings } else { Doubt::Show };
                self.judge(range.clone(), key, (name, doubt), sites[0].or(sites[1]));
            }
            Tree::List(items) => items.iter().for_each(|item| self.visit(item, key, "", [None; 2])),
            Tree::Table(members) => {
                let site: Option<String> = members.iter().find_map(|(name, member)| match member {
                    Tree::Text(range) if name.to_ascii_lowercase().ends_with("url") => {
                        site_of(&self.file[range.clone()])
                    }
                    _ => None,
                });
                let program: Option<&[u8]> = members.iter().find_map(|(name, member)| match member {
                    Tree::Text(range) if name == "command" => Some(&self.file[range.clone()]),
                    _ => None,
                });
                for (name, member) in members {
                    let key: String = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
                    match member {
                        Tree::List(items) if key.len() <= MAX_KEY => {
                            self.visit_words(items, &key, Arguments::of(name, program))
                        }
                        _ => self.visit(member, &key, name, [site.as_deref(), sites[0]]),
                    }
                }
            }
        }
    }

    fn visit_words(&mut self, items: &[Tree], key: &str, mut arguments: Arguments<'a>) {
        for item in items {
            match item {
                Tree::Text(range) if self.found.len() <= MAX_FOUND => {
                    let (skipped, name, doubt) = arguments.next(&self.file[range.clone()]);
                    self.judge(range.start + skipped..range.end, key, (name, doubt), None);
                }
                _ => self.visit(item, key, "", [None; 2]),
            }
        }
    }

    fn judge(&mut self, range: Range<usize>, key: &str, (name, doubt): (&str, Doubt), site: Option<&str>) {
        let value: &[u8] = &self.file[range.clone()];
        let parts: Vec<Range<usize>> = match self.mask.login_of(key) {
            Some(_) => vec![secret_of_token(value)],
            None if self.mask.except_keys.iter().any(|pattern| pattern.matches(key)) => return,
            None if self.mask.keys.iter().any(|pattern| pattern.matches(key)) => {
                let inside = lines::assignments(value, 0, Doubt::Show).into_iter().map(|one| one.range);
                values::secret_parts(name, value, doubt).into_iter().chain(inside).collect()
            }
            None => return,
        };
        let site: Option<String> = site.map(str::to_owned);
        self.found.extend(
            Found::all(key, parts, range.start).take(MAX_FOUND + 1).map(|one| Found { site: site.clone(), ..one }),
        );
    }
}

pub fn find(mask: &Mask, file: &[u8]) -> Result<Vec<Found>, String> {
    let text: &str = file.to_str().map_err(|_| "it is not UTF-8")?;
    let tree: Tree = match mask.syntax {
        Syntax::Toml => {
            Tree::of_table(toml_edit::Document::parse(text).map_err(|_| "it is not TOML")?.as_table(), text)
        }
        _ => {
            let parsed = jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default());
            let value = parsed.map_err(|error| format!("it is not JSON, at line {}", error.line_display()))?.value;
            value.map_or(Tree::OTHER, |value| Tree::of_json(&value, text))
        }
    };
    let mut search = Search { mask, file, found: Vec::new(), has_long_key: false };
    search.visit(&tree, "", "", [None; 2]);
    if search.has_long_key {
        return Err(format!("a key is longer than {MAX_KEY} bytes"));
    }
    // People put an old key in a comment.
    let mut start: usize = 0;
    for line in file.lines_with_terminator() {
        let is_comment: bool = ["//", "/*", "#"].iter().any(|it| line.trim_ascii_start().starts_with(it.as_bytes()));
        search.found.extend(
            is_comment
                .then(|| lines::assignments(&file[..start + line.len()], start, Doubt::Show))
                .into_iter()
                .flatten(),
        );
        start += line.len();
    }
    Ok(search.found)
}
