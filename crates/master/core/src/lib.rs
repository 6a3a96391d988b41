//! The Allot master's decisions, as a pure state machine.
//!
//! [`Core::handle`] takes the time and an [`Input`], and adds to [`Effects`]. The core has no
//! clock, socket, disk or random source, and iterates in a fixed order, so equal inputs give equal
//! effects. Its shell stores the changes, reports them [`Input::Committed`], and delivers the
//! messages.

mod access;
mod accounting;
mod accounts;
mod agents;
mod allocator;
mod commands;
mod commit_gate;
mod core;
mod demands;
mod event_log;
pub mod extension;
pub mod figures;
mod frameworks;
mod invariants;
mod io;
mod offers;
mod pause;
mod reads;
mod recovery;
mod restore;
mod revocation;
mod roles;
mod settings;
mod shut_out;
mod small_map;
mod table;
mod tasks;
mod tenants;
mod timers;
pub mod views;
mod wall_clock;

pub use self::core::Core;
pub use invariants::Violation;
pub use io::{
    Command, Done, Effects, Input, MaintenanceAction, Message, Placement, RequestId, SessionId,
};
pub use recovery::RecoveryError;
pub use restore::restoration;
pub use settings::{PlacementPolicy, Protections, Settings};
pub use shut_out::{AgentsShutOut, PrincipalShutOut};
