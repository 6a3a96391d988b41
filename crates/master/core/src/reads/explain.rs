//! `allot explain`: why demand is not running, according to the allocator's own checks.

use std::collections::BTreeMap;

use allot_model::{DemandKey, Refusal, Time};

use super::Cluster;
use super::lookup::find_framework;
use super::obstacles::{Diagnosis, Example, Obstacle};
use super::revocation::explain_revocation;
use super::roles::{BusyWeights, fair_share};
use super::space::When;
use crate::fit::{self, QuotaBound};
use crate::share::share_of;
use crate::table::DemandId;
use crate::views::{AgentState, Cause, CauseKind, EarmarkView, Explanation, Explanations};

const DEMANDS: usize = 20;
/// Each demand costs a look at every agent, so on a large cluster fewer are explained.
const LOOKS: usize = 50_000;
/// The most demands in the explanation of all frameworks.
const DEMANDS_OF_ALL: usize = 2000;

/// How much work one explanation may take.
#[derive(Clone, Copy)]
enum Effort {
    /// Every agent, every cause and the position in the queue.
    Full { predict_revocation: bool },
    /// The first cause. It looks at `enough` agents, then on until one suits, up to `most`.
    Headline { enough: usize, most: usize },
}

/// What stops one demand on the agents that were examined.
#[derive(Default)]
struct Survey<'a> {
    tally: BTreeMap<Obstacle, (u64, Example<'a>)>,
    examined: usize,
    suitable: u64,
    /// Whether an agent would suit that has only just lost its connection, as in a restart.
    expects_agent: bool,
}

impl Cluster {
    /// Explains the longest waiting demands of the framework with this id, name or prefix. An empty
    /// `framework` stands for all, and gets less about each demand.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        if framework.is_empty() {
            return Ok(self.explain_all(now));
        }
        let state = &self.state;
        let framework = find_framework(state, framework)?;
        let record = &state.framework(framework).record;
        let mut demands = state.demands_of(framework);
        demands.sort_by_key(|&key| (state.demand(key).open, state.demand(key).waiting_since()));
        let shown = (LOOKS / state.agents().len().max(1)).clamp(1, DEMANDS);
        Ok(Explanations {
            framework: Some((record.id.clone(), record.info.name.clone())),
            omitted: demands.len().saturating_sub(shown) as u64,
            demands: demands.iter().take(shown).map(|&key| self.in_full(now, key, true)).collect(),
        })
    }

    /// Tenants take turns, so that one with many demands cannot crowd out the others.
    fn explain_all(&self, now: Time) -> Explanations {
        let declared = self.state.demands().iter().filter(|(_, it)| !it.open);
        let mut by_age: Vec<_> =
            declared.map(|(key, it)| (it.waiting_since(), it.tenant, key)).collect();
        by_age.sort_unstable();
        let mut turns = BTreeMap::<_, usize>::new();
        let mut demands = Vec::new();
        for (since, tenant, key) in by_age {
            let turn = turns.entry(tenant).or_default();
            *turn += 1;
            demands.push((*turn, since, key));
        }
        demands.sort_unstable();
        let omitted = demands.len().saturating_sub(DEMANDS_OF_ALL) as u64;
        demands.truncate(DEMANDS_OF_ALL);

        // Half of the looks are split evenly. The rest go to those that find no suitable agent.
        let enough = LOOKS / demands.len().max(1);
        let mut spare = LOOKS;
        let mut busy = BusyWeights::new();
        let explain = |(_, _, key): (usize, Time, DemandId)| {
            let effort = Effort::Headline { enough, most: enough + spare };
            let (explanation, examined) = self.explanation(now, key, effort, &mut busy);
            spare -= examined.saturating_sub(enough);
            explanation
        };
        Explanations {
            framework: None,
            omitted,
            demands: demands.into_iter().map(explain).collect(),
        }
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
        Some(self.in_full(now, *framework.demands.get(demand)?, predict_revocation))
    }

    /// Explains the first role in which the framework with this id takes open offers.
    pub fn explain_open_offers(&self, now: Time, framework: &str) -> Option<Explanation> {
        let framework = self.state.framework(*self.state.frameworks().by_id.get(framework)?);
        Some(self.in_full(now, *framework.open.values().next()?, false))
    }

    fn in_full(&self, now: Time, key: DemandId, predict_revocation: bool) -> Explanation {
        self.explanation(now, key, Effort::Full { predict_revocation }, &mut BusyWeights::new()).0
    }

    /// Also returns how many agents it has examined.
    fn explanation(
        &self,
        now: Time,
        key: DemandId,
        effort: Effort,
        busy: &mut BusyWeights,
    ) -> (Explanation, usize) {
        let state = &self.state;
        let demand = state.demand(key);
        let quota = fit::quota_of(state, demand.member);
        let diagnosis = Diagnosis { state, now, demand, quota: &quota };
        let agents = state.agents().len();
        let survey = match effort {
            _ if demand.unserved() == 0 => Survey { suitable: agents as u64, ..Survey::default() },
            Effort::Full { .. } => diagnosis.survey(agents, agents),
            Effort::Headline { enough, most } => diagnosis.survey(enough, most),
        };
        let Survey { tally, examined, suitable, expects_agent } = survey;
        let (causes_shown, (place_in_line, line_length)) = match effort {
            Effort::Full { .. } => (tally.len(), self.allocator.queue_position(state, key)),
            Effort::Headline { .. } => (usize::from(suitable != 0 || examined == agents), (0, 0)),
        };
        let first = tally.last_key_value().filter(|_| causes_shown != 0);
        let brief = diagnosis.brief(first.map(|(it, &(_, at))| (it, at)));
        let nearest_first = tally.into_iter().rev().take(causes_shown);
        let causes = nearest_first.map(|(it, (agents, at))| diagnosis.cause(&it, agents, at));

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
        let framework = &state.framework(demand.framework).record;
        let role = state.accounts().roles[&state.account(demand.member).role];
        let mut why = Explanation {
            framework: framework.id.clone(),
            framework_name: framework.info.name.clone(),
            principal: framework.principal.clone(),
            job: demand.spec.key.job(&framework.info.name).map(Into::into),
            demand: demand.spec.clone(),
            offered: demand.offered,
            waited: now.since(demand.waiting_since()),
            since_launch: now.since(demand.since),
            suitable_agents: suitable,
            blocked: suitable == 0 && examined == agents && !expects_agent,
            summary: String::new(),
            brief,
            open: demand.open,
            revocation: String::new(),
            causes: causes.collect(),
            place_in_line,
            line_length,
            framework_share: share_of(state, &state.account(demand.member).used),
            role_share: share_of(state, &state.account(role).used),
            role_fair_share: fair_share(state, role, busy),
            earmarks,
        };
        why.summary = diagnosis.headline(&why, examined as u64);
        if suitable == 0 && examined < agents {
            why.brief = "ask `allot explain`".into();
        }
        if let Effort::Full { predict_revocation } = effort
            && (predict_revocation || suitable == 0)
        {
            why.revocation = explain_revocation(state, demand, &why, now);
        }
        (why, examined)
    }
}

impl<'a> Diagnosis<'a> {
    /// Examines `enough` agents, then more until one is suitable, and never more than `most`.
    fn survey(&self, enough: usize, most: usize) -> Survey<'a> {
        let mut survey = Survey::default();
        for (_, agent) in self.state.agents().iter().take(most) {
            if survey.examined >= enough && survey.suitable != 0 {
                break;
            }
            survey.examined += 1;
            let Some((obstacle, example)) = self.obstacle_on(agent) else {
                survey.suitable += 1;
                continue;
            };
            survey.suitable += u64::from(!obstacle.is_permanent);
            survey.expects_agent |= obstacle.kind == CauseKind::Disconnected
                && agent.state() == AgentState::Disconnected;
            let (agents, nearest) = survey.tally.entry(obstacle).or_insert((0, example));
            *agents += 1;
            if self.distance(example) < self.distance(*nearest) {
                *nearest = example;
            }
        }
        self.add_quota(&mut survey);
        survey
    }

    /// Of agents with the same obstacle, the nearest is the one with the least else in the way.
    fn distance(&self, Example { agent, shortfall }: Example) -> impl Ord + use<> {
        let shape = &self.demand.spec.shape;
        let is_too_small = !shape.fits_within(&agent.info.resources);
        (shortfall, is_too_small, agent.is_closed(), !shape.fits_within(&agent.free))
    }

    /// Free resources would not help a demand that its quota blocks, so always report the quota.
    fn add_quota(&self, survey: &mut Survey<'a>) {
        let Self { state, demand, quota, .. } = *self;
        let Some((_, &(_, example))) = survey.tally.iter().find(|it| !it.0.is_permanent) else {
            return;
        };
        let needs = fit::task_needs(state, demand, example.agent);
        let is_to_blame = |bound: &QuotaBound| {
            self.space(example.agent).excess(bound, &needs, When::Now) != 0
                && (bound.account != state.root() || self.owed_to_others(bound).is_some())
        };
        if let Some(bound) = quota.0.iter().position(is_to_blame) {
            let (obstacle, shortfall) = self.quota_obstacle(bound, example.agent, false);
            survey.tally.entry(obstacle).or_insert((0, Example { shortfall, ..example }));
        }
    }

    fn cause(&self, obstacle: &Obstacle, agents: u64, nearest: Example<'a>) -> Cause {
        let (detail, remedies) = self.describe_obstacle(obstacle, agents, nearest);
        let shortfall = obstacle.resource.clone().map(|name| (name, nearest.shortfall));
        Cause { kind: obstacle.kind, agents, shortfall, detail, remedies }
    }
}
