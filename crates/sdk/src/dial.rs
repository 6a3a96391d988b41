//! Finds the leading master, and turns a failure to do so into an SDK [`Error`].

use std::sync::Arc;
use std::time::Duration;

use allot_proto::Missed;
pub(crate) use allot_proto::{Dialer, Leader};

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

pub(crate) fn error(dialer: &Dialer, missed: Missed) -> Error {
    match missed {
        Missed::Unreachable { cause } => Error::unreachable(dialer.given(), cause),
        Missed::Untrusted { cause } => Error::Untrusted { cause },
        Missed::Refused(refusal) => refusal.into(),
        Missed::NoLeader { cause, .. } => {
            Error::NoLeader { masters: dialer.given().to_string(), cause }
        }
    }
}
