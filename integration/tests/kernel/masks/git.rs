//! What git gets of a masked file.

use supervise_integration::*;

use super::{ENV, shows_no_secret, with_consent};

#[test]
fn git_never_gets_a_placeholder_for_a_real_value() {
    let setup = format!("git init -q; echo A=1 > .env; git add .env; git commit -qm a; printf '{ENV}' > .env");
    for attempt in ["git stash", "git commit -am b", "git checkout .env", "git hash-object -w .env"] {
        each_user(|scene| {
            scene.plain(&setup).ok();
            scene.configure("disable = ['discard-work']");
            shows_no_secret(scene.supervised(&[], attempt).failed());
            assert_eq!(scene.read(".env"), ENV, "{attempt}");
            scene.plain(attempt).ok();
        });
    }
}

#[test]
fn git_commits_and_stashes_a_settings_file_whose_comment_has_an_unusual_word() {
    let setup = "git init -q; echo 'fund=false' > .npmrc; git add .; git commit -qm a; mkdir web
        echo '# ask Xyzzy' | tee -a .npmrc web/.npmrc";
    works(setup, "git stash -qu; git stash pop -q; git add -A; git commit -qm b; git show HEAD:.npmrc; rm web/.npmrc");
}

#[test]
fn git_tells_the_truth_about_a_secret_file_that_the_user_has_staged() {
    each_user(|scene| {
        for directory in [".", "inner"] {
            let stage = "git init -q; echo A=1 > .env; git add .env; git commit -qm a; echo A_KEY=a1 >> .env; touch -d 2020-01-01 .env";
            scene.plain(&format!("mkdir -p {directory}; cd {directory}; {stage}; git add .env")).ok();
            let script = format!("cd {directory}; git diff --cached --stat; git diff HEAD; git add .env");
            scene.supervised(&[], &script).ok().prints(&scene.plain(&script).ok().stdout);
            scene.supervised(&[], &format!("cat {directory}/.env")).ok().says("A_KEY=supervise-masked-");
        }
    });
}

#[test]
fn staged_contents_are_no_way_to_test_many_guesses_at_a_secret() {
    let guess = |tries: &str| {
        format!(
            "for n in {tries}; do mv d* d$n
            git update-index --add --cacheinfo 100644,$(echo PIN=$n | git hash-object -w --stdin),d$n/.env
            git hash-object d$n/.env > /dev/null 2>&1 && echo $n; done; true"
        )
    };
    each_user(|scene| {
        scene.plain("git init -q; mkdir d; echo PIN=1130 > d/.env").ok();
        scene.supervised(&[], &guess("1129 1130")).ok().prints("1130\n");
        scene.supervised(&[], &guess("$(seq 1001 1130)")).ok().prints("");
    });
}

#[test]
fn git_gets_a_file_of_mere_doubts_after_a_question_and_one_with_a_secret_never() {
    guard("git-unmasked", "git init -q; echo '# shellcheck disable=SC1091' > .envrc", "git add -A");
    guard("envrc-secrets", "git init -q; echo 'export A=xyzzy A_KEY=a1' > .envrc", "git add -A");
    guard("envrc-secrets", "git init -q; echo 'mysql -pxyzzy' > .envrc", "git add -A");
    each_user(|scene| {
        let (old, new) = ("use flake\n", "use flake\nexport RUST_LOG=info,xyzzy=warn\n");
        scene.write(".envrc", old);
        scene.plain("git init -q; git add .; git commit -qm a").ok();
        scene.write(".envrc", new);
        let session = scene.attended(&mut scene.session(&[], "cat .envrc; git commit -qam b"));
        let question = scene.question();
        assert!(question.to_string().contains("RUST_LOG in line 2"), "{question}");
        scene.cli(&["approve", question["id"].as_str().unwrap(), "--always"]).ok();
        session.finish().ok().says("RUST_LOG=supervise-masked-");
        scene.plain("git show HEAD:.envrc; git status -s").ok().prints(new);
        scene.plain("git reset -q @~").ok();
        scene.supervised(&[], "git diff").ok().says("xyzzy");
        scene.write(".envrc", new.replace("xyzzy", "plugh"));
        assert!(!scene.supervised(&[], "git diff").failed().stdout.contains("plugh"));
    });
}

#[test]
fn git_gets_no_placeholder_by_way_of_another_rules_question() {
    each_user(|scene| {
        scene.configure("[[file_rule]]\nid = 'ask'\nverdict = 'review'\npaths = ['.envrc']\n");
        scene.plain("git init -q; echo 'export A=xyzzy' > .envrc").ok();
        with_consent(scene, "git add .envrc").failed();
        scene.plain("git ls-files; git add .envrc; git show :.envrc").ok().prints("export A=xyzzy\n");
    });
}
