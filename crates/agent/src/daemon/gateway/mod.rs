//! The extension point for another scheduler's API.
//!
//! A gateway implements [`Gateway`], through which the agent asks how to start and treat that API's
//! tasks. It then serves its own protocol to executors, and reaches the running agent through an
//! [`AgentHandle`]. Annotations and the data of updates are bytes that the agent only carries.

mod executors;
mod files;
mod handle;
mod tokens;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;

use allot_model::agent::AgentInfo;
use allot_model::{FrameworkName, GatewayTask, TaskId, TaskSpec};
use tokio::net::TcpListener;

pub use self::executors::{AgentState, Subscription};
pub use self::files::{FilePart, is_output};
pub(crate) use self::handle::Job;
pub use self::handle::{AgentHandle, HandleError};
use crate::Error;
pub use crate::formats::GatewayRecord;
use crate::tasks::TaskRecord;
pub use crate::tasks::{ExecutorEvent, ExecutorPolicy, GatewayUpdate, TaskTable, TaskView};

/// The agent's end of a gateway. Set it in [`Config::gateway`](crate::Config::gateway).
pub trait Gateway: Debug + Send + Sync {
    /// The address that the agent binds for the gateway, if it is to listen at all.
    fn listen_address(&self) -> Option<SocketAddr>;

    /// How the agent treats the gateway's executors.
    fn executor_policy(&self) -> ExecutorPolicy;

    /// The variables for one of the gateway's commands or executors. An error fails the launch.
    fn environment(&self, launch: &GatewayLaunch) -> Result<Environment, String>;

    /// Starts to serve the bound address in the background, until [`AgentHandle::stopped`].
    fn serve(&self, listener: TcpListener, agent: AgentHandle);
}

/// A command or an executor that is about to start.
#[allow(missing_docs)]
pub struct GatewayLaunch<'a> {
    pub agent: &'a AgentInfo,
    pub task: &'a TaskSpec,
    pub names: &'a GatewayTask,
    pub framework: &'a FrameworkName,
    /// The path of its sandbox.
    pub sandbox: &'a str,
    /// For an executor, the secret with which it can authenticate.
    pub executor_secret: Option<&'a str>,
}

/// Variables to add to a task's environment.
#[derive(Default)]
pub struct Environment {
    /// The task's own variables override these.
    pub defaults: BTreeMap<String, String>,
    /// These override the task's own variables.
    pub fixed: BTreeMap<String, String>,
}

/// Binds the gateway's address. For port 0, it first tries the port that running executors were
/// given, so that they can find a restarted agent.
pub(crate) fn listen(
    address: SocketAddr,
    tasks: &[(TaskId, TaskRecord)],
) -> Result<(TcpListener, SocketAddr), Error> {
    let executors = tasks.iter().filter(|(_, it)| it.executor.is_some() && !it.ended);
    let mut ports = executors.filter_map(|(_, it)| u16::try_from(it.gateway.as_ref()?.port).ok());
    let former = ports.next().filter(|_| address.port() == 0);
    let choices = former.map(|port| SocketAddr::new(address.ip(), port)).into_iter();
    let bind = || {
        let listener = std::net::TcpListener::bind(&*Vec::from_iter(choices.chain([address])))?;
        listener.set_nonblocking(true)?;
        let bound = listener.local_addr()?;
        Ok((TcpListener::from_std(listener)?, bound))
    };
    bind().map_err(|cause| Error::Listen { address, cause })
}
