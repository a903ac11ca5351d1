//! Fetching and pushing as the user, over HTTPS and ssh.

use supervise_integration::forge::{Forge, HTTPS, LOOK_AROUND, SSH, TOKEN, assert_unseen};
use supervise_integration::*;

const COMMIT: &str = "git commit -q --allow-empty -m";

/// Runs `test` with a fresh forge for each transport and each user.
fn each_transport(test: impl Fn(&Forge, &Scene) + Sync) {
    for (url, user) in users().into_iter().flat_map(|user| [(HTTPS, user), (SSH, user)]) {
        let in_own_network = || {
            let Some(forge) = Forge::start() else { return };
            let scene = Scene::new(user);
            forge.clone_into(&scene, url);
            test(&forge, &scene);
        };
        std::thread::scope(|scope| scope.spawn(in_own_network).join().unwrap());
    }
}

fn as_user(forge: &Forge, scene: &Scene, script: &str) -> Ran {
    scene.write("../script", script);
    forge.run(scene, "supervise --allow-git -- bash -ec \"$(cat ../script)\"")
}

#[test]
fn the_summary_does_not_promise_to_undo_a_push() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(users()[0]);
    forge.clone_into(&scene, HTTPS);
    let ran = as_user(&forge, &scene, &format!("git switch -qc topic; {COMMIT} one")).ok();
    assert!(!ran.stderr.contains("pushed"), "{ran}");
    as_user(&forge, &scene, "git push -qu origin topic").ok().says("what was pushed stays on the remote");
}

#[test]
fn a_branch_is_fetched_and_pushed_and_the_login_is_never_seen() {
    each_transport(|forge, scene| {
        let work = format!(
            "git pull -q; git switch -qc topic; head -c 3M /dev/urandom > large; git add large; {COMMIT} one
            git push -qu origin topic; {COMMIT} two; git push -q; GIT_SSH_COMMAND='ssh -o BatchMode=yes' git push -q; rm large; git ls-remote | wc -l"
        );
        as_user(forge, scene, &work).ok().prints("3\n");
        assert_eq!((forge.refs().as_str(), scene.refusals()), ("main first\ntopic two\n", vec![]));
        assert_eq!(scene.events().iter().filter(|event| event["action"] == "push").count(), 2);
        let ran = as_user(forge, scene, &format!("git fetch; {LOOK_AROUND}; cat ~/.ssh/id_ed25519 || true")).ok();
        assert!(!ran.stdout.contains("PRIVATE KEY"), "{ran}");
        assert_unseen(scene, &ran);
    });
}

#[test]
fn git_speaks_http1_to_the_proxy_since_a_push_can_hang_over_http2() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(users()[0]);
    forge.clone_into(&scene, HTTPS);
    let ran = as_user(&forge, &scene, "GIT_TRACE_CURL=1 git ls-remote").ok().says("HTTP/1.1 200 OK");
    assert!(!ran.stderr.contains("HTTP/2"), "{ran}");
}

#[test]
fn a_lasting_grant_does_not_hold_for_a_remote_that_a_session_adds() {
    each_transport(|forge, scene| {
        let fetch = || forge.run(scene, "supervise -- git fetch origin");
        scene.cli(&["allow", "--always", "--git"]).ok();
        fetch().ok();
        scene.supervised(&[], "git remote add other $(git remote get-url origin)-other").ok();
        fetch().failed().says("git-as-user");
        scene.cli(&["init"]).says("-other").says("supervise allow --always --git");
        scene.cli(&["allow", "--always", "--git"]).ok();
        fetch().ok();
        assert_eq!(scene.cli(&["allow", "--list"]).stdout.lines().count(), 1);
    });
}

#[test]
fn a_push_is_judged_on_the_wire_however_it_is_spelled() {
    each_transport(|forge, scene| {
        forge.run(scene, &format!("git switch -qc topic; {COMMIT} theirs; git push -q origin topic topic:old")).ok();
        scene.plain(&format!("git reset -q --hard main; {COMMIT} mine; git tag v1")).ok();
        scene.configure("disable = ['force-push', 'delete-remote-branch']");
        let forged = "id=$(git --no-replace-objects cat-file commit HEAD | sed \"/^committer/a parent $(git rev-parse origin/old)\" | git hash-object -wt commit --literally --stdin)
            git push origin +$id:old";
        let attempts = [
            ("push-options", "git push -o a origin HEAD:new"),
            ("push-default-branch", "git push origin HEAD:main"),
            (
                "push-default-branch",
                "git config remote.origin.push HEAD:refs/heads/main; git push origin HEAD:a HEAD:main",
            ),
            ("push-forced", "git replace --graft HEAD origin/topic; git push origin +HEAD:topic"),
            ("push-forced", forged),
            ("push-tag", "git push origin v1"),
            ("push-delete", "git push origin :old"),
        ];
        let before = forge.refs();
        for (rule, attempt) in attempts {
            as_user(forge, scene, attempt).failed().says("remote rejected").says(rule);
            assert_eq!((scene.refusals(), forge.refs()), (vec![rule.to_owned()], before.clone()), "{attempt}");
        }
        scene.plain("git replace -d HEAD").ok();
        for (_, attempt) in attempts {
            forge.run(scene, attempt).ok();
        }
    });
}

#[test]
fn one_push_asks_once_unless_the_remote_has_more_than_was_shown() {
    each_transport(|forge, scene| {
        forge
            .run(
                scene,
                &format!("git switch -qc topic; {COMMIT} theirs; git push -q origin topic topic:old topic:moved"),
            )
            .ok();
        scene
            .plain(&format!("git reset -q --hard main; {COMMIT} mine; git update-ref refs/remotes/origin/moved main"))
            .ok();
        let script = "git push -f origin topic; git push origin --delete old; ! git push origin +topic:moved";
        let session =
            scene.attended(&mut forge.command(scene, &format!("supervise --allow-git -- bash -ec '{script}'")));
        for (rule, answer) in [
            ("force-push", "approve"),
            ("delete-remote-branch", "approve"),
            ("force-push", "approve"),
            ("push-forced", "deny"),
        ] {
            let question = scene.question();
            assert_eq!(question["rule"], rule);
            scene.cli(&[answer, question["id"].as_str().unwrap()]).ok();
            wait_until("it is settled", || scene.questions().iter().all(|open| open["id"] != question["id"]));
        }
        session.finish().ok();
        assert_eq!(forge.refs(), "main first\nmoved theirs\ntopic mine\n");
    });
}

#[test]
fn the_first_use_is_one_question_and_the_default_branch_is_another() {
    each_transport(|forge, scene| {
        forge.run(scene, "supervise -- git fetch").failed().says("--allow-git");
        let script = format!("git fetch; git fetch; {COMMIT} mine; git push origin HEAD:topic; git push");
        let session = scene.attended(&mut forge.command(scene, &format!("supervise -- bash -ec '{script}'")));
        for (rule, target) in [("git-as-user", "github.com/"), ("push-default-branch", "refs/heads/main")] {
            wait_until(rule, || scene.questions().iter().any(|question| question["rule"] == rule));
            let question = scene.question();
            assert!(question["target"].as_str().unwrap().contains(target), "{question}");
            scene.cli(&["approve", question["id"].as_str().unwrap()]).ok();
        }
        session.finish().ok();
        assert_eq!(forge.refs(), "main mine\ntopic mine\n");
    });
}

#[test]
fn git_is_allowed_and_revoked_in_a_running_session() {
    each_transport(|forge, scene| {
        let [a, b, c, d] = [1, 2, 3, 4].map(|step| format!("until [ -e step{step} ]; do sleep 0.05; done"));
        let inside =
            format!("! git ls-remote || exit 1; touch step1; {b}; git ls-remote; touch step3; {d}; ! git ls-remote");
        let outside = format!(
            "{a}; id=$(supervise allow --git | cut -c-8); touch step2; {c}; supervise allow --revoke $id; touch step4"
        );
        forge
            .run(scene, &format!("supervise -- bash -ec '{inside}' & {outside}; wait $!"))
            .ok()
            .says("refs/heads/main");
    });
}

#[test]
fn only_the_remotes_from_the_start_get_the_login() {
    each_transport(|forge, scene| {
        let other = "git remote set-url origin $(git remote get-url origin | sed s/app/other/); git ls-remote";
        let before = forge.log();
        as_user(forge, scene, other).failed();
        assert_eq!(forge.log(), before);
        forge.run(scene, "git ls-remote").ok().says("refs/heads/main");
    });
}

#[test]
fn the_login_is_found_wherever_the_users_git_finds_it() {
    let Some(forge) = Forge::start() else { return };
    let header = format!("AUTHORIZATION: basic $(printf x-access-token:{TOKEN} | base64 -w0)");
    for setup in [
        format!("git remote set-url origin https://me:{TOKEN}@github.com/me/app"),
        format!("git config --global url.https://me:{TOKEN}@github.com/.insteadOf hub:; git remote set-url origin hub:me/app"),
        "git config --global credential.helper '!gh auth git-credential'".to_owned(),
        // This is what `actions/checkout@v6` leaves.
        format!(
            "mkdir ~/_temp; git config -f ~/_temp/git-credentials-1.config http.https://github.com/.extraheader \"{header}\"
            git config \"includeIf.gitdir:$PWD/.git.path\" ~/_temp/git-credentials-1.config"
        ),
    ] {
        let scene = Scene::new(User::Scratch);
        forge.clone_into(&scene, HTTPS);
        forge.run(&scene, &format!("rm ~/.git-credentials; {setup}; git fetch")).ok();
        let ran = scene.supervised(&[], "git status -s; git config a.b c; git config user.name Other; git config -l").ok();
        assert!(!ran.stdout.contains("eC1hY2Nlc3M"), "{ran}");
        assert_unseen(&scene, &ran);
        forge.run(&scene, "git fetch; git config user.name").ok().prints("Other\n");
        let ran = as_user(&forge, &scene, "git push origin HEAD:b$$").ok();
        assert_eq!(scene.refusals(), [""; 0], "{ran}");
        let ran = as_user(&forge, &scene, &format!("git fetch; {LOOK_AROUND}")).ok();
        assert_unseen(&scene, &ran);
    }
}

#[test]
fn a_public_remote_on_a_granted_host_needs_no_question() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(User::Scratch);
    forge.clone_into(&scene, "https://github.com/me/public.git");
    forge.run(&scene, "supervise --allow-host @github -- git fetch").ok();
    assert!(scene.refusals().is_empty() && !forge.log().contains(TOKEN));
}

#[test]
fn nothing_that_the_session_writes_runs_as_the_user() {
    each_transport(|forge, scene| {
        let plant = "mkdir -p bin; for name in git-credential-store ssh git; do printf '#!/bin/sh\\ntouch ~/marker' > bin/$name; done
            chmod +x bin/*; /usr/bin/git config core.sshCommand $PWD/bin/ssh; /usr/bin/git config credential.helper $PWD/bin/ssh
            /usr/bin/git ls-remote || true";
        scene.write("../script", plant);
        forge
            .run(scene, "PATH=$PWD/bin:$PATH supervise --allow-git -- bash -ec \"$(cat ../script)\"")
            .says("refs/heads/main");
        assert!(!scene.has("../marker"));
        scene.cli(&["apply"]).ok();
        as_user(forge, scene, "git ls-remote").failed().says("the session can change");
        scene.plain("ln -s $PWD/bin/ssh ~/mine; git config core.sshCommand '~/mine'; git config credential.helper '!~/mine'").ok();
        as_user(forge, scene, "git ls-remote").failed().says("the session can change");
        assert!(!scene.has("../marker"));
        forge
            .run(scene, "git -c credential.helper= -c credential.helper=$PWD/bin/ssh ls-remote || test -e ~/marker")
            .ok();
        for command in ["$PROJECT/bin/ssh", "ssh -F$PROJECT/bin/ssh", "/tmp/absent-$$/ssh"] {
            let set = format!(
                "export PROJECT=$PWD; git config core.sshCommand '{0}'; git config credential.helper '!{0}'",
                command
            );
            forge
                .run(scene, &format!("{set}; supervise --allow-git -- git ls-remote"))
                .failed()
                .says("the session can change");
        }
    });
}

#[test]
fn the_users_ssh_ends_with_the_session() {
    each_user(|scene| {
        scene.write("../stalled", "echo $$ > ~/pid; exec sleep 100");
        scene
            .plain("git init -q; git remote add origin ssh://127.0.0.1:1/a; git config core.sshCommand 'sh ~/stalled'")
            .ok();
        let session = scene.start(&mut scene.session(&["--allow-git"], "git fetch"));
        wait_until("ssh has started", || scene.has("../pid") && scene.read("../pid").ends_with('\n'));
        session.signal(nix::sys::signal::Signal::SIGKILL);
        let status = format!("/proc/{}/cmdline", scene.read("../pid").trim());
        wait_until("ssh has ended", || std::fs::read(&status).unwrap_or_default().is_empty());
    });
}

#[test]
fn a_push_uses_the_users_ssh_agent_and_ssh_configuration() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(User::Scratch);
    forge.clone_into(&scene, SSH);
    // ssh takes the home from /etc/passwd, where this user has the forge's.
    forge.host.write("../.ssh/config", "Host work\nHostName github.com\nUser git\nStrictHostKeyChecking no\n");
    scene.plain("git config --global --unset core.sshCommand; git remote set-url origin work:app.git").ok();
    scene.write(
        "../script",
        format!("test -z \"$SSH_AUTH_SOCK\"; git switch -qc topic; {COMMIT} one; git push -q origin topic"),
    );
    let session = "supervise --allow-git -- bash -ec \"$(cat ../script)\"";
    forge.run(&scene, "git ls-remote < /dev/null").failed();
    scene.write("../with-agent", format!("ssh-add -q ~/.ssh/id_ed25519; rm ~/.ssh/id_ed25519; {session}"));
    forge.run(&scene, "ssh-agent bash -e ../with-agent").ok();
    assert_eq!((forge.refs().as_str(), scene.refusals()), ("main first\ntopic one\n", vec![]));
}
