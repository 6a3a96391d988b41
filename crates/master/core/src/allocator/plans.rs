//! Keeps a demand's next tasks on the agent of its last, when a large cluster is handed out.
//!
//! Demands are served a task at a time, so each would get a sliver of every agent, in an offer of
//! its own. A plan only steers the search: who is next stays as it is, and a demand that finds no
//! other room takes what is planned for another.

use super::search::FEW;
use super::shelves::Stock;
use crate::small_map::SmallMap;
use crate::table::{AgentKey, Column, WantKey};
use crate::{Core, PlacementPolicy};

/// A round with fewer placements has little to gather.
const LARGE_ROUND: usize = 32;
/// A search passes over each agent that is planned full.
const MOST_PLANS: usize = 128;

#[derive(Clone, Copy)]
struct Plan {
    agent: AgentKey,
    tasks: u64,
    shape: Stock,
}

/// Those of one round.
#[derive(Default)]
pub(super) struct Plans {
    by_want: SmallMap<WantKey, Plan>,
    /// The cpus and the memory in each agent's plans.
    planned: Column<(u64, u64)>,
    placements: usize,
    /// The least and the most memory to a cpu that a waiting demand asks for.
    leanings: Option<(f64, f64)>,
}

fn leaning(stock: Stock) -> f64 {
    stock.mem as f64 / stock.cpus.max(1) as f64
}

impl Plans {
    pub fn agent_of(&self, want: WantKey) -> Option<AgentKey> {
        self.by_want.get(&want).map(|plan| plan.agent)
    }

    pub fn has_any_on(&self, agent: AgentKey) -> bool {
        self.planned[agent] != (0, 0)
    }

    /// How many tasks of this shape the agent's stock holds beside the plans.
    pub fn room(&self, agent: AgentKey, stock: Stock, shape: Stock) -> u64 {
        let (cpus, mem) = self.planned[agent];
        let times = |has: u64, planned, needs| has.saturating_sub(planned).checked_div(needs);
        let times = [times(stock.cpus, cpus, shape.cpus), times(stock.mem, mem, shape.mem)];
        times.into_iter().flatten().min().unwrap_or(0)
    }

    /// Replaces the want's plan.
    fn set(&mut self, want: WantKey, plan: Plan) {
        if let Some(Plan { agent, tasks, shape }) = self.by_want.get(&want).copied() {
            let (cpus, mem) = self.planned[agent];
            self.planned[agent] = (cpus - tasks * shape.cpus, mem - tasks * shape.mem);
        }
        let (Plan { agent, tasks, shape }, (cpus, mem)) = (plan, self.planned[plan.agent]);
        if tasks == 0 {
            self.by_want.remove(&want);
        } else {
            self.planned[agent] = (cpus + tasks * shape.cpus, mem + tasks * shape.mem);
            *self.by_want.get_or_insert_with(&want, || plan) = plan;
        }
    }

    pub fn clear(&mut self) {
        for (_, plan) in std::mem::take(&mut self.by_want).iter() {
            self.planned[plan.agent] = (0, 0);
        }
        (self.placements, self.leanings) = (0, None);
    }
}

impl Core {
    /// The want has just been served on this agent.
    pub(super) fn plan_on(&mut self, want: WantKey, agent: AgentKey) {
        let shape = Stock::of(self.wants.rows[want].demand.shape.amounts());
        self.allocator.plans.placements += 1;
        let tasks = match self.allocator.plans.by_want.get(&want) {
            Some(plan) if plan.agent == agent => plan.tasks - 1,
            _ => self.tasks_to_plan(want, agent, shape).unwrap_or(0),
        };
        self.allocator.plans.set(want, Plan { agent, tasks, shape });
    }

    fn tasks_to_plan(&mut self, want: WantKey, agent: AgentKey, shape: Stock) -> Option<u64> {
        let (row, plans) = (&self.wants.rows[want], &mut self.allocator.plans);
        let is_due = plans.placements > LARGE_ROUND
            && plans.by_want.len() < MOST_PLANS
            && self.agents.rows.len() > FEW
            && self.settings.placement == PlacementPolicy::Pack
            && !(row.open || shape.scarce)
            && row.siting.spreads().next().is_none()
            && row.siting.caps().next().is_none();
        let stock = is_due.then(|| self.allocator.shelves.stock(agent))??;
        let (least, most) = *plans.leanings.get_or_insert_with(|| {
            let waiting = self.allocator.waiting.iter().map(|&it| &self.wants.rows[it]);
            let declared = waiting.filter(|it| !it.open);
            let leanings = declared.map(|it| leaning(Stock::of(it.demand.shape.amounts())));
            leanings.fold((f64::MAX, 0.0), |(least, most), it| (least.min(it), most.max(it)))
        });
        // Shapes that lean both ways fill an agent only together.
        let is_one_sided = most <= leaning(stock) || least >= leaning(stock);
        (is_one_sided && !stock.scarce).then(|| plans.room(agent, stock, shape).min(row.unserved()))
    }
}
