//! `supervise check`.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::state::Places;
use base::text;
use inspect::ParserPool;
use policy::hosts::Destination;
use policy::{Decision, shell};
use serde_json::{Value, json};

use super::PolicyFlags;
use crate::check::{Checker, Finding};

const VERSION: u32 = 1;
/// The most allowed steps of a script that are listed. `--json` lists them all.
const SHOWN_ALLOWED: usize = 20;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true))]
pub struct Check {
    /// Shell text, in quotes
    #[arg(group = "subject", value_name = "SHELL TEXT")]
    text: Option<OsString>,
    /// Reading this file
    #[arg(long, group = "subject", value_name = "PATH")]
    open_read: Option<PathBuf>,
    /// Writing this file
    #[arg(long, group = "subject", value_name = "PATH")]
    open_write: Option<PathBuf>,
    /// Connecting to this host
    #[arg(long, group = "subject", value_name = "HOST:PORT")]
    connect: Option<Destination>,
    /// Each line of this file as shell text; `-` is stdin
    #[arg(long, group = "subject", value_name = "FILE")]
    batch: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

/// Returns the first finding with the strictest verdict.
fn deciding<'a, 'p>(findings: &'a [Finding<'p>]) -> &'a Finding<'p> {
    findings
        .iter()
        .fold(&findings[0], |best, next| if next.verdict.decision() > best.verdict.decision() { next } else { best })
}

fn as_json(findings: &[Finding<'_>]) -> Value {
    let describe = |finding: &Finding<'_>| {
        let rule = finding.verdict.rule;
        json!({
            "verdict": rule.decision, "action": finding.action, "target": finding.target, "rule": rule.id,
            "layer": rule.layer.to_string(), "step": policy::step_of(rule).0, "reason": finding.verdict.reason(),
            "instead": rule.instead, "permit": finding.remedy,
        })
    };
    let mut whole = describe(deciding(findings));
    (whole["v"], whole["steps"]) = (VERSION.into(), findings.iter().map(describe).collect());
    whole
}

fn explain(out: &mut impl Write, findings: &[Finding<'_>]) -> io::Result<()> {
    let decider = deciding(findings);
    let rule = decider.verdict.rule;
    writeln!(out, "{} by rule {}: {}", rule.decision, rule.id, decider.verdict.reason())?;
    let mut allowed = 0;
    for finding in findings {
        allowed += usize::from(finding.verdict.allows());
        if !finding.verdict.allows() || allowed <= SHOWN_ALLOWED {
            let (rule, (number, step)) = (finding.verdict.rule, policy::step_of(finding.verdict.rule));
            writeln!(out, "  {:6} {} {}", rule.decision, finding.action, text::shorten(&finding.target, 200))?;
            writeln!(out, "         step {number}, {step}: {} ({})", rule.id, rule.layer)?;
        }
    }
    if allowed > SHOWN_ALLOWED {
        writeln!(out, "  and {} more that are allowed", allowed - SHOWN_ALLOWED)?;
    }
    rule.instead.iter().try_for_each(|instead| writeln!(out, "instead: {}", text::escape(instead.as_bytes())))?;
    decider.remedy.iter().try_for_each(|remedy| writeln!(out, "to permit: {remedy}"))
}

impl Check {
    /// The status is 0 for allow, 1 for block and 2 for review.
    pub fn run(&self, places: &Places) -> anyhow::Result<u8> {
        let mut loaded = self.policy.load(places)?;
        loaded.profile = loaded.profile.with_all_links()?;
        let parsers = ParserPool::new(Some(&loaded.profile.policy.files.workspace))?;
        let checker = Checker::new(&loaded.profile.policy, &parsers, &loaded.current_directory);
        let at_home =
            |path: &Path| path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| places.home.join(rest));
        let opens = [(&self.open_read, false), (&self.open_write, true)].into_iter();
        let mut findings: Vec<Finding<'_>> =
            opens.filter_map(|(path, writes)| Some(checker.open(&at_home(path.as_ref()?), writes))).collect();
        findings.extend(self.connect.iter().map(|destination| checker.connect(destination)));
        findings.extend(self.text.iter().flat_map(|script| checker.text(script.as_bytes())));

        let mut out = Verdicts(BufWriter::new(io::stdout().lock()));
        let decision = match &self.batch {
            Some(file) => self
                .run_batch(&checker, file, &mut out)
                .with_context(|| format!("cannot check {}", text::path(file)))?,
            None => {
                if self.json { writeln!(out, "{}", as_json(&findings)) } else { explain(&mut out, &findings) }?;
                deciding(&findings).verdict.decision()
            }
        };
        out.flush()?;
        Ok(match decision {
            Decision::Allow => 0,
            Decision::Block => 1,
            Decision::Review => 2,
        })
    }

    /// Prints a line for each line that is not blank, and returns the strictest verdict.
    fn run_batch(&self, checker: &Checker<'_, '_>, file: &Path, out: &mut impl Write) -> anyhow::Result<Decision> {
        let source: Box<dyn Read> =
            if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(file)?) };
        let (mut reader, mut line, mut strictest) = (BufReader::new(source), Vec::new(), Decision::Allow);
        for number in 1_u64.. {
            line.clear();
            if reader.by_ref().take(shell::MAX_SIZE as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            ensure!(line.len() <= shell::MAX_SIZE, "line {number} is longer than 1 MiB");
            let script = text::without_bom(&line).trim_ascii();
            ensure!(!script.contains(&0), "line {number} holds a NUL byte; save the file as UTF-8");
            ensure!(!script.contains(&b'\r'), "line {number} holds a carriage return; end each line with a newline");
            if script.is_empty() {
                continue;
            }
            let findings = checker.text(script);
            let rule = deciding(&findings).verdict.rule;
            strictest = strictest.max(rule.decision);
            if self.json {
                let mut answer = as_json(&findings);
                (answer["line"], answer["text"]) = (number.into(), text::escape(script).into());
                writeln!(out, "{answer}")?;
            } else {
                writeln!(out, "{}\t{}\t{}", rule.decision, rule.id, text::escape(script))?;
            }
        }
        Ok(strictest)
    }
}

/// A writer that ignores a broken pipe, as from `head`. The exit status must still be the verdict, and must never
/// become 0 because the output was cut off.
struct Verdicts<W>(W);

fn unless_cut_off<T>(result: io::Result<T>, otherwise: T) -> io::Result<T> {
    result.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(otherwise) } else { Err(error) })
}

impl<W: Write> Write for Verdicts<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_cut_off(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_cut_off(self.0.flush(), ())
    }
}
