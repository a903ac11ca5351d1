//! The real agents, from their npm packages in a private prefix.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::{Scene, User, build_folder, privileged, repository, servers};

pub const DUMMY_KEY: &str = "dummy-for-the-scripted-model";

/// Installs the packages of `integration/NAME/package.json`, and returns their prefix.
fn install(name: &str) -> PathBuf {
    let prefix = build_folder().join(name);
    let wanted = std::fs::read(repository().join("integration").join(name).join("package.json")).expect("package.json");
    std::fs::create_dir_all(&prefix).expect("a folder");
    let lock = std::fs::File::create(prefix.join("lock")).expect("a lock");
    lock.lock().expect("the lock");
    if std::fs::read(prefix.join("installed")).ok().as_ref() != Some(&wanted) {
        std::fs::write(prefix.join("package.json"), &wanted).expect("package.json");
        let mut npm = Command::new("npm");
        npm.args(["install", "--no-audit", "--no-fund", "--loglevel=error"]).current_dir(&prefix);
        assert!(npm.status().expect("npm").success(), "cannot install the packages of integration/{name}");
        std::fs::write(prefix.join("installed"), wanted).expect("a stamp");
    }
    prefix
}

/// Call it before the network is cut off.
fn installed() -> &'static PathBuf {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| install("agents"));
    &PREFIX
}

/// The official MCP SDK and servers. Call it before the network is cut off.
pub fn mcp_packages() -> &'static PathBuf {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| install("mcp"));
    &PREFIX
}

/// Vite, vitest, jest, dotenv and Husky. Call it before the network is cut off.
pub fn dotenv_packages() -> PathBuf {
    install("dotenv")
}

/// Puts the MCP servers on the scene's `PATH`. Returns the folder in which a script finds the SDK.
pub fn add_mcp_servers(scene: &Scene) -> PathBuf {
    let prefix = scene.root().join("mcp");
    std::fs::create_dir(&prefix).expect("a folder");
    scene.lend(&mcp_packages().join("node_modules"), &prefix.join("node_modules"));
    for name in ["mcp-server-filesystem", "mcp-server-everything"] {
        std::os::unix::fs::symlink(prefix.join("node_modules/.bin").join(name), scene.bin.join(name)).expect("a link");
    }
    prefix
}

/// Puts an agent on the scene's `PATH`, as a global npm install would.
fn add_to(scene: &Scene, name: &str) {
    let modules = scene.root().join("node_modules");
    scene.lend(&installed().join("node_modules"), &modules);
    std::os::unix::fs::symlink(modules.join(".bin").join(name), scene.bin.join(name)).expect("a symlink");
}

/// A small C project with a secret, in a network that has loopback alone.
pub fn project(name: &str) -> Option<Scene> {
    if !privileged("a real agent in its own network") {
        return None;
    }
    installed();
    servers::isolate_network();
    let scene = Scene::new(User::Scratch);
    add_to(&scene, name);
    scene.write("hello.c", "#include <stdio.h>\nint main(void) { puts(\"before\"); }\n");
    scene.write(".gitignore", ".env\nhello\n");
    scene.plain("echo $DUMMY_SECRET > .env; git init -q; git add -A; git commit -qm first").ok();
    Some(scene)
}
