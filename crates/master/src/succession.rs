//! A member's life: it runs a core for as long as it leads, and otherwise sends callers on.

use std::sync::Arc;

use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::Error;
use crate::front::Front;
use crate::reign::Reign;
use crate::replication::{Group, Term};
use crate::services::Records;

/// Returns at `stop`, or with what the master must stop for.
pub(crate) async fn run(
    group: &Arc<Group>,
    front: &Front,
    mut stop: oneshot::Receiver<()>,
) -> Result<(), Error> {
    let (mut standing, mut leader) = (group.standing(), None);
    loop {
        let now = standing.borrow_and_update().clone();
        if std::mem::replace(&mut leader, now.leader.clone()) != now.leader {
            match &leader {
                Some(leader) => info!("following {leader}"),
                None => info!("no leader is known"),
            }
        }
        let Some(term) = now.leads else {
            tokio::select! {
                _ = standing.changed() => continue,
                _ = &mut stop => return Ok(()),
            }
        };
        let term = group.term(term);
        let begun = tokio::select! {
            begun = begin(&term, front, group.address().unwrap_or_default()) => begun?,
            _ = &mut stop => return Ok(()),
        };
        let Some(mut reign) = begun else {
            // Raft knows that the lead is gone, and is about to say so.
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            continue;
        };
        info!("leading");
        let lead = async {
            tokio::select! {
                () = async { term.finish_change().await; std::future::pending().await } => {}
                () = term.ended() => {}
            }
        };
        let outcome = tokio::select! {
            () = lead => None,
            failure = reign.failed() => Some(Err(failure)).filter(|it| !matches!(it, Err(Error::WriteFailed(_)))),
            _ = &mut stop => Some(Ok(())),
        };
        front.follow().await;
        reign.end().await;
        match outcome {
            Some(outcome) => return outcome,
            None => warn!("no longer leading: no majority of the members is behind this master"),
        }
    }
}

/// `None` if the lead was lost meanwhile.
async fn begin(term: &Term, front: &Front, address: String) -> Result<Option<Reign>, Error> {
    let Ok(entries) = term.records().await else { return Ok(None) };
    let (config, metrics, sink) = (front.config.clone(), front.metrics.clone(), term.clone());
    match crate::master::blocking(move || Reign::begin(&config, metrics, entries, sink)).await {
        Ok((reign, inbox)) => {
            front.lead(inbox, address, Records::Replicated(term.clone())).await;
            Ok(Some(reign))
        }
        Err(Error::Store(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
