//! Puts a gateway in front of a server that the session starts by itself.
//!
//! The server keeps its process id, its variables and its stderr. Its stdin and stdout lead to a second process, which
//! becomes a gateway if the first thing that the client says is MCP, and otherwise only copies bytes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use base::logging::LogError;
use base::text;
use bstr::ByteSlice;
use enforce::wrapping::{NamedServer, Wrapping};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use profile::Profile;
use profile::servers::{self, Entry};
use serde_json::Value;

use super::{Hello, Link, OuterSession};
use crate::mcp::gateway::{Gateway, Settings};
use crate::mcp::pins::Pins;
use crate::mcp::translate::Translator;
use crate::mcp::transport::BlockingIo;
use crate::mcp::{methods, server, stdio};
use crate::session::Request;

/// A first message that is longer is not taken for MCP.
const MAX_OPENING: usize = 1 << 20;
const CHUNK: usize = 1 << 16;
/// The client has its own limit, and the user has chosen none.
const CALL_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Which programs of a session get a gateway. `command` is the session's own.
pub fn wrapping(request: &Request<'_>, profile: &Profile, command: &[OsString]) -> Wrapping {
    let rules = || profile.policy.tools.rules.iter();
    if request.options.is_server || !request.flags.wrap_mcp && rules().next().is_none() {
        return Wrapping::default();
    }
    let (entries, is_whole) = servers::entries(&profile.server_lists, command);
    let (on_web, entries): (Vec<Entry>, Vec<Entry>) = entries.into_iter().partition(|entry| entry.words.is_empty());
    if !on_web.is_empty() {
        let names: BTreeSet<String> = on_web.iter().map(|entry| text::word(entry.name.as_bytes())).collect();
        text::say(&format!(
            "tool rules do not hold for the servers on the web ({}); change their entries to `supervise mcp --url`",
            text::shorten(&Vec::from_iter(names).join(", "), 200)
        ));
    }
    Wrapping {
        named: entries.into_iter().map(|entry| NamedServer { name: entry.name, words: entry.words }).collect(),
        // A client may make sense of a file that does not parse here.
        is_for_all: request.flags.wrap_mcp || !is_whole || rules().any(|(rule, _)| rule.locked),
        clients: supervise_profiles::AGENTS.iter().map(|(name, _)| *name).collect(),
    }
}

fn hello(names: &[String], command: &[Vec<u8>]) -> io::Result<Hello> {
    let words: Vec<OsString> = command.iter().cloned().map(OsString::from_vec).collect();
    let names: Vec<String> = if names.is_empty() { vec![server::default_name(&words)] } else { names.to_vec() };
    Ok(Hello { names, command: command.to_vec(), directory: std::env::current_dir()?.into(), arguments: Vec::new() })
}

/// The descriptors above stderr that this process has inherited.
fn inherited_descriptors() -> io::Result<Vec<RawFd>> {
    let listed: Vec<PathBuf> = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path()).collect();
    // The listing's own descriptor is gone by now.
    let open = listed.iter().filter(|path| path.is_symlink());
    let numbers = open.filter_map(|path| path.file_name()?.to_str()?.parse::<RawFd>().ok());
    Ok(numbers.filter(|number| *number > libc::STDERR_FILENO).collect())
}

/// Leads this process's stdin and stdout through a new process. The caller then execs `server`.
pub fn interpose(names: Vec<String>, command: &[Vec<u8>], server: &mut Command) -> anyhow::Result<()> {
    if !names.is_empty() {
        let (_, welcome) = Link::open(hello(&names, command)?)?;
        let wanted = welcome.variables.into_iter().chain(welcome.offline);
        server.envs(wanted.filter(|(name, _)| std::env::var_os(name).is_none()));
    }
    let inherited: Vec<RawFd> = inherited_descriptors()?;
    let [(input, to_server), (from_server, output)] = [io::pipe()?, io::pipe()?];
    if !sys::process::fork_orphan()? {
        return Ok(dup2_stdin(input).and(dup2_stdout(output))?);
    }
    drop((input, output));
    // Whoever is at the other end of such a descriptor waits for the server to close it.
    inherited.into_iter().for_each(|number| nix::unistd::close(number).log_error());
    let relayed = relay(&names, command, OwnedFd::from(to_server).into(), OwnedFd::from(from_server).into());
    std::process::exit(relayed.map_or_else(
        |error| {
            text::say(&format!("the gateway has failed: {error:#}"));
            enforce::FAILED.into()
        },
        |()| 0,
    ))
}

fn relay(names: &[String], command: &[Vec<u8>], to_server: File, mut from_server: File) -> anyhow::Result<()> {
    // The keys of the terminal are for the server, which may outlive them.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    let [from_client, to_client, _] = stdio::copies()?;
    let null: File = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null))?;
    let (mut from_client, mut to_client) = (BlockingIo(from_client), BlockingIo(to_client));
    let (opening, is_mcp) = read_opening(&mut from_client, &mut from_server, &mut to_client, !names.is_empty())?;
    if !is_mcp {
        dup2_stderr(&null)?;
        let feeder = base::threads::spawn("mcp-write", move || feed(&opening, from_client, to_server))?;
        // An error means that the reader has gone, which the program learns when this end is closed.
        while matches!(pass_chunk(&mut from_server, &mut to_client), Ok(Some(_))) {}
        drop((from_server, to_client));
        drop(feeder.join());
        return Ok(());
    }
    let hello: Hello = hello(names, command)?;
    let name: String = hello.names.join(", ");
    let (link, welcome) = Link::open(hello)?;
    let settings: Settings = Settings {
        pins: Pins::new(None, b"", &name),
        name,
        translator: Translator::default(),
        call_timeout: CALL_TIMEOUT,
        // A form is filled in inside the session, and nobody has chosen to rely on that.
        is_headless: true,
    };
    let judge: Box<OuterSession> = Box::new(OuterSession::new(link, welcome, None));
    let client = (io::Cursor::new(opening).chain(from_client), to_client);
    let mut gateway: Gateway<'_> = Gateway::start(settings, judge, None, client, (from_server, to_server))?;
    // The client has started the server, and so ends it.
    gateway.serve(|_| (), |_| ());
    gateway.after_server("");
    Ok(())
}

/// Copies what there is to read. Returns the last byte of that, or `None` at the end.
fn pass_chunk(from: &mut impl Read, to: &mut impl Write) -> io::Result<Option<u8>> {
    let mut chunk: [u8; CHUNK] = [0; CHUNK];
    let length: usize = from.read(&mut chunk)?;
    to.write_all(&chunk[..length]).map(|()| chunk[..length].last().copied())
}

/// Waits until `input` can be read, or `other` has one of `events`. Returns whether `input` can.
fn wait_for_input(input: &BlockingIo, other: &File, events: PollFlags) -> io::Result<bool> {
    let mut waits = [PollFd::new(input.0.as_fd(), PollFlags::POLLIN), PollFd::new(other.as_fd(), events)];
    while let Err(error) = poll(&mut waits, PollTimeout::NONE) {
        if error != nix::Error::EINTR {
            return Err(error.into());
        }
    }
    Ok(waits[0].any().unwrap_or(true))
}

/// Copies the client's bytes until they end, or the program closes its input.
fn feed(opening: &[u8], mut from_client: BlockingIo, mut to_server: File) -> io::Result<()> {
    to_server.write_all(opening)?;
    while wait_for_input(&from_client, &to_server, PollFlags::empty())?
        && pass_chunk(&mut from_client, &mut to_server)?.is_some()
    {}
    Ok(())
}

/// Whether a client that begins like this speaks MCP. It is `None` if that cannot be told yet.
fn is_mcp(opening: &[u8]) -> Option<bool> {
    let start: &[u8] = text::without_bom(opening).trim_ascii_start();
    if *start.first()? != b'{' {
        return Some(false);
    }
    // A server may read a message that we cannot, and the first one can be a call.
    let seems_a_call = || {
        start.lines().next().is_some_and(|line| ["\"jsonrpc\"", "\"method\""].iter().any(|key| line.contains_str(key)))
    };
    if opening.len() > MAX_OPENING {
        return Some(seems_a_call());
    }
    match serde_json::Deserializer::from_slice(start).into_iter::<Value>().next()? {
        Ok(first) => Some(methods::is_opening(&first)),
        // A message is one line.
        Err(error) => (!error.is_eof() || start.contains(&b'\n')).then(seems_a_call),
    }
}

/// Reads from the client until it is clear what it speaks. Most programs write without being spoken to, so their output
/// is passed on meanwhile. A program that `is_server` by its entry gets a gateway whatever it is sent.
fn read_opening(
    client: &mut BlockingIo,
    server: &mut File,
    to_client: &mut BlockingIo,
    is_server: bool,
) -> io::Result<(Vec<u8>, bool)> {
    let mut opening: Vec<u8> = Vec::new();
    let mut last: u8 = b'\n';
    let mut has_output: bool = true;
    loop {
        if has_output && !wait_for_input(client, server, PollFlags::POLLIN)? {
            match pass_chunk(server, to_client) {
                Ok(Some(byte)) => last = byte,
                _ => has_output = false,
            }
        } else if !has_output || !matches!(pass_chunk(client, &mut opening), Ok(Some(_))) {
            return Ok((opening, false));
        } else if let Some(is_mcp) = is_server.then_some(true).or_else(|| is_mcp(&opening)) {
            to_client.write_all(if is_mcp && last != b'\n' { b"\n" } else { b"" })?;
            return Ok((opening, is_mcp));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_mcp;

    #[test]
    fn only_mcp_is_taken_for_it() {
        for (opening, expected) in [
            (r#"{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18"}}"#, Some(true)),
            (r#" {"jsonrpc":"2.0","id":1,"method":"tools/call"}"#, Some(true)),
            (r#"{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":1}}"#, Some(false)),
            (r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":"\ud800"}"#, Some(true)),
            (r#"{"jsonrpc":"2.0","method":"notifications/cancelled"}"#, Some(true)),
            (r#"{"hook_event_name":"Stop"}"#, Some(false)),
            ("Content-Length: 2", Some(false)),
            ("{\n  ", Some(false)),
            (r#"{"jsonrpc":"2"#, None),
            ("", None),
        ] {
            assert_eq!(is_mcp(opening.as_bytes()), expected, "{opening}");
        }
    }
}
