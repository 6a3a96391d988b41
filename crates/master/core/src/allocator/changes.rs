//! Applies the state's record of changes to the allocator's queues and indexes.

use super::order::QueueEntry;
use super::{
    ALWAYS_TRY, ANYWHERE, Allocator, Available, MinNeed, OVERDUE, SCARCE, Wait, flag_of,
    review_floor,
};
use crate::share::NO_DOMINANT;
use crate::state::{DemandEntry, State, StateChange, Timer};
use crate::table::DemandId;

impl Allocator {
    /// Brings the queues and indexes up to date with the state, and lets each new claim gather what
    /// is free. Call this after every change to the state.
    #[inline]
    pub fn apply_changes_and_start_claims(&mut self, state: &mut State) {
        // Most inputs, such as heartbeats, change nothing that the allocator indexes.
        if state.has_unread_changes() || !self.claims.new.is_empty() {
            self.apply_changes(state);
            self.start_new_claims(state);
        }
    }

    /// Only updates the queues and indexes, so it is safe to call while a claim is gathering.
    pub(super) fn apply_changes(&mut self, state: &mut State) {
        while let Some(change) = state.next_change() {
            self.apply(state, change);
        }
        if !state.accounts().closed.is_empty() {
            // The queues must let go of a closed account before its key is used again.
            self.queue.reindex(state.accounts(), &self.basis);
            self.fitting_queue.reindex(state.accounts(), &self.basis);
            state.release_closed_accounts();
        }
    }

    fn apply(&mut self, state: &mut State, change: StateChange) {
        match change {
            StateChange::Queued(demand) => self.enqueue(state, demand),
            StateChange::Dequeued(demand) => self.dequeue(state, demand),
            StateChange::Reranked(demand) => self.update_entry(state, demand),
            StateChange::MayFit(demand) => {
                self.unsearched.extend(self.queue.entry(demand).map(|_| demand))
            }
            StateChange::ClaimOpened(demand, id) => self.claim_opened(state, demand, id),
            StateChange::ClaimEnded(demand, id) => self.claim_ended(state, demand, id),
            StateChange::Agent(key) => {
                let agent = state.agents().get(key);
                let available = agent.and_then(Available::on);
                self.index.free_index.put(key, available);
                self.index.freed.update(key, available);
                self.claims.dirty.extend(agent.and_then(|it| Some(it.claimed.as_ref()?.claim)));
            }
            StateChange::AgentMoved(agent) => self.index.free_index.unindex(agent),
            StateChange::Account(account) => {
                self.queue.touch(account, state.accounts());
                self.fitting_queue.touch(account, state.accounts());
            }
            StateChange::QuotaFreed(account) => self.unblock_quotas(state, account),
            StateChange::AllQuotas => {
                self.claims.dirty.extend(state.claims().iter().map(|(id, _)| id));
                let blocked = std::mem::take(&mut self.quota_blocked);
                self.unsearched.extend(blocked.into_iter().map(|(_, demand)| demand));
            }
            StateChange::Floor(tenant) => {
                let own = self.waiting.iter().filter(|&&it| self.waits[it].tenant == tenant);
                for demand in own.copied().collect::<Vec<_>>() {
                    self.update_entry(state, demand);
                }
            }
            StateChange::Unrequested(launches) => review_floor(state, &self.basis, &launches),
        }
    }

    fn enqueue(&mut self, state: &mut State, key: DemandId) {
        let Some(demand) = state.demands().waiting(key) else { return };
        let Available { cpus, mem, .. } = Available::of(demand.spec.shape.amounts());
        let DemandEntry { member, tenant, open, .. } = *demand;
        self.waits[key] =
            Wait { member, tenant, cpus, mem, progress_at: state.now(), ..Wait::default() };
        self.least_cpus.tally(cpus, true);
        self.least_mem.tally(mem, true);
        self.waiting.insert(key);
        self.unsearched.insert(key);
        self.queue.enter(key, self.entry(state, key), state.accounts());
        if !open {
            self.review_overdue(state, key);
        }
    }

    fn dequeue(&mut self, state: &mut State, key: DemandId) {
        if !self.waiting.remove(&key) {
            return;
        }
        let Wait { member, cpus, mem, .. } = self.waits[key];
        self.least_cpus.tally(cpus, false);
        self.least_mem.tally(mem, false);
        if !self.quota_blocked.is_empty() {
            for account in state.chain(member) {
                self.quota_blocked.remove(&(account, key));
            }
        }
        self.queue.leave(key, state.accounts());
        self.fitting_queue.leave(key, state.accounts());
        self.gave_way.remove(&key);
        self.unsearched.remove(&key);
        self.set_overdue(state, key, false);
        state.cancel_timer(Timer::Overdue(key));
    }

    pub(super) fn entry(&self, state: &State, key: DemandId) -> QueueEntry {
        let demand = state.demand(key);
        let has_floor = state.has_floor(demand) && !self.gave_way.contains(&key);
        QueueEntry {
            member: self.waits[key].member,
            dominant: if has_floor {
                self.basis.dominant_resource(&demand.ranking_shape)
            } else {
                NO_DOMINANT
            },
            priority: demand.spec.priority,
            last_served: demand.last_served,
            need: self.need(state, key),
        }
    }

    pub(super) fn need(&self, state: &State, key: DemandId) -> MinNeed {
        let demand = state.demand(key);
        let domains = &state.agents().domains;
        let Available { cpus, mem, scarce, .. } = Available::of(demand.spec.shape.amounts());
        let mut flags = match demand.constraints.narrowest(domains) {
            _ if scarce => SCARCE,
            Some(set) => set.iter().fold(0, |flags, &domain| flags | flag_of(domain, domains)),
            None => ANYWHERE,
        };
        if self.claims.overdue.contains(&key) {
            flags |= if demand.claims.is_empty() { OVERDUE } else { ALWAYS_TRY };
        }
        if demand.open || self.unsearched.contains(&key) {
            flags |= ALWAYS_TRY;
        }
        MinNeed::new(cpus, mem, flags)
    }

    /// Recomputes the demand's entry in each queue that has it.
    pub(super) fn update_entry(&mut self, state: &State, key: DemandId) {
        if state.demands().waiting(key).is_none() {
            return;
        }
        let entry = self.entry(state, key);
        for queue in [&mut self.queue, &mut self.fitting_queue] {
            if queue.entry(key).is_some() {
                queue.enter(key, entry, state.accounts());
            }
        }
    }

    /// Recomputes only what the fit filter knows of the demand.
    pub(super) fn update_need(&mut self, state: &State, key: DemandId) {
        if let Some(entry) = self.queue.entry(key)
            && state.demands().waiting(key).is_some()
            && let need = self.need(state, key)
            && need != entry.need
        {
            self.queue.enter(key, QueueEntry { need, ..entry }, state.accounts());
        }
    }
}
