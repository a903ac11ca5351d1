//! Undo, when someone else has worked in the same files.

use supervise_integration::actor::Actor;
use supervise_integration::terminal::Terminal;
use supervise_integration::*;

pub const FILES: &str = "mkdir src; seq 30 > src/a; seq 30 > src/b";
const REPOSITORY: &str = "git init -q; git add .; git commit -qm first";
/// The ways in which programs put a line into `src/a`, before line `N`.
const SAVES: [&str; 4] = [
    "text=$(sed 'Ni LINE' src/a); echo \"$text\" > src/a",
    "sed -i 'Ni LINE' src/a",
    "mv src/a src/a~; sed 'Ni LINE' src/a~ > src/a; rm src/a~",
    "text=$(sed 'Ni LINE' src/a); rm src/a; echo \"$text\" > src/a",
];

fn save(way: &str, line: usize, text: &str) -> String {
    way.replace("'N", &format!("'{line}")).replace("LINE", text)
}

/// The user runs `outside` between two steps of one session.
fn beside(scene: &Scene, before: &str, outside: &str, after: &str) {
    let mut agent = Actor::start(scene);
    agent.does(before);
    wait_for_closes(scene);
    scene.plain(outside).ok();
    agent.does(after);
    agent.end();
}

/// Until every file that a session has closed has been looked at. `diff` cannot tell, so this reads the journals.
pub fn wait_for_closes(scene: &Scene) {
    let sessions = scene.home.join(".local/state/supervise/sessions");
    wait_until("the closed files are recorded", || {
        std::fs::read_dir(&sessions).unwrap().all(|session| {
            let mut open = std::collections::HashSet::new();
            let journal = std::fs::read(session.unwrap().path().join("snapshots/journal.jsonl")).unwrap_or_default();
            for line in serde_json::Deserializer::from_slice(&journal).into_iter::<serde_json::Value>().flatten() {
                let (event, change) = (&line["event"], &line["event"]["step"]["change"]);
                open.remove(&line["close"]["path"].to_string());
                open.remove(&event["path"].to_string());
                open.extend((change.is_object() && change["after"].is_null()).then(|| event["path"].to_string()));
            }
            open.is_empty()
        })
    });
}

pub fn words(scene: &Scene, path: &str) -> String {
    scene.read(path).lines().filter(|line| line.parse::<u32>().is_err()).collect::<Vec<_>>().join(" ")
}

fn newest(scene: &Scene) -> String {
    scene.cli(&["sessions"]).ok().stdout[..22].to_owned()
}

fn merges_however_each_saves(scene: &Scene, ways: impl Iterator<Item = (usize, usize)>) {
    for (agent, user) in ways {
        scene.plain(&format!("rm -rf src; {FILES}")).ok();
        let (agent, user) = (SAVES[agent], SAVES[user]);
        beside(scene, &save(agent, 2, "agent"), &save(user, 12, "during"), &save(agent, 22, "again"));
        scene.plain(&save(user, 30, "later")).ok();
        let patch = scene.cli(&["diff", "src/a"]).ok().stdout;
        let changed: Vec<&str> = patch.lines().skip(4).filter(|line| line.starts_with(['+', '-'])).collect();
        assert_eq!(changed, ["+agent", "+again"], "{agent} beside {user}");
        scene.cli(&["undo"]).ok().prints("merged src/a\n");
        assert_eq!(words(scene, "src/a"), "during later");
        assert_eq!(scene.read("src/a").lines().count(), 32);
        scene.cli(&["undo"]).ok().says("nothing to undo");
    }
}

#[test]
fn the_agents_lines_go_and_the_users_stay_however_each_saves() {
    for (round, user) in users().into_iter().enumerate() {
        let ways = (0..16).filter(|way| way % users().len() == round).map(|way| (way / 4, way % 4));
        merges_however_each_saves(&Scene::new(user), ways);
    }
}

#[test]
fn a_file_system_with_no_birth_time_gives_the_same() {
    if !privileged("a FUSE mount") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    let _mount = scene.mount_on_workspace("mkdir ../real; chown nobody ../real; bindfs ../real \"$PWD\"");
    scene.plain("touch probe; stat -c %W probe; rm probe").prints("0\n");
    merges_however_each_saves(&scene, (0..4).map(|way| (way, 3 - way)));
}

#[test]
fn a_conflict_keeps_the_file_and_shows_the_lines_as_text() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        beside(scene, "sed -i s/^7$/agent/ src/a src/b", "sed -i 's/agent/mine\\x1b[2J/' src/a", "true");
        let ran = scene.cli(&["undo"]).exits(1).prints("restored src/b\n").says("kept src/a");
        ran.says("    7\n").says("    agent\n").says("    mine\\u{1b}[2J\n");
        assert_eq!(words(scene, "src/a"), "mine\x1b[2J");
        scene.cli(&["undo", "--force"]).ok();
        scene.cli(&["undo"]).ok().says("nothing to undo");
        assert_eq!(words(scene, "src/a"), "");
    });
}

#[test]
fn the_users_edit_comes_back_if_the_agent_overwrote_or_deleted_it() {
    for after in ["git show HEAD:src/a > src/a", "rm src/a"] {
        let scene = Scene::new(users()[0]);
        scene.plain(&format!("{FILES}; {REPOSITORY}")).ok();
        beside(&scene, "sed -i '2i agent' src/a", "sed -i '20i mine' src/a", after);
        scene.cli(&["undo"]).ok();
        assert_eq!(words(&scene, "src/a"), "mine");
    }
    let scene = Scene::new(users()[0]);
    beside(&scene, "echo agent > new", "echo mine >> new", "rm new");
    scene.cli(&["undo"]).exits(1).says("as someone else last left it");
    assert_eq!(words(&scene, "new"), "agent mine");
}

#[test]
fn edits_follow_a_file_through_the_agents_renames() {
    for (rename, new) in
        [("mv src/a c", "c"), ("mv src lib", "lib/a"), ("mv src t; mkdir src; mv t src/in", "src/in/a")]
    {
        each_user(|scene| {
            scene.plain(FILES).ok();
            beside(scene, "sed -i '2i agent' src/a", "sed -i '12i during' src/a", rename);
            scene.plain(&format!("sed -i '22i later' {new}")).ok();
            scene.cli(&["undo"]).ok();
            scene.plain("find . -mindepth 1 | sort").prints("./src\n./src/a\n./src/b\n");
            assert_eq!(words(scene, "src/a"), "during later");
        });
    }
}

#[test]
fn edits_follow_a_file_through_the_users_renames() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        scene.supervised(&[], "sed -i '2i agent' src/a; echo agent | tee src/new notes").ok();
        scene.plain("mv src lib; echo mine >> lib/a; mv notes wanted").ok();
        scene.cli(&["undo"]).exits(1).says("kept notes, which was moved to wanted");
        scene.plain("find . -type f | sort").prints("./lib/a\n./lib/b\n./wanted\n");
        assert_eq!(words(scene, "lib/a"), "mine");
    });
}

#[test]
fn a_renamed_file_that_the_user_has_removed_is_reported() {
    let scene = Scene::new(users()[0]);
    scene.plain("echo old > a; supervise -- mv a b; mv b a; supervise undo; supervise -- mv a b; rm b").ok();
    scene.cli(&["undo"]).exits(1).says("kept a, which was removed or moved outside");
}

#[test]
fn files_that_swapped_places_swap_back() {
    let exchange =
        "python3 -c 'import ctypes; assert not ctypes.CDLL(None).renameat2(-100, b\"src\", -100, b\"x\", 2)'";
    for change in ["mv src/a t; mv x/a src/a; mv t x/a", "mv x/a t; rmdir x; mv t x", exchange] {
        each_user(|scene| {
            scene.plain(&format!("{FILES}; mkdir x; echo other > x/a")).ok();
            let before = scene.tree();
            scene.supervised(&[], change).ok();
            for _ in 0..2 {
                scene.cli(&["undo"]).ok();
                assert_eq!(scene.tree(), before, "{change}");
            }
        });
    }
}

#[test]
fn a_line_that_is_missing_from_a_killed_sessions_journal_is_noticed() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        let mut agent = Actor::start(scene);
        agent.does("echo agent >> src/a");
        wait_for_closes(scene);
        scene.plain("echo mine >> src/a").ok();
        agent.does("echo again >> src/a; echo agent >> src/b");
        wait_for_closes(scene);
        drop(agent);
        scene.plain("sed -i 2d ~/.local/state/supervise/sessions/*/snapshots/journal.jsonl").ok();
        scene.cli(&["undo"]).exits(1).prints("restored src/b\n").says("missing line").says("kept src/a");
        assert_eq!(words(scene, "src/a"), "agent mine again");
    });
}

#[test]
fn a_new_rebuildable_directory_goes_only_if_all_of_it_is_the_sessions() {
    let install = "mkdir -p node_modules/p; echo agent > node_modules/p/a; touch -d 2001-01-01 node_modules/p/a";
    for (outside, status) in [("true", 0), ("echo mine > node_modules/p/b", 1), ("echo mine >> node_modules/p/a", 1)] {
        each_user(|scene| {
            beside(scene, install, outside, "cp node_modules/p/a node_modules/c; ln node_modules/c node_modules/d");
            scene.cli(&["undo"]).exits(status).says("node_modules");
            assert_eq!(scene.has("node_modules/c"), status == 1);
            assert_eq!(scene.plain("grep -rq mine .").status == 0, status == 1);
        });
    }
    let scene = Scene::new(users()[0]);
    scene.plain("touch a.py b.py; supervise -- python3 -c 'import a'; echo >> a.py; python3 -c 'import a, b'").ok();
    scene.cli(&["undo"]).ok().prints("removed __pycache__\n");
}

#[test]
fn the_users_work_in_git_is_kept() {
    let agent = "echo agent >> src/a; git add src/a";
    for (outside, after, check) in [
        ("echo mine > src/b; git add src/b; seq 30 > src/b", "touch c; git add c", "git show :src/b"),
        ("echo mine > src/b; git stash -q -- src/b", "git stash -q", "git log -g -p -m refs/stash"),
        ("git commit -qm agent; git commit -q --allow-empty -m mine", "git commit -q --allow-empty -m more", "git log"),
        ("git branch mine; git status", "git commit -qm agent", "git branch"),
    ] {
        each_user(|scene| {
            scene.plain(&format!("{FILES}; {REPOSITORY}")).ok();
            beside(scene, agent, outside, after);
            let undone = scene.cli(&["undo"]);
            assert!(undone.status == 0 || undone.stderr.contains("kept .git"), "{undone}");
            scene.plain(&format!("git fsck; {check}")).ok().says("mine");
        });
    }
}

#[test]
fn a_stash_that_the_agent_popped_is_not_lost() {
    for (outside, status, check) in
        [("true", 0, "git stash show -p"), ("git commit -q --allow-empty -m later; git add .", 1, "cat src/a")]
    {
        let scene = Scene::new(users()[0]);
        scene.plain(&format!("{FILES}; {REPOSITORY}; echo mine >> src/a; git stash -q")).ok();
        beside(&scene, "git stash pop -q; git commit -q --allow-empty -m agent", outside, "true");
        scene.cli(&["undo"]).exits(status);
        scene.plain(check).ok().says("mine");
    }
}

#[test]
fn two_sessions_in_one_file_are_undone_in_either_order() {
    for order in [[0, 1], [1, 0]] {
        let scene = Scene::new(users()[0]);
        scene.plain(FILES).ok();
        let mut sessions = [(); 2].map(|()| (Actor::start(&scene), newest(&scene)));
        for (turn, line) in [2, 10, 18, 26].into_iter().enumerate() {
            sessions[turn % 2].0.does(&save(SAVES[turn / 2], line, ["first", "second"][turn % 2]));
            wait_for_closes(&scene);
        }
        let ids = sessions.map(|(session, id)| (session.end(), id).1);
        scene.cli(&["undo", &ids[order[0]]]).ok();
        assert_eq!(words(&scene, "src/a"), ["first first", "second second"][order[1]]);
        scene.cli(&["undo", &ids[order[1]]]).ok();
        assert_eq!(scene.read("src/a"), scene.read("src/b"));
    }
}

#[test]
fn after_a_kill_later_work_stays_and_a_file_that_was_open_is_kept() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        let mut agent = Actor::start(scene);
        agent.does("sed -i '2i agent' src/a");
        wait_for_closes(scene);
        agent.does("exec 3>> src/b; echo agent >&3");
        drop(agent);
        scene.plain("echo mine | tee -a src/a src/b").ok();
        scene.cli(&["undo"]).exits(1).prints("merged src/a\n").says("was killed").says("kept src/b");
        assert_eq!([words(scene, "src/a"), words(scene, "src/b")], ["mine", "agent mine"]);
    });
}

#[test]
fn a_file_that_a_process_has_open_for_writing_is_never_replaced() {
    each_user(|scene| {
        scene.plain("echo old > log; supervise -- sh -c 'echo agent >> log'").ok();
        scene.plain("exec 3>> log; supervise undo --force 3>&-").exits(1).says("has open for writing");
        scene.plain("exec 3< log; supervise undo 3<&-; cat log").ok().prints("restored log\nold\n");
    });
}

const DATABASE: &str = "sqlite3 app.db 'pragma journal_mode=wal; create table t(v); insert into t values(1)'";
/// Leaves the log behind, as a server that is killed does.
const INSERT: &str = "sqlite3 app.db '.dbconfig no_ckpt_on_close on' 'insert into t values(2)'";

#[test]
fn a_database_that_was_only_read_is_no_change() {
    each_user(|scene| {
        scene.plain(&format!("{DATABASE}; sqlite3 app.db 'insert into t values(zeroblob(3000000))'; touch a")).ok();
        let mut agent = Actor::start(scene);
        agent.does("sqlite3 app.db 'select count(*) from t'; echo agent > a");
        wait_for_closes(scene);
        scene.plain("find ~/.local/state -name 'large-*'").ok().prints("");
        scene.plain(INSERT).ok();
        agent.end();
        scene.cli(&["undo"]).ok().prints("restored a\n");
        scene.plain("sqlite3 app.db 'select count(*) from t'").prints("3\n");
    });
}

#[test]
fn a_database_and_its_log_go_back_together_or_not_at_all() {
    let checkpointed = "sqlite3 app.db 'insert into t values(2)'";
    let checkpoint = "sqlite3 app.db '.dbconfig no_ckpt_on_close on' 'pragma wal_checkpoint'";
    for (before, inside, after, status, rows) in [
        (INSERT, checkpointed, "true", 0, 2),
        (INSERT, INSERT, "true", 0, 2),
        ("true", checkpointed, INSERT, 1, 3),
        (INSERT, INSERT, checkpoint, 1, 3),
    ] {
        let scene = Scene::new(users()[0]);
        scene.plain(&format!("{DATABASE}; {before}")).ok();
        scene.supervised(&[], inside).ok();
        scene.plain(after).ok();
        scene.cli(&["undo"]).exits(status);
        scene.plain("sqlite3 app.db 'pragma integrity_check; select count(*) from t'").prints(&format!("ok\n{rows}\n"));
    }
}

#[test]
fn on_a_terminal_undo_asks_before_it_merges() {
    let scene = Scene::new(users()[0]);
    scene.plain(&format!("{FILES}; supervise -- sed -i '2i agent' src/a src/b; echo mine >> src/a")).ok();
    let terminal = Terminal::open(&scene, &[]);
    let ask = |meanwhile: &str, answer: &str, status: &str| {
        terminal.enter("clear; supervise undo; echo status=$?");
        terminal.wait_for("as shown? [y/N]");
        assert!(terminal.screen().contains("would merge src/a\nwould restore src/b\n"));
        scene.plain(meanwhile).ok();
        terminal.enter(answer);
        terminal.wait_for(status);
        terminal.enter("clear");
        wait_until("the screen is clear", || !terminal.screen().contains("status"));
    };
    ask("true", "", "status=1");
    ask("echo more >> src/a", "y", "status=125");
    assert_eq!(words(&scene, "src/a"), "agent mine more");
    ask("true", "y", "status=0");
    assert_eq!(words(&scene, "src/a"), "mine more");
    terminal.enter("supervise -- sed -i '2i agent' src/a; echo last >> src/a; supervise undo --yes; echo merge=$?");
    terminal.wait_for("merge=0");
    terminal.enter("supervise -- touch plain; supervise undo; echo plain=$?");
    terminal.wait_for("plain=0");
}

#[test]
fn a_bare_undo_names_an_older_session_and_does_not_take_it() {
    each_user(|scene| {
        scene.supervised(&[], "touch a").ok();
        let older = format!("`supervise undo {}`", newest(scene));
        let mut agent = Actor::start(scene);
        scene.cli(&["undo"]).exits(125).says("still running").says(&older);
        agent.does("touch b");
        scene.cli(&["undo"]).exits(125).says("still running").says(&older);
        agent.end();
        let directory = format!("~/.local/state/supervise/sessions/{}", newest(scene));
        scene.plain(&format!("cd {directory}; echo damaged | tee session.json snapshots/session.json")).ok();
        scene.cli(&["undo"]).exits(125).says("is damaged").says(&older);
        scene.plain(&format!("supervise undo $(basename {directory})")).exits(1).says("session.json is damaged");
        assert!(scene.has("a") && !scene.has("b"));
    });
}

#[test]
fn a_clock_that_goes_back_does_not_reorder_sessions() {
    let scene = Scene::new(users()[0]);
    scene.plain("supervise -- touch a; sed -i 's/\"started\":\"2/\"started\":\"3/' ~/.local/state/*/sessions/*/session.json").ok();
    scene
        .plain("supervise -- touch b; supervise undo; rm ~/.local/state/supervise/sequence")
        .ok()
        .prints("removed b\n");
    scene.plain("supervise -- touch c; supervise undo").ok().prints("removed c\n");
}

#[test]
fn a_workspace_that_was_moved_keeps_its_history() {
    each_user(|scene| {
        scene
            .plain("mkdir p; cd p; echo old > a; supervise -- sh -c 'echo new > a; touch b'; mv ../p ../q; mkdir ../p")
            .ok();
        scene.plain("cd p; supervise undo").exits(125).says("another directory that had this path");
        scene
            .plain("cd q; supervise diff | grep -x +new; supervise undo a; cat a")
            .ok()
            .prints("+new\nrestored a\nold\n");
        // As a move to another file system does it.
        let id = scene.plain("cd q; supervise sessions | tail -1").stdout[..22].to_owned();
        scene.plain(&format!("cp -a q r; rm -r q; supervise undo --workspace r {id}")).ok().prints("removed b\n");
        scene.plain("cd r; supervise --stage -- touch c; mv ../r ../s; supervise apply; ls").ok().says("a\nc\n");
    });
}
