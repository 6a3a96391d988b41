//! What a task of the Mesos API finds when it starts: the agent's address, and its variables.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use allot_model::agent::{AgentInfo, Assignment};
use allot_model::{FrameworkName, Outcome, Reason, TaskKind, TaskSpec};

use crate::tasks::launcher::Rejection;
use crate::tasks::records::MesosRecord;

#[derive(Default)]
pub(crate) struct Setting {
    agent: String,
    /// As a task reaches it.
    endpoint: Option<SocketAddr>,
    /// A task's own variables replace these.
    pub defaults: BTreeMap<String, String>,
}

impl Setting {
    pub fn new(info: &AgentInfo, mut defaults: BTreeMap<String, String>) -> Self {
        if let Ok(path) = std::env::var("PATH") {
            defaults.entry("PATH".into()).or_insert(path);
        }
        let endpoint = info.mesos_address.map(|it| match it.ip().is_unspecified() {
            true => (Ipv4Addr::LOCALHOST, it.port()).into(),
            false => it,
        });
        Self { agent: info.id.to_string(), endpoint, defaults }
    }

    pub fn check(&self, task: &TaskSpec) -> Result<(), Rejection> {
        if task.gateway.is_some() && task.kind == TaskKind::Executor && self.endpoint.is_none() {
            let why = "this agent does not serve the Mesos executor API; start it with \
                       --mesos-listen, such as --mesos-listen 127.0.0.1:5051";
            return Err(Rejection::new(Outcome::Failed, Reason::LaunchFailed, why));
        }
        Ok(())
    }

    /// Those that name the task. A native task has none.
    pub fn variables(
        &self,
        task: &TaskSpec,
        framework: &FrameworkName,
        sandbox: &str,
        secret: Option<&str>,
    ) -> Vec<(&'static str, String)> {
        let Some(mesos) = &task.gateway else { return Vec::new() };
        let mut variables = vec![
            ("MESOS_FRAMEWORK_ID", framework.to_string()),
            ("MESOS_EXECUTOR_ID", mesos.executor_id.clone()),
            ("MESOS_SLAVE_ID", self.agent.clone()),
            ("MESOS_SANDBOX", sandbox.into()),
            ("MESOS_DIRECTORY", sandbox.into()),
            ("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", format!("{}secs", task.grace.as_secs_f64())),
            // Every task outlives a restart of the agent, whatever its framework asked for.
            ("MESOS_CHECKPOINT", "1".into()),
            ("MESOS_RECOVERY_TIMEOUT", "15mins".into()),
            ("MESOS_SUBSCRIPTION_BACKOFF_MAX", "2secs".into()),
        ];
        if let Some(endpoint) = self.endpoint {
            variables.push(("MESOS_AGENT_ENDPOINT", endpoint.to_string()));
            variables.push(("MESOS_SLAVE_PID", format!("slave(1)@{endpoint}")));
        }
        variables.extend(secret.map(|it| ("MESOS_EXECUTOR_AUTHENTICATION_TOKEN", it.into())));
        variables
    }

    /// `None` for a native task.
    pub fn record(&self, assignment: &Assignment) -> Option<MesosRecord> {
        let Assignment { task, framework, origin, .. } = assignment;
        let mesos = task.gateway.as_ref()?;
        Some(MesosRecord {
            framework: framework.to_string(),
            task_id: mesos.task_id.clone(),
            executor_id: mesos.executor_id.clone(),
            group: mesos.group.clone(),
            description: task.executor().map_or_else(|| mesos.annotation.to_vec(), |_| Vec::new()),
            principal: origin.as_ref().and_then(|it| Some(it.principal.as_ref()?.to_string())),
            name: task.name.clone(),
            uid: nix::unistd::geteuid().as_raw(),
            port: self.endpoint.map_or(0, |it| it.port().into()),
            ..MesosRecord::default()
        })
    }
}
