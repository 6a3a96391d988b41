//! Finds a task's sandbox, through the core or the archive, and reads from it. If its files are
//! gone, this says when and why.

use std::sync::Arc;

use allot_core::views::TaskView;
use allot_model::records::tenant;
use allot_model::{AgentId, Grant, Refusal, RefusalKind, TaskId, Time, TokenKind};
use allot_proto::status_of;
use allot_proto::v1::relayed_request::Request as ToAgent;
use allot_proto::v1::relayed_response::Response as FromAgent;
use allot_proto::v1::{self, OutputChunk};
use tonic::{Code, Status};

use super::invalid;
use crate::agent_proxy::{self, AgentProxy};
use crate::archive::History;
use crate::engine_handle::{EngineHandle, ReadContext};

enum Agent {
    Connected(Arc<AgentProxy>),
    Disconnected,
    Gone,
}

impl Agent {
    fn with_id(at: &ReadContext<'_>, id: &AgentId) -> Self {
        let Some(session) = at.core.connection_of(id) else { return Self::Gone };
        let proxy = session.and_then(|it| at.sessions.proxy(it));
        proxy.cloned().map_or(Self::Disconnected, Self::Connected)
    }
}

/// Where a task's files are.
pub(crate) struct Sandbox {
    task: String,
    tenant: String,
    hostname: String,
    launched: u64,
    has_ended: bool,
    agent: Agent,
}

fn refuse(kind: RefusalKind, message: String) -> Status {
    status_of(Refusal::new(kind, message))
}

impl Sandbox {
    /// The sandbox of the latest task with this id. A framework token is refused for another
    /// principal's task.
    pub async fn find(
        engine: &EngineHandle,
        grant: Option<&Arc<Grant>>,
        task: &TaskId,
    ) -> Result<Self, Status> {
        let grant = grant.filter(|it| it.kind == TokenKind::Framework).cloned();
        let (reader, id) = (grant.clone(), task.clone());
        let known = engine.read(move |at| {
            reader.iter().try_for_each(|grant| at.core.check_sandbox_owner(grant, &id))?;
            Ok(at.core.task_with_id(&id).map(|TaskView { record, status, .. }| Self {
                task: id.to_string(),
                tenant: record.tenant(),
                hostname: record.hostname.to_string(),
                launched: record.launched_at.as_micros(),
                has_ended: status.state.is_ended(),
                agent: Agent::with_id(&at, &record.agent),
            }))
        });
        if let Some(sandbox) = known.await? {
            return Ok(sandbox);
        }
        let id = task.to_string();
        let archived = match History::of(engine) {
            Ok(history) => history.read(move |it| it.task(&id)).await?,
            Err(_) => None,
        };
        let unknown = || refuse(RefusalKind::NotFound, format!("no task has the id {task}"));
        let archived = archived.ok_or_else(unknown)?.task;
        if let Some(grant) = grant {
            check_owner(&grant, &archived)?;
        }
        Self::of(engine, &archived).await
    }

    /// The sandbox of an archived task.
    pub async fn of(engine: &EngineHandle, task: &v1::TaskView) -> Result<Self, Status> {
        let agent: AgentId = task.agent_id.parse().map_err(invalid)?;
        let role = task.role.parse().map_err(invalid)?;
        Ok(Self {
            task: task.id.clone(),
            tenant: tenant(task.principal.parse().ok().as_ref(), &role),
            hostname: task.hostname.clone(),
            launched: task.launched_unix_micros,
            has_ended: true,
            agent: engine.read(move |at| Ok(Agent::with_id(&at, &agent))).await?,
        })
    }

    async fn ask(&self, request: ToAgent) -> Result<Option<FromAgent>, Status> {
        let Self { task, hostname, .. } = self;
        match &self.agent {
            Agent::Connected(proxy) => proxy.ask(request).await,
            Agent::Disconnected => Err(refuse(
                RefusalKind::Busy,
                format!("agent {hostname}, which has {task}, is not connected"),
            )),
            Agent::Gone => Err(refuse(
                RefusalKind::NotFound,
                format!("agent {hostname}, which ran {task}, is gone"),
            )),
        }
    }

    pub async fn read_output(
        &self,
        request: v1::ReadOutputRequest,
    ) -> Result<v1::ReadOutputResponse, Status> {
        let request = v1::ReadOutputRequest { tenant: self.tenant.clone(), ..request };
        match self.ask(ToAgent::ReadOutput(request)).await? {
            Some(FromAgent::ReadOutput(answer)) => Ok(answer),
            other => Err(agent_proxy::failure(other)),
        }
    }

    pub async fn read_file(
        &self,
        engine: &EngineHandle,
        request: v1::ReadFileRequest,
    ) -> Result<v1::ReadFileResponse, Status> {
        let request = v1::ReadFileRequest { tenant: self.tenant.clone(), ..request };
        match self.ask(ToAgent::ReadFile(request)).await {
            Ok(Some(FromAgent::ReadFile(answer))) => Ok(answer),
            Ok(other) => Err(agent_proxy::failure(other)),
            Err(why) => Err(self.with_departure(engine, why).await),
        }
    }

    /// As [`Self::read_output`], but falls back on the end of the output in the archive.
    pub async fn read_output_or_tail(
        &self,
        engine: &EngineHandle,
        request: v1::ReadOutputRequest,
    ) -> Result<v1::ReadOutputResponse, Status> {
        let why = match self.read_output(request.clone()).await {
            Ok(answer) => return Ok(answer),
            Err(why) => self.with_departure(engine, why).await,
        };
        // A follower waits for the agent, and then gets all of the output.
        let is_away = matches!(self.agent, Agent::Disconnected) && !request.wait;
        let has_no_files = self.has_ended && (why.code() == Code::NotFound || is_away);
        let Some(history) = History::of(engine).ok().filter(|_| has_no_files) else {
            return Err(why);
        };
        let (id, launched) = (self.task.clone(), self.launched);
        let tail = history.read(move |archive| {
            let found = archive.task(&id)?.filter(|it| it.task.launched_unix_micros == launched);
            found.map_or(Ok(None), |it| archive.tail(it.number))
        });
        let Ok(Some(tail)) = tail.await else { return Err(why) };
        Ok(v1::ReadOutputResponse {
            stdout: tail.stdout.map(|it| part_of(it, request.stdout_offset, request.tail_bytes)),
            stderr: tail.stderr.map(|it| part_of(it, request.stderr_offset, request.tail_bytes)),
            caught_up: true,
            ended: true,
            why_partial: why.message().into(),
        })
    }

    /// If the agent is gone, adds to `why` when and how it went.
    async fn with_departure(&self, engine: &EngineHandle, why: Status) -> Status {
        let (Agent::Gone, Ok(history)) = (&self.agent, History::of(engine)) else { return why };
        let hostname = self.hostname.clone();
        let filter =
            v1::EventFilter { kinds: vec!["agent".into()], hostname, ..Default::default() };
        let events = history.read(move |it| it.latest_events(&filter, "")).await;
        let is_departure = |it: &v1::ClusterEvent| {
            it.time_unix_micros >= self.launched && matches!(&*it.what, "lost" | "gone")
        };
        let Some(event) = events.unwrap_or_default().into_iter().rfind(is_departure) else {
            return why;
        };
        let time =
            humantime::format_rfc3339_seconds(Time::from_micros(event.time_unix_micros).into());
        let message = format!("the files of task {} went at {time}: {}", self.task, event.message);
        refuse(RefusalKind::NotFound, message)
    }
}

/// The core's check of a sandbox's owner, for a task that the core has forgotten.
fn check_owner(grant: &Grant, task: &v1::TaskView) -> Result<(), Status> {
    let has_written = task.status.as_ref().is_some_and(|it| it.output_bytes() != 0);
    if !grant.may_manage(task.principal.parse().ok().as_ref()) {
        let why = format!("task {} does not belong to {}", task.id, grant.principal);
        Err(refuse(RefusalKind::Denied, why))
    } else if task.started_unix_micros.is_none() && !has_written {
        let cause = task.status.as_ref().filter(|it| !it.message.is_empty());
        let cause = cause.map(|it| format!(": {}", it.message)).unwrap_or_default();
        Err(refuse(RefusalKind::NotFound, format!("task {} never started{cause}", task.id)))
    } else {
        Ok(())
    }
}

/// What a read from `offset`, of at most the last `tail` bytes, gets of the end of a stream.
fn part_of(mut chunk: OutputChunk, offset: u64, tail: Option<u64>) -> OutputChunk {
    let length = chunk.data.len() as u64;
    let before_tail = tail.map_or(0, |tail| length.saturating_sub(tail));
    let skipped = offset.saturating_sub(chunk.offset).max(before_tail).min(length);
    chunk.data.drain(..skipped as usize);
    OutputChunk { offset: chunk.offset.saturating_add(skipped).max(offset), data: chunk.data }
}
