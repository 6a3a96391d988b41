//! The client for operator tools. This file has listings, explanations and kills, and the
//! submodules have the other calls.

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

/// A client that inspects and administers a cluster. Clones share one connection.
///
/// Calls go to the leading master. If masters answer but have no leader, a call waits 15 seconds
/// for an election and then fails with [`Error::NoLeader`]. If the connection breaks during a call,
/// the call is sent again. Those that are not safe to repeat fail with [`Error::CutOff`] instead,
/// and say so in their documentation.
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
    /// Connects to `masters`, written as `host:port,host:port`, with [`Credentials::from_env`]. The
    /// other masters of their group are discovered. One master must answer, but there need not be a
    /// leader.
    pub async fn connect(masters: &str) -> Result<Self, Error> {
        Self::connect_with(masters, Credentials::from_env()?).await
    }

    /// Like [`connect`](Self::connect), with these credentials.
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

    /// Explains why a framework's demand is not running. `framework` is an id, a name or a unique
    /// prefix.
    pub async fn explain(&self, framework: &str) -> Result<api::ExplainResponse, Error> {
        let send = |mut client: Client, request| async move { client.explain(request).await };
        self.call(READ_TIMEOUT, api::ExplainRequest { framework: framework.into() }, send).await
    }

    /// Kills the task with this full id or name. Returns once the master has stored the request,
    /// which may be before the task has ended.
    pub async fn kill_task(&self, task: &str) -> Result<api::KillTaskResponse, Error> {
        let send = |mut client: Client, request| async move { client.kill_task(request).await };
        self.call(WAIT_TIMEOUT, api::KillTaskRequest { task: task.into() }, send).await
    }

    /// Removes the framework with this full id or name, and kills its tasks. It may fail with
    /// [`Error::CutOff`].
    pub async fn teardown_framework(
        &self,
        framework: &str,
    ) -> Result<api::TeardownFrameworkResponse, Error> {
        let send =
            |mut client: Client, request| async move { client.teardown_framework(request).await };
        let request = api::TeardownFrameworkRequest { framework: framework.into() };
        self.call_as(Repeat::Never, WAIT_TIMEOUT, request, send).await
    }

    /// Watches the agents and their free capacity. The watch connects on its first
    /// [`next`](AgentWatch::next).
    pub fn watch_agents(&self) -> AgentWatch {
        AgentWatch::new(self.0.dialer.clone())
    }

    /// Counts how many more tasks of `shape` would fit, and says what stops the next one. With a
    /// role, that role's limit, guarantee and reservations apply. Nothing is reserved for the
    /// caller.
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
