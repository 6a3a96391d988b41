//! The cluster's status, and its listings a page at a time.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ops::Bound;

use allot_model::{
    AgentId, FrameworkName, OfferId, Quantities, Refusal, RefusalKind, TaskId, Time, TokenRecord,
};

use super::Cluster;
use super::roles::static_reservation;
use crate::extension::OfferDetails;
use crate::share::share_of;
use crate::state::{Agent, State, Task};
use crate::table::{AgentKey, FrameworkKey};
use crate::views::{
    AgentView, Capacity, ClusterStatus, FrameworkState, FrameworkView, OfferView, PAGE_SIZE, Page,
    PageRequest, ReservationView, TaskFilter, TaskView,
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

impl Cluster {
    pub fn list_agent_credentials(&self, request: &PageRequest) -> Page<TokenRecord> {
        page(after(&self.state.agents().credentials.by_id, request), request, |_, it| {
            Some(it.clone())
        })
    }

    pub fn capacity(&self) -> Capacity {
        let state = &self.state;
        let mut capacity = Capacity {
            total: state.totals().total.clone(),
            used: state.totals().used.beyond(&state.totals().overhead),
            overhead: state.totals().overhead.clone(),
            offered: state.totals().offered.clone(),
            earmarked: state.totals().earmarked.clone(),
            free: state.totals().free.beyond(&state.totals().closed.all),
            closed: state.totals().closed.all.clone(),
            overcommitted: state.totals().overcommitted.clone(),
        };
        if !state.protections().visible_overhead {
            capacity.free += &std::mem::take(&mut capacity.overhead);
        }
        capacity
    }

    pub fn status(&self) -> ClusterStatus {
        let state = &self.state;
        ClusterStatus {
            cluster: state.cluster().clone(),
            epoch: state.epoch(),
            capacity: self.capacity(),
            agents: state.agents().len() as u64,
            connected_agents: state.agents().connected,
            frameworks: state.frameworks().len() as u64,
            connected_frameworks: state.frameworks().connected,
            live_tasks: state.tasks().live,
            waiting_tasks: state.demands().tasks,
            offers: state.offers().rows.len() as u64,
            changes: state.gate().written(),
            uncommitted_changes: state.gate().uncommitted(),
            overhead_policy: state.settings().overhead_policy,
            measured_overhead: state.agents().measured_overhead.clone(),
            losses_on_hold: state.agents().losses.on_hold(),
            set_aside_agents: state.agents().set_aside,
            revocation: state.revocations().mode,
            revocation_notice: state.settings().notice(),
            revocations: state.revocations().by_agent.len() as u64,
        }
    }

    pub fn list_agents(&self, now: Time, request: &PageRequest) -> Page<AgentView> {
        page(after(&self.state.agents().by_id, request), request, |_, &agent| {
            Some(agent_view(&self.state, agent, now))
        })
    }
}

pub(super) fn agent_view(state: &State, agent: AgentKey, now: Time) -> AgentView {
    let agent = state.agent(agent);
    let total = Some(agent.info.resources.amounts()).filter(|_| agent.counted);
    let earmarked = agent.claimed.as_ref().map(|earmark| earmark.gathered.resources.amounts());
    let fixed = agent.info.reservations.keys().filter_map(|role| static_reservation(agent, role));
    AgentView {
        info: agent.info.clone(),
        state: agent.state(),
        condition: agent.condition.clone(),
        maintenance: state.agents().maintenance.get(&agent.info.id).cloned(),
        capacity: Capacity {
            total: total.cloned().unwrap_or_default(),
            used: agent.used.beyond(&agent.overhead),
            overhead: agent.overhead.clone(),
            offered: agent.offered.clone(),
            earmarked: earmarked.cloned().unwrap_or_default(),
            free: agent.free.amounts().beyond(&agent.closed.all),
            closed: agent.closed.all.clone(),
            overcommitted: agent.overcommitted.clone(),
        },
        live_tasks: agent.allocations.len() as u64,
        silent_for: now.since(agent.last_heard),
        reservations: fixed
            .chain(state.dynamic_reservations_on(&agent.info.id).map(Into::into))
            .collect(),
        earmarked_for: earmarked_for(state, agent).cloned(),
    }
}

fn earmarked_for<'a>(state: &'a State, agent: &Agent) -> Option<&'a FrameworkName> {
    let framework = state.demand(agent.claimed.as_ref()?.demand).framework;
    Some(&state.framework(framework).record.info.name)
}

impl Cluster {
    pub fn list_frameworks(&self, request: &PageRequest) -> Page<FrameworkView> {
        page(after(&self.state.frameworks().by_id, request), request, |_, &framework| {
            Some(framework_view(&self.state, framework))
        })
    }
}

pub(super) fn framework_view(state: &State, key: FrameworkKey) -> FrameworkView {
    let framework = state.framework(key);
    let [mut used, mut overhead, mut offered, mut earmarked] = <[Quantities; 4]>::default();
    for &member in framework.members.values() {
        used += &state.account(member).used;
        overhead += &state.account(member).overhead;
        offered += &state.account(member).offered();
        earmarked += &state.account(member).earmarked;
    }
    FrameworkView {
        id: framework.record.id.clone(),
        info: framework.record.info.clone(),
        principal: framework.record.principal.clone(),
        state: match (framework.record.removed, framework.session) {
            (true, _) => FrameworkState::Removed,
            (false, Some(_)) => FrameworkState::Connected,
            (false, None) => FrameworkState::Disconnected,
        },
        share: share_of(state, &used),
        used: used.beyond(&overhead),
        overhead,
        offered,
        earmarked,
        open_roles: framework.open.keys().map(|&it| state.account(it).role.clone()).collect(),
        hold: state.hold_of(key),
        live_tasks: framework.live_tasks,
        waiting_tasks: framework.demands.values().map(|&w| state.demand(w).spec.count).sum(),
        offers: framework.offers.len() as u64,
    }
}

impl Cluster {
    pub fn list_offers(
        &self,
        now: Time,
        request: &PageRequest,
    ) -> Result<Page<OfferView>, Refusal> {
        let last = if request.token.is_empty() { Ok(0) } else { request.token.parse::<u64>() };
        let last = last.map_err(|_| {
            Refusal::new(RefusalKind::Invalid, "the page token is not one from this listing")
        })?;
        let rows = self.state.offers().rows.range((Bound::Excluded(last), Bound::Unbounded));
        Ok(page(rows, request, |&&number, _| Some(offer_view(&self.state, number, now))))
    }

    pub fn list_tasks(&self, filter: &TaskFilter, request: &PageRequest) -> Page<TaskView> {
        let state = &self.state;
        page(after(&state.tasks().ids, request), request, |&id, ()| {
            let task = state.task(id);
            let owner = [task.record.framework.as_str(), task.record.framework_name.as_str()];
            let is_owned = filter.framework.as_deref().is_none_or(|name| owner.contains(&name));
            (is_owned && !(filter.live_only && task.state().is_ended()))
                .then(|| super::images::view_with_progress(state, task))
        })
    }

    /// `None` once the offer has ended.
    pub fn offer_details(&self, now: Time, id: OfferId) -> Option<OfferDetails> {
        let state = &self.state;
        let offer = state.offers().rows.get(&id.number).filter(|_| id.epoch == state.epoch())?;
        let host = state.agent(offer.agent);
        let agent = agent_view(state, offer.agent, now);
        let idle = state.idle_reservations(host, |other| other.member == offer.member);
        let mut left = offer.resources.clone();
        let mut reserved = Vec::new();
        for (whole, mut idle) in host.reserved.iter().zip(idle) {
            let is_open_to_it = state.is_within(offer.member, whole.role);
            let role = &state.account(whole.role).role;
            for part in agent.reservations.iter().filter(|it| is_open_to_it && it.role == *role) {
                let present = left.pick_up_to(&part.resources);
                let resources = present.pick_up_to(&idle.clone().into());
                idle = idle.beyond(resources.amounts());
                left -= &resources;
                if !resources.is_empty() {
                    reserved.push(ReservationView { resources, ..part.clone() });
                }
            }
        }
        Some(OfferDetails { offer: state.describe_offer(id.number, now), agent, reserved })
    }

    pub fn agent_with_id(&self, now: Time, id: &AgentId) -> Option<AgentView> {
        self.state.agents().by_id.get(id).map(|&agent| agent_view(&self.state, agent, now))
    }

    /// `None` if the framework has been removed.
    pub fn framework_with_name(&self, name: &str) -> Option<FrameworkView> {
        self.state
            .frameworks()
            .by_name
            .get(name)
            .map(|&framework| framework_view(&self.state, framework))
    }

    /// A page of the framework's tasks that are alive, or whose end it has not acknowledged.
    pub fn tracked_tasks(&self, framework: &str, after: Option<&TaskId>) -> Vec<TaskView> {
        let state = &self.state;
        let Some(&framework) = state.frameworks().by_name.get(framework) else { return Vec::new() };
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let ids = state.framework(framework).tasks.range::<TaskId, _>(range).take(PAGE_SIZE);
        ids.map(|id| state.task(id).into()).collect()
    }
}

pub(super) fn offer_view(state: &State, number: u64, now: Time) -> OfferView {
    let offer = state.offer(number);
    let framework = &state.framework(offer.framework).record;
    OfferView {
        offer: state.describe_offer(number, now),
        framework: framework.id.clone(),
        framework_name: framework.info.name.clone(),
        age: now.since(offer.made_at),
    }
}
