//! One short line for each input and message of the core.

use allot_core::{Input, Message, SessionId};
use allot_model::TaskStatus;
use allot_model::agent::{Order, Report};
use allot_model::scheduler::{Call, Event, Finding};

use crate::env::Env;

fn status(it: &TaskStatus) -> String {
    let reason = it.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    format!("{} #{} {}{reason}", it.task, it.sequence, it.state)
}

fn list<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(", ")
}

fn peer(env: &Env, session: SessionId) -> String {
    format!("{:?}/{}", env.network.connections[session.0 as usize].peer, session.0)
}

pub fn input(env: &Env, input: &Input) {
    if matches!(input, Input::Tick | Input::Agent(_, Report::Heartbeat)) {
        return;
    }
    env.trace(|| {
        let (session, text) = match input {
            Input::Agent(session, report) => (session, describe_report(report)),
            Input::Scheduler(session, call) => (session, describe_call(call)),
            Input::Closed(session) => (session, "closed".into()),
            other => return format!("{other:?}"),
        };
        format!("{} > {text}", peer(env, *session))
    });
}

pub fn message(env: &Env, message: &Message) {
    match message {
        Message::Agent(_, Order::Heartbeat) => {}
        Message::Agent(session, _)
        | Message::Scheduler(session, _)
        | Message::Close(session, _) => {
            env.trace(|| format!("  {} < {}", peer(env, *session), describe(message)))
        }
        Message::Reply(..) => env.trace(|| format!("  {message:?}")),
    }
}

fn describe_report(report: &Report) -> String {
    match report {
        Report::Update(it) => status(it),
        Report::Register(it) => {
            let tasks = list(&it.tasks, |it| format!("{} ended={}", it.id, it.ended));
            format!("register {} with [{tasks}]", it.instance)
        }
        other => format!("{other:?}"),
    }
}

fn describe_call(call: &Call) -> String {
    match call {
        Call::Accept(it) => {
            format!("accept {} with {}", it.offer, list(&it.launches, |it| it.task.id.to_string()))
        }
        Call::Declare(it) => format!("declare {} {}", it.count, it.key),
        other => format!("{other:?}"),
    }
}

pub fn describe(message: &Message) -> String {
    match message {
        Message::Agent(_, Order::Launch(it)) => format!("launch {}", it.task.id),
        Message::Agent(_, order) => format!("{order:?}"),
        Message::Scheduler(_, Event::Offer(it)) => {
            format!("offer {} on {} of {} for {:?}", it.id, it.agent, it.resources, it.slots)
        }
        Message::Scheduler(_, Event::Update(it)) => status(it),
        Message::Scheduler(_, Event::Reconciled { answers, last }) => {
            let answers = list(answers, |answer| match &answer.finding {
                Finding::Known(it) => status(it),
                other => format!("{} {other:?}", answer.task),
            });
            format!("answers [{answers}] last={last}")
        }
        Message::Scheduler(_, event) => format!("{event:?}"),
        Message::Close(_, refusal) => format!("close {refusal:?}"),
        Message::Reply(..) => format!("{message:?}"),
    }
}
