//! Tells the user why the run's tasks are waiting, and what would let them start.

use std::time::Duration;

use allot_model::FrameworkId;
use allot_sdk::Operator;
use allot_sdk::api::Explanation;
use tokio::time::{Instant, sleep};

use super::console::Console;

/// An explanation makes the master examine every agent, so the pause doubles while the cause stays
/// the same.
const FIRST_PAUSE: Duration = Duration::from_millis(400);
const PAUSE_AFTER_CHANGE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A shorter time without a launch is ordinary queueing.
const MIN_WAIT_TO_REPORT: Duration = Duration::from_secs(1);
/// On a busy cluster the nearest cause changes all the time.
const MIN_REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// Runs until it is dropped.
pub async fn explain(operator: Operator, framework: FrameworkId, console: Console) {
    let mut reporter = Reporter { seen: None, reported: None, pause: FIRST_PAUSE };
    loop {
        sleep(reporter.pause).await;
        // The event loop reports an unreachable master.
        let answer = operator.explain(framework.as_str()).await.ok();
        let why = answer.and_then(|answer| answer.demands.into_iter().next());
        let why = why.filter(|why| why.demand.as_ref().is_some_and(|it| why.offered < it.count));
        if reporter.should_report(why.as_ref(), Instant::now())
            && let Some(why) = why
        {
            // Even with `--quiet`, say so if no agent could ever run the task.
            let say = if why.suitable_agents == 0 { Console::warn } else { Console::note };
            say(&console, &line(&why));
        }
    }
}

fn line(why: &Explanation) -> String {
    let mut line = cause_and_remedy(why);
    // If no agent is suitable, revocation cannot help.
    if why.suitable_agents > 0 && !why.revocation.is_empty() {
        line += &format!("; {}", why.revocation);
    }
    line
}

fn cause_and_remedy(why: &Explanation) -> String {
    let remedy = match why.causes.first() {
        _ if !why.earmarks.is_empty() => "it starts once enough tasks there have ended",
        Some(cause) => &cause.remedy,
        None if why.suitable_agents == 0 => "start one with allot-agent",
        None => return format!("waiting: {}", why.summary),
    };
    format!("waiting: {}; {remedy}", why.summary)
}

/// The cause of a wait without its ages, counts and hostnames, which change while the cause does
/// not.
#[derive(Clone, PartialEq)]
struct Kind {
    fits_nowhere: bool,
    has_earmark: bool,
    /// The kind and the resource of the first cause.
    cause: Option<(i32, String)>,
}

impl Kind {
    fn of(why: &Explanation) -> Self {
        let has_earmark = !why.earmarks.is_empty();
        let cause = why.causes.first().filter(|_| !has_earmark);
        let cause = cause.map(|cause| (cause.kind, cause.resource.clone()));
        Self { fits_nowhere: why.suitable_agents == 0, has_earmark, cause }
    }
}

/// Decides which answers to show, and when to ask again.
struct Reporter {
    seen: Option<Kind>,
    reported: Option<(Kind, Instant)>,
    pause: Duration,
}

impl Reporter {
    fn should_report(&mut self, why: Option<&Explanation>, now: Instant) -> bool {
        let kind = why.map(Kind::of);
        let longest = if kind == self.seen { LONGEST_PAUSE } else { PAUSE_AFTER_CHANGE };
        self.pause = (self.pause * 2).min(longest);
        self.seen.clone_from(&kind);
        let Some((why, kind)) = why.zip(kind) else { return false };
        let stalled = why.since_launch_millis.unwrap_or(why.waited_millis);
        let has_waited = Duration::from_millis(stalled) >= MIN_WAIT_TO_REPORT;
        let differs = self.reported.as_ref().is_none_or(|(reported, when)| {
            *reported != kind
                && (kind.fits_nowhere
                    || reported.fits_nowhere
                    || now >= *when + MIN_REPORT_INTERVAL)
        });
        let should_report = differs && (kind.fits_nowhere || has_waited);
        if should_report {
            self.reported = Some((kind, now));
        }
        should_report
    }
}

#[cfg(test)]
mod tests {
    use allot_sdk::api::{Cause, cause};

    use super::*;

    fn answer(kind: cause::Kind, seconds: u64) -> Explanation {
        Explanation {
            waited_millis: seconds * 1000,
            suitable_agents: 1,
            summary: format!("for {seconds}s so far"),
            causes: vec![Cause { kind: kind.into(), remedy: "wait".into(), ..Default::default() }],
            ..Default::default()
        }
    }

    #[test]
    fn a_cause_is_reported_once_and_polled_less_often_until_it_changes() {
        let mut reporter = Reporter { seen: None, reported: None, pause: FIRST_PAUSE };
        let start = Instant::now();
        let mut hear = |kind, seconds| {
            let now = start + Duration::from_secs(seconds);
            (reporter.should_report(Some(&answer(kind, seconds)), now), reporter.pause)
        };
        let reported = (0..100).filter(|&seconds| hear(cause::Kind::Offered, seconds).0);
        assert_eq!(reported.collect::<Vec<_>>(), [1]);
        assert_eq!(hear(cause::Kind::Offered, 100), (false, LONGEST_PAUSE));
        assert_eq!(hear(cause::Kind::Busy, 130), (true, PAUSE_AFTER_CHANGE));
        assert_eq!(hear(cause::Kind::Offered, 133), (false, PAUSE_AFTER_CHANGE));
        assert_eq!(line(&answer(cause::Kind::Busy, 2)), "waiting: for 2s so far; wait");
    }
}
