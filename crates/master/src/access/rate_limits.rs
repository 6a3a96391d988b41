//! Limits how fast one principal may call, and how many calls it may have open.
//!
//! A principal has one budget for all its tokens and connections. Agents may share a join token, so
//! each agent stream has its own budget for messages. A principal's tasks share another budget for
//! discovery, so that they cannot lock their owner out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::{Grant, Principal, TokenKind};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Costs are counted in messages. A call costs ten, and each KiB costs one more.
const CALL: u32 = 10;
const MESSAGE_BYTES: usize = 1024;
/// An idle principal may spend the budget for this much time in one burst.
const BURST: Duration = Duration::from_secs(2);
/// A call that would wait longer is refused.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// This many calls above `--max-streams` are delayed before they are refused. Otherwise a client
/// that retries at once would escape the rate limit.
const PACED_REFUSALS: usize = 256;
/// Watches per principal. The limit is low because the master has few slots for watches in all.
const WATCHES: usize = 16;
const JOIN_TOKEN_STREAMS: usize = 1_000_000;
/// An agent needs two streams. The rest is for connections that have broken unnoticed.
pub(super) const AGENT_STREAMS: usize = 64;

pub(super) struct RateLimits {
    rate: u32,
    streams: usize,
    /// By principal, and by whether the token is an agent's or for discovery. The number of tokens
    /// bounds the map.
    accounts: Mutex<HashMap<(Principal, bool, bool), Account>>,
}

/// A rate limiter, and the slots for open calls, for watches and for delayed refusals.
type Account = (Arc<RateLimiter>, [Arc<Semaphore>; 3]);

/// A token bucket, kept as one timestamp.
pub(crate) struct RateLimiter {
    cost: Duration,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl RateLimits {
    pub fn new(rate: u32, streams: usize) -> Self {
        Self { rate, streams, accounts: Mutex::default() }
    }

    /// Waits until the rate limit allows the call. The permit is one of the caller's open calls.
    pub async fn admit(
        &self,
        grant: &Grant,
        is_join_token: bool,
        is_watch: bool,
    ) -> Result<(Arc<RateLimiter>, OwnedSemaphorePermit), String> {
        let principal = &grant.principal;
        let is_agent = grant.kind == TokenKind::Agent;
        let streams = match grant.kind {
            TokenKind::Agent if is_join_token => JOIN_TOKEN_STREAMS,
            TokenKind::Agent => AGENT_STREAMS,
            _ => self.streams,
        };
        let fresh = || Arc::new(RateLimiter::new(self.rate));
        let new_account =
            || (fresh(), [streams, WATCHES, PACED_REFUSALS].map(|it| Arc::new(Semaphore::new(it))));
        let key = (principal.clone(), is_agent, grant.kind == TokenKind::Discovery);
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
    /// Allows `rate` messages a second.
    pub fn new(rate: u32) -> Self {
        Self { cost: Duration::from_secs(1) / rate.max(1), full_at: Mutex::new(Instant::now()) }
    }

    /// Takes the cost of `messages`, and returns how long the caller must wait. If that would be
    /// more than `longest`, takes nothing and returns `None`.
    fn spend(&self, messages: u32, longest: Duration) -> Option<Duration> {
        let mut full_at = self.full_at.lock();
        let now = Instant::now();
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

/// Skips a sleep of zero, which tokio would round up to the next millisecond.
async fn sleep(wait: Duration) {
    if !wait.is_zero() {
        tokio::time::sleep(wait).await;
    }
}
