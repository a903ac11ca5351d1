//! A collector in a scene: under a uid of its own if we are root.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use supervise_integration::*;

pub const COLLECTOR_ID: u32 = 65533;

pub struct Collector<'a> {
    scene: &'a Scene,
    pub socket: String,
    pub dir: String,
    pub uid: u32,
    pub running: Option<Running>,
}

impl<'a> Collector<'a> {
    /// Not yet started.
    pub fn new(scene: &'a Scene) -> Self {
        let own = nix::unistd::geteuid();
        let (folder, uid) = (scene.root().join("collector"), if own.is_root() { COLLECTOR_ID } else { own.as_raw() });
        fs::create_dir(&folder).and_then(|()| chown(&folder, Some(uid), None)).unwrap();
        let [socket, dir] = ["sock", "trails"].map(|name| folder.join(name).to_str().unwrap().to_owned());
        Self { scene, socket, dir, uid, running: None }
    }

    pub fn started(scene: &'a Scene, flags: &[&str]) -> Self {
        let mut collector = Self::new(scene);
        collector.start(flags);
        collector
    }

    /// `supervise` as the collector's user.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = self.scene.command(self.scene.bin.join("supervise"));
        if nix::unistd::geteuid().is_root() {
            command.uid(self.uid).gid(self.uid);
        }
        command.args(arguments);
        command
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        self.cli(&[&["collector", "--socket", &self.socket, "--dir", &self.dir], flags].concat())
    }

    pub fn start(&mut self, flags: &[&str]) {
        self.spawn(&mut self.command(flags));
    }

    pub fn spawn(&mut self, command: &mut Command) {
        self.running = Some(self.scene.start(command));
        wait_until("the collector listens", || UnixStream::connect(&self.socket).is_ok());
    }

    /// With `SIGKILL`.
    pub fn kill(&mut self) {
        self.running = None;
    }

    pub fn flags(&self) -> [&str; 2] {
        ["--collector", &self.socket]
    }

    pub fn verify(&self) -> Ran {
        self.scene.run(&mut self.cli(&["audit", "verify", "--dir", &self.dir]))
    }

    pub fn copy(&self, uid: u32, session: &str) -> PathBuf {
        Path::new(&self.dir).join(uid.to_string()).join(session)
    }

    /// It has each local trail of the scene, record for record, with the stamp of the scene's user.
    #[track_caller]
    pub fn assert_complete(&self) {
        let uid: u32 = uid_of(self.scene);
        assert!(!local_trails(self.scene).is_empty());
        for local in local_trails(self.scene) {
            let mut expected: Vec<Value> = records(&local);
            expected.iter_mut().for_each(|record| record["uid"] = uid.into());
            let found: Vec<Value> = records(&self.copy(uid, local.file_name().unwrap().to_str().unwrap()));
            assert!(found == expected, "{} records, not {}", found.len(), expected.len());
        }
    }
}

pub fn uid_of(scene: &Scene) -> u32 {
    std::os::unix::fs::MetadataExt::uid(&scene.home.metadata().unwrap())
}

fn sorted(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort_by_key(|path| (!path.ends_with("audit.jsonl"), path.clone()));
    paths
}

pub fn local_trails(scene: &Scene) -> Vec<PathBuf> {
    sorted(&scene.home.join(".local/state/supervise/sessions"))
}

pub fn files_of(trail: &Path) -> Vec<PathBuf> {
    sorted(trail).into_iter().filter(|path| path.extension().is_some_and(|ending| ending == "jsonl")).collect()
}

pub fn records(trail: &Path) -> Vec<Value> {
    let text: String = files_of(trail).iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn last_id(scene: &Scene) -> String {
    scene.events()[0]["session"].as_str().unwrap().to_owned()
}

pub fn configure(scene: &Scene, audit: &str) {
    scene.configure(format!("[audit]\n{audit}\n"));
}

/// Shell text that waits, with no event, for the test to make the file `name`.
pub fn await_file(name: &str) -> String {
    format!("until [ -e {name} ]; do :; done")
}

/// A sender that is written from the documented format alone.
pub struct Client {
    stream: BufReader<UnixStream>,
    session: String,
    pub welcome: Value,
    seq: u64,
    prev: String,
}

impl Client {
    pub fn raw(socket: &str, hello: &[u8]) -> Self {
        let stream = BufReader::new(UnixStream::connect(socket).unwrap());
        let mut client = Self { stream, session: String::new(), welcome: Value::Null, seq: 0, prev: String::new() };
        client.welcome = client.send(hello);
        client
    }

    pub fn new(socket: &str, session: &str) -> Self {
        let client = Self::raw(socket, format!("{}\n", json!({"v": 1, "session": session})).as_bytes());
        let (seq, prev) =
            (client.welcome["next"].as_u64().unwrap(), client.welcome["hash"].as_str().unwrap_or_default());
        Self { session: session.to_owned(), seq, prev: prev.to_owned(), ..client }
    }

    /// The next record, with `changes` and a hash that fits.
    pub fn line(&mut self, changes: Value) -> String {
        let mut record = json!({
            "v": 1, "seq": self.seq, "time": "2030-01-01T00:00:00Z", "session": self.session, "pid": 1, "exe": "/x",
            "action": "write", "call": "open", "target": "t", "verdict": "allow", "rule": "r", "prev": self.prev,
        });
        record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let mut body: String = record.to_string();
        body.pop();
        (self.seq, self.prev) = (self.seq + 1, hex::encode(Sha256::digest(&body)));
        format!("{body},\"hash\":\"{}\"}}\n", self.prev)
    }

    pub fn record(&mut self, changes: Value) -> Value {
        let line: String = self.line(changes);
        self.send(line.as_bytes())
    }

    /// Returns the reply.
    pub fn send(&mut self, bytes: &[u8]) -> Value {
        let _ = self.stream.get_ref().write_all(bytes);
        let mut line = String::new();
        self.stream.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }
}

#[track_caller]
pub fn assert_refused(reply: &Value, reason: &str) {
    assert!(reply["error"].as_str().is_some_and(|error| error.contains(reason)), "no {reason:?} in {reply}");
}

pub fn id(number: usize) -> String {
    format!("20300101-000000-{number:06x}")
}
