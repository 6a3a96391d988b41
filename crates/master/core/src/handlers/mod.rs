//! Checks and carries out what frameworks, agents and operators send.
//!
//! A handler validates its input, and then changes the state through the state's methods. It makes
//! no offers: the allocator runs at the next tick. An invalid call closes its session.

mod access;
mod adoption;
mod commands;
mod defaults;
mod demand;
mod extension;
mod launch;
mod maintenance;
mod registration;
mod reservations;
mod roles;
mod shut_out;
mod subscription;
mod tasks;
mod volumes;

use allot_model::agent::{Order, Report};
use allot_model::scheduler::{Call, Event};
use allot_model::{Refusal, RefusalKind};

pub(crate) use self::access::{check_entry, check_sandbox_owner};
use self::commands::on_command;
use self::demand::{declare, members_in, revive};
pub(crate) use self::extension::on_extension_call;
use self::launch::accept_offer;
pub(crate) use self::maintenance::{on_drain_timer, resume_maintenance};
use self::registration::{end_missing_tasks, register};
use self::subscription::{confirm_durable_subscriptions, subscribe};
use self::tasks::{kill_for_framework, message_from_executor, message_to_executor, reconcile};
use crate::io::{Command, Message, RequestId, SessionId};
use crate::revocation;
use crate::state::{Peer, State};
use crate::table::{AgentKey, FrameworkKey};

pub(crate) fn on_call(state: &mut State, session: SessionId, call: Call) {
    let handled = match (state.peer(session), call) {
        (None, Call::Subscribe(call)) => subscribe(state, session, call),
        (Some(Peer::Framework(framework)), call) => on_subscribed_call(state, framework, call),
        (Some(Peer::Leaving), _) => Ok(()),
        _ => Err(Refusal::new(RefusalKind::Invalid, "the first call must be Subscribe")),
    };
    if let Err(refusal) = handled {
        state.close_session(session, refusal);
    }
}

fn on_subscribed_call(
    state: &mut State,
    framework: FrameworkKey,
    call: Call,
) -> Result<(), Refusal> {
    match call {
        Call::Subscribe(_) => {
            return Err(Refusal::new(RefusalKind::Invalid, "this stream has already subscribed"));
        }
        Call::Declare(demand) => {
            let key = demand.key.clone();
            if let Err(invalid) = declare(state, framework, demand) {
                state.tell(framework, Event::DemandRefused { key, message: invalid.to_string() });
            }
        }
        Call::Revive { roles, minimum } => revive(state, framework, roles, minimum)?,
        Call::Suppress { roles } => {
            for member in members_in(state, framework, roles)? {
                state.suppress(framework, member);
            }
        }
        Call::Accept(accept) => _ = accept_offer(state, framework, accept),
        Call::Decline { offer, refuse } => state.decline(framework, offer, None, refuse),
        Call::Kill(task) => kill_for_framework(state, framework, task),
        Call::Acknowledge { task, sequence } => state.acknowledge(framework, &task, sequence),
        Call::Reconcile(tasks) => reconcile(state, framework, &tasks),
        Call::Message(message) => message_to_executor(state, framework, message),
        Call::Note { key, value } => state.set_notes(framework, [(key, value)].into())?,
        Call::Swap { number, swaps } => state.swap_notes(framework, number, swaps)?,
        Call::Substitute { revocation: id, tasks } => {
            revocation::substitute(state, framework, id, tasks)
        }
        Call::Teardown => state.tear_down_on_request(framework),
    }
    Ok(())
}

pub(crate) fn on_report(state: &mut State, session: SessionId, report: Report) {
    let handled = match (state.peer(session), report) {
        (None, Report::Register(call)) => register(state, session, *call),
        (Some(Peer::Agent(agent)), report) => on_registered_report(state, session, agent, report),
        (Some(Peer::Leaving), _) => Ok(()),
        _ => Err(Refusal::new(RefusalKind::Invalid, REGISTER_ONCE)),
    };
    if let Err(refusal) = handled {
        state.close_session(session, refusal);
    }
}

const REGISTER_ONCE: &str = "an agent must register first, and only once";

fn on_registered_report(
    state: &mut State,
    session: SessionId,
    agent: AgentKey,
    report: Report,
) -> Result<(), Refusal> {
    end_missing_tasks(state, agent);
    match report {
        Report::Register(_) => return Err(Refusal::new(RefusalKind::Invalid, REGISTER_ONCE)),
        Report::Update(status) => state.record_update(agent, status)?,
        Report::Condition(condition) => state.set_condition(agent, condition),
        Report::TaskUsers(users) => state.set_task_users(agent, users),
        Report::Images(report) => state.set_images(agent, report),
        Report::Message(message) => message_from_executor(state, agent, message),
        Report::Volume(report) => state.record_volume_report(agent, report),
        Report::Heartbeat => {
            state.heard_from(agent);
            state.send(Message::Agent(session, Order::Heartbeat));
        }
    }
    Ok(())
}

pub(crate) fn on_request(state: &mut State, request: RequestId, command: Command) {
    match on_command(state, command) {
        Ok(done) => state.send_when_durable(Message::Reply(request, Ok(done))),
        Err(refusal) => state.send(Message::Reply(request, Err(refusal))),
    }
}

pub(crate) fn on_committed(state: &mut State, changes: u64) {
    state.commit(changes);
    confirm_durable_subscriptions(state);
}
