//! How long to wait before dialling a master again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
const FIRST_GENTLE: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(3);

/// Delays that grow to 3 s. Each is drawn from the upper half of its range, so that
/// clients who lost one master together do not all return together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    growth: f64,
    ceiling: Duration,
}

impl Backoff {
    /// Doubles from 50 ms.
    pub fn new() -> Self {
        Self { first: FIRST, growth: 2.0, ceiling: FIRST }
    }

    /// Grows by a quarter from 100 ms. The slow growth lets a client find a newly elected leader
    /// soon after the election ends.
    pub fn gentle() -> Self {
        Self { first: FIRST_GENTLE, growth: 1.25, ceiling: FIRST_GENTLE }
    }

    /// The time to wait after one more failure.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = self.ceiling.mul_f64(self.growth).min(LONGEST);
        delay
    }

    /// Starts over, after a success.
    pub fn reset(&mut self) {
        self.ceiling = self.first;
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_cap_vary_and_start_over() {
        let mut backoff = Backoff::new();
        let delays: Vec<_> = (0..20).map(|_| backoff.next_delay()).collect();
        assert!(delays[0] <= FIRST);
        assert!(delays[10..].iter().all(|delay| (LONGEST / 2..=LONGEST).contains(delay)));
        assert!(delays[10..].iter().any(|&delay| delay != delays[10]));
        backoff.reset();
        assert!(backoff.next_delay() <= FIRST);
    }

    #[test]
    fn gentle_delays_find_a_new_leader_soon_with_few_tries() {
        for _ in 0..1000 {
            let (mut backoff, mut waited, mut tries) = (Backoff::gentle(), Duration::ZERO, 0);
            while waited < Duration::from_millis(1300) {
                (waited, tries) = (waited + backoff.next_delay(), tries + 1);
            }
            assert!(waited < Duration::from_millis(2200) && tries <= 10, "{waited:?}, {tries}");
        }
    }
}
