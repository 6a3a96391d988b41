//! The messages of the Mesos v1 API, with its names. Fields that are unset are left out.
//!
//! What Allot lacks is read only as far as it takes to refuse it by name.

/// Declares messages that are both read and written.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        $item
    )*};
}

/// Declares enums whose variants are written like `LAUNCH_GROUP`.
macro_rules! names {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        $item
    )*};
}

mod cluster;
pub mod executor;
pub mod operator;
pub mod scheduler;
mod status;
mod task;
pub mod v0;
mod values;

pub use self::cluster::*;
pub use self::status::*;
pub use self::task::*;
pub use self::values::*;
