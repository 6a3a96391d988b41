//! What goes into the core, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{Order, Report};
use allot_model::records::{Change, TaskRecord};
use allot_model::scheduler::{Call, Event};
use allot_model::{
    AgentId, ClusterId, DemandKey, DrainWindow, FrameworkId, FrameworkName, Grant, JoinedAgent,
    NoteKey, Principal, Refusal, Resources, RevocationMode, RoleName, RoleSettings, RoleUpdate,
    SecretName, SecretRecord, TaskId, TokenId, TokenRecord,
};

use crate::extension::{Answer, ExtensionCall, ReservationChange};
use crate::figures::Observation;
use crate::views::{ClusterEvent, TaskView};

/// One connection of a framework or an agent. The shell never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// Pairs an operator's command with its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
pub enum Input {
    /// A framework's call. On a session that has not subscribed, or was closed, any call but
    /// `Subscribe` is answered with [`Message::Close`].
    Scheduler(SessionId, Call),
    /// A call that an extension of the master makes on a framework's behalf.
    Extension(SessionId, ExtensionCall),
    /// On a master with credentials, this comes before a framework's first call.
    Authenticated(SessionId, Arc<Grant>),
    /// An agent's report. The first one on a session must be `Register`.
    Agent(SessionId, Report),
    /// The connection is gone. Safe to repeat.
    Closed(SessionId),
    /// Answered with exactly one [`Message::Reply`].
    Operator(RequestId, Command),
    /// This many changes, counted from the core's start, are durable.
    Committed(u64),
    /// The master has not run for this long since the last input. Send it before any other.
    Paused(Duration),
    /// What the wall clock shows now, after it has been set. The core's own time does not follow
    /// it.
    WallClock(allot_model::Time),
    /// The master is overloaded, and this session's calls are waiting in its queue.
    Behind(SessionId),
    /// Runs the timers that are due, then allocates. Send one after each batch of inputs, and at
    /// `next_deadline`. With nothing to do it costs nothing.
    Tick,
}

/// What an operator asks for. Each names its object by id or by name, never by a prefix.
#[derive(Clone, Debug)]
pub enum Command {
    KillTask(String),
    /// Only checks and logs an `allot exec`. The shell carries it out.
    Exec {
        task: TaskId,
        program: String,
    },
    TeardownFramework(String),
    SetRole(RoleName, RoleUpdate),
    RemoveRole(RoleName),
    Reserve {
        agent: String,
        role: RoleName,
        resources: Resources,
    },
    Unreserve {
        agent: String,
        role: RoleName,
    },
    /// All or none. What is added must be free or on offer, and not reserved.
    ChangeReservations {
        agent: AgentId,
        changes: Vec<ReservationChange>,
    },
    /// Answers an offer, and makes the changes on its agent before anyone else can have the rest.
    AnswerAndReserve {
        session: SessionId,
        answer: Box<Answer>,
        changes: Vec<ReservationChange>,
    },
    SetRevocation(RevocationMode),
    Volume(VolumeCommand),
    SetMaintenance {
        agents: Vec<String>,
        action: MaintenanceAction,
        reason: String,
    },
    /// The core only stores tokens. The shell reads them from what is stored.
    StoreToken {
        token: Box<TokenRecord>,
        is_new: bool,
        in_place_of: Option<TokenId>,
    },
    /// Stores a token of which only the ended sessions have changed.
    EndSession(Box<TokenRecord>),
    /// Stores an agent's own credential. `cluster` is the one that the agent has joined before.
    JoinAgent {
        credential: Box<TokenRecord>,
        cluster: Option<ClusterId>,
    },
    /// `join_tokens` lists all join tokens that are currently valid.
    ShutOutAgents {
        agents: Vec<String>,
        reason: String,
        join_tokens: Vec<TokenRecord>,
        keep_join_tokens: bool,
    },
    /// `tokens` lists all of the principal's tokens.
    ShutOutPrincipal {
        principal: Principal,
        tokens: Vec<TokenRecord>,
        longest_grace: std::time::Duration,
    },
    /// Adds or replaces a secret, which the shell has encrypted.
    SetSecret(Arc<SecretRecord>),
    RemoveSecret {
        owner: Option<Principal>,
        name: SecretName,
    },
    /// Logs what the shell has done: the kind of event, and a sentence without its subject.
    Log {
        what: &'static str,
        description: String,
    },
    /// A command from the holder of a token.
    As(Arc<Grant>, Box<Command>),
}

/// A change to the volume of this owner and name.
#[derive(Clone, Debug)]
pub struct VolumeCommand {
    pub owner: Option<Principal>,
    pub name: allot_model::VolumeName,
    pub action: VolumeAction,
}

#[derive(Clone, Debug)]
pub enum VolumeAction {
    Create { size: u64, shared: bool, group: Option<allot_model::VolumeName> },
    Resize(u64),
    Remove,
}

#[derive(Clone, Copy, Debug)]
pub enum MaintenanceAction {
    Activate,
    Cordon,
    /// The deadline counts from the start. Without one, the drain waits for the tasks, unless the
    /// agent has a deadline already.
    Drain {
        start_in: Duration,
        deadline: Option<Duration>,
    },
    /// A drain at fixed times. Repeating it changes nothing.
    DrainDuring(DrainWindow),
    Gone {
        force: bool,
    },
}

/// What a command acted on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Done {
    Task(TaskId),
    Framework(FrameworkId),
    /// The settings that the role now has.
    Role(RoleSettings),
    Agent(AgentId),
    Agents(Vec<AgentId>),
    AgentsShutOut(Box<AgentsShutOut>),
    PrincipalShutOut(Box<PrincipalShutOut>),
    Volume(Box<crate::views::VolumeView>),
    RevocationMode,
    /// The secret that was removed.
    Secret(Arc<SecretRecord>),
    Recorded,
}

/// The shell delivers `messages` at once, in order. Those that depend on a change are not here
/// until the core has been told that it is durable.
#[derive(Debug, Default)]
pub struct Effects {
    /// To be stored in order. What one call of `handle` adds is stored all or not at all.
    pub changes: Vec<Change>,
    pub messages: Vec<Message>,
    /// The allocator's decisions in order, if `Simulation::trace_placements` is set.
    pub placements: Vec<Placement>,
    pub observations: Vec<Observation>,
    /// To be stored with `changes`, if `Settings::has_archive` is set.
    pub happenings: Vec<Happening>,
}

impl Effects {
    /// How many changes these count as, for [`Input::Committed`]. Each event counts as one, so that
    /// a command is answered only when its event is stored.
    pub fn count_changes(&self) -> u64 {
        let events = self.happenings.iter().filter(|it| matches!(it, Happening::Event { .. }));
        (self.changes.len() + events.count()) as u64
    }
}

/// What the archive is told.
#[derive(Clone, Debug)]
pub enum Happening {
    Launched(Arc<TaskRecord>),
    /// A task has a new status.
    Updated {
        task: TaskView,
        is_lost_work: bool,
    },
    /// Any event but a task's new status. `tenant` is empty if it is about the whole cluster.
    Event {
        tenant: String,
        event: Box<ClusterEvent>,
    },
    /// One of the master's own frameworks has changed a note.
    Note {
        framework: FrameworkName,
        owner: Option<Principal>,
        key: NoteKey,
        old: Option<Arc<[u8]>>,
        new: Arc<[u8]>,
    },
}

/// One decision of the allocator. An offer is the sum of several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub framework: FrameworkId,
    pub role: RoleName,
    /// `None` for an open offer.
    pub demand: Option<DemandKey>,
    pub agent: AgentId,
    pub resources: Resources,
}

/// The shell drops a message to a session that no longer exists.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Message {
    Scheduler(SessionId, Event),
    Agent(SessionId, Order),
    /// Ends the stream after what was sent before, with an error if there is one. The shell passes
    /// on nothing more from that session.
    Close(SessionId, Option<Refusal>),
    Reply(RequestId, Result<Done, Refusal>),
}

/// What shutting out a principal has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrincipalShutOut {
    pub revoked_tokens: Vec<TokenId>,
    pub frameworks: Vec<FrameworkName>,
    /// All of these are being killed.
    pub live_tasks: u64,
    /// The agents that joined with its tokens. They stay in the cluster.
    pub joined_agents: u64,
}

/// What shutting out agents has ended, and which join tokens it has left.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentsShutOut {
    pub agents: Vec<JoinedAgent>,
    pub lost_tasks: u64,
    pub revoked_tokens: Vec<TokenId>,
    pub valid_tokens: Vec<TokenId>,
    /// Agents that have no credential of their own. If there are any, no join token is revoked.
    pub agents_needing_join_token: u64,
}
