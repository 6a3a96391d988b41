//! One `allot exec`: its input, and the output that waits for the master to read it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use allot_model::Stdin;
use allot_proto::v1::control_request::Action;
use allot_proto::v1::relayed_response::Response;
use allot_proto::v1::{ExecExit, ExecRequest, ExecResponse, WriteInputRequest};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tonic::Code;

use super::process::{Process, Started};
use super::{WAIT, has_ended};
use crate::daemon::calls::Caller;
use crate::daemon::entry::Entry;
use crate::runtime::stdin::{self, StdinWriter};
use crate::sandbox::browse::Refused;

pub(super) const TASK_ENDED: &str = "its task has ended";
/// The command is not read from while this much output waits.
const UNREAD_BYTES: usize = 256 * 1024;
const READ_BYTES: usize = 64 * 1024;
/// More than the largest pipe holds. A process of the task itself could keep it full for ever.
const LAST_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Output {
    /// stdout, then stderr.
    unread: [Vec<u8>; 2],
    /// Set once nothing is left to add to `unread`.
    end: Option<Result<ExecExit, Refused>>,
    is_discarded: bool,
}

impl Output {
    fn len(&self) -> usize {
        self.unread.iter().map(Vec::len).sum()
    }
}

pub(super) struct Exec {
    id: String,
    pub task: String,
    pub process: Process,
    output: watch::Sender<Output>,
    stdin: Mutex<StdinWriter>,
    terminal: OnceLock<OwnedFd>,
}

impl Exec {
    pub fn new(id: String, task: String) -> Arc<Self> {
        Arc::new(Self {
            id,
            task,
            process: Process::default(),
            output: watch::Sender::default(),
            stdin: Mutex::default(),
            terminal: OnceLock::new(),
        })
    }

    /// Answers with the exec's id once the command has been forked.
    pub async fn start(
        self: Arc<Self>,
        entry: Entry,
        request: ExecRequest,
        supervisor: Caller,
    ) -> Result<Response, Refused> {
        let stdin = allot_proto::read_stdin(request.stdin, request.window_size);
        let stdin = stdin.map_err(|why| (Code::InvalidArgument, why.to_string()))?;
        let Started { writer, outputs, end } =
            Process::start(self.clone(), entry, request, stdin, supervisor).await?;
        if let Some(writer) = writer {
            if let (Stdin::Terminal(_), Some(fd)) = (stdin, &writer.fd) {
                let _ = fd.try_clone().map(|fd| self.terminal.set(fd));
            }
            *self.stdin.lock().await = writer;
        }
        let exec_id = self.id.clone();
        tokio::spawn(async move {
            let [stdout, stderr] = outputs;
            let copied = tokio::join!(self.copy(0, stdout, &end), self.copy(1, stderr, &end));
            let mut end = end;
            let end = end.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            let copied = copied.0.and(copied.1);
            let copied =
                copied.map_err(|why| (Code::Internal, format!("cannot read output: {why}")));
            let end = copied.and(end.unwrap_or_else(|| Err(has_ended())));
            self.output.send_modify(|output| output.end = Some(end));
        });
        Ok(Response::Exec(ExecResponse { exec_id, ..ExecResponse::default() }))
    }

    /// Copies one stream until it closes, or is empty after all the exec's processes are gone.
    async fn copy<T>(
        &self,
        stream: usize,
        fd: Option<OwnedFd>,
        end: &watch::Receiver<Option<T>>,
    ) -> io::Result<()> {
        let Some(fd) = fd else { return Ok(()) };
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // A terminal is read like a pipe.
        let fd = pipe::Receiver::from_owned_fd_unchecked(fd)?;
        let mut end = end.clone();
        let mut output = self.output.subscribe();
        let mut buffer = vec![0; READ_BYTES];
        let mut last_bytes = 0;
        while last_bytes < LAST_BYTES {
            let has_room = output.wait_for(|it| it.is_discarded || it.len() < UNREAD_BYTES).await;
            if has_room.is_ok_and(|it| it.is_discarded) {
                break;
            }
            let is_over = tokio::select! {
                biased;
                _ = end.wait_for(Option::is_some) => true,
                ready = fd.readable() => ready.map(|()| false)?,
            };
            // At the end, ask the kernel: tokio may not have heard of the last bytes yet.
            let mut read = || Ok(nix::unistd::read(&fd, &mut buffer)?);
            let count = match if is_over { read() } else { fd.try_io(read) } {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_over => continue,
                // A terminal gives EIO when its last user has closed it.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EIO)) => 0,
                count => count?,
            };
            if count == 0 {
                break;
            }
            last_bytes += if is_over { count } else { 0 };
            self.output.send_modify(|it| it.unread[stream].extend_from_slice(&buffer[..count]));
        }
        Ok(())
    }

    /// Whether the command would have to wait for its reader.
    pub fn is_held_up(&self) -> bool {
        let output = self.output.borrow();
        output.len() >= UNREAD_BYTES && !output.is_discarded
    }

    /// Waits for output or the exit. The answer is empty if neither comes in time.
    pub async fn read(self: Arc<Self>) -> Result<Response, Refused> {
        let mut output = self.output.subscribe();
        let _ = timeout(WAIT, output.wait_for(|it| it.len() > 0 || it.end.is_some())).await;
        let mut unread = Default::default();
        let mut end = None;
        self.output.send_modify(|output| {
            // An error ends the stream, so it waits until the output has been read.
            end = output.end.clone().filter(|end| end.is_ok() || output.len() == 0);
            unread = std::mem::take(&mut output.unread);
        });
        let [stdout, stderr] = unread;
        let exit = end.transpose()?;
        Ok(Response::Exec(ExecResponse { exec_id: String::new(), stdout, stderr, exit }))
    }

    pub async fn write(self: Arc<Self>, request: WriteInputRequest) -> Result<Response, Refused> {
        let busy = |_| (Code::Unavailable, "another write is in progress; try again".to_string());
        let mut writer = self.stdin.try_lock().map_err(busy)?;
        let write = async {
            while !writer.write(&request).map_err(|why| (Code::FailedPrecondition, why))? {
                let Some(fd) = &writer.fd else { break };
                let failed = |error| (Code::Internal, format!("cannot wait to write: {error}"));
                let copy = fd.try_clone().and_then(pipe::Sender::from_owned_fd_unchecked);
                copy.map_err(failed)?.writable().await.map_err(failed)?;
            }
            Ok::<_, Refused>(())
        };
        timeout(WAIT, write).await.unwrap_or(Ok(()))?;
        Ok(Response::WriteInput(writer.progress()))
    }

    pub fn control(&self, action: Action) -> Result<(), Refused> {
        match action {
            Action::Resize(size) => {
                let resized = self.terminal.get().and_then(|it| stdin::resize(it, size).ok());
                resized.ok_or((Code::FailedPrecondition, "the command has no terminal".into()))
            }
            Action::Signal(number) => {
                let unknown = |_| (Code::InvalidArgument, format!("{number} is not a signal"));
                let signal = Signal::try_from(number).map_err(unknown)?;
                self.process.signal(signal).then_some(()).ok_or_else(has_ended)
            }
        }
    }

    /// Kills the processes. Their stdin stays open until they are gone, so that they cannot take
    /// this for the end of their input.
    pub fn end(&self, why: &'static str) {
        self.process.kill(why);
    }

    /// As [`end`](Self::end), when nobody is left to read the output.
    pub fn discard(&self) {
        self.end("its client has left");
        self.output.send_modify(|output| output.is_discarded = true);
    }
}
