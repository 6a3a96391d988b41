//! What one member could take from one agent: what is free there, less other roles' reservations.

use std::borrow::Cow;
use std::collections::BTreeSet;

use allot_model::{Quantities, ResourceName, Resources, TaskId};

use super::quota::{Quota, QuotaBound};
use crate::state::{Agent, Allotment, Offer, State};
use crate::table::AccountKey;

pub(crate) struct Usable<'a> {
    state: &'a State,
    pub pool: Cow<'a, Resources>,
    /// What is idle of each reservation that the member may use.
    own: Vec<(AccountKey, Quantities)>,
}

impl Usable<'_> {
    /// By how much the allotment exceeds a bound on this agent.
    pub fn excess(&self, bound: &QuotaBound, allotment: &Allotment) -> u64 {
        let name = &bound.resource;
        // An idle reservation is charged already, so taking it costs nothing more.
        let within = self.own.iter().filter(|(role, _)| self.state.is_within(*role, bound.account));
        let idle = within.fold(0, |sum: u64, (_, idle)| sum.saturating_add(idle.get(name)));
        let most =
            bound.headroom.saturating_add(idle.min(bound.reserved)).saturating_sub(bound.overdraft);
        let whole = allotment.resources.amounts().get(name);
        let charged = whole.saturating_sub(allotment.uncharged.get(name));
        // Uncharged overhead still uses up the free resources that are held back for guarantees.
        let takes_spare = bound.account == self.state.root() && charged > bound.own_guarantee;
        (if takes_spare { whole } else { charged }).saturating_sub(most)
    }

    /// The index of the first bound that the allotment exceeds on this agent.
    pub fn blocking(&self, quota: &Quota, allotment: &Allotment) -> Option<usize> {
        quota.0.iter().position(|bound| self.excess(bound, allotment) != 0)
    }

    /// The part of `allotment` that the quota admits on this agent.
    pub fn cut(&self, quota: &Quota, mut allotment: Allotment) -> Allotment {
        for bound in &quota.0 {
            let over = self.excess(bound, &allotment);
            if over != 0 {
                let over = Resources::default().with_amount(&bound.resource, over);
                allotment = allotment.narrowed_to(allotment.resources.without(&over));
            }
        }
        allotment
    }
}

/// What the member could use if the `returned` offers were rescinded.
pub(crate) fn usable_on<'a>(
    state: &'a State,
    member: AccountKey,
    agent: &'a Agent,
    returned: Option<&dyn Fn(&Offer) -> bool>,
) -> Usable<'a> {
    let mut usable = Usable { state, pool: Cow::Borrowed(&agent.free), own: Vec::new() };
    let idle = match returned {
        None => agent.reserved.iter().map(|reserved| reserved.idle.clone()).collect(),
        Some(returned) => {
            for (_, offer) in state.offers_on(agent).filter(|(_, offer)| returned(offer)) {
                *usable.pool.to_mut() += &offer.resources;
            }
            state.idle_reservations(agent, returned)
        }
    };
    withhold_reservations(state, usable, member, agent, idle)
}

/// What the member could use if the tasks in `gone` ended. With `bookings_too`, offers and claims
/// count as free as well.
pub(crate) fn usable_after<'a>(
    state: &'a State,
    member: AccountKey,
    agent: &'a Agent,
    gone: &BTreeSet<&TaskId>,
    bookings_too: bool,
) -> Usable<'a> {
    let mut pool = agent.free.clone();
    gone.iter().for_each(|id| pool += &agent.allocations[*id].booked);
    let offers = state.offers_on(agent).map(|(_, it)| (it.member, &it.resources));
    let bookings = offers.chain(agent.claimed.iter().map(|it| (it.member, &it.gathered.resources)));
    let (returned, kept): (Vec<_>, Vec<_>) = bookings.partition(|_| bookings_too);
    returned.into_iter().for_each(|(_, resources)| pool += resources);
    let staying = agent.allocations.iter().filter(|(id, _)| !gone.contains(id));
    let idle = state.idle_beside(
        agent,
        staying.filter_map(|(_, it)| Some((it.member?, &it.booked))).chain(kept),
    );
    withhold_reservations(
        state,
        Usable { state, pool: Cow::Owned(pool), own: Vec::new() },
        member,
        agent,
        idle,
    )
}

fn withhold_reservations<'a>(
    state: &State,
    mut usable: Usable<'a>,
    member: AccountKey,
    agent: &Agent,
    idle: Vec<Quantities>,
) -> Usable<'a> {
    for (reserved, idle) in agent.reserved.iter().zip(idle) {
        if state.is_within(member, reserved.role) {
            usable.own.push((reserved.role, idle));
        } else {
            let scalars =
                idle.iter().filter(|(name, _)| reserved.resources.named_amount(name) == 0);
            let add = |kept: Resources, (name, amount): (&ResourceName, u64)| {
                kept.with_amount(name, amount)
            };
            usable.pool =
                Cow::Owned(usable.pool.without(&scalars.fold(reserved.resources.named(), add)));
        }
    }
    usable
}

/// What the member could have of the agent if it had no tasks.
pub(crate) fn capacity_for<'a>(
    state: &State,
    member: AccountKey,
    agent: &'a Agent,
) -> Cow<'a, Resources> {
    let foreign = agent.reserved.iter().filter(|it| !state.is_within(member, it.role));
    let capacity = foreign.fold(Cow::Borrowed(&agent.info.resources), |rest, it| {
        Cow::Owned(rest.without(&it.resources))
    });
    if agent.volumes.is_empty() {
        return capacity;
    }
    // Volumes may lie within those reservations, so their disk is not subtracted a second time.
    let unbooked = agent.info.resources.amounts().disk_bytes() - agent.volume_disk();
    let disk = capacity.amounts().disk_bytes().min(unbooked);
    Cow::Owned(capacity.into_owned().with_amount(&ResourceName::Disk, disk))
}
