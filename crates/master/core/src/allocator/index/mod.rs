//! Indexes of the agents, which let a search skip those that have too little.

pub(super) mod fit_filter;
pub(super) mod free_index;
pub(super) mod freed;
mod hints;

use self::free_index::FreeIndex;
use self::freed::Freed;
use self::hints::PlacementHints;
use crate::state::State;
use crate::table::AgentKey;

#[derive(Default)]
pub(crate) struct AgentIndex {
    /// Every agent that has something free, or in a rescindable offer.
    pub free_index: FreeIndex,
    pub freed: Freed,
    pub hints: PlacementHints,
}

impl AgentIndex {
    pub fn add_freed(&mut self, state: &State, agents: &[AgentKey]) {
        for &agent in agents {
            if let Some(available) = self.free_index.available(agent) {
                self.freed.add(agent, available, state.agents());
            }
        }
    }
}
