//! The table of tasks and executors, which does no I/O, and its stored form.

pub(crate) mod containing;
pub(crate) mod ending;
pub(crate) mod environment;
pub(crate) mod executor_events;
pub(crate) mod gateway_types;
pub(crate) mod launcher;
pub(crate) mod ledger;
pub(crate) mod mesos_setting;
pub(crate) mod place;
pub(crate) mod records;
pub(crate) mod state;
pub(crate) mod user_principals;
