//! Kills: remembered in storage, and carried out at whatever stage the task has reached.

use std::time::Duration;

use allot_model::scheduler::TaskRef;
use allot_model::{Reason, TaskEvent, TaskId, limits};

use crate::Core;
use crate::table::FrameworkKey;

/// Kills of unknown tasks that are remembered for each framework.
const EARLY_KILLS: usize = 1000;

impl Core {
    pub(crate) fn kill_for_framework(&mut self, framework: FrameworkKey, target: TaskRef) {
        let row = &mut self.frameworks.rows[framework];
        if row.tasks.contains(&target.task) {
            return self.kill(&target.task, Reason::KilledByFramework);
        }
        if !self.tasks.rows.contains_key(&target.task) {
            if row.early_kills.len() == EARLY_KILLS {
                row.early_kills.pop_front();
            }
            row.early_kills.push_back(target.task.clone());
        }
        self.answer_kill(framework, &target);
    }

    /// `grace` replaces the task's own. It can only shorten a kill that is under way.
    pub(crate) fn kill_within(
        &mut self,
        framework: FrameworkKey,
        target: TaskRef,
        grace: Duration,
    ) {
        if self.tasks.rows.get(&target.task).is_some_and(|it| it.framework == Some(framework)) {
            self.set_kill_grace(&target.task, grace);
        }
        self.kill_for_framework(framework, target);
    }

    /// For the kill that is about to come, or to shorten the one under way.
    pub(crate) fn set_kill_grace(&mut self, id: &TaskId, grace: Duration) {
        let task = self.tasks.get_mut(id);
        let Some(agent) = task.agent else { return };
        if task.progress.kill.is_none() {
            task.progress.kill_grace = Some(grace.min(limits::GRACE));
        } else if grace < task.grace() {
            task.progress.kill_grace = Some(grace);
            let order = task.kill_order();
            self.mark_terminating(agent, id);
            self.store_progress(id);
            self.order_when_durable(agent, order);
        }
    }

    pub(super) fn take_early_kill(&mut self, framework: FrameworkKey, id: &TaskId) -> bool {
        let kills = &mut self.frameworks.rows[framework].early_kills;
        kills.iter().position(|kill| kill == id).and_then(|at| kills.remove(at)).is_some()
    }

    pub(crate) fn kill(&mut self, id: &TaskId, reason: Reason) {
        let message = match reason {
            Reason::KilledByOperator => "an operator asked for the kill",
            Reason::FrameworkRemoved => "its framework was removed",
            _ => "its framework asked for the kill",
        };
        self.kill_because(id, reason, message);
    }

    pub(crate) fn kill_because(&mut self, id: &TaskId, reason: Reason, message: &str) {
        let task = self.tasks.get_mut(id);
        let Some(agent) = task.agent.filter(|_| task.progress.kill.is_none()) else { return };
        task.progress.kill = Some(reason);
        if let Some(framework) = task.framework {
            self.review_executor(id, framework, agent);
        }
        self.mark_terminating(agent, id);
        if !self.advance(id, TaskEvent::KillRequested, reason, message) {
            self.store_progress(id);
        }
        self.order_when_durable(agent, self.tasks.rows[id].kill_order());
    }
}
