//! Holds back the launch of a task with volumes, until the daemon says that they are ready.

use allot_model::{Outcome, TaskId, TaskStatus, Time, Volume};

use super::orders::Rejection;
use super::{SupervisorState, Task, TaskTable};

/// The volumes that a task waits for. The daemon answers with [`TaskTable::on_volumes_ready`].
pub struct VolumeRequest {
    pub task: TaskId,
    /// The uid and gid of the task's processes on the host. `None` for the agent's own.
    pub ids: Option<(u32, u32)>,
    /// Each with whether the task may write it.
    pub volumes: Vec<(Volume, bool)>,
}

impl Task {
    /// Says why a task that could not write files has probably failed.
    pub(super) fn add_overfull_volume(&self, status: &mut TaskStatus) {
        if let Some(why) = &self.overfull_volume
            && status.state.outcome() == Some(Outcome::Failed)
        {
            let message = format!("{}; it could write no files, because {why}", status.message);
            *status = status.clone().with_message(message);
        }
    }
}

impl TaskTable {
    /// Holds the task's launch, if it has one and needs these volumes.
    pub(super) fn await_volumes(&mut self, id: &TaskId, volumes: Vec<(Volume, bool)>) {
        if !volumes.is_empty()
            && let Some(task) = self.tasks.get_mut(id)
            && let Some(launch) = &task.pending_launch
        {
            let ids = launch.user.as_ref().map(|user| (user.uid, user.gid));
            task.awaits_volumes = true;
            self.effects.volume_requests.push(VolumeRequest { task: id.clone(), ids, volumes });
        }
    }

    /// `Ok(Some(why))` means that a volume is overfull. The task then starts, but can write no files.
    pub fn on_volumes_ready(
        &mut self,
        now: Time,
        id: &TaskId,
        outcome: Result<Option<String>, Rejection>,
    ) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        // The task may have been killed meanwhile.
        let Some(launch) = &mut task.pending_launch else { return };
        match outcome {
            Err(rejection) => {
                task.pending_launch = None;
                return self.reject(now, id, rejection);
            }
            Ok(Some(why)) => {
                launch.options.cannot_write_files = true;
                task.record.options.cannot_write_files = true;
                task.overfull_volume = Some(why);
                self.commits.changed.insert(id.clone());
            }
            Ok(None) => {}
        }
        task.awaits_volumes = false;
        if task.is_stored && self.supervisor == SupervisorState::Connected {
            self.effects.requests.extend(task.launch_request());
        }
    }
}
