//! What the recorder makes of writes that overlap, whether they are the session's own or someone else's.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use supervise_integration::actor::Actor;
use supervise_integration::*;

use super::beside::wait_for_closes;

#[test]
fn a_file_that_is_moved_to_a_rebuildable_path_stays_covered() {
    let install = "mkdir node_modules; echo x > node_modules/p";
    for change in [
        "mv p node_modules/p; rm -r node_modules",
        "rm -r node_modules; mv spare node_modules; echo agent > node_modules/p",
    ] {
        let scene = Scene::new(users()[0]);
        scene.plain("mkdir spare; echo precious | tee p spare/p").ok();
        scene.supervised(&[], &format!("{install}; {change}")).ok();
        scene.cli(&["undo"]).ok();
        scene.plain("cat p spare/p").ok().prints("precious\nprecious\n");
    }
}

#[test]
fn releasing_a_copy_spares_an_equal_one_of_another_file() {
    let scene = Scene::new(users()[0]);
    scene.plain("echo same | tee a b; mkdir many").ok();
    let mut agent = Actor::start(&scene);
    // That is more contents than the recorder remembers.
    agent.does("exec 3>> a; for n in {1..7300}; do echo $n > many/$n; done; sleep 0.5; rm b; exec 3>&-");
    agent.end();
    scene.cli(&["undo", "b"]).ok();
    assert_eq!(scene.read("b"), "same\n");
}

#[test]
fn the_sessions_own_parallel_writers_are_nobody_else() {
    let scene = Scene::new(users()[0]);
    scene.plain("echo old | tee a b c").ok();
    let before = scene.tree();
    for _ in 0..30 {
        scene.supervised(&[], "seq 40 | xargs -P8 -I{} sh -c 'echo {} >> a; echo {} > b; echo {} >> c'").ok();
        scene.cli(&["undo"]).ok();
        assert!(scene.tree() == before);
    }
}

#[test]
fn a_large_file_is_not_removed_with_bytes_that_its_copy_lacks() {
    for removal in ["rm log", "echo new > draft; mv draft log"] {
        let scene = Scene::new(users()[0]);
        scene.plain("head -c 100000000 /dev/zero > log").ok();
        let append = "exec 3>> log; touch ../began; until test -e ../stop; do echo mine >&3; done";
        let writer = scene.start(scene.command("bash").args(["-c", append]));
        wait_until("the writer has begun", || scene.has("../began"));
        let ran = scene.supervised(&[], removal);
        scene.write("../stop", "");
        writer.finish().ok();
        ran.failed().says("cannot-save").says("keeps changing");
        scene.plain("tail -c 5 log").prints("mine\n");
        scene.plain("find ~/.local/state -name 'large-*'").ok().prints("");
    }
}

#[test]
fn a_large_file_that_changed_during_its_copy_is_copied_again() {
    let scene = Scene::new(users()[0]);
    scene.plain("head -c 300000000 /dev/zero > log").ok();
    let append = "exec 3>> log; until compgen -G ~/'.local/state/*/sessions/*/snapshots/large-*'; do :; done
        echo mine >&3; test -e log";
    let writer = scene.start(scene.command("bash").args(["-c", append]));
    scene.supervised(&[], "rm log").ok();
    writer.finish().ok();
    scene.cli(&["undo"]).ok();
    scene.plain("tail -c 5 log").prints("mine\n");
}

#[test]
fn a_shared_file_that_the_session_deleted_comes_back() {
    for setup in ["true", "echo old > f"] {
        let scene = Scene::new(users()[0]);
        scene.plain(setup).ok();
        let mut agent = Actor::start(&scene);
        agent.does("exec 3>> f; echo agent >&3");
        scene.plain("echo mine >> f").ok();
        agent.does("rm f");
        agent.end();
        scene.cli(&["undo"]).exits(1).says("as someone else last left it");
        assert!(scene.read("f").ends_with("agent\nmine\n"));
    }
}

#[test]
fn a_mode_that_the_user_sets_while_the_session_writes_stays() {
    for after in ["true", "echo agent >&3", "chmod u+x f", "sh -c 'echo agent >> f'", "echo agent >&3; rm f"] {
        each_user(|scene| {
            scene.plain("echo old > f; chmod 644 f").ok();
            let mut agent = Actor::start(scene);
            agent.does("touch other; exec 3>> f");
            scene.plain("chmod 600 f").ok();
            agent.does(after);
            agent.end();
            scene.cli(&["undo"]).ok();
            scene.plain("stat -c %a f; cat f").prints("600\nold\n");
        });
    }
}

#[test]
fn a_mode_that_the_session_sets_while_it_writes_goes() {
    each_user(|scene| {
        scene.plain("echo old | tee f g; chmod 644 f; chmod 4755 g").ok();
        let before = scene.tree();
        scene.supervised(&[], "exec 3>> f; chmod 700 f; echo agent >> g").ok();
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);
    });
}

#[test]
fn reading_a_database_that_the_user_has_open_is_no_change() {
    each_user(|scene| {
        let mut command = scene.command("sqlite3");
        let mut database = command.arg("d.db").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut orders = database.stdin.take().unwrap();
        let mut answers = BufReader::new(database.stdout.take().unwrap()).lines();
        let mut run = |statements: &str| {
            writeln!(orders, "{statements}; select 'done';").unwrap();
            assert!(answers.any(|line| line.unwrap() == "done"));
        };
        run("pragma journal_mode=wal; create table t(v); insert into t values(1)");
        let mut agent = Actor::start(scene);
        for _ in 0..5 {
            agent.does("sqlite3 d.db 'select count(*) from t'");
            run("insert into t values(2)");
            wait_for_closes(scene);
        }
        agent.end();
        scene.cli(&["undo"]).exits(125).says("no session that changed a file");

        scene.supervised(&[], "sqlite3 d.db 'insert into t values(3)'").ok();
        scene.cli(&["undo"]).exits(1).says("kept d.db-wal");
        drop(orders);
        assert!(database.wait().unwrap().success());
    });
}

#[test]
fn an_edit_soon_after_a_loop_of_rewrites_is_merged() {
    let scene = Scene::new(users()[0]);
    scene.plain("seq 300 > f").ok();
    let mut agent = Actor::start(&scene);
    agent.does("for n in {1..10}; do sleep 0.1; text=$(sed \"2i agent $n\" f); echo \"$text\" > f; done; sleep 0.5");
    scene.plain("sed -i '200i mine' f").ok();
    agent.end();
    scene.cli(&["undo"]).ok().prints("merged f\n");
    scene.plain("grep '[a-z]' f").prints("mine\n");
}

#[test]
fn a_patch_in_an_installed_package_is_saved() {
    let setup = "mkdir -p node_modules/p/lib; cd node_modules/p; echo old | tee a lib/b; echo mine > lib/patched
        touch -d '+1 minute' lib/patched";
    for change in [
        "echo new > node_modules/p/a; sed -i s/old/new/ node_modules/p/lib/b",
        "echo; cd node_modules/p; mv a a.orig; echo new > a; rm a.orig",
        "cd node_modules; mv p p.old; mkdir -p p/lib; echo new > p/lib/patched; rm -r p.old",
        "rm node_modules/p/lib/patched",
        "echo new > node_modules/p/a; cd node_modules; mv p q; mkdir p; cp -r q/lib p",
        "rm -r node_modules",
        "cd node_modules; mv p .p-1; mkdir -p p/lib; echo new > p/lib/patched; rm -r .p-1",
    ] {
        each_user(|scene| {
            scene.plain(setup).ok();
            scene.supervised(&[], change).ok();
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.read("node_modules/p/lib/patched"), "mine\n", "{change}");
            if change.starts_with("echo") {
                scene.plain("cat node_modules/p/{a,lib/b}").ok().prints("old\nold\n");
                assert_eq!(scene.has("node_modules/q/a"), change.contains("mv p q"));
            } else if change == "rm -r node_modules" {
                assert!(!scene.has("node_modules/p/a"));
                scene.supervised(&[], change).ok();
                scene.cli(&["undo"]).ok();
                assert_eq!(scene.read("node_modules/p/lib/patched"), "mine\n");
            }
        });
    }
}

#[test]
fn a_transcript_that_a_command_destroys_is_saved_and_one_that_the_agent_removes_is_not() {
    each_user(|scene| {
        let enter = "cd ~/.claude/projects/$(echo -n $PWD | tr -c a-zA-Z0-9 -)";
        scene
            .plain(&format!(
                "{}; {enter}; mkdir -p s/t; echo old | tee s/t/a b c d e f",
                enter.replace("cd", "mkdir -p")
            ))
            .ok();
        let script =
            format!("{enter}; rm e; echo more >> f; sh -c 'rm -r s; echo new > b; sed -i s/old/new/ c; mv d g'; true");
        scene.supervised(&["--profile", "claude"], &script).ok();
        scene.cli(&["undo"]).ok();
        scene.plain(&format!("{enter}; cat s/t/a b c d f; test ! -e e")).ok().prints("old\nold\nold\nold\nold\nmore\n");
    });
}
