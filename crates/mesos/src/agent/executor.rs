//! The calls of the executor API.

use std::collections::HashSet;

use allot_agent::gateway::{AgentHandle, GatewayUpdate};
use allot_model::{Outcome, limits};
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use super::callers::Caller;
use super::{Api, Peer, access, stream};
use crate::http::{self, Failure, field, required};
use crate::json;
use crate::wire::executor::{Call, CallType, Subscribe};
use crate::wire::{Source, TaskState, TaskStatus};

/// The limit on the length of a task id.
const ID_BYTES: usize = 1024;

pub async fn serve(api: &Api, peer: &Peer, head: &Parts, body: Body) -> Result<Response, Failure> {
    let agent = &api.agent;
    let proof = access::proof(api, peer, head).await?;
    let (call, _) = http::read_call::<Call>(head, body).await?;
    let framework = call.framework_id.value;
    let executor = call.executor_id.value;
    let caller = match proof {
        Some(proof) => Caller { framework, executor, proof },
        None => peer.as_process_of(api, framework, executor).await?,
    };
    match required("type", call.r#type)? {
        CallType::Subscribe => {
            http::require_accepts_json(&head.headers)?;
            let call = field!(call.subscribe)?;
            let named = caller.clone();
            agent.with_state(move |state| named.find(state.table(), None).map(drop)).await??;
            let kept = peer.keep_for_executor(agent, &caller, "events");
            kept.map_err(|why| Failure(StatusCode::TOO_MANY_REQUESTS, why))?;
            return subscribe(agent, caller, call).await;
        }
        CallType::Update => {
            let update = read_update(&caller, field!(call.update)?.status)?;
            let is_too_large = update.data.is_none();
            if !is_too_large || update.outcome.is_some() {
                report(agent, caller.clone(), update).await?;
            }
            if is_too_large {
                return Err(too_large("status", limits::STATUS_DATA_BYTES));
            }
        }
        CallType::Message => {
            let data = field!(call.message)?.data.0;
            if data.len() > limits::EXECUTOR_MESSAGE_BYTES {
                return Err(too_large("message", limits::EXECUTOR_MESSAGE_BYTES));
            }
            message(agent, caller.clone(), Some(data)).await?;
        }
        CallType::Heartbeat => message(agent, caller.clone(), None).await?,
        CallType::Unknown => {
            let why = "the type must be SUBSCRIBE, UPDATE, MESSAGE or HEARTBEAT";
            return Err(Failure::bad_request(why));
        }
    }
    // If the executor has too many connections, this one closes after the answer.
    let _ = peer.keep_for_executor(agent, &caller, "calls");
    Ok(StatusCode::ACCEPTED.into_response())
}

fn too_large(what: &str, limit: usize) -> Failure {
    let why = format!("the {what} is above the limit of {} KiB", limit >> 10);
    Failure(StatusCode::PAYLOAD_TOO_LARGE, why)
}

async fn subscribe(
    agent: &AgentHandle,
    caller: Caller,
    call: Subscribe,
) -> Result<Response, Failure> {
    let unacknowledged: HashSet<_> =
        call.unacknowledged_tasks.into_iter().map(|it| it.task_id.value).collect();
    // An executor resends an update that was refused. Skip it, so that it can still subscribe.
    let updates = call.unacknowledged_updates.into_iter();
    let updates = updates.filter_map(|it| read_update(&caller, it.status).ok());
    let updates = updates.filter(|it| it.data.is_some() || it.outcome.is_some()).collect();
    let subscribed = agent.with_state(move |mut state| {
        let executor = caller.find(state.table(), None)?;
        let id = executor.id.clone();
        let description = executor.record.gateway.as_ref().map(|it| it.annotation.clone());
        state.report(&id, updates)?;
        // A Mesos executor names only the tasks for which no update has been acknowledged. It still
        // has those that have started.
        let held = state.table().tasks_in(&id).filter(|task| {
            let gateway = task.record.gateway.as_ref();
            task.record.started || gateway.is_some_and(|it| unacknowledged.contains(&it.task_id))
        });
        let held: Vec<_> = held.map(|task| task.id.to_string()).collect();
        Ok::<_, Failure>((state.subscribe(id.clone(), &held), id, description.unwrap_or_default()))
    });
    let (subscription, container, description) = subscribed.await??;
    stream::open(agent.info(), subscription, &container, &description)
}

async fn report(agent: &AgentHandle, caller: Caller, update: GatewayUpdate) -> Result<(), Failure> {
    let reported = agent.with_state(move |mut state| {
        let executor = caller.find_subscribed(state.table(), Some(&update.task))?;
        Ok(state.report(&executor, vec![update])?)
    });
    reported.await?
}

/// With no data, this only checks the caller.
async fn message(
    agent: &AgentHandle,
    caller: Caller,
    data: Option<Vec<u8>>,
) -> Result<(), Failure> {
    let sent = agent.with_state(move |state| {
        let executor = caller.find_subscribed(state.table(), None)?;
        if let Some(data) = data {
            state.send_message(executor, data);
        }
        Ok(())
    });
    sent.await?
}

/// An update that is too large is returned without data. If it was the task's last, the task fails,
/// so that it does not wait for ever for an end.
fn read_update(caller: &Caller, mut status: TaskStatus) -> Result<GatewayUpdate, Failure> {
    use TaskState::*;
    let uuid = required("update.status.uuid", status.uuid.take())?;
    let tag = uuid.0.try_into().map_err(|_| Failure::bad_request("the uuid must have 16 bytes"))?;
    if status.source != Some(Source::SourceExecutor) {
        return Err(Failure::bad_request("the source of a status must be SOURCE_EXECUTOR"));
    }
    if status.executor_id.take().is_some_and(|it| it.value != caller.executor) {
        return Err(Failure::bad_request("the status has another executor_id than the call"));
    }
    let outcome = match status.state {
        TaskStaging | TaskUnreachable | TaskUnknown => {
            let why = "an executor may not send TASK_STAGING, TASK_UNREACHABLE or TASK_UNKNOWN";
            return Err(Failure::bad_request(why));
        }
        TaskStarting | TaskRunning | TaskKilling => None,
        TaskFinished => Some(Outcome::Finished),
        TaskKilled => Some(Outcome::Killed),
        TaskFailed | TaskError => Some(Outcome::Failed),
        TaskLost | TaskDropped | TaskGone | TaskGoneByOperator => Some(Outcome::Lost),
    };
    let data = json::write(&status);
    let task = status.task_id.value;
    if task.len() > ID_BYTES {
        return Err(Failure::bad_request("the task_id is longer than any task's"));
    }
    if data.len() > limits::STATUS_DATA_BYTES {
        let Failure(_, why) = too_large("status", limits::STATUS_DATA_BYTES);
        let message = format!("its executor has reported its end, but {why}");
        return Ok(GatewayUpdate {
            task,
            tag,
            outcome: outcome.and(Some(Outcome::Failed)),
            message,
            data: None,
        });
    }
    Ok(GatewayUpdate {
        task,
        tag,
        outcome,
        message: status.message.unwrap_or_default(),
        data: Some(data),
    })
}
