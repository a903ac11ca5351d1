//! supervise as a wrapper in CI.

mod endings;
mod github;
mod limits;
mod reports;
mod rollout;

use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use supervise_integration::*;

fn json(scene: &Scene, path: &str) -> Value {
    serde_json::from_str(&scene.read(path)).unwrap()
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// Prints a JavaScript expression, which has the packages of `headless/package.json`, and `text`.
#[track_caller]
fn node(expression: &str, text: &str) -> String {
    static PREFIX: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
        let (prefix, wanted) = (build_folder().join("readers"), include_str!("headless/package.json"));
        if std::fs::read_to_string(prefix.join("installed")).ok().as_deref() != Some(wanted) {
            std::fs::create_dir_all(&prefix).unwrap();
            std::fs::write(prefix.join("package.json"), wanted).unwrap();
            let install = words("install --ignore-scripts --no-audit --no-fund --loglevel=error");
            assert!(Command::new("npm").args(install).current_dir(&prefix).status().unwrap().success());
            std::fs::write(prefix.join("installed"), wanted).unwrap();
        }
        prefix
    });
    let script = format!("const text = process.env.TEXT; {expression}");
    let output = Command::new("node").args(["-p", &script]).env("TEXT", text).current_dir(&*PREFIX).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
