//! `allot capacity`: how many more tasks of one shape would fit, and what stops the next one.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{
    OverheadPolicy, Quantities, Refusal, ResourceName, Resources, RoleName, TaskId, limits,
};

use super::Cluster;
use super::obstacles::why_not_open;
use super::restrictions::Restrictions;
use crate::fit;
use crate::state::{Agent, State};
use crate::table::AccountKey;
use crate::views::{Cause, CauseKind, Remedy, RoomCount, RoomQuery, Step};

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
    stop: (CauseKind, Option<ResourceName>),
    shortfall: u64,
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
        let mut stops = BTreeMap::<_, (u64, u64)>::new();
        let replaced = replaced_tasks(state, query);
        let mut restrictions = Restrictions::new(query);
        // Of the agents that could hold a task if they were empty, why each is not open.
        let mut suitable = BTreeSet::new();
        for (_, agent) in state.agents().iter() {
            let shape = with(state.defaults_on(&defaults, agent));
            let mut need = shape.clone();
            need += &state.added_overhead(agent).into();
            if need.fits_within(&fit::capacity_for(state, account, agent))
                && restrictions.allow(&agent.info)
            {
                suitable.insert(why_not_open(agent));
            }
            let count = count_on(state, agent, account, &shape, &replaced);
            let admitted = restrictions.admit(&agent.info, count.tasks);
            tasks += admitted;
            if admitted < count.tasks {
                without_overhead += admitted;
                continue;
            }
            without_overhead += count.without_overhead;
            let (agents, nearest) = stops.entry(count.stop).or_insert((0, u64::MAX));
            *agents += 1;
            *nearest = count.shortfall.min(*nearest);
        }
        let describe = |((kind, resource), (agents, short)): ((_, Option<ResourceName>), _)| {
            let is_named = resource.as_ref().is_some_and(|name| shape.named_amount(name) != 0);
            let mut cause = cause(kind, agents, resource.map(|name| (name, short)));
            if is_named && kind == CauseKind::Busy {
                cause.detail =
                    "each agent has the ports or devices that it names at most once".into();
            }
            if let Some((name, short)) = &cause.shortfall
                && kind == CauseKind::Overhead
                && shape.amounts().get(name) > *short
            {
                let most = [(name.clone(), shape.amounts().get(name) - short)];
                let step = Step::AskForAtMost(most.into_iter().collect());
                cause.remedies.insert(0, Remedy(vec![step]));
            }
            cause
        };
        let mut causes = restrictions.causes();
        causes.extend(stops.into_iter().rev().map(describe));
        if !suitable.contains(&None) {
            causes.sort_by_key(|cause| !suitable.contains(&Some(cause.kind)));
        }
        let shape = with(defaults.least(&state.totals().total));
        if let Some((allowed, quota)) = count_allowed(state, account, shape.amounts(), &replaced) {
            without_overhead = without_overhead.min(allowed);
            if allowed <= tasks {
                causes.retain(|_| allowed == tasks);
                causes.insert(0, quota);
                tasks = allowed;
            }
        }
        if let Some(cause) = restrictions.met_nowhere() {
            causes = vec![cause];
        }
        Ok(RoomCount { tasks, tasks_without_overhead: without_overhead.max(tasks), causes })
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

fn count_on(
    state: &State,
    agent: &Agent,
    account: AccountKey,
    shape: &Resources,
    replaced: &BTreeSet<&TaskId>,
) -> Count {
    let none = |kind| Count { tasks: 0, without_overhead: 0, stop: (kind, None), shortfall: 0 };
    if let Some(kind) = why_not_open(agent) {
        return none(kind);
    }
    if let Some(most) = fit::exceeded_port_limit(state, account, shape, agent) {
        let shortfall = shape.amounts().get(&ResourceName::Ports) - most;
        let stop = (CauseKind::TooSmall, Some(ResourceName::Ports));
        return Count { tasks: 0, without_overhead: 0, stop, shortfall };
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
    let mut need = shape.clone();
    need += &state.added_overhead(agent).into();
    let (fitting, resource, shortfall) = times(&need, &pool);
    pool += &state.settings().overhead_policy.added(&agent.overhead).into();
    let staying = agent.allocations.len() - replaced.len();
    let most = limits::TASKS_PER_AGENT.saturating_sub(staying) as u64;
    let without_overhead = times(shape, &pool).0.min(most);
    let kind = match () {
        () if state.is_below_overhead(shape, agent) => {
            return Count { without_overhead, ..none(CauseKind::Overhead) };
        }
        () if fitting > most => {
            return Count { tasks: most, without_overhead, ..none(CauseKind::Full) };
        }
        () if without_overhead > fitting => CauseKind::Overhead,
        () if !shape.fits_within(&agent.info.resources) => {
            // Names what the agent lacks even when it is empty, and not what is busy now.
            let (_, resource, shortfall) = times(&need, &agent.info.resources);
            let stop = (CauseKind::TooSmall, Some(resource));
            return Count { tasks: 0, without_overhead, stop, shortfall };
        }
        () if agent.reserved.is_empty() => CauseKind::Busy,
        () if !need.fits_within(&fit::capacity_for(state, account, agent)) => CauseKind::Reserved,
        () => CauseKind::Busy,
    };
    Count { tasks: fitting, without_overhead, stop: (kind, Some(resource)), shortfall }
}

/// The tightest quota. Where overhead is charged, each task is taken to have the largest.
fn count_allowed(
    state: &State,
    account: AccountKey,
    shape: &Quantities,
    replaced: &BTreeSet<&TaskId>,
) -> Option<(u64, Cause)> {
    let allocation = |id: &&TaskId| state.agent(state.task(id).agent?).allocations.get(*id);
    let replaced: Vec<_> = replaced.iter().filter_map(allocation).collect();
    let counts = fit::quota_of(state, account).0.into_iter().filter_map(|bound| {
        let name = &bound.resource;
        let holder = state.account(bound.account);
        let is_limit = holder.parent.is_some();
        let is_charged = !is_limit || state.settings().overhead_policy == OverheadPolicy::Charged;
        let overheads =
            state.agents().iter().map(|(_, agent)| state.added_overhead(agent).get(name));
        let each = shape.get(name) + if is_charged { overheads.max().unwrap_or(0) } else { 0 };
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
        Some((room.checked_div(each)?, cause(kind, 0, Some((name.clone(), each - room % each)))))
    });
    counts.min_by_key(|(count, _)| *count)
}

fn cause(kind: CauseKind, agents: u64, shortfall: Option<(ResourceName, u64)>) -> Cause {
    let short =
        shortfall.as_ref().map(|(name, amount)| format!("{name}:{}", name.format_rounded(*amount)));
    let (detail, remedy) = match kind {
        CauseKind::Disconnected => {
            ("the agent is not connected", "start it, or fix its connection")
        }
        CauseKind::SetAside => ("the agent has set itself aside", "see why in the list of agents"),
        CauseKind::Maintenance => ("the agent is cordoned or being drained", "activate it"),
        CauseKind::Full => ("the agent has as many tasks as it may", "add an agent"),
        CauseKind::Overhead if short.is_none() => {
            ("the task is smaller than the executor overhead", "ask for more")
        }
        CauseKind::Overhead => {
            ("executor overhead leaves too little", "lower --executor-overhead, or add an agent")
        }
        CauseKind::TooSmall if shortfall.as_ref().is_some_and(|it| it.0 == ResourceName::Ports) => {
            (
                "the agent does not offer these ports, or so many",
                "ask for a number of ports, or add the named ones to the agent's --resources",
            )
        }
        CauseKind::TooSmall => ("the agent is too small", "ask for less, or add a larger agent"),
        CauseKind::Reserved => {
            ("the rest is reserved for another role", "run in that role, or unreserve")
        }
        CauseKind::Limit => ("the role is at its limit", "raise the limit"),
        CauseKind::Guarantee => {
            ("the rest is held back for guarantees", "lower them, or add an agent")
        }
        _ => ("nothing more is free", "ask for less, or add an agent"),
    };
    let detail =
        short.map_or(detail.into(), |short| format!("{detail}: the next task lacks {short}"));
    Cause { kind, agents, shortfall, detail, remedies: Remedy::advice(remedy) }
}
