//! Sends an operator's call to the leader, and decides when to send it again.

use std::sync::Arc;
use std::time::Duration;

use allot_proto::{Backoff, Channel, is_redirection};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::Answer;
use crate::Error;
use crate::dial::{self, Dialer, LEADER_TIMEOUT, Leader};

/// Whether to repeat a call that got no answer, and so may have taken effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeat {
    /// Repeating it has the same effect and answer.
    Safe,
    /// A repeat would be refused if the first call took effect, or could hit a new object of the
    /// same name.
    Never,
}

/// When a dial ended, and its result.
type Dial = (Instant, Result<Leader, Error>);

#[derive(Debug)]
pub(super) struct Connection {
    pub dialer: Arc<Dialer>,
    last: Mutex<Dial>,
}

impl Connection {
    /// Succeeds if a master answers, even if there is no leader.
    pub async fn open(dialer: Arc<Dialer>) -> Result<Self, Error> {
        match dial::leader(&dialer).await {
            Err(error) if !is_worth_waiting(&error) => Err(error),
            found => Ok(Self { dialer, last: Mutex::new((Instant::now(), found)) }),
        }
    }

    /// Returns the last dial, or dials again if that one failed. `failed` identifies the dial whose
    /// connection has just failed for this caller, so that concurrent calls share one new dial.
    async fn leader(&self, failed: Option<Instant>) -> Dial {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        if Some(last.0) == failed || (last.1.is_err() && last.0 <= asked) {
            let found = dial::leader(&self.dialer).await;
            *last = (Instant::now(), found);
        }
        last.clone()
    }

    /// While some master answers, waits up to [`LEADER_TIMEOUT`] for a leader.
    pub async fn call<A, F: Answer<A>>(
        &self,
        repeat: Repeat,
        call_timeout: Duration,
        send: impl Fn(Channel) -> F,
    ) -> Result<A, Error> {
        let masters = self.dialer.given();
        let mut backoff = Backoff::gentle();
        let mut failed = None;
        let mut failing_since = None;
        loop {
            let (dial, leader) = self.leader(failed).await;
            let error = match leader {
                Err(error) if is_worth_waiting(&error) => error,
                Err(error) => return Err(error),
                // The call gets only one try, so check first that the connection still works.
                Ok(leader) if repeat == Repeat::Never && !leader.still_leads().await => {
                    Error::unreachable(masters, "the connection to the leader broke")
                }
                Ok(leader) => match timeout(call_timeout, send(leader.channel())).await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) => match Error::from_status(masters, &status) {
                        error if is_redirection(&status) => error,
                        // The master throttled the call and did not act on it, so any call can be
                        // repeated.
                        error @ Error::Refused(_) if status.code() == Code::ResourceExhausted => {
                            let waited = failing_since.get_or_insert(Instant::now()).elapsed();
                            if waited >= LEADER_TIMEOUT {
                                return Err(error);
                            }
                            sleep(backoff.next_delay()).await;
                            continue;
                        }
                        error @ Error::Unreachable { .. } if repeat == Repeat::Safe => error,
                        Error::Unreachable { cause, .. } => return Err(Error::CutOff { cause }),
                        error => return Err(error),
                    },
                    Err(_) => {
                        let cause = format!("no answer in {} s", call_timeout.as_secs());
                        return Err(match repeat {
                            Repeat::Safe => Error::unreachable(masters, cause),
                            Repeat::Never => Error::CutOff { cause },
                        });
                    }
                },
            };
            let left = LEADER_TIMEOUT
                .saturating_sub(failing_since.get_or_insert(Instant::now()).elapsed());
            if left.is_zero() {
                return Err(error.after_waiting(LEADER_TIMEOUT));
            }
            // The first failure may only be a stale connection, so retry it at once.
            if failed.replace(dial).is_some() {
                sleep(backoff.next_delay().min(left)).await;
            }
        }
    }
}

/// Whether a dial failed only because the masters are electing a leader or are busy.
fn is_worth_waiting(error: &Error) -> bool {
    error.is_transient() && !matches!(error, Error::Unreachable { .. })
}
