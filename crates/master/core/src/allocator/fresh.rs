//! The agents that had grown at the start of a round, which are all that an old want can fit on.

use super::shelves::{Shelves, Stock};
use super::sieve::Sieve;
use crate::agents::Agents;
use crate::table::AgentKey;

/// The sieve is made anew once this much effort has been spent for each agent that it covers.
pub(crate) const EFFORT_OF_A_PLACEMENT: usize = 8;
pub(crate) const EFFORT_OF_A_MISS: usize = 64;

#[derive(Default)]
pub(crate) struct Fresh {
    pub shelves: Shelves,
    /// Some may since have run out.
    pub agents: Vec<AgentKey>,
    /// It may still count what has since been given away.
    pub sieve: Sieve,
    /// Since the sieve was made, if any agent has changed.
    effort: Option<usize>,
}

impl Fresh {
    pub fn add(&mut self, agent: AgentKey, stock: Stock, agents: &Agents) {
        if !self.shelves.has(agent) {
            self.agents.push(agent);
            self.shelves.put(agent, Some(stock));
            self.sieve.add(stock);
            if agents.sites.any_named() {
                self.sieve.add_address(&agents.rows[agent].address, &agents.sites);
            }
        }
    }

    pub fn update(&mut self, agent: AgentKey, stock: Option<Stock>) {
        if !self.agents.is_empty() && self.shelves.has(agent) {
            self.shelves.put(agent, stock);
            stock.into_iter().for_each(|stock| self.sieve.add(stock));
            self.effort.get_or_insert(0);
        }
    }

    pub fn spend(&mut self, more: usize) {
        let Some(effort) = &mut self.effort else { return };
        *effort += more;
        if *effort >= self.agents.len() {
            self.effort = None;
            self.sieve.clear_amounts();
            self.agents.retain(|&agent| {
                self.shelves.stock(agent).inspect(|&stock| self.sieve.add(stock)).is_some()
            });
        }
    }

    pub fn clear(&mut self, agents: &Agents) {
        self.agents.drain(..).for_each(|agent| self.shelves.put(agent, None));
        self.shelves.tidy(agents);
        self.sieve.clear();
        self.effort = None;
    }
}
