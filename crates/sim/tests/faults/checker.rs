//! The checker knows what is on the master's disk and what really ran. It compares every message
//! with that.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::{Input, Message, SessionId};
use allot_model::agent::{AgentInfo, Order, Report};
use allot_model::records::{Change, Record, RecordKey};
use allot_model::scheduler::{Call, Event, Finding, SubscribeMode, Verdict};
use allot_model::{
    AgentId, FrameworkId, FrameworkName, InstanceId, MaintenanceKind, OfferId, Outcome, Reason,
    RefusalKind, Resources, TaskId, TaskState, TaskStatus, Time,
};

use crate::env::{Coverage, Env};
use crate::master::LOST_AFTER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    NoPanic,
    /// The core's invariants hold, and it can recover from what it has stored.
    Invariants,
    /// No id starts twice, nor after its framework was told that it is over.
    StartsOnce,
    WithinCapacity,
    /// Nobody is told what a crash of the master could undo.
    CommittedFirst,
    /// No update is skipped or changed, and none goes back on one connection.
    UpdatesInOrder,
    /// The end that a framework is told is the one that the task had.
    TrueEnd,
    /// Only another instance is a reason to be told to stop.
    FencedForCause,
    ValidCallsPass,
    /// Once the faults stop, all views agree, all work ends, and every end is told.
    Converges,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub rule: Rule,
    pub detail: String,
}

/// A task whose launch the master has stored.
struct History {
    framework: FrameworkId,
    agent: AgentId,
    offer: OfferId,
    stored: Stored,
    has_started: bool,
    exit: Option<Outcome>,
    /// The executor in which it ended, if it ran in one.
    executor: Option<TaskId>,
    /// The states that have reached its framework, by sequence number less one.
    arrived: Vec<TaskState>,
    told_end: Option<Outcome>,
}

#[derive(Default)]
struct Stored {
    sequence: u64,
    kill: Option<Reason>,
    started: bool,
    ended: bool,
}

#[derive(Default)]
pub struct Checker {
    pub failure: Option<Failure>,
    tasks: BTreeMap<TaskId, History>,
    /// These three mirror the master's disk.
    instances: BTreeSet<(FrameworkId, InstanceId)>,
    removed: BTreeSet<FrameworkId>,
    gone: BTreeSet<AgentId>,
    /// These follow the inputs that the master has received.
    agents: BTreeMap<SessionId, AgentId>,
    frameworks: BTreeMap<SessionId, FrameworkId>,
    subscribers: BTreeMap<FrameworkName, Vec<InstanceId>>,
    reported_ends: BTreeSet<(SessionId, TaskId, u64)>,
    heard_at: BTreeMap<AgentId, Time>,
    /// The agents that the master has not heard from for long enough to give them up.
    long_silent: BTreeSet<AgentId>,
    latest_updates: BTreeMap<(SessionId, TaskId), u64>,
    accepted_offers: BTreeSet<OfferId>,
}

impl Checker {
    pub fn fail(&mut self, rule: Rule, detail: String) {
        self.failure.get_or_insert(Failure { rule, detail });
    }

    pub fn is_given_up(&self, id: &TaskId) -> bool {
        self.tasks.get(id).is_some_and(|it| it.stored.ended)
    }

    /// The stored launches whose end has not been told, though their framework is still there.
    pub fn unreported_ends(&self) -> impl Iterator<Item = &TaskId> {
        let is_owed = |it: &History| it.told_end.is_none() && !self.removed.contains(&it.framework);
        self.tasks.iter().filter(move |(_, it)| is_owed(it)).map(|(id, _)| id)
    }

    pub fn stored(&mut self, change: &Change) {
        match change {
            Change::Put(Record::Task(record)) => {
                let known = self.tasks.entry(record.spec.id.clone()).or_insert_with(|| History {
                    framework: record.framework.clone(),
                    agent: record.agent.clone(),
                    offer: record.offer,
                    stored: Stored::default(),
                    has_started: false,
                    exit: None,
                    executor: None,
                    arrived: Vec::new(),
                    told_end: None,
                });
                if known.offer != record.offer {
                    self.fail(Rule::StartsOnce, format!("{} is launched twice", record.spec.id));
                }
            }
            Change::Put(Record::Progress(progress)) => {
                self.tasks.get_mut(&progress.latest.task).unwrap().stored = Stored {
                    sequence: progress.latest.sequence,
                    kill: progress.kill,
                    started: progress.started_at.is_some(),
                    ended: progress.latest.state.is_ended(),
                };
            }
            Change::Put(Record::Framework(it)) if it.removed => {
                self.removed.insert(it.id.clone());
            }
            Change::Put(Record::Framework(it)) => {
                self.instances.insert((it.id.clone(), it.instance.clone()));
            }
            Change::Delete(RecordKey::Framework(id)) => drop(self.removed.insert(id.clone())),
            Change::Put(Record::Maintenance(id, it)) if it.kind == MaintenanceKind::Gone => {
                self.gone.insert(id.clone());
            }
            _ => {}
        }
    }

    pub fn on_master_input(&mut self, now: Time, input: &Input) {
        let silent = self.heard_at.iter().filter(|(_, at)| now.since(**at) >= LOST_AFTER);
        self.long_silent.extend(silent.map(|(agent, _)| agent.clone()));
        match input {
            // A registration that the master refuses does not reset the agent's timeout.
            Input::Agent(session, Report::Register(it)) => {
                self.agents.insert(*session, it.info.id.clone());
                self.heard_at.entry(it.info.id.clone()).or_insert(now);
            }
            Input::Agent(session, report) => {
                self.heard_at.insert(self.agents[session].clone(), now);
                if let Report::Update(it) = report
                    && it.state.is_ended()
                {
                    self.reported_ends.insert((*session, it.task.clone(), it.sequence));
                }
            }
            Input::Scheduler(session, Call::Subscribe(it)) => {
                self.subscribers.entry(it.info.name.clone()).or_default().push(it.instance.clone());
                if let SubscribeMode::Resume(id) = &it.claim {
                    self.frameworks.insert(*session, id.clone());
                }
            }
            _ => {}
        }
    }

    pub fn on_master_message(&mut self, message: &Message) {
        if let Message::Scheduler(session, Event::Subscribed(it)) = message {
            self.frameworks.insert(*session, it.framework.clone());
        }
        if !self.is_backed_by_disk(message) {
            self.fail(Rule::CommittedFirst, crate::trace::describe(message));
        }
    }

    fn is_backed_by_disk(&self, message: &Message) -> bool {
        let stored = |id| self.tasks.get(id).map(|it| &it.stored);
        let is_stored = |it: &TaskStatus| {
            self.tasks.get(&it.task).is_some_and(|task| task.stored.sequence >= it.sequence)
        };
        let is_removed =
            |session| self.frameworks.get(session).is_none_or(|id| self.removed.contains(id));
        match message {
            Message::Agent(session, Order::Launch(launch)) => {
                self.tasks.get(&launch.task.id).is_some_and(|it| it.agent == self.agents[session])
            }
            Message::Agent(_, Order::Kill(id)) => {
                stored(id).is_some_and(|it| it.ended || it.kill.is_some())
            }
            Message::Agent(session, Order::Acknowledge { task, sequence }) => {
                let is_end = self.reported_ends.contains(&(*session, task.clone(), *sequence));
                stored(task).is_some_and(|it| it.ended || (it.started && !is_end))
            }
            Message::Scheduler(_, Event::Subscribed(subscribed)) => {
                self.instances.iter().any(|(id, _)| *id == subscribed.framework)
            }
            Message::Scheduler(_, Event::Launched { results, .. }) => (results.iter())
                .all(|it| it.verdict != Verdict::Accepted || stored(&it.task).is_some()),
            Message::Scheduler(_, Event::Update(status)) => is_stored(status),
            Message::Scheduler(_, Event::Reconciled { answers, .. }) => {
                answers.iter().all(|answer| match &answer.finding {
                    Finding::Known(status) => is_stored(status),
                    _ => true,
                })
            }
            Message::Scheduler(session, Event::TornDown) => is_removed(session),
            Message::Close(session, Some(refusal)) => match refusal.kind {
                RefusalKind::NotFound => is_removed(session),
                RefusalKind::Gone => self.gone.contains(&self.agents[session]),
                _ => true,
            },
            _ => true,
        }
    }

    /// `running` is all that the agent now runs.
    pub fn started<'a>(
        &mut self,
        id: &TaskId,
        agent: &AgentInfo,
        running: impl Iterator<Item = &'a Resources>,
    ) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let is_over = task.told_end.is_some_and(|it| it != Outcome::Lost);
        if std::mem::replace(&mut task.has_started, true) || is_over {
            self.fail(Rule::StartsOnce, format!("{id} starts again, or after its end"));
        }
        let mut left = agent.resources.clone();
        for resources in running {
            if !resources.fits_within(&left) {
                return self.fail(Rule::WithinCapacity, format!("{id} overfills {}", agent.id));
            }
            left -= resources;
        }
    }

    pub fn exited(&mut self, id: &TaskId, outcome: Outcome, executor: Option<TaskId>) {
        if let Some(task) = self.tasks.get_mut(id) {
            task.exit = Some(outcome);
            task.executor = executor;
        }
    }

    pub fn launch_refused(&mut self, id: &TaskId, offer: OfferId) {
        // Once an update has arrived, the SDK ignores the answer to a repeated accept.
        let is_taken = |it: &History| {
            it.offer == offer && it.arrived.is_empty() && !self.removed.contains(&it.framework)
        };
        if self.tasks.get(id).is_some_and(is_taken) {
            self.fail(Rule::TrueEnd, format!("{id} was launched, and is said to be dropped"));
        }
    }

    pub fn fenced(&mut self, name: &FrameworkName, instance: &InstanceId) {
        if self.subscribers[name].iter().skip_while(|it| *it != instance).all(|it| it == instance) {
            self.fail(Rule::FencedForCause, format!("{instance} of {name} has no successor"));
        }
    }

    pub fn update_arrives(&mut self, session: SessionId, status: &TaskStatus) {
        let TaskStatus { task, sequence, .. } = status;
        if self.latest_updates.insert((session, task.clone()), *sequence) > Some(*sequence) {
            self.fail(Rule::UpdatesInOrder, format!("{task} #{sequence} follows a later update"));
        }
        self.status_arrives(status);
    }

    pub fn status_arrives(&mut self, status: &TaskStatus) {
        let TaskStatus { task, sequence, state, .. } = status;
        let Some(index) = (*sequence as usize).checked_sub(1) else { return };
        let Some(History { arrived, .. }) = self.tasks.get_mut(task) else { return };
        if index == arrived.len() && !arrived.last().is_some_and(|it| it.is_ended()) {
            arrived.push(*state);
        }
        if arrived.get(index) != Some(state) {
            let detail = format!("{task} #{sequence} is {state}, after {arrived:?}");
            self.fail(Rule::UpdatesInOrder, detail);
        }
    }

    fn check_end(&mut self, id: &TaskId, outcome: Outcome, reason: Option<Reason>) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        task.told_end = Some(outcome);
        let task = &self.tasks[id];
        let exit = task.exit;
        let never_ran = !task.has_started;
        let kill = task.stored.kill;
        let executor = task.executor.as_ref().and_then(|id| self.tasks.get(id));
        let executor_has_ended = executor.is_some_and(|it| it.exit.is_some());
        let is_true = match (outcome, reason) {
            (Outcome::Lost, Some(Reason::AgentLost)) => self.long_silent.contains(&task.agent),
            (Outcome::Lost, Some(Reason::AgentGone)) => self.gone.contains(&task.agent),
            (Outcome::Dropped, _) => never_ran,
            // After a reboot, the agent cannot know whether a stored launch had started.
            (Outcome::Lost, Some(Reason::AgentRestarted)) => never_ran || exit == Some(outcome),
            // An executor that dies takes with it the ends that the agent has not stored.
            (Outcome::Failed | Outcome::Lost, Some(Reason::ExecutorEnded)) => {
                never_ran || executor_has_ended
            }
            (Outcome::Killed, _) if executor_has_ended => kill.is_some(),
            (Outcome::Killed, _) => never_ran || (exit == Some(outcome) && kill.is_some()),
            (Outcome::Revoked, _) => {
                (never_ran || exit.is_some()) && kill.is_some_and(|it| it.is_revocation())
            }
            _ => exit == Some(outcome),
        };
        if !is_true {
            let truth = if never_ran { "never ran".into() } else { format!("has exit {exit:?}") };
            self.fail(Rule::TrueEnd, format!("{id} {truth}, and is told {outcome} ({reason:?})"));
        }
    }
}

impl Env {
    pub fn accept_is_sent(&mut self, offer: OfferId) {
        if !self.checker.accepted_offers.insert(offer) {
            self.cover(Coverage::AcceptRepeated);
        }
    }

    /// A framework's program is given a status that is new to it.
    pub fn program_is_told(&mut self, status: &TaskStatus) {
        if let Some(outcome) = status.state.outcome() {
            self.checker.check_end(&status.task, outcome, status.reason);
        }
        self.cover(match (status.state.outcome(), status.reason) {
            (None, _) if status.state == TaskState::Unreachable => Coverage::Unreachable,
            (Some(Outcome::Finished), _) => Coverage::Finished,
            (Some(Outcome::Failed), _) => Coverage::Failed,
            (Some(Outcome::Killed), _) => Coverage::Killed,
            (Some(Outcome::Dropped), _) => Coverage::Dropped,
            (Some(Outcome::Lost), Some(Reason::AgentLost)) => Coverage::LostToSilence,
            (Some(Outcome::Revoked), Some(Reason::Drained)) => Coverage::Drained,
            (Some(Outcome::Revoked), _) => Coverage::RevokedForClaim,
            _ => return,
        });
    }
}
