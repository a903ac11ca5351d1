//! The set-up, the default socket and the machine's demand, with a private `/run` and `/etc`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;

use supervise_integration::*;

use super::fixture::*;

const DEFAULT_SOCKET: &str = "/run/supervise/collector.sock";

/// For this thread and what it starts.
fn private_machine(scene: &Scene, config: &str) {
    servers::add_to_etc(&[("supervise/config.toml", config)], scene.root());
    let script = "mount -t tmpfs -o mode=755 tmpfs /run && mkdir -m 777 /run/supervise";
    scene.run(Command::new("sh").args(["-c", script])).ok();
}

fn at_default_socket(scene: &Scene, uid: u32) -> Collector<'_> {
    let mut collector = Collector::new(scene);
    (collector.socket, collector.uid) = (DEFAULT_SOCKET.to_owned(), uid);
    collector.dir = format!("/run/supervise/{uid}");
    collector
}

#[test]
fn sessions_find_the_default_collector_unless_it_is_their_own_user() {
    if !privileged("a mount namespace") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    private_machine(&scene, "");
    let destination = || scene.events()[0]["details"]["audit"]["destination"].clone();
    let mut collector = at_default_socket(&scene, uid_of(&scene));
    assert!(scene.supervised(&[], "true").ok().stderr.is_empty() && destination() == "local");
    collector.start(&[]);
    scene.supervised(&["--quiet"], "true").ok().says("your own user; the audit trail is only local");
    assert_eq!(destination(), "local");
    collector.kill();
    scene.supervised(&["--quiet"], "true").ok().says("the audit trail is only local");
    (collector.uid, collector.dir) = (COLLECTOR_ID, "/run/supervise/other".to_owned());
    collector.start(&[]);
    assert!(scene.supervised(&[], "true").ok().stderr.is_empty() && destination() == "collector");
    collector.verify().ok().says(&last_id(&scene));
}

#[test]
fn the_machines_demand_cannot_be_lifted() {
    if !privileged("a mount namespace") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    private_machine(&scene, "[audit]\nrequire_collector = true\n");
    configure(&scene, "require_collector = false");
    scene.supervised(&[], ": > ran").exits(125).says("the machine's policy demands a collector");
    let mut collector = at_default_socket(&scene, uid_of(&scene));
    collector.start(&[]);
    scene.supervised(&collector.flags(), ": > ran").exits(125).says("your own user");
    collector.kill();
    (collector.uid, collector.dir) = (COLLECTOR_ID, "/run/supervise/other".to_owned());
    collector.start(&[]);
    scene.supervised(&["--collector", "/run/supervise/mine"], ": > ran").exits(125).says("cannot name");
    assert!(!scene.has("ran"));
    scene.supervised(&[], ": > ran").ok();
    collector.assert_complete();
}

#[test]
fn one_command_adds_the_user_and_a_unit_that_works() {
    let user = Scene::new(users()[0]);
    user.cli(&["audit", "setup", "--root", "."]).exits(125).says("sudo");
    if !privileged("the set-up") {
        return;
    }
    let scene = Scene::new(User::Current);
    private_machine(&scene, "");
    scene.cli(&["audit", "setup"]).exits(125).says("systemd is not running");
    for _ in 0..2 {
        scene.cli(&["audit", "setup", "--root", "."]).ok().says("will run at boot");
    }
    let passwd: String = scene.read("etc/passwd");
    let uid: u32 = passwd.strip_prefix("supervise-audit:x:").unwrap().split(':').next().unwrap().parse().unwrap();
    assert!(passwd.lines().count() == 1 && passwd.contains("nologin"), "{passwd}");
    assert!(scene.has("etc/systemd/system/multi-user.target.wants/supervise-collector.service"));

    // What systemd would do with the unit.
    let unit = "etc/systemd/system/supervise-collector.service";
    let mounts = "mount --bind usr/local /usr/local; mount -t tmpfs -o mode=755 tmpfs /var/lib";
    scene.plain(&format!("{mounts}; install -d -m 750 -o {uid} /var/lib/supervise")).ok();
    assert_eq!(scene.plain(&format!("systemd-analyze verify {unit}")).ok().stderr, "");
    chown("/run/supervise", Some(uid), None).unwrap();
    let systemd = UnixDatagram::bind("/run/notify").unwrap();
    fs::set_permissions("/run/notify", fs::Permissions::from_mode(0o777)).unwrap();
    let start: String = scene.read(unit).lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().to_owned();
    let mut service = scene.command("sh");
    service.args(["-c", &format!("exec {start}")]).env("NOTIFY_SOCKET", "/run/notify").uid(uid).gid(uid);
    let _service: Running = scene.start(&mut service);
    let mut message = [0_u8; 7];
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
    assert!(systemd.recv(&mut message).is_ok() && message == *b"READY=1");
    user.supervised(&[], "true").ok();
    scene.cli(&["audit", "verify", "--dir", "/var/lib/supervise"]).ok().says(&format!("65534/{}", last_id(&user)));
}
