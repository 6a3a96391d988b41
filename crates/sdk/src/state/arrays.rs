//! The queued tasks of arrays.
//!
//! Only the first queued task of an array exists in the task table and in a queue. The others are a
//! set of indices, which the queue counts. When the first task leaves the queue, the next one is
//! created in its place.

use allot_model::{Indices, TaskId};

use super::State;
use super::queue::Position;
use super::tasks::{Origin, Stage, TrackedTask};
use crate::{ArrayId, Task};

pub(super) struct Array {
    template: Task,
    /// The index of the task that is in the queue.
    first: u64,
    position: Position,
    /// The indices that wait behind `first`.
    rest: Indices,
}

impl State {
    pub fn submit_array(&mut self, id: ArrayId, template: Task, mut indices: Indices) {
        if let Some(array) = self.arrays.get_mut(&id) {
            indices.remove(array.first);
            array.rest.insert_all(&indices);
            let requirements = &array.template.common.requirements;
            return self.demands.queues.set_followers(
                requirements,
                array.position,
                array.rest.count(),
            );
        }
        // Submits tasks until one is queued. If the template is invalid, every task fails here.
        while let Some(first) = indices.pop_first() {
            if self.tasks.contains_key(&id.task_id(first)) {
                continue;
            }
            let task = self.submit(id.task(&template, first));
            if let Some(tracked) = self.tasks.get_mut(&task)
                && let (Stage::Queued, &Origin::Submitted { position, .. }) =
                    (tracked.stage, &tracked.origin)
            {
                tracked.array = Some(id.clone());
                let requirements = &template.common.requirements;
                self.demands.queues.set_followers(requirements, position, indices.count());
                self.arrays.insert(id, Array { template, first, position, rest: indices });
                return;
            }
        }
    }

    pub fn withdraw_array(&mut self, id: &ArrayId) -> Indices {
        let Some(Array { template, first, position, mut rest }) = self.arrays.remove(id) else {
            return Indices::default();
        };
        self.tasks.remove(&id.task_id(first));
        self.demands.queues.dequeue(&template.common.requirements, position);
        rest.insert(first);
        rest
    }

    /// If `leaving` is the first task of an array, creates the next task, queues it if the queue
    /// still exists, and returns its id. The caller then removes `leaving` from the queue.
    pub(super) fn advance_array(&mut self, leaving: &TaskId) -> Option<TaskId> {
        let id = self.tasks.get_mut(leaving)?.array.take()?;
        let array = self.arrays.get_mut(&id)?;
        let next = std::iter::from_fn(|| array.rest.pop_first())
            .map(|index| (index, id.task_id(index)))
            .find(|(_, task)| !self.tasks.contains_key(task));
        let Some((index, next)) = next else {
            self.arrays.remove(&id);
            return None;
        };
        array.first = index;
        array.position = array.position.next();
        let task = id.task(&array.template, index);
        self.demands.queues.enqueue_follower(&task, array.position, &next, array.rest.count());
        let origin = Origin::Submitted { task, position: array.position };
        let mut tracked = TrackedTask::new(next.clone(), origin, Stage::Queued);
        tracked.array = Some(id);
        self.tasks.insert(next.clone(), tracked);
        Some(next)
    }
}
