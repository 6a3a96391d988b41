//! How many more tasks of one shape would fit, and what stops the next.

use std::collections::BTreeMap;

use allot_model::{
    OverheadPolicy, Quantities, Refusal, ResourceName, Resources, RoleName, Time, limits,
};

use crate::Core;
use crate::agents::Agent;
use crate::table::AccountKey;
use crate::views::{Cause, CauseKind, RoomCount};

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

impl Core {
    /// What is on offer counts as room. Without a role, reservations and idle guarantees do not.
    pub fn count_room(
        &self,
        _now: Time,
        shape: Resources,
        role: Option<RoleName>,
    ) -> Result<RoomCount, Refusal> {
        shape.check_request()?;
        let known = std::iter::successors(role, RoleName::parent)
            .find_map(|it| self.accounts.roles.get(&it));
        let account = known.copied().unwrap_or(self.accounts.root);
        let defaults = self.defaults_for(account, &shape);
        let with = |defaults: Quantities| {
            let mut whole = shape.clone();
            whole += &defaults.into();
            whole
        };
        let (mut tasks, mut without_overhead) = (0, 0);
        let mut stops = BTreeMap::<_, (u64, u64)>::new();
        for (_, agent) in self.agents.rows.iter() {
            let count =
                self.count_room_on(agent, account, &with(self.defaults_on(&defaults, agent)));
            tasks += count.tasks;
            without_overhead += count.without_overhead;
            let (agents, nearest) = stops.entry(count.stop).or_insert((0, u64::MAX));
            (*agents, *nearest) = (*agents + 1, count.shortfall.min(*nearest));
        }
        let describe = |((kind, resource), (agents, short)): ((_, Option<ResourceName>), _)| {
            cause(kind, agents, resource.map(|name| (name, short)))
        };
        let mut causes: Vec<_> = stops.into_iter().rev().map(describe).collect();
        let shape = with(defaults.least(&self.totals.total));
        if let Some((allowed, quota)) = self.count_allowed(account, shape.amounts()) {
            without_overhead = without_overhead.min(allowed);
            if allowed <= tasks {
                causes.retain(|_| allowed == tasks);
                causes.insert(0, quota);
                tasks = allowed;
            }
        }
        Ok(RoomCount { tasks, tasks_without_overhead: without_overhead.max(tasks), causes })
    }

    fn count_room_on(&self, agent: &Agent, account: AccountKey, shape: &Resources) -> Count {
        let none = |kind| Count { tasks: 0, without_overhead: 0, stop: (kind, None), shortfall: 0 };
        if !agent.is_open() {
            return none(if agent.cordoned {
                CauseKind::Maintenance
            } else if agent.session.is_some() {
                CauseKind::SetAside
            } else {
                CauseKind::Disconnected
            });
        }
        if let Some(most) = self.exceeded_port_limit(account, shape, agent) {
            let shortfall = shape.amounts().get(&ResourceName::Ports) - most;
            let stop = (CauseKind::TooSmall, Some(ResourceName::Ports));
            return Count { tasks: 0, without_overhead: 0, stop, shortfall };
        }
        let mut pool = self.room(account, agent, Some(&|_| true)).pool.into_owned();
        let mut need = shape.clone();
        need += &self.added_overhead(agent).into();
        let (fitting, resource, shortfall) = times(&need, &pool);
        pool += &self.settings.overhead_policy.added(&agent.overhead).into();
        let most = (limits::TASKS_PER_AGENT as u64).saturating_sub(agent.holdings.len() as u64);
        let without_overhead = times(shape, &pool).0.min(most);
        let kind = match () {
            () if self.is_below_overhead(shape, agent) => {
                return Count { without_overhead, ..none(CauseKind::Overhead) };
            }
            () if fitting > most => {
                return Count { tasks: most, without_overhead, ..none(CauseKind::Full) };
            }
            () if without_overhead > fitting => CauseKind::Overhead,
            () if !shape.fits_within(&agent.info.resources) => CauseKind::TooSmall,
            () if !need.fits_within(&self.capacity_for(account, agent)) => CauseKind::Reserved,
            () => CauseKind::Busy,
        };
        Count { tasks: fitting, without_overhead, stop: (kind, Some(resource)), shortfall }
    }

    /// The tightest quota. Where overhead is charged, each task is taken to have the largest.
    fn count_allowed(&self, account: AccountKey, shape: &Quantities) -> Option<(u64, Cause)> {
        let counts = self.allowance(account).0.into_iter().filter_map(|bound| {
            let (name, holder) = (&bound.resource, &self.accounts[bound.account]);
            let is_limit = holder.parent.is_some();
            let is_charged = !is_limit || self.settings.overhead_policy == OverheadPolicy::Charged;
            let overheads =
                self.agents.rows.iter().map(|(_, agent)| self.added_overhead(agent).get(name));
            let each = shape.get(name) + if is_charged { overheads.max().unwrap_or(0) } else { 0 };
            let reserved = if account == self.accounts.root {
                0
            } else {
                self.accounts[account].idle_reserved.get(name)
            };
            let room = bound
                .room
                .saturating_add(holder.offered().get(name))
                .min(bound.most)
                .saturating_add(reserved);
            let kind = if is_limit { CauseKind::Limit } else { CauseKind::Guarantee };
            Some((
                room.checked_div(each)?,
                cause(kind, 0, Some((name.clone(), each - room % each))),
            ))
        });
        counts.min_by_key(|(count, _)| *count)
    }
}

fn cause(kind: CauseKind, agents: u64, shortfall: Option<(ResourceName, u64)>) -> Cause {
    let short =
        shortfall.as_ref().map(|(name, amount)| format!("{name}:{}", name.format_rounded(*amount)));
    let (detail, remedy) = match kind {
        CauseKind::Disconnected => {
            ("the agent is not connected", "start it, or mend its connection")
        }
        CauseKind::SetAside => ("the agent has set itself aside", "see why in the list of agents"),
        CauseKind::Maintenance => ("the agent is cordoned or being drained", "activate it"),
        CauseKind::Full => ("the agent has as many tasks as it may", "add an agent"),
        CauseKind::Overhead if short.is_none() => {
            ("the task is smaller than the executor overhead", "ask for more")
        }
        CauseKind::Overhead => (
            "executor overhead takes the room",
            "use fewer, larger tasks, or lower --executor-overhead",
        ),
        CauseKind::TooSmall => ("the agent is too small", "ask for less, or add a larger agent"),
        CauseKind::Reserved => {
            ("the room is reserved for another role", "run in that role, or unreserve")
        }
        CauseKind::Limit => ("the role is at its limit", "raise the limit"),
        CauseKind::Guarantee => {
            ("the rest is held back for guarantees", "lower them, or add an agent")
        }
        _ => ("nothing more is free", "ask for less, or add an agent"),
    };
    let detail =
        short.map_or(detail.into(), |short| format!("{detail}: the next task is {short} short"));
    Cause { kind, agents, shortfall, detail, remedy: remedy.into() }
}
