//! The maintenance that operators have ordered for each agent: a cordon, a drain, or gone for good.
//! `handlers::maintenance` carries the orders out.

use std::collections::BTreeMap;

use allot_model::records::RecordKey;
use allot_model::{
    AgentId, DrainWindow, Maintenance, MaintenanceKind, Outcome, Reason, Refusal, RefusalKind,
    RevocationId, RevocationNotice, TaskEvent,
};

use crate::state::State;
use crate::table::{AgentKey, FrameworkKey};

pub(crate) fn gone_refusal(id: &AgentId) -> Refusal {
    let message = format!(
        "an operator has marked agent {id} as gone; to join again, give it an empty data directory"
    );
    Refusal::new(RefusalKind::Gone, message)
}

impl State {
    pub fn is_gone(&self, id: &AgentId) -> bool {
        self.agents.maintenance.get(id).is_some_and(|it| it.kind == MaintenanceKind::Gone)
    }

    pub fn drain_of(&self, agent: AgentKey) -> Option<DrainWindow> {
        match self.agents.maintenance.get(&self.agents.rows[agent].info.id)?.kind {
            MaintenanceKind::Drain(window) => Some(window),
            MaintenanceKind::Cordon | MaintenanceKind::Gone => None,
        }
    }

    /// Stores the agent's maintenance. The agent need not be known.
    pub fn put_maintenance(&mut self, id: &AgentId, maintenance: Option<Maintenance>) {
        if let Some(maintenance) = maintenance {
            self.store_maintenance(id.clone(), maintenance.clone());
            self.agents.maintenance.insert(id.clone(), maintenance);
        } else {
            self.gate.delete(RecordKey::Maintenance(id.clone()));
            self.agents.maintenance.remove(id);
        }
    }

    /// Closes the agent to new tasks if it is cordoned or its drain has begun, and opens it if not.
    pub fn update_cordon(&mut self, agent: AgentKey) {
        let has_begun = self.drain_of(agent).is_none_or(|it| it.start <= self.now);
        let row = &mut self.agents.rows[agent];
        row.cordoned = has_begun && self.agents.maintenance.contains_key(&row.info.id);
        if row.cordoned {
            self.withdraw_from_offer(agent, "its agent is cordoned");
        }
        self.agent_freed(agent);
    }

    pub fn remove_for_good(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let refusal = gone_refusal(&row.info.id);
        let message = format!("an operator has marked agent {} as gone", row.info.hostname);
        if let Some(session) = row.session {
            self.close_when_durable(session, refusal);
        }
        self.agents.set_awaited(agent, false);
        self.uncount_agent(agent);
        self.advance_all_on(agent, TaskEvent::Ended(Outcome::Lost), Reason::AgentGone, &message);
        self.remove_agent(agent);
    }

    /// A notice for each framework with tasks on the agent, between a drain's start and its
    /// deadline.
    pub fn drain_notices(&self, agent: AgentKey) -> BTreeMap<FrameworkKey, RevocationNotice> {
        let row = &self.agents.rows[agent];
        let mut notices = BTreeMap::new();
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
