//! Why a framework's demand is not running, from the allocator's own checks.

use std::collections::BTreeMap;

use allot_model::{Refusal, Time};

use crate::Core;
use crate::allocator::Miss;
use crate::views::{Explanation, Explanations};
use crate::wants::Want;

/// Each costs a look at every agent.
const DEMANDS: usize = 20;

impl Core {
    /// Explains the demands that have waited longest, of the framework with this id, name or prefix.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        let row = &self.frameworks.rows[self.find_framework(framework)?];
        let mut wants: Vec<_> = row.demands.values().map(|&want| &self.wants.rows[want]).collect();
        wants.sort_by_key(|want| want.since);
        Ok(Explanations {
            framework: row.record.id.clone(),
            framework_name: row.record.info.name.clone(),
            omitted: wants.len().saturating_sub(DEMANDS) as u64,
            demands: wants.iter().take(DEMANDS).map(|want| self.explain_want(now, want)).collect(),
        })
    }

    fn explain_want(&self, now: Time, want: &Want) -> Explanation {
        let mut misses = BTreeMap::<Miss, u64>::new();
        for (key, _) in self.agents.rows.iter().filter(|(_, agent)| agent.session.is_some()) {
            if let Err(miss) = self.fit(want, key) {
                *misses.entry(miss).or_default() += 1;
            }
        }
        let count = |miss| misses.get(&miss).copied().unwrap_or(0);
        let agents = self.agents.connected;
        let suitable = agents - count(Miss::Unenforced) - count(Miss::TooSmall);
        let shape = &want.demand.shape;
        let summary = if want.unserved() == 0 {
            "all of it is on offer to the framework".to_string()
        } else if agents == 0 {
            "no agent is connected".to_string()
        } else if count(Miss::Unenforced) == agents {
            format!("fits no agent: none enforces limits on {}", want.demand.requires)
        } else if suitable == 0 {
            format!("fits no agent: none has {shape:#}, even when empty")
        } else if count(Miss::Filtered) != 0 {
            "the framework has declined the agents that have room".to_string()
        } else {
            format!("the agents that could hold {shape:#} are busy")
        };
        Explanation {
            demand: want.demand.clone(),
            offered: want.offered,
            waited: now.since(want.since),
            suitable_agents: suitable,
            summary,
        }
    }
}
