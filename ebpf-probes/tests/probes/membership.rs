//! Who is watched, and by which id.

use std::process::Command;

use supervise_integration::privileged;

use crate::{Watch, exec, member};

#[test]
fn only_the_next_child_of_the_calling_thread_is_watched() {
    let Some(mut watch) = Watch::start() else { return };
    let outside = || assert!(Command::new(member()).args(["flood", "1"]).status().unwrap().success());
    outside();
    watch.probes.adopt_next_child().unwrap();
    std::thread::spawn(outside).join().unwrap();
    std::fs::write(watch.path("file"), "by the launcher").unwrap();
    let (root, _) = watch.spawn("");
    watch.spawn("write file flood 1");
    assert_eq!(watch.events(), [exec(root, member())]);
}

#[test]
fn an_orphan_stays_a_member() {
    let Some(mut watch) = Watch::start() else { return };
    let run = watch.run("orphan exec /bin/true");
    assert_eq!(run.events, [exec(run.stdout.parse().unwrap(), "/bin/true")]);
}

#[test]
fn a_thread_that_execs_stays_a_member() {
    let Some(mut watch) = Watch::start() else { return };
    let run = watch.run("exec-from-thread /bin/true");
    assert_eq!(run.events, [exec(run.pid, "/bin/true")]);
}

#[test]
fn tasks_that_follow_dead_members_are_not_watched() {
    let Some(mut watch) = Watch::start() else { return };
    // The kernel soon gives a dead task's memory to a new one.
    for _ in 0..20 {
        watch.run("");
        watch.spawn("");
        assert_eq!(watch.events(), []);
    }
}

#[test]
fn a_member_in_an_inner_pid_namespace_has_our_id_for_it() {
    let Some(mut watch) = Watch::start() else { return };
    let run = watch.run("pid-namespace exec /bin/true");
    assert_eq!(run.events, [exec(run.stdout.parse().unwrap(), "/bin/true")]);
}

#[test]
fn a_loader_in_a_pid_namespace_gets_its_own_ids() {
    if !privileged("a PID namespace") {
        return;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc"]).arg(std::env::current_exe().unwrap());
    let output = unshare.arg("a_member_in_an_inner").env("PROBES_MEMBER", member()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}
