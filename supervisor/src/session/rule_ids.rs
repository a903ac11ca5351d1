//! Checks the rule ids that `--fail-on` names. A misspelt one would give a pipeline that never fails.

use anyhow::ensure;
use base::text;
use profile::Profile;
use profile::source::suggestion;

/// The rules that can refuse, and that are a part of the program and not of a profile.
const FIXED: &str = "\
    beside-granted-program cannot-hold cannot-save ceiling changed-meanwhile conflict dangerous-word debug devices evict-snapshots \
    exec-swapped forge-api git-as-user git-checkout git-clone git-conflict git-unmasked git-folder git-hooks git-signing grant-root \
    host-not-granted importable-worktree landlock left-out limit-file-size limit-memory limit-processes long-path \
    masked-value mass-deletion mcp-gateway mcp-protocol mcp-server-ended mcp-unanswered \
    name-cache no-core-file no-udp not-analysed not-granted \
    odd-path outside-process parser-failed peer-is-supervisor process-control programs-on-path redaction-mark \
    request request-rules runner-control secret-in-call secret-in-request secret-to-own-server self-protection \
    server-logins set-id shared-file shared-temp socket-not-granted special-files stage-quota staged tls-server-name \
    tool-changed unlisted-call unreadable unreadable-argument unsanctioned write-with-token";

pub fn require_known(id: &str, profile: &Profile) -> anyhow::Result<()> {
    ensure!(
        FIXED.split(' ').any(|known| known == id) || profile.knows_rule(id),
        "--fail-on: there is no rule `{}` (see `supervise profile show`){}",
        text::escape(id.as_bytes()),
        suggestion(id, FIXED.split(' ').chain(profile.rule_ids.iter().map(String::as_str)))
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_list_is_that_of_the_source() {
        let (rule, mut found) =
            (regex::Regex::new(r#"Rule::(?:block|fixed)\(\s*"([a-z-]+)""#).unwrap(), BTreeSet::new());
        base::files::search(&base::files::real(env!("CARGO_MANIFEST_DIR").as_ref()), |entry| {
            if entry.path.extension().is_some_and(|it| it == "rs") {
                let source = std::fs::read_to_string(&entry.path).unwrap();
                let product = source.split("#[cfg(test)]\nmod").next().unwrap();
                found.extend(rule.captures_iter(product).map(|it| it[1].to_owned()));
            }
            true
        });
        assert_eq!(found, super::FIXED.split(' ').map(str::to_owned).collect());
    }
}
