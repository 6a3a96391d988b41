//! The events that a framework receives.

use std::time::Instant;

use allot_model::{AgentId, DemandKey, OfferId, Outcome, Reason, RevocationId, TaskId, TaskStatus};

use crate::{Offer, Task};

/// An event for a framework. Ignore the kinds that you do not need.
///
/// A task's `id` is the one that [`submit`](crate::Framework::submit) or [`launch`](Offer::launch)
/// returned. Its id in the cluster is `status.task`, which is different once the SDK has run the
/// task again. Pass that one to an [`Operator`](crate::Operator).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A task entered a state that is not final.
    #[non_exhaustive]
    TaskUpdated {
        /// The task.
        id: TaskId,
        /// Its new state, and the reason for it.
        status: TaskStatus,
    },
    /// A task's [health check](Task::health) gave its first result, or a different result from
    /// before.
    #[non_exhaustive]
    HealthChanged {
        /// The task.
        id: TaskId,
        /// Whether the task is now healthy.
        healthy: bool,
        /// The task's status. If the check failed, its message says why.
        status: TaskStatus,
    },
    /// A task has ended. This is its last event, and it is delivered once.
    #[non_exhaustive]
    TaskEnded {
        /// The task.
        id: TaskId,
        /// How it ended.
        outcome: Outcome,
        /// The final status, with the exit code and the reason.
        status: TaskStatus,
        /// The agents to pass to [`Task::avoid`] if you run the task again. The list starts with
        /// the agent that it ran on, unless it was killed or revoked, followed by those that it
        /// already avoided.
        avoid: Vec<AgentId>,
    },
    /// Resources for a [declared](crate::Framework::declare) demand, or an
    /// [open offer](crate::FrameworkBuilder::open_offers).
    Offer(Offer),
    /// An offer that the program holds has become larger.
    #[non_exhaustive]
    OfferGrew {
        /// The offer.
        id: OfferId,
    },
    /// The master has taken back an offer that the program holds. A launch on it is dropped, but it
    /// also tells the master to hold this framework's offers for longer.
    #[non_exhaustive]
    OfferRescinded {
        /// The offer.
        id: OfferId,
        /// The reason, as text.
        message: String,
    },
    /// A task passed to [`Offer::launch`] did not start, and the SDK no longer tracks it. If it
    /// belonged to a demand, that demand's count has risen by one again, so another offer will
    /// come.
    #[non_exhaustive]
    LaunchDropped {
        /// The id that the launch returned.
        id: TaskId,
        /// The task, with that id set. It can be launched again.
        task: Task,
        /// The reason, as text.
        message: String,
    },
    /// The master refused a declared demand, and the SDK has withdrawn it.
    #[non_exhaustive]
    DemandRefused {
        /// The demand.
        key: DemandKey,
        /// The reason, as text.
        message: String,
    },
    /// The answer to [`reconcile`](crate::Framework::reconcile), for one task.
    #[non_exhaustive]
    Reconciled {
        /// The task.
        id: TaskId,
        /// Its status, or `None` if the master has no such task.
        status: Option<TaskStatus>,
    },
    /// A message from [`Executor::send_message`](crate::Executor::send_message). While 4,096
    /// messages are waiting for the program, further ones are dropped.
    #[non_exhaustive]
    Message {
        /// The executor's task id.
        executor: TaskId,
        /// What it sent.
        data: Vec<u8>,
    },
    /// Tasks on one agent are about to be revoked (preempted). Submitted tasks are then [queued
    /// again](Task::requeue). The program can offer [other tasks](crate::Framework::substitute)
    /// instead.
    #[non_exhaustive]
    Revocation {
        /// Identifies the revocation. A later event with the same id replaces this one.
        id: RevocationId,
        /// The tasks.
        tasks: Vec<TaskId>,
        /// When they get SIGTERM.
        deadline: Instant,
        /// False for a drain without a deadline. Such a drain only asks the program to move or
        /// finish the tasks, and `deadline` is far in the future.
        has_deadline: bool,
        /// In a revocation for a fair share: the framework's other tasks on that agent that the
        /// master will not revoke, because they would lose too much work.
        protected: Vec<TaskId>,
        /// The reason, as a code.
        reason: Option<Reason>,
        /// Who gets the resources and why, as text.
        message: String,
        /// Set if this answers a [`substitute`](crate::Framework::substitute) that was refused, and
        /// says why.
        refusal: Option<String>,
    },
    /// An earlier [`Revocation`](Self::Revocation) is cancelled, and its tasks keep running.
    #[non_exhaustive]
    RevocationCalledOff {
        /// The revocation.
        id: RevocationId,
    },
    /// The connection to the master broke, and the SDK is reconnecting. Tasks keep running, and the
    /// framework's methods still work.
    #[non_exhaustive]
    Disconnected {
        /// The reason, as text.
        message: String,
    },
    /// The connection is back.
    #[non_exhaustive]
    Reconnected {},
}
