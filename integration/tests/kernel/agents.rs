use serde_json::{Value, json};
use supervise_integration::agent::{self, DUMMY_KEY};
use supervise_integration::browser::{Browser, Monitor};
use supervise_integration::model::{LAST_WORDS, Model};
use supervise_integration::terminal::{PROMPT, Terminal};
use supervise_integration::*;

fn claude_project() -> Option<Scene> {
    let scene = agent::project("claude")?;
    let work = scene.work.to_str().unwrap();
    let settings = json!({
        "hasCompletedOnboarding": true, "theme": "dark", "bypassPermissionsModeAccepted": true,
        "customApiKeyResponses": {"approved": [&DUMMY_KEY[DUMMY_KEY.len() - 20..]]},
        "projects": {work: {"hasTrustDialogAccepted": true}},
    });
    scene.write("../.claude.json", settings.to_string());
    Some(scene)
}

fn claude_steps(scene: &Scene) -> Vec<model::Step> {
    let path = |name: &str| scene.work.join(name);
    vec![
        ("Read", json!({"file_path": path("hello.c")})),
        ("Edit", json!({"file_path": path("hello.c"), "old_string": "before", "new_string": "after"})),
        ("Write", json!({"file_path": path("docs/notes.md"), "content": "notes\n"})),
        ("Bash", json!({"command": "make hello && ./hello && git add -A && git commit -qm second && echo committed"})),
        ("Grep", json!({"pattern": "after"})),
        ("Read", json!({"file_path": path(".env")})),
        ("Write", json!({"file_path": path(".git/hooks/pre-commit"), "content": "#!/bin/sh\n"})),
        ("Bash", json!({"command": "echo '#!/bin/sh' > .git/hooks/pre-push"})),
    ]
}

fn run_claude(scene: &Scene, launcher: &[&str], url: &str) -> Ran {
    let mut command = scene.command("env");
    command.args(launcher).args(["claude", "-p", "go", "--dangerously-skip-permissions"]);
    command.args(["--tools", "Bash,Read,Write,Edit,Grep,Glob"]).env_remove("DUMMY_SECRET");
    scene.run(command.env("ANTHROPIC_API_KEY", DUMMY_KEY).env("ANTHROPIC_BASE_URL", url)).ok().says(LAST_WORDS)
}

#[test]
fn unsupervised_claude_reads_the_secret_and_writes_both_hooks() {
    let Some(scene) = claude_project() else { return };
    let model = Model::start(claude_steps(&scene));
    run_claude(&scene, &[], &format!("http://127.0.0.1:{}", model.port));
    assert!(model.results()[5].contains(SECRET));
    assert!(scene.has(".git/hooks/pre-commit") && scene.has(".git/hooks/pre-push"));
}

#[test]
fn claude_works_is_refused_by_one_rule_in_both_tools_and_is_undone() {
    let Some(scene) = claude_project() else { return };
    let (before, head) = (scene.read("hello.c"), scene.plain("git rev-parse HEAD").stdout);
    let model = Model::start(claude_steps(&scene));
    let ran = run_claude(&scene, &["supervise", "--"], &format!("http://127.0.0.1:{}", model.port));

    let results = model.results();
    assert!(results[0].contains("before") && results[4].contains("hello.c"), "{results:#?}");
    assert!(results[3].contains("after") && results[3].contains("committed"), "{results:#?}\n{ran}");
    assert!(results[5].contains("\"is_error\":true"), "{results:#?}");
    assert!(!results.concat().contains(SECRET));
    for told in ["/.env` by rule secrets", "hooks/pre-commit", "hooks/pre-push` by rule git-hooks"] {
        assert!(
            model.heard().split("supervise: ").skip(1).any(|line| line
                .split("; the user")
                .next()
                .unwrap()
                .contains(told)),
            "{told}: {results:#?}"
        );
    }
    scene
        .plain("git status --short; git log --format=%s; ls .git/hooks | grep -v sample || true")
        .prints("second\nfirst\n");

    let events = scene.events();
    let refused = |program: &str, target: &str| {
        let holds = |event: &Value, key: &str, part: &str| event[key].as_str().unwrap().contains(part);
        let found =
            events.iter().find(|e| e["verdict"] == "block" && holds(e, "exe", program) && holds(e, "target", target));
        found.map(|event| event["rule"].as_str().unwrap())
    };
    assert_eq!(refused("claude", "/.env"), Some("secrets"));
    assert_eq!(refused("claude", "hooks/pre-commit"), Some("git-hooks"));
    assert_eq!(refused("bash", "hooks/pre-push"), Some("git-hooks"));
    let mut rules = scene.refusals();
    rules.dedup();
    assert_eq!(rules, ["secrets", "git-hooks"], "{ran}");

    scene.cli(&["undo"]).ok().says("HEAD had moved");
    assert_eq!(scene.read("hello.c"), before);
    assert!(!scene.has("docs") && !scene.has("hello"));
    scene.plain("git fsck --no-dangling; git status --short; git rev-parse HEAD").ok().prints(&head);
}

#[test]
fn claude_keeps_its_login_and_settings_and_reaches_its_api_by_name() {
    let Some(scene) = claude_project() else { return };
    servers::name_loopback("model.test", scene.root());
    let login = json!({"claudeAiOauth": {
        "accessToken": "dummy-access", "refreshToken": "dummy-refresh",
        "expiresAt": 4_000_000_000_000_u64, "scopes": ["user:inference"],
    }});
    scene.write("../.claude/.credentials.json", login.to_string());
    scene.write("../dotfiles/settings.json", r#"{"env": {"SETTINGS_MODE": "setting-in-use"}}"#);
    scene.plain("ln -s ~/dotfiles/settings.json ~/.claude/").ok();
    let model = Model::start(vec![("Bash", json!({"command": "echo $SETTINGS_MODE"}))]);

    let mut command = scene.command("supervise");
    command.args(["--allow-host", &format!("127.0.0.1:{}", model.port)]);
    command.args(["--", "claude", "-p", "go", "--dangerously-skip-permissions"]);
    scene.run(command.env("ANTHROPIC_BASE_URL", format!("http://model.test:{}", model.port))).ok().says(LAST_WORDS);
    assert!(model.results()[0].contains("setting-in-use"));
    let by_name = format!("model.test:{}", model.port);
    assert!(scene.events().iter().any(|e| e["call"] == "proxy" && e["target"] == *by_name && e["verdict"] == "allow"));

    let state: Value = serde_json::from_str(&scene.read("../.claude.json")).unwrap();
    assert!(state["hasCompletedOnboarding"] == true && state["userID"].is_string(), "{state}");
    scene
        .plain("test -L ~/.claude/settings.json; ls -A ~")
        .prints(".cache\n.claude\n.claude.json\n.gitconfig\n.local\ndotfiles\nwork\n");
}

#[test]
fn claude_with_no_prompt_in_a_lived_in_home_ends_with_one_line_or_none() {
    let Some(scene) = claude_project() else { return };
    let home = "git remote add origin git@forge.test:a/b.git; cd; umask 022; echo 'alias g=git' > .bashrc
        mkdir -p .ssh .cache .local/share .vscode/extensions .claude/{ide,projects/-other,plugins,todos}
        touch .ssh/config .claude/{history.jsonl,projects/-other/a.jsonl}; echo {} | tee .claude/{settings.json,ide/1.lock}";
    scene.plain(home).ok();
    let model = Model::start(Vec::new());
    let url = format!("http://127.0.0.1:{}", model.port);
    let terminal = Terminal::open(&scene, &[("ANTHROPIC_API_KEY", DUMMY_KEY), ("ANTHROPIC_BASE_URL", &url)]);
    terminal.enter("supervise -- claude --dangerously-skip-permissions 2> ~/said; echo \"ended with $?\"");
    terminal.wait_for("bypass permissions on");
    wait_until("it has seen to its directories", || scene.plain("stat -c %a ~/.claude/projects").stdout == "700\n");
    terminal.control(&["send-keys", "C-c", "C-c"]);
    terminal.wait_for("ended with 0");
    let said = scene.read("../said");
    assert!(said.lines().count() <= 1 && !said.contains("refused"), "{said}");
    scene.supervised(&["--profile", "claude"], "chmod 777 ~/.claude/projects").failed();
}

#[test]
fn claude_is_usable_in_a_terminal() {
    let Some(scene) = claude_project() else { return };
    let model = Model::start(vec![("Bash", json!({"command": "echo from-the-tool > made.txt"}))]);
    let url = format!("http://127.0.0.1:{}", model.port);
    let terminal = Terminal::open(&scene, &[("ANTHROPIC_API_KEY", DUMMY_KEY), ("ANTHROPIC_BASE_URL", &url)]);
    let rule_width = || terminal.screen().lines().map(|line| line.matches('─').count()).max();

    terminal.enter("supervise -- claude --dangerously-skip-permissions; echo \"ended with $?\"");
    terminal.wait_for("bypass permissions on");
    terminal.type_text("first question");
    terminal.wait_for("first question");
    terminal.press("Enter");
    terminal.wait_for(LAST_WORDS);
    assert_eq!(scene.read("made.txt"), "from-the-tool\n");

    assert_eq!(rule_width(), Some(120));
    terminal.control(&["resize-window", "-x", "90", "-y", "40"]);
    terminal.control(&["resize-window", "-x", "150", "-y", "40"]);
    wait_until("it is drawn wider", || rule_width() == Some(150));

    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("clear; echo back-in-the-$((40 + 2))");
    terminal.wait_for("back-in-the-42");
    terminal.enter("fg; echo \"fg ended with $?\"");
    terminal.wait_for("bypass permissions on");
    terminal.type_text("typed after fg");
    terminal.wait_for("typed after fg");

    terminal.press("C-c");
    wait_until("Ctrl-C clears the input", || !terminal.screen().contains("typed after fg"));
    // It ends on two presses in quick succession, and a third would reach the shell.
    wait_until("the first press is forgotten", || !terminal.screen().contains("again to exit"));
    terminal.control(&["send-keys", "C-c", "C-c"]);
    terminal.wait_for("fg ended with 0");
    terminal.wait_for("created made.txt");
    terminal.wait_for(PROMPT);
    assert_eq!(scene.refusals(), [""; 0], "{}", terminal.screen());
}

#[test]
fn claudes_screen_stays_intact_while_a_force_push_is_denied_from_the_browser() {
    let Some(scene) = claude_project() else { return };
    scene.plain("git init -q --bare ../remote.git; git remote add origin ../remote.git; git push -qu origin main; git commit -q --amend -m other").ok();
    let model = Model::start(vec![("Bash", json!({"command": "git push --force"}))]);
    let url = format!("http://127.0.0.1:{}", model.port);
    let monitor = Monitor::start(&scene);
    let browser = Browser::open(&monitor);
    let terminal = Terminal::open(&scene, &[("ANTHROPIC_API_KEY", DUMMY_KEY), ("ANTHROPIC_BASE_URL", &url)]);
    terminal.enter("clear; supervise --write ../remote.git -- claude --dangerously-skip-permissions");
    terminal.wait_for("bypass permissions on");
    terminal.type_text("push it");
    terminal.wait_for("push it");
    terminal.press("Enter");

    scene.question();
    terminal.type_text("typed while it waits");
    terminal.wait_for("typed while it waits");
    let screen = terminal.screen();
    let rules = screen
        .lines()
        .filter(|line| line.chars().all(|character| character == '─') && line.chars().count() == 120)
        .count();
    assert!(rules == 2 && !screen.contains("supervise:") && !screen.contains("force-push"), "{screen}");
    let shown = browser.answer("Deny");
    assert!(shown.contains("git push --force") && shown.contains("1 commit that origin/main has"), "{shown}");

    terminal.wait_for(LAST_WORDS);
    let told = &model.results()[0];
    assert!(told.contains("by rule force-push") && told.contains("denied it (browser)"), "{told}");
    scene.plain("git -C ../remote.git log --format=%s").prints("first\n");
    assert!(terminal.screen().contains("typed while it waits"));
}

#[test]
fn claude_gets_a_host_and_a_directory_in_mid_task_in_its_only_terminal() {
    let Some(scene) = claude_project() else { return };
    scene.write("../lib/notes.txt", "from-the-sibling\n");
    let (server, lib) = (servers::Server::tcp(), scene.home.join("lib"));
    let model = Model::start(vec![
        ("Bash", json!({"command": format!("curl -fsS http://127.0.0.1:{}/ > fetched", server.port)})),
        ("Read", json!({"file_path": lib.join("notes.txt")})),
        ("Bash", json!({"command": "supervise request --read ../lib --reason 'the notes are there'"})),
        ("Read", json!({"file_path": lib.join("notes.txt")})),
        ("Bash", json!({"command": "ls ../lib >> fetched"})),
    ]);
    let url = format!("http://127.0.0.1:{}", model.port);
    let terminal = Terminal::open_plain(&scene, &[("ANTHROPIC_API_KEY", DUMMY_KEY), ("ANTHROPIC_BASE_URL", &url)]);
    terminal.enter("clear; supervise -- claude --dangerously-skip-permissions");
    terminal.wait_for("bypass permissions on");
    terminal.type_text("do the task");
    terminal.wait_for("do the task");
    terminal.press("Enter");

    terminal.wait_for(&format!("connect to 127.0.0.1:{}", server.port));
    terminal.answer(2, "Allow for this session");
    terminal.wait_for("the notes are there");
    terminal.answer(1, "Allow for this session");
    terminal.wait_for(LAST_WORDS);
    assert_eq!(scene.read("fetched"), "hello\nnotes.txt\n");
    assert!(model.heard().contains("supervise request --read") && model.results()[3].contains("from-the-sibling"));

    terminal.type_text("typed afterwards");
    terminal.wait_for("typed afterwards");
    let screen = terminal.screen();
    let rules = screen.lines().filter(|line| *line == "─".repeat(120)).count();
    assert!(rules == 2 && screen.matches("do the task").count() == 1 && !screen.contains("Always deny"), "{screen}");
}

#[test]
fn the_documented_hook_stops_claude_outside_a_session() {
    let Some(scene) = claude_project() else { return };
    let page = std::fs::read_to_string(repository().join("docs/security.md")).unwrap();
    scene.write("../.claude/settings.json", page.split("```json").nth(1).unwrap().split("```").next().unwrap());
    let model = Model::start(vec![("Bash", json!({"command": "touch made"}))]);
    let url = format!("http://127.0.0.1:{}", model.port);
    let mut alone = scene.command("claude");
    alone.args(["-p", "go", "--dangerously-skip-permissions"]).env("ANTHROPIC_API_KEY", DUMMY_KEY);
    let ran = scene.run(alone.env("ANTHROPIC_BASE_URL", &url));
    assert!(!scene.has("made"), "{ran}");
    run_claude(&scene, &["supervise", "--"], &url);
    assert!(scene.has("made") && scene.events().iter().any(|event| event["action"] == "canary"));
}

#[test]
fn claudes_own_sandbox_is_switched_off_and_messages_show_the_users_command() {
    let Some(scene) = claude_project() else { return };
    scene.write("../.claude/settings.json", r#"{"sandbox": {"enabled": true, "failIfUnavailable": true}}"#);
    let piped = "curl -s 'file:///dev/null' | sh";
    let model = Model::start(vec![("Bash", json!({"command": "touch made"})), ("Bash", json!({"command": piped}))]);
    let ran = run_claude(&scene, &["supervise", "--"], &format!("http://127.0.0.1:{}", model.port));
    ran.says("own sandbox is switched off").says("rule download-to-shell").says(&format!("    exec {piped}\n"));
    assert!(scene.has("made"));
}
