//! A task after its launch: updates and their acknowledgements, kills, reconciliation and messages.

use std::collections::BTreeSet;
use std::time::SystemTime;

use allot_core::extension::ExtensionCall;
use allot_model::scheduler::{Answer, Call, ExecutorMessage, Finding, TaskRef};
use allot_model::{AgentId, Invalid, Outcome, Refusal, TaskId, TaskState, TaskStatus, limits};

use super::session::Session;
use crate::translate::status;
use crate::wire::scheduler::{
    self as wire, Acknowledge, Event, Kill, Loss, Message, Shutdown, Update,
};
use crate::wire::{self as api, Bytes, CapabilityType, Id, Source, TaskState::*};

const RECONCILIATION: &str = "REASON_RECONCILIATION";

/// An update's `uuid`: the random end of the task's id and the sequence number. Any master can
/// decode it.
fn uuid(task: &TaskId, sequence: u64) -> Bytes {
    let random = task.as_str().rsplit('-').next().and_then(|it| u64::from_str_radix(it, 16).ok());
    Bytes([random.unwrap_or(0).to_be_bytes(), sequence.to_be_bytes()].concat())
}

/// An update that comes from the master itself. It has no `uuid`, and is sent only once.
pub fn master_status(
    task_id: Id,
    agent_id: Option<Id>,
    state: api::TaskState,
    reason: Option<&str>,
    message: &str,
) -> api::TaskStatus {
    api::TaskStatus {
        task_id,
        agent_id,
        state,
        source: Some(Source::SourceMaster),
        reason: reason.map(Into::into),
        message: Some(message.into()),
        timestamp: Some(api::seconds(SystemTime::now())),
        ..api::TaskStatus::default()
    }
}

impl Session {
    pub fn send_status(&mut self, mut status: api::TaskStatus) {
        if !self.profile.info.can(CapabilityType::PartitionAware) {
            status.state = status.state.unaware();
        }
        self.records.send(&Event::Update { update: Update { status } });
    }

    pub async fn on_update(&mut self, update: TaskStatus) -> Result<(), Refusal> {
        let id = &update.task;
        if update.state.is_ended() {
            self.on_end(&update).await?;
        }
        let task = self.tasks.get(id).filter(|it| it.executor.is_none());
        let status = task.map(|task| status::write(&task.names, &update)).filter(|status| {
            // TASK_KILLING for a task in a custom executor is sent only if the executor reported
            // it.
            let is_its_own = task.is_some_and(|it| it.is_command) || update.data.is_some();
            status.state != TaskKilling
                || is_its_own && self.profile.info.can(CapabilityType::TaskKillingState)
        });
        let sequence = update.sequence;
        let Some(status) = status else {
            return self.core.call(Call::Acknowledge { task: id.clone(), sequence }, 0).await;
        };
        self.send_status(api::TaskStatus { uuid: Some(uuid(id, sequence)), ..status });
        Ok(())
    }

    async fn on_end(&mut self, end: &TaskStatus) -> Result<(), Refusal> {
        let Some(task) = self.tasks.end(&end.task) else { return Ok(()) };
        task.last_sequence = Some(end.sequence);
        if task.executor.is_some() {
            let status = end.signal.or(end.exit_code.map(|code| code << 8)).unwrap_or(-1);
            let agent_id = Id::of(&task.names.agent);
            let executor_id = Some(Id::of(&task.names.executor));
            self.records.send(&Event::Failure {
                failure: Loss { agent_id, executor_id, status: Some(status) },
            });
            self.tasks.remove(&end.task);
        } else if task.is_command && end.state != TaskState::Ended(Outcome::Finished) {
            let group = task.group.clone();
            self.kill_all(self.tasks.members(&group)).await?;
        }
        Ok(())
    }

    pub async fn acknowledge(
        &mut self,
        Acknowledge { task_id, uuid: given, .. }: Acknowledge,
    ) -> Result<(), Refusal> {
        let number = given.0.get(8..).and_then(|it| it.try_into().ok()).map(u64::from_be_bytes);
        let sequence = number.ok_or_else(|| Invalid::new("a uuid has 16 bytes"))?;
        let found = self.tasks.uses_of(&task_id.value).find(|(id, _)| uuid(id, sequence) == given);
        let Some((task, is_last)) =
            found.map(|(id, it)| (id.clone(), it.last_sequence == Some(sequence)))
        else {
            return Ok(());
        };
        if is_last {
            self.tasks.remove(&task);
        }
        self.core.call(Call::Acknowledge { task, sequence }, 0).await
    }

    pub async fn kill_all(&self, tasks: Vec<TaskId>) -> Result<(), Refusal> {
        for task in tasks {
            self.core.call(Call::Kill(TaskRef { task, agent: None }), 0).await?;
        }
        Ok(())
    }

    pub async fn kill(&mut self, call: Kill) -> Result<(), Refusal> {
        let Kill { task_id, agent_id, kill_policy } = call;
        let Some((id, task)) = self.tasks.uses_of(&task_id.value).next() else {
            return self.reconcile(vec![wire::TaskRef { task_id, agent_id }]).await;
        };
        if agent_id.is_some_and(|it| it.value != task.names.agent.as_str()) {
            return Ok(());
        }
        let task = TaskRef { task: id.clone(), agent: None };
        let grace = kill_policy.and_then(|it| it.grace_period);
        match grace.map(|it| it.span().min(limits::GRACE)) {
            None => self.core.call(Call::Kill(task), 0).await,
            Some(grace) => self.core.gateway_call(ExtensionCall::Kill(task, grace), 0).await,
        }
    }

    /// The SHUTDOWN call. A command counts as its own executor, and a group of commands shares one.
    pub async fn shut_down(
        &mut self,
        Shutdown { executor_id, agent_id }: Shutdown,
    ) -> Result<(), Refusal> {
        let named = self.tasks.live().filter(|(_, it)| {
            it.names.executor == executor_id.value
                && it.names.agent.as_str() == agent_id.value
                && (it.is_command || it.executor.is_some())
        });
        let named = named.map(|(id, _)| id.clone()).collect();
        self.kill_all(named).await
    }

    pub async fn reconcile(&mut self, asked: Vec<wire::TaskRef>) -> Result<(), Refusal> {
        if asked.is_empty() {
            return self.core.call(Call::Reconcile(Vec::new()), 0).await;
        }
        for part in asked.chunks(limits::TASKS_PER_CALL) {
            let mut known = Vec::new();
            let mut unknown = Vec::new();
            for it in part {
                match self.tasks.uses_of(&it.task_id.value).next() {
                    Some((id, _)) => known.push(TaskRef { task: id.clone(), agent: None }),
                    None => unknown.push(it.clone()),
                }
            }
            if !known.is_empty() {
                self.core.call(Call::Reconcile(known), 0).await?;
            }
            if !unknown.is_empty() {
                self.answer_for_unknown(unknown).await?;
            }
        }
        Ok(())
    }

    async fn answer_for_unknown(&mut self, asked: Vec<wire::TaskRef>) -> Result<(), Refusal> {
        let findings = self.leader.read(move |core, _| {
            let find = |it: wire::TaskRef| {
                let agent = it.agent_id.as_ref().and_then(|id| id.value.parse::<AgentId>().ok());
                (core.fate_of_unknown_task(agent.as_ref()), it)
            };
            Ok(asked.into_iter().map(find).collect::<Vec<_>>())
        });
        for (finding, wire::TaskRef { task_id, agent_id }) in findings.await? {
            let (state, why) = match finding {
                Finding::Gone => (TaskGone, "the agent has no such task"),
                Finding::Unreachable => {
                    (TaskUnreachable, "the master has no such task, and cannot ask the agent")
                }
                Finding::GoneByOperator => {
                    (TaskGoneByOperator, "an operator has marked the agent as gone")
                }
                Finding::Unknown | Finding::Known(_) => {
                    (TaskUnknown, "the master has no such task")
                }
            };
            self.send_status(master_status(task_id, agent_id, state, Some(RECONCILIATION), why));
        }
        Ok(())
    }

    pub fn on_reconciled(&mut self, answers: Vec<Answer>) {
        let mut told = BTreeSet::new();
        for Answer { task, finding } in answers {
            let tracked = self.tasks.get(&task).filter(|it| it.executor.is_none());
            let (Some(tracked), Finding::Known(known), true) =
                (tracked, finding, told.insert(task))
            else {
                continue;
            };
            let mut status = status::write(&tracked.names, &known);
            if status.state == TaskKilling
                && !self.profile.info.can(CapabilityType::TaskKillingState)
            {
                status.state = TaskRunning;
            }
            status.source = Some(Source::SourceMaster);
            status.reason = Some(RECONCILIATION.into());
            self.send_status(status);
        }
    }

    pub async fn send_message(
        &mut self,
        Message { agent_id, executor_id, data }: Message,
    ) -> Result<(), Refusal> {
        let bytes = data.0.len();
        Invalid::unless_within("bytes in a message", bytes, limits::EXECUTOR_MESSAGE_BYTES)?;
        let Some((executor, _)) = self.tasks.executor(&agent_id.value.parse()?, &executor_id.value)
        else {
            return Ok(());
        };
        let message = ExecutorMessage { executor: executor.clone(), data: data.0 };
        self.core.call(Call::Message(message), bytes).await
    }

    pub fn on_message(&mut self, ExecutorMessage { executor, data }: ExecutorMessage) {
        if let Some(it) = self.tasks.get(&executor) {
            let agent_id = Id::of(&it.names.agent);
            let executor_id = Id::of(&it.names.executor);
            self.records.send(&Event::Message {
                message: Message { agent_id, executor_id, data: Bytes(data) },
            });
        }
    }
}
