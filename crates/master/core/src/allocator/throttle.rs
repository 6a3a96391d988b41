//! Wants that a limit or a guarantee holds up: when to try them again, and which promises to
//! others stand in their way.

use super::search::{Scope, Search, Shortlist, Spot};
use crate::Core;
use crate::roles::Allowance;
use crate::table::{AccountKey, AgentKey, WantKey};

/// Ripe offers that one attempt looks at.
const OFFERS_TRIED: usize = 256;

/// Something that counts against an allowance, and that the want may undo.
#[derive(Clone, Copy)]
enum Claim {
    OwnEarmark(AgentKey),
    RipeOffer(u64),
}

impl Core {
    /// The want is tried against all agents again when one of its bounds may have loosened.
    pub(super) fn throttle(&mut self, want: WantKey, allowance: &Allowance) {
        self.allocator.throttled.extend(allowance.0.iter().map(|bound| (bound.account, want)));
    }

    pub(super) fn unthrottle(&mut self, want: WantKey) {
        if !self.allocator.throttled.is_empty() {
            for account in self.accounts.chain(self.wants.rows[want].member) {
                self.allocator.throttled.remove(&(account, want));
            }
        }
    }

    /// The account, and so each above it, has given something back.
    pub(crate) fn wake_throttled(&mut self, account: AccountKey) {
        if self.allocator.throttled.is_empty() {
            return;
        }
        for key in self.accounts.chain(account) {
            let range = (key, WantKey::FIRST)..=(key, WantKey::LAST);
            let woken = self.allocator.throttled.extract_if(range, |_| true);
            self.allocator.unsearched.extend(woken.map(|(_, want)| want));
        }
    }

    /// A resource that is no longer owed to anybody ceases to be bounded at all.
    pub(super) fn notice_met_guarantees(&mut self) {
        let owed = self.owed().iter().count();
        if std::mem::replace(&mut self.allocator.owed_kinds, owed) > owed {
            self.wake_throttled(self.accounts.root);
        }
    }

    pub(crate) fn wake_all_throttled(&mut self) {
        self.note_cluster_change();
        self.allocator.earmarks.stir_all();
        let woken = std::mem::take(&mut self.allocator.throttled);
        self.allocator.unsearched.extend(woken.into_iter().map(|(_, want)| want));
    }

    /// Without this, a framework could hoard a role's limit as it cannot hoard an agent.
    ///
    /// Lifts claims off the books until the want is allowed, and ends them for real only if it then
    /// fits somewhere.
    pub(super) fn reclaim_allowance(&mut self, key: WantKey, blocker: AccountKey) -> Option<Spot> {
        let want = &self.wants.rows[key];
        let ripe = self.offers.ripe.iter().copied().filter(|number| {
            let offer = &self.offers.rows[number];
            want.may_reclaim(offer) && self.accounts.is_within(offer.member, blocker)
        });
        let own = want
            .earmarks
            .iter()
            .copied()
            .filter(|it| !self.revoker.by_agent.contains_key(it))
            .map(Claim::OwnEarmark);
        let claims: Vec<_> = own.chain(ripe.take(OFFERS_TRIED).map(Claim::RipeOffer)).collect();
        if claims.is_empty() {
            return None;
        }
        let (member, shape) = (want.member, want.demand.shape.amounts().clone());
        let (mut lifted, mut excess) = (Vec::new(), self.allowance(member).excess(&shape));
        for claim in claims {
            self.lift(claim, true);
            let less = self.allowance(member).excess(&shape);
            if less < excess {
                lifted.push(claim)
            } else {
                self.lift(claim, false)
            }
            excess = excess.min(less);
            if excess == 0 {
                break;
            }
        }
        let allowance = self.allowance(member);
        self.prepare_search(key, Scope::All);
        let search = Search::new(self, &self.wants.rows[key], &allowance, false);
        let found = (excess == 0).then(|| {
            let spot = search.among(Scope::All, &[], &mut Shortlist::default());
            spot.or_else(|| search.even_if_avoided().among_avoided())
        });
        lifted.iter().for_each(|&claim| self.lift(claim, false));
        let spot = found.flatten()?;
        for claim in lifted {
            match claim {
                Claim::OwnEarmark(agent) => self.drop_earmark(agent),
                Claim::RipeOffer(number) => {
                    self.rescind_unused(
                        number,
                        "its hold is over, and another framework needs the quota",
                    );
                }
            }
        }
        Some(spot)
    }

    fn lift(&mut self, claim: Claim, lifted: bool) {
        match claim {
            Claim::OwnEarmark(agent) => self.lift_earmark(agent, lifted),
            Claim::RipeOffer(number) => self.lift_offer(number, lifted),
        }
    }
}
