//! Custom executors: where a framework has them, and the messages to and from them.
//!
//! An executor is a task, so it is charged once and lives and ends as any task does.

use allot_model::agent::Order;
use allot_model::scheduler::{Event, ExecutorMessage, Verdict};
use allot_model::{TaskId, TaskKind};

use crate::table::{AgentKey, FrameworkKey};
use crate::{Core, Message};

impl Core {
    /// Lists the task as an executor for as long as it can take tasks.
    pub(super) fn review_executor(
        &mut self,
        id: &TaskId,
        framework: FrameworkKey,
        agent: AgentKey,
    ) {
        let task = &self.tasks.rows[id];
        if task.record.spec.kind != TaskKind::Executor {
            return;
        }
        let executors = &mut self.agents.rows[agent].executors;
        if task.agent.is_some() && task.progress.kill.is_none() {
            executors.entry(framework).or_default().insert(id.clone());
        } else if executors.get_mut(&framework).is_some_and(|ids| ids.remove(id) && ids.is_empty())
        {
            executors.remove(&framework);
        }
        self.agent_freed(agent);
    }

    pub(super) fn check_executor(
        &self,
        framework: FrameworkKey,
        agent: AgentKey,
        id: &TaskId,
    ) -> Result<(), Verdict> {
        let host = &self.agents.rows[agent];
        if host.executors.get(&framework).is_some_and(|ids| ids.contains(id)) {
            return Ok(());
        }
        let owner = &self.frameworks.rows[framework].record.id;
        let record = self.tasks.rows.get(id).map(|task| &task.record);
        let was_one = record.is_none_or(|it| {
            it.spec.kind == TaskKind::Executor && it.framework == *owner && it.agent == host.info.id
        });
        let hostname = &host.info.hostname;
        // One that is unknown may have had its own launch dropped a moment ago.
        Err(match was_one {
            true => Verdict::Dropped(format!("executor {id} is not running on {hostname}")),
            false => Verdict::Invalid(format!(
                "task {id} is no executor of this framework on {hostname}"
            )),
        })
    }

    pub(crate) fn message_to_executor(
        &mut self,
        framework: FrameworkKey,
        message: ExecutorMessage,
    ) {
        let task = self.tasks.rows.get(&message.executor);
        let own = task.filter(|it| {
            it.framework == Some(framework) && it.record.spec.kind == TaskKind::Executor
        });
        if let Some(task) = own
            && let Some(session) = task.agent.and_then(|agent| self.agents.rows[agent].session)
        {
            // It must not overtake the executor's launch.
            self.gate.send_unless_backed_up(
                task.durable_at,
                Message::Agent(session, Order::Message(message)),
            );
        }
    }

    pub(crate) fn message_from_executor(&mut self, agent: AgentKey, message: ExecutorMessage) {
        let task = self.tasks.rows.get(&message.executor);
        let own =
            task.filter(|it| it.agent == Some(agent) && it.record.spec.kind == TaskKind::Executor);
        if let Some(framework) =
            own.and_then(|task| task.framework).filter(|&it| self.frameworks.rows[it].is_subscribed)
        {
            self.tell(framework, Event::Message(message));
        }
    }
}
