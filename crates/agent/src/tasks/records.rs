//! What the agent stores about a custom executor and about a task in one. Fields are only added.

use prost::Message;

use crate::runtime::cgroups::Limits;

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
    /// Whether the nodes of its tasks' devices are to be added to its `/dev`.
    #[prost(bool, tag = "10")]
    pub has_own_dev: bool,
}

impl ExecutorRecord {
    pub fn has_secret(&self, guess: &str) -> bool {
        // The time taken must not tell how much of a guess is right.
        let pairs = self.secret.bytes().zip(guess.bytes());
        pairs.fold(0, |sum, (a, b)| sum | (a ^ b)) == 0 && self.secret.len() == guess.len()
    }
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

/// How the Mesos API knows a task of any kind, and what the agent keeps for that API's rules.
#[derive(Clone, PartialEq, Eq, Message)]
pub(crate) struct MesosRecord {
    #[prost(string, tag = "1")]
    pub framework: String,
    #[prost(string, tag = "2")]
    pub task_id: String,
    #[prost(string, tag = "3")]
    pub executor_id: String,
    #[prost(string, tag = "4")]
    pub group: String,
    /// Empty for a task in an executor.
    #[prost(bytes = "vec", tag = "5")]
    pub description: Vec<u8>,
    #[prost(string, optional, tag = "6")]
    pub principal: Option<String>,
    #[prost(string, tag = "7")]
    pub name: String,
    /// Of its processes.
    #[prost(uint32, tag = "8")]
    pub uid: u32,
    /// The port at which it was told to find the agent.
    #[prost(uint32, tag = "9")]
    pub port: u32,
    /// Of a task in an executor, like the next two: the number of its last update.
    #[prost(uint64, tag = "10")]
    pub sequence: u64,
    /// What the executor called its latest updates, oldest first.
    #[prost(bytes = "vec", repeated, tag = "11")]
    pub tags: Vec<Vec<u8>>,
    /// Updates from this number on wait until the master has caught up.
    #[prost(uint64, optional, tag = "12")]
    pub withheld: Option<u64>,
    /// Of an executor: the most that its tasks have had at once. Tag 13 is reserved.
    #[prost(uint64, tag = "14")]
    pub most_disk_bytes: u64,
}
