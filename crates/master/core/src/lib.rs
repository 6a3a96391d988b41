//! The Allot master's decisions, as a pure state machine.
//!
//! [`Core::handle`] takes the time and an [`Input`], and adds to [`Effects`]. The core has no
//! clock, socket, disk or random source, and iterates in a fixed order, so equal inputs give equal
//! effects. The code around it (the *shell*) stores the changes, reports them as
//! [`Input::Committed`], and delivers the messages.
//!
//! Each module uses only those listed above it:
//!
//! | Module | Job |
//! |---|---|
//! | `state` | Everything that the master knows. It keeps its sums right, and records what changed. |
//! | `fit` | Whether a task fits on an agent, within reservations and quotas |
//! | `share` | The rank of a role or framework under dominant resource fairness |
//! | `avoidance` | Which agents a demand avoids, because its tasks have failed there |
//! | `allocator` | Who is offered what. Start here to see how the next task is chosen. |
//! | `revocation` | Which tasks are killed for a demand that has waited. It does not use `allocator`. |
//! | `reads` | Listings and explanations |
//! | `handlers` | Checks and carries out the calls of frameworks, agents and operators |
//! | `core` | [`Core`], which passes each input to one of the above |

mod allocator;
mod avoidance;
mod core;
pub mod extension;
pub mod figures;
mod fit;
mod handlers;
mod io;
mod reads;
mod revocation;
mod settings;
mod share;
mod small_map;
mod state;
mod table;
pub mod views;

pub use self::core::Core;
pub use self::io::{
    AgentsShutOut, Command, Done, Effects, Happening, Input, MaintenanceAction, Message, Placement,
    PrincipalShutOut, RequestId, SessionId, VolumeAction, VolumeCommand,
};
pub use self::reads::{Cluster, ContentUsers};
pub use self::settings::{PlacementPolicy, Protections, Settings, Simulation};
pub use self::state::{RecoveryError, Violation, restoration};
