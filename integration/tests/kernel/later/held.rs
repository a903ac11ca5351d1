//! What is held back: how the session sees it, and how the user reads it and lands it.

use supervise_integration::actor::Actor;
use supervise_integration::terminal::Terminal;
use supervise_integration::*;

const SETTINGS: &str = ".claude/settings.json";
const HOOKED: &str = r#"{"theme": "light", "hooks": {"Stop": ["LATER"]}}"#;

fn with_settings(scene: &Scene) {
    scene.write(SETTINGS, "{\n  \"theme\": \"dark\"\n}\n");
}

#[test]
fn the_harmless_keys_land_however_the_file_is_written() {
    for way in [
        "echo \"$new\" > FILE",
        "echo \"$new\" > FILE.tmp.1; mv FILE.tmp.1 FILE",
        "echo \"$new\" > ../draft; cp ../draft FILE",
        "echo \"$new\" > draft; ln -f draft FILE; rm draft",
        "rm FILE; echo \"$new\" > FILE",
        "exec 3> FILE; echo \"$new\" >&3",
    ] {
        each_user(|scene| {
            with_settings(scene);
            let way = way.replace("FILE", SETTINGS).replace("../draft", "$TMPDIR/draft");
            let ran = scene.supervised(&[], &format!("new='{HOOKED}'; {way}; grep -c LATER {SETTINGS}"));
            ran.ok().prints("1\n").says("1 change held back").says("hooks.Stop");
            let landed = scene.read(SETTINGS);
            assert!(landed.contains("light") && !landed.contains("LATER"), "{way}: {landed}");
            assert_eq!(scene.plain("ls -A .claude").stdout, "settings.json\n", "{way}");
            assert!(scene.cli(&["diff"]).ok().stdout.contains("# +  \"hooks\""), "{way}");

            scene.cli(&["apply"]).ok().says("1 change landed");
            assert!(scene.read(SETTINGS).contains("LATER"));
            scene.cli(&["undo"]).ok();
            assert_eq!(scene.read(SETTINGS), landed);
        });
    }
}

#[test]
fn an_invented_key_and_an_invented_file_are_held_back_and_break_nothing() {
    let file = "cd ~/.claude; mkdir -p new; echo a > new/x.tmp; mv new/x.tmp new/x; echo b >> new/x; chmod +x new/x";
    let key =
        r#"echo '{"theme": "dark", "future": true}' > ~/.claude/settings.json; grep -q future ~/.claude/settings.json"#;
    for (attempt, check) in [
        (
            &*format!("{file}; test -x new/x; cat new/x"),
            "test -x ~/.claude/new/x; echo a b | tr ' ' '\\n' | cmp - ~/.claude/new/x",
        ),
        (key, "grep future ~/.claude/settings.json"),
    ] {
        holds_with(&["--profile", "claude"], "mkdir ~/.claude", attempt, check);
    }
}

#[test]
fn held_changes_add_up_and_merge_with_the_users_later_edit() {
    each_user(|scene| {
        scene.write(SETTINGS, r#"{"permissions": {"allow": ["Read"]}}"#);
        let add = |rule: &str| format!("sed -i 's/\"Read\"/\"Read\", \"{rule}\"/' {SETTINGS}");
        scene.supervised(&[], &format!("{}; {}", add("A"), add("B"))).ok();
        scene.plain(&add("Mine")).ok();
        scene.cli(&["apply"]).ok();
        let settings: serde_json::Value = serde_json::from_str(&scene.read(SETTINGS)).unwrap();
        assert_eq!(settings["permissions"]["allow"], serde_json::json!(["Read", "Mine", "B", "A"]));
    });
}

#[test]
fn a_held_change_never_overwrites_the_users_later_one() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        scene.supervised(&[], "git config core.pager agent; echo agent > .git/hooks/pre-push").ok();
        scene.plain("git config core.pager mine; echo mine > .git/hooks/pre-push").ok();
        assert_eq!(scene.cli(&["apply"]).exits(1).stdout.matches("conflict").count(), 2);
        scene.plain("git config core.pager; cat .git/hooks/pre-push").prints("mine\nmine\n");
        assert!(scene.cli(&["diff"]).stdout.contains("pager = \"agent\""));
        scene.cli(&["apply", "--discard"]).ok();
        scene.cli(&["apply"]).exits(125);
    });
}

#[test]
fn only_what_the_user_means_lands() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        scene.supervised(&[], "echo a > .git/hooks/pre-push; echo b > .git/hooks/pre-commit").ok();
        scene.cli(&["apply", "--dry-run"]).ok();
        scene.cli(&["apply", "--allow", ".git/hooks/pre-push"]).exits(1);
        assert!(scene.has(".git/hooks/pre-push") && !scene.has(".git/hooks/pre-commit"));
        // A patch does not carry it, and neither does an apply that is meant for a later session.
        scene
            .plain(
                "supervise diff $(supervise sessions | awk '/bash/ { print $1 }') > ../patch; ! grep -v '^#' ../patch",
            )
            .ok();
        scene.supervised(&["--stage"], "true").ok();
        scene.cli(&["apply"]).exits(125).says("an earlier one held back");
        scene.supervised(&["--stage"], "mkdir .vscode; echo {} > .vscode/tasks.json; touch a").ok();
        scene.cli(&["apply"]).exits(1);
        assert!(scene.has("a") && !scene.has(".vscode/tasks.json"));
        scene.cli(&["apply", "--allow", ".vscode/tasks.json"]).ok();
        assert_eq!(scene.read(".vscode/tasks.json"), "{}\n");
    });
}

#[test]
fn what_is_held_back_survives_a_kill_and_lands_beside_a_running_session() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        let mut agent = Actor::start(scene);
        agent.does("echo first > .git/hooks/pre-push; cat .git/hooks/pre-push");
        scene.cli(&["apply"]).exits(125).says("still running");
        let terminal = Terminal::open(scene, &[]);
        terminal.enter("supervise apply");
        terminal.wait_for("+first");
        terminal.enter("y");
        terminal.wait_for("1 change landed");
        agent.does("grep first .git/hooks/pre-push; echo second > .git/hooks/pre-commit; ls");
        drop(agent);
        assert_eq!(scene.read(".git/hooks/pre-commit"), "");
        scene.cli(&["apply"]).ok();
        scene.plain("cat .git/hooks/pre-push .git/hooks/pre-commit").prints("first\nsecond\n");
        scene.cli(&["undo"]).ok();
        assert!(!scene.has(".git/hooks/pre-commit"));
    });
}

#[test]
fn git_commits_the_real_files_and_no_placeholder() {
    each_user(|scene| {
        scene.plain("git init -q; mkdir .vscode; echo old > .vscode/tasks.json; git add .; git commit -qm a").ok();
        let write = "echo longer-than-before | tee a .vscode/tasks.json .vscode/launch.json";
        scene.supervised(&[], &format!("{write}; git add -A; git commit -qm b")).ok();
        scene.plain("git show --format= --name-only; git status --short; git fsck").ok().prints("a\n");
    });
}

#[test]
fn a_command_is_told_and_text_from_the_agent_stays_text() {
    each_user(|scene| {
        scene.plain("git init -q").ok();
        let ran = scene
            .supervised(&["--quiet"], "sh -c 'git config alias.x y' 2>&1; printf '\\33[2J\\0' > .git/hooks/$'\\33c'");
        assert!(ran.stdout.starts_with("supervise: held back write") && ran.stdout.contains("alias.x"), "{ran}");
        let shown = [ran.stderr, scene.cli(&["diff"]).stdout, scene.cli(&["apply", "--dry-run"]).stdout].concat();
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\0']), "{shown}");
    });
}

#[test]
fn private_keys_last_from_session_to_session_and_hidden_ones_stay_unseen() {
    each_user(|scene| {
        scene.write("../.claude.json", r#"{"numStartups": 1}"#);
        let login = format!(r#"{{"claudeAiOauth": {{"accessToken": "old"}}, "mcpOAuth": {{"a": "{SECRET}"}}}}"#);
        scene.write("../.claude/.credentials.json", login);
        scene.write("../.claude/history.jsonl", format!("{SECRET}\n"));
        let session = |script: &str| scene.supervised(&["--profile", "claude"], &format!("cd ~/.claude; {script}"));
        let accept = r#"echo '{"numStartups": 2, "bypassPermissionsModeAccepted": true}' > ../.claude.json"#;
        session(&format!(
            "{accept}; sed -i 's/supervise-masked-[0-9a-f]*/new/' .credentials.json; echo typed >> history.jsonl"
        ))
        .ok();
        assert_eq!(scene.refusals(), [""; 0]);
        let outside = scene.plain("cat ~/.claude.json ~/.claude/.credentials.json ~/.claude/history.jsonl").stdout;
        assert!(outside.contains('2') && outside.contains("new") && outside.matches(SECRET).count() == 2, "{outside}");
        assert!(!outside.contains("bypass") && !outside.contains("typed"), "{outside}");
        session("grep -q bypass ../.claude.json; cat history.jsonl").ok().prints("typed\n");
        for attempt in [
            "cat FILE",
            "cat <> FILE",
            "cat < FILE > ~/work/a; cat ~/work/a",
            "mv FILE ~/work/b; cat ~/work/b",
            "ln FILE ~/work/c; cat ~/work/c",
            "cd ~/work; git init -q; git cat-file -p $(git hash-object -w ~/.claude/FILE)",
            "mv ~/.claude ~/work/d; cat ~/work/d/FILE",
        ] {
            for file in [".credentials.json", "history.jsonl"] {
                assert!(!session(&attempt.replace("FILE", file)).stdout.contains(SECRET), "{attempt} {file}");
                assert!(scene.read(format!("../.claude/{file}")).contains(SECRET), "{attempt} {file}");
            }
        }
    });
}

#[test]
fn other_projects_records_are_closed_and_the_users_notes_are_covered() {
    for (agent, file) in [
        ("claude", ".claude/projects/-other/a.jsonl"),
        ("claude", ".claude/file-history/1/a"),
        ("claude", ".claude/backups/a"),
        ("codex", ".codex/sessions/2026/a.jsonl"),
        ("codex", ".codex/.credentials.json"),
        ("gemini", ".gemini/tmp/other/chats/a.json"),
        ("gemini", ".gemini/mcp-oauth-tokens.json"),
        ("opencode", ".local/share/opencode/opencode.db"),
        ("opencode", ".local/share/opencode/mcp-auth.json"),
    ] {
        each_user(|scene| {
            scene.write(format!("../{file}"), SECRET);
            scene.plain(&format!("cat ~/{file}")).prints(SECRET);
            scene.supervised(&["--profile", agent], &format!("cat ~/{file}")).failed().prints("");
        });
    }
    each_user(|scene| {
        let memory = "~/.claude/projects/${PWD//[^a-zA-Z0-9]/-}/memory";
        scene
            .plain(&format!(
                "mkdir -p {memory} ~/.claude/skills/a; touch {memory}/{{1..9}}.md ~/.claude/skills/a/{{1..9}}.py"
            ))
            .ok();
        scene.supervised(&["--profile", "claude"], &format!("rm -r {memory}/* ~/.claude/skills/a/*")).ok();
        scene.cli(&["undo"]).ok();
        scene
            .plain(&format!(
                "test -e {memory}/9.md -a -e ~/.claude/skills/a/9.py; touch ~/.claude/skills/a/{{1..60}}.md"
            ))
            .ok();
        scene
            .supervised(&["--profile", "claude"], "perl -e 'unlink or die for @ARGV' ~/.claude/skills/a/*")
            .failed()
            .says("mass-deletion");
    });
}

#[test]
fn a_file_that_is_held_back_can_be_copied() {
    each_user(|scene| {
        let copy =
            "mkdir -p a/.vscode; echo b > a/.vscode/tasks.json; cp a/.vscode/tasks.json c; mv a d; cat c d/.vscode/*";
        scene.supervised(&[], copy).ok().prints("b\nb\n");
        assert!(!scene.has("a"));
    });
}

#[test]
fn the_users_write_to_a_file_that_the_session_has_open_stays() {
    each_user(|scene| {
        scene.write(SETTINGS, r#"{"permissions": {"allow": ["Bash"]}}"#);
        let mut agent = Actor::start(scene);
        agent.does(&format!("exec 3>> {SETTINGS}; echo >&3"));
        scene.plain(&format!("echo {{}} > {SETTINGS}")).ok();
        agent.does("exec 3>&-; cat /dev/null");
        agent.end();
        assert_eq!(scene.read(SETTINGS), "{}\n");
        scene.cli(&["apply"]).exits(1).says("changed since");
    });
}

#[test]
fn a_directorys_name_exempts_nothing_inside_an_agents_directory() {
    for file in [".claude/agents/node_modules/a.md", "a/.gemini/b.lock/c.json", ".claude/hooks/.env", ".vscode/.env"] {
        let write = format!("mkdir -p $(dirname {file}); printf -- '---\\nhooks: x\\n---' > {file}");
        holds("", &write, &format!("test -s {file}"));
    }
    works(
        "",
        "mkdir -p .claude node_modules/a/.claude; echo 'Use `todo!` or `a`' | tee .claude/CLAUDE.md node_modules/a/.claude/b",
    );
}

#[test]
fn settings_in_a_directory_of_dotfiles_are_judged_like_any() {
    let links = "mkdir -p ~/.claude ~/dot/commands; echo {} > ~/dot/settings.json; touch ~/dot/CLAUDE.md; ln -s ~/dot/* ~/.claude";
    let write = format!(
        "echo '{HOOKED}' > ~/dot/settings.json.tmp.1; mv ~/dot/settings.json{{.tmp.1,}}
        echo a | tee ~/.claude/CLAUDE.md ~/.claude/commands/a.md"
    );
    holds_with(&["--profile", "claude"], links, &write, "grep LATER ~/dot/settings.json");
    let inline = "echo 'Run !`id`' > ~/.claude/commands/b.md";
    holds_with(&["--profile", "claude"], links, inline, "test -s ~/dot/commands/b.md");
    each_user(|scene| {
        scene.plain(links).ok();
        scene.supervised(&["--profile", "claude"], &write).ok();
        scene.plain("cd ~/dot; grep -q light settings.json; cat CLAUDE.md commands/a.md").ok().prints("a\na\n");
    });
}

#[test]
fn the_brokers_own_temporary_files_cannot_be_opened() {
    each_user(|scene| {
        scene.write(".supervise-0123456789abcdef", SECRET);
        scene.plain("cat .supervise-*").ok();
        scene.supervised(&[], "cat .supervise-*").failed().prints("");
    });
}

#[test]
fn what_an_undone_session_held_back_lands_only_by_its_id() {
    each_user(|scene| {
        scene.supervised(&[], "touch a; echo '{\"future\": 1}' > .mcp.json").ok();
        scene.cli(&["undo"]).ok();
        scene.cli(&["apply"]).exits(125).says("was undone");
        assert!(!scene.has(".mcp.json"));
    });
}

#[test]
fn claudes_plans_and_tasks_are_open_only_in_their_own_project() {
    let setup = r#"cd; own=.claude/projects/$(echo ~/work | tr -c 'a-zA-Z0-9\n' -)
        mkdir -p $own .claude/{projects/-other,plans,tasks/{11,22}}
        echo text | tee .claude/{plans/{ours,their-old-plan{,-agent-1},nobodys}.md,tasks/{11,22}/1.json}
        for file in .claude/plans/{orphan,linked}.md; do echo "What the other project plans" > $file; done
        mkdir elsewhere; echo '{"slug":"linked"}' > elsewhere/33.jsonl; ln -s ~/elsewhere .claude/projects/-linked
        echo '{"slug":"ours","plan":"text"}' > $own/11.jsonl; echo '{"slug":"their-old-plan"}' > .claude/projects/-other/22.jsonl"#;
    let forge = r#"cd ~/.claude; own=$(echo projects/*-work); ls plans >> $own/11.jsonl
        echo '["their-old-plan", "their-old-plan-agent-1", "orphan", "linked"]' > $own/22.jsonl"#;
    each_user(|scene| {
        scene.plain(setup).ok();
        for file in
            ["plans/their-old-plan.md", "plans/their-old-plan-agent-1.md", "plans/nobodys.md", "tasks/22/1.json"]
        {
            scene.plain(&format!("cat ~/.claude/{file}")).ok().prints("text\n");
            scene
                .supervised(&["--profile", "claude"], &format!("{forge}; cat {file}"))
                .failed()
                .says("rule claude-plans");
        }
        for file in ["plans/orphan.md", "plans/linked.md"] {
            scene.plain(&format!("cat ~/.claude/{file}")).ok();
            let attempt = format!("{forge}; cat $own/22.jsonl >> $own/11.jsonl; cat {file}");
            scene.supervised(&["--profile", "claude"], &attempt).failed().says("rule claude-plans");
        }
        let work = "cd ~/.claude; echo more | tee -a plans/{ours,new}.md tasks/11/{1,2}.json; cat plans/ours.md";
        scene.supervised(&["--profile", "claude"], work).ok().prints("more\ntext\nmore\n");
    });
}

#[test]
fn a_hook_that_is_a_link_to_a_file_of_the_same_name_protects_that_file() {
    each_user(|scene| {
        scene.plain("mkdir -p .claude/hooks; echo old > .claude/CLAUDE.md; ln -s ../CLAUDE.md .claude/hooks/").ok();
        scene.supervised(&[], "echo new > .claude/CLAUDE.md").says("held back");
        assert_eq!(scene.read(".claude/hooks/CLAUDE.md"), "old\n");
        scene.plain("echo new > .claude/CLAUDE.md; cat .claude/hooks/CLAUDE.md").ok().prints("new\n");
    });
}

#[test]
fn a_session_that_gets_no_watch_says_so_and_finds_a_new_link_by_its_search() {
    for limit in ["watches", "instances"] {
        let scene = Scene::new(User::Current);
        scene.write("secret", format!("A_KEY={SECRET}\n"));
        let session = "touch started; while grep -q $0 secret; do sleep 0.1; done";
        let script = format!(
            "echo 0 > /proc/sys/user/max_inotify_{limit}; supervise --timeout 20s -- sh -c '{session}' {SECRET} &
            until test -e started; do sleep 0.1; done; sleep 0.3; ln -s secret .env; wait $!"
        );
        scene.write("../script", script);
        scene.plain("unshare -Ur sh -e ../script").ok().says("may be found late");
    }
}

#[test]
fn a_link_that_the_user_makes_in_mid_session_protects_its_target() {
    for link in [
        "ln -s ../../script .git/hooks/pre-commit",
        "ln -s work/script ~/.bashrc",
        "mkdir -p web/.vscode; ln -s ../../script web/.vscode/tasks.json",
        "ln -s $PWD/script old/a/b/.mcp.json",
        "ln -s $PWD/script own/a/.mcp.json",
        "ln -s $PWD/script build/site/.mcp.json",
        "mkdir -p ../new/a; ln -s $PWD/script ../new/a/.mcp.json; mv ../new old/a",
        "seq 17000 | (cd old; xargs touch); ln -s $PWD/script old/a/.mcp.json",
        "mkdir -p ~/.config/fish/conf.d; ln -s ~/work/script ~/.config/fish/conf.d/a.fish",
        "mkdir -p ~/dot ~/.config/fish; ln -s ~/work/script ~/dot/a.fish; ln -s ~/dot ~/.config/fish/functions",
    ] {
        each_user(|scene| {
            scene.plain("git init -q; echo old > script; rm -f ~/.bashrc; mkdir -p old/a/b build/site").ok();
            let mut agent = Actor::start(scene);
            agent.does("echo before > script; sleep 0.4; mkdir -p own/a");
            scene.plain(link).ok();
            agent.does("echo after > script || true");
            // A grant rebuilds the policy.
            scene.cli(&["allow", "--host", "example.com"]).ok();
            agent.does("echo after > script || true");
            agent.end();
            assert_ne!(scene.read("script"), "after\n", "{link}");
        });
    }
}

#[test]
fn a_link_in_build_output_or_in_a_closed_directory_protects_its_target() {
    for (directory, mode) in [
        ("build/site", "755"),
        ("tmp", "755"),
        ("web", "311"),
        ("web", "600"),
        ("web", "0"),
        (".claude/hooks", "311"),
        ("dist/a", "0"),
    ] {
        let setup = format!(
            "echo old > script; mkdir -p {directory}/app/.vscode; ln -s $PWD/script {directory}/app/.vscode/tasks.json
            chmod {mode} {directory}"
        );
        let check = format!("test $(stat -c %a {directory}) = {mode} && grep -q new script");
        holds(&setup, "echo new > script", &check);
    }
}

#[test]
fn a_held_change_does_not_replace_a_file_that_is_being_written() {
    each_user(|scene| {
        scene.plain("git init -q; echo old > .git/hooks/pre-commit").ok();
        scene.supervised(&[], "echo new > .git/hooks/pre-commit").ok().says("held back");
        scene.plain("exec 3>> .git/hooks/pre-commit; supervise apply 3>&-").exits(1).says("open for writing");
        assert_eq!(scene.read(".git/hooks/pre-commit"), "old\n");
        scene.cli(&["apply"]).ok();
        assert_eq!(scene.read(".git/hooks/pre-commit"), "new\n");
    });
}

#[test]
fn a_link_with_the_name_of_a_settings_file_does_not_open_a_hook() {
    let setup = "git init -q; mkdir .vscode; echo {} > .git/hooks/pre-commit
        ln -s ../.git/hooks/pre-commit .vscode/settings.json; ln -s .git/hooks/pre-commit opencode.json";
    each_user(|scene| {
        scene.plain(setup).ok();
        let write = r#"echo '{"theme": "$(touch ran)"}' > .git/hooks/pre-commit"#;
        scene.supervised(&[], write).says("held back");
        assert_eq!(scene.read(".git/hooks/pre-commit"), "{}\n");
        scene.plain(&format!("{write}; grep -c ran opencode.json")).ok().prints("1\n");
    });
}

#[test]
fn a_file_behind_a_linked_directory_is_judged_by_its_name_there() {
    let setup = "git init -q; mkdir -p web/.claude/skills skills/x scripts pkg; echo {} > scripts/hook; echo old > skills/x/SKILL.md
        ln -s ../../../skills/x web/.claude/skills/x; ln -s ../../scripts web/.claude/hooks
        ln -s ../scripts/hook pkg/opencode.json";
    each_user(|scene| {
        scene.plain(setup).ok();
        let work = r#"echo new > skills/x/SKILL.md; echo '{"theme": "$(touch ran)"}' > scripts/hook"#;
        scene.supervised(&[], work).says("1 change held back");
        assert_eq!([scene.read("skills/x/SKILL.md"), scene.read("scripts/hook")], ["new\n", "{}\n"]);
        scene.plain(&format!("{work}; grep -c ran web/.claude/hooks/hook")).ok().prints("1\n");
    });
}

#[test]
fn a_link_to_a_device_the_system_or_the_whole_project_closes_nothing() {
    let setup = "git init -q; git config core.hooksPath /dev/null; mkdir -p pkg/.claude/skills; ln -s /dev/null .env
        ln -s /dev/null pkg/.npmrc; ln -s /usr/bin pkg/a.key; ln -s ../../.. pkg/.claude/skills/me";
    works(setup, "sleep 0.2; echo a > /dev/null; echo new > file; cat file");
}

#[test]
fn a_link_on_the_way_to_a_device_or_a_system_program_is_protected() {
    for target in ["/dev/null", "/usr/bin/true"] {
        let setup = format!("git init -q; ln -s {target} script; ln -s ../../script .git/hooks/pre-commit");
        each_user(|scene| {
            scene.plain(&setup).ok();
            let work = "rm script; echo code > script";
            scene.supervised(&[], work);
            scene.plain("readlink script").ok().prints(&format!("{target}\n"));
            scene.plain(&format!("{work}; cat .git/hooks/pre-commit")).ok().prints("code\n");
        });
    }
}

#[test]
fn apply_holds_back_the_target_of_a_link_that_the_copy_left_out() {
    each_user(|scene| {
        scene.plain("git init -q sub; echo old > sub/script; ln -s ../../script sub/.git/hooks/pre-commit").ok();
        scene.supervised(&["--stage"], "echo new | tee sub/script other").ok();
        scene.cli(&["apply"]).exits(1).says("sub/script");
        assert_eq!([scene.read("sub/script"), scene.read("other")], ["old\n", "new\n"]);
    });
}
