//! What it costs to keep secrets from a session: a masked open, ended TLS, and the start. It needs root.

use std::time::Instant;

use supervise_integration::internet::{Internet, PUBLIC};
use supervise_integration::{Scene, User, median, wait_until};

const ROUNDS: usize = 7;
const STARTS: usize = 60;
const CREDENTIAL: &str = "[[credential]]\nid = 'own'\nvariables = ['OWN_KEY']\nurl = 'https://web.test'\n";
const KEY: &str = "OWN_KEY=dummy-key-for-the-benchmark";
/// More files than a session remembers the secrets of.
const FILES: usize = 100;
/// Prints the microseconds that it takes to open, read and close one of the files, each in turn.
const OPENS: &str = r#"#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
int main(int count, char **words) {
  struct timespec start, end; char buffer[8192];
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int round = 0; round < 5000; round++) { int fd = open(words[1 + round % (count - 1)], O_RDONLY); if (read(fd, buffer, 8192) < 1) return 1; close(fd); }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / 5000);
}"#;

/// Prints a row with the medians of two figures that are measured in turn, and of their ratio.
fn compare(name: &str, rounds: usize, measure: impl Fn(bool) -> f64) {
    let pairs: Vec<[f64; 2]> = (0..rounds).map(|_| [false, true].map(&measure)).collect();
    let of = |pick: fn(&[f64; 2]) -> f64| median(pairs.iter().map(pick).collect());
    println!("| {name} | {:.1} | {:.1} | {:.2} |", of(|it| it[0]), of(|it| it[1]), of(|it| it[1] / it[0]));
}

fn figure(scene: &Scene, script: &str) -> f64 {
    scene.plain(script).ok().stdout.parse().expect("a number")
}

fn main() {
    let is_wanted: bool = std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| word == "secrets");
    let Some(internet) = is_wanted.then(Internet::start).flatten() else { return };
    let scene = Scene::new(User::Current);
    scene.configure(CREDENTIAL);
    println!("| | without | with | ratio |\n|-|-|-|-|");

    for file in 0..FILES {
        let line = |n: usize| format!("PORT_{n}=300{n}\nAPI_KEY_{n}=dummy-value-{file}-{n}-0123456789abcdef\n");
        [".env", "plain"]
            .map(|name| format!("{name}.{file}"))
            .iter()
            .for_each(|it| scene.write(it, (0..10).map(line).collect::<String>()));
    }
    scene.compile("opens", OPENS);
    for (what, ending) in [("one file again and again", "0"), ("a file that is parsed each time", "*")] {
        compare(&format!("An open in a session, µs: {what}, with 10 of 20 variables masked"), ROUNDS, |is_masked| {
            figure(&scene, &format!("supervise -- opens {}.{ending}", if is_masked { ".env" } else { "plain" }))
        });
    }
    scene.plain("rm .env.* plain.*").ok();

    let serve: String =
        format!("truncate -s 1G large; exec openssl s_server -quiet -WWW -accept {PUBLIC}:443 -cert ../site.pem");
    let _server = internet.scene.start(internet.scene.command("sh").args(["-c", &serve]));
    wait_until("the server listens", || std::net::TcpStream::connect((PUBLIC, 443)).is_ok());
    for version in ["--http1.1", "--http2"] {
        compare(&format!("A download with `curl {version}`, MB/s: a session that ends TLS"), ROUNDS, |is_ended| {
            let launcher: &str = if is_ended { "supervise --" } else { "" };
            let fetch: String =
                format!("curl -sSf {version} -o /dev/null -w '%{{speed_download}}' https://web.test/large");
            figure(&scene, &format!("{KEY} SSL_CERT_FILE={} {launcher} {fetch}", internet.root())) / 1e6
        });
    }

    let bare = Scene::new(User::Current);
    bare.plain("git init -q").ok();
    scene.plain("git init -q; git remote add origin git@github.com:me/app; git config user.signingkey a").ok();
    compare("A start, ms: a credential, a remote and a signing key", STARTS, |has_all| {
        let (scene, start) = (if has_all { &scene } else { &bare }, Instant::now());
        let mut command = scene.command("supervise");
        assert!(command.args(["--quiet", "--", "true"]).env("OWN_KEY", KEY).status().expect("supervise").success());
        start.elapsed().as_secs_f64() * 1e3
    });
}
