//! Explains when revocation will help a waiting demand, or why it will not.

use allot_model::{RevocationMode, Time};

use crate::revocation::{self, Blocker, NoPlan, Plan, Protection};
use crate::state::{DemandEntry, State};
use allot_model::display::{brief, counted};

pub(super) fn explain_revocation(state: &State, demand: &DemandEntry, now: Time) -> String {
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
        Err(no_plan) => explain_no_plan(state, &no_plan, at, now),
    }
}

fn explain_no_plan(state: &State, no_plan: &NoPlan, at: Time, now: Time) -> String {
    let why = match no_plan.blocker {
        Blocker::AlreadyFreeing => {
            return "nothing needs to be revoked: enough tasks are already being killed".into();
        }
        Blocker::IdleExecutorIsNext => {
            return "an idle executor will be revoked for it, after the revocation that is under \
                    way on its agent"
                .into();
        }
        Blocker::Protected(Protection::Young(_)) => {
            let wait = brief(no_plan.matures_at.unwrap_or(at).since(now));
            return format!(
                "revocation may help in {wait}, when work in its way has had its minimum runtime"
            );
        }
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
