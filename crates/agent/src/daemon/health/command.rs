//! Runs the command of a health check, either inside a task or on the host.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::entry::Entry;
use crate::formats::Launch;
use crate::host::condition::one_line;
use crate::host::process;
use crate::runtime::start::Failure;

/// How much of a command's output is kept.
const KEPT_BYTES: usize = 1024;

/// A command to run in a live task.
pub(super) struct TaskCommand {
    pub entry: Entry,
    pub argv: Vec<String>,
    /// Set if the task has secrets. A status is stored, and every tenant can read it.
    pub hides_output: bool,
}

/// Kills the command's process group when dropped, so that no process is left behind.
struct ProcessGroup(i32);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.0), Signal::SIGKILL);
    }
}

/// A child that is reaped only when this is dropped, so that its pid is not reused before then.
struct Child(i32);

impl Child {
    async fn wait(&self) -> io::Result<ExitStatus> {
        let pid = rustix::process::Pid::from_raw(self.0).ok_or(io::ErrorKind::InvalidData)?;
        let mut exits = signal(SignalKind::child())?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        loop {
            if let Some(status) = waitid(WaitId::Pid(pid), options)? {
                let raw =
                    status.terminating_signal().or(status.exit_status().map(|code| code << 8));
                return Ok(ExitStatus::from_raw(raw.unwrap_or(libc::SIGKILL)));
            }
            exits.recv().await;
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        drop(ProcessGroup(self.0));
        let pid = self.0;
        if process::wait(pid, libc::WNOHANG).is_none() {
            // A hung file system can delay its death, so wait on another thread.
            let _ = std::thread::Builder::new().spawn(move || process::kill_and_reap(pid));
        }
    }
}

impl TaskCommand {
    /// Whether it lacks any of these variables, as it may after the supervisor was killed.
    pub fn lacks_any(&self, names: &[String]) -> bool {
        let present = || self.entry.launch.env.iter().filter_map(|it| it.split('=').next());
        names.iter().any(|name| present().all(|it| it != name))
    }

    /// If the command fails, the error is its output, or its exit status if it printed nothing.
    pub async fn run(self: Arc<Self>) -> io::Result<()> {
        // Install a SIGCHLD handler first: if the signal is ignored, a child leaves no status.
        drop(signal(SignalKind::child())?);
        let (output, writer) = io::pipe()?;
        let hides_output = self.hides_output;
        let started = tokio::task::spawn_blocking(move || self.start(writer.into()));
        let (child, status_pipe) = started.await?.map_err(cannot_start)?;
        let outcome = collect(child.wait(), output, hides_output).await;
        Failure::read(&status_pipe)
            .map_or(outcome, |failure| Err(cannot_start(failure.errno.into())))
    }

    fn start(&self, writer: OwnedFd) -> io::Result<(Child, OwnedFd)> {
        let launch = Launch { argv: self.argv.clone(), ..self.entry.launch.clone() };
        let forked = self.entry.start(&launch, [writer.try_clone()?, writer], None)?;
        Ok((Child(forked.pid), forked.status_pipe))
    }
}

/// As [`TaskCommand::run`], but on the host and as the agent's own user.
pub(super) async fn run_on_host(mut command: Command) -> io::Result<()> {
    let (output, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    // Spawning waits for the exec, which a hung file system can block.
    let started = tokio::task::spawn_blocking(move || {
        let child = tokio::process::Command::from(command).spawn()?;
        io::Result::Ok((child.id().map(|id| ProcessGroup(id as i32)), child))
    });
    let (_group, mut child) = started.await?.map_err(cannot_start)?;
    collect(child.wait(), output, false).await
}

fn cannot_start(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot start it: {error}"))
}

async fn collect(
    exit: impl Future<Output = io::Result<ExitStatus>>,
    output: io::PipeReader,
    hides_output: bool,
) -> io::Result<()> {
    let mut output = pipe::Receiver::from_owned_fd(output.into())?;
    let mut text = Vec::new();
    let mut buffer = [0; 4096];
    let mut keep = |bytes: &[u8]| text.extend(bytes.iter().take(KEPT_BYTES - text.len()));
    let mut exit = std::pin::pin!(exit);
    let status = loop {
        tokio::select! {
            status = &mut exit => break status?,
            Ok(count @ 1..) = output.read(&mut buffer) => keep(&buffer[..count]),
        }
    };
    // One last read, and not to the end: a leftover process may hold the pipe open.
    let count = nix::unistd::read(&output, &mut buffer).unwrap_or(0);
    keep(&buffer[..count]);
    match one_line(&String::from_utf8_lossy(&text)) {
        _ if status.success() => Ok(()),
        text if text.is_empty() => Err(io::Error::other(status.to_string())),
        _ if hides_output => Err(io::Error::other(format!(
            "{status}; its output may hold secrets, so run it with `allot exec` to see that"
        ))),
        text => Err(io::Error::other(text)),
    }
}
