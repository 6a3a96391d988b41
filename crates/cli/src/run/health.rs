//! The flags that describe a health check.

use std::time::Duration;

use allot_model::units::parse_duration;
use allot_model::{HealthCheck, Probe};

#[derive(clap::Args)]
#[command(next_help_heading = "Health check")]
pub struct HealthArgs {
    /// A shell command that must exit with 0; it runs as the task does
    #[arg(long, value_name = "SCRIPT", group = "probe")]
    health_cmd: Option<String>,
    /// A path that must answer a GET on the task's port with 200 to 399
    #[arg(long, value_name = "PATH", group = "probe")]
    health_http: Option<String>,
    /// The task's port must accept a connection
    #[arg(long, group = "probe")]
    health_tcp: bool,
    /// Probe ALLOT_PORTN; --ports then defaults to N+1 [default: 0]
    #[arg(long, value_name = "N", requires = "probe", conflicts_with = "health_cmd")]
    health_port: Option<u32>,
    /// The time between tries [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "probe", value_parser = parse_duration)]
    health_interval: Option<Duration>,
    /// A try that takes longer has failed [default: 5s]
    #[arg(long, value_name = "DURATION", requires = "probe", value_parser = parse_duration)]
    health_timeout: Option<Duration>,
    /// Failures do not count for this long, unless a try has succeeded [default: 30s]
    #[arg(long, value_name = "DURATION", requires = "probe", value_parser = parse_duration)]
    health_start_period: Option<Duration>,
    /// Kill the task after this many failures in a row; 0 never does [default: 3]
    #[arg(long, value_name = "N", requires = "probe")]
    health_max_failures: Option<u32>,
}

impl HealthArgs {
    pub fn ports_needed(&self) -> u64 {
        let uses_port = self.health_http.is_some() || self.health_tcp;
        if uses_port { u64::from(self.health_port.unwrap_or(0)) + 1 } else { 0 }
    }

    pub fn check(&self) -> Option<HealthCheck> {
        let port_index = self.health_port.unwrap_or(0);
        let mut check = HealthCheck::new(match (&self.health_cmd, &self.health_http) {
            (Some(script), _) => Probe::Command(["/bin/sh", "-c", script].map(Into::into).into()),
            (_, Some(path)) => Probe::http(port_index, path),
            _ if self.health_tcp => Probe::tcp(port_index),
            _ => return None,
        });
        check.interval = self.health_interval.unwrap_or(check.interval);
        check.timeout = self.health_timeout.unwrap_or(check.timeout);
        check.start_period = self.health_start_period.unwrap_or(check.start_period);
        check.max_failures = self.health_max_failures.unwrap_or(check.max_failures);
        Some(check)
    }
}
