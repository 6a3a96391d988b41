//! The closer views that the dashboard shows: what waits, and one agent or framework.

use allot_model::{DemandKey, FrameworkName, Quantities, Refusal, ResourceName, RoleName, Time};

use super::Cluster;
use super::listings::{ROWS_PER_PAGE, after, agent_view, framework_view, offer_view};
use super::lookup::{agent_named, framework_named};
use super::roles::{BusyWeights, fair_share};
use crate::share::share_of;
use crate::state::{Agent, State, Task};
use crate::views::{
    AgentDetails, FilterView, FrameworkDetails, Page, PageRequest, TaskBrief, WaitingDemand,
};

/// The most offers, and the most filters, shown for one framework.
const SHOWN: usize = 50;

impl From<&Task> for TaskBrief {
    fn from(task: &Task) -> Self {
        let status = &task.progress.latest;
        Self {
            launched_at: task.record.launched_at,
            record: task.record.clone(),
            state: status.state,
            since: status.time,
            reason: status.reason,
            exit_code: status.exit_code,
            healthy: status.healthy,
        }
    }
}

impl Cluster {
    /// Like [`Self::list_tasks`], with less about each task and ten times as many on a page.
    pub fn task_briefs(&self, request: &PageRequest) -> Page<TaskBrief> {
        let mut ids = after(&self.state.tasks().ids, request);
        let page = ids.by_ref().take(ROWS_PER_PAGE);
        let items: Vec<TaskBrief> = page.map(|(id, ())| self.state.task(id).into()).collect();
        let next = ids.next().and(items.last()).map(|last| last.record.spec.id.to_string());
        Page { items, next }
    }

    /// The agent with this id or hostname, and up to `most` of its live tasks.
    pub fn agent_details(
        &self,
        now: Time,
        agent: &str,
        most: usize,
    ) -> Result<AgentDetails, Refusal> {
        let state = &self.state;
        let agent = agent_named(state, agent)?;
        let held = state.agent(agent).allocations.keys();
        let tasks = held.filter_map(|id| Some(state.tasks().get(id)?.into()));
        Ok(AgentDetails {
            view: agent_view(state, agent, now),
            is_stranded: is_stranded(state, state.agent(agent)),
            tasks: tasks.take(most).collect(),
        })
    }

    /// The framework with this id or name.
    pub fn framework_details(&self, now: Time, text: &str) -> Result<FrameworkDetails, Refusal> {
        let state = &self.state;
        let key = framework_named(state, text)?;
        let framework = state.framework(key);
        let offers =
            framework.offers.iter().take(SHOWN).map(|&number| offer_view(state, number, now));
        let filters = framework.offer_filters.iter().flat_map(|&(member, agent)| {
            let agent = state.agent(agent);
            agent.offer_filters[&member].filters.iter().map(move |filter| FilterView {
                agent: agent.info.id.clone(),
                hostname: agent.info.hostname.clone(),
                role: state.account(member).role.clone(),
                refused: filter.refused.clone(),
                ends_in: filter.until.since(now),
            })
        });
        let mut filters: Vec<_> = filters.take(SHOWN + 1).collect();
        Ok(FrameworkDetails {
            view: framework_view(state, key),
            principal: framework.record.principal.clone(),
            offers: offers.collect(),
            has_more_filters: filters.drain(filters.len().min(SHOWN)..).count() > 0,
            filters,
            penalised_on: framework.penalised_on.len() as u64,
        })
    }

    /// How many declared demands `keep` accepts, and a page of them, the longest waiting first.
    pub fn longest_waiting(
        &self,
        now: Time,
        keep: impl Fn(&FrameworkName, &RoleName, &DemandKey) -> bool,
        skip: usize,
        most: usize,
    ) -> (usize, Vec<WaitingDemand>) {
        let state = &self.state;
        let mut found = Vec::new();
        for (key, demand) in state.demands().iter() {
            let name = &state.framework(demand.framework).record.info.name;
            if let Some(since) = demand.arrivals.oldest()
                && keep(name, &state.account(demand.member).role, &demand.spec.key)
            {
                found.push((since, key));
            }
        }
        let all = found.len();
        let end = skip.saturating_add(most);
        if end < all {
            found.select_nth_unstable(end);
            found.truncate(end);
        }
        found.sort_unstable();
        let shown = found.into_iter().skip(skip).map(|(since, key)| {
            let demand = state.demand(key);
            let framework = &state.framework(demand.framework).record;
            WaitingDemand {
                framework: framework.id.clone(),
                framework_name: framework.info.name.clone(),
                role: state.account(demand.member).role.clone(),
                demand: demand.spec.clone(),
                waited: now.since(since),
            }
        });
        (all, shown.collect())
    }

    /// The share and the fair share of each role that holds or demands something.
    pub fn busy_roles(&self) -> Vec<(RoleName, f64, f64)> {
        let state = &self.state;
        let mut busy = BusyWeights::new();
        let roles =
            state.accounts().roles.iter().map(|(name, &key)| (name, key, state.account(key)));
        roles
            .filter(|(.., account)| !account.used.is_empty() || !account.waiting_for.is_empty())
            .map(|(name, key, account)| {
                let share = share_of(state, &account.used);
                (name.clone(), share, fair_share(state, key, &mut busy))
            })
            .collect()
    }

    /// What is free but of little use: reserved, or on an agent that has run out of cpus or memory.
    pub fn stranded(&self) -> Quantities {
        let mut stranded = Quantities::default();
        for (_, agent) in self.state.agents().iter().filter(|(_, it)| !it.is_closed()) {
            if is_stranded(&self.state, agent) {
                stranded += agent.free.amounts();
            } else if !agent.reserved.is_empty() {
                stranded += &agent.free.amounts().beyond(&agent.spare);
            }
        }
        stranded
    }
}

fn is_stranded(state: &State, agent: &Agent) -> bool {
    let free = agent.free.amounts();
    let overhead = &agent.info.overhead;
    let added = state.settings().overhead_policy.added(overhead);
    let is_out_of = |name| free.get(name) < overhead.get(name) || free.get(name) <= added.get(name);
    is_out_of(&ResourceName::Cpus) || is_out_of(&ResourceName::Mem)
}
