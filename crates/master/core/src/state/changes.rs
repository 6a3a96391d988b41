//! The record of what has changed, which the allocator and revocation read to update their indexes.
//!
//! A reader sees the state as it is when it reads, which may be several changes later. So a demand
//! or an agent that a change names may no longer exist. A closed account stays readable until
//! [`State::release_closed_accounts`].

use std::collections::VecDeque;

use allot_model::Quantities;

use super::State;
use super::claims::ClaimId;
use super::offers::{DominantSet, Offer};
use crate::table::{AccountKey, AgentKey, Column, DemandId};

/// A change that matters to the allocator.
pub(crate) enum StateChange {
    /// The demand has begun to wait for resources.
    Queued(DemandId),
    /// The demand no longer waits. Its claims have ended before this.
    Dequeued(DemandId),
    /// The shape by which the demand is ranked has changed.
    Reranked(DemandId),
    /// The demand may now fit on an agent that has not changed itself.
    MayFit(DemandId),
    ClaimOpened(DemandId, ClaimId),
    ClaimEnded(DemandId, ClaimId),
    /// What is available on the agent may have changed.
    Agent(AgentKey),
    /// The agent was removed, or its attributes have changed.
    AgentMoved(AgentKey),
    /// What the account holds, or its weight, has changed.
    Account(AccountKey),
    /// The account has given something back, so the quotas above it may allow more.
    QuotaFreed(AccountKey),
    /// Any quota may allow more.
    AllQuotas,
    /// The tenant has lost the progress floor, or has it back.
    Floor(AccountKey),
    Unrequested(Box<UnrequestedLaunches>),
}

/// Tasks that were launched on an offer which was made for tasks of other shapes.
pub(crate) struct UnrequestedLaunches {
    pub tenant: AccountKey,
    /// The resources by which the offer's demands were ranked.
    pub ranked_by: DominantSet,
    pub shapes: Vec<Quantities>,
}

/// A change in how long a declared demand has waited, which matters to revocation.
#[derive(Clone, Copy)]
pub(crate) enum WaitChange {
    /// It has begun to wait, or its framework's suspension has changed.
    Began,
    /// It was served without a revocation, and waits for more.
    Restarted,
    Ended,
}

#[derive(Default)]
pub(super) struct Changes {
    pub for_allocator: VecDeque<StateChange>,
    pub waits: VecDeque<(DemandId, WaitChange)>,
    /// Whether a search for victims could have a different result than before.
    pub cluster_changed: bool,
    /// The agents on which resources have come free since the last round of allocation. An entry
    /// counts only while its flag in `is_newly_freed` is set.
    newly_freed: Vec<AgentKey>,
    is_newly_freed: Column<bool>,
}

/// Gives back the memory of a burst, such as recovery, once the queue has been read.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if queue.is_empty() {
        queue.shrink_to(1024);
    }
    queue.pop_front()
}

impl State {
    pub(super) fn record(&mut self, change: StateChange) {
        self.changes.for_allocator.push_back(change);
    }

    pub fn has_unread_changes(&self) -> bool {
        !self.changes.for_allocator.is_empty() || !self.accounts.closed.is_empty()
    }

    pub fn next_change(&mut self) -> Option<StateChange> {
        pop(&mut self.changes.for_allocator)
    }

    pub fn next_wait_change(&mut self) -> Option<(DemandId, WaitChange)> {
        pop(&mut self.changes.waits)
    }

    pub fn take_cluster_changed(&mut self) -> bool {
        std::mem::take(&mut self.changes.cluster_changed)
    }

    /// The agent has changed, but nothing fits there that did not fit before.
    pub(super) fn agent_changed(&mut self, agent: AgentKey) {
        self.count_idle_reservations(agent);
        self.count_closed(agent);
        self.agents.note_change(agent);
        self.changes.cluster_changed = true;
        self.record(StateChange::Agent(agent));
    }

    /// Something may fit on the agent that did not fit before.
    pub fn agent_freed(&mut self, agent: AgentKey) {
        self.resources_returned(agent, self.accounts.root);
    }

    /// Resources that the account held on the agent are available to others.
    pub(super) fn resources_returned(&mut self, agent: AgentKey, account: AccountKey) {
        self.agent_changed(agent);
        self.quota_freed(account);
        if self.agents.rows[agent].has_available()
            && !std::mem::replace(&mut self.changes.is_newly_freed[agent], true)
        {
            self.changes.newly_freed.push(agent);
        }
    }

    pub fn quota_freed(&mut self, account: AccountKey) {
        self.record(StateChange::QuotaFreed(account));
    }

    pub(super) fn all_quotas_changed(&mut self) {
        self.changes.cluster_changed = true;
        self.record(StateChange::AllQuotas);
    }

    /// Has the allocator try the demand against all agents again.
    pub(super) fn retry_demand(&mut self, demand: DemandId) {
        self.record(StateChange::MayFit(demand));
    }

    pub fn note_unrequested(&mut self, offer: &Offer, shapes: Vec<Quantities>) {
        let tenant = self.tenant_of(offer.framework, offer.member);
        let launches = UnrequestedLaunches { tenant, ranked_by: offer.dominants, shapes };
        self.record(StateChange::Unrequested(Box::new(launches)));
    }

    pub fn has_newly_freed(&self) -> bool {
        !self.changes.newly_freed.is_empty()
    }

    pub fn is_newly_freed(&self, agent: AgentKey) -> bool {
        self.changes.is_newly_freed[agent]
    }

    /// The agents on which resources have come free since the last call, in order.
    pub fn take_newly_freed(&mut self) -> Vec<AgentKey> {
        let Changes { newly_freed, is_newly_freed, .. } = &mut self.changes;
        newly_freed.retain(|&agent| std::mem::take(&mut is_newly_freed[agent]));
        newly_freed.sort_unstable();
        std::mem::take(newly_freed)
    }

    /// All that has just come free on the agent was taken again, so the allocator can skip it.
    pub fn unmark_freed(&mut self, agent: AgentKey) {
        self.changes.is_newly_freed[agent] = false;
        self.changes.newly_freed.pop_if(|last| *last == agent);
    }
}
