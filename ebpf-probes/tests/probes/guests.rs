//! Runs the other tests on the older kernels, which have BPF LSM and fexit.

use std::time::Duration;

use supervise_integration::guest::Guest;

use crate::member;

/// With no list of security modules, the loader falls back to fexit.
const SCRIPT: &str = "
set -e
export CI=true PROBES_MEMBER=/usr/local/bin/member
echo 2 > /proc/sys/kernel/unprivileged_bpf_disabled
PROBES_HOOKS='lsm/file_open lsm/socket_connect lsm/unix_stream_connect' tests --skip guests::
umount /sys/kernel/security
PROBES_HOOKS='fexit/security_file_open fexit/security_socket_connect fexit/security_unix_stream_connect' tests events::
";

fn passes_on(series: &'static str) {
    let guest = Guest::new(series).program("tests", &std::env::current_exe().unwrap()).program("member", member());
    let outcome = guest.limit(Duration::from_secs(900)).run(SCRIPT).ok();
    assert_eq!(outcome.stdout.matches("the_expected_hooks_are_in_use ... ok").count(), 2, "{outcome}");
}

#[test]
fn linux_6_1() {
    passes_on("6.1");
}

#[test]
fn linux_6_12() {
    passes_on("6.12");
}
