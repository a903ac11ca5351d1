//! What the MCP gateway adds to a call that changes nothing, in a workspace of 20,000 files.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Instant;

use serde_json::{Value, json};
use supervise_integration::{Scene, User, agent};

const FILES: usize = 20_000;
const WARM_UP: usize = 200;
const ROUNDS: usize = 2000;

struct Server {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Server {
    /// Also returns the milliseconds until it has answered `initialize`.
    fn start(scene: &Scene, launcher: &[&str]) -> (Self, f64) {
        let mut command = scene.command("env");
        command.args(launcher).args(["mcp-server-filesystem", "."]).stderr(Stdio::null());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("the server starts");
        let mut server = Self { output: BufReader::new(child.stdout.take().expect("a pipe")), child };
        let info = json!({"name": "bench", "version": "1"});
        let time = server
            .time("initialize", &json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}));
        (server, time / 1000.0)
    }

    /// Microseconds from the request to its result.
    fn time(&mut self, method: &str, params: &Value) -> f64 {
        let request = format!("{}\n", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        let (mut line, start) = (String::new(), Instant::now());
        self.child.stdin.as_ref().expect("a pipe").write_all(request.as_bytes()).expect("the server reads");
        self.output.read_line(&mut line).expect("a reply");
        let time = start.elapsed();
        let reply: Value = serde_json::from_str(&line).expect("JSON");
        assert!(reply["result"].is_object() && reply["result"]["isError"] != true, "{reply}");
        time.as_secs_f64() * 1e6
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

fn main() {
    if !std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| word == "gateway") {
        return;
    }
    let scene = Scene::new(User::Current);
    agent::add_mcp_servers(&scene);
    let name = |index: usize| format!("src/{}/{}/{index}.txt", index % 40, index % 1000);
    (0..FILES).for_each(|index| scene.write(name(index), format!("line {index}\n").repeat(100)));
    scene.plain("git init -q; git add -A; git commit -qm first").ok();
    let (mut direct, direct_start) = Server::start(&scene, &[]);
    let (mut behind, behind_start) = Server::start(&scene, &["supervise", "mcp", "--"]);
    println!("start with {FILES} files: {direct_start:.0} ms direct, {behind_start:.0} ms behind the gateway\n");
    println!("| call | direct, µs | gateway, µs | added, median | added, p99 | ratio |\n|-|-|-|-|-|-|");
    for (tool, has_path) in [("list_allowed_directories", false), ("read_text_file", true)] {
        let round = |index: usize| -> [f64; 2] {
            let arguments = if has_path { json!({"path": scene.work.join(name(index))}) } else { json!({}) };
            let params = json!({"name": tool, "arguments": arguments});
            [&mut direct, &mut behind].map(|server| server.time("tools/call", &params))
        };
        let rounds: Vec<[f64; 2]> = (0..WARM_UP + ROUNDS).map(round).collect::<Vec<[f64; 2]>>().split_off(WARM_UP);
        let of = |pick: fn(&[f64; 2]) -> f64, percent: usize| percentile(rounds.iter().map(pick).collect(), percent);
        println!(
            "| `{tool}` | {:.0} | {:.0} | {:.0} | {:.0} | {:.2} |",
            of(|round| round[0], 50),
            of(|round| round[1], 50),
            of(|round| round[1] - round[0], 50),
            of(|round| round[1] - round[0], 99),
            of(|round| round[1] / round[0], 50)
        );
    }
}
