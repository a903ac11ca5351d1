//! `--stage`, and `supervise apply`.

mod expiry;
mod git;

use serde_json::Value;
use supervise_integration::*;

const PROJECT: &str = "git init -q; mkdir src; echo a > src/a; echo b > b; echo '{\"name\": \"x\"}' > package.json
    git add -A; git commit -qm first; echo $DUMMY_SECRET > .env";

fn staged(scene: &Scene, script: &str) -> Ran {
    scene.supervised(&["--stage"], script)
}

/// Each path with its rule, or else with its result.
fn apply(scene: &Scene, flags: &[&str], status: i32) -> Vec<String> {
    let lines = scene.cli(&[&["apply", "--json"], flags].concat()).exits(status).stdout;
    let show = |line: Value| format!("{} {}", line["path"], line.get("rule").unwrap_or(&line["result"]));
    lines.lines().map(|line| show(serde_json::from_str(line).unwrap()).replace('"', "")).collect()
}

fn copies(scene: &Scene) -> usize {
    scene.home.join(".local/state/supervise/stages").read_dir().unwrap().count()
}

/// Starts a staged session, and waits until `setup` has run in it.
fn running(scene: &Scene, setup: &str, then: &str) -> Running {
    let script = format!("{setup}; touch ready; {then}");
    let session = scene.start(&mut scene.session(&["--stage"], &script));
    wait_until("it is ready", || scene.plain("ls ~/.local/state/supervise/stages/*/copy/work/ready").status == 0);
    session
}

#[test]
fn changes_wait_in_the_copy_land_at_an_apply_and_can_be_undone() {
    let work = "echo more >> src/a; rm b; mkdir -p new/deep empty; echo c > new/deep/c; chmod 600 package.json";
    for user in users() {
        let [control, scene] = [(); 2].map(|()| Scene::new(user));
        control.plain(&format!("{PROJECT}; {work}; rm -rf .git")).ok();
        scene.plain(PROJECT).ok();
        let before = scene.tree();
        staged(&scene, work).ok().says("5 changes staged");
        scene.cli(&["diff"]).ok().says("+++ b/src/a").says("+more").says("-b");
        scene.cli(&["apply", "--dry-run"]).ok().says("would land new/deep/c (created)");
        scene.cli(&["undo"]).ok().says("--discard");
        assert_eq!(scene.tree(), before);

        scene.cli(&["apply"]).ok().says("5 changes landed");
        let mut after = scene.tree();
        after.retain(|path, _| !path.as_encoded_bytes().starts_with(b".git"));
        assert_eq!((after, copies(&scene)), (control.tree(), 0));
        assert_eq!(scene.events().iter().filter(|event| event["action"] == "land").count(), 5);
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);
    }
}

#[test]
fn the_copy_has_no_secret_no_link_to_one_and_no_special_file() {
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        let links = "mkdir ~/.ssh; echo $DUMMY_SECRET > ~/.ssh/id_rsa; ln ~/.ssh/id_rsa key; ln -s ~/.ssh/id_rsa far
            ln .env src/hard; ln -s ../.env src/soft; ln -s src/soft twice; ln -s $PWD/b harmless; mkfifo pipe";
        scene.plain(links).ok();
        assert_eq!(scene.plain("cat key far src/hard src/soft twice").ok().stdout.matches(SECRET).count(), 5);
        let ran = staged(
            scene,
            "find . -mindepth 1 -name .git -prune -o -path './*' -print | sort | xargs; echo changed > harmless; cat b",
        )
        .ok();
        ran.prints("./b ./harmless ./package.json ./src ./src/a\nchanged\n").says("without .env");
        scene.plain("grep -r $DUMMY_SECRET ~/.local/state").exits(1);
        assert_eq!(scene.read("b"), "b\n");
    });
}

#[test]
fn the_real_workspace_and_other_copies_are_out_of_reach() {
    let attempts =
        ["echo x > ~/work/b", "touch ~/work/new", "chmod 600 ~/work/b", "rm ~/work/b", "cat ~/work/.git/HEAD"];
    for attempt in attempts.into_iter().chain(["ln ~/work/b twin", "ln -s ~/work/b link; echo x > link"]) {
        guard_with(&["--stage"], "staged", PROJECT, attempt);
    }
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        staged(scene, "echo x > ../../base.json").failed().says("self-protection");
        let first = staged(scene, "touch new; pwd").ok().stdout;
        scene.plain(&format!("cd {}; true >> ../../base.json; touch planted; rm planted", first.trim())).ok();
        scene.plain("echo b > ~/work/b; cat ~/work/.env").ok().says(SECRET);
        scene.supervised(&[], &format!("touch {}/planted", first.trim())).failed().says("self-protection");
        // The first copy moves aside, to a name that the next session does not know beforehand.
        staged(scene, "touch second").ok();
        let aside = scene.plain("dirname ~/.local/state/supervise/stages/*/copy/work/new").ok().stdout;
        staged(scene, &format!("touch {}/planted", aside.trim())).failed().says("self-protection");
        scene.supervised(&["--stage", "--write", "."], "echo x > ~/work/b").failed();
        scene.supervised(&["--stage", "--reads", "kernel", "--read", ".."], "cat ~/work/.env").failed();
        scene.supervised(&[], "supervise apply").exits(125);
        assert_eq!(scene.read("b"), "b\n");
    });
}

#[test]
fn what_runs_later_or_holds_a_secret_is_held_back_until_it_is_named() {
    let work = r#"mkdir -p .husky .github/workflows; echo x | tee .husky/pre-commit .github/workflows/x.yml CLAUDE.md
        echo '{"name": "x", "scripts": {"postinstall": "x"}}' > package.json; echo '{}' > .mcp.json
        ln -s /etc/passwd link; echo x > tool; chmod +x tool; echo ghp_$(printf a1%.0s $(seq 18)) > notes
        echo honest > b; echo mine > .env; mkfifo pipe; git init -q --template= sub"#;
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        let before = scene.tree();
        staged(scene, work).ok();
        let expected = [
            "b landed",
            ".env left-out",
            ".github/workflows/x.yml ci-workflows",
            ".husky/pre-commit git-hooks",
            ".mcp.json agent-settings",
            "CLAUDE.md agent-settings",
            "link symlinks",
            "notes secret-content",
            "package.json install-scripts",
            "pipe special-files",
            "sub/.git git-folder",
            "tool new-executables",
        ];
        assert_eq!(apply(scene, &[], 1), expected);
        let after = scene.tree();
        assert_eq!(after.keys().filter(|path| before.get(*path) != after.get(*path)).collect::<Vec<_>>(), ["b"]);

        let released = apply(scene, &["--allow", "tool", "--allow", ".env", "--allow", "sub/.git"], 1);
        assert_eq!(released[..3], ["tool landed", ".env left-out", ".github/workflows/x.yml ci-workflows"]);
        scene.plain("test -x tool; test $(cat .env) = $DUMMY_SECRET").ok();
        scene.cli(&["apply", "--allow", "src/a"]).exits(125).says("no change at src/a");
        scene.cli(&["apply", "--discard"]).ok();
        scene.cli(&["apply"]).exits(125);
        assert_eq!(copies(scene), 0);
    });
}

#[test]
fn a_profile_can_hold_back_more_names_and_keys() {
    let holds = "[[stage.hold]]\nid = 'deploys'\nreason = 'the release job runs it'\nnames = ['deploy/*.sh']
        [[stage.hold.manifest]]\nname = 'app.json'\nformat = 'json'\nkeys = ['hooks.*']";
    let work = r#"mkdir -p a/deploy; echo x | tee a/deploy/run.sh a/deploy/notes setup.py
        echo '{"hooks": {"start": "x"}}' > app.json; echo '{"title": "x"}' > a/app.json"#;
    each_user(|scene| {
        scene.configure(holds);
        staged(scene, work).ok();
        let landed = ["a/app.json landed", "a/deploy/notes landed"];
        let held = ["a/deploy/run.sh deploys", "app.json deploys", "setup.py install-scripts"];
        assert_eq!(apply(scene, &[], 1), [&landed[..], &held].concat());
        assert_eq!(apply(scene, &["--allow", "."], 0).len(), 3);

        for (right, wrong, remedy) in [
            ("deploy/*.sh", "/deploy", "config.toml:4: write a name that counts in any directory"),
            ("deploy/*.sh", "deploy/[", "config.toml:4: unclosed"),
            ("app.json", "*.json", "config.toml:6: write the file's name alone"),
            ("'hooks.*'", "", "add `keys` or `scripts`"),
        ] {
            scene.configure(holds.replace(right, wrong));
            staged(scene, "true").exits(125).says(remedy);
        }
    });
}

#[test]
fn a_file_that_the_user_changed_meanwhile_is_a_conflict() {
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        staged(scene, "echo agent | tee b new same other; rm src/a").ok();
        scene.plain("echo user | tee b new src/a; echo agent > same").ok();
        assert_eq!(apply(scene, &[], 1), ["other landed", "b conflict", "new conflict", "src/a conflict"]);
        assert_eq!(["b", "new", "src/a"].map(|path| scene.read(path)), ["user\n"; 3]);
    });
}

#[test]
fn the_writer_of_another_users_file_is_found_with_no_lease() {
    if !privileged("to give a file away") {
        return;
    }
    let scene = Scene::new(users()[0]);
    scene.plain(PROJECT).ok();
    scene.plain("chmod 666 b").ok();
    std::os::unix::fs::chown(scene.work.join("b"), Some(0), Some(0)).unwrap();
    staged(&scene, "echo agent > b").ok();
    scene.plain("exec 3>> b; supervise apply 3>&-; exit $?").exits(1).says("open for writing");
    assert_eq!(apply(&scene, &[], 0), ["b landed"]);
}

#[test]
fn a_file_that_the_user_has_open_for_writing_is_a_conflict() {
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        staged(scene, "echo agent > b").ok();
        scene.plain("exec 3>> b; supervise apply").exits(1).says("open for writing");
        assert_eq!(apply(scene, &[], 0), ["b landed"]);
    });
}

#[test]
fn a_patch_never_takes_the_users_later_lines_out() {
    each_user(|scene| {
        scene.plain("git init -q; seq 30 > tracked; git add -A; git commit -qm a; seq 30 > untracked").ok();
        staged(scene, "sed -i 1s/.*/agent/ tracked untracked").ok();
        scene.plain("echo user | tee -a tracked untracked").ok();
        scene.write("../patch", scene.cli(&["diff", "--patch"]).exits(1).says("untracked is left out").stdout);
        scene.plain("git apply ../patch; grep -h [a-z] tracked untracked").ok().prints("agent\nuser\nuser\n");
    });
}

#[test]
fn a_file_stays_if_it_does_not_arrive_where_it_was_moved() {
    each_user(|scene| {
        scene.plain(&format!("{PROJECT}; touch Cargo.toml")).ok();
        staged(scene, "mv b taken; mkdir node_modules; mv src/a node_modules").ok();
        scene.write("taken", "by the user");
        let expected = ["node_modules rebuildable", "src/a rebuildable", "b conflict", "taken conflict"];
        assert_eq!(apply(scene, &[], 1), expected);
        assert!(scene.has("b") && scene.has("src/a"));
    });
}

#[test]
fn a_tracked_fixture_is_copied_and_a_given_key_does_not_land() {
    each_user(|scene| {
        scene.plain(&format!("echo fixture > .env.test; {PROJECT}")).ok();
        scene
            .supervised(&["--stage", "--env", "DUMMY_SECRET"], "cat .env.test; echo $DUMMY_SECRET > notes")
            .ok()
            .prints("fixture\n");
        assert_eq!(apply(scene, &[], 1), ["notes secret-content"]);
    });
}

#[test]
fn no_link_is_followed_on_either_side() {
    each_user(|scene| {
        scene.plain(&format!("{PROJECT}; mkdir ~/outside lib; echo a | tee ~/outside/a lib/a; git add lib")).ok();
        staged(scene, "echo agent | tee src/a src/new; rm lib/a; rmdir lib; ln -s ~/outside lib").ok();
        scene.plain("rm -r src; ln -s ~/outside src").ok();
        assert_eq!(apply(scene, &[], 1), ["lib symlinks", "lib/a symlinks", "src/a conflict", "src/new conflict"]);
        scene.plain("ls ~/outside; cat ~/outside/a lib/a").ok().prints("a\na\na\n");
    });
}

#[test]
fn what_lands_is_what_was_judged_while_the_copy_keeps_changing() {
    let flip = r#"exec python3 -c 'import os, time
file = os.open("b", os.O_WRONLY)
for turn in range(1 << 60):
    os.pwrite(file, b"ghp_" + b"a1" * 18 if turn % 2 else b"%40d" % turn, 0); time.sleep(0.2 if time.time() % 2 < 1 else 0.0005)'"#;
    let scene = Scene::new(users()[0]);
    scene.plain(PROJECT).ok();
    let _session = running(&scene, "true", flip);
    let (mut seen, mut rounds) = (std::collections::BTreeSet::new(), 0);
    wait_until("each outcome has come", || {
        let said = scene.cli(&["apply"]).stdout;
        assert!(!scene.read("b").contains("ghp_"), "{said}");
        seen.extend(
            ["landed    b", "secret-content", "still being changed"].into_iter().filter(|it| said.contains(it)),
        );
        rounds += 1;
        seen.len() == 3 && rounds > 30
    });
    scene.cli(&["apply", "--allow", "b"]).exits(125).says("still running");
}

#[test]
fn deleting_much_that_git_could_not_restore_is_held_back() {
    each_user(|scene| {
        scene.plain(&format!("{PROJECT}; mkdir drafts; for n in $(seq 200); do echo $n > drafts/$n; done")).ok();
        staged(scene, "find drafts -delete").ok();
        scene.cli(&["apply"]).exits(1).says("mass-deletion").says("nothing landed");
        scene.cli(&["apply", "--allow", "drafts"]).ok();
        assert!(!scene.has("drafts"));
    });
}

#[test]
fn the_quota_holds_for_the_workspace_and_for_what_a_session_adds() {
    each_user(|scene| {
        let configure = |more: &str| {
            scene.configure(format!("[stage]\nmax_size = '1 MiB'\n{more}"));
        };
        configure("");
        scene.plain("mkdir data; truncate -s 2M data/large").ok();
        staged(scene, "true").exits(125).says("larger than `stage.max_size`");
        assert_eq!(copies(scene), 0);
        configure("skip = ['data/']");
        staged(scene, "test ! -e data").ok();
        staged(scene, "truncate -s 2M grown; sleep 600").exits(125).says("the session was ended");
        scene.cli(&["apply"]).exits(125).says("stage.max_size");
        assert!(!scene.has("grown") && scene.has("data/large"));
        configure("skip = ['../data']");
        staged(scene, "true").exits(125).says("stage.skip");
    });
}
