//! The forge's API, with the real `gh`.

use supervise_integration::forge::{Forge, HTTPS, LOOK_AROUND, TOKEN, assert_unseen};
use supervise_integration::*;

fn with_clone(test: impl Fn(&Forge, &Scene, &dyn Fn(&str) -> Ran)) {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(User::Scratch);
    forge.clone_into(&scene, HTTPS);
    test(&forge, &scene, &|script| {
        scene.write("../script", script);
        forge.run(&scene, "supervise --allow-git -- bash -ec \"$(cat ../script)\"")
    });
}

#[test]
fn gh_opens_reads_and_comments_on_a_pull_request() {
    with_clone(|forge, scene, session| {
        let ran = session("git switch -qc topic; git commit -q --allow-empty -m a; git push -qu origin topic
            gh pr create --title a --body b; gh pr comment 1 --body c; gh pr view 1; gh pr list; gh repo view --json name
            gh api repos/me/app/pulls/echo; gh auth token");
        let ran = ran.ok().says("pull/1#comment").says("A title").says("Bearer ****");
        assert_eq!(scene.refusals(), [""; 0], "{ran}");
        assert!(forge.log().contains("createPullRequest"));
        forge.run(scene, &format!("GH_TOKEN={TOKEN} gh api repos/me/app")).ok().says("SHORTLIVED");
        session("gh api repos/me/app --jq .head.temp_clone_token").ok().prints("**********\n");
        assert_unseen(scene, &ran);
        assert_unseen(scene, &session(&format!("gh pr list; {LOOK_AROUND}")).ok());
    });
}

#[test]
fn merging_settings_and_other_repositories_are_refused() {
    with_clone(|forge, scene, session| {
        for (attempt, sent) in [
            ("gh pr merge 1 --merge", "mergePullRequest"),
            ("gh api -X PUT repos/me/app/pulls/1/merge", "/merge"),
            ("gh api -X DELETE repos/me/app/git/refs/heads/main", "DELETE"),
            ("gh api -X PATCH repos/me/app -f default_branch=a", "PATCH"),
            ("gh api repos/me/app/hooks", "/hooks"),
            ("gh api repos/me/other", "me/other"),
            ("gh api repos/me/app/pulls/%2e%2e/%2e%2e/second", "second"),
            ("gh api graphql -f query='{viewer {repositories {nodes {name}}}}'", "repositories"),
            ("gh api graphql -f query='mutation {addComment(input: {subjectId: \"PR_other\"}) {a}}'", "addComment"),
        ] {
            session(attempt).failed();
            assert!(!scene.refusals().is_empty() && !forge.log().contains(sent), "{attempt}");
            forge.run(scene, attempt);
            assert!(forge.log().lines().any(|line| line.contains(sent) && line.contains(TOKEN)), "{attempt}");
        }
        scene.configure(
            "[[request_rule]]\nid = 'a'\nverdict = 'allow'\nhosts = ['api.github.com']\npaths = '/repos/me/app/hooks'",
        );
        session("gh api repos/me/app/hooks").ok();
    });
}

#[test]
fn the_token_goes_nowhere_else_and_needs_consent() {
    with_clone(|forge, scene, _| {
        let before = forge.log().len();
        forge.run(scene, "supervise -- gh api repos/me/app").failed().says("--allow-git");
        let elsewhere =
            "curl -sH \"Authorization: token $GH_TOKEN\" https://{api.github.com/repos/me/public,other.test/echo}";
        forge
            .run(scene, &format!("supervise --allow-git --allow-host '*' -- bash -c '{elsewhere}'"))
            .ok()
            .says("me/public");
        assert!(!forge.log()[before..].contains(TOKEN));
    });
}
