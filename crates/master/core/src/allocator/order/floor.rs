//! Two rules that keep a tenant from abusing the progress floor.
//!
//! The floor ranks a demand by the one resource that dominates its shape. So a tenant could go
//! first by naming a resource of which it holds none, such as a lot of disk with each cpu. A
//! *rival* is a waiting demand of another role or framework that fits on the same agent.
//!
//! - The tenant's tasks may really take that disk. Suppose that it has 60% of the cpus, and a rival
//!   with a share of 20% waits for cpus. The floor would put the tenant first, and give it still
//!   more cpus. So its demand loses the floor for a second, and the rival goes first.
//! - The tenant may accept the offer, and launch tasks without the disk. It then loses the floor
//!   for thirty seconds.

use std::time::Duration;

use allot_model::{Quantities, ResourceName};

use super::FairQueue;
use super::rivals::Rival;
use crate::allocator::{Allocator, Available, FitFilter};
use crate::fit;
use crate::share::{RankBasis, each_dominant, fraction, rank};
use crate::state::{State, Timer, UnrequestedLaunches};
use crate::table::{AgentKey, DemandId};

const SUSPENSION: Duration = Duration::from_secs(30);

/// A *contest* is the time for which a demand has no floor after it gives way (yields) to a rival.
/// This is its longest duration. It saves testing the demand in every run.
const CONTEST: Duration = Duration::from_secs(1);

/// How many rivals are examined at each level, which bounds the cost of one turn.
const RIVALS_TRIED: usize = 4;

/// How many tasks of this shape fit in `free`.
fn times(shape: &Quantities, free: &Quantities) -> u64 {
    shape.iter().map(|(name, amount)| free.get(name) / amount).min().unwrap_or(0)
}

impl Allocator {
    /// Takes the floor from the demand for a moment, if serving it on the agent would harm a rival.
    pub fn yields_to_rival(
        &mut self,
        state: &mut State,
        demand: DemandId,
        agent: AgentKey,
    ) -> bool {
        let queue = if self.fitting_queue.has(demand) { &self.fitting_queue } else { &self.queue };
        if !self.basis.has_floor || !is_contested(state, &self.basis, queue, demand, agent) {
            return false;
        }
        if self.gave_way.is_empty() {
            state.set_timer(Timer::Contest, state.now() + CONTEST);
        }
        self.gave_way.insert(demand);
        self.update_entry(state, demand);
        true
    }

    /// Gives the floor back to every demand that gave way to a rival.
    pub fn end_contests(&mut self, state: &State) {
        for demand in std::mem::take(&mut self.gave_way) {
            self.update_entry(state, demand);
        }
    }
}

/// Whether the demand must give way to a rival on this agent. It must if both of these are true:
///
/// - Serving the demand would leave room for fewer of the rival's tasks, by taking the resource
///   that the rival runs out of first there.
/// - The demand's side (its role or framework, at the level where the two compete) already has
///   plenty of that resource. *Plenty* means that the side holds no larger share of any other
///   resource, or that its share of this one exceeds the dominant share of the rival's side.
///
/// For example, a disk-heavy task would take the agent's last cpu, its role has 60% of all cpus,
/// and the rival's role has a dominant share of 20%. `allocator` defines *side*.
fn is_contested(
    state: &State,
    basis: &RankBasis,
    queue: &FairQueue,
    key: DemandId,
    agent: AgentKey,
) -> bool {
    if !queue.may_overtake(key, state.accounts()) {
        return false;
    }
    let demand = state.demand(key);
    let host = state.agent(agent);
    let Some((own, _)) = queue.entry(key).and_then(|it| basis.resource(it.dominant)) else {
        return false;
    };
    let free = host.free.amounts();
    let most = if demand.open { u64::MAX } else { demand.unserved() };
    let tasks = times(&demand.ranking_shape, free).min(most).max(1);
    // What would still be free afterwards. `beyond` subtracts, and stops at zero.
    let left = free.beyond(&demand.ranking_shape.map(|_, amount| amount.saturating_mul(tasks)));
    let fit_filter = FitFilter::of(Available::of(free));
    queue.any_rival(key, (&fit_filter, RIVALS_TRIED), state.accounts(), |rival: Rival| {
        let theirs = state.demand(rival.demand);
        let overtaker = state.account(rival.overtaker);
        let fitting = times(&theirs.ranking_shape, free);
        if free.get(own).checked_div(theirs.ranking_shape.get(own)) == Some(fitting) {
            // What the rival runs out of first here is the demand's own dominant resource. The
            // floor exists to share out that resource, so the demand rightly goes first.
            return false;
        }
        let lost =
            theirs.ranking_shape.iter().filter(|&(name, amount)| left.get(name) / amount < fitting);
        let mut limiting = lost.filter(|&(name, amount)| free.get(name) / amount == fitting);
        let is_ahead_in = |(name, _): (&ResourceName, u64)| {
            let total = basis.total_of(name);
            let share = rank(overtaker.held.get(name), total, overtaker.weight());
            share > rival.rank || share >= rival.overtaker_rank
        };
        limiting.any(is_ahead_in)
            && host.penalised_until(theirs.framework).is_none()
            && fit::check_fit(state, theirs, host, &fit::quota_of(state, theirs.member)).is_ok()
    })
}

/// Suspends the floor if an offer was won by the tenant's share of one resource, and then used for
/// tasks that mainly need another resource, of which the tenant holds more.
///
/// `launches` are *unrequested* in that their shapes differ from those that the offer was made for.
pub(crate) fn review_floor(state: &mut State, basis: &RankBasis, launches: &UnrequestedLaunches) {
    let share_of = |dominant| {
        let (name, total) = basis.resource(dominant)?;
        Some(fraction(state.account(launches.tenant).held.get(name), *total))
    };
    let won_at = each_dominant(launches.ranked_by).filter_map(share_of).min();
    let used_at =
        launches.shapes.iter().filter_map(|it| share_of(basis.dominant_resource(it))).max();
    if won_at.is_some() && won_at < used_at {
        state.suspend_floor(launches.tenant, SUSPENSION);
    }
}
