//! Detects that the engine has not run, because its process was stopped or its machine suspended.

use std::time::{Duration, SystemTime};

use allot_model::Time;

/// A shorter gap is ordinary scheduling delay.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct PauseDetector {
    threshold: Duration,
    /// The last check by both clocks, because the monotonic clock stops during a suspend. Setting
    /// the wall clock forward then looks like a pause, which only extends timeouts.
    last: (Time, SystemTime),
}

impl PauseDetector {
    pub(crate) fn new(heartbeat_interval: Duration, now: Time, wall: SystemTime) -> Self {
        Self { threshold: heartbeat_interval.min(PAUSE), last: (now, wall) }
    }

    /// The longest that the engine may sleep without that looking like a pause.
    pub(crate) fn longest_sleep(&self) -> Duration {
        self.threshold / 2
    }

    /// The time since the last check, if that is long enough to be a pause.
    pub(crate) fn check(&mut self, now: Time, wall: SystemTime) -> Option<Duration> {
        let (then, wall_then) = std::mem::replace(&mut self.last, (now, wall));
        let gap = now.since(then).max(wall.duration_since(wall_then).unwrap_or_default());
        (gap > self.threshold).then_some(gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_on_either_clock_is_a_pause_and_a_clock_set_back_is_none() {
        let span = Duration::from_secs;
        let mut watch = PauseDetector::new(span(5), Time::default(), SystemTime::UNIX_EPOCH);
        let mut check = |now, wall| {
            watch.check(Time::default() + span(now), SystemTime::UNIX_EPOCH + span(wall))
        };
        assert_eq!(check(1, 1), None);
        assert_eq!(check(91, 91), Some(span(90)));
        assert_eq!(check(91, 691), Some(span(600)));
        assert_eq!(check(92, 5), None);
        assert_eq!(check(99, 0), Some(span(7)));
    }
}
