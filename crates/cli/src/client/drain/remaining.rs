//! What a drain still waits for, in a line for each job or framework.

use std::collections::BTreeMap;

use allot_jobs::JOB_LABEL;
use allot_model::display::counted;
use allot_sdk::{Error, ErrorCode, Operator, TaskQuery, api};

use crate::client::job::why_waiting;

const LINES: usize = 10;

pub async fn describe(operator: &Operator, agents: &[String]) -> Result<Vec<String>, Error> {
    let mut tasks = operator.tasks(TaskQuery::default().live_only()).await?;
    tasks.retain(|it| agents.contains(&it.agent_id));
    let has_jobs = tasks.iter().any(|it| it.labels.contains_key(JOB_LABEL));
    let jobs = if has_jobs { operator.jobs().await? } else { Vec::new() };

    let volumes = volumes_on(operator, agents).await?;

    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for task in &tasks {
        // Check the framework too, because anyone can set the label.
        let job = jobs.iter().position(|job| {
            task.labels.get(JOB_LABEL) == Some(&job.name) && task.framework_name == job.framework
        });
        groups.entry((job, &task.framework_name)).or_default().push(task);
    }
    let mut lines = Vec::new();
    for (&(job, framework), tasks) in groups.iter().take(LINES) {
        let job = job.map(|at| &jobs[at]);
        let mut text = line(job, framework, tasks);
        let service = job.filter(|it| it.kind() == api::JobKind::Service);
        let is_mounted =
            |it: &&api::VolumeView| tasks.iter().any(|task| it.task_ids.contains(&task.id));
        if let Some(volume) = volumes.iter().find(is_mounted).and_then(|it| it.volume.as_ref()) {
            let pin = format!("volume {} pins it to {}", volume.name, volume.hostname);
            text = match service {
                Some(job) => format!(
                    "service {0} cannot move: {pin}; use --deadline or `allot job stop {0}`",
                    job.name
                ),
                None => format!("{text}; {pin}"),
            };
        } else if let Some(service) = service
            && why_waiting(operator, service).await.is_some()
        {
            text += &format!("; `allot explain {}` says why it waits", service.name);
        }
        lines.push(text);
    }
    if groups.len() > LINES {
        lines.push(format!("and for {} more; see `allot tasks`", groups.len() - LINES));
    }
    Ok(lines)
}

async fn volumes_on(operator: &Operator, agents: &[String]) -> Result<Vec<api::VolumeView>, Error> {
    let mut volumes = match operator.volumes().await {
        // A master of release 0.1 has no volumes.
        Err(why) if why.code() == ErrorCode::Unsupported => Vec::new(),
        listed => listed?,
    };
    let is_there = |it: &api::Volume| agents.contains(&it.agent_id) && !it.is_removed;
    volumes.retain(|it| it.volume.as_ref().is_some_and(is_there));
    Ok(volumes)
}

/// A line for each volume on the agents, since a drain does not move those.
pub async fn describe_volumes(
    operator: &Operator,
    agents: &[String],
) -> Result<Vec<String>, Error> {
    let volumes = volumes_on(operator, agents).await?;
    let line = |view: &api::VolumeView| {
        let api::Volume { name, owner, hostname, .. } = view.volume.clone().unwrap_or_default();
        let owner = if owner.is_empty() { owner } else { format!(" of {owner}") };
        let pinned = view.task_ids.first().map_or("its tasks".into(), |id| format!("task {id}"));
        format!("  volume {name}{owner} stays on {hostname}, and pins {pinned} there")
    };
    let mut lines: Vec<_> = volumes.iter().take(LINES).map(line).collect();
    if volumes.len() > LINES {
        lines.push(format!("  and {} more; see `allot volume list`", volumes.len() - LINES));
    }
    Ok(lines)
}

fn line(job: Option<&api::JobView>, framework: &str, tasks: &[&api::TaskView]) -> String {
    let executors = tasks.iter().filter(|it| it.is_executor).count() as u64;
    let others = tasks.len() as u64 - executors;
    match job {
        Some(job) if job.kind() == api::JobKind::Service => {
            let instances = counted(others, "instance");
            format!("waiting for {instances} of service {} to move ({})", job.name, job.summary)
        }
        Some(job) => format!("waiting for {} of job {} to end", counted(others, "task"), job.name),
        None => {
            let what = match (others, executors) {
                (_, 0) => counted(others, "task"),
                (0, _) => counted(executors, "idle executor"),
                _ => format!("{} and {}", counted(others, "task"), counted(executors, "executor")),
            };
            format!("waiting for {what} of framework {framework} to end")
        }
    }
}
