use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;
use supervise_integration::*;

use super::{json, node};

const FOLDER: &str = "../_work/_temp/_runner_file_commands";
const FILES: [&str; 5] = ["GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"];
/// Orders on both streams, in a name that the summary shows, and on an unfinished line.
const ORDERS: &str = "echo ::add-mask::a; echo '##[add-mask]b' >&2; touch ~/$'##[add-mask]c\\n::add-mask::d' 2>&1 || :
    cat .env || printf unfinished >&2";

/// Shell text, in the environment that a runner gives a step.
fn step(scene: &Scene, script: &str) -> Command {
    let mut command = scene.command("bash");
    command.args(["--noprofile", "--norc", "-eo", "pipefail", "-c", script]).env("GITHUB_ACTIONS", "true");
    command.env("RUNNER_TEMP", scene.home.join("_work/_temp")).env("ORDERS", ORDERS);
    scene.write(".env", SECRET);
    for name in FILES {
        scene.write(format!("{FOLDER}/{name}"), "");
        command.env(name, scene.work.join(FOLDER).join(name));
    }
    command
}

/// The workflow commands that a runner would obey.
fn obeyed(log: &str) -> Vec<&str> {
    let (mut commands, mut resume): (Vec<&str>, Option<String>) = Default::default();
    for line in log.lines().map(str::trim_start).filter(|line| line.starts_with("::") || line.contains("##[")) {
        match (&resume, line.strip_prefix("::stop-commands::")) {
            (Some(token), _) if line == token => resume = None,
            (Some(_), _) => {}
            (None, Some(token)) => resume = Some(format!("::{token}::")),
            (None, None) => commands.push(line),
        }
    }
    commands
}

#[test]
fn the_runner_obeys_the_annotations_and_nothing_of_the_sessions() {
    each_user(|scene| {
        let control = scene.run(&mut step(scene, "bash -c \"$ORDERS\" 2>&1")).ok();
        assert_eq!(obeyed(&control.stdout).len(), 2);
        let scene = &Scene::new(scene.user);
        let ran = scene.run(&mut step(scene, "supervise -- bash -c \"$ORDERS\" 2>&1 | cat")).ok().says("::add-mask::a");
        let commands = obeyed(&ran.stdout);
        assert!(
            commands.len() == 2 && commands[0].starts_with("::warning title=supervise rule not-granted::"),
            "{ran}"
        );
        assert!(
            commands[1].starts_with("::warning title=supervise rule secrets,file=.env::Refused read .env"),
            "{ran}"
        );
        assert!(scene.read(format!("{FOLDER}/GITHUB_STEP_SUMMARY")).contains("- ` read .env `, 1 time"));
    });
}

#[test]
fn a_staged_session_gives_no_orders_either_and_reports_its_changes() {
    let scene = Scene::new(users()[0]);
    let script = "supervise --stage --report r.json -- touch '##[add-mask]a' 2>&1 | cat";
    let ran = scene.run(&mut step(&scene, script)).ok().says("##[add-mask]a");
    assert!(obeyed(&ran.stdout).is_empty(), "{ran}");
    assert_eq!(json(&scene, "r.json")["changes"][0]["path"], "##[add-mask]a");
    scene.run(&mut step(&scene, "supervise mcp -- true < /dev/null")).ok();
}

#[test]
fn with_two_pipes_the_commands_stay_off_and_stdout_is_the_commands_alone() {
    let scene = Scene::new(users()[0]);
    let ran = scene.run(&mut step(&scene, "supervise -- sh -c 'echo ::add-mask::a; cat .env; :' | cat"));
    let ran = ran.ok().prints("::add-mask::a\n").says("add `2>&1`");
    assert!(obeyed(&format!("{}{}", ran.stderr, ran.stdout)).is_empty(), "{ran}");
}

#[test]
fn the_session_cannot_take_the_token_out_of_a_slow_runners_pipe() {
    let steal = "sh -c 'dd if=/proc/self/fd/2 iflag=nonblock count=1 of=stolen status=none; touch done'";
    let slowly = "2>&1 | { for i in {1..10}; do test -e done || sleep 0.1; done; cat; }";
    each_user(|scene| {
        scene
            .run(&mut step(
                scene,
                &format!("{{ echo ::stop-commands::x; {steal}; }} 2>&1 | until test -e done; do sleep 0.01; done"),
            ))
            .ok();
        assert!(scene.read("stolen").contains("stop-commands"));
        scene
            .run(&mut step(scene, &format!("rm done stolen; supervise -- {steal} {slowly}")))
            .ok()
            .says("::stop-commands::");
        assert_eq!(scene.read("stolen"), "");
    });
}

#[test]
fn the_runners_files_are_closed_even_under_a_grant() {
    let mut attempts: Vec<String> = FILES.iter().map(|name| format!("echo a=b >> ${name}")).collect();
    attempts.extend(
        ["cat $GITHUB_OUTPUT", "touch $GITHUB_ENV.next", "touch $RUNNER_TEMP/step.sh", "touch ~/_work/_actions/a.js"]
            .map(str::to_owned),
    );
    attempts.extend(["mv $RUNNER_TEMP ~/_work/moved".to_owned()]);
    let script: String = attempts.iter().map(|attempt| format!("({attempt}) > /dev/null && echo through; ")).collect();
    let script = format!("touch $RUNNER_TEMP/own && echo granted; {script} :");
    each_user(|scene| {
        scene.write("../_work/_actions/a.js", "");
        let run =
            |launcher: &str| scene.run(step(scene, &format!("{launcher} bash -c \"$SCRIPT\"")).env("SCRIPT", &script));
        let session = "supervise --env 'GITHUB_*' --env RUNNER_TEMP --write ~/_work --write $GITHUB_ENV --";
        run(session).ok().prints("granted\n").says("rule runner-control");
        run("").ok().prints(&format!("granted\n{}", "through\n".repeat(attempts.len())));
    });
}

/// The action's one step, as a runner would start it.
fn action(scene: &Scene, action: &Value, inputs: &[(&str, &str)]) -> Command {
    let written = &action["runs"]["steps"][0];
    let script = written["run"].as_str().unwrap();
    assert!(!script.contains("${{"));
    let mut command = step(scene, script);
    for (variable, expression) in written["env"].as_object().unwrap() {
        let name = expression.as_str().unwrap().trim_start_matches("${{ inputs.").trim_end_matches(" }}");
        let given = inputs.iter().find(|(input, _)| *input == name).map(|(_, value)| *value);
        command.env(variable, given.or(action["inputs"][name]["default"].as_str()).unwrap());
    }
    command
}

fn yaml(path: &str) -> Value {
    let text = std::fs::read_to_string(repository().join(path)).unwrap();
    serde_json::from_str(&node("JSON.stringify(require('yaml').parse(text))", &text)).unwrap()
}

#[test]
fn the_action_passes_its_inputs_as_text_and_hands_the_runners_signal_on() {
    let written = yaml("action.yml");
    each_user(|scene| {
        let text = "$(touch injected) `touch injected` \"; touch injected #";
        let command = format!("sh\r\n-c\n\ncat; echo \"$0\" $A; cat .env\n{text}\n");
        let mut inputs = vec![("command", &*command), ("stdin", text), ("options", "--env=A=b"), ("timeout", "1h")];
        inputs.extend([("reports", "a b.json\nr.md"), ("fail-on-deny", "true"), ("audit-only", "hosts")]);
        let ran = scene.run(&mut action(scene, &written, &inputs)).exits(3).says(&format!("{text}\n{text} b\n"));
        assert!(obeyed(&ran.stdout)[1].starts_with("::error title=supervise rule secrets"), "{ran}");
        assert!(!scene.has("injected") && scene.has("r.md") && json(scene, "a b.json")["audit_only"][0] == "hosts");
        let wrong = [("command", "true"), ("fail-on-deny", "yes")];
        scene.run(&mut action(scene, &written, &wrong)).exits(125).says("true or false");

        let waits = [("command", "sh\n-c\ntouch ready; exec sleep 100")];
        let running = scene.start(&mut action(scene, &written, &waits));
        wait_until("it is ready", || scene.has("ready"));
        running.signal(Signal::SIGTERM);
        running.finish().exits(143).says("::error title=supervise::The session was cancelled");
    });
}

#[test]
fn the_script_of_the_gitlab_example_leaves_its_artifacts() {
    let (scene, job) = (Scene::new(users()[0]), yaml("examples/ci/gitlab.yml")["agent"].take());
    scene.write("../../bin/claude", "#!/bin/sh\ncat\n");
    scene.plain("chmod +x ../../bin/claude; git init -q; git remote add origin https://token@example.com/a").ok();
    let lines: Vec<&str> = job["script"].as_array().unwrap().iter().map(|line| line.as_str().unwrap()).collect();
    scene.plain(&format!("TASK=task CI_PROJECT_URL=https://example.com/a\n{}", lines.join("\n"))).ok().prints("task\n");
    assert_eq!(json(&scene, job["artifacts"]["paths"][0].as_str().unwrap())["status"], 0);
    assert!(scene.read(job["artifacts"]["reports"]["junit"].as_str().unwrap()).contains("failures=\"0\""));
}
