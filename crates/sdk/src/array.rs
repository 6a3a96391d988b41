//! Arrays: tasks that differ only in their index. Queued ones take almost no memory.

use std::sync::Arc;

use allot_model::{Indices, Invalid, TaskId};

use crate::{Framework, Task};

/// Identifies an array. The id of each of its tasks is a prefix, the index and a suffix.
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
    /// Like calling [`submit`](Self::submit) with [each index's task](ArrayId::task), except that a
    /// task is created only when it is the next to be launched. Until then it is not listed by
    /// [`tasks`](Self::tasks).
    ///
    /// If the array still has queued tasks, the indices are added to them, and `template` is
    /// ignored.
    #[doc(hidden)]
    pub fn submit_array(&self, array: ArrayId, template: Task, indices: Indices) {
        self.shared.change(|state| state.submit_array(array, template, indices));
    }

    /// Withdraws the array's tasks that have never been launched, and returns their indices. They
    /// get no event.
    #[doc(hidden)]
    pub fn withdraw_array(&self, array: &ArrayId) -> Indices {
        self.shared.change(|state| state.withdraw_array(array))
    }
}
