# shellcheck shell=bash
# Sourced by the other scripts. Installs what is missing on Debian or Ubuntu, and nothing that is there.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

packages() {
  local missing=() name as_root=()
  for name in "$@"; do
    dpkg-query -W -f '${Status}' "$name" 2> /dev/null | grep -q 'ok installed' || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get > /dev/null; then
    echo "This is not Debian or Ubuntu. Going on, in case these are installed by other names: ${missing[*]}" >&2
    return 0
  fi
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# Installs the package $2 unless the program $1 is there, from wherever.
program() {
  command -v "$1" > /dev/null || packages "$2"
}

rust() {
  local wanted found
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
  found=$(rustc --version 2> /dev/null | cut -d ' ' -f 2) || true
  if [[ $(printf '%s\n' "$wanted" "${found:-0}" | sort -V | head -n 1) == "$wanted" ]]; then
    return 0
  fi
  echo "Installing Rust with rustup, because $wanted or later is needed" >&2
  PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  if command -v rustup > /dev/null; then
    rustup toolchain install stable >&2
  else
    packages curl ca-certificates
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
  fi
  export RUSTUP_TOOLCHAIN=stable
}

packages build-essential pkg-config libseccomp-dev
rust
