//! How the time and memory of a session, its diff and its undo grow with the number of changed files.

use std::process::Stdio;
use std::time::Instant;

use supervise_integration::{Scene, users};

const COUNTS: [usize; 2] = [20_000, 200_000];
/// Of the changed files, a half is rewritten, a quarter is deleted and a quarter is new.
const CHANGE: &str = "
import os, sys
for n in range(int(sys.argv[1])):
    path = f'tree/package-{n // 100}/source-file-{n}.txt'
    if n % 4 == 3:
        os.unlink(path)
    else:
        with open(path + '.new' * (n % 4 == 2), 'w') as file:
            file.write(f'new {n}\\n' * 50)
";

/// Seconds, and the peak of resident megabytes.
fn measure(scene: &Scene, arguments: &[&str]) -> (f64, f64) {
    // Otherwise the kernel would write the earlier step's files out during this one.
    scene.plain("sync -f .").ok();
    let mut command = scene.command("time");
    command.args(["-f", "%M", "-o", "../peak"]).args(arguments).stdout(Stdio::null());
    let start: Instant = Instant::now();
    assert!(command.status().expect("GNU time").success(), "{arguments:?} fails");
    let kibibytes: f64 = scene.read("../peak").trim().parse().expect("a number");
    (start.elapsed().as_secs_f64(), kibibytes * 1024.0 / 1e6)
}

fn main() {
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && word != "scale") {
        return;
    }
    let [few, many] = COUNTS.map(|count: usize| {
        let scene = Scene::new(users()[0]);
        scene.configure("[deletion]\nlimit = 1000000");
        for n in 0..count {
            scene.write(format!("tree/package-{}/source-file-{n}.txt", n / 100), format!("old {n}\n").repeat(50));
        }
        let before = scene.tree();
        let native: [&str; 4] = ["python3", "-c", CHANGE, &count.to_string()];
        let supervised: Vec<&str> = [&["supervise", "--quiet", "--"], &native[..]].concat();
        let [session, diff, undo] = [&supervised[..], &["supervise", "diff"], &["supervise", "undo"]]
            .map(|arguments| measure(&scene, arguments));
        assert!(scene.tree() == before, "undo has not put everything back");
        [measure(&scene, &native), session, diff, undo]
    });
    println!("| | time for ten times the files | peak at 20,000, MB | peak at 200,000, MB |\n|-|-|-|-|");
    for ((name, few), many) in ["native", "session", "diff", "undo"].into_iter().zip(few).zip(many) {
        println!("| {name} | {:.1} | {:.0} | {:.0} |", many.0 / few.0, few.1, many.1);
        eprintln!("{name}: {:.1} s and {:.1} s", few.0, many.0);
    }
}
