//! What operators decide about agents: cordons, drains, and that one is gone for good.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::RecordKey;
use allot_model::scheduler::Event;
use allot_model::{
    AgentId, DrainWindow, Invalid, Maintenance, MaintenanceKind, Outcome, Reason, Refusal,
    RefusalKind, RevocationId, RevocationNotice, TaskEvent, TaskId, limits,
};

use crate::table::{AgentKey, FrameworkKey};
use crate::timers::Timer;
use crate::{Core, MaintenanceAction};

/// How often a drain with no deadline looks at its agent's executors.
const EXECUTOR_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn gone(id: &AgentId) -> Refusal {
    let message = format!(
        "an operator has marked agent {id} as gone; to join again, give it an empty data directory"
    );
    Refusal::new(RefusalKind::Gone, message)
}

impl Core {
    pub(crate) fn set_maintenance(
        &mut self,
        names: &[String],
        action: MaintenanceAction,
        reason: String,
    ) -> Result<Vec<AgentId>, Refusal> {
        Invalid::unless_within("agents", names.len(), limits::TASKS_PER_CALL)?;
        Invalid::unless_within("bytes in the reason", reason.len(), limits::MESSAGE_BYTES)?;
        let agents: BTreeSet<_> =
            names.iter().map(|name| self.agent_named(name)).collect::<Result<_, _>>()?;
        let mut connected =
            agents.iter().map(|&agent| &self.agents.rows[agent]).filter(|it| it.session.is_some());
        let kind = match action {
            MaintenanceAction::Activate => None,
            MaintenanceAction::Cordon => Some(MaintenanceKind::Cordon),
            MaintenanceAction::Drain { start_in, deadline } => {
                let start = self.now + start_in;
                let deadline = deadline.map(|span| start + span);
                let window = DrainWindow { start, deadline, expected_end: None };
                self.check_drain(&agents, window)?;
                Some(MaintenanceKind::Drain(window))
            }
            MaintenanceAction::DrainDuring(window) => {
                self.check_drain(&agents, window)?;
                Some(MaintenanceKind::Drain(window))
            }
            MaintenanceAction::Gone { force } => match connected.next().filter(|_| !force) {
                None => Some(MaintenanceKind::Gone),
                Some(agent) => {
                    let message = format!(
                        "agent {} is connected; drain it and stop it, or force this and lose its tasks",
                        agent.info.hostname
                    );
                    let refusal = Refusal::new(RefusalKind::Conflict, message);
                    return Err(refusal.with_code(allot_model::ErrorCode::NeedsForce));
                }
            },
        };
        let mut ids = Vec::new();
        for agent in agents {
            let mut kind = kind;
            // Starting a drain sooner must not take away a deadline that was ordered.
            if let MaintenanceAction::Drain { deadline: None, .. } = action
                && let Some(MaintenanceKind::Drain(window)) = &mut kind
            {
                window.deadline = self.drain_of(agent).and_then(|it| it.deadline);
                window.start = window.start.min(window.deadline_or_never());
            }
            let maintenance = kind.map(|kind| Maintenance { kind, reason: reason.clone() });
            ids.push(self.maintain(agent, maintenance));
        }
        Ok(ids)
    }

    fn check_drain(&self, agents: &BTreeSet<AgentKey>, window: DrainWindow) -> Result<(), Refusal> {
        let start_in = window.start.since(self.now);
        let span = window.deadline.map(|at| at.since(window.start)).unwrap_or_default();
        if start_in.max(span) > limits::TIMEOUT {
            return Err(Invalid::new("a drain's start and deadline are within a year").into());
        }
        let mut rows = agents.iter().map(|&agent| &self.agents.rows[agent]);
        let Some(closed) = rows.find(|it| it.cordoned && !start_in.is_zero()) else {
            return Ok(());
        };
        let message = format!(
            "agent {} takes no tasks now, and would until a later window began; drain it now, or activate it first",
            closed.info.hostname
        );
        Err(Refusal::new(RefusalKind::Conflict, message))
    }

    /// Also takes an agent that has been forgotten. One that is gone already keeps its reason.
    pub(crate) fn mark_gone(&mut self, id: &AgentId, reason: String) {
        let gone = Maintenance { kind: MaintenanceKind::Gone, reason };
        if let Some(&agent) = self.agents.by_id.get(id) {
            self.maintain(agent, Some(gone));
        } else if !self.is_gone(id) {
            self.store_maintenance(id.clone(), gone.clone());
            self.agents.maintenance.insert(id.clone(), gone);
        }
        self.revoke_credential(id);
    }

    pub(crate) fn is_gone(&self, id: &AgentId) -> bool {
        self.agents.maintenance.get(id).is_some_and(|it| it.kind == MaintenanceKind::Gone)
    }

    fn maintain(&mut self, agent: AgentKey, maintenance: Option<Maintenance>) -> AgentId {
        let id = self.agents.rows[agent].info.id.clone();
        if self.agents.maintenance.get(&id) == maintenance.as_ref() {
            return id;
        }
        let kind = maintenance.as_ref().map(|it| it.kind);
        let reason = maintenance
            .as_ref()
            .filter(|it| !it.reason.is_empty())
            .map(|it| format!(": {}", it.reason));
        let what = match kind {
            None => "activated",
            Some(MaintenanceKind::Cordon) => "cordoned",
            Some(MaintenanceKind::Drain(_)) => "to_be_drained",
            Some(MaintenanceKind::Gone) => "gone",
        };
        self.log_agent(agent, what, &reason.unwrap_or_default());
        // If the drain goes on, its notice is replaced: calling it off would undo moves under way.
        if !matches!(kind, Some(MaintenanceKind::Drain(window)) if window.start <= self.now) {
            for (framework, notice) in self.drain_notices(agent) {
                let called_off = Event::Revocation(RevocationNotice::new(notice.id));
                self.tell_after(self.gate.written(), framework, called_off);
            }
        }
        match maintenance {
            Some(maintenance) => {
                self.store_maintenance(id.clone(), maintenance.clone());
                self.agents.maintenance.insert(id.clone(), maintenance);
            }
            None => {
                self.gate.delete(RecordKey::Maintenance(id.clone()));
                self.agents.maintenance.remove(&id);
            }
        }
        if kind == Some(MaintenanceKind::Gone) {
            self.remove_for_good(agent);
            self.revoke_credential(&id);
        } else {
            // Offers that are out know nothing of a window.
            self.withdraw_from_offer(agent, "its agent's maintenance has changed");
            self.follow_maintenance(agent);
        }
        id
    }

    fn remove_for_good(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let (session, refusal) = (row.session, gone(&row.info.id));
        let message = format!("an operator has marked agent {} as gone", row.info.hostname);
        if let Some(session) = session {
            self.close_when_durable(session, refusal);
        }
        self.agents.set_awaited(agent, false);
        self.uncount_agent(agent);
        self.advance_all_on(agent, TaskEvent::Ended(Outcome::Lost), Reason::AgentGone, &message);
        self.remove_agent(agent);
    }

    pub(crate) fn drain_of(&self, agent: AgentKey) -> Option<DrainWindow> {
        match self.agents.maintenance.get(&self.agents.rows[agent].info.id)?.kind {
            MaintenanceKind::Drain(window) => Some(window),
            MaintenanceKind::Cordon | MaintenanceKind::Gone => None,
        }
    }

    /// Does what the agent's maintenance calls for by now, and sets the timer for the rest.
    pub(crate) fn follow_maintenance(&mut self, agent: AgentKey) {
        let drain = self.drain_of(agent);
        let row = &mut self.agents.rows[agent];
        row.cordoned = self.agents.maintenance.contains_key(&row.info.id)
            && drain.is_none_or(|it| it.start <= self.now);
        if row.cordoned {
            self.withdraw_from_offer(agent, "its agent is cordoned");
        }
        self.agent_freed(agent);
        match drain {
            None => self.timers.cancel(Timer::Drain(agent)),
            Some(it) if self.now < it.start => self.timers.set(Timer::Drain(agent), it.start),
            Some(it) if self.now < it.deadline_or_never() => {
                match it.deadline {
                    Some(deadline) => self.timers.set(Timer::Drain(agent), deadline),
                    None => self.watch_drained_executors(agent),
                }
                for (framework, notice) in self.drain_notices(agent) {
                    self.tell_after(self.gate.written(), framework, Event::Revocation(notice));
                }
            }
            Some(_) => {
                let tasks = self.agents.rows[agent].live_tasks().cloned().collect();
                self.revoke_for_drain(agent, tasks);
            }
        }
    }

    pub(crate) fn on_drain_timer(&mut self, agent: AgentKey) {
        let waits = self.drain_of(agent).is_some_and(|it| it.deadline.is_none());
        if waits && self.agents.rows[agent].cordoned {
            self.revoke_for_drain(agent, self.deadlocked_executors(agent));
            self.watch_drained_executors(agent);
        } else {
            self.follow_maintenance(agent);
        }
    }

    fn watch_drained_executors(&mut self, agent: AgentKey) {
        if self.agents.rows[agent].executors.is_empty() {
            self.timers.cancel(Timer::Drain(agent));
        } else {
            self.timers.set(Timer::Drain(agent), self.now + EXECUTOR_CHECK_INTERVAL);
        }
    }

    /// The idle executors there of each framework whose tasks wait for an executor, while it has
    /// none that may take them. Such a framework and the drain would wait for each other for ever.
    fn deadlocked_executors(&self, agent: AgentKey) -> Vec<TaskId> {
        let row = &self.agents.rows[agent];
        let busy: BTreeSet<_> =
            row.live_tasks().filter_map(|id| self.tasks.rows[id].record.spec.executor()).collect();
        let is_stuck = |framework: FrameworkKey| {
            let row = &self.frameworks.rows[framework];
            let mut demands = row.demands.values().map(|&demand| &self.demands.rows[demand]);
            let mut agents = row.tasks.iter().filter_map(|id| self.tasks.rows[id].agent);
            demands.any(|demand| demand.waiting && demand.spec.in_executors)
                && !agents.any(|agent| {
                    let agent = &self.agents.rows[agent];
                    !agent.cordoned && agent.executors.contains_key(&framework)
                })
        };
        let stuck = row.executors.iter().filter(|&(&framework, _)| is_stuck(framework));
        stuck.flat_map(|(_, ids)| ids).filter(|id| !busy.contains(id)).cloned().collect()
    }

    fn revoke_for_drain(&mut self, agent: AgentKey, tasks: Vec<TaskId>) {
        let message = format!("agent {} is being drained", self.agents.rows[agent].info.hostname);
        for id in tasks {
            self.revoke_task(&id, Reason::Drained, None, &message);
        }
    }

    /// For each framework with tasks there, while the agent is between a drain's start and deadline.
    pub(crate) fn drain_notices(
        &self,
        agent: AgentKey,
    ) -> BTreeMap<FrameworkKey, RevocationNotice> {
        let (row, mut notices) = (&self.agents.rows[agent], BTreeMap::new());
        let Some(window) =
            self.drain_of(agent).filter(|it| row.cordoned && self.now < it.deadline_or_never())
        else {
            return notices;
        };
        for id in row.live_tasks() {
            let Some(framework) = self.tasks.rows[id].framework else { continue };
            let notice = notices.entry(framework).or_insert_with(|| {
                let mut notice = RevocationNotice::new(RevocationId::of_drain(&row.info.id));
                notice.signal_in = window.deadline_or_never().since(self.now);
                notice.has_deadline = window.deadline.is_some();
                notice.reason = Some(Reason::Drained);
                notice.message = format!("agent {} is being drained", row.info.hostname);
                notice
            });
            notice.tasks.push(id.clone());
        }
        notices
    }
}
