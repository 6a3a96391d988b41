//! The signals that ask a daemon to stop.

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM and SIGINT. One that arrives before anyone waits is kept.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn catch() -> anyhow::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate()).context("cannot catch SIGTERM")?,
            interrupt: signal(SignalKind::interrupt()).context("cannot catch SIGINT")?,
        })
    }

    /// Waits for the next one, and gives its name.
    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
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

    /// Awaits `shutdown`, unless another signal says that the operator will not wait.
    pub async fn unless_repeated(&mut self, shutdown: impl Future) -> anyhow::Result<()> {
        tokio::select! {
            _ = shutdown => Ok(()),
            name = self.next() => anyhow::bail!("{name} cut the shutdown short"),
        }
    }
}
