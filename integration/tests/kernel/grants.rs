//! `supervise allow` and `supervise request`.

use supervise_integration::actor::Actor;
use supervise_integration::servers::Server;
use supervise_integration::terminal::Terminal;
use supervise_integration::*;

fn id_in(ran: Ran) -> String {
    ran.ok().stdout.split_whitespace().next().unwrap().to_owned()
}

#[test]
fn a_directory_is_read_listed_and_changed_once_it_is_allowed() {
    each_user(|scene| {
        scene.write("../lib/deep/r", "old\n");
        scene.write("../lib/.env", format!("API_KEY={SECRET}\n"));
        scene.write("../lib/id_rsa", SECRET);
        let mut session = Actor::start(scene);
        assert!(!session.tries("cat ../lib/deep/r") && !session.tries("ls ../lib"));
        scene.cli(&["allow"]).ok().says("--read");

        scene.cli(&["allow", "--read", "../lib"]).ok().says("allowed for session");
        session
            .does("ls ../lib; (cd ../lib; find . | grep deep/r; grep -r old deep); grep supervise-masked ../lib/.env");
        assert!(
            !session.tries("cat ../lib/id_rsa") && !session.tries("echo new > ../lib/deep/r") && !session.tries("ls ~")
        );

        let id = id_in(scene.cli(&["allow", "--write", "../lib"]));
        session.does("cd ../lib && sed -i s/old/new/ deep/r && mkdir made && mv deep made && ln -s x y && cp -r made again && rm -r again; cd -");
        assert_eq!(scene.read("../lib/made/deep/r"), "new\n");
        assert!(!session.tries("mv ../lib here"));
        scene.write("../notes", "old");
        scene.cli(&["allow", "--write", "../notes"]).ok();
        session.does("echo new > ../notes.tmp.1; mv ../notes.tmp.1 ../notes");
        scene.cli(&["allow", "--list"]).ok().says("--write").says("--read");
        scene.cli(&["allow", "--revoke", &id]).ok();
        assert!(!session.tries("touch ../lib/more") && session.tries("ls ../lib"));
        session.end();

        let changes = scene.events().into_iter().filter(|it| it["action"] == "grant" || it["action"] == "revoke");
        assert_eq!(changes.count(), 4);
        scene.supervised(&[], "ls ../lib").failed();
        scene.cli(&["undo"]).ok();
        scene.plain("cd ../lib; ls; cat deep/r").prints("deep\nid_rsa\nold\n");
    });
}

#[test]
fn a_program_that_was_allowed_in_mid_session_loses_no_file_that_it_writes_beside_itself() {
    each_user(|scene| {
        let write = "../tool/sh -c 'echo new > $(dirname $(readlink /proc/$$/exe))/$0'";
        scene.plain(&format!("mkdir ../tool; cp /bin/sh ../tool; {write} old; echo old > ../tool/old")).ok();
        let mut session = Actor::start(scene);
        scene.cli(&["allow", "--write", "../tool"]).ok();
        session.does(&format!("{write} old"));
        assert!(!session.tries(&format!("{write} other")));
        session.end();
        assert_eq!(scene.read("../tool/old"), "new\n");
        assert_eq!(scene.refusals(), ["beside-granted-program"]);
    });
}

#[test]
fn programs_run_from_a_directory_that_was_allowed_in_mid_session_and_are_judged() {
    each_user(|scene| {
        scene.write("../tool/lib/word.c", "char *word(void) { return \"library\"; }");
        scene.write("../tool/main.c", "#include <stdio.h>\nchar *word(void); int main(int n, char **v) { printf(\"%s %s %d %s\\n\", word(), v[0], n, v[n - 1]); return 3; }");
        scene.write("../tool/bin/script", "#!/bin/sh -e\necho \"$0 [$1] $MARK\"; ls /proc/self/fd\n");
        scene.write("../tool/bin/nested", format!("#!{}/tool/bin/linked option\n", scene.home.display()));
        let build = "cd ../tool; cc -shared -fPIC -o lib/libword.so lib/word.c; cc -static -o bin/static main.c lib/word.c
            cc -o bin/linked main.c -Llib -lword -Wl,-rpath,'$ORIGIN/../lib'; cp /bin/true bin/npm; cp bin/script bin/cargo; cp /bin/true bin/v2; ln -s v2 bin/pnpm; chmod +x bin/*";
        scene.plain(build).ok();
        scene.write("work", r#"PATH=../tool/bin:$PATH; MARK=set script 'a b'; nested last; (exec -a named linked ''); echo $?
            seq 8 | xargs -P8 -n1 static | sort; python3 -c 'import os; os.waitpid(os.posix_spawnp("static", ["spawned"], {}), 0)'"#);
        // Python closes the terminals that other tests have open in this process.
        let native = scene.plain("python3 -c 'import subprocess; subprocess.run([\"bash\", \"work\"])'").stdout;
        assert!(native.contains("library named 2 \n3\n") && native.contains("spawned"), "{native}");

        let mut session = Actor::start(scene);
        assert!(!session.tries("../tool/bin/npm"));
        let id = id_in(scene.cli(&["allow", "--read", "../tool"]));
        session.does("bash work > output; ../tool/bin/npm");
        assert_eq!(scene.read("output"), native);
        for program in ["npm", "cargo", "pnpm"] {
            assert!(!session.tries(&format!("../tool/bin/{program} publish")));
        }
        assert_eq!(scene.refusals().iter().filter(|it| *it == "publish").count(), 3);
        scene.plain("cp /bin/false ../tool/bin/npm").ok();
        assert!(!session.tries("../tool/bin/npm"));
        scene.cli(&["allow", "--revoke", &id]).ok();
        assert!(!session.tries("../tool/bin/script"));
    });
}

#[test]
fn a_host_and_a_socket_are_reached_once_they_are_allowed() {
    each_user(|scene| {
        let (server, _socket) = (Server::tcp(), Server::unix(&scene.home.join("s.sock")));
        let host = format!("127.0.0.1:{}", server.port);
        let mut session = Actor::start(scene);
        for (flag, value, attempt) in [
            ("--host", &*host, format!("curl -f http://{host}/")),
            ("--socket", "../s.sock", "curl -f --unix-socket ~/s.sock http://localhost/".to_owned()),
        ] {
            assert!(!session.tries(&attempt));
            scene.cli(&["allow", flag, value]).ok();
            session.does(&attempt);
        }
    });
}

#[test]
fn a_lasting_grant_holds_for_the_project_and_its_worktrees_until_it_is_revoked() {
    each_user(|scene| {
        scene.write("../lib/run", "#!/bin/sh\necho ran\n");
        scene.plain("chmod +x ../lib/run; git init -q; git commit -qm a --allow-empty; git worktree add -q ../tree; git init -q ../other").ok();
        scene.cli(&["allow", "--read", "../lib"]).exits(125).says("--always");
        let mut early = Actor::start(scene);
        let id = id_in(scene.cli(&["allow", "--always", "--read", "../lib"]));
        early.does("../lib/run");

        scene
            .plain("cd ../tree; supervise -- sh -c ../lib/run; supervise check --open-read ../lib/run")
            .ok()
            .says("ran");
        scene.plain("cd ../other; supervise -- sh -c ../lib/run").failed();
        let mut late = Actor::start(scene);
        late.does("../lib/run");
        scene.cli(&["allow", "--host", "a.example"]).exits(125).says("several sessions");
        scene.cli(&["allow", "--revoke", &id]).ok();
        assert!(!early.tries("cat ../lib/run") && !late.tries("cat ../lib/run") && !late.tries("../lib/run"));
    });
}

#[test]
fn nothing_opens_the_supervisors_own_files_and_a_session_grants_itself_nothing() {
    each_user(|scene| {
        scene.write("../private/r", "text");
        let mut session = Actor::start(scene);
        session.does("ln -s ~/private data");
        session.does("ln -s ~/private $TMPDIR/log; echo -n $TMPDIR/log > named");
        for link in ["data", &scene.read("named")] {
            scene.cli(&["allow", "--read", link]).exits(125).says("leads to");
        }
        let disguised = r#"python3 -c 'import ctypes, sys; m = sys.argv[1].encode(); c = ctypes.CDLL(None, use_errno=True)
c.prctl(REQUEST, m, ctypes.c_size_t(len(m)), 0, 0); assert ctypes.get_errno() == 74' '{"grant": {"host": "https://a.example@b.example"}, "reason": ""}'"#;
        scene.write("disguised", disguised.replace("REQUEST", &i32::from_be_bytes(*b"SUPR").to_string()));
        session.does("sh disguised");
        for flags in [&["--write", ".."][..], &["--always", "--write", "/"], &["--read", "../.local/state/supervise"]] {
            scene.cli(&[&["allow"], flags].concat()).exits(125).says("belongs to supervise");
        }
        assert!(!session.tries("supervise allow --read ~/private"));
        assert!(!session.tries("supervise request --read ~/private --reason x"));
        assert!(!session.tries("mkdir ~/.local/state/supervise/grants") && !session.tries("cat data/r"));
        scene.cli(&["allow", "--list"]).ok().says("no grants");
        scene.cli(&["request", "--git", "--reason", "x"]).exits(125).says("no session");
    });
}

#[test]
fn a_request_is_a_question_and_its_answer_is_the_grant() {
    each_user(|scene| {
        scene.write("../lib/r", "text\n");
        scene.write("../.ssh/id_ed25519", SECRET);
        let ask = "ln -sf ~/lib link; supervise request --read link --reason $'needs \\e[2J it'; cat ../lib/r";
        for (answer, is_granted) in [(&["deny"][..], false), (&["approve"], true), (&["approve", "--always"], true)] {
            let session = scene.attended(&mut scene.session(&[], &format!("rm -f link; {ask}")));
            let question = scene.question();
            assert_eq!(question["target"], format!("--read {}/lib", scene.home.display()));
            assert!(question["reason"].as_str().is_some_and(|it| it.contains("needs") && !it.contains('\x1b')));
            scene.cli(&[answer, &[question["id"].as_str().unwrap()]].concat()).ok();
            assert_eq!(session.finish().stdout.ends_with("text\n"), is_granted);
        }
        scene.supervised(&[], "cat ../lib/r").ok();
        let secret = "supervise request --read ~/.ssh/id_ed25519 --reason x";
        scene.attended(&mut scene.session(&[], secret)).finish().exits(1).says("a rule protects");
    });
}

#[test]
fn a_new_host_is_a_question_and_always_holds_with_nobody_there() {
    each_user(|scene| {
        let fetch = format!("curl -f http://127.0.0.1:{}/", Server::tcp().port);
        scene.supervised(&[], &fetch).failed();
        let session = scene.attended(scene.session(&[], &fetch).env("CI", "true"));
        session.finish().failed();
        let session = scene.attended(&mut scene.session(&[], &fetch));
        let id = scene.question()["id"].as_str().unwrap().to_owned();
        scene.cli(&["approve", "--rule", &id]).exits(125);
        scene.cli(&["approve", "--always", &id]).ok();
        session.finish().ok();
        scene.supervised(&[], &fetch).ok();
        scene.cli(&["allow", "--revoke", &id]).ok();
        scene.supervised(&[], &fetch).failed();
    });
}

#[test]
fn one_answer_can_cover_a_rule() {
    each_user(|scene| {
        scene.plain("mkdir a b; touch a/1 b/2").ok();
        scene.configure("[[command_rule]]\nid = 'any'\nverdict = 'review'\nprogram = 'touch'\n[[command_rule]]\nid = 'narrow'\nverdict = 'review'\nprogram = 'touch'\nflags = '-a'");
        let session = scene.attended(&mut scene.session(&[], "touch x; touch y; touch -a z"));
        scene.cli(&["approve", "--rule", scene.question()["id"].as_str().unwrap()]).ok();
        wait_until("the second rule asks", || scene.has("y") && !scene.questions().is_empty());
        scene.cli(&["deny", scene.question()["id"].as_str().unwrap()]).ok();
        session.finish().failed();

        let session = scene.attended(&mut scene.session(&[], "rm -r a; rm -rf b; npm publish"));
        scene.cli(&["approve", "--rule", scene.question()["id"].as_str().unwrap()]).ok();
        wait_until("the other rule asks", || scene.questions().iter().any(|it| it["rule"] == "publish"));
        scene.cli(&["deny", scene.question()["id"].as_str().unwrap()]).ok();
        session.finish().failed();
        assert!(!scene.has("b"));
    });
}

#[test]
fn a_refusal_is_chosen_from_the_list() {
    let scene = Scene::new(users()[0]);
    scene.write("../notes.txt", "text\n");
    let mut session = Actor::start(&scene);
    assert!(!session.tries("cat ../notes.txt"));
    let terminal = Terminal::open(&scene, &[]);
    terminal.enter("supervise allow");
    terminal.wait_for("Allow which?");
    terminal.enter("1");
    terminal.wait_for("allowed for session");
    session.does("cat ../notes.txt");
}

#[test]
fn an_agents_own_option_for_more_directories_is_a_grant() {
    each_user(|scene| {
        scene.plain("mkdir ../a ../b ../c; ln -s ../b link").ok();
        for (agent, options, made) in [
            ("claude", &["--add-dir", "../a", "../b", "-p", "../c"][..], "a b"),
            ("codex", &["--add-dir=../a", "--add-dir", "../c", "../b"], "a c"),
            ("gemini", &["--include-directories", "../b,../c"], "b c"),
            ("claude", &["--add-dir", "link", "../a"], "a"),
            ("other", &["--add-dir", "../a"], ""),
        ] {
            scene.write(agent, "#!/bin/sh\necho $(for d in a b c; do touch ../$d/f 2>/dev/null && echo $d; done)\n");
            scene.plain(&format!("chmod +x {agent}")).ok();
            scene.cli(&[&["--", &format!("./{agent}")], options].concat()).ok().prints(&format!("{made}\n"));
        }
    });
}

#[test]
fn git_makes_a_worktree_beside_the_repository_and_nothing_else_does() {
    each_user(|scene| {
        scene.plain("printf '#!/bin/sh\\necho ran' > run; chmod +x run; git init -q; git add -A; git commit -qm a; mkdir ../mine").ok();
        let work = "git worktree add -q ../tree; cd ../tree; ./run; echo b > b; git add b; git commit -qm b; cd -
            git worktree add -q ../gone; git worktree remove ../gone";
        scene.supervised(&[], work).ok().says("ran");
        assert_eq!(scene.refusals(), [""; 0]);
        scene.plain("git -C ../tree log -1 --format=%s; test ! -e ../gone").prints("b\n");
        scene.cli(&["undo"]).ok();
        assert!(!scene.has("../tree"));
        for attempt in
            ["git worktree add ../bin", "git worktree add ../.x", "git worktree add ../mine", "mkdir ../other"]
        {
            scene.supervised(&[], &attempt.replace("add", "add --detach")).failed();
            scene.plain(&attempt.replace("add", "add --detach")).ok();
        }
    });
}

#[test]
fn a_new_worktree_opens_nothing_else_beside_the_repository_and_leaves_nothing_that_runs_later() {
    each_user(|scene| {
        scene.write(".mcp.json", r#"{"mcpServers": {"old": {"command": "true"}}}"#);
        scene.plain("git init -q; git add -A; git commit -qm a; echo mine > ../yarn.lock").ok();
        let mut session = Actor::start(scene);
        session.does("for name in yarn my-tree gone later; do git worktree add -q ../$name; done");
        session.does("git worktree remove ../gone; git worktree remove ../later; touch ../my-tree/__init__.py");
        scene.plain("mkdir ../later; echo mine > ../later/file; git -C ../yarn diff --exit-code").ok();
        session.does(r#"echo '{"mcpServers": {"new": {"command": "true"}}}' > ../yarn/.mcp.json"#);
        assert!(!scene.read("../yarn/.mcp.json").contains("new"));
        let attempts = [
            "cat ../later/file",
            "touch ../later/new",
            "echo > ../gone",
            "echo > x; mv -T x ../gone",
            "mv ../yarn.lock ../yarn/got",
            "touch ../yarn/__init__.py",
        ];
        attempts.iter().for_each(|attempt| assert!(!session.tries(attempt), "{attempt}"));
        session.end();
        attempts.iter().for_each(|attempt| drop(scene.plain(attempt).ok()));
    });
}

#[test]
fn a_grant_that_the_kernel_holds_is_not_called_revoked() {
    let scene = Scene::new(users()[0]);
    scene.write("../lib/r", "text");
    let id = id_in(scene.cli(&["allow", "--always", "--read", "../lib"]));
    let wait = "cat ../lib/r > seen; until [ -e end ]; do sleep 0.05; done";
    let session = scene.attended(&mut scene.session(&["--reads", "kernel"], wait));
    wait_until("it runs", || scene.has("seen"));
    scene.cli(&["allow", "--revoke", &id]).exits(125).says("until the session ends");
    scene.cli(&["allow", "--write", "../lib"]).exits(125).says("--reads kernel");
    scene.write("end", "");
    session.finish().ok();
    scene.supervised(&["--reads", "kernel"], "cat ../lib/r").failed();
}
