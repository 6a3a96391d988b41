//! The Allot master's decisions, as a pure state machine.
//!
//! [`Core::handle`] takes the time and an [`Input`], and adds to [`Effects`]. The core has no
//! clock, socket, disk or random source, and iterates in a fixed order, so equal inputs give equal
//! effects. Its shell stores the changes, reports them [`Input::Committed`], and delivers the
//! messages.

mod io;
mod settings;
pub mod views;

pub use io::{Command, Done, Effects, Input, Message, RequestId, SessionId};
pub use settings::Settings;
