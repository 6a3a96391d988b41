//! Runs tasks' health checks. `host` and `launches` check the machine itself.

mod command;
pub(crate) mod host;
pub(crate) mod launches;
mod probe;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use allot_model::TaskId;
use allot_model::agent::AgentInfo;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tonic::Code;

use self::command::TaskCommand;
use self::probe::Probe;
use crate::daemon::calls::Caller;
use crate::daemon::entry::Entry;
use crate::daemon::launch::Launcher;
use crate::formats::HealthRecord;
use crate::formats::call::Kind;
use crate::host::clock;
use crate::tasks::HealthResult;
use crate::tasks::TaskRecord;

/// The running health checks of tasks. Dropping this stops them.
pub(crate) struct Checks {
    supervisor: Caller,
    /// The address or name under which discovery lists this agent's tasks.
    published: String,
    loops: JoinSet<()>,
    by_task: HashMap<TaskId, AbortHandle>,
    sender: mpsc::Sender<(TaskId, HealthResult)>,
    pub results: mpsc::Receiver<(TaskId, HealthResult)>,
}

impl Checks {
    pub fn new(supervisor: Caller, info: &AgentInfo) -> Self {
        let (sender, results) = mpsc::channel(64);
        Self {
            supervisor,
            published: info.attributes.get("address").unwrap_or(info.hostname.as_str()).into(),
            loops: JoinSet::new(),
            by_task: HashMap::new(),
            sender,
            results,
        }
    }

    /// Starts or stops the task's health check, so that it runs exactly while the task does.
    pub fn update(&mut self, launcher: &Launcher, id: &TaskId, record: Option<&TaskRecord>) {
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
        let entry = (!health.argv.is_empty()).then(|| Entry::new(launcher, id, record));
        // Release 0.1 stored the whole environment, and its supervisor answers no calls.
        let supervisor = record.setting.is_some().then(|| self.supervisor.clone());
        let published = self.published.clone();
        let results = self.sender.clone();
        let task = id.clone();
        let handle = self.loops.spawn(async move {
            let probe = match entry {
                None => Ok(Probe::Port(published)),
                Some(entry) => command_probe(entry, &health, supervisor).await,
            };
            match probe {
                Ok(probe) => check(task, *health, probe, results).await,
                Err(error) => {
                    let why = format!("cannot start it: {error}");
                    let _ = results.send((task, HealthResult::Unhealthy(why))).await;
                }
            }
        });
        self.by_task.insert(id.clone(), handle);
    }
}

async fn command_probe(
    entry: io::Result<Entry>,
    health: &HealthRecord,
    supervisor: Option<Caller>,
) -> io::Result<Probe> {
    let mut entry = entry?;
    if let Some(supervisor) = supervisor {
        let kept = loop {
            match supervisor.call(&entry.launch.id, Kind::ReadEnvironment(())).await {
                // Ask the next supervisor.
                Err((Code::Unavailable, _)) => tokio::time::sleep(Duration::from_millis(100)).await,
                // The task has ended, and the driver is about to stop this check.
                Err(_) => std::future::pending().await,
                Ok(answer) => break answer.environment,
            }
        };
        let set = move || {
            entry.set_environment(&kept);
            entry
        };
        entry = tokio::task::spawn_blocking(set).await?;
    }
    let argv = health.argv.clone();
    Ok(Probe::Command(Arc::new(TaskCommand { entry, argv, hides_output: health.has_secrets })))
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
    // The check may fail for that reason alone, which must not cost the task its life.
    let has_lost_secrets =
        matches!(&probe, Probe::Command(it) if it.lacks_any(&health.secret_variables));
    loop {
        let lenient = healthy.is_none() && clock::now().as_micros() < lenient_until;
        let result = match probe::once(&health, &probe).await {
            Ok(()) => {
                failures = 0;
                (healthy.replace(true) != Some(true)).then_some(HealthResult::Healthy)
            }
            // A check fails once the task's command has ended, and that means nothing.
            Err(_) if matches!(&probe, Probe::Command(it) if it.entry.is_over()) => return,
            Err(_) if lenient || has_lost_secrets => None,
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
