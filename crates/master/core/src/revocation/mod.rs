//! Revocation: taking resources back for declared demand that has waited.
//!
//! `rules` says whom a claimant may revoke, `lost_work` which work has run too long for that,
//! `victims` picks the cheapest set on one agent, `trigger` decides when to look, `rate_limit` for whom,
//! and `progress` sees a revocation through. The room is handed over by an earmark,
//! which gathers only what the agent has confirmed to be free.

mod lost_work;
mod progress;
mod rate_limit;
mod rules;
mod trigger;
mod victims;

use std::collections::{BTreeMap, BTreeSet};

use allot_model::records::RevocationRecord;
use allot_model::{RevocationMode, Time};

use self::rate_limit::RateLimits;
use crate::table::{AgentKey, DemandId};

pub(crate) struct Revocation {
    pub record: RevocationRecord,
    /// `None` after a restart, until the agent and the demand are both back. The agent is offered
    /// to nobody meanwhile.
    pub demand: Option<DemandId>,
    /// The count of changes at which its record is durable.
    durable_at: u64,
}

#[derive(Default)]
pub(crate) struct Revoker {
    pub mode: RevocationMode,
    pub by_agent: BTreeMap<AgentKey, Revocation>,
    /// Those of them that have no demand.
    unclaimed: BTreeSet<AgentKey>,
    begun: u64,
    /// Wants that have waited long enough, each under the turn at which it was last looked at.
    claimants: BTreeMap<DemandId, u64>,
    /// Claimants last looked at before this turn are due another look, because something changed.
    changed_at: u64,
    /// Whether the timer for the next look is set for soon.
    round_is_due: bool,
    /// A new claimant brings on no look before this, since the last one left others waiting.
    next_round_after: Time,
    rate_limits: RateLimits,
}
