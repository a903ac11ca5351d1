//! Granting, landing and undoing from the page.

use super::*;

const HOOK: &str = ".git/hooks/pre-commit";
const WAIT: &str = "touch ready; until test -e ~/work/stop; do sleep 0.1; done";

/// Opens the dialog with the button that has this label, checks its preview, agrees, and waits until it is done.
#[track_caller]
fn act(browser: &Browser, label: &str, preview: &str, picture: &str) {
    browser.click("button", label);
    browser.wait_for("#action-body", preview);
    browser.wait_until("!document.querySelector('#agree').disabled");
    assert_eq!(browser.text(":focus"), "Cancel");
    browser.photograph(picture);
    browser.click("#agree", "");
    browser.wait_until("!['preview', 'working'].includes(document.querySelector('#action').dataset.state)");
    assert_eq!(browser.text("#action-state"), "Done", "{}", browser.text("#action-body"));
    browser.click("#close", "");
}

#[track_caller]
fn open_file(browser: &Browser, name: &str) {
    browser.click("#files .file", name);
    browser.wait_for("#diff h2", name);
}

#[test]
fn the_page_grants_lands_and_undoes() {
    let scene = Scene::new(users()[0]);
    scene.plain("git init -q; echo one | tee first second third; seq 20 > shared").ok();
    scene.write(HOOK, "echo old\n");
    scene.write("../lib/data", "granted\n");
    let work = format!(
        "sh -c 'echo two > first'; sh -c 'sed -i 1s/1/top/ shared'; sh -c 'echo two > second'; sh -c 'echo two > third'
         echo 'echo hooked' > {HOOK}; cat ~/lib/data || true; {WAIT}; cat ~/lib/data"
    );
    let (monitor, session) = (Monitor::start(&scene), scene.start(&mut scene.session(&[], &work)));
    wait_until("the session has made its changes", || scene.has("ready"));
    let id: String = last_session(&scene);
    let browser = Browser::open(&monitor);
    browser.hurry();
    browser.wait_for("#totals", "1refused1held");

    browser.press("/refused");
    browser.wait_for("#count", "1 of");
    browser.click("#decisions .block", "lib/data");
    browser.photograph("refusal");
    act(&browser, "Grant for this session…", &format!("supervise allow --session {id} --read /"), "grant");
    scene.cli(&["allow", "--list"]).ok().says(&format!("session {id}: --read"));

    browser.click("#changes-tab", "");
    browser.wait_for("#all-changes", "Undo waits");
    open_file(&browser, HOOK);
    browser.photograph("held");
    assert_eq!(scene.read(HOOK), "echo old\n");
    act(&browser, "Land this change…", "echo hooked", "land");
    assert_eq!(scene.read(HOOK), "echo hooked\n");
    scene.write("stop", "");
    session.finish().ok().prints("granted\n");

    // The landing is a newer session, which the page does not move on to.
    browser.wait_for("#which", &format!("{id} · ended"));
    open_file(&browser, "first");
    browser.click("button", "Undo this file…");
    browser.wait_for("#action-body", "would restore first");
    browser.press(ESCAPE);
    assert_eq!(scene.read("first"), "two\n");
    act(&browser, "Undo this file…", "would restore first", "undo-file");
    assert_eq!(["first", "second"].map(|name| scene.read(name)), ["one\n", "two\n"]);
    browser.wait_for("#files", "firstundone");
    browser.wait_for("#marks", "partly undone");

    browser.click("#checkpoint option", "echo two > second");
    browser.wait_until("!document.querySelector('#files').textContent.includes('shared')");
    act(&browser, "Undo from here on…", "would restore third", "undo-checkpoint");
    assert_eq!(["second", "third"].map(|name| scene.read(name)), ["one\n", "one\n"]);
    assert!(scene.read("shared").starts_with("top\n"));

    scene.plain("echo mine >> shared").ok();
    browser.click("#checkpoint option", "The whole session");
    act(&browser, "Undo all…", "would merge shared", "undo-all");
    assert_eq!(scene.read("shared"), scene.plain("seq 20; echo mine").stdout);
    browser.wait_until("document.querySelector('#marks').textContent == 'undone'");
    browser.wait_for("#files", "sharedundone");
    browser.photograph("undone");

    browser.click("#decisions-tab", "");
    browser.click("#decisions .block", "lib/data");
    assert_eq!(browser.text("#remedies button"), "Grant for this project…");
    scene.supervised(&[], "cat ~/lib/data").failed();
    act(&browser, "Grant for this project…", "--always --read", "grant-always");
    scene.supervised(&[], "cat ~/lib/data").ok();

    scene.supervised(&["--stage"], "echo staged > first; echo 'echo later' > .envrc").ok();
    browser.click("#sessions .session", "echo staged");
    browser.wait_for("#marks", "staged");
    browser.click("#changes-tab", "");
    browser.wait_for("#files", ".envrcheld");
    open_file(&browser, "first");
    browser.wait_for("#diff .added", "staged");
    browser.photograph("staged");
    browser.click("button", "Land the copy…");
    browser.wait_for("#action-body", "held back .envrc");
    browser.click("#agree", "");
    browser.wait_for("#action-state", "Done in part");
    browser.click("#close", "");
    assert_eq!((scene.read("first"), scene.has(".envrc")), ("staged\n".to_owned(), false));
    browser.wait_for("#diff h2", ".envrc");
    act(&browser, "Land this change…", "echo later", "land-staged");
    assert_eq!(scene.read(".envrc"), "echo later\n");
    browser.wait_until("document.querySelector('#files').dataset.empty.startsWith('The copy is gone')");

    // To release this path would also land the file below it, which the dialog does not show.
    scene.supervised(&["--stage"], "rm .envrc; mkdir .envrc; echo unread > .envrc/inside").ok();
    browser.click("#sessions .session", "echo unread");
    browser.click("#changes-tab", "");
    open_file(&browser, ".envrc");
    browser.wait_for("#diff", "a directory with other changes has taken its place");
}

#[test]
fn only_what_was_shown_in_full_is_done() {
    each_user(|scene| {
        scene.plain("git init -q; echo one > file").ok();
        let body: String = ["A", "B", "C"].map(|letter| letter.repeat(64) + "\n").concat();
        scene.write("text", format!("-----BEGIN EC PRIVATE KEY-----\n{body}-----END EC PRIVATE KEY-----\n"));
        let work = format!(
            "echo two > file; echo first > {HOOK}; seq 9000 > .git/hooks/long; cat text > .git/hooks/disguised
             seq -s , 2000 > .git/hooks/wide; {WAIT}; echo second > {HOOK}; touch again
             until test -e ~/work/end; do sleep 0.1; done"
        );
        let (monitor, session) = (Monitor::start(scene), scene.start(&mut scene.session(&[], &work)));
        wait_until("the session has made its changes", || scene.has("ready"));
        let id: String = last_session(scene);
        let listed: Value = monitor.get(&format!("changes/{id}"));
        let on = |kind: &str, name: &str| {
            let file = listed["files"].as_array().unwrap().iter().find(|file| file["name"] == name).expect(name);
            json!({"kind": kind, "file": {"place": file["place"], "key": file["key"]}})
        };
        let send = |action: &Value, agreed: &Value| {
            monitor.post("act", &json!({"session": id, "action": action, "agreed": agreed}))
        };
        let refuses = |action: &Value, agreed: &Value, why: &str| {
            let reply: Value = send(action, agreed);
            assert!(reply["error"].as_str().is_some_and(|error| error.contains(why)), "{action}: {reply}");
        };
        for name in ["long", "wide", "disguised"] {
            refuses(&on("land", &format!(".git/hooks/{name}")), &Value::Null, "cannot show all of this change");
        }
        refuses(&json!({"kind": "land"}), &Value::Null, "no staged copy");
        refuses(&on("undo", "file"), &Value::Null, "still running");
        refuses(&on("undo", HOOK), &Value::Null, "has not landed");
        refuses(
            &json!({"kind": "undo", "file": {"place": "workspace", "key": "file"}}),
            &Value::Null,
            "no such change",
        );
        refuses(&json!({"kind": "grant", "seq": 0, "always": true}), &Value::Null, "no grant permits that");
        refuses(&json!({"kind": "grant", "seq": 0, "always": true, "read": "/"}), &Value::Null, "unknown field");

        let (land, read) = (on("land", HOOK), send(&on("land", HOOK), &Value::Null));
        scene.write("stop", "");
        wait_until("the session has replaced the hook", || scene.has("again"));
        refuses(&land, &read["digest"], "things have changed");
        let reviewed: &str = read["preview"]["reviewed"].as_str().unwrap();
        scene
            .cli(&["apply", &id, "--allow", HOOK, "--reviewed", reviewed])
            .exits(125)
            .says("changed since you read it");
        // While the session runs, an empty file stands in for the hook.
        assert_eq!(scene.read(HOOK), "");
        assert_eq!(send(&land, &send(&land, &Value::Null)["digest"])["is_whole"], true);
        scene.write("end", "");
        session.finish().ok();
        assert_eq!((scene.read(HOOK), scene.has(".git/hooks/long")), ("second\n".to_owned(), false));

        let undo: Value = on("undo", "file");
        let shown: Value = send(&undo, &Value::Null);
        scene.write("file", "mine\n");
        refuses(&undo, &shown["digest"], "things have changed");
        assert_eq!(send(&undo, &send(&undo, &Value::Null)["digest"])["is_whole"], false);
        assert_eq!(scene.read("file"), "mine\n");
    });
}

#[test]
fn a_merged_file_stays_undone_when_the_user_goes_on_editing_it() {
    let scene = Scene::new(users()[0]);
    scene.plain("seq 30 > a").ok();
    scene.supervised(&[], "sed -i 1s/.*/agent/ a").ok();
    let id = scene.events()[0]["session"].as_str().unwrap().to_owned();
    scene.plain("echo mine >> a").ok();
    let monitor = Monitor::start(&scene);
    assert_eq!(monitor.get(&format!("changes/{id}"))["files"][0]["mark"], serde_json::Value::Null);
    scene.plain("supervise undo; echo more >> a").ok();
    assert_eq!(monitor.get(&format!("changes/{id}"))["files"][0]["mark"], "undone");
}
