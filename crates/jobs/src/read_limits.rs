//! How much each principal may read. A read takes the time of the owner whose job it is about, and
//! anyone may read any job.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::Semaphore;
use tokio::time::{Duration, Instant, sleep_until};

use crate::scheduler::Owner;

/// Of one principal. Its other reads and plans wait behind these, and not before another's.
const READS_AT_ONCE: usize = 2;
/// A principal's reads take at most one part in this many of the time.
const TIME_SHARE_DIVISOR: u32 = 20;
/// One that has been idle may read for this long at once.
const BURST: Duration = Duration::from_millis(100);

/// No more than there are tokens.
#[derive(Default)]
pub struct ReadLimits(Mutex<BTreeMap<Owner, Arc<ReadLimit>>>);

pub struct ReadLimit {
    turns: Semaphore,
    /// When its ration will be whole again. A caller without a principal has none.
    refilled_at: Option<Mutex<Instant>>,
}

impl ReadLimits {
    pub fn get(&self, principal: Owner) -> Arc<ReadLimit> {
        let refilled_at = principal.is_some().then(|| Mutex::new(Instant::now()));
        let fresh = || Arc::new(ReadLimit { turns: Semaphore::new(READS_AT_ONCE), refilled_at });
        let mut read_limits = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        read_limits.entry(principal).or_insert_with(fresh).clone()
    }
}

impl ReadLimit {
    /// Does `work` after the principal's earlier reads, once it has time left for it.
    pub async fn throttle<T>(&self, work: impl Future<Output = T>) -> T {
        let _turn = self.turns.acquire().await;
        if let Some(end) = self.throttled_until(Instant::now()) {
            sleep_until(end).await;
        }
        work.await
    }

    fn throttled_until(&self, now: Instant) -> Option<Instant> {
        let refilled_at =
            *self.refilled_at.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let rest = refilled_at.duration_since(now).saturating_sub(BURST * TIME_SHARE_DIVISOR);
        (!rest.is_zero()).then(|| now + rest)
    }

    /// Counts the time that a read has taken of an owner's scheduler.
    pub fn charge(&self, began: Instant, ended: Instant) {
        if let Some(at) = &self.refilled_at {
            let mut at = at.lock().unwrap_or_else(PoisonError::into_inner);
            *at = began.max(*at) + (ended - began) * TIME_SHARE_DIVISOR;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_principal_that_has_read_beyond_its_burst_is_throttled() {
        let read_limits = ReadLimits::default();
        let [alice, bob, nobody] =
            ["alice", "bob", ""].map(|name| read_limits.get(name.parse().ok()));
        let now = Instant::now();
        alice.charge(now, now + BURST);
        assert_eq!(alice.throttled_until(now), None);
        alice.charge(now, now + Duration::from_millis(50));
        nobody.charge(now, now + 100 * BURST);
        assert_eq!(alice.throttled_until(now), Some(now + Duration::from_secs(1)));
        assert_eq!([bob.throttled_until(now), nobody.throttled_until(now)], [None, None]);
    }
}
