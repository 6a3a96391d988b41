//! The job scheduler: services, batch arrays, pipelines and cron jobs. It is a framework on the SDK.
//!
//! ```text
//! service (gRPC), discovery (HTTP) ──▶ owners ──▶ directory: each job's name, owner and readiness
//!                                        │
//!            for each owner, a thread: driver ◀──▶ its framework, and its notes
//!                                        │
//!                                   scheduler: every decision, with no I/O
//! ```
//!
//! An owner is the principal that submitted a job. Owners share only the directory, so one whose
//! scheduler fails, waits or is busy does not delay the others.

#![warn(missing_docs)]

mod advice;
mod definition;
mod directory;
mod discovery;
mod driver;
mod figures;
mod handle;
mod images;
mod obstacles;
mod owners;
mod placements;
mod read_limits;
mod schedule;
mod scheduler;
mod service;
mod spec;
mod volumes;

pub use advice::{is_in_trouble, next_commands};
pub use allot_model::records::JOB_LABEL;
pub use discovery::host_and_port;
pub use figures::{JobFigures, RunFigures};
pub use handle::Jobs;
pub use owners::Cluster;
pub use placements::PlacementLookup;
pub use scheduler::{archive_entries, describe_end, index_ranges, parts};
pub use service::Submitter;
pub use spec::{STEPS, Trigger, check, default_hook_task, templates_of};

/// The label that names a task's step. A notification's task has `on_failure` or `on_success` there.
pub const STEP_LABEL: &str = "step";
/// The tasks of a run or a job with `indices` have this label.
pub const PARTIAL_RUN_LABEL: &str = "partial_run";

/// The text that names this job for any caller: `OWNER/NAME`, or `NAME` if it has no owner.
pub fn qualified_name(job: &allot_sdk::api::JobView) -> String {
    directory::JobId::new(&job.owner.parse().ok(), &job.name).to_string()
}

/// The gRPC service's paths begin with this.
pub const API_PATH: &str = "/allot.v1.Jobs/";
/// The paths of discovery over HTTP begin with this.
pub const DISCOVERY_PATH: &str = "/discovery/";
