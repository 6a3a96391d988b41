//! What readers are shown: copies, bounded in size, that owe nothing to the core afterwards.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::AgentInfo;
use allot_model::records::TaskRecord;
use allot_model::scheduler::{FrameworkInfo, Offer};
use allot_model::{
    ClusterId, Demand, Epoch, FrameworkId, FrameworkName, Quantities, TaskStatus, Time,
};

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

/// `total = used + overhead + offered + earmarked + free`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total: Quantities,
    pub used: Quantities,
    pub overhead: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub free: Quantities,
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
    pub state: FrameworkState,
    pub used: Quantities,
    pub offered: Quantities,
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

#[derive(Clone, Debug)]
pub struct Explanations {
    pub framework: FrameworkId,
    pub framework_name: FrameworkName,
    pub demands: Vec<Explanation>,
    pub omitted: u64,
}

/// Why one demand is not running.
#[derive(Clone, Debug)]
pub struct Explanation {
    pub demand: Demand,
    pub offered: u64,
    pub waited: Duration,
    pub suitable_agents: u64,
    pub summary: String,
}
