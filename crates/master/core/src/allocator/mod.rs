//! Decides who is offered what. Owns the indexes that make this cheap, and the earmarks.
//!
//! After every pass, no waiting want fits on any agent. So the next pass need only try the wants
//! that are new against all agents, and the other wants against the agents that have grown.

mod earmarks;
mod fit;
mod line;
mod needs;
mod pass;
mod rank;
mod room;
mod search;
mod shelves;
mod throttle;

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Quantities;

pub(crate) use self::earmarks::Earmark;
pub(crate) use self::fit::Miss;
use self::line::{Line, Ticket};
use self::rank::Basis;
pub(crate) use self::rank::{Rank, dominant_share, rank};
use self::shelves::Shelves;
use crate::Core;
use crate::table::{AccountKey, AgentKey, WantKey, tally};
use crate::timers::Timer;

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
    /// Waiting wants that a quota holds up, under each account that bounds them.
    throttled: BTreeSet<(AccountKey, WantKey)>,
    /// How many kinds of resource were owed to guarantees at the last look.
    owed_kinds: usize,
    /// Declared wants that have waited long enough for an earmark.
    overdue: BTreeSet<WantKey>,
    /// The agents that have an earmark, the oldest first.
    earmarked: Vec<AgentKey>,
    /// Every agent that has something free, or in a ripe offer.
    shelves: Shelves,
    /// Agents on which something may fit that did not at the last pass.
    grown: BTreeSet<AgentKey>,
    /// During a round: the agents that had grown at its start.
    fresh: Shelves,
    /// During a round: the fresh agents on which each open want has an offer.
    growable: BTreeMap<WantKey, Vec<AgentKey>>,
    /// During a round: only the wants that are known to fit somewhere.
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

impl Core {
    fn ticket(&self, want: WantKey) -> Ticket {
        let row = &self.wants.rows[want];
        Ticket {
            member: row.member,
            lane: self.allocator.basis.lane(&row.profile),
            priority: row.demand.priority,
            last_served: row.last_served,
        }
    }

    fn reenter_line(&mut self, want: WantKey) {
        if self.wants.rows[want].waiting {
            let ticket = self.ticket(want);
            self.allocator.line.enter(want, ticket, &self.accounts);
        }
    }

    fn update_ticket(&mut self, want: WantKey) {
        let ticket = self.ticket(want);
        for line in [&mut self.allocator.line, &mut self.allocator.contenders] {
            if line.has(want) {
                line.enter(want, ticket, &self.accounts);
            }
        }
    }

    pub(crate) fn join_line(&mut self, want: WantKey) {
        self.reenter_line(want);
        self.allocator.waiting.insert(want);
        self.allocator.unsearched.insert(want);
        self.count_shape(want, true);
        if !self.wants.rows[want].open {
            self.wants.rows[want].progress_at = self.now;
            self.review_overdue(want);
            self.wants.rows[want].unserved_since = self.now;
            self.review_claim(want);
        }
    }

    pub(crate) fn leave_line(&mut self, want: WantKey) {
        self.drop_earmarks_of(want);
        self.unthrottle(want);
        self.end_claim(want);
        self.allocator.line.leave(want, &self.accounts);
        self.allocator.contenders.leave(want, &self.accounts);
        self.allocator.waiting.remove(&want);
        self.allocator.unsearched.remove(&want);
        self.allocator.overdue.remove(&want);
        self.timers.cancel(Timer::Overdue(want));
        self.count_shape(want, false);
    }

    fn count_shape(&mut self, want: WantKey, joins: bool) {
        let shape = self.wants.rows[want].demand.shape.amounts();
        tally(&mut self.allocator.least_cpus, shape.cpu_millis(), joins);
        tally(&mut self.allocator.least_mem, shape.mem_bytes(), joins);
        self.count_stake(want, joins);
    }

    fn count_stake(&mut self, want: WantKey, joins: bool) {
        let row = &self.wants.rows[want];
        if row.keen {
            let ones = row.profile.map(|_, _| 1);
            self.accounts.post(row.member, |account| {
                if joins { account.wanting += &ones } else { account.wanting -= &ones }
            });
        }
    }

    /// Changes what ranks an open want.
    pub(crate) fn change_profile(&mut self, want: WantKey, profile: Quantities, keen: bool) {
        let row = &self.wants.rows[want];
        if row.waiting && (row.profile != profile || row.keen != keen) {
            self.count_stake(want, false);
            let row = &mut self.wants.rows[want];
            (row.profile, row.keen) = (profile, keen);
            self.count_stake(want, true);
            self.update_ticket(want);
        }
    }

    /// The want's place in line from 1, or 0 if it is not waiting, and the length of the line.
    pub(crate) fn place_in_line(&self, want: WantKey) -> (u64, u64) {
        let Allocator { line, basis, waiting, .. } = &self.allocator;
        let ahead = line.count_ahead(want, waiting.iter().copied(), &self.accounts, basis);
        (ahead.map_or(0, |ahead| ahead as u64 + 1), waiting.len() as u64)
    }

    /// Something other than an agent has changed in the want's favour.
    pub(crate) fn search_again(&mut self, want: WantKey) {
        if self.wants.rows[want].waiting {
            self.allocator.unsearched.insert(want);
        }
    }

    pub(crate) fn holdings_changed(&mut self, account: AccountKey) {
        self.allocator.line.touch(account, &self.accounts);
        self.allocator.contenders.touch(account, &self.accounts);
    }

    /// Removes the account unless something keeps it open.
    pub(crate) fn close_account(&mut self, account: AccountKey) {
        // The lines must be done with its key before that is used again.
        self.allocator.line.settle(&self.accounts, &self.allocator.basis);
        self.allocator.contenders.settle(&self.accounts, &self.allocator.basis);
        self.accounts.close(account);
    }

    /// The agent's books have changed, and nothing fits there that did not before.
    pub(crate) fn agent_changed(&mut self, agent: AgentKey) {
        self.count_idle_reservations(agent);
        self.agents.note_change(agent);
        self.note_cluster_change();
        let row = &self.agents.rows[agent];
        let mut stock = row.free.amounts().clone();
        stock += &row.ripe;
        let stock = Some(&stock).filter(|stock| row.is_open() && !stock.is_empty());
        self.allocator.shelves.put(agent, stock);
        if self.allocator.fresh.has(agent) {
            self.allocator.fresh.put(agent, stock);
        }
    }

    pub(crate) fn agent_grew(&mut self, agent: AgentKey) {
        self.came_free(agent, self.accounts.root);
    }

    /// Something that the account had on the agent can be had by others.
    pub(crate) fn came_free(&mut self, agent: AgentKey, account: AccountKey) {
        self.agent_changed(agent);
        self.wake_throttled(account);
        if self.allocator.shelves.has(agent) {
            self.allocator.grown.insert(agent);
        }
    }
}
