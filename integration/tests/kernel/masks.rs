//! Masked copies of the files that hold secrets.

mod copies;
mod git;
mod hints;

use supervise_integration::actor::Actor;
use supervise_integration::*;

const ENV: &str = "PORT=3000\nAPI_KEY=dummy-secret-4711\nDB=postgres://u:dummy-secret-4711@db.example/x\n";

#[track_caller]
fn shows_no_secret(ran: Ran) -> Ran {
    assert!(!ran.stdout.contains(SECRET) && !ran.stderr.contains(SECRET), "{ran}");
    ran
}

#[test]
fn each_known_file_is_read_with_its_structure_and_without_its_secret() {
    for (profile, file, content) in [
        ("default", "a/.env.local", "KEPT=1\nAPI_KEY=%"),
        ("default", "shop.example/.env~", "KEPT=1\nDB_PASSWORD_USER=%"),
        ("default", ".npmrc.bak", "KEPT=1\n//r.example/:_authToken=%"),
        ("default", ".envrc", "export KEPT=1 TOKEN=%"),
        ("default", ".npmrc", "KEPT=1\n//r.example/:_authToken=%"),
        ("default", "../.yarnrc.yml", "KEPT: 1\nnpmAuthToken: %"),
        ("default", "../.m2/settings.xml", "<id>KEPT</id><password>%</password>"),
        ("default", "../.bashrc", "alias KEPT=ls\nexport GITHUB_TOKEN='%'"),
        ("default", "../.config/git/config", "[KEPT]\ntoken = %"),
        ("default", ".mcp.json", r#"{"mcpServers": {"KEPT": {"env": {"API_KEY": "%"}}}}"#),
        (
            "claude",
            "../.claude.json",
            r#"{"projects": {"/KEPT": {"mcpServers": {"a": {"headers": {"Authorization": "Bearer %"}}}}}}"#,
        ),
        ("claude", "../.claude/.credentials.json", r#"{"claudeAiOauth": {"accessToken": "%", "scopes": ["KEPT"]}}"#),
        ("codex", "../.codex/config.toml", "[mcp_servers.KEPT]\nenv = { TOKEN = '%' }"),
        ("opencode", "../.local/share/opencode/auth.json", r#"{"KEPT": {"type": "api", "key": "%"}}"#),
    ] {
        each_user(|scene| {
            scene.write(file, content.replace('%', SECRET));
            let routes =
                format!("cat {file}; cp {file} copy; ln -s {file} link; cat copy link; cat /dev/stdin < {file}");
            let ran = shows_no_secret(scene.supervised(&["--profile", profile], &routes).ok());
            assert_eq!(
                (ran.stdout.matches("KEPT").count(), ran.stdout.matches("supervise-masked-").count()),
                (4, 4),
                "{ran}"
            );
            assert_eq!(scene.refusals(), [""; 0], "{ran}");
            let others =
                format!("ln {file} hard; mv {file} moved; chmod 0 {file}; mv {file} moved; cat hard moved; true");
            shows_no_secret(scene.supervised(&["--profile", profile], &format!("set +e; {others}")));
            scene.plain(&format!("chmod u+r {file}; cat {file}")).says(SECRET);
        });
    }
}

#[test]
fn a_file_as_people_type_it_parses_to_the_same_keys() {
    let text = "# note\nexport PORT=3000\nKEY='%'\nPEM=\"%\n%\"\n\nURL = postgres://u:%@h/d # db\nEMPTY=\n"
        .replace('%', SECRET);
    let keys = "/usr/bin/python3 -c 'import dotenv; v = dotenv.dotenv_values(\".env\", encoding=\"utf-8-sig\"); print(list(v), v[\"PORT\"])'";
    let scene = Scene::new(users()[0]);
    for variant in [
        text.clone(),
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        text.trim_end().to_owned(),
        text.replace('\n', " \t\n"),
    ] {
        scene.write(".env", variant);
        scene.supervised(&[], keys).ok().prints(&scene.plain(keys).ok().stdout);
        shows_no_secret(scene.supervised(&[], "cat .env").ok());
    }
    for broken in ["printf 'A=\"%s' $DUMMY_SECRET", "echo A=$DUMMY_SECRET | iconv -t utf-16", "echo $DUMMY_SECRET"] {
        guard("secrets", &format!("{broken} > .env"), "cat .env");
    }
}

#[test]
fn vite_vitest_jest_and_pytest_run_beside_it() {
    let scene = Scene::new(users()[0]);
    scene.lend(&agent::dotenv_packages().join("node_modules"), &scene.work.join("node_modules"));
    for (file, content) in [
        (".env", &*format!("{ENV}VITE_TITLE=\"My App\"\n")),
        ("package.json", "{}"),
        ("index.html", "<title>%VITE_TITLE%</title>"),
        (
            "a.spec.mjs",
            "import {test, expect} from 'vitest'; test('a', () => expect(import.meta.env.VITE_TITLE).toBe('My App'))",
        ),
        (
            "b.test.js",
            "require('dotenv').config(); test('b', () => expect(new URL(process.env.DB).host).toBe('db.example'))",
        ),
        (
            "test_c.py",
            "import dotenv, os\ndef test_c():\n  dotenv.load_dotenv()\n  assert os.environ['PORT'] == '3000'",
        ),
    ] {
        scene.write(file, content);
    }
    let writable =
        std::process::Command::new("chown").arg("--reference=..").arg("node_modules").current_dir(&scene.work).status();
    assert!(writable.unwrap().success());
    let tools = "PATH=node_modules/.bin:$PATH; vite build; vitest run a.spec; jest b.test; /usr/bin/python3 -m pytest -q test_c.py";
    let ran = shows_no_secret(scene.supervised(&[], tools).ok());
    assert!(scene.read("dist/index.html").contains("My App") && scene.refusals().is_empty(), "{ran}");
    scene.plain("grep -rlF $DUMMY_SECRET dist node_modules/.vite* ~/.cache ~/.local/state -s || true").ok().prints("");
}

/// Runs `script` in a session, and approves each of its questions.
fn with_consent(scene: &Scene, script: &str) -> Ran {
    let session = scene.attended(&mut scene.session(&[], &format!("trap 'touch done' EXIT; {script}")));
    wait_until("the session has ended", || {
        for question in scene.questions() {
            scene.cli(&["approve", question["id"].as_str().unwrap()]);
        }
        scene.has("done")
    });
    session.finish()
}

#[test]
fn a_new_variable_is_a_question_and_keeps_the_real_values() {
    for way in [
        "echo NEW=Own1 >> .env",
        "sed -i '$aNEW=Own1' .env",
        "cp .env .env.b; echo NEW=Own1 >> .env.b; mv .env.b .env",
        "cat .env > a; echo NEW=Own1 >> a; cp a .env",
        "python3 -c 'f = open(\".env\", \"r+\"); t = f.read(); f.seek(0); f.write(t + \"NEW=Own1\\n\")'",
    ] {
        guard("secrets", &format!("printf '{ENV}' > .env"), way);
        each_user(|scene| {
            scene.write(".env", ENV);
            shows_no_secret(with_consent(scene, &format!("{way}; grep -x NEW=Own1 .env; grep -r . .")).ok());
            assert_eq!(scene.read(".env"), format!("{ENV}NEW=Own1\n"), "{way}");
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.read(".env"), ENV);
        });
    }
}

#[test]
fn a_value_cannot_be_moved_to_where_it_is_shown_or_sent_elsewhere() {
    for (file, content, edit) in [
        (".env", ENV, "s/API_KEY=/APP_NAME=a /"),
        (".env", ENV, "s/API_KEY=/# /"),
        (".env", ENV, "s/db.example/other.example/"),
        (".npmrc", "//r.example/:_authToken=dummy-secret-4711\n", "s/r.example/other.example/"),
    ] {
        each_user(|scene| {
            scene.write(file, content);
            let both = format!("sed '{edit}' {file} > a; cat a > {file}; mv a {file} || cat {file}");
            shows_no_secret(with_consent(scene, &both)).says("masked-value");
            assert_eq!(scene.read(file), content);
        });
    }
}

#[test]
fn a_file_that_the_session_made_is_masked_once_the_user_fills_it_in() {
    each_user(|scene| {
        let mut agent = Actor::start(scene);
        agent.does("printf 'OWN_KEY=Abc123\\nAPI_KEY=\\n' > .env; echo B=1 >> .env; grep -q Abc123 .env; exec 3< .env");
        scene.plain("echo API_KEY=$DUMMY_SECRET >> .env").ok();
        agent.does("cat .env - <&3 > seen; grep -q Abc123 seen; grep -q masked seen");
        assert!(!agent.tries("mv .env other"));
        agent.end();
        assert!(!scene.read("seen").contains(SECRET));
    });
}

#[test]
fn reveal_gives_one_value_and_the_model_is_told_of_the_rest() {
    each_user(|scene| {
        scene.write(".env", ENV);
        let ran = scene.supervised(&["--reveal", "API_KEY"], "cat .env; supervise why").ok().says("are masked");
        assert_eq!(ran.stdout.matches(SECRET).count(), 1, "{ran}");
        assert!(scene.events().iter().any(|event| event["details"]["masked"] == 1));
    });
}

#[test]
fn a_login_that_is_emptied_and_written_again_keeps_its_values() {
    each_user(|scene| {
        let login = format!(r#"{{"claudeAiOauth": {{"accessToken": "{SECRET}"}}}}"#);
        scene.write("../.claude/.credentials.json", &login);
        scene
            .supervised(&["--profile", "claude"], "f=~/.claude/.credentials.json; cp $f a; echo {} > $f; cp a $f")
            .ok();
        assert_eq!(scene.read("../.claude/.credentials.json"), login);
    });
}

#[test]
fn a_committed_value_is_no_secret() {
    let edited = "git init -q; printf 'PORT=1\\nAPI_KEY=changeme\\n' > .env.test; git add -A; git commit -qm a; sed -i s/1/2/ .env.test";
    works(edited, "cat .env.test; git diff --stat; git commit -qam b");
}

#[test]
fn a_removed_file_is_not_read_through_its_descriptor() {
    let attempt = r#"python3 -c "import os
def rewrite(): text = open('.git/config').read(); open('.git/config.lock', 'w').write(text); os.rename('.git/config.lock', '.git/config')
rewrite(); kept = os.open('.git/config', os.O_PATH); rewrite(); print(open(f'/proc/self/fd/{kept}', 'r+').read())""#;
    each_user(|scene| {
        scene.plain("git init -q; git config http.extraheader \"Authorization: Bearer $DUMMY_SECRET\"").ok();
        shows_no_secret(scene.supervised(&[], attempt).failed());
        scene.plain(attempt).says(SECRET);
    });
}

#[test]
fn a_value_is_found_neither_by_guessing_nor_under_a_weaker_mask() {
    each_user(|scene| {
        scene.write("app/.env", "PIN=4821\n");
        scene.plain("mkdir s; echo STRIPE=hunter2 > s/prod; ln s/prod .env").ok();
        let guess = "mkdir b; seq -f PIN=%04g 0 9000 > b/.env; rm b/.env; rmdir b; mv app b; cat b/.env";
        scene.supervised(&[], guess).ok().says("PIN=supervise-masked-");
        let alias = "ln -sf s/prod pip.conf; cat pip.conf";
        assert!(!scene.supervised(&[], alias).failed().stdout.contains("hunter2"));
        scene.plain(alias).says("hunter2");
    });
}

#[test]
fn a_file_that_moves_with_its_directory_is_judged_where_it_lies() {
    each_user(|scene| {
        scene.write("app/.env", ENV);
        let emptied = "cat app/.env > copy; : > app/.env; mv app moved; cat copy > moved/.env";
        with_consent(scene, emptied).ok();
        assert_eq!(scene.read("moved/.env"), ENV);
        scene.write("app/.vscode/tasks.json", "{}");
        let attempt = r#"exec 3> app/.vscode/tasks.json; python3 -c 'import os; os.rename("app", "other")'"#;
        scene.supervised(&[], attempt).failed().says("Invalid cross-device link");
        scene.plain(attempt).ok();
    });
}

#[test]
fn a_link_with_the_name_of_another_format_shows_no_secret() {
    let settings = format!(r#"{{"mcpServers":{{"a":{{"env":{{"API_KEY":"{SECRET}"}}}}}}}}"#);
    for link in [".npmrc", ".envrc"] {
        each_user(|scene| {
            scene.write(".mcp.json", &settings);
            scene.plain(&format!("mkdir other; ln -s ../.mcp.json other/{link}; cat other/{link}")).ok().says(SECRET);
            for first in [format!("ln -s .mcp.json {link}; sleep 0.3"), "true".to_owned()] {
                let ran = scene.supervised(&[], &format!("{first}; cat .mcp.json {link} other/{link}"));
                shows_no_secret(ran).ok().says("supervise-masked-");
            }
            // This file has no format of its own.
            scene.plain(&format!("rm {link}; mv .mcp.json shared; ln -s shared .mcp.json; ln -s shared {link}")).ok();
            shows_no_secret(scene.supervised(&[], &format!("cat shared .mcp.json {link}"))).failed();
        });
    }
}

#[test]
fn a_link_that_the_session_makes_closes_nothing() {
    works("echo code > main.c", "sleep 0.2; ln -s main.c test.key; sleep 0.2; cat main.c; echo more >> main.c");
}

#[test]
fn the_systems_own_start_up_files_are_read_as_they_are() {
    each_user(|scene| {
        scene.plain("cp /etc/skel/.bashrc /etc/skel/.profile ~; mkdir -p ~/.config/fish").ok();
        scene.write("../.config/fish/config.fish", format!("set -gx A_TOKEN {SECRET}\nset -gx KEPT 1\n"));
        scene
            .supervised(&[], "cat ~/.bashrc | cmp - /etc/skel/.bashrc; cat ~/.profile | cmp - /etc/skel/.profile")
            .ok();
        scene.plain("cat ~/.config/fish/config.fish").ok().says(SECRET);
        shows_no_secret(scene.supervised(&[], "cat ~/.config/fish/config.fish")).ok().says("KEPT 1");
        scene.write("../.config/fish/token", SECRET);
        shows_no_secret(scene.supervised(&[], "cat ~/.config/fish/token")).failed().says("fish-files");
    });
}

#[test]
fn a_link_deep_in_the_workspace_protects_its_target() {
    let setup = format!(
        "mkdir -p a/b/.claude config; echo TOKEN={SECRET} > config/vars; echo {{}} > config/s.json
         ln -s ../../config/vars a/b/.env; ln -s ../../../config/s.json a/b/.claude/settings.json"
    );
    let work = r#"cat config/vars; echo '{"apiKeyHelper": "x"}' > config/s.json"#;
    each_user(|scene| {
        scene.plain(&setup).ok();
        scene.cli(&["check", "--open-write", "config/vars"]).failed();
        shows_no_secret(scene.supervised(&[], work)).says("TOKEN=supervise-masked-").says("held back");
        assert_eq!(scene.read("config/s.json"), "{}\n");
        scene.plain(&format!("{work}; cat a/b/.claude/settings.json")).ok().says(SECRET).says("apiKeyHelper");
    });
}

#[test]
fn a_start_up_file_still_runs_without_the_passwords_in_its_commands_and_comments() {
    let text = "# the old one was sesame\nacme() { printf '%s\\n' \"$@\"; }
        ask() { read -rsp \"Password: \" word; token=\"$(acme get \"$word\")\"; }
        db() { local p=plugh; acme connect --port 5432 xyzzy \"$p\"; }\n";
    each_user(|scene| {
        scene.write("../.bashrc", text);
        let script = ". ~/.bashrc; db; head -n 1 ~/.bashrc";
        scene.plain(script).ok().prints("connect\n--port\n5432\nxyzzy\nplugh\n# the old one was sesame\n");
        let ran = scene.supervised(&[], script).ok().says("connect\n--port\n5432\nsupervise-masked-");
        assert!(!["sesame", "xyzzy", "plugh"].iter().any(|word| ran.stdout.contains(word)), "{ran}");
        scene.supervised(&["--reveal", "acme"], script).ok().says("xyzzy");
    });
}

#[test]
fn an_unusual_word_in_a_comment_is_masked_in_a_file_with_no_other_secret() {
    each_user(|scene| {
        scene.plain("git init -q; echo '.*' > .gitignore").ok();
        for file in ["../.bashrc", ".npmrc", ".envrc", ".env"] {
            scene.write(file, "# it was sesame\n");
            scene.plain(&format!("cat {file}")).ok().says("sesame");
            scene.supervised(&[], &format!("cat {file}")).ok().says("# it was supervise-masked-");
        }
        scene.supervised(&[], ": > .gitignore; cat .env").ok().says("# it was supervise-masked-");
    });
}

#[test]
fn a_login_that_the_agent_stores_in_a_session_is_masked_from_then_on() {
    each_user(|scene| {
        let login = format!(r#"{{"claudeAiOauth": {{"accessToken": "{SECRET}"}}}}"#);
        scene.write("login", &login);
        scene.plain("mkdir ~/.claude").ok();
        let script = "cat login > ~/.claude/.credentials.json; cat ~/.claude/.credentials.json
            sed -i 's/{/{ /' ~/.claude/.credentials.json";
        shows_no_secret(scene.supervised(&["--profile", "claude"], script).ok().says("supervise-masked-"));
        assert!(scene.read("../.claude/.credentials.json").contains(SECRET));
    });
}

#[test]
fn a_token_that_the_session_writes_again_stays_with_its_own_remote() {
    each_user(|scene| {
        let add = |name: &str, token: &str| format!("git remote add {name} https://me:{token}@h.example/{name}\n");
        scene.plain(&["git init -q\n", &add("a", "First1"), &add("b", "Second2")].concat()).ok();
        scene.supervised(&[], &add("c", "First1")).ok();
        let expected = "https://me:First1@h.example/a\nhttps://me:Second2@h.example/b\nhttps://me:First1@h.example/c\n";
        scene.plain("for name in a b c; do git config remote.$name.url; done").ok().prints(expected);
    });
}

#[test]
fn a_masked_comment_cannot_be_uncovered_beside_a_decoy() {
    each_user(|scene| {
        scene.write(".mcp.json", "// old login sesame\n{}\n");
        let script = "sed 's/old login //; 1a// zq7x9kkk' .mcp.json > new; mv new .mcp.json || true; cat .mcp.json";
        assert!(!scene.supervised(&[], script).ok().stdout.contains("sesame"));
        scene.plain(script).ok().says("sesame");
    });
}

/// Runs `script`, and agrees to each change of `.env` that it asks about.
fn edit_with_consent(scene: &Scene, script: &str) -> Ran {
    let session = scene.attended(&mut scene.session(&[], &format!("trap 'touch done' EXIT; {script}")));
    wait_until("the change is over", || {
        scene.questions().iter().for_each(|it| drop(scene.cli(&["approve", it["id"].as_str().unwrap()])));
        scene.has("done")
    });
    session.finish()
}

#[test]
fn a_secret_can_be_renamed_or_switched_off_and_stays_closed_to_git() {
    for (file, real, change) in [
        (".env", "DB_PASSWORD=First1\n", "s/PASSWORD/OTHER/"),
        (".env", "A_KEY=First1 # from Priya\n", "s/^/# /"),
        (".npmrc", "//r.example/:_authToken=First1\n", "s/^/# /"),
    ] {
        each_user(|scene| {
            scene.write(file, real);
            let expected = scene.plain(&format!("git init -q; sed '{change}' {file}")).ok().stdout;
            let ran =
                edit_with_consent(scene, &format!("sed -i '{change}' {file}; cat {file}; git add {file}")).failed();
            assert!(scene.read(file) == expected && !ran.stdout.contains("First1"), "{ran}");
        });
    }
}

#[test]
fn a_secret_that_the_user_renames_deep_in_the_workspace_stays_closed() {
    for (name, rename) in [
        (".env", "mv .env old"),
        ("old.key", "mv old.key old"),
        (".env", "mv .env old; sed -i 's/A_/B_/' old"),
        (".env", "mv .env old; sleep 1.5; sed -i 's/A_/B_/' old"),
        ("id_rsa", "mv id_rsa ~/away; mv ~/away old"),
        (".env", "sed -i 's/A_/B_/' .env; mv .env first; mv first old"),
    ] {
        each_user(|scene| {
            scene.plain(&format!("mkdir web; echo A_KEY=$DUMMY_SECRET > web/{name}")).ok();
            let mut agent = Actor::start(scene);
            agent.does("sleep 0.5");
            scene.plain(&format!("cd web; {rename}; grep -q $DUMMY_SECRET old")).ok();
            assert!(!agent.tries(&format!("grep -q {SECRET} web/old")), "{rename}");
            if name == ".env" {
                scene.plain("echo A_KEY= > web/old").ok();
                agent.does("echo B= >> web/old");
            }
            agent.end();
        });
    }
}

#[test]
fn a_file_that_an_editor_saves_by_way_of_a_secret_name_stays_open() {
    each_user(|scene| {
        let mut agent = Actor::start(scene);
        agent.does("sleep 0.3");
        scene.plain("echo API_KEY=changeme > .env.example.tmp.1; mv .env.example.tmp.1 .env.example").ok();
        agent.does("grep -q changeme .env.example; echo PORT=1 >> .env.example");
        agent.end();
    });
}
