//! The figures about jobs' runs that the master exports as metrics.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_sdk::Time;

use crate::directory::Directory;

/// The most jobs of one owner that get series, and the most in all.
const OF_ONE_OWNER: usize = 100;
const IN_ALL: usize = 2000;
const PAGE: usize = 1000;

/// How a job's runs and notifications have gone. It is stored, so it survives a change of leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunFigures {
    /// Whether the run that ended last has failed, unless the job has since been stopped.
    pub last_run_failed: bool,
    /// How many times a run has failed.
    pub failed_runs: u64,
    /// How many runs were skipped, for `overlap` or for `missed`.
    pub skipped_runs: u64,
    /// When a run last succeeded.
    pub last_success: Option<Time>,
    /// When a scheduled time last passed without a run of its own.
    pub last_missed: Option<Time>,
    /// Whether the latest notification was given up.
    pub notification_failed: bool,
}

/// One job's [`RunFigures`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JobFigures {
    /// Empty on a master without credentials.
    pub owner: String,
    /// The job's name.
    pub name: String,
    /// Whether it runs on a schedule.
    pub is_cron: bool,
    /// The figures.
    pub runs: RunFigures,
}

/// The cron jobs, and the other jobs that are in trouble. If there are too many, each owner's
/// troubled cron jobs come first, and no owner crowds out another.
pub fn collect(directory: &Directory) -> Vec<JobFigures> {
    let is_troubled = |it: &RunFigures| it.last_run_failed || it.notification_failed;
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    let mut page = directory.page("", PAGE);
    while let Some(last) = page.last().map(|it| it.0.to_string()) {
        for (id, entry) in page.into_iter().filter(|it| it.1.is_cron || is_troubled(&it.1.figures))
        {
            let owner = id.owner.as_ref().map(ToString::to_string).unwrap_or_default();
            let job =
                JobFigures { owner, name: id.name, is_cron: entry.is_cron, runs: entry.figures };
            by_owner.entry(id.owner).or_default().push(job);
        }
        page = directory.page(&last, PAGE);
    }
    let mut ranked = Vec::new();
    for mut jobs in by_owner.into_values() {
        jobs.sort_by_key(|it| Reverse((it.is_cron, is_troubled(&it.runs), it.runs.last_missed)));
        ranked.extend(jobs.into_iter().take(OF_ONE_OWNER).enumerate());
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().take(IN_ALL).map(|(_, job)| job).collect()
}
