//! Limits how much each principal may read.
//!
//! Anyone may read any job, and a read runs on the thread of the job's owner. Without a limit, one
//! principal could slow down another's jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Duration, Instant, sleep_until};

use crate::scheduler::Owner;

/// The reads and plans that one principal may have in progress.
const READS_AT_ONCE: usize = 2;
/// A principal's reads may use at most 1/20 of the time.
const TIME_SHARE_DIVISOR: u32 = 20;
/// A principal that has been idle may use this much time without being throttled.
const BURST: Duration = Duration::from_millis(100);

/// Has one entry for each principal that has made a read, so the number of tokens bounds its size.
#[derive(Default)]
pub struct ReadLimits(Mutex<BTreeMap<Owner, Arc<ReadLimit>>>);

pub struct ReadLimit {
    turns: Semaphore,
    /// When its token bucket is full again. `None` for a caller without a principal, who is not
    /// throttled.
    refilled_at: Option<Mutex<Instant>>,
}

impl ReadLimits {
    pub fn get(&self, principal: Owner) -> Arc<ReadLimit> {
        let refilled_at = principal.is_some().then(|| Mutex::new(Instant::now()));
        let fresh = || Arc::new(ReadLimit { turns: Semaphore::new(READS_AT_ONCE), refilled_at });
        let mut read_limits = self.0.lock();
        read_limits.entry(principal).or_insert_with(fresh).clone()
    }
}

impl ReadLimit {
    /// Runs `work` once the principal has a free slot, and has time left in its bucket.
    pub async fn throttle<T>(&self, work: impl Future<Output = T>) -> T {
        let _turn = self.turns.acquire().await;
        if let Some(end) = self.throttled_until(Instant::now()) {
            sleep_until(end).await;
        }
        work.await
    }

    fn throttled_until(&self, now: Instant) -> Option<Instant> {
        let refilled_at = *self.refilled_at.as_ref()?.lock();
        let rest = refilled_at.duration_since(now).saturating_sub(BURST * TIME_SHARE_DIVISOR);
        (!rest.is_zero()).then(|| now + rest)
    }

    /// Counts the time for which a read has occupied an owner's thread.
    pub fn charge(&self, began: Instant, ended: Instant) {
        if let Some(at) = &self.refilled_at {
            let mut at = at.lock();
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
