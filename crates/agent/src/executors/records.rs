//! What the agent stores about a custom executor and about a task in one. Fields are only added.

use prost::Message;

use crate::cgroups::Limits;

#[derive(Clone, PartialEq, Eq, Message)]
pub(crate) struct ExecutorRecord {
    #[prost(string, tag = "1")]
    pub secret: String,
    /// With no task in it.
    #[prost(message, required, tag = "2")]
    pub limits: Limits,
    /// Why the agent is killing it, if it is.
    #[prost(message, optional, tag = "3")]
    pub verdict: Option<Verdict>,
}

#[derive(Clone, PartialEq, Eq, Message)]
pub(crate) struct Verdict {
    #[prost(string, tag = "1")]
    pub message: String,
    /// Otherwise it was unresponsive.
    #[prost(bool, tag = "2")]
    pub out_of_memory: bool,
}

/// The data is left out: a task that did not reach its executor is dropped, not retried.
#[derive(Clone, PartialEq, Eq, Message)]
pub(crate) struct GuestRecord {
    #[prost(string, tag = "1")]
    pub executor: String,
    #[prost(uint64, tag = "2")]
    pub grace_millis: u64,
    #[prost(uint64, optional, tag = "3")]
    pub time_limit_millis: Option<u64>,
    /// When its time limit began to count.
    #[prost(uint64, optional, tag = "4")]
    pub handed_unix_micros: Option<u64>,
}
