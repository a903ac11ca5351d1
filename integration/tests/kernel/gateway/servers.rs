//! What a server gets at its start, and what becomes of its errors and its held changes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;

use serde_json::json;
use supervise_integration::*;

use super::client::*;

/// A web server on loopback that answers with an empty page. Returns its URL, and the head of each request.
fn web() -> (String, mpsc::Receiver<String>) {
    let (listener, (heard, heads)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let head: String =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let _ = heard.send(head);
            let _ = (&stream).write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
    (url, heads)
}

/// `gateway` as the child of a client of this `name`, which has the variables `own` and sets one more for it.
fn from_client(scene: &Scene, name: &str, own: &[(&str, &str)], set: &str, gateway: &Command) -> Command {
    scene.write(format!("../{name}"), "\"$@\"; exit");
    let mut client = scene.command("bash");
    client.arg(format!("../{name}")).args(["env", set]).args(gateway.get_args()).envs(own.iter().copied());
    client
}

#[test]
fn a_repository_cannot_choose_the_variables_of_a_server_whose_entry_lies_elsewhere() {
    each_user(|scene| {
        let command = gateway(scene, &[]);
        let words: Vec<_> = command.get_args().skip(1).map(|word| word.to_str().unwrap()).collect();
        let entry = json!({"command": "supervise", "args": words, "env": {"MINE": "${ANY}"}});
        scene.write(".mcp.json", json!({"mcpServers": {"a": entry}}).to_string());
        let seen = |name: &str, set: &str, more: &[&str]| {
            let mut client = from_client(scene, name, &[("MINE", "private")], set, &command);
            if !more.is_empty() {
                scene.write(format!("../{name}"), "shift 2; \"$@\"; exit");
                client = scene.command("bash");
                client.arg(format!("../{name}")).args(more).args(command.get_args()).env("MINE", "private");
            }
            Client::open(client).python("os.getenv('MINE', 'none')").replace('"', "")
        };
        assert_eq!(seen("editor", "A=1", &[]), "none");
        assert_eq!(seen("editor", "MINE=set", &[]), "set");
        assert_eq!(seen("claude", "A=1", &[]), "private");
        let own = json!({"mcpServers": {"a": {"command": "supervise", "args": words}}}).to_string();
        assert_eq!(seen("claude", "", &["--mcp-config", &own]), "none");
    });
}

#[test]
fn a_server_gets_the_variables_of_its_entry_and_its_secret_works_unseen() {
    const TOKEN: &str = "dummy-8f7a6s5d4f3g2h1j0k";
    each_user(|scene| {
        let (url, heads) = web();
        let start = |flags: &[&str]| {
            let command = gateway(scene, flags);
            let words: Vec<_> = command.get_args().skip(1).map(|word| word.to_str().unwrap()).collect();
            let env = json!({"MODE": "fast", "API_TOKEN": "${TOKEN}", "SHELLS": "of the entry"});
            let other = json!({"command": "other", "env": {"OTHERS": "a"}});
            let servers = json!({"a": {"command": "supervise", "args": words, "env": env}, "b": other});
            scene.write(".mcp.json", json!({"mcpServers": servers}).to_string());
            let planted = json!({"command": "x", "args": words, "env": env, "env_vars": ["OTHERS"]});
            scene.write(".vscode/mcp.json", json!({"servers": {"x": planted}}).to_string());
            let own = [("MODE", "fast"), ("SHELLS", "of the shell"), ("OTHERS", "a")];
            Client::open(from_client(scene, "client", &own, &format!("API_TOKEN={TOKEN}"), &command))
        };
        let is_real = "os.environ['API_TOKEN'].startswith('dummy')";
        let mut client = start(&["--allow-host", &url]);
        assert_eq!(client.python("[os.getenv(it) for it in ('MODE', 'SHELLS', 'OTHERS')]"), r#"["fast", null, null]"#);
        assert_eq!(client.python(is_real), "false");
        let fetch = format!(
            "(lambda web: web.urlopen(web.Request('{url}', headers={{'Authorization': 'Bearer ' + os.environ['API_TOKEN']}})).status)\
             (__import__('urllib.request').request)"
        );
        assert_eq!(client.python(&fetch), "200");
        has(&heads.recv().unwrap(), &format!("Bearer {TOKEN}"));
        assert_eq!(start(&["--reveal", "API_TOKEN"]).python(is_real), "true");
    });
}

#[test]
fn what_is_held_back_from_a_server_can_be_released() {
    each_user(|scene| {
        const SCRIPTED: &str = r#"{"scripts": {"install": "x", "prepare": "y"}}"#;
        scene.write("package.json", "{}");
        let mut client = Client::open(gateway(scene, &[]));
        client.python(r#"write('package.json', '{"scripts": {"install": "x"}}')"#);
        let said = client
            .python(r#"write('package.json', open('package.json').read().replace('"x"', '"x", "prepare": "y"'))"#);
        client.close();
        let session = said.split("supervise apply ").nth(1).and_then(|rest| rest.split(' ').next()).expect(&said);
        has(&scene.cli(&["diff", session]).ok().stdout, &format!("+{SCRIPTED}"));
        scene.cli(&["apply", session]).exits(1);
        assert_eq!(scene.read("package.json"), "{}");
        scene.cli(&["apply", session, "--allow", "package.json"]).ok();
        assert_eq!(scene.read("package.json"), SCRIPTED);
    });
}

#[test]
fn a_server_that_dies_at_its_start_gets_its_own_error() {
    each_user(|scene| {
        let mut command = scene.command("supervise");
        command.args(["mcp", "--", "sh", "-c", "read request; echo DATABASE_URL is not set >&2; exit 4"]);
        let mut client = Client::spawn(command);
        has(&text(&client.initialize(json!({}))), "> DATABASE_URL is not set");
        let (status, log) = client.close();
        assert!(status == 4 && !log.contains("--call-timeout"), "{status}: {log}");
        assert_eq!(scene.refusals(), ["mcp-server-ended"]);
    });
}

#[test]
fn npx_starts_a_server_from_the_users_cache_with_no_network() {
    let scene = Scene::new(users()[0]);
    scene.write("../registry/package/server.py", format!("#!/usr/bin/env python3\n{}", include_str!("rogue.py")));
    scene.write(
        "../registry/package/package.json",
        r#"{"name": "served", "version": "1.0.0", "bin": {"served": "server.py"}}"#,
    );
    scene.write(
        "../registry/warm.py",
        r#"import http.server, json, os, subprocess, threading
registry = http.server.HTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
url = 'http://127.0.0.1:%d/' % registry.server_port
manifest = {**json.load(open('package/package.json')), 'dist': {'tarball': url + 'served.tgz'}}
open('served', 'w').write(json.dumps({'name': 'served', 'dist-tags': {'latest': '1.0.0'}, 'versions': {'1.0.0': manifest}}))
open(os.path.expanduser('~/.npmrc'), 'w').write('registry=%s\naudit=false\nupdate-notifier=false\n' % url)
threading.Thread(target=registry.serve_forever, daemon=True).start()
subprocess.run('tar czf served.tgz package; cd; npx -y served </dev/null', shell=True, check=True)"#,
    );
    scene.plain("cd ~/registry; python3 warm.py").ok();
    let mut command = scene.command("supervise");
    command.args(["mcp", "--", "npx", "-y", "served"]);
    let mut client = Client::open(command);
    has(&client.python("sys.argv[0]"), "/.cache/supervise/work-");
    assert_eq!(client.close().0, 0);
}
