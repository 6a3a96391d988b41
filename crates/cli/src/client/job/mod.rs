//! `allot job`.

mod file;
mod follow;
mod keys;
mod latest;
mod plan;
mod sections;
mod show;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allot_model::{Indices, Principal};
use allot_sdk::{JobChange, Operator, SecretOwner, api};

use self::file::JobFile;
use self::follow::Goal;
pub use self::latest::{Among, latest_task, step_of};
pub use self::show::headline;
use super::logs;
use super::output::{self, Format, Listing};
use crate::failure::escaped;
use crate::options;

const RUN_HELP: &str = "\
Examples:
  allot job run web.toml --wait
  allot job run sweep.toml --again              repeat a batch job that has ended
  allot job run sweep.toml --indices 2,4-5

The smallest job file:
  name = \"web\"
  kind = \"service\"      # or \"batch\", \"cron\"
  count = 3
  command = [\"sh\", \"-c\", \"exec python3 -m http.server $ALLOT_PORT0\"]
  cpus = 0.5
  mem = \"128MiB\"
  ports = 1";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Start a job, or update it to match its file
    #[command(after_help = RUN_HELP)]
    Run {
        #[command(flatten)]
        submission: Submission,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show what `run` would change, and whether the job fits
    #[command(after_help = "Examples:\n  allot job plan web.toml")]
    Plan {
        #[command(flatten)]
        submission: Submission,
        #[command(flatten)]
        format: Format,
    },
    /// List the jobs
    #[command(after_help = "Examples:\n  allot job list --json")]
    List(Listing),
    /// Show one job, with its instances or indices
    #[command(after_help = "Examples:\n  allot job status web")]
    Status {
        /// A job's name, a unique prefix of it, or OWNER/NAME
        name: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Print a job's stored definition, as a job file
    #[command(after_help = "Examples:\n  allot job show web\n  allot job show web --revision 3")]
    Show {
        #[command(flatten)]
        job: Reading,
        /// An earlier revision that is still kept [default: the present one]
        #[arg(long, value_name = "N")]
        revision: Option<u64>,
    },
    /// Print the addresses of a service's healthy instances, one instance per line
    #[command(after_help = "Examples:\n  curl $(allot job endpoints web | head -1)")]
    Endpoints(Reading),
    /// Print the output of the latest task of one index
    #[command(
        after_help = "Examples:\n  allot job logs web\n  allot job logs -f thumbnails 17\n  allot job logs nightly --step train"
    )]
    Logs {
        /// Keep printing until that task ends
        #[arg(short, long)]
        follow: bool,
        /// A job's name, a unique prefix of it, or OWNER/NAME
        name: String,
        #[command(flatten)]
        among: Among,
    },
    /// Change how many instances or indices a job has
    #[command(after_help = "Examples:\n  allot job scale web 5")]
    Scale {
        #[command(flatten)]
        job: Changing,
        /// The new count
        count: u64,
    },
    /// Replace a service's instances, retry failed indices and steps, or run a cron job now
    ///
    /// A cron job with steps resumes its latest run if that has failed. `allot job run FILE --again`
    /// starts a new run in any case.
    #[command(
        after_help = "Examples:\n  allot job restart web --wait\n  allot job restart nightly --run 41"
    )]
    Restart {
        #[command(flatten)]
        job: Changing,
        /// Resume this run of a cron job
        #[arg(long, value_name = "N")]
        run: Option<u64>,
    },
    /// Cancel an update in progress, or go back to the previous revision
    #[command(after_help = "Examples:\n  allot job rollback web --wait")]
    Rollback(Changing),
    /// Kill a job's tasks; `run` or `restart` resumes the job
    #[command(after_help = "Examples:\n  allot job stop web")]
    Stop(Changing),
    /// Kill a job's tasks, and forget the job
    #[command(after_help = "Examples:\n  allot job remove web --wait")]
    Remove(Changing),
}

#[derive(clap::Args)]
pub struct Submission {
    /// A job file, in TOML
    file: PathBuf,
    /// Start a new run, even if the work is done
    #[arg(long)]
    again: bool,
    /// Run only these indices, such as 2,4-5
    #[arg(long, value_name = "LIST")]
    indices: Option<Indices>,
    /// As an admin, update this principal's job instead of your own
    #[arg(long, value_name = "PRINCIPAL")]
    owner: Option<Principal>,
}

#[derive(clap::Args)]
pub struct Wait {
    /// Show progress until the change succeeds or fails, and exit with 1 if it fails
    #[arg(short, long)]
    wait: bool,
}

#[derive(clap::Args)]
pub struct Reading {
    /// A job's name, a unique prefix of it, or OWNER/NAME
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Changing {
    /// A job's exact name, or OWNER/NAME
    name: String,
    #[command(flatten)]
    wait: Wait,
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let (job, change) = match operation {
        Operation::Run { submission, wait } => return run(operator, &submission, wait).await,
        Operation::Plan { submission, format } => {
            let (file, request) = submission.read()?;
            let plan = operator.plan_job(&request).await.map_err(|why| file.locate(why))?;
            let owner = content_owner(operator, &request).await?;
            options::check_upload(operator, &owner, &allot_jobs::templates_of(&file.spec)).await?;
            return plan::show(&file.spec, &plan, format);
        }
        Operation::List(listing) => return show::list(operator, listing).await,
        Operation::Status { name, listing } => {
            let job = operator.job(&name).await?;
            let waits = if listing.json { None } else { why_waiting(operator, &job).await };
            let name = if name.contains('/') {
                allot_jobs::qualified_name(&job)
            } else {
                job.name.clone()
            };
            return show::status(job, &name, waits, listing);
        }
        Operation::Show { job: Reading { name, format }, revision } => {
            return show::definition(&operator.job_definition(&name, revision).await?, format);
        }
        Operation::Endpoints(Reading { name, format }) => {
            return show::endpoints(operator.endpoints(&name).await?, format);
        }
        Operation::Logs { follow, name, among } => {
            return logs::print(operator, &latest_task(operator, &name, &among).await?, follow)
                .await;
        }
        Operation::Scale { job, count } => (job, JobChange::Scale(count)),
        Operation::Restart { job, run } => {
            (job, run.map_or(JobChange::Restart, JobChange::ResumeRun))
        }
        Operation::Rollback(job) => (job, JobChange::Rollback),
        Operation::Stop(job) => (job, JobChange::Stop),
        Operation::Remove(job) => (job, JobChange::Remove),
    };
    let view = operator.change_job(&job.name, change).await?;
    let is_stopped = matches!(view.state(), api::JobState::Stopped | api::JobState::Stopping);
    let goal = match change {
        JobChange::Stop | JobChange::Remove => Goal::Stopped,
        JobChange::Scale(_) | JobChange::Rollback if is_stopped => Goal::Stopped,
        JobChange::ResumeRun(number) => Goal::Run(number),
        JobChange::Restart if view.kind() == api::JobKind::Cron => requested_run(&view),
        _ => Goal::Revision(view.revision),
    };
    if job.wait.wait {
        follow::until_settled(operator, &job.name, &view.owner, goal).await
    } else {
        output::line(escaped(&headline(&view)))
    }
}

/// The run that was just asked of a cron job. It is queued behind the latest, or is the latest.
fn requested_run(job: &api::JobView) -> Goal {
    Goal::Run(job.runs.first().map_or(0, |it| it.number) + u64::from(job.run_is_queued))
}

impl Submission {
    fn read(&self) -> anyhow::Result<(JobFile, api::RunJobRequest)> {
        let file = JobFile::read(&self.file)?;
        let mut spec = file.spec.clone();
        if let Some(indices) = &self.indices {
            spec.indices = allot_jobs::index_ranges(indices);
            allot_jobs::check(&spec)?;
        }
        let request = api::RunJobRequest {
            spec: Some(spec),
            default_role: crate::run::login_role().to_string(),
            again: self.again,
            owner: self.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
        };
        Ok((file, request))
    }
}

/// A job's files belong to its owner. An admin may be updating a job that has none.
async fn content_owner(
    operator: &Operator,
    request: &api::RunJobRequest,
) -> anyhow::Result<SecretOwner> {
    let Some(spec) = &request.spec else { return Ok(SecretOwner::Own) };
    if !request.owner.is_empty() {
        return Ok(SecretOwner::Principal(request.owner.parse()?));
    }
    let has_content = allot_jobs::templates_of(spec).iter().any(|it| it.needs().content);
    let is_ownerless = has_content
        && operator.identity().await?.is_some_and(|it| it.may_manage(None))
        && operator
            .job_named(&spec.name)
            .await
            .is_ok_and(|it| it.is_some_and(|job| job.owner.is_empty()));
    Ok(if is_ownerless { SecretOwner::Nobody } else { SecretOwner::Own })
}

/// Sends the job's files, and then the job.
pub async fn submit(
    operator: &Operator,
    request: &api::RunJobRequest,
    quiet: bool,
) -> anyhow::Result<api::JobPlan> {
    let templates = request.spec.as_ref().map(allot_jobs::templates_of).unwrap_or_default();
    options::upload(operator, &content_owner(operator, request).await?, &templates, quiet).await?;
    Ok(operator.run_job(request).await?)
}

/// A job that was just submitted, once it is known whether its tasks can start. That takes the
/// master a moment.
pub async fn first_view(operator: &Operator, name: &str) -> anyhow::Result<api::JobView> {
    let deadline = Instant::now() + Duration::from_millis(500);
    loop {
        let job = operator.job(name).await?;
        let is_active = matches!(job.state(), api::JobState::Running | api::JobState::Starting);
        let is_known = job.running != 0 || !job.waiting_because.is_empty() || !is_active;
        if is_known || Instant::now() >= deadline {
            return Ok(job);
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

async fn run(
    operator: &Operator,
    submission: &Submission,
    Wait { wait }: Wait,
) -> anyhow::Result<()> {
    let (file, request) = submission.read()?;
    let plan = submit(operator, &request, false).await.map_err(|why| match why.downcast() {
        Ok(refusal) => file.locate(refusal),
        Err(other) => other,
    })?;
    plan::show(&file.spec, &plan, Format::default())?;
    // Otherwise its owner would find out only when the time or the step has come.
    if matches!(file.spec.kind, Some(api::job_spec::Kind::Cron(_))) || !file.spec.steps.is_empty() {
        plan::warn_if_blocked(operator, &api::RunJobRequest { again: false, ..request.clone() })
            .await;
    }
    let name = match &submission.owner {
        Some(owner) => format!("{owner}/{}", file.spec.name),
        None => file.spec.name.clone(),
    };
    let job = if wait { operator.job(&name).await? } else { first_view(operator, &name).await? };
    if wait {
        let is_run = request.again && job.kind() == api::JobKind::Cron;
        let goal = if is_run { requested_run(&job) } else { Goal::Revision(plan.revision) };
        follow::until_settled(operator, &name, &job.owner, goal).await?;
    } else {
        output::line(escaped(&headline(&job)))?;
    }
    if job.state() == api::JobState::Succeeded && plan.starts == 0 {
        output::line("Its work was done before. To repeat it, run this with --again.")
    } else if wait {
        Ok(())
    } else {
        output::line(format_args!("See `allot job status {name}`, or run this again with --wait."))
    }
}

/// The part of its framework's explanation that is about the job.
pub async fn explanation(
    operator: &Operator,
    job: &api::JobView,
) -> Result<api::ExplainResponse, allot_sdk::Error> {
    let mut found = operator.explain(&job.framework).await?;
    found.demands.retain(|it| it.job == job.name);
    if found.demands.is_empty() && found.omitted != 0 {
        // The answer for all frameworks says less about each demand, but leaves out fewer.
        found.demands = operator.explain("").await?.demands;
        found.demands.retain(|it| it.job == job.name && it.framework_name == job.framework);
    }
    Ok(found)
}

/// The progress of the pulls that the job's tasks wait for.
async fn pulls(operator: &Operator, job: &api::JobView) -> Option<String> {
    let pulls = operator.pulls(&job.framework, &format!("{}.", job.name)).await.ok()?;
    crate::run::describe_pulls(&pulls)
}

pub(super) async fn why_waiting(operator: &Operator, job: &api::JobView) -> Option<String> {
    if let Some(progress) = pulls(operator, job).await {
        return Some(progress);
    }
    // An unschedulable job's summary has the reason.
    let is_news = job.state() != api::JobState::Unschedulable;
    allot_json::non_empty(job.waiting_because.clone()).filter(|_| is_news)
}
