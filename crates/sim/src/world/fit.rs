//! Finds tasks that would not fit even on an empty cluster, so that a run does not wait for them.

use allot_model::agent::AgentInfo;
use allot_model::{OverheadPolicy, Quantities, Resources};

use super::agents::SimAgent;
use crate::scenario::{Behaviour, Framework, Scenario};

pub fn allows(framework: &Framework, attribute: impl Fn(&str) -> Option<String>) -> bool {
    let mut constraints = framework.constraints.iter();
    constraints.all(|it| it.allows(attribute(it.attribute()).as_deref(), 0))
}

/// Ordered from the most basic obstacle to none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Constraint,
    TooBig,
    Overhead,
    BelowOverhead,
    Reserved,
    Limit,
    Fits,
}

/// Why a task of this shape can never run, if it cannot.
pub fn never_fits(
    scenario: &Scenario,
    agents: &[SimAgent],
    framework: &Framework,
    shape: &Resources,
) -> Option<String> {
    let mut best = Fit::Constraint;
    // The agents of a group differ only in their names.
    let by_name = framework.constraints.iter().any(|it| it.attribute() == "hostname");
    let mut at = 0;
    while let Some(sim_agent) = agents.get(at).filter(|_| best != Fit::Fits) {
        best = best.max(fit(scenario, &sim_agent.info, framework, shape));
        at += if by_name { 1 } else { sim_agent.group.count as usize };
    }
    let why = match best {
        Fit::Constraint => "no agent meets its constraints",
        Fit::TooBig => "no agent that it may use is big enough",
        Fit::Overhead => "with executor overhead, no agent is big enough",
        Fit::BelowOverhead => "it asks for less than the executor overhead",
        Fit::Reserved => "the room for it is reserved for other roles",
        Fit::Limit => "it is above its role's limit",
        Fit::Fits => return None,
    };
    Some(why.into())
}

fn fit(scenario: &Scenario, agent: &AgentInfo, framework: &Framework, shape: &Resources) -> Fit {
    let policy = scenario.settings.overhead_policy;
    let (mut own, mut process) = (shape.clone(), shape);
    if let Behaviour::Spark { executor, .. } = &framework.behaviour {
        own += &executor.amounts().clone().into();
        process = executor;
    }
    let mut needs = own.clone();
    needs += &policy.added(&agent.overhead).into();
    let others = agent.reservations.iter().filter(|(role, _)| !framework.role.is_within(role));
    let usable = others.fold(agent.resources.clone(), |rest, (_, it)| rest.without(it));
    let charged: &Quantities =
        if policy == OverheadPolicy::Charged { needs.amounts() } else { own.amounts() };
    let mut limits = scenario.roles.iter().filter(|(role, _)| framework.role.is_within(role));
    if !allows(framework, |name| agent.attribute(name).map(String::from)) {
        Fit::Constraint
    } else if !own.fits_within(&agent.resources) {
        Fit::TooBig
    } else if !needs.fits_within(&agent.resources) {
        Fit::Overhead
    } else if policy == OverheadPolicy::Minimum && !agent.overhead.fits_within(process.amounts()) {
        Fit::BelowOverhead
    } else if !needs.fits_within(&usable) {
        Fit::Reserved
    } else if limits.any(|(_, it)| it.limit.iter().any(|it| it.exceeded_by(charged).is_some())) {
        Fit::Limit
    } else {
        Fit::Fits
    }
}
