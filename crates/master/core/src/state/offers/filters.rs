//! What follows when a framework does not use an offer: filters and penalties, both per agent.
//!
//! A *filter* stops the framework from being offered what it has declined, or less. A *penalty*
//! means that it is served on that agent only after everyone else, and its offers there get no
//! hold.

use std::time::Duration;

use allot_model::{Resources, Time, limits};

use super::Offer;
use crate::state::{State, Timer};
use crate::table::{AccountKey, AgentKey, FrameworkKey};

/// Without a minimum, a framework that declines at once would be offered the same without end.
const SHORTEST_FILTER: Duration = Duration::from_secs(1);

/// The most filters of one member on one agent. Beyond this, the one that ends first is dropped.
const FILTERS: usize = 16;

/// The penalty for an unused offer lasts this many times as long as the offer was held. So a
/// framework that hoards keeps an agent from others for at most a hundredth of the time.
const PENALTY_FACTOR: u32 = 100;

const SHORTEST_PENALTY: Duration = Duration::from_secs(1);

const LONGEST_PENALTY: Duration = Duration::from_secs(300);

/// One member's filters on one agent.
pub(crate) struct OfferFilters {
    framework: FrameworkKey,
    pub filters: Vec<Filter>,
}

/// Blocks an offer of this much or less. Filters are not added together.
pub(crate) struct Filter {
    pub refused: Resources,
    pub until: Time,
    /// False if only an open offer was declined. Such a filter does not block declared demand.
    pub applies_to_demand: bool,
}

impl State {
    pub fn add_filter(&mut self, offer: &Offer, refused: &Resources, refuse: Duration) {
        let until = self.now + refuse.clamp(SHORTEST_FILTER, limits::TIMEOUT);
        let applies_to_demand = !offer.slots.is_empty();
        let Offer { framework, member, agent, .. } = *offer;
        self.change_filters(framework, member, agent, |OfferFilters { filters, .. }| {
            filters.retain(|old| {
                old.until > until
                    || (old.applies_to_demand && !applies_to_demand)
                    || !old.refused.fits_within(refused)
            });
            filters.sort_by_key(|filter| std::cmp::Reverse(filter.until));
            filters.truncate(FILTERS - 1);
            filters.push(Filter { refused: refused.clone(), until, applies_to_demand });
        });
    }

    /// Penalises the framework for an offer that has ended without a launch.
    pub fn penalise(&mut self, offer: &Offer) {
        if offer.from_revocation {
            self.suspend_revocations(offer.framework);
        }
        if !self.protections().holds {
            return self.note_unused_offer(offer.framework, offer.member);
        }
        let penalty = self.now.since(offer.held_since).saturating_mul(PENALTY_FACTOR);
        let Offer { framework, agent, .. } = *offer;
        let until = self.agents.rows[agent].penalties.entry(framework).or_default();
        *until = (*until).max(self.now + penalty.clamp(SHORTEST_PENALTY, LONGEST_PENALTY));
        self.timers.set(Timer::Penalty(agent, framework), *until);
        self.frameworks.rows[framework].penalised_on.insert(agent);
        self.note_unused_offer(framework, offer.member);
        let claimed = self.agents.rows[agent].claimed.as_ref();
        if claimed.is_some_and(|it| self.demands.rows[it.demand].framework == framework) {
            self.drop_claim_on(agent);
        }
        let others =
            self.offers_on(&self.agents.rows[agent]).filter(|(_, it)| it.framework == framework);
        for number in others.map(|(number, _)| number).collect::<Vec<_>>() {
            self.review_hold(number);
        }
    }

    pub fn end_penalty(&mut self, agent: AgentKey, framework: FrameworkKey) {
        self.agents.rows[agent].penalties.remove(&framework);
        self.frameworks.rows[framework].penalised_on.remove(&agent);
        self.timers.cancel(Timer::Penalty(agent, framework));
        self.agent_freed(agent);
        for member in self.frameworks.rows[framework].members.values().copied().collect::<Vec<_>>()
        {
            self.quota_freed(member);
        }
    }

    fn change_filters(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        agent: AgentKey,
        change: impl FnOnce(&mut OfferFilters),
    ) {
        let offer_filters =
            self.agents.rows[agent].offer_filters.entry(member).or_insert_with(|| {
                self.frameworks.rows[framework].offer_filters.insert((member, agent));
                OfferFilters { framework, filters: Vec::new() }
            });
        change(offer_filters);
        let ends = offer_filters.filters.iter().map(|filter| filter.until);
        if let Some(at) = ends.min() {
            self.timers.set(Timer::Filters(agent, member), at);
        } else {
            self.agents.rows[agent].offer_filters.remove(&member);
            self.frameworks.rows[framework].offer_filters.remove(&(member, agent));
            self.timers.cancel(Timer::Filters(agent, member));
        }
    }

    /// Removes filters, so that more may fit on the agent.
    fn relax_filters(
        &mut self,
        agent: AgentKey,
        member: AccountKey,
        change: impl FnOnce(&mut OfferFilters),
    ) {
        let framework = self.agents.rows[agent].offer_filters[&member].framework;
        self.change_filters(framework, member, agent, change);
        self.resources_returned(agent, member);
    }

    pub fn expire_filters(&mut self, agent: AgentKey, member: AccountKey) {
        let now = self.now;
        self.relax_filters(agent, member, |offer_filters| {
            offer_filters.filters.retain(|filter| filter.until > now);
        });
    }

    pub fn drop_filters(&mut self, framework: FrameworkKey, applies: impl Fn(AccountKey) -> bool) {
        let all = self.frameworks.rows[framework].offer_filters.iter().copied();
        for (member, agent) in all.filter(|&(member, _)| applies(member)).collect::<Vec<_>>() {
            self.relax_filters(agent, member, |offer_filters| offer_filters.filters.clear());
        }
    }

    pub(in crate::state) fn lift_penalties(&mut self, framework: FrameworkKey) {
        while let Some(&agent) = self.frameworks.rows[framework].penalised_on.first() {
            self.end_penalty(agent, framework);
        }
    }

    pub(in crate::state) fn clear_filters_and_penalties(&mut self, agent: AgentKey) {
        while let Some((&member, _)) = self.agents.rows[agent].offer_filters.first_key_value() {
            self.relax_filters(agent, member, |offer_filters| offer_filters.filters.clear());
        }
        while let Some((&framework, _)) = self.agents.rows[agent].penalties.first_key_value() {
            self.end_penalty(agent, framework);
        }
    }
}
