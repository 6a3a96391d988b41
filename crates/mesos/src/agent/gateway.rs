//! The agent's [`Gateway`] for Mesos: the environment of Mesos tasks, and the rules for Mesos
//! executors.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_agent::gateway::{AgentHandle, Environment, ExecutorPolicy, Gateway, GatewayLaunch};
use allot_model::Invalid;
use allot_proto::{LocalUsers, UserIds};
use tokio::net::TcpListener;
use tracing::info;

use super::callers::SocketSearch;
use super::{Api, server};

/// Lets an agent run Mesos tasks and executors, and serve the Mesos agent endpoints.
#[derive(Debug)]
pub struct AgentApi {
    listen: Option<SocketAddr>,
    allowed_users: UserIds,
    default_env: BTreeMap<String, String>,
}

impl AgentApi {
    /// The arguments are the agent's `--mesos-listen`, `--allow-users` and `--mesos-env`. Without
    /// an address to listen on, the agent runs Mesos commands but no Mesos executors.
    pub fn new(
        listen: Option<SocketAddr>,
        allow_users: &LocalUsers,
        mut default_env: BTreeMap<String, String>,
    ) -> Result<Arc<Self>, Invalid> {
        if let Ok(path) = std::env::var("PATH") {
            default_env.entry("PATH".into()).or_insert(path);
        }
        let allowed_users = allow_users.look_up("--allow-users")?;
        Ok(Arc::new(Self { listen, allowed_users, default_env }))
    }
}

impl Gateway for AgentApi {
    fn listen_address(&self) -> Option<SocketAddr> {
        self.listen
    }

    fn executor_policy(&self) -> ExecutorPolicy {
        ExecutorPolicy {
            endpoint_variable: "MESOS_AGENT_ENDPOINT",
            // A Mesos executor expects a SHUTDOWN event and a grace period before any signal.
            grace_after_shutdown: Some(Duration::from_secs(1)),
            // Mesos never kills an executor for being slow to stop a task.
            tolerates_slow_kills: true,
            // Mesos frameworks retry a task with more memory only if it fails for this reason.
            tasks_share_out_of_memory: true,
            // What a Mesos executor's tasks have written stays in its sandbox.
            disk_limit_never_shrinks: true,
        }
    }

    fn environment(&self, launch: &GatewayLaunch) -> Result<Environment, String> {
        let GatewayLaunch { agent, task, names, framework, sandbox, executor_secret } = *launch;
        let mut variables = vec![
            ("MESOS_FRAMEWORK_ID", framework.to_string()),
            ("MESOS_EXECUTOR_ID", names.executor_id.clone()),
            ("MESOS_SLAVE_ID", agent.id.to_string()),
            ("MESOS_SANDBOX", sandbox.into()),
            ("MESOS_DIRECTORY", sandbox.into()),
            ("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", format!("{}secs", task.grace.as_secs_f64())),
            // Every task survives a restart of the agent, whatever its framework asked for.
            ("MESOS_CHECKPOINT", "1".into()),
            ("MESOS_RECOVERY_TIMEOUT", "15mins".into()),
            ("MESOS_SUBSCRIPTION_BACKOFF_MAX", "2secs".into()),
        ];
        if let Some(mut endpoint) = agent.mesos_address {
            if endpoint.ip().is_unspecified() {
                endpoint = (Ipv4Addr::LOCALHOST, endpoint.port()).into();
            }
            variables.push(("MESOS_AGENT_ENDPOINT", endpoint.to_string()));
            variables.push(("MESOS_SLAVE_PID", format!("slave(1)@{endpoint}")));
        } else if executor_secret.is_some() {
            let why = "this agent does not serve the Mesos executor API; start it with \
                       --mesos-listen, such as --mesos-listen 127.0.0.1:5051";
            return Err(why.into());
        }
        if let Some(secret) = executor_secret {
            variables.push(("MESOS_EXECUTOR_AUTHENTICATION_TOKEN", secret.into()));
        }
        let fixed = variables.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Ok(Environment { defaults: self.default_env.clone(), fixed })
    }

    fn serve(&self, listener: TcpListener, agent: AgentHandle) {
        if let Some(address) = agent.info().mesos_address {
            info!("serving the Mesos API on {address}");
        }
        // With credentials, other principals' tasks may run as the agent's own user.
        let tenants = if agent.has_credentials() { agent.task_uids() } else { &[] };
        let api = Api {
            allowed_users: self.allowed_users.clone().and_own_except(tenants),
            agent,
            socket_search: SocketSearch::new(),
            started: Instant::now(),
        };
        tokio::spawn(server::run(listener, Arc::new(api)));
    }
}
