//! Gathers the figures of one moment. The cost depends on demands and roles, not on tasks or
//! agents.

use std::collections::BTreeMap;

use allot_model::{Quantities, Time};

use super::Cluster;
use super::roles::{BusyWeights, fair_share};
use crate::figures::{Figures, ShareFigures};
use crate::share::share_of;

use crate::table::AccountKey;

impl Cluster {
    pub fn figures(&self, now: Time) -> Figures {
        let state = &self.state;
        let mut waiting = BTreeMap::<AccountKey, ShareFigures>::new();
        let mut wanted = Quantities::default();
        for (_, demand) in state.demands().iter() {
            let chain = || state.chain(demand.member);
            if demand.open {
                chain().for_each(|account| waiting.entry(account).or_default().open_takers += 1);
                continue;
            }
            let is_limited = chain().map(|key| state.account(key)).any(|account| {
                let held = account.charged();
                let shape = demand.spec.shape.amounts();
                account
                    .settings
                    .limit
                    .iter()
                    .any(|(name, most)| shape.get(name) > most.saturating_sub(held.get(name)))
            });
            for (name, amount) in demand.spec.shape.amounts().iter() {
                let all = amount.saturating_mul(demand.spec.count);
                wanted.set(name, wanted.get(name).saturating_add(all));
            }
            let waited = demand.arrivals.oldest().map(|since| now.since(since)).unwrap_or_default();
            for account in chain() {
                let sum = waiting.entry(account).or_default();
                sum.waiting_tasks += demand.spec.count;
                sum.limited_tasks += if is_limited { demand.spec.count } else { 0 };
                sum.oldest_wait = sum.oldest_wait.max(waited);
            }
        }
        let mut busy = BusyWeights::new();
        let mut figures_of = |account: AccountKey| ShareFigures {
            share: share_of(state, &state.account(account).used),
            fair_share: fair_share(state, account, &mut busy),
            ..waiting.get(&account).copied().unwrap_or_default()
        };
        let roles = state.accounts().roles.iter();
        let roles = roles.map(|(name, &account)| (name.clone(), figures_of(account))).collect();
        let mut frameworks = Vec::new();
        for (_, framework) in state.frameworks().iter() {
            for (role, &member) in framework.members.iter() {
                frameworks.push((
                    framework.record.info.name.clone(),
                    role.clone(),
                    figures_of(member),
                ));
            }
        }
        Figures { capacity: self.capacity(), wanted, roles, frameworks }
    }
}
