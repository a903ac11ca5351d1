//! This very test program, run by `nobody` on Debian's kernels with Yama at 1.
//!
//! `GUEST_TESTS='secrets:: undo::'` runs the tests that those words select instead, and adds a C compiler.

use std::fs;
use std::path::Path;
use std::time::Duration;

use supervise_integration::binary;
use supervise_integration::guest::Guest;

/// Under emulation each session takes seconds, so most guards share one.
const GUARDS: [&str; 4] = [
    "layers::many_attempts_in_one_session_are_all_refused_and_its_work_is_undone",
    "commands::a_refusal_is_a_clean_error_that_explains_itself",
    "undo::a_change_that_cannot_be_saved_is_refused",
    "life_cycle::killing_the_supervisor_ends_a_setsid_grandchild",
];

const TOOLS: &str = "bash cat chmod cp curl cut env find git grep head ln ls mkdir mkfifo mktemp mv prlimit python3 \
    renice rm rmdir sed setsid sleep sort stat taskset tee touch true xargs";

const MORE_TOOLS: &str = "as cc echo getconf ipcmk ipcrm ld ldd make seq strace tar truncate wc";
/// What the compiler needs, in `/usr/lib`.
const MORE_FILES: &str = "gcc/x86_64-linux-gnu x86_64-linux-gnu/libc.so x86_64-linux-gnu/libc_nonshared.a \
    x86_64-linux-gnu/libpthread.a x86_64-linux-gnu/Scrt1.o x86_64-linux-gnu/crti.o x86_64-linux-gnu/crtn.o";

fn words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

/// Its library, without the parts that would double the image.
fn with_python(guest: Guest) -> Guest {
    let library = Path::new("/usr/lib").join(fs::canonicalize("/usr/bin/python3").unwrap().file_name().unwrap());
    let entries = library.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_bulk = |name: &str| name == "test" || name.starts_with("config-");
    entries
        .filter(|path| path.exists() && !is_bulk(path.file_name().unwrap().to_str().unwrap()))
        .fold(guest, Guest::tree)
}

fn guards_hold_on(series: &'static str, abi: u32) {
    let chosen: Option<String> = std::env::var("GUEST_TESTS").ok();
    let mut guest = with_python(Guest::new(series))
        .program("supervise", binary())
        .program("tests", &std::env::current_exe().unwrap())
        .tools(&words(TOOLS))
        .tree("/usr/share/git-core/templates")
        .limit(Duration::from_secs(1800));
    if chosen.is_some() {
        let files = words(MORE_FILES).into_iter().map(|name| Path::new("/usr/lib").join(name));
        guest = files
            .fold(guest.tools(&words(MORE_TOOLS)).tree("/usr/include"), Guest::tree)
            .limit(Duration::from_secs(4 * 3600));
    }
    let filter: String = chosen.clone().unwrap_or_else(|| format!("--exact {}", GUARDS.join(" ")));
    // The tests make their scenes three folders above themselves, and link the binary into each.
    let script = format!(
        "set -e; cd /home/nobody; mkdir -p debug/deps; mv /usr/local/bin/tests /usr/local/bin/supervise debug/deps
         chown -R nobody debug
         su nobody -c 'set -e; export SUPERVISE_BIN=$PWD/debug/deps/supervise
           echo $(id -un) $(cat /proc/sys/kernel/yama/ptrace_scope); $SUPERVISE_BIN doctor
           RUSTC_BOOTSTRAP=1 debug/deps/tests -Zunstable-options --report-time --skip older_kernels:: {filter}'"
    );
    let outcome = guest.run(&script).ok();
    println!("{}", outcome.stdout);
    assert!(
        outcome.stdout.starts_with("nobody 1\n") && outcome.stdout.contains(&format!("ABI {abi} of Linux {series}."))
    );
    // A test that has been renamed would be left out in silence.
    let has_run = |count: usize| outcome.stdout.contains(&format!("ok. {count} passed"));
    assert!(if chosen.is_some() { !has_run(0) } else { has_run(GUARDS.len()) });
}

#[test]
fn linux_6_1() {
    guards_hold_on("6.1", 2);
}

#[test]
fn linux_6_12() {
    guards_hold_on("6.12", 6);
}
