//! `/state` and `/monitor/statistics`. Neither shows a command or an environment.

use std::collections::BTreeMap;
use std::time::SystemTime;

use allot_agent::gateway::AgentHandle;
use allot_model::Resources;
use axum::response::Response;
use serde::Serialize;

use super::containers::{Container, Sandbox, Task, containers, flat, sandboxes};
use crate::http::{self, Failure};
use crate::translate::cluster;
use crate::wire::v0::Flat;
use crate::wire::{Description, ExecutorInfo, FrameworkInfo};
use crate::{VERSION, json};

#[derive(Serialize)]
struct State<'a> {
    version: &'static str,
    id: &'a str,
    pid: String,
    hostname: String,
    resources: Flat,
    attributes: BTreeMap<&'a str, &'a str>,
    frameworks: Vec<Framework>,
    completed_frameworks: Vec<Framework>,
}

#[derive(Default, Serialize)]
struct Framework {
    id: String,
    name: String,
    user: String,
    executors: Vec<Executor>,
    completed_executors: Vec<Executor>,
}

#[derive(Serialize)]
struct Executor {
    id: String,
    name: String,
    source: String,
    container: String,
    directory: String,
    resources: Flat,
    tasks: Vec<Task>,
    queued_tasks: [Task; 0],
    completed_tasks: [Task; 0],
}

#[derive(Serialize)]
struct Measured {
    executor_id: String,
    executor_name: String,
    framework_id: String,
    source: String,
    statistics: Statistics,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct Statistics {
    timestamp: f64,
    cpus_limit: f64,
    /// Includes system time, which Allot does not count separately.
    cpus_user_time_secs: Option<f64>,
    cpus_system_time_secs: Option<f64>,
    cpus_throttled_time_secs: Option<f64>,
    mem_limit_bytes: u64,
    mem_rss_bytes: Option<u64>,
    mem_total_bytes: Option<u64>,
    threads: Option<u64>,
}

/// Returns the container's framework, and its executor's name and source.
fn describe(container: &Container) -> (FrameworkInfo, String, String) {
    let Description { framework, executor, .. } =
        json::read(&container.description).unwrap_or_default();
    let (name, source) = match container.tasks.first().filter(|_| !container.is_executor) {
        Some(task) => (format!("Command Executor (Task: {})", task.id), task.id.clone()),
        None => {
            let ExecutorInfo { name, source, .. } = executor.unwrap_or_default();
            (name.unwrap_or_default(), source.unwrap_or_default())
        }
    };
    (framework.unwrap_or_default(), name, source)
}

fn bare_executor(agent: &AgentHandle, sandbox: &Sandbox) -> Executor {
    Executor {
        id: sandbox.executor.clone(),
        name: String::new(),
        source: String::new(),
        container: sandbox.id.to_string(),
        directory: agent.sandbox_path(&sandbox.id).display().to_string(),
        resources: flat(&Resources::default()),
        tasks: Vec::new(),
        queued_tasks: [],
        completed_tasks: [],
    }
}

pub async fn state(agent: &AgentHandle) -> Result<Response, Failure> {
    let info = agent.info();
    let mut frameworks = BTreeMap::<String, Framework>::new();
    for container in containers(agent).await? {
        let (FrameworkInfo { name: framework_name, user, .. }, name, source) = describe(&container);
        let Container { sandbox, resources, tasks, .. } = container;
        let resources = flat(&resources);
        let executor =
            Executor { name, source, resources, tasks, ..bare_executor(agent, &sandbox) };
        let framework = frameworks.entry(sandbox.framework).or_default();
        framework.name = framework_name;
        framework.user = user;
        framework.executors.push(executor);
    }
    for sandbox in sandboxes(agent).await?.into_iter().filter(|it| it.has_ended) {
        let executor = bare_executor(agent, &sandbox);
        frameworks.entry(sandbox.framework).or_default().completed_executors.push(executor);
    }
    let frameworks = frameworks.into_iter().map(|(id, it)| Framework { id, ..it });
    let (completed_frameworks, frameworks) = frameworks.partition(|it| it.executors.is_empty());
    Ok(http::answer(&State {
        version: VERSION,
        id: info.id.as_str(),
        pid: cluster::agent_pid(info),
        hostname: cluster::agent_hostname(info),
        resources: flat(&info.resources),
        attributes: info.attributes.iter().collect(),
        frameworks,
        completed_frameworks,
    }))
}

pub async fn statistics(agent: &AgentHandle) -> Result<Response, Failure> {
    let containers = containers(agent).await?;
    let usage = agent.usage(containers.iter().map(|it| it.sandbox.id.clone()).collect()).await?;
    let usage: BTreeMap<_, _> = usage.iter().map(|it| (it.task_id.as_str(), it)).collect();
    let timestamp = crate::wire::seconds(SystemTime::now());
    let seconds = |micros: u64| micros as f64 / 1e6;
    let measured = containers.into_iter().filter_map(|container| {
        let usage = usage.get(container.sandbox.id.as_str())?;
        let (_, executor_name, source) = describe(&container);
        let has = container.resources.amounts();
        let statistics = Statistics {
            timestamp,
            cpus_limit: has.cpu_millis() as f64 / 1000.0,
            cpus_user_time_secs: usage.cpu_micros.map(seconds),
            cpus_system_time_secs: usage.cpu_micros.map(|_| 0.0),
            cpus_throttled_time_secs: usage.throttled_micros.map(seconds),
            mem_limit_bytes: has.mem_bytes(),
            mem_rss_bytes: usage.mem_bytes,
            mem_total_bytes: usage.mem_bytes,
            threads: usage.processes,
        };
        let Sandbox { executor: executor_id, framework: framework_id, .. } = container.sandbox;
        Some(Measured { executor_id, executor_name, framework_id, source, statistics })
    });
    Ok(http::answer(&measured.collect::<Vec<_>>()))
}
