//! An executor's event stream: translates the agent's events, and gathers a group's tasks into one.

use std::time::Duration;

use allot_agent::gateway::{ExecutorEvent, Subscription};
use allot_model::{TaskId, agent};
use axum::http::StatusCode;
use axum::response::Response;
use tokio::time::Instant;
use tracing::{debug, warn};

use crate::http::Failure;
use crate::json;
use crate::records::EventStream;
use crate::translate::cluster;
use crate::wire::executor::{Acknowledged, Event, Kill, Launch, LaunchGroup, Message, Subscribed};
use crate::wire::{Bytes, Description, ExecutorInfo, Id, KillPolicy, TaskGroup, TaskInfo};

/// An incomplete group is sent after this long. Its missing tasks were killed or dropped.
const GROUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The framework's messages are dropped while this much waits for the executor.
const BACKLOG_BYTES: usize = 4 * 1024 * 1024;

struct Stream {
    records: EventStream,
    executor: ExecutorInfo,
    /// The incomplete groups, in order of their deadlines.
    groups: Vec<Group>,
}

struct Group {
    name: String,
    tasks: Vec<TaskInfo>,
    due: Instant,
}

pub fn open(
    agent: &agent::AgentInfo,
    subscription: Subscription,
    container: &TaskId,
    description: &[u8],
) -> Result<Response, Failure> {
    let Ok(Description { framework: Some(framework_info), executor: Some(executor), .. }) =
        json::read(description)
    else {
        let why = "the executor was launched without its description";
        return Err(Failure(StatusCode::INTERNAL_SERVER_ERROR, why.into()));
    };
    let (mut records, response) = EventStream::open();
    let subscribed = Box::new(Subscribed {
        executor_info: executor.clone(),
        framework_info,
        agent_info: cluster::agent_info(agent),
        container_id: Id::of(container),
    });
    records.send(&Event::Subscribed { subscribed });
    tokio::spawn(Stream { records, executor, groups: Vec::new() }.run(subscription));
    Ok(response)
}

impl Stream {
    async fn run(mut self, mut subscription: Subscription) {
        let why = loop {
            let due = self.groups.first().map(|group| group.due);
            tokio::select! {
                event = subscription.next() => match event {
                    Some(event) => self.pass_on(event),
                    None => break "it has ended, or subscribed again",
                },
                () = crate::until(due) => self.launch_group(0),
                why = self.records.keep_alive() => break why,
            }
        };
        debug!(executor = ?self.executor.executor_id.value, "ending an executor's stream: {why}");
    }

    fn pass_on(&mut self, event: ExecutorEvent) {
        let event = match event {
            // `open` has sent the SUBSCRIBED event.
            ExecutorEvent::Subscribed => return,
            ExecutorEvent::Launch { launch, group } => return self.launch(group, &launch.data),
            ExecutorEvent::Kill { task, requested_grace, .. } => {
                let has_it = |group: &Group| group.tasks.iter().any(|it| it.task_id.value == task);
                if let Some(index) = self.groups.iter().position(has_it) {
                    self.launch_group(index);
                }
                let kill_policy =
                    requested_grace.map(|it| KillPolicy { grace_period: Some(it.into()) });
                Event::Kill { kill: Kill { task_id: Id::of(task), kill_policy } }
            }
            ExecutorEvent::Acknowledged { task, tag } => Event::Acknowledged {
                acknowledged: Acknowledged { task_id: Id::of(task), uuid: Bytes(tag) },
            },
            ExecutorEvent::Message(_) if self.records.backlog() > BACKLOG_BYTES => return,
            ExecutorEvent::Message(data) => {
                Event::Message { message: Message { data: Bytes(data) } }
            }
            ExecutorEvent::Shutdown => Event::Shutdown,
        };
        self.records.send(&event);
    }

    fn launch(&mut self, name: String, description: &[u8]) {
        let Ok(Description { task: Some(mut task), group_size, .. }) = json::read(description)
        else {
            return warn!("a task for a Mesos executor came without its description");
        };
        let Some(size) = group_size else {
            task.executor = Some(self.executor.clone());
            return self.records.send(&Event::Launch { launch: Box::new(Launch { task }) });
        };
        let earlier = self.groups.iter().position(|group| group.name == name);
        let mut tasks = earlier.map(|index| self.groups.remove(index).tasks).unwrap_or_default();
        tasks.push(task);
        let is_whole = tasks.len() >= size as usize;
        self.groups.push(Group { name, tasks, due: Instant::now() + GROUP_TIMEOUT });
        if is_whole {
            self.launch_group(self.groups.len() - 1);
        }
    }

    fn launch_group(&mut self, index: usize) {
        let task_group = TaskGroup { tasks: self.groups.remove(index).tasks };
        self.records.send(&Event::LaunchGroup { launch_group: LaunchGroup { task_group } });
    }
}
