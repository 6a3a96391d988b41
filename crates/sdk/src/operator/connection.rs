//! How an operator's call gets to the leader, and when it is sent again.

use std::sync::Arc;
use std::time::Duration;

use allot_proto::{Backoff, Channel, is_redirection};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Response, Status};

use crate::Error;
use crate::dial::{self, Dialer, LEADER_TIMEOUT, Leader};

/// What to do with a call that was cut off, and so may have taken effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeat {
    /// A second has the effect and the answer of the first.
    Safe,
    /// A second would be refused if the first took effect, or could hit a namesake.
    Never,
}

/// The outcome of a dial, and when that ended.
type Dial = (Instant, Result<Leader, Error>);

#[derive(Debug)]
pub(super) struct Connection {
    pub dialer: Arc<Dialer>,
    last: Mutex<Dial>,
}

impl Connection {
    /// Needs a master that answers, but no leader.
    pub async fn open(dialer: Arc<Dialer>) -> Result<Self, Error> {
        match dial::leader(&dialer).await {
            Err(error) if !is_worth_waiting(&error) => Err(error),
            found => Ok(Self { dialer, last: Mutex::new((Instant::now(), found)) }),
        }
    }

    /// Calls that fail together dial once. `failed` is the dial that has let this caller down.
    async fn leader(&self, failed: Option<Instant>) -> Dial {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        if Some(last.0) == failed || (last.1.is_err() && last.0 <= asked) {
            let found = dial::leader(&self.dialer).await;
            *last = (Instant::now(), found);
        }
        last.clone()
    }

    /// Waits for a leader for as long as some master answers, up to [`LEADER_TIMEOUT`].
    pub async fn call<A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        repeat: Repeat,
        call_timeout: Duration,
        send: impl Fn(Channel) -> F,
    ) -> Result<A, Error> {
        let masters = self.dialer.given();
        let (mut backoff, mut failed, mut failing_since) = (Backoff::gentle(), None, None);
        loop {
            let (dial, leader) = self.leader(failed).await;
            let error = match leader {
                Err(error) if is_worth_waiting(&error) => error,
                Err(error) => return Err(error),
                // Its one try is not spent on a connection that broke long ago.
                Ok(leader) if repeat == Repeat::Never && !leader.still_leads().await => {
                    Error::unreachable(masters, "the leader has gone")
                }
                Ok(leader) => match timeout(call_timeout, send(leader.channel())).await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) => match Error::from_status(masters, &status) {
                        error if is_redirection(&status) => error,
                        // Turned away at the door, and not acted on.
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
            // The first failure may be no more than an old connection.
            if failed.replace(dial).is_some() {
                sleep(backoff.next_delay().min(left)).await;
            }
        }
    }
}

/// Whether a failed dial is worth waiting out: masters answer, and are electing or busy.
fn is_worth_waiting(error: &Error) -> bool {
    error.is_transient() && !matches!(error, Error::Unreachable { .. })
}
