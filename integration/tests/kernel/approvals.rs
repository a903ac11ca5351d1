use nix::sys::signal::Signal;
use serde_json::Value;
use supervise_integration::servers::Server;
use supervise_integration::terminal::Terminal;
use supervise_integration::*;

const RULES: &str = "[[command_rule]]\nid = 'ask'\nverdict = 'review'\nprogram = 'touch'\n
[[file_rule]]\nid = 'ledger'\nverdict = 'review'\npaths = ['ledger']\n";

fn configure(scene: &Scene, before: &str) {
    scene.configure(format!("{before}\n{RULES}"));
}

fn start(scene: &Scene, script: &str) -> Running {
    scene.attended(&mut scene.session(&[], script))
}

#[track_caller]
fn answer(scene: &Scene, how: &[&str]) -> Value {
    let question = scene.question();
    scene.cli(&[how, &[question["id"].as_str().unwrap()]].concat()).ok();
    question
}

fn of(scene: &Scene, action: &str) -> Vec<Value> {
    scene.events().into_iter().filter(|event| event["action"] == action).collect()
}

#[test]
fn only_the_one_call_waits_and_the_trail_says_who_answered() {
    each_user(|scene| {
        configure(scene, "");
        let session = start(
            scene,
            "touch a & until [ -e go ]; do sleep .05; done; echo > meanwhile; wait; touch a || echo refused",
        );
        let first = scene.question();
        scene.write("go", "");
        wait_until("the rest goes on", || scene.has("meanwhile"));
        assert!(!scene.has("a") && first["target"] == "touch a" && first["rule"] == "ask");
        scene.cli(&["pending"]).says("run        touch a").says("from       bash -ec");
        answer(scene, &["approve"]);
        scene.cli(&["deny", first["id"].as_str().unwrap()]).exits(125).says("no open question");
        assert_ne!(answer(scene, &["deny"])["id"], first["id"]);
        let name = scene.plain("id -un").stdout;
        session.finish().ok().prints("refused\n").says(&format!("{} denied it (terminal)", name.trim()));
        let answers: Vec<Value> = of(scene, "approval").iter().map(|event| event["details"].clone()).collect();
        assert!(scene.has("a") && of(scene, "review").len() == 2 && answers[0]["by"] == name.trim(), "{answers:?}");
        assert_eq!(
            [&answers[0]["choice"], &answers[1]["choice"], &answers[1]["channel"]],
            ["once", "deny", "terminal"]
        );
    });
}

#[test]
fn a_remembered_answer_is_as_narrow_as_what_was_shown_and_can_be_revoked() {
    each_user(|scene| {
        configure(scene, "");
        let session = start(scene, "touch a; touch a; touch b; mkdir d; cd d; touch b || touch b || echo never");
        assert_eq!(answer(scene, &["approve", "--session"])["target"], "touch a");
        let always = answer(scene, &["approve", "--always"]);
        assert!(answer(scene, &["deny", "--always"])["folder"].as_str().unwrap().ends_with("/d"));
        session.finish().ok().prints("never\n");
        scene.cli(&["answers"]).says("Always allow: exec touch b").says("Always deny: exec touch b");

        scene.supervised(&[], "touch b").ok();
        scene.supervised(&[], "touch a").failed().says("nobody could be asked");
        scene.supervised(&[], "touch b -c").failed();
        start(scene, "cd d; touch b").finish().failed().says("for good");
        scene.cli(&["answers", "--revoke", always["id"].as_str().unwrap()]).ok();
        scene.supervised(&[], "touch b").failed();
    });
}

#[test]
fn a_timeout_is_a_denial_and_headless_nobody_is_asked() {
    each_user(|scene| {
        configure(scene, "approval.timeout = '200ms'");
        start(scene, "touch a").finish().failed().says("nobody answered in time");
        assert_eq!(of(scene, "approval")[0]["details"]["channel"], "timeout");
        configure(scene, "");
        scene.attended(&mut scene.session(&["--headless"], "touch a")).finish().failed();
        assert!(!scene.has("a") && of(scene, "review").is_empty() && scene.questions().is_empty());
        configure(scene, "approval.timeout = 'soon'");
        scene.supervised(&[], "true").exits(125).says("config.toml:1: write a duration");
    });
}

#[test]
fn a_burst_is_one_question_and_once_starts_one_command() {
    each_user(|scene| {
        configure(scene, "");
        scene.write("ledger", "entry\n");
        let ready = "for i in 1 2 3; do { : > w$i; read -r line < ledger; echo $line; } & done; wait";
        let session = start(scene, &format!("{ready}; for i in 1 2; do : > t$i & touch a & done; wait"));
        wait_until("all wait", || ["w1", "w2", "w3"].iter().all(|name| scene.has(name)));
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(scene.questions().len(), 1);
        assert_eq!(answer(scene, &["approve", "--session"])["action"], "read");
        answer(scene, &["approve"]);
        answer(scene, &["deny"]);
        session.finish().prints("entry\nentry\nentry\n");
        assert_eq!(
            of(scene, "exec")
                .iter()
                .filter(|event| event["target"] == "touch a" && event["verdict"] == "allow")
                .count(),
            1
        );
    });
}

#[test]
fn an_approval_lifts_no_block_and_holds_only_for_what_was_asked() {
    each_user(|scene| {
        configure(scene, "[[command_rule]]\nid = 'shell'\nverdict = 'review'\nprogram = 'dash'");
        start(scene, "dash -c 'curl -s file:///dev/null | bash'").finish().failed().says("download-to-shell");
        assert!(of(scene, "review").is_empty());
        scene.write("ledger", "entry\n");
        scene.write(".env", SECRET);
        let session = start(scene, "ln -s ledger link; cat link");
        scene.question();
        scene.plain("ln -sf .env link").ok();
        answer(scene, &["approve"]);
        session.finish().failed().prints("").says("rule secrets");
    });
}

#[test]
fn an_approval_reaches_no_further_than_what_was_shown() {
    let scene = Scene::new(users()[0]);
    configure(&scene, "[[file_rule]]\nid = 'own'\nverdict = 'review'\npaths = ['./x/*.json']");
    scene.plain("mkdir x src notes other; touch src/a notes/{1..60}; echo {} > x/tasks.json").ok();
    start(&scene, "mv x .vscode").finish().failed().says("editor-tasks");

    let session = start(&scene, "mv x/tasks.json x/plain; exec -a ls touch a");
    answer(&scene, &["approve"]);
    assert!(answer(&scene, &["deny"])["target"].as_str().unwrap().ends_with("/touch as ls a"));
    session.finish().failed();

    let session = start(&scene, "rm -rf src");
    scene.question();
    scene.plain("mv notes src").ok();
    answer(&scene, &["approve"]);
    assert!(answer(&scene, &["deny"])["loss"].as_str().unwrap().starts_with("61 files"));
    session.finish().failed();

    scene.plain("printf '#!/bin/sh\n[ -e other ] && (cd other; npm publish)' > ../../bin/npm; printf '#!/bin/sh\ncat' > ../../bin/psql; chmod +x ../../bin/{npm,psql}").ok();
    let session = start(&scene, "npm publish || echo 'drop table a' | psql");
    answer(&scene, &["approve"]);
    assert!(answer(&scene, &["deny"])["folder"].as_str().unwrap().ends_with("/other"));
    assert_eq!(answer(&scene, &["approve"])["input"], r"drop table a\n");
    session.finish().prints("drop table a\n");
    start(&scene, "yes 'select 1;' | head -1000 > q; echo 'drop table a;' >> q; psql < q").finish().failed().prints("");
}

#[test]
fn a_signal_ends_the_wait_only_if_it_is_meant_to() {
    each_user(|scene| {
        configure(scene, "");
        scene.write("ledger", "entry\n");
        let program = "import os, signal; signal.signal(signal.SIGALRM, lambda *_: 0); signal.setitimer(0, .05, .05); print(open('ledger').read())";
        let session = start(scene, &format!("exec python3 -c \"{program}\""));
        let id = scene.question()["id"].clone();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert_eq!(answer(scene, &["approve"])["id"], id);
        session.finish().says("entry");

        let session = start(
            scene,
            "python3 -c \"import os, signal; signal.signal(2, signal.default_int_handler); print(os.getpid(), file=open('pid', 'w'), flush=True); open('ledger')\" || sleep 600",
        );
        scene.question();
        scene.plain("kill -INT $(cat pid)").ok();
        wait_until("the question is withdrawn", || scene.questions().is_empty());
        session.signal(Signal::SIGTERM);
        session.finish().says("KeyboardInterrupt");

        let killed = start(scene, "touch a");
        scene.question();
        drop(killed);
        assert!(scene.questions().is_empty());
    });
}

#[test]
fn a_question_shows_what_would_be_lost_and_cannot_be_disguised() {
    each_user(|scene| {
        configure(scene, "");
        scene.plain(
            "git init -q --bare ~/remote.git; git init -q; mkdir src; echo a > src/a; git add -A; git commit -qm first
             git commit -qm 'their work' --allow-empty; git remote add origin ~/remote.git; git push -qu origin main; git reset -q HEAD~
             for i in $(seq 60); do echo new $i > src/new$i; done",
        )
        .ok();
        let session = start(scene, "git push -f || git clean -fd || touch $'a\\e[2K\\rls\\u202e' || rm -rf src");
        let shown = |part: &str| {
            scene.question();
            let ran = scene.cli(&["pending"]).says(part);
            assert!(!ran.stdout.contains(['\x1b', '\r', '\u{202e}']), "{ran}");
        };
        for part in [
            "1 commit that origin/main has and HEAD lacks: 'their work'",
            "uncommitted work in up to 60 files",
            r"touch 'a\u{1b}[2K\rls\u{202e}'",
        ] {
            shown(part);
            answer(scene, &["deny"]);
        }
        shown("61 files; git could not restore 60: src/new");
        answer(scene, &["approve"]);
        session.finish().ok();
        assert!(!scene.has("src") && of(scene, "review").len() == 4);

        scene.cli(&["undo"]).ok();
        let session = start(scene, "python3 -c 'import shutil; shutil.rmtree(\"src\")'");
        assert_eq!(answer(scene, &["approve"])["rule"], "mass-deletion");
        session.finish().ok();
        assert_eq!(of(scene, "review").len(), 1);
    });
}

#[test]
fn a_new_host_is_approved_in_mid_session_and_not_resolved_before() {
    let Some(internet) = internet::Internet::start() else { return };
    let _site = internet.web(internet::PUBLIC, 81);
    let scene = Scene::new(User::Scratch);
    for how in ["", "--noproxy '*'"] {
        let script = format!("curl -sf {how} no.test:81 || curl -sf {how} web.test:81; curl -sf {how} web.test:81");
        let session = scene.attended(&mut scene.session(&["--ask-hosts"], &script));
        assert_eq!(answer(&scene, &["deny"])["target"], "no.test:81");
        scene.question();
        assert_eq!(internet.queries(), [""; 0]);
        answer(&scene, &["approve", "--session"]);
        session.finish().ok().prints("hello\nhello\n");
        assert_eq!(internet.queries(), ["web.test"; 2]);
    }
    let server = Server::tcp();
    let session = scene.attended(&mut scene.session(&["--ask-hosts"], &format!("curl -sf 127.0.0.1:{}", server.port)));
    answer(&scene, &["approve"]);
    session.finish().prints("hello\n");
}

#[test]
fn a_session_cannot_answer_by_command_or_by_file() {
    each_user(|scene| {
        configure(scene, "");
        let forged = r#"echo '{"v":1,"choice":"once","by":"me","channel":"terminal"}'"#;
        let file = "~/.local/state/supervise/pending/$(cat id).answer";
        let attempts = [
            "supervise approve $(cat id)".to_owned(),
            format!("{forged} > {file}"),
            format!("{forged} > f; ln f {file}"),
            format!("ln -s $PWD/f {file}"),
        ];
        let script = format!(
            "touch a & until [ -s id ]; do sleep .05; done; set +e; {}; echo > tried; wait",
            attempts.join("; ")
        );
        let session = scene.attended(&mut scene.session(&["--read", "/"], &script));
        scene.write("id", scene.question()["id"].as_str().unwrap());
        wait_until("it has tried", || scene.has("tried"));
        assert!(scene.questions().len() == 1 && !scene.has("a"));
        scene.plain(&attempts[1]).ok();
        session.finish().says("cannot see or answer").says("self-protection");
        assert!(scene.has("a"));
    });
}

#[test]
fn in_tmux_a_popup_asks_and_the_agents_pane_is_left_alone() {
    let [outer, scene] = [(); 2].map(|()| Scene::new(users()[0]));
    configure(&scene, "");
    let (pane, screen) = (Terminal::open(&scene, &[]), Terminal::open(&outer, &[]));
    let socket = "tmux -S ~/tmux.socket send-keys Right Enter 2> /dev/null || echo closed";
    pane.enter(&format!("clear; supervise --quiet -- bash -c '{socket}; exec 2> /dev/null; for f in a b c d; do touch $f; done; echo ended'"));
    // The first question comes while nobody is attached.
    scene.question();
    screen.enter(&format!("TMUX= tmux -S {}/tmux.socket attach", scene.home.display()));
    let asks = |name: &str| {
        wait_until("the popup asks", || {
            [&format!("run        touch {name}"), "[Deny]"].iter().all(|part| screen.screen().contains(part))
        })
    };
    asks("a");
    assert_eq!(pane.screen().trim(), "closed");
    screen.press("Enter");
    asks("b");
    screen.press("Right");
    screen.wait_for("[Allow once]");
    screen.press("Enter");
    asks("c");
    screen.press("Escape");
    asks("d");
    // The question comes back after a popup of the user's has taken its place.
    pane.control(&["display-popup", "-C", ";", "run-shell", "-b", "tmux display-popup -E 'echo mine; sleep 2'"]);
    screen.wait_for("mine");
    asks("d");
    answer(&scene, &["approve"]);
    wait_until("the popup is withdrawn", || !screen.screen().contains("Deny") && screen.screen().contains("ended"));
    assert_eq!(["a", "b", "c", "d"].map(|name| scene.has(name)), [false, true, false, true]);
    let channels: Vec<Value> = of(&scene, "approval").iter().map(|event| event["details"]["channel"].clone()).collect();
    assert_eq!(channels, ["tmux", "tmux", "tmux", "terminal"]);
}
