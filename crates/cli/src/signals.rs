//! The signals that ask a daemon to stop.

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM and SIGINT. One that arrives before anyone waits is kept.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Option<Signal>,
}

impl StopSignals {
    pub fn catch() -> anyhow::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate()).context("cannot catch SIGTERM")?,
            interrupt: signal(SignalKind::interrupt()).context("cannot catch SIGINT")?,
            hangup: None,
        })
    }

    /// Also catches SIGHUP, unless it is ignored, as under `nohup`.
    pub fn and_hangup(mut self) -> anyhow::Result<Self> {
        if !is_ignored(SignalKind::hangup()) {
            self.hangup = Some(signal(SignalKind::hangup()).context("cannot catch SIGHUP")?);
        }
        Ok(self)
    }

    /// Waits for the next one, and gives its name.
    pub async fn next(&mut self) -> &'static str {
        let name = tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
            Some(()) = async { self.hangup.as_mut()?.recv().await } => "SIGHUP",
        };
        // A closing terminal may send SIGHUP twice, which must not cut the shutdown short. tokio
        // keeps the handler installed.
        self.hangup = None;
        name
    }

    /// Waits for `failed` or for a signal, whichever is first.
    pub async fn or_failure<E>(&mut self, failed: impl Future<Output = E>) -> Result<(), E> {
        tokio::select! {
            name = self.next() => {
                tracing::info!("stopping on {name}");
                Ok(())
            }
            error = failed => Err(error),
        }
    }

    /// Awaits `shutdown`, unless a second signal interrupts it.
    pub async fn unless_repeated(&mut self, shutdown: impl Future) -> anyhow::Result<()> {
        tokio::select! {
            _ = shutdown => Ok(()),
            name = self.next() => anyhow::bail!("{name} cut the shutdown short"),
        }
    }
}

pub fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (kind.as_raw_value() - 1)) != 0)
}
