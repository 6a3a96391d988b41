//! Carries out what operators decide about agents: cordons, drains, and that one is gone for good.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::scheduler::Event;
use allot_model::{
    AgentId, DrainWindow, ErrorCode, Invalid, Maintenance, MaintenanceKind, Reason, Refusal,
    RefusalKind, RevocationNotice, TaskId, limits,
};

use crate::io::MaintenanceAction;
use crate::reads::agent_named;
use crate::state::{State, Timer};
use crate::table::{AgentKey, FrameworkKey};

/// How often a drain with no deadline looks at its agent's executors.
const EXECUTOR_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn set_maintenance(
    state: &mut State,
    names: &[String],
    action: MaintenanceAction,
    reason: String,
) -> Result<Vec<AgentId>, Refusal> {
    Invalid::unless_within("agents", names.len(), limits::TASKS_PER_CALL)?;
    Invalid::unless_within("bytes in the reason", reason.len(), limits::MESSAGE_BYTES)?;
    let agents: BTreeSet<_> =
        names.iter().map(|name| agent_named(state, name)).collect::<Result<_, _>>()?;
    let mut connected =
        agents.iter().map(|&agent| state.agent(agent)).filter(|it| it.session.is_some());
    let kind = match action {
        MaintenanceAction::Activate => None,
        MaintenanceAction::Cordon => Some(MaintenanceKind::Cordon),
        MaintenanceAction::Drain { start_in, deadline } => {
            let start = state.now() + start_in;
            let deadline = deadline.map(|span| start + span);
            let window = DrainWindow { start, deadline, expected_end: None };
            check_drain(state, &agents, window)?;
            Some(MaintenanceKind::Drain(window))
        }
        MaintenanceAction::DrainDuring(window) => {
            check_drain(state, &agents, window)?;
            Some(MaintenanceKind::Drain(window))
        }
        MaintenanceAction::Gone { force } => match connected.next().filter(|_| !force) {
            None => Some(MaintenanceKind::Gone),
            Some(agent) => {
                let message = format!(
                    "agent {} is connected; drain it and stop it, or force this and lose its tasks",
                    agent.info.hostname
                );
                return Err(
                    Refusal::new(RefusalKind::Conflict, message).with_code(ErrorCode::NeedsForce)
                );
            }
        },
    };
    let mut ids = Vec::new();
    for agent in agents {
        let mut kind = kind;
        // Starting a drain sooner must not take away a deadline that was ordered.
        if let MaintenanceAction::Drain { deadline: None, .. } = action
            && let Some(MaintenanceKind::Drain(window)) = &mut kind
        {
            window.deadline = state.drain_of(agent).and_then(|it| it.deadline);
            window.start = window.start.min(window.deadline_or_never());
        }
        let maintenance = kind.map(|kind| Maintenance { kind, reason: reason.clone() });
        ids.push(maintain(state, agent, maintenance));
    }
    Ok(ids)
}

fn check_drain(
    state: &State,
    agents: &BTreeSet<AgentKey>,
    window: DrainWindow,
) -> Result<(), Refusal> {
    let start_in = window.start.since(state.now());
    let span = window.deadline.map(|at| at.since(window.start)).unwrap_or_default();
    if start_in.max(span) > limits::TIMEOUT {
        return Err(Invalid::new("a drain's start and its deadline must be within a year").into());
    }
    let mut rows = agents.iter().map(|&agent| state.agent(agent));
    let Some(closed) = rows.find(|it| it.cordoned && !start_in.is_zero()) else {
        return Ok(());
    };
    let message = format!(
        "agent {} is closed to new tasks, and a later drain would open it until then; drain it \
         now, or activate it first",
        closed.info.hostname
    );
    Err(Refusal::new(RefusalKind::Conflict, message))
}

/// Also works for an agent that has been forgotten. An agent that is already gone keeps its reason.
pub(super) fn mark_gone(state: &mut State, id: &AgentId, reason: String) {
    let gone = Maintenance { kind: MaintenanceKind::Gone, reason };
    if let Some(&agent) = state.agents().by_id.get(id) {
        maintain(state, agent, Some(gone));
    } else if !state.is_gone(id) {
        state.put_maintenance(id, Some(gone));
    }
    state.revoke_credential(id);
}

fn maintain(state: &mut State, agent: AgentKey, maintenance: Option<Maintenance>) -> AgentId {
    let id = state.agent(agent).info.id.clone();
    if state.agents().maintenance.get(&id) == maintenance.as_ref() {
        return id;
    }
    let kind = maintenance.as_ref().map(|it| it.kind);
    let reason = maintenance
        .as_ref()
        .filter(|it| !it.reason.is_empty())
        .map(|it| format!(": {}", it.reason));
    let what = match kind {
        None => "activated",
        Some(MaintenanceKind::Cordon) => "cordoned",
        Some(MaintenanceKind::Drain(_)) => "to_be_drained",
        Some(MaintenanceKind::Gone) => "gone",
    };
    state.log_agent(agent, what, &reason.unwrap_or_default());
    // If the drain continues, a new notice replaces the old. Calling it off would undo migrations.
    if !matches!(kind, Some(MaintenanceKind::Drain(window)) if window.start <= state.now()) {
        for (framework, notice) in state.drain_notices(agent) {
            let called_off = Event::Revocation(RevocationNotice::new(notice.id));
            state.tell_when_durable(framework, called_off);
        }
    }
    state.put_maintenance(&id, maintenance);
    if kind == Some(MaintenanceKind::Gone) {
        state.remove_for_good(agent);
        state.revoke_credential(&id);
    } else {
        // The agent's current offers do not show the new maintenance window.
        state.withdraw_from_offer(agent, "its agent's maintenance has changed");
        follow_maintenance(state, agent);
    }
    id
}

/// Does whatever the agent's maintenance requires by now, and sets a timer for the next step.
pub(super) fn follow_maintenance(state: &mut State, agent: AgentKey) {
    state.update_cordon(agent);
    match state.drain_of(agent) {
        None => state.cancel_timer(Timer::Drain(agent)),
        Some(it) if state.now() < it.start => state.set_timer(Timer::Drain(agent), it.start),
        Some(it) if state.now() < it.deadline_or_never() => {
            match it.deadline {
                Some(deadline) => state.set_timer(Timer::Drain(agent), deadline),
                None => watch_drained_executors(state, agent),
            }
            for (framework, notice) in state.drain_notices(agent) {
                state.tell_when_durable(framework, Event::Revocation(notice));
            }
        }
        Some(_) => {
            let tasks = state.agent(agent).live_tasks().cloned().collect();
            revoke_for_drain(state, agent, tasks);
        }
    }
}

pub(crate) fn on_drain_timer(state: &mut State, agent: AgentKey) {
    let waits = state.drain_of(agent).is_some_and(|it| it.deadline.is_none());
    if waits && state.agent(agent).cordoned {
        revoke_for_drain(state, agent, deadlocked_executors(state, agent));
        watch_drained_executors(state, agent);
    } else {
        follow_maintenance(state, agent);
    }
}

fn watch_drained_executors(state: &mut State, agent: AgentKey) {
    if state.agent(agent).executors.is_empty() {
        state.cancel_timer(Timer::Drain(agent));
    } else {
        state.set_timer(Timer::Drain(agent), state.now() + EXECUTOR_CHECK_INTERVAL);
    }
}

/// The idle executors on the agent whose framework has tasks waiting, and no executor elsewhere.
/// Such a framework would keep its executor for those tasks, so the drain would never end.
fn deadlocked_executors(state: &State, agent: AgentKey) -> Vec<TaskId> {
    let row = state.agent(agent);
    let busy: BTreeSet<_> =
        row.live_tasks().filter_map(|id| state.task(id).record.spec.executor()).collect();
    let is_stuck = |framework: FrameworkKey| {
        let row = state.framework(framework);
        let mut demands = row.demands.values().map(|&demand| state.demand(demand));
        let mut agents = row.tasks.iter().filter_map(|id| state.task(id).agent);
        demands.any(|demand| demand.waiting && demand.spec.in_executors)
            && !agents.any(|agent| {
                let agent = state.agent(agent);
                !agent.cordoned && agent.executors.contains_key(&framework)
            })
    };
    let stuck = row.executors.iter().filter(|&(&framework, _)| is_stuck(framework));
    stuck.flat_map(|(_, ids)| ids).filter(|id| !busy.contains(id)).cloned().collect()
}

fn revoke_for_drain(state: &mut State, agent: AgentKey, tasks: Vec<TaskId>) {
    let message = format!("agent {} is being drained", state.agent(agent).info.hostname);
    for id in tasks {
        state.revoke_task(&id, Reason::Drained, None, &message);
    }
}

/// Goes on with the stored maintenance after a restart of the master.
pub(crate) fn resume_maintenance(state: &mut State) {
    let agents = state.agents().maintenance.keys().filter_map(|id| state.agents().by_id.get(id));
    for agent in agents.copied().collect::<Vec<_>>() {
        follow_maintenance(state, agent);
    }
}
