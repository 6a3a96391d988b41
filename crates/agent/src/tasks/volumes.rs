//! Holds back the launch of a task with volumes, until the daemon says that they are ready.

use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time, Volume};

use super::orders::Rejection;
use super::{SupervisorState, Task, TaskTable};
use crate::formats::{Bind, Credentials, Root};

/// The volumes that a task waits for. The daemon answers with [`TaskTable::on_volumes_ready`].
pub struct VolumeRequest {
    pub task: TaskId,
    /// `None` for the agent's own.
    pub user: Option<Credentials>,
    /// The task's image.
    pub root: Option<Root>,
    /// What the task mounts, and where.
    pub binds: Vec<Bind>,
    /// Each with whether the task may write it.
    pub volumes: Vec<(Volume, bool)>,
}

impl Task {
    /// Says that a task cannot write files, which is probably why it has failed if it has.
    pub(super) fn add_overfull_volume(&self, status: &mut TaskStatus) {
        let Some(why) = &self.overfull_volume else { return };
        let message = match status.state {
            TaskState::Running if status.message.is_empty() => {
                format!("it can write no files, because {why}")
            }
            TaskState::Ended(Outcome::Failed) => {
                status.reason = Some(Reason::DiskLimit);
                format!("{}; it could write no files, because {why}", status.message)
            }
            _ => return,
        };
        *status = status.clone().with_message(message);
    }
}

impl TaskTable {
    /// Holds the task's launch, if it has one and needs these volumes.
    pub(super) fn await_volumes(&mut self, id: &TaskId, volumes: Vec<(Volume, bool)>) {
        if !volumes.is_empty()
            && let Some(task) = self.tasks.get_mut(id)
            && let Some(launch) = &task.pending_launch
        {
            let root = launch.containment.as_ref().and_then(|it| it.root.clone());
            let binds = launch.containment.iter().flat_map(|it| it.binds.clone()).collect();
            let user = launch.user.clone();
            task.awaits_volumes = true;
            self.effects.volume_requests.push(VolumeRequest {
                task: id.clone(),
                user,
                root,
                binds,
                volumes,
            });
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
