//! Rules about commands, and the order in which they are tried.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base::paths;
use wildmatch::WildMatch;

use super::deletion::PathContents;
use super::interpreters::is_shell;
use super::path_set::PathSet;
use super::rule::{Decision, Remedy, Rule, Rules, Verdict};
use super::shape::{CommandCondition, Subject};
use super::{Policy, programs};
use crate::shell::{Launcher, Wrapper};

pub static DEFAULT: Rule = Rule::allow("default", "no rule names this command");
pub static IN_SANDBOX: Rule = Rule::allow("sandbox-paths", "all of its paths lie in the sandbox paths");
pub static DANGEROUS_WORD: Rule =
    Rule::fixed("dangerous-word", Decision::Review, "it has a word that is listed as dangerous", Remedy::Disable);

#[derive(Clone, Copy)]
pub struct Command<'a> {
    /// The names by which the program is known, such as the one it was started under and its real file name.
    pub names: &'a [Vec<u8>],
    /// The arguments, including `argv[0]`.
    pub arguments: &'a [Vec<u8>],
    /// The standard input, if the shell script shows what it will be.
    pub input: Option<&'a [u8]>,
    /// Whether a shell or an interpreter executes the command's output.
    pub output_is_run: bool,
    pub facts: &'a dyn CommandFacts,
}

/// Facts about a command's environment, which the caller supplies. They are requested only when a rule needs them.
pub trait CommandFacts {
    /// The file that an argument names. A final symlink is followed only with a trailing slash.
    fn resolve(&self, argument: &[u8]) -> PathBuf;
    /// Returns what `path` holds. `path` is the result of resolving `argument`.
    fn holding(&self, path: &Path, argument: &[u8]) -> PathContents;
    /// The content of the small file that an argument names.
    fn read(&self, argument: &[u8]) -> Option<Vec<u8>>;
    /// The data that is waiting on standard input, if it can be read without consuming it.
    fn input(&self) -> Option<Vec<u8>>;
    /// Whether git has a branch or a tag of this name.
    fn is_git_ref(&self, _name: &[u8]) -> bool {
        false
    }
    /// Whether the command is known to throw away nothing but the session's own work. Only a session can tell.
    fn loses_no_work(&self, _invocation: &programs::Invocation) -> bool {
        false
    }
    /// The real path of the program, where that is known.
    fn file(&self) -> Option<&Path> {
        None
    }
    /// The names of the programs that led to this one.
    fn ancestors(&self) -> &[Vec<u8>];
}

#[derive(Clone, Default)]
pub struct CommandPolicy {
    pub rules: Rules<CommandCondition>,
    /// The flags that take a value, by program name.
    pub value_flags: BTreeMap<String, Vec<String>>,
    pub sandbox_paths: PathSet,
    pub dangerous_words: Vec<String>,
    /// Programs whose operands are only text or names, and are not searched for dangerous words.
    pub text_programs: Vec<WildMatch>,
    pub launchers: Vec<Launcher>,
    pub wrappers: Vec<Wrapper>,
    /// The arguments that supervise has added to the session's first command.
    pub added_arguments: Vec<Vec<u8>>,
}

impl Subject<'_> {
    fn fits(&self, rule: &Rule, shape: &CommandCondition) -> bool {
        shape.matches(self, &self.arguments.operands, rule.decision != Decision::Allow)
    }

    fn is_in_sandbox(&self) -> bool {
        let (sandbox, workspace) = (&self.policy.commands.sandbox_paths, &self.policy.files.workspace);
        let resolved =
            self.arguments.operands.iter().map(|operand| (self.command.facts.resolve(operand.text), operand.text));
        let is_path = |(path, text): &(PathBuf, &[u8])| {
            text.contains(&b'/') || self.command.facts.holding(path, text) == PathContents::File
        };
        // A workspace that lies in `/tmp` is still the user's work.
        let least = |path: &Path| if paths::within(path, workspace) { paths::bytes(workspace).len() } else { 0 };
        let mut inside =
            resolved.filter(is_path).map(|(path, _)| sandbox.depth(&path) >= Some(least(&path))).peekable();
        inside.peek().is_some() && inside.all(|inside| inside)
    }

    fn dangerous_word(&self) -> Option<&String> {
        let (commands, program) = (&self.policy.commands, self.invocation.program.as_str());
        let is_name = |word: &str| program == word || word == "mkfs" && program.starts_with("mkfs.");
        let is_operand = |word: &str| {
            self.arguments.operands.iter().any(|operand| operand.text.eq_ignore_ascii_case(word.as_bytes()))
                && !is_shell(program)
                && !self.is_named(&commands.text_programs)
        };
        let asks = || self.arguments.has_flag("--help") || self.arguments.has_flag("--version");
        commands.dangerous_words.iter().find(|word| is_name(word) || is_operand(word)).filter(|_| !asks())
    }
}

pub(super) fn decide<'p>(policy: &'p Policy, command: &Command<'_>) -> Verdict<'p> {
    let judge = |invocation| -> Verdict<'p> {
        let subject = Subject::new(policy, command, invocation);
        let mut detail = None;
        // Checking the sandbox paths needs file system access, so it is done only when it could change the verdict.
        let last_steps = || match subject.dangerous_word() {
            Some(_) if subject.is_in_sandbox() => &IN_SANDBOX,
            Some(word) => {
                detail = Some(word.clone());
                &DANGEROUS_WORD
            }
            None => &DEFAULT,
        };
        let rule = policy.commands.rules.first_match(|rule, shape| subject.fits(rule, shape), last_steps);
        Verdict::with(rule, detail.filter(|_| std::ptr::eq(rule, &DANGEROUS_WORD)))
    };
    // On a tie, a rule that names the command explains more than the default does.
    let rank = |verdict: &Verdict<'_>| (verdict.decision(), !std::ptr::eq(verdict.rule, &DEFAULT));
    programs::readings(command.names, command.arguments).iter().map(judge).max_by_key(rank).unwrap_or((&DEFAULT).into())
}

/// Every rule that would ask about `command`, also one that an earlier rule takes precedence over.
pub fn reviews<'p>(policy: &'p Policy, command: &Command<'_>) -> impl Iterator<Item = &'p Rule> {
    let readings = programs::readings(command.names, command.arguments);
    let asks = move |(rule, shape): &&(Rule, CommandCondition)| {
        rule.decision == Decision::Review
            && readings.iter().any(|it| Subject::new(policy, command, it).fits(rule, shape))
    };
    policy.commands.rules.iter().filter(asks).map(|(rule, _)| rule)
}

/// Returns the command's standard input and the content of its script files, as far as they are known.
pub fn fed(policy: &Policy, command: &Command<'_>) -> Vec<u8> {
    let readings = programs::readings(command.names, command.arguments);
    readings.last().map(|invocation| Subject::new(policy, command, invocation).fed().to_vec()).unwrap_or_default()
}

/// Whether this one rule matches, regardless of the other rules.
pub fn fits(policy: &Policy, rule: &Rule, shape: &CommandCondition, command: &Command<'_>) -> bool {
    let readings = programs::readings(command.names, command.arguments);
    readings.iter().any(|invocation| Subject::new(policy, command, invocation).fits(rule, shape))
}

/// Whether the command is one of these programs, under any name that it is known by.
pub fn is_named(policy: &Policy, command: &Command<'_>, programs: &[WildMatch]) -> bool {
    let readings = programs::readings(command.names, command.arguments);
    readings.iter().any(|invocation| Subject::new(policy, command, invocation).is_named(programs))
}

impl CommandPolicy {
    /// The command line without the arguments that supervise has added, if it has them.
    pub fn as_typed(&self, arguments: &[Vec<u8>]) -> Option<String> {
        let added: &[Vec<u8>] = Some(&self.added_arguments[..]).filter(|added| !added.is_empty())?;
        let at: usize = arguments.windows(added.len()).position(|words| words == added)?;
        Some(base::text::command_line(&[&arguments[..at], &arguments[at + added.len()..]].concat()))
    }

    /// Returns the programs that rules name. A copy of one of them is judged as that program.
    pub fn named_programs(&self) -> Vec<String> {
        self.programs_of(|_| true).into_iter().chain(self.dangerous_words.iter().cloned()).collect()
    }

    pub fn programs_of(&self, wanted: impl Fn(&CommandCondition) -> bool) -> Vec<String> {
        let shapes = self.rules.iter().map(|(_, shape)| shape).filter(|shape| wanted(shape));
        let shapes = shapes.flat_map(|shape| shape.any.iter().chain([shape]));
        let mut names: Vec<String> = shapes.flat_map(|shape| &shape.program).map(WildMatch::pattern).collect();
        names.sort();
        names.dedup();
        names
    }
}
