//! `execve`. It is judged here, so that a refusal is a clean error; the tracer checks what was then loaded.

use std::fs::File;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::call::Call;
use super::commands::Stage;
use super::programs::Head;
use super::resolve::Node;
use super::{Broker, Outcome, Reply, errno_of};
use crate::paths;
use crate::policy::files::Access;
use crate::policy::programs;
use crate::session::tasks::Expected;
use crate::sys::fs;

/// How many `#!` lines the kernel follows.
const MAX_INTERPRETERS: usize = 5;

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
        let (file, given, mut stages) = (node.path.clone(), spelled.clone(), Vec::new());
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

        let (image, folder) = self.judge_command(call, file, stages)?;
        let command_line = arguments.iter().flat_map(|word| word.iter().copied().chain([0])).collect();
        let expected = Expected { file: node.stat.id, command_line, folder, image: Arc::new(image) };
        call.session.tasks.lock().expect(call.note.tid, expected);
        call.session.witness.iter().for_each(|witness| witness.expect_exec(call.caller.pid, &given));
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
}
