//! What a drain still waits for, in a line for each job or framework.

use std::collections::BTreeMap;

use allot_jobs::JOB_LABEL;
use allot_model::display::counted;
use allot_sdk::{Error, Operator, TaskQuery, api};

use crate::client::job::why_waiting;

const LINES: usize = 10;

pub async fn describe(operator: &Operator, agents: &[String]) -> Result<Vec<String>, Error> {
    let mut tasks = operator.tasks(TaskQuery::default().live_only()).await?;
    tasks.retain(|it| agents.contains(&it.agent_id));
    let has_jobs = tasks.iter().any(|it| it.labels.contains_key(JOB_LABEL));
    let jobs = if has_jobs { operator.jobs().await? } else { Vec::new() };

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
        if let Some(service) = job.filter(|it| it.kind() == api::JobKind::Service)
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
