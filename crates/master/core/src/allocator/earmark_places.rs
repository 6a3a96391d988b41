//! Who may have an earmark. Few demands have one at a time, since what gathers lies idle, and one
//! tenant's demands must not keep another's from theirs.

use allot_model::Quantities;

use super::rank::Rank;
use crate::Core;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, WantKey};

/// Counting those that have stalled, this many times as many demands may have earmarks.
const STALLED_FACTOR: usize = 8;

#[derive(Default)]
pub(super) struct EarmarkPlaces {
    /// How many wants have earmarks, and how many of those are overdue again.
    pub wants: usize,
    pub stalled: usize,
    /// By tenant: its wants with earmarks, and its overdue wants.
    pub earmarked: SmallMap<AccountKey, usize>,
    pub overdue: SmallMap<AccountKey, usize>,
}

impl EarmarkPlaces {
    /// A want has got its first earmark, or has lost its last.
    pub fn count(&mut self, tenant: AccountKey, added: bool) {
        self.wants = if added { self.wants + 1 } else { self.wants - 1 };
        self.earmarked.tally(tenant, added);
    }

    /// One that has stalled must not keep the others from theirs.
    fn has_common_place(&self, most: usize) -> bool {
        self.wants - self.stalled < most && self.wants < STALLED_FACTOR * most
    }

    fn has_first_place(&self, tenant: AccountKey, most: usize) -> bool {
        self.earmarked.len() < most && !self.earmarked.contains_key(&tenant)
    }
}

impl Core {
    fn most_earmarks(&self) -> usize {
        4 + self.agents.connected as usize / 100
    }

    /// Whether any overdue want may get its first earmark.
    pub(super) fn has_place_for_earmark(&self) -> bool {
        let (places, most) = (&self.allocator.earmarks.places, self.most_earmarks());
        places.has_common_place(most)
            || (places.earmarked.len() < most
                && places.overdue.keys().any(|&tenant| places.has_first_place(tenant, most)))
    }

    pub(super) fn may_earmark_for(&self, key: WantKey) -> bool {
        let (places, most) = (&self.allocator.earmarks.places, self.most_earmarks());
        let want = &self.wants.rows[key];
        self.allocator.overdue.contains(&key)
            && (!want.earmarks.is_empty()
                || places.has_common_place(most)
                || places.has_first_place(want.tenant, most))
    }

    /// Whether the want is behind another tenant's `taker`, once its side's other earmarks count in
    /// full. Each begins empty, so a tenant could otherwise be first in line for all of them.
    pub(super) fn has_earmarked_its_share(&self, key: WantKey, taker: AccountKey) -> bool {
        let (want, accounts) = (&self.wants.rows[key], &self.accounts);
        if !self.allocator.earmarks.places.earmarked.contains_key(&want.tenant)
            || accounts.is_within(taker, want.tenant)
        {
            return false;
        }
        let side = |of: AccountKey, other: AccountKey| {
            accounts.chain(of).take_while(|&it| !accounts.is_within(other, it)).last()
        };
        let (Some(ours), Some(theirs)) = (side(want.member, taker), side(taker, want.member))
        else {
            return false;
        };
        let mut lacking = Quantities::default();
        for (agent, _) in self.earmarks().into_iter().filter(|it| accounts.is_within(it.1, ours)) {
            let row = &self.agents.rows[agent];
            if let Some(earmark) = row.earmark.as_ref().filter(|it| it.want != key) {
                let needs = self.needs(&self.wants.rows[earmark.want], row).resources;
                lacking += &needs.amounts().beyond(earmark.gathered.resources.amounts());
            }
        }
        let rank = |side: AccountKey, mut more: Quantities| -> Rank {
            more += &accounts[side].held;
            self.allocator.basis.dominant(&more, accounts[side].weight())
        };
        !lacking.is_empty() && rank(ours, lacking) > rank(theirs, Quantities::default())
    }

    /// The overdue want has had a turn for nothing. If no agent could ever hold it, its wait starts
    /// again, so that it does not cost a turn in every pass. That takes a look at each agent, so it
    /// is done once the turns have cost as much.
    pub(super) fn note_fruitless_turn(&mut self, key: WantKey) {
        let want = &mut self.wants.rows[key];
        want.fruitless_turns += 1;
        if want.fruitless_turns <= self.agents.connected / 8 {
            return;
        }
        want.fruitless_turns = 0;
        let want = &self.wants.rows[key];
        let could_hold = |(_, agent): (_, &crate::agents::Agent)| {
            want.demand.shape.fits_within(&agent.info.resources) && self.suits(want, agent).is_ok()
        };
        if want.earmarks.is_empty() && !self.agents.rows.iter().any(could_hold) {
            self.note_progress(key);
        }
    }
}
