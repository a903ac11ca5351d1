mod collected;
mod collector;
mod fixture;
mod forwarding;
mod frames;
mod local;
mod machine;
mod spool;

use supervise_integration::*;

#[test]
fn the_trail_holds_each_exec_change_and_refusal_in_order() {
    each_user(|scene| {
        scene.write(".env", SECRET);
        scene.supervised(&[], "/bin/echo a > new; cat .env || true").ok();
        let events = scene.events();
        for (index, event) in events.iter().enumerate() {
            assert!(event["v"] == 1 && event["seq"] == index && event["pid"].is_u64(), "{event}");
            assert!(
                ["time", "session", "exe", "action", "target", "verdict", "rule"]
                    .iter()
                    .all(|key| event[key].is_string())
            );
        }
        let line = |event: &serde_json::Value| {
            ["verdict", "action", "target"].map(|key| event[key].as_str().unwrap()).join(" ")
        };
        let lines: Vec<String> = events[2..].iter().map(|event| scene.neutral(&line(event))).collect();
        let expected = [
            "allow write SCENE/home/work/new",
            "allow exec /bin/echo a",
            "allow exec cat .env",
            "block read SCENE/home/work/.env",
            "allow failure exit status 1 after a refusal",
            "allow end exit status 0",
        ];
        assert_eq!(lines, expected);
        assert!(events[5]["exe"].as_str().unwrap().ends_with("/cat"));
        scene.cli(&["log", "--refused"]).ok().says("rule secrets").says("to permit: ");
        scene.plain("find ~/.local/state/supervise -perm /077").ok().prints("");
    });
}

#[test]
fn the_summary_tells_what_changed_and_what_was_refused() {
    each_user(|scene| {
        scene.plain("echo KEY=Abc1 > .env; touch gone edited same").ok();
        let script = "rm gone; echo x > edited; : >> same; echo {} > package.json; touch brief; rm brief; rm .env .env 2> /dev/null";
        let expected = "supervise: 3 files changed; `supervise undo` takes it back: modified edited, deleted gone
  created package.json  (can run later: check it)
supervise: 2 actions refused; `supervise why` has the details
  rule secrets: files with this name hold secrets
    write .env (2 times)
    to permit: in a granted directory it can be read masked, and edited after a question; if git needs it, have git ignore it, \
             or if it is tracked run `git update-index --skip-worktree FILE`; do anything else outside the session
";
        assert_eq!(scene.neutral(&scene.supervised(&[], script).prints("").stderr), expected);
        assert_eq!(scene.supervised(&["--quiet"], "touch new; rm .env 2> /dev/null").stderr, "");
    });
}

#[test]
fn text_from_the_session_stays_text() {
    each_user(|scene| {
        let script = "n=$'\\e[2J\\nforged\\u202e\\xff'; touch \"$n\"; touch ~/\"$n\" 2> /dev/null || true";
        let summary = scene.supervised(&[], script).ok().stderr;
        for text in
            [summary, scene.cli(&["log"]).stdout, scene.cli(&["log", "--json"]).stdout, scene.cli(&["undo"]).stdout]
        {
            assert!(text.contains("forged") && !text.contains("\nforged"), "{text}");
            assert!(!text.contains(['\x1b', '\u{202e}', '\u{fffd}']), "{text}");
        }
    });
}

#[test]
fn what_cannot_be_recorded_does_not_happen() {
    each_user(|scene| {
        let script = "for i in $(seq 200); do /bin/true || exit 7; done";
        scene.plain(&format!("ulimit -f 8; bash -c '{script}'")).ok();
        scene
            .plain(&format!("ulimit -f 8; supervise -- bash -c '{script}'"))
            .exits(7)
            .says("audit trail could not be written");
        assert!(scene.events().len() > 10);
    });
}
