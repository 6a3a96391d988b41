//! The agents that had grown at the start of a round, which are all that an old demand can fit on.

use super::fit_filter::FitFilter;
use super::free_index::{Available, FreeIndex};
use crate::agents::Agents;
use crate::table::AgentKey;

/// The sieve is made anew once this much effort has been spent for each agent that it covers.
pub(crate) const EFFORT_OF_A_PLACEMENT: usize = 8;
pub(crate) const EFFORT_OF_A_MISFIT: usize = 64;

#[derive(Default)]
pub(crate) struct Freed {
    pub free_index: FreeIndex,
    /// Some may since have run out.
    pub agents: Vec<AgentKey>,
    /// It may still count what has since been given away.
    pub fit_filter: FitFilter,
    /// Since the sieve was made, if any agent has changed.
    effort: Option<usize>,
}

impl Freed {
    pub fn add(&mut self, agent: AgentKey, available: Available, agents: &Agents) {
        if !self.free_index.has(agent) {
            self.agents.push(agent);
            self.free_index.put(agent, Some(available));
            self.fit_filter.add(available);
            if agents.domains.any_named() {
                self.fit_filter.add_location(&agents.rows[agent].location, &agents.domains);
            }
        }
    }

    pub fn update(&mut self, agent: AgentKey, available: Option<Available>) {
        if !self.agents.is_empty() && self.free_index.has(agent) {
            self.free_index.put(agent, available);
            available.into_iter().for_each(|available| self.fit_filter.add(available));
            self.effort.get_or_insert(0);
        }
    }

    pub fn spend(&mut self, more: usize) {
        let Some(effort) = &mut self.effort else { return };
        *effort += more;
        if *effort >= self.agents.len() {
            self.effort = None;
            self.fit_filter.clear_amounts();
            self.agents.retain(|&agent| {
                self.free_index
                    .available(agent)
                    .inspect(|&available| self.fit_filter.add(available))
                    .is_some()
            });
        }
    }

    pub fn clear(&mut self, agents: &Agents) {
        self.agents.drain(..).for_each(|agent| self.free_index.put(agent, None));
        self.free_index.reindex(agents);
        self.fit_filter.clear();
        self.effort = None;
    }
}
