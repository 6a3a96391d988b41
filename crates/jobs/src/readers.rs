//! How much each principal may read. A read takes the time of the owner whose job it is about, and
//! anyone may read any job.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::Semaphore;
use tokio::time::{Duration, Instant, sleep_until};

use crate::machine::Owner;

/// Of one principal. Its other reads and plans wait behind these, and not before another's.
const READS_AT_ONCE: usize = 2;
/// A principal's reads take at most one part in this many of the time.
const RATION: u32 = 20;
/// One that has been idle may read for this long at once.
const BURST: Duration = Duration::from_millis(100);

/// No more than there are tokens.
#[derive(Default)]
pub struct Readers(Mutex<BTreeMap<Owner, Arc<Reader>>>);

pub struct Reader {
    turns: Semaphore,
    /// When its ration will be whole again. A caller without a principal has none.
    refilled_at: Option<Mutex<Instant>>,
}

impl Readers {
    pub fn get(&self, principal: Owner) -> Arc<Reader> {
        let refilled_at = principal.is_some().then(|| Mutex::new(Instant::now()));
        let fresh = || Arc::new(Reader { turns: Semaphore::new(READS_AT_ONCE), refilled_at });
        let mut readers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        readers.entry(principal).or_insert_with(fresh).clone()
    }
}

impl Reader {
    /// Does `work` after the principal's earlier reads, once it has time left for it.
    pub async fn in_turn<T>(&self, work: impl Future<Output = T>) -> T {
        let _turn = self.turns.acquire().await;
        if let Some(end) = self.rest_ends(Instant::now()) {
            sleep_until(end).await;
        }
        work.await
    }

    fn rest_ends(&self, now: Instant) -> Option<Instant> {
        let refilled_at =
            *self.refilled_at.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let rest = refilled_at.duration_since(now).saturating_sub(BURST * RATION);
        (!rest.is_zero()).then(|| now + rest)
    }

    /// Counts the time that a read has taken of an owner's scheduler.
    pub fn charge(&self, began: Instant, ended: Instant) {
        if let Some(at) = &self.refilled_at {
            let mut at = at.lock().unwrap_or_else(PoisonError::into_inner);
            *at = began.max(*at) + (ended - began) * RATION;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_principal_that_has_read_beyond_its_burst_rests() {
        let readers = Readers::default();
        let [alice, bob, nobody] = ["alice", "bob", ""].map(|name| readers.get(name.parse().ok()));
        let now = Instant::now();
        alice.charge(now, now + BURST);
        assert_eq!(alice.rest_ends(now), None);
        alice.charge(now, now + Duration::from_millis(50));
        nobody.charge(now, now + 100 * BURST);
        assert_eq!(alice.rest_ends(now), Some(now + Duration::from_secs(1)));
        assert_eq!([bob.rest_ends(now), nobody.rest_ends(now)], [None, None]);
    }
}
