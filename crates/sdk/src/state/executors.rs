//! Custom executors: choosing one for a task, and messages to and from them.

use allot_model::scheduler::{Call, ExecutorMessage, Offer};
use allot_model::{Invalid, TaskId, TaskKind, TaskSpec};

use super::State;
use crate::executor::{UNREAD_MESSAGES, check_message};
use crate::{Error, Event, Task};

pub(super) fn check_submitted(task: &Task) -> Result<(), Invalid> {
    match &task.common.runner.executor {
        None => Ok(()),
        Some(executor) => Err(Invalid::new(format!(
            "a submitted task cannot choose executor {executor}; launch it on an offer, or leave \
             the choice to the SDK"
        ))),
    }
}

impl State {
    /// The task's present id in the cluster.
    pub(super) fn attempt_of(&self, id: &TaskId) -> TaskId {
        self.tasks.get(id).map_or(id, |tracked| &tracked.attempt).clone()
    }

    /// Chooses the executor for a task that runs in one. `named` is the program's choice. Without
    /// it, the framework's executors on the agent are used in rotation.
    pub(super) fn choose_executor(
        &mut self,
        spec: &mut TaskSpec,
        named: Option<&TaskId>,
        offer: &Offer,
    ) -> Result<(), Invalid> {
        let TaskKind::InExecutor { executor, .. } = &mut spec.kind else {
            let why = "only a task made by Task::in_executor can name an executor";
            return named.map_or(Ok(()), |_| Err(Invalid::new(why)));
        };
        if let Some(named) = named {
            *executor = self.attempt_of(named);
            return Ok(());
        }
        let choices = &self.offer(offer.id).unwrap_or(offer).executors;
        let turn = self.executor_turn.checked_rem(choices.len()).ok_or_else(|| {
            Invalid::new(format!(
                "the framework has no executor on agent {}; launch one first, and name it with \
                 Task::on_executor",
                offer.hostname
            ))
        })?;
        *executor = choices[turn].clone();
        self.executor_turn = self.executor_turn.wrapping_add(1);
        Ok(())
    }

    pub fn send_message(&mut self, executor: &TaskId, data: Vec<u8>) -> Result<(), Error> {
        check_message(
            &data,
            self.calls.iter().filter(|it| matches!(it, Call::Message(_))).count(),
        )?;
        self.call(Call::Message(ExecutorMessage { executor: self.attempt_of(executor), data }));
        Ok(())
    }

    pub(super) fn on_message(&mut self, ExecutorMessage { executor, data }: ExecutorMessage) {
        if self.unread_messages < UNREAD_MESSAGES {
            self.unread_messages += 1;
            self.emit(Event::Message { executor: Task::first_id(&executor), data });
        }
    }
}
