//! Root, and `--user`.

use supervise_integration::container::Container;
use supervise_integration::*;

const CAPABILITIES: &str =
    "grep -hE '^Cap(Inh|Prm|Eff|Bnd|Amb)' /proc/self/status /proc/1/task/*/status | cut -f2 | sort -u";
const NONE: &str = "0000000000000000\n";
/// Of those that a runtime gives by default.
const USUAL: &str = "--cap-add=CHOWN,DAC_OVERRIDE,FOWNER,KILL,SETGID,SETPCAP,SETUID";

#[test]
fn started_as_root_the_agent_has_no_capability() {
    let Some(container) = Container::new(User::Current) else { return };
    let attempt = format!("touch a; chown 1 a && echo gave || true; {CAPABILITIES}");
    container.scene.write("attempt", attempt);
    let ran = container.with(&[USUAL]).plain("bash attempt; rm a; echo --; exec supervise -- bash attempt").ok();
    let (control, session) = ran.stdout.split_once("--\n").unwrap();
    assert!(control.starts_with("gave\n") && !control.ends_with(NONE) && session == NONE, "{ran}");
}

#[test]
fn user_changes_the_ids_the_groups_and_the_variables_for_good() {
    let Some(container) = Container::new(User::Scratch) else { return };
    let home: String = container.scene.home.display().to_string();
    container.rootfs.file("/etc/passwd", format!("root:x:0:0::/root:/bin/sh\nagent:x:65534:65534::{home}:/bin/sh\n"));
    container.rootfs.file("/etc/group", "root:x:0:\nagents:x:65534:\nbuilders:x:77:agent\nother:x:88:root\n");
    container.scene.write(".env", SECRET);
    let container = container.with(&["--user=root", "--env=HOME=/root", "--env=USER=root", "--tty", USUAL]);
    let back = "python3 -Sc 'import os; os.setuid(0)' 2> /dev/null && echo root || echo stuck";
    let script = format!(
        "echo $USER $LOGNAME $HOME > /dev/stdout; grep -hE '^(Uid|Gid|Groups)' /proc/self/status /proc/1/status | xargs
         {CAPABILITIES}; {back}; cat .env 2> /dev/null || echo refused; echo a > made"
    );
    let ids = "Uid: 65534 65534 65534 65534 Gid: 65534 65534 65534 65534 Groups: 77 65534";
    let ran = container.supervised(&["--user", "agent", "--quiet"], &script).ok();
    assert_eq!(ran.stdout.replace('\r', ""), format!("agent agent {home}\n{ids} {ids}\n{NONE}stuck\nrefused\n"));
    container.plain(back).ok().prints("root\r\n");
    container.run(&["supervise", "undo", "--user", "agent"]).ok();
    assert!(!container.scene.has("made"));
}

#[test]
fn user_takes_numbers_and_gives_the_pipes_along() {
    let Some(container) = Container::new(User::Current) else { return };
    container.scene.plain("chown -R 4711 ~").ok();
    let script = "show='echo $(id -u) $(id -G) ${USER-none} ${HOME##*/} > /dev/stdout'
        for user in 4711 4711:nogroup; do USER=root supervise --user $user -- sh -c \"$show\" | cat; done
        setpriv --reuid 4711 sh -c \"$show\" | cat";
    let ran = container.with(&[USUAL]).plain(script).ok();
    ran.prints("4711 4711 none home\n4711 65534 none home\n").says("/dev/stdout: Permission denied");
}

#[test]
fn user_says_why_it_cannot_change() {
    let Some(container) = Container::new(User::Current) else { return };
    let scene: &Scene = &container.scene;
    container.supervised(&["--user", "nobody"], "touch ran").exits(125).says("needs root with CAP_SETUID");
    for (user, message) in [("no-such", "no user no-such"), ("0:no-such", "no group no-such"), ("1:", "write NAME")] {
        scene.supervised(&["--user", user], "touch ran").exits(125).says(message);
    }
    scene.plain("unshare -r supervise --user 1 -- touch ran").exits(125).says("cannot become the user 1:");
    for call in [nix::libc::SYS_setresuid, nix::libc::SYS_setgroups] {
        let faked =
            format!("setpriv --groups 0 {} supervise --user nobody -- touch ran", scene.outer_filter(call, "0"));
        scene.plain(&faked).exits(125).says("the ids are not the new ones");
    }
    assert!(!scene.has("ran"));
    let ordinary = Scene::new(User::Scratch);
    ordinary.supervised(&["--user", "root"], "true").exits(125).says("needs root");
    ordinary.supervised(&["--user", "nobody"], "id -u").ok().prints("65534\n");
}

#[test]
fn the_probes_are_loaded_for_another_user_who_keeps_no_capability() {
    if !privileged("eBPF") {
        return;
    }
    let scene = Scene::new(User::Scratch);
    let show = "id -u; grep -h CapPrm /proc/self/status /proc/$PPID/task/*/status | cut -f2 | sort -u";
    let mut session = scene.session(&["--user", "nobody", "--probes"], show);
    scene.run(std::os::unix::process::CommandExt::uid(&mut session, 0)).ok().prints(&format!("65534\n{NONE}"));
    assert!(scene.events().iter().any(|event| event["action"] == "seen-exec"));
}
