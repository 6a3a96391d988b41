//! The operator's calls about the masters themselves.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_proto::v1::masters_client::MastersClient;
use allot_proto::{FindLeaderError, is_redirection, v1 as api};
use tokio::time::timeout;
use tonic::{Code, Response};

use super::{Operator, READ_TIMEOUT, Repeat};
use crate::{Error, dial};

/// Somewhat more than the leader gives a new member to catch up.
const ADD_TIMEOUT: Duration = Duration::from_secs(16 * 60);

impl Operator {
    /// Returns once there is a leader. Like any call, it waits 15 seconds for one.
    pub async fn wait_for_leader(&self) -> Result<(), Error> {
        self.read(rpc!(MastersClient::find_leader, api::FindLeaderRequest {})).await.map(drop)
    }

    /// The state of each master, as the leader sees it. Without a leader, any master answers.
    pub async fn masters(&self) -> Result<Vec<api::MasterView>, Error> {
        match self.list_masters().await {
            // The master that was asked may have just stopped.
            Err(Error::Unreachable { .. }) if self.0.dialer.is_group() => self.list_masters().await,
            listed => listed,
        }
    }

    async fn list_masters(&self) -> Result<Vec<api::MasterView>, Error> {
        let dialer = &self.0.dialer;
        let mut client = MastersClient::new(match dialer.dial().await {
            Ok(leader) => leader.channel(),
            Err(FindLeaderError::NoLeader { responder, .. }) => responder,
            Err(missed) => return Err(dial::error(dialer, missed)),
        });
        let answer = timeout(READ_TIMEOUT, client.list_masters(api::ListMastersRequest {}))
            .await
            .map_err(|_| Error::unreachable(dialer.given(), "it does not answer"))?;
        let listed = answer.map_err(|status| Error::from_status(dialer.given(), &status))?;
        Ok(listed.into_inner().masters)
    }

    /// Adds the master at `address` to the group. It must run with `--peers` on an empty data
    /// directory. Returns once it has caught up and votes, which may take minutes. Repeating the
    /// call is harmless.
    pub async fn add_master(&self, address: &str) -> Result<(), Error> {
        let send =
            rpc!(MastersClient::add_master, api::AddMasterRequest { address: address.into() });
        self.0.call(Repeat::Safe, ADD_TIMEOUT, send).await.map(drop)
    }

    /// Removes the master at `address`, which may be the leader, from the group. This is refused
    /// unless a majority of the remaining masters is working.
    pub async fn remove_master(&self, address: &str) -> Result<(), Error> {
        let may_be_done = &AtomicBool::new(false);
        let send = |channel| async move {
            let request = api::RemoveMasterRequest { address: address.into() };
            match MastersClient::new(channel).remove_master(request).await {
                Err(it) if it.code() == Code::NotFound && may_be_done.load(Ordering::Relaxed) => {
                    Ok(Response::new(api::RemoveMasterResponse {}))
                }
                Err(status) => {
                    may_be_done.fetch_or(!is_redirection(&status), Ordering::Relaxed);
                    Err(status)
                }
                removed => removed,
            }
        };
        self.wait(send).await.map(drop)
    }
}
