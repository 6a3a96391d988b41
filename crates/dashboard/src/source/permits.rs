//! Limits how many requests of one kind are served at once, in all and for each principal.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{Grant, Principal, Refusal, RefusalKind};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Permits {
    /// What is counted, in the plural.
    noun: &'static str,
    in_all: usize,
    per_principal: usize,
    shared: Arc<Semaphore>,
    /// The number of tokens bounds this map.
    own: Mutex<BTreeMap<Principal, Arc<Semaphore>>>,
}

/// To be held while the request is served.
pub type Permit = Vec<OwnedSemaphorePermit>;

impl Permits {
    pub fn new(noun: &'static str, in_all: usize, per_principal: usize) -> Self {
        let shared = Arc::new(Semaphore::new(in_all));
        Self { noun, in_all, per_principal, shared, own: Mutex::default() }
    }

    pub fn acquire(&self, grant: Option<&Grant>) -> Result<Permit, Refusal> {
        let Self { noun, in_all, per_principal, .. } = self;
        let own = grant.map(|it| {
            let fresh = || Semaphore::new(*per_principal).into();
            self.own.lock().entry(it.principal.clone()).or_insert_with(fresh).clone()
        });
        let permits =
            own.into_iter().chain([self.shared.clone()]).map(Semaphore::try_acquire_owned);
        permits.collect::<Result<_, _>>().map_err(|_| {
            let why = format!(
                "the master serves at most {in_all} {noun} at once, and {per_principal} for one \
                 principal; try again"
            );
            Refusal::new(RefusalKind::Busy, why)
        })
    }
}

#[cfg(test)]
mod tests {
    use allot_model::TokenKind;

    use super::*;

    #[test]
    fn one_principal_cannot_take_every_permit() {
        let permits = Permits::new("downloads", 2, 1);
        let [ann, bob] = ["ann", "bob"].map(|it| Grant::new(it.parse().unwrap(), TokenKind::Admin));
        let first = permits.acquire(Some(&ann)).unwrap();
        assert!(permits.acquire(Some(&ann)).is_err());
        let _second = permits.acquire(Some(&bob)).unwrap();
        assert!(permits.acquire(None).is_err());
        drop(first);
        assert!(permits.acquire(Some(&ann)).is_ok());
    }
}
