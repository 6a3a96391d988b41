//! Runs: each index is tried until it succeeds or has spent its retries, and then never again.

use std::collections::BTreeSet;

use allot_sdk::{Indices, Outcome, Reason, Time};

use super::Context;
use super::job::{Job, Phase, Revision, TaskName};
use super::run::{Run, UNKNOWN_REVISION};
use crate::spec::{Batch, Kind};

/// The most tasks of a run that wait for room or for a retry. The other indices are only a range.
const WINDOW: usize = 1000;
/// So many restarts of its machine spend none of an index's retries. More do, because the task may
/// be what brings the machine down.
const INTERRUPTIONS: u32 = 3;

impl Job {
    pub fn begin_run(&mut self, wall: Time) {
        let number = self.state.runs.last().map_or(1, |it| it.number + 1);
        self.state.runs.push(Run {
            number,
            count: self.state.count,
            started_at: wall,
            ..Run::default()
        });
    }

    /// Has a batch job run again if it has succeeded, and no index took up its changed work.
    pub fn queue_run_for_new_work(&mut self) -> bool {
        let work = self.target().work;
        let is_needed = matches!(self.spec().kind, Kind::Batch(_))
            && self.latest_run().is_some_and(|it| it.predates(work) && it.has_succeeded());
        if is_needed {
            self.state.run_is_queued = true;
            // It waits for the jobs in `after` again.
            self.state.has_started = false;
        }
        is_needed
    }

    /// Whether a batch job's work was changed after every index of its open run had started.
    pub fn needs_another_run(&self) -> bool {
        let is_batch = matches!(self.spec().kind, Kind::Batch(_));
        let open = self.latest_run().filter(|it| is_batch && it.ended_at.is_none());
        open.filter(|it| it.predates(self.target().work)).is_some_and(|run| {
            let mut taken = run.ended.clone();
            for task in self.tasks.values() {
                if task.series == run.number && task.phase != Phase::Waiting && !task.is_stopping {
                    taken.insert(task.index);
                }
            }
            taken.next_absent(0) >= run.count
        })
    }

    pub fn on_index_end(
        &mut self,
        now: Time,
        task: &TaskName,
        outcome: Outcome,
        reason: Option<Reason>,
    ) {
        let Some(policy) = self.spec().batch() else { return };
        let is_batch = matches!(self.spec().kind, Kind::Batch(_));
        let work = self.target().work;
        // A revision that is forgotten lies at least two edits back.
        let may_be_mended = task.revision != UNKNOWN_REVISION
            && self.revisions.get(&task.revision).is_none_or(|it| self.spec().may_mend(&it.spec));
        let run = self.state.runs.iter_mut().find(|it| it.number == task.series);
        let Some(run) = run.filter(|it| it.totals.is_none() && !it.ended.contains(task.index))
        else {
            return;
        };
        let key = (task.series, task.index);
        if !matches!(outcome, Outcome::Finished | Outcome::Dropped) {
            // The edit has not had its try, as it would had the index failed before it.
            let is_outdated = is_batch && may_be_mended;
            // Its agent says that it is dead. One on a silent agent may still be running.
            let is_interrupted = outcome == Outcome::Lost && reason == Some(Reason::AgentRestarted);
            let attempts = run.attempts.entry(task.index).or_default();
            // After a failover, an end may be heard of again.
            let is_new = std::mem::replace(&mut attempts.last_tag, task.tag.into()) != task.tag;
            if is_new && is_interrupted && attempts.interruptions < INTERRUPTIONS {
                attempts.interruptions += 1;
            } else if is_new && !is_outdated {
                attempts.failures = attempts.failures.saturating_add(1);
                if attempts.failures > policy.retries {
                    run.failed.insert(task.index);
                    run.is_given_up |= run.has_more_failed_than(policy.max_failed);
                }
            }
        }
        let has_ended = outcome == Outcome::Finished || run.failed.contains(task.index);
        if has_ended {
            run.ended.insert(task.index);
            run.revision_progress(task.revision, work).ended.insert(task.index);
            run.attempts.remove(&task.index);
        }
        self.saved.unsaved.add(run, task.index, task.revision);
        if has_ended {
            self.backoffs.remove(&key);
        } else {
            self.back_off(now, key);
        }
    }

    pub fn evaluate_runs(&mut self, context: &mut Context, policy: Batch) {
        const HISTORY: usize = 10;
        for at in 0..self.state.runs.len() {
            if self.state.runs[at].ended_at.is_none() {
                self.evaluate_run(context, policy, at);
            }
        }
        let open: BTreeSet<_> =
            self.state.runs.iter().filter(|it| it.ended_at.is_none()).map(|it| it.number).collect();
        self.withdraw_arrays(context, |_, it| !open.contains(&it.series));
        self.stop_tasks(context, |it| !open.contains(&it.series));
        self.backoffs.retain(|(run, _), _| open.contains(run));

        let runs = &mut self.state.runs;
        for run in
            runs.iter_mut().rev().skip(1).filter(|it| it.ended_at.is_some() && it.totals.is_none())
        {
            run.compact();
        }
        while runs.len() > HISTORY + open.len()
            && let Some(oldest) = runs.iter().position(|it| it.ended_at.is_some())
        {
            runs.remove(oldest);
        }
    }

    fn evaluate_run(&mut self, context: &mut Context, policy: Batch, at: usize) {
        let now = context.now;
        let Revision { generation, work, .. } = *self.target();
        self.state.runs[at].is_cancelled |= self.state.is_stopped;
        let run = &self.state.runs[at];
        let (number, count) = (run.number, run.count);
        let must_stop = run.is_cancelled || run.is_given_up;
        let is_complete = run.ended.next_absent(0) >= count;
        let is_over = must_stop || is_complete || run.has_more_failed_than(policy.max_failed);
        // Those that wait go first, or they would start in the room that the others leave.
        self.withdraw_arrays(context, |_, it| {
            it.series == number
                && (is_over || it.generation != generation || it.indices.end() > count)
        });
        self.stop_tasks(context, |it| {
            it.series == number && (must_stop || (is_complete && it.index < count))
        });
        // An edit never stops a task that has been launched.
        self.withdraw_tasks(context, |it| {
            let is_outdated = it.generation.is_some_and(|it| it != generation);
            it.series == number && (is_over || is_outdated || it.index >= count)
        });
        let own = || self.tasks.values().filter(|it| it.series == number);
        let arrays = || self.arrays.values().filter(|it| it.series == number);
        let live_revisions = own().map(|it| it.revision).chain(arrays().map(|it| it.revision));
        self.state.runs[at].trim_revisions(&live_revisions.collect());
        let mut busy: Indices = own().map(|it| it.index).collect();
        arrays().for_each(|it| busy.insert_all(&it.indices));
        if is_over {
            self.state.runs[at].ended_at = busy.is_empty().then_some(context.wall());
            return;
        }
        let waiting = own().filter(|it| it.phase == Phase::Waiting).count()
            + arrays().map(|it| it.indices.count() as usize).sum::<usize>();
        let room = policy.parallelism.saturating_sub(busy.count());
        let room = usize::try_from(room).unwrap_or(usize::MAX);
        let idle = self.state.runs[at].ended.gaps(0..count).flat_map(|it| busy.gaps(it)).flatten();
        let retry_at = |index| {
            self.backoffs.get(&(number, index)).map(|it| it.retry_at).filter(|&at| now < at)
        };
        let next: Vec<_> = idle
            .take(WINDOW.saturating_sub(waiting))
            .map(|index| (index, retry_at(index)))
            .collect();
        if let Some(at) = next.iter().filter_map(|&(_, at)| at).min() {
            self.wake_at(at);
        }
        let mut first_tries = Indices::default();
        for (index, _) in next.into_iter().filter(|(_, at)| at.is_none()).take(room) {
            self.state.runs[at].revision_progress(self.state.revision, work);
            if self.backoffs.contains_key(&(number, index)) {
                self.launch(context, self.state.revision, index, Some(number));
            } else {
                first_tries.insert(index);
            }
        }
        self.launch_array(context, self.state.revision, first_tries, Some(number));
    }
}
