//! Tracks the wall clock, which is used only for cron schedules and for the times shown to users.
//!
//! Every `now` in the scheduler is monotonic, so a step of the wall clock changes no backoff or
//! deadline.

use std::time::Duration;

use allot_sdk::Time;

/// The two clocks are not read in the same instant, so a smaller difference is no step.
const TOLERANCE: Duration = Duration::from_millis(10);
/// A step forward of more than this may be a mistake.
const JUMP: Duration = Duration::from_secs(60);
/// For this long after such a jump, the clock may still be set back.
const CORRECTION_WINDOW: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Copy, Default)]
pub struct WallClock {
    /// The monotonic time and the wall clock's time at the latest step.
    origin: (Time, Time),
    jumped_at: Option<Time>,
}

impl WallClock {
    pub fn at(&self, now: Time) -> Time {
        self.origin.1 + now.since(self.origin.0)
    }

    /// Records a reading of both clocks, and returns whether the wall clock has been stepped.
    pub fn observe(&mut self, now: Time, wall: Time) -> bool {
        let ahead = wall.since(self.at(now));
        let behind = self.at(now).since(wall);
        if ahead > JUMP {
            self.jumped_at = Some(now);
        }
        let is_stepped = ahead.max(behind) > TOLERANCE;
        if is_stepped {
            self.origin = (now, wall);
        }
        is_stepped
    }

    pub fn has_jumped_recently(&self, now: Time) -> bool {
        self.jumped_at.is_some_and(|at| now < at + CORRECTION_WINDOW)
    }
}
