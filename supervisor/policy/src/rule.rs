//! Rules, the order in which they are tried, and the verdict that comes out.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// From the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Allow,
    Review,
    Block,
}

impl fmt::Display for Decision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Allow => "allow",
            Self::Review => "review",
            Self::Block => "block",
        })
    }
}

/// Where a rule came from. A later layer's rules are tried before an earlier one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// A project file that the user has not trusted. It can only make a verdict stricter.
    Untrusted,
    BuiltIn,
    Machine,
    User,
    Project,
    Flags,
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Untrusted => "project (untrusted)",
            Self::BuiltIn => "built-in",
            Self::Machine => "machine",
            Self::User => "user",
            Self::Project => "project",
            Self::Flags => "flags",
        })
    }
}

/// How a user can permit what a rule refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// By passing the flag that grants the path, host or socket.
    Grant,
    /// By switching the rule off.
    Disable,
    /// As this text says.
    By(&'static str),
    Never,
}

/// What a command would lose, which is counted for the person who is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum LossKind {
    /// The files below its operands.
    Paths,
    /// The changes that git has not committed.
    Uncommitted,
    /// The commits that only the branch's upstream has.
    RemoteCommits,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub id: Cow<'static, str>,
    pub decision: Decision,
    pub reason: Cow<'static, str>,
    /// A safer way to do the same.
    pub instead: Option<String>,
    /// What to tell the user in place of the flag, where that would hand over a secret.
    pub advice: Option<String>,
    pub stake: Option<LossKind>,
    pub permit: Remedy,
    pub layer: Layer,
    pub locked: bool,
    /// Whether refusals appear only in the trail, and not in the summary. It is for probes that programs recover from.
    pub quiet: bool,
}

impl Rule {
    /// A rule that is part of the program, not of a profile.
    pub const fn fixed(id: &'static str, decision: Decision, reason: &'static str, permit: Remedy) -> Self {
        Self {
            id: Cow::Borrowed(id),
            decision,
            reason: Cow::Borrowed(reason),
            instead: None,
            advice: None,
            stake: None,
            permit,
            layer: Layer::BuiltIn,
            locked: false,
            quiet: false,
        }
    }

    pub const fn allow(id: &'static str, reason: &'static str) -> Self {
        Self::fixed(id, Decision::Allow, reason, Remedy::Never)
    }

    pub const fn block(id: &'static str, reason: &'static str, permit: Remedy) -> Self {
        Self::fixed(id, Decision::Block, reason, permit)
    }

    pub const fn quietly(mut self) -> Self {
        self.quiet = true;
        self
    }

    pub const fn with_lock(mut self) -> Self {
        self.locked = true;
        self
    }

    /// Whether a grant in `layer` that names one of the rule's files exempts that file from the rule.
    pub fn is_waived_by(&self, layer: Layer) -> bool {
        !self.locked && self.layer != Layer::Untrusted && self.layer < layer
    }

    /// What to tell the user, given the flag that would grant the refused action.
    pub fn remedy(&self, flag: Option<String>) -> String {
        match (self.permit, self.advice.clone().or(flag)) {
            _ if self.locked => "ask the administrator, who has locked this rule".to_owned(),
            (Remedy::Grant | Remedy::Disable, _) if self.layer == Layer::Untrusted => {
                "run `supervise trust`, or remove the rule from .supervise.toml".to_owned()
            }
            (Remedy::Grant, Some(flag)) => flag,
            (Remedy::Grant | Remedy::Disable, _) => {
                format!("disable = [\"{}\"] in ~/.config/supervise/config.toml", self.id)
            }
            (Remedy::By(text), _) => text.to_owned(),
            (Remedy::Never, _) => "do it outside the session".to_owned(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Verdict<'p> {
    pub rule: &'p Rule,
    /// The part of the action that the rule objects to, when that is not all of it.
    pub detail: Option<String>,
    /// The hash of the content that was judged, if an answer is to cover no other. The session must not see it.
    pub version: Option<String>,
}

impl<'p> Verdict<'p> {
    pub fn decision(&self) -> Decision {
        self.rule.decision
    }

    pub fn allows(&self) -> bool {
        self.decision() == Decision::Allow
    }

    pub fn reason(&self) -> String {
        let detail = self.detail.as_ref().map(|detail| format!(" ({})", base::text::escape(detail.as_bytes())));
        format!("{}{}", self.rule.reason, detail.unwrap_or_default())
    }

    pub fn about(rule: &'p Rule, detail: String) -> Self {
        Self::with(rule, Some(detail))
    }

    pub fn with(rule: &'p Rule, detail: Option<String>) -> Self {
        Self { rule, detail, version: None }
    }

    /// Returns the stricter of the two verdicts, or `self` on a tie.
    pub fn or_stricter(self, other: Self) -> Self {
        if other.decision() > self.decision() { other } else { self }
    }
}

impl<'p> From<&'p Rule> for Verdict<'p> {
    fn from(rule: &'p Rule) -> Self {
        Self::with(rule, None)
    }
}

/// Rules with their conditions, kept in the order in which they are tried.
#[derive(Clone)]
pub struct Rules<C>(Vec<(Rule, C)>);

impl<C> Default for Rules<C> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<C> Rules<C> {
    pub fn add(&mut self, rule: Rule, condition: C) {
        let rank = |rule: &Rule| {
            let trusted = rule.layer != Layer::Untrusted;
            (rule.locked, trusted, rule.decision == Decision::Block, rule.layer)
        };
        let place = self.0.partition_point(|(earlier, _)| rank(earlier) >= rank(&rule));
        self.0.insert(place, (rule, condition));
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Rule, C)> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut (Rule, C)> {
        self.0.iter_mut()
    }

    /// Returns the first trusted rule that matches, or else `default`. A locked `review` gives way to a `block`, and a
    /// matching untrusted rule wins only if it is stricter.
    pub fn first_match<'p>(
        &'p self,
        mut matches: impl FnMut(&Rule, &C) -> bool,
        default: impl FnOnce() -> &'p Rule,
    ) -> &'p Rule {
        let trusted = self.0.partition_point(|(rule, _)| rule.layer != Layer::Untrusted);
        let (trusted, untrusted) = self.0.split_at(trusted);
        let found =
            trusted.iter().find(|(rule, condition)| matches(rule, condition)).map_or_else(default, |(rule, _)| rule);
        let outranked: &[(Rule, C)] = if found.locked && found.decision == Decision::Review { trusted } else { &[] };
        outranked
            .iter()
            .chain(untrusted)
            .find(|(rule, condition)| rule.decision > found.decision && matches(rule, condition))
            .map_or(found, |(rule, _)| rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static DEFAULT: Rule = Rule::allow("default", "");

    fn winner(rules: &[(&'static str, Decision, Layer, bool)]) -> String {
        let mut list = Rules::default();
        for &(id, decision, layer, locked) in rules {
            list.add(Rule { layer, locked, ..Rule::fixed(id, decision, "", Remedy::Disable) }, ());
        }
        list.first_match(|_, _| true, || &DEFAULT).id.to_string()
    }

    #[test]
    fn locked_then_block_then_the_latest_layer_then_file_order() {
        use Decision::*;
        let mut rules = vec![
            ("built-in", Review, Layer::BuiltIn, false),
            ("first", Allow, Layer::User, false),
            ("second", Review, Layer::User, false),
        ];
        assert_eq!(winner(&rules), "first");
        rules.push(("block", Block, Layer::BuiltIn, false));
        assert_eq!(winner(&rules), "block");
        rules.push(("locked", Allow, Layer::Machine, true));
        assert_eq!(winner(&rules), "locked");
    }

    #[test]
    fn adding_a_review_or_a_block_never_loosens() {
        use Decision::*;
        let mut random = fastrand::Rng::with_seed(21);
        for _ in 0..3000 {
            let (mut list, mut before) = (Rules::default(), Allow);
            for _ in 0..6 {
                let layers = [Layer::Untrusted, Layer::BuiltIn, Layer::Machine, Layer::User, Layer::Project];
                let (layer, decision) =
                    (random.choice(layers).unwrap(), random.choice([Allow, Review, Block]).unwrap());
                let locked = matches!(layer, Layer::BuiltIn | Layer::Machine) && random.bool();
                list.add(Rule { layer, locked, ..Rule::fixed("", decision, "", Remedy::Disable) }, random.bool());
                let after = list.first_match(|_, hit| *hit, || &DEFAULT).decision;
                assert!(decision == Allow || after >= before, "{:#?}", list.0);
                before = after;
            }
        }
    }

    #[test]
    fn an_untrusted_rule_never_loosens() {
        let mut random = fastrand::Rng::with_seed(3);
        let decisions = [Decision::Allow, Decision::Review, Decision::Block];
        for _ in 0..500 {
            let mut list = Rules::default();
            let mut add = |list: &mut Rules<bool>, layer| {
                let rule = Rule::fixed("", decisions[random.usize(..3)], "", Remedy::Disable);
                list.add(Rule { layer, ..rule }, random.bool());
            };
            (0..3).for_each(|_| add(&mut list, Layer::User));
            let before = list.first_match(|_, hit| *hit, || &DEFAULT).decision;
            (0..3).for_each(|_| add(&mut list, Layer::Untrusted));
            assert!(list.first_match(|_, hit| *hit, || &DEFAULT).decision >= before);
        }
    }
}
