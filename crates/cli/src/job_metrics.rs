//! The job scheduler's figures, as metrics for the master's page.

use allot_jobs::{JobFigures, RunFigures};
use allot_master::extension::MetricFamily;
use allot_model::Time;

fn seconds(time: Option<Time>) -> Option<f64> {
    time.map(|it| it.as_micros() as f64 / 1e6)
}

pub fn families(jobs: &[JobFigures]) -> Vec<MetricFamily> {
    // Prometheus sets the label `job` itself.
    let labels = |job: &JobFigures| {
        let scheduled = ("scheduled", job.is_cron.to_string());
        vec![("owner", job.owner.clone()), ("name", job.name.clone()), scheduled]
    };
    let gauge = |name, help, value: fn(&RunFigures) -> Option<f64>| MetricFamily {
        name,
        help,
        is_counter: false,
        series: jobs.iter().filter_map(|job| Some((labels(job), value(&job.runs)?))).collect(),
    };
    let counter = |name, help, value| MetricFamily { is_counter: true, ..gauge(name, help, value) };
    vec![
        gauge("allot_job_last_run_failed", "1 if the job's latest run has failed.", |it| {
            Some(it.last_run_failed.into())
        }),
        counter("allot_job_runs_failed", "Runs that have failed.", |it| {
            Some(it.failed_runs as f64)
        }),
        counter("allot_job_runs_skipped", "Scheduled runs that were skipped.", |it| {
            Some(it.skipped_runs as f64)
        }),
        gauge("allot_job_last_success_timestamp_seconds", "When a run last succeeded.", |it| {
            seconds(it.last_success)
        }),
        gauge("allot_job_last_missed_timestamp_seconds", "When a run was last missed.", |it| {
            seconds(it.last_missed)
        }),
        gauge(
            "allot_job_notification_failed",
            "1 if the latest notification was given up.",
            |it| Some(it.notification_failed.into()),
        ),
    ]
}
