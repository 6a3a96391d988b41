//! Runs tasks' health checks. `host` and `launches` check the machine itself.

mod command;
pub(crate) mod host;
pub(crate) mod launches;
mod probe;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::TaskId;
use allot_model::agent::AgentInfo;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use self::command::TaskCommand;
use self::probe::Probe;
use crate::daemon::launch::Launcher;
use crate::formats::{HealthRecord, Launch};
use crate::host::clock;
use crate::runtime::cgroups::Group;
use crate::runtime::containment::TaskProcess;
use crate::sandbox::data_dir::DataDir;
use crate::tasks::HealthResult;
use crate::tasks::TaskRecord;

/// The running health checks of tasks. Dropping this stops them.
pub(crate) struct Checks {
    dir: DataDir,
    /// The address or name under which discovery lists this agent's tasks.
    published: String,
    embedded: bool,
    loops: JoinSet<()>,
    by_task: HashMap<TaskId, AbortHandle>,
    sender: mpsc::Sender<(TaskId, HealthResult)>,
    pub results: mpsc::Receiver<(TaskId, HealthResult)>,
}

impl Checks {
    pub fn new(launcher: &Launcher, info: &AgentInfo) -> Self {
        let (sender, results) = mpsc::channel(64);
        Self {
            dir: launcher.dir.clone(),
            published: info.attributes.get("address").unwrap_or(info.hostname.as_str()).into(),
            embedded: launcher.embedded,
            loops: JoinSet::new(),
            by_task: HashMap::new(),
            sender,
            results,
        }
    }

    /// Starts or stops the task's health check, so that it runs exactly while the task does.
    pub fn update(&mut self, id: &TaskId, record: Option<&TaskRecord>) {
        let running = record.filter(|record| record.started);
        let Some((record, health)) = running.and_then(|it| Some((it, it.health.clone()?))) else {
            if let Some(handle) = self.by_task.remove(id) {
                handle.abort();
            }
            return;
        };
        if self.by_task.contains_key(id) {
            return;
        }
        while self.loops.try_join_next().is_some() {}
        let probe = if health.argv.is_empty() {
            Probe::Port(self.published.clone())
        } else {
            Probe::Command(Arc::new(self.command(id, record, &health)))
        };
        let handle = self.loops.spawn(check(id.clone(), *health, probe, self.sender.clone()));
        self.by_task.insert(id.clone(), handle);
    }

    fn command(&self, id: &TaskId, record: &TaskRecord, health: &HealthRecord) -> TaskCommand {
        let group = record.cgroups.clone().map(|layout| Group::of(Arc::new(layout), id.as_str()));
        let HealthRecord { argv, env, cwd, user, .. } = health.clone();
        TaskCommand {
            launch: Launch {
                argv,
                env,
                cwd,
                user,
                keeps_attributes: self.embedded,
                options: record.options,
                ..Launch::default()
            },
            sandbox: self.dir.sandbox(id.as_str()),
            process: record
                .options
                .contained
                .then(|| TaskProcess::open(record.command_pid.unwrap_or(0), group.as_ref())),
            group,
        }
    }
}

async fn check(
    id: TaskId,
    health: HealthRecord,
    probe: Probe,
    results: mpsc::Sender<(TaskId, HealthResult)>,
) {
    let mut healthy = health.healthy;
    let mut failures = 0u32;
    let lenient_until = health.started_unix_micros + health.start_period_millis * 1000;
    loop {
        let lenient = healthy.is_none() && clock::now().as_micros() < lenient_until;
        let result = match probe::once(&health, &probe).await {
            Ok(()) => {
                failures = 0;
                (healthy.replace(true) != Some(true)).then_some(HealthResult::Healthy)
            }
            Err(_) if matches!(&probe, Probe::Command(it) if it.is_over()) => return,
            Err(_) if lenient => None,
            Err(why) => {
                failures = failures.saturating_add(1);
                if failures == health.max_failures {
                    let why = format!("its health check failed ({failures} in a row): {why}");
                    let _ = results.send((id, HealthResult::Fatal(why))).await;
                    return;
                }
                (healthy.replace(false) != Some(false)).then_some(HealthResult::Unhealthy(why))
            }
        };
        if let Some(result) = result {
            let _ = results.send((id.clone(), result)).await;
        }
        tokio::time::sleep(Duration::from_millis(health.interval_millis)).await;
    }
}
