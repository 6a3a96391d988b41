//! A framework's calls about its tasks: kills, reconciliation, and messages to and from executors.

use std::time::Duration;

use allot_model::agent::Order;
use allot_model::scheduler::{Answer, Event, ExecutorMessage, Finding, TaskRef};
use allot_model::{Reason, TaskKind, limits};

use crate::io::Message;
use crate::reads::fate_of_unknown_task;
use crate::state::State;
use crate::table::{AgentKey, FrameworkKey};

pub(super) fn kill_for_framework(state: &mut State, framework: FrameworkKey, target: TaskRef) {
    if state.framework(framework).tasks.contains(&target.task) {
        return state.kill(&target.task, Reason::KilledByFramework);
    }
    if state.tasks().get(&target.task).is_none() {
        state.remember_early_kill(framework, target.task.clone());
    }
    // This is not marked as the last part, which would end a reconciliation in progress early.
    send_findings(state, framework, &[target], false);
}

/// `grace` replaces the task's own. It can only shorten a kill that is under way.
pub(super) fn kill_within(
    state: &mut State,
    framework: FrameworkKey,
    target: TaskRef,
    grace: Duration,
) {
    if state.tasks().get(&target.task).is_some_and(|it| it.framework == Some(framework)) {
        state.set_kill_grace(&target.task, grace);
    }
    kill_for_framework(state, framework, target);
}

pub(super) fn reconcile(state: &mut State, framework: FrameworkKey, asked: &[TaskRef]) {
    if asked.is_empty() {
        let tracked = state.framework(framework).tasks.iter();
        let all: Vec<_> = tracked.map(|id| TaskRef { task: id.clone(), agent: None }).collect();
        send_findings(state, framework, &all, true);
    } else {
        send_findings(state, framework, asked, true);
    }
}

fn send_findings(state: &mut State, framework: FrameworkKey, asked: &[TaskRef], mark_last: bool) {
    let known = asked.iter().filter_map(|target| state.tasks().get(&target.task));
    let depends_on = known.map(|task| task.durable_at).max().unwrap_or(0);
    let mut rest: Vec<_> = (asked.iter())
        .map(|target| Answer {
            task: target.task.clone(),
            finding: finding_for(state, framework, target),
        })
        .collect();
    while rest.len() > limits::TASKS_PER_CALL {
        let answers = rest.split_off(rest.len() - limits::TASKS_PER_CALL);
        state.tell_after(depends_on, framework, Event::Reconciled { answers, last: false });
    }
    let event = Event::Reconciled { answers: rest, last: mark_last };
    state.tell_after(depends_on, framework, event);
}

fn finding_for(state: &State, framework: FrameworkKey, target: &TaskRef) -> Finding {
    let owner = &state.framework(framework).record.id;
    if let Some(task) = state.tasks().get(&target.task).filter(|t| t.record.framework == *owner) {
        // Report the update that is awaiting acknowledgement. A later one would arrive out of
        // order.
        let current = task.progress.unacknowledged.front().unwrap_or(&task.progress.latest);
        let mut current = current.clone();
        // The data is sent with the update itself. A thousand findings with data would be too
        // large.
        current.data = None;
        return Finding::Known(current);
    }
    fate_of_unknown_task(state, target.agent.as_ref())
}

pub(super) fn message_to_executor(
    state: &mut State,
    framework: FrameworkKey,
    message: ExecutorMessage,
) {
    let task = state.tasks().get(&message.executor);
    let own = task
        .filter(|it| it.framework == Some(framework) && it.record.spec.kind == TaskKind::Executor);
    if let Some(task) = own
        && let Some(session) = task.agent.and_then(|agent| state.agent(agent).session)
    {
        // It must not overtake the executor's launch.
        state.send_unless_backed_up(
            task.durable_at,
            Message::Agent(session, Order::Message(message)),
        );
    }
}

pub(super) fn message_from_executor(state: &mut State, agent: AgentKey, message: ExecutorMessage) {
    let task = state.tasks().get(&message.executor);
    let own =
        task.filter(|it| it.agent == Some(agent) && it.record.spec.kind == TaskKind::Executor);
    if let Some(framework) =
        own.and_then(|task| task.framework).filter(|&it| state.framework(it).is_subscribed)
    {
        state.tell(framework, Event::Message(message));
    }
}
