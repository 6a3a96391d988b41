//! What stops the next task in a count of room. What waiting cannot remove is found in the same
//! order as for `explain`, and has the same words.

use allot_model::{OverheadPolicy, Quantities, ResourceName, Resources};

use super::describe::{closed, too_small};
use super::obstacles::shortfall;
use super::resize::rounded_down;
use super::space::{Space, When};
use crate::fit::{self, Quota};
use crate::state::{Agent, Allotment, State, disk};
use crate::table::AccountKey;
use crate::views::{Cause, CauseKind, Remedy, Step};

/// What stops the next task on one agent.
pub(super) struct Stop {
    pub kind: CauseKind,
    pub shortfall: Option<(ResourceName, u64)>,
    /// The task would not fit even if the agent were open and empty.
    pub is_lasting: bool,
}

/// One task on one agent.
pub(super) struct Trial<'a> {
    pub state: &'a State,
    pub account: AccountKey,
    pub agent: &'a Agent,
    pub asked: &'a Resources,
    /// What is asked, with its defaults and without overhead.
    pub shape: Resources,
}

impl Trial<'_> {
    pub fn need(&self) -> Resources {
        let mut need = self.shape.clone();
        need += &self.state.added_overhead(self.agent).into();
        need
    }

    fn idle_pool(&self) -> Resources {
        let Self { state, account, agent, .. } = *self;
        let quota = &Quota::default();
        Space { state, member: account, quota, agent }.pool(When::Idle).into_owned()
    }

    /// Whether the quota would allow the task here if every other task ended.
    pub fn is_within(&self, quota: &Quota) -> bool {
        let Self { state, account, agent, .. } = *self;
        let uncharged = match state.settings().overhead_policy {
            OverheadPolicy::Uncharged => state.added_overhead(agent),
            _ => Quantities::default(),
        };
        let needs = Allotment { resources: self.need(), uncharged };
        Space { state, member: account, quota, agent }.exceeded_bound(&needs, When::Idle).is_none()
    }

    pub fn lasting_stop(&self) -> Option<Stop> {
        let Self { state, account, agent, asked, ref shape } = *self;
        let stop = |kind, shortfall| Some(Stop { kind, shortfall, is_lasting: true });
        let short =
            |kind, task: &Resources, pool: &Resources| stop(kind, Some(shortfall(task, pool)?));
        if state.is_below_overhead(asked, agent) {
            return stop(CauseKind::Overhead, None);
        }
        if let Some(most) = fit::exceeded_port_limit(state, account, shape, agent) {
            let excess = shape.amounts().port_count() - most;
            return stop(CauseKind::TooSmall, Some((ResourceName::Ports, excess)));
        }
        let (need, whole) = (self.need(), &agent.info.resources);
        short(CauseKind::TooSmall, shape, whole)
            .or_else(|| short(CauseKind::Overhead, &need, whole))
            .or_else(|| short(CauseKind::Volume, &need, &whole.without(&disk(agent.volume_disk()))))
            .or_else(|| short(CauseKind::Reserved, &need, &self.idle_pool()))
    }

    /// The largest task for the empty agent, if that has some of each resource that this one has.
    fn ask_for_less(&self) -> Option<Remedy> {
        let pool = self.idle_pool();
        let usable = pool.amounts().beyond(&self.state.added_overhead(self.agent));
        let mut most = Quantities::default();
        for (name, _) in self.shape.amounts().iter().filter(|it| it.1 > usable.get(it.0)) {
            let amount = rounded_down(name, usable.get(name), &pool);
            most.set(name, Some(amount).filter(|&it| it != 0)?);
        }
        (!most.is_empty()).then(|| Remedy(vec![Step::AskForAtMost(most)]))
    }

    /// This agent is the nearest of `agents` that have the same stop.
    pub fn describe(&self, Stop { kind, shortfall, is_lasting }: Stop, agents: u64) -> Cause {
        let Self { state, agent, ref shape, .. } = *self;
        let host = &agent.info.hostname;
        let mut cause = cause(kind, agents, shortfall.clone());
        if kind.is_closed() {
            let steps = [
                agent.session.is_none().then(|| Step::Reconnect(host.clone())),
                agent.condition.set_aside.is_some().then(|| Step::Repair(host.clone())),
                agent.cordoned.then(|| Step::Activate(host.clone())),
            ];
            cause.detail = closed(state, kind, agent, agents);
            cause.remedies = vec![Remedy(steps.into_iter().flatten().collect())];
        }
        let Some((name, short)) = shortfall else { return cause };
        let asked = shape.amounts().get(&name);
        let is_named = shape.named_amount(&name) != 0;
        let lacks = format!("so a task lacks {name}:{}", name.format_rounded(short));
        match kind {
            CauseKind::Busy if is_named => {
                cause.detail =
                    "each agent has the ports or devices that it names at most once".into();
            }
            CauseKind::Overhead if !is_lasting && asked > short => {
                let most = [(name, asked - short)].into_iter().collect();
                cause.remedies.insert(0, Remedy(vec![Step::AskForAtMost(most)]));
            }
            _ if !is_lasting => {}
            CauseKind::TooSmall if is_named || name == ResourceName::Ports => {}
            _ => {
                let overhead = state.added_overhead(agent).get(&name);
                let (detail, advice) = match kind {
                    CauseKind::TooSmall => {
                        (too_small(agent, &name, asked, None), "add an agent that has enough")
                    }
                    CauseKind::Overhead => (
                        too_small(agent, &name, asked, Some(overhead)),
                        "lower --executor-overhead, or add an agent",
                    ),
                    CauseKind::Volume => (
                        format!("volumes take up the disk of {host}, {lacks}"),
                        "remove a volume, or add an agent",
                    ),
                    _ => (
                        format!("resources on {host} are reserved for other roles, {lacks}"),
                        "unreserve them, or add an agent",
                    ),
                };
                cause.detail = detail;
                cause.remedies =
                    self.ask_for_less().into_iter().chain(Remedy::advice(advice)).collect();
            }
        }
        cause
    }
}

/// The words for a cause on no agent in particular.
pub(super) fn cause(kind: CauseKind, agents: u64, shortfall: Option<(ResourceName, u64)>) -> Cause {
    let short =
        shortfall.as_ref().map(|(name, amount)| format!("{name}:{}", name.format_rounded(*amount)));
    let (detail, remedy) = match kind {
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
        CauseKind::TooSmall => ("the agent lacks the named devices", "ask for them by count"),
        CauseKind::Reserved => {
            ("the rest is reserved for another role", "unreserve it, or add an agent")
        }
        CauseKind::Limit => ("the role is at its limit", "raise the limit"),
        CauseKind::Guarantee => {
            ("the rest is held back for guarantees", "lower them, or add an agent")
        }
        _ => ("nothing more is free", "wait for tasks to end, or ask for less, or add an agent"),
    };
    let detail =
        short.map_or(detail.into(), |short| format!("{detail}: the next task lacks {short}"));
    Cause { kind, agents, shortfall, detail, remedies: Remedy::advice(remedy) }
}
