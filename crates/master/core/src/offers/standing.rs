//! What a framework's past answers on an agent mean for its next offer there: filters, and being
//! last.

use std::time::Duration;

use allot_model::{Resources, Time, limits};

use super::Offer;
use crate::Core;
use crate::table::{AccountKey, AgentKey, FrameworkKey};
use crate::timers::Timer;

/// Without it, a framework that declines at once would be offered the same again without end.
const SHORTEST_FILTER: Duration = Duration::from_secs(1);

/// Filters of one member on one agent. Past this, the one that would end first is dropped.
const FILTERS: usize = 16;

/// An unused offer puts its framework last for this many times as long as it was held. So each
/// hoarder keeps an agent from others for at most a hundredth of the time.
const PENALTY_FACTOR: u32 = 100;
const SHORTEST_PENALTY: Duration = Duration::from_secs(1);
const LONGEST_PENALTY: Duration = Duration::from_secs(300);

/// One member's standing on one agent.
pub(crate) struct Standing {
    framework: FrameworkKey,
    pub filters: Vec<Filter>,
    /// Until then it is offered only what nobody else wants there, with no hold.
    pub last_until: Option<Time>,
}

/// Blocks an offer of this much or less. Each filter is judged alone.
pub(crate) struct Filter {
    pub refused: Resources,
    pub until: Time,
    /// What was refused as an open offer was not refused for demand that comes later.
    pub binds_demand: bool,
}

impl Core {
    pub(crate) fn filter(&mut self, offer: &Offer, refuse: Duration) {
        let until = self.now + refuse.clamp(SHORTEST_FILTER, limits::TIMEOUT);
        let binds_demand = !offer.slots.is_empty();
        self.change_standing(
            offer.framework,
            offer.member,
            offer.agent,
            |Standing { filters, .. }| {
                filters.retain(|old| {
                    old.until > until
                        || (old.binds_demand && !binds_demand)
                        || !old.refused.fits_within(&offer.resources)
                });
                filters.sort_by_key(|filter| std::cmp::Reverse(filter.until));
                filters.truncate(FILTERS - 1);
                filters.push(Filter { refused: offer.resources.clone(), until, binds_demand });
            },
        );
    }

    /// The offer has ended without a launch.
    pub(crate) fn put_last(&mut self, offer: &Offer) {
        let penalty = self.now.since(offer.held_since).saturating_mul(PENALTY_FACTOR);
        let until = Some(self.now + penalty.clamp(SHORTEST_PENALTY, LONGEST_PENALTY));
        self.change_standing(offer.framework, offer.member, offer.agent, |standing| {
            standing.last_until = standing.last_until.max(until);
        });
        self.note_unused_offer(offer.framework, offer.member);
        self.drop_earmark_of(offer.member, offer.agent);
    }

    fn change_standing(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        agent: AgentKey,
        change: impl FnOnce(&mut Standing),
    ) {
        let standing = self.agents.rows[agent].standings.entry(member).or_insert_with(|| {
            self.frameworks.rows[framework].standings.insert((member, agent));
            Standing { framework, filters: Vec::new(), last_until: None }
        });
        change(standing);
        let ends = standing.filters.iter().map(|filter| filter.until).chain(standing.last_until);
        if let Some(at) = ends.min() {
            self.timers.set(Timer::Standing(agent, member), at);
        } else {
            self.agents.rows[agent].standings.remove(&member);
            self.frameworks.rows[framework].standings.remove(&(member, agent));
            self.timers.cancel(Timer::Standing(agent, member));
        }
    }

    /// Changes a standing in the member's favour.
    fn relax(&mut self, agent: AgentKey, member: AccountKey, change: impl FnOnce(&mut Standing)) {
        let framework = self.agents.rows[agent].standings[&member].framework;
        self.change_standing(framework, member, agent, change);
        self.came_free(agent, member);
    }

    pub(crate) fn age_standing(&mut self, agent: AgentKey, member: AccountKey) {
        let now = self.now;
        self.relax(agent, member, |standing| {
            standing.filters.retain(|filter| filter.until > now);
            standing.last_until.take_if(|until| *until <= now);
        });
    }

    fn relax_all(
        &mut self,
        framework: FrameworkKey,
        applies: impl Fn(AccountKey) -> bool,
        change: fn(&mut Standing),
    ) {
        let all = self.frameworks.rows[framework].standings.iter().copied();
        for (member, agent) in all.filter(|&(member, _)| applies(member)).collect::<Vec<_>>() {
            self.relax(agent, member, change);
        }
    }

    pub(crate) fn drop_filters(
        &mut self,
        framework: FrameworkKey,
        applies: impl Fn(AccountKey) -> bool,
    ) {
        self.relax_all(framework, applies, |standing| standing.filters.clear());
    }

    pub(super) fn pardon(&mut self, framework: FrameworkKey) {
        self.relax_all(framework, |_| true, |standing| standing.last_until = None);
    }

    pub(crate) fn clear_standings_of(
        &mut self,
        framework: FrameworkKey,
        applies: impl Fn(AccountKey) -> bool,
    ) {
        self.relax_all(framework, applies, clear);
    }

    pub(crate) fn clear_standings_on(&mut self, agent: AgentKey) {
        while let Some((&member, _)) = self.agents.rows[agent].standings.first_key_value() {
            self.relax(agent, member, clear);
        }
    }
}

fn clear(standing: &mut Standing) {
    standing.filters.clear();
    standing.last_until = None;
}
