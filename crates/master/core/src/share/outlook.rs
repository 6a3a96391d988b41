//! What each account will hold once the revocations in progress are complete, and whether a task
//! then lies within a guarantee.

use std::collections::BTreeMap;

use allot_model::Quantities;

use crate::fit;
use crate::state::{DemandEntry, State};
use crate::table::{AccountKey, AgentKey, DemandId};

/// Amounts by account. Each account's amount includes the accounts beneath it.
#[derive(Default)]
pub(crate) struct AccountSums(BTreeMap<AccountKey, Quantities>);

impl AccountSums {
    pub fn add(&mut self, state: &State, member: AccountKey, amounts: &Quantities) {
        state.chain(member).for_each(|account| *self.0.entry(account).or_default() += amounts);
    }
}

pub(crate) struct Outlook<'a> {
    state: &'a State,
    /// What victims hold that have had their notice, but not yet their signal.
    losses: AccountSums,
    /// What claimants will get.
    gains: AccountSums,
}

impl<'a> Outlook<'a> {
    /// Leaves out the revocation on `except`, which is being checked again.
    pub fn new(state: &'a State, except: Option<AgentKey>) -> Self {
        let mut outlook =
            Self { state, losses: AccountSums::default(), gains: AccountSums::default() };
        for (&agent, revocation) in
            state.revocations().by_agent.iter().filter(|it| Some(*it.0) != except)
        {
            let row = state.agent(agent);
            for victim in &revocation.record.victims {
                // A victim that is being killed is in its account's own `terminating` sum.
                if let Some(allocation) =
                    row.allocations.get(&victim.task).filter(|it| !it.terminating)
                    && let Some(member) = allocation.member
                {
                    outlook.losses.add(state, member, allocation.booked.amounts());
                }
            }
            if let Some(claimant) = revocation.demand.map(|it| state.demand(it)) {
                let needs = fit::task_needs(state, claimant, row);
                outlook.gains.add(state, claimant.member, needs.resources.amounts());
            }
        }
        outlook
    }

    /// Whether a revocation is in progress for the account.
    pub fn will_gain(&self, key: AccountKey) -> bool {
        self.gains.0.contains_key(&key)
    }

    /// What the account's tasks will use, if it also loses `more_losses`.
    pub fn used(&self, key: AccountKey, more_losses: &AccountSums) -> Quantities {
        let account = self.state.account(key);
        let mut used = account.used.beyond(&account.terminating);
        self.gains.0.get(&key).into_iter().for_each(|gain| used += gain);
        let losses = [&self.losses, more_losses].into_iter().filter_map(|it| it.0.get(&key));
        losses.fold(used, |rest, loss| rest.beyond(loss))
    }

    /// Like [`Self::used`], as it counts toward the account's guarantee.
    pub fn charged(&self, key: AccountKey, more_losses: &AccountSums) -> Quantities {
        let account = self.state.account(key);
        let mut charged = self.used(key, more_losses).beyond(&account.uncharged_in_use);
        charged += &account.idle_reserved;
        charged
    }

    /// Whether one more task of the demand lies within the guarantees of its roles below `top`.
    pub fn is_guaranteed(&self, demand: &DemandEntry, top: AccountKey) -> bool {
        let mut guaranteed = Quantities::default();
        let mut unused = Quantities::default();
        for key in self.state.chain(demand.member).take_while(|&key| key != top) {
            let account = self.state.account(key);
            let mut taken = self.charged(key, &AccountSums::default());
            taken += &account.offered();
            taken += &account.terminating;
            taken += &account.children_uncovered();
            guaranteed += &account.settings.guarantee;
            unused += &account.settings.guarantee.beyond(&taken);
        }
        let shape = demand.spec.shape.amounts();
        let mut covered = shape.iter().filter(|(name, _)| guaranteed.get(name) != 0).peekable();
        covered.peek().is_some() && covered.all(|(name, amount)| amount <= unused.get(name))
    }
}

/// Whether the demand's next task lies within a guarantee.
pub(crate) fn is_guaranteed(state: &State, demand: DemandId) -> bool {
    let demand = state.demand(demand);
    state.chain(demand.member).any(|it| !state.account(it).settings.guarantee.is_empty())
        && Outlook::new(state, None).is_guaranteed(demand, state.root())
}
