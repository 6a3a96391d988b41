//! The course of one revocation: the notice, any substitution of victims, and the kill.

use std::collections::BTreeSet;

use allot_model::records::{RevocationRecord, Victim};
use allot_model::scheduler::Event;
use allot_model::{Reason, RevocationId, RevocationMode, RevocationNotice, TaskId, Time};

use super::lost_work::loses_too_much;
use super::victims::{Plan, VictimSearch};
use crate::state::{Revocation, State, Timer, owner_name};
use crate::table::{AgentKey, DemandId, FrameworkKey};
use crate::views::ClusterEvent;

/// Claims the plan's agent for the demand, and gives notice to the victims' frameworks.
pub(super) fn begin(state: &mut State, demand: DemandId, plan: Plan) {
    state.add_revocation(demand, plan.agent);
    log_victims(state, demand, &plan.victims, "noticed", "will lose");
    set_victims(state, plan.agent, &plan.victims, false);
}

/// Stores the victims, and tells each framework whose own list has changed.
fn set_victims(state: &mut State, agent: AgentKey, victims: &[Victim], signalled: bool) {
    let old = state.store_victims(agent, victims.to_vec(), signalled);
    let is_in = |list: &[Victim], victim: &Victim| list.iter().any(|it| it.task == victim.task);
    let changed = old.iter().chain(victims).filter(|it| is_in(&old, it) != is_in(victims, it));
    for framework in state.owners(&changed.cloned().collect::<Vec<_>>()) {
        send_notice(state, agent, framework, None);
    }
}

fn send_notice(
    state: &mut State,
    agent: AgentKey,
    framework: FrameworkKey,
    refusal: Option<String>,
) {
    let Revocation { record, durable_at, .. } = &state.revocations().by_agent[&agent];
    let own =
        record.victims.iter().filter(|it| state.framework(framework).tasks.contains(&it.task));
    let mut notice = RevocationNotice::new(record.id.clone());
    notice.tasks = own.clone().map(|victim| victim.task.clone()).collect();
    notice.reason = own.map(|victim| victim.reason).next();
    notice.message = notice
        .reason
        .zip(state.claimant_of(record))
        .map(|(reason, claimant)| claimant.for_what(reason))
        .unwrap_or_default();
    if notice.reason == Some(Reason::FairShare) {
        let others = state.agent(agent).live_tasks().filter(|id| {
            state.task(id).framework == Some(framework)
                && loses_too_much(state, state.at_risk_since(id), record.signal_at)
                && !notice.tasks.contains(id)
        });
        notice.protected = others.cloned().collect();
    }
    notice.signal_in = record.signal_at.since(state.now());
    notice.refusal = refusal;
    state.tell_after(*durable_at, framework, Event::Revocation(notice));
}

/// Sends its current notices again to a framework that has reconnected.
pub(crate) fn repeat_notices(state: &mut State, framework: FrameworkKey) {
    let tasks = state.framework(framework).tasks.iter().filter_map(|id| state.task(id).agent);
    for agent in tasks.collect::<BTreeSet<_>>() {
        let pending = state
            .revocations()
            .by_agent
            .get(&agent)
            .map(|it| &it.record)
            .filter(|it| !it.signalled);
        if pending.is_some_and(|record| state.owners(&record.victims).contains(&framework)) {
            send_notice(state, agent, framework, None);
        }
        if let Some(notice) = state.drain_notices(agent).remove(&framework) {
            state.tell(framework, Event::Revocation(notice));
        }
    }
}

/// Lets a framework choose other tasks of its own as the victims.
pub(crate) fn substitute(
    state: &mut State,
    framework: FrameworkKey,
    id: RevocationId,
    tasks: Vec<TaskId>,
) {
    let found = state.revocations().by_agent.iter().find(|(_, it)| it.record.id == id);
    let Some((&agent, revocation)) =
        found.filter(|(_, it)| state.owners(&it.record.victims).contains(&framework))
    else {
        let agent = id.as_str().strip_prefix("drain-").and_then(|it| state.agents().by_id.get(it));
        let drain = agent.and_then(|&agent| state.drain_notices(agent).remove(&framework));
        let mut notice = drain.unwrap_or_else(|| RevocationNotice::new(id));
        let why = if notice.tasks.is_empty() {
            "that revocation is over"
        } else {
            "a drain takes every task"
        };
        notice.refusal = Some(why.into());
        return state.tell(framework, Event::Revocation(notice));
    };
    let row = state.agent(agent);
    let own = &state.framework(framework).tasks;
    let (replaced, mut victims): (Vec<_>, Vec<_>) =
        revocation.record.victims.iter().cloned().partition(|it| own.contains(&it.task));
    let stranger =
        tasks.iter().find(|id| !own.contains(*id) || !row.allocations.contains_key(*id)).cloned();
    let offered = BTreeSet::from_iter(tasks).into_iter();
    victims.extend(offered.map(|task| Victim {
        task,
        reason: replaced[0].reason,
        volunteered: true,
    }));
    let result = match (stranger, revocation.demand.filter(|_| !revocation.record.signalled)) {
        (_, None) => {
            Err("the victims are already being killed, or the master has just restarted"
                .to_string())
        }
        (Some(id), _) => {
            Err(format!("{id} is not a live task of this framework on {}", row.info.hostname))
        }
        (None, Some(demand)) => {
            VictimSearch::new(state, state.demand(demand), Some(agent), state.now())
                .confirm(row, &victims)
                .ok_or_else(|| "those tasks would not free enough".to_string())
        }
    };
    match result {
        Ok(victims) if victims != revocation.record.victims => {
            set_victims(state, agent, &victims, false)
        }
        unchanged => send_notice(state, agent, framework, unchanged.err()),
    }
}

/// Kills the victims, if the revocation on the agent is still justified.
pub(crate) fn end_notice(state: &mut State, agent: AgentKey) {
    let Some(Revocation { record, demand, .. }) = state.revocations().by_agent.get(&agent) else {
        return;
    };
    let row = state.agent(agent);
    let Some((demand, claim)) =
        demand.map(|it| state.demand(it)).zip(row.claimed.as_ref().map(|it| it.claim))
    else {
        return state.abandon_revocation(agent, "its claimant or its agent did not come back");
    };
    if record.signalled || state.now() < record.signal_at {
        // The timer was for an earlier revocation, which this one has replaced in the same tick.
        return;
    }
    // Much can change during a notice.
    let confirmed =
        VictimSearch::new(state, demand, Some(agent), state.now()).confirm(row, &record.victims);
    let Some(victims) = confirmed.filter(|_| state.revocations().mode == RevocationMode::On) else {
        return state.abandon_revocation(agent, "it is no longer justified");
    };
    let framework = state.framework(demand.framework).record.info.name.clone();
    let claimant = state.claimant(demand.framework, &demand.spec.key);
    state.set_start_by(claim, exit_deadline(state, row.live_tasks()));
    set_victims(state, agent, &victims, true);
    let most_grace = state.settings().max_revoke_grace;
    // An executor's tasks are signalled before the executor.
    for Victim { task, reason, .. } in victims.iter().rev() {
        if state.task(task).grace() > most_grace {
            state.set_kill_grace(task, most_grace);
        }
        let why = format!("revoked {}", claimant.for_what(*reason));
        state.revoke_task(task, *reason, Some(&framework), &why);
    }
}

/// Until when a revocation waits for these tasks to exit.
fn exit_deadline<'a>(state: &State, tasks: impl Iterator<Item = &'a TaskId>) -> Time {
    let longest = tasks.filter_map(|id| Some(state.tasks().get(id)?.record.spec.grace)).max();
    let settings = state.settings();
    state.now()
        + (longest.unwrap_or_default().min(settings.max_revoke_grace) + settings.agent_timeout)
}

/// After a restart of the master, resumes each stored revocation whose agent and demand are back.
pub(crate) fn resume_stored(state: &mut State) {
    for agent in state.revocations().unclaimed.clone() {
        let record = &state.revocations().by_agent[&agent].record;
        let framework =
            state.frameworks().by_id.get(&record.claimant).map(|&it| state.framework(it));
        let Some(framework) = framework.filter(|it| !it.record.removed) else {
            state.abandon_revocation(agent, "its claimant has left");
            continue;
        };
        let demand = framework.demands.get(&record.demand).filter(|&&it| state.demand(it).waiting);
        let Some(&demand) = demand.filter(|_| state.agent(agent).session.is_some()) else {
            continue;
        };
        let RevocationRecord { signalled, signal_at, .. } = *record;
        let deadline = exit_deadline(state, record.victims.iter().map(|it| &it.task));
        let Some(claim) = state.resume_revocation(agent, demand) else { continue };
        if signalled {
            state.cancel_timer(Timer::Revocation(agent));
            state.set_start_by(claim, deadline);
        } else {
            state.set_timer(Timer::Revocation(agent), signal_at);
        }
    }
}

pub(super) fn log_victims(
    state: &mut State,
    demand: DemandId,
    victims: &[Victim],
    what: &str,
    verb: &str,
) {
    let demand = state.demand(demand);
    let framework = state.framework(demand.framework).record.info.name.clone();
    let claimant = state.claimant(demand.framework, &demand.spec.key);
    for Victim { task: id, reason, .. } in victims {
        let task = &state.task(id).record;
        let why = claimant.for_what(*reason);
        let message = format!(
            "{} {verb} {id} ({}) on {} {why}",
            owner_name(task),
            task.resources,
            task.hostname
        );
        let event = ClusterEvent::new("revocation", what, message).about(task);
        state.log(ClusterEvent {
            reason: Some(*reason),
            claimant: Some(framework.clone()),
            ..event
        });
    }
}
