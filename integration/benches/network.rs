//! Throughput to a server on loopback, and what many short connections leave behind. It needs root.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use supervise_integration::internet::{Internet, PUBLIC};
use supervise_integration::{Scene, User, median, wait_until};

const SIZE: u64 = 2 << 30;
const ROUNDS: usize = 5;
const SHORT: usize = 10_000;
/// A name for the table, the port, and curl's flags.
const ROUTES: [(&str, u16, &str); 4] = [
    ("direct, by name", 81, "--noproxy '*'"),
    ("direct to a web port, which is relayed", 80, "--noproxy '*'"),
    ("proxy, plain HTTP", 81, ""),
    ("proxy, `CONNECT` with opaque bytes", 81, "--proxytunnel -X OPAQUE"),
];

fn answer(mut stream: TcpStream) -> std::io::Result<u64> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let size = if head.first().is_some_and(|line| line.contains("/big")) { SIZE } else { 1 };
    write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {size}\r\n\r\n")?;
    std::io::copy(&mut BufReader::with_capacity(1 << 20, std::io::repeat(0).take(size)), &mut stream)
}

fn throughput(scene: &Scene) {
    println!("| route | native, MB/s | supervised, MB/s | ratio |\n|-|-|-|-|");
    for (name, port, flags) in ROUTES {
        let speed = |launcher: &str| -> f64 {
            let fetch =
                format!("{launcher} curl -sSf {flags} -o /dev/null -w '%{{speed_download}}' web.test:{port}/big");
            scene.plain(&fetch).ok().stdout.parse::<f64>().expect("a speed") / 1e6
        };
        let rounds: Vec<[f64; 2]> =
            (0..ROUNDS).map(|_| ["", "supervise --allow-host web.test --"].map(speed)).collect();
        let of = |pick: fn(&[f64; 2]) -> f64| median(rounds.iter().map(pick).collect());
        println!(
            "| {name} | {:.0} | {:.0} | {:.2} |",
            of(|round| round[0]),
            of(|round| round[1]),
            of(|round| round[1] / round[0])
        );
    }
}

fn descriptors(scene: &Scene) {
    println!("\n| {SHORT} short connections | descriptors before | after | after, without `pidfd_getfd` |\n|-|-|-|-|");
    for (name, port, flags) in ROUTES {
        let pause = |step: &str| format!("sleep 2; touch {step}; while [ -e {step} ]; do sleep .1; done");
        let fetch = format!("curl -sSf {flags} 'web.test:{port}/?[1-{SHORT}]'");
        scene.write("work.sh", format!("{}; {fetch}; {}", pause("before"), pause("after")));
        let [[before, after], [_, without]] =
            [String::new(), scene.outer_filter(nix::libc::SYS_pidfd_getfd, "1")].map(|outer| {
                let script = format!("exec {outer} supervise --allow-host web.test -- sh -e work.sh");
                let session = scene.start(scene.command("sh").args(["-c", &script]));
                let counts = ["before", "after"].map(|step| {
                    wait_until(step, || scene.has(step));
                    let count =
                        std::fs::read_dir(format!("/proc/{}/fd", session.pid())).expect("its descriptors").count();
                    std::fs::remove_file(scene.work.join(step)).map(|()| count).expect("the mark")
                });
                assert_eq!(session.finish().ok().stdout.len(), SHORT);
                counts
            });
        println!("| {name} | {before} | {after} | {without} |");
    }
}

fn main() {
    let is_wanted = std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| word == "network");
    let Some(_internet) = is_wanted.then(Internet::start).flatten() else { return };
    for port in [80, 81] {
        let listener = TcpListener::bind((PUBLIC, port)).expect("the port");
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(stream))));
    }
    let scene = Scene::new(User::Current);
    throughput(&scene);
    descriptors(&scene);
}
