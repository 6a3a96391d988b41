//! Makes sure that this master has applied every change that the group has acknowledged.
//!
//! Token checks depend on that. A master's applied state can be stale in three ways: after a
//! restart it is only the last checkpoint, a follower lags, and a replaced leader gets no more
//! changes.

use std::time::Instant;

use tokio::time::timeout;

use super::Group;

/// When a follower last began to catch up with its leader, and whether it succeeded.
pub(super) type LastAttempt = tokio::sync::Mutex<Option<(Instant, bool)>>;

/// This master has not read its log yet.
pub(crate) struct Starting;

impl Group {
    /// Waits briefly until all changes acknowledged before this call are applied, and returns
    /// whether they are. A leader with a valid lease returns at once.
    pub async fn catch_up(&self) -> bool {
        // The lease: no member votes for another within an election timeout of hearing from this
        // one.
        let is_fresh =
            |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < self.election_timeout);
        if is_fresh(&self.confirmed_as_leader.borrow()) {
            return true;
        }
        let mut status = self.status();
        if status.borrow().leading_term.is_none() {
            return self.catch_up_as_follower().await;
        }
        let mut confirmed = self.confirmed_as_leader.subscribe();
        tokio::select! {
            outcome = confirmed.wait_for(is_fresh) => outcome.is_ok(),
            _ = status.wait_for(|it| it.leading_term.is_none()) => false,
            () = tokio::time::sleep(self.election_timeout) => false,
        }
    }

    /// Concurrent callers share one request to the leader.
    async fn catch_up_as_follower(&self) -> bool {
        let asked = Instant::now();
        let mut last = self.last_catch_up.lock().await;
        if let Some((_, outcome)) = last.filter(|&(began, _)| began > asked) {
            return outcome;
        }
        let began = Instant::now();
        let applied = timeout(self.election_timeout, self.apply_leaders_log()).await;
        last.insert((began, matches!(applied, Ok(Some(()))))).1
    }

    async fn apply_leaders_log(&self) -> Option<()> {
        let leader = self.status().borrow().leader.clone()?;
        let greeting = self.network.greet(&leader, self.election_timeout / 2).await.ok()?;
        let end = greeting.last_log.filter(|_| greeting.is_leader)?.index;
        let raft = self.raft.get()?;
        raft.wait(None).applied_index_at_least(Some(end), "catch up").await.ok().map(drop)
    }

    /// The last value for `key` in this master's log, committed or not.
    pub fn last_logged(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Starting> {
        match self.log() {
            Some(log) => Ok(log.last_value(key)),
            None if self.was_member => Err(Starting),
            None => Ok(None),
        }
    }
}
