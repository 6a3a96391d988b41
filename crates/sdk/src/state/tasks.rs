//! The task table: submitting, killing and withdrawing tasks, and the results of their launches.
//!
//! A task stays in the table until its last event has been delivered to the program.

use std::sync::Arc;

use allot_model::scheduler::{Accept, Call, LaunchResult, TaskRef, Verdict};
use allot_model::{
    AgentId, DemandKey, Invalid, OfferId, Outcome, Reason, TaskId, TaskState, TaskStatus, Time,
};

use super::queue::Position;
use super::{PendingEvent, State};
use crate::batch::Attempts;
use crate::{ArrayId, Event, Task};

const MAX_TASKS: usize = 1_000_000;
/// A rerun's id is the first id, this and a number, so that a successor can tell which task it is.
const RERUN: &str = ".rerun-";

pub(super) struct TrackedTask {
    pub(super) origin: Origin,
    pub(super) stage: Stage,
    /// Set while it is the first queued task of this array.
    pub(super) array: Option<ArrayId>,
    /// The task's id in the cluster, which changes with each rerun.
    pub(super) attempt: TaskId,
    pub(super) agent: Option<AgentId>,
    /// The sequence number and state of this attempt's latest status.
    pub(super) last_status: Option<(u64, TaskState)>,
    pub(super) kill_requested: bool,
    /// It may run to its end, but is never queued again.
    withdrawn: bool,
    pub(super) attempts: Attempts,
    /// The state and health that were last delivered to the program.
    pub(super) delivered: (Option<TaskState>, Option<bool>),
}

pub(super) enum Origin {
    Submitted {
        task: Task,
        position: Position,
    },
    /// The program has launched it on an offer, and the master has not accepted it yet.
    Placed {
        task: Task,
        demand: Option<DemandKey>,
    },
    /// It was placed and accepted, or inherited. The SDK will not launch it again.
    Launched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    Launching(OfferId),
    Launched,
    /// Its last event is queued for the program.
    Ended,
}

impl TrackedTask {
    pub(super) fn new(attempt: TaskId, origin: Origin, stage: Stage) -> Self {
        Self {
            origin,
            stage,
            array: None,
            attempt,
            agent: None,
            last_status: None,
            kill_requested: false,
            withdrawn: false,
            attempts: Attempts::default(),
            delivered: (None, None),
        }
    }

    /// The agents that the next attempt should avoid.
    pub(super) fn agents_to_avoid(&self, outcome: Outcome) -> Vec<AgentId> {
        let earlier = match &self.origin {
            Origin::Submitted { task, .. } | Origin::Placed { task, .. } => &task.avoid[..],
            Origin::Launched => &[],
        };
        let was_ended = matches!(outcome, Outcome::Revoked | Outcome::Killed);
        let own = self.agent.iter().filter(|_| !was_ended);
        crate::task::distinct_agents(own.chain(earlier).cloned())
    }

    pub(super) fn reference(&self) -> TaskRef {
        TaskRef { task: self.attempt.clone(), agent: self.agent.clone() }
    }
}

/// Splits an id in the cluster into the id that the program knows and the number of the rerun.
pub(crate) fn split_attempt(attempt: &TaskId) -> (TaskId, u32) {
    let split = || {
        let (id, rerun) = attempt.as_str().rsplit_once(RERUN)?;
        Some((id.parse().ok()?, rerun.parse().ok()?))
    };
    split().unwrap_or_else(|| (attempt.clone(), 0))
}

/// `None` if the id would be too long.
pub(super) fn next_attempt_id(attempt: &TaskId) -> Option<TaskId> {
    let (id, rerun) = split_attempt(attempt);
    format!("{id}{RERUN}{}", rerun.saturating_add(1)).parse().ok()
}

/// A final status made by the SDK. Its sequence number is 0, so it is not acknowledged.
pub(super) fn local_end(attempt: TaskId, outcome: Outcome, time: Time) -> TaskStatus {
    TaskStatus::new(attempt, 0, TaskState::Ended(outcome), time)
}

fn killed_before_launch(attempt: TaskId, time: Time) -> TaskStatus {
    local_end(attempt, Outcome::Killed, time)
        .because(Reason::KilledByFramework, "killed before it was launched")
}

impl State {
    /// Numbers a task, and gives it an id if it has none.
    pub(super) fn identify(&mut self, task: &mut Task) -> (TaskId, u64) {
        self.counter += 1;
        let id = task.id.get_or_insert_with(|| {
            let id = format!(
                "{:.64}.{:.12}.{}",
                self.info.name.as_str(),
                self.instance.as_str(),
                self.counter
            );
            id.parse().expect("valid names and a number make a valid id")
        });
        (id.clone(), self.counter)
    }

    pub(super) fn check_task(&mut self, id: &TaskId, task: &Task) -> Result<(), Invalid> {
        if split_attempt(id).0 != *id {
            let why = format!("ids that end in {RERUN:?} and a number are reserved for the SDK");
            return Err(Invalid::value("task id", id.as_str(), why));
        }
        // A clone's own name and variables are validated when it is launched.
        if !self.checked.as_ref().is_some_and(|common| Arc::ptr_eq(common, &task.common)) {
            task.spec(id.clone()).validate()?;
            task.common.requirements.validate()?;
            self.check_role(task.common.requirements.role.as_ref())?;
            self.checked = Some(task.common.clone());
        }
        Ok(())
    }

    pub fn submit(&mut self, mut task: Task) -> TaskId {
        let (id, number) = self.identify(&mut task);
        if self.tasks.contains_key(&id) {
            return id;
        }
        let checked = self.check_task(&id, &task).and(super::executors::check_submitted(&task));
        let position = Position::of(number);
        let origin = Origin::Submitted { task, position };
        self.tasks.insert(id.clone(), TrackedTask::new(id.clone(), origin, Stage::Queued));
        if let Err(why) = checked {
            self.refuse_task(id.clone(), &why.to_string());
        } else if let Err(why) = Invalid::unless_within("tasks", self.tasks.len(), MAX_TASKS) {
            let status = local_end(id.clone(), Outcome::Dropped, self.clock.wall);
            self.end(id.clone(), status.with_message(why.to_string()));
        } else if let Origin::Submitted { task, .. } = &self.tasks[&id].origin {
            self.demands.queues.enqueue(task, position, id.clone());
        }
        id
    }

    pub fn kill(&mut self, id: &TaskId) -> bool {
        let Some(tracked) = self.tasks.get_mut(id) else { return false };
        if std::mem::replace(&mut tracked.kill_requested, true) {
            return true;
        }
        let reference = tracked.reference();
        match (tracked.stage, &tracked.origin) {
            (Stage::Queued, Origin::Submitted { task, position }) => {
                let common = task.common.clone();
                let position = *position;
                self.advance_array(id);
                self.demands.queues.dequeue(&common.requirements, position);
                self.end(id.clone(), killed_before_launch(reference.task, self.clock.wall));
            }
            (Stage::Launching(_) | Stage::Launched, _) => self.call(Call::Kill(reference)),
            (Stage::Queued | Stage::Ended, _) => {}
        }
        true
    }

    pub fn withdraw(&mut self, id: &TaskId) -> bool {
        let Some(tracked) = self.tasks.get_mut(id) else { return false };
        tracked.withdrawn = true;
        if tracked.stage == Stage::Queued {
            self.kill(id);
        }
        true
    }

    pub fn task_ids(&self) -> Vec<TaskId> {
        let mut ids: Vec<_> = self.tasks.keys().cloned().collect();
        ids.sort_unstable();
        ids
    }

    pub(super) fn end(&mut self, id: TaskId, status: TaskStatus) {
        if let Some(tracked) = self.tasks.get_mut(&id) {
            tracked.stage = Stage::Ended;
            self.pending_events.push_back(PendingEvent::Status(id, status));
        }
    }

    /// Fails an invalid task. It must not be in a queue.
    pub(super) fn refuse_task(&mut self, id: TaskId, why: &str) {
        let Some(tracked) = self.tasks.get(&id) else { return };
        let status = local_end(tracked.attempt.clone(), Outcome::Failed, self.clock.wall);
        self.finish_launch(&id);
        self.end(id, status.because(Reason::InvalidTask, why));
    }

    /// Records that a placed task's launch can no longer be dropped.
    pub(super) fn finish_launch(&mut self, id: &TaskId) {
        let Some(tracked) = self.tasks.get_mut(id) else { return };
        if let Origin::Placed { demand, .. } = &tracked.origin {
            if let Some(key) = demand {
                self.demands.finish_launch(key, false);
            }
            tracked.origin = Origin::Launched;
        }
    }

    pub(super) fn on_launched(&mut self, offer: OfferId, results: Vec<LaunchResult>) {
        let launches = self.pending_accepts.remove(&offer).unwrap_or_default();
        for (launch, result) in launches.into_iter().zip(results) {
            let (id, _) = split_attempt(&launch.task.id);
            // After a reconnection, an update can overtake the answer to a repeated accept.
            let Some(tracked) = self.tasks.get_mut(&id) else { continue };
            if tracked.stage != Stage::Launching(offer) {
                continue;
            }
            match result.verdict {
                Verdict::Accepted => {
                    tracked.stage = Stage::Launched;
                    self.finish_launch(&id);
                    continue;
                }
                // The demand is declared again only once the program has the task back. A count
                // without this task would make the master rescind the offer for the next try.
                Verdict::Dropped(why) if matches!(tracked.origin, Origin::Placed { .. }) => {
                    self.drop_launch(id, why);
                    continue;
                }
                Verdict::Dropped(why) => self.drop_launch(id, why),
                Verdict::Invalid(why) => self.refuse_task(id, &why),
            }
            if let Some(key) = launch.demand {
                self.demands.redeclare(key);
            }
        }
    }

    /// Handles a launch that did not happen, and whose id is still unused. A submitted task is
    /// queued again, and a placed one goes back to the program.
    pub(super) fn drop_launch(&mut self, id: TaskId, why: String) {
        let Some(tracked) = self.tasks.get_mut(&id) else { return };
        tracked.agent = None;
        match &tracked.origin {
            Origin::Submitted { .. } if tracked.kill_requested || tracked.withdrawn => {
                let status = killed_before_launch(tracked.attempt.clone(), self.clock.wall);
                self.end(id, status);
            }
            Origin::Submitted { task, position } => {
                tracked.stage = Stage::Queued;
                self.demands.queues.enqueue(task, *position, id);
            }
            Origin::Placed { .. } | Origin::Launched => {
                tracked.stage = Stage::Ended;
                self.pending_events.push_back(PendingEvent::LaunchDropped(id, why));
            }
        }
    }

    /// Gives a dropped launch back to the program. Its demand rises only now: if it rose earlier, a
    /// count that the program declared in between would overwrite the rise.
    pub(super) fn deliver_dropped_launch(&mut self, id: TaskId, message: String) -> Option<Event> {
        let tracked = self.tasks.remove(&id)?;
        let Origin::Placed { task, demand } = tracked.origin else { return None };
        if let Some(key) = demand {
            self.demands.finish_launch(&key, !tracked.kill_requested);
            self.demands.redeclare(key);
        }
        Some(if tracked.kill_requested {
            let status = killed_before_launch(id.clone(), self.clock.wall);
            Event::TaskEnded { id, outcome: Outcome::Killed, status, avoid: task.avoid }
        } else {
            Event::LaunchDropped { id, task, message }
        })
    }

    /// Sending an accept again is safe: the master recognises the offer id, and repeats its answer.
    pub(super) fn repeat_accepts(&mut self) {
        for (&offer, launches) in &self.pending_accepts {
            self.calls.push_back(Call::Accept(Accept { offer, launches: launches.clone() }));
        }
    }

    pub(super) fn repeat_kills(&mut self) {
        let is_dying = |task: &&TrackedTask| task.kill_requested && task.stage != Stage::Ended;
        let mut tasks: Vec<_> = self.tasks.values().filter(is_dying).collect();
        tasks.sort_unstable_by_key(|task| &task.attempt);
        self.calls.extend(tasks.into_iter().map(|task| Call::Kill(task.reference())));
    }
}
