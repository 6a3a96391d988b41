//! The event log: the latest things that have happened, as `allot events` shows them. It is kept
//! only in memory.

use std::collections::VecDeque;
use std::fmt::Write;

use allot_model::records::TaskRecord;
use allot_model::{Outcome, TaskState, TaskStatus, Time};

use super::State;
use crate::table::{AgentKey, FrameworkKey};
use crate::views::ClusterEvent;

const KEPT: usize = 10_000;

#[derive(Default)]
pub(crate) struct EventLog {
    pub events: VecDeque<ClusterEvent>,
    /// The number of the latest.
    pub latest: u64,
}

impl ClusterEvent {
    pub(crate) fn new(subject: &'static str, what: impl ToString, message: String) -> Self {
        Self { subject, what: what.to_string(), message, ..Self::default() }
    }

    pub(crate) fn about(mut self, task: &TaskRecord) -> Self {
        self.hostname = Some(task.hostname.clone());
        self.framework = Some(task.framework_name.clone());
        self.task = Some(task.spec.id.clone());
        self
    }
}

impl EventLog {
    pub fn add(&mut self, now: Time, mut event: ClusterEvent) {
        event.time = now;
        self.latest += 1;
        if self.events.len() == KEPT {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Most events are status updates, so each reuses the strings of the event that it displaces.
    pub fn add_update(&mut self, now: Time, task: &TaskRecord, status: &TaskStatus) {
        let oldest = if self.events.len() == KEPT { self.events.pop_front() } else { None };
        let (mut what, mut message) = oldest.map(|it| (it.what, it.message)).unwrap_or_default();
        what.clear();
        message.clear();
        write!(what, "{}", status.state).expect("a string takes all that is written");
        let detail = match (status.state, status.message.as_str()) {
            (_, "") => ["", ""],
            // The message of a revoked task may repeat its state, as in "revoked for ...".
            (TaskState::Ended(Outcome::Revoked), text) if text.starts_with(&what) => {
                ["", &text[what.len()..]]
            }
            (_, text) => [": ", text],
        };
        let id = status.task.as_str();
        let framework = task.framework_name.as_str();
        message.extend(["task ", id, " of ", framework, " is ", &what, detail[0], detail[1]]);
        let event = ClusterEvent::new("task", "", message).about(task);
        self.add(now, ClusterEvent { what, reason: status.reason, ..event });
    }
}

impl State {
    pub fn log(&mut self, event: ClusterEvent) {
        self.event_log.add(self.now, event);
    }

    pub fn log_agent(&mut self, agent: AgentKey, what: &str, detail: &str) {
        let hostname = self.agents.rows[agent].info.hostname.clone();
        let message = format!("agent {hostname} is {}{detail}", what.replace('_', " "));
        let event = ClusterEvent::new("agent", what, message);
        self.log(ClusterEvent { hostname: Some(hostname), ..event });
    }

    pub fn log_framework(&mut self, framework: FrameworkKey, what: &str) {
        let name = self.frameworks.rows[framework].record.info.name.clone();
        let event = ClusterEvent::new("framework", what, format!("framework {name} is {what}"));
        self.log(ClusterEvent { framework: Some(name), ..event });
    }

    pub(super) fn log_master(&mut self, what: &str, message: String) {
        self.log(ClusterEvent::new("master", what, message));
    }
}
