//! Arrays: tasks that differ only in their index, and that wait as a count.

use std::sync::Arc;

use allot_model::{Indices, Invalid, TaskId};

use crate::{Framework, Task};

/// Names an array by the ids of its tasks: a prefix, the index and a suffix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ArrayId(Arc<(String, String)>);

impl ArrayId {
    /// Fails unless every index makes a valid id.
    pub fn new(prefix: String, suffix: String) -> Result<Self, Invalid> {
        format!("{prefix}{}{suffix}", u64::MAX).parse::<TaskId>()?;
        Ok(Self(Arc::new((prefix, suffix))))
    }

    /// The id of the task at `index`.
    pub fn task_id(&self, index: u64) -> TaskId {
        let (prefix, suffix) = &*self.0;
        format!("{prefix}{index}{suffix}").parse().expect("the longest id was checked")
    }

    /// `template` with the index in its id, at the end of its name, and in `ALLOT_TASK_INDEX`.
    pub fn task(&self, template: &Task, index: u64) -> Task {
        let task = template.clone().id(self.task_id(index));
        task.name(format!("{}{index}", template.name)).env("ALLOT_TASK_INDEX", index.to_string())
    }
}

impl Framework {
    /// As [`submit`](Self::submit) for [each index's task](ArrayId::task), but a task takes memory
    /// only once it is the next to be launched. Only from then on is it among
    /// [`tasks`](Self::tasks).
    ///
    /// If tasks of this array still wait, the indices join them, under their template.
    #[doc(hidden)]
    pub fn submit_array(&self, array: ArrayId, template: Task, indices: Indices) {
        self.shared.change(|state| state.submit_array(array, template, indices));
    }

    /// Takes back the array's tasks that were never given to an offer, and returns their indices.
    /// They get no event.
    #[doc(hidden)]
    pub fn withdraw_array(&self, array: &ArrayId) -> Indices {
        self.shared.change(|state| state.withdraw_array(array))
    }
}
