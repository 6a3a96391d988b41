//! The operator's calls about jobs.

use allot_model::limits;
use allot_proto::Channel;
use allot_proto::v1::change_job_request::{Change, Remove, Restart, Rollback, Stop};
use allot_proto::v1::jobs_client::JobsClient;

use super::{Operator, Repeat, WAIT_TIMEOUT};
use crate::{Error, api};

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

fn client(channel: Channel) -> JobsClient<Channel> {
    JobsClient::new(channel).max_decoding_message_size(limits::WIRE_BYTES)
}

impl Operator {
    /// Adds a job, or replaces its spec. Returns what changes, once that is stored.
    pub async fn run_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        let send = |channel| async move { client(channel).run_job(request.clone()).await };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
    }

    /// What [`run_job`](Self::run_job) would change, and whether the job's tasks would fit. It
    /// changes nothing.
    pub async fn plan_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        let send = |channel| async move { client(channel).plan_job(request.clone()).await };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
    }

    /// Every job, without its instances.
    pub async fn jobs(&self) -> Result<Vec<api::JobView>, Error> {
        let (mut jobs, mut request) = (Vec::new(), api::ListJobsRequest::default());
        loop {
            let asked = &request;
            let send = |channel| async move { client(channel).list_jobs(asked.clone()).await };
            let page = self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await?;
            jobs.extend(page.jobs);
            if page.next_page_token.is_empty() {
                return Ok(jobs);
            }
            request.page = Some(api::Page { size: 0, token: page.next_page_token });
        }
    }

    /// The job with this name or unique prefix.
    pub async fn job(&self, job: &str) -> Result<api::JobView, Error> {
        let send = |channel| async move {
            client(channel).get_job(api::GetJobRequest { job: job.into() }).await
        };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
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
        let request = &api::ChangeJobRequest { job: job.into(), change: Some(change) };
        let send = |channel| async move { client(channel).change_job(request.clone()).await };
        self.0.call(repeat, WAIT_TIMEOUT, send).await
    }

    /// Where the healthy instances of the service with this name or unique prefix are.
    pub async fn endpoints(&self, job: &str) -> Result<Vec<api::Endpoint>, Error> {
        let send = |channel| async move {
            client(channel).list_endpoints(api::GetJobRequest { job: job.into() }).await
        };
        Ok(self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await?.endpoints)
    }
}
