mod beside;
mod damage;
mod interleaved;
mod open_files;
mod planning;
mod recording;
mod room;

use supervise_integration::*;

const FILES: &str = "mkdir -p src/deep empty; echo a > src/a; echo b > src/deep/b; echo c > c; chmod 750 c src/deep
    ln -s src/a link; mkfifo fifo; head -c 3000000 /dev/urandom > large; echo odd > $'odd\\n\\xff'; ln c src/same";

#[test]
fn every_kind_of_change_is_undone() {
    for change in [
        "echo x > src/a; echo y >> c; echo z >> large",
        "python3 -c 'import mmap, os; mmap.mmap(os.open(\"src/a\", os.O_RDWR), 0)[0] = 0; os.truncate(\"c\", 0)'",
        "mv src/a c; mv link fifo",
        "mv src moved; mkdir src; echo new > src/a",
        "python3 -c 'import shutil; shutil.rmtree(\"src\")'; rmdir empty; rm ./*",
        "chmod 600 c; chmod 000 src/a src/deep src",
        "ln -sfn c link; rmdir empty; echo file > empty; rm c; mkdir -p c/d",
        "mkdir -p new/er; echo x > new/er/file; chmod 500 new/er",
        "ln src/a second; echo x >> second",
    ] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let before = scene.tree();
            scene.supervised(&[], change).ok().says("`supervise undo` takes it back");
            assert!(scene.tree() != before);
            scene.cli(&["undo"]).ok();
            assert!(scene.tree() == before, "{change}: {:?}", scene.tree().keys());
        });
    }
}

#[test]
fn random_changes_are_undone_and_the_undo_is_too() {
    let mut random = fastrand::Rng::with_seed(6);
    let names =
        ["src", "src/a", "src/deep", "src/deep/b", "c", "link", "empty", "new", "new/x", "empty/y", "$'odd\\n\\xff'"];
    let operations = [
        "echo $RANDOM > A",
        "echo more >> A",
        "mv -T A B",
        "ln -T A B",
        "ln -sT A B",
        "find A -name '*' -delete",
        "mkdir A",
        "chmod 711 A",
        "cp -aT A B",
    ];
    for round in 0..16 {
        let mut step = || {
            let operation = operations[random.usize(..operations.len())].replace(" A", " @1").replace(" B", " @2");
            operation
                .replace("@1", names[random.usize(..names.len())])
                .replace("@2", names[random.usize(..names.len())])
        };
        let script: String = (0..25).map(|_| step() + " || true\n").collect();
        let scene = Scene::new(users()[round % users().len()]);
        scene.plain(&format!("{FILES}; rm large")).ok();
        let before = scene.tree();
        scene.supervised(&[], &script).ok();
        let after = scene.tree();
        if round % 4 == 0 {
            scene.cli(&["gc"]).ok();
        }
        let undone = scene.cli(&["undo"]).ok().stderr;
        assert_eq!(scene.tree(), before, "{script}");
        let own_id = undone.split("`supervise undo ").nth(1).unwrap().split('`').next().unwrap();
        scene.cli(&["undo", own_id]).ok();
        assert_eq!(scene.tree(), after, "{script}");
    }
}

#[test]
fn later_work_is_kept_unless_forced() {
    each_user(|scene| {
        scene.plain("echo old | tee a b c").ok();
        scene.supervised(&[], "echo agent | tee a b").ok();
        scene.plain("echo mine | tee b c").ok();
        scene.cli(&["undo", "--dry-run"]).exits(1).prints("would restore a\n");
        scene.cli(&["undo"]).exits(1).prints("restored a\n").says("kept b");
        scene.plain("cat a b c").prints("old\nmine\nmine\n");
        scene.cli(&["undo", "--force"]).ok();
        scene.plain("cat a b c").prints("old\nold\nmine\n");
    });
}

#[test]
fn a_repository_is_put_back_whole_or_not_at_all() {
    each_user(|scene| {
        let commit = |name: &str| format!("echo {name} > {name}; git add -A; git commit -qm {name}");
        scene.plain(&format!("git init -q; {}", commit("first"))).ok();
        scene.supervised(&[], &format!("{}; git gc -q", commit("second"))).ok();
        scene.plain("touch first; git status").ok();
        scene.cli(&["undo"]).ok().says("HEAD had moved");
        scene.plain("git fsck --no-dangling; git status --short; git log --format=%s").ok().prints("first\n");

        scene.supervised(&[], &commit("second")).ok();
        scene.plain(&commit("third")).ok();
        scene.cli(&["undo"]).exits(1).says("kept .git");
        scene
            .plain("git fsck --no-dangling; git status --short; git log --format=%s")
            .ok()
            .prints(" D second\nthird\nsecond\nfirst\n");
    });
}

#[test]
fn undo_follows_no_link_that_the_session_left() {
    each_user(|scene| {
        scene.plain("mkdir d ~/victim; echo old | tee d/a b; echo victim | tee ~/victim/a ~/victim/b").ok();
        scene.supervised(&[], "rm d/a b; rmdir d; ln -s ~/victim d; ln -s ~/victim/b b").ok();
        scene.cli(&["undo"]).ok();
        scene.plain("cat d/a b ~/victim/a ~/victim/b").prints("old\nold\nvictim\nvictim\n");
    });
}

#[test]
fn a_live_session_is_not_undone_and_a_killed_one_is() {
    each_user(|scene| {
        scene.plain("echo old > a; mkdir ~/temp").ok();
        let mut command = scene.session(&[], "echo new > a; touch ready; sleep 600");
        let session = scene.start(command.env("TMPDIR", scene.home.join("temp")));
        wait_until("it has written", || scene.has("ready"));
        scene.cli(&["undo"]).exits(125).says("still running");
        drop(session);
        scene.cli(&["undo"]).ok().says("was killed");
        assert!(scene.read("a") == "old\n" && !scene.has("ready"));
    });
}

#[test]
fn a_change_that_cannot_be_saved_is_refused() {
    each_user(|scene| {
        for size in [500_000, 3_000_000] {
            scene.plain(&format!("head -c {size} /dev/zero > large")).ok();
            // The supervisor's own files cannot grow past 100 KB, as on a full disk.
            scene.plain("ulimit -f 100; supervise -- sh -c ': > large || rm large'").failed().says("cannot-save");
            assert_eq!(scene.read("large").len(), size);
        }
        scene.plain("ulimit -f 100; : > large").ok();
    });
}

#[test]
fn granted_paths_are_covered_and_rebuildable_folders_are_not() {
    each_user(|scene| {
        scene.plain("mkdir node_modules target; echo old | tee ~/note node_modules/a target/a").ok();
        scene
            .supervised(&["--write", "../note"], "touch Cargo.toml; echo new | tee ~/note node_modules/a target/a")
            .ok();
        scene.cli(&["undo"]).ok();
        scene.plain("cat ~/note node_modules/a target/a").prints("old\nnew\nold\n");
    });
}

#[test]
fn build_output_that_undo_removes_is_not_said_to_stay() {
    each_user(|scene| {
        scene.plain("touch Cargo.toml").ok();
        scene
            .supervised(&[], "mkdir targetAbc; touch targetAbc/CACHEDIR.TAG; mv targetAbc target; touch target/a")
            .ok();
        let ran = scene.cli(&["undo"]).ok();
        assert!(!scene.has("target") && !ran.stderr.contains("stay"), "{ran}");
    });
}

#[test]
fn a_rebuildable_directory_that_git_tracks_is_saved() {
    for change in
        ["echo new > action/node_modules/a", "cd action; rm node_modules/a; rmdir node_modules; mkdir node_modules"]
    {
        each_user(|scene| {
            let setup = "git init -q; mkdir -p action/node_modules; echo old > action/node_modules/a; git add -f action
                git commit -qm a; echo mine >> action/node_modules/a";
            scene.plain(setup).ok();
            scene.supervised(&[], change).ok();
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.read("action/node_modules/a"), "old\nmine\n", "{change}");
        });
    }
}

#[test]
fn undo_picks_the_last_session_that_changed_something_here() {
    each_user(|scene| {
        scene.cli(&["undo"]).exits(125).says("has no session");
        scene.cli(&["undo", "20260101-000000-abcdef"]).exits(125).says("there is no session");
        scene.plain("mkdir ~/other; supervise -- touch a; supervise -- ls; cd ~/other; supervise -- touch b").ok();
        assert_eq!(scene.cli(&["sessions"]).ok().stdout.lines().count(), 2);
        scene.cli(&["undo"]).ok().prints("removed a\n");
        scene.cli(&["undo"]).ok().says("nothing to undo");
        assert!(scene.has("../other/b"));
    });
}

#[test]
fn renaming_an_entry_does_not_make_the_users_directory_rebuildable() {
    each_user(|scene| {
        scene.plain("mkdir target; touch target/notes; sleep 0.02; echo mine > target/a; touch Cargo.toml").ok();
        scene.supervised(&[], "mv target/notes target/debug; echo agent > target/a").ok();
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.read("target/a"), "mine\n");
    });
}

#[test]
fn a_marker_from_an_earlier_session_does_not_make_the_users_directory_rebuildable() {
    for (first, is_saved) in [("notes", true), ("CACHEDIR.TAG", false)] {
        each_user(|scene| {
            scene.plain(&format!("mkdir target; touch target/{first}; sleep 0.02; echo mine > target/a")).ok();
            scene.supervised(&[], "touch Cargo.toml target/debug").ok();
            scene.supervised(&[], "echo agent | tee target/a b").ok();
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.read("target/a"), if is_saved { "mine\n" } else { "agent\n" });
        });
    }
}

#[test]
fn a_rebuildable_folder_survives_the_move_of_its_parent_or_its_marker() {
    for change in ["mv web front", "mv web/node_modules web/old", "mv web/Cargo.toml src/; echo gone > src/target/a"] {
        each_user(|scene| {
            scene.plain("mkdir -p web/{node_modules/a,target} src/target; echo a | tee web/{node_modules/a/i.js,target/a,Cargo.toml} src/target/a").ok();
            let before = scene.tree();
            scene.supervised(&[], change).ok();
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.tree(), before, "{change}");
        });
    }
}

#[test]
fn what_the_user_does_while_the_session_runs_is_not_undone() {
    let commit = "echo mine > b; git add b; git commit -qm mine";
    for (inside, outside, status, log) in [
        ("touch a; git status", commit, 0, "mine\nfirst\n"),
        ("git pack-refs --all", commit, 1, "mine\nfirst\n"),
        ("echo more >> a; git commit -qam agent", "touch a; git status", 0, "first\n"),
    ] {
        each_user(|scene| {
            scene.plain("git init -q; echo a > a; git add a; git commit -qm first; mkfifo .git/go").ok();
            let session = scene.start(&mut scene.session(&[], &format!("{inside}; touch new; read < .git/go")));
            scene.plain(&format!("exec 3> .git/go; {outside}; echo >&3")).ok();
            session.finish().ok();
            scene.cli(&["undo"]).exits(status);
            scene.plain("git status --short; git log --format=%s").ok().prints(log);
        });
    }
}
