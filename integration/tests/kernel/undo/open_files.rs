//! Someone else changes a file while the session has it open.

use supervise_integration::actor::Actor;
use supervise_integration::*;

use super::beside::{FILES, words};

#[test]
fn what_two_wrote_at_once_is_kept() {
    for (before, after) in [
        ("exec 3>> src/a; echo agent >&3", "exec 3>&-"),
        ("exec 3>> src/a; echo agent >&3", "sed -i '2i again' src/a"),
        ("exec 3>> src/a; echo agent >&3", "mv src/a src/c; exec 3>&-"),
    ] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let mut agent = Actor::start(scene);
            agent.does(before);
            scene.plain("echo mine >> src/a").ok();
            agent.does(after);
            agent.end();
            scene.cli(&["undo"]).exits(1).says("cannot be told from the session's");
            scene.cli(&["diff"]).exits(1).says("someone else wrote it at the same time");
            scene.plain("grep -rq mine src").ok();
        });
    }
}

#[test]
fn a_truncation_from_outside_is_not_taken_for_the_sessions() {
    let truncate = "perl -e 'truncate \"src/a\", 4'";
    for (before, after) in [
        ("exec 3>> src/a", "true"),
        ("exec 3<> src/a; echo -n x >&3", "true"),
        ("exec 3>> src/a", "seq 100 200 >&3"),
        ("exec 3>> src/a", "rm src/a"),
        // The write fills the file up again.
        ("exec 3<> src/a; read -N 60 <&3", "echo 1 > b; echo 2 > b; seq 100 200 >&3"),
    ] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let mut agent = Actor::start(scene);
            agent.does(before);
            scene.plain(truncate).ok();
            agent.does(after);
            agent.end();
            scene.cli(&["undo"]).exits(1).says("src/a");
            scene.plain("grep -x 30 src/a").exits(1);
        });
    }
    each_user(|scene| {
        scene.plain(FILES).ok();
        scene.supervised(&[], "dd if=/dev/zero of=src/a count=1 conv=notrunc").ok();
        scene.cli(&["undo"]).ok().prints("restored src/a\n");
    });
    for own in [truncate, "perl -e 'truncate STDOUT, 4' >&3", "truncate -s 4 src/a", ": > src/a"] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            scene.supervised(&[], &format!("exec 3>> src/a; {own}; echo agent >&3")).ok();
            scene.cli(&["undo"]).ok().prints("restored src/a\n");
        });
    }
}

#[test]
fn what_someone_does_between_two_looks_is_not_taken_for_the_sessions() {
    let cut = ("exec 3<> src/a; read -N 1000 <&3 || true", "truncate 'src/a', 4", "true");
    // inotify reports the two opens as one.
    let append = "open R, 'src/a'; open W, '>>src/a'; syswrite W, 'mine'; close R";
    for (before, outside, after) in [cut, ("exec 3>> src/a", append, "rm src/a")] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let mut agent = Actor::start(scene);
            agent.does(before);
            // As root it has capabilities, so `/proc` hides its descriptors from the supervisor.
            let mut perl = std::process::Command::new("perl");
            perl.current_dir(&scene.work).args(["-e", &format!("{outside}; open D, '>../written'; <STDIN>")]);
            let mut held = None;
            let write = || {
                held = perl.stdin(std::process::Stdio::piped()).spawn().ok();
                wait_until("the user has written", || scene.has("../written"));
            };
            agent.does_unseen(write, "echo agent >&3");
            let both = scene.read("src/a");
            agent.does(after);
            agent.end();
            held.unwrap().wait().unwrap();
            scene.cli(&["undo"]).exits(1).says("src/a");
            assert_eq!(scene.read("src/a"), both);
        });
    }
}

#[test]
fn the_bytes_of_a_writer_that_still_holds_a_deleted_file_come_back() {
    for (name, is_visible) in [("src/a", true), ("new", true), ("src/a", false), ("new", false)] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let mut agent = Actor::start(scene);
            agent.does(&format!("exec 3>> {name}; echo agent >&3; echo 1 > b; echo 2 > b"));
            // A supervisor has no capabilities, so `/proc` shows it no process that has some.
            let mut held = if is_visible { scene.command("setpriv") } else { std::process::Command::new("setpriv") };
            held.current_dir(&scene.work)
                .args(["--no-new-privs"])
                .args((is_visible && scene.plain("test $UID = 0").status == 0).then_some("--bounding-set=-all"));
            held.args(["sh", "-c", &format!("exec 3>> {name}; echo mine >&3; touch ../written; read line")]);
            let mut held = held.stdin(std::process::Stdio::piped()).spawn().unwrap();
            wait_until("the user has written", || scene.has("../written"));
            agent.does(&format!("rm {name}"));
            agent.end();
            held.wait().unwrap();
            scene.cli(&["undo"]).exits(1).says(name);
            assert_eq!(words(scene, name), "agent mine");
        });
    }
}

#[test]
fn a_large_file_that_is_deleted_while_open_is_saved_or_a_question() {
    each_user(|scene| {
        let mut agent = Actor::start(scene);
        agent.does("exec 3>> log; head -c 3M /dev/zero >&3");
        let mut held = std::fs::File::options().append(true).open(scene.work.join("log")).unwrap();
        std::io::Write::write_all(&mut held, b"mine").unwrap();
        agent.does("rm log");
        agent.end();
        drop(held);
        scene.cli(&["undo"]).exits(1).says("log");
        scene.plain("tail -c 4 log; rm log").ok().prints("mine");
    });
    each_user(|scene| {
        scene.configure("[undo]\nmax_size = '2 MiB'");
        let work = "exec 3> log; head -c 3M /dev/zero >&3; ! rm log; ls; exec 3>&-; rm log";
        scene.supervised(&[], work).ok().prints("log\n").says("cannot-save");
    });
}

#[test]
fn a_cut_in_a_binary_file_is_noticed_after_the_session_has_filled_it_again() {
    each_user(|scene| {
        scene.plain("head -c 64K /dev/urandom > data; echo -ne '\\0' >> data").ok();
        let mut agent = Actor::start(scene);
        agent.does("exec 3<> data; cat <&3 > /dev/null");
        agent.does_unseen(|| drop(scene.plain("perl -e 'truncate \"data\", 4'").ok()), "echo -ne 'a\\0' >&3");
        agent.end();
        scene.cli(&["undo"]).exits(1).says("data");
    });
}

#[test]
fn a_restored_or_landed_file_keeps_its_attributes() {
    // The access list gives user 1234 what the mode seems to give the group.
    let set = r#"echo old > a; python3 -c 'import os, struct
entries = [(1, 6, 0), (2, 6, 1234), (4, 0, 0), (16, 6, 0), (32, 0, 0)]
os.setxattr("a", "system.posix_acl_access", struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *it) for it in entries))
os.setxattr("a", "user.tag", b"red")'"#;
    let show = "python3 -c 'import os, sys; f = sys.argv[1]
print(oct(os.stat(f).st_mode), [os.getxattr(f, name) for name in sorted(os.listxattr(f))])'";
    each_user(|scene| {
        let before = scene.plain(&format!("{set}; {show} a")).ok().says("red").stdout;
        for work in ["echo new > a", "rm a", "echo new > t; mv t a", "mv a b; rm b"] {
            scene.supervised(&[], work).ok();
            scene.cli(&["undo"]).ok();
            scene.plain(&format!("cat a; {show} a")).ok().prints(&format!("old\n{before}"));
        }
        for (work, name) in [("echo new > a", "a"), ("mv a b", "b")] {
            scene.supervised(&["--stage"], work).ok();
            scene.cli(&["apply"]).ok();
            scene.plain(&format!("cat {name}; {show} {name}")).ok().prints(&format!("new\n{before}"));
        }
    });
}

#[test]
fn a_reader_outside_does_not_make_a_deleted_file_shared() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        let before = scene.tree();
        let _reader = std::fs::File::open(scene.work.join("src/a")).unwrap();
        scene.supervised(&[], "exec 3>> src/a; echo agent >&3; rm src/a").ok();
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);
    });
}

#[test]
fn the_users_bytes_come_back_when_the_session_puts_another_file_in_the_place_of_a_shared_one() {
    for replace in ["echo new > t; mv t src/a", "rm src/a; echo new > src/a"] {
        each_user(|scene| {
            scene.plain(FILES).ok();
            let mut agent = Actor::start(scene);
            agent.does("exec 3>> src/a; echo agent >&3");
            scene.plain("echo mine >> src/a").ok();
            agent.does(replace);
            agent.end();
            scene.cli(&["undo"]).exits(1).says("src/a");
            assert_eq!(words(scene, "src/a"), "agent mine");
        });
    }
}

#[test]
fn a_file_that_the_session_also_reads_is_still_its_own_when_it_deletes_it() {
    each_user(|scene| {
        scene.plain(FILES).ok();
        let before = scene.tree();
        let work = "for f in src/a new; do exec 3>> $f 4< $f; echo agent >&3; cat $f; rm $f; done";
        scene.supervised(&[], work).ok();
        scene.cli(&["undo"]).ok();
        assert_eq!(scene.tree(), before);
    });
}
