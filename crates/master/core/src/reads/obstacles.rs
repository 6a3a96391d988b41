//! Names what stops a demand on one agent, and puts it into words.

use std::time::Duration;

use allot_model::{ResourceName, Resources, RoleName, Rule, Time, limits};

use crate::Core;
use crate::agents::Agent;
use crate::allocator::Misfit;
use crate::demands::DemandEntry;
use crate::roles::{Bound, Quota};
use crate::views::CauseKind;

/// The index that tells a user who is another principal's from one who is not permitted.
const TAKEN_USER: usize = 1;

/// The index that tells the limit on one task's ports from an agent that is too small.
const PORT_LIMIT: usize = 1;

/// Agents with equal obstacles are counted together.
#[derive(PartialEq, Eq)]
pub(super) struct Obstacle {
    /// Whether no task's end would clear it.
    pub is_permanent: bool,
    pub kind: CauseKind,
    pub resource: Option<ResourceName>,
    /// Of the constraint or the bound.
    index: usize,
}

impl Ord for Obstacle {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let key = |it: &Self| {
            // An agent that the demand itself rules out is the furthest from a start.
            let is_wanted = !(it.is_permanent && it.kind == CauseKind::Constraint);
            (is_wanted, !it.is_permanent || it.kind >= CauseKind::Limit, it.kind, it.index)
        };
        key(self).cmp(&key(other)).then_with(|| other.resource.cmp(&self.resource))
    }
}

impl PartialOrd for Obstacle {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// One agent that has the obstacle.
#[derive(Clone, Copy)]
pub(super) struct Example<'a> {
    pub agent: &'a Agent,
    pub shortfall: u64,
}

pub(crate) fn brief(span: Duration) -> String {
    match span.as_millis() {
        millis @ ..1000 => format!("{millis}ms"),
        1000..120_000 => format!("{}s", span.as_secs()),
        _ => format!("{}min", span.as_secs() / 60),
    }
}

/// The first resource of which `pool` lacks some.
fn shortfall(shape: &Resources, pool: &Resources) -> Option<(ResourceName, u64)> {
    let lacking = (!shape.fits_within(pool)).then(|| shape.lacking(&pool.pick_up_to(shape)))?;
    lacking.amounts().iter().next().map(|(name, amount)| (name.clone(), amount))
}

impl Core {
    /// `None` if the demand fits there.
    pub(super) fn obstacle<'a>(
        &self,
        demand: &DemandEntry,
        agent: &'a Agent,
        quota: &Quota,
    ) -> Option<(Obstacle, Example<'a>)> {
        let plain =
            |kind, is_permanent, index| (Obstacle { is_permanent, kind, resource: None, index }, 0);
        let first_violated = demand.constraints.first_violated(&agent.location, 1);
        if let Some(index) =
            first_violated.filter(|&it| !demand.spec.constraints[it].counts_tasks())
        {
            let (obstacle, shortfall) = plain(CauseKind::Constraint, true, index);
            return Some((obstacle, Example { agent, shortfall }));
        }
        let (obstacle, shortfall) = match self.fit(demand, agent, quota) {
            _ if agent.session.is_none() => plain(CauseKind::Disconnected, true, 0),
            _ if agent.cordoned => plain(CauseKind::Maintenance, true, 0),
            _ if agent.awaits_claimant => plain(CauseKind::Earmarked, false, 0),
            _ if !agent.is_open() => plain(CauseKind::SetAside, true, 0),
            Ok(_) => return None,
            Err(Misfit::NoExecutor) => plain(CauseKind::NoExecutor, true, 0),
            Err(Misfit::BelowOverhead) => plain(CauseKind::Overhead, true, 0),
            Err(Misfit::Unenforced) => plain(CauseKind::Unenforced, true, 0),
            Err(Misfit::User) => plain(CauseKind::User, true, 0),
            Err(Misfit::UserTaken) => {
                let owner = self.other_owner(demand.framework, agent, self.user_of(demand, agent));
                plain(CauseKind::User, owner.is_some(), TAKEN_USER)
            }
            Err(Misfit::Avoided) if demand.spec.shape.fits_within(&agent.free) => {
                plain(CauseKind::Avoided, false, 0)
            }
            Err(Misfit::Constraint(index)) => plain(CauseKind::Constraint, false, index),
            Err(Misfit::Ports(most)) => (
                plain(CauseKind::TooSmall, true, PORT_LIMIT).0,
                demand.profile.get(&ResourceName::Ports) - most,
            ),
            Err(Misfit::Full) => plain(CauseKind::Full, false, 0),
            Err(Misfit::Filtered) => plain(CauseKind::Filter, false, 0),
            Err(Misfit::Quota(index)) => self.quota_obstacle(demand, quota, index),
            Err(Misfit::TooLittle | Misfit::Avoided) => {
                let (kind, is_permanent, short) = self.why_too_little(demand, agent);
                let (resource, amount) = short.unzip();
                (Obstacle { is_permanent, kind, resource, index: 0 }, amount.unwrap_or(0))
            }
        };
        Some((obstacle, Example { agent, shortfall }))
    }

    pub(super) fn quota_obstacle(
        &self,
        demand: &DemandEntry,
        quota: &Quota,
        index: usize,
    ) -> (Obstacle, u64) {
        let bound = &quota.0[index];
        let kind = if bound.account == self.accounts.root {
            CauseKind::Guarantee
        } else {
            CauseKind::Limit
        };
        let shape = if demand.open { demand.spec.shape.amounts() } else { &demand.profile };
        let shortfall = shape.get(&bound.resource).saturating_sub(bound.headroom);
        let is_permanent = shape.get(&bound.resource) > bound.most;
        (Obstacle { is_permanent, kind, resource: Some(bound.resource.clone()), index }, shortfall)
    }

    /// Takes away one thing at a time from the whole agent, to see which makes it too little.
    fn why_too_little(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
    ) -> (CauseKind, bool, Option<(ResourceName, u64)>) {
        let shape = &self.needs(demand, agent).resources;
        let mut bare = demand.spec.shape.clone();
        bare += &self.defaults_on(&demand.defaults, agent).into();
        let has_overhead = !self.added_overhead(agent).is_empty()
            && !demand.spec.in_executors
            && !self.overcommits(demand.framework);
        if let short @ Some(_) = shortfall(shape, &agent.info.resources) {
            let is_overhead = has_overhead && bare.fits_within(&agent.info.resources);
            return (
                if is_overhead { CauseKind::Overhead } else { CauseKind::TooSmall },
                true,
                short,
            );
        }
        if let short @ Some(_) = shortfall(shape, &self.capacity_for(demand.member, agent)) {
            return (CauseKind::Reserved, true, short);
        }
        let mut unused = agent.free.clone();
        self.offers_on(agent).for_each(|(_, offer)| unused += &offer.resources);
        agent.earmark.iter().for_each(|earmark| unused += &earmark.gathered.resources);
        if let short @ Some(_) = shortfall(&shape.named(), &unused) {
            return (CauseKind::Taken, false, short);
        }
        if let short @ Some(_) = shortfall(shape, &unused) {
            let policy = self.settings.overhead_policy;
            unused += &policy.added(&agent.overhead).into();
            let is_overhead = !demand.open && bare.fits_within(&unused);
            return (if is_overhead { CauseKind::Overhead } else { CauseKind::Busy }, false, short);
        }
        let mut pool = self.usable(demand.member, agent, Some(&|_| true)).pool.into_owned();
        if shape.fits_within(&pool) {
            return (CauseKind::Offered, false, None);
        }
        agent.earmark.iter().for_each(|earmark| pool += &earmark.gathered.resources);
        match shortfall(shape, &pool) {
            None if agent.earmark.as_ref().is_some_and(|it| it.member == demand.member) => {
                (CauseKind::Busy, false, shortfall(shape, &agent.free))
            }
            None => (CauseKind::Earmarked, false, None),
            short => (CauseKind::Reserved, false, short),
        }
    }

    /// What stops the demand, and what would change that.
    pub(super) fn describe(
        &self,
        now: Time,
        demand: &DemandEntry,
        quota: &Quota,
        obstacle: &Obstacle,
        Example { agent, shortfall }: Example,
    ) -> (String, String) {
        let (host, shape) = (&agent.info.hostname, &self.needs(demand, agent).resources);
        let name = obstacle.resource.as_ref().unwrap_or(&ResourceName::Cpus);
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let (needed, short) = (amount(shape.amounts().get(name)), amount(shortfall));
        let named = shape.named();
        match obstacle.kind {
            CauseKind::Disconnected => (
                format!("{host} is not connected"),
                "start its agent, or mend its connection".into(),
            ),
            CauseKind::SetAside => (
                format!(
                    "{host} is set aside: {}",
                    agent.condition.set_aside.as_deref().unwrap_or_default()
                ),
                "mend the machine, and it returns by itself".into(),
            ),
            CauseKind::Maintenance => (
                format!("{host} is cordoned or being drained"),
                "activate it, or add an agent".into(),
            ),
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
                    "executor overhead takes the room: it needs {needed} with its own, overhead on {host} already holds {}, and it is {short} short",
                    amount(agent.overhead.get(name))
                ),
                "use fewer, larger tasks, or lower the agent's --executor-overhead".into(),
            ),
            CauseKind::Unenforced => (
                format!(
                    "limits on {} are not enforced",
                    demand.spec.requires.missing_from(agent.info.enforces)
                ),
                "run an agent with cgroups, or do not require them".into(),
            ),
            CauseKind::User if obstacle.index == TAKEN_USER => {
                let user = self.user_of(demand, agent);
                let whose = match self.other_owner(demand.framework, agent, user) {
                    Some(owner) => format!("belongs to {owner}"),
                    None => "is promised to another principal".into(),
                };
                (
                    format!("{host} cannot contain tasks, and its user {user:?} {whose}"),
                    "give each principal its own task user, or see in the list of agents why it cannot".into(),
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
                    "choose another user, or add this one to the --task-users of an agent run by root".into(),
                )
            }
            CauseKind::Avoided => {
                let place = match demand.excluded_parts(agent).filter(|_| !demand.excludes(agent)) {
                    Some(parts) => format!("with {parts} on {host}"),
                    None => format!("on {host}"),
                };
                (
                    format!("the room is avoided: its tasks have failed {place}"),
                    format!("wait for other room, or mend {host} and restart its agent"),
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
                    demand.profile.get(&ResourceName::Ports) - shortfall
                ),
                "ask for fewer, or reserve ports for the role".into(),
            ),
            CauseKind::TooSmall if named.amounts().get(name) != 0 => (
                format!("it needs {named}, which the agent does not have"),
                "ask for others, or for any by count".into(),
            ),
            CauseKind::TooSmall => (
                format!(
                    "it needs {needed}, and the largest ({host}) is {short} short even when empty"
                ),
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
                format!(
                    "tasks use too much: it needs {needed}, and the nearest ({host}) is {short} short"
                ),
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
                let foreign = agent
                    .reserved
                    .iter()
                    .filter(|it| !self.accounts.is_within(demand.member, it.role));
                let roles: Vec<_> =
                    foreign.map(|it| self.accounts[it.role].role.as_str()).take(3).collect();
                (
                    format!(
                        "the room is reserved: on {host} for {}, which leaves it {short} short",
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
                    "the room is earmarked: on {host} for {}",
                    self.earmarked_for(agent).map_or("a revocation", |it| it.as_str())
                ),
                "wait until the task for which it gathers has started".into(),
            ),
            CauseKind::Offered => self.describe_offered(now, demand, agent),
            CauseKind::Filter => {
                let filters =
                    agent.offer_filters.get(&demand.member).into_iter().flat_map(|it| &it.filters);
                let left = filters.map(|filter| filter.until.since(now)).max().unwrap_or_default();
                (
                    format!(
                        "the framework has declined that much: on {host} for another {}",
                        brief(left)
                    ),
                    "wait for the filter to end, or revive".into(),
                )
            }
            CauseKind::Limit | CauseKind::Guarantee => {
                self.describe_quota(demand, &quota.0[obstacle.index], obstacle, &short)
            }
        }
    }

    /// The other role beneath `account` for which most of a resource is held back, and the sum.
    pub(super) fn owed_to_others(
        &self,
        demand: &DemandEntry,
        bound: &Bound,
    ) -> Option<(&RoleName, u64)> {
        let name = &bound.resource;
        let own: Vec<_> =
            self.accounts.chain(demand.member).take_while(|&it| it != bound.account).collect();
        let siblings = own
            .iter()
            .filter_map(|&it| self.accounts[it].parent)
            .flat_map(|it| &self.accounts[it].children);
        let others = siblings
            .filter(|it| !own.contains(it))
            .map(|&it| &self.accounts[it])
            .filter(|it| it.unmet.get(name) != 0);
        let most = others.clone().max_by_key(|it| it.unmet.get(name))?;
        Some((&most.role, others.map(|it| it.unmet.get(name)).sum()))
    }

    fn describe_quota(
        &self,
        demand: &DemandEntry,
        bound: &Bound,
        obstacle: &Obstacle,
        short: &str,
    ) -> (String, String) {
        let (account, name) = (&self.accounts[bound.account], &bound.resource);
        let amount = |amount| format!("{name}:{}", name.format_rounded(amount));
        let owed = self.owed_to_others(demand, bound).map(|(role, sum)| {
            format!("{} is held back for guarantees, most of it for role {role}", amount(sum))
        });
        let Some((_, limit)) = account.settings.limit.iter().find(|&(limited, _)| limited == name)
        else {
            let owed = owed.unwrap_or_else(|| "other roles' guarantees need the rest".into());
            return (
                format!("{owed}, which leaves it {short} short"),
                "lower that guarantee, raise this role's, or add an agent".into(),
            );
        };
        let role = &account.role;
        let idle = Some(account.idle_reserved.get(name)).filter(|&idle| idle != 0);
        let idle =
            idle.map(|idle| format!(" ({} of it reserved and idle)", name.format_rounded(idle)));
        let detail = format!(
            "role {role} has a limit of {} and holds {}{}{}, which leaves it {short} short",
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

    fn describe_offered(&self, now: Time, demand: &DemandEntry, agent: &Agent) -> (String, String) {
        let oldest = self
            .offers_on(agent)
            .min_by_key(|&(number, it)| (it.framework == demand.framework, number));
        let Some((number, offer)) = oldest else { return Default::default() };
        let holder = &self.frameworks.rows[offer.framework].record.info.name;
        let (host, age) = (&agent.info.hostname, brief(now.since(offer.made_at)));
        let remedy = match agent.penalised_until(demand.framework) {
            _ if offer.framework == demand.framework => "answer the framework's own offer".into(),
            Some(until) => format!(
                "it left an offer there unused, so it takes from no other for another {}",
                brief(until.since(now))
            ),
            None => format!(
                "wait: the hold on that offer ends in {}",
                brief(self.hold_ends(&self.offers.rows[&number]).since(now))
            ),
        };
        (format!("the room is on offer: on {host} to {holder}, for {age} so far"), remedy)
    }
}
