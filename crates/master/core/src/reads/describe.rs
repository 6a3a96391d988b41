//! The words of `allot explain` for each obstacle: what is in the way, and what would change that.

use allot_model::display::brief;
use allot_model::{ResourceName, Rule, limits};

use super::listings::earmarked_for;
use super::obstacles::{Diagnosis, Example, Obstacle, PORT_LIMIT, TAKEN_USER};
use super::volumes::describe_volume_misfit;
use crate::fit::{self, QuotaBound};
use crate::state::Agent;
use crate::views::CauseKind;

impl Diagnosis<'_> {
    /// What stops the demand, and what would change that.
    pub(super) fn describe_obstacle(
        &self,
        obstacle: &Obstacle,
        Example { agent, shortfall }: Example,
    ) -> (String, String) {
        let Self { state, now, demand, quota } = *self;
        let host = &agent.info.hostname;
        let shape = &fit::task_needs(state, demand, agent).resources;
        let name = obstacle.resource.as_ref().unwrap_or(&ResourceName::Cpus);
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let needed = amount(shape.amounts().get(name));
        let short = amount(shortfall);
        let has = amount(shape.amounts().get(name).saturating_sub(shortfall));
        let named = shape.named();
        match obstacle.kind {
            CauseKind::Disconnected => (
                format!("{host} is not connected"),
                "start its agent, or fix its connection".into(),
            ),
            CauseKind::SetAside => (
                format!(
                    "{host} is set aside: {}",
                    agent.condition.set_aside.as_deref().unwrap_or_default()
                ),
                "repair the machine, and the agent returns by itself".into(),
            ),
            CauseKind::Maintenance => (
                format!("{host} is cordoned or being drained"),
                "activate it, or add an agent".into(),
            ),
            CauseKind::Volume => match demand.volumes.as_ref().zip(self.volume_misfit(agent)) {
                Some((it, misfit)) => {
                    let member = demand.member;
                    describe_volume_misfit(
                        state,
                        &it.owner,
                        member,
                        &it.availability,
                        agent,
                        misfit,
                    )
                }
                None => (
                    format!("a task needs {needed}, and volumes leave only {has} on {host}"),
                    "ask for less, remove a volume, or add an agent".into(),
                ),
            },
            CauseKind::NoExecutor => {
                ("the framework has no executor there".into(), "launch an executor".into())
            }
            CauseKind::Overhead if obstacle.resource.is_none() => (
                format!(
                    "it is smaller than the executor overhead of {} on {host}",
                    agent.info.overhead
                ),
                "ask for at least that, or change the overhead policy".into(),
            ),
            CauseKind::Overhead => (
                format!(
                    "executor overhead leaves too little: a task needs {needed} with its overhead, \
                     and lacks {short} on {host}, where overhead already takes {}",
                    amount(agent.overhead.get(name))
                ),
                "use fewer, larger tasks, or lower the agent's --executor-overhead".into(),
            ),
            CauseKind::Unsupported => {
                super::restrictions::unsupported(demand.spec.needs, &agent.info)
            }
            CauseKind::Unenforced => (
                format!(
                    "limits on {} are not enforced",
                    demand.spec.requires.missing_from(agent.info.enforces)
                ),
                "run an agent with cgroups, or do not require them".into(),
            ),
            CauseKind::User if obstacle.index == TAKEN_USER => {
                let user = fit::user_of(state, demand, agent);
                let whose = match fit::other_owner(state, demand.framework, agent, user) {
                    Some(owner) => format!("belongs to {owner}"),
                    None => "is promised to another principal".into(),
                };
                (
                    format!("{host} cannot contain tasks, and its user {user:?} {whose}"),
                    "give each principal its own task user, or see in the list of agents why it cannot"
                        .into(),
                )
            }
            CauseKind::User => {
                let users = &agent.info.task_users;
                let some: Vec<_> = users.iter().take(5).map(String::as_str).collect();
                let more = if users.len() > some.len() { " and others" } else { "" };
                (
                    format!(
                        "user {:?} is not permitted: {host} runs tasks as {}{more}",
                        demand.spec.user.as_deref().unwrap_or_default(),
                        some.join(", ")
                    ),
                    "choose another user, or add this one to the --task-users of an agent run by root"
                        .into(),
                )
            }
            CauseKind::Avoided => {
                let place = match demand.excluded_parts(agent).filter(|_| !demand.excludes(agent)) {
                    Some(parts) => format!("with {parts} on {host}"),
                    None => format!("on {host}"),
                };
                (
                    format!("its tasks have failed {place}, so it waits for another place"),
                    format!("wait, or repair {host} and restart its agent"),
                )
            }
            CauseKind::Constraint => {
                let constraint = &demand.spec.constraints[obstacle.index];
                let remedy = match constraint.rule() {
                    Rule::MaxPer(_) => format!(
                        "wait for one of its tasks to end, or add another {}",
                        constraint.attribute()
                    ),
                    _ => "change the constraint, or add an agent that meets it".into(),
                };
                (format!("the constraint '{constraint}' is not met"), remedy)
            }
            CauseKind::TooSmall if obstacle.index == PORT_LIMIT => (
                format!(
                    "one task may have at most {} of the ports of {host}",
                    demand.ranking_shape.get(&ResourceName::Ports) - shortfall
                ),
                "ask for fewer, or reserve ports for the role".into(),
            ),
            CauseKind::TooSmall if named.amounts().get(name) != 0 => (
                format!("it needs {named}, which the agent does not have"),
                "ask for others, or for any by count".into(),
            ),
            CauseKind::TooSmall => (
                format!("a task needs {needed}, and the largest ({host}) has only {has}"),
                "ask for less, or add a larger agent".into(),
            ),
            CauseKind::Full => (
                format!(
                    "the agent is at its limit of {} tasks, or keeps the rest for other tenants",
                    limits::TASKS_PER_AGENT
                ),
                "wait for a task to end".into(),
            ),
            CauseKind::Busy => (
                format!("busy: a task needs {needed}, and the most available is {has}, on {host}"),
                "wait for tasks to end, ask for less, or add an agent".into(),
            ),
            CauseKind::Taken => {
                let mut holders = agent
                    .allocations
                    .iter()
                    .filter(|(_, it)| !it.booked.pick_up_to(&named).is_empty());
                let holder =
                    holders.next().map_or_else(|| "a task".into(), |(id, _)| format!("task {id}"));
                (
                    format!("{named} is taken, on {host} by {holder}"),
                    "wait for that task, or ask for any by count".into(),
                )
            }
            CauseKind::Reserved => {
                let foreign =
                    agent.reserved.iter().filter(|it| !state.is_within(demand.member, it.role));
                let roles: Vec<_> =
                    foreign.map(|it| state.account(it.role).role.as_str()).take(3).collect();
                (
                    format!(
                        "resources on {host} are reserved for {}, so a task lacks {short}",
                        roles.join(", ")
                    ),
                    "run in that role, or unreserve".into(),
                )
            }
            CauseKind::Earmarked if agent.awaits_claimant => (
                format!("{host} is kept for a revocation from before the master's restart"),
                "wait until its claimant is back, or --agent-timeout has passed".into(),
            ),
            CauseKind::Earmarked => (
                format!(
                    "{host} is earmarked for {}",
                    earmarked_for(state, agent).map_or("a revocation", |it| it.as_str())
                ),
                "wait until that framework's task has started".into(),
            ),
            CauseKind::Offered => self.describe_offered(agent),
            CauseKind::Filter => {
                let filters =
                    agent.offer_filters.get(&demand.member).into_iter().flat_map(|it| &it.filters);
                let left = filters.map(|filter| filter.until.since(now)).max().unwrap_or_default();
                (
                    format!(
                        "the framework has declined this much on {host}, for another {}",
                        brief(left)
                    ),
                    "wait for the filter to end, or revive".into(),
                )
            }
            CauseKind::Limit | CauseKind::Guarantee => {
                self.describe_quota(&quota.0[obstacle.index], obstacle, &short)
            }
        }
    }

    fn describe_quota(
        &self,
        bound: &QuotaBound,
        obstacle: &Obstacle,
        short: &str,
    ) -> (String, String) {
        let Self { state, .. } = *self;
        let account = state.account(bound.account);
        let name = &bound.resource;
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let owed = self.owed_to_others(bound).map(|(role, sum)| {
            format!("{} is held back for guarantees, most of it for role {role}", amount(sum))
        });
        let Some((_, limit)) = account.settings.limit.iter().find(|&(limited, _)| limited == name)
        else {
            let owed = owed.unwrap_or_else(|| "other roles' guarantees need the rest".into());
            return (
                format!("{owed}, so a task lacks {short}"),
                "lower that guarantee, raise this role's, or add an agent".into(),
            );
        };
        let role = &account.role;
        let idle = Some(account.idle_reserved.get(name)).filter(|&idle| idle != 0);
        let idle =
            idle.map(|idle| format!(" ({} of it reserved and idle)", name.format_rounded(idle)));
        let detail = format!(
            "role {role} has a limit of {} and holds {}{}{}, so a task lacks {short}",
            amount(limit),
            name.format_rounded(account.consumed().get(name)),
            idle.unwrap_or_default(),
            owed.map(|owed| format!(", and {owed}")).unwrap_or_default()
        );
        let first = if obstacle.is_permanent {
            "waiting will not help: ask for less"
        } else {
            "wait for the role's tasks to end"
        };
        (detail, format!("{first}, or raise the limit of {role}"))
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
