//! What a session prints at its start and at its end.

use serde_json::json;
use supervise_integration::agent::{self, DUMMY_KEY};
use supervise_integration::model::{LAST_WORDS, Model};
use supervise_integration::*;

#[test]
fn a_clean_session_prints_one_line_or_none() {
    each_user(|scene| {
        assert_eq!(scene.supervised(&[], "ls").ok().stderr, "");
        assert_eq!(
            scene.supervised(&[], "touch a b c d e").ok().stderr,
            "supervise: 5 files changed; `supervise undo` takes it back: created a, created b, created c, and 2 more\n"
        );
    });
}

#[test]
fn a_new_place_to_push_to_is_named() {
    each_user(|scene| {
        scene.plain("git init -q; git remote add origin https://a.example/r").ok();
        let tracked = scene.supervised(&[], "git config branch.main.remote origin").ok();
        assert!(!tracked.stderr.contains("a push"), "{tracked}");
        let change =
            "git remote set-url origin https://me:a/b@b.example/r?t=c; git config remote.pushDefault c.example:r";
        let ran =
            scene.supervised(&[], change).ok().says("remote.origin.url = https://b.example/r  (a push can go there");
        ran.says("remote.pushdefault = c.example:r");
    });
}

#[test]
fn claude_in_a_lived_in_home_is_silent_and_no_display_has_the_added_settings() {
    let Some(scene) = agent::project("claude") else { return };
    scene.write("../.bashrc", "alias ll='ls -l'\nexport MY_TOKEN=dummy-0123456789abcdef\n. ~/.bash_aliases\n");
    scene.write("../.bash_aliases", "alias la='ls -a'\n");
    scene.write("../.profile", ". ~/.bashrc\n");
    scene.write("../.claude/settings.json", r#"{"sandbox": {"enabled": true}}"#);
    let run = |commands: &[&str]| {
        let model = Model::start(commands.iter().map(|command| ("Bash", json!({"command": command}))).collect());
        let mut command = scene.command("supervise");
        command.args(["--", "claude", "-p", "go", "--dangerously-skip-permissions"]);
        command
            .env("ANTHROPIC_API_KEY", DUMMY_KEY)
            .env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port));
        let ran = scene.run(&mut command).ok().says(LAST_WORDS);
        assert!(!model.heard().contains("Permission denied"), "{:#?}", model.results());
        ran.stderr
    };
    let first = run(&["echo one", "echo two"]);
    assert!(first.contains("own sandbox is switched off") && first.lines().count() == 1, "{first}");
    assert_eq!(run(&[]), "");
    assert_eq!(run(&["echo x >> hello.c; git checkout -- hello.c; touch made"]).lines().count(), 1);

    let shown =
        scene.plain("supervise sessions; supervise sessions --checkpoints; supervise log; supervise log --tree").ok();
    assert!(shown.stdout.contains("claude -p go") && !shown.stdout.contains("--settings"), "{shown}");
    assert!(scene.events().iter().any(|event| event["target"].as_str().unwrap().starts_with("claude --settings")));
}

#[test]
fn a_changed_setting_is_told_once_for_all_workspaces() {
    each_user(|scene| {
        let said = |workspace: &str| {
            scene.plain(&format!("mkdir -p ~/{workspace}; cd ~/{workspace}; supervise -- true")).ok().stderr
        };
        for (command, is_told) in [("a", false), ("b", true), ("a", true)] {
            scene.write("../.claude.json", json!({"mcpServers": {"a": {"command": command}}}).to_string());
            assert_eq!(said("work").contains(".claude.json"), is_told);
            assert_eq!(said("other") + &said("work"), "");
        }
        assert_eq!(scene.events()[0]["details"]["settings"]["changes"], json!([]));
    });
}

/// It has more files than may be deleted unasked.
const WHEEL: &str = "mkdir -p p/lib p/lib-1.dist-info; cd p; for i in $(seq 60); do echo $i > lib/m$i.py; done; touch lib-1.dist-info/RECORD
    printf 'Metadata-Version: 2.1\nName: lib\nVersion: 1\n' > lib-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > lib-1.dist-info/WHEEL
    python3 -m zipfile -c ../lib-1-py3-none-any.whl *; cd ..; rm -r p";

#[test]
fn a_virtual_environment_of_any_name_is_rebuildable() {
    each_user(|scene| {
        scene.plain(WHEEL).ok();
        let before = scene.tree();
        // The second is made as uv makes one, with its marker last.
        let make = "python3 -m venv any; any/bin/pip install -q --no-index *.whl; mkdir -p late/bin; touch late/{bin/a,pyvenv.cfg}";
        let said = scene.supervised(&[], make).ok().stderr;
        assert_eq!(said, "supervise: 2 files changed; `supervise undo` takes it back: created any, created late\n");
        scene.cli(&["diff"]).ok().prints("");
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);

        scene.plain("python3 -m venv --without-pip any; touch any/lib/file{1..60}").ok();
        assert_eq!(
            scene.supervised(&[], "echo x >> any/bin/activate; rm -r any; echo a > a").ok().stderr.lines().count(),
            1
        );
        scene.cli(&["undo"]).ok().says("changes in any stay");
    });
}

#[test]
fn work_is_not_taken_for_a_part_of_a_virtual_environment() {
    each_user(|scene| {
        let venv = "python3 -m venv --without-pip";
        scene.plain(&format!("{venv} app; mkdir -p tools/bin loose/lib; echo mine | tee app/main.py {{app,tools}}/bin/run loose/lib/a")).ok();
        let before = scene.tree();
        let work = format!(
            "touch tools/pyvenv.cfg; echo x | tee app/main.py {{app,tools}}/bin/run
             mkdir new; mv loose/lib new; {venv} new; echo x > new/lib/a; echo x > new/main.py"
        );
        scene.supervised(&[], &work).ok();
        scene.cli(&["diff", "--stat"]).ok().says("new/main.py").says("tools/bin/run").says("lib/a");
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);
    });
}

#[test]
fn a_marker_from_an_earlier_session_does_not_keep_tracked_files_from_being_saved() {
    each_user(|scene| {
        scene.plain("mkdir -p tools/lib; echo mine > tools/lib/a; git init -q; git add -A; git commit -qm first").ok();
        scene.supervised(&[], "touch tools/pyvenv.cfg").ok();
        scene.supervised(&[], "echo x > tools/lib/a; rm -r tools/lib").failed().says("rule delete-source");
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.read("tools/lib/a"), "mine\n");
    });
}

#[test]
fn a_marker_from_an_earlier_session_does_not_keep_untracked_files_from_being_saved() {
    each_user(|scene| {
        scene.plain("mkdir -p tools/lib; echo mine > tools/lib/a; sleep 2.1").ok();
        scene.supervised(&[], "touch tools/pyvenv.cfg").ok();
        scene.supervised(&[], "echo x > tools/lib/a; rm -r tools/lib").failed().says("rule delete-source");
        scene.cli(&["diff", "--stat"]).ok().says("tools/lib/a");
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.read("tools/lib/a"), "mine\n");
    });
}

#[test]
fn a_change_that_is_not_saved_is_named() {
    each_user(|scene| {
        scene.plain("python3 -m venv --without-pip .venv").ok();
        let said = scene.supervised(&[], "echo x >> .venv/bin/activate").ok().stderr;
        assert_eq!(said, "supervise: changed, and not saved for undo: .venv\n");
    });
}

#[test]
fn a_refused_command_counts_once_however_often_the_path_has_it() {
    each_user(|scene| {
        let ran = scene.supervised(&[], "PATH=$PATH:$PATH; env git push -f || env git push -f");
        ran.failed().says("2 actions refused");
    });
}
