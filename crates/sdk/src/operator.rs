//! The client for operator tools. This file has listings, explanations and kills, and the
//! submodules have the other calls.

/// Makes a closure that sends one gRPC request on a channel. It can be called again to repeat it.
macro_rules! rpc {
    ($client:ident::$method:ident, $request:expr) => {{
        let request = $request;
        move |channel| {
            let request = Clone::clone(&request);
            let limit = allot_model::limits::WIRE_BYTES;
            let mut client = $client::new(channel).max_decoding_message_size(limit);
            async move { client.$method(request).await }
        }
    }};
}

mod backup;
mod connection;
mod content;
mod events;
mod history;
mod images;
mod interactive;
mod jobs;
mod maintenance;
mod masters;
mod roles;
mod sandboxes;
mod secrets;
mod tokens;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Resources, RoleName};
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::{Channel, v1 as api};
use tonic::{Response, Status};

use self::connection::{Connection, Repeat};
pub use self::events::EventWatch;
pub use self::history::HistoryReader;
pub use self::interactive::{Control, Exec, ExecCommand, ExecEvent, Input};
pub use self::jobs::JobChange;
pub use self::secrets::SecretOwner;
use crate::{AgentWatch, Credentials, Error, dial};

/// Reads never wait for storage, so a master that takes this long is not working.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// For calls that wait for a commit, or for a task to write something.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Client = OperatorClient<Channel>;

/// The future of one gRPC call.
pub(crate) trait Answer<A>: Future<Output = Result<Response<A>, Status>> {}
impl<A, F: Future<Output = Result<Response<A>, Status>>> Answer<A> for F {}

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

/// Which tasks to list. The default is the live ones and those that ended lately.
/// [`Operator::history`] has the rest.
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

    /// Inside a task, connects to the task's cluster with the token that every task gets. That
    /// token allows only [`endpoints`](Self::endpoints).
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), allot_sdk::Error> {
    /// let cluster = allot_sdk::Operator::connect_as_task().await?;
    /// for database in cluster.endpoints("db").await? {
    ///     println!("{} {:?}", database.address, database.ports);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn connect_as_task() -> Result<Self, Error> {
        let why = "this process is not a task of a cluster: ALLOT_DISCOVERY_TOKEN is not set";
        let (masters, credentials) =
            allot_proto::discovery::from_env()?.ok_or(allot_model::Invalid::new(why))?;
        Self::connect_with(&masters.to_string(), credentials).await
    }

    /// The cluster's leader, capacity and counts.
    pub async fn status(&self) -> Result<api::ClusterStatus, Error> {
        self.read(rpc!(Client::get_status, api::GetStatusRequest {})).await
    }

    /// Every agent.
    pub async fn agents(&self) -> Result<Vec<api::AgentView>, Error> {
        let fetch = |page| self.read(rpc!(Client::list_agents, api::ListAgentsRequest { page }));
        all_pages(fetch, |it| (it.agents, it.next_page_token)).await
    }

    /// Every framework.
    pub async fn frameworks(&self) -> Result<Vec<api::FrameworkView>, Error> {
        let fetch =
            |page| self.read(rpc!(Client::list_frameworks, api::ListFrameworksRequest { page }));
        all_pages(fetch, |it| (it.frameworks, it.next_page_token)).await
    }

    /// Every outstanding offer.
    pub async fn offers(&self) -> Result<Vec<api::OfferView>, Error> {
        let fetch = |page| self.read(rpc!(Client::list_offers, api::ListOffersRequest { page }));
        all_pages(fetch, |it| (it.offers, it.next_page_token)).await
    }

    /// The tasks that match `query`, in the order of their ids.
    pub async fn tasks(&self, query: TaskQuery) -> Result<Vec<api::TaskView>, Error> {
        let TaskQuery { framework, live_only } = query;
        let request =
            |page| api::ListTasksRequest { page, framework: framework.clone(), live_only };
        let fetch = |page| self.read(rpc!(Client::list_tasks, request(page)));
        all_pages(fetch, |it| (it.tasks, it.next_page_token)).await
    }

    /// The task with this id, name or unique prefix.
    pub async fn task(&self, task: &str) -> Result<api::TaskView, Error> {
        self.read(rpc!(Client::get_task, api::GetTaskRequest { task: task.into() })).await
    }

    /// Explains why a framework's demand is not running. `framework` is an id, a name or a unique
    /// prefix.
    pub async fn explain(&self, framework: &str) -> Result<api::ExplainResponse, Error> {
        self.read(rpc!(Client::explain, api::ExplainRequest { framework: framework.into() })).await
    }

    /// Kills the task with this full id or name. Returns once the master has stored the request,
    /// which may be before the task has ended.
    pub async fn kill_task(&self, task: &str) -> Result<api::KillTaskResponse, Error> {
        self.wait(rpc!(Client::kill_task, api::KillTaskRequest { task: task.into() })).await
    }

    /// Removes the framework with this full id or name, and kills its tasks. It may fail with
    /// [`Error::CutOff`].
    pub async fn teardown_framework(
        &self,
        framework: &str,
    ) -> Result<api::TeardownFrameworkResponse, Error> {
        let request = api::TeardownFrameworkRequest { framework: framework.into() };
        self.once(rpc!(Client::teardown_framework, request)).await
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
        self.read(rpc!(Client::count_room, request)).await
    }

    /// A call that the master answers at once.
    async fn read<A, F: Answer<A>>(&self, send: impl Fn(Channel) -> F) -> Result<A, Error> {
        self.0.call(Repeat::Safe, READ_TIMEOUT, send).await
    }

    /// A call that waits for storage or for an agent, and is safe to repeat.
    async fn wait<A, F: Answer<A>>(&self, send: impl Fn(Channel) -> F) -> Result<A, Error> {
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
    }

    /// A change that is not safe to repeat.
    async fn once<A, F: Answer<A>>(&self, send: impl Fn(Channel) -> F) -> Result<A, Error> {
        self.0.call(Repeat::Never, WAIT_TIMEOUT, send).await
    }
}

/// Fetches every page of a listing. `split` returns a page's items and the next page's token.
async fn all_pages<A, T, F: Future<Output = Result<A, Error>>>(
    fetch: impl Fn(Option<api::Page>) -> F,
    split: impl Fn(A) -> (Vec<T>, String),
) -> Result<Vec<T>, Error> {
    let mut all = Vec::new();
    let mut token = String::new();
    loop {
        let (items, next) = split(fetch(Some(api::Page { size: 0, token })).await?);
        all.extend(items);
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}
