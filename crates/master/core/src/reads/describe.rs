//! The words of `allot explain` for each obstacle.

use std::collections::BTreeSet;

use allot_model::display::brief;
use allot_model::{ResourceName, limits};

use super::obstacles::{Diagnosis, Example, Obstacle, PORT_LIMIT, TAKEN_USER};
use super::restrictions::unsupported;
use super::volumes::describe_volume_misfit;
use crate::fit::{self, QuotaBound};
use crate::state::{Agent, State};
use crate::views::{CauseKind, Remedy};

/// Why `agents` agents take no tasks. `agent` is one of them.
pub(super) fn closed(state: &State, kind: CauseKind, agent: &Agent, agents: u64) -> String {
    let host = &agent.info.hostname;
    let subject = match agents {
        0 | 1 => format!("{host} is"),
        _ => format!("{host} and {} more are", agents - 1),
    };
    let why = agent.condition.set_aside.as_deref().unwrap_or_default();
    match kind {
        CauseKind::Disconnected => format!("{subject} not connected"),
        CauseKind::SetAside if agents > 1 => format!("{subject} set aside; on {host}: {why}"),
        CauseKind::SetAside => format!("{subject} set aside: {why}"),
        _ if agents > 1 => format!("{subject} cordoned or drained"),
        _ => match state.drain_of(state.agents().by_id[&agent.info.id]) {
            None => format!("{subject} cordoned"),
            Some(_) if agent.allocations.is_empty() => format!("{subject} drained"),
            Some(_) => format!("{subject} being drained"),
        },
    }
}

/// Why a task would not fit on the empty agent. `overhead` is given if only that is too much.
pub(super) fn too_small(
    agent: &Agent,
    name: &ResourceName,
    asked: u64,
    overhead: Option<u64>,
) -> String {
    let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
    let host = &agent.info.hostname;
    let asked = amount(asked);
    match (agent.info.resources.amounts().get(name), overhead.map(amount)) {
        (total, Some(overhead)) => format!(
            "a task needs {asked} plus {overhead} of executor overhead, and {host} has only {}",
            amount(total)
        ),
        (0, None) => format!("a task needs {asked}, and {host} has no {name}"),
        (total, None) => {
            format!("a task needs {asked}, and the largest ({host}) has only {}", amount(total))
        }
    }
}

impl<'a> Diagnosis<'a> {
    /// What stops the demand, and what would change that.
    pub(super) fn describe_obstacle(
        &self,
        obstacle: &Obstacle,
        agents: u64,
        Example { agent, shortfall }: Example<'a>,
    ) -> (String, Vec<Remedy>) {
        let Self { state, now, demand, quota } = *self;
        let advise = |(detail, advice): (String, String)| (detail, Remedy::advice(advice));
        let host = &agent.info.hostname;
        let shape = &fit::task_needs(state, demand, agent).resources;
        let name = obstacle.resource.as_ref().unwrap_or(&ResourceName::Cpus);
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let whole = shape.amounts().get(name);
        let overhead = fit::overhead_of(state, demand, agent).get(name);
        let needed = amount(whole);
        let short = amount(shortfall);
        let has = amount(whole.saturating_sub(shortfall));
        let named = shape.named();
        let detail = match obstacle.kind {
            CauseKind::Disconnected | CauseKind::SetAside | CauseKind::Maintenance => {
                closed(state, obstacle.kind, agent, agents)
            }
            CauseKind::Volume => {
                let misfit = self.volume_misfit(agent).filter(|_| obstacle.resource.is_none());
                return advise(match demand.volumes.as_ref().zip(misfit) {
                    Some((it, misfit)) => describe_volume_misfit(
                        state,
                        &it.owner,
                        demand.member,
                        &it.availability,
                        agent,
                        misfit,
                    ),
                    None => (
                        format!("a task needs {needed}, and volumes leave only {has} on {host}"),
                        "ask for less, remove a volume, or add an agent".into(),
                    ),
                });
            }
            CauseKind::NoExecutor => {
                let detail = "the framework has no executor there";
                return advise((detail.into(), "launch an executor".into()));
            }
            CauseKind::Overhead if obstacle.resource.is_none() => {
                format!(
                    "it is smaller than the executor overhead of {} on {host}",
                    agent.info.overhead
                )
            }
            CauseKind::Overhead if obstacle.is_permanent => {
                too_small(agent, name, whole - overhead, Some(overhead))
            }
            CauseKind::Overhead => format!(
                "executor overhead leaves too little: a task needs {needed} with its overhead, and \
                 lacks {short} on {host}, where overhead already takes {}",
                amount(agent.overhead.get(name))
            ),
            CauseKind::Unsupported => unsupported(demand.spec.needs, &agent.info).0,
            CauseKind::Unenforced => format!(
                "limits on {} are not enforced",
                demand.spec.requires.missing_from(agent.info.enforces)
            ),
            CauseKind::User if obstacle.index == TAKEN_USER => {
                let user = fit::user_of(state, demand, agent);
                let whose = match fit::other_owner(state, demand.framework, agent, user) {
                    Some(owner) => format!("belongs to {owner}"),
                    None => "is promised to another principal".into(),
                };
                return advise((
                    format!("{host} cannot contain tasks, and its user {user:?} {whose}"),
                    "give each principal its own task user, or see in the list of agents why it cannot"
                        .into(),
                ));
            }
            CauseKind::User => {
                let users = &agent.info.task_users;
                let some: Vec<_> = users.iter().take(5).map(String::as_str).collect();
                let more = if users.len() > some.len() { " and others" } else { "" };
                format!(
                    "user {:?} is not permitted: {host} runs tasks as {}{more}",
                    demand.spec.user.as_deref().unwrap_or_default(),
                    some.join(", ")
                )
            }
            CauseKind::Avoided => {
                let place = match demand.excluded_parts(agent).filter(|_| !demand.excludes(agent)) {
                    Some(parts) => format!("with {parts} on {host}"),
                    None => format!("on {host}"),
                };
                return advise((
                    format!("its tasks have failed {place}, so it waits for another place"),
                    format!("wait, or repair {host} and restart its agent"),
                ));
            }
            CauseKind::Constraint => {
                format!("the constraint '{}' is not met", demand.spec.constraints[obstacle.index])
            }
            CauseKind::TooSmall if obstacle.index == PORT_LIMIT => format!(
                "one task may have at most {} of the ports of {host}",
                demand.ranking_shape.get(&ResourceName::Ports) - shortfall
            ),
            CauseKind::TooSmall if named.amounts().get(name) != 0 => {
                format!("it needs {named}, which the agent does not have")
            }
            CauseKind::TooSmall => too_small(agent, name, whole - overhead, None),
            CauseKind::Full => format!(
                "the agent is at its limit of {} tasks, or keeps the rest for other tenants",
                limits::TASKS_PER_AGENT
            ),
            CauseKind::Busy => {
                format!("busy: a task needs {needed}, and the most available is {has}, on {host}")
            }
            CauseKind::Taken => {
                let mut holders = agent
                    .allocations
                    .iter()
                    .filter(|(_, it)| !it.booked.pick_up_to(&named).is_empty());
                let holder =
                    holders.next().map_or_else(|| "a task".into(), |(id, _)| format!("task {id}"));
                format!("{named} is taken, on {host} by {holder}")
            }
            CauseKind::Reserved => {
                let foreign = self.space(agent).foreign_reservations();
                let roles: BTreeSet<_> = foreign.map(|it| it.role.as_str()).collect();
                let roles = roles.into_iter().take(3).collect::<Vec<_>>().join(", ");
                format!("resources on {host} are reserved for {roles}, so a task lacks {short}")
            }
            CauseKind::Earmarked => return advise(self.describe_earmarked(agent)),
            CauseKind::Offered => return advise(self.describe_offered(agent)),
            CauseKind::Filter => {
                let filters =
                    agent.offer_filters.get(&demand.member).into_iter().flat_map(|it| &it.filters);
                let left = filters.map(|filter| filter.until.since(now)).max().unwrap_or_default();
                return advise((
                    format!(
                        "the framework has declined this much on {host}, for another {}",
                        brief(left)
                    ),
                    "wait for the filter to end, or revive".into(),
                ));
            }
            CauseKind::Limit | CauseKind::Guarantee => {
                self.describe_quota(&quota.0[obstacle.index], &short)
            }
        };
        (detail, self.remedies(obstacle, agent))
    }

    fn describe_quota(&self, bound: &QuotaBound, short: &str) -> String {
        let account = self.state.account(bound.account);
        let name = &bound.resource;
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let owed = self.owed_to_others(bound).map(|(role, sum)| {
            format!("{} is held back for guarantees, most of it for role {role}", amount(sum))
        });
        let Some((_, limit)) = account.settings.limit.iter().find(|&(limited, _)| limited == name)
        else {
            let owed = owed.unwrap_or_else(|| "other roles' guarantees need the rest".into());
            return format!("{owed}, so a task lacks {short}");
        };
        let idle = Some(account.idle_reserved.get(name)).filter(|&idle| idle != 0);
        let idle =
            idle.map(|idle| format!(" ({} of it reserved and idle)", name.format_rounded(idle)));
        format!(
            "role {} has a limit of {} and holds {}{}{}, so a task lacks {short}",
            account.role,
            amount(limit),
            name.format_rounded(account.consumed().get(name)),
            idle.unwrap_or_default(),
            owed.map(|owed| format!(", and {owed}")).unwrap_or_default()
        )
    }

    fn describe_earmarked(&self, agent: &Agent) -> (String, String) {
        let host = &agent.info.hostname;
        let Some(demand) = agent.claimed.as_ref().map(|it| self.state.demand(it.demand)) else {
            return (
                format!("{host} is kept for a revocation from before the master's restart"),
                "wait until its claimant is back, or --agent-timeout has passed".into(),
            );
        };
        let name = self.state.claimant(demand.framework, &demand.spec.key).name;
        (format!("{host} is earmarked for {name}"), format!("wait until {name}'s task has started"))
    }

    fn describe_offered(&self, agent: &Agent) -> (String, String) {
        let Self { state, now, demand, .. } = *self;
        let oldest = state
            .offers_on(agent)
            .min_by_key(|&(number, it)| (it.framework == demand.framework, number));
        let Some((number, offer)) = oldest else { return Default::default() };
        let holder = &state.framework(offer.framework).record.info.name;
        let host = &agent.info.hostname;
        let age = brief(now.since(offer.made_at));
        let remedy = match agent.penalised_until(demand.framework) {
            _ if offer.framework == demand.framework => "answer the framework's own offer".into(),
            Some(until) => format!(
                "wait {}: the framework left an offer there unused, so it cannot take others'",
                brief(until.since(now))
            ),
            None => format!(
                "wait: the hold on that offer ends in {}",
                brief(state.hold_ends(state.offer(number)).since(now))
            ),
        };
        (format!("{host} has been on offer to {holder} for {age}"), remedy)
    }
}
