//! Compiles the rules of the profiles.

use std::path::PathBuf;

use regex::bytes::Regex;
use wildmatch::WildMatch;

use super::compile::Reader;
use super::format::{self, FileAccess, Text, Words};
use super::source::suggestion;
use crate::paths;
use crate::policy::commands::{Command, CommandFacts, CommandPolicy, Shape};
use crate::policy::files::{Fact, FileRule, Scope};
use crate::policy::hosts::HostRule;
use crate::policy::mixed::MixedFile;
use crate::policy::path_set::PathSet;
use crate::policy::rule::Permit;
use crate::policy::{Decision, Layer, Policy, Rule};

pub fn add_all(policy: &mut Policy, readers: &[Reader<'_>]) -> anyhow::Result<()> {
    let trusted = || readers.iter().filter(|reader| reader.source.layer != Layer::Untrusted);
    for (program, flags) in trusted().flat_map(|reader| &reader.source.document.value_flags) {
        policy.commands.value_flags.entry(program.clone()).or_default().extend(flags.iter().cloned());
    }
    let disabled: Vec<(&Reader<'_>, &Text)> =
        trusted().flat_map(|reader| reader.source.document.disable.iter().map(move |id| (reader, id))).collect();
    let mut known: Vec<String> = Vec::new();
    for reader in readers {
        add_rules(policy, reader, &mut |rule| {
            known.push(rule.id.to_string());
            match disabled.iter().find(|(_, id)| ***id == rule.id) {
                Some((reader, id)) if rule.locked => {
                    Err(reader.source.error(id, "the machine's policy locks this rule; remove it from `disable`"))
                }
                found => Ok(found.is_none()),
            }
        })?;
    }
    // A rule of a built-in profile that is not in use may be disabled too.
    let built_in = |id: &str| supervise_profiles::all().any(|(_, text)| text.contains(&format!("\nid = \"{id}\"")));
    match disabled.iter().find(|(_, id)| !known.contains(id) && !built_in(id)) {
        Some((reader, id)) => {
            let hint = suggestion(id, known.iter().map(String::as_str));
            Err(reader.source.error(id, format!("there is no rule `{}` (see `supervise profile show`){hint}", ***id)))
        }
        None => Ok(()),
    }
}

fn add_rules(
    policy: &mut Policy,
    reader: &Reader<'_>,
    is_enabled: &mut dyn FnMut(&Rule) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let document = &reader.source.document;
    for written in &document.file_rule {
        let head = reader.head(&written.id, written.verdict, &written.reason, written.locked)?;
        let rule = Rule { instead: written.instead.clone(), quiet: written.quiet, permit: Permit::Grant, ..head };
        let allows = written.verdict == Decision::Allow;
        let scope = Scope {
            programs: wildcards(&written.programs),
            except_programs: wildcards(&written.except_programs),
            ..reader.scope(&written.id, &written.paths, &written.except, &written.unless, allows, false)?
        };
        let on_read = allows || written.access != FileAccess::Write;
        let on_write = !allows || written.access != FileAccess::Read;
        if is_enabled(&rule)? {
            policy.files.rules.add(rule, FileRule { scope, on_read, on_write });
        }
    }
    for written in &document.mixed_file {
        let head = reader.head(&written.id, Decision::Block, &written.reason, written.locked)?;
        let rule = Rule { permit: Permit::Grant, ..head };
        let scope = reader.scope(&written.id, &written.paths, &written.except, &written.unless, false, true)?;
        let keys = written.keys.iter().map(|key| WildMatch::new(key)).collect();
        if is_enabled(&rule)? {
            policy.files.mixed.push(MixedFile { rule, scope, format: written.format, keys });
        }
    }
    for written in &document.host_rule {
        let head = reader.head(&written.id, written.verdict, &written.reason, written.locked)?;
        let rule = Rule { instead: written.instead.clone(), quiet: written.quiet, ..head };
        let condition = HostRule {
            hosts: reader.hosts(&written.hosts)?,
            programs: wildcards(&written.programs),
            except_programs: wildcards(&written.except_programs),
        };
        if is_enabled(&rule)? {
            policy.network.rules.add(rule, condition);
        }
    }
    for placed in &document.command_rule {
        let (Some(id), Some(verdict)) = (&placed.id, placed.verdict) else {
            return Err(reader.source.error(placed, "a command rule needs an `id` and a `verdict`; add them"));
        };
        let rule = Rule { instead: placed.instead.clone(), ..reader.head(id, verdict, &placed.reason, placed.locked)? };
        let shape = reader.shape(placed, id)?;
        // The tests run the built-in examples, so that no start pays for them.
        if reader.source.layer != Layer::BuiltIn || cfg!(test) {
            reader.check_examples(placed, &rule, &shape, &policy.commands)?;
        }
        if is_enabled(&rule)? {
            policy.commands.rules.add(rule, shape);
        }
    }
    Ok(())
}

fn wildcards(patterns: &[String]) -> Vec<WildMatch> {
    patterns.iter().map(|pattern| WildMatch::new(pattern.trim())).collect()
}

/// Examples run in the workspace, and look at no file.
struct Example<'a> {
    reader: &'a Reader<'a>,
    ancestors: Vec<Vec<u8>>,
}

impl CommandFacts for Example<'_> {
    fn resolve(&self, argument: &[u8]) -> PathBuf {
        match argument {
            [b'~'] | [b'~', b'/', ..] => paths::join(self.reader.variables.home, &[b".", &argument[1..]].concat()),
            _ => paths::join(self.reader.variables.workspace, argument),
        }
    }

    fn ancestors(&self) -> &[Vec<u8>] {
        &self.ancestors
    }
}

impl Reader<'_> {
    fn head(&self, id: &Text, decision: Decision, reason: &str, locked: bool) -> anyhow::Result<Rule> {
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_:.".contains(&byte)) {
            return Err(self.source.error(id, "write a rule's id with letters, digits, `-`, `_`, `:` and `.`"));
        }
        if locked && self.source.layer != Layer::Machine {
            return Err(self.source.error(id, "only the machine's configuration can lock a rule; remove `locked`"));
        }
        let reason = if reason.is_empty() {
            format!("{} says so", self.source.name)
        } else {
            crate::text::escape(reason.as_bytes())
        };
        Ok(Rule {
            id: id.to_string().into(),
            reason: reason.into(),
            layer: self.source.layer,
            locked,
            ..Rule::fixed("", decision, "", Permit::Disable)
        })
    }

    fn scope(
        &self,
        id: &Text,
        paths: &[Text],
        except: &[Text],
        unless: &[Fact],
        allows: bool,
        exact: bool,
    ) -> anyhow::Result<Scope> {
        if paths.is_empty() {
            return Err(self.source.error(id, "`paths` is empty, so the rule would do nothing; add a path"));
        }
        let (own, other) = (PathSet::refusing(), PathSet::default());
        let (own, other) = if allows { (other, own) } else { (own, other) };
        let mut parents = PathSet::refusing().exact();
        for text in paths {
            for parent in self.pattern(text, true)?.iter().flat_map(|pattern| pattern.parents()) {
                // A prefix that ends inside braces is no pattern, and the longer prefixes stand in for it.
                let _ = parents.add(parent);
            }
        }
        Ok(Scope {
            paths: self.named(if exact { own.exact() } else { own }, paths, allows)?,
            except: self.named(other, except, !allows)?,
            parents,
            unless: unless.to_vec(),
            ..Scope::default()
        })
    }

    fn shape(&self, written: &format::CommandRule, id: &Text) -> anyhow::Result<Shape> {
        let spellings = |flag: &String| flag.split('|').map(|flag| flag.trim().to_owned()).collect::<Vec<String>>();
        let flags = |words: &Words| words.as_slice().iter().map(spellings).collect::<Vec<Vec<String>>>();
        let regex = written.regex.as_ref().map(|text| {
            Regex::new(text).map_err(|error| {
                self.source
                    .error(text, format!("the regex is wrong: {}", error.to_string().lines().last().unwrap_or("")))
            })
        });
        let words = |line: &String| line.split_whitespace().map(WildMatch::new).collect();
        let shape = Shape {
            program: wildcards(written.program.as_slice()),
            subcommand: written.subcommand.as_slice().iter().map(words).collect(),
            flags: flags(&written.flags),
            without_flags: flags(&written.without_flags).concat(),
            arguments: wildcards(written.arguments.as_slice()),
            paths: self.named(PathSet::default(), &written.paths, false)?,
            regex: regex.transpose()?,
            parent: wildcards(written.parent.as_slice()),
            without_parent: wildcards(written.without_parent.as_slice()),
            any: written.any.iter().map(|inner| self.shape(inner, id)).collect::<anyhow::Result<_>>()?,
        };
        if let Some(flag) = shape.flags.iter().flatten().chain(&shape.without_flags).find(|flag| !flag.starts_with('-'))
        {
            return Err(self
                .source
                .error(id, format!("`{flag}` is no flag; write its dashes, or list it in `arguments`")));
        }
        if let Some(name) = written.program.as_slice().iter().find(|name| name.trim().contains([' ', '/'])) {
            let remedy = "write the file's name alone, and any further words as `subcommand`";
            return Err(self.source.error(id, format!("`{name}` is no program's name; {remedy}")));
        }
        if written.any.iter().any(|inner| inner.id.is_some() || inner.verdict.is_some() || !inner.examples.is_empty()) {
            return Err(self.source.error(id, "`any` takes conditions alone; move the rest to the rule itself"));
        }
        if shape.is_unconditional() {
            return Err(self
                .source
                .error(id, "the rule would match every command; add `program`, or `program = \"*\"`"));
        }
        Ok(shape)
    }

    fn check_examples(
        &self,
        written: &format::CommandRule,
        rule: &Rule,
        shape: &Shape,
        commands: &CommandPolicy,
    ) -> anyhow::Result<()> {
        let facts = Example {
            reader: self,
            ancestors: written.parent.as_slice().iter().map(|name| name.clone().into()).collect(),
        };
        for (examples, expected) in [(&written.examples, true), (&written.counterexamples, false)] {
            for example in examples {
                let words = shlex::bytes::split(example.as_bytes()).filter(|words| !words.is_empty());
                let arguments =
                    words.ok_or_else(|| self.source.error(example, "this is no command; check its quotes"))?;
                let names = [paths::base_name(&arguments[0]).to_vec()];
                if commands.fits(rule, shape, &Command { names: &names, arguments: &arguments, facts: &facts })
                    != expected
                {
                    let verb = if expected { "does not match its example" } else { "matches its counterexample" };
                    return Err(self
                        .source
                        .error(example, format!("rule `{}` {verb}; correct one of the two", rule.id)));
                }
            }
        }
        Ok(())
    }
}
