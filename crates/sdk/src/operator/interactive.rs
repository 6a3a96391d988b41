//! Runs a command inside a task, and passes input to that command or to the task's own.

use std::collections::VecDeque;
use std::time::Duration;

use allot_model::{Stdin, TaskId, WindowSize, limits};
use allot_proto::v1 as api;
use allot_proto::v1::control_request::Action;
use allot_proto::v1::interactive_client::InteractiveClient;
use tokio::time::timeout;
use tonic::Streaming;

use super::{Operator, WAIT_TIMEOUT};
use crate::dial::{self, LEADER_TIMEOUT, Leader};
use crate::{Error, Output, Stream};

/// A command to run inside a task, with [`Operator::exec`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ExecCommand(api::ExecRequest);

impl ExecCommand {
    /// The program, then its arguments. A program without a `/` is looked up in the task's `PATH`.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        Self(api::ExecRequest { argv, ..Default::default() })
    }

    /// Adds a variable to those of the task.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Sets where its standard input comes from. The default is `/dev/null`.
    pub fn stdin(mut self, stdin: Stdin) -> Self {
        (self.0.stdin, self.0.window_size) = allot_proto::write_stdin(stdin);
        self
    }
}

impl Operator {
    /// Starts a command in a running task's namespaces, cgroup, user, directory and environment.
    /// Only the task's owner and admins may.
    ///
    /// ```no_run
    /// # async fn example(operator: allot_sdk::Operator, task: allot_sdk::TaskId) -> anyhow::Result<()> {
    /// use allot_sdk::{ExecCommand, ExecEvent};
    ///
    /// let mut exec = operator.exec(&task, ExecCommand::new(["ps", "ax"])).await?;
    /// while let ExecEvent::Output(output) = exec.next().await? {
    ///     print!("{}", String::from_utf8_lossy(&output.data));
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn exec(&self, task: &TaskId, command: ExecCommand) -> Result<Exec, Error> {
        let dialer = &self.0.dialer;
        let leader = dial::retry(LEADER_TIMEOUT, || dial::leader(dialer)).await?;
        let request = api::ExecRequest { task_id: task.to_string(), ..command.0 };
        let open = async {
            let mut client = InteractiveClient::new(leader.channel());
            let mut stream = client.exec(request).await?.into_inner();
            Ok((stream.message().await?, stream))
        };
        let opened = timeout(WAIT_TIMEOUT, open).await;
        let opened = opened.map_err(|_| Error::CutOff { cause: "no answer in time".into() })?;
        let (first, stream) = opened.map_err(|status| exec_error(self, &status))?;
        let exec_id = first.ok_or_else(closed_early)?.exec_id;
        let control = Control { operator: self.clone(), task_id: task.to_string(), exec_id };
        Ok(Exec { control, stream, _leader: leader, ready: VecDeque::new(), exit: None })
    }

    /// The input of a task that has a pipe or a terminal as its [stdin](crate::Task::stdin).
    pub fn input(&self, task: &TaskId) -> Input {
        Input::new(Control {
            operator: self.clone(),
            task_id: task.to_string(),
            exec_id: String::new(),
        })
    }
}

/// An exec is never started again, because its command may have run.
fn exec_error(operator: &Operator, status: &tonic::Status) -> Error {
    match Error::from_status(operator.0.dialer.given(), status) {
        Error::Unreachable { cause, .. } => Error::CutOff { cause },
        error => error,
    }
}

fn closed_early() -> Error {
    Error::CutOff { cause: "the master closed the connection".into() }
}

/// A command that runs inside a task. Dropping this kills it, and all that it has started.
#[derive(Debug)]
pub struct Exec {
    control: Control,
    stream: Streaming<api::ExecResponse>,
    /// It has its own connection, so that output that nobody reads cannot block other calls.
    _leader: Leader,
    ready: VecDeque<Output>,
    exit: Option<api::ExecExit>,
}

/// What [`Exec::next`] returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecEvent {
    /// More output. All that a terminal shows arrives as stdout.
    Output(Output),
    /// The command has ended, and all its output has been returned.
    Exited(api::ExecExit),
}

impl Exec {
    /// The command's input. Call this once. Write to it while you call [`next`](Self::next),
    /// because a command whose output is not read stops reading too.
    pub fn input(&self) -> Input {
        Input::new(self.control())
    }

    /// A handle that signals the command, or resizes its terminal.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Waits for output or the exit. This is cancel safe. An error is final: the command has been
    /// killed, for example because its task has ended or a connection has broken.
    pub async fn next(&mut self) -> Result<ExecEvent, Error> {
        while self.ready.is_empty() {
            if let Some(exit) = &self.exit {
                return Ok(ExecEvent::Exited(exit.clone()));
            }
            let message = self.stream.message().await;
            let message = message.map_err(|status| exec_error(&self.control.operator, &status))?;
            let api::ExecResponse { stdout, stderr, exit, .. } =
                message.ok_or_else(closed_early)?;
            self.exit = exit;
            for (stream, data) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
                self.ready.extend((!data.is_empty()).then_some(Output {
                    stream,
                    data,
                    skipped: 0,
                }));
            }
        }
        self.ready.pop_front().map(ExecEvent::Output).ok_or_else(closed_early)
    }
}

/// Resizes the terminal of a task or an [`Exec`], and signals the command of an [`Exec`].
#[derive(Clone, Debug)]
pub struct Control {
    operator: Operator,
    task_id: String,
    exec_id: String,
}

impl Control {
    /// Changes the terminal's size. Its foreground processes get SIGWINCH.
    pub async fn resize(&self, size: WindowSize) -> Result<(), Error> {
        let request = self.request(Action::Resize(size.into()));
        self.operator.wait(rpc!(InteractiveClient::control, request)).await.map(drop)
    }

    /// Sends the signal with this number to the command's process group. It is refused as not found
    /// if the command has exited, and may fail with [`Error::CutOff`].
    pub async fn signal(&self, signal: i32) -> Result<(), Error> {
        let request = self.request(Action::Signal(signal));
        self.operator.once(rpc!(InteractiveClient::control, request)).await.map(drop)
    }

    fn request(&self, action: Action) -> api::ControlRequest {
        let Self { task_id, exec_id, .. } = self.clone();
        api::ControlRequest { task_id, exec_id, action: Some(action) }
    }
}

/// Writes to the stdin of a task or an [`Exec`]. Each write names its offset, so a broken
/// connection or a restart of the agent neither loses nor repeats anything.
///
/// A task sees the end of its input only after [`close`](Self::close). If this writer is silent for
/// 10 minutes before that, the input counts as [abandoned](Self::abandon). So write nothing, as
/// `write(&[])`, every minute in which there is nothing to write.
#[derive(Debug)]
pub struct Input {
    control: Control,
    offset: u64,
    patience: Duration,
}

impl Input {
    fn new(control: Control) -> Self {
        Self { control, offset: 0, patience: Duration::from_secs(600) }
    }

    /// Sets how long a call keeps trying while the task has not started, or the master or the
    /// task's agent is unreachable. The default is 10 minutes.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// A handle that resizes the terminal.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Continues after all that earlier writers have written. Returns how many bytes that is.
    pub async fn seek_to_end(&mut self) -> Result<u64, Error> {
        self.offset = self.send(self.request()).await?.offset;
        Ok(self.offset)
    }

    /// Writes all of `data`, and waits while the command does not read. Returns false if the
    /// command takes no more input, because it has closed its stdin or has exited.
    ///
    /// After an error or a cancellation, [`seek_to_end`](Self::seek_to_end) says how far it got.
    pub async fn write(&mut self, mut data: &[u8]) -> Result<bool, Error> {
        loop {
            let part = &data[..data.len().min(limits::INPUT_BYTES)];
            let request = api::WriteInputRequest { data: part.into(), ..self.request() };
            let answer = self.send(request).await?;
            let written = answer.offset.saturating_sub(self.offset).min(part.len() as u64);
            self.offset += written;
            data = &data[written as usize..];
            if answer.closed || data.is_empty() {
                return Ok(!answer.closed);
            }
        }
    }

    /// Ends the input. A terminal has no end: write Ctrl-D, the byte 4, to it instead.
    pub async fn close(&mut self) -> Result<(), Error> {
        self.send(api::WriteInputRequest { close: true, ..self.request() }).await.map(drop)
    }

    /// Says that the rest of a task's input will never come. If the task has read some of its input
    /// or waits for it, it is stopped, and fails with [`Reason::InputLost`](crate::Reason::InputLost).
    /// Returns false if there was no rest, because the input had already ended.
    pub async fn abandon(&mut self) -> Result<bool, Error> {
        let request = api::WriteInputRequest { abandon: true, ..self.request() };
        Ok(!self.send(request).await?.closed)
    }

    fn request(&self) -> api::WriteInputRequest {
        let Control { task_id, exec_id, .. } = self.control();
        api::WriteInputRequest { task_id, exec_id, offset: self.offset, ..Default::default() }
    }

    async fn send(
        &self,
        request: api::WriteInputRequest,
    ) -> Result<api::WriteInputResponse, Error> {
        let call =
            || self.control.operator.wait(rpc!(InteractiveClient::write_input, request.clone()));
        dial::retry(self.patience, call).await
    }
}
