//! Demands that a limit or a guarantee blocks: when to try them again, and which offers and
//! earmarks to end so that they fit within the quota.

use super::place::{Candidate, Search, Shortlist};
use super::{Allocator, Scope};
use crate::fit::{self, Quota};
use crate::state::{ClaimId, ClaimKind, State};
use crate::table::{AccountKey, DemandId};

/// The most rescindable offers that one attempt examines.
const OFFERS_TRIED: usize = 256;

/// Something that counts against a demand's quota, and that the demand may end.
#[derive(Clone, Copy)]
enum QuotaUse {
    OwnEarmark(ClaimId),
    RescindableOffer(u64),
}

impl Allocator {
    /// Has the demand tried against all agents again when one of its bounds may allow more.
    pub(super) fn block_on_quota(&mut self, demand: DemandId, quota: &Quota) {
        self.quota_blocked.extend(quota.0.iter().map(|bound| (bound.account, demand)));
    }

    /// The account, and so each account above it, has given something back.
    pub(super) fn unblock_quotas(&mut self, state: &State, account: AccountKey) {
        if self.quota_blocked.is_empty() {
            return;
        }
        for key in state.chain(account) {
            let range = (key, DemandId::FIRST)..=(key, DemandId::LAST);
            let unblocked = self.quota_blocked.extract_if(range, |_| true);
            self.unsearched.extend(unblocked.map(|(_, demand)| demand));
        }
    }

    /// A resource that no guarantee lacks any more is no longer held back from anyone.
    pub(super) fn notice_met_guarantees(&mut self, state: &State) {
        let owed = fit::owed_resources(state).iter().count();
        if std::mem::replace(&mut self.owed_kinds, owed) > owed {
            self.unblock_quotas(state, state.root());
        }
    }

    /// Ends unused offers that fill the quota of `blocker`, so that a framework cannot hoard a
    /// role's limit. It first only lifts them out of the sums, and ends them for real if the demand
    /// then fits somewhere.
    pub(super) fn reclaim_quota(
        &mut self,
        state: &mut State,
        key: DemandId,
        blocker: AccountKey,
    ) -> Option<Candidate> {
        let demand = state.demand(key);
        let offers = state.offers().rescindable.iter().copied().filter(|&number| {
            let offer = state.offer(number);
            fit::may_rescind(demand, offer) && state.is_within(offer.member, blocker)
        });
        let own =
            state.claims().of(demand, ClaimKind::Earmark).into_iter().map(QuotaUse::OwnEarmark);
        let uses: Vec<_> =
            own.chain(offers.take(OFFERS_TRIED).map(QuotaUse::RescindableOffer)).collect();
        if uses.is_empty() {
            return None;
        }
        let member = demand.member;
        let shape = demand.spec.shape.amounts().clone();
        let mut lifted = Vec::new();
        let mut excess = fit::quota_of(state, member).excess(&shape);
        for used in uses {
            self.lift(state, used, true);
            let less = fit::quota_of(state, member).excess(&shape);
            if less < excess {
                lifted.push(used)
            } else {
                self.lift(state, used, false)
            }
            excess = excess.min(less);
            if excess == 0 {
                break;
            }
        }
        let quota = fit::quota_of(state, member);
        self.index.prepare_search(state, state.demand(key), Scope::All);
        let search = Search::new(state, &self.index, state.demand(key), &quota, false);
        let found = (excess == 0).then(|| {
            let candidate = search.among(Scope::All, &[], &mut Shortlist::default());
            candidate.or_else(|| search.even_if_avoided().among_avoided())
        });
        lifted.iter().for_each(|&used| self.lift(state, used, false));
        let candidate = found.flatten()?;
        for used in lifted {
            match used {
                QuotaUse::OwnEarmark(id) => state.drop_claim(id),
                QuotaUse::RescindableOffer(number) => state.rescind_unused(
                    number,
                    "its hold is over, and another framework needs the quota",
                ),
            }
        }
        self.apply_changes(state);
        Some(candidate)
    }

    fn lift(&mut self, state: &mut State, used: QuotaUse, lifted: bool) {
        match used {
            QuotaUse::OwnEarmark(id) => state.lift_claim(id, lifted),
            QuotaUse::RescindableOffer(number) => state.lift_offer(number, lifted),
        }
        self.apply_changes(state);
    }
}
