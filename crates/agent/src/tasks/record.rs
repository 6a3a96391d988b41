//! What the agent stores about a task, and its encoding.

use std::sync::Arc;

use allot_model::{Invalid, Resources, TaskStatus};
use prost::Message;

use crate::formats::{
    ExecutorRecord, GatewayRecord, HealthRecord, InExecutorRecord, Layout, RunOptions, Setting,
    StoredTask,
};

/// The environment, files and executor data are not stored. If the agent restarts before a task has
/// reached its supervisor or executor, the task is dropped, and its framework may launch another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskRecord {
    /// With the executor overhead.
    pub resources: Resources,
    /// The machine's boot id at the launch.
    pub boot_id: String,
    pub cgroups: Option<Layout>,
    pub options: RunOptions,
    /// The command's pid. It is trusted only within the same boot, and if it is in the cgroup.
    pub command_pid: Option<i32>,
    pub started: bool,
    pub ended: bool,
    /// The updates that the master has not acknowledged, oldest first.
    pub unacknowledged: Vec<TaskStatus>,
    /// Removed when the task ends.
    pub health: Option<Box<HealthRecord>>,
    /// For later processes. Removed when the task ends.
    pub setting: Option<Box<Setting>>,
    /// Set if the task is a custom executor.
    pub executor: Option<ExecutorRecord>,
    /// Set if the task runs in a custom executor.
    pub in_executor: Option<InExecutorRecord>,
    /// Set if the task was launched through a gateway.
    pub gateway: Option<Box<GatewayRecord>>,
    /// The encoded `Assignment` without its inputs. Empty if a kill arrived and no launch did.
    pub assignment: Arc<[u8]>,
    /// The name of its image's tree in the cache, which must be kept while the task lives.
    pub image_tree: Option<String>,
}

impl TaskRecord {
    pub fn encode(self) -> Vec<u8> {
        let stored = StoredTask {
            resources: self.resources.into(),
            boot_id: self.boot_id,
            cgroups: self.cgroups,
            options: self.options,
            command_pid: self.command_pid,
            started: self.started,
            ended: self.ended,
            unacknowledged: self.unacknowledged.into_iter().map(Into::into).collect(),
            health: self.health,
            setting: self.setting,
            executor: self.executor,
            in_executor: self.in_executor,
            gateway: self.gateway,
            assignment: self.assignment.to_vec(),
            image_tree: self.image_tree,
        };
        stored.encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let stored = StoredTask::decode(bytes).map_err(|error| Invalid::new(error.to_string()))?;
        let unacknowledged = stored.unacknowledged.into_iter().map(TryInto::try_into);
        Ok(Self {
            resources: stored.resources.try_into()?,
            boot_id: stored.boot_id,
            cgroups: stored.cgroups,
            options: stored.options,
            command_pid: stored.command_pid,
            started: stored.started,
            ended: stored.ended,
            unacknowledged: unacknowledged.collect::<Result<_, _>>()?,
            health: stored.health,
            setting: stored.setting,
            executor: stored.executor,
            in_executor: stored.in_executor,
            gateway: stored.gateway,
            assignment: stored.assignment.into(),
            image_tree: stored.image_tree,
        })
    }

    /// Whether the task is an executor with this secret.
    pub fn has_secret(&self, guess: &str) -> bool {
        self.executor.as_ref().is_some_and(|ExecutorRecord { secret, .. }| {
            // Every byte is compared, so that the time taken does not reveal how much was right.
            let difference = secret.bytes().zip(guess.bytes()).fold(0, |sum, (a, b)| sum | (a ^ b));
            difference == 0 && secret.len() == guess.len()
        })
    }
}
