//! The messages between a framework and the master. `scheduler.proto` documents the protocol.

#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::{
    AgentId, Attributes, ClusterId, Demand, DemandKey, DrainWindow, Epoch, FrameworkId,
    FrameworkName, GatewayFramework, Hostname, InstanceId, Invalid, NoteKey, OfferId, Quantities,
    Resources, RevocationId, RevocationNotice, RoleName, TaskId, TaskSpec, TaskStatus, limits,
};

/// How long a framework's tasks outlive its connection, unless it says otherwise.
pub const DEFAULT_FAILOVER_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
/// A framework that has this note is kept while it has live tasks. Its failover timeout then counts
/// from the end of the last one.
pub const KEEP_TASKS_NOTE: &str = "allot.keep-tasks";
/// A task that has this label is not declared lost while its agent is away. It stays unreachable
/// until the agent is back or is marked as gone, so its end always means that it has stopped.
pub const WAIT_FOR_AGENT_LABEL: &str = "allot.wait-for-agent";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrameworkInfo {
    pub name: FrameworkName,
    /// Never empty.
    pub roles: Vec<RoleName>,
    pub failover_timeout: Duration,
    /// Set if a gateway subscribed it on behalf of another API.
    pub gateway: Option<GatewayFramework>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Subscribe(Subscribe),
    Declare(Demand),
    Revive {
        roles: Vec<RoleName>,
        minimum: Option<Quantities>,
    },
    Suppress {
        roles: Vec<RoleName>,
    },
    Accept(Accept),
    Decline {
        offer: OfferId,
        refuse: Duration,
    },
    Kill(TaskRef),
    Acknowledge {
        task: TaskId,
        sequence: u64,
    },
    Reconcile(Vec<TaskRef>),
    Teardown,
    Substitute {
        revocation: RevocationId,
        tasks: Vec<TaskId>,
    },
    Message(ExecutorMessage),
    /// An empty value removes the note.
    Note {
        key: NoteKey,
        value: Arc<[u8]>,
    },
    /// Answered with [`Event::Swapped`] under the same number.
    Swap {
        number: u64,
        swaps: Vec<NoteSwap>,
    },
}

/// One note's part in a compare-and-set. An empty value stands for no note.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NoteSwap {
    /// The note.
    pub key: NoteKey,
    /// What it must hold now.
    pub expected: Arc<[u8]>,
    /// What it is to hold.
    pub value: Arc<[u8]>,
}

impl NoteSwap {
    /// Changes the note `key` from `expected` to `value`.
    pub fn new(key: NoteKey, expected: impl Into<Arc<[u8]>>, value: impl Into<Arc<[u8]>>) -> Self {
        Self { key, expected: expected.into(), value: value.into() }
    }
}

/// Checks a change against the limits on notes. `notes` and `bytes` are the totals before it, and
/// `changes` has the old and new size of each note that it sets. Returns the new total of bytes.
pub fn check_notes(
    mut notes: usize,
    mut bytes: usize,
    changes: impl Iterator<Item = (usize, usize)>,
) -> Result<usize, Invalid> {
    for (old, new) in changes {
        Invalid::unless_within("bytes in a note", new, limits::NOTE_BYTES)?;
        notes = notes + usize::from(new != 0) - usize::from(old != 0);
        bytes = bytes + new - old;
    }
    Invalid::unless_within("notes", notes, limits::NOTES)?;
    Invalid::unless_within("bytes in all notes", bytes, limits::ALL_NOTES_BYTES)?;
    Ok(bytes)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscribe {
    pub info: FrameworkInfo,
    pub instance: InstanceId,
    pub claim: SubscribeMode,
}

/// What to do if the framework's name is, or is not, already in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubscribeMode {
    /// Add the framework, or take it over from an older instance.
    TakeOver,
    /// Add the framework, and be refused if the name is in use.
    Exclusive,
    /// The same instance is back after a broken connection.
    Resume(FrameworkId),
    /// Take the framework over, and be refused unless it exists and has this note.
    Successor(NoteKey),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accept {
    pub offer: OfferId,
    pub launches: Vec<Launch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub task: TaskSpec,
    /// The demand whose count this launch lowers.
    pub demand: Option<DemandKey>,
}

/// A task, and the agent that the framework believes it to be on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskRef {
    pub task: TaskId,
    pub agent: Option<AgentId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Subscribed(Subscribed),
    Offer(Offer),
    Rescinded {
        offer: OfferId,
        message: String,
    },
    Launched {
        offer: OfferId,
        results: Vec<LaunchResult>,
    },
    Update(TaskStatus),
    /// `last` is set on the final part of the answer to one call.
    Reconciled {
        answers: Vec<Answer>,
        last: bool,
    },
    DemandRefused {
        key: DemandKey,
        message: String,
    },
    Message(ExecutorMessage),
    Revocation(RevocationNotice),
    Swapped {
        number: u64,
        applied: bool,
    },
    TornDown,
    Heartbeat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscribed {
    pub framework: FrameworkId,
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub heartbeat_interval: Duration,
    pub notes: BTreeMap<NoteKey, Arc<[u8]>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub id: OfferId,
    pub role: RoleName,
    pub agent: AgentId,
    pub hostname: Hostname,
    pub attributes: Arc<Attributes>,
    pub resources: Resources,
    /// How many tasks of each demand the resources are meant for.
    pub slots: Vec<(DemandKey, u64)>,
    pub open: bool,
    /// What each launch takes in addition to the task's own resources. A task in an executor takes
    /// none.
    pub overhead: Quantities,
    pub executors: Vec<TaskId>,
    /// A drain that is planned.
    pub drain: Option<DrainWindow>,
    pub held_for: Duration,
    pub expires_in: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaunchResult {
    pub task: TaskId,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Stored, and on its way to the agent.
    Accepted,
    /// Nothing happened, and the same task may be launched on a later offer.
    Dropped(String),
    /// Nothing happened. The task itself is invalid, so launching it again would fail again.
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub task: TaskId,
    pub finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The update that awaits the framework's acknowledgement, or else the latest status.
    Known(TaskStatus),
    /// The named agent is connected and has no such task.
    Gone,
    /// The master has no such task, and cannot ask the named agent.
    Unreachable,
    /// The master knows neither the task nor an agent to ask.
    Unknown,
    /// An operator has marked the named agent as gone.
    GoneByOperator,
}

/// A message between a framework and one of its executors. It is delivered at most once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecutorMessage {
    pub executor: TaskId,
    pub data: Vec<u8>,
}
