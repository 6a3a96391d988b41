//! Finds the leading master, and turns a failure to do so into an SDK [`Error`].

use std::sync::Arc;
use std::time::Duration;

use allot_proto::{Backoff, FindLeaderError};
pub(crate) use allot_proto::{Dialer, Leader};
use tokio::time::{Instant, sleep};

use crate::{Credentials, Error};

/// How long a call waits for an election, if masters answer but none of them leads.
pub(crate) const LEADER_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) fn dialer(masters: &str, credentials: Credentials) -> Result<Arc<Dialer>, Error> {
    Ok(Arc::new(Dialer::new(masters.parse()?, credentials, &[])))
}

/// Asks each master at most once.
pub(crate) async fn leader(dialer: &Arc<Dialer>) -> Result<Leader, Error> {
    let mut leader = dialer.dial().await.map_err(|missed| error(dialer, missed))?;
    dialer.adopt(&mut leader);
    Ok(leader)
}

pub(crate) fn error(dialer: &Dialer, missed: FindLeaderError) -> Error {
    match missed {
        FindLeaderError::Unreachable { cause } => Error::unreachable(dialer.given(), cause),
        FindLeaderError::Untrusted { cause } => Error::Untrusted { cause },
        FindLeaderError::Refused(refusal) => refusal.into(),
        FindLeaderError::NoLeader { cause, .. } => {
            Error::NoLeader { masters: dialer.given().to_string(), cause }
        }
    }
}

/// Repeats a call while it fails with a transient error, for up to `limit` after the first failure.
pub(crate) async fn retry<T, F: Future<Output = Result<T, Error>>>(
    limit: Duration,
    call: impl Fn() -> F,
) -> Result<T, Error> {
    let mut backoff = Backoff::gentle();
    let mut failing_since = None;
    loop {
        let result = call().await;
        let left = limit.saturating_sub(failing_since.get_or_insert_with(Instant::now).elapsed());
        if left.is_zero() || !result.as_ref().is_err_and(Error::is_transient) {
            return result;
        }
        sleep(backoff.next_delay().min(left)).await;
    }
}
