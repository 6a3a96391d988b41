//! The operator's calls about jobs.

use allot_proto::v1::change_job_request::{Change, Remove, Restart, Rollback, Stop};
use allot_proto::v1::jobs_client::JobsClient;

use super::{Operator, Repeat, WAIT_TIMEOUT, all_pages};
use crate::{Error, ErrorCode, Refusal, RefusalKind, TaskTemplate, api};

/// What [`Operator::change_job`] does to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobChange {
    /// Sets the job's count.
    Scale(u64),
    /// Replaces a service's instances as an update would. Runs a batch job's failed and unfinished
    /// indices again. Starts a cron job's run now, or resumes a pipeline's failed run. Resumes a
    /// stopped job.
    Restart,
    /// Runs the failed and unfinished indices of a cron job's run with this number.
    ResumeRun(u64),
    /// Cancels the update in progress, or else returns to the previous spec.
    Rollback,
    /// Kills its tasks, and keeps the job.
    Stop,
    /// Kills its tasks, and forgets the job once they have ended.
    Remove,
}

impl Operator {
    /// Adds a job, or replaces its spec. Returns what changes, once that is stored. With `again`,
    /// it may fail with [`Error::CutOff`].
    pub async fn run_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        self.check_features(request).await?;
        let repeat = if request.again { Repeat::Never } else { Repeat::Safe };
        self.0.call(repeat, WAIT_TIMEOUT, rpc!(JobsClient::run_job, request.clone())).await
    }

    /// What [`run_job`](Self::run_job) would change, and whether the job's tasks would fit. It
    /// changes nothing.
    pub async fn plan_job(&self, request: &api::RunJobRequest) -> Result<api::JobPlan, Error> {
        self.check_features(request).await?;
        self.wait(rpc!(JobsClient::plan_job, request.clone())).await
    }

    /// An older master would ignore the fields that it does not know.
    async fn check_features(&self, request: &api::RunJobRequest) -> Result<(), Error> {
        let Some(spec) = &request.spec else { return Ok(()) };
        let is_plain = spec.steps.is_empty()
            && spec.indices.is_empty()
            && spec.on_failure.is_none()
            && spec.on_success.is_none()
            && !request.again
            && request.owner.is_empty();
        if !is_plain
            && let Err(error) = self.job_definition("", None).await
            && error.code() == ErrorCode::Unsupported
        {
            let why = "this master runs release 0.1, which has no steps, indices, notifications, \
                       --again, --owner or --detach; upgrade the masters";
            return Err(Refusal::new(RefusalKind::Conflict, why).with_code(error.code()).into());
        }
        // The master reports a malformed task.
        let task = TaskTemplate::try_from(spec.task.clone().unwrap_or_default());
        let needs = task.map(|task| task.needs()).unwrap_or_default();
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

    /// The job with this name or unique prefix. Here and below, `OWNER/NAME` names that owner's
    /// job, and a plain name is the caller's own job or else the only one of that name.
    pub async fn job(&self, job: &str) -> Result<api::JobView, Error> {
        let request = api::GetJobRequest { job: job.into(), exact: false };
        self.wait(rpc!(JobsClient::get_job, request)).await
    }

    /// The job with exactly this name, if there is one.
    pub async fn job_named(&self, job: &str) -> Result<Option<api::JobView>, Error> {
        let request = api::GetJobRequest { job: job.into(), exact: true };
        match self.wait(rpc!(JobsClient::get_job, request)).await {
            Ok(view) => Ok(Some(view).filter(|it| job.rsplit('/').next() == Some(&it.name))),
            Err(error) if error.refusal_kind() == Some(RefusalKind::NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The stored description of the job with this name or unique prefix, as a job file. Without
    /// `revision`, the present one.
    pub async fn job_definition(
        &self,
        job: &str,
        revision: Option<u64>,
    ) -> Result<api::JobDefinition, Error> {
        let request = api::ShowJobRequest { job: job.into(), revision };
        self.wait(rpc!(JobsClient::show_job, request)).await
    }

    /// Scales, restarts, rolls back, stops or removes the job with this full name. Except for
    /// scaling and stopping, it may fail with [`Error::CutOff`].
    pub async fn change_job(&self, job: &str, change: JobChange) -> Result<api::JobView, Error> {
        let (change, repeat) = match change {
            JobChange::Scale(count) => (Change::Scale(count), Repeat::Safe),
            JobChange::Stop => (Change::Stop(Stop {}), Repeat::Safe),
            JobChange::Restart => (Change::Restart(Restart {}), Repeat::Never),
            JobChange::ResumeRun(number) => (Change::ResumeRun(number), Repeat::Never),
            JobChange::Rollback => (Change::Rollback(Rollback {}), Repeat::Never),
            JobChange::Remove => (Change::Remove(Remove {}), Repeat::Never),
        };
        let request = api::ChangeJobRequest { job: job.into(), change: Some(change) };
        self.0.call(repeat, WAIT_TIMEOUT, rpc!(JobsClient::change_job, request)).await
    }

    /// Where the healthy instances of the service with this name or unique prefix are.
    pub async fn endpoints(&self, job: &str) -> Result<Vec<api::Endpoint>, Error> {
        let request = api::GetJobRequest { job: job.into(), exact: false };
        Ok(self.wait(rpc!(JobsClient::list_endpoints, request)).await?.endpoints)
    }
}
