//! Decides who is offered what. Owns the indexes that make this cheap, and the earmarks.
//!
//! After every pass, no waiting want fits on any agent. So the next pass need only try the wants
//! that are new against all agents, and the other wants against the agents that have grown.

mod earmark_places;
mod earmark_stalls;
mod earmarks;
mod fit;
mod floor;
mod fresh;
mod line;
mod needs;
mod pass;
mod places;
mod plans;
mod rank;
mod ranking;
mod room;
mod search;
mod shelves;
mod sieve;
mod throttle;
mod unix_users;

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Quantities;

pub(crate) use self::earmarks::Earmark;
use self::earmarks::Earmarks;
pub(crate) use self::fit::Miss;
pub(crate) use self::floor::equal_split;
use self::fresh::Fresh;
use self::line::{Line, Ticket};
pub(crate) use self::places::EXECUTORS_PER_TENANT;
use self::plans::Plans;
use self::rank::{Basis, NO_LANE};
pub(crate) use self::rank::{Lanes, Rank, dominant_share, fraction, rank};
use self::shelves::{Shelves, Stock};
use self::sieve::Need;
pub(crate) use self::unix_users::user_on;
use crate::Core;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, Column, WantKey};
use crate::timers::Timer;

#[derive(Default)]
pub(crate) struct Allocator {
    basis: Basis,
    /// Every waiting want.
    line: Line,
    waiting: BTreeSet<WantKey>,
    /// The cpus and the memory that waiting wants need, each with how many need that much.
    least_cpus: SmallMap<u64, usize>,
    least_mem: SmallMap<u64, usize>,
    /// Waiting wants that have yet to be tried against all agents.
    unsearched: BTreeSet<WantKey>,
    /// Waiting wants that a quota holds up, under each account that bounds them.
    throttled: BTreeSet<(AccountKey, WantKey)>,
    /// How many kinds of resource were owed to guarantees at the last look.
    owed_kinds: usize,
    /// Declared wants that have waited long enough for an earmark.
    overdue: BTreeSet<WantKey>,
    earmarks: Earmarks,
    /// The tenants for which the progress floor is suspended.
    floorless: BTreeSet<AccountKey>,
    /// Every agent that has something free, or in a ripe offer.
    shelves: Shelves,
    /// Agents on which something may fit that did not at the last pass.
    grown: Vec<AgentKey>,
    /// An agent in `grown` counts only while this holds.
    is_grown: Column<bool>,
    fresh: Fresh,
    plans: Plans,
    /// During a round: the fresh agents on which each open want has an offer.
    growable: BTreeMap<WantKey, Vec<AgentKey>>,
    /// Waiting wants that have lately had to give up the floor to a rival. See `floor`.
    contested: BTreeSet<WantKey>,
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

    fn take_grown(&mut self) -> Vec<AgentKey> {
        self.grown.retain(|&agent| std::mem::take(&mut self.is_grown[agent]));
        self.grown.sort_unstable();
        std::mem::take(&mut self.grown)
    }
}

impl Core {
    fn ticket(&self, want: WantKey) -> Ticket {
        let row = &self.wants.rows[want];
        let has_floor = self.has_floor(row) && !self.allocator.contested.contains(&want);
        Ticket {
            member: row.member,
            lane: if has_floor { self.allocator.basis.lane(&row.profile) } else { NO_LANE },
            priority: row.demand.priority,
            last_served: row.last_served,
            need: self.need(want),
        }
    }

    fn need(&self, key: WantKey) -> Need {
        let (want, sites) = (&self.wants.rows[key], &self.agents.sites);
        let Stock { cpus, mem, scarce, .. } = Stock::of(want.demand.shape.amounts());
        let mut marks = match want.siting.narrowest(sites) {
            _ if scarce => sieve::SCARCE,
            Some(set) => set.iter().fold(0, |marks, &site| marks | sieve::mark_of(site, sites)),
            None => sieve::ANYWHERE,
        };
        if self.allocator.overdue.contains(&key) {
            marks |= if want.earmarks.is_empty() { sieve::OVERDUE } else { sieve::ALWAYS };
        }
        if want.open || self.allocator.unsearched.contains(&key) {
            marks |= sieve::ALWAYS;
        }
        Need::new(cpus, mem, marks)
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
            if line.ticket(want).is_some() {
                line.enter(want, ticket, &self.accounts);
            }
        }
    }

    fn send_to_back(&mut self, want: WantKey, last_served: u64) {
        for line in [&mut self.allocator.line, &mut self.allocator.contenders] {
            line.send_to_back(want, last_served, &self.accounts);
        }
    }

    /// The want may have more reason for a turn than its ticket says, or less.
    fn update_need(&mut self, want: WantKey) {
        if let Some(ticket) = self.allocator.line.ticket(want)
            && let need = self.need(want)
            && need != ticket.need
        {
            self.allocator.line.enter(want, Ticket { need, ..ticket }, &self.accounts);
        }
    }

    pub(crate) fn join_line(&mut self, want: WantKey) {
        self.allocator.waiting.insert(want);
        self.allocator.unsearched.insert(want);
        self.reenter_line(want);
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
        self.allocator.contested.remove(&want);
        self.allocator.unsearched.remove(&want);
        self.set_overdue(want, false);
        self.timers.cancel(Timer::Overdue(want));
        self.count_shape(want, false);
    }

    fn count_shape(&mut self, want: WantKey, joins: bool) {
        let shape = self.wants.rows[want].demand.shape.amounts();
        self.allocator.least_cpus.tally(shape.cpu_millis(), joins);
        self.allocator.least_mem.tally(shape.mem_bytes(), joins);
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
        let chain = self.accounts.chain(account);
        let floorless: Vec<_> = chain.filter(|it| self.allocator.floorless.contains(it)).collect();
        self.accounts.close(account);
        for tenant in floorless {
            if !self.accounts.exists(tenant) {
                self.restore_floor(tenant);
            }
        }
    }

    /// The agent's books have changed, and nothing fits there that did not before.
    pub(crate) fn agent_changed(&mut self, agent: AgentKey) {
        self.count_idle_reservations(agent);
        self.agents.note_change(agent);
        self.note_cluster_change();
        let stock = self.stock_of(agent);
        self.allocator.shelves.put(agent, stock);
        self.allocator.fresh.update(agent, stock);
        if let Some(earmark) = &self.agents.rows[agent].earmark {
            self.allocator.earmarks.stir(earmark);
        }
    }

    fn stock_of(&self, agent: AgentKey) -> Option<Stock> {
        let row = &self.agents.rows[agent];
        let mut stock = row.free.amounts().clone();
        stock += &row.ripe;
        (row.is_open() && !stock.is_empty())
            .then(|| Stock { ripe: !row.ripe.is_empty(), ..Stock::of(&stock) })
    }

    /// The agent is closed, and is about to move or to be removed.
    pub(crate) fn vacate_address(&mut self, agent: AgentKey) {
        self.allocator.shelves.tidy(&self.agents);
        let address = std::mem::take(&mut self.agents.rows[agent].address);
        self.agents.sites.move_out(agent, &address);
    }

    pub(crate) fn agent_grew(&mut self, agent: AgentKey) {
        self.came_free(agent, self.accounts.root);
    }

    /// Something that the account had on the agent can be had by others.
    pub(crate) fn came_free(&mut self, agent: AgentKey, account: AccountKey) {
        self.agent_changed(agent);
        self.wake_throttled(account);
        let Allocator { shelves, grown, is_grown, .. } = &mut self.allocator;
        if shelves.has(agent) && !std::mem::replace(&mut is_grown[agent], true) {
            grown.push(agent);
        }
    }

    pub(crate) fn has_grown(&self, agent: AgentKey) -> bool {
        self.allocator.is_grown[agent]
    }

    /// All that has come free on the agent since it had not grown has been taken again.
    pub(crate) fn forget_growth(&mut self, agent: AgentKey) {
        self.allocator.is_grown[agent] = false;
        self.allocator.grown.pop_if(|last| *last == agent);
    }

    /// Names an index that does not agree with what it is an index of.
    pub(crate) fn unsound_index(&self) -> Option<&'static str> {
        let Allocator { line, contenders, shelves, fresh, waiting, overdue, .. } = &self.allocator;
        let is_stocked = |(agent, _)| shelves.stock(agent) == self.stock_of(agent);
        let is_ticketed = |(key, want): (_, &crate::wants::Want)| {
            let is_due = |ticket: Ticket| {
                let (need, reasons) = (self.need(key), sieve::ALWAYS | sieve::OVERDUE);
                ticket.need.amounts == need.amounts
                    && (!overdue.contains(&key) || ticket.need.marks & reasons != 0)
            };
            want.waiting == waiting.contains(&key)
                && line.ticket(key).map_or(!want.waiting, |it| want.waiting && is_due(it))
                && contenders.ticket(key).is_none()
        };
        let checks = [
            ("the stock", self.agents.rows.iter().all(is_stocked)),
            ("the shelves", shelves.is_sound(&self.agents)),
            ("the fresh agents", fresh.shelves.count() == 0 && fresh.agents.is_empty()),
            ("the tickets", self.wants.rows.iter().all(is_ticketed)),
            ("the line", line.is_sound(&self.accounts)),
            ("the earmarks", self.are_earmarks_sound()),
        ];
        checks.into_iter().find(|(_, holds)| !holds).map(|(name, _)| name)
    }
}
