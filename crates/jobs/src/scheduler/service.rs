//! Services: keeps each instance running, and replaces instances without taking too many down.
//!
//! A rolling update selects instances a batch at a time. A selected instance runs the new revision.
//! Any other keeps the old one, even if it fails and is restarted during the update.
//!
//! With `stop_first`, an instance gets a new task only when it has none. An unreachable task counts,
//! and the master does not declare it lost.
//!
//! An instance is *serving* while it is running and healthy, and *up* once it has been so for
//! `min_healthy`.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_sdk::{Indices, Outcome, TaskId, Time};

use super::Context;
use super::arrays::Array;
use super::job::{Job, LiveTask, Phase, Series};
use crate::spec::{Service, Trigger};

/// In a drain, the old instance may be stopped once its replacement has been queued for this long.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(2);

/// A service is said to keep failing once an instance has failed this many times in a row.
const KEEPS_FAILING: u32 = 3;

/// How many more instances may be stopped, or started beside the ones that they replace.
struct Budget {
    /// Instances that an update may stop. Those on draining agents count as down already.
    for_updates: i64,
    /// Instances that a drain may stop.
    for_drains: i64,
    /// With `max_down = 0`, replacements that may start while their originals still run.
    surges: i64,
    /// Instances that are serving. A drain stops the last one only once its replacement is up.
    serving: u64,
}

impl LiveTask {
    pub fn is_up(&self, now: Time, policy: Service) -> bool {
        !self.is_stopping
            && self.healthy_since.is_some_and(|since| since + policy.min_healthy <= now)
    }
}

impl Job {
    fn indices(&self, applies: impl Fn(&LiveTask) -> bool) -> Indices {
        let wanted = self.instances_wanted();
        self.tasks
            .values()
            .filter(|it| it.index < wanted && applies(it))
            .map(|it| it.index)
            .collect()
    }

    pub fn instances_up(&self, now: Time, policy: Service) -> Indices {
        self.indices(|it| it.is_up(now, policy))
    }

    pub fn instances_updated(&self, now: Time, policy: Service) -> Indices {
        self.indices(|it| it.is_up(now, policy) && it.series == self.target().generation)
    }

    /// An update that raises the count adds the instances last, because the update itself may free
    /// the resources that they need.
    pub fn instances_wanted(&self) -> u64 {
        let before = self.state.update.as_ref().map_or(u64::MAX, |it| it.from_count);
        if self.is_active() { self.state.count.min(before) } else { 0 }
    }

    fn revision_for(&self, index: u64) -> u64 {
        let update = self.state.update.as_ref().filter(|it| !it.selected.contains(index));
        update.map_or(self.state.revision, |it| it.from)
    }

    /// Whether any of the array's instances should by now run another generation.
    fn is_outdated(&self, array: &Array) -> bool {
        let differs = |revision| self.revisions[&revision].generation != array.generation;
        let Some(update) = &self.state.update else { return differs(self.state.revision) };
        let unselected = array.indices.without(&update.selected).count();
        (unselected != 0 && differs(update.from))
            || (unselected != array.indices.count() && differs(self.state.revision))
    }

    pub fn on_instance_end(&mut self, now: Time, task: &LiveTask, outcome: Outcome) {
        let key = Series::instance(task.index);
        if task.healthy_since.is_some_and(|since| since + self.spec().backoff_reset() <= now) {
            self.backoffs.remove(&key);
        }
        let is_its_fault = matches!(outcome, Outcome::Failed | Outcome::Finished);
        if is_its_fault || outcome == Outcome::Dropped {
            let is_known = self.backoffs.values().any(|it| it.failures >= KEEPS_FAILING);
            self.back_off(now, key.clone());
            if !is_known && self.backoffs[&key].failures == KEEPS_FAILING {
                let what = format!("has failed {KEEPS_FAILING} times in a row");
                let message = format!("instance {} of job {} {what}", task.index, self.name);
                self.notify(Trigger::Failure, message);
            }
        }
        let tolerated = self.spec().service().map_or(0, |it| it.max_failures);
        let is_new = task.series == self.target().generation;
        if let Some(update) = self.state.update.as_mut().filter(|_| is_new && is_its_fault) {
            update.failures += 1;
            if update.failures > tolerated {
                self.give_up_update(self.state.last_failure.clone());
            }
        }
    }

    fn give_up_update(&mut self, why: String) {
        let message =
            format!("revision {} of job {} was rolled back", self.state.revision, self.name);
        self.state.last_failure.clone_from(&why);
        self.notify(Trigger::Failure, message);
        self.roll_back(why);
    }

    /// Cancels the update in progress, and returns to the revision that it started from.
    pub fn roll_back(&mut self, why: String) {
        if let Some(update) = self.state.update.take() {
            let revision = self.state.revision;
            let edits = self.state.edits.iter_mut().filter(|it| it.revision == revision);
            edits.for_each(|it| it.is_abandoned = true);
            self.state.rolled_back = Some((self.state.revision, why));
            self.state.revision = update.from;
            self.state.count = update.from_count;
            self.state.last_failure.clear();
            self.backoffs.clear();
        }
    }

    fn advance_update(&mut self, now: Time) {
        let (Some(policy), Some(mut update)) = (self.spec().service(), self.state.update.clone())
        else {
            return;
        };
        let count = self.instances_wanted();
        let updated = self.instances_updated(now, policy);
        let unfinished = update.selected.without(&updated).first().filter(|&it| it < count);
        if let Some(index) = unfinished {
            let deadline = *self.batch_since.get_or_insert(now) + policy.deadline;
            if now < deadline {
                return self.wake_at(deadline);
            }
            return self.give_up_update(format!(
                "instance {index} was not up within {:?}",
                policy.deadline
            ));
        }
        // Instances that are already down go first, since replacing them costs no availability.
        let up = self.instances_up(now, policy);
        let mut rest: Vec<_> = update.selected.gaps(0..count).flatten().collect();
        rest.sort_by_key(|&index| up.contains(index));
        if rest.is_empty() {
            if !self.spec().differences(&self.revisions[&update.from].spec).is_empty() {
                self.state.previous = Some(update.from);
            }
            self.state.update = None;
            self.batch_since = None;
            let message = format!("job {} is at revision {}", self.name, self.state.revision);
            return self.notify(Trigger::Success, message);
        }
        for index in rest.into_iter().take(policy.batch.try_into().unwrap_or(usize::MAX)) {
            update.selected.insert(index);
            self.backoffs.remove(&Series::instance(index));
        }
        self.state.update = Some(update);
        self.batch_since = Some(now);
        self.wake_at(now + policy.deadline);
    }

    pub fn evaluate_service(&mut self, context: &mut Context) {
        let now = context.now;
        self.advance_update(now);
        let Some(policy) = self.spec().service() else { return };
        let wanted = self.instances_wanted();
        self.withdraw_arrays(context, |job, it| it.indices.end() > wanted || job.is_outdated(it));
        self.stop_tasks(context, |it| it.index >= wanted);
        self.backoffs.retain(|(_, index), _| *index < wanted);

        let slack = |up: Indices| policy.max_down.min(wanted) as i64 - (wanted - up.count()) as i64;
        let serving = self.indices(LiveTask::is_serving);
        let surging = self
            .indices(|it| !it.is_stopping && !it.is_up(now, policy) && serving.contains(it.index));
        let mut budget = Budget {
            for_updates: slack(self.indices(|it| it.is_up(now, policy) && it.drain.is_none())),
            for_drains: slack(self.instances_up(now, policy)),
            surges: policy.batch.min(wanted) as i64 - surging.count() as i64,
            serving: serving.count(),
        };
        let mut by_index = BTreeMap::<u64, Vec<_>>::new();
        self.tasks.iter().for_each(|(id, it)| {
            by_index.entry(it.index).or_default().push((id.clone(), it.clone()))
        });
        // An instance in an array is queued and has no other task, so it needs no evaluation.
        let mut queued = Indices::default();
        self.arrays.values().for_each(|it| queued.insert_all(&it.indices));
        let mut absent = BTreeMap::<u64, Indices>::new();
        for index in queued.gaps(0..wanted).flatten() {
            let tasks = by_index.remove(&index).unwrap_or_default();
            let revision = self.revision_for(index);
            // The tasks of an array are all alike, so they cannot have volumes of their own.
            let is_alike = self.revisions[&revision].spec.message.instance_volumes.is_empty();
            if tasks.is_empty() && is_alike && !self.backoffs.contains_key(&Series::instance(index))
            {
                absent.entry(revision).or_default().insert(index);
            } else {
                self.evaluate_instance(context, policy, index, &tasks, &mut budget);
            }
        }
        for (revision, indices) in absent {
            self.launch_array(context, revision, indices, &Series::default());
        }
        let comes_up =
            self.tasks.values().filter_map(|it| Some(it.healthy_since? + policy.min_healthy));
        if let Some(at) = comes_up.filter(|&at| now < at).min() {
            self.wake_at(at);
        }
    }

    fn evaluate_instance(
        &mut self,
        context: &mut Context,
        policy: Service,
        index: u64,
        tasks: &[(TaskId, LiveTask)],
        budget: &mut Budget,
    ) {
        let now = context.now;
        let revision = self.revision_for(index);
        let generation = self.revisions[&revision].generation;
        // A replacement could start only on the agent that is being drained, which takes no tasks.
        let is_drained = tasks.iter().any(|(_, it)| it.drain.is_some() && !it.is_stopping);
        if is_drained && self.revisions[&revision].spec.is_pinned() {
            return;
        }
        let fit = tasks.iter().filter(|(_, it)| {
            it.series == generation
                && !it.is_stopping
                && it.drain.is_none()
                && it.phase != Phase::Unreachable
        });
        let current = fit.max_by_key(|(_, it)| (it.is_up(now, policy), it.is_serving(), it.phase));
        let is_settled = current.is_some_and(|(_, it)| it.is_up(now, policy));

        // Any other task of this instance is stopped. One that is serving or unreachable stays
        // until `current` is up.
        let mut serving = Vec::new();
        let mut is_vacating =
            tasks.iter().any(|(_, it)| it.is_stopping && it.phase != Phase::Unreachable);
        for (id, task) in tasks
            .iter()
            .filter(|(id, it)| !it.is_stopping && current.is_none_or(|current| current.0 != *id))
        {
            if is_settled || !(task.is_serving() || task.phase == Phase::Unreachable) {
                self.stop_task(context, id);
                is_vacating = true;
            } else if task.is_serving() {
                serving.push((id, task));
            }
        }
        let is_moving = serving.iter().any(|(_, it)| it.drain.is_some());
        let cost = i64::from(serving.iter().any(|(_, it)| it.is_up(now, policy)));
        let may_stop = match current {
            Some((_, waiting)) if is_moving && waiting.phase == Phase::Waiting => {
                let is_patient = now < waiting.since + REPLACEMENT_TIMEOUT;
                if is_patient {
                    self.wake_at(waiting.since + REPLACEMENT_TIMEOUT);
                }
                !is_patient
                    && policy.max_down > 0
                    && budget.for_drains >= cost
                    && budget.serving > 1
            }
            Some(_) => false,
            None if policy.stop_first && !tasks.is_empty() => {
                let allowed = if is_moving { budget.for_drains } else { budget.for_updates };
                !serving.is_empty() && allowed >= cost
            }
            None if serving.is_empty() && is_vacating => false,
            None if serving.is_empty() || is_moving => {
                is_moving.then(|| self.wake_at(now + REPLACEMENT_TIMEOUT));
                return self.launch_instance(context, revision, index);
            }
            None if policy.max_down > 0 => budget.for_updates >= cost,
            None if budget.surges > 0 => {
                budget.surges -= 1;
                return self.launch_instance(context, revision, index);
            }
            None => false,
        };
        if may_stop {
            budget.for_drains -= cost;
            budget.serving = budget.serving.saturating_sub(1);
            let stays = |it: &LiveTask| it.is_up(now, policy) && it.drain.is_none();
            budget.for_updates -= i64::from(serving.iter().any(|(_, it)| stays(it)));
            serving.iter().for_each(|(id, _)| self.stop_task(context, id));
        }
    }

    fn launch_instance(&mut self, context: &mut Context, revision: u64, index: u64) {
        match self
            .backoffs
            .get(&Series::instance(index))
            .map(|it| it.retry_at)
            .filter(|&at| context.now < at)
        {
            Some(at) => self.wake_at(at),
            None => self.launch(context, revision, index, &Series::default()),
        }
    }
}
