//! How far the progress floor reaches.
//!
//! The floor ranks a want by the one resource that dominates its shape, so a tenant could go first
//! by naming a resource that it holds none of. Two rules stop that. If its tasks do take that
//! resource, they still get no lead in the one that another tenant is short of. If they do not, the
//! tenant loses the floor for a while.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::scheduler::Launch;
use allot_model::{Quantities, ResourceName};

use super::line::{Line, Rival};
use super::rank::{Lane, Rank, each_lane, fraction, rank};
use super::shelves::Stock;
use super::sieve::Sieve;
use crate::Core;
use crate::accounts::Account;
use crate::offers::Offer;
use crate::table::{AccountKey, AgentKey, WantKey};
use crate::timers::Timer;
use crate::wants::Want;

const SUSPENSION: Duration = Duration::from_secs(30);

/// A want that loses a contest has no floor for up to this long, so that it is not tried in every pass.
const CONTEST: Duration = Duration::from_secs(1);

/// Bounds the cost of a turn that the floor has earned.
const RIVALS_TRIED: usize = 4;

/// The rank below which a child of `parent` holds less than its weighted part of a resource. The
/// children that want more also divide what the others leave of their parts.
pub(crate) fn equal_split(parent: &Account, name: &ResourceName, total: u64) -> Rank {
    let left = total.saturating_sub(parent.children_settled.get(name));
    let of_all = rank(1, 1, parent.children_stakes.get(name));
    of_all.max(rank(left, total, parent.children_asking.get(name)))
}

/// How many tasks of this shape `free` has room for.
fn times(shape: &Quantities, free: &Quantities) -> u64 {
    shape.iter().map(|(name, amount)| free.get(name) / amount).min().unwrap_or(0)
}

impl Core {
    /// Whether the want's tasks on this agent would take the resource that limits a rival there, when
    /// that is its side's dominant resource, or its side holds more of it than the rival's of anything.
    pub(super) fn is_contested(&self, line: &Line, key: WantKey, agent: AgentKey) -> bool {
        if !line.may_overtake(key, &self.accounts) {
            return false;
        }
        let (want, host, basis) =
            (&self.wants.rows[key], &self.agents.rows[agent], &self.allocator.basis);
        let Some((own, _)) = line.ticket(key).and_then(|it| basis.resource(it.lane)) else {
            return false;
        };
        let free = host.free.amounts();
        let most = if want.open { u64::MAX } else { want.unserved() };
        let tasks = times(&want.profile, free).min(most).max(1);
        let left = free.beyond(&want.profile.map(|_, amount| amount.saturating_mul(tasks)));
        let sieve = Sieve::of(Stock::of(free));
        line.any_rival(key, (&sieve, RIVALS_TRIED), &self.accounts, |rival: Rival| {
            let (theirs, overtaker) =
                (&self.wants.rows[rival.want], &self.accounts[rival.overtaker]);
            let room = times(&theirs.profile, free);
            if free.get(own).checked_div(theirs.profile.get(own)) == Some(room) {
                // The floor is for just this contest.
                return false;
            }
            let lost =
                theirs.profile.iter().filter(|&(name, amount)| left.get(name) / amount < room);
            let mut limiting = lost.filter(|&(name, amount)| free.get(name) / amount == room);
            let is_ahead_in = |(name, _): (&ResourceName, u64)| {
                let total = basis.total_of(name);
                let share = rank(overtaker.held.get(name), total, overtaker.weight());
                share > rival.rank || share >= rival.overtaker_rank
            };
            limiting.any(is_ahead_in)
                && host.last_until(theirs.framework).is_none()
                && self.fit(theirs, host, &self.allowance(theirs.member)).is_ok()
        })
    }

    pub(super) fn lose_contest(&mut self, want: WantKey) {
        if self.allocator.contested.is_empty() {
            self.timers.set(Timer::Contest, self.now + CONTEST);
        }
        self.allocator.contested.insert(want);
        self.update_ticket(want);
    }

    pub(crate) fn end_contests(&mut self) {
        std::mem::take(&mut self.allocator.contested)
            .into_iter()
            .for_each(|it| self.update_ticket(it));
    }

    /// Whether the want may rank by the resource that dominates its shape.
    pub(crate) fn has_floor(&self, want: &Want) -> bool {
        !self.allocator.floorless.contains(&want.tenant)
    }

    /// Suspends the floor if the offer was won in one resource, and has been spent on tasks that are
    /// dominated by another of which the tenant holds more.
    pub(crate) fn review_floor(&mut self, offer: &Offer, unasked: &[Quantities]) {
        if unasked.is_empty() {
            return;
        }
        let (tenant, basis) =
            (self.tenant_of(offer.framework, offer.member), &self.allocator.basis);
        let share = |lane: Lane| {
            let (name, total) = basis.resource(lane)?;
            Some(fraction(self.accounts[tenant].held.get(name), *total))
        };
        let won_at = each_lane(offer.lanes).filter_map(share).min();
        let spent_at = unasked.iter().filter_map(|task| share(basis.lane(task))).max();
        if won_at.is_some() && won_at < spent_at {
            self.timers.set(Timer::Floor(tenant), self.now + SUSPENSION);
            if self.allocator.floorless.insert(tenant) {
                self.update_tickets_of(tenant);
            }
        }
    }

    /// For each launch, whether it is a task of a shape that the offer has a slot for.
    pub(crate) fn match_slots(&self, offer: &Offer, launches: &[Launch]) -> Vec<bool> {
        let shape = |want: WantKey| self.wants.rows[want].demand.shape.amounts();
        let mut taken = BTreeMap::<WantKey, u64>::new();
        let mut takes_slot = |launch: &Launch| {
            let slot = offer.slots.iter().find(|&(want, slots)| {
                shape(*want) == launch.task.resources.amounts()
                    && taken.get(want).is_none_or(|taken| taken < slots)
            });
            slot.map(|(&want, _)| *taken.entry(want).or_default() += 1).is_some()
        };
        launches.iter().map(&mut takes_slot).collect()
    }

    pub(crate) fn restore_floor(&mut self, tenant: AccountKey) {
        self.timers.cancel(Timer::Floor(tenant));
        if self.allocator.floorless.remove(&tenant) {
            self.update_tickets_of(tenant);
            self.note_cluster_change();
        }
    }

    fn update_tickets_of(&mut self, tenant: AccountKey) {
        let waiting = self.allocator.waiting.iter().copied();
        let own: Vec<_> = waiting.filter(|&it| self.wants.rows[it].tenant == tenant).collect();
        own.into_iter().for_each(|want| self.update_ticket(want));
    }
}
