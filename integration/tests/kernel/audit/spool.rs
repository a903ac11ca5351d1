//! A collector that goes away.

use std::time::Duration;

use nix::sys::signal::Signal;
use supervise_integration::*;

use super::fixture::*;

#[test]
fn kills_under_load_lose_and_repeat_nothing() {
    each_user(|scene| {
        // Small files on both sides, so that kills fall around rotations too.
        configure(scene, "max_session_size = '16 MiB'\nspool_size = '256 KiB'");
        let (mut collector, mut random) = (Collector::started(scene, &[]), fastrand::Rng::with_seed(6));
        let script =
            ": > ready$$; i=0; until [ -e stop ]; do : > $TMPDIR/$((i++ % 5000)); ((i < 9000)) || sleep 0.1; done";
        let sessions: Vec<Running> =
            (0..3).map(|_| scene.start(&mut scene.session(&collector.flags(), script))).collect();
        wait_until("all run", || scene.work.read_dir().unwrap().count() == 3);
        let dir: String = collector.dir.clone();
        let stored = || scene.run(std::process::Command::new("du").args(["-sb", &dir])).stdout;
        for _ in 0..8 {
            collector.kill();
            let before: String = stored();
            collector.start(&["--max-size", "64MiB"]);
            wait_until("events arrive", || stored() != before);
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
        }
        scene.write("stop", "");
        sessions.into_iter().for_each(|session| _ = session.finish().ok());
        collector.assert_complete();
        assert!(local_trails(scene).iter().map(|trail| records(trail).len()).sum::<usize>() > 1000);
        collector.verify().ok();
    });
}

fn ready(scene: &Scene, collector: &Collector<'_>) -> Running {
    configure(scene, "spool_size = '8 KiB'");
    let script: String = format!(": > ready; {}; for i in {{1..200}}; do : > f$i; done", await_file("go"));
    let session: Running = scene.start(&mut scene.session(&collector.flags(), &script));
    wait_until("it runs", || scene.has("ready"));
    session
}

fn fill(scene: &Scene) {
    scene.write("go", "");
    wait_until("it pauses", || scene.events().iter().any(|event| event["action"] == "pause"));
}

/// A session that has filled its spool, since the collector was killed.
fn paused(scene: &Scene, collector: &mut Collector<'_>) -> Running {
    let session: Running = ready(scene, collector);
    collector.kill();
    fill(scene);
    session
}

#[test]
fn a_full_spool_pauses_the_session_until_the_collector_returns() {
    each_user(|scene| {
        let mut collector = Collector::started(scene, &[]);
        let session: Running = paused(scene, &mut collector);
        let before = scene.tree();
        std::thread::sleep(Duration::from_millis(500));
        assert!(scene.has("f1") && !scene.has("f100") && scene.tree() == before);
        collector.start(&[]);
        session.finish().ok().says("the session is paused");
        assert_eq!(scene.events().iter().filter(|event| event["action"] == "write").count(), 201);
        collector.assert_complete();
    });
}

#[test]
fn a_paused_session_can_be_ended_and_its_trail_follows_later() {
    each_user(|scene| {
        let mut collector = Collector::started(scene, &[]);
        let session: Running = paused(scene, &mut collector);
        session.signal(Signal::SIGTERM);
        session.finish().failed().says("supervise audit deliver");
        assert!(!scene.has("f100"));
        collector.verify().exits(2).says("unfinished");
        configure(scene, "max_age = '1ms'");
        scene.cli(&["gc"]).exits(1).says("cannot deliver");
        scene.cli(&["audit", "deliver"]).exits(1).says("cannot deliver");
        collector.start(&[]);
        scene.cli(&["audit", "deliver"]).ok().prints("delivered 1 trail\n");
        scene.cli(&["audit", "deliver"]).ok().prints("delivered 0 trails\n");
        collector.assert_complete();
        collector.verify().ok();
    });
}

#[test]
fn the_next_session_delivers_what_a_killed_one_left() {
    each_user(|scene| {
        let mut collector = Collector::started(scene, &[]);
        drop(paused(scene, &mut collector));
        collector.start(&[]);
        scene.supervised(&collector.flags(), "true").ok();
        collector.assert_complete();
        collector.verify().exits(2).says("unfinished").says("intact");
    });
}

#[test]
fn a_collector_that_hangs_gets_each_record_once_when_it_wakes() {
    let scene = Scene::new(users()[0]);
    let collector = Collector::started(&scene, &[]);
    let session: Running = ready(&scene, &collector);
    collector.running.as_ref().unwrap().signal(Signal::SIGSTOP);
    fill(&scene);
    collector.running.as_ref().unwrap().signal(Signal::SIGCONT);
    session.finish().ok().says("said nothing");
    collector.assert_complete();
}

#[test]
fn another_user_cannot_stand_in_for_the_collector() {
    if !privileged("a second uid") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    let mut collector = Collector::started(&scene, &[]);
    drop(paused(&scene, &mut collector));
    (collector.uid, collector.dir) = (0, format!("{}-other", collector.dir));
    collector.start(&[]);
    scene.cli(&["audit", "deliver"]).exits(1).says("uid 0 listens there now");
}
