//! The `Interactive` service: commands inside tasks, and input for them and for tasks.
//!
//! The master only relays. It asks the agent for an exec's next output when the client has taken
//! the last, and holds input only during the call that brings it.

use std::collections::HashMap;
use std::sync::Arc;

use allot_core::Command;
use allot_model::{ErrorCode, Invalid, Principal, Refusal, RefusalKind, TaskId, limits};
use allot_proto::status_of;
use allot_proto::v1::relayed_request::Request as ToAgent;
use allot_proto::v1::relayed_response::Response as FromAgent;
use allot_proto::v1::{self, interactive_server::Interactive};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Semaphore;
use tonic::{Code, Request, Response, Status};
use tracing::info;

use super::streams::{self, Sender, Stream};
use super::{Answer, invalid};
use crate::access::Caller;
use crate::agent_proxy::{self, AgentProxy};
use crate::engine_handle::{EngineHandle, ReadContext};

/// The size limit for a request: the most data, and some names.
pub(crate) const REQUEST_BYTES: usize = limits::INPUT_BYTES + 4096;
/// The execs that one principal may have open.
const EXECS: usize = 128;
/// The input that one principal may have on its way to agents.
const INPUT_IN_FLIGHT_BYTES: usize = 64 << 20;
/// Each call counts as at least this much, so one budget limits both bytes and calls.
const MIN_CALL_BYTES: usize = 64 << 10;

#[derive(Clone)]
struct Quota {
    execs: Arc<Semaphore>,
    input_bytes: Arc<Semaphore>,
}

pub(crate) struct InteractiveService {
    engine: EngineHandle,
    /// The number of tokens bounds this map.
    quotas: Mutex<HashMap<Option<Principal>, Quota>>,
}

impl InteractiveService {
    pub(crate) fn new(engine: EngineHandle) -> Self {
        Self { engine, quotas: Mutex::default() }
    }

    fn quota(&self, caller: &Caller) -> Quota {
        let new = || Quota {
            execs: Semaphore::new(EXECS).into(),
            input_bytes: Semaphore::new(INPUT_IN_FLIGHT_BYTES).into(),
        };
        let principal = caller.grant().map(|it| it.principal.clone());
        self.quotas.lock().entry(principal).or_insert_with(new).clone()
    }

    /// Passes a request to the agent of the task. `None` if the task has ended.
    async fn relay(
        &self,
        caller: Caller,
        task: &str,
        request: ToAgent,
    ) -> Result<Option<FromAgent>, Status> {
        let budget = self.quota(&caller).input_bytes;
        let bytes = request.encoded_len().max(MIN_CALL_BYTES);
        let _permit = budget.try_acquire_many(bytes as u32).map_err(|_| {
            Status::resource_exhausted(format!(
                "this principal has its limit of {} MiB of input on the way to tasks; try again",
                INPUT_IN_FLIGHT_BYTES >> 20
            ))
        })?;
        match agent_of(&self.engine, caller, task.parse().map_err(invalid)?).await? {
            Some(agent) => ask(&agent, request).await.map(Some),
            None => Ok(None),
        }
    }
}

/// The agent of a task that the caller may enter. `None` if the task has ended.
async fn agent_of(
    engine: &EngineHandle,
    caller: Caller,
    task: TaskId,
) -> Result<Option<Arc<AgentProxy>>, Status> {
    let find = move |at: ReadContext<'_>| {
        let session = at.core.session_to_enter(caller.grant().map(|it| &**it), &task)?;
        Ok(session.map(|session| at.sessions.proxy(session).cloned()))
    };
    engine.read(find).await?.map(|it| it.ok_or_else(agent_proxy::disconnected)).transpose()
}

async fn ask(agent: &AgentProxy, request: ToAgent) -> Result<FromAgent, Status> {
    match agent.ask(request).await? {
        Some(FromAgent::Error(error)) if error.code == Code::Unimplemented as i32 => {
            let why = "the task's agent is too old to run commands in tasks; upgrade the agent, \
                       which keeps its tasks running";
            let refusal = Refusal::new(RefusalKind::Conflict, why);
            Err(status_of(refusal.with_code(ErrorCode::Unsupported)))
        }
        answer @ (None | Some(FromAgent::Error(_))) => Err(agent_proxy::failure(answer)),
        Some(answer) => Ok(answer),
    }
}

fn check_exec(request: &v1::ExecRequest) -> Result<TaskId, Invalid> {
    let bytes = request.encoded_len();
    Invalid::unless_within("bytes in a command and its variables", bytes, limits::TASK_BYTES)?;
    allot_proto::read_stdin(request.stdin, request.window_size)?;
    let mut command = allot_model::Command::new(request.argv.clone());
    command.env = request.env.clone();
    command.validate(false)?;
    request.task_id.parse()
}

/// Tells the agent to end an exec when dropped, also if the client has gone.
struct OpenExec {
    agent: Arc<AgentProxy>,
    id: String,
}

impl Drop for OpenExec {
    fn drop(&mut self) {
        self.agent.tell(ToAgent::EndExec(self.id.clone()));
    }
}

async fn run_exec(
    engine: EngineHandle,
    caller: Caller,
    task: TaskId,
    request: v1::ExecRequest,
    client: Sender<v1::ExecResponse>,
) -> Result<(), Status> {
    let agent = agent_of(&engine, caller.clone(), task.clone()).await?;
    let agent =
        agent.ok_or_else(|| Status::failed_precondition(format!("task {task} has ended")))?;
    // Everyone can read events, and the arguments may hold a password.
    let program: String = request.argv[0].chars().take(100).collect();
    let principal = caller.grant().map(|it| it.principal.as_str());
    info!(principal, "exec of {program:?} in task {task}");
    let command = caller.on_behalf(Command::Exec { task, program });
    engine.command(command, 0).await?;

    let exec = OpenExec { agent, id: uuid::Uuid::new_v4().simple().to_string() };
    let start = v1::StartExec { exec_id: exec.id.clone(), request: Some(request) };
    let mut request = ToAgent::StartExec(start);
    loop {
        let Ok(room) = client.reserve().await else { return Ok(()) };
        let response = match ask(&exec.agent, request).await? {
            FromAgent::Exec(response) => response,
            other => return Err(agent_proxy::failure(Some(other))),
        };
        let is_last = response.exit.is_some();
        if response != v1::ExecResponse::default() {
            room.send(Ok(response));
        }
        if is_last {
            return Ok(());
        }
        request = ToAgent::ReadExec(exec.id.clone());
    }
}

#[tonic::async_trait]
impl Interactive for InteractiveService {
    type ExecStream = Stream<v1::ExecResponse>;

    async fn exec(&self, request: Request<v1::ExecRequest>) -> Answer<Self::ExecStream> {
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        let task = check_exec(&request).map_err(invalid)?;
        let engine = self.engine.of(&caller);
        let slots = self.quota(&caller).execs;
        let stream = streams::open(&slots, |to| run_exec(engine, caller, task, request, to));
        stream.map(Response::new).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "this principal has its limit of {EXECS} open execs; end some first"
            ))
        })
    }

    async fn write_input(
        &self,
        request: Request<v1::WriteInputRequest>,
    ) -> Answer<v1::WriteInputResponse> {
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        Invalid::unless_within("bytes of input in a call", request.data.len(), limits::INPUT_BYTES)
            .map_err(invalid)?;
        let task = request.task_id.clone();
        let offset = request.offset;
        match self.relay(caller, &task, ToAgent::WriteInput(request)).await? {
            Some(FromAgent::WriteInput(answer)) => Ok(Response::new(answer)),
            None => Ok(Response::new(v1::WriteInputResponse { offset, closed: true })),
            other => Err(agent_proxy::failure(other)),
        }
    }

    async fn control(&self, request: Request<v1::ControlRequest>) -> Answer<v1::ControlResponse> {
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        let task = request.task_id.clone();
        match self.relay(caller, &task, ToAgent::Control(request)).await? {
            Some(FromAgent::Control(answer)) => Ok(Response::new(answer)),
            None => Err(Status::not_found(format!("task {task} has ended"))),
            other => Err(agent_proxy::failure(other)),
        }
    }
}
