//! `execve`. It is judged here, so that a refusal is a clean error; the tracer checks what was then loaded.

use std::cell::OnceCell;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::call::Call;
use super::programs::Head;
use super::resolve::Node;
use super::{Broker, Outcome, Reply, errno_of};
use crate::paths;
use crate::policy::commands::{Command, CommandFacts};
use crate::policy::files::Access;
use crate::policy::{self, Action, programs};
use crate::session::tasks::{Expected, Image};
use crate::sys::fs;

/// How many `#!` lines the kernel follows.
const MAX_INTERPRETERS: usize = 5;

/// A program that the exec runs: the file itself, an interpreter, or what the loader is told to load.
struct Stage {
    names: Vec<Vec<u8>>,
    arguments: Vec<Vec<u8>>,
}

struct Surroundings<'a> {
    broker: &'a Broker,
    call: &'a Call<'a>,
    ancestors: &'a [Vec<u8>],
    /// Set once a verdict has depended on the working folder.
    folder: OnceCell<PathBuf>,
}

impl CommandFacts for Surroundings<'_> {
    fn resolve(&self, argument: &[u8]) -> PathBuf {
        let procfs = &self.broker.procfs;
        let folder = self.folder.get_or_init(|| procfs.working_folder(self.call).unwrap_or_default());
        let found = procfs.lookup(self.call, libc::AT_FDCWD, argument, false).map(|node| node.path);
        let free = |_| procfs.place(self.call, libc::AT_FDCWD, argument, Errno::EINVAL).map(|place| place.path);
        found.or_else(free).unwrap_or_else(|_| paths::join(folder, argument))
    }

    fn ancestors(&self) -> &[Vec<u8>] {
        self.ancestors
    }
}

impl Broker {
    pub(super) fn exec(&mut self, call: &Call<'_>) -> Outcome {
        let (from, first, flags) =
            if call.name == "execve" { (libc::AT_FDCWD, 0, 0) } else { (call.int(0), 1, call.int(4)) };
        let name = call.path(first)?;
        let mut node = match name.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            true => self.procfs.descriptor(call, from)?,
            false => self.procfs.lookup(call, from, &name, flags & libc::AT_SYMLINK_NOFOLLOW == 0)?,
        };
        let mut arguments = call.strings(call.word(first + 1))?;
        if arguments.is_empty() {
            arguments.push(Vec::new());
        }
        // The name by which an interpreter is told to open its script.
        let mut spelled = match name.as_slice() {
            _ if from == libc::AT_FDCWD || name.starts_with(b"/") => name,
            b"" => format!("/dev/fd/{from}").into_bytes(),
            name => [format!("/dev/fd/{from}/").as_bytes(), name].concat(),
        };
        let (file, mut stages) = (node.path.clone(), Vec::new());
        loop {
            if !node.stat.is_file() || node.stat.mode & 0o111 == 0 {
                return Err(if node.stat.is_symlink() { Errno::ELOOP } else { Errno::EACCES }.into());
            }
            let (head, names) = self.identify(call, &node, &spelled)?;
            stages.push(Stage { names, arguments: arguments.clone() });
            if head.is_elf() {
                break;
            }
            // Any other format would go to a `binfmt_misc` handler, which we do not know.
            let (interpreter, option) = head.interpreter().ok_or(Errno::ENOEXEC)?;
            if stages.len() > MAX_INTERPRETERS {
                return Err(Errno::ELOOP.into());
            }
            node = self.procfs.lookup(call, libc::AT_FDCWD, &interpreter, true)?;
            arguments.splice(..1, [interpreter.clone()].into_iter().chain(option).chain([spelled]));
            spelled = interpreter;
        }
        stages.extend(self.loaded_by_loader(call, &stages[stages.len() - 1])?);

        let mut ancestors = call.caller.image.ancestors.clone();
        ancestors
            .extend(call.caller.image.names.iter().filter(|name| !call.caller.image.ancestors.contains(name)).cloned());
        let folder = self.judge_stages(call, &stages, &ancestors)?;
        let command_line = arguments.iter().flat_map(|word| word.iter().copied().chain([0])).collect();
        let names = stages.iter().flat_map(|stage| programs::known_as(&stage.names, &stage.arguments)).collect();
        let image = Arc::new(Image { file, names, ancestors });
        call.session.tasks.lock().expect(call.note.tid, Expected { file: node.stat.id, command_line, folder, image });
        Ok(Reply::Proceed)
    }

    /// Judges the reading of a program's file, and finds the names that it is known by.
    fn identify(&mut self, call: &Call<'_>, node: &Node, spelled: &[u8]) -> Outcome<(Head, Vec<Vec<u8>>)> {
        if !self.procfs.is_anonymous(node) {
            self.judge_file(call, node, Access::Read)?;
        }
        // A program that cannot be read would run non-dumpable, and its calls could not be judged.
        let handle = node.handle.clone();
        let file = File::from(self.outside.run(&[&node.path], move || fs::reopen(handle, OFlag::O_RDONLY))?);
        let head = Head::read(&file).map_err(|error| errno_of(&error))?;
        let mut names = vec![paths::base_name(spelled).to_vec(), paths::name(&node.path).to_vec()];
        let policy = &call.session.policy;
        if policy.files.is_writable(&node.path) || !policy.files.read.contains(&node.path) {
            names.extend(self.programs.originals(policy, &head));
        }
        names.dedup();
        Ok((head, names))
    }

    fn loaded_by_loader(&mut self, call: &Call<'_>, loader: &Stage) -> Outcome<Option<Stage>> {
        let is_loader = loader.names.iter().any(|name| programs::is_loader(name));
        let Some(index) = programs::loaded_by_loader(&loader.arguments[1..]).filter(|_| is_loader) else {
            return Ok(None);
        };
        let arguments = loader.arguments[index + 1..].to_vec();
        let names = match self.procfs.lookup(call, libc::AT_FDCWD, &arguments[0], true) {
            Ok(node) if node.stat.is_file() => self.identify(call, &node, &arguments[0])?.1,
            _ => vec![paths::base_name(&arguments[0]).to_vec()],
        };
        Ok(Some(Stage { names, arguments }))
    }

    /// Records the strictest verdict. Returns the working folder, if that mattered.
    fn judge_stages(&self, call: &Call<'_>, stages: &[Stage], ancestors: &[Vec<u8>]) -> Outcome<Option<PathBuf>> {
        let facts = Surroundings { broker: self, call, ancestors, folder: OnceCell::new() };
        let commands: Vec<Command<'_>> = stages
            .iter()
            .map(|stage| Command { names: &stage.names, arguments: &stage.arguments, facts: &facts })
            .collect();
        let judged =
            commands.iter().map(|command| (command, policy::decide(&call.session.policy, &Action::Exec(command))));
        let (command, verdict) = judged.rev().max_by_key(|(_, verdict)| verdict.decision()).ok_or(Errno::ENOEXEC)?;
        call.confirm()?;
        call.session.enforce(&call.caller, call.name, &Action::Exec(command), &verdict)?;
        Ok(facts.folder.get().cloned())
    }
}
