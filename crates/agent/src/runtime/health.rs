//! A task's health check as it is stored, and what a check can find.

use allot_model::{HealthCheck, Probe, Resources};

use super::supervisor::wire::Launch;
use crate::host::users::Credentials;

/// A task's health check, and how it stands. It is stored, so that the next agent can go on.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub(crate) struct Health {
    /// Of a command, like the next three.
    #[prost(string, repeated, tag = "1")]
    pub argv: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub env: Vec<String>,
    #[prost(string, optional, tag = "3")]
    pub cwd: Option<String>,
    #[prost(message, optional, tag = "4")]
    pub user: Option<Credentials>,
    #[prost(uint32, tag = "5")]
    pub port: u32,
    #[prost(string, optional, tag = "6")]
    pub http_path: Option<String>,
    #[prost(uint64, tag = "7")]
    pub interval_millis: u64,
    #[prost(uint64, tag = "8")]
    pub timeout_millis: u64,
    #[prost(uint64, tag = "9")]
    pub start_period_millis: u64,
    #[prost(uint32, tag = "10")]
    pub max_failures: u32,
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
