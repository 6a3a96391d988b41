//! How much one member could have of one agent if that were open: now, and once all tasks have
//! ended. The difference tells a task that waits for its turn from one that would wait for ever.

use std::borrow::Cow;

use allot_model::{Resources, RoleName};

use crate::fit::{self, Quota, QuotaBound};
use crate::state::{Agent, Allotment, State};
use crate::table::AccountKey;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum When {
    /// What is on offer on the agent counts as free, since every offer ends.
    Now,
    /// With no task running anywhere.
    Idle,
}

#[derive(Clone, Copy)]
pub(super) struct Space<'a> {
    pub state: &'a State,
    pub member: AccountKey,
    pub quota: &'a Quota,
    pub agent: &'a Agent,
}

/// A reservation that the member may not use.
pub(super) struct Foreign<'a> {
    pub role: &'a RoleName,
    pub resources: &'a Resources,
    pub dynamic: bool,
}

impl<'a> Space<'a> {
    /// As they were made. Those in force are lifted while the agent is unreachable.
    pub fn foreign_reservations(&self) -> impl Iterator<Item = Foreign<'a>> + use<'a> {
        let Self { state, member, agent, .. } = *self;
        let fixed = agent.info.reservations.iter();
        let fixed = fixed.map(|(role, resources)| Foreign { role, resources, dynamic: false });
        let dynamic = state.dynamic_reservations_on(&agent.info.id);
        let dynamic =
            dynamic.map(|it| Foreign { role: &it.role, resources: &it.resources, dynamic: true });
        fixed.chain(dynamic).filter(move |it| !state.account(member).role.is_within(it.role))
    }

    /// What neither a task, a volume nor a claim has, whether it is reserved or not.
    pub fn unused(&self) -> Resources {
        let Self { state, agent, .. } = *self;
        if !agent.counted {
            let needs = agent.allocations.values().map(|it| &it.needs);
            return needs.fold(agent.info.resources.clone(), |rest, it| rest.without(it));
        }
        let mut unused = agent.free.clone();
        state.offers_on(agent).for_each(|(_, offer)| unused += &offer.resources);
        unused
    }

    /// What the agent has for the member, without regard to its quota.
    pub fn pool(&self, when: When) -> Cow<'a, Resources> {
        let Self { state, member, agent, .. } = *self;
        let unreserved = |all: Resources| {
            Cow::Owned(self.foreign_reservations().fold(all, |rest, it| rest.without(it.resources)))
        };
        match (when, agent.counted) {
            (When::Now, true) => fit::usable_on(state, member, agent, Some(&|_| true)).pool,
            (When::Idle, true) => fit::capacity_for(state, member, agent),
            (When::Now, false) => unreserved(self.unused()),
            (When::Idle, false) => unreserved(fit::capacity_for(state, member, agent).into_owned()),
        }
    }

    /// By how much a task on this agent exceeds one bound of the quota. Where that cannot be known
    /// for an idle cluster, this is the least that it can be.
    pub fn excess(&self, bound: &QuotaBound, needs: &Allotment, when: When) -> u64 {
        let Self { state, member, agent, .. } = *self;
        let name = &bound.resource;
        let account = state.account(bound.account);
        // The root's bounds leave out a closed agent, so opening it would raise them.
        let opened = match account.parent {
            Some(_) => 0,
            None if agent.counted => agent.closed.unreserved.get(name),
            None => self.pool(When::Now).amounts().get(name),
        };
        let usable = fit::usable_on(state, member, agent, Some(&|_| true));
        let now = usable.excess(bound, needs).saturating_sub(opened.saturating_sub(bound.deficit));
        if when == When::Now || now == 0 {
            return now;
        }

        let charged = needs.resources.amounts().get(name).saturating_sub(needs.uncharged.get(name));
        let above_most = charged.saturating_sub(bound.most.saturating_add(opened));
        let deficit = bound.deficit.saturating_sub(opened);
        let after_returns = now.saturating_add(deficit).saturating_sub(account.held.get(name));
        // Reservations count toward a limit for good, and only its own on this agent are of use.
        let limit = account.settings.limit.iter().find(|it| it.0 == name);
        let beside_reservations = limit.map_or(0, |(_, limit)| {
            let own = agent.reserved.iter().filter(|it| {
                state.is_within(member, it.role) && state.is_within(it.role, bound.account)
            });
            let own: u64 = own.map(|it| it.resources.amounts().get(name)).sum();
            charged.saturating_sub((limit + own).saturating_sub(account.reserved.get(name)))
        });
        above_most.max(after_returns).max(beside_reservations).min(now)
    }

    /// The index of the first bound that a task on this agent exceeds.
    pub fn exceeded_bound(&self, needs: &Allotment, when: When) -> Option<usize> {
        self.quota.0.iter().position(|bound| self.excess(bound, needs, when) != 0)
    }

    /// The most ports that one task may have, if this one has more.
    pub fn exceeded_port_limit(&self, task: &Resources) -> Option<u64> {
        fit::exceeded_port_limit(self.state, self.member, task, self.agent)
    }

    pub fn fits(&self, needs: &Allotment, when: When) -> bool {
        needs.resources.fits_within(&self.pool(when))
            && self.exceeded_port_limit(&needs.resources).is_none()
            && self.exceeded_bound(needs, when).is_none()
    }
}
