//! Conversions between Mesos messages and the model's values. Nothing here does I/O.

pub mod cluster;
pub mod resources;
pub mod status;
pub mod task;

use allot_model::Invalid;

/// The error for a Mesos feature that Allot does not have.
pub fn unsupported(what: &str) -> Invalid {
    Invalid::new(format!("Allot has no {what}"))
}
