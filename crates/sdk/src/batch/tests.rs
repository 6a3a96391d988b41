use allot_model::{Outcome, Reason, TaskState, TaskStatus, Time};

use super::EndCause::*;
use super::*;

fn policy(retries: u32) -> Policy {
    let retry = RetryPolicy::job(retries);
    Policy { retry, parallelism: u64::MAX, max_queued: 1000, max_failed: u64::MAX }
}

/// How often a task runs again if every attempt ends the same way, up to 99.
fn reruns(policy: RetryPolicy, cause: EndCause) -> usize {
    let next = |&before: &Attempts| policy.decide(before, cause).next_attempt();
    std::iter::successors(Some(Attempts::default()), next).skip(1).take(99).count()
}

#[test]
fn each_policy_reruns_as_its_table_says() {
    let policies = [
        RetryPolicy::NEVER,
        RetryPolicy::submitted(false),
        RetryPolicy::submitted(true),
        RetryPolicy::run(2),
        RetryPolicy::job(2),
    ];
    for (cause, expected) in [
        (Succeeded, [0, 0, 0, 0, 0]),
        (Failed, [0, 0, 0, 2, 2]),
        (Killed, [0, 0, 0, 0, 2]),
        (Revoked, [0, 0, 99, 99, 99]),
        (Dropped, [0, 5, 5, 3, 99]),
        (Shutdown, [0, 0, 0, 99, 5]),
        (Crash, [0, 0, 0, 2, 5]),
    ] {
        assert_eq!(policies.map(|policy| reruns(policy, cause)), expected, "{cause:?}");
    }
}

#[test]
fn drops_and_revocations_use_no_retry_and_each_attempt_is_greater_than_the_last() {
    let mut attempts = Attempts::default();
    for cause in [Dropped, Dropped, Revoked, Dropped, Dropped, Dropped, Failed, Dropped] {
        let next = RetryPolicy::run(1).decide(attempts, cause).next_attempt().unwrap();
        assert!(next > attempts);
        attempts = next;
    }
    assert_eq!(attempts, Attempts { failures: 1, requeues: 1, interruptions: 0, drops: 1 });
    assert_eq!(RetryPolicy::run(1).decide(attempts, Failed), Decision::Failed);
}

#[test]
fn a_lost_task_was_shut_down_only_if_its_restarted_agent_saw_it_exit() {
    for (reason, signal, expected) in [
        (Reason::AgentRestarted, Some(15), Shutdown),
        (Reason::AgentRestarted, None, Crash),
        (Reason::AgentLost, None, Failed),
    ] {
        let lost = TaskState::Ended(Outcome::Lost);
        let mut status = TaskStatus::new("t".parse().unwrap(), 1, lost, Time::default());
        status.reason = Some(reason);
        status.signal = signal;
        assert_eq!(EndCause::of(&status), Some(expected));
    }
}

#[test]
fn the_next_indices_skip_those_that_are_live_ended_or_backing_off() {
    let mut batch = Batch::new(u64::MAX);
    batch.record_end(&policy(0), 1, Succeeded);
    let load = Load { taken: &Indices::of(2..4), live: 2, queued: 1 };
    let next = |parallelism, max_queued| {
        let policy = Policy { parallelism, max_queued, ..policy(0) };
        batch.next_indices(&policy, load, |index| index != 4)
    };
    assert_eq!(next(5, 1000), [0, 5, 6]);
    assert_eq!(next(1000, 4), [0, 5]);
    assert_eq!(next(1, 1000), [0; 0]);
}

#[test]
fn too_many_failures_abort_a_batch_and_a_reset_runs_only_the_failed_indices_again() {
    let policy = Policy { max_failed: 1, ..policy(1) };
    let idle = Load { taken: &Indices::default(), live: 0, queued: 0 };
    let mut batch = Batch::new(4);
    batch.record_end(&policy, 0, Succeeded);
    for index in [1, 1, 2] {
        batch.record_end(&policy, index, Failed);
    }
    assert_eq!(batch.next_indices(&policy, idle, |_| true), [2, 3]);
    assert_eq!(batch.record_end(&policy, 2, Failed), Decision::Failed);
    assert!(batch.is_aborted && batch.next_indices(&policy, idle, |_| true).is_empty());
    assert_eq!(batch.totals(), (1, 2));
    assert_eq!(batch.all_attempts().count(), 0);

    assert_eq!(batch.reset_failures(None), Indices::of(1..3));
    batch.is_aborted = false;
    assert_eq!(batch.next_indices(&policy, idle, |_| true), [1, 2, 3]);
}

#[test]
fn results_beyond_a_lowered_count_return_when_it_is_raised() {
    let mut batch = Batch::new(2);
    batch.record_end(&policy(0), 0, Succeeded);
    batch.record_end(&policy(0), 1, Failed);
    batch.count = 1;
    assert!(batch.is_complete());
    assert_eq!(batch.totals(), (1, 0));
    batch.count = 3;
    assert!(!batch.is_complete());
    assert_eq!(batch.totals(), (1, 1));
}
