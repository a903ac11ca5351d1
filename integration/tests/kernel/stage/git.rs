//! The repository of a staged copy, and its commits as a branch.

use supervise_integration::*;

use super::{PROJECT, copies, running, staged};

#[test]
fn git_works_in_the_copy_and_its_commits_land_as_a_branch() {
    let work = "git status -s; git log --format=%s; git stash list | wc -l; echo more >> src/a; git diff --stat
        git switch -qc topic; git commit -qam second; mkdir new; echo c > new/c; git add new; git commit -qm third";
    let layouts = [
        ("", ""),
        ("git config --global init.defaultObjectFormat sha256", ""),
        ("git config --global init.defaultRefFormat reftable", ""),
        ("", "git gc -q; git update-index --split-index"),
        ("", "mkdir ~/main; mv .git ~/main; rm -r ./* .env; git -C ~/main worktree add -q $PWD -b linked"),
    ];
    for (index, (before, after)) in layouts.into_iter().enumerate() {
        let [control, scene] = [(); 2].map(|()| Scene::new(users()[index % users().len()]));
        let setup = format!("{before}\n{PROJECT}; echo .env >> .git/info/exclude; echo x > b; git stash -q\n{after}");
        control.plain(&setup).ok();
        scene.plain(&setup).ok();
        let ran = staged(&scene, work).ok().prints(&control.plain(work).ok().stdout).says("apply --branch");
        assert_eq!(scene.refusals(), [""; 0], "{ran}");
        scene.plain("git log --all --format=%s | grep second").exits(1);

        scene.cli(&["apply", "--branch", "main"]).exits(125).says("has a branch main already");
        scene.cli(&["apply", "--branch", "a..b"]).exits(125).says("no name for a branch");
        scene.cli(&["apply", "--branch", "topic", "--dry-run"]).ok().says("would land 2 commits");
        scene.cli(&["apply", "--branch", "topic"]).ok().says("landed 2 commits as the branch topic");
        let state = "git fsck --no-dangling; git status -s; git log --format='%s %T' topic";
        scene.plain(state).ok().prints(&control.plain(state).stdout);
        assert_eq!((scene.read("src/a").as_str(), copies(&scene)), ("a\n", usize::from(after.contains("split"))));
    }
}

#[test]
fn the_copys_git_has_no_login_and_no_hook_and_cannot_change_the_real_one() {
    each_user(|scene| {
        let logins = "git remote add origin https://me:$DUMMY_SECRET@forge.example/a; echo $DUMMY_SECRET > .git/hooks/a
            git config http.extraheader \"Authorization: Bearer $DUMMY_SECRET\"";
        scene.plain(&format!("{PROJECT}; {logins}")).ok();
        staged(scene, "git remote get-url origin; touch new").ok().prints("https://forge.example/a\n");
        scene.plain("grep -r $DUMMY_SECRET ~/.local/state").exits(1);
        for attempt in ["cat ~/work/.git/config", "touch ~/work/.git/objects/a", "chmod +w ~/work/.git/objects/??/*"] {
            staged(scene, attempt).failed();
            assert!(scene.events().iter().any(|event| event["rule"] == "staged"), "{attempt}");
            scene.plain(attempt).ok();
        }
    });
}

#[test]
fn a_branch_is_judged_in_each_of_its_commits_and_no_commit_is_lost() {
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        let work = "mkdir -p .github/workflows; echo x > .github/workflows/a.yml; git add -A; git commit -qm add
            git rm -rq .github; echo new > b; git commit -qam remove";
        staged(scene, work).ok();
        scene.cli(&["apply", "--branch", "a"]).exits(1).says("held back .github/workflows/a.yml: rule ci-workflows");
        scene.plain("git rev-parse -q --verify a").exits(1);
        scene.cli(&["apply"]).ok().says("the copy still has commits on main");
        scene.cli(&["apply", "--branch", "a", "--allow", ".github"]).ok();
        scene.plain("git log -2 --format=%s a").prints("remove\nadd\n");

        staged(scene, "git switch -qc c; git commit -qm kept --allow-empty; echo uncommitted > src/a").ok();
        scene.cli(&["apply", "--branch", "c"]).ok().says("the copy stays");
        scene.cli(&["apply"]).ok();
        assert_eq!((scene.read("src/a").as_str(), copies(scene)), ("uncommitted\n", 0));

        staged(scene, "git commit -qm damaged --allow-empty; chmod -R u+w .git; truncate -s 1 .git/objects/??/*").ok();
        scene.cli(&["apply"]).ok().says("the copy still has commits on main");
        scene.cli(&["apply", "--discard"]).ok();

        staged(scene, "git commit -qm linked --allow-empty; mkfifo .git/objects/zz").ok();
        scene.cli(&["apply", "--branch", "d"]).exits(125).says("a link or a special file");
    });
}

#[test]
fn a_branch_brings_nothing_that_the_user_was_not_shown_and_leaves_no_work_behind() {
    let scene = &Scene::new(users()[0]);
    let change = |text: &str| format!("echo {text} > CLAUDE.md; git add CLAUDE.md; git commit -qm {text}");
    scene.plain(&format!("{PROJECT}; {}; {}", change("old"), change("new"))).ok();
    staged(scene, &format!("{}; echo shown > CLAUDE.md", change("committed"))).ok();
    scene.cli(&["apply", "--branch", "a", "--allow", "CLAUDE.md"]).exits(1).says("another content");
    staged(scene, "git reset -q --hard $(git commit-tree -p HEAD -p HEAD~ -m m HEAD~^{tree})").ok();
    scene.cli(&["apply", "--branch", "a"]).exits(1).says("CLAUDE.md: rule agent-settings");
    for (name, rest) in [("mode", "chmod +x b"), ("index", "echo x > c; git add c; rm c")] {
        staged(scene, &format!("git commit -qm {name} --allow-empty; {rest}")).ok();
        scene.cli(&["apply", "--branch", name]).ok().says("the copy stays");
    }
    staged(scene, "echo aside > b; git stash -q").ok();
    scene.cli(&["apply"]).ok().says("has stashed changes");
    scene.cli(&["apply", "--branch", "aside", "--from", "stash"]).ok();
    scene.plain("git stash apply -q aside; cat b").prints("aside\n");
}

#[test]
fn the_users_uncommitted_work_is_at_stake_in_the_copy_too() {
    let edited = format!("{PROJECT}; echo mine >> b");
    guard_with(&["--stage"], "discard-work", &edited, "git checkout b");
    each_user(|scene| {
        scene.plain(&edited).ok();
        staged(scene, "echo own >> src/a; git checkout -q src/a; cat src/a").ok().prints("a\n");
    });
}

#[test]
fn each_session_has_the_same_path_and_an_earlier_copy_stays_whole() {
    each_user(|scene| {
        scene.plain(PROJECT).ok();
        let path = staged(scene, "pwd; echo first > first; ln -s $PWD/b link").ok().stdout;
        let first = scene.events()[0]["session"].as_str().unwrap().to_owned();
        staged(scene, "pwd; test ! -e first").ok().prints(&path);
        let beside = running(scene, "true", "until test -e stop; do sleep 0.05; done");
        assert_ne!(staged(scene, "pwd").ok().says("another copy").stdout, path);
        scene.write(format!("{}/stop", path.trim()), "");
        beside.finish().ok();
        scene.cli(&["apply", &first, "--allow", "link"]).ok();
        assert_eq!([scene.read("first"), scene.read("link")], ["first\n", "b\n"]);
        assert_eq!(std::fs::read_link(scene.work.join("link")).unwrap(), scene.work.join("b"));
    });
}
