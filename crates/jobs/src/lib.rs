//! The job scheduler: services, batch arrays and cron jobs. It is a framework on the SDK.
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

mod directory;
mod discovery;
mod driver;
mod handle;
mod images;
mod owners;
mod placements;
mod read_limits;
mod schedule;
mod scheduler;
mod service;
mod spec;
mod volumes;

pub use allot_model::records::JOB_LABEL;
pub use discovery::host_and_port;
pub use handle::Jobs;
pub use owners::Cluster;
pub use placements::PlacementLookup;
pub use scheduler::archive_entries;
pub use service::Submitter;
pub use spec::check;

/// The gRPC service's paths begin with this.
pub const API_PATH: &str = "/allot.v1.Jobs/";
/// The paths of discovery over HTTP begin with this.
pub const DISCOVERY_PATH: &str = "/discovery/";
