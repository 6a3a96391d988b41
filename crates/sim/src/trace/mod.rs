//! Reads recorded workloads and lists of machines.

mod agents;
mod alibaba;
mod collect;
mod cook;
mod error;
mod format;
mod json;
pub mod limits;
mod number;
mod plain;
mod sacct;
mod swf;
mod table;
mod text;

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Attributes, FrameworkName, Quantities, Reservations, Resources, RoleName};

pub use agents::parse_agent_resources;
pub use error::TraceError;
pub use format::{Format, read_agents, read_trace};

/// Tasks that arrive together and are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Submission {
    /// What a report calls them: their name in the file, or else `line N`.
    pub name: String,
    /// From the trace's first submission.
    pub at: Duration,
    pub duration: Duration,
    /// At least one.
    pub count: u64,
    pub shape: Resources,
    pub priority: i32,
}

/// Who submits, and what. Each becomes one framework.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    pub name: FrameworkName,
    /// The tenant's name, unless the file gives a role.
    pub role: RoleName,
    /// In order of time.
    pub submissions: Vec<Submission>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// In order of name.
    pub tenants: Vec<Tenant>,
    /// What the reader assumed or left out, each with its count, for the report.
    pub notes: Vec<String>,
}

/// Agents that are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentGroup {
    /// A valid hostname. With several agents, each gets its number appended.
    pub name: String,
    pub count: u64,
    /// With what is reserved.
    pub resources: Resources,
    pub reservations: Reservations,
    pub attributes: Arc<Attributes>,
    pub overhead: Quantities,
    pub joins_at: Duration,
}
