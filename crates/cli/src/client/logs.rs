//! `allot logs`.

use std::io;

use allot_json::Task;
use allot_model::{Refusal, RefusalKind};
use allot_sdk::{ErrorCode, Operator, Output, Stream, TaskId, TaskQuery, api};

use super::output;
use crate::run::gaps::{lost, lost_end};

const EXAMPLES: &str = "\
Examples:
  allot logs web-1
  allot logs -f web-1 2>&1 | grep ERROR";

/// Print a task's stdout to stdout, and its stderr to stderr
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Keep printing until the task ends
    #[arg(short, long)]
    follow: bool,
    /// A task's id, its name, or a unique prefix of either; or, for a job's latest task, its name
    /// or OWNER/NAME
    task: String,
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    print(operator, &find(operator, &args.task).await?, args.follow).await
}

/// The name of a job is also a prefix of its tasks' ids, and may be one of other people's.
async fn find(operator: &Operator, text: &str) -> anyhow::Result<TaskId> {
    let task = match operator.task(text).await {
        Ok(task) if task.id == text => return Ok(task.id.parse()?),
        Err(error) if error.is_transient() => return Err(error.into()),
        found => found,
    };
    let means_job = match (operator.job_named(text).await, &task) {
        (Ok(Some(_)), Err(_)) => true,
        (Ok(Some(job)), Ok(task)) if task.principal != job.owner => {
            operator.identity().await?.is_some_and(|it| it.principal.as_str() == job.owner)
        }
        (Err(error), Err(_)) if error.code() == ErrorCode::AmbiguousName => {
            return Err(error.into());
        }
        _ => false,
    };
    if means_job {
        return super::job::latest_task(operator, text, &Default::default()).await;
    }
    let is_unclear = |caller: &str| match &task {
        Ok(task) => task.principal != caller,
        Err(error) => error.code() == ErrorCode::AmbiguousName,
    };
    if let Some(caller) = operator.identity().await?.filter(|it| is_unclear(it.principal.as_str()))
    {
        let mut own = own_tasks(operator, caller.principal.as_str(), text).await?;
        // Somebody else's whole name comes before a prefix of the caller's.
        own.retain(|it| it.name == text || !task.as_ref().is_ok_and(|it| it.name == text));
        match &own[..] {
            [] => {}
            [only] => return Ok(only.id.parse()?),
            several => {
                let ids = Vec::from_iter(several.iter().take(5).map(|it| &*it.id)).join(", ");
                let more = if several.len() > 5 { ", and more" } else { "" };
                let message = format!("{text:?} matches several tasks; use an id: {ids}{more}");
                let refusal = Refusal::new(RefusalKind::Conflict, message);
                return Err(
                    allot_sdk::Error::from(refusal.with_code(ErrorCode::AmbiguousName)).into()
                );
            }
        }
    }
    Ok(task?.id.parse()?)
}

/// The caller's tasks that `text` names. As on the master, a whole name comes before a prefix, and
/// among those a live task comes first.
async fn own_tasks(operator: &Operator, caller: &str, text: &str) -> anyhow::Result<Vec<Task>> {
    let matches = |it: &Task| it.id.starts_with(text) || it.name.starts_with(text);
    let recent = operator.tasks(TaskQuery::default()).await?.into_iter();
    let recent = recent.filter(|it| it.principal == caller).map(|it| Task::new(it, None));
    let mut own = Vec::from_iter(recent.filter(matches));
    if own.is_empty() {
        let job = text.split('.').next().unwrap_or(text).into();
        let filter = api::HistoryFilter { principal: caller.into(), job, ..Default::default() };
        own = super::history::latest(operator, filter, 1000).await.unwrap_or_default();
        own.retain(matches);
    }
    let rank = |it: &Task| (it.name == text, it.name == text && it.ended_at.is_none());
    let best = own.iter().map(rank).max();
    own.retain(|it| Some(rank(it)) == best);
    Ok(own)
}

pub async fn print(operator: &Operator, id: &TaskId, follow: bool) -> anyhow::Result<()> {
    // Get the total first, so that it cannot include output written after the read.
    let mut written = if follow { None } else { written_bytes(operator, id).await };
    let mut reader = operator.output(id, follow);
    let mut passed = 0;
    while let Some(Output { stream, data, skipped, .. }) = reader.next().await? {
        passed += skipped + data.len() as u64;
        if skipped > 0 && reader.why_partial().is_none() {
            tracing::warn!("{}", lost(stream, skipped));
        }
        match stream {
            Stream::Stdout => output::bytes(io::stdout(), &data)?,
            Stream::Stderr => output::bytes(io::stderr(), &data)?,
        }
    }
    if let Some(why) = reader.why_partial() {
        let kept = "this is from the archive, which keeps the last 16 KiB of each stream";
        tracing::warn!("{}; {kept}", crate::failure::escaped(why));
    }
    if follow {
        written = written_bytes(operator, id).await;
    }
    // On a full disk the agent may not even have recorded the gap.
    if let Some(missing @ 1..) = written.map(|written| written.saturating_sub(passed)) {
        tracing::warn!("{}", lost_end(missing));
    }
    Ok(())
}

/// How many bytes the task wrote. It is known only once the task has ended.
async fn written_bytes(operator: &Operator, id: &TaskId) -> Option<u64> {
    operator.task(id.as_str()).await.ok()?.status?.output_bytes
}
