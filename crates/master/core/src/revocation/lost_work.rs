//! How much running time a fair share may throw away.
//!
//! Work that has run longer than `max_lost_work` is protected. So that this starves nobody, a
//! claimant that holds nothing overrides the protection once it has waited as long as the work had
//! run when its wait began. It then holds something, so each such wait revokes for one task.

use std::time::Duration;

use allot_model::{TaskId, TaskKind, Time};

use crate::Core;
use crate::demands::DemandEntry;

/// A claimant that holds nothing waits no longer than this, however old the work in its way.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// A framework with more live tasks is not searched for those of one demand.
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
    pub fn new(core: &Core, demand: &DemandEntry, has_revocation: bool) -> Self {
        let is_starved = !has_revocation && core.holds_nothing(demand);
        Self {
            max: core.settings.max_lost_work,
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

impl Core {
    /// Since when the task has made progress that revoking it would lose. An executor makes none of
    /// its own.
    pub(crate) fn at_risk_since(&self, id: &TaskId) -> Option<Time> {
        let record = &self.tasks.rows[id].record;
        let executor = record.spec.executor().and_then(|id| self.tasks.rows.get(id));
        let is_covered = executor.is_some_and(|it| it.record.spec.checkpoints);
        crate::agents::at_risk_since(record).filter(|_| !is_covered)
    }

    pub(super) fn loses_too_much(&self, at_risk_since: Option<Time>, now: Time) -> bool {
        at_risk_since.is_some_and(|since| now.since(since) > self.settings.max_lost_work)
    }

    /// Whether the demand has neither a task nor an offer. One framework may serve many jobs, so its
    /// tasks under other keys do not count.
    fn holds_nothing(&self, demand: &DemandEntry) -> bool {
        let framework = &self.frameworks.rows[demand.framework];
        let account = &self.accounts[demand.member];
        let live = || {
            let tasks = framework.tasks.iter().map(|id| &self.tasks.rows[id]);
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
}
