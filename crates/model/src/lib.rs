//! The types that all of Allot shares: ids, resources, tasks, and the messages that carry them.
//!
//! Values are checked when they are made, so code that holds one need not check it again.
//! Nothing here touches a clock, socket or disk.

#![warn(missing_docs)]

mod access;
pub mod agent;
mod attributes;
mod command;
mod constraint;
#[doc(hidden)]
pub mod content;
mod demand;
#[doc(hidden)]
pub mod display;
mod enforcement;
mod error_code;
mod features;
mod file;
mod gateway;
mod health;
mod ids;
mod image;
mod image_report;
mod image_source;
mod indices;
mod invalid;
pub mod limits;
mod mount;
#[doc(hidden)]
pub mod output_path;
mod overhead;
mod ports;
mod quantities;
pub mod records;
mod refusal;
mod reservations;
mod resource_name;
mod resource_text;
mod resources;
mod revocation;
mod role;
mod role_settings;
pub mod scheduler;
mod secret;
mod secret_value;
mod status;
mod stdin;
mod suggestion;
mod task;
mod task_state;
mod template;
mod text;
mod time;
pub mod units;
mod volume;
mod words;

pub use access::{EndedSessions, Grant, JoinedAgent, TokenKind, TokenRecord};
pub use attributes::Attributes;
pub use command::Command;
pub use constraint::{Constraint, Rule};
pub use content::ContentId;
pub use demand::Demand;
pub use enforcement::Enforcement;
pub use error_code::ErrorCode;
pub use features::Features;
pub use file::{File, Source};
pub use gateway::{GatewayFramework, GatewayTask, TaskPolicy};
pub use health::{HealthCheck, Probe};
pub use ids::{
    AgentId, ClusterId, DemandKey, DeviceName, Epoch, FrameworkId, FrameworkName, Hostname,
    InstanceId, NoteKey, OfferId, Principal, RevocationId, SecretName, TaskId, TokenId,
};
pub use image::Image;
pub use image_report::{ImageKey, ImageReport, Pull};
pub use image_source::{ArchiveFormat, DOCKER_HUB, ImageSource, check_digest, registry_name};
pub use indices::Indices;
pub use invalid::Invalid;
pub use mount::{Mount, MountSource};
pub use overhead::{OverheadPolicy, check_overhead, parse_overhead};
pub use ports::Ports;
pub use quantities::Quantities;
pub use refusal::{Refusal, RefusalKind};
pub use reservations::{Reservations, check_reservations, split_reservations};
pub use resource_name::ResourceName;
pub use resources::Resources;
pub use revocation::{DrainWindow, Maintenance, MaintenanceKind, RevocationMode, RevocationNotice};
pub use role::RoleName;
pub use role_settings::{Limit, RoleSettings, RoleUpdate, Weight};
pub use secret::SecretRef;
pub use secret_value::{
    AssignedSecrets, DiscoveryAccess, SecretRecord, SecretValue, unknown_secret,
};
pub use status::{Reason, TaskStatus};
pub use stdin::{Stdin, WindowSize};
pub use suggestion::suggestion;
pub use task::{TaskKind, TaskSpec};
pub use task_state::{Outcome, Step, TaskEvent, TaskState, transition};
pub use template::{Setting, TaskTemplate};
pub use time::Time;
pub use volume::{
    HeldVolume, Volume, VolumeId, VolumeName, VolumePlacement, VolumeReport, VolumeUse,
};
