//! The retry policy: whether a task that has ended is run again.
//!
//! | The attempt was | [`submitted`] | [`run`] | [`job`] |
//! |---|---|---|---|
//! | failed, or lost with a silent agent | ends | uses a retry | uses a retry |
//! | killed | ends | ends | uses a retry |
//! | revoked | requeued, if asked | requeued | requeued |
//! | dropped | 5 free reruns in a row | 3 free reruns in a row | always rerun for free |
//! | stopped by a machine's shutdown | ends | requeued | as a crash |
//! | lost in a machine's crash | ends | uses a retry | 3 free reruns, then uses a retry |
//!
//! `allot run` and jobs submit their tasks through the SDK, so each drop that they see stands for
//! six dropped launches.
//!
//! [`submitted`]: RetryPolicy::submitted
//! [`run`]: RetryPolicy::run
//! [`job`]: RetryPolicy::job

use allot_model::{Outcome, Reason, TaskStatus};

/// How an attempt ended, as far as that matters for running it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndCause {
    Succeeded,
    /// It failed, or was lost with an agent that stayed silent, where it may still be running.
    Failed,
    Killed,
    Revoked,
    /// It never started, through no fault of its own.
    Dropped,
    /// Its machine or agent shut down in order, and saw the task exit.
    Shutdown,
    /// Its agent came back without it, so it is dead, but nobody saw it exit.
    Crash,
}

impl EndCause {
    /// `None` if the task has not ended.
    pub fn of(status: &TaskStatus) -> Option<Self> {
        let has_restarted = status.reason == Some(Reason::AgentRestarted);
        let has_exit_status = status.exit_code.is_some() || status.signal.is_some();
        Some(match status.state.outcome()? {
            Outcome::Finished => Self::Succeeded,
            Outcome::Killed => Self::Killed,
            Outcome::Revoked => Self::Revoked,
            Outcome::Dropped => Self::Dropped,
            Outcome::Lost if has_restarted && has_exit_status => Self::Shutdown,
            Outcome::Lost if has_restarted => Self::Crash,
            _ => Self::Failed,
        })
    }
}

/// Counts how the earlier attempts of one task ended. A later attempt compares as greater, except
/// under a policy that does not count drops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempts {
    /// The retries that have been used.
    pub failures: u32,
    /// Revocations, and shutdowns where the policy requeues those.
    pub requeues: u32,
    /// The free reruns that have been used after a crash or shutdown.
    pub interruptions: u32,
    /// Drops in a row since the last attempt that started.
    pub drops: u32,
}

/// What follows the end of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Succeeded,
    /// The task has failed for good.
    Failed,
    /// Run it again at once: the cluster took its resources away, and nothing went wrong.
    Requeue(Attempts),
    /// Run it again. Something went wrong, so prefer another agent.
    Retry(Attempts),
}

impl Decision {
    /// The counts with which the task runs again, if it does.
    pub fn next_attempt(self) -> Option<Attempts> {
        match self {
            Self::Succeeded | Self::Failed => None,
            Self::Requeue(attempts) | Self::Retry(attempts) => Some(attempts),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// How often a failed task runs again.
    pub retries: u32,
    /// Whether a kill counts as a failure. If not, it is final.
    retry_killed: bool,
    requeue_revoked: bool,
    requeue_after_shutdown: bool,
    /// How many crashes or shutdowns use no retry. They are limited because the task may be what
    /// brings the machine down.
    free_interruptions: u32,
    /// How often in a row a dropped task runs again. With `None`, drops are not even counted.
    max_drops: Option<u32>,
}

impl RetryPolicy {
    /// Runs nothing again.
    pub const NEVER: Self = Self {
        retries: 0,
        retry_killed: false,
        requeue_revoked: false,
        requeue_after_shutdown: false,
        free_interruptions: 0,
        max_drops: Some(0),
    };

    /// For [`Framework::submit`](crate::Framework::submit).
    pub fn submitted(requeue: bool) -> Self {
        Self { requeue_revoked: requeue, max_drops: Some(5), ..Self::NEVER }
    }

    /// For `allot run`.
    pub fn run(retries: u32) -> Self {
        Self {
            retries,
            retry_killed: false,
            requeue_revoked: true,
            requeue_after_shutdown: true,
            free_interruptions: 0,
            max_drops: Some(3),
        }
    }

    /// For batch and cron jobs.
    pub fn job(retries: u32) -> Self {
        Self {
            retries,
            retry_killed: true,
            requeue_revoked: true,
            requeue_after_shutdown: false,
            free_interruptions: 3,
            max_drops: None,
        }
    }

    /// Decides what follows an attempt, given the counts with which it started.
    pub fn decide(&self, before: Attempts, cause: EndCause) -> Decision {
        let started = Attempts { drops: 0, ..before };
        let is_requeued = (cause == EndCause::Revoked && self.requeue_revoked)
            || (cause == EndCause::Shutdown && self.requeue_after_shutdown);
        match cause {
            _ if is_requeued => (before.requeues.checked_add(1))
                .map_or(Decision::Failed, |requeues| {
                    Decision::Requeue(Attempts { requeues, ..started })
                }),
            EndCause::Succeeded => Decision::Succeeded,
            EndCause::Revoked => Decision::Failed,
            EndCause::Killed if !self.retry_killed => Decision::Failed,
            EndCause::Dropped => match self.max_drops {
                None => Decision::Retry(before),
                Some(max) if before.drops >= max => Decision::Failed,
                Some(_) => Decision::Retry(Attempts { drops: before.drops + 1, ..before }),
            },
            EndCause::Shutdown | EndCause::Crash
                if before.interruptions < self.free_interruptions =>
            {
                Decision::Retry(Attempts { interruptions: before.interruptions + 1, ..started })
            }
            EndCause::Failed | EndCause::Killed | EndCause::Shutdown | EndCause::Crash => {
                if before.failures < self.retries {
                    Decision::Retry(Attempts { failures: before.failures + 1, ..started })
                } else {
                    Decision::Failed
                }
            }
        }
    }
}
