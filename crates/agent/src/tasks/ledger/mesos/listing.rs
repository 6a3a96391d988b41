//! What the ledger shows of its Mesos tasks and their sandboxes, and its counts of all tasks.

use allot_model::{Outcome, TaskId, TaskStatus};

use super::Books;
use crate::runtime::usage::Subject;
use crate::tasks::gateway_types::{Container, Counts, Sandbox, Task};
use crate::tasks::ledger::Ledger;
use crate::tasks::state::TaskRecord;

/// Sandboxes of ended commands and executors that can still be found.
const PAST_SANDBOXES: usize = 1000;

/// Of a Mesos command or executor that has started.
fn sandbox(id: &TaskId, record: &TaskRecord) -> Option<Sandbox> {
    let mesos = record.mesos.as_ref().filter(|_| record.guest.is_none())?;
    Some(Sandbox {
        id: id.clone(),
        framework: mesos.framework.clone(),
        executor: mesos.executor_id.clone(),
        principal: mesos.principal.clone(),
        uid: mesos.uid,
        has_ended: record.ended,
    })
}

fn task(record: &TaskRecord, is_doomed: bool) -> Option<Task> {
    let mesos = record.mesos.as_ref()?;
    Some(Task {
        id: mesos.task_id.clone(),
        name: mesos.name.clone(),
        resources: record.resources.clone(),
        has_started: record.started,
        is_doomed,
    })
}

impl Books {
    /// The ledger is about to forget the task.
    pub fn remember(&mut self, id: &TaskId, record: &TaskRecord) {
        self.past.extend(sandbox(id, record));
        if self.past.len() > PAST_SANDBOXES {
            self.past.pop_front();
        }
    }

    pub fn count(&mut self, record: &TaskRecord, status: &TaskStatus) {
        *match status.state.outcome() {
            None => return,
            Some(_) if record.executor.is_some() => &mut self.ends.executors_ended,
            Some(Outcome::Finished) => &mut self.ends.finished,
            Some(Outcome::Failed) => &mut self.ends.failed,
            Some(Outcome::Killed) => &mut self.ends.killed,
            Some(_) => &mut self.ends.lost,
        } += 1;
    }
}

impl Ledger {
    /// Those whose task has ended come first, oldest first.
    pub fn mesos_sandboxes(&self) -> Vec<Sandbox> {
        let past = self.mesos.past.iter().filter(|it| self.retired_ids.contains(&it.id)).cloned();
        let held = self.tasks.iter().filter_map(|(id, task)| sandbox(id, &task.record));
        let mut all: Vec<_> = past.chain(held).collect();
        all.sort_by_key(|it| !it.has_ended);
        all
    }

    /// The live ones, each with the means to measure it if it runs.
    pub fn mesos_containers(&self) -> Vec<(Container, Option<Subject>)> {
        let live = self.tasks.iter().filter(|(_, task)| !task.record.ended);
        let containers = live.filter_map(|(id, held)| {
            let (record, sandbox) = (&held.record, sandbox(id, &held.record)?);
            let (mut resources, mut tasks) = (record.resources.clone(), Vec::new());
            match self.executors.live.get(id) {
                Some(host) => {
                    let guests = host.guests.iter();
                    tasks.extend(
                        guests.filter_map(|(id, guest)| {
                            task(&self.tasks.get(id)?.record, guest.doomed)
                        }),
                    );
                    tasks.iter().for_each(|task| resources += &task.resources);
                }
                None => tasks.extend(task(record, held.doomed)),
            }
            let subject = record.leader.map(|leader| Subject {
                id: id.clone(),
                cgroups: record.cgroups.clone(),
                leader: Some(leader),
                disk_bytes: None,
            });
            let (description, is_executor) = (self.description_of(id), record.executor.is_some());
            Some((Container { sandbox, is_executor, description, resources, tasks }, subject))
        });
        containers.collect()
    }

    pub fn counts(&self) -> Counts {
        let mut counts = self.mesos.ends.clone();
        for (id, task) in self.tasks.iter().filter(|(_, task)| !task.record.ended) {
            counts.used += task.record.resources.amounts();
            *match self.executors.live.get(id) {
                None if task.record.started => &mut counts.running,
                None => &mut counts.staging,
                Some(host) if task.doomed || host.shutdown.is_some() => {
                    &mut counts.executors_ending
                }
                Some(host) if host.subscribed => &mut counts.executors_subscribed,
                Some(_) => &mut counts.executors_unsubscribed,
            } += 1;
        }
        counts
    }
}
