//! Moves resources between free, offered, claimed and used. Each move updates the agent, the
//! accounts and the cluster's totals together. No other module changes those sums.
//!
//! To *book* resources is to take them from an agent's free resources, for an offer, a claim or a
//! task. To *count* an agent is to add its resources to the cluster's totals, and book its tasks.
//! Every agent is counted except while it is unreachable, or is being counted afresh.

use std::borrow::Cow;

use allot_model::records::TaskRecord;
use allot_model::{OverheadPolicy, Quantities, Resources, TaskId, TaskKind, Time};

use super::changes::StateChange;
use super::{State, VolumeKey};
use crate::table::{AccountKey, AgentKey};

/// Sums over the *counted* agents, which are all but the unreachable ones.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub total: Quantities,
    /// Includes the overhead.
    pub used: Quantities,
    pub overhead: Quantities,
    pub overcommitted: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub free: Quantities,
    /// What is free, on an open agent, and not reserved. Only this can go to meet a guarantee.
    pub spare: Quantities,
    pub closed: Closed,
}

/// What is free on closed agents, and so of no use to anyone. It is a part of `free`.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Closed {
    pub all: Quantities,
    pub unreserved: Quantities,
}

impl Totals {
    /// What tasks hold or can be given. Shares are fractions of this. What still runs on a closed
    /// agent is included, so that no share is above one.
    pub fn in_service(&self) -> Cow<'_, Quantities> {
        if self.closed.all.is_empty() {
            Cow::Borrowed(&self.total)
        } else {
            Cow::Owned(self.total.beyond(&self.closed.all))
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Booking {
    Offer,
    Claim,
}

/// Some of one agent's resources, as given to an offer or a claim.
#[derive(Clone, Default)]
pub(crate) struct Allotment {
    pub resources: Resources,
    /// The part that is executor overhead and counts toward no quota.
    pub uncharged: Quantities,
}

impl From<Resources> for Allotment {
    fn from(resources: Resources) -> Self {
        Self { resources, uncharged: Quantities::default() }
    }
}

impl Allotment {
    /// The allotment cut down to `resources`. It keeps as much of its uncharged overhead as fits.
    pub fn narrowed_to(&self, resources: Resources) -> Self {
        Self { uncharged: self.uncharged.least(resources.amounts()), resources }
    }
}

/// The resources of one task that has not ended.
#[derive(Default)]
pub(crate) struct Allocation {
    /// `None` for an *orphan*: a task that the master does not know, and is having killed.
    pub member: Option<AccountKey>,
    /// Includes the overhead.
    pub needs: Resources,
    /// As it was at the launch, whatever the settings are now.
    pub overhead: Quantities,
    /// In place of `overhead`, if the task overcommits its overhead.
    pub overcommitted: Quantities,
    pub policy: OverheadPolicy,
    pub priority: i32,
    /// See [`at_risk_since`].
    pub at_risk_since: Option<Time>,
    pub in_executor: bool,
    /// Whether it is being killed.
    pub terminating: bool,
    /// What was taken from the agent's free pool for it: `needs`, unless the agent is overbooked.
    pub booked: Resources,
    /// The volumes that it mounts, each with whether it may write.
    pub volumes: Vec<(VolumeKey, bool)>,
}

/// Since when a task has made progress that revoking it would lose. An executor makes none itself.
pub(super) fn at_risk_since(record: &TaskRecord) -> Option<Time> {
    let is_at_risk = !record.spec.checkpoints && record.spec.kind != TaskKind::Executor;
    is_at_risk.then_some(record.launched_at)
}

impl Allocation {
    pub fn of(record: &TaskRecord, member: AccountKey) -> Self {
        let mut needs = record.resources.clone();
        let policy = record.overhead_policy;
        let (overhead, overcommitted) = if record.spec.policy().overcommits_overhead {
            (Quantities::default(), record.overhead.clone())
        } else {
            (record.overhead.clone(), Quantities::default())
        };
        needs += &policy.added(&overhead).into();
        let volumes = record.spec.volumes().into_iter();
        Self {
            volumes: volumes
                .map(|it| ((record.principal.clone(), it.name), !it.read_only))
                .collect(),
            member: Some(member),
            needs,
            overhead,
            overcommitted,
            policy,
            priority: record.priority,
            at_risk_since: at_risk_since(record),
            in_executor: record.spec.executor().is_some(),
            terminating: false,
            booked: Resources::default(),
        }
    }

    pub fn orphan(needs: Resources, volumes: Vec<(VolumeKey, bool)>) -> Self {
        Self { needs, volumes, ..Self::default() }
    }

    pub fn booked_overhead(&self) -> Quantities {
        self.overhead.least(self.booked.amounts())
    }

    /// The part of what is booked that counts toward no quota.
    pub fn uncharged(&self) -> Quantities {
        if self.policy == OverheadPolicy::Uncharged {
            self.booked_overhead()
        } else {
            Quantities::default()
        }
    }
}

/// Most parts are empty, and skipping them saves a cache miss on the sum.
#[inline(always)]
fn post(sum: &mut Quantities, part: &Quantities, added: bool) {
    match (part.is_empty(), added) {
        (true, _) => {}
        (false, true) => *sum += part,
        (false, false) => *sum -= part,
    }
}

impl State {
    pub(super) fn book(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        taken: &Allotment,
    ) {
        self.agents.rows[agent].free -= &taken.resources;
        self.totals.free -= taken.resources.amounts();
        self.post_booking(kind, agent, member, taken, true);
    }

    /// The caller must then call `resources_returned`, unless this is only a trial.
    pub(super) fn unbook(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        given: &Allotment,
    ) {
        self.agents.rows[agent].free += &given.resources;
        self.totals.free += given.resources.amounts();
        self.post_booking(kind, agent, member, given, false);
    }

    fn post_booking(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        allotment: &Allotment,
        added: bool,
    ) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let change = |sum: &mut Quantities| post(sum, allotment.resources.amounts());
        match kind {
            Booking::Offer => {
                change(&mut self.agents.rows[agent].offered);
                change(&mut self.totals.offered);
            }
            Booking::Claim => change(&mut self.totals.earmarked),
        }
        self.accounts.post_without_weights(member, |account| {
            change(&mut account.held);
            post(&mut account.uncharged, &allotment.uncharged);
            if kind == Booking::Claim {
                change(&mut account.earmarked);
            }
        });
        self.record(StateChange::Account(member));
        self.agent_changed(agent);
    }

    /// Brings the sums of what is free on closed agents up to date with this agent. Call it after
    /// `count_idle_reservations`.
    #[inline]
    pub(super) fn count_closed(&mut self, agent: AgentKey) {
        let row = &mut self.agents.rows[agent];
        if !row.is_closed() && row.closed.all.is_empty() {
            return;
        }
        let all = if row.is_closed() { row.free.amounts().clone() } else { Quantities::default() };
        let unreserved = row.reserved.iter().fold(all.clone(), |rest, it| rest.beyond(&it.idle));
        let old = std::mem::replace(&mut row.closed, Closed { all, unreserved });
        let totals = &mut self.totals.closed;
        totals.all -= &old.all;
        totals.all += &row.closed.all;
        totals.unreserved -= &old.unreserved;
        totals.unreserved += &row.closed.unreserved;
        if !old.unreserved.fits_within(&row.closed.unreserved) {
            self.quota_freed(self.accounts.root);
        }
    }

    /// Sets resources aside for a task.
    pub fn add_allocation(&mut self, agent: AgentKey, task: TaskId, mut allocation: Allocation) {
        if self.agents.rows[agent].counted {
            self.book_allocation(agent, &mut allocation);
        }
        self.count_volume_user(agent, &task, &allocation.volumes, true);
        self.agents.rows[agent].allocations.insert(task, Box::new(allocation));
        self.agent_changed(agent);
    }

    pub(super) fn release_allocation(&mut self, agent: AgentKey, task: &TaskId) {
        let Some(mut allocation) = self.agents.rows[agent].allocations.remove(task) else { return };
        if self.agents.rows[agent].counted {
            self.unbook_allocation(agent, &mut allocation);
        }
        if self.agents.rows[agent].overbooked {
            self.rebook_agent(agent);
        }
        self.count_volume_user(agent, task, &allocation.volumes, false);
        self.agent_freed(agent);
    }

    /// Gives what has come free to the volumes and tasks that have less than they need.
    pub(super) fn rebook_agent(&mut self, agent: AgentKey) {
        self.for_each_allocation(agent, Self::unbook_allocation);
        self.book_volumes(agent, false);
        self.agents.rows[agent].overbooked = false;
        self.book_volumes(agent, true);
        self.for_each_allocation(agent, Self::book_allocation);
    }

    /// Drops the orphans' allocations. The agent must not be counted if it has any.
    pub(super) fn forget_orphans(&mut self, agent: AgentKey) {
        let orphans = self.agents.rows[agent].allocations.iter().filter(|it| it.1.member.is_none());
        for id in orphans.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.release_allocation(agent, &id);
        }
    }

    /// Counts a task that is being killed as about to free its resources.
    pub(super) fn mark_terminating(&mut self, agent: AgentKey, task: &TaskId) {
        if self.tasks.rows[task].is_terminating(&self.settings)
            && let Some(allocation) = self.agents.rows[agent].allocations.get_mut(task)
            && let Some(member) = allocation.member.filter(|_| !allocation.terminating)
        {
            allocation.terminating = true;
            self.accounts
                .post(member, |account| account.terminating += allocation.booked.amounts());
        }
    }

    fn book_allocation(&mut self, agent: AgentKey, allocation: &mut Allocation) {
        let row = &mut self.agents.rows[agent];
        allocation.booked = row.free.pick_up_to(&allocation.needs);
        row.overbooked |= !allocation.needs.fits_within(&allocation.booked);
        row.free -= &allocation.booked;
        self.totals.free -= allocation.booked.amounts();
        self.post_allocation(agent, allocation, true);
        if let Some(member) = allocation.member {
            self.accounts.count_task(member, agent, allocation, true);
        }
    }

    fn unbook_allocation(&mut self, agent: AgentKey, allocation: &mut Allocation) {
        self.agents.rows[agent].free += &allocation.booked;
        self.totals.free += allocation.booked.amounts();
        self.post_allocation(agent, allocation, false);
        allocation.booked = Resources::default();
        if let Some(member) = allocation.member {
            self.accounts.count_task(member, agent, allocation, false);
            self.quota_freed(member);
        }
    }

    fn post_allocation(&mut self, agent: AgentKey, allocation: &Allocation, added: bool) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let amounts = allocation.booked.amounts();
        let overhead = allocation.booked_overhead();
        let uncharged = allocation.uncharged();
        let row = &mut self.agents.rows[agent];
        post(&mut row.used, amounts);
        post(&mut row.overhead, &overhead);
        post(&mut row.overcommitted, &allocation.overcommitted);
        post(&mut self.totals.overcommitted, &allocation.overcommitted);
        post(&mut self.totals.used, amounts);
        post(&mut self.totals.overhead, &overhead);
        if let Some(member) = allocation.member {
            self.accounts.post(member, |account| {
                post(&mut account.used, amounts);
                post(&mut account.held, amounts);
                if allocation.terminating {
                    post(&mut account.terminating, amounts);
                }
                post(&mut account.overhead, &overhead);
                post(&mut account.uncharged, &uncharged);
                post(&mut account.uncharged_in_use, &uncharged);
            });
            self.record(StateChange::Account(member));
        }
    }

    fn for_each_allocation(
        &mut self,
        agent: AgentKey,
        act: fn(&mut Self, AgentKey, &mut Allocation),
    ) {
        let mut allocations = std::mem::take(&mut self.agents.rows[agent].allocations);
        allocations.values_mut().for_each(|allocation| act(self, agent, allocation));
        self.agents.rows[agent].allocations = allocations;
    }

    /// Adds an agent's resources to the cluster's, and charges its tasks, unless that has been
    /// done.
    pub fn count_agent(&mut self, agent: AgentKey) {
        let row = &mut self.agents.rows[agent];
        if std::mem::replace(&mut row.counted, true) {
            return self.agent_freed(agent);
        }
        row.free = row.info.resources.clone();
        self.totals.total += row.free.amounts();
        self.totals.free += row.free.amounts();
        self.book_volumes(agent, true);
        self.for_each_allocation(agent, Self::book_allocation);
        self.apply_reservations(agent);
        self.agent_freed(agent);
    }

    /// Undoes `count_agent`. The agent has no connection, and so no offers and no claim.
    pub fn uncount_agent(&mut self, agent: AgentKey) {
        if !self.agents.rows[agent].counted {
            return;
        }
        self.lift_reservations(agent);
        self.book_volumes(agent, false);
        self.for_each_allocation(agent, Self::unbook_allocation);
        let row = &mut self.agents.rows[agent];
        row.counted = false;
        row.overbooked = false;
        let all = std::mem::take(&mut row.free);
        self.totals.total -= all.amounts();
        self.totals.free -= all.amounts();
        self.agent_changed(agent);
    }
}
