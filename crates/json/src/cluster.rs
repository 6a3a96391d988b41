//! The cluster as a whole: its status, its masters and its events.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Amounts, Capacity, Timestamp, enum_word, non_empty};

/// The answer of `allot status`.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub leader: String,
    pub cluster_id: String,
    pub epoch: u64,
    pub version: String,
    pub capacity: Capacity,
    pub revocation: String,
    pub revocations: u64,
    pub overhead_policy: String,
    pub measured_overhead: Amounts,
    pub agents: u64,
    pub connected_agents: u64,
    pub set_aside_agents: u64,
    pub losses_on_hold: u64,
    pub frameworks: u64,
    pub connected_frameworks: u64,
    pub live_tasks: u64,
    pub waiting_tasks: u64,
    pub offers: u64,
    pub changes: u64,
    pub uncommitted_changes: u64,
}

impl From<api::ClusterStatus> for Status {
    fn from(status: api::ClusterStatus) -> Self {
        Self {
            overhead_policy: enum_word(status.overhead_policy().as_str_name(), "OVERHEAD_POLICY_"),
            revocation: enum_word(status.revocation().as_str_name(), "REVOCATION_MODE_")
                .replace('_', "-"),
            revocations: status.revocations,
            measured_overhead: status.measured_overhead.into(),
            set_aside_agents: status.set_aside_agents,
            losses_on_hold: status.losses_on_hold,
            leader: status.leader,
            cluster_id: status.cluster_id,
            epoch: status.epoch,
            version: status.version,
            capacity: status.capacity.into(),
            agents: status.agents,
            connected_agents: status.connected_agents,
            frameworks: status.frameworks,
            connected_frameworks: status.connected_frameworks,
            live_tasks: status.live_tasks,
            waiting_tasks: status.waiting_tasks,
            offers: status.offers,
            changes: status.changes,
            uncommitted_changes: status.uncommitted_changes,
        }
    }
}

/// One row of `allot masters`.
#[derive(Clone, Debug, Serialize)]
pub struct Master {
    pub address: String,
    pub state: String,
    pub lag: Option<u64>,
    pub version: Option<String>,
    pub problem: Option<String>,
}

impl From<api::MasterView> for Master {
    fn from(view: api::MasterView) -> Self {
        Self {
            state: enum_word(view.state().as_str_name(), "MASTER_STATE_"),
            address: view.address,
            lag: view.lag,
            version: non_empty(view.version),
            problem: non_empty(view.problem),
        }
    }
}

/// One entry of `allot events`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Event {
    pub id: Option<String>,
    pub time: Option<Timestamp>,
    pub kind: String,
    pub what: Option<String>,
    pub hostname: Option<String>,
    pub framework: Option<String>,
    pub task_id: Option<String>,
    pub reason: Option<String>,
    pub claimant: Option<String>,
    pub principal: Option<String>,
    pub job: Option<String>,
    pub message: String,
}

impl From<api::ClusterEvent> for Event {
    fn from(event: api::ClusterEvent) -> Self {
        Self {
            reason: (event.reason != 0).then(|| enum_word(event.reason().as_str_name(), "REASON_")),
            id: non_empty(event.id),
            time: Some(Timestamp::from_micros(event.time_unix_micros)),
            kind: event.kind,
            what: non_empty(event.what),
            hostname: non_empty(event.hostname),
            framework: non_empty(event.framework_name),
            task_id: non_empty(event.task_id),
            claimant: non_empty(event.claimant),
            principal: non_empty(event.principal),
            job: non_empty(event.job),
            message: event.message,
        }
    }
}

impl Event {
    /// Marks a place in the listing where events may have been lost.
    pub fn missed() -> Self {
        let message = "events may be missing here: the master no longer has them";
        Self { kind: "missed".into(), message: message.into(), ..Self::default() }
    }
}
