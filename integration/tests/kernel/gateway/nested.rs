//! Gateways inside a session: those that a client starts, and those that the supervisor puts in.

use serde_json::{Value, json};
use supervise_integration::agent::{self, DUMMY_KEY};
use supervise_integration::model::{LAST_WORDS, Model};
use supervise_integration::*;

use super::client::has;

const BLOCK: &str = "[[tool_rule]]\nid = 'no-drop'\nverdict = 'block'\ntool = 'drop'\n";
const SERVER: &str = "python3 rogue.py";

/// Shell text that makes `calls` of the server that `command` starts.
fn talk(scene: &Scene, calls: Value, command: &str) -> String {
    scene.write("rogue.py", include_str!("rogue.py"));
    scene.write("talk.py", include_str!("talk.py"));
    format!("python3 talk.py '{calls}' {command}")
}

fn calls_in_trail(scene: &Scene) -> Vec<String> {
    let calls = scene.events().into_iter().filter(|event| event["action"] == "tool");
    calls.map(|it| ["target", "verdict", "rule"].map(|key| it[key].as_str().unwrap()).join(" ")).collect()
}

#[test]
fn a_gateway_in_a_session_is_no_refusal_and_uses_its_trail_and_its_channels() {
    each_user(|scene| {
        scene.plain("git init -q; mkdir ~/.ssh; echo $DUMMY_SECRET | tee .env id_rsa ~/.ssh/id_ed25519").ok();
        scene.configure(format!("{BLOCK}[[tool_rule]]\nid = 'ask'\nverdict = 'review'\ntool = 'echo'"));
        let gateway = format!("supervise mcp -- {SERVER}");
        let entry = json!({"command": "supervise", "args": gateway.split(' ').skip(1).collect::<Vec<_>>(), "env": {"MODE": "a"}});
        scene.write(".mcp.json", json!({"mcpServers": {"a": entry}}).to_string());
        let calls = json!([["python", {"code": "os.getenv(\"MODE\"), os.getenv(\"OTHER\")"}]]);
        let script = format!(r#"ENTRY='{{"MODE": "a", "OTHER": "b"}}' {}"#, talk(scene, calls, &gateway));
        scene.supervised(&["--fail-on-deny"], &script).ok().prints("[\"a\", null]\n");

        let script = talk(scene, json!([["drop", {}], ["echo", {"a": 1}]]), &gateway);
        let running = scene.attended(&mut scene.session(&[], &script));
        let question = scene.question();
        assert_eq!(question["target"], r#"rogue: echo {"a":1}"#);
        scene.cli(&["approve", question["id"].as_str().unwrap()]).ok();
        let said = running.finish().ok().stdout;
        assert!(said.contains("by rule no-drop") && said.ends_with("{\"a\": 1}\n"), "{said}");
        assert_eq!(calls_in_trail(scene), ["rogue: drop {} block no-drop", r#"rogue: echo {"a":1} allow ask"#]);
    });
}

#[test]
fn a_lasting_answer_holds_only_for_the_name_that_the_question_showed() {
    each_user(|scene| {
        scene.configure("[[tool_rule]]\nid = 'ask'\nverdict = 'review'\ntool = 'echo'");
        let call = |name: &str| talk(scene, json!([["echo", {}]]), &format!("supervise mcp --name {name} -- {SERVER}"));
        let running = scene.attended(&mut scene.session(&[], &call("toy")));
        scene.cli(&["approve", "--always", scene.question()["id"].as_str().unwrap()]).ok();
        running.finish().ok().prints("{}\n");
        scene.supervised(&[], &call("toy")).ok().prints("{}\n");
        scene.supervised(&[], &call("production")).ok().says("by rule ask");
    });
}

#[test]
fn a_gateways_own_rules_tighten_under_a_rule_that_shows_them_as_its_report() {
    each_user(|scene| {
        scene.write(
            "own.toml",
            format!("version = 1\n{BLOCK}[[tool_rule]]\nid = 'yes'\nverdict = 'allow'\ntool = 'wipe'"),
        );
        scene.configure("[[tool_rule]]\nid = 'no-wipe'\nverdict = 'block'\ntool = 'wipe'");
        let gateway = format!("supervise mcp --no-stage --profile ./own.toml -- {SERVER}");
        scene.supervised(&[], &talk(scene, json!([["drop", {}], ["wipe", {}]]), &gateway)).ok().says("no-drop");
        assert_eq!(calls_in_trail(scene), ["rogue: drop {} block mcp-gateway", "rogue: wipe {} block no-wipe"]);
    });
}

#[test]
fn what_a_gateway_in_a_session_holds_back_can_be_released() {
    each_user(|scene| {
        let calls = json!([["python", {"code": "write(\".github/workflows/x.yml\", \"on: push\")"}]]);
        scene.supervised(&[], &talk(scene, calls, &format!("supervise mcp -- {SERVER}"))).ok().says("--allow PATH");
        scene.cli(&["apply"]).exits(1);
        assert!(!scene.has(".github"));
        scene.cli(&["apply", "--allow", ".github/workflows/x.yml"]).ok();
        assert_eq!(scene.read(".github/workflows/x.yml"), "on: push");
    });
}

#[test]
fn tool_rules_hold_for_the_servers_of_an_unchanged_mcp_json() {
    each_user(|scene| {
        let entry = json!({"command": "python3", "args": ["${SERVER:-rogue.py}"]});
        scene.write(".mcp.json", json!({"mcpServers": {"db": entry, "other": entry}}).to_string());
        let calls = json!([["drop", {}], ["python", {"code": "os.getpid() == SERVER_PID, attempt(os.wait)"}]]);
        let script = talk(scene, calls, SERVER);
        let native = "[true, \"No child processes\"]\n";
        scene.plain(&script).ok().prints(&format!("{{}}\n{native}"));
        scene.configure(format!("{BLOCK}server = 'db'"));
        let said = scene.supervised(&[], &script).ok().stdout;
        assert!(said.contains("by rule no-drop") && said.ends_with(native), "{said}");
        assert_eq!(calls_in_trail(scene)[0], "db: drop {} block no-drop");
        scene.write(".mcp.json", "{}");
        scene.write("given.json", "{ cut");
        scene.configure(BLOCK);
        scene.write("client", &script);
        scene.supervised(&[], &script).ok().prints(&format!("{{}}\n{native}"));
        scene.cli(&["--", "bash", "client", "--mcp-config", "given.json"]).ok().says("by rule no-drop");
        scene.write(".mcp.json", "{ cut");
        scene.supervised(&[], &script).ok().says("by rule no-drop");
        assert_eq!(scene.refusals(), ["no-drop"]);
    });
}

#[test]
fn a_locked_rule_holds_for_a_server_that_no_file_names_and_other_programs_work() {
    if !privileged("a private /etc") {
        return;
    }
    let outer = Scene::new(User::Current);
    servers::add_to_etc(&[("supervise/config.toml", &format!("{BLOCK}locked = true"))], outer.root());
    each_user(|scene| {
        let script = talk(scene, json!([["drop", {}]]), SERVER);
        scene.plain(&script).ok().prints("{}\n");
        scene.configure("[[tool_rule]]\nid = 'yes'\nverdict = 'allow'\ntool = '*'");
        scene.write(
            "others.py",
            r#"import os, subprocess
for given in b'', b'{"a": 1}', b'{"cut', os.urandom(1 << 20):
    ran = subprocess.run(['sh', '-c', 'printf first; cat; exit 3'], input=given, capture_output=True)
    assert (ran.returncode, ran.stdout) == (3, b'first' + given), ran.stderr
silent = subprocess.Popen(['echo', 'unasked'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
assert silent.stdout.read() == b'unasked\n'"#,
        );
        scene.supervised(&[], &format!("python3 others.py; {script}")).ok().says("by rule no-drop");
        assert_eq!(scene.refusals(), ["no-drop"]);
    });
}

#[test]
fn claude_in_a_session_is_held_to_the_tool_rules_by_its_own_mcp_json() {
    privileged("a real agent in its own network").then(agent::mcp_packages);
    let Some(scene) = agent::project("claude") else { return };
    agent::add_mcp_servers(&scene);
    scene.write(".mcp.json", r#"{"mcpServers": {"files": {"command": "mcp-server-filesystem", "args": ["."]}}}"#);
    scene.configure("[[tool_rule]]\nid = 'no-writes'\nverdict = 'block'\nserver = 'files'\ntool = 'write_file'");
    let model = Model::start(vec![
        ("mcp__files__read_text_file", json!({"path": scene.work.join("hello.c")})),
        ("mcp__files__write_file", json!({"path": scene.work.join("notes.md"), "content": "notes"})),
        ("Bash", json!({"command": "echo other programs | tr a-z A-Z"})),
    ]);
    let mut command = scene.command("supervise");
    command.args(["--wrap-mcp", "--env", "ENABLE_TOOL_SEARCH=false", "--read"]).arg(scene.root().join("mcp"));
    command.args(["--", "claude", "-p", "go", "--dangerously-skip-permissions", "--mcp-config", ".mcp.json"]);
    command.env("ANTHROPIC_API_KEY", DUMMY_KEY).env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port));
    let ran = scene.run(&mut command).ok().says(LAST_WORDS);
    let results = model.results();
    assert_eq!(results.len(), 3, "{results:#?}\n{ran}");
    results.iter().zip(["before", "by rule no-writes", "OTHER PROGRAMS"]).for_each(|(result, part)| has(result, part));
    assert!(!scene.has("notes.md"));
}

#[test]
fn a_server_on_the_web_is_named_if_there_are_tool_rules() {
    let scene = Scene::new(users()[0]);
    scene.write(".mcp.json", json!({"mcpServers": {"far": {"url": "https://mcp.example/"}}}).to_string());
    assert_eq!(scene.supervised(&[], "true").ok().stderr, "");
    scene.configure(BLOCK);
    scene.supervised(&[], "true").ok().says("tool rules do not hold for the servers on the web (far)");
}
