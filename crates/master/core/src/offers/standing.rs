//! What a framework's past answers on an agent mean for its next offer there.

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

/// One member's standing on one agent.
pub(crate) struct Standing {
    framework: FrameworkKey,
    pub filters: Vec<Filter>,
}

/// Blocks an offer of this much or less. Each filter is judged alone.
pub(crate) struct Filter {
    pub refused: Resources,
    pub until: Time,
}

impl Core {
    pub(crate) fn filter(&mut self, offer: &Offer, refuse: Duration) {
        let until = self.now + refuse.clamp(SHORTEST_FILTER, limits::TIMEOUT);
        let filters = &mut self.standing(offer.framework, offer.member, offer.agent).filters;
        filters.retain(|old| old.until > until || !old.refused.fits_within(&offer.resources));
        filters.sort_by_key(|filter| std::cmp::Reverse(filter.until));
        filters.truncate(FILTERS - 1);
        filters.push(Filter { refused: offer.resources.clone(), until });
        self.schedule_standing(offer.agent, offer.member);
    }

    fn standing(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        agent: AgentKey,
    ) -> &mut Standing {
        self.agents.rows[agent].standings.entry(member).or_insert_with(|| {
            self.frameworks.rows[framework].standings.insert((member, agent));
            Standing { framework, filters: Vec::new() }
        })
    }

    fn schedule_standing(&mut self, agent: AgentKey, member: AccountKey) {
        let standing = &self.agents.rows[agent].standings[&member];
        match standing.filters.iter().map(|filter| filter.until).min() {
            Some(at) => self.timers.set(Timer::Standing(agent, member), at),
            None => self.clear_standing(agent, member),
        }
    }

    pub(crate) fn age_standing(&mut self, agent: AgentKey, member: AccountKey) {
        if let Some(standing) = self.agents.rows[agent].standings.get_mut(&member) {
            standing.filters.retain(|filter| filter.until > self.now);
            self.schedule_standing(agent, member);
            self.agent_grew(agent);
        }
    }

    fn clear_standing(&mut self, agent: AgentKey, member: AccountKey) {
        if let Some(standing) = self.agents.rows[agent].standings.remove(&member) {
            self.frameworks.rows[standing.framework].standings.remove(&(member, agent));
            self.timers.cancel(Timer::Standing(agent, member));
        }
    }

    pub(crate) fn clear_standings_of(&mut self, framework: FrameworkKey) {
        while let Some(&(member, agent)) = self.frameworks.rows[framework].standings.first() {
            self.clear_standing(agent, member);
        }
    }

    pub(crate) fn clear_standings_on(&mut self, agent: AgentKey) {
        while let Some((&member, _)) = self.agents.rows[agent].standings.first_key_value() {
            self.clear_standing(agent, member);
        }
    }
}
