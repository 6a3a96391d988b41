//! `--wait` for `allot job`: polls a job until a change has succeeded or failed, and prints its
//! progress.

use std::time::{Duration, Instant};

use allot_sdk::api::JobState;
use allot_sdk::{Operator, api};
use anyhow::{anyhow, bail};

use super::show::headline;
use crate::client::output;
use crate::failure::escaped;

const POLL: Duration = Duration::from_millis(100);
/// Progress within one state is printed at most this often.
const PACE: Duration = Duration::from_secs(1);
/// After this long without progress, the reason for the wait is printed.
const STALL: Duration = Duration::from_secs(3);
const MASTER_TIMEOUT: Duration = Duration::from_secs(600);
/// A service retries for ever, so `--wait` gives up after this many failures in a row.
const FAILURES: u32 = 3;

/// What is waited for.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Revision(u64),
    /// The end of a cron job's run.
    Run(u64),
    /// The job has stopped, or has been removed.
    Stopped,
}

/// Whether a batch job's revision was replaced before any index ran under it.
fn was_passed_over(job: &api::JobView, revision: u64) -> bool {
    let mut ran = job.runs.iter().flat_map(allot_jobs::parts).flat_map(|(_, it)| &it.revisions);
    job.work_changed_in_revision > revision && ran.all(|it| it.revision != revision)
}

/// The job's headline, unless that is about another run than the one that was waited for.
fn result_line(job: &api::JobView, goal: Goal) -> String {
    let earlier = job.runs.iter().skip(1).find(|it| goal == Goal::Run(it.number));
    earlier.map_or_else(|| headline(job), |run| allot_jobs::describe_end(&job.name, run))
}

/// `None` while the outcome is still open.
fn outcome(job: &api::JobView, goal: Goal) -> Option<anyhow::Result<()>> {
    let name = &job.name;
    let is_service = job.kind() == api::JobKind::Service;
    let keeps_failing =
        job.instances.iter().any(|it| it.failures >= FAILURES && it.task_id.is_empty());
    let failed = || Err(anyhow!("{}; {}", result_line(job, goal), job.last_failure));
    Some(match (goal, job.state()) {
        (_, JobState::Stopping | JobState::Removing) => return None,
        (Goal::Stopped, JobState::Stopped | JobState::Succeeded) => Ok(()),
        (Goal::Stopped, _) => Err(anyhow!("{name} has been started again")),
        (_, JobState::Stopped | JobState::Blocked) => Err(anyhow!(headline(job))),
        (Goal::Run(number), _) => match job.runs.iter().rfind(|it| it.number >= number)?.state() {
            JobState::Running | JobState::Stopping => return None,
            JobState::Succeeded => Ok(()),
            _ => failed(),
        },
        (_, JobState::RollingBack) if !keeps_failing => return None,
        (Goal::Revision(revision), _) if job.rolled_back_revision == revision => Err(anyhow!(
            "revision {revision} of {name} was rolled back, because {}",
            job.rolled_back_because
        )),
        (Goal::Revision(revision), _) if is_service && job.revision != revision => {
            Err(anyhow!("{name} has since been changed, to revision {}", job.revision))
        }
        (Goal::Revision(revision), JobState::Succeeded) if was_passed_over(job, revision) => {
            Err(anyhow!(
                "revision {revision} of {name} never ran: the job has since been changed, to \
                 revision {}",
                job.revision
            ))
        }
        (_, JobState::Running) if is_service => Ok(()),
        (_, JobState::Succeeded | JobState::Scheduled | JobState::Failing) => Ok(()),
        (_, JobState::Failed) => failed(),
        _ if is_service && keeps_failing && job.update.is_none() => Err(anyhow!(
            "{name} keeps failing, and is retried until you stop it; {}",
            job.last_failure
        )),
        _ => return None,
    })
}

/// Waits for `goal`. Fails if the job fails.
pub async fn until_settled(
    operator: &Operator,
    name: &str,
    owner: &str,
    goal: Goal,
) -> anyhow::Result<()> {
    let tell = |line: &str| output::note(escaped(line));
    let mut told = None;
    let mut told_at = Instant::now();
    let mut is_explained = false;
    let mut told_of_pull = String::new();
    let mut pull_asked_at = Instant::now();
    let mut heard_at = Instant::now();
    loop {
        let job = match operator.job_named(name).await {
            // Once the job is gone, its name may stand for another owner's.
            Ok(Some(job)) if job.owner == owner => job,
            Err(error) if error.is_transient() && heard_at.elapsed() < MASTER_TIMEOUT => {
                tokio::time::sleep(PACE).await;
                continue;
            }
            Err(error) if error.code() != allot_sdk::ErrorCode::AmbiguousName => {
                return Err(error.into());
            }
            _ if goal == Goal::Stopped => return output::line(format_args!("{name} is removed")),
            _ => bail!("{name} has been removed"),
        };
        heard_at = Instant::now();
        if let Some(outcome) = outcome(&job, goal) {
            return outcome.and_then(|()| output::line(escaped(&result_line(&job, goal))));
        }
        let now = (job.state(), headline(&job));
        if told.as_ref().is_none_or(|told: &(JobState, String)| {
            told.0 != now.0 || (*told != now && told_at.elapsed() >= PACE)
        }) {
            tell(&now.1)?;
            told = Some(now);
            told_at = Instant::now();
            is_explained = false;
        } else if told_at.elapsed() >= STALL && pull_asked_at.elapsed() >= STALL {
            pull_asked_at = Instant::now();
            let progress = super::pulls(operator, &job).await;
            if let Some(progress) = progress.filter(|it| *it != told_of_pull) {
                tell(&format!("  {progress}"))?;
                told_of_pull = progress;
                is_explained = true;
            }
        } else if told_at.elapsed() >= STALL && !std::mem::replace(&mut is_explained, true) {
            super::why_waiting(operator, &job)
                .await
                .iter()
                .try_for_each(|why| tell(&format!("  {why}")))?;
        }
        tokio::time::sleep(POLL).await;
    }
}
