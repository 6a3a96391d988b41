//! A cache whose values expire. Concurrent requests for one key share a single computation.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long an expired value is kept, so that the next one can be computed from it.
const KEEP_STALE: Duration = Duration::from_secs(10);

/// A value and its expiry. The slot is locked while the next value is computed.
type Slot<T> = Arc<tokio::sync::Mutex<Option<(Arc<T>, Instant)>>>;

pub struct Cache<T, K = ()>(Mutex<HashMap<K, Slot<T>>>);

impl<T, K> Default for Cache<T, K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T, K: Eq + Hash> Cache<T, K> {
    /// The value for `key`. If that is missing or expired, `make` gets the old value, and returns a
    /// new one with its lifetime.
    pub async fn get<E, F>(
        &self,
        key: K,
        make: impl FnOnce(Option<Arc<T>>) -> F,
    ) -> Result<Arc<T>, E>
    where
        F: Future<Output = Result<(T, Duration), E>>,
    {
        let slot = self.0.lock().entry(key).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some((value, _)) = slot.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(value.clone());
        }
        let (value, lifetime) = make(slot.take().map(|(value, _)| value)).await?;
        Ok(slot.insert((Arc::new(value), Instant::now() + lifetime)).0.clone())
    }

    /// Drops the values that expired more than `KEEP_STALE` ago.
    pub fn evict(&self) {
        let is_wanted = |slot: &Slot<T>| {
            let held = slot.try_lock();
            Arc::strong_count(slot) > 1
                || held.is_ok_and(|it| it.as_ref().is_some_and(|it| it.1.elapsed() < KEEP_STALE))
        };
        self.0.lock().retain(|_, slot| is_wanted(slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_share_one_value_until_it_is_stale_and_a_failure_is_not_kept() {
        let cache = Cache::<u32>::default();
        let next = |lifetime| {
            cache.get((), move |last| async move {
                tokio::task::yield_now().await;
                Ok::<_, ()>((last.map_or(1, |it| *it + 1), Duration::from_secs(lifetime)))
            })
        };
        assert_eq!(cache.get((), async |_| Err(())).await, Err(()));
        assert_eq!(next(0).await, Ok(Arc::new(1)));
        cache.evict();
        let together = tokio::join!(next(3600), next(3600), next(3600));
        assert_eq!(together, (Ok(Arc::new(2)), Ok(Arc::new(2)), Ok(Arc::new(2))));
    }
}
