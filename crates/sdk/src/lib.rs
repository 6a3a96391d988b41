//! Write schedulers and operator tools for an Allot cluster.
//!
//! A [`Framework`] runs tasks. This is a whole program:
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A scheduler that places tasks itself calls [`Framework::declare`], or takes
//! [open offers](FrameworkBuilder::open_offers), and answers each [`Offer`]; see
//! `examples/work_queue.rs`. An [`Operator`] lists what is in the cluster, reads output, and
//! sets roles and reservations. An [`Executor`] is a framework's own long-lived process on an
//! agent; see `examples/spark.rs`.

#![warn(missing_docs)]

mod builder;
mod dial;
mod error;
mod event;
mod executor;
mod executors;
mod framework;
mod link;
mod needs;
mod offer;
mod operator;
mod output;
mod shared;
mod state;
mod task;
mod watch;

pub use allot_model::scheduler::NoteSwap;
pub use allot_model::{
    AgentId, Attributes, Command, Constraint, Demand, DemandKey, Enforcement, File, FrameworkId,
    FrameworkName, Grant, HealthCheck, Hostname, Indices, Invalid, Limit, NoteKey, OfferId,
    Outcome, Principal, Probe, Quantities, Reason, Refusal, RefusalKind, ResourceName, Resources,
    RevocationId, RoleName, RoleSettings, RoleUpdate, Rule, Source, TaskId, TaskSpec, TaskState,
    TaskStatus, Time, TokenKind, Weight, limits, units,
};
/// The messages of the gRPC API, in which [`Operator`] answers.
pub use allot_proto::v1 as api;
pub use allot_proto::{Credentials, Token};
pub use builder::FrameworkBuilder;
pub use error::Error;
pub use event::Event;
pub use executor::{Executor, ExecutorEvent, ExecutorTask};
pub use framework::Framework;
pub use offer::Offer;
pub use operator::{EventWatch, Operator, TaskQuery};
pub use output::{Output, OutputReader, Stream};
pub use task::Task;
pub use watch::AgentWatch;
