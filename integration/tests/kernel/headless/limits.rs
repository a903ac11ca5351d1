use supervise_integration::guest::Guest;
use supervise_integration::*;

use super::words;

#[test]
fn a_fork_loop_is_killed_at_the_limit_and_the_rest_lives() {
    let loops = [
        "for i in {1..40}; do sleep 100 & done; kill $(jobs -p)",
        "exec python3 -Sc 'import os; [os.fork() or os._exit(0) for _ in range(40)]'",
        "exec python3 -Sc 'import _thread, os, time; [_thread.start_new_thread(time.sleep, (100,)) for _ in range(40)]; os._exit(0)'",
    ];
    each_user(|scene| {
        for bounded in loops {
            let script = format!("({bounded}) || echo $?; echo alive");
            scene.plain(&script).ok().prints("alive\n");
            scene.supervised(&words("--max-processes 12"), &script).ok().prints("137\nalive\n").says("limit-processes");
            assert!(scene.events().iter().filter(|event| event["target"] == "sleep 100").count() <= 12);
        }
        scene.supervised(&words("--max-processes 3 --fail-on-deny"), "for i in {1..40}; do (:); done").ok();
    });
}

#[test]
fn no_file_grows_past_the_limit() {
    let flags = words("--max-file-size 1KiB");
    for attempt in [
        "head -c 1025 /dev/zero > big",
        "ulimit -f unlimited || true; truncate -s 1025 big",
        "touch big; python3 -Sc 'import os; os.truncate(\"big\", 1025)'",
    ] {
        guard_with(&flags, "limit-file-size", "", attempt);
    }
    let within = "head -c 1024 /dev/zero > big; python3 -Sc 'import os; os.truncate(\"big\", 1024)'";
    each_user(|scene| drop(scene.supervised(&flags, within).ok()));
}

#[test]
fn the_lowest_limit_holds_whoever_sets_it() {
    let scene = Scene::new(users()[0]);
    let limit = |flags: &[&str], expected: &str| {
        assert_eq!(scene.supervised(flags, "ulimit -Hf").ok().prints(expected).stderr, "");
    };
    limit(&[], "unlimited\n");
    scene.configure("limits.file_size = \"8 KiB\"");
    scene.write(".supervise.toml", "limits.file_size = \"1 GiB\"");
    limit(&["--max-file-size", "1GiB"], "8\n");
    limit(&["--max-file-size", "6KiB"], "6\n");
    scene.write(".supervise.toml", "limits.file_size = \"4 KiB\"");
    limit(&["--max-file-size", "6KiB"], "4\n");
    scene.write(".supervise.toml", "[limits]\nmemory = \"lots\"");
    scene.supervised(&[], "true").exits(125).says(".supervise.toml:2: write a size");
    scene.supervised(&words("--max-processes 0"), "true").exits(125).says("--max-processes");
}

/// In a guest, where cgroups can be made and handed out freely.
#[test]
fn memory_is_limited_in_a_delegated_cgroup_and_nowhere_else() {
    let script = r#"
        hog='dd if=/dev/zero of=/dev/null bs=48M count=1 2> /dev/null'
        limited="supervise --max-memory 24MiB"
        mkdir /root/w /home/nobody/w; chown nobody /home/nobody/w; cd /root/w
        $limited -- true; echo unmounted $?
        cg=/sys/fs/cgroup; mount -t cgroup2 none $cg; echo +memory > $cg/cgroup.subtree_control
        mkdir $cg/job; chown -R nobody $cg/job
        job() { sh -c "echo 0 > $cg/job/cgroup.procs; exec su nobody -c \"\$0\"" "cd /home/nobody/w; $1"; }
        job "$hog"; echo control $?
        job "$limited -- true; exit \$?"; echo shared $?
        job "exec $limited --write $cg -- sh -c 'echo max > $cg\$(cut -d: -f3 /proc/self/cgroup)/memory.max; $hog'"
        echo delegated $?
        chown -R root $cg/job
        sh -c "echo 0 > $cg/job/cgroup.procs; exec $limited -- sh -c '$hog'"; echo root $?
        echo left $(find $cg -mindepth 1 -type d) $(cat $cg/job/cgroup.subtree_control)"#;
    let outcome = Guest::new("6.1").program("supervise", binary()).run(script).ok();
    let expected = "unmounted 125\ncontrol 0\nshared 125\ndelegated 137\nroot 137\nleft /sys/fs/cgroup/job\n";
    assert_eq!(outcome.stdout, expected, "{outcome}");
    for (part, count) in [("needs a delegated cgroup", 2), ("rule limit-memory", 2), ("rule self-protection", 1)] {
        assert_eq!(outcome.stderr.matches(part).count(), count, "{outcome}");
    }
}
