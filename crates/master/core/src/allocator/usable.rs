//! What one member could take from one agent: what is free there, less other roles' reservations,
//! and within its allowance.

use std::borrow::Cow;
use std::collections::BTreeSet;

use allot_model::{Quantities, ResourceName, Resources, TaskId};

use crate::Core;
use crate::accounting::Slice;
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::offers::Offer;
use crate::roles::{Bound, Quota};
use crate::table::{AccountKey, AgentKey, DemandId};

pub(crate) struct Usable<'a> {
    core: &'a Core,
    pub pool: Cow<'a, Resources>,
    /// What is idle of each reservation that the member may use.
    own: Vec<(AccountKey, Quantities)>,
}

impl Usable<'_> {
    /// By how much the piece exceeds a bound here.
    pub fn excess(&self, bound: &Bound, slice: &Slice) -> u64 {
        let name = &bound.resource;
        // An idle reservation is charged already, so taking it costs nothing more.
        let within =
            self.own.iter().filter(|(role, _)| self.core.accounts.is_within(*role, bound.account));
        let idle = within.fold(0, |sum: u64, (_, idle)| sum.saturating_add(idle.get(name)));
        let most =
            bound.headroom.saturating_add(idle.min(bound.reserved)).saturating_sub(bound.overdraft);
        let whole = slice.resources.amounts().get(name);
        let charged = whole.saturating_sub(slice.uncharged.get(name));
        // Overhead that no quota is charged for still uses up what is held back for others.
        let takes_spare = bound.account == self.core.accounts.root && charged > bound.own_guarantee;
        (if takes_spare { whole } else { charged }).saturating_sub(most)
    }

    /// The index of the first bound that the piece exceeds here.
    pub fn blocking(&self, quota: &Quota, slice: &Slice) -> Option<usize> {
        quota.0.iter().position(|bound| self.excess(bound, slice) != 0)
    }

    /// The part of `slice` that the allowance admits here.
    pub fn cut(&self, quota: &Quota, mut slice: Slice) -> Slice {
        for bound in &quota.0 {
            let over = self.excess(bound, &slice);
            if over != 0 {
                let over = Resources::default().with_amount(&bound.resource, over);
                slice = slice.part(slice.resources.without(&over));
            }
        }
        slice
    }
}

impl DemandEntry {
    pub fn may_reclaim(&self, offer: &Offer) -> bool {
        offer.rescindable && offer.framework != self.framework
    }
}

impl Core {
    /// The room as it would be with the `returned` offers rescinded.
    pub(crate) fn usable<'a>(
        &'a self,
        member: AccountKey,
        agent: &'a Agent,
        returned: Option<&dyn Fn(&Offer) -> bool>,
    ) -> Usable<'a> {
        let mut usable = Usable { core: self, pool: Cow::Borrowed(&agent.free), own: Vec::new() };
        let idle = match returned {
            None => agent.reserved.iter().map(|reserved| reserved.idle.clone()).collect(),
            Some(returned) => {
                for (_, offer) in self.offers_on(agent).filter(|(_, offer)| returned(offer)) {
                    *usable.pool.to_mut() += &offer.resources;
                }
                self.idle_reservations(agent, returned)
            }
        };
        self.withhold_reservations(usable, member, agent, idle)
    }

    /// The room as it would be with these tasks gone, and perhaps every offer and earmark too.
    pub(crate) fn usable_after<'a>(
        &'a self,
        member: AccountKey,
        agent: &'a Agent,
        gone: &BTreeSet<&TaskId>,
        bookings_too: bool,
    ) -> Usable<'a> {
        let mut pool = agent.free.clone();
        gone.iter().for_each(|id| pool += &agent.allocations[*id].booked);
        let offers = self.offers_on(agent).map(|(_, it)| (it.member, &it.resources));
        let bookings =
            offers.chain(agent.earmark.iter().map(|it| (it.member, &it.gathered.resources)));
        let (returned, kept): (Vec<_>, Vec<_>) = bookings.partition(|_| bookings_too);
        returned.into_iter().for_each(|(_, resources)| pool += resources);
        let staying = agent.allocations.iter().filter(|(id, _)| !gone.contains(id));
        let idle = self.idle_beside(
            agent,
            staying.filter_map(|(_, it)| Some((it.member?, &it.booked))).chain(kept),
        );
        self.withhold_reservations(
            Usable { core: self, pool: Cow::Owned(pool), own: Vec::new() },
            member,
            agent,
            idle,
        )
    }

    fn withhold_reservations<'a>(
        &self,
        mut usable: Usable<'a>,
        member: AccountKey,
        agent: &Agent,
        idle: Vec<Quantities>,
    ) -> Usable<'a> {
        for (reserved, idle) in agent.reserved.iter().zip(idle) {
            if self.accounts.is_within(member, reserved.role) {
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

    /// What the member could have of the agent if it were empty.
    pub(crate) fn capacity_for<'a>(
        &self,
        member: AccountKey,
        agent: &'a Agent,
    ) -> Cow<'a, Resources> {
        let foreign = agent.reserved.iter().filter(|it| !self.accounts.is_within(member, it.role));
        foreign.fold(Cow::Borrowed(&agent.info.resources), |rest, it| {
            Cow::Owned(rest.without(&it.resources))
        })
    }

    /// Rescinds as few ripe offers as it takes for the demand to have `slice`, and picks that.
    pub(super) fn take_resources(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        slice: &Slice,
    ) -> Slice {
        let request = &slice.resources;
        while let Some(number) = self.offer_in_the_way(&self.demands.rows[demand], agent, slice) {
            self.rescind_unused(number, "its hold is over, and another framework wants it");
        }
        let member = self.demands.rows[demand].member;
        if !self.agents.rows[agent].reserved.is_empty() {
            // A guarantee that is met from a parent's reservation holds less back from the others.
            self.quota_freed(member);
        }
        let row = &self.agents.rows[agent];
        let pool = self.usable(member, row, None).pool;
        let pool =
            self.demands.rows[demand].preferred_pool(row, &pool, request).map_or(pool, Cow::Owned);
        // Its own reserved ports and devices first, which leaves the others for everybody.
        let mut picked = Resources::default();
        for reserved in row.reserved.iter().filter(|it| self.accounts.is_within(member, it.role)) {
            picked +=
                &pool.pick_up_to(&reserved.resources.named()).pick_up_to(&request.lacking(&picked));
        }
        if picked.is_empty() {
            return slice.part(pool.pick_up_to(request));
        }
        picked += &pool.without(&picked).pick_up_to(&request.lacking(&picked));
        slice.part(picked)
    }

    fn offer_in_the_way(
        &self,
        demand: &DemandEntry,
        agent: AgentKey,
        slice: &Slice,
    ) -> Option<u64> {
        let request = &slice.resources;
        let agent = Some(&self.agents.rows[agent]).filter(|agent| !agent.rescindable.is_empty())?;
        let usable = self.usable(demand.member, agent, None);
        let lacking = request.lacking(&usable.pool.pick_up_to(request));
        if lacking.is_empty() && usable.blocking(&self.quota(demand.member), slice).is_none() {
            return None;
        }
        let rescindable = self.offers_on(agent).filter(|(_, offer)| demand.may_reclaim(offer));
        let usefulness = |offer: &Offer| {
            (
                !lacking.fits_within(&offer.resources),
                offer.resources.pick_up_to(&lacking).is_empty(),
            )
        };
        rescindable
            .min_by_key(|&(number, offer)| (usefulness(offer), number))
            .map(|(number, _)| number)
    }
}
