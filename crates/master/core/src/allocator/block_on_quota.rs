//! Wants that a limit or a guarantee holds up: when to try them again, and which promises to
//! others stand in their way.

use super::search::{Candidate, Scope, Search, Shortlist};
use crate::Core;
use crate::roles::Quota;
use crate::table::{AccountKey, AgentKey, DemandId};

/// Ripe offers that one attempt looks at.
const OFFERS_TRIED: usize = 256;

/// Something that counts against an allowance, and that the demand may undo.
#[derive(Clone, Copy)]
enum QuotaUse {
    OwnEarmark(AgentKey),
    RescindableOffer(u64),
}

impl Core {
    /// The demand is tried against all agents again when one of its bounds may have loosened.
    pub(super) fn block_on_quota(&mut self, demand: DemandId, quota: &Quota) {
        self.allocator.quota_blocked.extend(quota.0.iter().map(|bound| (bound.account, demand)));
    }

    pub(super) fn unblock(&mut self, demand: DemandId) {
        if !self.allocator.quota_blocked.is_empty() {
            for account in self.accounts.chain(self.demands.rows[demand].member) {
                self.allocator.quota_blocked.remove(&(account, demand));
            }
        }
    }

    /// The account, and so each above it, has given something back.
    pub(crate) fn quota_freed(&mut self, account: AccountKey) {
        if self.allocator.quota_blocked.is_empty() {
            return;
        }
        for key in self.accounts.chain(account) {
            let range = (key, DemandId::FIRST)..=(key, DemandId::LAST);
            let woken = self.allocator.quota_blocked.extract_if(range, |_| true);
            self.allocator.unsearched.extend(woken.map(|(_, demand)| demand));
        }
    }

    /// A resource that is no longer owed to anybody ceases to be bounded at all.
    pub(super) fn notice_met_guarantees(&mut self) {
        let owed = self.owed().iter().count();
        if std::mem::replace(&mut self.allocator.owed_kinds, owed) > owed {
            self.quota_freed(self.accounts.root);
        }
    }

    pub(crate) fn all_quotas_changed(&mut self) {
        self.note_cluster_change();
        self.allocator.earmarks.mark_all_dirty();
        let woken = std::mem::take(&mut self.allocator.quota_blocked);
        self.allocator.unsearched.extend(woken.into_iter().map(|(_, demand)| demand));
    }

    /// Without this, a framework could hoard a role's limit as it cannot hoard an agent.
    ///
    /// Lifts claims off the books until the demand is allowed, and ends them for real only if it then
    /// fits somewhere.
    pub(super) fn reclaim_quota(
        &mut self,
        key: DemandId,
        blocker: AccountKey,
    ) -> Option<Candidate> {
        let demand = &self.demands.rows[key];
        let rescindable = self.offers.rescindable.iter().copied().filter(|number| {
            let offer = &self.offers.rows[number];
            demand.may_reclaim(offer) && self.accounts.is_within(offer.member, blocker)
        });
        let own = demand
            .earmarks
            .iter()
            .copied()
            .filter(|it| !self.revoker.by_agent.contains_key(it))
            .map(QuotaUse::OwnEarmark);
        let uses: Vec<_> =
            own.chain(rescindable.take(OFFERS_TRIED).map(QuotaUse::RescindableOffer)).collect();
        if uses.is_empty() {
            return None;
        }
        let (member, shape) = (demand.member, demand.spec.shape.amounts().clone());
        let (mut lifted, mut excess) = (Vec::new(), self.quota(member).excess(&shape));
        for used in uses {
            self.lift(used, true);
            let less = self.quota(member).excess(&shape);
            if less < excess {
                lifted.push(used)
            } else {
                self.lift(used, false)
            }
            excess = excess.min(less);
            if excess == 0 {
                break;
            }
        }
        let quota = self.quota(member);
        self.prepare_search(key, Scope::All);
        let search = Search::new(self, &self.demands.rows[key], &quota, false);
        let found = (excess == 0).then(|| {
            let candidate = search.among(Scope::All, &[], &mut Shortlist::default());
            candidate.or_else(|| search.even_if_avoided().among_avoided())
        });
        lifted.iter().for_each(|&used| self.lift(used, false));
        let candidate = found.flatten()?;
        for used in lifted {
            match used {
                QuotaUse::OwnEarmark(agent) => self.drop_earmark(agent),
                QuotaUse::RescindableOffer(number) => {
                    self.rescind_unused(
                        number,
                        "its hold is over, and another framework needs the quota",
                    );
                }
            }
        }
        Some(candidate)
    }

    fn lift(&mut self, used: QuotaUse, lifted: bool) {
        match used {
            QuotaUse::OwnEarmark(agent) => self.lift_earmark(agent, lifted),
            QuotaUse::RescindableOffer(number) => self.lift_offer(number, lifted),
        }
    }
}
