//! What the collector keeps from the session, and from the session's user.

use std::os::unix::process::CommandExt;

use serde_json::json;
use supervise_integration::*;

use super::fixture::*;

#[test]
fn it_holds_a_stamped_copy_and_without_it_nothing_starts() {
    each_user(|scene| {
        let mut collector = Collector::new(scene);
        scene.supervised(&collector.flags(), ": > ran").exits(125).says("no session starts without it");
        assert!(!scene.has("ran") && local_trails(scene).is_empty());
        collector.start(&[]);
        scene.supervised(&collector.flags(), "touch ran").ok();
        collector.assert_complete();
        assert_eq!(scene.events()[0]["details"]["audit"]["collector_uid"], collector.uid);
        let hash: String = scene.events().last().unwrap()["hash"].as_str().unwrap().to_owned();
        collector.verify().ok().says("intact").says(&hash);
        scene.run(&mut collector.cli(&["log", "--dir", &collector.dir, &last_id(scene)])).ok().says("touch ran");
        scene.run(&mut collector.command(&[])).exits(125).says("another collector uses it");
        collector.kill();
        scene.supervised(&collector.flags(), ": > again").exits(125).says("Connection refused");
        assert!(!scene.has("again"));
    });
}

#[test]
fn a_session_reaches_neither_its_socket_nor_its_files() {
    each_user(|scene| {
        // As the session's own user, so that only the confinement stands in the way.
        let mut collector = Collector::new(scene);
        collector.uid = uid_of(scene);
        std::os::unix::fs::chown(scene.root().join("collector"), Some(collector.uid), None).unwrap();
        collector.start(&[]);
        let (socket, dir, flags) = (&collector.socket, &collector.dir, collector.flags());
        scene.supervised(&flags, "true").ok().says("runs as your own user");
        let trail: String = format!("{}/audit.jsonl", collector.copy(collector.uid, &last_id(scene)).display());
        for attempt in [
            format!("python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{socket}\")'"),
            format!("cat {trail}"),
            format!(": >> {trail}"),
            format!("mv {socket} {socket}.x; mv {socket}.x {socket}"),
        ] {
            scene.supervised(&flags, &attempt).failed();
            assert!(!scene.refusals().is_empty(), "{attempt}");
            scene.plain(&attempt).ok();
        }
        for grant in [["--allow-socket", socket], ["--write", socket], ["--write", dir]] {
            scene.supervised(&[flags, grant].concat(), "true").exits(125).says("the collector's");
        }
    });
}

#[test]
fn the_sessions_user_can_neither_alter_a_trail_nor_pose_as_another() {
    if !privileged("a second uid") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    let collector = Collector::started(&scene, &[]);
    scene.supervised(&collector.flags(), ": > mine").ok();
    let (session, dir) = (last_id(&scene), &collector.dir);
    let trail: String = format!("{}/audit.jsonl", collector.copy(uid_of(&scene), &session).display());
    let attempts = [
        format!(": >> {trail}"),
        format!("chmod u+w {trail}"),
        format!("mv {dir} {dir}.x; mv {dir}.x {dir}"),
        format!("kill -0 {}", collector.running.as_ref().unwrap().pid()),
        format!("cp {trail} {trail}.x; rm {trail}; mv {trail}.x {trail}"),
    ];
    for attempt in attempts {
        scene.plain(&attempt).failed();
        scene.run(scene.command("bash").args(["-ec", &attempt]).uid(COLLECTOR_ID).gid(COLLECTOR_ID)).ok();
    }
    // Root claims that user's uid and session, and gets a stream of its own.
    let hello = json!({"v": 1, "session": session, "uid": uid_of(&scene)});
    assert_eq!(Client::raw(&collector.socket, format!("{hello}\n").as_bytes()).welcome["next"], 0);
    let connect = || loop {
        match Client::new(&collector.socket, &session) {
            client if client.welcome["error"].is_null() => return client,
            client => assert_refused(&client.welcome, "connected already"),
        }
    };
    assert_refused(&connect().record(json!({"uid": uid_of(&scene)})), "only the collector says");
    assert_eq!(connect().record(json!({"action": "end"}))["next"], 1);
    assert_eq!(records(&collector.copy(0, &session))[0]["uid"], 0);
    collector.assert_complete();
    collector.verify().ok();
    std::fs::rename(collector.copy(0, ""), collector.copy(7, "")).unwrap();
    collector.verify().exits(1).says("another session or user");
}

#[test]
fn sending_more_erases_nothing_that_is_recent() {
    let scene = Scene::new(User::Current);
    let mut collector = Collector::started(&scene, &["--max-size", "100KiB"]);
    scene.supervised(&collector.flags(), ": > evidence").ok();
    let first = collector.copy(uid_of(&scene), &last_id(&scene));
    let flood = |socket: &str, number: usize| {
        let mut client = Client::new(socket, &id(number));
        (0..20).map(|_| client.record(json!({"target": "x".repeat(4000)}))).find(|reply| !reply["error"].is_null())
    };
    assert_refused(&flood(&collector.socket, 1).unwrap(), "--max-size");
    assert!(files_of(&collector.copy(uid_of(&scene), &id(1))).len() > 3);
    scene.supervised(&collector.flags(), "true").exits(125).says("--max-size");
    collector.assert_complete();

    collector.kill();
    collector.start(&["--max-size", "100KiB", "--min-age", "0s"]);
    wait_until("there is room", || scene.supervised(&collector.flags(), "true").status == 0);
    assert!(!first.exists());
    let second = collector.copy(uid_of(&scene), &last_id(&scene));
    assert!(second.exists());
    collector.kill();
    collector.start(&["--max-age", "1ms"]);
    wait_until("the old trail is gone", || !second.exists());
}

#[test]
fn an_idle_session_finds_a_restarted_collector_and_nobody_else_can_end_its_trail() {
    let scene = Scene::new(User::Current);
    let mut collector = Collector::started(&scene, &[]);
    let session = scene.start(&mut scene.session(&collector.flags(), ": > ready; exec sleep 600"));
    wait_until("it runs", || scene.has("ready") && scene.cli(&["log"]).stdout.contains("exec    sleep"));
    session.signal(nix::sys::signal::Signal::SIGSTOP);
    collector.kill();
    collector.start(&[]);
    assert_refused(&Client::new(&collector.socket, &last_id(&scene)).welcome, "belongs to another process");
    session.signal(nix::sys::signal::Signal::SIGCONT);
    wait_until("it is connected again", || collector.verify().stdout.contains("running"));
}
