//! Explains when revocation will help a waiting demand, or why it will not.

use allot_model::display::{brief, counted};
use allot_model::{RevocationMode, Time};

use crate::revocation::{self, Blocker, NoPlan, Plan, Protection};
use crate::state::{DemandEntry, State};
use crate::views::{CauseKind, Explanation};

const AT_LIMIT: &str = "revocation cannot help: a limit on its role holds it back";

pub(super) fn explain_revocation(
    state: &State,
    demand: &DemandEntry,
    why: &Explanation,
    now: Time,
) -> String {
    let cause = why.causes.first().map(|it| it.kind);
    let is_at_limit = cause == Some(CauseKind::Limit);
    if why.suitable_agents == 0 {
        let words = match cause {
            Some(CauseKind::Limit) => AT_LIMIT,
            Some(CauseKind::Guarantee) => "revocation cannot help: guarantees leave too little",
            Some(kind) if kind.is_closed() => "nothing is revoked on an agent that takes no tasks",
            _ => "revocation cannot help: it fits no agent",
        };
        return words.into();
    }
    let claims = demand.claims.iter().filter_map(|&id| state.claims().get(id));
    let mut agents = claims.flat_map(|claim| &claim.parts);
    if let Some((&agent, it)) = agents.find_map(|it| state.revocations().by_agent.get_key_value(it))
    {
        let victims = format!(
            "{} on {}",
            counted(it.record.victims.len(), "task"),
            state.agent(agent).info.hostname
        );
        if it.record.signalled {
            return format!("killing {victims} for it; it starts when they have exited");
        }
        return format!(
            "{victims} will be revoked for it in {}",
            brief(it.record.signal_at.since(now))
        );
    }
    let mode = state.revocations().mode;
    if demand.open {
        return "nothing is revoked for open offers; declare demand".into();
    } else if !demand.waiting {
        return String::new();
    } else if mode == RevocationMode::Off {
        return "revocation is off".into();
    } else if let Some((until, _)) = state.framework(demand.framework).suspension
        && now < until
    {
        let wait = brief(until.since(now));
        return format!(
            "the framework did not use an offer for which tasks were revoked, so nothing is \
             revoked for it for {wait}, or until it launches a task"
        );
    }
    let at = revocation::eligible_at(state, demand).max(now);
    match revocation::plan(state, demand, at) {
        Ok(Plan { agent, victims, .. }) => {
            let host = &state.agent(agent).info.hostname;
            let verb =
                if mode == RevocationMode::On { "will" } else { "would, but for the dry run," };
            let wait = brief((at + state.settings().notice()).since(now));
            format!(
                "as things stand, {} on {host} {verb} be revoked for it in {wait} ({})",
                counted(victims.len(), "task"),
                victims[0].reason
            )
        }
        Err(no_plan) => match look_ahead(state, demand, no_plan, at) {
            Err(no_plan) if is_at_limit && !will_help_later(state, demand, &no_plan) => {
                AT_LIMIT.into()
            }
            Err(no_plan) => explain_no_plan(state, &no_plan, now),
            Ok(matures_at) => young_work(matures_at, now),
        },
    }
}

/// The search notes every task that is too young, even one whose end would be of no use. So this
/// searches again as if those were older. It returns when there will be a plan, or why not even
/// then.
fn look_ahead(
    state: &State,
    demand: &DemandEntry,
    no_plan: NoPlan,
    at: Time,
) -> Result<Time, NoPlan> {
    let is_young = matches!(no_plan.blocker, Blocker::Protected(Protection::Young(_)));
    let Some(first) = no_plan.matures_at.filter(|_| is_young) else { return Err(no_plan) };
    let min_runtime = state.settings().min_runtime;
    let Plan { victims, .. } = revocation::plan(state, demand, at + min_runtime)?;
    if revocation::plan(state, demand, first).is_ok() {
        return Ok(first);
    }
    let launches = victims.iter().map(|it| state.task(&it.task).record.launched_at);
    Ok(launches.map(|it| it + min_runtime).fold(first, Time::max))
}

fn will_help_later(state: &State, demand: &DemandEntry, no_plan: &NoPlan) -> bool {
    matches!(no_plan.blocker, Blocker::AlreadyFreeing | Blocker::IdleExecutorIsNext)
        || no_plan.overrides_at.is_some_and(|at| revocation::plan(state, demand, at).is_ok())
}

fn young_work(matures_at: Time, now: Time) -> String {
    let wait = brief(matures_at.since(now));
    format!("revocation may help in {wait}, when work in its way has had its minimum runtime")
}

fn explain_no_plan(state: &State, no_plan: &NoPlan, now: Time) -> String {
    let why = match no_plan.blocker {
        Blocker::AlreadyFreeing => {
            return "nothing needs to be revoked: enough tasks are already being killed".into();
        }
        Blocker::IdleExecutorIsNext => {
            return "an idle executor will be revoked for it, after the revocation that is under \
                    way on its agent"
                .into();
        }
        Blocker::Protected(Protection::Young(at)) => return young_work(at, now),
        Blocker::Protected(Protection::LongRunning(_)) => {
            let limit = humantime::format_duration(state.settings().max_lost_work);
            let why = format!("the work in its way has run longer than --max-lost-work ({limit})");
            return match no_plan.overrides_at.map(|at| brief(at.since(now))) {
                Some(wait) => {
                    format!("{why}; since none of these tasks runs, revocation may help in {wait}")
                }
                None => format!("revocation cannot help: {why}"),
            };
        }
        Blocker::NoUse => "no agent has enough revocable work to make room for it",
        Blocker::Protected(Protection::NoGrounds) => {
            "its guarantee, fair share and priority do not entitle it to the resources of one task"
        }
        Blocker::Protected(Protection::Guaranteed) => {
            "the work in its way is within its role's guarantee"
        }
        Blocker::Protected(Protection::NotRevocable) => {
            "the work in its way is in a role that is not revocable"
        }
    };
    format!("revocation cannot help: {why}")
}
