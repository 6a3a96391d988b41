//! Health: of tasks, which this module checks while they run, and of the machine.

mod command;
pub(crate) mod launches;
pub(crate) mod machine;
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
use crate::host::clock;
use crate::runtime::cgroups::Group;
use crate::runtime::containment::TaskProcess;
use crate::runtime::health::{Finding, Health};
use crate::runtime::supervisor::wire::Launch;
use crate::sandbox::data_dir::DataDir;
use crate::tasks::launcher::Launcher;
use crate::tasks::state::TaskRecord;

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
        let probe = match health.argv.is_empty() {
            true => Probe::Port(self.published.clone()),
            false => Probe::Command(Arc::new(self.command(id, record, &health))),
        };
        let handle = self.loops.spawn(check(id.clone(), *health, probe, self.sender.clone()));
        self.by_task.insert(id.clone(), handle);
    }

    fn command(&self, id: &TaskId, record: &TaskRecord, health: &Health) -> TaskCommand {
        let group = record.cgroups.clone().map(|layout| Group::of(Arc::new(layout), id.as_str()));
        let Health { argv, env, cwd, user, .. } = health.clone();
        TaskCommand {
            launch: Launch {
                argv,
                env,
                cwd,
                user,
                keeps_attributes: self.embedded,
                ..Launch::default()
            },
            sandbox: self.dir.sandbox(id.as_str()),
            leader: record
                .terms
                .contained
                .then(|| TaskProcess::open(record.leader.unwrap_or(0), group.as_ref())),
            group,
        }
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
    probe: Probe,
    findings: mpsc::Sender<(TaskId, Finding)>,
) {
    let (mut healthy, mut failures) = (health.healthy, 0u32);
    let lenient_until = health.started_unix_micros + health.start_period_millis * 1000;
    loop {
        let lenient = healthy.is_none() && clock::now().as_micros() < lenient_until;
        let finding = match probe::once(&health, &probe).await {
            Ok(()) => {
                failures = 0;
                (healthy.replace(true) != Some(true)).then_some(Finding::Healthy)
            }
            Err(_) if matches!(&probe, Probe::Command(it) if it.is_over()) => return,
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
