//! Health checks of running tasks.

use std::time::Duration;

use crate::{Invalid, Resources, limits};

/// A probe that the agent repeats while the task runs. A status update is sent whenever the task
/// becomes healthy or unhealthy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealthCheck {
    /// What the agent tests.
    pub probe: Probe,
    /// The time between the end of one probe and the start of the next.
    pub interval: Duration,
    /// A probe that takes longer has failed.
    pub timeout: Duration,
    /// Failures do not count for this long after the task starts, unless a probe has already
    /// succeeded.
    pub start_period: Duration,
    /// After this many failures in a row the task is killed, and has failed. Zero never kills.
    pub max_failures: u32,
}

/// The test that a [`HealthCheck`] repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probe {
    /// A command that must exit with 0. It runs as the task's user, within the task's limits.
    Command(Vec<String>),
    /// A GET on loopback that must be answered with a status from 200 to 399.
    #[non_exhaustive]
    Http {
        /// Which of the task's ports: 0 for `ALLOT_PORT0`.
        port_index: u32,
        /// Starts with `/`.
        path: String,
    },
    /// A connection on loopback that must be accepted.
    #[non_exhaustive]
    Tcp {
        /// Which of the task's ports: 0 for `ALLOT_PORT0`.
        port_index: u32,
    },
}

impl Probe {
    /// An [HTTP](Self::Http) probe.
    pub fn http(port_index: u32, path: impl Into<String>) -> Self {
        Self::Http { port_index, path: path.into() }
    }

    /// A [TCP](Self::Tcp) probe.
    pub fn tcp(port_index: u32) -> Self {
        Self::Tcp { port_index }
    }
}

impl HealthCheck {
    /// A check with an interval of 10 seconds, a timeout of 5, a start period of 30, and a kill
    /// after 3 failures.
    pub fn new(probe: Probe) -> Self {
        let seconds = Duration::from_secs;
        Self {
            probe,
            interval: seconds(10),
            timeout: seconds(5),
            start_period: seconds(30),
            max_failures: 3,
        }
    }

    pub(crate) fn texts(&self) -> &[String] {
        match &self.probe {
            Probe::Command(argv) => argv,
            Probe::Http { path, .. } => std::slice::from_ref(path),
            Probe::Tcp { .. } => &[],
        }
    }

    pub(crate) fn validate(&self, resources: &Resources) -> Result<(), Invalid> {
        let allowed = Duration::from_millis(100)..=limits::GRACE;
        if !allowed.contains(&self.interval)
            || !allowed.contains(&self.timeout)
            || self.start_period > limits::GRACE
        {
            return Err(Invalid::new(
                "a health check's interval and timeout are from 100ms to 24h, and its start period at most 24h",
            ));
        }
        let ports = resources.amounts().port_count();
        match &self.probe {
            Probe::Command(argv)
                if argv.first().is_none_or(String::is_empty)
                    || argv.iter().any(|it| it.contains('\0')) =>
            {
                Err(Invalid::new("the health command is empty, or contains a NUL byte"))
            }
            Probe::Http { port_index, .. } | Probe::Tcp { port_index }
                if u64::from(*port_index) >= ports =>
            {
                Err(Invalid::new(format!(
                    "the health check needs ALLOT_PORT{port_index}, and the task asks for {ports} ports"
                )))
            }
            Probe::Http { path, .. }
                if !path.starts_with('/') || !path.bytes().all(|it| it.is_ascii_graphic()) =>
            {
                Err(Invalid::value(
                    "health path",
                    path,
                    "start with '/', and percent-encode spaces and the like",
                ))
            }
            Probe::Command(_) | Probe::Http { .. } | Probe::Tcp { .. } => Ok(()),
        }
    }
}
