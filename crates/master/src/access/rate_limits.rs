//! How fast one principal may call, and how many calls it may have open.
//!
//! A principal has one budget for all its tokens and connections. Agents may share a join token, so
//! each of their streams has a budget of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::{Grant, Principal, TokenKind};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// In messages: what a call costs, and how many bytes cost as much as one more.
const CALL: u32 = 10;
const MESSAGE_BYTES: usize = 1024;
/// An idle principal may spend this long's budget at once.
const BURST: Duration = Duration::from_secs(2);
/// A call that would wait longer is refused.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// So many calls beyond `max-streams` are paced before they are refused, or a client that asks again
/// at once would have no limit on its rate.
const PACED_REFUSALS: usize = 256;
/// All principals share a few places for following events and agents.
const WATCHES: usize = 16;
const JOIN_TOKEN_STREAMS: usize = 1_000_000;
/// One machine needs two, and a few more for connections that have broken unnoticed.
pub(super) const AGENT_STREAMS: usize = 64;

pub(super) struct RateLimits {
    rate: u32,
    streams: usize,
    /// No more than there are tokens.
    accounts: Mutex<HashMap<(Principal, bool), Account>>,
}

/// A budget, and the places for open calls, for watches and for calls that wait to be refused.
type Account = (Arc<RateLimiter>, [Arc<Semaphore>; 3]);

pub(crate) struct RateLimiter {
    cost: Duration,
    /// When all that has been spent is earned.
    full_at: Mutex<Instant>,
}

impl RateLimits {
    pub fn new(rate: u32, streams: usize) -> Self {
        Self { rate, streams, accounts: Mutex::default() }
    }

    /// Waits for the caller's turn. The permit is its place among its open calls and streams.
    pub async fn admit(
        &self,
        grant: &Grant,
        is_join_token: bool,
        is_watch: bool,
    ) -> Result<(Arc<RateLimiter>, OwnedSemaphorePermit), String> {
        let (principal, is_agent) = (&grant.principal, grant.kind == TokenKind::Agent);
        let streams = match grant.kind {
            TokenKind::Agent if is_join_token => JOIN_TOKEN_STREAMS,
            TokenKind::Agent => AGENT_STREAMS,
            _ => self.streams,
        };
        let fresh = || Arc::new(RateLimiter::new(self.rate));
        let new_account =
            || (fresh(), [streams, WATCHES, PACED_REFUSALS].map(|it| Arc::new(Semaphore::new(it))));
        let key = (principal.clone(), is_agent);
        let (shared, [slots, watches, refusals]) =
            self.accounts.lock().entry(key).or_insert_with(new_account).clone();
        let (slots, most, what) = if is_watch {
            (watches, WATCHES, "watches of events and agents")
        } else {
            (slots, streams, "open calls and streams")
        };
        let Ok(permit) = slots.try_acquire_owned() else {
            if let Ok(_waiting) = refusals.try_acquire() {
                sleep(shared.spend(CALL, LONGEST_WAIT).unwrap_or_default()).await;
            }
            return Err(format!("{principal} has its limit of {most} {what}"));
        };
        let wait = shared.spend(CALL, LONGEST_WAIT).ok_or_else(|| {
            format!(
                "{principal} is above its limit of {} calls a second; slow down",
                self.rate / CALL
            )
        })?;
        sleep(wait).await;
        Ok((if is_agent { fresh() } else { shared }, permit))
    }
}

impl RateLimiter {
    /// For so many messages a second.
    pub fn new(rate: u32) -> Self {
        Self { cost: Duration::from_secs(1) / rate.max(1), full_at: Mutex::new(Instant::now()) }
    }

    /// How long the spender must wait. If that is above `longest`, nothing is spent.
    fn spend(&self, messages: u32, longest: Duration) -> Option<Duration> {
        let (mut full_at, now) = (self.full_at.lock(), Instant::now());
        let until = now.max(*full_at) + self.cost * messages;
        let wait = Some((until - now).saturating_sub(BURST)).filter(|&wait| wait <= longest)?;
        *full_at = until;
        Some(wait)
    }

    pub async fn spend_on_messages(&self, count: usize, bytes: usize) {
        let messages = (count + bytes / MESSAGE_BYTES) as u32;
        sleep(self.spend(messages, Duration::MAX).unwrap_or_default()).await;
    }
}

/// Even a sleep of no time would wait for the timer's next millisecond.
async fn sleep(wait: Duration) {
    if !wait.is_zero() {
        tokio::time::sleep(wait).await;
    }
}
