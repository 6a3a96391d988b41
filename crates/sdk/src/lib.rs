//! Write schedulers and operator tools for an Allot cluster.
//!
//! A [`Framework`] runs tasks. This is a complete program:
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A scheduler that places tasks itself calls [`Framework::declare`] or asks for [open
//! offers](FrameworkBuilder::open_offers), and answers each [`Offer`]; see
//! `examples/work_queue.rs`. An [`Operator`] lists what is in the cluster, reads output, and sets
//! roles and reservations. An [`Executor`] is a framework's own long-lived process on an agent; see
//! `examples/spark.rs`.
//!
//! Items that are hidden from this documentation are for Allot's own crates, and may change in any
//! release.

#![warn(missing_docs)]

pub mod api;
mod array;
mod background;
#[doc(hidden)]
pub mod batch;
mod builder;
mod content;
mod dial;
mod error;
mod event;
mod executor;
mod executors;
mod framework;
mod link;
mod note_log;
mod offer;
mod operator;
mod output;
mod requirements;
mod resuming_stream;
mod shared;
#[doc(hidden)]
pub mod state;
mod task;
mod watch;

pub use allot_model::scheduler::NoteSwap;
pub use allot_model::{
    AgentId, Attributes, Command, Constraint, ContentId, Demand, DemandKey, DeviceName,
    Enforcement, ErrorCode, Features, File, FrameworkId, FrameworkName, Grant, HealthCheck,
    Hostname, Image, Invalid, Limit, Mount, MountSource, NoteKey, OfferId, Outcome, Ports,
    Principal, Probe, Quantities, Reason, Refusal, RefusalKind, ResourceName, Resources,
    RevocationId, RevocationMode, RoleName, RoleSettings, RoleUpdate, Rule, SecretName, SecretRef,
    Source, Stdin, TaskId, TaskState, TaskStatus, Time, TokenKind, Weight, WindowSize,
};
pub use allot_model::{VolumeName, VolumeUse};
// For the job scheduler.
#[doc(hidden)]
pub use allot_model::scheduler::WAIT_FOR_AGENT_LABEL;
#[doc(hidden)]
pub use allot_model::{Indices, Setting, TaskKind, TaskSpec, TaskTemplate, suggestion};
#[doc(hidden)]
pub use allot_model::{Volume, units::format_size};
pub use allot_proto::{Credentials, LocalUsers, Token};
#[doc(hidden)]
pub use array::ArrayId;
pub use builder::FrameworkBuilder;
pub use content::Content;
pub use error::Error;
pub use event::Event;
pub use executor::{Executor, ExecutorEvent, ExecutorTask};
pub use framework::Framework;
#[doc(hidden)]
pub use note_log::NoteLog;
pub use offer::{DrainWindow, Offer};
pub use operator::{
    Control, EventWatch, Exec, ExecCommand, ExecEvent, HistoryReader, Input, JobChange, Operator,
    SecretOwner, TaskQuery,
};
pub use output::{Output, OutputReader, Stream};
pub use task::Task;
pub use watch::AgentWatch;

/// The limits on what a program can send. A later release may raise them.
pub mod limits {
    pub use allot_model::limits::{
        ALL_NOTES_BYTES, CONSTRAINTS, CONTENT_BYTES, DEMAND_COUNT, EXECUTOR_MESSAGE_BYTES, FILES,
        GRACE, MESSAGE_BYTES, NAME_BYTES, NOTE_BYTES, NOTES, PAYLOAD_BYTES, ROLES_PER_FRAMEWORK,
        SECRET_BYTES, TASK_BYTES, TASKS_PER_CALL, TIMEOUT, VOLUMES_PER_OWNER,
    };
}
