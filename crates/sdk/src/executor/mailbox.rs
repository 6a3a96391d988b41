//! An executor's state, shared by the program's threads and the background thread.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allot_model::{Invalid, TaskId, limits};
use allot_proto::v1::TaskState;
use allot_proto::v1::executor_call::{Call, Update};
use allot_proto::v1::executor_event::{Event, Launch};
use tokio::sync::{Notify, watch};

use super::task::TaskInfo;
use super::{UNREAD_MESSAGES, check_message};
use crate::Error;

#[derive(Default)]
pub(super) struct Mailbox {
    /// Never held across an await, or while the program's code runs.
    state: Mutex<State>,
    pub wake_link: Notify,
    wake_program: Notify,
}

/// An event that waits for the program.
pub(super) enum PendingEvent {
    Task(Box<TaskInfo>),
    Kill(TaskId),
    Message(Vec<u8>),
}

/// A task whose end the agent has not acknowledged yet.
struct TrackedTask {
    /// The state and message to report. `None` until the task is delivered to the program.
    latest: Option<(TaskState, String)>,
    killed: watch::Sender<bool>,
}

impl TrackedTask {
    fn has_ended(&self) -> bool {
        self.latest.as_ref().is_some_and(|(state, _)| *state != TaskState::Running)
    }
}

#[derive(Default)]
pub(super) struct State {
    pub has_subscribed: bool,
    pub is_finishing: bool,
    pub stopped: Option<Error>,
    tasks: BTreeMap<TaskId, TrackedTask>,
    pending_events: VecDeque<PendingEvent>,
    unread_messages: usize,
    /// The tasks whose latest state has not been sent on the present connection.
    unreported: BTreeSet<TaskId>,
    unsent_messages: VecDeque<Vec<u8>>,
}

impl Mailbox {
    /// Poisoning is ignored, so that a panic on the background thread reaches the program as an
    /// error.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes both sides.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.wake_link.notify_one();
        self.wake_program.notify_one();
        result
    }

    /// Waits until `take` gives a value. Only one caller may wait at a time.
    pub async fn wait<T>(&self, mut take: impl FnMut(&mut State) -> Option<T>) -> Result<T, Error> {
        loop {
            let taken = {
                let mut state = self.lock();
                state.stopped.clone().map_or_else(|| Ok(take(&mut state)), Err)?
            };
            if let Some(value) = taken {
                self.wake_link.notify_one();
                return Ok(value);
            }
            self.wake_program.notified().await;
        }
    }

    pub fn send_message(&self, data: Vec<u8>) -> Result<(), Error> {
        self.change(|state| {
            state.stopped.clone().map_or(Ok(()), Err)?;
            check_message(&data, state.unsent_messages.len())?;
            state.unsent_messages.push_back(data);
            Ok(())
        })
    }
}

impl State {
    /// Begins a new stream, and returns the tasks to name in its subscription.
    pub fn resubscribe(&mut self) -> Vec<String> {
        self.unreported = self.tasks.keys().cloned().collect();
        self.tasks.keys().map(TaskId::to_string).collect()
    }

    /// Messages go first, so that what a task sent arrives before its end.
    pub fn next_call(&mut self) -> Option<Call> {
        if let Some(data) = self.unsent_messages.pop_front() {
            return Some(Call::Message(data));
        }
        std::iter::from_fn(|| self.unreported.pop_first()).find_map(|id| {
            let (state, message) = self.tasks.get(&id)?.latest.clone()?;
            Some(Call::Update(Update { task_id: id.to_string(), state: state.into(), message }))
        })
    }

    pub fn has_calls(&self) -> bool {
        !(self.unsent_messages.is_empty() && self.unreported.is_empty())
    }

    /// Whether the program is finishing, all calls are sent, and all ends are acknowledged.
    pub fn is_finished(&self) -> bool {
        self.is_finishing && !self.has_calls() && !self.tasks.values().any(TrackedTask::has_ended)
    }

    pub fn receive(&mut self, event: Event) -> Result<(), Invalid> {
        match event {
            Event::Subscribed(_) => self.has_subscribed = true,
            Event::Launch(Launch { task_id, name, resources, data, labels }) => {
                let id: TaskId = task_id.parse()?;
                let resources = resources.unwrap_or_default().try_into()?;
                let (kill, killed) = watch::channel(false);
                self.tasks.insert(id.clone(), TrackedTask { latest: None, killed: kill });
                let info = TaskInfo { id, name, resources, data, labels, killed };
                self.pending_events.push_back(PendingEvent::Task(Box::new(info)));
            }
            Event::Kill(kill) => {
                let id = kill.task_id.parse()?;
                match self.tasks.get(&id) {
                    Some(tracked) if tracked.latest.is_none() => {
                        self.end(&id, TaskState::Killed, "killed before it started".into());
                    }
                    Some(tracked) if !tracked.killed.send_replace(true) => {
                        self.pending_events.push_back(PendingEvent::Kill(id));
                    }
                    _ => {}
                }
            }
            Event::Acknowledged(end) => drop(self.tasks.remove(end.task_id.as_str())),
            Event::Message(_) if self.unread_messages >= UNREAD_MESSAGES => {}
            Event::Message(data) => {
                self.unread_messages += 1;
                self.pending_events.push_back(PendingEvent::Message(data));
            }
        }
        Ok(())
    }

    pub fn next_event(&mut self) -> Option<PendingEvent> {
        while let Some(event) = self.pending_events.pop_front() {
            let id = match &event {
                PendingEvent::Task(info) => &info.id,
                PendingEvent::Kill(id) => id,
                PendingEvent::Message(_) => {
                    self.unread_messages -= 1;
                    return Some(event);
                }
            };
            let Some(tracked) = self.tasks.get_mut(id).filter(|tracked| !tracked.has_ended())
            else {
                continue;
            };
            tracked.latest = Some((TaskState::Running, String::new()));
            self.unreported.insert(id.clone());
            return Some(event);
        }
        None
    }

    /// Ends a task, unless it has already ended.
    pub fn end(&mut self, id: &TaskId, how: TaskState, mut message: String) {
        if let Some(tracked) = self.tasks.get_mut(id).filter(|tracked| !tracked.has_ended()) {
            message.truncate(message.floor_char_boundary(limits::MESSAGE_BYTES));
            tracked.latest = Some((how, message));
            self.unreported.insert(id.clone());
        }
    }
}
