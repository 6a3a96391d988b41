//! The JSON that Allot prints with `--json`, as types that are built from the gRPC API's messages.
//!
//! Field names and values are a public interface: a release may add to them, and never renames or
//! removes one. The manual's page on JSON output describes each field, and `tests/format.rs` pins
//! them. This crate does no I/O and knows nothing of the command line, so an HTTP route on the
//! master can serve the same types.

mod agent;
mod amounts;
mod cluster;
mod error;
mod explain;
mod framework;
mod history;
pub mod job;
mod queue;
mod role;
mod secret;
mod task;
mod timestamp;
mod token;
mod typed_time;
mod volume;

pub use agent::{Agent, AgentChanges, Maintenance};
pub use amounts::{Amounts, Capacity, Named};
pub use cluster::{Event, Master, Status};
pub use error::{Error, Failure};
pub use explain::{Cause, Demand, Earmark, Explanation, Room};
pub use framework::{Framework, Offer};
pub use history::{HistorySummary, UsageRow};
pub use queue::QueueEntry;
pub use role::{Reservation, Reserved, Role, RoleSettings};
pub use secret::Secret;
pub use task::{Task, TopRow, Usage, has_ended};
pub use timestamp::Timestamp;
pub use token::{AgentCredential, Grant, Token};
pub use typed_time::parse_time;
pub use volume::Volume;

/// `TASK_STATE_RUNNING` becomes `running`. A value newer than this program is `unknown`.
fn enum_word(name: &str, prefix: &str) -> String {
    match name.trim_start_matches(prefix) {
        "UNSPECIFIED" => "unknown".into(),
        word => word.to_ascii_lowercase(),
    }
}

/// The API uses an empty string where JSON has `null`.
pub fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|it| !it.is_empty())
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}
