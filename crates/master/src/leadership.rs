//! Follows the group's elections: starts a leader term when this master wins, and ends it on
//! losing.

use std::sync::Arc;

use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::Error;
use crate::leader_term::LeaderTerm;
use crate::replication::{Group, RaftTerm};
use crate::router::MasterRouter;
use crate::services::Records;

/// Returns at `stop`, or with an error that must stop the master.
pub(crate) async fn run(
    group: &Arc<Group>,
    router: &MasterRouter,
    mut stop: oneshot::Receiver<()>,
) -> Result<(), Error> {
    let mut status = group.status();
    let mut leader = None;
    loop {
        let now = status.borrow_and_update().clone();
        if std::mem::replace(&mut leader, now.leader.clone()) != now.leader {
            match &leader {
                Some(leader) => info!("following {leader}"),
                None => info!("no leader is known"),
            }
        }
        let Some(term) = now.leading_term else {
            tokio::select! {
                _ = status.changed() => continue,
                _ = &mut stop => return Ok(()),
            }
        };
        let term = group.term(term);
        let begun = tokio::select! {
            begun = begin(&term, router, group) => begun?,
            _ = &mut stop => return Ok(()),
        };
        let Some((mut leader_term, has_archive)) = begun else {
            // Leadership is already lost, and Raft is about to report that.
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
            () = group.watch_archives(has_archive) => {
                info!("all masters can keep an archive; reloading the state to begin it");
                router.follow().await;
                leader_term.stop().await;
                continue;
            }
            failure = leader_term.failed() => Some(Err(failure)).filter(|it| !matches!(it, Err(Error::WriteFailed(_)))),
            _ = &mut stop => Some(Ok(())),
        };
        router.follow().await;
        leader_term.stop().await;
        match outcome {
            Some(outcome) => return outcome,
            None => {
                warn!("no longer leading: a majority of the members no longer follows this master")
            }
        }
    }
}

/// Starts the core and the leader's routes, and says whether the cluster has an archive. `None` if
/// leadership was lost meanwhile.
async fn begin(
    term: &RaftTerm,
    router: &MasterRouter,
    group: &Group,
) -> Result<Option<(LeaderTerm, bool)>, Error> {
    let Ok(entries) = term.records().await else { return Ok(None) };
    let has_archive = crate::archive::first_in(&entries).is_some();
    let may_begin = !has_archive && group.can_all_keep_archives().await;
    let archive = group.archive().map(|it| (it.clone(), may_begin));
    let address = group.address().unwrap_or_default();
    let config = router.config.clone();
    let metrics = router.metrics.clone();
    let delivery = router.delivery.clone();
    let sink = term.clone();
    match crate::master::blocking(move || {
        LeaderTerm::start(&config, metrics, delivery, archive, entries, sink)
    })
    .await
    {
        Ok((leader_term, engine)) => {
            router.lead(engine, address, Records::Replicated(term.clone())).await;
            Ok(Some((leader_term, has_archive || may_begin)))
        }
        Err(Error::Store(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
