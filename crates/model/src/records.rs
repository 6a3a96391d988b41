//! The records that the master stores. Offers, demand and connections are never stored.

#![allow(missing_docs)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::agent::AgentInfo;
use crate::scheduler::FrameworkInfo;
use crate::{
    AgentId, DemandKey, Epoch, FrameworkId, FrameworkName, Hostname, InstanceId, Maintenance,
    NoteKey, OfferId, OverheadPolicy, Principal, Quantities, Reason, Resources, RevocationId,
    RevocationMode, RoleName, RoleSettings, SecretName, SecretRecord, TaskId, TaskSpec, TaskStatus,
    Time, TokenId, TokenRecord,
};

/// Changes are applied in order. Those from one input to the core are stored all or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Put(Record),
    Delete(RecordKey),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    Agent(Arc<AgentInfo>),
    Framework(FrameworkRecord),
    Task(Arc<TaskRecord>),
    Progress(Box<Progress>),
    Role(RoleName, RoleSettings),
    Reservation(ReservationRecord),
    Volume(Box<crate::Volume>),
    Note(FrameworkId, NoteKey, Arc<[u8]>),
    Secret(Arc<SecretRecord>),
    Revocation(Box<RevocationRecord>),
    Maintenance(AgentId, Maintenance),
    /// The revocation mode that an operator chose. It applies as long as the master's
    /// `--revocation` equals `configured`.
    RevocationMode {
        chosen: RevocationMode,
        configured: RevocationMode,
    },
    Restore(Restore),
    Token(Box<TokenRecord>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordKey {
    Agent(AgentId),
    Framework(FrameworkId),
    Task(TaskId),
    Progress(TaskId),
    Role(RoleName),
    Reservation(AgentId, RoleName),
    Volume(crate::VolumeId),
    Note(FrameworkId, NoteKey),
    Secret(Option<Principal>, SecretName),
    Revocation(AgentId),
    Maintenance(AgentId),
    RevocationMode,
    Restore,
    Token(TokenId),
}

impl Record {
    /// A record replaces the one with the same key.
    pub fn key(&self) -> RecordKey {
        match self {
            Self::Agent(agent) => RecordKey::Agent(agent.id.clone()),
            Self::Framework(framework) => RecordKey::Framework(framework.id.clone()),
            Self::Task(task) => RecordKey::Task(task.spec.id.clone()),
            Self::Progress(progress) => RecordKey::Progress(progress.latest.task.clone()),
            Self::Note(framework, key, _) => RecordKey::Note(framework.clone(), key.clone()),
            Self::Secret(it) => RecordKey::Secret(it.owner.clone(), it.name.clone()),
            Self::Revocation(it) => RecordKey::Revocation(it.agent.clone()),
            Self::Maintenance(agent, _) => RecordKey::Maintenance(agent.clone()),
            Self::RevocationMode { .. } => RecordKey::RevocationMode,
            Self::Token(token) => RecordKey::Token(token.id.clone()),
            Self::Restore(_) => RecordKey::Restore,
            Self::Volume(volume) => RecordKey::Volume(volume.id.clone()),
            Self::Role(role, _) => RecordKey::Role(role.clone()),
            Self::Reservation(it) => RecordKey::Reservation(it.agent.clone(), it.role.clone()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrameworkRecord {
    pub id: FrameworkId,
    pub info: FrameworkInfo,
    /// The only instance of the scheduler that may resume the session.
    pub instance: InstanceId,
    /// Torn down, and kept only until its last task has ended.
    pub removed: bool,
    /// Its owner, on a cluster with credentials.
    pub principal: Option<Principal>,
}

/// The part of a task that is fixed at its launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskRecord {
    pub spec: TaskSpec,
    pub framework: FrameworkId,
    /// The names are repeated here because history outlives frameworks and agents.
    pub framework_name: FrameworkName,
    pub principal: Option<Principal>,
    pub role: RoleName,
    pub agent: AgentId,
    pub hostname: Hostname,
    /// A launch with the same offer and task id is a repeat.
    pub offer: OfferId,
    pub demand: Option<DemandKey>,
    /// The priority of its demand, or zero if it had none.
    pub priority: i32,
    /// What the task was given, with every port and device named.
    pub resources: Resources,
    /// The overhead as it was at the launch. Exactly this is released when the task ends, even if
    /// the settings have changed.
    pub overhead: Quantities,
    pub overhead_policy: OverheadPolicy,
    pub launched_at: Time,
    /// The time from the declaration of its demand to its launch, if it had a demand.
    pub waited: Option<Duration>,
}

impl TaskRecord {
    /// See [`tenant`].
    pub fn tenant(&self) -> String {
        tenant(self.principal.as_ref(), &self.role)
    }

    /// Its job, if a framework of the master's own has launched it, or else its framework's name.
    pub fn job(&self) -> &str {
        let name = self.framework_name.as_str();
        let job = self.spec.labels.get(JOB_LABEL).filter(|_| name.starts_with(OWN_FRAMEWORKS));
        job.map_or(name, String::as_str)
    }
}

/// Only the master's own frameworks have names that begin with this.
pub const OWN_FRAMEWORKS: &str = "allot.";
/// The label that names a task's job.
pub const JOB_LABEL: &str = "job";

/// Whose share of the history and of ended tasks' files a task takes: its principal's or, if it has
/// none, its role's. A role is written with a leading slash, which no principal has.
pub fn tenant(principal: Option<&Principal>, role: &RoleName) -> String {
    principal.map_or_else(|| ["/", role.as_str()].concat(), |it| it.as_str().into())
}

/// The part of a task that changes. It is small, and so cheap to write again. A task that has
/// none is staging.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    pub latest: TaskStatus,
    /// The updates that the framework has yet to acknowledge, oldest first.
    pub unacknowledged: VecDeque<TaskStatus>,
    /// Why a kill was asked for, if one was.
    pub kill: Option<Reason>,
    /// The grace period that came with the kill, in place of the task's own.
    pub kill_grace: Option<std::time::Duration>,
    pub started_at: Option<Time>,
    /// The agent's sequence number of the last accepted update that carried data. It identifies
    /// repeats.
    pub relayed: u64,
}

/// A reservation made with `allot reserve`. It is kept however long its agent is away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservationRecord {
    pub agent: AgentId,
    pub hostname: Hostname,
    pub role: RoleName,
    pub resources: Resources,
}

/// A revocation in progress. An agent has at most one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RevocationRecord {
    pub id: RevocationId,
    pub agent: AgentId,
    pub claimant: FrameworkId,
    pub demand: DemandKey,
    pub victims: Vec<Victim>,
    pub signal_at: Time,
    pub signalled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Victim {
    pub task: TaskId,
    pub reason: Reason,
    /// Its framework offered it as a substitute for another task.
    pub volunteered: bool,
}

/// The latest restore from a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restore {
    /// The records of anything created before this epoch may be stale or missing.
    pub epoch: Epoch,
    pub phase: RestorePhase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestorePhase {
    /// Agents report their tasks, and frameworks wait.
    Reconciling,
    /// Scheduling has resumed. The master still adopts the unknown tasks and frameworks that
    /// reconnect late.
    Adopting,
    Over,
}
