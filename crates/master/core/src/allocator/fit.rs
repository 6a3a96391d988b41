//! Whether one want can be served on one agent, and if not, why.
//!
//! The allocator and `explain` both ask here, so the two cannot disagree.

use allot_model::{Resources, limits};

use crate::Core;
use crate::agents::Agent;
use crate::table::AgentKey;
use crate::wants::Want;

/// What the want would be given.
pub(crate) struct Fit {
    /// One, unless it takes more to get past a filter.
    pub slots: u64,
    /// That many tasks' worth.
    pub request: Resources,
}

/// Why a want cannot be served on an agent. The causes that waiting cannot cure come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Miss {
    /// The agent does not enforce a limit that is required.
    Unenforced,
    /// It could not hold the task even if it were empty.
    TooSmall,
    /// Not enough is free.
    Busy,
    /// The framework has refused that much there.
    Filtered,
}

impl Core {
    pub(crate) fn fit(&self, want: &Want, agent: AgentKey) -> Result<Fit, Miss> {
        let agent = &self.agents.rows[agent];
        let shape = &want.demand.shape;
        if !want.demand.requires.missing_from(agent.info.enforces).is_empty() {
            return Err(Miss::Unenforced);
        }
        if !shape.fits_within(&agent.free) {
            return Err(if shape.fits_within(&agent.info.resources) {
                Miss::Busy
            } else {
                Miss::TooSmall
            });
        }
        let room = self.task_room(agent);
        if room == 0 {
            return Err(Miss::Busy);
        }
        let slots = self.slots_past_filters(want, agent);
        if slots == 1 {
            return Ok(Fit { slots, request: shape.clone() });
        }
        let request =
            Resources::from(shape.amounts().map(|_, amount| amount.saturating_mul(slots)));
        let can_repeat = shape.named().is_empty() && slots <= want.unserved().min(room);
        if can_repeat && request.fits_within(&agent.free) {
            Ok(Fit { slots, request })
        } else {
            Err(Miss::Filtered)
        }
    }

    /// How many more tasks the agent may be given.
    fn task_room(&self, agent: &Agent) -> u64 {
        let offers = agent.offers.values().map(|number| &self.offers.rows[number]);
        let promised: u64 = offers.flat_map(|offer| offer.slots.values()).sum();
        (limits::TASKS_PER_AGENT as u64).saturating_sub(agent.holdings.len() as u64 + promised)
    }

    /// The fewest tasks that make the member's offer on the agent larger than all that it refused.
    fn slots_past_filters(&self, want: &Want, agent: &Agent) -> u64 {
        let Some(standing) = agent.standings.get(&want.member) else { return 1 };
        let (shape, nothing) = (&want.demand.shape, Resources::default());
        let own =
            agent.offers.get(&want.member).map_or(&nothing, |n| &self.offers.rows[n].resources);
        let covered = standing
            .filters
            .iter()
            .filter(|filter| own.fits_within(&filter.refused))
            .map(|filter| {
                let rest = filter.refused.without(own);
                let times =
                    shape.amounts().iter().map(|(name, amount)| rest.amounts().get(name) / amount);
                times.min().filter(|_| shape.fits_within(&rest)).unwrap_or(0)
            });
        covered.max().unwrap_or(0) + 1
    }
}
