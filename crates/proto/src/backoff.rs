//! How long to wait before dialling a master again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(3);

/// Delays that double from 50 ms to 3 s. Each is drawn from the upper half of its range, so that
/// clients who lost one master together do not all return together.
#[derive(Clone, Debug)]
pub struct Backoff {
    ceiling: Duration,
}

impl Backoff {
    /// Starts at the shortest delay.
    pub fn new() -> Self {
        Self { ceiling: FIRST }
    }

    /// The time to wait after one more failure.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = (self.ceiling * 2).min(LONGEST);
        delay
    }

    /// Starts over, after a success.
    pub fn reset(&mut self) {
        self.ceiling = FIRST;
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
}
