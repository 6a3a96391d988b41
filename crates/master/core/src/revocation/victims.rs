//! Picks the smallest and cheapest set of work on one agent whose end would let a claimant start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::Victim;
use allot_model::{Quantities, Reason, TaskId, TaskKind, TaskSpec, Time};

use super::lost_work::loses_too_much;
use super::rules::{OwnerRanks, Protection, Rules, Work};
use crate::fit::{self, Quota};
use crate::share::{AccountSums, Rank, share_of};
use crate::state::{Agent, ClaimKind, DemandEntry, Revocation, State};
use crate::table::{AccountKey, AgentKey, Column, RowKey};

/// The search picks the cheapest plan among the first this many agents that have one.
const CHOICES: usize = 32;

/// A task that is still there this long after its grace period is no longer expected to exit.
const OVERDUE_EXIT: Duration = Duration::from_secs(30);

/// What is revoked as one: a task, or an executor with its tasks.
struct Unit<'a> {
    tasks: Vec<&'a TaskId>,
    member: AccountKey,
    amounts: Quantities,
    priority: i32,
    launched_at: Time,
    at_risk_since: Option<Time>,
    /// Whether it is revocable only because the claimant holds nothing and has waited long.
    is_last_resort: bool,
    /// How many tasks lose work. Zero for an idle executor.
    work_lost: usize,
    /// The highest ranks are taken from first. Otherwise the victim could revoke from them in turn.
    owner_ranks: OwnerRanks,
}

impl Unit<'_> {
    fn work(&self) -> Work<'_> {
        Work {
            member: self.member,
            amounts: &self.amounts,
            priority: self.priority,
            launched_at: self.launched_at,
            at_risk_since: self.at_risk_since,
        }
    }
}

/// The cost of a plan. Lower is better, and earlier fields matter more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    last_resorts: usize,
    /// On such an agent the claimant's task would soon be revoked itself.
    is_to_be_drained: bool,
    work_lost: usize,
    victims: usize,
    /// A priority means something only within its role, so the role is chosen first.
    poorest_role: Reverse<Option<(Rank, Rank)>>,
    highest_priority: i32,
    size: u64,
    poorest_framework: Reverse<Option<Rank>>,
    running_time: Duration,
}

pub(crate) struct Plan {
    pub agent: AgentKey,
    pub victims: Vec<Victim>,
    cost: Cost,
}

/// Why nothing is to be revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blocker {
    /// Enough tasks are already being killed.
    AlreadyFreeing,
    /// The weakest protection that the search met.
    Protected(Protection),
    /// An idle executor would do, once the revocation on its agent is over.
    IdleExecutorIsNext,
    /// There is work that may be revoked, but not enough on any one agent.
    NoUse,
}

pub(crate) struct NoPlan {
    pub blocker: Blocker,
    /// When the first task that is too young to be revoked will have had its minimum runtime.
    pub matures_at: Option<Time>,
    /// When the claimant will first override the protection of long-running work.
    pub overrides_at: Option<Time>,
}

/// The victims that would let one task of the demand start, if they were chosen at `now`.
pub(crate) fn plan(state: &State, demand: &DemandEntry, now: Time) -> Result<Plan, NoPlan> {
    let mut search = VictimSearch::new(state, demand, None, now);
    let result = search.best_plan();
    result.map_err(|blocker| NoPlan {
        blocker,
        matures_at: search.matures_at,
        overrides_at: search.overrides_at,
    })
}

/// One search for victims. It also records what stood in the way, for `allot explain`.
pub(super) struct VictimSearch<'a> {
    state: &'a State,
    demand: &'a DemandEntry,
    rules: Rules<'a>,
    quota: Quota,
    now: Time,
    protection: Protection,
    matures_at: Option<Time>,
    overrides_at: Option<Time>,
    met_revocable: bool,
    /// How many of the claimant's tasks will fit once the tasks that are being killed have exited.
    tasks_covered: u64,
}

impl<'a> VictimSearch<'a> {
    /// Leaves out the revocation on `except`, which is being checked again.
    pub fn new(
        state: &'a State,
        demand: &'a DemandEntry,
        except: Option<AgentKey>,
        now: Time,
    ) -> Self {
        Self {
            state,
            demand,
            rules: Rules::new(state, demand, except),
            quota: fit::quota_of(state, demand.member),
            now,
            protection: Protection::NoGrounds,
            matures_at: None,
            overrides_at: None,
            met_revocable: false,
            tasks_covered: 0,
        }
    }

    fn note(&mut self, protection: Protection) {
        self.protection = self.protection.max(protection);
        let (first, at) = match protection {
            Protection::Young(at) => (&mut self.matures_at, at),
            Protection::LongRunning(Some(at)) => (&mut self.overrides_at, at),
            _ => return,
        };
        *first = Some(first.map_or(at, |first| first.min(at)));
    }

    /// The agents on which the member may have work to revoke, some of them more than once.
    fn agents_to_search(&mut self, member: AccountKey, reason: Reason) -> Vec<AgentKey> {
        let Self { state, demand, .. } = *self;
        let account = state.account(member);
        let all = account.tasks_on.keys().copied();
        let cutoff = (self.rules.loss_limit.cutoff(self.now), AgentKey::from_row(0));
        let protected = account.at_risk.range(..cutoff).map(|(&key, _)| key);
        if reason != Reason::FairShare || protected.clone().next().is_none() {
            return all.collect();
        }
        let mut tried = Column::<bool>::default();
        let youngest_in_the_way = protected.rev().find(|&(_, agent)| {
            !std::mem::replace(&mut tried[agent], true)
                && fit::could_start_on(state, demand, state.agent(agent))
        });
        match youngest_in_the_way {
            Some((since, _)) => {
                self.note(Protection::LongRunning(self.rules.loss_limit.overridden_at(since)));
            }
            None => self.met_revocable = true,
        }
        let mut agents: Vec<_> = account.at_risk.range(cutoff..).map(|(key, _)| key.1).collect();
        // A task that is being killed frees its resources, however long it has run.
        if !account.terminating.is_empty() {
            let allocations = |agent| state.agent(agent).allocations.values();
            agents.extend(all.filter(|&agent| allocations(agent).any(|it| it.terminating)));
        }
        agents
    }

    fn best_plan(&mut self) -> Result<Plan, Blocker> {
        let state = self.state;
        let mut members = Vec::new();
        for (_, framework) in state.frameworks().iter() {
            for &member in
                framework.members.values().filter(|&&it| !state.account(it).used.is_empty())
            {
                match self.rules.may_revoke_from(member) {
                    Ok(reason) => members.push((member, reason)),
                    Err(protection) => self.note(protection),
                }
            }
        }
        let share =
            |member: AccountKey| (share_of(state, &state.account(member).used) * 1e12) as u64;
        members.sort_by_cached_key(|&(member, _)| Reverse(share(member)));
        let candidates: BTreeSet<_> = members.iter().map(|&(member, _)| member).collect();
        let mut seen = Column::<bool>::default();
        let mut plans = Vec::new();
        'search: for (member, reason) in members {
            let mut agents = self.agents_to_search(member, reason);
            agents.retain(|&agent| !std::mem::replace(&mut seen[agent], true));
            agents.sort_unstable();
            for agent in agents {
                plans.extend(self.plan_on(agent, &candidates)?);
                if plans.len() == CHOICES {
                    break 'search;
                }
            }
        }
        let best = plans.into_iter().min_by_key(|plan| plan.cost).ok_or(match self.protection {
            _ if self.tasks_covered != 0 => Blocker::AlreadyFreeing,
            Protection::NoGrounds if self.met_revocable => Blocker::NoUse,
            protection => Blocker::Protected(protection),
        })?;
        // A guarantee does not wait for a cheaper victim.
        let can_wait = best.cost.work_lost != 0 && best.victims[0].reason != Reason::Guarantee;
        if can_wait && self.is_idle_executor_next(&candidates) {
            return Err(Blocker::IdleExecutorIsNext);
        }
        Ok(best)
    }

    /// Whether an agent that is busy with another revocation has an idle executor that would do.
    fn is_idle_executor_next(&mut self, candidates: &BTreeSet<AccountKey>) -> bool {
        let Self { state, demand, .. } = *self;
        self.rules.lacking = Quantities::default();
        state.revocations().by_agent.iter().any(|(&key, revocation)| {
            let agent = state.agent(key);
            let would_do = |unit: &Unit| {
                unit.work_lost == 0
                    && revocation.record.victims.iter().all(|it| it.task != *unit.tasks[0])
                    && fit::task_needs(state, demand, agent)
                        .resources
                        .amounts()
                        .fits_within(&unit.amounts)
            };
            !agent.executors.is_empty()
                && fit::could_start_on(state, demand, agent)
                && self.units(agent, candidates).iter().any(would_do)
        })
    }

    /// The tasks that are being killed anyway, and will be gone as soon as a new victim would be.
    pub fn terminating_soon(&self, agent: &'a Agent) -> BTreeSet<&'a TaskId> {
        let terminating = agent
            .allocations
            .iter()
            .filter(|(_, allocation)| allocation.terminating)
            .map(|(id, _)| id);
        let is_expected = |id: &&TaskId| {
            let task = self.state.task(id);
            let killed_at = task.progress.latest.time + task.grace();
            let soon = self.state.settings().notice() + TaskSpec::DEFAULT_GRACE;
            self.now < killed_at + OVERDUE_EXIT && killed_at <= self.now + soon
        };
        terminating.filter(is_expected).collect()
    }

    /// What the claimant would still lack on the agent, if the tasks in `gone` ended. With
    /// `bookings_too`, offers and claims count as free as well.
    pub fn lacking(
        &self,
        agent: &Agent,
        gone: &BTreeSet<&TaskId>,
        bookings_too: bool,
    ) -> Quantities {
        let Self { state, demand, .. } = *self;
        let needs = fit::task_needs(state, demand, agent);
        let usable = fit::usable_after(state, demand.member, agent, gone, bookings_too);
        let mut lacking =
            needs.resources.lacking(&usable.pool.pick_up_to(&needs.resources)).amounts().clone();
        for bound in &self.quota.0 {
            // Revocable work never counted against the root's bounds, so revoking it gives nothing
            // back.
            let shares =
                |member| bound.account != state.root() && state.is_within(member, bound.account);
            let tasks = gone
                .iter()
                .map(|id| &agent.allocations[*id])
                .filter(|it| it.member.is_some_and(shares));
            let freed: u64 = tasks
                .map(|it| it.booked.amounts().beyond(&it.uncharged()).get(&bound.resource))
                .sum();
            let own = agent.claimed.iter().filter(|it| shares(it.member)).map(|it| &it.gathered);
            let held: u64 = own
                .map(|it| it.resources.amounts().beyond(&it.uncharged).get(&bound.resource))
                .sum();
            let over = fit::usable_on(state, demand.member, agent, None)
                .excess(bound, &needs)
                .saturating_sub(freed + held);
            lacking.set(&bound.resource, lacking.get(&bound.resource).max(over));
        }
        lacking
    }

    /// An agent has one revocation at a time. A guarantee replaces another tenant's revocation for
    /// a lesser reason, if that has not killed anything yet.
    fn displaces(&self, revocation: &Revocation) -> bool {
        let Self { state, demand, .. } = *self;
        !revocation.record.signalled
            && revocation.demand.is_some_and(|it| state.demand(it).tenant != demand.tenant)
            && revocation.record.victims.iter().all(|it| it.reason != Reason::Guarantee)
            && self.rules.has_guarantee()
    }

    fn plan_on(
        &mut self,
        key: AgentKey,
        candidates: &BTreeSet<AccountKey>,
    ) -> Result<Option<Plan>, Blocker> {
        let Self { state, demand, .. } = *self;
        let agent = state.agent(key);
        if agent.overbooked
            || state.revocations().by_agent.get(&key).is_some_and(|it| !self.displaces(it))
            || !fit::could_start_on(state, demand, agent)
        {
            self.met_revocable = true;
            return Ok(None);
        }
        let terminating = self.terminating_soon(agent);
        if !terminating.is_empty()
            && agent.claimed.is_none()
            && self.lacking(agent, &terminating, false).is_empty()
        {
            let usable = fit::usable_after(state, demand.member, agent, &terminating, false);
            let needs = fit::task_needs(state, demand, agent);
            let times = needs
                .resources
                .amounts()
                .iter()
                .map(|(name, it)| usable.pool.amounts().get(name) / it);
            self.tasks_covered += times.min().unwrap_or(1).max(1);
            let under_way = state.claims().of(demand, ClaimKind::Revocation).len() as u64;
            let is_covered = self.tasks_covered + under_way >= demand.unserved();
            return if is_covered { Err(Blocker::AlreadyFreeing) } else { Ok(None) };
        }
        let whole = self.lacking(agent, &terminating, true);
        self.rules.lacking = whole.clone();
        let units = self.units(agent, candidates);
        if units.is_empty() || whole.is_empty() {
            return Ok(None);
        }
        let lacking = |set: &[&Unit<'a>]| {
            let tasks = set.iter().flat_map(|unit| &unit.tasks).copied();
            self.lacking(agent, &terminating.iter().copied().chain(tasks).collect(), true)
        };
        let mut gathered: Vec<&Unit> = Vec::new();
        let mut short = whole.clone();
        for unit in &units {
            if short.is_empty() {
                break;
            }
            let overlaps =
                gathered.iter().any(|other| unit.tasks.iter().any(|id| other.tasks.contains(id)));
            if short.least(&unit.amounts).is_empty() {
                continue;
            }
            // An executor replaces those of its own tasks that were chosen earlier.
            let mut wider = gathered.clone();
            wider.retain(|other| !overlaps || !unit.tasks.contains(&other.tasks[0]));
            wider.push(unit);
            let less = lacking(&wider);
            if less != short && self.reasons(&wider).is_some() {
                gathered = wider;
                short = less;
            }
        }
        // Spare every victim that is not needed, the most costly first.
        for index in (0..gathered.len()).rev().filter(|_| short.is_empty()) {
            let spared = gathered.remove(index);
            if !lacking(&gathered).is_empty() {
                gathered.insert(index, spared);
            }
        }
        let alone =
            units.iter().filter(|unit| whole.fits_within(&unit.amounts)).map(|unit| vec![unit]);
        let mut sets: Vec<_> = alone.chain(short.is_empty().then_some(gathered)).collect();
        sets.sort_by_cached_key(|set| self.cost(key, set));
        Ok(sets.into_iter().filter(|set| lacking(set).is_empty()).find_map(|set| {
            let victims = set.iter().zip(self.reasons(&set)?).flat_map(|(unit, reason)| {
                unit.tasks.iter().map(move |&task| Victim {
                    task: task.clone(),
                    reason,
                    volunteered: false,
                })
            });
            Some(Plan { agent: key, victims: victims.collect(), cost: self.cost(key, &set) })
        }))
    }

    /// The units on the agent that could each be revoked alone, the cheapest first.
    fn units(&mut self, agent: &'a Agent, candidates: &BTreeSet<AccountKey>) -> Vec<Unit<'a>> {
        let Self { state, demand, .. } = *self;
        let staying =
            agent.allocations.iter().filter(|(_, it)| !it.terminating && it.member.is_some());
        let ids =
            staying.filter(|(_, it)| it.member.is_some_and(|member| candidates.contains(&member)));
        let mut units = self.group(agent, ids.map(|(id, _)| id));
        units.retain_mut(|unit| {
            let task = state.task(unit.tasks[0]);
            let is_needed = demand.spec.in_executors
                && task.record.spec.kind == TaskKind::Executor
                && task.framework == Some(demand.framework);
            let mut losses = AccountSums::default();
            losses.add(state, unit.member, &unit.amounts);
            if is_needed {
                return false;
            }
            let reason = self.rules.check(&unit.work(), &losses, self.now);
            unit.is_last_resort = reason == Ok(Reason::FairShare)
                && loses_too_much(state, unit.at_risk_since, self.now);
            reason.inspect_err(|&it| self.note(it)).is_ok()
        });
        self.met_revocable |= !units.is_empty();
        units.sort_by_key(|unit| {
            let OwnerRanks { roles, framework } = unit.owner_ranks;
            let youngest = Reverse((framework, unit.launched_at));
            (unit.is_last_resort, unit.work_lost, Reverse(roles), unit.priority, youngest)
        });
        units
    }

    /// A unit for each of these tasks. An executor's unit lists the executor first, then its tasks.
    fn group(&self, agent: &'a Agent, ids: impl Iterator<Item = &'a TaskId>) -> Vec<Unit<'a>> {
        let state = self.state;
        let mut inside = BTreeMap::<_, Vec<_>>::new();
        for (id, _) in agent
            .allocations
            .iter()
            .filter(|(_, it)| !agent.executors.is_empty() && !it.terminating && it.member.is_some())
        {
            if let Some(executor) = state.task(id).record.spec.executor() {
                inside.entry(executor).or_default().push(id);
            }
        }
        let mut owner_ranks = BTreeMap::new();
        ids.filter_map(|id| {
            let record = &state.task(id).record;
            let member = agent.allocations[id].member?;
            let tasks: Vec<_> =
                [id].into_iter().chain(inside.get(id).into_iter().flatten().copied()).collect();
            let mut amounts = Quantities::default();
            for allocation in tasks.iter().map(|id| &agent.allocations[*id]) {
                // An executor with a task in another role is no unit, since that role may be
                // protected.
                (allocation.member == Some(member))
                    .then(|| amounts += allocation.booked.amounts())?;
            }
            let priority = tasks.iter().map(|id| state.task(id).record.priority).max()?;
            let work_lost = tasks.len() - usize::from(record.spec.kind == TaskKind::Executor);
            Some(Unit {
                at_risk_since: tasks.iter().filter_map(|id| state.at_risk_since(id)).min(),
                is_last_resort: false,
                tasks,
                member,
                amounts,
                priority,
                launched_at: record.launched_at,
                work_lost,
                owner_ranks: *owner_ranks
                    .entry(member)
                    .or_insert_with(|| self.rules.owner_ranks(member)),
            })
        })
        .collect()
    }

    /// The reason for each, if the rules hold for the set as a whole.
    fn reasons(&self, set: &[&Unit]) -> Option<Vec<Reason>> {
        let mut losses = AccountSums::default();
        set.iter().for_each(|unit| losses.add(self.state, unit.member, &unit.amounts));
        set.iter().map(|unit| self.rules.check(&unit.work(), &losses, self.now).ok()).collect()
    }

    fn cost(&self, agent: AgentKey, set: &[&Unit]) -> Cost {
        let size = |unit: &&Unit| (share_of(self.state, &unit.amounts) * 1e12) as u64;
        Cost {
            last_resorts: set.iter().filter(|unit| unit.is_last_resort).count(),
            is_to_be_drained: self.state.drain_of(agent).is_some(),
            work_lost: set.iter().map(|unit| unit.work_lost).sum(),
            victims: set.len(),
            poorest_role: Reverse(set.iter().map(|unit| unit.owner_ranks.roles).min()),
            highest_priority: set.iter().map(|unit| unit.priority).max().unwrap_or(0),
            size: set.iter().map(size).sum(),
            poorest_framework: Reverse(set.iter().map(|unit| unit.owner_ranks.framework).min()),
            running_time: set.iter().map(|unit| self.now.since(unit.launched_at)).sum(),
        }
    }

    /// The victims that are still needed, or `None` if the revocation is no longer justified.
    pub fn confirm(&mut self, agent: &'a Agent, victims: &'a [Victim]) -> Option<Vec<Victim>> {
        let live = victims
            .iter()
            .filter(|it| agent.allocations.get(&it.task).is_some_and(|it| !it.terminating));
        let heads = live.filter(|victim| {
            let executor = self.state.task(&victim.task).record.spec.executor();
            executor.is_none_or(|executor| victims.iter().all(|other| other.task != *executor))
        });
        let heads: BTreeMap<_, _> = heads.map(|victim| (&victim.task, victim)).collect();
        let mut units = self.group(agent, heads.keys().copied());
        let terminating = self.terminating_soon(agent);
        self.rules.lacking = self.lacking(agent, &terminating, true);
        let suffices = |units: &[Unit]| {
            let tasks = units.iter().flat_map(|unit| &unit.tasks).copied();
            self.lacking(agent, &terminating.iter().copied().chain(tasks).collect(), true)
                .is_empty()
        };
        for index in (0..units.len()).rev() {
            let spared = units.remove(index);
            if !suffices(&units) {
                units.insert(index, spared);
            }
        }
        let chosen: Vec<_> =
            units.iter().filter(|unit| !heads[unit.tasks[0]].volunteered).collect();
        (suffices(&units) && self.reasons(&chosen).is_some()).then(|| {
            let like_head = |unit: &Unit| {
                let head = heads[unit.tasks[0]];
                unit.tasks
                    .iter()
                    .map(|&task| Victim { task: task.clone(), ..head.clone() })
                    .collect::<Vec<_>>()
            };
            units.iter().flat_map(like_head).collect()
        })
    }
}
