//! The roles' shares over the last hour. A new leader starts with an empty history.

use std::collections::VecDeque;
use std::time::Duration;

use allot_model::{RoleName, Time};

pub const INTERVAL: Duration = Duration::from_secs(5);
const SAMPLES: usize = 720;
/// Each sample keeps this many roles, those with the largest shares.
const ROLES: usize = 64;

struct Sample {
    time: Time,
    /// Each role, with its share and fair share.
    roles: Vec<(RoleName, f32, f32)>,
    /// Whether no role was left out. If so, a role that is missing was idle.
    is_whole: bool,
}

#[derive(Default)]
pub struct History(VecDeque<Sample>);

/// A role at one moment. An idle one has no fair share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub time: Time,
    /// `None` where the role was too small to be kept.
    pub share: Option<f64>,
    pub fair_share: Option<f64>,
}

impl History {
    pub fn add(&mut self, time: Time, mut roles: Vec<(RoleName, f64, f64)>) {
        roles.sort_by(|a, b| b.1.total_cmp(&a.1));
        let is_whole = roles.len() <= ROLES;
        let kept = roles.iter().take(ROLES);
        let roles = kept.map(|(role, share, fair)| (role.clone(), *share as f32, *fair as f32));
        if self.0.len() == SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back(Sample { time, roles: roles.collect(), is_whole });
    }

    /// The role's points, oldest first.
    pub fn of(&self, role: &RoleName) -> Vec<Point> {
        let point = |sample: &Sample| {
            let found = sample.roles.iter().find(|it| it.0 == *role);
            Point {
                time: sample.time,
                share: found.map(|it| it.1.into()).or(sample.is_whole.then_some(0.0)),
                fair_share: found.map(|it| it.2.into()),
            }
        };
        self.0.iter().map(point).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_role_is_at_zero_and_one_that_was_left_out_is_unknown() {
        let role = |number: usize| format!("r{number}").parse::<RoleName>().unwrap();
        let mut history = History::default();
        (0..SAMPLES).for_each(|_| history.add(Time::default(), vec![(role(0), 0.5, 0.25)]));
        history.add(Time::default(), Vec::new());
        history.add(Time::default(), (0..=ROLES).map(|n| (role(n), n as f64, 0.0)).collect());
        let points: Vec<_> =
            history.of(&role(0)).iter().map(|it| (it.share, it.fair_share)).collect();
        assert_eq!(
            points[SAMPLES - 3..],
            [(Some(0.5), Some(0.25)), (Some(0.0), None), (None, None)]
        );
    }
}
