//! The operator's calls about jobs.

use allot_proto::v1::change_job_request::{Change, Remove, Restart, Rollback, Stop};
use allot_proto::v1::jobs_client::JobsClient;

use super::{Operator, Repeat, WAIT_TIMEOUT, all_pages};
use crate::{Error, TaskTemplate, api};

/// What [`Operator::change_job`] does to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobChange {
    /// Sets the job's count.
    Scale(u64),
    /// Replaces a service's instances as an update would. Runs a batch job's failed and unfinished
    /// indices again. Starts a cron job's run now. Resumes a stopped job.
    Restart,
    /// Cancels the update in progress, or else returns to the previous spec.
    Rollback,
    /// Kills its tasks, and keeps the job.
    Stop,
    /// Kills its tasks, and forgets the job once they have ended.
    Remove,
}

impl Operator {
    /// Adds a job, or replaces its spec. Returns what changes, once that is stored.
    pub async fn run_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        self.check_features(request).await?;
        self.wait(rpc!(JobsClient::run_job, request.clone())).await
    }

    /// What [`run_job`](Self::run_job) would change, and whether the job's tasks would fit. It
    /// changes nothing.
    pub async fn plan_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        self.check_features(request).await?;
        self.wait(rpc!(JobsClient::plan_job, request.clone())).await
    }

    async fn check_features(&self, request: &api::RunJobRequest) -> Result<(), Error> {
        let task = request.spec.as_ref().and_then(|spec| spec.task.clone()).unwrap_or_default();
        // The master reports a malformed task.
        let needs = TaskTemplate::try_from(task).map(|task| task.needs()).unwrap_or_default();
        if needs.is_empty() {
            return Ok(());
        }
        Error::unless_known(needs, self.status().await?.features.unwrap_or_default().into())
    }

    /// Every job, without its instances.
    pub async fn jobs(&self) -> Result<Vec<api::JobView>, Error> {
        let fetch = |page| self.wait(rpc!(JobsClient::list_jobs, api::ListJobsRequest { page }));
        all_pages(fetch, |it| (it.jobs, it.next_page_token)).await
    }

    /// The job with this name or unique prefix.
    pub async fn job(&self, job: &str) -> Result<api::JobView, Error> {
        self.wait(rpc!(JobsClient::get_job, api::GetJobRequest { job: job.into() })).await
    }

    /// Scales, restarts, rolls back, stops or removes the job with this full name. Except for
    /// scaling and stopping, it may fail with [`Error::CutOff`].
    pub async fn change_job(&self, job: &str, change: JobChange) -> Result<api::JobView, Error> {
        let (change, repeat) = match change {
            JobChange::Scale(count) => (Change::Scale(count), Repeat::Safe),
            JobChange::Stop => (Change::Stop(Stop {}), Repeat::Safe),
            JobChange::Restart => (Change::Restart(Restart {}), Repeat::Never),
            JobChange::Rollback => (Change::Rollback(Rollback {}), Repeat::Never),
            JobChange::Remove => (Change::Remove(Remove {}), Repeat::Never),
        };
        let request = api::ChangeJobRequest { job: job.into(), change: Some(change) };
        self.0.call(repeat, WAIT_TIMEOUT, rpc!(JobsClient::change_job, request)).await
    }

    /// Where the healthy instances of the service with this name or unique prefix are.
    pub async fn endpoints(&self, job: &str) -> Result<Vec<api::Endpoint>, Error> {
        let request = api::GetJobRequest { job: job.into() };
        Ok(self.wait(rpc!(JobsClient::list_endpoints, request)).await?.endpoints)
    }
}
