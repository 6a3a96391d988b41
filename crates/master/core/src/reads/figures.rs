//! Gathers the figures of one moment, at a cost that follows demands and roles, not tasks or agents.

use std::collections::BTreeMap;

use allot_model::{Quantities, Time};

use super::roles::BusyWeights;
use crate::Core;
use crate::allocator::dominant_share;
use crate::figures::{Figures, Standing};
use crate::table::AccountKey;

impl Core {
    pub fn figures(&self, now: Time) -> Figures {
        let mut waiting = BTreeMap::<AccountKey, Standing>::new();
        let mut wanted = Quantities::default();
        for (_, want) in self.wants.rows.iter() {
            let chain = || self.accounts.chain(want.member);
            if want.open {
                chain().for_each(|account| waiting.entry(account).or_default().open_takers += 1);
                continue;
            }
            let is_limited = chain().map(|key| &self.accounts[key]).any(|account| {
                let (held, shape) = (account.charged(), want.demand.shape.amounts());
                account
                    .settings
                    .limit
                    .iter()
                    .any(|(name, most)| shape.get(name) > most.saturating_sub(held.get(name)))
            });
            for (name, amount) in want.demand.shape.amounts().iter() {
                let all = amount.saturating_mul(want.demand.count);
                wanted.set(name, wanted.get(name).saturating_add(all));
            }
            let waited = want.arrivals.oldest().map(|since| now.since(since)).unwrap_or_default();
            for account in chain() {
                let sum = waiting.entry(account).or_default();
                sum.waiting_tasks += want.demand.count;
                sum.limited_tasks += if is_limited { want.demand.count } else { 0 };
                sum.oldest_wait = sum.oldest_wait.max(waited);
            }
        }
        let mut busy = BusyWeights::new();
        let mut standing = |account: AccountKey| Standing {
            share: dominant_share(&self.accounts[account].used, &self.totals.total),
            fair_share: self.fair_share(account, &mut busy),
            ..waiting.get(&account).copied().unwrap_or_default()
        };
        let roles = self.accounts.roles.iter();
        let roles = roles.map(|(name, &account)| (name.clone(), standing(account))).collect();
        let mut frameworks = Vec::new();
        for (_, framework) in self.frameworks.rows.iter() {
            for (role, &member) in framework.members.iter() {
                frameworks.push((
                    framework.record.info.name.clone(),
                    role.clone(),
                    standing(member),
                ));
            }
        }
        Figures { capacity: self.capacity(), wanted, roles, frameworks }
    }
}
