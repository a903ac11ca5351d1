//! What a refusal proposes for a file that holds a secret.

use supervise_integration::*;

use super::shows_no_secret;

#[track_caller]
fn proposes_no_grant(scene: &Scene, script: &str) {
    let ran = shows_no_secret(scene.supervised(&[], script).failed());
    let hints = [ran.stderr, scene.cli(&["why", "--all"]).stdout].concat();
    assert!(hints.contains("to permit") && !hints.contains("--read") && !hints.contains("--write"), "{hints}");
    assert!(!scene.cli(&["profile", "learn"]).stdout.contains("files.read"));
}

#[test]
fn keys_stay_refused_and_no_hint_names_one() {
    let login = format!(r#"{{"claudeAiOauth": {{"accessToken": "{SECRET}"}}}}"#);
    let body = "b3BlbnNzaC1rZXktdjEAAAAA".repeat(3);
    let key = format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{body}\n{SECRET}\n-----END OPENSSH PRIVATE KEY-----\n");
    for (file, content) in [
        ("../.ssh/id_ed25519", &*key),
        ("../.git-credentials", SECRET),
        ("../.claude/.credentials.json", &login),
        ("app.template/deploy.pem", &key),
        ("terraform.tfstate", &login),
        ("service-account.json.orig", &login),
        // No rule names these.
        ("../keys/work", &key),
        ("../id_ed25519.github", &key),
        ("../.mbsyncrc", &format!("User me\nPass {SECRET}\n")),
        ("../.bashrc.work", &format!("export A_TOKEN={SECRET}\n")),
        ("../.config/hub", &format!("github.com:\n- user: me\n  oauth_token: {SECRET}\n")),
        ("../.authinfo", &format!("machine a.example login me password {SECRET}\n")),
        ("../.gem/credentials", SECRET),
    ] {
        each_user(|scene| {
            scene.write(file, content);
            scene.plain(&format!("cat {file}")).says(SECRET);
            proposes_no_grant(scene, &format!("cat {file}"));
        });
    }
}

#[test]
fn a_start_up_file_is_proposed_for_writing_only_if_it_has_no_secret() {
    each_user(|scene| {
        scene.write("../.bashrc", format!("export A_TOKEN={SECRET}\n"));
        proposes_no_grant(scene, "echo >> ~/.bashrc");
        scene.write("../.bashrc", "alias l=ls\n");
        scene.supervised(&[], "echo >> ~/.bashrc").failed().says("--write");
    });
}

#[test]
fn a_harmless_file_is_proposed_whatever_its_name() {
    let scene = Scene::new(users()[0]);
    for file in ["../monkey.png", "../login.py", "../.exrc"] {
        scene.write(file, if file.ends_with("py") { "token = lexer.next()" } else { "set nu" });
        scene.supervised(&[], &format!("cat {file}")).failed().says("--read");
    }
}
