//! The client for operators' tools: its connection, listings, explanations and kills.

mod backup;
mod connection;
mod events;
mod jobs;
mod maintenance;
mod masters;
mod roles;
mod sandboxes;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Resources, RoleName, limits};
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::{Channel, v1 as api};
use tonic::{Response, Status};

use self::connection::{Connection, Repeat};
pub use self::events::EventWatch;
pub use self::jobs::JobChange;
use crate::{AgentWatch, Credentials, Error, dial};

/// Reads never wait for storage, so a master that takes this long is not working.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// For calls that wait for a commit, or for a task to write something.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Client = OperatorClient<Channel>;

/// Looks at a cluster, stops work in it, and sets its roles. Clones share one connection.
///
/// Calls go to the leader. While masters answer and none leads, a call waits 15 seconds for one and
/// then fails with [`Error::NoLeader`]. A call that is cut off is sent again, except those that say
/// that they fail with [`Error::CutOff`].
///
/// ```no_run
/// # async fn example() -> Result<(), allot_sdk::Error> {
/// use allot_sdk::{Operator, TaskQuery};
///
/// let operator = Operator::connect("127.0.0.1:5050").await?;
/// for task in operator.tasks(TaskQuery::default().live_only()).await? {
///     println!("{} on {}", task.id, task.hostname);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Operator(Arc<Connection>);

/// Which tasks to list. The default is all that the master remembers.
#[derive(Clone, Debug, Default)]
pub struct TaskQuery {
    framework: String,
    live_only: bool,
}

impl TaskQuery {
    /// Only the tasks of the framework with this id or name, which may since have been removed.
    #[must_use]
    pub fn framework(mut self, framework: impl Into<String>) -> Self {
        self.framework = framework.into();
        self
    }

    /// Leaves out the tasks that have ended.
    #[must_use]
    pub fn live_only(mut self) -> Self {
        self.live_only = true;
        self
    }
}

impl Operator {
    /// Connects to `masters`, written `host:port,host:port`, and learns of the rest of their group.
    /// One of them must answer, but none need lead. It uses [`Credentials::from_env`].
    pub async fn connect(masters: &str) -> Result<Self, Error> {
        Self::connect_with(masters, Credentials::from_env()?).await
    }

    /// As [`connect`](Self::connect), with these credentials.
    pub async fn connect_with(masters: &str, credentials: Credentials) -> Result<Self, Error> {
        Ok(Self(Arc::new(Connection::open(dial::dialer(masters, credentials)?).await?)))
    }

    /// The cluster's leader, capacity and counts.
    pub async fn status(&self) -> Result<api::ClusterStatus, Error> {
        let send = |mut client: Client, request| async move { client.get_status(request).await };
        self.call(READ_TIMEOUT, api::GetStatusRequest {}, send).await
    }

    /// Every agent.
    pub async fn agents(&self) -> Result<Vec<api::AgentView>, Error> {
        let send = |mut client: Client, request| async move { client.list_agents(request).await };
        let request = |page| api::ListAgentsRequest { page };
        self.list(request, send, |page| (page.agents, page.next_page_token)).await
    }

    /// Every framework.
    pub async fn frameworks(&self) -> Result<Vec<api::FrameworkView>, Error> {
        let send =
            |mut client: Client, request| async move { client.list_frameworks(request).await };
        let request = |page| api::ListFrameworksRequest { page };
        self.list(request, send, |page| (page.frameworks, page.next_page_token)).await
    }

    /// Every outstanding offer.
    pub async fn offers(&self) -> Result<Vec<api::OfferView>, Error> {
        let send = |mut client: Client, request| async move { client.list_offers(request).await };
        let request = |page| api::ListOffersRequest { page };
        self.list(request, send, |page| (page.offers, page.next_page_token)).await
    }

    /// The tasks that match `query`, in the order of their ids.
    pub async fn tasks(&self, query: TaskQuery) -> Result<Vec<api::TaskView>, Error> {
        let send = |mut client: Client, request| async move { client.list_tasks(request).await };
        let request = |page| api::ListTasksRequest {
            page,
            framework: query.framework.clone(),
            live_only: query.live_only,
        };
        self.list(request, send, |page| (page.tasks, page.next_page_token)).await
    }

    /// The task with this id, name or unique prefix.
    pub async fn task(&self, task: &str) -> Result<api::TaskView, Error> {
        let send = |mut client: Client, request| async move { client.get_task(request).await };
        self.call(READ_TIMEOUT, api::GetTaskRequest { task: task.into() }, send).await
    }

    /// Why the demand of the framework with this id, name or unique prefix is not running.
    pub async fn explain(&self, framework: &str) -> Result<api::ExplainResponse, Error> {
        let send = |mut client: Client, request| async move { client.explain(request).await };
        self.call(READ_TIMEOUT, api::ExplainRequest { framework: framework.into() }, send).await
    }

    /// Kills the task with this whole id or name. Returns once the order is stored, which may be
    /// before the task has ended.
    pub async fn kill_task(&self, task: &str) -> Result<api::KillTaskResponse, Error> {
        let send = |mut client: Client, request| async move { client.kill_task(request).await };
        self.call(WAIT_TIMEOUT, api::KillTaskRequest { task: task.into() }, send).await
    }

    /// Kills the tasks of the framework with this whole id or name, and removes it.
    /// It may fail with [`Error::CutOff`].
    pub async fn teardown_framework(
        &self,
        framework: &str,
    ) -> Result<api::TeardownFrameworkResponse, Error> {
        let send =
            |mut client: Client, request| async move { client.teardown_framework(request).await };
        let request = api::TeardownFrameworkRequest { framework: framework.into() };
        self.call_as(Repeat::Never, WAIT_TIMEOUT, request, send).await
    }

    /// Follows the agents and their free capacity. It connects at its first
    /// [`next`](AgentWatch::next).
    pub fn watch_agents(&self) -> AgentWatch {
        AgentWatch::new(self.0.dialer.clone())
    }

    /// How many more tasks of `shape` would fit, and what stops the next. With a role, its limit,
    /// guarantee and reservations count. Nothing is held for the caller.
    pub async fn count_room(
        &self,
        shape: Resources,
        role: Option<&RoleName>,
    ) -> Result<api::CountRoomResponse, Error> {
        shape.check_request()?;
        let shape = Some(shape.into());
        let role = role.map(ToString::to_string).unwrap_or_default();
        self.count_room_for(api::CountRoomRequest { shape, role, ..Default::default() }).await
    }

    /// Like [`count_room`](Self::count_room), for tasks that also have constraints, required
    /// limits or a user, or that would replace running tasks.
    pub async fn count_room_for(
        &self,
        request: api::CountRoomRequest,
    ) -> Result<api::CountRoomResponse, Error> {
        let send = |mut client: Client, request| async move { client.count_room(request).await };
        self.call(READ_TIMEOUT, request, send).await
    }

    async fn list<Q: Clone, A, T, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: impl Fn(Option<api::Page>) -> Q,
        send: impl Fn(Client, Q) -> F + Copy,
        split: impl Fn(A) -> (Vec<T>, String),
    ) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        let mut token = String::new();
        loop {
            let request = request(Some(api::Page { size: 0, token }));
            let (items, next) = split(self.call(READ_TIMEOUT, request, send).await?);
            all.extend(items);
            if next.is_empty() {
                return Ok(all);
            }
            token = next;
        }
    }

    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        timeout: Duration,
        request: Q,
        send: impl Fn(Client, Q) -> F,
    ) -> Result<A, Error> {
        self.call_as(Repeat::Safe, timeout, request, send).await
    }

    async fn call_as<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        repeat: Repeat,
        timeout: Duration,
        request: Q,
        send: impl Fn(Client, Q) -> F,
    ) -> Result<A, Error> {
        let client = |channel| Client::new(channel).max_decoding_message_size(limits::WIRE_BYTES);
        self.0.call(repeat, timeout, |channel| send(client(channel), request.clone())).await
    }
}
