//! Cron: when a run begins, if others go on or its time was missed.

use std::time::Duration;

use allot_sdk::Time;
use allot_sdk::api::cron_spec::Overlap;

use super::Turn;
use super::job::Job;
use crate::spec::Cron;

/// A run that is later than this was missed.
const LATE: Duration = Duration::from_secs(60);
const RUNS_AT_ONCE: usize = 10;

impl Job {
    fn open_runs(&self) -> usize {
        self.state.runs.iter().filter(|it| it.ended_at.is_none()).count()
    }

    pub fn review_cron(&mut self, turn: &mut Turn, cron: &Cron) {
        let now = turn.now;
        if self.state.is_stopped {
            (self.state.next_run, self.state.run_is_queued) = (None, false);
        } else if self.state.next_run.is_none_or(|due| due <= now) {
            let due = std::mem::replace(&mut self.state.next_run, cron.schedule.next_after(now));
            let recently = Time::default() + now.since(Time::default()).saturating_sub(LATE);
            let is_timely = || cron.schedule.next_after(recently).is_some_and(|at| at <= now);
            match due {
                Some(_) if cron.skip_missed && !is_timely() => self.state.skipped_runs += 1,
                Some(_) => self.run_is_due(now, cron.overlap),
                None => {}
            }
        }
        self.review_runs(turn, cron.run);
        if self.state.run_is_queued && self.open_runs() == 0 {
            self.state.run_is_queued = false;
            self.begin_run(now);
            self.review_runs(turn, cron.run);
        }
        self.state.next_run.into_iter().for_each(|at| self.wake_at(at));
    }

    pub fn run_is_due(&mut self, now: Time, overlap: Overlap) {
        match (self.open_runs(), overlap) {
            (0, _) | (..RUNS_AT_ONCE, Overlap::Allow) => self.begin_run(now),
            (_, Overlap::Queue | Overlap::Replace) if !self.state.run_is_queued => {
                self.state.run_is_queued = true;
                let open = self.state.runs.iter_mut().filter(|it| it.ended_at.is_none());
                open.for_each(|it| it.is_cancelled |= overlap == Overlap::Replace);
            }
            _ => self.state.skipped_runs += 1,
        }
    }
}
