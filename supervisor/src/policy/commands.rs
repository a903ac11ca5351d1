//! Rules about commands.

use std::collections::BTreeMap;
use std::path::PathBuf;

use regex::bytes::Regex;
use wildmatch::WildMatch;

use super::arguments::{Arguments, Operand};
use super::path_set::PathSet;
use super::programs::{self, Invocation, any_named};
use super::rule::{Decision, Rule, Rules, Verdict};

static DEFAULT: Rule = Rule::allow("default", "no rule names this command");

pub struct Command<'a> {
    /// The names that the file is known by.
    pub names: &'a [Vec<u8>],
    /// With `argv[0]`.
    pub arguments: &'a [Vec<u8>],
    pub facts: &'a dyn CommandFacts,
}

/// What the caller knows about the command's surroundings. Asked only when a rule depends on it.
pub trait CommandFacts {
    /// The file that an argument names. A final symlink is followed only with a trailing slash.
    fn resolve(&self, argument: &[u8]) -> PathBuf;
    /// The names of the programs that led to this one.
    fn ancestors(&self) -> &[Vec<u8>];
}

/// Conditions that must all hold. An empty list is no condition.
#[derive(Default)]
pub struct Shape {
    pub program: Vec<WildMatch>,
    pub subcommand: Vec<Vec<WildMatch>>,
    /// Each entry lists the spellings of one required flag.
    pub flags: Vec<Vec<String>>,
    pub without_flags: Vec<String>,
    pub arguments: Vec<WildMatch>,
    pub paths: PathSet,
    pub regex: Option<Regex>,
    pub parent: Vec<WildMatch>,
    pub without_parent: Vec<WildMatch>,
    /// At least one of these must hold too.
    pub any: Vec<Shape>,
}

#[derive(Default)]
pub struct CommandPolicy {
    pub rules: Rules<Shape>,
    /// By program: the flags that take a value.
    pub value_flags: BTreeMap<String, Vec<String>>,
}

struct Subject<'a> {
    invocation: &'a Invocation,
    arguments: Arguments<'a>,
    facts: &'a dyn CommandFacts,
}

impl Subject<'_> {
    fn fits(&self, rule: &Rule, shape: &Shape) -> bool {
        shape.matches(self, &self.arguments.operands, rule.decision != Decision::Allow)
    }
}

fn fits(pattern: &WildMatch, text: &[u8]) -> bool {
    pattern.matches(&String::from_utf8_lossy(text))
}

impl Shape {
    pub fn is_unconditional(&self) -> bool {
        let lists = [&self.program, &self.arguments, &self.parent];
        lists.iter().all(|list| list.is_empty())
            && self.subcommand.is_empty()
            && self.flags.is_empty()
            && self.paths.is_empty()
            && self.regex.is_none()
            && self.any.is_empty()
    }

    /// A rule that refuses is `wary`: it takes the worse reading, and one path of many is enough.
    fn matches<'a>(&self, subject: &'a Subject<'a>, operands: &'a [Operand<'a>], wary: bool) -> bool {
        let program = &subject.invocation.program;
        let named = |pattern: &WildMatch| pattern.matches(program) || pattern.matches(programs::family(program));
        if !self.program.is_empty() && !self.program.iter().any(named) {
            return false;
        }
        let after = |words: &Vec<WildMatch>| subject.arguments.after_subcommand(words, fits, wary);
        let operands = match self.subcommand.iter().find_map(after) {
            Some(rest) => rest,
            None if self.subcommand.is_empty() => operands,
            None => return false,
        };
        let given = |flag: &String| subject.arguments.has_flag(flag);
        let enough = |test: &dyn Fn(&[u8]) -> bool| match wary {
            true => operands.iter().any(|operand| test(operand.text)),
            false => !operands.is_empty() && operands.iter().all(|operand| test(operand.text)),
        };
        self.flags.iter().all(|spellings| spellings.iter().any(given))
            && !self.without_flags.iter().any(given)
            && (self.arguments.is_empty() || enough(&|text| self.arguments.iter().any(|pattern| fits(pattern, text))))
            && (self.parent.is_empty() || any_named(&self.parent, subject.facts.ancestors()))
            && !any_named(&self.without_parent, subject.facts.ancestors())
            && self.regex.as_ref().is_none_or(|regex| regex.is_match(&subject.invocation.arguments.join(&b' ')))
            && (self.paths.is_empty() || enough(&|text| self.paths.contains(&subject.facts.resolve(text))))
            && (self.any.is_empty() || self.any.iter().any(|shape| shape.matches(subject, operands, wary)))
    }
}

impl CommandPolicy {
    pub(super) fn decide(&self, command: &Command<'_>) -> Verdict<'_> {
        programs::readings(command.names, command.arguments)
            .iter()
            .map(|invocation| Verdict::from(self.first_match(invocation, command.facts)))
            .reduce(Verdict::or_stricter)
            .unwrap_or((&DEFAULT).into())
    }

    fn subject<'a>(&self, invocation: &'a Invocation, facts: &'a dyn CommandFacts) -> Subject<'a> {
        let value_flags = self.value_flags.get(&invocation.program).map_or(&[][..], Vec::as_slice);
        Subject { invocation, arguments: Arguments::parse(&invocation.arguments, value_flags), facts }
    }

    fn first_match(&self, invocation: &Invocation, facts: &dyn CommandFacts) -> &Rule {
        let subject = self.subject(invocation, facts);
        self.rules.first_match(|rule, shape| subject.fits(rule, shape), || &DEFAULT)
    }

    /// Whether this one rule matches, whatever the others say.
    pub fn fits(&self, rule: &Rule, shape: &Shape, command: &Command<'_>) -> bool {
        let readings = programs::readings(command.names, command.arguments);
        readings.iter().any(|invocation| self.subject(invocation, command.facts).fits(rule, shape))
    }

    /// The programs that rules name outright. A copy of one of them is judged as that program.
    pub fn named_programs(&self) -> Vec<String> {
        let shapes = self.rules.iter().flat_map(|(_, shape)| shape.any.iter().chain([shape]));
        let mut names: Vec<String> = shapes.flat_map(|shape| &shape.program).map(WildMatch::pattern).collect();
        names.sort();
        names.dedup();
        names
    }
}
