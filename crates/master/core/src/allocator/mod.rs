//! Decides who is offered what. Owns the indexes that make this cheap, and the earmarks.
//!
//! After every pass, no waiting demand fits on any agent. So the next pass need only try the demands
//! that are new against all agents, and the other demands against the agents that have grown.

mod block_on_quota;
mod earmark_limits;
mod earmark_stalls;
mod earmarks;
mod fit;
mod fit_filter;
mod floor;
mod free_index;
mod freed;
mod hints;
mod needs;
mod pass;
mod queue;
mod rank;
mod search;
mod sorted_runs;
mod task_limits;
mod unix_users;
mod usable;

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Quantities;

pub(crate) use self::earmarks::Earmark;
use self::earmarks::Earmarks;
pub(crate) use self::fit::Misfit;
use self::fit_filter::MinNeed;
pub(crate) use self::floor::equal_split;
use self::free_index::{Available, FreeIndex};
use self::freed::Freed;
use self::hints::PlacementHints;
use self::queue::{FairQueue, QueueEntry};
pub(crate) use self::rank::{DominantSet, Rank, dominant_share, fraction, rank};
use self::rank::{NO_DOMINANT, RankBasis};
pub(crate) use self::task_limits::EXECUTORS_PER_TENANT;
pub(crate) use self::unix_users::user_on;
use crate::Core;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, Column, DemandId};
use crate::timers::Timer;

#[derive(Default)]
pub(crate) struct Allocator {
    basis: RankBasis,
    /// Every waiting demand.
    queue: FairQueue,
    waiting: BTreeSet<DemandId>,
    /// The cpus and the memory that waiting demands need, each with how many need that much.
    least_cpus: SmallMap<u64, usize>,
    least_mem: SmallMap<u64, usize>,
    /// Waiting wants that have yet to be tried against all agents.
    unsearched: BTreeSet<DemandId>,
    /// Waiting wants that a quota holds up, under each account that bounds them.
    quota_blocked: BTreeSet<(AccountKey, DemandId)>,
    /// How many kinds of resource were owed to guarantees at the last look.
    owed_kinds: usize,
    /// Declared wants that have waited long enough for an earmark.
    overdue: BTreeSet<DemandId>,
    earmarks: Earmarks,
    /// The tenants for which the progress floor is suspended.
    floor_suspended: BTreeSet<AccountKey>,
    /// Every agent that has something free, or in a ripe offer.
    free_index: FreeIndex,
    /// Agents on which something may fit that did not at the last pass.
    newly_freed: Vec<AgentKey>,
    /// An agent in `newly_freed` counts only while this holds.
    is_newly_freed: Column<bool>,
    freed: Freed,
    hints: PlacementHints,
    /// During a round: the fresh agents on which each open demand has an offer.
    growable: BTreeMap<DemandId, Vec<AgentKey>>,
    /// Waiting wants that have lately had to give up the floor to a rival. See `floor`.
    contested: BTreeSet<DemandId>,
    /// During a round: only the demands that are known to fit somewhere.
    contenders: FairQueue,
    turns: u64,
}

impl Allocator {
    /// A number higher than any before, which breaks ties between equals.
    pub fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    fn take_newly_freed(&mut self) -> Vec<AgentKey> {
        self.newly_freed.retain(|&agent| std::mem::take(&mut self.is_newly_freed[agent]));
        self.newly_freed.sort_unstable();
        std::mem::take(&mut self.newly_freed)
    }
}

impl Core {
    fn entry(&self, demand: DemandId) -> QueueEntry {
        let row = &self.demands.rows[demand];
        let has_floor = self.has_floor(row) && !self.allocator.contested.contains(&demand);
        QueueEntry {
            member: row.member,
            dominant: if has_floor {
                self.allocator.basis.dominant_resource(&row.profile)
            } else {
                NO_DOMINANT
            },
            priority: row.spec.priority,
            last_served: row.last_served,
            need: self.need(demand),
        }
    }

    fn need(&self, key: DemandId) -> MinNeed {
        let (demand, domains) = (&self.demands.rows[key], &self.agents.domains);
        let Available { cpus, mem, scarce, .. } = Available::of(demand.spec.shape.amounts());
        let mut flags = match demand.constraints.narrowest(domains) {
            _ if scarce => fit_filter::SCARCE,
            Some(set) => {
                set.iter().fold(0, |flags, &domain| flags | fit_filter::flag_of(domain, domains))
            }
            None => fit_filter::ANYWHERE,
        };
        if self.allocator.overdue.contains(&key) {
            flags |=
                if demand.earmarks.is_empty() { fit_filter::OVERDUE } else { fit_filter::ALWAYS };
        }
        if demand.open || self.allocator.unsearched.contains(&key) {
            flags |= fit_filter::ALWAYS;
        }
        MinNeed::new(cpus, mem, flags)
    }

    fn requeue(&mut self, demand: DemandId) {
        if self.demands.rows[demand].waiting {
            let entry = self.entry(demand);
            self.allocator.queue.enter(demand, entry, &self.accounts);
        }
    }

    fn update_entry(&mut self, demand: DemandId) {
        let entry = self.entry(demand);
        for queue in [&mut self.allocator.queue, &mut self.allocator.contenders] {
            if queue.entry(demand).is_some() {
                queue.enter(demand, entry, &self.accounts);
            }
        }
    }

    fn send_to_back(&mut self, demand: DemandId, last_served: u64) {
        for queue in [&mut self.allocator.queue, &mut self.allocator.contenders] {
            queue.send_to_back(demand, last_served, &self.accounts);
        }
    }

    /// The demand may have more reason for a turn than its ticket says, or less.
    fn update_need(&mut self, demand: DemandId) {
        if let Some(entry) = self.allocator.queue.entry(demand)
            && let need = self.need(demand)
            && need != entry.need
        {
            self.allocator.queue.enter(demand, QueueEntry { need, ..entry }, &self.accounts);
        }
    }

    pub(crate) fn enqueue_demand(&mut self, demand: DemandId) {
        self.allocator.waiting.insert(demand);
        self.allocator.unsearched.insert(demand);
        self.requeue(demand);
        self.count_shape(demand, true);
        if !self.demands.rows[demand].open {
            self.demands.rows[demand].progress_at = self.now;
            self.review_overdue(demand);
            self.demands.rows[demand].unserved_since = self.now;
            self.review_claimant(demand);
        }
    }

    pub(crate) fn dequeue_demand(&mut self, demand: DemandId) {
        self.drop_earmarks_of(demand);
        self.unblock(demand);
        self.remove_claimant(demand);
        self.allocator.queue.leave(demand, &self.accounts);
        self.allocator.contenders.leave(demand, &self.accounts);
        self.allocator.waiting.remove(&demand);
        self.allocator.contested.remove(&demand);
        self.allocator.unsearched.remove(&demand);
        self.set_overdue(demand, false);
        self.timers.cancel(Timer::Overdue(demand));
        self.count_shape(demand, false);
    }

    fn count_shape(&mut self, demand: DemandId, joins: bool) {
        let shape = self.demands.rows[demand].spec.shape.amounts();
        self.allocator.least_cpus.tally(shape.cpu_millis(), joins);
        self.allocator.least_mem.tally(shape.mem_bytes(), joins);
        self.count_waiting_for(demand, joins);
    }

    fn count_waiting_for(&mut self, demand: DemandId, joins: bool) {
        let row = &self.demands.rows[demand];
        if row.active {
            let ones = row.profile.map(|_, _| 1);
            self.accounts.post(row.member, |account| {
                if joins { account.waiting_for += &ones } else { account.waiting_for -= &ones }
            });
        }
    }

    /// Changes what ranks an open demand.
    pub(crate) fn change_profile(&mut self, demand: DemandId, profile: Quantities, active: bool) {
        let row = &self.demands.rows[demand];
        if row.waiting && (row.profile != profile || row.active != active) {
            self.count_waiting_for(demand, false);
            let row = &mut self.demands.rows[demand];
            (row.profile, row.active) = (profile, active);
            self.count_waiting_for(demand, true);
            self.update_entry(demand);
        }
    }

    /// The demand's place in line from 1, or 0 if it is not waiting, and the length of the line.
    pub(crate) fn queue_position(&self, demand: DemandId) -> (u64, u64) {
        let Allocator { queue, basis, waiting, .. } = &self.allocator;
        let ahead = queue.count_ahead(demand, waiting.iter().copied(), &self.accounts, basis);
        (ahead.map_or(0, |ahead| ahead as u64 + 1), waiting.len() as u64)
    }

    /// Something other than an agent has changed in the demand's favour.
    pub(crate) fn search_again(&mut self, demand: DemandId) {
        if self.demands.rows[demand].waiting {
            self.allocator.unsearched.insert(demand);
        }
    }

    pub(crate) fn account_changed(&mut self, account: AccountKey) {
        self.allocator.queue.touch(account, &self.accounts);
        self.allocator.contenders.touch(account, &self.accounts);
    }

    /// Removes the account unless something keeps it open.
    pub(crate) fn close_account(&mut self, account: AccountKey) {
        // The lines must be done with its key before that is used again.
        self.allocator.queue.reindex(&self.accounts, &self.allocator.basis);
        self.allocator.contenders.reindex(&self.accounts, &self.allocator.basis);
        let chain = self.accounts.chain(account);
        let floor_suspended: Vec<_> =
            chain.filter(|it| self.allocator.floor_suspended.contains(it)).collect();
        self.accounts.close(account);
        for tenant in floor_suspended {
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
        let available = self.available_on(agent);
        self.allocator.free_index.put(agent, available);
        self.allocator.freed.update(agent, available);
        if let Some(earmark) = &self.agents.rows[agent].earmark {
            self.allocator.earmarks.mark_dirty(earmark);
        }
    }

    fn available_on(&self, agent: AgentKey) -> Option<Available> {
        let row = &self.agents.rows[agent];
        let mut available = row.free.amounts().clone();
        available += &row.rescindable;
        (row.is_open() && !available.is_empty()).then(|| Available {
            rescindable: !row.rescindable.is_empty(),
            ..Available::of(&available)
        })
    }

    /// The agent is closed, and is about to move or to be removed.
    pub(crate) fn clear_location(&mut self, agent: AgentKey) {
        self.allocator.free_index.reindex(&self.agents);
        let location = std::mem::take(&mut self.agents.rows[agent].location);
        self.agents.domains.move_out(agent, &location);
    }

    pub(crate) fn agent_freed(&mut self, agent: AgentKey) {
        self.came_free(agent, self.accounts.root);
    }

    /// Something that the account had on the agent can be had by others.
    pub(crate) fn came_free(&mut self, agent: AgentKey, account: AccountKey) {
        self.agent_changed(agent);
        self.quota_freed(account);
        let Allocator { free_index, newly_freed, is_newly_freed, .. } = &mut self.allocator;
        if free_index.has(agent) && !std::mem::replace(&mut is_newly_freed[agent], true) {
            newly_freed.push(agent);
        }
    }

    pub(crate) fn is_newly_freed(&self, agent: AgentKey) -> bool {
        self.allocator.is_newly_freed[agent]
    }

    /// All that has come free on the agent since it had not grown has been taken again.
    pub(crate) fn unmark_freed(&mut self, agent: AgentKey) {
        self.allocator.is_newly_freed[agent] = false;
        self.allocator.newly_freed.pop_if(|last| *last == agent);
    }

    /// Names an index that does not agree with what it is an index of.
    pub(crate) fn inconsistent_index(&self) -> Option<&'static str> {
        let Allocator { queue, contenders, free_index, freed, waiting, overdue, .. } =
            &self.allocator;
        let is_indexed = |(agent, _)| free_index.available(agent) == self.available_on(agent);
        let has_right_entry = |(key, demand): (_, &crate::demands::DemandEntry)| {
            let is_due = |entry: QueueEntry| {
                let (need, reasons) = (self.need(key), fit_filter::ALWAYS | fit_filter::OVERDUE);
                entry.need.amounts == need.amounts
                    && (!overdue.contains(&key) || entry.need.flags & reasons != 0)
            };
            demand.waiting == waiting.contains(&key)
                && queue.entry(key).map_or(!demand.waiting, |it| demand.waiting && is_due(it))
                && contenders.entry(key).is_none()
        };
        let checks = [
            ("the stock", self.agents.rows.iter().all(is_indexed)),
            ("the shelves", free_index.is_consistent(&self.agents)),
            ("the fresh agents", freed.free_index.count() == 0 && freed.agents.is_empty()),
            ("the tickets", self.demands.rows.iter().all(has_right_entry)),
            ("the line", queue.is_consistent(&self.accounts)),
            ("the earmarks", self.are_earmarks_consistent()),
        ];
        checks.into_iter().find(|(_, holds)| !holds).map(|(name, _)| name)
    }
}
