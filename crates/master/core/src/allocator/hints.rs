//! Keeps a demand's next tasks on the agent of its last, when a large cluster is handed out.
//!
//! Demands are served a task at a time, so each would get a sliver of every agent, in an offer of
//! its own. A plan only steers the search: who is next stays as it is, and a demand that finds no
//! other room takes what is planned for another.

use super::free_index::Available;
use super::search::FEW;
use crate::small_map::SmallMap;
use crate::table::{AgentKey, Column, DemandId};
use crate::{Core, PlacementPolicy};

/// A round with fewer placements has little to gather.
const LARGE_ROUND: usize = 32;
/// A search passes over each agent that is planned full.
const MOST_HINTS: usize = 128;

#[derive(Clone, Copy)]
struct Hint {
    agent: AgentKey,
    tasks: u64,
    shape: Available,
}

/// Those of one round.
#[derive(Default)]
pub(super) struct PlacementHints {
    by_demand: SmallMap<DemandId, Hint>,
    /// The cpus and the memory in each agent's plans.
    hinted: Column<(u64, u64)>,
    placements: usize,
    /// The least and the most memory to a cpu that a waiting demand asks for.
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

    /// How many tasks of this shape the agent's stock holds beside the plans.
    pub fn tasks_that_fit(&self, agent: AgentKey, available: Available, shape: Available) -> u64 {
        let (cpus, mem) = self.hinted[agent];
        let times = |has: u64, hinted, needs| has.saturating_sub(hinted).checked_div(needs);
        let times = [times(available.cpus, cpus, shape.cpus), times(available.mem, mem, shape.mem)];
        times.into_iter().flatten().min().unwrap_or(0)
    }

    /// Replaces the demand's plan.
    fn set(&mut self, demand: DemandId, hint: Hint) {
        if let Some(Hint { agent, tasks, shape }) = self.by_demand.get(&demand).copied() {
            let (cpus, mem) = self.hinted[agent];
            self.hinted[agent] = (cpus - tasks * shape.cpus, mem - tasks * shape.mem);
        }
        let (Hint { agent, tasks, shape }, (cpus, mem)) = (hint, self.hinted[hint.agent]);
        if tasks == 0 {
            self.by_demand.remove(&demand);
        } else {
            self.hinted[agent] = (cpus + tasks * shape.cpus, mem + tasks * shape.mem);
            *self.by_demand.get_or_insert_with(&demand, || hint) = hint;
        }
    }

    pub fn clear(&mut self) {
        for (_, hint) in std::mem::take(&mut self.by_demand).iter() {
            self.hinted[hint.agent] = (0, 0);
        }
        (self.placements, self.mem_per_cpu_range) = (0, None);
    }
}

impl Core {
    /// The demand has just been served on this agent.
    pub(super) fn update_hint(&mut self, demand: DemandId, agent: AgentKey) {
        let shape = Available::of(self.demands.rows[demand].spec.shape.amounts());
        self.allocator.hints.placements += 1;
        let tasks = match self.allocator.hints.by_demand.get(&demand) {
            Some(hint) if hint.agent == agent => hint.tasks - 1,
            _ => self.tasks_to_hint(demand, agent, shape).unwrap_or(0),
        };
        self.allocator.hints.set(demand, Hint { agent, tasks, shape });
    }

    fn tasks_to_hint(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        shape: Available,
    ) -> Option<u64> {
        let (row, hints) = (&self.demands.rows[demand], &mut self.allocator.hints);
        let is_due = hints.placements > LARGE_ROUND
            && hints.by_demand.len() < MOST_HINTS
            && self.agents.rows.len() > FEW
            && self.settings.placement == PlacementPolicy::Pack
            && !(row.open || shape.scarce)
            && row.constraints.spreads().next().is_none()
            && row.constraints.caps().next().is_none();
        let available = is_due.then(|| self.allocator.free_index.available(agent))??;
        let (least, most) = *hints.mem_per_cpu_range.get_or_insert_with(|| {
            let waiting = self.allocator.waiting.iter().map(|&it| &self.demands.rows[it]);
            let declared = waiting.filter(|it| !it.open);
            let mem_per_cpu_range =
                declared.map(|it| mem_per_cpu(Available::of(it.spec.shape.amounts())));
            mem_per_cpu_range
                .fold((f64::MAX, 0.0), |(least, most), it| (least.min(it), most.max(it)))
        });
        // Shapes that lean both ways fill an agent only together.
        let is_one_sided = most <= mem_per_cpu(available) || least >= mem_per_cpu(available);
        (is_one_sided && !available.scarce)
            .then(|| hints.tasks_that_fit(agent, available, shape).min(row.unserved()))
    }
}
