//! The latest things that have happened, for operators to follow. Never stored.

use std::collections::VecDeque;
use std::fmt::Write;

use allot_model::records::TaskRecord;
use allot_model::{Epoch, Invalid, Refusal, TaskStatus, Time};

use crate::Core;
use crate::table::{AgentKey, FrameworkKey};
use crate::views::{ClusterEvent, EventBatch, PAGE_SIZE};

const KEPT: usize = 10_000;

#[derive(Default)]
pub(crate) struct EventLog {
    events: VecDeque<ClusterEvent>,
    /// The number of the latest.
    latest: u64,
}

impl ClusterEvent {
    pub(crate) fn new(subject: &'static str, what: impl ToString, message: String) -> Self {
        let (id, time, hostname, framework, task, reason, claimant) = Default::default();
        Self {
            id,
            time,
            subject,
            what: what.to_string(),
            hostname,
            framework,
            task,
            reason,
            claimant,
            principal: None,
            message,
        }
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

    /// Most events are these, so each is written into the strings of the one that it displaces.
    pub fn add_update(&mut self, now: Time, task: &TaskRecord, status: &TaskStatus) {
        let oldest = if self.events.len() == KEPT { self.events.pop_front() } else { None };
        let (mut what, mut message) = oldest.map(|it| (it.what, it.message)).unwrap_or_default();
        what.clear();
        message.clear();
        write!(what, "{}", status.state).expect("a string takes all that is written");
        let detail = match status.message.strip_prefix("revoked") {
            Some(why) if status.state.is_ended() => ["", why],
            _ if status.message.is_empty() => ["", ""],
            _ => [": ", &status.message],
        };
        let (id, framework) = (status.task.as_str(), task.framework_name.as_str());
        message.extend(["task ", id, " of ", framework, " is ", &what, detail[0], detail[1]]);
        let event = ClusterEvent::new("task", "", message).about(task);
        self.add(now, ClusterEvent { what, reason: status.reason, ..event });
    }
}

impl Core {
    pub(crate) fn log_agent(&mut self, agent: AgentKey, what: &str, detail: &str) {
        let hostname = self.agents.rows[agent].info.hostname.clone();
        let message = format!("agent {hostname} is {}{detail}", what.replace('_', " "));
        self.event_log.add(
            self.now,
            ClusterEvent { hostname: Some(hostname), ..ClusterEvent::new("agent", what, message) },
        );
    }

    pub(crate) fn log_framework(&mut self, framework: FrameworkKey, what: &str) {
        let name = self.frameworks.rows[framework].record.info.name.clone();
        let event = ClusterEvent::new("framework", what, format!("framework {name} is {what}"));
        self.event_log.add(self.now, ClusterEvent { framework: Some(name), ..event });
    }

    pub(crate) fn log_master(&mut self, what: &str, message: String) {
        self.event_log.add(self.now, ClusterEvent::new("master", what, message));
    }

    /// The id after which only events that are still to come lie.
    pub fn latest_event(&self) -> String {
        format!("e{}-{}", self.epoch, self.event_log.latest)
    }

    /// The latest `most` events that `keep` takes, the latest first, each with its number. They
    /// have no ids.
    pub fn latest_events(
        &self,
        most: usize,
        keep: impl Fn(u64, &ClusterEvent) -> bool,
    ) -> Vec<(u64, ClusterEvent)> {
        let all = (1..=self.event_log.latest).rev().zip(self.event_log.events.iter().rev());
        let kept = all.filter(|(number, event)| keep(*number, event)).take(most);
        kept.map(|(number, event)| (number, event.clone())).collect()
    }

    /// The events after the one with this id, or with none the oldest that are kept.
    pub fn events_after(&self, after: &str) -> Result<EventBatch, Refusal> {
        let parse = || {
            let (epoch, number) = after.strip_prefix('e')?.split_once('-')?;
            Some((Epoch(epoch.parse().ok()?), number.parse::<u64>().ok()?))
        };
        let seen = parse();
        if seen.is_none() && !after.is_empty() {
            return Err(
                Invalid::value("event id", after, "use the id that an event carried").into()
            );
        }
        let EventLog { events, latest } = &self.event_log;
        let forgotten = latest - events.len() as u64;
        let kept = seen.filter(|&(epoch, number)| {
            epoch == self.epoch && (forgotten..=*latest).contains(&number)
        });
        let from = kept.map_or(forgotten, |(_, number)| number);
        let id = |number| format!("e{}-{number}", self.epoch);
        let page = events.range((from - forgotten) as usize..).take(PAGE_SIZE).zip(from + 1..);
        let events: Vec<_> =
            page.map(|(event, number)| ClusterEvent { id: id(number), ..event.clone() }).collect();
        let up_to = from + events.len() as u64;
        Ok(EventBatch {
            missed: seen.is_some() && kept.is_none(),
            events,
            caught_up: up_to == *latest,
            cursor: id(up_to),
        })
    }
}
