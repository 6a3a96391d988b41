//! The Allot master's decisions, as a pure state machine.
//!
//! [`Core::handle`] takes the time and an [`Input`], and adds to [`Effects`]. The core has no
//! clock, socket, disk or random source, and iterates in a fixed order, so equal inputs give equal
//! effects. Its shell stores the changes, reports them [`Input::Committed`], and delivers the
//! messages.

mod access;
mod accounts;
mod agents;
mod allocator;
mod books;
mod commands;
pub mod figures;
mod frameworks;
pub mod gateway;
mod invariants;
mod io;
mod journal;
mod machine;
mod offers;
mod outbox;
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
mod wants;

pub use invariants::Violation;
pub use io::{
    Command, Done, Effects, Input, MaintenanceAction, Message, Placement, RequestId, SessionId,
};
pub use machine::Core;
pub use recovery::RecoveryError;
pub use restore::restoration;
pub use settings::{PlacementPolicy, Protections, Settings};
pub use shut_out::{AgentsShutOut, PrincipalShutOut};
