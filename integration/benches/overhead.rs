//! What supervision costs, as ratios to the same command run natively in the same round.
//!
//! `cargo bench` runs every workload; `cargo bench -- grep make` runs those.

use std::process::{Command, Stdio};
use std::time::Instant;

use supervise_integration::{Scene, User};

const ROUNDS: usize = 7;
const MODES: [&[&str]; 3] =
    [&[], &["supervise", "--quiet", "--"], &["supervise", "--quiet", "--reads", "kernel", "--"]];

struct Workload {
    name: &'static str,
    /// Fills the workspace, once.
    create: fn(&Scene),
    /// Shell text that runs before each measurement.
    reset: &'static str,
    command: &'static [&'static str],
}

const WORKLOADS: [Workload; 7] = [
    Workload { name: "start", create: |scene| repository(scene, 100), reset: "", command: &["true"] },
    Workload {
        name: "grep",
        create: |scene| files(scene, "tree", 20_000, 2048),
        reset: "",
        command: &["grep", "-rc", "1", "tree"],
    },
    Workload { name: "status", create: |scene| repository(scene, 20_000), reset: "", command: &["git", "status"] },
    Workload { name: "make", create: sources, reset: "rm -f *.o", command: &["make", "-j2"] },
    Workload { name: "untar", create: archive, reset: "rm -rf tree", command: &["tar", "xf", "tree.tar"] },
    Workload { name: "delete", create: archive, reset: "tar xf tree.tar", command: &["rm", "-rf", "tree"] },
    Workload {
        name: "exec",
        create: |_| (),
        reset: "",
        command: &["sh", "-c", "for i in $(seq 500); do /bin/true; done"],
    },
];

fn files(scene: &Scene, folder: &str, count: usize, size: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    for index in 0..count {
        let content: String = (0..size).map(|at| if at % 64 == 63 { '\n' } else { random.alphanumeric() }).collect();
        scene.write(format!("{folder}/{}/{index}.txt", index / 100), content);
    }
}

fn repository(scene: &Scene, count: usize) {
    files(scene, "tree", count, 2048);
    scene.plain("git init -q; git add -A; git -c gc.auto=0 commit -qm first").ok();
}

fn archive(scene: &Scene) {
    files(scene, "tree", 5000, 8192);
    scene.plain("tar cf tree.tar tree; git init -q; git add tree; git commit -qm first").ok();
    scene.write("../.config/supervise/config.toml", "disable = [\"delete-source\"]");
}

fn sources(scene: &Scene) {
    for index in 0..40 {
        let source =
            format!("#include <stdio.h>\n#include <stdlib.h>\nvoid f{index}(void) {{ puts(getenv(\"A\")); }}\n");
        scene.write(format!("{index}.c"), source);
    }
    scene.write("Makefile", "all: $(patsubst %.c,%.o,$(wildcard *.c))\n");
}

fn milliseconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    // A pipe, because grep stops at the first match when it writes to /dev/null.
    let output = command.stdout(Stdio::piped()).output().expect("the command starts");
    let elapsed = start.elapsed();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    elapsed.as_secs_f64() * 1000.0
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Undoing the deletion of 5,000 files, against unpacking them.
fn undo() {
    let scene = Scene::new(User::Current);
    archive(&scene);
    let time = |prepare: &str, words: &[&str]| {
        scene.plain(&format!("{prepare}; sync -f .")).ok();
        milliseconds(scene.command(words[0]).args(&words[1..]))
    };
    let delete = "rm -rf ~/.local/state; supervise -- rm -rf tree";
    let round = |_| {
        let native = time("rm -rf tree", &["tar", "xf", "tree.tar"]);
        [delete.to_owned(), format!("{delete}; supervise gc")]
            .map(|prepare| time(&prepare, &["supervise", "undo"]) / native)
    };
    let rounds: Vec<[f64; 2]> = (0..ROUNDS).map(round).collect();
    let [raw, archived] = [0, 1].map(|index| median(rounds.iter().map(|round| round[index]).collect()));
    println!("\nundo of delete, as a ratio to native untar: {raw:.2}, and {archived:.2} once it is compressed");
}

/// Start-up in a repository of 100,000 files, against one of 1,000.
fn growth() {
    let scenes = [1000, 100_000].map(|count| {
        let scene = Scene::new(User::Current);
        (0..count).for_each(|index| scene.write(format!("tree/{}/{index}", index / 100), ""));
        scene.plain("git init -q; git add -A; git -c gc.auto=0 commit -qm first; sync -f .").ok();
        scene
    });
    let round = |_| scenes.each_ref().map(|scene| milliseconds(scene.command("supervise").args(["--", "true"])));
    let ratios = (0..5 * ROUNDS).map(round).map(|[few, many]| many / few).collect();
    println!("\nstart with 100,000 files, as a ratio to 1,000: {:.2}", median(ratios));
}

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|word| word == name);
    println!("| workload | native, ms | supervised, ms | ratio | ratio with `--reads kernel` |\n|-|-|-|-|-|");
    for workload in WORKLOADS.iter().filter(|workload| is_wanted(workload.name)) {
        let scene = Scene::new(User::Current);
        (workload.create)(&scene);
        let measure = |mode: &[&str]| {
            scene.plain(&format!("rm -rf ~/.local/state; {}\nsync -f .", workload.reset)).ok();
            let words = [mode, workload.command].concat();
            milliseconds(scene.command(words[0]).args(&words[1..]))
        };
        let rounds: Vec<[f64; 3]> = (0..ROUNDS).map(|_| MODES.map(measure)).collect();
        let time = |mode: usize| median(rounds.iter().map(|round| round[mode]).collect());
        let ratio = |mode: usize| median(rounds.iter().map(|round| round[mode] / round[0]).collect());
        println!("| {} | {:.1} | {:.1} | {:.2} | {:.2} |", workload.name, time(0), time(1), ratio(1), ratio(2));
    }
    [("undo", undo as fn()), ("growth", growth)]
        .into_iter()
        .filter(|(name, _)| is_wanted(name))
        .for_each(|(_, run)| run());
}
