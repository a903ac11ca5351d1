//! Sessions that ask the reference approver.

use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, getsockname, socket};

use super::screen::Screen;
use super::team::*;
use super::*;

fn headless(team: &Team<'_>, scene: &Scene, script: &str, choice: &str) -> Ran {
    let running = scene.start(&mut scene.session(&["--headless"], script));
    team.answer(choice);
    let ran = running.finish();
    assert_eq!(answers(scene), [format!("{choice}/{PERSON}/remote")], "{ran}");
    ran
}

#[test]
fn a_named_person_answers_a_headless_session_and_is_remembered() {
    each_user(|scene| {
        let team = Team::new(scene, "");
        headless(&team, scene, ASKS, "once").ok().prints("42\n");
        headless(&team, scene, ASKS, "deny").failed().prints("").says("on call denied it (remote)");
        headless(&team, scene, &format!("{ASKS}; {ASKS}"), "session").ok().prints("42\n42\n");
        headless(&team, scene, ASKS, "always").ok();
        headless(&team, scene, "expr 7", "never").failed();
        drop(team);
        scene.supervised(&[], ASKS).ok().prints("42\n");
        scene.supervised(&[], "expr 7").failed().says("on call has denied it for good");
    });
}

#[test]
fn the_first_answer_wins_and_the_other_channels_are_withdrawn() {
    let scene = scene();
    let (team, screen) = (Team::new(&scene, ""), Screen::new(&scene));
    let running = screen.ask(ASKS);
    let page = team.page();
    let late = team.form(&page, "once");
    screen.choose("Deny");
    running.finish().failed();
    wait_until("it is withdrawn", || team.open().is_none());
    assert_eq!(team.visit(&page, &["-d", &late]).0, 410);

    let running = screen.ask(ASKS);
    team.answer("once");
    running.finish().ok().prints("42\n");
    assert!(scene.questions().is_empty());
    wait_until("it is closed", || screen.shown() == 0);
}

#[test]
fn a_question_outlives_a_restart_of_the_approver() {
    let scene = scene();
    let team = Team::new(&scene, "");
    let running = scene.start(&mut scene.session(&[], ASKS));
    team.page();
    let team = team.restart();
    team.answer("once");
    running.finish().ok().prints("42\n");
}

#[test]
fn an_unreachable_approver_leaves_the_local_channels_and_a_warning() {
    let scene = scene();
    // Bound, so that no other test gets the port, and not listening.
    let closed = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    bind(closed.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0)).unwrap();
    use_remote(&scene, &format!("http://{}", getsockname::<SockaddrIn>(closed.as_raw_fd()).unwrap()));
    let running = scene.attended(&mut scene.session(&[], ASKS));
    wait_for_warning(&scene);
    approve(&scene).ok();
    running.finish().ok().prints("42\n").says("the approver is unreachable");
    scene.supervised(&[], ASKS).failed().prints("").says("the approver is unreachable");
}

#[test]
fn a_missing_short_or_wrong_secret_is_named() {
    let scene = scene();
    let team = Team::new(&scene, "");
    scene.write("../secret", TOKEN);
    scene.supervised(&[], ASKS).failed().says("both ends need the same secret");
    scene.write("../secret", "short");
    scene.supervised(&[], "true").exits(125).says("shorter than 32 characters");
    scene.plain("rm ~/secret").ok();
    scene.supervised(&[], "true").exits(125).says("the approval secret is missing: cannot read");
    configure(&scene, &format!("remote = \"{}\"", team.url));
    scene.supervised(&[], "true").exits(125).says("set `approval.secret_file` or $SUPERVISE_APPROVAL_SECRET");

    let mut session = scene.session(&["--env", "SUPERVISE_APPROVAL_SECRET"], &format!("env; {ASKS}"));
    let running = scene.start(session.env("SUPERVISE_APPROVAL_SECRET", SHARED));
    team.answer("once");
    assert!(!running.finish().ok().says("PATH=").stdout.contains(SHARED));

    use_remote(&scene, "http://approver.invalid");
    scene.supervised(&[], "true").exits(125).says("it needs https");
}

#[test]
fn a_session_reaches_neither_the_approver_nor_its_secret() {
    let scene = scene();
    let (team, other) = (Team::new(&scene, ""), servers::Server::tcp());
    let port: u16 = team.url.rsplit(':').next().unwrap().parse().unwrap();
    let fetch = |port: u16| {
        let ways = "for host in localhost 127.0.0.1 '[::ffff:127.0.0.1]'; do for direct in '*' ''; do";
        format!("{ways} curl -s --noproxy \"$direct\" http://$host:{port}/ || true; done; done")
    };
    let flags = ["--allow-host", "localhost", "--allow-host", "127.0.0.1"];
    assert_eq!(scene.plain(&fetch(port)).ok().stdout.matches("Sign in").count(), 6);
    assert_eq!(scene.supervised(&flags, &fetch(other.port)).ok().stdout.matches("hello").count(), 6);
    for url in [team.url.clone(), format!("http://localhost:{port}")] {
        use_remote(&scene, &url);
        let ran = scene.supervised(&flags, &fetch(port)).ok();
        assert!(!ran.stdout.contains("Sign in"), "{url}: {ran}");
    }
    scene.write("../note", "open");
    scene.plain("cat ~/secret").ok().says(SHARED);
    let ran = scene.supervised(&["--read", "../note", "--read", "../secret"], "cat ~/note ~/secret");
    ran.failed().prints("open");
}

#[test]
fn a_session_cannot_listen_on_the_approvers_port_at_another_address() {
    each_user(|scene| {
        let team = Team::new(scene, "");
        let listen = |port: &str| format!("python3 -c 'import socket; socket.create_server((\"127.0.0.2\", {port}))'");
        let attempt = listen(team.url.rsplit(':').next().unwrap());
        scene.plain(&attempt).ok();
        scene.supervised(&[], &listen("0")).ok();
        scene.supervised(&[], &attempt).failed().says("self-protection").says("listening on 127.0.0.2");
    });
}

#[test]
fn a_secret_that_the_kernel_alone_could_not_hide_stops_the_start() {
    each_user(|scene| {
        let team = Team::new(scene, "");
        let kernel = ["--reads", "kernel"];
        scene.plain("cat ~/secret").ok().says(SHARED);
        scene.supervised(&kernel, "echo started; cat ~/secret").failed().prints("started\n");
        scene.plain("mv ~/secret shared; cat shared").ok().says(SHARED);
        configure(scene, &format!("remote = \"{}\"\nsecret_file = \"~/work/shared\"", team.url));
        scene.supervised(&[], "echo started; cat shared").failed().prints("started\n");
        scene.supervised(&kernel, "cat shared").exits(125).prints("").says("could read `approval.secret_file`");
    });
}

#[test]
fn remote_only_switches_the_local_channels_off_and_the_user_cannot_lift_it() {
    if !privileged("a private /etc") {
        return;
    }
    let scene = scene();
    let (team, screen) = (Team::new(&scene, ""), Screen::new(&scene));
    let running = screen.ask(ASKS);
    scene.cli(&["approve", "--always", &text(&scene.question()["id"])]).ok();
    running.finish().ok();
    wait_until("it is withdrawn", || team.open().is_none());
    let notified = screen.last();

    let machine =
        format!("[approval]\nremote_only = true\nremote = \"{}\"\nsecret_file = \"/etc/supervise/secret\"", team.url);
    servers::add_to_etc(&[("supervise/config.toml", &machine), ("supervise/secret", SHARED)], scene.root());
    configure(&scene, "desktop = true");
    let running = screen.session(ASKS);
    let id = text(&scene.question()["id"]);
    approve(&scene).exits(125).says("the remote approver alone");
    let left = r#"{"v":1,"choice":"once","by":"me","channel":"terminal"}"#;
    scene.write(format!("../.local/state/supervise/pending/{id}.answer"), left);
    team.answer("deny");
    running.finish().failed().prints("");
    assert_eq!(answers(&scene), [format!("deny/{PERSON}/remote")]);
    assert_eq!((screen.shown(), &screen.last()["id"]), (0, &notified["id"]));
    headless(&team, &scene, ASKS, "once").ok().prints("42\n");

    for lifting in ["remote_only = false", "remote = \"http://127.0.0.1:1\"", "secret_file = \"~/secret\""] {
        configure(&scene, lifting);
        scene.supervised(&[], "true").exits(125).says("the machine's");
    }
}
