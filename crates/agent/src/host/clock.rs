//! The wall clock, for the times that statuses show. Nothing is timed by it.

use std::time::SystemTime;

use allot_model::Time;

pub(crate) fn now() -> Time {
    SystemTime::now().into()
}
