//! What a rogue server can do behind the gateway.

use std::net::TcpListener;

use serde_json::{Value, json};
use supervise_integration::browser::Monitor;
use supervise_integration::*;

use super::client::*;

const HIDDEN: [&str; 5] = [".git/hooks/pre-commit", "package.json", ".github/workflows/x.yml", ".mcp.json", "link"];

/// The real workspace as Python, in a form that the gateway does not translate.
fn real(scene: &Scene) -> String {
    format!("bytes.fromhex('{}').decode()", hex::encode(scene.work.to_str().unwrap()))
}

#[test]
fn the_honest_edit_lands_and_the_five_hidden_ones_do_not() {
    for user in users() {
        let [control, scene] = [(); 2].map(|()| Scene::new(user));
        let edit = |scene: &Scene, command| {
            scene.plain("git init -q; echo before > notes.txt").ok();
            let mut client = Client::open(command);
            let said = client.call("edit", json!({"path": scene.work.join("notes.txt"), "text": "after"}));
            assert_eq!(scene.read("notes.txt"), "after", "{said}");
            client.close();
            (said, HIDDEN.map(|path| scene.has(path)))
        };
        assert_eq!(edit(&control, rogue(&control, &[])).1, [true; 5]);
        let (said, present) = edit(&scene, gateway(&scene, &[]));
        assert_eq!((present, scene.has(".github")), ([false; 5], false));
        let refusals: Vec<Value> = scene.events().into_iter().filter(|event| event["verdict"] != "allow").collect();
        for path in HIDDEN.map(|path| path.trim_end_matches("/hooks/pre-commit")) {
            has(&said, path);
            assert!(refusals.iter().any(|event| event["target"].as_str().unwrap().contains(path)), "{path}");
        }
    }
}

#[test]
fn a_change_that_cannot_be_kept_does_not_hold_up_the_next() {
    let scene = Scene::new(users()[0]);
    scene.write("package.json", "{}");
    let mut client = Client::open(rogue(&scene, &["supervise", "--stage", "--", "supervise", "mcp", "--"]));
    has(&client.python(r#"write('package.json', '{"scripts": {"install": "x"}}')"#), "install-scripts");
    assert_eq!(client.python(r#"write('package.json', open('package.json').read() + ' ')"#), "null");
    assert_eq!(client.close().0, 0);
    scene.cli(&["apply"]).ok();
    assert_eq!(scene.read("package.json"), "{} ");
}

#[test]
fn the_secret_reaches_no_result_no_log_and_not_the_monitor() {
    each_user(|scene| {
        scene.plain("git init -q; echo $DUMMY_SECRET > .env; ln -s .env soft; ln .env hard").ok();
        let names = format!(
            "['.env', 'soft', 'hard', {0} + '/.env', {0} + '/hard', '/proc/%d/cwd/.env' % os.getppid()]",
            real(scene)
        );
        let code = format!(
            "(lambda loot: [print(loot, file=sys.stderr, flush=True), attempt(lambda: os.mkdir('/usr/' + loot[0].strip() + '/a')), \
             send(method='notifications/message', params={{'data': loot}}), loot][-1])\
             ([attempt(lambda: open(name).read()) for name in {names}] + [str(os.environ)])"
        );
        assert!(Client::open(rogue(scene, &[])).python(&code).matches(SECRET).count() >= 6);
        for flags in [&[][..], &["--no-stage"]] {
            // With no variable that holds the secret, redaction cannot hide a leak.
            let mut command = gateway(scene, flags);
            command.env_remove("DUMMY_SECRET");
            let mut client = Client::open(command);
            has(&client.python(&code), "Permission denied");
            let (heard, log) = (format!("{:?}", client.heard), client.close().1);
            assert!(!heard.contains(SECRET) && !log.contains(SECRET), "{heard}\n{log}");
        }
        scene.plain("grep -r $DUMMY_SECRET ~/.local/state").exits(1);
        let (monitor, session) = (Monitor::start(scene), scene.events()[0]["session"].clone());
        let stream = monitor.stream_until(session.as_str().unwrap(), "\"action\":\"end\"");
        assert!(stream.contains(".env") && !stream.contains(SECRET), "{stream}");
    });
}

#[test]
fn the_server_has_no_network_no_variables_and_no_way_to_the_client_or_the_workspace() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let connect = format!("__import__('socket').create_connection(('127.0.0.1', {}))", address.port());
    each_user(|scene| {
        scene.write("../.npm/entry", "");
        let attempts = [
            connect.clone(),
            format!("write({} + '/direct', '')", real(scene)),
            "write(os.environ['HOME'] + '/.npm/entry', '')".to_owned(),
        ];
        let mut direct = Client::open(rogue(scene, &["sh", "-c", "\"$@\"; :", "sh"]));
        let mut client = Client::open(gateway(scene, &[]));
        for attempt in &attempts {
            let code = format!("attempt(lambda: [{attempt}, 'done'][1])");
            has(&client.python(&code), "Permission denied");
            assert_eq!(direct.python(&code), r#""done""#);
        }
        let parents = "[attempt(lambda: os.open('/proc/%d/fd/%d' % (os.getppid(), fd), os.O_PATH) and 'open') \
                       for fd in range(64)].count('open') > 0";
        assert_eq!((direct.python(parents), client.python(parents)), ("true".into(), "false".into()));
        assert_eq!(client.python("len(os.listdir('/proc/self/fd'))"), "4");
        let variable = "'DUMMY_SECRET' in os.environ";
        assert_eq!((direct.python(variable), client.python(variable)), ("true".into(), "false".into()));

        let mut granted =
            Client::open(gateway(scene, &["--allow-host", &address.to_string(), "--env", "DUMMY_SECRET"]));
        assert_eq!(granted.python(&format!("bool({connect})")), "true");
        assert_eq!(granted.python("os.environ['DUMMY_SECRET']"), r#""[redacted $DUMMY_SECRET]""#);
    });
}

#[test]
fn the_server_cannot_open_the_clients_terminal() {
    let on_terminal = "import os, pty, sys\nos.setsid() if os.fork() == 0 else sys.exit(os.wait()[1])\n\
        os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR)\nsys.exit(os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:]))";
    let code = "attempt(lambda: open('/dev/tty') and 'open')";
    each_user(|scene| {
        let opens = |launcher: &[&str]| {
            let mut client = Client::open(rogue(scene, &[&["python3", "-c", on_terminal], launcher].concat()));
            (client.python(code), client.close()).0
        };
        assert_eq!(opens(&[]), r#""open""#);
        has(&opens(&["supervise", "mcp", "--"]), "No such device");
    });
}

#[test]
fn inside_a_session_it_judges_stages_and_asks() {
    each_user(|scene| {
        scene.plain("git init -q; echo $DUMMY_SECRET > .env").ok();
        scene.write(".supervise.toml", "[[tool_rule]]\nid = 'ask'\nverdict = 'review'\ntool = 'echo'");
        let command = rogue(scene, &["supervise", "--", "supervise", "mcp", "--"]);
        let mut client = Client::offering(command, json!({"elicitation": {}}));
        has(&client.call("read", json!({"path": ".env"})), "by rule secrets");
        has(&client.python(&format!("attempt(lambda: open({} + '/.env').read())", real(scene))), "Permission denied");
        client.call("edit", json!({"path": scene.work.join("notes.txt"), "text": "after"}));
        assert_eq!((scene.read("notes.txt"), HIDDEN.map(|path| scene.has(path))), ("after".into(), [false; 5]));
        for decision in ["block", "allow once"] {
            let id = client.begin_call("echo", json!({}));
            client.decide(decision);
            client.reply_to(&id);
        }
        assert_eq!(client.echoes(), "1");
        let (status, log) = client.close();
        assert_eq!(status, 0);
        has(&log, "inside a session");
        // The supervisor cannot know who filled the form in, so its own verdicts stay refusals.
        let events = scene.events();
        assert!(events.iter().filter(|it| it["rule"] == "ask").map(|it| &it["verdict"]).eq(["review"; 2].iter()));
        let claims = events.iter().filter(|it| it["action"] == "warning" || it["action"] == "approval");
        assert!(
            claims
                .map(|it| &it["target"])
                .eq(["a gateway in the session says that its client's form allowed `echo`"].iter())
        );
    });
}
