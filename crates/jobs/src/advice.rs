//! The commands that a job's owner is likely to need next. `allot job status` and the dashboard
//! show the same ones.

use allot_sdk::api::{JobKind, JobState, JobView};

use crate::parts;

/// Whether someone should look at the job.
pub fn is_in_trouble(job: &JobView) -> bool {
    use JobState::{Blocked, Degraded, Failed, Failing, RollingBack, Unschedulable};
    matches!(job.state(), Blocked | Degraded | Failed | Failing | RollingBack | Unschedulable)
}

/// Each command with what it is for. `name` is how the reader must write the job's name.
pub fn next_commands(job: &JobView, name: &str) -> Vec<(&'static str, String)> {
    let run = job.runs.first();
    let steps = run.map(parts).unwrap_or_default();
    let failed = steps.iter().find_map(|(step, run)| Some((step, run.failed.first()?.first)));
    let mut commands = Vec::new();
    if let Some((step, index)) = failed {
        let step = if step.is_empty() { String::new() } else { format!(" --step {step}") };
        commands.push(("See a failure", format!("allot job logs {name} {index}{step}")));
    }
    let restart = format!("allot job restart {name}");
    match (job.state(), run) {
        (JobState::Failing, Some(run)) if run.steps.is_empty() => {
            commands.push(("Retry failures", format!("{restart} --run {}", run.number)));
        }
        (JobState::Failed | JobState::Failing, _) => commands.push(("Retry failures", restart)),
        (JobState::Stopped, _) => commands.push(("Resume", restart)),
        (JobState::Degraded, _) => {
            commands.push(("See a failure", format!("allot job logs {name}")))
        }
        (JobState::Succeeded, _) => {
            commands.push(("Collect results", format!("allot cp {name}:PATH DIR")));
        }
        (JobState::Scheduled, _) if job.kind() == JobKind::Cron => {
            commands.push(("Run now", restart));
        }
        _ if job.waiting != 0 => {
            commands.push(("See why it waits", format!("allot explain {name}")))
        }
        _ => {}
    }
    commands
}
