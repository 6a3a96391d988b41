//! The agents, devices and ports that a demand currently avoids. The `avoidance` module works them
//! out.

use allot_model::{AgentId, Resources, Time};
use foldhash::HashMap;

use super::DemandEntry;
use super::failures::Suspect;
use crate::state::{Agent, State};
use crate::table::{AgentKey, DemandId};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Degree {
    #[default]
    Allowed,
    Avoided,
    Excluded,
}

/// How far a demand avoids one agent.
#[derive(Default)]
pub(crate) struct AgentAvoidance {
    pub degree: Degree,
    /// Of two avoided agents, the one with the lower value is used first: whether it is failing,
    /// how recent it is in the demand's own list, and the time of the last failure.
    pub avoidance_order: (bool, usize, Time),
    /// Single devices and ports, each with its failures in a row and the time of the last.
    pub avoided_parts: Vec<(u32, Time, Resources)>,
    pub excluded_parts: Resources,
    /// Whether something here is failing, and is due for a *probe*: one task to see if it
    /// recovered.
    pub is_probe_due: bool,
}

impl AgentAvoidance {
    pub fn excludes_anything(&self) -> bool {
        self.degree == Degree::Excluded || !self.excluded_parts.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Avoidance {
    pub entries: HashMap<AgentId, AgentAvoidance>,
    /// The avoided agents, in the order in which to fall back on them. They are kept by id, because
    /// an agent gets a new key when it is lost and registers again.
    pub fallbacks: Vec<AgentId>,
    /// When the demand's list last gained an agent, or the demand was last served elsewhere.
    pub waiting_since: Time,
}

impl DemandEntry {
    #[inline]
    pub fn entry(&self, agent: &Agent) -> Option<&AgentAvoidance> {
        self.avoidance.as_ref()?.entries.get(&agent.info.id)
    }

    #[inline]
    pub fn avoids(&self, agent: &Agent) -> bool {
        self.entry(agent).is_some_and(|it| it.degree != Degree::Allowed)
    }

    #[inline]
    pub fn excludes(&self, agent: &Agent) -> bool {
        self.entry(agent).is_some_and(|it| it.degree == Degree::Excluded)
    }

    /// The devices and ports that it does not take on the agent, if there are any.
    pub fn excluded_parts(&self, agent: &Agent) -> Option<&Resources> {
        self.entry(agent).map(|it| &it.excluded_parts).filter(|parts| !parts.is_empty())
    }

    /// The pool without the avoided devices and ports, as far as `request` still fits. The worst go
    /// first.
    pub fn preferred_pool(
        &self,
        agent: &Agent,
        pool: &Resources,
        request: &Resources,
    ) -> Option<Resources> {
        let parts = &self.entry(agent)?.avoided_parts;
        Some(parts.iter().rev().fold(pool.clone(), |pool, (_, _, part)| {
            Some(pool.without(part)).filter(|less| request.fits_within(less)).unwrap_or(pool)
        }))
    }
}

impl State {
    /// Replaces the framework's own list of agents to avoid.
    pub fn set_avoid_list(&mut self, key: DemandId, agents: Vec<AgentId>) {
        let demand = &mut self.demands.rows[key];
        let old = std::mem::replace(&mut demand.spec.avoid, agents);
        if let Some(avoidance) = &mut demand.avoidance
            && demand.spec.avoid.iter().any(|agent| !old.contains(agent))
        {
            avoidance.waiting_since = self.now;
        }
    }

    pub fn take_avoidance(&mut self, key: DemandId) -> Option<Box<Avoidance>> {
        self.demands.rows[key].avoidance.take()
    }

    /// `is_eased` says whether something that was excluded may now be used.
    pub fn set_avoidance(&mut self, key: DemandId, avoidance: Avoidance, is_eased: bool) {
        self.demands.rows[key].avoidance =
            (!avoidance.entries.is_empty()).then(|| Box::new(avoidance));
        if is_eased {
            self.retry_demand(key);
            self.changes.cluster_changed = true;
        }
    }

    /// Notes that the demand was offered `given` on the agent. Returns whether that was a probe of
    /// something that has been failing.
    pub fn note_served(&mut self, key: DemandId, agent: AgentKey, given: &Resources) -> bool {
        let demand = &mut self.demands.rows[key];
        let Some(avoidance) = &mut demand.avoidance else { return false };
        let id = &self.agents.rows[agent].info.id;
        let entry = avoidance.entries.get(id);
        if entry.is_none_or(|it| it.degree == Degree::Allowed) {
            avoidance.waiting_since = self.now;
        }
        if entry.is_some_and(|it| it.is_probe_due)
            && let Some(history) =
                self.frameworks.rows[demand.framework].failures.get_mut(&demand.spec.key)
        {
            let here = history.streaks.range_mut((id.clone(), Suspect::Agent)..);
            for ((_, part), streak) in here.take_while(|((other, _), _)| other == id) {
                let is_due = streak.failing_since.is_some() && streak.next_probe_at <= self.now;
                if is_due && part.resources().fits_within(given) {
                    streak.schedule_probe(self.now);
                }
            }
            return true;
        }
        false
    }
}
