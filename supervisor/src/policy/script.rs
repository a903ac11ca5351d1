//! Verdicts on the commands that shell text would start.

use std::path::{Path, PathBuf};

use super::commands::{Command, CommandFacts};
use super::deletion::Holding;
use super::shell::Step;
use super::{Action, Policy, Verdict};
use crate::paths;

/// The facts as they are after the text's own `cd`.
struct Moved<'a> {
    facts: &'a dyn CommandFacts,
    folder: &'a Path,
}

impl Moved<'_> {
    fn name(&self, argument: &[u8]) -> Vec<u8> {
        paths::bytes(&self.folder.join(paths::path(argument))).to_vec()
    }
}

impl CommandFacts for Moved<'_> {
    fn resolve(&self, argument: &[u8]) -> PathBuf {
        self.facts.resolve(&self.name(argument))
    }

    fn holding(&self, path: &Path, argument: &[u8]) -> Holding {
        self.facts.holding(path, argument)
    }

    fn read(&self, argument: &[u8]) -> Option<Vec<u8>> {
        self.facts.read(&self.name(argument))
    }

    fn input(&self) -> Option<Vec<u8>> {
        None
    }

    fn is_git_ref(&self, name: &[u8]) -> bool {
        self.facts.is_git_ref(name)
    }

    fn ancestors(&self) -> &[Vec<u8>] {
        self.facts.ancestors()
    }
}

impl Step {
    pub fn as_command<T>(&self, facts: &dyn CommandFacts, with: impl FnOnce(&Command<'_>) -> T) -> T {
        let (names, facts) = ([paths::base_name(&self.arguments[0]).to_vec()], Moved { facts, folder: &self.folder });
        let (arguments, input) = (&self.arguments, self.input.as_deref());
        with(&Command { names: &names, arguments, input, output_is_run: self.output_is_run, facts: &facts })
    }

    pub fn verdict<'p>(&self, policy: &'p Policy, facts: &dyn CommandFacts) -> Verdict<'p> {
        self.as_command(facts, |command| super::decide(policy, &Action::Exec(command)))
    }

    /// The verdict, if the pipes around the command make it stricter than its own exec will show.
    pub fn hidden_verdict<'p>(&self, policy: &'p Policy, facts: &dyn CommandFacts) -> Option<Verdict<'p>> {
        if !self.output_is_run && self.input.is_none() {
            return None;
        }
        let verdict = Some(self.verdict(policy, facts)).filter(|verdict| !verdict.allows())?;
        let alone = |command: &Command<'_>| {
            super::decide(policy, &Action::Exec(&Command { input: None, output_is_run: false, ..*command }))
        };
        (verdict.decision() > self.as_command(facts, alone).decision()).then_some(verdict)
    }
}

/// A command in a branch that may never be taken. It is refused only if it really starts.
#[derive(Debug, PartialEq, Eq)]
pub struct Watch {
    program: Vec<u8>,
    /// The arguments that are known, in order.
    arguments: Vec<Vec<u8>>,
    pub input: Option<Vec<u8>>,
    pub output_is_run: bool,
}

impl Watch {
    pub fn of(step: &Step) -> Self {
        let known = step.arguments.iter().zip(&step.known).skip(1).filter(|(_, known)| **known);
        Self {
            program: paths::base_name(&step.arguments[0]).to_vec(),
            arguments: known.map(|(argument, _)| argument.clone()).collect(),
            input: step.input.as_deref().map(<[u8]>::to_vec),
            output_is_run: step.output_is_run,
        }
    }

    pub fn is_for(&self, names: &[Vec<u8>], arguments: &[Vec<u8>]) -> bool {
        let mut given = arguments.iter();
        names.contains(&self.program) && self.arguments.iter().all(|wanted| given.any(|argument| argument == wanted))
    }
}
