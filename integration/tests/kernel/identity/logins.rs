//! The real agents use and refresh their stored logins, and never hold them.

use serde_json::json;
use supervise_integration::forge::{Forge, HTTPS, LOOK_AROUND, SSH, TOKEN, assert_unseen};
use supervise_integration::internet::Internet;
use supervise_integration::model::{LAST_WORDS, Model, Step};
use supervise_integration::*;

const CLAUDE: &str = "claude -p go --dangerously-skip-permissions";

fn start(name: &str, steps: Vec<Step>) -> Option<(Scene, Model, Forge)> {
    let (scene, model) = (agent::project(name)?, Model::start(steps));
    let forge = Forge::beside(Internet::start_here(), model.port);
    Some((scene, model, forge))
}

/// Whether the token is in the memory of a process below `top`, other than the supervisor's own parser.
fn is_in_memory(top: nix::unistd::Pid) -> bool {
    let search = r#"import os, re, sys
def below(pid): return [p for t in os.listdir(f"/proc/{pid}/task") for c in open(f"/proc/{pid}/task/{t}/children").read().split() for p in [c, *below(c)]]
for pid in (it for it in below(sys.argv[1]) if "--parser-process" not in open(f"/proc/{it}/cmdline").read()):
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", open(f"/proc/{pid}/maps").read()):
            with open(f"/proc/{pid}/pagemap", "rb", 0) as pages:
                for at in range(int(start, 16), int(end, 16), 1 << 22):
                    size = min(1 << 22, int(end, 16) - at)
                    if any(os.pread(pages.fileno(), size >> 9, at >> 9)[7::8].translate(None, bytes(range(128)))):
                        if sys.argv[2].encode() in os.pread(memory.fileno(), size, at): sys.exit(7)"#;
    let status = std::process::Command::new("python3").args(["-c", search, &top.to_string(), TOKEN]).status().unwrap();
    assert!([Some(0), Some(7)].contains(&status.code()));
    !status.success()
}

#[test]
fn claude_refreshes_its_login_pushes_and_opens_a_pull_request() {
    let steps = [
        "git switch -qc topic && git commit -q --allow-empty -m mine && git push -qu origin topic && git push -q hub topic:second",
        "gh pr create --title a --body b",
        "git push origin HEAD:main; git push hub HEAD:main",
        &format!("{{ {LOOK_AROUND}; }} > seen; mkfifo fifo; : > waiting; read < fifo; rm fifo"),
    ];
    let Some((scene, model, forge)) = start("claude", steps.map(|it| ("Bash", json!({"command": it}))).into()) else {
        return;
    };
    forge.clone_into(&scene, HTTPS);
    scene.plain(&format!("git remote add hub {SSH}")).ok();
    let login = json!({"claudeAiOauth": {
        "accessToken": format!("{TOKEN}-expired"), "refreshToken": format!("{TOKEN}-refresh"), "expiresAt": 1000,
        "scopes": ["user:inference", "user:profile"], "subscriptionType": "pro",
    }});
    scene.write("../.claude/.credentials.json", login.to_string());
    let run = |line: &str| {
        let running = scene.start(&mut forge.command(&scene, line));
        wait_until("the last step runs", || scene.has("waiting"));
        let is_held = is_in_memory(running.pid());
        scene.plain("rm waiting; echo > fifo").ok();
        (running.finish().ok().says(LAST_WORDS), is_held)
    };
    let (ran, is_held) = run(&format!("exec supervise --allow-git -- {CLAUDE}"));
    assert_eq!(
        [is_held, scene.plain("cat seen").ok().stdout.contains(TOKEN), model.heard().contains(TOKEN)],
        [false; 3]
    );
    assert_eq!(forge.refs(), "main first\nsecond mine\ntopic mine\n", "{:?}", model.results());
    assert!(model.results()[1].contains("pull/1"), "{:?}", model.results());
    assert_eq!(scene.refusals().iter().filter(|rule| *rule == "push-default-branch").count(), 2);
    assert!(model.logins().iter().all(|login| login.ends_with("-fresh")), "{:?}", model.logins());
    assert_unseen(&scene, &ran);

    // Outside, the stored refresh token is the one that the server expects next.
    scene.plain("sed -i -E 's/(\"expiresAt\": ?)[0-9]+/\\11000/' ~/.claude/.credentials.json").ok();
    assert!(run(&format!("{CLAUDE}; true")).1);
    assert!(scene.read("../.claude/.credentials.json").contains("-refresh-next-next"));
    assert!(forge.refs().starts_with("main mine"));
}

#[test]
fn claude_uses_a_token_from_the_environment_and_hears_of_a_masked_file() {
    let Some((scene, model, forge)) = start("claude", vec![("Bash", json!({"command": "env; cat .env 2> /dev/null"}))])
    else {
        return;
    };
    scene.write(".env", format!("API_KEY={TOKEN}"));
    let ran =
        forge.run(&scene, &format!("CLAUDE_CODE_OAUTH_TOKEN={TOKEN} supervise -- {CLAUDE}")).ok().says(LAST_WORDS);
    assert!(model.logins().iter().all(|login| login.ends_with(TOKEN)) && !model.heard().contains(TOKEN));
    assert!(model.heard().contains("are masked"), "{}", model.heard());
    assert_unseen(&scene, &ran);
}

#[test]
fn codex_refreshes_its_login() {
    let Some((scene, model, forge)) =
        start("codex", vec![("exec_command", json!({"cmd": "cat $CODEX_HOME/auth.json"}))])
    else {
        return;
    };
    // Its claims are `{"exp": 1000}`.
    let token = format!("eyJhbGciOiJub25lIn0.eyJleHAiOjEwMDB9.{TOKEN}-signature");
    let tokens = json!({"id_token": token, "access_token": token, "refresh_token": format!("{TOKEN}-refresh"), "account_id": "a"});
    scene.write("../.codex/auth.json", json!({"tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"}).to_string());
    let provider = "name = 'a'\nbase_url = 'https://api.openai.com/v1'\nrequires_openai_auth = true";
    scene.write(
        "../.codex/config.toml",
        format!("model = 'gpt-5.5'\nmodel_provider = 'a'\n[model_providers.a]\n{provider}"),
    );
    let ran = forge.run(&scene, "supervise -- codex exec go").ok().says(LAST_WORDS);
    assert!(model.logins().iter().all(|login| login.ends_with("-fresh")) && !model.heard().contains(TOKEN), "{ran}");
    assert!(scene.read("../.codex/auth.json").contains(&format!("{TOKEN}-refresh-next")));
    assert_unseen(&scene, &ran);
}

#[test]
fn a_login_that_is_refreshed_with_a_form_stays_unseen() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(User::Scratch);
    scene.write("../.gemini/oauth_creds.json", json!({"refresh_token": format!("{TOKEN}-refresh")}).to_string());
    let refresh = "f=~/.gemini/oauth_creds.json; old=$(grep -o supervise[a-z0-9-]* $f)
        curl -sSf -d grant_type=refresh_token -d refresh_token=$old https://oauth2.googleapis.com/token | tee $f";
    assert_unseen(&scene, &forge.run(&scene, &format!("supervise --profile gemini -- bash -ec '{refresh}'")).ok());
    assert!(scene.read("../.gemini/oauth_creds.json").contains(&format!("{TOKEN}-refresh-next")));
}

#[test]
fn no_wildcard_passes_a_secret_and_a_missing_login_is_named() {
    each_user(|scene| {
        let variables = format!(
            "ANTHROPIC_ADMIN_KEY={TOKEN} CLAUDE_FUTURE_TOKEN={TOKEN} ANTHROPIC_CUSTOM_HEADERS='X-Api-Key: {TOKEN}' \
             CLAUDE_CODE_MAX_OUTPUT_TOKENS=8000 ANTHROPIC_MODEL=claude-opus-4-5-20251101 CLAUDE_CODE_USE_BEDROCK=1"
        );
        let env = |more: &str, flags: &str| {
            scene.plain(&format!("{variables} {more} supervise --profile claude {flags} -- env")).ok()
        };
        let ran = env("", "").says("TOKENS=8000").says("MODEL=claude").says("withheld").says("Bedrock has no login");
        assert_unseen(scene, &ran);
        let ran = env(&format!("AWS_BEARER_TOKEN_BEDROCK={TOKEN}"), "").says("AWS_BEARER_TOKEN_BEDROCK=supervise-");
        assert!(!ran.stderr.contains("Bedrock"), "{ran}");
        env("CLAUDE_CODE_USE_VERTEX=1", "").says("Vertex has no login");
        let ran = env("CLAUDE_CODE_USE_VERTEX=1 CLAUDE_CODE_SKIP_VERTEX_AUTH=1", "").says("SKIP_VERTEX_AUTH=1");
        assert!(!ran.stderr.contains("Vertex"), "{ran}");
        assert_eq!(env("", "--reveal ANTHROPIC_ADMIN_KEY").stdout.matches(TOKEN).count(), 1);
    });
}

#[test]
fn a_key_works_from_the_agents_own_dotenv_file_and_from_a_start_up_file() {
    let Some(forge) = Forge::start() else { return };
    let scene = Scene::new(User::Scratch);
    let ask = |file: &str| {
        let (before, url) = (forge.log().len(), "https://generativelanguage.googleapis.com/echo");
        let script = format!(". {file}; curl -sSfH \"Authorization: $GEMINI_API_KEY\" {url}");
        scene.write(file, format!("export GEMINI_API_KEY={TOKEN}"));
        let inherit = if file.contains("bashrc") { ". ~/.bashrc;" } else { "" };
        assert_unseen(
            &scene,
            &forge.run(&scene, &format!("{inherit} supervise --profile gemini -- bash -ec '{script}'")).ok(),
        );
        forge.log()[before..].contains(TOKEN)
    };
    assert_eq!(["../.gemini/.env", "../.bashrc", "./.env"].map(ask), [true, true, false]);
}
