//! Starts a task's [output writer](crate::runtime::output_writer), and explains its failures.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::formats::{Launch, OutputWriter};
use crate::host::process::{self, Exit};
use crate::runtime::cgroups::JoinFiles;
use crate::runtime::output_writer;
use crate::runtime::start::{self, Failure, Inherited, Mounts, Namespaces, Program, Step};

/// A writer that has been forked.
pub(super) struct Started {
    pub writer: OutputWriter,
    /// Where the writer says whether it has opened its file. The command waits for that.
    pub gate: OwnedFd,
    /// It must stay open until the writer's exec.
    pub status_pipe: OwnedFd,
}

/// Puts a writer in front of `outputs`, which lead to the supervisor, and replaces them with the
/// pipes that lead to the writer.
pub(super) fn start(
    launch: &Launch,
    path: &str,
    outputs: &mut [OwnedFd; 2],
    join_files: &JoinFiles,
    task: Option<&Namespaces>,
    inherited: &Inherited,
) -> io::Result<Started> {
    let pipe = || {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        if let Some(user) = &launch.user {
            // Only the pipe's owner may reopen it as /dev/stdout.
            std::os::unix::fs::fchown(&writer, Some(user.uid), Some(user.gid))?;
        }
        io::Result::Ok((process::passable(reader)?, process::passable(writer)?))
    };
    let (from_stdout, stdout) = pipe()?;
    let (from_stderr, stderr) = pipe()?;
    let (gate, ready) = pipe()?;
    let passed = [from_stdout, from_stderr, ready];
    let program = Program {
        candidates: vec![c"/proc/self/exe".into()],
        search: None,
        argv: output_writer::arguments(path, &launch.id, task.is_some(), &passed)?,
        env: Vec::new(),
        sandbox: c"/".into(),
        cwd: None,
        namespaces: task.map(|it| Namespaces { member: it.member, mounts: Mounts::Template }),
        passed: passed.iter().map(AsFd::as_fd).collect(),
        dies_with_parent: join_files.lists.is_empty(),
        cannot_write_files: false,
        ..Program::new(launch, "/".as_ref(), outputs.each_ref().map(AsFd::as_fd))?
    };
    let (pid, status_pipe) = start::spawn(&program, join_files, inherited)?;
    drop(program);
    *outputs = [stdout, stderr];
    Ok(Started { writer: OutputWriter { pid, path: path.into() }, gate, status_pipe })
}

/// Why the command did not get past its gate: the exit code if the task is at fault, and the message.
pub(super) fn explain_start(
    path: &str,
    user: &str,
    errno: Errno,
    of_writer: Option<Failure>,
) -> (Option<i32>, String) {
    let why = match (of_writer, errno) {
        (Some(Failure { step: Step::Execute, errno }), _) => {
            format!("that user cannot run the agent's program: {}", errno.desc().to_lowercase())
        }
        (Some(Failure { errno, .. }), _) => {
            let why = errno.desc().to_lowercase();
            return (None, format!("cannot start the process that writes the output: {why}"));
        }
        (None, Errno::ECHILD) => "the process that writes it died".into(),
        (None, Errno::ENXIO) => "it is not a plain file".into(),
        (None, errno) => errno.desc().to_lowercase(),
    };
    (Some(126), format!("cannot write the output to {path:?} as {user}: {why}"))
}

impl OutputWriter {
    /// It is a child that has not been reaped, so its pid is still its own.
    pub(super) fn signal(&self, signal: Signal) {
        let _ = signal::kill(Pid::from_raw(self.pid), signal);
    }

    /// Why some output is missing from the file. Empty if none is.
    pub(super) fn explain_exit(&self, exit: Exit) -> String {
        let why = match exit {
            Exit::Code(0) => return String::new(),
            Exit::Code(errno) => Errno::from_raw(errno).desc().to_lowercase(),
            Exit::Signal(_) => "the process that writes it was killed".into(),
        };
        format!("its output in {:?} is incomplete: {why}", self.path)
    }
}
