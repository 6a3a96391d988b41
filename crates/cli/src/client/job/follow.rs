//! Waiting for the outcome of a change, with a line for each step on the way.

use std::io;
use std::time::{Duration, Instant};

use allot_sdk::api::JobState;
use allot_sdk::{Operator, RefusalKind, api};
use anyhow::{anyhow, bail};

use super::show::headline;
use crate::client::output;
use crate::failure::escaped;

const POLL: Duration = Duration::from_millis(100);
/// Progress within one state is told at most this often.
const PACE: Duration = Duration::from_secs(1);
/// A job that has not moved for this long is explained.
const STALL: Duration = Duration::from_secs(3);
const MASTER_PATIENCE: Duration = Duration::from_secs(600);
/// A service is tried for ever. Whoever waits for it gives up after this many failures in a row.
const FAILURES: u32 = 3;

/// `None` while the job is on its way to `revision`.
fn outcome(job: &api::JobView, revision: u64, is_stop: bool) -> Option<anyhow::Result<()>> {
    let (name, is_service) = (&job.name, job.kind() == api::JobKind::Service);
    Some(match job.state() {
        JobState::Stopping | JobState::Removing | JobState::RollingBack => return None,
        JobState::Stopped | JobState::Succeeded if is_stop => Ok(()),
        _ if job.rolled_back_revision == revision => Err(anyhow!(
            "revision {revision} of {name} was rolled back, because {}",
            job.rolled_back_because
        )),
        _ if is_service && job.revision != revision => {
            Err(anyhow!("{name} has since been changed, to revision {}", job.revision))
        }
        JobState::Running if is_service => Ok(()),
        JobState::Succeeded | JobState::Scheduled => Ok(()),
        JobState::Stopped | JobState::Blocked => Err(anyhow!(headline(job))),
        JobState::Failed => Err(anyhow!("{}; {}", headline(job), job.last_failure)),
        JobState::Degraded
            if job.instances.iter().any(|it| it.failures >= FAILURES && it.task_id.is_empty()) =>
        {
            Err(anyhow!(
                "{name} keeps failing, and is tried until you stop it; {}",
                job.last_failure
            ))
        }
        _ => return None,
    })
}

/// Fails if the job does. `is_stop` is for a job that was told to stop or to go.
pub async fn until_settled(
    operator: &Operator,
    name: &str,
    revision: u64,
    is_stop: bool,
) -> anyhow::Result<()> {
    let tell = |line: &str| output::bytes(io::stderr(), format!("{}\n", escaped(line)).as_bytes());
    let (mut told, mut told_at, mut is_explained) = (None, Instant::now(), false);
    let mut heard_at = Instant::now();
    loop {
        let job = match operator.job(name).await {
            Ok(job) if job.name == name => job,
            Err(error) if error.is_transient() && heard_at.elapsed() < MASTER_PATIENCE => {
                tokio::time::sleep(PACE).await;
                continue;
            }
            Err(error)
                if !matches!(
                    error.refusal_kind(),
                    Some(RefusalKind::NotFound | RefusalKind::Conflict)
                ) =>
            {
                return Err(error.into());
            }
            // Only other jobs begin with its name.
            _ if is_stop => return output::line(format_args!("{name} is removed")),
            _ => bail!("{name} has been removed"),
        };
        heard_at = Instant::now();
        if let Some(outcome) = outcome(&job, revision, is_stop) {
            return outcome.and_then(|()| output::line(escaped(&headline(&job))));
        }
        let now = (job.state(), headline(&job));
        if told.as_ref().is_none_or(|told: &(JobState, String)| {
            told.0 != now.0 || (*told != now && told_at.elapsed() >= PACE)
        }) {
            tell(&now.1)?;
            (told, told_at, is_explained) = (Some(now), Instant::now(), false);
        } else if told_at.elapsed() >= STALL && !std::mem::replace(&mut is_explained, true) {
            super::why_waiting(operator, &job)
                .await
                .iter()
                .try_for_each(|why| tell(&format!("  {why}")))?;
        }
        tokio::time::sleep(POLL).await;
    }
}
