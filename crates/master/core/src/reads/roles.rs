//! The listing of roles, with each role's share beside its fair share.

use std::collections::BTreeMap;

use allot_model::records::ReservationRecord;
use allot_model::{Quantities, RoleName};

use super::Cluster;
use super::listings::{after, page};
use crate::share::share_of;
use crate::state::{Account, Agent, State};
use crate::table::AccountKey;
use crate::views::{Page, PageRequest, ReservationView, RoleView};

const RESERVATIONS_SHOWN: usize = 100;

/// For each parent that has been looked at, the sum of its busy children's weights.
pub(super) type BusyWeights = BTreeMap<AccountKey, u64>;

impl From<&ReservationRecord> for ReservationView {
    fn from(record: &ReservationRecord) -> Self {
        let ReservationRecord { agent, hostname, role, resources } = record.clone();
        Self { role, agent, hostname, resources, dynamic: true }
    }
}

pub(super) fn static_reservation(agent: &Agent, role: &RoleName) -> Option<ReservationView> {
    Some(ReservationView {
        role: role.clone(),
        agent: agent.info.id.clone(),
        hostname: agent.info.hostname.clone(),
        resources: agent.info.reservations.get(role)?.clone(),
        dynamic: false,
    })
}

impl Cluster {
    pub fn list_roles(&self, request: &PageRequest) -> Page<RoleView> {
        let mut busy = BusyWeights::new();
        page(after(&self.state.accounts().roles, request), request, |_, &key| {
            Some(role_view(&self.state, key, &mut busy))
        })
    }
}

fn role_view(state: &State, key: AccountKey, busy: &mut BusyWeights) -> RoleView {
    let account = state.account(key);
    let agents = || account.reserved_on.iter().map(|&agent| state.agent(agent));
    let dynamic = account.dynamic_on.iter().map(|id| (&state.dynamic()[id][&account.role]).into());
    let fixed = agents().filter_map(|agent| static_reservation(agent, &account.role));
    RoleView {
        name: account.role.clone(),
        settings: account.settings.clone(),
        used: account.used.beyond(&account.overhead),
        overhead: account.overhead.clone(),
        charged: account.charged(),
        owed: owed(account),
        has_own_work: account.group.is_some_and(|group| is_busy(state.account(group))),
        offered: account.offered(),
        earmarked: account.earmarked.clone(),
        share: share_of(state, &account.used),
        fair_share: fair_share(state, key, busy),
        frameworks: account.group.map_or(0, |group| state.account(group).children.len() as u64),
        reservations: dynamic.chain(fixed).take(RESERVATIONS_SHOWN).collect(),
        reserved: account.own_reserved.clone(),
    }
}

fn is_busy(account: &Account) -> bool {
    !account.used.is_empty() || !account.waiting_for.is_empty()
}

fn owed(account: &Account) -> Quantities {
    let wanted = account.settings.guarantee.least(&account.waiting_for.map(|_, _| u64::MAX));
    let owed = wanted.beyond(&account.charged());
    // A task lies within a guarantee only if it does so in every resource that the guarantee names.
    if wanted.iter().all(|(name, _)| owed.get(name) != 0) { owed } else { Quantities::default() }
}

/// The account's weighted part of its parent's, among itself and the siblings that are busy.
pub(super) fn fair_share(state: &State, key: AccountKey, busy: &mut BusyWeights) -> f64 {
    let Some(parent) = state.account(key).parent else { return 1.0 };
    let busy_weight = |&key: &AccountKey| {
        let account = state.account(key);
        if is_busy(account) { account.weight() } else { 0 }
    };
    let siblings = &state.account(parent).children;
    let all = *busy.entry(parent).or_insert_with(|| siblings.iter().map(busy_weight).sum());
    let weight = state.account(key).weight();
    fair_share(state, parent, busy) * weight as f64 / (all - busy_weight(&key) + weight) as f64
}
