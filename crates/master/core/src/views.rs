//! What readers are shown: copies of a bounded size, which do not borrow from the core.

mod remedy;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{AgentInfo, Condition};
use allot_model::records::TaskRecord;
use allot_model::scheduler::{FrameworkInfo, Offer};
use allot_model::{
    AgentId, ClusterId, Constraint, Demand, Enforcement, Epoch, FrameworkId, FrameworkName,
    Hostname, Maintenance, OverheadPolicy, Principal, Quantities, Reason, ResourceName, Resources,
    RevocationMode, RoleName, RoleSettings, TaskId, TaskState, TaskStatus, Time,
};

pub use self::remedy::{NewAgent, Remedy, Step};

/// The most items in one page.
pub const PAGE_SIZE: usize = 500;

/// Which part of a listing is wanted.
#[derive(Clone, Debug, Default)]
pub struct PageRequest {
    /// Zero, and anything above it, stand for [`PAGE_SIZE`].
    pub size: usize,
    /// The `next` of the page before; empty for the first.
    pub token: String,
}

#[derive(Clone, Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// `None` when the listing is complete.
    pub next: Option<String>,
}

/// `total = used + overhead + offered + earmarked + free + closed`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total: Quantities,
    pub used: Quantities,
    pub overhead: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub free: Quantities,
    /// Unused, on agents that take no tasks: cordoned, drained, set aside or disconnected.
    pub closed: Quantities,
    /// Overhead that gateways' tasks take on top of the agent's resources. It is outside the sum.
    pub overcommitted: Quantities,
}

#[derive(Clone, Debug)]
pub struct ClusterStatus {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub capacity: Capacity,
    pub agents: u64,
    pub connected_agents: u64,
    pub frameworks: u64,
    pub connected_frameworks: u64,
    pub live_tasks: u64,
    pub waiting_tasks: u64,
    pub offers: u64,
    pub changes: u64,
    pub uncommitted_changes: u64,
    pub overhead_policy: OverheadPolicy,
    pub measured_overhead: Quantities,
    pub set_aside_agents: u64,
    /// Agents that would have been declared lost, if most of the cluster were not silent.
    pub losses_on_hold: u64,
    pub revocation: RevocationMode,
    pub revocations: u64,
    /// How long before the signal a framework is told.
    pub revocation_notice: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentState {
    Connected,
    Disconnected,
    Unreachable,
}

#[derive(Clone, Debug)]
pub struct AgentView {
    pub info: Arc<AgentInfo>,
    pub state: AgentState,
    pub capacity: Capacity,
    pub live_tasks: u64,
    pub silent_for: Duration,
    pub reservations: Vec<ReservationView>,
    pub earmarked_for: Option<FrameworkName>,
    pub condition: Condition,
    pub maintenance: Option<Maintenance>,
}

#[derive(Clone, Debug)]
pub struct ReservationView {
    pub role: RoleName,
    pub agent: AgentId,
    pub hostname: Hostname,
    pub resources: Resources,
    pub dynamic: bool,
}

/// `volumes.proto` says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    Unplaced,
    Idle,
    InUse,
    Overfull,
    AgentAway,
    AgentGone,
    Missing,
    Removing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeView {
    pub volume: allot_model::Volume,
    pub state: VolumeState,
    pub used: Option<u64>,
    /// The first ten live tasks that mount it, writers first.
    pub tasks: Vec<TaskId>,
}

/// How far a watcher has read. The default is a watcher that knows nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchCursor {
    pub(crate) seen: u64,
    /// Removals before this are of agents that the watcher was never shown.
    pub(crate) began: Option<u64>,
}

/// Apply `reset`, then `removed`, then `agents`.
#[derive(Clone, Debug)]
pub struct AgentChanges {
    pub reset: bool,
    pub removed: Vec<AgentId>,
    pub agents: Vec<AgentView>,
    /// If false, ask again at once.
    pub caught_up: bool,
    pub cursor: WatchCursor,
}

/// Every sum includes the role's sub-roles, except `frameworks` and the reservations.
#[derive(Clone, Debug)]
pub struct RoleView {
    pub name: RoleName,
    pub settings: RoleSettings,
    pub used: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub share: f64,
    pub fair_share: f64,
    pub frameworks: u64,
    /// The first hundred.
    pub reservations: Vec<ReservationView>,
    pub reserved: Quantities,
    /// Not part of `used`, and part of `share`.
    pub overhead: Quantities,
    /// What its tasks and reservations count toward its quota.
    pub charged: Quantities,
    /// The unused part of its guarantee, of the resources that it waits for. It is empty once the
    /// role has its guarantee of any of those.
    pub owed: Quantities,
    /// Whether frameworks in this role itself hold or wait for anything.
    pub has_own_work: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameworkState {
    Connected,
    Disconnected,
    Removed,
}

#[derive(Clone, Debug)]
pub struct FrameworkView {
    pub id: FrameworkId,
    pub info: FrameworkInfo,
    pub principal: Option<Principal>,
    pub state: FrameworkState,
    pub used: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub open_roles: Vec<RoleName>,
    pub hold: Duration,
    /// Not part of `used`, and part of `share`.
    pub overhead: Quantities,
    /// The dominant share of `used`.
    pub share: f64,
    pub live_tasks: u64,
    pub waiting_tasks: u64,
    pub offers: u64,
}

#[derive(Clone, Debug)]
pub struct OfferView {
    pub offer: Offer,
    pub framework: FrameworkId,
    pub framework_name: FrameworkName,
    pub age: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct TaskFilter {
    /// A framework's id or name.
    pub framework: Option<String>,
    pub live_only: bool,
}

#[derive(Clone, Debug)]
pub struct TaskView {
    pub record: Arc<TaskRecord>,
    pub status: TaskStatus,
    pub started_at: Option<Time>,
}

impl TaskView {
    /// Whether it was revoked, and had work of its own that no checkpoint has saved.
    pub fn is_lost_work(&self) -> bool {
        self.status.state == TaskState::Ended(allot_model::Outcome::Revoked)
            && !self.record.spec.checkpoints
            && self.record.spec.kind != allot_model::TaskKind::Executor
    }
}

/// What a table of tasks shows.
#[derive(Clone, Debug)]
pub struct TaskBrief {
    pub record: Arc<TaskRecord>,
    /// A copy from the record, which makes sorting by it faster.
    pub launched_at: Time,
    pub state: TaskState,
    pub since: Time,
    pub reason: Option<Reason>,
    pub exit_code: Option<i32>,
    pub healthy: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct AgentDetails {
    pub view: AgentView,
    /// Whether what it has free counts in [`stranded`](crate::Cluster::stranded).
    pub is_stranded: bool,
    pub tasks: Vec<TaskBrief>,
}

#[derive(Clone, Debug)]
pub struct FrameworkDetails {
    pub view: FrameworkView,
    pub principal: Option<Principal>,
    /// The oldest fifty.
    pub offers: Vec<OfferView>,
    /// The first fifty.
    pub filters: Vec<FilterView>,
    pub has_more_filters: bool,
    /// On how many agents it is penalised, for an offer that it did not use.
    pub penalised_on: u64,
}

/// A framework is not offered this much or less on this agent.
#[derive(Clone, Debug)]
pub struct FilterView {
    pub agent: AgentId,
    pub hostname: Hostname,
    pub role: RoleName,
    pub refused: Resources,
    pub ends_in: Duration,
}

#[derive(Clone, Debug)]
pub struct WaitingDemand {
    pub framework: FrameworkId,
    pub framework_name: FrameworkName,
    pub role: RoleName,
    pub demand: Demand,
    /// How long ago the oldest of its tasks was declared.
    pub waited: Duration,
}

#[derive(Clone, Debug)]
pub struct Explanations {
    /// `None` if these are of all frameworks.
    pub framework: Option<(FrameworkId, FrameworkName)>,
    pub demands: Vec<Explanation>,
    pub omitted: u64,
}

/// Why one demand is not running. `operator.proto` says what each field holds.
#[derive(Clone, Debug)]
pub struct Explanation {
    pub framework: FrameworkId,
    pub framework_name: FrameworkName,
    pub principal: Option<Principal>,
    pub job: Option<String>,
    pub demand: Demand,
    pub offered: u64,
    pub waited: Duration,
    pub since_launch: Duration,
    pub suitable_agents: u64,
    pub blocked: bool,
    pub summary: String,
    pub brief: String,
    pub open: bool,
    pub causes: Vec<Cause>,
    pub place_in_line: u64,
    pub line_length: u64,
    pub framework_share: f64,
    pub role_share: f64,
    pub role_fair_share: f64,
    pub earmarks: Vec<EarmarkView>,
    pub revocation: String,
}

/// Ordered by how close the demand is to starting on the agent, the closest last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CauseKind {
    Disconnected,
    SetAside,
    Maintenance,
    Unsupported,
    Unenforced,
    User,
    Constraint,
    Volume,
    NoExecutor,
    TooSmall,
    Full,
    Busy,
    Overhead,
    Taken,
    Reserved,
    Earmarked,
    Offered,
    Filter,
    Avoided,
    Limit,
    Guarantee,
}

impl CauseKind {
    /// Whether the agent takes no tasks at all.
    pub fn is_closed(self) -> bool {
        matches!(self, Self::Disconnected | Self::SetAside | Self::Maintenance)
    }
}

/// One thing that stops a demand on some agents.
#[derive(Clone, Debug)]
pub struct Cause {
    pub kind: CauseKind,
    pub agents: u64,
    /// The resource to blame, and how much is missing on the nearest agent.
    pub shortfall: Option<(ResourceName, u64)>,
    pub detail: String,
    /// Any one of them will do.
    pub remedies: Vec<Remedy>,
}

impl Cause {
    /// The remedies in words.
    pub fn remedy(&self) -> String {
        Remedy::any_of(&self.remedies)
    }
}

#[derive(Clone, Debug)]
pub struct EarmarkView {
    pub hostname: Hostname,
    pub gathered: Resources,
    pub age: Duration,
}

/// The tasks that [`count_room`](crate::Cluster::count_room) is asked about.
#[derive(Clone, Debug, Default)]
pub struct RoomQuery {
    pub shape: Resources,
    /// Without a role, reservations and unused guarantees do not count as room.
    pub role: Option<RoleName>,
    pub constraints: Vec<Constraint>,
    pub requires: Enforcement,
    pub needs: allot_model::Features,
    pub user: Option<String>,
    /// Who would launch them. An agent that cannot contain tasks gives each user to one principal.
    pub principal: Option<Principal>,
    /// Running tasks that the new ones would replace. Their resources count as room.
    pub replaces: Option<TaskSelector>,
}

/// An image that an agent is pulling for some of a framework's tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PullView {
    pub hostname: allot_model::Hostname,
    pub progress: String,
    pub tasks: u64,
}

/// The live tasks of one framework that have all of these labels.
#[derive(Clone, Debug)]
pub struct TaskSelector {
    pub framework: FrameworkName,
    pub labels: BTreeMap<String, String>,
}

/// How many more tasks of one shape would fit.
#[derive(Clone, Debug)]
pub struct RoomCount {
    pub tasks: u64,
    pub tasks_without_overhead: u64,
    /// What stops the one after those.
    pub causes: Vec<Cause>,
    /// None can start until something is changed.
    pub blocked: bool,
}

#[derive(Clone, Debug)]
pub struct EventBatch {
    /// Whether some events before these were dropped before the reader saw them.
    pub missed: bool,
    pub events: Vec<ClusterEvent>,
    /// If false, ask again at once.
    pub caught_up: bool,
    /// Pass this to the next call.
    pub cursor: String,
}

/// `operator.proto` says what each field holds.
#[derive(Clone, Debug, Default)]
pub struct ClusterEvent {
    pub id: String,
    pub time: Time,
    pub subject: &'static str,
    pub what: String,
    pub hostname: Option<Hostname>,
    pub framework: Option<FrameworkName>,
    pub task: Option<TaskId>,
    pub reason: Option<Reason>,
    pub claimant: Option<FrameworkName>,
    pub principal: Option<Principal>,
    pub message: String,
}
