//! The operator API's SUBSCRIBE: sends the state, and then the changes from the core's event log.
//!
//! The core keeps nothing for a subscriber. One that falls behind the event log loses its stream,
//! and gets the whole state when it subscribes again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use allot_core::Core;
use allot_core::views::{
    AgentState, ClusterEvent, EventBatch, FrameworkState, FrameworkView, TaskView, WatchCursor,
};
use allot_master::extension::Leader;
use allot_model::{AgentId, FrameworkName, Refusal, RefusalKind, TaskId};
use axum::response::Response;
use tokio::sync::Semaphore;
use tracing::debug;

use super::describe;
use super::snapshot::{Allocation, Framework, Reader, Scope, Snapshot, busy};
use crate::http::Failure;
use crate::records::{EventStream, HEARTBEAT_INTERVAL};
use crate::wire::operator::{self as api, Event};
use crate::wire::{FrameworkInfo, Id, TaskState};

pub const STREAMS: usize = 32;
/// How often the event log is polled once a subscriber has caught up.
const INTERVAL: Duration = Duration::from_millis(100);

/// What one subscriber has been told.
#[derive(Default)]
struct Subscriber {
    cursor: String,
    agents_cursor: WatchCursor,
    agents: HashSet<AgentId>,
    frameworks: HashMap<FrameworkName, FrameworkInfo>,
    /// For each live task, its latest update, and whether it had started by then.
    tasks: HashMap<TaskId, (u64, bool)>,
    /// The tasks that have ended, for as long as the event log may have more events about them.
    ended: HashSet<TaskId>,
}

/// The current state of whatever an event is about.
enum Subject {
    Task(TaskId, Option<Box<TaskView>>),
    Framework(FrameworkName, Option<Box<FrameworkView>>),
    Agent,
    Other,
}

pub async fn open(
    reader: &Reader,
    leader: &Leader,
    streams: &Arc<Semaphore>,
) -> Result<Response, Failure> {
    let permit = streams.clone().try_acquire_owned();
    let permit = permit.map_err(|_| busy(format!("{STREAMS} operators are subscribed already")))?;
    // Take the cursor before the snapshot, so that no event falls between the two.
    let cursor = leader.read(|core, _| Ok(core.latest_event())).await?;
    let (mut records, response) = EventStream::open();
    let begin = move |snapshot: &Snapshot| {
        let heartbeat_interval_seconds = HEARTBEAT_INTERVAL.as_secs_f64();
        let subscribed =
            api::Subscribed { get_state: snapshot.state(), heartbeat_interval_seconds };
        records.send(&Event::Subscribed { subscribed });
        (records, Subscriber::of(snapshot, cursor))
    };
    let (mut records, mut told) = reader.with(Scope::AllTasks, begin).await?;
    let leader = leader.clone();
    tokio::spawn(async move {
        let why = loop {
            let pause = match told.follow(&leader, &mut records).await {
                Ok(true) => INTERVAL,
                Ok(false) => Duration::ZERO,
                Err(refusal) => break refusal.message,
            };
            if let Ok(why) = tokio::time::timeout(pause, records.keep_alive()).await {
                break why.into();
            }
        };
        debug!("an operator's subscription has ended: {why}");
        drop(permit);
    });
    Ok(response)
}

fn subject(core: &Core, event: &ClusterEvent) -> Subject {
    match (event.subject, &event.task, &event.framework) {
        ("task", Some(id), _) => {
            let view = core.find_task(id.as_str()).ok().filter(|it| it.record.spec.id == *id);
            Subject::Task(id.clone(), view.map(Box::new))
        }
        ("framework", _, Some(name)) => {
            Subject::Framework(name.clone(), core.framework_with_name(name.as_str()).map(Box::new))
        }
        ("agent", ..) => Subject::Agent,
        _ => Subject::Other,
    }
}

impl Subscriber {
    fn of(snapshot: &Snapshot, cursor: String) -> Self {
        let listed = snapshot.agents.iter().filter(|it| it.state != AgentState::Unreachable);
        let current = snapshot.frameworks.iter().filter(|it| it.state != FrameworkState::Removed);
        let current = current.map(|it| (it.info.name.clone(), describe::framework_info(&it.info)));
        let mut told = Self {
            cursor,
            agents: listed.map(|it| it.info.id.clone()).collect(),
            frameworks: current.collect(),
            ..Self::default()
        };
        snapshot.tasks.iter().filter(|it| !describe::is_executor(it)).for_each(|it| told.note(it));
        told
    }

    fn note(&mut self, task: &TaskView) {
        let id = task.record.spec.id.clone();
        if task.status.state.is_ended() {
            self.tasks.remove(&id);
            self.ended.insert(id);
        } else {
            self.tasks.insert(id, (task.status.sequence, task.started_at.is_some()));
        }
    }

    /// Sends the changes for one page of the event log. Returns whether that was the last page.
    async fn follow(
        &mut self,
        leader: &Leader,
        records: &mut EventStream,
    ) -> Result<bool, Refusal> {
        let after = std::mem::take(&mut self.cursor);
        let look = move |core: &Core, _| {
            let batch = core.events_after(&after)?;
            let subjects: Vec<_> = batch.events.iter().map(|it| subject(core, it)).collect();
            Ok((batch, subjects))
        };
        let (EventBatch { missed, events, caught_up, cursor }, subjects) =
            leader.read(look).await?;
        if missed {
            return Err(Refusal::new(RefusalKind::Busy, "it has fallen behind the event log"));
        }
        self.cursor = cursor;
        // An agent is added before its tasks, and removed after them.
        let removed = if subjects.iter().any(|it| matches!(it, Subject::Agent)) {
            self.add_agents(leader, records).await?
        } else {
            Vec::new()
        };
        for (event, subject) in events.iter().zip(subjects) {
            match subject {
                Subject::Task(_, Some(view)) => self.send_task(&view, records),
                Subject::Task(id, None) => _ = self.tasks.remove(&id),
                Subject::Framework(name, view) => {
                    self.send_framework(name, &event.what, view.as_deref(), records);
                }
                Subject::Agent | Subject::Other => {}
            }
        }
        for id in removed {
            records.send(&Event::AgentRemoved {
                agent_removed: api::OfAgent { agent_id: Id::of(id) },
            });
        }
        if caught_up {
            self.ended = HashSet::new();
        }
        Ok(caught_up)
    }

    /// Sends AGENT_ADDED for new agents, and returns the agents that have left.
    async fn add_agents(
        &mut self,
        leader: &Leader,
        records: &mut EventStream,
    ) -> Result<Vec<AgentId>, Refusal> {
        let mut left = HashSet::new();
        loop {
            let cursor = self.agents_cursor;
            let (changes, now) =
                leader.read(move |core, now| Ok((core.watch_agents(now, cursor), now))).await?;
            self.agents_cursor = changes.cursor;
            if changes.reset {
                left.clone_from(&self.agents);
            }
            left.extend(changes.removed);
            for view in &changes.agents {
                if view.state == AgentState::Unreachable {
                    left.insert(view.info.id.clone());
                    continue;
                }
                left.remove(&view.info.id);
                if self.agents.insert(view.info.id.clone()) {
                    let agent = describe::agent(view, &Allocation::default(), now);
                    records.send(&Event::AgentAdded { agent_added: api::WithAgent { agent } });
                }
            }
            if changes.caught_up {
                return Ok(left.into_iter().filter(|it| self.agents.remove(it)).collect());
            }
        }
    }

    fn send_task(&mut self, view: &TaskView, records: &mut EventStream) {
        let id = &view.record.spec.id;
        let known = self.tasks.get(id).copied();
        let is_told = known.is_some_and(|(sequence, _)| sequence == view.status.sequence);
        if is_told || self.ended.contains(id) || describe::is_executor(view) {
            return;
        }
        let mut task = describe::task(view);
        let mut statuses = std::mem::take(&mut task.statuses);
        let framework_id = task.framework_id.clone();
        match known {
            None => {
                task.state = TaskState::TaskStaging;
                records.send(&Event::TaskAdded { task_added: api::WithTask { task } });
            }
            Some((_, true)) => _ = statuses.drain(..statuses.len().saturating_sub(1)),
            Some((_, false)) => {}
        }
        for status in statuses {
            let framework_id = framework_id.clone();
            let state = status.state;
            let task_updated = api::TaskUpdated { framework_id, status, state };
            records.send(&Event::TaskUpdated { task_updated });
        }
        self.note(view);
    }

    fn send_framework(
        &mut self,
        id: FrameworkName,
        what: &str,
        view: Option<&FrameworkView>,
        records: &mut EventStream,
    ) {
        let known = self.frameworks.remove(&id);
        if what == "removed" {
            if let Some(framework_info) = known {
                let framework_removed = api::FrameworkRemoved { framework_info };
                records.send(&Event::FrameworkRemoved { framework_removed });
            }
            return;
        }
        let is_new = known.is_none();
        let info = view.map(|it| describe::framework_info(&it.info)).or(known);
        let info = info.unwrap_or_else(|| describe::forgotten_framework(&id));
        let state = match what {
            "connected" => FrameworkState::Connected,
            _ => FrameworkState::Disconnected,
        };
        let it =
            Framework { id: &id, info: info.clone(), state, allocation: Allocation::default() };
        let it = api::WithFramework { framework: describe::framework(it) };
        records.send(&if is_new {
            Event::FrameworkAdded { framework_added: it }
        } else {
            Event::FrameworkUpdated { framework_updated: it }
        });
        self.frameworks.insert(id, info);
    }
}
