//! The wall clock. The task table takes its time from here, and statuses show it.

use std::time::SystemTime;

use allot_model::Time;

pub(crate) fn now() -> Time {
    SystemTime::now().into()
}
