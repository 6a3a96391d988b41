//! What the task table tells custom executors, and how many it keeps.

use allot_proto::v1::executor_event::Event;

use super::gateway_types;

/// Live executors on one agent.
pub(crate) const MOST_EXECUTORS: usize = 256;

/// What an executor is told. Messages have the native form for both kinds of executor.
pub(crate) enum Word {
    Native(Event),
    Gateway(gateway_types::Event),
}
