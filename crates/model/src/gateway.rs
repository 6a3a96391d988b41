//! What a gateway attaches to the frameworks and tasks that it submits.
//!
//! A gateway translates another scheduler's API, such as that of Mesos, into Allot's calls. It keeps
//! its own data in opaque annotations. Where that API behaves differently from Allot's, the gateway
//! says so with options, so that neither the master nor the agent needs to know which API it is.

use std::sync::Arc;

/// The gateway's part of a framework's description.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GatewayFramework {
    /// Opaque to the master, which only stores it.
    pub annotation: Arc<[u8]>,
    /// Offers leave no space for executor overhead. See [`TaskPolicy::overcommits_overhead`].
    pub overcommits_overhead: bool,
}

/// The gateway's part of a task's description.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GatewayTask {
    /// The task's id in the other API, unique only among its framework's live tasks. Empty for an
    /// executor.
    pub task_id: String,
    /// The id of the task's executor in the other API.
    pub executor_id: String,
    /// Tasks with the same group are handed to their executor together. Empty outside a group.
    pub group: String,
    /// Carried from the gateway on the master to the gateway on the agent, and opaque to both
    /// daemons. It counts toward the task's payload limit.
    pub annotation: Arc<[u8]>,
    /// Where the task is treated differently from a native one.
    pub policy: TaskPolicy,
}

/// Options that change how a task is admitted and accounted. A native task has none of them set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskPolicy {
    /// Executor overhead is not taken from the offer or from the agent's free resources. It still
    /// widens the task's limits, and listings show it as overcommitted.
    pub overcommits_overhead: bool,
    /// An agent that cannot switch users runs the task as its own user, instead of refusing it.
    pub user_is_preference: bool,
    /// An executor may ask for no resources, and live on those of its tasks.
    pub allows_empty_executor: bool,
}
