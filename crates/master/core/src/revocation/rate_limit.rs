//! Shares the searches for victims among tenants, and limits each tenant to `--revoke-rate`, so
//! that one tenant's claimants cannot delay another's.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{RoleName, Time};

use crate::table::DemandId;

#[derive(Clone, Copy, Default)]
struct RateLimit {
    /// The latest round in which the tenant had a search.
    searched_in: u64,
    /// When the tenant's token bucket is full again. Each victim moves this later.
    spent_until: Time,
}

/// Keyed by the tenant's role name, because its account may be closed and opened again.
#[derive(Default)]
pub(super) struct RateLimits {
    tenants: BTreeMap<RoleName, RateLimit>,
    rounds: u64,
}

impl RateLimits {
    /// The bucket holds one second's worth of victims.
    pub fn has_budget(&self, tenant: &RoleName, now: Time) -> bool {
        self.tenants.get(tenant).is_none_or(|it| it.spent_until <= now + Duration::from_secs(1))
    }

    pub fn spend(&mut self, tenant: &RoleName, cost: Duration, now: Time) {
        let rate_limit = self.tenants.entry(tenant.clone()).or_default();
        rate_limit.spent_until = rate_limit.spent_until.max(now) + cost;
    }

    /// Picks up to `most` claimants, one of each tenant in turn. `due` lists each tenant's
    /// claimants, with when each was last searched for.
    pub fn choose(
        &mut self,
        due: BTreeMap<&RoleName, Vec<(u64, DemandId)>>,
        most: usize,
        now: Time,
    ) -> Vec<DemandId> {
        self.rounds += 1;
        self.tenants
            .retain(|tenant, rate_limit| due.contains_key(tenant) || rate_limit.spent_until > now);
        let mut queue = Vec::new();
        for (tenant, mut own) in due.into_iter().filter(|(it, _)| self.has_budget(it, now)) {
            let searched_in = self.tenants.get(tenant).map_or(0, |it| it.searched_in);
            own.sort_unstable();
            let firsts = own.into_iter().take(most).enumerate();
            queue.extend(firsts.map(|(round, claimant)| (round, searched_in, claimant, tenant)));
        }
        queue.sort_unstable();
        queue.truncate(most);
        for &(.., tenant) in &queue {
            self.tenants.entry(tenant.clone()).or_default().searched_in = self.rounds;
        }
        queue.into_iter().map(|(_, _, (_, demand), _)| demand).collect()
    }
}
