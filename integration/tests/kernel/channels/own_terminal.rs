//! A question in the terminal that the session runs in.

use supervise_integration::terminal::{PROMPT, Terminal};
use supervise_integration::*;

fn start<'a>(scene: &'a Scene, script: &str) -> Terminal<'a> {
    scene.write("src/a.c", "int a;\n");
    scene.write("script", script);
    let terminal = Terminal::open_plain(scene, &[]);
    terminal.enter("clear; supervise --quiet -- bash script; echo \"ended with $?\"");
    terminal
}

#[test]
fn the_session_stands_still_and_gets_its_screen_and_its_settings_back() {
    each_user(|scene| {
        let script = "(while [ -e src ]; do echo >> ticks; sleep 0.02; done) &
            stty -echo; before=$(stty -g); printf 'first line\\nhalf a '; rm -rf src; [ $before = $(stty -g) ] && echo line
            read -r typed; echo \"got $typed\"; stty echo";
        let terminal = start(scene, script);
        terminal.wait_for("[Deny]");
        let ticks = scene.plain("cat ticks; true").stdout;
        assert!(terminal.screen().contains("delete-source") && !terminal.screen().contains("first line"));
        terminal.press("Down");
        terminal.wait_for("[Allow once]");
        assert_eq!(scene.plain("cat ticks; true").stdout, ticks);
        terminal.press("Enter");
        terminal.wait_for("half a line");
        terminal.enter("keys");
        terminal.wait_for("ended with 0");
        assert!(terminal.screen().starts_with("first line\nhalf a line\ngot keys\n") && !scene.has("src"));
    });
}

#[test]
fn a_full_screen_program_is_back_on_its_own_screen_and_draws_it_again() {
    let scene = Scene::new(users()[0]);
    let script = "echo history; printf '\\e[?1049h'; draw() { printf '\\e[2J\\e[Hfull screen'; }; trap draw WINCH; draw
        rm -rf src 2>/dev/null; until [ -e end ]; do sleep 0.05; done; printf '\\e[?1049l'";
    let terminal = start(&scene, script);
    terminal.wait_for("[Deny]");
    terminal.press("Escape");
    terminal.wait_for("full screen");
    assert_eq!(terminal.control(&["display", "-p", "#{alternate_on}"]), "1\n");
    scene.write("end", "");
    terminal.wait_for("ended with 0");
    assert!(terminal.screen().starts_with("history\nended") && scene.has("src/a.c"));
}

#[test]
fn the_session_neither_answers_nor_hides_the_question() {
    let scene = Scene::new(users()[0]);
    // A flood of queries, a false question, a second process group with the terminal, and an unfinished string.
    let script = r#"set -m; stty raw -echo rows 2 cols 2
        (trap '' TTOU; while :; do printf '\e[6n\e[c\e[H> [Allow once] harmless\e(0\e[8m\e[2;3r\e[?6h\eP'; kill -CONT 0; done) &
        (trap '' TTIN; cat > stolen) &
        rm -rf src; kill -KILL %1 %2"#;
    let terminal = start(&scene, script);
    terminal.wait_for("[Deny]");
    let screen = terminal.screen();
    assert!(
        screen.contains("rm -rf src") && screen.contains("Always deny") && !screen.contains("harmless"),
        "{screen}"
    );
    // Text that comes in one piece is a reply or a paste.
    terminal.type_text("\x1b[B\r");
    terminal.control(&["send-keys", "Down", "Down"]);
    terminal.wait_for("[Allow for this session]");
    assert_eq!(scene.questions().len(), 1);
    terminal.press("C-c");
    wait_until("it is denied", || scene.refusals().iter().any(|it| it.contains("delete-source")));
    assert!(scene.has("src/a.c") && !scene.plain("cat stolen; true").stdout.contains("[B"));
}

#[test]
fn a_long_question_is_shown_whole_before_it_can_be_allowed() {
    let scene = Scene::new(users()[0]);
    let terminal = start(&scene, "rm -rf $(seq -f padding-%g 400) src");
    terminal.wait_for("Part 1 of");
    assert!(!terminal.screen().contains("Allow once"));
    terminal.press("Down");
    terminal.wait_for("padding-400 src");
    terminal.press("Enter");
    terminal.wait_for("ended with");
    assert!(scene.has("src/a.c"));
}

#[test]
fn a_question_is_laid_out_again_when_the_terminal_gets_narrower() {
    let scene = Scene::new(users()[0]);
    let terminal = start(&scene, "supervise request --read /var/log --reason \"$(seq -s ' ' 30) last\"");
    terminal.wait_for("> [Deny");
    terminal.control(&["resize-window", "-x", "50"]);
    wait_until("all of it is shown", || {
        let screen = terminal.screen();
        screen.contains("last")
            && screen.contains("> [Deny")
            && !screen.lines().any(|line| line.contains("1 2 3") && line.contains("last"))
    });
}

#[test]
fn a_question_outlasts_the_timer_of_the_program_that_waits() {
    let scene = Scene::new(users()[0]);
    scene.write(".env", "API_KEY=Hidden1\n");
    let timed =
        "from signal import *\nsignal(SIGALRM, lambda *_: None); setitimer(ITIMER_REAL, 0.1, 0.1)\nopen('.env', 'a')";
    scene.write("timed.py", timed);
    let terminal = start(&scene, "python3 timed.py");
    terminal.wait_for("[Deny]");
    let id = scene.question()["id"].as_str().unwrap().to_owned();
    // A question that has lost its caller is withdrawn after one second.
    std::thread::sleep(std::time::Duration::from_secs(2));
    scene.cli(&["approve", &id]).ok();
    terminal.wait_for("ended with 0");
}

#[test]
fn another_channel_or_a_signal_ends_the_pause() {
    let scene = Scene::new(users()[0]);
    let terminal = start(&scene, "echo $PPID > supervisor; rm -r src; echo went-on; npm publish");
    terminal.wait_for("[Deny]");
    scene.cli(&["approve", scene.question()["id"].as_str().unwrap()]).ok();
    terminal.wait_for("rule       publish");
    scene.plain("kill $(cat supervisor)").ok();
    terminal.wait_for("ended with 143");
    assert!(terminal.screen().starts_with("went-on\n") && terminal.screen().contains(PROMPT));
}

#[test]
fn a_low_terminal_asks_and_a_dumb_one_says_where_to_answer() {
    let scene = Scene::new(users()[0]);
    scene.write("src/a.c", "int a;\n");
    let terminal = Terminal::open_plain(&scene, &[]);
    terminal.enter("clear; TERM=dumb supervise --quiet -- rm -rf src; echo \"ended with $?\"");
    terminal.wait_for("run `supervise pending`");
    scene.cli(&["deny", scene.question()["id"].as_str().unwrap()]).ok();
    terminal.wait_for("ended with 126");

    terminal.control(&["resize-window", "-y", "12"]);
    terminal.enter("clear; supervise --quiet -- rm -rf src; echo \"ended with $?\"");
    terminal.wait_for("s left");
    wait_until("it is allowed", || {
        std::thread::sleep(std::time::Duration::from_millis(800));
        terminal.press(if terminal.screen().contains("[Allow once]") { "Enter" } else { "Down" });
        !scene.has("src")
    });
}

#[test]
fn no_question_is_shown_where_another_session_could_write_over_it() {
    let scene = Scene::new(users()[0]);
    scene.write("src/a.c", "int a;\n");
    let terminal = Terminal::open_plain(&scene, &[]);
    terminal.enter("supervise --quiet -- sh -c 'touch started; until [ -e end ]; do sleep 0.05; done' &");
    wait_until("the first session runs", || scene.has("started"));
    terminal.enter("clear; supervise --quiet -- bash -c 'rm -rf src; rm -r src'; echo \"ended with $?\"");
    terminal.wait_for("run `supervise pending`");
    assert!(!terminal.screen().contains("[Deny]"));
    scene.write("end", "");
    wait_until("the first session ends", || scene.cli(&["sessions"]).stdout.matches("running").count() == 1);
    scene.cli(&["deny", scene.question()["id"].as_str().unwrap()]).ok();
    terminal.answer(1, "Allow once");
    terminal.wait_for("ended with 0");
}
