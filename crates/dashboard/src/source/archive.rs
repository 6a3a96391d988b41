//! Reads ended tasks, their summaries and jobs' runs from the archive.
//!
//! Every query runs in the request's own tokio task, so that it counts against the viewer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_master::extension::History;
use allot_proto::v1::{self, HistoryFilter, HistorySummary, ListRunsResponse, PastRun};
use axum::http::StatusCode;

use super::jobs::JobName;
use super::task::Task;
use super::{MIN_TTL, Source};
use crate::request::PageError;

/// An answer is cached for this many times as long as it took, up to `MAX_TTL`.
const TTL_FACTOR: u32 = 10;
const MAX_TTL: Duration = Duration::from_secs(60);
/// A run is looked for by its number among this many pages of 500 runs.
const RUN_PAGES: usize = 20;
/// The owners of a name are looked for among this many of its first tasks, and of its latest.
const OWNER_TASKS: usize = 2000;

/// How long to cache the answer to a query that began at `began`.
pub(super) fn lifetime_since(began: Instant) -> Duration {
    (MIN_TTL + began.elapsed() * TTL_FACTOR).min(MAX_TTL)
}

fn page(size: usize, token: &str) -> v1::Page {
    v1::Page { size: size as u32, token: token.into() }
}

/// One page of ended tasks, the latest first.
pub struct EndedTasks {
    pub tasks: Vec<Task>,
    /// The `before` of the next page.
    pub older: Option<String>,
}

impl Source {
    /// Fails in a cluster that has no archive yet.
    pub(super) fn archive(&self) -> Result<History, PageError> {
        let history = self.leader.history();
        history.map_err(|why| PageError::new(StatusCode::SERVICE_UNAVAILABLE, why.message))
    }

    pub fn has_archive(&self) -> bool {
        self.leader.history().is_ok()
    }

    /// Not cached: a page that refreshes itself must not call this.
    pub async fn ended_tasks(
        &self,
        filter: HistoryFilter,
        most: usize,
        before: &str,
    ) -> Result<EndedTasks, PageError> {
        let request = v1::ListHistoryRequest {
            filter: Some(filter),
            page: Some(page(most, before)),
            latest_first: true,
            live: false,
        };
        let answer = self.archive()?.list(request).await?;
        let tasks = answer.tasks.into_iter().map(Task::try_from).collect::<Result<_, _>>()?;
        Ok(EndedTasks { tasks, older: allot_json::non_empty(answer.next_page_token) })
    }

    /// Whether the archive has a task or a run of the job or framework with this name.
    pub async fn has_history(&self, job: JobName<'_>) -> bool {
        // An empty filter would select every task.
        if job.name.is_empty() {
            return false;
        }
        let name = &job.to_string();
        let make = |_| async {
            let began = Instant::now();
            let filter = HistoryFilter {
                job: job.name.into(),
                principal: job.owner.into(),
                ..Default::default()
            };
            let is_found = !self.ended_tasks(filter, 1, "").await?.tasks.is_empty()
                || !self.past_runs(name, 1, "").await?.runs.is_empty();
            Ok::<_, PageError>((is_found, lifetime_since(began)))
        };
        self.caches.has_history.get(name.into(), make).await.is_ok_and(|it| *it)
    }

    /// Who has had a job or framework with this name, by its latest runs and its first and latest
    /// tasks. Work from before the cluster had credentials has an empty owner.
    pub async fn past_owners(&self, name: &str) -> Result<Arc<BTreeSet<String>>, PageError> {
        let make = |_| async {
            let began = Instant::now();
            let filter = HistoryFilter { job: name.into(), ..Default::default() };
            let archive = self.archive()?;
            let owners = archive.read(move |archive| {
                let runs = archive.runs(&filter.job, &page(0, ""))?.runs;
                let mut owners: BTreeSet<_> = runs.into_iter().map(|it| it.owner).collect();
                for latest_first in [false, true] {
                    let found = archive.history(&filter, &page(OWNER_TASKS, ""), latest_first)?;
                    owners.extend(found.tasks.into_iter().map(|it| it.principal));
                }
                Ok(owners)
            });
            Ok((owners.await?, lifetime_since(began)))
        };
        self.caches.past_owners.get(name.into(), make).await
    }

    pub async fn summary(&self, filter: HistoryFilter) -> Result<Arc<HistorySummary>, PageError> {
        let key = format!("{filter:?}");
        let make = |_| async {
            let began = Instant::now();
            let summary = self.archive()?.read(move |it| it.summary(&filter)).await?;
            Ok((summary, lifetime_since(began)))
        };
        self.caches.summaries.get(key, make).await
    }

    /// One page of a job's ended runs, the latest first. `job` is `OWNER/NAME`, or `NAME` for any
    /// owner's.
    pub async fn past_runs(
        &self,
        job: &str,
        most: usize,
        before: &str,
    ) -> Result<Arc<ListRunsResponse>, PageError> {
        let make = |_| async {
            let began = Instant::now();
            let job = job.to_string();
            let page = page(most, before);
            let runs = self.archive()?.read(move |it| it.runs(&job, &page)).await?;
            Ok((runs, lifetime_since(began)))
        };
        self.caches.runs.get((job.into(), most, before.into()), make).await
    }

    /// The latest ended run with this number. With `started`, the latest that began by then: a job
    /// that is removed and added again counts its runs from 1 again.
    pub async fn past_run(
        &self,
        job: String,
        number: u64,
        started: Option<u64>,
    ) -> Result<Option<PastRun>, PageError> {
        // The archive's page token is the start time of the page's first run.
        let mut token = started.map(|it| it.min(i64::MAX as u64).to_string()).unwrap_or_default();
        let is_wanted = move |it: &PastRun| it.run.as_ref().is_some_and(|it| it.number == number);
        let archive = self.archive()?;
        let found = archive.read(move |archive| {
            for _ in 0..RUN_PAGES {
                let answer = archive.runs(&job, &page(0, &token))?;
                let found = answer.runs.into_iter().find(is_wanted);
                token = answer.next_page_token;
                if found.is_some() || token.is_empty() {
                    return Ok(found);
                }
            }
            Ok(None)
        });
        Ok(found.await?)
    }
}
