//! Services, batch arrays and cron on Allot, written against the SDK alone.
//!
//! ```text
//! service (gRPC), discovery (HTTP) ──▶ driver ◀──▶ one framework for each owner, and its notes
//!                                        │
//!                                     machine: every decision, with no I/O
//! ```

#![warn(missing_docs)]

mod discovery;
mod driver;
mod machine;
mod places;
mod room;
mod schedule;
mod service;
mod spec;

pub use discovery::host_and_port;
pub use driver::Cluster;
pub use service::{Jobs, Submitter};
pub use spec::check;

/// The gRPC service's paths begin with this.
pub const API_PATH: &str = "/allot.v1.Jobs/";
/// The paths of discovery over HTTP begin with this.
pub const DISCOVERY_PATH: &str = "/discovery/";
/// The label that names a task's job.
pub const JOB_LABEL: &str = "job";
