//! Answers a framework's questions about the state of its tasks.

use allot_model::scheduler::{Answer, Event, Finding, TaskRef};
use allot_model::{AgentId, MaintenanceKind, limits};

use crate::Core;
use crate::table::FrameworkKey;

impl Core {
    pub(crate) fn reconcile(&mut self, framework: FrameworkKey, asked: &[TaskRef]) {
        if asked.is_empty() {
            let tracked = self.frameworks.rows[framework].tasks.iter();
            let all: Vec<_> = tracked.map(|id| TaskRef { task: id.clone(), agent: None }).collect();
            self.answer(framework, &all, true);
        } else {
            self.answer(framework, asked, true);
        }
    }

    /// Never marked as the last part, which would end some reconciliation early.
    pub(super) fn answer_kill(&mut self, framework: FrameworkKey, target: &TaskRef) {
        self.answer(framework, std::slice::from_ref(target), false);
    }

    fn answer(&mut self, framework: FrameworkKey, asked: &[TaskRef], mark_last: bool) {
        let known = asked.iter().filter_map(|target| self.tasks.rows.get(&target.task));
        let depends_on = known.map(|task| task.durable_at).max().unwrap_or(0);
        let mut rest: Vec<_> = (asked.iter())
            .map(|target| Answer {
                task: target.task.clone(),
                finding: self.find(framework, target),
            })
            .collect();
        while rest.len() > limits::TASKS_PER_CALL {
            let answers = rest.split_off(rest.len() - limits::TASKS_PER_CALL);
            self.tell_after(depends_on, framework, Event::Reconciled { answers, last: false });
        }
        let event = Event::Reconciled { answers: rest, last: mark_last };
        self.tell_after(depends_on, framework, event);
    }

    fn find(&self, framework: FrameworkKey, target: &TaskRef) -> Finding {
        let owner = &self.frameworks.rows[framework].record.id;
        if let Some(task) =
            self.tasks.rows.get(&target.task).filter(|t| t.record.framework == *owner)
        {
            // Anything later than the update in hand would reach the framework out of order.
            let current = task.progress.unacknowledged.front().unwrap_or(&task.progress.latest);
            let mut current = current.clone();
            // It goes with the update. A thousand findings with data would fit in no message.
            current.data = None;
            return Finding::Known(current);
        }
        self.fate_of_unknown_task(target.agent.as_ref())
    }

    /// What to say of a task that the master lacks, and that is thought to be on `agent`.
    ///
    /// Every launch is stored before it is sent, so a restarted master can answer without waiting
    /// for its agents.
    pub fn fate_of_unknown_task(&self, agent: Option<&AgentId>) -> Finding {
        // After a restore it may yet turn up, on an agent that the backup lacks.
        let unknown = if self.is_adopting() { Finding::Unreachable } else { Finding::Unknown };
        let Some(id) = agent else { return unknown };
        match self.agents.by_id.get(id).map(|&agent| &self.agents.rows[agent]) {
            None if self
                .agents
                .maintenance
                .get(id)
                .is_some_and(|it| it.kind == MaintenanceKind::Gone) =>
            {
                Finding::GoneByOperator
            }
            None => unknown,
            Some(agent) if agent.awaited => unknown,
            Some(agent) if agent.session.is_some() => Finding::Gone,
            Some(_) => Finding::Unreachable,
        }
    }
}
