//! The cluster's status, and its listings a page at a time.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ops::Bound;

use allot_model::{FrameworkName, Quantities, Refusal, RefusalKind, Time, TokenRecord};

use super::roles::static_reservation;
use crate::Core;
use crate::agents::Agent;
use crate::allocator::dominant_share;
use crate::table::{AgentKey, FrameworkKey};
use crate::tasks::Task;
use crate::views::{
    AgentView, Capacity, ClusterStatus, FrameworkState, FrameworkView, OfferView, PAGE_SIZE, Page,
    PageRequest, TaskFilter, TaskView,
};

/// A filtered page ends after looking at this many rows, however few it has found.
pub(super) const ROWS_PER_PAGE: usize = 10 * PAGE_SIZE;

pub(super) fn after<'a, K: Borrow<str> + Ord, V>(
    map: &'a BTreeMap<K, V>,
    request: &PageRequest,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    map.range::<str, _>((Bound::Excluded(request.token.as_str()), Bound::Unbounded))
}

pub(super) fn page<K: ToString, V, T>(
    rows: impl Iterator<Item = (K, V)>,
    request: &PageRequest,
    mut view: impl FnMut(&K, V) -> Option<T>,
) -> Page<T> {
    let size = if (1..PAGE_SIZE).contains(&request.size) { request.size } else { PAGE_SIZE };
    let mut items = Vec::new();
    let mut rows = rows.enumerate().peekable();
    while let Some((seen, (key, row))) = rows.next() {
        items.extend(view(&key, row));
        if (items.len() == size || seen == ROWS_PER_PAGE) && rows.peek().is_some() {
            return Page { items, next: Some(key.to_string()) };
        }
    }
    Page { items, next: None }
}

impl From<&Task> for TaskView {
    fn from(task: &Task) -> Self {
        let status = task.progress.latest.clone();
        Self { record: task.record.clone(), status, started_at: task.progress.started_at }
    }
}

impl Core {
    pub fn list_agent_credentials(&self, request: &PageRequest) -> Page<TokenRecord> {
        page(after(&self.agents.credentials.by_id, request), request, |_, it| Some(it.clone()))
    }

    pub fn capacity(&self) -> Capacity {
        let mut capacity = Capacity {
            total: self.totals.total.clone(),
            used: self.totals.used.beyond(&self.totals.overhead),
            overhead: self.totals.overhead.clone(),
            offered: self.totals.offered.clone(),
            earmarked: self.totals.earmarked.clone(),
            free: self.totals.free.clone(),
            overcommitted: self.totals.overcommitted.clone(),
        };
        if !self.settings.protections.visible_overhead {
            capacity.free += &std::mem::take(&mut capacity.overhead);
        }
        capacity
    }

    pub fn status(&self) -> ClusterStatus {
        ClusterStatus {
            cluster: self.cluster.clone(),
            epoch: self.epoch,
            capacity: self.capacity(),
            agents: self.agents.rows.len() as u64,
            connected_agents: self.agents.connected,
            frameworks: self.frameworks.rows.len() as u64,
            connected_frameworks: self.frameworks.connected,
            live_tasks: self.tasks.live,
            waiting_tasks: self.demands.tasks,
            offers: self.offers.rows.len() as u64,
            changes: self.gate.written(),
            uncommitted_changes: self.gate.uncommitted(),
            overhead_policy: self.settings.overhead_policy,
            measured_overhead: self.agents.measured_overhead.clone(),
            losses_on_hold: self.agents.losses.on_hold(),
            set_aside_agents: self.agents.set_aside,
            revocation: self.revoker.mode,
            revocation_notice: self.settings.notice(),
            revocations: self.revoker.by_agent.len() as u64,
        }
    }

    pub fn list_agents(&self, now: Time, request: &PageRequest) -> Page<AgentView> {
        page(after(&self.agents.by_id, request), request, |_, &agent| {
            Some(self.agent_view(agent, now))
        })
    }

    pub(crate) fn agent_view(&self, agent: AgentKey, now: Time) -> AgentView {
        let agent = &self.agents.rows[agent];
        let total = Some(agent.info.resources.amounts()).filter(|_| agent.counted);
        let earmarked = agent.earmark.as_ref().map(|earmark| earmark.gathered.resources.amounts());
        let fixed =
            agent.info.reservations.keys().filter_map(|role| static_reservation(agent, role));
        AgentView {
            info: agent.info.clone(),
            state: agent.state(),
            condition: agent.condition.clone(),
            maintenance: self.agents.maintenance.get(&agent.info.id).cloned(),
            capacity: Capacity {
                total: total.cloned().unwrap_or_default(),
                used: agent.used.beyond(&agent.overhead),
                overhead: agent.overhead.clone(),
                offered: agent.offered.clone(),
                earmarked: earmarked.cloned().unwrap_or_default(),
                free: agent.free.amounts().clone(),
                overcommitted: agent.overcommitted.clone(),
            },
            live_tasks: agent.allocations.len() as u64,
            silent_for: now.since(agent.last_heard),
            reservations: fixed.chain(self.dynamic_on(&agent.info.id).map(Into::into)).collect(),
            earmarked_for: self.earmarked_for(agent).cloned(),
        }
    }

    pub(super) fn earmarked_for(&self, agent: &Agent) -> Option<&FrameworkName> {
        let framework = self.demands.rows[agent.earmark.as_ref()?.demand].framework;
        Some(&self.frameworks.rows[framework].record.info.name)
    }

    pub fn list_frameworks(&self, request: &PageRequest) -> Page<FrameworkView> {
        page(after(&self.frameworks.by_id, request), request, |_, &framework| {
            Some(self.framework_view(framework))
        })
    }

    pub(crate) fn framework_view(&self, key: FrameworkKey) -> FrameworkView {
        let framework = &self.frameworks.rows[key];
        let [mut used, mut overhead, mut offered, mut earmarked] = <[Quantities; 4]>::default();
        for &member in framework.members.values() {
            used += &self.accounts[member].used;
            overhead += &self.accounts[member].overhead;
            offered += &self.accounts[member].offered();
            earmarked += &self.accounts[member].earmarked;
        }
        FrameworkView {
            id: framework.record.id.clone(),
            info: framework.record.info.clone(),
            state: match (framework.record.removed, framework.session) {
                (true, _) => FrameworkState::Removed,
                (false, Some(_)) => FrameworkState::Connected,
                (false, None) => FrameworkState::Disconnected,
            },
            share: dominant_share(&used, &self.totals.total),
            used: used.beyond(&overhead),
            overhead,
            offered,
            earmarked,
            open_roles: framework.open.keys().map(|&it| self.accounts[it].role.clone()).collect(),
            hold: self.hold_of(key),
            live_tasks: framework.live_tasks,
            waiting_tasks: framework
                .demands
                .values()
                .map(|&w| self.demands.rows[w].spec.count)
                .sum(),
            offers: framework.offers.len() as u64,
        }
    }

    pub fn list_offers(
        &self,
        now: Time,
        request: &PageRequest,
    ) -> Result<Page<OfferView>, Refusal> {
        let last = if request.token.is_empty() { Ok(0) } else { request.token.parse::<u64>() };
        let last = last.map_err(|_| {
            Refusal::new(RefusalKind::Invalid, "the page token is not one from this listing")
        })?;
        let rows = self.offers.rows.range((Bound::Excluded(last), Bound::Unbounded));
        Ok(page(rows, request, |&&number, offer| {
            let framework = &self.frameworks.rows[offer.framework].record;
            Some(OfferView {
                offer: self.describe_offer(number, now),
                framework: framework.id.clone(),
                framework_name: framework.info.name.clone(),
                age: now.since(offer.made_at),
            })
        }))
    }

    pub fn list_tasks(&self, filter: &TaskFilter, request: &PageRequest) -> Page<TaskView> {
        page(after(&self.tasks.ids, request), request, |&id, ()| {
            let task = &self.tasks.rows[id];
            let owner = [task.record.framework.as_str(), task.record.framework_name.as_str()];
            let is_owned = filter.framework.as_deref().is_none_or(|name| owner.contains(&name));
            (is_owned && !(filter.live_only && task.state().is_ended()))
                .then(|| task.as_ref().into())
        })
    }
}
