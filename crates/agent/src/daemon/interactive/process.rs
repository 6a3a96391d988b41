//! The processes of one `allot exec`, from the fork until the last of them is gone.
//!
//! Each exec has a thread, which is its command's parent. So the command dies if the agent does.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_model::Stdin;
use allot_proto::v1::{ExecExit, ExecRequest};
use nix::poll::PollFlags;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::signal::unix::SignalKind;
use tokio::sync::{oneshot, watch};
use tonic::Code;

use super::exec::{Exec, TASK_ENDED};
use crate::daemon::calls::Caller;
use crate::daemon::entry::{Entry, Forked};
use crate::formats::call::Kind;
use crate::formats::{Cause, ExecEnded, Launch};
use crate::host::process::{self, Exit, has_event};
use crate::runtime::start::ExecMark;
use crate::runtime::stdin::StdinWriter;
use crate::runtime::supervisor::PendingExec;
use crate::sandbox::browse::Refused;

/// How long processes that outlive the command may keep writing, such as a `tee`. Time spent
/// waiting for the reader does not count.
const LEFTOVER_WAIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

type End = Result<ExecExit, Refused>;

#[derive(Default)]
pub(super) struct Process(Mutex<State>);

#[derive(Default)]
struct State {
    /// The command's pid. It is not reaped while this is set, so the pid cannot be reused.
    pid: Option<i32>,
    killed_because: Option<&'static str>,
}

pub(super) struct Started {
    pub writer: Option<StdinWriter>,
    /// stdout and stderr, or only a terminal.
    pub outputs: [Option<OwnedFd>; 2],
    /// Set once no process is left.
    pub end: watch::Receiver<Option<End>>,
}

fn failure(why: impl std::fmt::Display) -> Refused {
    (Code::FailedPrecondition, format!("cannot start the command: {why}"))
}

impl Process {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Signals the command's process group. Returns false if the command has exited.
    pub fn signal(&self, signal: Signal) -> bool {
        let state = self.state();
        let Some(pid) = state.pid.map(Pid::from_raw) else { return false };
        // The command may not have created its process group yet.
        signal::killpg(pid, signal).or_else(|_| signal::kill(pid, signal)).is_ok()
    }

    /// The thread kills the rest once the command has died.
    pub fn kill(&self, why: &'static str) {
        self.state().killed_because.get_or_insert(why);
        self.signal(Signal::SIGKILL);
    }

    pub async fn start(
        exec: Arc<Exec>,
        mut entry: Entry,
        request: ExecRequest,
        stdin: Stdin,
        supervisor: Caller,
    ) -> Result<Started, Refused> {
        // Install a SIGCHLD handler first: if the signal is ignored, a child leaves no status.
        drop(tokio::signal::unix::signal(SignalKind::child()).map_err(failure)?);
        let mark = ExecMark::random();
        let task = entry.launch.id.clone();
        let environment = supervisor.call(&task, Kind::ExecBegins(mark.0)).await?.environment;
        let mut registration = Registration { supervisor, task, mark, has_survived: false };
        let (reply, started) = oneshot::channel();
        let run = move || {
            entry.set_environment(&environment);
            let launch = launch_of(&entry, request, stdin);
            let (ended, end) = watch::channel(None);
            let running = match Running::fork(&entry, &launch, mark, end) {
                Ok((running, started)) => {
                    exec.process.state().pid = Some(running.pid);
                    let _ = reply.send(Ok(started));
                    running
                }
                Err(error) => return drop(reply.send(Err(failure(error)))),
            };
            let end = running.wait(&exec, &entry, &mut registration);
            // The supervisor must hear of it before the client can act on it.
            drop(registration);
            ended.send_replace(Some(end));
        };
        std::thread::Builder::new().name("exec".into()).spawn(run).map_err(failure)?;
        started.await.map_err(failure)?
    }
}

/// Tells the supervisor that the exec has ended, when dropped.
struct Registration {
    supervisor: Caller,
    task: String,
    mark: ExecMark,
    has_survived: bool,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let ended = ExecEnded { mark: self.mark.0, has_survived: self.has_survived };
        drop(self.supervisor.call(&self.task, Kind::ExecEnded(ended)));
    }
}

fn launch_of(entry: &Entry, request: ExecRequest, stdin: Stdin) -> Launch {
    let mut launch = Launch { argv: request.argv, ..entry.launch.clone() };
    let is_replaced =
        |it: &str| it.split_once('=').is_some_and(|it| request.env.contains_key(it.0));
    launch.env.retain(|variable| !is_replaced(variable));
    launch.env.extend(request.env.iter().map(|(name, value)| format!("{name}={value}")));
    launch.set_stdin(stdin);
    launch
}

struct Running {
    pid: i32,
    pending_exec: PendingExec,
    outputs: Vec<OwnedFd>,
}

impl Running {
    fn fork(
        entry: &Entry,
        launch: &Launch,
        mark: ExecMark,
        end: watch::Receiver<Option<End>>,
    ) -> io::Result<(Self, Started)> {
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let writers = [stdout_writer.into(), stderr_writer.into()];
        let Forked { pid, status_pipe, stdin } = entry.start(launch, writers, Some(mark))?;
        let open = || {
            let outputs = match stdin.as_ref().filter(|it| it.is_terminal) {
                Some(terminal) => [terminal.fd.as_ref().map(OwnedFd::try_clone).transpose()?, None],
                None => [Some(stdout.into()), Some(stderr.into())],
            };
            let copies =
                outputs.iter().flatten().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
            io::Result::Ok((outputs, copies))
        };
        let (outputs, copies) = open().inspect_err(|_| process::kill_and_reap(pid))?;
        let pending_exec = PendingExec::new(launch, status_pipe);
        Ok((Self { pid, pending_exec, outputs: copies }, Started { writer: stdin, outputs, end }))
    }

    fn wait(self, exec: &Exec, entry: &Entry, registration: &mut Registration) -> End {
        let killed_because = || exec.process.state().killed_because;
        // It may have been ended before it had a pid.
        if killed_because().is_some() {
            exec.process.signal(Signal::SIGKILL);
        }
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let pid = rustix::process::Pid::from_raw(self.pid).map(WaitId::Pid);
        let _ = pid.map(|pid| rustix::io::retry_on_intr(|| waitid(pid.clone(), options)));

        let has_writers = || !self.outputs.iter().all(|it| has_event(it, PollFlags::empty()));
        let mut left = LEFTOVER_WAIT;
        while !left.is_zero() && has_writers() && killed_because().is_none() {
            std::thread::sleep(POLL_INTERVAL);
            if !exec.is_held_up() {
                left = left.saturating_sub(POLL_INTERVAL);
            }
        }
        let leftovers = ExecMark::kill(entry.group.as_ref(), |it| it == registration.mark);
        exec.process.signal(Signal::SIGKILL);
        exec.process.state().pid = None;
        let exit = process::wait(self.pid, 0).map(|(_, exit, _)| exit);
        let was_killed = exit == Some(Exit::Signal(libc::SIGKILL));
        registration.has_survived = !was_killed;

        // The supervisor kills it when the task ends, before the driver hears of that.
        let why = killed_because().or_else(|| entry.is_over().then_some(TASK_ENDED));
        let mut failed = crate::formats::End { cause: Cause::Exited.into(), ..Default::default() };
        let mut end = ExecExit { leftover_processes: leftovers as u32, ..ExecExit::default() };
        match (exit, why) {
            (_, Some(why)) if was_killed => {
                return Err((Code::FailedPrecondition, format!("the command was killed: {why}")));
            }
            _ if !self.pending_exec.has_started(&mut failed) => {
                end.exit_code = Some(failed.exit_code.ok_or_else(|| failure(&failed.message))?);
                end.message = failed.message;
            }
            (Some(Exit::Code(code)), _) => end.exit_code = Some(code),
            (Some(Exit::Signal(signal)), _) => end.signal = Some(signal),
            (None, _) => return Err((Code::Internal, "the command's exit status is lost".into())),
        }
        Ok(end)
    }
}
