//! Health: of tasks, which this module checks while they run, and of the machine.

pub(crate) mod launches;
pub(crate) mod machine;
mod probe;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::AgentInfo;
use allot_model::{HealthCheck, Probe, Resources, TaskId};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::cgroups::Group;
use crate::clock;
use crate::data_dir::DataDir;
use crate::launcher::Launcher;
use crate::state::TaskRecord;
use crate::supervisor::wire::{Credentials, Launch};

/// A task's health check, and how it stands. It is stored, so that the next agent can go on.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub(crate) struct Health {
    /// Of a command, like the next three.
    #[prost(string, repeated, tag = "1")]
    argv: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    env: Vec<String>,
    #[prost(string, optional, tag = "3")]
    cwd: Option<String>,
    #[prost(message, optional, tag = "4")]
    user: Option<Credentials>,
    #[prost(uint32, tag = "5")]
    port: u32,
    #[prost(string, optional, tag = "6")]
    http_path: Option<String>,
    #[prost(uint64, tag = "7")]
    interval_millis: u64,
    #[prost(uint64, tag = "8")]
    timeout_millis: u64,
    #[prost(uint64, tag = "9")]
    start_period_millis: u64,
    #[prost(uint32, tag = "10")]
    max_failures: u32,
    #[prost(uint64, tag = "11")]
    pub started_unix_micros: u64,
    #[prost(bool, optional, tag = "12")]
    pub healthy: Option<bool>,
    /// How many updates it has caused.
    #[prost(uint64, tag = "13")]
    pub verdicts: u64,
    /// Why the task is being killed, if it is.
    #[prost(string, optional, tag = "14")]
    pub fatal: Option<String>,
}

impl Health {
    pub fn plan(check: &HealthCheck, launch: &Launch, resources: &Resources) -> Option<Self> {
        let port = |index: u32| resources.ports().iter().nth(index as usize).map(u32::from);
        let mut health = Self {
            interval_millis: check.interval.as_millis() as u64,
            timeout_millis: check.timeout.as_millis() as u64,
            start_period_millis: check.start_period.as_millis() as u64,
            max_failures: check.max_failures,
            ..Self::default()
        };
        match &check.probe {
            Probe::Command(argv) => {
                (health.argv, health.env) = (argv.clone(), launch.env.clone());
                (health.cwd, health.user) = (launch.cwd.clone(), launch.user.clone());
            }
            Probe::Http { port_index, path, .. } => {
                (health.port, health.http_path) = (port(*port_index)?, Some(path.clone()));
            }
            Probe::Tcp { port_index, .. } => health.port = port(*port_index)?,
            _ => return None,
        }
        Some(health)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    Healthy,
    Unhealthy(String),
    /// It has failed too often.
    Fatal(String),
}

/// The checks under way. Dropping it stops them.
pub(crate) struct Checks {
    dir: DataDir,
    /// The address or name under which discovery lists this agent's tasks.
    published: String,
    embedded: bool,
    loops: JoinSet<()>,
    by_task: HashMap<TaskId, AbortHandle>,
    sender: mpsc::Sender<(TaskId, Finding)>,
    pub findings: mpsc::Receiver<(TaskId, Finding)>,
}

impl Checks {
    pub fn new(launcher: &Launcher, info: &AgentInfo) -> Self {
        let (sender, findings) = mpsc::channel(64);
        Self {
            dir: launcher.dir.clone(),
            published: info.attributes.get("address").unwrap_or(info.hostname.as_str()).into(),
            embedded: launcher.embedded,
            loops: JoinSet::new(),
            by_task: HashMap::new(),
            sender,
            findings,
        }
    }

    /// Does nothing for a task that has no check, or is being checked.
    pub fn start(&mut self, id: &TaskId, record: &TaskRecord) {
        let Some(health) = record.health.clone().filter(|_| !self.by_task.contains_key(id)) else {
            return;
        };
        while self.loops.try_join_next().is_some() {}
        let group = record.cgroups.clone().map(|layout| Group::of(Arc::new(layout), id.as_str()));
        let place = probe::Place {
            sandbox: self.dir.sandbox(id.as_str()),
            group,
            published: self.published.clone(),
            keeps_attributes: self.embedded,
        };
        let handle = self.loops.spawn(check(id.clone(), *health, place, self.sender.clone()));
        self.by_task.insert(id.clone(), handle);
    }

    pub fn stop(&mut self, id: &TaskId) {
        if let Some(handle) = self.by_task.remove(id) {
            handle.abort();
        }
    }
}

async fn check(
    id: TaskId,
    health: Health,
    place: probe::Place,
    findings: mpsc::Sender<(TaskId, Finding)>,
) {
    let (mut healthy, mut failures) = (health.healthy, 0u32);
    let lenient_until = health.started_unix_micros + health.start_period_millis * 1000;
    loop {
        let lenient = healthy.is_none() && clock::now().as_micros() < lenient_until;
        let finding = match probe::once(&health, &place).await {
            Ok(()) => {
                failures = 0;
                (healthy.replace(true) != Some(true)).then_some(Finding::Healthy)
            }
            Err(_) if lenient => None,
            Err(why) => {
                failures = failures.saturating_add(1);
                if failures == health.max_failures {
                    let why = format!("its health check failed ({failures} in a row): {why}");
                    let _ = findings.send((id, Finding::Fatal(why))).await;
                    return;
                }
                (healthy.replace(false) != Some(false)).then_some(Finding::Unhealthy(why))
            }
        };
        if let Some(finding) = finding {
            let _ = findings.send((id.clone(), finding)).await;
        }
        tokio::time::sleep(Duration::from_millis(health.interval_millis)).await;
    }
}
