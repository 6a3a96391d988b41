//! The description of a run, and its stored form. It is kept in a note for `allot attach`.

use allot_model::{Constraint, Indices, TaskSpec};
use allot_proto::store::RunDescription;
use allot_sdk::Task;
use allot_sdk::batch::Batch;
use prost::Message;

/// The tasks of a run with several indices have their number in this label, for `allot cp`.
pub const SIZE_LABEL: &str = "run_size";

pub struct RunSpec {
    /// What the tasks have in common. Its name is the run's, if that was given one.
    pub task: TaskSpec,
    pub priority: i32,
    pub constraints: Vec<Constraint>,
    /// The indices go from 0 to below this.
    pub count: u64,
    /// If set, the only indices that run.
    pub indices: Option<Indices>,
    pub retries: u32,
    /// The program has a relative path, and none of the task's files provides it.
    pub program_is_missing: bool,
}

impl RunSpec {
    pub fn name(&self) -> Option<&str> {
        Some(self.task.name.as_str()).filter(|name| !name.is_empty())
    }

    /// How many indices it runs.
    pub fn size(&self) -> u64 {
        self.indices.as_ref().map_or(self.count, Indices::count)
    }

    /// Its progress before any task has ended.
    pub fn new_batch(&self) -> Batch {
        let mut batch = Batch::new(self.count);
        batch.select(self.indices.as_ref());
        batch
    }

    pub fn has_terminal(&self) -> bool {
        matches!(self.task.stdin, allot_model::Stdin::Terminal(_))
    }

    pub fn template(&self) -> Task {
        // The run requeues by itself, so that each try has its own output and a place in the notes.
        let task =
            Task::from_template(self.task.template.clone()).priority(self.priority).requeue(false);
        let task = self
            .indices
            .iter()
            .fold(task, |task, _| task.label(allot_jobs::PARTIAL_RUN_LABEL, "true"));
        let task =
            if self.size() > 1 { task.label(SIZE_LABEL, self.size().to_string()) } else { task };
        self.constraints.iter().cloned().fold(task, Task::constraint)
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { priority, count, retries, program_is_missing, .. } = *self;
        let task = Some(self.task.clone().into());
        let constraints = self.constraints.iter().map(ToString::to_string).collect();
        let indices = self.indices.as_ref().map(Indices::to_lengths).unwrap_or_default();
        RunDescription { task, priority, constraints, count, indices, retries, program_is_missing }
            .encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let RunDescription {
            task,
            priority,
            constraints,
            count,
            indices,
            retries,
            program_is_missing,
        } = RunDescription::decode(bytes).ok()?;
        let task = TaskSpec::try_from(task?).ok()?;
        super::args::name(if task.name.is_empty() { "run" } else { &task.name }).ok()?;
        let constraints = constraints.iter().map(|it| it.parse().ok()).collect::<Option<_>>()?;
        let indices = Some(Indices::from_lengths(&indices, count)?).filter(|it| !it.is_empty());
        Some(Self { task, priority, constraints, count, indices, retries, program_is_missing })
    }
}
