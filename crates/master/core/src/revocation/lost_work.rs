//! How much running time a revocation for a fair share may throw away.
//!
//! A task that has run longer than `--max-lost-work` is protected. So that this starves nobody, a
//! claimant that holds nothing can override the protection by waiting. For example, if the task had
//! run for two hours when the claimant began to wait, the claimant may revoke it two hours later.
//! The claimant then holds something, so each such wait gains it one task.

use std::time::Duration;

use allot_model::{TaskKind, Time};

use crate::state::{DemandEntry, State};

/// A claimant that holds nothing waits at most this long, however old the tasks in its way are.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// Bounds the cost of `holds_nothing`, which looks at each of the framework's tasks.
const MOST_TASKS_SEARCHED: u64 = 1000;

fn before(time: Time, span: Duration) -> Time {
    Time::default() + time.since(Time::default()).saturating_sub(span)
}

/// The limit as it applies to one claimant.
#[derive(Clone, Copy)]
pub(super) struct LossLimit {
    max: Duration,
    /// When the claimant began to wait, if it holds nothing.
    starved_since: Option<Time>,
}

impl LossLimit {
    pub fn new(state: &State, demand: &DemandEntry, has_revocation: bool) -> Self {
        let is_starved = !has_revocation && holds_nothing(state, demand);
        Self {
            max: state.settings().max_lost_work,
            starved_since: is_starved.then(|| demand.unserved_since.max(demand.since)),
        }
    }

    /// Work that was launched before the returned time is protected at `now`.
    pub fn cutoff(&self, now: Time) -> Time {
        match self.starved_since.map(|since| (since, now.since(since))) {
            Some((_, waited)) if waited >= LONGEST_WAIT => Time::default(),
            Some((since, waited)) if waited >= self.max => before(since, waited),
            _ => before(now, self.max),
        }
    }

    /// When the claimant will have waited long enough to override the work's protection.
    pub fn overridden_at(&self, launched_at: Time) -> Option<Time> {
        let wait = |since: Time| since.since(launched_at).max(self.max).min(LONGEST_WAIT);
        self.starved_since.map(|since| since + wait(since))
    }
}

pub(super) fn loses_too_much(state: &State, at_risk_since: Option<Time>, now: Time) -> bool {
    at_risk_since.is_some_and(|since| now.since(since) > state.settings().max_lost_work)
}

/// Whether the demand has neither a task nor an offer. One framework may serve many jobs, so its
/// tasks under other keys do not count.
fn holds_nothing(state: &State, demand: &DemandEntry) -> bool {
    let framework = state.framework(demand.framework);
    let account = state.account(demand.member);
    let live = || {
        let tasks = framework.tasks.iter().map(|id| state.task(id));
        tasks.filter(|it| it.agent.is_some() && it.record.role == account.role)
    };
    let has_only_executors = || live().all(|it| it.record.spec.kind == TaskKind::Executor);
    let has_only_other_tasks = || {
        framework.live_tasks <= MOST_TASKS_SEARCHED
            && live().all(|it| it.record.demand.as_ref() != Some(&demand.spec.key))
    };
    demand.offered == 0
        && (account.used.is_empty()
            || (demand.spec.in_executors && has_only_executors())
            || has_only_other_tasks())
}
