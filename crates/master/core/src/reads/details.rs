//! The closer looks that the dashboard takes: at what waits, and at one agent or framework.

use allot_model::{DemandKey, FrameworkName, Quantities, Refusal, ResourceName, RoleName, Time};

use super::listings::{ROWS_PER_PAGE, after};
use super::roles::BusyWeights;
use crate::Core;
use crate::agents::Agent;
use crate::allocator::dominant_share;
use crate::tasks::Task;
use crate::views::{
    AgentDetails, Explanation, FilterView, FrameworkDetails, OfferView, Page, PageRequest,
    TaskBrief, WaitingDemand,
};

/// Of a framework's offers, and of its filters.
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

impl Core {
    /// The tasks after the id in `request`. A brief is cheap, so a page has ten times as many.
    pub fn task_briefs(&self, request: &PageRequest) -> Page<TaskBrief> {
        let mut ids = after(&self.tasks.ids, request);
        let page = ids.by_ref().take(ROWS_PER_PAGE);
        let items: Vec<TaskBrief> = page.map(|(id, ())| (&*self.tasks.rows[id]).into()).collect();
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
        let agent = self.agent_named(agent)?;
        let held = self.agents.rows[agent].allocations.keys();
        let tasks = held.filter_map(|id| Some((&**self.tasks.rows.get(id)?).into()));
        Ok(AgentDetails {
            view: self.agent_view(agent, now),
            is_stranded: self.is_stranded(&self.agents.rows[agent]),
            tasks: tasks.take(most).collect(),
        })
    }

    /// The framework with this id or name.
    pub fn framework_details(&self, now: Time, text: &str) -> Result<FrameworkDetails, Refusal> {
        let key = self.framework_named(text)?;
        let framework = &self.frameworks.rows[key];
        let offers = framework.offers.iter().take(SHOWN).map(|&number| OfferView {
            offer: self.describe_offer(number, now),
            framework: framework.record.id.clone(),
            framework_name: framework.record.info.name.clone(),
            age: now.since(self.offers.rows[&number].made_at),
        });
        let filters = framework.offer_filters.iter().flat_map(|&(member, agent)| {
            let agent = &self.agents.rows[agent];
            agent.offer_filters[&member].filters.iter().map(move |filter| FilterView {
                agent: agent.info.id.clone(),
                hostname: agent.info.hostname.clone(),
                role: self.accounts[member].role.clone(),
                refused: filter.refused.clone(),
                ends_in: filter.until.since(now),
            })
        });
        let mut filters: Vec<_> = filters.take(SHOWN + 1).collect();
        Ok(FrameworkDetails {
            view: self.framework_view(key),
            principal: framework.record.principal.clone(),
            offers: offers.collect(),
            has_more_filters: filters.drain(filters.len().min(SHOWN)..).count() > 0,
            filters,
            penalised_on: framework.penalised_on.len() as u64,
        })
    }

    /// How many declared demands `keep` takes and, past `skip`, those that have waited longest.
    pub fn longest_waiting(
        &self,
        now: Time,
        keep: impl Fn(&FrameworkName, &RoleName, &DemandKey) -> bool,
        skip: usize,
        most: usize,
    ) -> (usize, Vec<WaitingDemand>) {
        let mut found = Vec::new();
        for (key, demand) in self.demands.rows.iter() {
            let name = &self.frameworks.rows[demand.framework].record.info.name;
            if let Some(since) = demand.arrivals.oldest()
                && keep(name, &self.accounts[demand.member].role, &demand.spec.key)
            {
                found.push((since, key));
            }
        }
        let (all, end) = (found.len(), skip.saturating_add(most));
        if end < all {
            found.select_nth_unstable(end);
            found.truncate(end);
        }
        found.sort_unstable();
        let shown = found.into_iter().skip(skip).map(|(since, key)| {
            let demand = &self.demands.rows[key];
            let framework = &self.frameworks.rows[demand.framework].record;
            WaitingDemand {
                framework: framework.id.clone(),
                framework_name: framework.info.name.clone(),
                role: self.accounts[demand.member].role.clone(),
                demand: demand.spec.clone(),
                waited: now.since(since),
            }
        });
        (all, shown.collect())
    }

    /// Explains one demand of the framework with this id, if it is still declared. To `predict_revocation`
    /// whether revocation will help may cost a look at every task.
    pub fn explain_demand(
        &self,
        now: Time,
        framework: &str,
        demand: &DemandKey,
        predict_revocation: bool,
    ) -> Option<Explanation> {
        let framework = &self.frameworks.rows[*self.frameworks.by_id.get(framework)?];
        Some(self.explanation(now, *framework.demands.get(demand)?, predict_revocation))
    }

    /// Explains the first role in which the framework with this id takes open offers.
    pub fn explain_open_offers(&self, now: Time, framework: &str) -> Option<Explanation> {
        let framework = &self.frameworks.rows[*self.frameworks.by_id.get(framework)?];
        Some(self.explanation(now, *framework.open.values().next()?, false))
    }

    /// The share and the fair share of each role that holds or wants something.
    pub fn busy_roles(&self) -> Vec<(RoleName, f64, f64)> {
        let mut busy = BusyWeights::new();
        let roles = self.accounts.roles.iter().map(|(name, &key)| (name, key, &self.accounts[key]));
        roles
            .filter(|(.., account)| !account.used.is_empty() || !account.waiting_for.is_empty())
            .map(|(name, key, account)| {
                let share = dominant_share(&account.used, &self.totals.total);
                (name.clone(), share, self.fair_share(key, &mut busy))
            })
            .collect()
    }

    /// What is free and reserved, or on agents that are away or closed, or have no cpus or no memory left beyond a
    /// task's overhead. It costs less than explaining one demand.
    pub fn stranded(&self) -> Quantities {
        let mut stranded = Quantities::default();
        for (_, agent) in self.agents.rows.iter() {
            if self.is_stranded(agent) {
                stranded += agent.free.amounts();
            } else if !agent.reserved.is_empty() {
                stranded += &agent.free.amounts().beyond(&agent.spare);
            }
        }
        stranded
    }

    fn is_stranded(&self, agent: &Agent) -> bool {
        let (free, overhead) = (agent.free.amounts(), &agent.info.overhead);
        let added = self.settings.overhead_policy.added(overhead);
        let is_out_of =
            |name| free.get(name) < overhead.get(name) || free.get(name) <= added.get(name);
        agent.session.is_none()
            || agent.cordoned
            || agent.condition.set_aside.is_some()
            || is_out_of(&ResourceName::Cpus)
            || is_out_of(&ResourceName::Mem)
    }
}
