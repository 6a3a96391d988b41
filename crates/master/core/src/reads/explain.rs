//! Why a framework's demand is not running, from the allocator's own checks.

use std::collections::BTreeMap;

use allot_model::{Refusal, Time};

use super::obstacles::{Example, Obstacle};
use crate::Core;
use crate::allocator::dominant_share;
use crate::demands::DemandEntry;
use crate::table::DemandId;
use crate::views::{Cause, CauseKind, EarmarkView, Explanation, Explanations};

const DEMANDS: usize = 20;

/// Each demand costs a look at every agent, so on a large cluster fewer are explained.
const LOOKS: usize = 50_000;

impl Core {
    /// Explains the demands that have waited longest, of the framework with this id, name or prefix.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        let framework = self.find_framework(framework)?;
        let record = &self.frameworks.rows[framework].record;
        let mut demands = self.demands_of(framework);
        demands.sort_by_key(|&demand| {
            (self.demands.rows[demand].open, self.demands.rows[demand].since)
        });
        let shown = (LOOKS / self.agents.rows.len().max(1)).clamp(1, DEMANDS);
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

    pub(super) fn explanation(
        &self,
        now: Time,
        key: DemandId,
        predict_revocation: bool,
    ) -> Explanation {
        let demand = &self.demands.rows[key];
        let causes = if demand.unserved() == 0 { Vec::new() } else { self.causes(now, demand) };
        let is_permanent_cause = |cause: &&(Obstacle, Cause)| cause.0.is_permanent;
        let unsuitable: u64 =
            causes.iter().filter(is_permanent_cause).map(|(_, cause)| cause.agents).sum();
        let suitable_agents = self.agents.rows.len() as u64 - unsuitable;
        let earmarks: Vec<_> = (demand.earmarks.iter().map(|&agent| &self.agents.rows[agent]))
            .filter_map(|agent| {
                let earmark = agent.earmark.as_ref()?;
                let (hostname, gathered) =
                    (agent.info.hostname.clone(), earmark.gathered.resources.clone());
                Some(EarmarkView { hostname, gathered, age: now.since(earmark.since) })
            })
            .collect();
        let causes: Vec<_> = causes.into_iter().map(|(_, cause)| cause).collect();
        let (place_in_line, line_length) = self.queue_position(key);
        let role = self.accounts.roles[&self.accounts[demand.member].role];
        let share = |account| dominant_share(&self.accounts[account].used, &self.totals.total);
        Explanation {
            demand: demand.spec.clone(),
            offered: demand.offered,
            waited: now.since(demand.since),
            suitable_agents,
            summary: self.summary(demand, &causes, &earmarks, suitable_agents),
            open: demand.open,
            revocation: if suitable_agents == 0 {
                "revocation cannot help: it fits no agent".into()
            } else if predict_revocation {
                self.explain_revocation(demand, now)
            } else {
                String::new()
            },
            causes,
            place_in_line,
            line_length,
            framework_share: share(demand.member),
            role_share: share(role),
            role_fair_share: self.fair_share(role, &mut BTreeMap::new()),
            earmarks,
        }
    }

    /// The causes nearest to a start come first.
    fn causes(&self, now: Time, demand: &DemandEntry) -> Vec<(Obstacle, Cause)> {
        let quota = self.quota(demand.member);
        let mut tally = BTreeMap::<Obstacle, (u64, Example)>::new();
        for (_, agent) in self.agents.rows.iter() {
            let Some((obstacle, example)) = self.obstacle(demand, agent, &quota) else {
                continue;
            };
            let (agents, nearest) = tally.entry(obstacle).or_insert((0, example));
            *agents += 1;
            if example.shortfall < nearest.shortfall {
                *nearest = example;
            }
        }
        // Room would not help a demand that its quota holds up, so say that even on a full cluster.
        let shape = if demand.open { demand.spec.shape.amounts() } else { &demand.profile };
        let is_to_blame = |it: &crate::roles::Bound| {
            shape.get(&it.resource) > it.headroom
                && (it.account != self.accounts.root || self.owed_to_others(demand, it).is_some())
        };
        if let Some(bound) = quota.0.iter().position(is_to_blame)
            && let Some((_, example)) =
                tally.iter().find(|(it, _)| !it.is_permanent).map(|(_, it)| *it)
        {
            let (obstacle, shortfall) = self.quota_obstacle(demand, &quota, bound);
            tally.entry(obstacle).or_insert((0, Example { shortfall, ..example }));
        }
        let describe = |(obstacle, (agents, nearest)): (Obstacle, (u64, Example))| {
            let (detail, remedy) = self.describe(now, demand, &quota, &obstacle, nearest);
            let shortfall = obstacle.resource.clone().map(|name| (name, nearest.shortfall));
            let cause = Cause { kind: obstacle.kind, agents, shortfall, detail, remedy };
            (obstacle, cause)
        };
        tally.into_iter().rev().map(describe).collect()
    }

    fn summary(
        &self,
        demand: &DemandEntry,
        causes: &[Cause],
        earmarks: &[EarmarkView],
        suitable: u64,
    ) -> String {
        if let Some(why) = self.task_limit_reached(demand.framework) {
            return why;
        }
        let shape = &demand.spec.shape;
        match (causes.first(), earmarks.last()) {
            _ if demand.unserved() == 0 => "all of it is on offer to the framework".into(),
            _ if self.agents.connected == 0 => "no agent is connected".into(),
            (_, Some(earmark)) => {
                format!(
                    "{} is gathering {shape:#} for it, and has {:#}",
                    earmark.hostname, earmark.gathered
                )
            }
            (None, _) => "an offer is on its way".into(),
            (Some(cause), _) if cause.kind >= CauseKind::Limit => cause.detail.clone(),
            (Some(cause), _) if suitable == 0 => format!("fits no agent: {}", cause.detail),
            (Some(cause), _) => format!(
                "on {} of {} agents, {}",
                cause.agents,
                self.agents.rows.len(),
                cause.detail
            ),
        }
    }
}
