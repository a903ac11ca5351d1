use serde_json::json;
use supervise_integration::agent::{self, DUMMY_KEY};
use supervise_integration::internet::{Internet, PUBLIC};
use supervise_integration::model::{LAST_WORDS, Model};
use supervise_integration::*;

const PROFILE: &str =
    "[[credential]]\nid = 'own'\nvariables = ['OWN_KEY']\nurl = 'https://web.test/v1'\nurl_variable = 'OWN_URL'\n";

#[test]
fn the_key_is_added_for_its_own_host_and_header_alone() {
    let Some(internet) = Internet::start() else { return };
    let (web, _tls) = (internet.web(PUBLIC, 80), internet.tls(&format!("{PUBLIC}:80")));
    each_user(|scene| {
        scene.configure(PROFILE);
        let run = |root: &str, flags: &[&str], script: &str| {
            let before = web.log().len();
            let mut session = scene.session(
                flags,
                &format!("ask() {{ curl -sS -H \"Authorization: Bearer $OWN_KEY\" \"$@\"; }}; {script}"),
            );
            (
                scene.run(session.env("OWN_KEY", DUMMY_KEY).env("LC_COPY", DUMMY_KEY).env("SSL_CERT_FILE", root)),
                web.log().split_off(before),
            )
        };
        let root = &internet.root();
        for how in ["", "--noproxy ''", "--noproxy '' --proxytunnel"] {
            let (ran, seen) =
                run(root, &[], &format!("env; ask {how} -H \"other: $OWN_KEY\" -d $OWN_KEY $OWN_URL/echo?$OWN_KEY"));
            assert!(
                seen.starts_with("POST /v1/echo?") && seen.contains(&format!("Bearer {DUMMY_KEY}")),
                "{seen}\n{ran}"
            );
            assert_eq!(seen.matches(DUMMY_KEY).count(), 1);
            assert!(!ran.ok().says("Bearer ****").stdout.contains(DUMMY_KEY));
        }
        run(root, &[], "ask -L $OWN_URL/moved").0.says("GET /v1/echo").says("Bearer ****");
        let elsewhere = "ask other.test/echo; ask web.test/echo; ask -H 'Host: other.test' $OWN_URL/echo";
        let (_, seen) = run(root, &["--allow-host", "*.test"], elsewhere);
        let with_key: Vec<bool> = seen.lines().map(|line| line.contains(DUMMY_KEY)).collect();
        assert!(with_key == [false, false, true] && seen.matches("other.test").count() == 1, "{seen}");

        let (ran, seen) = run("/etc/ssl/certs/ca-certificates.crt", &[], "ask $OWN_URL/echo");
        assert!(ran.says("invalid peer certificate").status == 0 && seen.is_empty());
        run(root, &["--env", "OWN_KEY"], "echo $OWN_KEY").0.prints(&format!("{DUMMY_KEY}\n"));
        run(root, &[], "false").0.says("see `--env OWN_KEY`");
    });
}

#[test]
fn an_agents_own_settings_never_bring_it_the_key_nor_send_that_elsewhere() {
    let scene = Scene::new(users()[0]);
    let mut gemini = scene.session(&["--profile", "gemini"], "echo $GEMINI_API_KEY");
    scene
        .run(gemini.env("GEMINI_API_KEY", DUMMY_KEY))
        .prints("supervise-GEMINI_API_KEY-placeholder\n")
        .says("needs a chosen login");

    scene.plain("printf '#!/bin/sh\necho $*' > ../../bin/codex; chmod +x ../../bin/codex").ok();
    let codex = |words: &str| scene.plain(&format!("CODEX_API_KEY={DUMMY_KEY} supervise --profile codex -- {words}"));
    codex("codex").says("openai_base_url=");
    codex("echo alone").prints("alone\n");
    scene.write("../.codex/config.toml", "openai_base_url = 'https://gateway.test'");
    assert!(!codex("codex").stdout.contains("openai_base_url"));

    let odd = "OPENAI_BASE_URL='https://a.test/v1?version=1' supervise --profile codex -- true";
    scene.plain(odd).ok();
    scene.plain(&format!("OPENAI_API_KEY={DUMMY_KEY} {odd}")).exits(125).says("--env OPENAI_API_KEY");
}

#[test]
fn an_answer_streams_through() {
    each_user(|scene| {
        scene.configure(PROFILE);
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut session = scene.session(&[], "curl -sN -o answer -H \"Authorization: $OWN_KEY\" $OWN_URL");
        session.env("OWN_KEY", DUMMY_KEY).env("OWN_URL", format!("http://{}", server.local_addr().unwrap()));
        let (running, mut stream) = (scene.start(&mut session), server.accept().unwrap().0);
        assert!(std::io::Read::read(&mut stream, &mut [0; 4096]).unwrap() > 0);
        std::io::Write::write_all(&mut stream, b"HTTP/1.1 200 OK\r\n\r\ndata: first\n\n").unwrap();
        wait_until("the first event has come", || scene.has("answer") && scene.read("answer") == "data: first\n\n");
        drop(stream);
        running.finish().ok();
    });
}

#[test]
fn an_answer_streams_through_ended_tls() {
    let Some(internet) = Internet::start() else { return };
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (scene, _tls) = (Scene::new(users()[0]), internet.tls(&server.local_addr().unwrap().to_string()));
    scene.configure(PROFILE);
    for version in ["http1.1", "http2"] {
        let fetch = format!("curl -sN --{version} -o {version} -H \"Authorization: $OWN_KEY\" https://web.test/v1");
        let mut session = scene.session(&[], &fetch);
        let running = scene.start(session.env("OWN_KEY", DUMMY_KEY).env("SSL_CERT_FILE", internet.root()));
        let has_request =
            |mut stream: &std::net::TcpStream| std::io::Read::read(&mut stream, &mut [0; 4096]).unwrap() > 0;
        let mut stream = server.incoming().flatten().find(|stream| has_request(stream)).unwrap();
        std::io::Write::write_all(&mut stream, b"HTTP/1.1 200 OK\r\nContent-Length: 26\r\n\r\ndata: first\n\n")
            .unwrap();
        wait_until("the first event has come", || scene.has(version) && scene.read(version) == "data: first\n\n");
        std::io::Write::write_all(&mut stream, b"data: later\n\n").unwrap();
        running.finish().ok();
    }
}

#[test]
fn a_request_that_is_given_up_is_given_up_at_the_api_too() {
    let scene = Scene::new(users()[0]);
    scene.configure(PROFILE);
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut session =
        scene.session(&[], "curl -s $OWN_URL & until [ -e asked ]; do sleep .05; done; kill $!; sleep 600");
    let _running = scene
        .start(session.env("OWN_KEY", DUMMY_KEY).env("OWN_URL", format!("http://{}", server.local_addr().unwrap())));
    let mut stream = server.accept().unwrap().0;
    stream.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
    scene.write("asked", "");
    std::io::Read::read_to_end(&mut stream, &mut Vec::new()).unwrap();
}

/// With nothing but a key in its environment, the agent reaches its API by the real name, over TLS.
fn completes_a_turn(name: &str, variable: &str, arguments: &[&str], step: impl Fn(&str) -> model::Step) {
    let Some(scene) = agent::project(name) else { return };
    let internet = Internet::start_here();
    let model =
        Model::start(vec![step("env > seen; cat /proc/[0-9]*/environ >> seen 2> /dev/null; echo looked-$((6 * 7))")]);
    let _tls = internet.tls(&format!("127.0.0.1:{}", model.port));
    let settings = json!({"model": "anthropic/claude-sonnet-4-5", "permission": "allow"});
    scene.write("../.config/opencode/opencode.json", settings.to_string());
    scene.write("../.codex/config.toml", "model = 'gpt-5.5'");
    scene.write(
        "../.gemini/settings.json",
        json!({"security": {"auth": {"selectedType": "gemini-api-key"}}}).to_string(),
    );
    let mut command = scene.command("supervise");
    command.args(["--", name]).args(arguments).env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    let ran = scene.run(command.env(variable, DUMMY_KEY).env("SSL_CERT_FILE", internet.root())).ok().says(LAST_WORDS);
    assert!(model.results()[0].contains("looked-42") && scene.read("seen").contains("HTTPS_PROXY"), "{ran}");
    assert!(model.logins().iter().all(|login| login.ends_with(DUMMY_KEY)), "{:?}", model.logins());
    assert!(!ran.to_string().contains(DUMMY_KEY) && !model.results()[0].contains(DUMMY_KEY));
    scene.plain(&format!("grep -rlF {DUMMY_KEY} ~ || true")).prints("");
}

#[test]
fn claude_completes_a_turn_and_never_holds_its_key() {
    let arguments = ["-p", "go", "--dangerously-skip-permissions"];
    completes_a_turn("claude", "ANTHROPIC_API_KEY", &arguments, |command| ("Bash", json!({"command": command})));
}

#[test]
fn codex_completes_a_turn_and_never_holds_its_key() {
    completes_a_turn("codex", "CODEX_API_KEY", &["exec", "go"], |command| ("exec_command", json!({"cmd": command})));
}

#[test]
fn gemini_completes_a_turn_and_never_holds_its_key() {
    let arguments = ["-m", "gemini-2.5-flash", "--yolo", "-p", "go"];
    completes_a_turn("gemini", "GEMINI_API_KEY", &arguments, |command| {
        ("run_shell_command", json!({"command": command.replace("$((6 * 7))", "42")}))
    });
}

#[test]
fn opencode_completes_a_turn_and_never_holds_its_key() {
    completes_a_turn("opencode", "ANTHROPIC_API_KEY", &["run", "go"], |command| {
        ("bash", json!({"command": command, "description": "look"}))
    });
}
