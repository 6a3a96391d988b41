//! Kills. Each is stored first, and then carried out at whatever stage the task has reached.

use std::time::Duration;

use allot_model::{FrameworkName, Reason, TaskEvent, TaskId, limits};

use crate::state::{State, owner_name};
use crate::table::FrameworkKey;
use crate::views::ClusterEvent;

/// The most kills of unknown tasks that are remembered for each framework.
const EARLY_KILLS: usize = 1000;

impl State {
    /// Remembers the kill of an unknown task, in case its launch is still to come.
    pub fn remember_early_kill(&mut self, framework: FrameworkKey, id: TaskId) {
        let kills = &mut self.frameworks.rows[framework].early_kills;
        if kills.len() == EARLY_KILLS {
            kills.pop_front();
        }
        kills.push_back(id);
    }

    pub(super) fn take_early_kill(&mut self, framework: FrameworkKey, id: &TaskId) -> bool {
        let kills = &mut self.frameworks.rows[framework].early_kills;
        kills.iter().position(|kill| kill == id).and_then(|at| kills.remove(at)).is_some()
    }

    /// Sets the grace period of a kill that is about to come, or shortens that of one under way.
    pub fn set_kill_grace(&mut self, id: &TaskId, grace: Duration) {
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

    pub fn kill(&mut self, id: &TaskId, reason: Reason) {
        let message = match reason {
            Reason::KilledByOperator => "an operator asked for the kill",
            Reason::FrameworkRemoved => "its framework was removed",
            _ => "its framework asked for the kill",
        };
        self.kill_because(id, reason, message);
    }

    fn kill_because(&mut self, id: &TaskId, reason: Reason, message: &str) {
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

    pub fn revoke_task(
        &mut self,
        id: &TaskId,
        reason: Reason,
        claimant: Option<&FrameworkName>,
        why: &str,
    ) {
        let task = &self.tasks.rows[id];
        if task.progress.kill.is_none() {
            let record = &task.record;
            let message = format!(
                "{} loses {id} ({}) on {}: {why}",
                owner_name(record),
                record.resources,
                record.hostname
            );
            let event = ClusterEvent::new("revocation", "signalled", message).about(record);
            self.log(ClusterEvent { reason: Some(reason), claimant: claimant.cloned(), ..event });
            self.kill_because(id, reason, why);
        }
    }
}
