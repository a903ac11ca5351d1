//! Compiles the probes with `$CLANG` or `clang`. Without that, the crate is built with none.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let object = PathBuf::from(env::var_os("OUT_DIR").expect("OUT_DIR")).join("probes.o");

    // Only a missing toolchain is forgiven. A mistake in the probes fails the build.
    let toolchain = clang().args(["-E", "-x", "c", "-include", "bpf/bpf_helpers.h", "/dev/null"]).output();
    if !toolchain.is_ok_and(|output| output.status.success()) {
        println!(
            "cargo::warning=building with no eBPF probes, which need clang and libbpf's headers \
             (Debian: clang libbpf-dev); after installing them, run `cargo clean -p supervise-probes`"
        );
        fs::write(&object, []).expect("cannot write to OUT_DIR");
        return;
    }
    let flags = ["-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-c", "bpf/probes.c", "-o"];
    let status = clang().args(flags).arg(&object).status().expect("cannot run clang");
    assert!(status.success(), "cannot compile the probes");
}

fn clang() -> Command {
    let is_big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|order| order == "big");
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or_else(|| OsString::from("clang")));
    clang.args(["-target", if is_big_endian { "bpfeb" } else { "bpfel" }]);
    clang
}
