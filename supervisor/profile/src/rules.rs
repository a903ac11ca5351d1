//! Compiles the rules of the profiles.

use std::sync::Arc;

use base::text;
use policy::commands::DANGEROUS_WORD;
use policy::debug::DEBUG;
use policy::deletion::MASS_DELETION;
use policy::files::{Fact, FileRule, Scope};
use policy::hosts::HostRule;
use policy::masks::{Login, Mask, Programs};
use policy::mixed::{CLONE, Format, GuardedKeys, MixedFile};
use policy::path_set::PathSet;
use policy::requests::{RequestRule, plain_path};
use policy::rule::Remedy;
use policy::secrets::IN_REQUEST;
use policy::shape::{CommandCondition, LazyRegex};
use policy::tools::SECRET_IN_CALL;
use policy::{Decision, Layer, Policy, Rule, identity};
use wildmatch::WildMatch;

use super::compile::Reader;
use super::format::{self, FileAccess, Placed, Text, Words};
use super::source::{SERVER_PROFILE, Source, suggestion};
use super::{ceiling, settings};

const METHODS: &str =
    "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT PURGE";

const LOCKED: &str = "the machine's policy locks this rule; remove it from `disable`";

/// The name of the built-in profile or shield that has this rule.
pub fn built_in_profile_of(id: &str) -> Option<&'static str> {
    let line: String = format!("\nid = \"{id}\"");
    supervise_profiles::all().find(|(_, text)| text.contains(&line)).map(|(name, _)| name)
}

/// Fails if a rule that the machine locks is not among `present`, as with `--profile base`.
fn check_locks(locks: &[(&Reader<'_>, &Text)], present: &[String]) -> anyhow::Result<()> {
    for (reader, text) in locks {
        let id: &str = text.trim();
        if present.iter().any(|known| known == id) || supervise_profiles::shield(id).is_some() {
            continue;
        }
        let is_for_one_program =
            |name: &str| name == SERVER_PROFILE || supervise_profiles::AGENTS.iter().any(|(agent, _)| *agent == name);
        let mistake: String = match built_in_profile_of(id) {
            Some(name) if is_for_one_program(name) => continue,
            Some(name) => format!("the machine's policy locks the rule `{id}`, so a profile must include `{name}`"),
            None => format!("there is no rule `{id}` to lock{}", suggestion(id, present.iter().map(String::as_str))),
        };
        return Err(reader.source.error(text, mistake));
    }
    Ok(())
}

/// The rule ids that trusted layers disable, each with the file that names it.
pub struct Disabled<'a>(Vec<(&'a Reader<'a>, &'a Text)>);

impl<'a> Disabled<'a> {
    pub fn of(readers: &'a [Reader<'a>]) -> anyhow::Result<Self> {
        let trusted = readers.iter().filter(|reader| reader.source.layer != Layer::Untrusted);
        let named = trusted.flat_map(|reader| reader.source.document.disable.iter().map(move |id| (reader, id)));
        let (disabled, locks) = (Self(named.collect()), ceiling::locks(readers));
        match disabled.0.iter().find(|(_, id)| locks.iter().any(|(_, locked)| locked.trim() == ***id)) {
            Some((reader, id)) => Err(reader.source.error(id, LOCKED)),
            None => Ok(disabled),
        }
    }

    pub fn has(&self, rule: &Rule) -> anyhow::Result<bool> {
        match self.0.iter().find(|(_, id)| ***id == rule.id) {
            Some((reader, id)) if rule.locked => Err(reader.source.error(id, LOCKED)),
            // An untrusted file's rule is never disabled, or it would vanish with a built-in rule of the same id.
            found => Ok(found.is_some() && rule.layer != Layer::Untrusted),
        }
    }

    pub fn names(&self, id: &str) -> bool {
        self.0.iter().any(|(_, named)| ***named == id)
    }

    fn check_known(&self, known: &[String]) -> anyhow::Result<()> {
        // A rule of a built-in profile that is not in use may be disabled too.
        let Some((reader, id)) = self.0.iter().find(|(_, id)| !known.contains(id) && built_in_profile_of(id).is_none())
        else {
            return Ok(());
        };
        let hint = suggestion(id, known.iter().map(String::as_str));
        Err(reader.source.error(id, format!("there is no rule `{}` (see `supervise profile show`){hint}", ***id)))
    }
}

/// Returns the ids of all rules, the disabled ones too.
pub fn add_all(policy: &mut Policy, readers: &[Reader<'_>], disabled: &Disabled<'_>) -> anyhow::Result<Vec<String>> {
    let mut known: Vec<String> = [&DANGEROUS_WORD, &MASS_DELETION, &IN_REQUEST, &SECRET_IN_CALL, &DEBUG, &CLONE]
        .map(|rule| rule.id.to_string())
        .into();
    known.extend(identity::RULES.map(|rule| rule.id.to_string()));
    // A later layer's rule of the same id does not stand in for one that the machine locks.
    let (locks, mut lockable) = (ceiling::locks(readers), known.clone());
    let programs = |trusts: &dyn Fn(Layer) -> bool| {
        let mut all: Programs = Programs::default();
        readers.iter().filter(|it| trusts(it.source.layer)).for_each(|it| all.extend(&it.source.document.masks));
        Arc::new(all)
    };
    let all_programs: Arc<Programs> = programs(&|layer| layer != Layer::Untrusted);
    for reader in readers {
        let Source { name, layer, document, .. } = reader.source;
        let logins = document.credential.iter().map(|one| &one.id).chain(document.forge.iter().map(|one| &one.id));
        let (logins, is_lockable) = (logins.map(|id| id.to_string()), matches!(layer, Layer::BuiltIn | Layer::Machine));
        lockable.extend(logins.clone().filter(|_| is_lockable));
        known.extend(logins);
        let mut is_enabled = |rule: &mut Rule| {
            known.push(rule.id.to_string());
            if is_lockable {
                let names = |id: &str| id == rule.id || supervise_profiles::shield(id).is_some_and(|it| it.0 == name);
                let is_locked: bool = locks.iter().any(|(_, id)| names(id.trim()));
                rule.locked |= is_locked;
                lockable.push(rule.id.to_string());
            }
            disabled.has(rule).map(|is_disabled| !is_disabled)
        };
        for written in &document.file_rule {
            let (mut rule, mut condition) = reader.file_rule(written)?;
            if is_enabled(&mut rule)? && (rule.layer != Layer::Untrusted || rule.decision != Decision::Allow) {
                if let Some(mask) = &mut condition.scope.mask {
                    // A user's list of plain programs must not weaken a locked mask.
                    mask.programs =
                        if rule.locked { programs(&|it| it <= Layer::Machine) } else { all_programs.clone() };
                }
                if condition.scope.mask.is_some() && written.mask.as_ref().is_some_and(|mask| mask.grant) {
                    reader.grant(&mut policy.files.read_masked, &written.paths)?;
                }
                policy.files.rules.add(rule, condition);
            }
        }
        for written in &document.mixed_file {
            let mut mixed = reader.mixed_file(written)?;
            if is_enabled(&mut mixed.rule)? {
                mixed.if_asked.take_if(|_| mixed.rule.locked);
                policy.files.mixed.push(mixed);
            }
        }
        for written in &document.host_rule {
            let (mut rule, condition) = reader.host_rule(written)?;
            if is_enabled(&mut rule)? {
                policy.network.rules.add(rule, condition);
            }
        }
        for written in &document.request_rule {
            let (mut rule, condition) = reader.request_rule(written)?;
            if is_enabled(&mut rule)? {
                policy.requests.add(rule, condition);
            }
        }
        for written in &document.tool_rule {
            let (mut rule, condition) = reader.tool_rule(written)?;
            if is_enabled(&mut rule)? {
                policy.tools.rules.add(rule, condition);
            }
        }
        for written in &document.command_rule {
            let (mut rule, shape) = reader.command_rule(written)?;
            if is_enabled(&mut rule)? {
                policy.commands.rules.add(rule, shape);
            }
        }
    }
    check_locks(&locks, &lockable)?;
    disabled.check_known(&known).map(|()| known)
}

pub fn wildcards(patterns: &[String]) -> Vec<WildMatch> {
    patterns.iter().map(|pattern| WildMatch::new(pattern.trim())).collect()
}

pub fn check_id(source: &Source, id: &Text) -> anyhow::Result<()> {
    match !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_:.".contains(&byte)) {
        true => Ok(()),
        false => Err(source.error(id, "write an id with letters, digits, `-`, `_`, `:` and `.`")),
    }
}

impl Reader<'_> {
    pub fn head(&self, id: &Text, decision: Decision, reason: &str, locked: bool) -> anyhow::Result<Rule> {
        check_id(self.source, id)?;
        if locked && self.source.layer != Layer::Machine {
            return Err(self.source.error(id, "only the machine's configuration can lock a rule; remove `locked`"));
        }
        let reason =
            if reason.is_empty() { format!("{} says so", self.source.name) } else { text::escape(reason.as_bytes()) };
        Ok(Rule {
            id: id.to_string().into(),
            reason: reason.into(),
            layer: self.source.layer,
            locked,
            ..Rule::fixed("", decision, "", Remedy::Disable)
        })
    }

    pub fn file_rule(&self, written: &format::FileRule) -> anyhow::Result<(Rule, FileRule)> {
        let head = self.head(&written.id, written.verdict, &written.reason, written.locked)?;
        let advice: Option<String> = written.advice.as_ref().map(|advice| text::escape(advice.as_bytes()));
        let rule =
            Rule { instead: written.instead.clone(), advice, quiet: written.quiet, permit: Remedy::Grant, ..head };
        if written.mask.is_some() && (written.verdict != Decision::Block || written.access == FileAccess::Write) {
            return Err(self
                .source
                .error(&written.id, "a rule with a `mask` must block reading; correct `verdict` or `access`"));
        }
        // A stranger's mask could name a weaker syntax or another host, so that rule only blocks.
        let mask = written.mask.as_ref().filter(|_| self.source.layer != Layer::Untrusted);
        let allows = written.verdict == Decision::Allow;
        let mut scope = Scope {
            except_names: wildcards(&written.except_names),
            programs: wildcards(&written.programs),
            except_programs: wildcards(&written.except_programs),
            mask: mask.map(|mask| self.mask(mask, &rule)).transpose()?,
            records: written.records.iter().try_fold(None, |_, text| self.pattern(text, false))?.map(|it| it.base),
            marker: written.marker.clone().map(|name| (name, self.variables.workspace.to_owned())),
            ..self.scope(&written.id, &written.paths, &written.except, &written.unless, allows, false)?
        };
        if written.verdict == Decision::Block && written.access != FileAccess::Write {
            scope.paths.cover_backups();
        }
        let on_read = allows || written.access != FileAccess::Write;
        let on_write = !allows || written.access != FileAccess::Read;
        Ok((rule, FileRule { scope, on_read, on_write }))
    }

    fn mask(&self, written: &settings::mask::Mask, rule: &Rule) -> anyhow::Result<Mask> {
        let login = |written: &settings::mask::Login| {
            Ok(Login {
                keys: wildcards(&written.keys),
                hosts: self.hosts(&written.hosts)?,
                refresh: written.refresh.clone(),
            })
        };
        let question = || Rule {
            decision: Decision::Review,
            reason: "it changes a file that holds your secrets; each placeholder gets its real value back".into(),
            advice: Some("answer the question, or make the change yourself".to_owned()),
            quiet: false,
            ..rule.clone()
        };
        Ok(Mask {
            syntax: written.syntax,
            keys: written.keys.as_deref().map_or_else(|| vec![WildMatch::new("*")], wildcards),
            except_keys: wildcards(&written.except_keys),
            logins: written.logins.iter().map(login).collect::<anyhow::Result<_>>()?,
            usage: written.usage,
            question: written.ask.then(question),
            programs: Arc::default(),
            searched: Arc::default(),
        })
    }

    pub fn mixed_file(&self, written: &format::MixedFile) -> anyhow::Result<MixedFile> {
        let head = self.head(&written.id, Decision::Block, &written.reason, written.locked)?;
        let patterns = |texts: &[String]| texts.iter().map(|text| text.trim().to_owned()).collect::<Vec<String>>();
        // These would let a stranger's file hide the user's settings from an agent, or drop changes unseen.
        let is_trusted: bool = self.source.layer != Layer::Untrusted;
        let keys = GuardedKeys {
            harmless: written.harmless.as_deref().map(patterns),
            private: patterns(if is_trusted { &written.private } else { &[] }),
            hidden: patterns(if is_trusted { &written.hidden } else { &[] }),
            is_unseen: written.unseen,
            guarded_text: written.guarded_text.clone(),
            ..GuardedKeys::new(written.format, patterns(&written.keys))
        };
        let is_exact: bool = written.format != Format::Opaque;
        let mixed = MixedFile {
            rule: Rule { permit: Remedy::Grant, quiet: written.quiet && is_trusted, ..head },
            scope: Scope {
                except_names: wildcards(&written.except_names),
                except_in: wildcards(&written.except_in),
                ..self.scope(&written.id, &written.paths, &written.except, &written.unless, false, is_exact)?
            },
            keys,
            removable: self.named(PathSet::default(), &written.removable, true)?,
            spares_state: written.except_state,
            if_asked: None,
        };
        let if_asked: Option<Box<MixedFile>> = (!written.harmless_if_asked.is_empty()).then(|| {
            let mut wider: MixedFile = mixed.clone();
            wider.keys.harmless.iter_mut().for_each(|harmless| harmless.extend(patterns(&written.harmless_if_asked)));
            Box::new(wider)
        });
        Ok(MixedFile { if_asked, ..mixed })
    }

    fn host_rule(&self, written: &format::HostRule) -> anyhow::Result<(Rule, HostRule)> {
        let head = self.head(&written.id, written.verdict, &written.reason, written.locked)?;
        let condition = HostRule {
            hosts: self.hosts(&written.hosts)?,
            programs: wildcards(&written.programs),
            except_programs: wildcards(&written.except_programs),
        };
        Ok((Rule { instead: written.instead.clone(), quiet: written.quiet, ..head }, condition))
    }

    pub fn request_rule(&self, written: &format::RequestRule) -> anyhow::Result<(Rule, RequestRule)> {
        let head = self.head(&written.id, written.verdict, &written.reason, written.locked)?;
        let pattern = |path: &String| {
            let plain: Option<String> = plain_path(path.trim())
                .filter(|_| path.trim().starts_with(['/', '*']) && !path.contains(['?', '{']) && !path.contains("/:"));
            let plain: String = plain.ok_or_else(|| {
                self.source.error(&written.id, format!("`{path}` is no path; write one like /v1/users/*"))
            })?;
            Ok(WildMatch::new(
                plain
                    .strip_prefix("/*")
                    .filter(|_| path.trim().starts_with('*'))
                    .map_or(plain.clone(), |rest| format!("*{rest}"))
                    .as_str(),
            ))
        };
        let methods: Vec<String> = written.methods.as_slice().iter().map(|it| it.trim().to_uppercase()).collect();
        if written.hosts.is_empty() || methods.iter().any(|method| !METHODS.split(' ').any(|known| known == method)) {
            return Err(self
                .source
                .error(&written.id, "write `hosts`, and `methods` as a list such as [\"PUT\", \"DELETE\"]"));
        }
        let condition = RequestRule {
            hosts: self.hosts(&written.hosts)?,
            methods,
            paths: written.paths.as_slice().iter().map(pattern).collect::<anyhow::Result<_>>()?,
            only_with_secret: written.only_with_secret,
        };
        Ok((Rule { instead: written.instead.clone(), ..head }, condition))
    }

    pub fn command_rule(&self, written: &Placed<format::CommandRule>) -> anyhow::Result<(Rule, CommandCondition)> {
        let (Some(id), Some(verdict)) = (&written.id, written.verdict) else {
            return Err(self.source.error(written, "a command rule needs an `id` and a `verdict`; add them"));
        };
        let head = self.head(id, verdict, &written.reason, written.locked)?;
        Ok((Rule { instead: written.instead.clone(), stake: written.at_stake, ..head }, self.shape(written, id)?))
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
                // A prefix that ends inside braces is not a valid glob. The error is ignored, since longer prefixes
                // cover it.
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

    fn regexes(&self, written: Option<&Placed<Words>>) -> anyhow::Result<Vec<LazyRegex>> {
        let Some(written) = written else { return Ok(Vec::new()) };
        let regexes: Vec<LazyRegex> = written.as_slice().iter().map(|source| LazyRegex::new(source)).collect();
        match regexes.iter().filter(|_| self.is_checked()).find_map(|regex| regex.compiled().err()) {
            Some(error) => Err(self
                .source
                .error(written, format!("the regex is wrong: {}", error.to_string().lines().last().unwrap_or("")))),
            None => Ok(regexes),
        }
    }

    fn shape(&self, written: &format::CommandRule, id: &Text) -> anyhow::Result<CommandCondition> {
        let spellings = |flag: &String| flag.split('|').map(|flag| flag.trim().to_owned()).collect::<Vec<String>>();
        let flags = |words: &Words| words.as_slice().iter().map(spellings).collect::<Vec<Vec<String>>>();
        let words = |line: &String| line.split_whitespace().map(WildMatch::new).collect();
        let shape = CommandCondition {
            program: wildcards(written.program.as_slice()),
            subcommand: written.subcommand.as_slice().iter().map(words).collect(),
            flags: flags(&written.flags),
            without_flags: flags(&written.without_flags).concat(),
            arguments: wildcards(written.arguments.as_slice()),
            without_arguments: wildcards(written.without_arguments.as_slice()),
            paths: self.named(PathSet::default(), &written.paths, false)?,
            target: written.target,
            sql: written.sql.clone(),
            regex: self.regexes(written.regex.as_ref())?,
            without_regex: self.regexes(written.without_regex.as_ref())?,
            output_is_run: written.output_is_run,
            outside_scratch: written.outside_scratch,
            may_lose_work: written.may_lose_work,
            carries_secret: written.carries_secret,
            parent: wildcards(written.parent.as_slice()),
            without_parent: wildcards(written.without_parent.as_slice()),
            any: written.any.iter().map(|inner| self.shape(inner, id)).collect::<anyhow::Result<_>>()?,
        };
        let mistake = if let Some(flag) =
            shape.flags.iter().flatten().chain(&shape.without_flags).find(|flag| !flag.starts_with('-'))
        {
            format!("`{flag}` is no flag; write its dashes, or list it in `arguments`")
        } else if let Some(name) = written.program.as_slice().iter().find(|name| name.trim().contains([' ', '/'])) {
            format!("`{name}` is no program's name; write the file's name alone, and any further words as `subcommand`")
        } else if let Some(flag) = written.arguments.as_slice().iter().find(|word| word.starts_with('-')) {
            format!("`{flag}` is a flag, and would never match in `arguments`; list it in `flags`")
        } else if written
            .any
            .iter()
            .any(|inner| inner.id.is_some() || inner.verdict.is_some() || !inner.examples.is_empty())
        {
            "`any` takes conditions alone; move the rest to the rule itself".to_owned()
        } else if shape.is_unconditional() {
            "the rule would match every command; add `program`, or `program = \"*\"`".to_owned()
        } else {
            return Ok(shape);
        };
        Err(self.source.error(id, mistake))
    }
}
