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
    pub headroom: u64,
    /// The most that idle reservations add to `headroom`. A parent's may be needed to cover the
    /// guarantees of its other sub-roles.
    pub reserved: u64,
    /// What `headroom` could come to if every task ended.
    pub most: u64,
    /// The part of `headroom` that is the member's own by guarantee.
    pub own_guarantee: u64,
    /// By how much reservations have taken the account past its limit. That much of them is unusable.
    pub overdraft: u64,
}

/// Empty where no quota applies.
#[derive(Default)]
pub(crate) struct Quota(pub Vec<Bound>);

impl Quota {
    /// The first bound that `request` exceeds, with no help from a reservation.
    pub fn blocking(&self, request: &Quantities) -> Option<&Bound> {
        self.0.iter().find(|bound| request.get(&bound.resource) > bound.headroom)
    }

    /// By how much `request` exceeds the bounds, as one number that is fit only to compare.
    pub fn excess(&self, request: &Quantities) -> u128 {
        let over = |bound: &Bound| request.get(&bound.resource).saturating_sub(bound.headroom);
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
        if self.offers.rescindable.is_empty() {
            &root.children_unmet
        } else {
            &root.children_guaranteed
        }
    }

    /// Idle guarantees are lent to work that can be revoked. Other work must leave them coverable.
    fn non_revocable_bounds(&self, member: AccountKey) -> Vec<Bound> {
        let root = &self.accounts[self.accounts.root];
        if !self.accounts[member].non_revocable {
            return Vec::new();
        }
        // What the member can take without raising a pledge: in all, and outside its reservations.
        let (mut whole_guarantee, mut own_guarantee) =
            (Quantities::default(), Quantities::default());
        let mut all_guarantees = Quantities::default();
        for account in self
            .accounts
            .chain(member)
            .map(|key| &self.accounts[key])
            .filter(|it| it.level == Level::Role)
        {
            let unassigned = account.protected.beyond(&account.children_protected);
            whole_guarantee += &unassigned;
            own_guarantee += &unassigned;
            own_guarantee = own_guarantee.least(&account.protected.beyond(&account.tied_up()));
            all_guarantees += &account.guaranteed.beyond(&account.children_guaranteed);
        }
        let surplus = self.totals.total.beyond(&root.children_protected);
        let most = self.totals.total.beyond(&root.children_guaranteed);
        let bound = |(name, _): (&ResourceName, u64)| Bound {
            account: self.accounts.root,
            resource: name.clone(),
            headroom: own_guarantee.get(name).saturating_add(surplus.get(name)),
            reserved: whole_guarantee.get(name) - own_guarantee.get(name),
            most: all_guarantees.get(name).saturating_add(most.get(name)),
            own_guarantee: own_guarantee.get(name),
            overdraft: 0,
        };
        root.children_guaranteed.iter().map(bound).collect()
    }

    /// Whether the member's allowance can have any bound, with the roles' settings as they are.
    pub(crate) fn has_quota(&self, member: AccountKey) -> bool {
        !self.accounts[self.accounts.root].children_guaranteed.is_empty()
            || (self.accounts.limited != 0
                && self
                    .accounts
                    .chain(member)
                    .any(|it| !self.accounts[it].settings.limit.is_empty()))
    }

    pub(crate) fn quota(&self, member: AccountKey) -> Quota {
        if !self.has_quota(member) {
            return Quota::default();
        }
        let mut bounds = Vec::new();
        // The guarantees from the member up that it may draw on: what is unmet, and all of them.
        let (mut own_guarantee, mut all_guarantees) =
            (Quantities::default(), Quantities::default());
        let mut usable = Quantities::default();
        // The idle reservations from the member up, and the part that covers others' guarantees.
        let (mut idle, mut covering) = (Quantities::default(), Quantities::default());
        for key in self.accounts.chain(member) {
            let account = &self.accounts[key];
            usable += &account.own_reserved;
            let uncovered = account.children_uncovered();
            if !account.own_idle_reserved.is_empty() {
                idle += &account.own_idle_reserved;
                covering += &account
                    .children_unmet
                    .beyond(&own_guarantee)
                    .least(&account.own_idle_reserved);
                own_guarantee = own_guarantee.least(&uncovered);
            }
            let mut bound =
                |resource: &ResourceName, available: u64, whole: u64, overdraft: u64| {
                    let beyond_others = |amount: u64, guaranteed: &Quantities, own: &Quantities| {
                        own.get(resource)
                            .saturating_add(amount.saturating_sub(guaranteed.get(resource)))
                    };
                    let headroom =
                        beyond_others(available, &uncovered, &own_guarantee).min(available);
                    // What others hold of their own reservations goes back to those.
                    let foreign = account.reserved.get(resource) - usable.get(resource);
                    let returning = account.consumed().get(resource).saturating_sub(foreign);
                    let most = beyond_others(whole, &account.children_guaranteed, &all_guarantees)
                        .min(whole);
                    bounds.push(Bound {
                        overdraft,
                        account: key,
                        resource: resource.clone(),
                        own_guarantee: own_guarantee.get(resource),
                        headroom,
                        reserved: match covering.get(resource) {
                            0 => u64::MAX,
                            covering => idle.get(resource) - covering,
                        },
                        most: most.min(headroom.saturating_add(returning)),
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
                bounds.extend(self.non_revocable_bounds(member));
            } else if account.parent.is_none() {
                let mut owed = covering.clone();
                owed += self.owed();
                for (resource, _) in owed.iter() {
                    // The agents see to it that nobody takes more than there is.
                    let least = |amount: u64, own: &Quantities| amount.max(own.get(resource));
                    let (spare, total) =
                        (self.totals.spare.get(resource), self.totals.total.get(resource));
                    bound(resource, least(spare, &own_guarantee), least(total, &all_guarantees), 0);
                }
            } else if !account.settings.guarantee.is_empty() {
                own_guarantee += &account.unmet.beyond(&uncovered);
                all_guarantees += &account.guaranteed.beyond(&account.children_guaranteed);
            }
        }
        Quota(bounds)
    }
}
