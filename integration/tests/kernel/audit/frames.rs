//! What the collector does with input that no session would send.

use std::io::Write;

use serde_json::json;
use supervise_integration::*;

use super::fixture::*;

#[test]
fn malformed_and_oversized_frames_are_refused() {
    let scene = Scene::new(User::Current);
    let collector = Collector::started(&scene, &[]);
    let hellos: [(&[u8], &str); 5] = [
        (b"GET / HTTP/1.1\n", "no hello"),
        (b"\xff\x00\n", "no hello"),
        (b"{\"v\":2}\n", "version 1"),
        (b"{\"v\":1,\"session\":\"../0/x\"}\n", "no session id"),
        (&[b' '; 40_000], "longer than"),
    ];
    hellos.iter().for_each(|(hello, reason)| assert_refused(&Client::raw(&collector.socket, hello).welcome, reason));

    type Frame = fn(&mut Client) -> String;
    let frames: [(Frame, &str); 13] = [
        (|_| "{]\n".into(), "no event"),
        (|_| format!("{}\n", "[".repeat(100_000)), "no event"),
        (|_| "x".repeat(1 << 20), "longer than"),
        (|client| client.line(json!({"target": "x".repeat(300_000)})), "longer than"),
        (|client| client.line(json!({"v": 2})), "newer"),
        (|client| client.line(json!({"seq": 0})), "continue the chain"),
        (|client| client.line(json!({"prev": "0"})), "continue the chain"),
        (|client| client.line(json!({"session": id(999)})), "another session"),
        (|client| client.line(json!({"uid": null})), "no event"),
        (|client| client.line(json!({"time": "1\n2"})), "time is wrong"),
        (|client| client.line(json!({})).replace("/x", "/y"), "hash is wrong"),
        (|client| client.line(json!({})).replace(',', ",\r"), "control character"),
        (|client| client.line(json!({})).replace("\"pid\"", "\"seq\":5,\"pid\""), "no event"),
    ];
    for (number, (frame, reason)) in frames.into_iter().enumerate() {
        let mut client = Client::new(&collector.socket, &id(number));
        assert_eq!(client.record(json!({}))["next"], 1);
        let frame: String = frame(&mut client);
        assert_refused(&client.send(frame.as_bytes()), reason);
        assert_eq!(records(&collector.copy(uid_of(&scene), &id(number))).len(), 1, "{reason}");
    }

    let mut client = Client::new(&collector.socket, &id(100));
    assert_refused(&Client::new(&collector.socket, &id(100)).welcome, "connected already");
    assert_eq!(client.record(json!({"action": "end", "target": "\u{1b}[2J\nforged"}))["next"], 1);
    assert_refused(&client.record(json!({})), "has ended");
    assert_refused(&Client::new(&collector.socket, &id(100)).record(json!({})), "has ended");
    scene.run(&mut collector.cli(&["log", "--dir", &collector.dir, &id(100)])).ok().says(r"\u{1b}[2J\nforged");
}

#[test]
fn one_user_has_only_so_many_connections() {
    let scene = Scene::new(users()[0]);
    let collector = Collector::started(&scene, &[]);
    let held: Vec<Client> = (0..140).map(|number| Client::new(&collector.socket, &id(number))).collect();
    assert!(held[100].welcome["error"].is_null());
    assert_refused(&held[139].welcome, "too many connections");
    if privileged("a second uid") {
        scene.supervised(&collector.flags(), "true").ok();
    }
}

#[test]
fn half_a_record_from_a_kill_is_cut_off() {
    let scene = Scene::new(User::Current);
    let mut collector = Collector::started(&scene, &[]);
    Client::new(&collector.socket, &id(1)).record(json!({}));
    collector.kill();
    let file = collector.copy(uid_of(&scene), &id(1)).join("audit.jsonl");
    std::fs::File::options().append(true).open(file).unwrap().write_all(&[b'{'; 900]).unwrap();
    collector.start(&[]);
    assert_eq!(Client::new(&collector.socket, &id(1)).record(json!({"action": "end"}))["next"], 2);
    collector.verify().ok().says("intact: 2 records");
}
