//! How far the progress floor reaches.
//!
//! The floor ranks a demand by the one resource that dominates its shape, so a tenant could go first
//! by naming a resource that it holds none of. Two rules stop that. If its tasks do take that
//! resource, they still get no lead in the one that another tenant is short of. If they do not, the
//! tenant loses the floor for a while.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::scheduler::Launch;
use allot_model::{Quantities, ResourceName};

use super::fit_filter::FitFilter;
use super::free_index::Available;
use super::queue::{FairQueue, Rival};
use super::rank::{DominantResource, Rank, each_dominant, fraction, rank};
use crate::Core;
use crate::accounts::Account;
use crate::demands::DemandEntry;
use crate::offers::Offer;
use crate::table::{AccountKey, AgentKey, DemandId};
use crate::timers::Timer;

const SUSPENSION: Duration = Duration::from_secs(30);

/// A demand that loses a contest has no floor for up to this long, so that it is not tried in every pass.
const CONTEST: Duration = Duration::from_secs(1);

/// Bounds the cost of a turn that the floor has earned.
const RIVALS_TRIED: usize = 4;

/// The rank below which a child of `parent` holds less than its weighted part of a resource. The
/// children that want more also divide what the others leave of their parts.
pub(crate) fn equal_split(parent: &Account, name: &ResourceName, total: u64) -> Rank {
    let left = total.saturating_sub(parent.children_satisfied_use.get(name));
    let of_all = rank(1, 1, parent.children_active_weight.get(name));
    of_all.max(rank(left, total, parent.children_waiting_weight.get(name)))
}

/// How many tasks of this shape `free` has room for.
fn times(shape: &Quantities, free: &Quantities) -> u64 {
    shape.iter().map(|(name, amount)| free.get(name) / amount).min().unwrap_or(0)
}

impl Core {
    /// Whether the demand's tasks on this agent would take the resource that limits a rival there, when
    /// that is its side's dominant resource, or its side holds more of it than the rival's of anything.
    pub(super) fn is_contested(&self, queue: &FairQueue, key: DemandId, agent: AgentKey) -> bool {
        if !queue.may_overtake(key, &self.accounts) {
            return false;
        }
        let (demand, host, basis) =
            (&self.demands.rows[key], &self.agents.rows[agent], &self.allocator.basis);
        let Some((own, _)) = queue.entry(key).and_then(|it| basis.resource(it.dominant)) else {
            return false;
        };
        let free = host.free.amounts();
        let most = if demand.open { u64::MAX } else { demand.unserved() };
        let tasks = times(&demand.profile, free).min(most).max(1);
        let left = free.beyond(&demand.profile.map(|_, amount| amount.saturating_mul(tasks)));
        let fit_filter = FitFilter::of(Available::of(free));
        queue.any_rival(key, (&fit_filter, RIVALS_TRIED), &self.accounts, |rival: Rival| {
            let (theirs, overtaker) =
                (&self.demands.rows[rival.demand], &self.accounts[rival.overtaker]);
            let fitting = times(&theirs.profile, free);
            if free.get(own).checked_div(theirs.profile.get(own)) == Some(fitting) {
                // The floor is for just this contest.
                return false;
            }
            let lost =
                theirs.profile.iter().filter(|&(name, amount)| left.get(name) / amount < fitting);
            let mut limiting = lost.filter(|&(name, amount)| free.get(name) / amount == fitting);
            let is_ahead_in = |(name, _): (&ResourceName, u64)| {
                let total = basis.total_of(name);
                let share = rank(overtaker.held.get(name), total, overtaker.weight());
                share > rival.rank || share >= rival.overtaker_rank
            };
            limiting.any(is_ahead_in)
                && host.penalised_until(theirs.framework).is_none()
                && self.fit(theirs, host, &self.quota(theirs.member)).is_ok()
        })
    }

    pub(super) fn lose_contest(&mut self, demand: DemandId) {
        if self.allocator.contested.is_empty() {
            self.timers.set(Timer::Contest, self.now + CONTEST);
        }
        self.allocator.contested.insert(demand);
        self.update_entry(demand);
    }

    pub(crate) fn end_contests(&mut self) {
        std::mem::take(&mut self.allocator.contested)
            .into_iter()
            .for_each(|it| self.update_entry(it));
    }

    /// Whether the demand may rank by the resource that dominates its shape.
    pub(crate) fn has_floor(&self, demand: &DemandEntry) -> bool {
        !self.allocator.floor_suspended.contains(&demand.tenant)
    }

    /// Suspends the floor if the offer was won in one resource, and has been spent on tasks that are
    /// dominated by another of which the tenant holds more.
    pub(crate) fn review_floor(&mut self, offer: &Offer, unasked: &[Quantities]) {
        if unasked.is_empty() {
            return;
        }
        let (tenant, basis) =
            (self.tenant_of(offer.framework, offer.member), &self.allocator.basis);
        let share = |dominant: DominantResource| {
            let (name, total) = basis.resource(dominant)?;
            Some(fraction(self.accounts[tenant].held.get(name), *total))
        };
        let won_at = each_dominant(offer.dominants).filter_map(share).min();
        let spent_at = unasked.iter().filter_map(|task| share(basis.dominant_resource(task))).max();
        if won_at.is_some() && won_at < spent_at {
            self.timers.set(Timer::Floor(tenant), self.now + SUSPENSION);
            if self.allocator.floor_suspended.insert(tenant) {
                self.update_entries_of(tenant);
            }
        }
    }

    /// For each launch, whether it is a task of a shape that the offer has a slot for.
    pub(crate) fn match_slots(&self, offer: &Offer, launches: &[Launch]) -> Vec<bool> {
        let shape = |demand: DemandId| self.demands.rows[demand].spec.shape.amounts();
        let mut taken = BTreeMap::<DemandId, u64>::new();
        let mut takes_slot = |launch: &Launch| {
            let slot = offer.slots.iter().find(|&(demand, slots)| {
                shape(*demand) == launch.task.resources.amounts()
                    && taken.get(demand).is_none_or(|taken| taken < slots)
            });
            slot.map(|(&demand, _)| *taken.entry(demand).or_default() += 1).is_some()
        };
        launches.iter().map(&mut takes_slot).collect()
    }

    pub(crate) fn restore_floor(&mut self, tenant: AccountKey) {
        self.timers.cancel(Timer::Floor(tenant));
        if self.allocator.floor_suspended.remove(&tenant) {
            self.update_entries_of(tenant);
            self.note_cluster_change();
        }
    }

    fn update_entries_of(&mut self, tenant: AccountKey) {
        let waiting = self.allocator.waiting.iter().copied();
        let own: Vec<_> = waiting.filter(|&it| self.demands.rows[it].tenant == tenant).collect();
        own.into_iter().for_each(|demand| self.update_entry(demand));
    }
}
