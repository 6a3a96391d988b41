//! What a framework is told.

use std::time::Instant;

use allot_model::{AgentId, DemandKey, OfferId, Outcome, Reason, RevocationId, TaskId, TaskStatus};

use crate::{Offer, Task};

/// News for a framework. Ignore the kinds that you have no use for.
///
/// A task's `id` is the one that [`submit`](crate::Framework::submit) or
/// [`launch`](Offer::launch) returned. The cluster knows the task as `status.task`, which differs
/// once the SDK has run it again; use that one with an [`Operator`](crate::Operator).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A task entered a state that is not final.
    #[non_exhaustive]
    TaskUpdated {
        /// The task.
        id: TaskId,
        /// Its state, and why.
        status: TaskStatus,
    },
    /// A task's [health check](Task::health) gave its first verdict, or a different one.
    #[non_exhaustive]
    HealthChanged {
        /// The task.
        id: TaskId,
        /// The verdict.
        healthy: bool,
        /// Its message says why a check failed.
        status: TaskStatus,
    },
    /// A task is over. This is its last event, and comes once.
    #[non_exhaustive]
    TaskEnded {
        /// The task.
        id: TaskId,
        /// How it ended.
        outcome: Outcome,
        /// The exit code, the reason and the like.
        status: TaskStatus,
        /// For [`Task::avoid`], should it be run again: its agent, unless it was killed or revoked
        /// there, and then those that it avoided itself.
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
    /// An offer that the program holds is gone. Launches on it are dropped, and show the master
    /// that this framework needs a longer hold.
    #[non_exhaustive]
    OfferRescinded {
        /// The offer.
        id: OfferId,
        /// Why, for people.
        message: String,
    },
    /// A task given to [`Offer::launch`] did not start, and the SDK has forgotten it. Its demand,
    /// if any, has risen by one again, so another offer will come.
    #[non_exhaustive]
    LaunchDropped {
        /// The id that the launch returned.
        id: TaskId,
        /// The task, which keeps that id. It may be launched again.
        task: Task,
        /// Why, for people.
        message: String,
    },
    /// The master did not record a declared demand, and the SDK has withdrawn it.
    #[non_exhaustive]
    DemandRefused {
        /// The demand.
        key: DemandKey,
        /// Why, for people.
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
    /// From [`Executor::send_message`](crate::Executor::send_message). While 4,096 wait for the
    /// program, later ones are dropped.
    #[non_exhaustive]
    Message {
        /// The executor's task.
        executor: TaskId,
        /// What it sent.
        data: Vec<u8>,
    },
    /// Tasks on one agent are about to be revoked. Submitted ones are then
    /// [queued again](Task::requeue).
    #[non_exhaustive]
    Revocation {
        /// A later notice with the same id replaces this one.
        id: RevocationId,
        /// The tasks.
        tasks: Vec<TaskId>,
        /// When they get SIGTERM.
        deadline: Instant,
        /// False for a drain that waits: it asks the program to move or finish the tasks, and
        /// `deadline` never comes.
        has_deadline: bool,
        /// For a fair share: the framework's other tasks on that agent that the master spares
        /// because they would lose too much work.
        protected: Vec<TaskId>,
        /// Why, for programs.
        reason: Option<Reason>,
        /// For whom and why, for people.
        message: String,
        /// Why other tasks were not taken in their place, if this answers such an offer.
        refusal: Option<String>,
    },
    /// The tasks of an earlier [`Revocation`](Self::Revocation) run on.
    #[non_exhaustive]
    RevocationCalledOff {
        /// The revocation.
        id: RevocationId,
    },
    /// The connection broke. Tasks run on, every call still works, and the SDK is dialling.
    #[non_exhaustive]
    Disconnected {
        /// Why, for people.
        message: String,
    },
    /// The connection is back.
    #[non_exhaustive]
    Reconnected {},
}
