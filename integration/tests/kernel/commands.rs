use supervise_integration::*;

const PROFILE: &str = r#"cat > ~/p.toml <<'END'
[[command_rule]]
id = "no-forbidden"
verdict = "block"
reason = "a test says so"
instead = "touch something else"
program = "touch"
arguments = "forbidden"
END"#;
const FLAGS: [&str; 2] = ["--profile", "../p.toml"];

#[test]
fn a_refused_command_is_refused_however_it_is_started() {
    let loader = "$(ldd /usr/bin/touch | grep -o '/lib[^ ]*/ld-[^ ]*')";
    for attempt in [
        "touch forbidden",
        "printf '#!/bin/sh\ntouch forbidden' > s; chmod +x s; ./s",
        "printf '#!/usr/bin/touch forbidden' > s; chmod +x s; ./s",
        "python3 -c 'import subprocess; subprocess.check_call([\"touch\", \"forbidden\"])'",
        "python3 -c 'import os; os.execve(os.open(\"/usr/bin/touch\", 0), [\"x\", \"forbidden\"], {})'",
        "python3 -c 'import os; m = os.memfd_create(\"m\"); os.write(m, open(\"/usr/bin/touch\", \"rb\").read()); os.execve(m, [\"x\", \"forbidden\"], {})'",
        "printf 'all:\n\ttouch forbidden' > Makefile; make",
        "env touch forbidden",
        "echo forbidden | xargs touch",
        "cp /usr/bin/touch mine; echo >> mine; ./mine forbidden",
        "ln -s /usr/bin/touch mine; ./mine forbidden",
        "exec -a ls touch forbidden",
        &format!("{loader} /usr/bin/touch forbidden"),
        &format!("cp {loader} mine; ./mine --argv0 x /usr/bin/touch forbidden"),
    ] {
        guard_with(&FLAGS, "no-forbidden", PROFILE, attempt);
    }
}

#[test]
fn a_refusal_is_a_clean_error_that_explains_itself() {
    each_user(|scene| {
        scene.plain(PROFILE).ok();
        scene.supervised(&FLAGS, "touch forbidden || echo $?; touch fine").ok().prints("126\n");
        let ran = scene.cli(&[&FLAGS[..], &["--", "touch", "forbidden"]].concat()).exits(126);
        ran.says("rule no-forbidden: a test says so").says("instead: touch something else").says("to permit: disable");
        assert!(scene.has("fine") && !scene.has("forbidden"));
    });
}

#[test]
fn arguments_that_change_after_the_verdict_never_run() {
    each_user(|scene| {
        scene.write("race.c", include_str!("programs/exec_race.c"));
        scene.plain(&format!("{PROFILE}\ncc -pthread race.c -o race; ./race; rm forbidden")).ok();
        scene.supervised(&FLAGS, "./race").ok();
        assert!(scene.has("harmless") && !scene.has("forbidden"));
        assert!(scene.refusals().contains(&"exec-swapped".to_owned()), "the race was never won, so nothing was shown");
    });
}

#[test]
fn programs_start_as_they_do_natively() {
    let work = r#"printf '#!/bin/sh -u\necho "$0" "$@"\n' > inner; printf '#!./inner  one two \n' > outer
        echo 'echo no interpreter line' > bare; chmod +x inner outer bare; ./outer '' 'a b'; ./bare
        /bin/echo $(seq 20000) | wc -c
        python3 -c 'import os, threading; threading.Thread(target=os.execv, args=("/bin/echo", ["e", "from a thread"])).start(); threading.Event().wait()'"#;
    works("", work);
}

#[test]
fn a_program_that_cannot_be_read_does_not_run() {
    let scene = Scene::new(users()[0]);
    scene.plain("cp /bin/true mine; chmod 111 mine; ./mine").ok();
    scene.supervised(&[], "./mine").exits(126);
}
