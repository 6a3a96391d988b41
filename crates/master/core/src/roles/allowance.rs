//! How much more a member may be given, under the limits above it and the guarantees of others.

use allot_model::{Quantities, ResourceName, RevocationMode};

use crate::Core;
use crate::accounts::Level;
use crate::table::AccountKey;

/// One resource, as one account bounds it. The root's bounds keep other roles' guarantees free.
pub(crate) struct Bound {
    pub account: AccountKey,
    pub resource: ResourceName,
    /// How much more may be taken, beyond what is reserved within the account.
    pub room: u64,
    /// The most that idle reservations add to `room`. A parent's may be needed to cover the
    /// guarantees of its other sub-roles.
    pub reserved: u64,
    /// What `room` could come to if every task ended.
    pub most: u64,
    /// The part of `room` that is the member's own by guarantee.
    pub claim: u64,
    /// By how much reservations have taken the account past its limit. That much of them is unusable.
    pub debt: u64,
}

/// Empty where no quota applies.
#[derive(Default)]
pub(crate) struct Allowance(pub Vec<Bound>);

impl Allowance {
    /// The first bound that `request` exceeds, with no help from a reservation.
    pub fn blocking(&self, request: &Quantities) -> Option<&Bound> {
        self.0.iter().find(|bound| request.get(&bound.resource) > bound.room)
    }

    /// By how much `request` exceeds the bounds, as one number that is fit only to compare.
    pub fn excess(&self, request: &Quantities) -> u128 {
        let over = |bound: &Bound| request.get(&bound.resource).saturating_sub(bound.room);
        self.0.iter().map(|bound| u128::from(over(bound))).sum()
    }

    pub fn could_ever_admit(&self, request: &Quantities) -> bool {
        self.0.iter().all(|bound| request.get(&bound.resource) <= bound.most)
    }
}

impl Core {
    /// The resources that guarantees bound. One that is met only by ripe offers would be unmet if
    /// they were taken.
    pub(crate) fn owed(&self) -> &Quantities {
        let root = &self.accounts[self.accounts.root];
        if self.offers.ripe.is_empty() { &root.children_unmet } else { &root.children_promised }
    }

    /// Idle guarantees are lent to work that can be revoked. Other work must leave them coverable.
    fn unlent_bounds(&self, member: AccountKey) -> Vec<Bound> {
        let root = &self.accounts[self.accounts.root];
        if !self.accounts[member].firm {
            return Vec::new();
        }
        // What the member can take without raising a pledge: in all, and outside its reservations.
        let (mut whole_claim, mut claim) = (Quantities::default(), Quantities::default());
        let mut right = Quantities::default();
        for account in self
            .accounts
            .chain(member)
            .map(|key| &self.accounts[key])
            .filter(|it| it.level == Level::Role)
        {
            let unassigned = account.pledged.beyond(&account.children_pledged);
            whole_claim += &unassigned;
            claim += &unassigned;
            claim = claim.least(&account.pledged.beyond(&account.tied_up()));
            right += &account.promised.beyond(&account.children_promised);
        }
        let surplus = self.totals.total.beyond(&root.children_pledged);
        let most = self.totals.total.beyond(&root.children_promised);
        let bound = |(name, _): (&ResourceName, u64)| Bound {
            account: self.accounts.root,
            resource: name.clone(),
            room: claim.get(name).saturating_add(surplus.get(name)),
            reserved: whole_claim.get(name) - claim.get(name),
            most: right.get(name).saturating_add(most.get(name)),
            claim: claim.get(name),
            debt: 0,
        };
        root.children_promised.iter().map(bound).collect()
    }

    /// Whether the member's allowance can have any bound, with the roles' settings as they are.
    pub(crate) fn has_quota(&self, member: AccountKey) -> bool {
        !self.accounts[self.accounts.root].children_promised.is_empty()
            || (self.accounts.limited != 0
                && self
                    .accounts
                    .chain(member)
                    .any(|it| !self.accounts[it].settings.limit.is_empty()))
    }

    pub(crate) fn allowance(&self, member: AccountKey) -> Allowance {
        if !self.has_quota(member) {
            return Allowance::default();
        }
        let mut bounds = Vec::new();
        // The guarantees from the member up that it may draw on: what is unmet, and all of them.
        let (mut claim, mut right) = (Quantities::default(), Quantities::default());
        let mut usable = Quantities::default();
        // The idle reservations from the member up, and the part that covers others' guarantees.
        let (mut idle, mut covering) = (Quantities::default(), Quantities::default());
        for key in self.accounts.chain(member) {
            let account = &self.accounts[key];
            usable += &account.own_reserved;
            let uncovered = account.children_uncovered();
            if !account.own_idle_reserved.is_empty() {
                idle += &account.own_idle_reserved;
                covering +=
                    &account.children_unmet.beyond(&claim).least(&account.own_idle_reserved);
                claim = claim.least(&uncovered);
            }
            let mut bound = |resource: &ResourceName, available: u64, whole: u64, debt: u64| {
                let beyond_others = |amount: u64, promised: &Quantities, own: &Quantities| {
                    own.get(resource).saturating_add(amount.saturating_sub(promised.get(resource)))
                };
                let room = beyond_others(available, &uncovered, &claim).min(available);
                // What others hold of their own reservations goes back to those.
                let foreign = account.reserved.get(resource) - usable.get(resource);
                let returning = account.consumed().get(resource).saturating_sub(foreign);
                let most = beyond_others(whole, &account.children_promised, &right).min(whole);
                bounds.push(Bound {
                    debt,
                    account: key,
                    resource: resource.clone(),
                    claim: claim.get(resource),
                    room,
                    reserved: match covering.get(resource) {
                        0 => u64::MAX,
                        covering => idle.get(resource) - covering,
                    },
                    most: most.min(room.saturating_add(returning)),
                });
            };
            for (resource, limit) in account.settings.limit.iter() {
                let consumed = account.consumed().get(resource);
                bound(
                    resource,
                    limit.saturating_sub(consumed),
                    limit,
                    consumed.saturating_sub(limit),
                );
            }
            if account.parent.is_none() && self.revoker.mode == RevocationMode::On {
                bounds.extend(self.unlent_bounds(member));
            } else if account.parent.is_none() {
                let mut owed = covering.clone();
                owed += self.owed();
                for (resource, _) in owed.iter() {
                    // The agents see to it that nobody takes more than there is.
                    let least = |amount: u64, own: &Quantities| amount.max(own.get(resource));
                    let (spare, total) =
                        (self.totals.spare.get(resource), self.totals.total.get(resource));
                    bound(resource, least(spare, &claim), least(total, &right), 0);
                }
            } else if !account.settings.guarantee.is_empty() {
                claim += &account.unmet.beyond(&uncovered);
                right += &account.promised.beyond(&account.children_promised);
            }
        }
        Allowance(bounds)
    }
}
