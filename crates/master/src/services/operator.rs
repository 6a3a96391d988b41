//! The `Operator` service: reads and commands for the command line and other tools.

use std::sync::Arc;

use allot_core::views::{Page, PageRequest, RoomQuery, TaskFilter, TaskSelector};
use allot_core::{Command, Done, Settings};
use allot_model::{
    AgentId, Invalid, Refusal, Resources, RoleName, RoleSettings, TaskId, TokenKind, limits,
};
use allot_proto::v1::relayed_request::Request as ToAgent;
use allot_proto::v1::relayed_response::Response as FromAgent;
use allot_proto::v1::{self, operator_server::Operator};
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Request, Response, Status};
use tracing::info;

use super::events::{self, READERS};
use super::streams::{self, Stream};
use super::watch::{self, WATCHERS};
use super::{
    Answer, PAGE_BYTES, Sandbox, find_task, invalid, maintenance, unexpected_answer, views,
};
use crate::access::Caller;
use crate::agent_proxy;
use crate::engine_handle::{EngineHandle, ReadContext};

/// Far above any id, name or page token.
const TEXT_BYTES: usize = 1024;
/// Linux's `PATH_MAX`.
const PATH_BYTES: usize = 4096;
/// Proxied reads may wait for seconds, so they get only half of the server's concurrent calls.
const MAX_PROXIED_READS: usize = crate::layers::CALLS / 2;

pub(crate) struct OperatorService {
    engine: EngineHandle,
    leader: String,
    settings: Settings,
    proxied_reads: Semaphore,
    event_readers: Arc<Semaphore>,
    agent_watchers: Arc<Semaphore>,
}

impl OperatorService {
    pub(crate) fn new(engine: EngineHandle, leader: String, settings: Settings) -> Self {
        Self {
            engine,
            leader,
            settings,
            proxied_reads: Semaphore::new(MAX_PROXIED_READS),
            agent_watchers: Semaphore::new(WATCHERS).into(),
            event_readers: Semaphore::new(READERS).into(),
        }
    }

    /// One page, and the token of the next. If the page is too large to send, it is read again with
    /// fewer items, because only the core can make the token for a shorter page.
    async fn page<V: Send + 'static, M: prost::Message>(
        &self,
        page: Option<v1::Page>,
        list: impl Fn(ReadContext<'_>, &PageRequest) -> Result<Page<V>, Refusal>
        + Clone
        + Send
        + 'static,
        convert: fn(V) -> M,
    ) -> Result<(Vec<M>, String), Status> {
        let page = page.unwrap_or_default();
        let mut size = page.size as usize;
        let token = short("page token", page.token)?;
        loop {
            let list = list.clone();
            let request = PageRequest { size, token: token.clone() };
            let Page { items, next } =
                self.engine.read(move |context| list(context, &request)).await?;
            let found = items.len();
            let mut bytes = 0;
            let fits = |item: &M| {
                let is_first = bytes == 0;
                bytes += item.encoded_len() + 1;
                is_first || bytes <= PAGE_BYTES
            };
            let messages: Vec<M> = items.into_iter().map(convert).take_while(fits).collect();
            if messages.len() == found {
                return Ok((messages, next.unwrap_or_default()));
            }
            size = messages.len();
        }
    }

    fn proxied_read(&self) -> Result<SemaphorePermit<'_>, Status> {
        self.proxied_reads.try_acquire().map_err(|_| {
            Status::unavailable(format!(
                "{MAX_PROXIED_READS} reads from agents are already under way; try again later"
            ))
        })
    }

    /// Runs a command, and returns the id of what it acted on.
    async fn command(&self, command: Command) -> Result<String, Status> {
        match self.engine.command(command, TEXT_BYTES).await? {
            Done::Task(id) => Ok(id.to_string()),
            Done::Framework(id) => Ok(id.to_string()),
            Done::Agent(id) => Ok(id.to_string()),
            other => Err(unexpected_answer(&other)),
        }
    }

    /// Runs a command on a role, and returns the role's new settings.
    async fn role_command(&self, command: Command) -> Result<RoleSettings, Status> {
        match self.engine.command(command, TEXT_BYTES).await? {
            Done::Role(settings) => Ok(settings),
            other => Err(unexpected_answer(&other)),
        }
    }
}

/// The address that a request came from, for the log, and its caller.
fn origin<T>(
    request: &Request<T>,
) -> Result<(Option<impl tracing::Value + use<T>>, Caller), Status> {
    Ok((request.remote_addr().map(tracing::field::display), Caller::of(request)?))
}

fn short(what: &str, text: String) -> Result<String, Status> {
    if text.len() > TEXT_BYTES {
        return Err(invalid(Invalid::value(what, &text, "it is too long to name anything")));
    }
    Ok(text)
}

fn room_query(request: v1::CountRoomRequest) -> Result<RoomQuery, Invalid> {
    let v1::CountRoomRequest {
        shape,
        role,
        constraints,
        requires,
        needs,
        user,
        principal,
        replaces,
    } = request;
    Invalid::unless_within("constraints", constraints.len(), limits::CONSTRAINTS)?;
    Invalid::unless_within("bytes in a user", user.as_ref().map_or(0, String::len), TEXT_BYTES)?;
    let selector = |v1::TaskSelector { framework_name, labels }| {
        let labels = labels.into_iter().collect();
        framework_name.parse().map(|framework| TaskSelector { framework, labels })
    };
    Ok(RoomQuery {
        shape: Resources::try_from(shape.unwrap_or_default())?,
        role: (!role.is_empty()).then(|| role.parse()).transpose()?,
        constraints: constraints.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
        requires: requires.unwrap_or_default().try_into()?,
        needs: needs.unwrap_or_default().into(),
        user,
        principal: principal.map(|name| name.parse()).transpose()?,
        replaces: replaces.map(selector).transpose()?,
    })
}

#[tonic::async_trait]
impl Operator for OperatorService {
    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Answer<v1::ClusterStatus> {
        let (status, now) = self.engine.read(|at| Ok((at.core.status(), at.now))).await?;
        Ok(Response::new(views::status(status, now, self.leader.clone(), self.settings.clone())))
    }

    async fn list_agents(
        &self,
        request: Request<v1::ListAgentsRequest>,
    ) -> Answer<v1::ListAgentsResponse> {
        let list = |at: ReadContext<'_>, page: &PageRequest| Ok(at.core.list_agents(at.now, page));
        let (agents, next_page_token) =
            self.page(request.into_inner().page, list, views::agent).await?;
        Ok(Response::new(v1::ListAgentsResponse { agents, next_page_token }))
    }

    async fn list_frameworks(
        &self,
        request: Request<v1::ListFrameworksRequest>,
    ) -> Answer<v1::ListFrameworksResponse> {
        let list = |at: ReadContext<'_>, page: &PageRequest| Ok(at.core.list_frameworks(page));
        let (frameworks, next_page_token) =
            self.page(request.into_inner().page, list, views::framework).await?;
        Ok(Response::new(v1::ListFrameworksResponse { frameworks, next_page_token }))
    }

    async fn list_offers(
        &self,
        request: Request<v1::ListOffersRequest>,
    ) -> Answer<v1::ListOffersResponse> {
        let list = |at: ReadContext<'_>, page: &PageRequest| at.core.list_offers(at.now, page);
        let (offers, next_page_token) =
            self.page(request.into_inner().page, list, views::offer).await?;
        Ok(Response::new(v1::ListOffersResponse { offers, next_page_token }))
    }

    async fn list_tasks(
        &self,
        request: Request<v1::ListTasksRequest>,
    ) -> Answer<v1::ListTasksResponse> {
        let v1::ListTasksRequest { page, framework, live_only } = request.into_inner();
        let framework = Some(short("framework", framework)?).filter(|name| !name.is_empty());
        let filter = TaskFilter { framework, live_only };
        let list =
            move |at: ReadContext<'_>, page: &PageRequest| Ok(at.core.list_tasks(&filter, page));
        let (tasks, next_page_token) = self.page(page, list, views::task).await?;
        Ok(Response::new(v1::ListTasksResponse { tasks, next_page_token }))
    }

    async fn get_task(&self, request: Request<v1::GetTaskRequest>) -> Answer<v1::TaskView> {
        let task = short("task", request.into_inner().task)?;
        find_task(&self.engine, task).await.map(Response::new)
    }

    async fn read_output(
        &self,
        request: Request<v1::ReadOutputRequest>,
    ) -> Answer<v1::ReadOutputResponse> {
        let caller = Caller::of(&request)?;
        let mut request = request.into_inner();
        let task: TaskId = request.task_id.parse().map_err(invalid)?;
        // A read-only token must not affect the flow control between a task and its owner.
        request.backpressure &= caller
            .grant()
            .is_none_or(|it| matches!(it.kind, TokenKind::Admin | TokenKind::Framework));
        let _turn = self.proxied_read()?;
        let sandbox = Sandbox::find(&self.engine, caller.grant(), &task).await?;
        sandbox.read_output_or_tail(&self.engine, request).await.map(Response::new)
    }

    async fn read_file(
        &self,
        request: Request<v1::ReadFileRequest>,
    ) -> Answer<v1::ReadFileResponse> {
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        let task: TaskId = request.task_id.parse().map_err(invalid)?;
        Invalid::unless_within("bytes in a path", request.path.len(), PATH_BYTES)
            .map_err(invalid)?;
        let _turn = self.proxied_read()?;
        let sandbox = Sandbox::find(&self.engine, caller.grant(), &task).await?;
        sandbox.read_file(&self.engine, request).await.map(Response::new)
    }

    async fn read_usage(
        &self,
        request: Request<v1::ReadUsageRequest>,
    ) -> Answer<v1::ReadUsageResponse> {
        let request = request.into_inner();
        let agent: AgentId = request.agent_id.parse().map_err(invalid)?;
        let _turn = self.proxied_read()?;
        let find = move |at: ReadContext<'_>| {
            Ok(at.sessions.proxy(at.core.session_of_agent(&agent)?).cloned())
        };
        let proxy = self.engine.read(find).await?.ok_or_else(agent_proxy::disconnected)?;
        match proxy.ask(ToAgent::ReadUsage(request)).await? {
            Some(FromAgent::ReadUsage(answer)) => Ok(Response::new(answer)),
            other => Err(agent_proxy::failure(other)),
        }
    }

    async fn count_room(
        &self,
        request: Request<v1::CountRoomRequest>,
    ) -> Answer<v1::CountRoomResponse> {
        let query = room_query(request.into_inner()).map_err(invalid)?;
        let room = self.engine.read(move |at| at.core.count_room(&query)).await?;
        Ok(Response::new(views::room(room)))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        let framework = short("framework", request.into_inner().framework)?;
        let found = self.engine.read(move |at| at.core.explain(at.now, &framework)).await?;
        Ok(Response::new(views::explanations(found)))
    }

    async fn kill_task(
        &self,
        request: Request<v1::KillTaskRequest>,
    ) -> Answer<v1::KillTaskResponse> {
        let caller = Caller::of(&request)?;
        let task = short("task", request.into_inner().task)?;
        let task_id = self.command(caller.on_behalf(Command::KillTask(task))).await?;
        info!("task {task_id} killed by an operator");
        Ok(Response::new(v1::KillTaskResponse { task_id }))
    }

    async fn teardown_framework(
        &self,
        request: Request<v1::TeardownFrameworkRequest>,
    ) -> Answer<v1::TeardownFrameworkResponse> {
        let (from, caller) = origin(&request)?;
        let framework = short("framework", request.into_inner().framework)?;
        let framework_id =
            self.command(caller.on_behalf(Command::TeardownFramework(framework))).await?;
        info!(from, "framework {framework_id} torn down by an operator");
        Ok(Response::new(v1::TeardownFrameworkResponse { framework_id }))
    }

    async fn list_roles(
        &self,
        request: Request<v1::ListRolesRequest>,
    ) -> Answer<v1::ListRolesResponse> {
        let list = |at: ReadContext<'_>, page: &PageRequest| Ok(at.core.list_roles(page));
        let (roles, next_page_token) =
            self.page(request.into_inner().page, list, views::role).await?;
        Ok(Response::new(v1::ListRolesResponse { roles, next_page_token }))
    }

    async fn set_role(&self, request: Request<v1::SetRoleRequest>) -> Answer<v1::SetRoleResponse> {
        let (from, caller) = origin(&request)?;
        let (role, update): (RoleName, _) = request.into_inner().try_into().map_err(invalid)?;
        let settings =
            self.role_command(caller.on_behalf(Command::SetRole(role.clone(), update))).await?;
        let RoleSettings { weight, guarantee, limit, revocable, .. } = &settings;
        info!(from, %weight, %guarantee, %limit, revocable, "role {role} set by an operator");
        Ok(Response::new(v1::SetRoleResponse { settings: Some(settings.into()) }))
    }

    async fn remove_role(
        &self,
        request: Request<v1::RemoveRoleRequest>,
    ) -> Answer<v1::RemoveRoleResponse> {
        let (from, caller) = origin(&request)?;
        let role: RoleName = request.into_inner().role.parse().map_err(invalid)?;
        self.role_command(caller.on_behalf(Command::RemoveRole(role.clone()))).await?;
        info!(from, "role {role} returned to its defaults by an operator");
        Ok(Response::new(v1::RemoveRoleResponse {}))
    }

    async fn reserve(&self, request: Request<v1::ReserveRequest>) -> Answer<v1::ReserveResponse> {
        let (from, caller) = origin(&request)?;
        let v1::ReserveRequest { agent, role, resources } = request.into_inner();
        let agent = short("agent", agent)?;
        let role = role.parse::<RoleName>().map_err(invalid)?;
        let resources = Resources::try_from(resources.unwrap_or_default()).map_err(invalid)?;
        let what = format!("{resources} reserved for role {role}");
        let agent_id =
            self.command(caller.on_behalf(Command::Reserve { agent, role, resources })).await?;
        info!(from, "{what} on agent {agent_id} by an operator");
        Ok(Response::new(v1::ReserveResponse { agent_id }))
    }

    async fn unreserve(
        &self,
        request: Request<v1::UnreserveRequest>,
    ) -> Answer<v1::UnreserveResponse> {
        let (from, caller) = origin(&request)?;
        let v1::UnreserveRequest { agent, role } = request.into_inner();
        let agent = short("agent", agent)?;
        let role = role.parse::<RoleName>().map_err(invalid)?;
        let agent_id = self
            .command(caller.on_behalf(Command::Unreserve { agent, role: role.clone() }))
            .await?;
        info!(from, "reservation for role {role} on agent {agent_id} removed by an operator");
        Ok(Response::new(v1::UnreserveResponse { agent_id }))
    }

    async fn set_revocation(
        &self,
        request: Request<v1::SetRevocationRequest>,
    ) -> Answer<v1::SetRevocationResponse> {
        let (from, caller) = origin(&request)?;
        let mode = request.into_inner().mode().try_into().map_err(invalid)?;
        self.engine.command(caller.on_behalf(Command::SetRevocation(mode)), TEXT_BYTES).await?;
        info!(from, "revocation set to {mode} by an operator");
        Ok(Response::new(v1::SetRevocationResponse {}))
    }

    async fn set_maintenance(
        &self,
        request: Request<v1::SetMaintenanceRequest>,
    ) -> Answer<v1::SetMaintenanceResponse> {
        let (from, caller) = origin(&request)?;
        let mut request = request.into_inner();
        let agents = request.agents.into_iter().map(|agent| short("agent", agent));
        request.agents = agents.collect::<Result<_, _>>()?;
        let action = request.action;
        let bytes = prost::Message::encoded_len(&request);
        let mut command = maintenance::command(request).map_err(invalid)?;
        let mut ids = maintenance::skip_draining(&self.engine, &mut command).await?;
        // Send it even if no agent is left, so that a retry waits until the first attempt is
        // durable.
        match self.engine.command(caller.on_behalf(command), TEXT_BYTES + bytes).await? {
            Done::Agents(done) => ids.extend(done.iter().map(ToString::to_string)),
            other => return Err(unexpected_answer(&other)),
        }
        let agent_ids = Vec::from_iter(ids);
        info!(from, ?action, agents = ?agent_ids, "maintenance set by an operator");
        Ok(Response::new(v1::SetMaintenanceResponse { agent_ids }))
    }

    type WatchEventsStream = Stream<v1::EventBatch>;

    async fn watch_events(
        &self,
        request: Request<v1::WatchEventsRequest>,
    ) -> Answer<Self::WatchEventsStream> {
        let engine = self.engine.of(&Caller::of(&request)?);
        let mut request = request.into_inner();
        request.after = short("event id", request.after)?;
        let stream = streams::open(&self.event_readers, |to| events::feed(engine, to, request));
        stream.map(Response::new).ok_or_else(|| {
            Status::unavailable(format!("{READERS} clients already read events; try again later"))
        })
    }

    type WatchAgentsStream = Stream<v1::AgentChanges>;

    async fn watch_agents(
        &self,
        request: Request<v1::WatchAgentsRequest>,
    ) -> Answer<Self::WatchAgentsStream> {
        let engine = self.engine.of(&Caller::of(&request)?);
        let stream = streams::open(&self.agent_watchers, |to| watch::feed(engine, to));
        stream.map(Response::new).ok_or_else(|| {
            Status::unavailable(format!(
                "{WATCHERS} clients already watch the agents; list them, or try again later"
            ))
        })
    }
}
