//! Between the API's messages and the model's values. Nothing here does I/O.

pub mod cluster;
pub mod resources;
pub mod status;
pub mod task;

use allot_model::Invalid;

/// Refuses something that Mesos has.
pub fn unsupported(what: &str) -> Invalid {
    Invalid::new(format!("Allot has no {what}"))
}
