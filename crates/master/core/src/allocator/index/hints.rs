//! Placement hints: keep a demand's next tasks on the agent of its last one, in a large round.
//!
//! Demands are served one task at a time. Without hints, each would get a small piece of every
//! agent, in an offer of its own. A hint only steers the choice of agent. It does not change who is
//! served next, and a demand that fits nowhere else takes what is hinted for another.

use std::collections::BTreeSet;

use super::AgentIndex;
use super::free_index::Available;
use crate::allocator::FEW;
use crate::settings::PlacementPolicy;
use crate::small_map::SmallMap;
use crate::state::State;
use crate::table::{AgentKey, Column, DemandId};

/// Hints start after this many placements in a round. A smaller round gains little from them.
const LARGE_ROUND: usize = 32;

/// Bounds the cost of a search, which has to skip each agent that hints have filled.
const MOST_HINTS: usize = 128;

#[derive(Clone, Copy)]
struct Hint {
    agent: AgentKey,
    tasks: u64,
    shape: Available,
}

/// The hints of one round.
#[derive(Default)]
pub(crate) struct PlacementHints {
    by_demand: SmallMap<DemandId, Hint>,
    /// The cpus and the memory that hints have set aside on each agent.
    hinted: Column<(u64, u64)>,
    placements: usize,
    /// The lowest and the highest ratio of memory to cpus among the waiting demands.
    mem_per_cpu_range: Option<(f64, f64)>,
}

fn mem_per_cpu(available: Available) -> f64 {
    available.mem as f64 / available.cpus.max(1) as f64
}

impl PlacementHints {
    pub fn agent_of(&self, demand: DemandId) -> Option<AgentKey> {
        self.by_demand.get(&demand).map(|hint| hint.agent)
    }

    pub fn has_any_on(&self, agent: AgentKey) -> bool {
        self.hinted[agent] != (0, 0)
    }

    /// How many tasks of this shape fit on the agent, besides what hints have set aside.
    pub fn tasks_that_fit(&self, agent: AgentKey, available: Available, shape: Available) -> u64 {
        let (cpus, mem) = self.hinted[agent];
        let times = |has: u64, hinted, needs| has.saturating_sub(hinted).checked_div(needs);
        let times = [times(available.cpus, cpus, shape.cpus), times(available.mem, mem, shape.mem)];
        times.into_iter().flatten().min().unwrap_or(0)
    }

    /// Replaces the demand's hint.
    fn set(&mut self, demand: DemandId, hint: Hint) {
        if let Some(Hint { agent, tasks, shape }) = self.by_demand.get(&demand).copied() {
            let (cpus, mem) = self.hinted[agent];
            self.hinted[agent] = (cpus - tasks * shape.cpus, mem - tasks * shape.mem);
        }
        let Hint { agent, tasks, shape } = hint;
        let (cpus, mem) = self.hinted[agent];
        if tasks == 0 {
            self.by_demand.remove(&demand);
        } else {
            self.hinted[agent] = (cpus + tasks * shape.cpus, mem + tasks * shape.mem);
            self.by_demand.insert(demand, hint);
        }
    }

    pub fn clear(&mut self) {
        for (_, hint) in std::mem::take(&mut self.by_demand).iter() {
            self.hinted[hint.agent] = (0, 0);
        }
        self.placements = 0;
        self.mem_per_cpu_range = None;
    }
}

impl AgentIndex {
    /// The demand has just been served on this agent.
    pub fn update_hint(
        &mut self,
        state: &State,
        waiting: &BTreeSet<DemandId>,
        key: DemandId,
        agent: AgentKey,
    ) {
        let demand = state.demand(key);
        let shape = Available::of(demand.spec.shape.amounts());
        let hints = &mut self.hints;
        hints.placements += 1;
        if let Some(&hint) = hints.by_demand.get(&key).filter(|it| it.agent == agent) {
            return hints.set(key, Hint { tasks: hint.tasks - 1, ..hint });
        }
        let is_useful = hints.placements > LARGE_ROUND
            && hints.by_demand.len() < MOST_HINTS
            && state.agents().len() > FEW
            && state.settings().placement == PlacementPolicy::Pack
            && !(demand.open || shape.scarce)
            && demand.constraints.spreads().next().is_none()
            && demand.constraints.caps().next().is_none();
        let mut tasks = 0;
        if is_useful && let Some(available) = self.free_index.available(agent) {
            let (least, most) = *hints.mem_per_cpu_range.get_or_insert_with(|| {
                let declared = waiting.iter().map(|&it| state.demand(it)).filter(|it| !it.open);
                let ratios = declared.map(|it| mem_per_cpu(Available::of(it.spec.shape.amounts())));
                ratios.fold((f64::MAX, 0.0), |(least, most), it| (least.min(it), most.max(it)))
            });
            // If both CPU-heavy and memory-heavy tasks wait, it takes a mix of them to fill an
            // agent.
            let is_one_sided = most <= mem_per_cpu(available) || least >= mem_per_cpu(available);
            if is_one_sided && !available.scarce {
                tasks = hints.tasks_that_fit(agent, available, shape).min(demand.unserved());
            }
        }
        hints.set(key, Hint { agent, tasks, shape });
    }
}
