//! The agents on which something had come free when a round began. A demand that was already tried
//! in an earlier round can fit only on these.

use super::fit_filter::FitFilter;
use super::free_index::{Available, FreeIndex};
use crate::state::Agents;
use crate::table::AgentKey;

/// The fit filter is rebuilt once the effort since a change exceeds the number of freed agents.
pub(crate) const EFFORT_OF_A_PLACEMENT: usize = 8;

pub(crate) const EFFORT_OF_A_MISFIT: usize = 64;

#[derive(Default)]
pub(crate) struct Freed {
    pub free_index: FreeIndex,
    /// Some of them may have nothing left by now.
    pub agents: Vec<AgentKey>,
    /// It may still count what has since been given away.
    pub fit_filter: FitFilter,
    /// The effort spent since the fit filter became out of date. `None` while it is current.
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
