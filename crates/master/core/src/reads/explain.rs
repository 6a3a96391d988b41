//! `allot explain`: why a framework's demand is not running, according to the allocator's own checks.

use std::collections::BTreeMap;

use allot_model::{DemandKey, Refusal, Time};

use super::Cluster;

use super::lookup::find_framework;
use super::obstacles::{Diagnosis, Example, Obstacle};
use super::revocation::explain_revocation;
use super::roles::fair_share;
use super::volumes::describe_pin;
use crate::fit::{self, QuotaBound};
use crate::share::dominant_share;
use crate::state::{DemandEntry, State};
use crate::table::DemandId;
use crate::views::{Cause, CauseKind, EarmarkView, Explanation, Explanations};

const DEMANDS: usize = 20;

/// Each demand costs a look at every agent, so on a large cluster fewer are explained.
const LOOKS: usize = 50_000;

impl Cluster {
    /// Explains the longest waiting demands of the framework with this id, name or prefix.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        let state = &self.state;
        let framework = find_framework(state, framework)?;
        let record = &state.framework(framework).record;
        let mut demands = state.demands_of(framework);
        demands.sort_by_key(|&demand| (state.demand(demand).open, state.demand(demand).since));
        let shown = (LOOKS / state.agents().len().max(1)).clamp(1, DEMANDS);
        Ok(Explanations {
            framework: record.id.clone(),
            framework_name: record.info.name.clone(),
            omitted: demands.len().saturating_sub(shown) as u64,
            demands: demands
                .iter()
                .take(shown)
                .map(|&demand| self.explanation(now, demand, true))
                .collect(),
        })
    }

    /// Explains one demand of the framework with this id, if it is still declared. Predicting
    /// whether revocation will help may cost a look at every task.
    pub fn explain_demand(
        &self,
        now: Time,
        framework: &str,
        demand: &DemandKey,
        predict_revocation: bool,
    ) -> Option<Explanation> {
        let framework = self.state.framework(*self.state.frameworks().by_id.get(framework)?);
        Some(self.explanation(now, *framework.demands.get(demand)?, predict_revocation))
    }

    /// Explains the first role in which the framework with this id takes open offers.
    pub fn explain_open_offers(&self, now: Time, framework: &str) -> Option<Explanation> {
        let framework = self.state.framework(*self.state.frameworks().by_id.get(framework)?);
        Some(self.explanation(now, *framework.open.values().next()?, false))
    }

    fn explanation(&self, now: Time, key: DemandId, predict_revocation: bool) -> Explanation {
        let state = &self.state;
        let demand = state.demand(key);
        let quota = fit::quota_of(state, demand.member);
        let causes = if demand.unserved() == 0 {
            Vec::new()
        } else {
            Diagnosis { state, now, demand, quota: &quota }.causes()
        };
        let is_permanent_cause = |cause: &&(Obstacle, Cause)| cause.0.is_permanent;
        let unsuitable: u64 =
            causes.iter().filter(is_permanent_cause).map(|(_, cause)| cause.agents).sum();
        let suitable_agents = state.agents().len() as u64 - unsuitable;
        let mut earmarks = Vec::new();
        for claim in demand.claims.iter().filter_map(|&id| state.claims().get(id)) {
            for agent in claim.parts.iter().map(|&it| state.agent(it)) {
                earmarks.extend(agent.claimed.as_ref().map(|part| EarmarkView {
                    hostname: agent.info.hostname.clone(),
                    gathered: part.gathered.resources.clone(),
                    age: now.since(claim.since),
                }));
            }
        }
        let causes: Vec<_> = causes.into_iter().map(|(_, cause)| cause).collect();
        let (place_in_line, line_length) = self.allocator.queue_position(state, key);
        let role = state.accounts().roles[&state.account(demand.member).role];
        let share = |account| dominant_share(&state.account(account).used, &state.totals().total);
        Explanation {
            demand: demand.spec.clone(),
            offered: demand.offered,
            waited: now.since(demand.since),
            suitable_agents,
            summary: summarise(state, demand, &causes, &earmarks, suitable_agents),
            open: demand.open,
            revocation: if suitable_agents == 0 {
                "revocation cannot help: it fits no agent".into()
            } else if predict_revocation {
                explain_revocation(state, demand, now)
            } else {
                String::new()
            },
            causes,
            place_in_line,
            line_length,
            framework_share: share(demand.member),
            role_share: share(role),
            role_fair_share: fair_share(state, role, &mut BTreeMap::new()),
            earmarks,
        }
    }
}

impl Diagnosis<'_> {
    /// The causes that are closest to being overcome come first.
    fn causes(&self) -> Vec<(Obstacle, Cause)> {
        let Self { state, demand, quota, .. } = *self;
        let mut tally = BTreeMap::<Obstacle, (u64, Example)>::new();
        for (_, agent) in state.agents().iter() {
            let Some((obstacle, example)) = self.obstacle_on(agent) else {
                continue;
            };
            let (agents, nearest) = tally.entry(obstacle).or_insert((0, example));
            *agents += 1;
            if example.shortfall < nearest.shortfall {
                *nearest = example;
            }
        }
        // Free resources would not help a demand that its quota blocks, so always report the quota.
        let shape = if demand.open { demand.spec.shape.amounts() } else { &demand.ranking_shape };
        let is_to_blame = |it: &QuotaBound| {
            shape.get(&it.resource) > it.headroom
                && (it.account != state.root() || self.owed_to_others(it).is_some())
        };
        if let Some(bound) = quota.0.iter().position(is_to_blame)
            && let Some((_, example)) =
                tally.iter().find(|(it, _)| !it.is_permanent).map(|(_, it)| *it)
        {
            let (obstacle, shortfall) = self.quota_obstacle(bound);
            tally.entry(obstacle).or_insert((0, Example { shortfall, ..example }));
        }
        let describe = |(obstacle, (agents, nearest)): (Obstacle, (u64, Example))| {
            let (detail, remedy) = self.describe_obstacle(&obstacle, nearest);
            let shortfall = obstacle.resource.clone().map(|name| (name, nearest.shortfall));
            let cause = Cause { kind: obstacle.kind, agents, shortfall, detail, remedy };
            (obstacle, cause)
        };
        tally.into_iter().rev().map(describe).collect()
    }
}

fn summarise(
    state: &State,
    demand: &DemandEntry,
    causes: &[Cause],
    earmarks: &[EarmarkView],
    suitable: u64,
) -> String {
    if let Some(why) = state.task_limit_reached(demand.framework) {
        return why;
    }
    let shape = &demand.spec.shape;
    let pin = demand.volumes.as_ref().and_then(|it| describe_pin(state, &it.availability));
    let waits = demand.volumes.as_ref().is_some_and(|it| it.availability.wait.is_some());
    if let Some(cause) = causes.first().filter(|_| earmarks.is_empty()) {
        match pin {
            _ if waits && cause.kind == CauseKind::Volume => return cause.detail.clone(),
            Some(pin) if pin != cause.detail => return format!("{pin}; {}", cause.detail),
            _ => {}
        }
    }
    match (causes.first(), earmarks.last()) {
        _ if demand.unserved() == 0 => "all of it is on offer to the framework".into(),
        _ if state.agents().connected == 0 => "no agent is connected".into(),
        (_, Some(earmark)) => {
            format!(
                "{} is earmarked for it, and has collected {:#} of {shape:#}",
                earmark.hostname, earmark.gathered
            )
        }
        (None, _) => "an offer is on its way".into(),
        (Some(cause), _) if cause.kind >= CauseKind::Limit => cause.detail.clone(),
        (Some(cause), _) if suitable == 0 => format!("fits no agent: {}", cause.detail),
        (Some(cause), _) => {
            let agents = match (cause.agents, state.agents().len() as u64) {
                (_, 1) => "the only agent".into(),
                (some, all) if some == all => format!("all {all} agents"),
                (some, all) => format!("{some} of {all} agents"),
            };
            match cause.kind {
                CauseKind::Busy if cause.agents == 1 => format!("{agents} is {}", cause.detail),
                CauseKind::Busy => format!("{agents} are {}", cause.detail),
                _ => format!("on {agents}, {}", cause.detail),
            }
        }
    }
}
