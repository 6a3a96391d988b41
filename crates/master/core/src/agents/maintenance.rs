//! What operators decide about agents: cordons, drains, and that one is gone for good.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::{Record, RecordKey};
use allot_model::scheduler::Event;
use allot_model::{
    AgentId, Invalid, Maintenance, MaintenanceKind, Outcome, Reason, Refusal, RefusalKind,
    RevocationId, RevocationNotice, TaskEvent, limits,
};

use crate::table::{AgentKey, FrameworkKey};
use crate::timers::Timer;
use crate::{Core, MaintenanceAction};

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
                let span = deadline.unwrap_or(self.settings.notice());
                self.check_drain(&agents, start_in, span)?;
                let start = self.now + start_in;
                Some(MaintenanceKind::Drain { start, deadline: start + span })
            }
            MaintenanceAction::DrainBetween { start, deadline } => {
                self.check_drain(&agents, start.since(self.now), deadline.since(start))?;
                Some(MaintenanceKind::Drain { start, deadline: deadline.max(start) })
            }
            MaintenanceAction::Gone { force } => match connected.next().filter(|_| !force) {
                None => Some(MaintenanceKind::Gone),
                Some(agent) => {
                    let message = format!(
                        "agent {} is connected; drain it and stop it, or force this and lose its tasks",
                        agent.info.hostname
                    );
                    return Err(Refusal::new(RefusalKind::Conflict, message));
                }
            },
        };
        let maintenance = kind.map(|kind| Maintenance { kind, reason });
        Ok(agents.into_iter().map(|agent| self.maintain(agent, maintenance.clone())).collect())
    }

    fn check_drain(
        &self,
        agents: &BTreeSet<AgentKey>,
        start_in: Duration,
        span: Duration,
    ) -> Result<(), Refusal> {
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
            Some(MaintenanceKind::Drain { .. }) => "to_be_drained",
            Some(MaintenanceKind::Gone) => "gone",
        };
        self.log_agent(agent, what, &reason.unwrap_or_default());
        for (framework, notice) in self.drain_notices(agent) {
            self.tell(framework, Event::Revocation(RevocationNotice::new(notice.id)));
        }
        match maintenance {
            Some(maintenance) => {
                self.out.put(Record::Maintenance(id.clone(), maintenance.clone()));
                self.agents.maintenance.insert(id.clone(), maintenance);
            }
            None => {
                self.out.delete(RecordKey::Maintenance(id.clone()));
                self.agents.maintenance.remove(&id);
            }
        }
        if kind == Some(MaintenanceKind::Gone) {
            self.remove_for_good(agent);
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

    pub(crate) fn drain_of(
        &self,
        agent: AgentKey,
    ) -> Option<(allot_model::Time, allot_model::Time)> {
        match self.agents.maintenance.get(&self.agents.rows[agent].info.id)?.kind {
            MaintenanceKind::Drain { start, deadline } => Some((start, deadline)),
            MaintenanceKind::Cordon | MaintenanceKind::Gone => None,
        }
    }

    /// Does what the agent's maintenance calls for by now, and sets the timer for the rest.
    pub(crate) fn follow_maintenance(&mut self, agent: AgentKey) {
        let drain = self.drain_of(agent);
        let row = &mut self.agents.rows[agent];
        row.cordoned = self.agents.maintenance.contains_key(&row.info.id)
            && drain.is_none_or(|(start, _)| start <= self.now);
        if row.cordoned {
            self.withdraw_from_offer(agent, "its agent is cordoned");
        }
        self.agent_grew(agent);
        match drain {
            None => self.timers.cancel(Timer::Drain(agent)),
            Some((start, _)) if self.now < start => self.timers.set(Timer::Drain(agent), start),
            Some((_, deadline)) if self.now < deadline => {
                self.timers.set(Timer::Drain(agent), deadline);
                for (framework, notice) in self.drain_notices(agent) {
                    self.tell_after(self.out.written(), framework, Event::Revocation(notice));
                }
            }
            Some(_) => {
                let message =
                    format!("agent {} is being drained", self.agents.rows[agent].info.hostname);
                for id in self.agents.rows[agent].live_tasks().cloned().collect::<Vec<_>>() {
                    self.revoke_task(&id, Reason::Drained, None, &message);
                }
            }
        }
    }

    /// For each framework with tasks there, while the agent is between a drain's start and deadline.
    pub(crate) fn drain_notices(
        &self,
        agent: AgentKey,
    ) -> BTreeMap<FrameworkKey, RevocationNotice> {
        let (row, mut notices) = (&self.agents.rows[agent], BTreeMap::new());
        let Some((_, deadline)) =
            self.drain_of(agent).filter(|&(_, at)| row.cordoned && self.now < at)
        else {
            return notices;
        };
        for id in row.live_tasks() {
            let Some(framework) = self.tasks.rows[id].framework else { continue };
            let notice = notices.entry(framework).or_insert_with(|| {
                let mut notice = RevocationNotice::new(RevocationId::of_drain(&row.info.id));
                (notice.signal_in, notice.reason) =
                    (deadline.since(self.now), Some(Reason::Drained));
                notice.message = format!("agent {} is being drained", row.info.hostname);
                notice
            });
            notice.tasks.push(id.clone());
        }
        notices
    }
}
