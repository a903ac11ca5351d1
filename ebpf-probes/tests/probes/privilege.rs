//! What takes capabilities, which each test's thread has for itself, and what a member inherits.

use std::process::Command;

use caps::CapSet;
use supervise_probes::{BUILT_IN, Error, Probes};

use crate::{Watch, exec};

fn drop_capabilities() {
    caps::clear(None, CapSet::Permitted).unwrap();
    assert!(caps::read(None, CapSet::Effective).unwrap().is_empty());
}

#[test]
fn loading_says_what_is_missing() {
    drop_capabilities();
    let error = Probes::load().err().expect("a refusal");
    let missing = if BUILT_IN { "CAP_BPF and CAP_PERFMON" } else { "this build has no eBPF probes" };
    assert!(!matches!(error, Error::Failed { .. }) && error.to_string().contains(missing), "{error:?}");
}

#[test]
fn nothing_after_loading_needs_a_capability() {
    let Some(mut watch) = Watch::start() else { return };
    drop_capabilities();
    let run = watch.run("exec /bin/true");
    assert_eq!(run.events, [exec(run.pid, "/bin/true")]);
    watch.probes.lost().unwrap();
}

#[test]
fn no_descriptor_survives_an_exec() {
    let Some(_watch) = Watch::start() else { return };
    let listing =
        |folder: &str| String::from_utf8(Command::new("ls").args(["-l", folder]).output().unwrap().stdout).unwrap();
    assert!(listing(&format!("/proc/{}/fd", std::process::id())).contains("anon_inode:bpf"));
    let inherited = listing("/proc/self/fd/");
    assert!(inherited.contains("pipe:") && !inherited.contains(":bpf") && !inherited.contains("fdinfo"), "{inherited}");
}
