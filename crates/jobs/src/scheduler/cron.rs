//! Cron jobs: when a run begins, including when runs overlap, a time was missed, or the clock is
//! set.

use std::time::Duration;

use allot_sdk::Time;
use allot_sdk::api::cron_spec::Overlap;

use super::Context;
use super::job::{Job, Phase};
use super::run::Run;
use crate::spec::{Cron, Trigger};

/// A scheduled time that is further in the past than this counts as missed.
const LATE: Duration = Duration::from_secs(60);
/// As in Vixie cron, setting the clock back by less than this does not repeat a run at a fixed
/// time.
const CORRECTION: Duration = Duration::from_secs(3 * 3600);
const RUNS_AT_ONCE: usize = 10;

impl Job {
    fn open_runs(&self) -> usize {
        self.state.runs.iter().filter(|it| it.ended_at.is_none()).count()
    }

    pub fn evaluate_cron(&mut self, context: &mut Context, cron: &Cron) {
        let wall = context.wall();
        if self.state.is_stopped {
            self.forget_schedule();
            self.state.run_is_queued = false;
        } else {
            if let Some(due) = self.state.next_run.take_if(|due| *due <= wall) {
                self.on_due(context, cron, due);
            }
            self.plan_next_run(context, cron);
        }
        self.evaluate_runs(context);
        if self.state.run_is_queued && self.open_runs() == 0 {
            self.state.run_is_queued = false;
            self.begin_run(wall);
            self.evaluate_runs(context);
        }
        if let Some(at) = self.state.next_run {
            self.wake_at(context.now + at.since(wall));
        }
    }

    pub fn forget_schedule(&mut self) {
        self.state.next_run = None;
        self.state.last_due = None;
        self.next_run_before_step = None;
    }

    /// Computes the next run from the present clock, since an earlier plan may come from a wrong
    /// clock.
    fn plan_next_run(&mut self, context: &Context, cron: &Cron) {
        let wall = context.wall();
        let is_fixed = cron.schedule.is_at_fixed_times();
        let memory = if is_fixed { CORRECTION } else { LATE };
        self.state.last_due.take_if(|due| due.since(wall) > memory);
        let mut next = cron.schedule.next_after(wall);
        if let Some(done) = self.state.last_due.filter(|&done| wall < done)
            && (is_fixed || next == Some(done))
        {
            next = cron.schedule.next_after(done);
        }
        let before = std::mem::replace(&mut self.state.next_run, next);
        if next < before && !context.clock.has_jumped_recently(context.now) {
            self.next_run_before_step = self.next_run_before_step.or(before);
        }
    }

    fn on_due(&mut self, context: &Context, cron: &Cron, due: Time) {
        let wall = context.wall();
        let has_jumped = context.clock.has_jumped_recently(context.now);
        let is_late = wall.since(due) > LATE;
        // If the clock was set back and has now been corrected, no run was missed.
        let planned = self.next_run_before_step.take();
        if is_late && has_jumped && planned.is_some() && planned == cron.schedule.next_after(wall) {
            return;
        }
        self.state.last_due = Some(due).filter(|_| !is_late && !has_jumped);
        let recently = Time::default() + wall.since(Time::default()).saturating_sub(LATE);
        if cron.skip_missed && cron.schedule.next_after(recently).is_none_or(|at| wall < at) {
            return self.skip_run(wall);
        }
        if is_late && cron.schedule.next_after(due).is_some_and(|at| at <= wall) {
            // One run stands in for several.
            self.state.last_missed = Some(wall);
        }
        // A run that began while the clock was ahead must not cause this one to be skipped.
        let is_from_the_future = |run: &Run| run.ended_at.is_none() && due <= run.started_at;
        let must_wait =
            cron.overlap == Overlap::Skip && self.state.runs.iter().any(is_from_the_future);
        self.run_is_due(wall, if must_wait { Overlap::Queue } else { cron.overlap });
    }

    pub fn run_is_due(&mut self, wall: Time, overlap: Overlap) {
        match overlap {
            _ if self.has_room_for_run(overlap) => self.begin_run(wall),
            Overlap::Queue | Overlap::Replace if !self.state.run_is_queued => {
                self.state.run_is_queued = true;
                let open = self.state.runs.iter_mut().filter(|it| it.ended_at.is_none());
                open.for_each(|it| it.is_cancelled |= overlap == Overlap::Replace);
            }
            _ => self.skip_run(wall),
        }
    }

    fn skip_run(&mut self, wall: Time) {
        // A run that gets no resources would otherwise block the schedule for ever, and never fail.
        let is_stuck =
            self.waiting_tasks() != 0 && self.tasks.values().all(|it| it.phase == Phase::Waiting);
        let open = self.state.runs.iter().find(|it| is_stuck && it.ended_at.is_none());
        if let Some(run) = open.filter(|it| self.state.last_missed <= Some(it.started_at)) {
            let message = format!(
                "a run of job {} was skipped, because run {} is still waiting for resources",
                self.name, run.number
            );
            self.notify(Trigger::Failure, message);
        }
        self.state.skipped_runs += 1;
        self.state.last_missed = Some(wall);
    }

    /// Whether a run that has ended may go on beside those that are open.
    pub fn has_room_for_run(&self, overlap: Overlap) -> bool {
        matches!((self.open_runs(), overlap), (0, _) | (..RUNS_AT_ONCE, Overlap::Allow))
    }
}
