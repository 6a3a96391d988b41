//! The agents on which something had come free when a round began. A demand that was already tried
//! in an earlier round can fit only on these.

use super::fit_filter::FitFilter;
use super::free_index::{Available, FreeIndex};
use crate::state::Agents;
use crate::table::AgentKey;

/// The rough cost of a turn that places a task, in units of one visit to an agent. See
/// [`Freed::add_effort`].
pub(crate) const EFFORT_OF_A_PLACEMENT: usize = 8;

/// The same for a turn in which the demand passed the fit filter, and then fitted nowhere.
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

    /// Counts work that was done with an outdated fit filter, which lets through demands that no
    /// longer fit. Rebuilding the filter visits every freed agent, so this rebuilds it only once
    /// the work adds up to that many visits.
    pub fn add_effort(&mut self, more: usize) {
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
