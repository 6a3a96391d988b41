//! A member's *quota*: how much more it may be given, under the limits of its roles and the
//! guarantees of others.

use allot_model::{Quantities, ResourceName, RevocationMode};

use crate::state::{Level, State};
use crate::table::AccountKey;

/// A bound that one account puts on one resource. A role's bound is its limit. The root's bound
/// keeps enough free for other roles' guarantees.
pub(crate) struct QuotaBound {
    pub account: AccountKey,
    pub resource: ResourceName,
    /// How much more may be taken, beyond what is reserved within the account.
    pub headroom: u64,
    /// The most that idle reservations may add to `headroom`. Part of a parent's reservation may be
    /// needed for the guarantees of its other sub-roles.
    pub reserved: u64,
    /// What `headroom` could come to if every task ended.
    pub most: u64,
    /// The part of `headroom` that the member's own guarantees give it.
    pub own_guarantee: u64,
    /// How far reservations have taken the account past its limit. That much of them is unusable.
    pub overdraft: u64,
    /// How much of the guarantees could not be met now. That much more would add no headroom.
    pub deficit: u64,
}

/// All the bounds on one member. It is empty if no limit or guarantee applies.
#[derive(Default)]
pub(crate) struct Quota(pub Vec<QuotaBound>);

impl Quota {
    /// The first bound that `request` exceeds, with no help from a reservation.
    pub fn blocking(&self, request: &Quantities) -> Option<&QuotaBound> {
        self.0.iter().find(|bound| request.get(&bound.resource) > bound.headroom)
    }

    /// By how much `request` exceeds the bounds. It sums different units, so use it only to
    /// compare.
    pub fn excess(&self, request: &Quantities) -> u128 {
        let over = |bound: &QuotaBound| request.get(&bound.resource).saturating_sub(bound.headroom);
        self.0.iter().map(|bound| u128::from(over(bound))).sum()
    }

    pub fn could_ever_admit(&self, request: &Quantities) -> bool {
        self.0.iter().all(|bound| request.get(&bound.resource) <= bound.most)
    }
}

/// The resources that are held back for guarantees. A guarantee that rescindable offers meet would
/// be unmet if they were taken, so with any such offer all guaranteed resources count.
pub(crate) fn owed_resources(state: &State) -> &Quantities {
    let root = state.account(state.root());
    if state.offers().rescindable.is_empty() {
        &root.children_unmet
    } else {
        &root.children_guaranteed
    }
}

/// With revocation on, unused guarantees are lent to revocable work. Non-revocable work cannot be
/// taken back, so it must leave enough for all guarantees.
fn non_revocable_bounds(state: &State, member: AccountKey) -> Vec<QuotaBound> {
    let root = state.account(state.root());
    if !state.account(member).non_revocable {
        return Vec::new();
    }
    // What the member can take within what is protected anyway: in all, and outside reservations.
    let mut whole_guarantee = Quantities::default();
    let mut own_guarantee = Quantities::default();
    let mut all_guarantees = Quantities::default();
    for account in
        state.chain(member).map(|key| state.account(key)).filter(|it| it.level == Level::Role)
    {
        let unassigned = account.protected.beyond(&account.children_protected);
        whole_guarantee += &unassigned;
        own_guarantee += &unassigned;
        own_guarantee = own_guarantee.least(&account.protected.beyond(&account.tied_up()));
        all_guarantees += &account.guaranteed.beyond(&account.children_guaranteed);
    }
    // A closed agent can meet no guarantee. Its reservations stay in, as they are in `protected`.
    let total = state.totals().total.beyond(&state.totals().closed.unreserved);
    let surplus = total.beyond(&root.children_protected);
    let most = total.beyond(&root.children_guaranteed);
    let bound = |(name, _): (&ResourceName, u64)| QuotaBound {
        account: state.root(),
        resource: name.clone(),
        headroom: own_guarantee.get(name).saturating_add(surplus.get(name)),
        reserved: whole_guarantee.get(name) - own_guarantee.get(name),
        most: all_guarantees.get(name).saturating_add(most.get(name)),
        own_guarantee: own_guarantee.get(name),
        overdraft: 0,
        deficit: root.children_protected.get(name).saturating_sub(total.get(name)),
    };
    root.children_guaranteed.iter().map(bound).collect()
}

/// Whether any limit or guarantee can bound the member, with the roles' current settings.
pub(crate) fn has_quota(state: &State, member: AccountKey) -> bool {
    !state.account(state.root()).children_guaranteed.is_empty()
        || (state.accounts().limited != 0
            && state.chain(member).any(|it| !state.account(it).settings.limit.is_empty()))
}

pub(crate) fn quota_of(state: &State, member: AccountKey) -> Quota {
    if !has_quota(state, member) {
        return Quota::default();
    }
    let mut bounds = Vec::new();
    // The guarantees of the member's roles: their unused part, and all of them.
    let mut own_guarantee = Quantities::default();
    let mut all_guarantees = Quantities::default();
    let mut usable = Quantities::default();
    // The idle reservations of its roles, and the part of those that covers others' guarantees.
    let mut idle = Quantities::default();
    let mut covering = Quantities::default();
    for key in state.chain(member) {
        let account = state.account(key);
        usable += &account.own_reserved;
        let uncovered = account.children_uncovered();
        if !account.own_idle_reserved.is_empty() {
            idle += &account.own_idle_reserved;
            covering +=
                &account.children_unmet.beyond(&own_guarantee).least(&account.own_idle_reserved);
            own_guarantee = own_guarantee.least(&uncovered);
        }
        let mut bound = |resource: &ResourceName, available: u64, whole: u64, overdraft: u64| {
            let beyond_others = |amount: u64, guaranteed: &Quantities, own: &Quantities| {
                own.get(resource).saturating_add(amount.saturating_sub(guaranteed.get(resource)))
            };
            let headroom = beyond_others(available, &uncovered, &own_guarantee).min(available);
            // What other roles use of their own reservations will never come free for this member.
            let foreign = account.reserved.get(resource) - usable.get(resource);
            let returning = account.consumed().get(resource).saturating_sub(foreign);
            let most =
                beyond_others(whole, &account.children_guaranteed, &all_guarantees).min(whole);
            bounds.push(QuotaBound {
                overdraft,
                deficit: uncovered.get(resource).saturating_sub(available),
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
            bound(resource, limit.saturating_sub(consumed), limit, consumed.saturating_sub(limit));
        }
        if account.parent.is_none() && state.revocations().mode == RevocationMode::On {
            bounds.extend(non_revocable_bounds(state, member));
        } else if account.parent.is_none() {
            let mut owed = covering.clone();
            owed += owed_resources(state);
            for (resource, _) in owed.iter() {
                // A guarantee may exceed the cluster. The agents' free resources are the real
                // limit.
                let least = |amount: u64, own: &Quantities| amount.max(own.get(resource));
                let spare = state.totals().spare.get(resource);
                let total = state.totals().total.get(resource);
                bound(resource, least(spare, &own_guarantee), least(total, &all_guarantees), 0);
            }
        } else if !account.settings.guarantee.is_empty() {
            own_guarantee += &account.unmet.beyond(&uncovered);
            all_guarantees += &account.guaranteed.beyond(&account.children_guaranteed);
        }
    }
    Quota(bounds)
}
