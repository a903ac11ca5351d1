//! Finds the secrets in JSON and TOML.

use std::ops::Range;

use base::secrets::values::Doubt;
use bstr::ByteSlice;
use jsonc_parser::ast::Value as Json;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, CommentCollectionStrategy};
use toml_edit::{Item, TableLike, Value as Toml};
use toml_parser::lexer::TokenKind;
use wildmatch::WildMatch;

use super::arguments::Arguments;
use super::{Found, MAX_FOUND, MAX_NAME, Mask, Syntax, free_text, lines, secret_of_token, shell, site_of};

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
    mistake: Option<String>,
}

impl<'a> Search<'a> {
    /// `name` is the last part of `key`. `sites` are those that the value's own table and the one above it name.
    fn visit(&mut self, tree: &Tree, key: &str, name: &str, sites: [Option<&str>; 2]) {
        match tree {
            _ if self.found.len() > MAX_FOUND => {}
            _ if key.len() > MAX_KEY => self.mistake = Some(format!("a key is longer than {MAX_KEY} bytes")),
            Tree::Text(range) => {
                let table: &str = key.strip_suffix(name).and_then(|above| above.rsplit('.').nth(1)).unwrap_or_default();
                let doubt: Doubt = if TABLES_OF_VALUES.contains(&table) { Doubt::ShowSettings } else { Doubt::Show };
                self.judge(range.clone(), key, (name, doubt), sites[0].or(sites[1]));
                if name == "command" && !self.file[range.clone()].starts_with(b"/") {
                    self.judge_code(range.clone(), key);
                }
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
                            self.visit_words(items, &key, Arguments::of(name, program, &self.mask.programs))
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
                    arguments.is_code(&self.file[range.clone()]).then(|| self.judge_code(range.clone(), key));
                    let (skipped, name, doubt) = arguments.next(&self.file[range.clone()]);
                    self.judge(range.start + skipped..range.end, key, (name, doubt), None);
                }
                _ => self.visit(item, key, "", [None; 2]),
            }
        }
    }

    fn is_judged(&self, key: &str) -> bool {
        let has = |patterns: &[WildMatch]| patterns.iter().any(|pattern| pattern.matches(key));
        has(&self.mask.keys) && !has(&self.mask.except_keys)
    }

    fn judge_code(&mut self, range: Range<usize>, key: &str) {
        match self.is_judged(key).then(|| shell::in_command(self.file, range, &self.mask.programs)) {
            Some(Ok(found)) => self.add(found, key, None),
            Some(Err(mistake)) => self.mistake = Some(mistake),
            None => {}
        }
    }

    fn judge(&mut self, range: Range<usize>, key: &str, (name, doubt): (&str, Doubt), site: Option<&str>) {
        let value: &[u8] = &self.file[range.clone()];
        let found: Vec<Found> = match self.mask.login_of(key) {
            Some(_) => Found::all(key, vec![secret_of_token(value)], range.start).collect(),
            None if self.is_judged(key) => {
                let inside: Vec<Found> = lines::assignments(&self.file[..range.end], range.start, Doubt::Show);
                Found::in_value(self.file, name, range, doubt).chain(inside).collect()
            }
            None => return,
        };
        self.add(found, key, site);
    }

    fn add(&mut self, found: Vec<Found>, key: &str, site: Option<&str>) {
        let (name, site): (String, Option<String>) = (key.chars().take(MAX_NAME).collect(), site.map(str::to_owned));
        let under_key = |one: Found| Found { name: name.clone(), site: site.clone(), ..one };
        self.found.extend(found.into_iter().take(MAX_FOUND + 1).map(under_key));
    }
}

pub fn find(mask: &Mask, file: &[u8]) -> Result<Vec<Found>, String> {
    let text: &str = file.to_str().map_err(|_| "it is not UTF-8")?;
    let (tree, mut comments): (Tree, Vec<Range<usize>>) = match mask.syntax {
        Syntax::Toml => {
            let document = toml_edit::Document::parse(text).map_err(|_| "it is not TOML")?;
            let comments = toml_parser::Source::new(text).lex().filter(|token| token.kind() == TokenKind::Comment);
            (Tree::of_table(document.as_table(), text), comments.map(|it| it.span().start()..it.span().end()).collect())
        }
        _ => {
            let collected = CollectOptions { comments: CommentCollectionStrategy::Separate, tokens: false };
            let parsed = jsonc_parser::parse_to_ast(text, &collected, &Default::default());
            let parsed = parsed.map_err(|error| format!("it is not JSON, at line {}", error.line_display()))?;
            let comments = parsed.comments.iter().flat_map(|all| all.values()).flat_map(|some| some.iter());
            let comments = comments.map(|comment| comment.start() + 2..comment.start() + 2 + comment.text().len());
            (parsed.value.as_ref().map_or(Tree::OTHER, |value| Tree::of_json(value, text)), comments.collect())
        }
    };
    let mut search = Search { mask, file, found: Vec::new(), mistake: None };
    search.visit(&tree, "", "", [None; 2]);
    // The parser lists a comment under the token before it and under the one after it.
    comments.sort_by_key(|comment| comment.start);
    comments.dedup();
    let in_comments = comments.into_iter().flat_map(|comment| free_text::in_comment(file, comment, Doubt::Show));
    search.found.extend(in_comments.take(MAX_FOUND + 1));
    search.mistake.map_or(Ok(search.found), Err)
}
