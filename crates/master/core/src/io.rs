//! What goes into the core, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{Order, Report};
use allot_model::records::Change;
use allot_model::scheduler::{Call, Event};
use allot_model::{
    AgentId, ClusterId, DemandKey, DrainWindow, FrameworkId, Grant, Principal, Refusal, Resources,
    RevocationMode, RoleName, RoleSettings, RoleUpdate, TaskId, TokenId, TokenRecord,
};

use crate::extension::{Answer, ExtensionCall, ReservationChange};
use crate::figures::Observation;
use crate::{AgentsShutOut, PrincipalShutOut};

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
    /// The same, from the Mesos gateway on a framework's behalf.
    Extension(SessionId, ExtensionCall),
    /// On a master with credentials, comes before a framework's first call.
    Authenticated(SessionId, Arc<Grant>),
    /// An agent's report, under the same rule with `Register`.
    Agent(SessionId, Report),
    /// The connection is gone. Safe to repeat.
    Closed(SessionId),
    /// Answered with exactly one [`Message::Reply`].
    Operator(RequestId, Command),
    /// This many changes, counted from the core's start, are durable.
    Committed(u64),
    /// The master has not run for this long since the last input. Send it before any other.
    Paused(Duration),
    /// What the wall clock shows now, after it has been set. The core's own time does not follow it.
    WallClock(allot_model::Time),
    /// The master is overloaded, and has fallen behind with what this session says.
    Behind(SessionId),
    /// Runs the timers that are due, then allocates. Send one after each batch of inputs, and at
    /// `next_deadline`. With nothing to do it costs nothing.
    Tick,
}

/// What an operator asks for. Each names its object by id or by name, never by a prefix.
#[derive(Clone, Debug)]
pub enum Command {
    KillTask(String),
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
    /// Stores an agent's own credential. `cluster` is the one that the agent has joined before.
    JoinAgent {
        credential: Box<TokenRecord>,
        cluster: Option<ClusterId>,
    },
    /// `join_tokens` are all that are valid.
    ShutOutAgents {
        agents: Vec<String>,
        reason: String,
        join_tokens: Vec<TokenRecord>,
        keep_join_tokens: bool,
    },
    /// `tokens` are all of the principal's.
    ShutOutPrincipal {
        principal: Principal,
        tokens: Vec<TokenRecord>,
        longest_grace: std::time::Duration,
    },
    /// Puts in the journal what the shell has done: one word, and a sentence without its subject.
    Log {
        what: &'static str,
        description: String,
    },
    /// A command from the holder of a token.
    As(Arc<Grant>, Box<Command>),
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
    /// A drain at stated times, which is the same however often it is ordered.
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
    /// With the settings that it now has.
    Role(RoleSettings),
    Agent(AgentId),
    Agents(Vec<AgentId>),
    AgentsShutOut(Box<AgentsShutOut>),
    PrincipalShutOut(Box<PrincipalShutOut>),
    RevocationMode,
    Recorded,
}

/// The shell delivers `messages` at once, in order. Those that depend on a change are not here
/// until the core has been told that it is durable.
#[derive(Debug, Default)]
pub struct Effects {
    /// To be stored in order. What one call of `handle` adds is stored all or not at all.
    pub changes: Vec<Change>,
    pub messages: Vec<Message>,
    /// In the order in which they were decided, if the settings ask for them.
    pub placements: Vec<Placement>,
    pub observations: Vec<Observation>,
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

/// One that is addressed to a session that no longer exists is dropped by the shell.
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
