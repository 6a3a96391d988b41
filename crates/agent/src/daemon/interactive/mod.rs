//! Serves the master's requests for `allot exec`, and for the input of tasks.
//!
//! An exec lasts until the master ends it, its task ends, or the connection to the master breaks.
//! A task's own input goes to the supervisor, and outlasts all but the task.

mod exec;
mod process;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::v1::control_request::Action;
use allot_proto::v1::relayed_request::Request;
use allot_proto::v1::relayed_response::Response;
use allot_proto::v1::{
    ControlRequest, ControlResponse, RelayedResponse, StartExec, WriteInputRequest,
    WriteInputResponse,
};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Code;

use self::exec::Exec;
use crate::daemon::calls::Caller;
use crate::daemon::entry::Entry;
use crate::daemon::launch::Launcher;
use crate::formats::call::Kind;
use crate::sandbox::browse::Refused;
use crate::sandbox::reads::refusal;
use crate::tasks::TaskTable;

/// How long a request waits for output, or for room to write. The master waits twice as long.
const WAIT: Duration = Duration::from_secs(10);

/// The execs by id. The master limits how many each principal has.
pub(crate) struct Interactive {
    supervisor: Caller,
    execs: HashMap<String, Arc<Exec>>,
}

impl Interactive {
    pub fn new(supervisor: Caller) -> Self {
        Self { supervisor, execs: HashMap::new() }
    }

    /// Sends the answer on `answers` in the background. An error is the answer, to be sent at once.
    pub fn begin(
        &mut self,
        id: u64,
        request: Request,
        (table, launcher): (&TaskTable, &Launcher),
        answers: mpsc::Sender<RelayedResponse>,
    ) -> Result<(), Refused> {
        let supervisor = self.supervisor.clone();
        let reply = Reply { id, answers };
        match request {
            Request::StartExec(StartExec { exec_id, request }) => {
                let request = request.unwrap_or_default();
                let entry = entry_of(&request.task_id, table, launcher)?;
                let exec = Exec::new(exec_id.clone(), request.task_id.clone());
                self.execs.insert(exec_id, exec.clone());
                reply.with(exec.start(entry, request, supervisor));
            }
            Request::ReadExec(exec_id) => {
                let exec = self.execs.get(&exec_id).ok_or_else(has_ended)?;
                reply.with(exec.clone().read());
            }
            Request::EndExec(exec_id) => {
                self.execs.remove(&exec_id).inspect(|exec| exec.discard());
            }
            Request::WriteInput(request) if request.exec_id.is_empty() => {
                reply.with(write_to_task(supervisor, request));
            }
            Request::WriteInput(request) => match self.find(&request.task_id, &request.exec_id) {
                Some(exec) => reply.with(exec.write(request)),
                None => {
                    let closed = WriteInputResponse { offset: request.offset, closed: true };
                    reply.with(std::future::ready(Ok(Response::WriteInput(closed))));
                }
            },
            Request::Control(ControlRequest { task_id, exec_id, action }) => match action {
                Some(Action::Resize(size)) if exec_id.is_empty() => reply.with(async move {
                    supervisor.call(&task_id, Kind::Resize(size)).await?;
                    Ok(Response::Control(ControlResponse {}))
                }),
                Some(action) if !exec_id.is_empty() => {
                    self.find(&task_id, &exec_id).ok_or_else(has_ended)?.control(action)?;
                    reply.with(std::future::ready(Ok(Response::Control(ControlResponse {}))));
                }
                _ => return Err((Code::InvalidArgument, "resize, or signal an exec".into())),
            },
            _ => {
                return Err((
                    Code::Internal,
                    "the request is for another part of the agent".into(),
                ));
            }
        }
        Ok(())
    }

    /// The master has checked only that the caller may enter `task`.
    fn find(&self, task: &str, exec_id: &str) -> Option<Arc<Exec>> {
        self.execs.get(exec_id).filter(|exec| exec.task == task).cloned()
    }

    /// The execs stay listed, so that their clients get the last output and the reason.
    pub fn task_ended(&self, task: &str) {
        let execs = self.execs.values().filter(|exec| exec.task == task);
        execs.for_each(|exec| exec.end(exec::TASK_ENDED));
    }

    /// The next supervisor would not know which processes are theirs.
    pub fn supervisor_disconnected(&self) {
        self.execs.values().for_each(|exec| exec.end("the agent's supervisor has stopped"));
    }

    pub fn master_disconnected(&mut self) {
        self.execs.drain().for_each(|(_, exec)| exec.discard());
    }
}

impl Drop for Interactive {
    fn drop(&mut self) {
        self.master_disconnected();
    }
}

struct Reply {
    id: u64,
    answers: mpsc::Sender<RelayedResponse>,
}

impl Reply {
    fn with(self, answer: impl Future<Output = Result<Response, Refused>> + Send + 'static) {
        let Self { id, answers } = self;
        tokio::spawn(async move {
            let response = match answer.await {
                Ok(response) => RelayedResponse { id, response: Some(response) },
                Err((code, message)) => refusal(id, code, message),
            };
            let _ = answers.send(response).await;
        });
    }
}

fn has_ended() -> Refused {
    (Code::NotFound, "the command has ended".into())
}

/// A task in an executor has no process of its own, so its executor is entered.
fn entry_of(task: &str, table: &TaskTable, launcher: &Launcher) -> Result<Entry, Refused> {
    let live = |id| table.task(id).filter(|it| !it.record.ended);
    let found = live(task).and_then(|_| live(table.executor_of(task).unwrap_or(task)));
    let refuse = |why| (Code::FailedPrecondition, why);
    let found = found.filter(|it| it.record.started);
    let found = found.ok_or_else(|| refuse(format!("task {task} is not running")))?;
    Entry::new(launcher, found.id, found.record)
        .map_err(|error| refuse(format!("cannot enter task {task}: {error}")))
}

async fn write_to_task(
    supervisor: Caller,
    request: WriteInputRequest,
) -> Result<Response, Refused> {
    let task = request.task_id.clone();
    let answer = match timeout(WAIT, supervisor.call(&task, Kind::WriteInput(request))).await {
        Ok(answer) => answer,
        // An empty write ends the one that waits, and says how far that one got.
        Err(_) => supervisor.call(&task, Kind::WriteInput(WriteInputRequest::default())).await,
    };
    Ok(Response::WriteInput(answer?.input))
}
