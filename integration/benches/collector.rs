//! How many events a second the collector takes from 50 senders at once, and in how much memory.
//!
//! Each rate counts events that are confirmed, and afterwards verified on disk. The senders share the machine.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use serde_json::Value;
use sha2::{Digest, Sha256};
use supervise_integration::{Running, Scene, User, wait_until};

const SESSIONS: usize = 50;
/// About what a session gathers between two sends, at 1,000 events a second.
const BATCH: u64 = 10;

/// Speaks the protocol as a session does: it hashes each record, and waits for each batch to be confirmed.
fn send(socket: &str, number: usize, events: u64) {
    let session: String = format!("20300101-000000-{number:06x}");
    let mut stream = UnixStream::connect(socket).expect("the collector");
    let mut replies = BufReader::new(stream.try_clone().expect("dup")).lines();
    let mut confirmed = || -> u64 {
        let reply: Value = serde_json::from_str(&replies.next().expect("a reply").expect("a line")).expect("JSON");
        assert!(reply["error"].is_null(), "{reply}");
        reply["next"].as_u64().expect("a number")
    };
    writeln!(stream, r#"{{"v":1,"session":"{session}"}}"#).expect("the hello");
    assert_eq!(confirmed(), 0);
    let (mut prev, mut batch): (String, String) = ("0".repeat(64), String::new());
    for seq in 0..events {
        let action: &str = if seq + 1 == events { "end" } else { "write" };
        let body: String = format!(
            r#"{{"v":1,"seq":{seq},"time":"2030-01-01T00:00:00.000000Z","session":"{session}","pid":4711,"exe":"/usr/bin/cc","action":"{action}","call":"openat","target":"/home/user/project/build/objects/{seq}.o","verdict":"allow","rule":"granted","prev":"{prev}""#
        );
        prev = hex::encode(Sha256::digest(&body));
        batch.extend([&body, ",\"hash\":\"", &prev, "\"}\n"]);
        if (seq + 1) % BATCH == 0 {
            stream.write_all(std::mem::take(&mut batch).as_bytes()).expect("the batch");
            while confirmed() <= seq {}
        }
    }
}

fn senders(events: u64) -> impl Fn(&Scene, &str) {
    move |_, socket| {
        std::thread::scope(|scope| {
            (0..SESSIONS).for_each(|number| _ = scope.spawn(move || send(socket, number, events)))
        })
    }
}

/// Each event is a trapped open of another file. Starting the sessions is part of the time.
fn sessions(scene: &Scene, socket: &str) {
    let flags = ["--collector", socket, "--log-reads", "--quiet"];
    let start = |_| scene.start(&mut scene.session(&flags, "grep -rc x . > /dev/null || true"));
    (0..SESSIONS).map(start).collect::<Vec<Running>>().into_iter().for_each(|session| _ = session.finish().ok());
}

fn measure(name: &str, files: usize, load: impl Fn(&Scene, &str)) {
    let scene = Scene::new(User::Current);
    (0..files).for_each(|index| scene.write(format!("{}/{index}.txt", index / 100), ""));
    let [socket, dir] = ["sock", "trails"].map(|name| scene.root().join(name).display().to_string());
    let collector = scene.start(scene.command("supervise").args(["collector", "--socket", &socket, "--dir", &dir]));
    wait_until("the collector listens", || UnixStream::connect(&socket).is_ok());
    let start = Instant::now();
    load(&scene, &socket);
    let seconds: f64 = start.elapsed().as_secs_f64();

    let own = |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", collector.pid())).expect("procfs");
    let (status, stat) = (own("status"), own("stat"));
    let peak: &str = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("its peak").trim();
    let ticks: f64 = stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().expect("a number")).sum();
    let verified: String = scene.cli(&["audit", "verify", "--json", "--dir", &dir]).ok().stdout;
    let records = |line: &str| serde_json::from_str::<Value>(line).expect("JSON")["records"].as_f64().expect("a count");
    assert_eq!(verified.matches("\"intact\"").count(), SESSIONS);
    let events: f64 = verified.lines().map(records).sum();
    println!("{name:10} {events:>9} {:>10.0} {:>17.1} {peak:>12}", events / seconds, ticks * 10_000.0 / events);
}

fn main() {
    println!("{:10} {:>9} {:>10} {:>17} {:>12}", "from 50", "events", "a second", "collector µs each", "peak memory");
    measure("senders", 0, senders(4_000));
    measure("senders", 0, senders(40_000));
    measure("sessions", 10_000, sessions);
}
