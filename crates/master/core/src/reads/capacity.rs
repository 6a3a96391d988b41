//! `allot capacity`: how many more tasks of one shape would fit, and what stops the next one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use allot_model::{
    OverheadPolicy, Quantities, Refusal, ResourceName, Resources, RoleName, TaskId, limits,
};

use super::Cluster;
use super::obstacles::why_not_open;
use super::restrictions::Restrictions;
use super::room_causes::{Stop, Trial, cause};
use crate::fit;
use crate::state::State;
use crate::table::AccountKey;
use crate::views::{AgentState, Cause, CauseKind, Remedy, RoomCount, RoomQuery, Step};

/// How many times `need` fits in `pool`, then the resource that runs out and by how much.
fn times(need: &Resources, pool: &Resources) -> (u64, ResourceName, u64) {
    let each = need.amounts().iter().map(|(name, amount)| {
        let has = match need.named_amount(name) {
            0 => pool.amounts().get(name),
            _ => pool.pick_up_to(need).amounts().get(name),
        };
        (has / amount, name.clone(), amount - has % amount)
    });
    each.min().unwrap_or((0, ResourceName::Cpus, 0))
}

struct Count {
    tasks: u64,
    without_overhead: u64,
    stop: Stop,
}

/// How many tasks the tightest quota allows.
struct Allowed {
    tasks: u64,
    cause: Cause,
    /// One task is above the limit.
    is_lasting: bool,
}

impl Cluster {
    /// How many more tasks of one shape would fit. Resources on offer count as available.
    pub fn count_room(&self, query: &RoomQuery) -> Result<RoomCount, Refusal> {
        let state = &self.state;
        let shape = &query.shape;
        shape.check_request()?;
        let known = std::iter::successors(query.role.clone(), RoleName::parent)
            .find_map(|it| state.accounts().roles.get(&it));
        let account = known.copied().unwrap_or(state.root());
        let defaults = state.defaults_for(account, shape);
        let with = |defaults: Quantities| {
            let mut whole = shape.clone();
            whole += &defaults.into();
            whole
        };
        let mut tasks = 0;
        let mut without_overhead = 0;
        let mut stops = BTreeMap::<_, (u64, Stop, Trial)>::new();
        let replaced = replaced_tasks(state, query);
        let mut restrictions = Restrictions::new(query);
        // Whether an agent that takes tasks could hold one if it were empty, and whether one could
        // that has only just lost its connection.
        let (mut is_any_suitable, mut expects_agent) = (false, false);
        let quota = fit::quota_of(state, account);
        let mut could_start = false;
        for (_, agent) in state.agents().iter() {
            let shape = with(state.defaults_on(&defaults, agent));
            let trial = Trial { state, account, agent, asked: &query.shape, shape };
            let Count { tasks: fitting, without_overhead: bare, stop } =
                count_on(&trial, &replaced);
            let is_ruled_out = restrictions.rule_out(&agent.info);
            let admitted = restrictions.admit(&agent.info, fitting);
            tasks += admitted;
            if !is_ruled_out && !stop.is_lasting {
                is_any_suitable |= !stop.kind.is_closed();
                could_start = could_start || (!stop.kind.is_closed() && trial.is_within(&quota));
                expects_agent |= stop.kind == CauseKind::Disconnected
                    && agent.state() == AgentState::Disconnected;
            }
            if admitted < fitting || is_ruled_out {
                without_overhead += admitted;
                continue;
            }
            without_overhead += bare;
            // What is closest to being resolved comes first.
            let resource = stop.shortfall.as_ref().map(|it| it.0.clone());
            let key = (stop.is_lasting, stop.kind.is_closed(), Reverse((stop.kind, resource)));
            let nearest = match stops.remove(&key) {
                None => (1, stop, trial),
                Some((agents, other, _)) if stop.shortfall < other.shortfall => {
                    (agents + 1, stop, trial)
                }
                Some((agents, stop, trial)) => (agents + 1, stop, trial),
            };
            stops.insert(key, nearest);
        }
        let (mut causes, last) = if is_any_suitable {
            (restrictions.causes(true), restrictions.causes(false))
        } else {
            (Vec::new(), [restrictions.causes(true), restrictions.causes(false)].concat())
        };
        causes
            .extend(stops.into_values().map(|(agents, stop, trial)| trial.describe(stop, agents)));
        causes.extend(last);

        let blocked = !could_start && !expects_agent;
        let shape = with(defaults.least(&state.totals().total));
        if let Some(allowed) = count_allowed(state, account, shape.amounts(), &replaced) {
            without_overhead = without_overhead.min(allowed.tasks);
            let is_limit = allowed.cause.kind == CauseKind::Limit;
            if is_any_suitable && (allowed.tasks <= tasks || !could_start) {
                causes.retain(|_| allowed.tasks >= tasks);
                causes.insert(0, allowed.cause);
                tasks = tasks.min(allowed.tasks);
            } else if is_limit && allowed.tasks == 0 {
                causes.push(allowed.cause);
            }
        }
        if let Some(cause) = restrictions.met_nowhere() {
            causes = vec![cause];
        }
        let tasks = if could_start { tasks } else { 0 };
        let tasks_without_overhead = without_overhead.max(tasks);
        Ok(RoomCount { tasks, tasks_without_overhead, causes, blocked })
    }
}

fn replaced_tasks<'a>(state: &'a State, query: &RoomQuery) -> BTreeSet<&'a TaskId> {
    let Some(selector) = &query.replaces else { return BTreeSet::new() };
    let framework = state.frameworks().by_name.get(&selector.framework);
    let tasks = framework.into_iter().flat_map(|&key| &state.framework(key).tasks);
    let is_selected = |id: &&TaskId| {
        let labels = &state.task(id).record.spec.labels;
        selector.labels.iter().all(|(name, value)| labels.get(name) == Some(value))
    };
    tasks.filter(is_selected).collect()
}

fn count_on(trial: &Trial, replaced: &BTreeSet<&TaskId>) -> Count {
    let Trial { state, account, agent, ref shape, .. } = *trial;
    let passing = |kind, shortfall| Stop { kind, shortfall, is_lasting: false };
    let lasting = trial.lasting_stop();
    if let Some(kind) = why_not_open(agent) {
        return Count {
            tasks: 0,
            without_overhead: 0,
            stop: lasting.unwrap_or(passing(kind, None)),
        };
    }
    let replaced: BTreeSet<_> = if replaced.is_empty() {
        BTreeSet::new()
    } else {
        agent.allocations.keys().filter(|id| replaced.contains(id)).collect()
    };
    let mut pool = if replaced.is_empty() {
        fit::usable_on(state, account, agent, Some(&|_| true)).pool.into_owned()
    } else {
        let pool = fit::usable_after(state, account, agent, &replaced, true).pool.into_owned();
        agent.claimed.iter().fold(pool, |pool, it| pool.without(&it.gathered.resources))
    };
    let (fitting, resource, shortfall) = times(&trial.need(), &pool);
    pool += &state.settings().overhead_policy.added(&agent.overhead).into();
    let staying = agent.allocations.len() - replaced.len();
    let most = limits::TASKS_PER_AGENT.saturating_sub(staying) as u64;
    let without_overhead = times(shape, &pool).0.min(most);
    let (tasks, stop) = match lasting {
        Some(stop) if stop.kind != CauseKind::Overhead => {
            return Count { tasks: 0, without_overhead: 0, stop };
        }
        Some(stop) => (0, stop),
        None if fitting > most => (most, passing(CauseKind::Full, None)),
        None if without_overhead > fitting => {
            (fitting, passing(CauseKind::Overhead, Some((resource, shortfall))))
        }
        None => (fitting, passing(CauseKind::Busy, Some((resource, shortfall)))),
    };
    Count { tasks, without_overhead, stop }
}

/// The tightest quota. Where overhead is charged, each task is taken to have the largest.
fn count_allowed(
    state: &State,
    account: AccountKey,
    shape: &Quantities,
    replaced: &BTreeSet<&TaskId>,
) -> Option<Allowed> {
    let allocation = |id: &&TaskId| state.agent(state.task(id).agent?).allocations.get(*id);
    let replaced: Vec<_> = replaced.iter().filter_map(allocation).collect();
    let counts = fit::quota_of(state, account).0.into_iter().filter_map(|bound| {
        let name = &bound.resource;
        let holder = state.account(bound.account);
        let is_limit = holder.parent.is_some();
        let is_charged = !is_limit || state.settings().overhead_policy == OverheadPolicy::Charged;
        let overheads = || {
            let agents = state.agents().iter().filter(|_| is_charged);
            agents.map(|(_, agent)| state.added_overhead(agent).get(name))
        };
        let each = shape.get(name) + overheads().max().unwrap_or(0);
        let least = shape.get(name) + overheads().min().unwrap_or(0);
        let reserved = if account == state.root() {
            0
        } else {
            state.account(account).idle_reserved.get(name)
        };
        let released: u64 = (replaced.iter())
            .filter(|it| it.member.is_some_and(|it| state.is_within(it, bound.account)))
            .map(|it| {
                let is_uncharged = !is_charged && it.policy == OverheadPolicy::Uncharged;
                let uncharged = if is_uncharged { it.overhead.get(name) } else { 0 };
                it.needs.amounts().get(name).saturating_sub(uncharged)
            })
            .sum();
        let room = bound
            .headroom
            .saturating_add(released)
            .saturating_add(holder.offered().get(name))
            .min(bound.most)
            .saturating_add(reserved);
        let kind = if is_limit { CauseKind::Limit } else { CauseKind::Guarantee };
        let tasks = room.checked_div(each)?;
        let mut cause = cause(kind, 0, Some((name.clone(), each - room % each)));
        let limit = holder.settings.limit.iter().find(|it| it.0 == name).map(|it| it.1);
        let exceeded = limit.filter(|&it| least > it);
        let is_lasting = exceeded.is_some();
        if let Some(limit) = exceeded {
            let role = holder.role.clone();
            cause.detail = format!(
                "role {role} has a limit of {name}:{}, and a task needs {name}:{}",
                name.format_rounded(limit),
                name.format_rounded(each)
            );
            let less = limit.checked_sub(each - shape.get(name)).filter(|&it| it != 0);
            let less =
                less.map(|it| Step::AskForAtMost([(name.clone(), it)].into_iter().collect()));
            let raise = Step::RaiseLimit { role, resource: name.clone(), to: each };
            cause.remedies = less.into_iter().chain([raise]).map(|it| Remedy(vec![it])).collect();
        }
        Some(Allowed { tasks, cause, is_lasting })
    });
    counts.min_by_key(|it| (it.tasks, !it.is_lasting))
}
