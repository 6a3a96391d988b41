//! The event log: the latest things that have happened, in memory. The archive keeps them for
//! longer.

use std::collections::VecDeque;
use std::fmt::Write;

use allot_model::display::describe_update;
use allot_model::records::{TaskRecord, tenant};
use allot_model::{TaskStatus, Time};

use super::State;
use crate::io::Happening;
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
        let framework = task.framework_name.as_str();
        describe_update(&mut message, status.task.as_str(), framework, &what, &status.message);
        let event = ClusterEvent::new("task", "", message).about(task);
        self.add(now, ClusterEvent { what, reason: status.reason, ..event });
    }
}

impl State {
    pub fn log(&mut self, event: ClusterEvent) {
        if self.settings.has_archive {
            let tenant = self.tenant_of_event(&event).unwrap_or_default();
            let event = Box::new(ClusterEvent { time: self.now, ..event.clone() });
            self.gate.report(Happening::Event { tenant, event });
        }
        self.event_log.add(self.now, event);
    }

    /// Whose share of the archive the event takes.
    fn tenant_of_event(&self, event: &ClusterEvent) -> Option<String> {
        let of_framework = || {
            let framework = *self.frameworks.by_name.get(event.framework.as_ref()?)?;
            let record = &self.frameworks.rows[framework].record;
            Some(tenant(record.principal.as_ref(), record.info.roles.first()?))
        };
        event.principal.as_ref().map(ToString::to_string).or_else(of_framework)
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
