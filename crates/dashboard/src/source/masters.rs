//! The masters of the cluster. Finding out that one is down takes seconds, so they are listed in the
//! background.

use std::sync::Arc;
use std::time::Duration;

use allot_sdk::api::MasterView;
use tokio::time::{Instant, timeout};

use super::Source;

const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a page waits for the first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_millis(40);
/// How often pages that need only the addresses cause a new list.
const ADDRESSES_LIFETIME: Duration = Duration::from_secs(60);

/// The masters, or why they could not be listed.
pub type Masters = Result<Vec<MasterView>, String>;

#[derive(Default)]
pub(super) struct KnownMasters {
    latest: Option<Arc<Masters>>,
    /// Whether a page has asked for `latest` since it was last refreshed.
    is_shown: bool,
    /// From the latest list that succeeded.
    addresses: Option<Vec<String>>,
    addresses_asked_at: Option<Instant>,
}

impl Source {
    pub async fn masters(self: &Arc<Self>) -> Option<Arc<Masters>> {
        let was_shown = std::mem::replace(&mut self.masters.lock().is_shown, true);
        let is_first = !was_shown && self.masters.lock().latest.is_none();
        if is_first {
            let _ = timeout(FIRST_LIST_TIMEOUT, tokio::spawn(self.clone().ask_masters())).await;
        }
        self.masters.lock().latest.clone()
    }

    /// The addresses at which a page may look for the next leader.
    pub fn other_masters(self: &Arc<Self>) -> Vec<String> {
        let peers = &self.leader.config().peers;
        let mut known = self.masters.lock();
        let is_due = known.addresses_asked_at.is_none_or(|at| at.elapsed() > ADDRESSES_LIFETIME);
        if is_due && !peers.is_empty() {
            known.addresses_asked_at = Some(Instant::now());
            drop(tokio::spawn(self.clone().ask_masters()));
        }
        let all = known.addresses.as_ref().unwrap_or(peers).iter();
        all.filter(|it| *it != self.leader.address()).cloned().collect()
    }

    async fn ask_masters(self: Arc<Self>) {
        let list = async { self.operator().await?.masters().await };
        let masters = match timeout(LIST_TIMEOUT, list).await {
            Ok(answer) => answer.map_err(|why| why.to_string()),
            Err(_) => Err("the masters did not answer in time".into()),
        };
        let mut known = self.masters.lock();
        if let Ok(masters) = &masters {
            known.addresses = Some(masters.iter().map(|it| it.address.clone()).collect());
        }
        known.latest = Some(Arc::new(masters));
    }

    /// Lists the masters again if a page shows them, and otherwise forgets the list.
    pub(super) fn refresh_masters(self: &Arc<Self>) {
        let mut known = self.masters.lock();
        if std::mem::take(&mut known.is_shown) {
            drop(tokio::spawn(self.clone().ask_masters()));
        } else {
            known.latest = None;
        }
    }
}
