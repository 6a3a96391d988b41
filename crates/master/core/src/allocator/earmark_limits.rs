//! Who may have an earmark. Few demands have one at a time, since what gathers lies idle, and one
//! tenant's demands must not keep another's from theirs.

use allot_model::Quantities;

use super::rank::Rank;
use crate::Core;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, DemandId};

/// Counting those that have stalled, this many times as many demands may have earmarks.
const STALLED_FACTOR: usize = 8;

#[derive(Default)]
pub(super) struct EarmarkLimits {
    /// How many wants have earmarks, and how many of those are overdue again.
    pub demands: usize,
    pub stalled: usize,
    /// By tenant: its demands with earmarks, and its overdue demands.
    pub earmarked: SmallMap<AccountKey, usize>,
    pub overdue: SmallMap<AccountKey, usize>,
}

impl EarmarkLimits {
    /// A demand has got its first earmark, or has lost its last.
    pub fn count(&mut self, tenant: AccountKey, added: bool) {
        self.demands = if added { self.demands + 1 } else { self.demands - 1 };
        self.earmarked.tally(tenant, added);
    }

    /// One that has stalled must not keep the others from theirs.
    fn is_below_limit(&self, most: usize) -> bool {
        self.demands - self.stalled < most && self.demands < STALLED_FACTOR * most
    }

    fn allows_first_of(&self, tenant: AccountKey, most: usize) -> bool {
        self.earmarked.len() < most && !self.earmarked.contains_key(&tenant)
    }
}

impl Core {
    fn most_earmarks(&self) -> usize {
        4 + self.agents.connected as usize / 100
    }

    /// Whether any overdue demand may get its first earmark.
    pub(super) fn may_add_earmark(&self) -> bool {
        let (limits, most) = (&self.allocator.earmarks.limits, self.most_earmarks());
        limits.is_below_limit(most)
            || (limits.earmarked.len() < most
                && limits.overdue.keys().any(|&tenant| limits.allows_first_of(tenant, most)))
    }

    pub(super) fn may_earmark_for(&self, key: DemandId) -> bool {
        let (limits, most) = (&self.allocator.earmarks.limits, self.most_earmarks());
        let demand = &self.demands.rows[key];
        self.allocator.overdue.contains(&key)
            && (!demand.earmarks.is_empty()
                || limits.is_below_limit(most)
                || limits.allows_first_of(demand.tenant, most))
    }

    /// Whether the demand is behind another tenant's `taker`, once its side's other earmarks count in
    /// full. Each begins empty, so a tenant could otherwise be first in line for all of them.
    pub(super) fn has_earmarked_its_share(&self, key: DemandId, taker: AccountKey) -> bool {
        let (demand, accounts) = (&self.demands.rows[key], &self.accounts);
        if !self.allocator.earmarks.limits.earmarked.contains_key(&demand.tenant)
            || accounts.is_within(taker, demand.tenant)
        {
            return false;
        }
        let side = |of: AccountKey, other: AccountKey| {
            accounts.chain(of).take_while(|&it| !accounts.is_within(other, it)).last()
        };
        let (Some(ours), Some(theirs)) = (side(demand.member, taker), side(taker, demand.member))
        else {
            return false;
        };
        let mut lacking = Quantities::default();
        for (agent, _) in self.earmarks().into_iter().filter(|it| accounts.is_within(it.1, ours)) {
            let row = &self.agents.rows[agent];
            if let Some(earmark) = row.earmark.as_ref().filter(|it| it.demand != key) {
                let needs = self.needs(&self.demands.rows[earmark.demand], row).resources;
                lacking += &needs.amounts().beyond(earmark.gathered.resources.amounts());
            }
        }
        let rank = |side: AccountKey, mut more: Quantities| -> Rank {
            more += &accounts[side].held;
            self.allocator.basis.dominant_rank(&more, accounts[side].weight())
        };
        !lacking.is_empty() && rank(ours, lacking) > rank(theirs, Quantities::default())
    }

    /// The overdue demand has had a turn for nothing. If no agent could ever hold it, its wait starts
    /// again, so that it does not cost a turn in every pass. That takes a look at each agent, so it
    /// is done once the turns have cost as much.
    pub(super) fn note_failed_turn(&mut self, key: DemandId) {
        let demand = &mut self.demands.rows[key];
        demand.failed_turns += 1;
        if demand.failed_turns <= self.agents.connected / 8 {
            return;
        }
        demand.failed_turns = 0;
        let demand = &self.demands.rows[key];
        let could_hold = |(_, agent): (_, &crate::agents::Agent)| {
            demand.spec.shape.fits_within(&agent.info.resources)
                && self.check_eligible(demand, agent).is_ok()
        };
        if demand.earmarks.is_empty() && !self.agents.rows.iter().any(could_hold) {
            self.note_progress(key);
        }
    }
}
