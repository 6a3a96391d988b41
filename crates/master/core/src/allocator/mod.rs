//! Decides who is offered what. Owns the indexes that make this cheap, and nothing else.
//!
//! After every pass, no waiting want fits on any agent. So the next pass need only try the wants
//! that are new against all agents, and the other wants against the agents that have grown.

mod fit;
mod line;
mod pass;
mod rank;
mod search;
mod shelves;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use self::fit::Miss;
use self::line::{Line, Ticket};
use self::rank::Basis;
pub(crate) use self::rank::dominant_share;
use self::shelves::Shelves;
use crate::Core;
use crate::table::{AccountKey, AgentKey, WantKey};

#[derive(Default)]
pub(crate) struct Allocator {
    basis: Basis,
    /// Every waiting want.
    line: Line,
    waiting: BTreeSet<WantKey>,
    /// The cpus and the memory that waiting wants need, each with how many need that much.
    least_cpus: BTreeMap<u64, usize>,
    least_mem: BTreeMap<u64, usize>,
    /// Waiting wants that have yet to be tried against all agents.
    unsearched: BTreeSet<WantKey>,
    /// Every agent that has something to offer.
    shelves: Shelves,
    /// Agents on which something may fit that did not at the last pass.
    grown: BTreeSet<AgentKey>,
    /// During a pass: the agents that had grown at its start.
    fresh: Shelves,
    /// During a pass: only the wants that are known to fit somewhere.
    contenders: Line,
    turns: u64,
}

impl Allocator {
    /// A number higher than any before, which breaks ties between equals.
    pub fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }
}

fn tally(counts: &mut BTreeMap<u64, usize>, amount: u64, joins: bool) {
    let count = counts.entry(amount).or_default();
    *count = if joins { *count + 1 } else { *count - 1 };
    if *count == 0 {
        counts.remove(&amount);
    }
}

impl Core {
    fn ticket(&self, want: WantKey) -> Ticket {
        let row = &self.wants.rows[want];
        Ticket {
            member: row.member,
            lane: self.allocator.basis.lane(row.demand.shape.amounts()),
            priority: row.demand.priority,
            last_served: row.last_served,
        }
    }

    pub(crate) fn join_line(&mut self, want: WantKey) {
        let ticket = self.ticket(want);
        self.allocator.line.enter(want, ticket, &self.accounts);
        self.allocator.waiting.insert(want);
        self.allocator.unsearched.insert(want);
        self.count_shape(want, true);
    }

    pub(crate) fn leave_line(&mut self, want: WantKey) {
        self.allocator.line.leave(want, &self.accounts);
        self.allocator.contenders.leave(want, &self.accounts);
        self.allocator.waiting.remove(&want);
        self.allocator.unsearched.remove(&want);
        self.count_shape(want, false);
    }

    fn count_shape(&mut self, want: WantKey, joins: bool) {
        let row = &self.wants.rows[want];
        let shape = row.demand.shape.amounts();
        tally(&mut self.allocator.least_cpus, shape.cpu_millis(), joins);
        tally(&mut self.allocator.least_mem, shape.mem_bytes(), joins);
        self.accounts.count_want(row.member, shape, joins);
    }

    /// Something other than an agent has changed in the want's favour.
    pub(crate) fn search_again(&mut self, want: WantKey) {
        if self.wants.rows[want].waiting {
            self.allocator.unsearched.insert(want);
        }
    }

    pub(crate) fn holdings_changed(&mut self, member: AccountKey) {
        self.allocator.line.touch(member, &self.accounts);
        self.allocator.contenders.touch(member, &self.accounts);
    }

    pub(crate) fn close_account(&mut self, account: AccountKey) {
        // The lines must be done with its key before that is used again.
        self.allocator.line.settle(&self.accounts, &self.allocator.basis);
        self.allocator.contenders.settle(&self.accounts, &self.allocator.basis);
        self.accounts.close(account);
    }

    /// Nothing fits on the agent that did not before.
    pub(crate) fn agent_shrank(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let stock =
            Some(row.free.amounts()).filter(|free| row.session.is_some() && !free.is_empty());
        self.allocator.shelves.put(agent, stock);
        if self.allocator.fresh.has(agent) {
            self.allocator.fresh.put(agent, stock);
        }
    }

    pub(crate) fn agent_grew(&mut self, agent: AgentKey) {
        self.agent_shrank(agent);
        if self.allocator.shelves.has(agent) {
            self.allocator.grown.insert(agent);
        }
    }
}
