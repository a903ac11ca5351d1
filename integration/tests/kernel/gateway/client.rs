//! A client that sends what a test tells it to, and the rogue server.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use serde_json::{Value, json};
use supervise_integration::{Scene, wait_until};

pub const ROGUE: [&str; 2] = ["python3", "../../bin/rogue.py"];

pub struct Client {
    child: Child,
    messages: Receiver<Value>,
    log: tempfile::NamedTempFile,
    number: u64,
    /// All that has arrived.
    pub heard: Vec<Value>,
}

/// `launcher`, and then the rogue server.
pub fn rogue(scene: &Scene, launcher: &[&str]) -> Command {
    scene.write(ROGUE[1], include_str!("rogue.py"));
    let mut command = scene.command("env");
    command.args(launcher).arg(ROGUE[0]).arg(scene.bin.join("rogue.py"));
    command
}

pub fn gateway(scene: &Scene, flags: &[&str]) -> Command {
    rogue(scene, &[&["supervise", "mcp"], flags, &["--"]].concat())
}

pub fn configure(scene: &Scene, text: &str) {
    scene.configure(text);
}

/// All the text of a tool's result, or of an error.
pub fn text(reply: &Value) -> String {
    let blocks = reply["result"]["content"].as_array().into_iter().flatten().map(|block| &block["text"]);
    blocks.chain([&reply["error"]["message"]]).filter_map(Value::as_str).collect::<Vec<&str>>().join("\n")
}

impl Client {
    pub fn spawn(mut command: Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let (lines, (sender, messages)) = (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        let parse = |line: String| serde_json::from_str(&line).unwrap_or(Value::String(line));
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(parse(line))));
        Self { child, messages, log, number: 100, heard: Vec::new() }
    }

    pub fn open(command: Command) -> Self {
        Self::offering(command, json!({}))
    }

    pub fn offering(command: Command, capabilities: Value) -> Self {
        let mut client = Self::spawn(command);
        let reply = client.initialize(capabilities);
        assert!(reply["result"].is_object(), "{reply}\n{}", client.log());
        client.send(json!({"method": "notifications/initialized"}));
        client
    }

    pub fn initialize(&mut self, capabilities: Value) -> Value {
        let info = json!({"name": "test", "version": "1"});
        self.request(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": info}),
        )
    }

    pub fn send_line(&mut self, line: &[u8]) {
        // The gateway may have ended, which the next wait tells of.
        let _ = self.child.stdin.as_ref().unwrap().write_all(&[line, b"\n"].concat());
    }

    pub fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.send_line(message.to_string().as_bytes());
    }

    #[track_caller]
    pub fn wait_for(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let Ok(message) = self.messages.recv_timeout(Duration::from_secs(90)) else {
                panic!("nothing more came after {:#?}\n{}", self.heard, self.log())
            };
            self.heard.push(message.clone());
            if is_wanted(&message) {
                return message;
            }
        }
    }

    pub fn begin(&mut self, method: &str, params: Value) -> Value {
        self.number += 1;
        self.send(json!({"id": self.number, "method": method, "params": params}));
        self.number.into()
    }

    pub fn begin_call(&mut self, name: &str, arguments: Value) -> Value {
        self.begin("tools/call", json!({"name": name, "arguments": arguments}))
    }

    #[track_caller]
    pub fn reply_to(&mut self, id: &Value) -> Value {
        self.wait_for(|message| message["id"] == *id && message.get("method").is_none())
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.begin(method, params);
        self.reply_to(&id)
    }

    #[track_caller]
    pub fn call(&mut self, name: &str, arguments: Value) -> String {
        let id = self.begin_call(name, arguments);
        text(&self.reply_to(&id))
    }

    /// Has the server evaluate `code`.
    #[track_caller]
    pub fn python(&mut self, code: &str) -> String {
        self.call("python", json!({"code": code}))
    }

    /// How many calls of `echo` the server has received.
    pub fn echoes(&mut self) -> String {
        self.python("sum(it.get('params', {}).get('name') == 'echo' for it in seen)")
    }

    #[track_caller]
    pub fn asked(&mut self, method: &str) -> Value {
        self.wait_for(|message| message["method"] == method)
    }

    /// Waits for a form and fills it in. Returns what it asked.
    #[track_caller]
    pub fn decide(&mut self, decision: &str) -> Value {
        let form = self.asked("elicitation/create");
        self.send(json!({"id": form["id"], "result": {"action": "accept", "content": {"decision": decision}}}));
        form["params"].clone()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    /// Closes the input, and returns the exit status and the log.
    pub fn close(mut self) -> (i32, String) {
        drop(self.child.stdin.take());
        wait_until("the gateway ends", || self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap().code().unwrap_or(-1), self.log())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[track_caller]
pub fn has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
}
