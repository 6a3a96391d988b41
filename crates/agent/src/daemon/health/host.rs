//! Runs the operator's `--health-command`. While it fails, the agent is set aside.

use std::process::Command;
use std::time::Duration;

use allot_proto::{TOKEN_FILE_VARIABLE, TOKEN_VARIABLE};
use tokio::task::JoinSet;

use super::command::run_on_host;
use super::probe;
use crate::Config;
use crate::host::condition::Conditions;

#[derive(Clone)]
pub(crate) struct HostCheck {
    script: String,
    interval: Duration,
    timeout: Duration,
}

impl HostCheck {
    pub fn of(config: &Config) -> Option<Self> {
        let interval = config.health_interval;
        let timeout = config.health_timeout;
        Some(Self { script: config.health_command.clone()?, interval, timeout })
    }

    /// Returns after the first run, so that an unhealthy machine never registers as healthy. Later
    /// runs continue until `set` is dropped.
    pub async fn start(self, conditions: Conditions, set: &mut JoinSet<()>) {
        self.once(&conditions).await;
        set.spawn(async move {
            loop {
                tokio::time::sleep(self.interval).await;
                self.once(&conditions).await;
            }
        });
    }

    async fn once(&self, conditions: &Conditions) {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(&self.script);
        // The command must not be able to act as the agent, toward the masters or systemd.
        for name in [TOKEN_VARIABLE, TOKEN_FILE_VARIABLE, "NOTIFY_SOCKET"] {
            command.env_remove(name);
        }
        let why = probe::within(self.timeout, run_on_host(command)).await.err();
        conditions.set_aside("health command", why.map(|why| format!("health command: {why}")));
    }
}
