//! Works out what would start a demand on one agent. A remedy overcomes every obstacle there, and
//! not only the first. `resize` finds the steps that make the task fit.

use allot_model::{Constraint, Rule};

use super::obstacles::{Diagnosis, Obstacle};
use super::resize::Request;
use super::space::When;
use crate::fit::{self, Misfit};
use crate::state::Agent;
use crate::views::{CauseKind, NewAgent, Remedy, Step};

impl<'a> Diagnosis<'a> {
    /// Never empty. What the task's owner can do comes first.
    pub(super) fn remedies(&self, obstacle: &Obstacle, agent: &'a Agent) -> Vec<Remedy> {
        let request = Request::new(self, agent);
        let mut remedies = Vec::new();
        for first in self.ways_to_be_admitted(obstacle, agent, &request) {
            for then in ways_to_fit(obstacle, &request) {
                remedies.push(self.combine(&first, then, agent));
            }
        }
        remedies.retain(|it| self.owner_may_take(&it.0));
        remedies.extend(self.add_agent(&request, remedies.is_empty()));
        if remedies.is_empty() {
            let host = &agent.info.hostname;
            return Remedy::advice(format!(
                "change the task or {host}, so that one suits the other"
            ));
        }
        remedies
    }

    /// Each is the steps after which only resources would matter on the agent.
    fn ways_to_be_admitted(
        &self,
        obstacle: &Obstacle,
        agent: &Agent,
        request: &Request,
    ) -> Vec<Vec<Step>> {
        let Self { state, demand, .. } = *self;
        let spec = &demand.spec;
        let host = || agent.info.hostname.clone();
        let violated = fit::violated_constraints(demand, agent);
        let mut steps: Vec<_> =
            violated.map(|index| Step::DropConstraint(spec.constraints[index].clone())).collect();
        for misfit in fit::lasting_misfits(state, demand, agent) {
            steps.push(match misfit {
                Misfit::Unenforced => {
                    Step::DropRequirement(spec.requires.missing_from(agent.info.enforces))
                }
                Misfit::Unsupported if agent.info.features.is_empty() => Step::Upgrade(host()),
                Misfit::User => {
                    Step::PermitUser { host: host(), user: spec.user.clone().unwrap_or_default() }
                }
                Misfit::BelowOverhead => Step::AskForAtLeast(request.raised.clone()),
                // The request counts this among its limits.
                Misfit::Ports(_) => continue,
                _ => return Vec::new(),
            });
        }
        steps.extend(agent.session.is_none().then(|| Step::Reconnect(host())));
        steps.extend(agent.condition.set_aside.is_some().then(|| Step::Repair(host())));
        steps.extend(agent.cordoned.then(|| Step::Activate(host())));

        let other_user = self.other_user(agent).filter(|_| obstacle.kind == CauseKind::User);
        let as_other_user = other_user.map(|user| {
            let replace = |step: &Step| match step {
                Step::PermitUser { .. } => Step::RunAs(user.clone()),
                other => other.clone(),
            };
            steps.iter().map(replace).collect::<Vec<_>>()
        });
        as_other_user.into_iter().chain([steps]).collect()
    }

    /// A user that both the agent and the owner's token permit.
    fn other_user(&self, agent: &'a Agent) -> Option<&'a String> {
        agent.info.task_users.iter().find(|&user| {
            user != "root"
                && self.owner_may_take(&[Step::RunAs(user.clone())])
                && fit::other_owner(self.state, self.demand.framework, agent, user).is_none()
        })
    }

    /// One token must allow both the role and the user that the steps lead to.
    fn owner_may_take(&self, steps: &[Step]) -> bool {
        let Self { state, demand, .. } = *self;
        let present = (&state.account(demand.member).role, demand.spec.user.as_ref());
        let (role, user) = steps.iter().fold(present, |(role, user), step| match step {
            Step::RunAs(user) => (role, Some(user)),
            Step::RunInRole(role) => (role, user),
            _ => (role, user),
        });
        (role, user) == present || state.owner_may_use(demand.framework, role, user)
    }

    /// Joins the steps, and adds the waits that have nothing to do with resources.
    fn combine(&self, first: &[Step], then: Vec<Step>, agent: &Agent) -> Remedy {
        let Self { state, demand, .. } = *self;
        let mut steps = [first, &then].concat();
        let mut violated = demand.constraints.violated(&agent.location, 1);
        if violated.any(|index| demand.spec.constraints[index].counts_tasks()) {
            steps.push(Step::WaitForOwnTask);
        }
        let is_full = fit::task_slots_left(state, demand.tenant, agent) == 0;
        if (is_full || steps.is_empty()) && !steps.contains(&Step::WaitForTasks) {
            steps.push(Step::WaitForTasks);
        }
        Remedy(steps)
    }

    /// A new agent is proposed along with other changes only if there is no other remedy.
    fn add_agent(&self, request: &Request, is_last_resort: bool) -> Option<Remedy> {
        let demand = self.demand;
        let spec = &demand.spec;
        let is_pinned = demand.volumes.as_ref().is_some_and(|it| it.availability.pinned.is_some());
        if is_pinned || spec.in_executors {
            return None;
        }
        let rules = spec.constraints.iter().filter(|it| *it.rule() != Rule::Spread).cloned();
        let (meets, unmet): (Vec<_>, Vec<_>) =
            rules.partition(|it| can_new_agent_meet(it, &spec.constraints));
        let (resources, raised_limits) = request.on_new_agent()?;
        let mut steps: Vec<_> = unmet.into_iter().map(Step::DropConstraint).collect();
        steps.extend(raised_limits);
        if !steps.is_empty() && !is_last_resort {
            return None;
        }
        steps.push(Step::AddAgent(Box::new(NewAgent {
            resources,
            meets,
            permits: spec.user.clone(),
            supports: spec.needs,
            enforces: spec.requires,
        })));
        Some(Remedy(steps))
    }
}

/// Each is the steps that make the task fit on the request's agent.
fn ways_to_fit(obstacle: &Obstacle, request: &Request) -> Vec<Vec<Step>> {
    if request.fits(When::Now) {
        return vec![Vec::new()];
    }
    let mut ways = if request.fits(When::Idle) {
        let is_quota = obstacle.kind >= CauseKind::Limit;
        vec![
            Some(vec![Step::WaitForTasks]),
            request.ask_for_less(When::Now),
            is_quota.then(|| request.make_space(When::Now)).flatten(),
        ]
    } else {
        vec![
            request.ask_for_less(When::Idle),
            request.change_role(),
            request.make_space(When::Idle),
        ]
    };
    // Where something else comes first, one way is enough to complete the remedy.
    ways.retain(Option::is_some);
    if obstacle.kind < CauseKind::TooSmall || obstacle.kind == CauseKind::Full {
        ways.truncate(1);
    }
    ways.into_iter().flatten().collect()
}

/// It cannot if the constraint names hosts, or only values that the others rule out or have filled.
fn can_new_agent_meet(constraint: &Constraint, all: &[Constraint]) -> bool {
    let is_possible = |value: &String| {
        let mut others = all.iter().filter(|it| it.attribute() == constraint.attribute());
        constraint.attribute() != "hostname"
            && others.all(|it| it.allows(Some(value.as_str()), u64::MAX))
    };
    match constraint.rule() {
        Rule::Equals(value) => is_possible(value),
        Rule::OneOf(values) => values.iter().any(is_possible),
        _ => true,
    }
}
