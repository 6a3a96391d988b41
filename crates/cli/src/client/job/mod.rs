//! `allot job`.

mod file;
mod follow;
mod keys;
mod plan;
mod show;

use std::path::PathBuf;

use allot_sdk::{JobChange, Operator, RefusalKind, TaskId, TaskQuery, api};
use anyhow::bail;

use self::file::JobFile;
use self::follow::Goal;
pub use self::show::headline;
use super::logs;
use super::output::{self, Format};
use crate::failure::escaped;

const RUN_HELP: &str = "\
Examples:
  allot job run web.toml --wait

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
        /// A job file, in TOML
        file: PathBuf,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show what `run` would change, and whether the job fits
    #[command(after_help = "Examples:\n  allot job plan web.toml")]
    Plan {
        /// A job file, in TOML
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// List the jobs
    #[command(after_help = "Examples:\n  allot job list --json")]
    List(Format),
    /// Show one job, with its instances or indices
    #[command(after_help = "Examples:\n  allot job status web")]
    Status(Reading),
    /// Print the addresses of a service's healthy instances, one instance per line
    #[command(after_help = "Examples:\n  curl $(allot job endpoints web | head -1)")]
    Endpoints(Reading),
    /// Print the output of the latest task of one index
    #[command(after_help = "Examples:\n  allot job logs web\n  allot job logs -f thumbnails 17")]
    Logs {
        /// Keep printing until that task ends
        #[arg(short, long)]
        follow: bool,
        /// A job's name, or a unique prefix
        name: String,
        /// Which instance or index [default: the one that started last]
        index: Option<u64>,
    },
    /// Change how many instances or indices a job has
    #[command(after_help = "Examples:\n  allot job scale web 5")]
    Scale {
        #[command(flatten)]
        job: Changing,
        /// The new count
        count: u64,
    },
    /// Replace a service's instances, retry a batch job's failed indices, or run a cron job now
    #[command(after_help = "Examples:\n  allot job restart web --wait")]
    Restart(Changing),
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
pub struct Wait {
    /// Show progress until the change succeeds or fails, and exit with 1 if it fails
    #[arg(short, long)]
    wait: bool,
}

#[derive(clap::Args)]
pub struct Reading {
    /// A job's name, or a unique prefix
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Changing {
    /// A job's exact name
    name: String,
    #[command(flatten)]
    wait: Wait,
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let (job, change) = match operation {
        Operation::Run { file, wait } => return run(operator, JobFile::read(&file)?, wait).await,
        Operation::Plan { file, format } => {
            let file = JobFile::read(&file)?;
            let plan = operator.plan_job(&request(&file)).await.map_err(|why| file.locate(why))?;
            return plan::show(&file.spec, &plan, format);
        }
        Operation::List(format) => return show::list(operator.jobs().await?, format),
        Operation::Status(Reading { name, format }) => {
            let job = operator.job(&name).await?;
            let waits = if format.json { None } else { why_waiting(operator, &job).await };
            return show::status(job, waits, format);
        }
        Operation::Endpoints(Reading { name, format }) => {
            return show::endpoints(operator.endpoints(&name).await?, format);
        }
        Operation::Logs { follow, name, index } => {
            return logs::print(operator, &latest_task(operator, &name, index).await?, follow)
                .await;
        }
        Operation::Scale { job, count } => (job, JobChange::Scale(count)),
        Operation::Restart(job) => (job, JobChange::Restart),
        Operation::Rollback(job) => (job, JobChange::Rollback),
        Operation::Stop(job) => (job, JobChange::Stop),
        Operation::Remove(job) => (job, JobChange::Remove),
    };
    let view = operator.change_job(&job.name, change).await?;
    let is_stopped = matches!(view.state(), api::JobState::Stopped | api::JobState::Stopping);
    let goal = match (change, view.runs.first()) {
        (JobChange::Stop | JobChange::Remove, _) => Goal::Stopped,
        (JobChange::Scale(_) | JobChange::Rollback, _) if is_stopped => Goal::Stopped,
        // If the latest run did not begin with this restart, the new run is queued after it.
        (JobChange::Restart, Some(run)) if view.kind() == api::JobKind::Cron => {
            Goal::Run(run.number + u64::from(run.started_unix_micros != view.changed_unix_micros))
        }
        _ => Goal::Revision(view.revision),
    };
    if job.wait.wait {
        follow::until_settled(operator, &view.name, goal).await
    } else {
        output::line(escaped(&headline(&view)))
    }
}

fn request(file: &JobFile) -> api::RunJobRequest {
    api::RunJobRequest {
        spec: Some(file.spec.clone()),
        default_role: crate::run::login_role().to_string(),
    }
}

async fn run(operator: &Operator, file: JobFile, Wait { wait }: Wait) -> anyhow::Result<()> {
    let name = &file.spec.name;
    let plan = operator.run_job(&request(&file)).await.map_err(|why| file.locate(why))?;
    plan::show(&file.spec, &plan, Format { json: false })?;
    if wait {
        return follow::until_settled(operator, name, Goal::Revision(plan.revision)).await;
    }
    output::line(escaped(&headline(&operator.job(name).await?)))?;
    output::line(format_args!("See `allot job status {name}`, or run this again with --wait."))
}

/// The part of its framework's explanation that is about the job.
pub async fn explanation(
    operator: &Operator,
    job: &api::JobView,
) -> Result<api::ExplainResponse, allot_sdk::Error> {
    let mut found = operator.explain(&job.framework).await?;
    let prefix = format!("submit.{}.", job.name);
    found.demands.retain(|it| it.demand.as_ref().is_some_and(|it| it.key.starts_with(&prefix)));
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
    explanation(operator, job).await.ok()?.demands.into_iter().next().map(|it| it.summary)
}

/// The task of a job, or of one of its indices, that was launched last. The job may be gone.
pub async fn latest_task(
    operator: &Operator,
    name: &str,
    index: Option<u64>,
) -> anyhow::Result<TaskId> {
    let job = match operator.job(name).await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::NotFound) => Err(error),
        found => Ok(found?),
    };
    let name = job.as_ref().map_or(name, |it| &it.name);
    let prefix = index.map_or(format!("{name}."), |index| format!("{name}.{index}."));
    let mut tasks = match &job {
        Ok(job) => operator.tasks(TaskQuery::default().framework(&job.framework)).await?,
        Err(_) => Vec::new(),
    };
    tasks.retain(|it| it.id.starts_with(&prefix));
    let principal = job.as_ref().map(|it| it.owner.clone()).unwrap_or_default();
    let filter = api::HistoryFilter { job: name.into(), principal, index, ..Default::default() };
    let mut history = operator.history(filter).latest_first().page_size(100);
    while tasks.is_empty() {
        match history.next().await {
            Ok(Some(page)) => tasks = page,
            // The cluster has no archive.
            Err(error) if error.refusal_kind() == Some(RefusalKind::Conflict) => break,
            Err(error) => return Err(error.into()),
            Ok(None) => break,
        }
    }
    let Some(task) = tasks.into_iter().max_by_key(|it| it.launched_unix_micros) else {
        let which = index.map(|index| format!(" with the index {index}")).unwrap_or_default();
        bail!("no task of {}{which} has started, or the archive no longer has one", job?.name);
    };
    if index.is_none() && job.is_ok_and(|it| it.count > 1) {
        tracing::warn!("this is the output of {} alone; give an index for another", task.name);
    }
    Ok(task.id.parse()?)
}
