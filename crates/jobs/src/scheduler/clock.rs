//! The wall clock, which only schedules and the times that people are shown go by.
//!
//! Every `now` in the machine is monotonic, so no step of the wall clock changes a wait.

use std::time::Duration;

use allot_sdk::Time;

/// The two clocks are not read in the same instant, so a smaller difference is no step.
const TOLERANCE: Duration = Duration::from_millis(10);
/// A step forward of more than this may be a mistake.
const JUMP: Duration = Duration::from_secs(60);
/// For this long such a mistake is expected to be corrected.
const CORRECTION_WINDOW: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Copy, Default)]
pub struct WallClock {
    /// The monotonic time and the wall clock's, at the latest step.
    origin: (Time, Time),
    jumped_at: Option<Time>,
}

impl WallClock {
    pub fn at(&self, now: Time) -> Time {
        self.origin.1 + now.since(self.origin.0)
    }

    /// Takes a reading, and says whether the clock has been stepped.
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

    /// Whether it has jumped ahead lately.
    pub fn has_jumped_recently(&self, now: Time) -> bool {
        self.jumped_at.is_some_and(|at| now < at + CORRECTION_WINDOW)
    }
}
