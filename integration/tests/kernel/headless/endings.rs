use nix::sys::signal::Signal;
use supervise_integration::*;

use super::{json, words};

/// Processes that have left the group, ignore every polite signal, and hold a lock while they live.
const STUBBORN: &str = "trap '' TERM INT HUP; exec 9> lock; flock 9; (setsid sleep 100 &); touch ready";

#[track_caller]
fn assert_all_gone(scene: &Scene) {
    assert!(scene.has("ready"));
    scene.plain("flock -n lock true").ok();
}

#[test]
fn a_timeout_sends_sigterm_to_the_whole_session() {
    each_user(|scene| {
        let script = "trap 'wait; exit 0' TERM; (trap 'touch told; exit' TERM; sleep 100 & wait) & wait";
        scene
            .supervised(&words("--timeout 2s --grace 60s --report r.json"), script)
            .exits(124)
            .says("timed out after 2s");
        let report = json(scene, "r.json");
        assert!(scene.has("told") && report["outcome"] == "timeout" && report["command_status"] == 0, "{report}");
        assert_eq!(scene.events().pop().unwrap()["details"]["outcome"], "timeout");
        scene.supervised(&["--timeout", "1h"], "exit 7").exits(7);
        scene.supervised(&["--timeout", "soon"], "true").exits(125).says("write a duration");
    });
}

#[test]
fn a_timeout_ends_a_session_that_ignores_it_and_waits_for_an_answer() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        let mut session = scene.session(&words("--timeout 2s --grace 0.1"), &format!("{STUBBORN}; git push -f"));
        scene.attended(&mut session).finish().exits(124);
        assert!(scene.events().iter().any(|event| event["rule"] == "force-push") && scene.questions().is_empty());
        assert_all_gone(scene);
    });
}

#[test]
fn a_command_that_stops_itself_on_a_terminal_does_not_stop_the_clock() {
    let on_terminal = "import os, pty, sys; exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    let scene = Scene::new(users()[0]);
    scene.plain(&format!("python3 -c '{on_terminal}' supervise --timeout 1s -- sh -c 'kill -STOP $$'")).exits(124);
}

#[test]
fn headless_refuses_a_review_at_once_even_on_a_terminal() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        let mut session = scene.session(&["--headless"], "git push -f");
        scene.attended(&mut session).finish().exits(126).says("nobody could be asked");
    });
}

#[test]
fn sigterm_reaches_the_command_and_the_report_is_written() {
    each_user(|scene| {
        let script = "trap 'touch saved; exit 9' TERM; sleep 100 & touch ready; wait";
        let running = scene.start(&mut scene.session(&words("--grace 60s --report r.json"), script));
        wait_until("it is ready", || scene.has("ready"));
        running.signal(Signal::SIGTERM);
        running.finish().exits(9);
        let report = json(scene, "r.json");
        assert!(report["outcome"] == "cancelled" && report["changes"].to_string().contains("saved"), "{report}");
    });
}

#[test]
fn one_ignored_signal_ends_the_session_and_a_kill_leaves_an_unfinished_report() {
    each_user(|scene| {
        for (signal, status, outcome) in [
            (Signal::SIGINT, 137, "cancelled"),
            (Signal::SIGTERM, 137, "cancelled"),
            (Signal::SIGKILL, -9, "unfinished"),
        ] {
            let flags = words("--grace 0.2 --report r.json");
            let running = scene.start(&mut scene.session(&flags, &format!("{STUBBORN}; sleep 100")));
            wait_until("it is ready", || scene.has("ready"));
            scene.plain("flock -n lock true").exits(1);
            running.signal(signal);
            running.finish().exits(status);
            assert_eq!(json(scene, "r.json")["outcome"], outcome);
            scene.plain("flock lock rm ready").ok();
        }
    });
}

#[test]
fn no_process_outlives_the_command() {
    each_user(|scene| {
        let daemon = STUBBORN.replace("sleep 100", "flock hold true");
        scene.plain(&format!("exec 8> hold; flock 8; ({daemon}) 8>&-; if flock -n lock true; then exit 1; fi")).ok();
        scene.plain("flock lock rm ready").ok();
        scene.supervised(&[], STUBBORN).ok();
        assert_all_gone(scene);
    });
}

#[test]
fn fail_on_deny_outranks_the_commands_own_status_and_ignores_quiet_refusals() {
    each_user(|scene| {
        scene.write(".env", SECRET);
        scene.write("../probe", "");
        scene.configure("files.quiet = [\"~/probe\"]");
        scene.supervised(&[], "cat .env || true").ok();
        for (script, status) in
            [("cat .env || true", 3), ("cat .env || exit 7", 3), ("exit 7", 7), ("! cat ~/probe", 0)]
        {
            scene.supervised(&["--fail-on-deny"], script).exits(status);
        }
        assert!(scene.events().iter().any(|event| event["quiet"] == true));
        scene.plain("git init -q").ok();
        scene.cli(&words("--fail-on-deny -- git push -f")).exits(126);
    });
}
