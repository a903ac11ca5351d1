//! `supervise monitor`: its server, and its page in Chromium.

mod actions;
mod reading;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use supervise_integration::browser::{Browser, DOWN, END, ENTER, ESCAPE, HOME, LEFT, Monitor, TAB, http};
use supervise_integration::servers::{self, Server};
use supervise_integration::{Running, SECRET, Scene, User, each_user, privileged, users, wait_until};

const ARMED: &str = "document.querySelector('#question').dataset.armed == 'true'";

/// The least privileged user's, with a branch that only a force push can publish.
fn diverged() -> Scene {
    let scene = Scene::new(users()[0]);
    let setup =
        "git init -q; git init -q --bare remote.git; echo remote.git > .gitignore; git add .; git commit -qm old
                 git remote add origin remote.git; git push -qu origin main; git commit -q --amend -m new";
    scene.plain(setup).ok();
    scene
}

fn force_push(scene: &Scene) -> Running {
    scene.attended(&mut scene.session(&[], "git push -f"))
}

fn published(scene: &Scene) -> String {
    scene.plain("git -C remote.git log -1 --format=%s main").ok().stdout.trim().to_owned()
}

fn last_session(scene: &Scene) -> String {
    scene.events()[0]["session"].as_str().expect("an id").to_owned()
}

fn state(scene: &Scene) -> PathBuf {
    scene.home.join(".local/state/supervise")
}

#[test]
fn a_request_needs_the_token_the_host_and_the_origin() {
    let scene = diverged();
    let (monitor, session) = (Monitor::start(&scene), force_push(&scene));
    let (port, answer) = (monitor.port, json!({"id": scene.question()["id"], "choice": "once"}).to_string());
    let [host, origin, token] = [
        format!("Host: 127.0.0.1:{port}"),
        format!("Origin: http://127.0.0.1:{port}"),
        format!("Authorization: Bearer {}", monitor.token),
    ];
    let status = |method: &str, path: &str, headers: &[&str], body: &str| {
        let headers: Vec<String> = headers.iter().map(|header| header.to_string()).collect();
        http(port, method, path, &headers, body).map_or(0, |reply| reply.status)
    };
    let (rebound, foreign) = (format!("Host: other.test:{port}"), format!("Origin: http://other.test:{port}"));
    let another = format!("Authorization: Bearer {}", Monitor::start(&scene).token);
    let refused: [(u16, &[&str]); 9] = [
        (401, &[&host, &origin]),
        (401, &[&host, &origin, &another]),
        (401, &[&host, &origin, &token[..token.len() - 1]]),
        (401, &[&host, &origin, &format!("Cookie: token={}", monitor.token)]),
        (403, &[&rebound, &foreign, &token]),
        (403, &[&origin, &token]),
        (403, &[&host, &rebound, &origin, &token]),
        (403, &[&host, "Origin: http://127.0.0.1:1", &token]),
        (403, &[&host, "Origin: null", &token]),
    ];
    let changes = format!("/api/changes/{}", last_session(&scene));
    let undo = json!({"session": last_session(&scene), "action": {"kind": "undo"}}).to_string();
    for (expected, headers) in refused {
        assert_eq!(status("POST", "/api/act", headers, &undo), expected, "{headers:?}");
        assert_eq!(status("POST", "/api/answer", headers, &answer), expected, "{headers:?}");
        assert_eq!(status("GET", "/api/stream", headers, ""), expected, "{headers:?}");
        assert_eq!(status("GET", &changes, headers, ""), expected, "{headers:?}");
    }
    let good: [&str; 3] = [&host, &origin, &token];
    assert_eq!(status("POST", "/api/answer", &[&host, &token], &answer), 403);
    assert_eq!(status("POST", "/api/act", &[&host, &token], &undo), 403);
    assert_eq!(status("GET", "/api/act", &good, &undo), 404);
    assert_eq!(status("POST", "/api/answer", &good, &format!("{answer}{}", " ".repeat(2000))), 413);
    assert_eq!(status("POST", "/api/answer", &good, &answer.replace("once", "maybe")), 400);
    assert_eq!(status("GET", "/api/changes/..", &good, ""), 409);
    // The connection may be reset before the status is read.
    assert!([0, 431].contains(&status("GET", "/", &[&host, &format!("Padding: {}", "x".repeat(200_000))], "")));
    assert_eq!(status("GET", "/", &[&rebound], ""), 403);
    assert_eq!(scene.questions().len(), 1);

    let page = http(port, "GET", "/", std::slice::from_ref(&host), "").unwrap();
    assert!(page.head.contains("default-src 'none'") && !page.head.contains("set-cookie"), "{}", page.head);
    assert_eq!([status("GET", "/api/stream", &good, ""), status("GET", &changes, &good, "")], [200; 2]);
    assert_eq!(status("POST", "/api/answer", &good, &answer), 200);
    session.finish().ok();
    assert_eq!(published(&scene), "new");
    assert_eq!(status("POST", "/api/answer", &good, &answer), 409);
    assert_eq!(status("POST", "/api/act", &good, &undo), 200);
}

#[test]
fn the_token_is_of_no_use_to_another_user() {
    if !privileged("another user") {
        return;
    }
    let scene = Scene::new(users()[0]);
    let monitor = Monitor::start(&scene);
    let (token, port) = (&monitor.token, monitor.port);
    let fetch = format!("curl -s -H 'Authorization: Bearer {token}' http://127.0.0.1:{port}/api/changes/none");
    assert!(!scene.plain(&fetch).ok().stdout.contains("only the programs"));
    let mut other = std::process::Command::new("setpriv");
    other.args(["--reuid=4242", "sh", "-c", &fetch]).env_clear();
    scene.run(&mut other).ok().says("only the programs of the user");
}

#[test]
fn no_grant_lets_a_session_reach_the_monitor_or_run_one() {
    each_user(|scene| {
        let (monitor, other) = (Monitor::start(scene), Server::tcp());
        for (host, is_proxied) in [("127.0.0.1", false), ("127.0.0.1", true), ("localhost", false), ("localhost", true)]
        {
            let route = if is_proxied { r#"--noproxy '' -x "$HTTP_PROXY""# } else { "--noproxy '*'" };
            let fetch = |port: u16| {
                let grant = format!("{host}:{port}");
                scene.supervised(&["--allow-host", &grant], &format!("curl -4fsS -m 30 {route} http://{grant}/"))
            };
            let before: usize = other.connections();
            fetch(other.port);
            wait_until("the same grant opens another server", || other.connections() > before);
            let ran = fetch(monitor.port).failed();
            assert!(scene.refusals().contains(&"self-protection".to_owned()), "{ran}");
        }
        scene.plain(&format!("curl -fsS http://127.0.0.1:{}/", monitor.port)).ok().says("<!doctype html>");
        let listen = |port: u16| format!("python3 -c 'import socket as s; s.create_server((\"127.0.0.2\", {port}))'");
        scene.plain(&listen(monitor.port)).ok();
        scene.supervised(&[], &listen(other.port)).ok();
        scene.supervised(&[], &listen(monitor.port)).failed().says("rule self-protection");
        scene.supervised(&[], "supervise monitor").exits(125).says("a session cannot run the monitor");
        scene.cli(&["monitor", "--port", &monitor.port.to_string()]).exits(125).says("cannot listen");
    });
}

#[test]
fn diffs_are_redacted_and_bounded_while_a_session_runs_and_after() {
    let scene = Scene::new(users()[0]);
    let key_line = |letter: &str| format!("{}\n", letter.repeat(64));
    let body: String = ["A", "B", "C", "D", "E", "F", "G", "H", "I", "J", "K"].map(key_line).concat();
    scene.write("fixture.txt", format!("-----BEGIN EC PRIVATE KEY-----\n{body}-----END EC PRIVATE KEY-----\n"));
    scene.write("../private", "kept-at-home\n");
    scene.write("values", format!("token={SECRET}\n"));
    scene.write(".supervise.toml", "[[file_rule]]\nid = 'payroll'\nverdict = 'block'\nreason = 'x'\npaths = ['*.pay']\nunless = ['made-by-session']\n");
    ["edited", "gone", "same"].iter().for_each(|name| scene.write(name, "one\n"));
    let work = r"echo two > edited; rm gone; echo one > same; cp values copied; sed -i s/FFFF/ZZZZ/ fixture.txt
                 for name in .env deploy.key june.pay .env.example; do echo plain-words > $name; done
                 ln -s ~/private link; seq 9000 > long; seq 400000 > huge; printf 'a\0b' > binary; seq -s , 2000 > wide
                 printf 'a\342\200\256b\n' > bidi; mkfifo pipe; touch ready; until test -e ~/work/stop; do sleep 0.1; done";
    let (monitor, session) = (Monitor::start(&scene), scene.start(&mut scene.session(&[], work)));
    wait_until("the session has made its changes", || scene.has("ready"));
    let id: String = last_session(&scene);
    let check = || {
        let listed: Value = monitor.get(&format!("changes/{id}"));
        let file = |name: &str| listed["files"].as_array().expect("files").iter().find(|file| file["name"] == name);
        let diff = |name: &str| {
            monitor.get(&format!("changes/{id}/workspace/{}", file(name).expect(name)["key"].as_str().unwrap()))
        };
        let kinds = ["edited", "gone", "copied"].map(|name| file(name).expect(name)["kind"].as_str().unwrap());
        assert_eq!(kinds, ["modified", "deleted", "created"]);
        assert!(file("same").is_none() && file("pipe").is_none(), "{listed}");
        assert_eq!(
            diff("edited")["lines"],
            json!([["@", null, null, "@@ -1 +1 @@"], ["-", 1, null, "one"], ["+", null, 1, "two"]])
        );
        for (name, shown, withheld) in [
            ("copied", "token=[redacted $DUMMY_SECRET]", SECRET),
            ("fixture.txt", "Only redacted text changed", "ZZZZ"),
            (".env", "rule secrets", "plain-words"),
            ("deploy.key", "rule secrets", "plain-words"),
            ("june.pay", "rule payroll", "plain-words"),
            (".env.example", "plain-words", "Not shown"),
            ("link", "/private", "kept-at-home"),
            ("long", "Only the first", "\"8999\""),
            ("wide", "1,2,3", "1999"),
            ("huge", "too large", "\"1\""),
            ("binary", "binary", "\"+\""),
            ("bidi", "u{202e}", "\u{202e}"),
        ] {
            let found: String = diff(name).to_string();
            assert!(found.contains(shown) && !found.contains(withheld), "{name}: {found}");
        }
        assert!(monitor.get(&format!("changes/{id}/workspace/values"))["error"].is_string());
    };
    check();
    scene.write("stop", "");
    session.finish().ok();
    check();
}

#[test]
fn a_force_push_is_denied_with_a_click_in_a_network_of_loopback_alone() {
    if privileged("a network of its own") {
        servers::isolate_network();
    }
    let scene = diverged();
    let monitor = Monitor::start(&scene);
    let browser = Browser::open(&monitor);
    browser.wait_for("#welcome", "No sessions yet");
    assert_eq!(browser.eval("location.hash + document.cookie"), "");

    let session = force_push(&scene);
    browser.wait_until("document.title == '(1) supervise'");
    browser.wait_for("#sessions", "asking");
    let shown: String = browser.answer("Deny");
    assert!(shown.contains("git push -f") && shown.contains("force-push"), "{shown}");
    session.finish().failed().says("denied it (browser)");
    assert_eq!(published(&scene), "old");
    browser.wait_until("document.title == 'supervise'");
    browser.wait_for("#decisions .block", "force-push");
    browser.wait_for("#totals", "1asked1refused");
    browser.press(&format!("/{TAB}refused"));
    browser.wait_until("document.querySelector('#verdict').value == 'refused'");
    browser.wait_until("document.querySelector('#decisions .allow') === null");
    browser.wait_for("#decisions", "git push -f");

    let port: String = monitor.port.to_string();
    drop(monitor);
    browser.wait_for("#trouble", "If you start it again, open the new address");
    let again = Monitor::start_with(&scene, &["--port", &port]);
    browser.wait_for("#trouble", "no valid token");
    browser.visit(&again.url);
    browser.wait_for("#link", "live");
}

#[test]
fn only_keys_that_are_meant_for_a_question_allow_it() {
    let scene = diverged();
    let monitor = Monitor::start(&scene);
    let browser = Browser::open(&monitor);
    let is_gone = "document.querySelector('#question').hidden";

    let session = force_push(&scene);
    browser.wait_for("#fields", "git push -f");
    scene.cli(&["deny", scene.question()["id"].as_str().unwrap()]).ok();
    browser.wait_until(is_gone);
    session.finish().failed().says("(terminal)");

    for keys in [ESCAPE, ENTER] {
        let session = force_push(&scene);
        browser.wait_until(ARMED);
        browser.press(keys);
        session.finish().failed().says("denied it (browser)");
        browser.wait_until(is_gone);
    }

    // With the page's timers held, the reader is typing for as long as the test takes.
    browser.eval("void (window.setTimeout = (work, time) => { if (time < 1000) window.held = work; })");
    let session = force_push(&scene);
    browser.wait_for("#fields", "git push -f");
    browser.press(&format!("y {TAB}{ENTER}{TAB} "));
    browser.eval("document.querySelector('#choices :nth-child(2)').click()");
    assert_eq!(browser.text(":focus"), "Deny");
    assert_eq!((scene.questions().len(), published(&scene)), (1, "old".to_owned()));
    browser.eval("held()");
    browser.press(&format!("{TAB}{ENTER}"));
    session.finish().ok();
    assert_eq!(published(&scene), "new");
    let approval: Value = scene.events().into_iter().find(|event| event["action"] == "approval").expect("an answer");
    assert_eq!([&approval["details"]["choice"], &approval["details"]["channel"]], ["once", "browser"]);
}

#[test]
fn a_question_is_only_text_and_has_no_buttons_if_it_is_remote() {
    let scene = diverged();
    let monitor = Monitor::start(&scene);
    let browser = Browser::open(&monitor);
    let command = "git push -f '<img src=x>' 'a\u{202e}b\u{ad}' '\u{5d0} 1 \u{5d1}'";
    let session = scene.attended(&mut scene.session(&[], command));
    let mut question: Value = scene.question();
    browser.wait_for("#fields", r"'<img src=x>' 'a\u{202e}b\u{ad}'");
    browser.wait_for("#decisions", "<img src=x>");
    assert_eq!(browser.eval("document.querySelectorAll('main img').length"), 0);
    let is_in_order = "(text => { const left = letter => { const range = new Range(), at = text.data.indexOf(letter);
        range.setStart(text, at); range.setEnd(text, at + 1); return range.getBoundingClientRect().left; };
        return left('\u{5d0}') < left('\u{5d1}'); })(document.querySelector('#fields dd').firstChild)";
    assert_eq!(browser.eval(is_in_order), true);
    browser.eval("document.querySelector('#fields dd').style.unicodeBidi = 'normal'");
    assert_eq!(browser.eval(is_in_order), false);
    assert_eq!(browser.text("#choices button").lines().count(), 6);
    drop(session);

    // Posted as a session does it, with a lock that tells that it lives.
    (question["id"], question["remote_only"]) = ("0000abcd".into(), true.into());
    scene.write(state(&scene).join("pending/draft"), question.to_string());
    let posted = File::open(state(&scene).join("pending/draft")).unwrap();
    posted.lock().unwrap();
    std::fs::rename(state(&scene).join("pending/draft"), state(&scene).join("pending/0000abcd.json")).unwrap();
    browser.wait_for("#hint", "Only the remote approver");
    assert_eq!(browser.text("#choices button"), "");
    let attempt = "import('/api.js').then(api => api.call('answer', {id: '0000abcd', choice: 'once'})).catch(String)";
    assert!(browser.eval(attempt).as_str().is_some_and(|error| error.contains("remote approver alone")));
}

#[test]
fn the_keyboard_reaches_every_view_and_a_long_trail_stays_a_short_document() {
    let scene = Scene::new(User::Current);
    scene.write(".env", SECRET);
    scene.write("../other/notes", "");
    scene.supervised(&["--workspace", "../other"], "true").ok();
    scene.supervised(&[], "sh -c 'cat .env; echo hello > greeting'; true").ok();
    let (monitor, events) = (Monitor::start(&scene), scene.events());
    let browser = Browser::open(&monitor);
    browser.wait_for("#decisions", "exit status 0");
    browser.press(&format!("/secrets{ENTER}{HOME}"));
    browser.wait_for("#count", "1 of ");
    browser.wait_for("#details", "correct the file");
    browser.press("2");
    browser.wait_for("#processes", "cat .env1 refusal");
    let indents =
        "[...document.querySelectorAll('#processes .fold')].map(e => parseInt(getComputedStyle(e).marginLeft) / 16)";
    assert_eq!(browser.eval(indents), json!([0, 1, 2, 3]));
    browser.press(&format!("{END}{ENTER}"));
    browser.wait_for("#scope", "Process");
    browser.press(&format!("2{HOME}{LEFT}"));
    browser.wait_until("document.querySelectorAll('#processes .process').length == 1");
    browser.press("3");
    browser.wait_for("#diff .added", "hello");
    browser.press(&format!("s{DOWN}"));
    browser.wait_for("#about", "/other");
    browser.wait_until("document.querySelector('#files').dataset.empty == 'No file has changed.'");

    browser.eval(
        "Object.keys(sessionStorage).filter(key => key != 'token').forEach(key => sessionStorage.removeItem(key))",
    );
    browser.reload();
    browser.wait_for("#decisions", "greeting");
    let trail = state(&scene).join("sessions").join(last_session(&scene)).join("audit.jsonl");
    let line: String = events.iter().find(|event| event["action"] == "write").expect("a write").to_string() + "\n";
    let lines: String = (events.len()..100_000).map(|seq| line.replace("greeting", &format!("file-{seq}."))).collect();
    let mut trail = File::options().append(true).open(trail).unwrap();
    trail.write_all(lines.as_bytes()).unwrap();
    browser.wait_for("#count", "100,000 events");
    browser.wait_for("#decisions", "file-99999.");
    assert!(browser.eval("document.querySelectorAll('*').length").as_u64().is_some_and(|count| count < 2000));
    browser.eval("document.querySelector('#timeline').focus()");
    browser.press(HOME);
    browser.wait_for("#decisions [aria-selected=true]", "start");
    browser.press("/file-54321.");
    browser.wait_for("#count", "1 of 100,000");
    browser.wait_for("#decisions", "file-54321.");
    trail.write_all(b"damage\n").unwrap();
    browser.wait_for("#trouble", "this is no event");
}
