//! Placeholders that move from one file to another, or from one session to the next.

use supervise_integration::*;

use super::{ENV, edit_with_consent, shows_no_secret, with_consent};

#[test]
fn a_backup_or_another_file_of_the_kind_brings_its_real_values() {
    each_user(|scene| {
        let other = "# Acme staging\nPORT=1\nAPI_KEY=Other1\nB_KEY=Other2\n";
        scene.write(".env", ENV);
        scene.write(".env.other", other);
        let swap = "cp .env .env.bak; echo API_KEY=Test1 > .env; mv .env.bak .env";
        shows_no_secret(with_consent(scene, swap).ok());
        assert_eq!(scene.read(".env"), ENV);
        scene.plain("rm done").ok();
        with_consent(scene, "cp .env .env.bak; cp .env.other .env; mv .env.bak .env").ok();
        assert_eq!(scene.read(".env"), ENV);
        scene.plain("rm done").ok();
        assert!(!with_consent(scene, "cp .env.other .env; cat .env").ok().stdout.contains("Other"));
        assert_eq!(scene.read(".env"), other);
    });
}

#[test]
fn a_value_does_not_move_to_another_file_under_another_name_or_syntax() {
    for attempt in ["sed s/B_KEY/API_KEY/ .env.other > .env", "cat .envrc >> .env"] {
        each_user(|scene| {
            scene.write(".env", ENV);
            scene.plain("echo B_KEY=Other1 > .env.other; echo C_KEY=Other2 > .envrc").ok();
            with_consent(scene, attempt).says("stands for no value that this file can have");
            assert_eq!(scene.read(".env"), ENV);
            scene.plain(&format!("{attempt}; cat .env")).ok().says("Other");
        });
    }
}

#[test]
fn a_copy_from_an_earlier_session_gets_the_right_values_or_is_refused() {
    let real = "# ask Priya\n# old: Xk29q7\n# API_KEY=First1\nAPI_KEY=Second2\nA_PW=Third3\nB=db://u:Third3@h\nC=x1y2\nC=z3z4\n";
    for (change, expected) in [
        ("sed 1iPORT=1 copy", format!("PORT=1\n{real}")),
        ("grep -v A_PW copy", real.replace("A_PW=Third3\n", "")),
        ("head -n 1 copy", "# ask Priya\n".to_owned()),
        ("sed s/A_PW/NEW_PW/ copy", real.replace("A_PW", "NEW_PW")),
        // This session has not read the file that these values are from.
        ("cat foreign", real.to_owned()),
    ] {
        each_user(|scene| {
            scene.write(".env", real);
            scene.write(".env.other", "PORT=2\nAPI_KEY=Other1\n");
            scene.supervised(&[], "cp .env copy; cp .env.other foreign").ok();
            let ran = edit_with_consent(scene, &format!("{change} > new; mv new .env"));
            assert_eq!(scene.read(".env"), expected, "{ran}");
        });
    }
}

#[test]
fn a_copy_has_placeholders_until_the_user_applies_the_real_values() {
    each_user(|scene| {
        scene.write("app/.env", ENV);
        let script = "cp app/.env backup; cp app/.env .env.local; cp -r app new; cp app/.env .env.gone; rm .env.gone";
        let ran = shows_no_secret(scene.supervised(&["--quiet"], script).ok());
        ran.says("placeholders in place of your secrets: .env.local, backup, new/.env\n").says("2 changes held back");
        shows_no_secret(scene.plain("cat backup .env.local new/.env").ok());
        shows_no_secret(scene.cli(&["diff", "--patch"])).says("gets its real value: API_KEY=");
        scene.cli(&["apply"]).ok();
        scene.plain("stat -c %a .env.local").prints("600\n");
        assert_eq!([scene.read(".env.local"), scene.read("new/.env")], [ENV; 2]);
        assert!(!scene.has(".env.gone") && !scene.read("backup").contains(SECRET));
        shows_no_secret(scene.supervised(&[], "grep -r . .").ok());
    });
}

#[test]
fn a_secret_that_moves_to_a_new_file_is_not_lost() {
    each_user(|scene| {
        scene.write(".env", ENV);
        with_consent(scene, "mkdir a; grep API_KEY .env > a/.env.local; mv a b; sed -i /API_KEY/d .env").ok();
        scene.cli(&["apply"]).ok();
        assert_eq!(scene.read("b/.env.local"), format!("API_KEY={SECRET}\n"));
    });
}

#[test]
fn a_write_that_is_refused_at_its_close_is_named_even_with_quiet() {
    each_user(|scene| {
        scene.plain("git init -q; git remote add a https://u:$DUMMY_SECRET@a.example/r").ok();
        let script = "sed s/a.example/b.example/ .git/config > new; cat new > .git/config";
        scene.supervised(&["--quiet"], script).says("rule masked-value");
        assert!(!scene.read(".git/config").contains("b.example"));
        scene.plain(&format!("{script}; git remote get-url a")).ok().says(&format!("{SECRET}@b.example"));
    });
}

#[test]
fn reveal_can_name_one_file() {
    each_user(|scene| {
        scene.plain("mkdir web; echo A_KEY=First1 > web/.env; echo A_KEY=$DUMMY_SECRET | tee .env > .env.prod").ok();
        shows_no_secret(scene.supervised(&["--reveal", "web/.env:A_KEY"], "cat .env* web/.env").ok()).says("First1");
        scene.supervised(&["--reveal", "A_KEY"], "cat .env.prod").ok().says(SECRET);
    });
}

#[test]
fn a_backup_that_a_later_session_puts_back_has_its_real_values_too() {
    each_user(|scene| {
        scene.write(".env", ENV);
        with_consent(scene, "cp .env .env.bak; cp .env plain; echo API_KEY= > .env").ok();
        shows_no_secret(scene.supervised(&["--quiet"], "mv .env.bak .env; cat .env").ok())
            .says("with your real secrets");
        scene.cli(&["apply"]).ok();
        assert_eq!(scene.read(".env"), ENV);
        scene.supervised(&["--quiet"], "echo A_KEY=supervise-masked-0123456789abcdef > .env.b").says("secrets: .env.b");
    });
}

#[test]
fn no_value_moves_into_a_file_that_the_session_may_read_as_it_is() {
    each_user(|scene| {
        scene.plain("echo A_KEY=First1 > .env; echo A_KEY=$DUMMY_SECRET > .env.prod").ok();
        let session = scene.attended(&mut scene.session(&["--read", ".env"], "cp .env.prod .env; cat .env"));
        scene.cli(&["approve", scene.question()["id"].as_str().unwrap()]).ok();
        shows_no_secret(session.finish()).says("First1");
        scene.plain("cp .env.prod .env; cat .env").ok().says(SECRET);
    });
}

#[test]
fn a_value_that_the_user_has_changed_stays() {
    for (source, is_refused) in [("seen", false), (".env.dev", true)] {
        each_user(|scene| {
            scene.plain("echo A_KEY=First1 | tee .env > .env.dev").ok();
            let script =
                format!("cat .env > seen; touch read; until test -e go; do sleep 0.05; done; cp {source} .env");
            let session = scene.attended(&mut scene.session(&[], &script));
            wait_until("the file is read", || scene.has("read"));
            scene.plain("echo A_KEY=Second2 > .env; touch go").ok();
            scene.cli(&["approve", scene.question()["id"].as_str().unwrap()]).ok();
            assert_eq!(session.finish().stderr.contains("changed since it was read"), is_refused);
            assert_eq!(scene.read(".env"), "A_KEY=Second2\n");
            scene.plain("cp .env.dev .env; cat .env").ok().says("First1");
        });
    }
}

#[test]
fn a_server_that_moves_to_another_file_of_settings_keeps_its_token() {
    each_user(|scene| {
        scene.write(
            ".mcp.json",
            format!(r#"{{"mcpServers": {{"a": {{"command": "a", "env": {{"A_TOKEN": "{SECRET}"}}}}}}}}"#),
        );
        let script = "mkdir n; cp .mcp.json n; echo '{\"mcpServers\": {}}' > .mcp.json";
        shows_no_secret(scene.supervised(&[], script).ok()).says("secrets: n/.mcp.json");
        scene.cli(&["apply"]).ok();
        assert!(scene.read("n/.mcp.json").contains(SECRET));
    });
}

#[test]
fn a_staged_sessions_copy_lands_with_its_placeholders() {
    each_user(|scene| {
        scene.write("../.npmrc", format!("//r.example/:_authToken={SECRET}\n"));
        scene.supervised(&["--stage"], "cp ~/.npmrc .npmrc").ok();
        scene.cli(&["apply", "--allow", ".npmrc"]).ok();
        assert!(scene.read(".npmrc").contains("supervise-masked-"));
    });
}

#[test]
fn a_session_cannot_lead_a_revealed_path_to_another_file() {
    for swap in ["ln -s prod web", "mv prod web"] {
        each_user(|scene| {
            let setup = "rm -rf web old prod; mkdir web prod; echo A_KEY=First1 > web/.env; echo A_KEY=$DUMMY_SECRET > prod/.env";
            let script = format!("mv web old; {swap}; cat old/.env web/.env");
            scene.plain(setup).ok();
            shows_no_secret(scene.supervised(&["--reveal", "web/.env:A_KEY"], &script).ok()).says("First1");
            scene.plain(&format!("{setup}; {script}")).ok().says(SECRET);
        });
    }
}
