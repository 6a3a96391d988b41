//! Why a framework's demand is not running, from the allocator's own checks.

use std::collections::BTreeMap;

use allot_model::{Refusal, Time};

use super::obstacles::{Obstacle, Sighting};
use crate::Core;
use crate::allocator::dominant_share;
use crate::table::WantKey;
use crate::views::{Cause, CauseKind, EarmarkView, Explanation, Explanations};
use crate::wants::Want;

const DEMANDS: usize = 20;

/// Each demand costs a look at every agent, so on a large cluster fewer are explained.
const LOOKS: usize = 50_000;

impl Core {
    /// Explains the demands that have waited longest, of the framework with this id, name or prefix.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        let framework = self.find_framework(framework)?;
        let record = &self.frameworks.rows[framework].record;
        let mut wants = self.wants_of(framework);
        wants.sort_by_key(|&want| (self.wants.rows[want].open, self.wants.rows[want].since));
        let shown = (LOOKS / self.agents.rows.len().max(1)).clamp(1, DEMANDS);
        Ok(Explanations {
            framework: record.id.clone(),
            framework_name: record.info.name.clone(),
            omitted: wants.len().saturating_sub(shown) as u64,
            demands: wants
                .iter()
                .take(shown)
                .map(|&want| self.explain_want(now, want, true))
                .collect(),
        })
    }

    pub(super) fn explain_want(&self, now: Time, key: WantKey, foresee: bool) -> Explanation {
        let want = &self.wants.rows[key];
        let causes = if want.unserved() == 0 { Vec::new() } else { self.causes(now, want) };
        let is_hopeless = |cause: &&(Obstacle, Cause)| cause.0.is_lasting;
        let hopeless: u64 = causes.iter().filter(is_hopeless).map(|(_, cause)| cause.agents).sum();
        let suitable_agents = self.agents.rows.len() as u64 - hopeless;
        let earmarks: Vec<_> = (want.earmarks.iter().map(|&agent| &self.agents.rows[agent]))
            .filter_map(|agent| {
                let earmark = agent.earmark.as_ref()?;
                let (hostname, gathered) =
                    (agent.info.hostname.clone(), earmark.gathered.resources.clone());
                Some(EarmarkView { hostname, gathered, age: now.since(earmark.since) })
            })
            .collect();
        let causes: Vec<_> = causes.into_iter().map(|(_, cause)| cause).collect();
        let (place_in_line, line_length) = self.place_in_line(key);
        let role = self.accounts.roles[&self.accounts[want.member].role];
        let share = |account| dominant_share(&self.accounts[account].used, &self.totals.total);
        Explanation {
            demand: want.demand.clone(),
            offered: want.offered,
            waited: now.since(want.since),
            suitable_agents,
            summary: self.summary(want, &causes, &earmarks, suitable_agents),
            open: want.open,
            revocation: if suitable_agents == 0 {
                "revocation cannot help: it fits no agent".into()
            } else if foresee {
                self.explain_revocation(want, now)
            } else {
                String::new()
            },
            causes,
            place_in_line,
            line_length,
            framework_share: share(want.member),
            role_share: share(role),
            role_fair_share: self.fair_share(role, &mut BTreeMap::new()),
            earmarks,
        }
    }

    /// The causes nearest to a start come first.
    fn causes(&self, now: Time, want: &Want) -> Vec<(Obstacle, Cause)> {
        let allowance = self.allowance(want.member);
        let mut tally = BTreeMap::<Obstacle, (u64, Sighting)>::new();
        for (_, agent) in self.agents.rows.iter() {
            let Some((obstacle, sighting)) = self.obstacle(want, agent, &allowance) else {
                continue;
            };
            let (agents, nearest) = tally.entry(obstacle).or_insert((0, sighting));
            *agents += 1;
            if sighting.shortfall < nearest.shortfall {
                *nearest = sighting;
            }
        }
        // Room would not help a demand that its quota holds up, so say that even on a full cluster.
        let shape = if want.open { want.demand.shape.amounts() } else { &want.profile };
        let is_to_blame = |it: &crate::roles::Bound| {
            shape.get(&it.resource) > it.room
                && (it.account != self.accounts.root || self.owed_to_others(want, it).is_some())
        };
        if let Some(bound) = allowance.0.iter().position(is_to_blame)
            && let Some((_, sighting)) =
                tally.iter().find(|(it, _)| !it.is_lasting).map(|(_, it)| *it)
        {
            let (obstacle, shortfall) = self.quota_obstacle(want, &allowance, bound);
            tally.entry(obstacle).or_insert((0, Sighting { shortfall, ..sighting }));
        }
        let describe = |(obstacle, (agents, nearest)): (Obstacle, (u64, Sighting))| {
            let (detail, remedy) = self.describe(now, want, &allowance, &obstacle, nearest);
            let shortfall = obstacle.resource.clone().map(|name| (name, nearest.shortfall));
            let cause = Cause { kind: obstacle.kind, agents, shortfall, detail, remedy };
            (obstacle, cause)
        };
        tally.into_iter().rev().map(describe).collect()
    }

    fn summary(
        &self,
        want: &Want,
        causes: &[Cause],
        earmarks: &[EarmarkView],
        suitable: u64,
    ) -> String {
        if let Some(why) = self.task_limit_reached(want.framework) {
            return why;
        }
        let shape = &want.demand.shape;
        match (causes.first(), earmarks.last()) {
            _ if want.unserved() == 0 => "all of it is on offer to the framework".into(),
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
