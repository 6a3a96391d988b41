//! The messages of the Mesos v1 API, under their Mesos names. Unset fields are not written.
//!
//! A feature that Allot lacks is parsed only far enough to refuse it by name.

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
