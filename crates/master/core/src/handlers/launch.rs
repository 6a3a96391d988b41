//! Accepting an offer. Each launch is checked, then stored, and only then sent to its agent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::records::TaskRecord;
use allot_model::scheduler::{Accept, Event, Launch, LaunchResult, Verdict};
use allot_model::{OfferId, Quantities, Resources, TaskId, TaskKind, TaskSpec, limits};

use super::access::check_launch_access;
use super::defaults::{Sizing, size_launches};
use super::volumes::check_launch_volumes;
use crate::figures::OfferEnd;
use crate::fit;
use crate::share::dominant_share;
use crate::state::{Offer, State, disk};
use crate::table::{AgentKey, DemandId, FrameworkKey};

/// Ended tasks that one framework may leave unacknowledged and still launch more.
const UNACKNOWLEDGED_ENDS: u64 = 100_000;

/// An offer while its launches are being processed.
struct Spending {
    offer: Offer,
    left: Resources,
    /// Ports and devices that some launch asks for by name, which the others must not pick.
    named: Resources,
}

impl Spending {
    /// Closes the offer. Its resources are free again, until the launches take them.
    fn begin(state: &mut State, number: u64, launches: &[Launch]) -> Self {
        let offer = state.close_offer(number);
        let mut named = Resources::default();
        let asked = launches.iter().map(|launch| launch.task.resources.named());
        for asked in asked.filter(|asked| !asked.is_empty()) {
            named += &offer.resources.without(&named).pick_up_to(&asked);
        }
        let mut left = offer.resources.clone();
        if !state.protections().visible_overhead {
            // Without this protection no offer includes overhead, so it comes out of what is free.
            let host = state.agent(offer.agent);
            let all = host.info.overhead.map(|_, it| it * launches.len() as u64);
            left += &host.free.amounts().beyond(left.amounts()).least(&all).into();
        }
        let end = if launches.is_empty() { OfferEnd::Declined } else { OfferEnd::Accepted };
        state.observe_end(&offer, end);
        Self { offer, left, named }
    }

    fn take(&mut self, request: &Resources) -> Option<Resources> {
        let others = Some(self.named.lacking(&request.named())).filter(|it| !it.is_empty());
        let apart = others.and_then(|others| self.left.without(&others).pick(request));
        let picked = apart.or_else(|| self.left.pick(request))?;
        self.left -= &picked;
        Some(picked)
    }
}

/// Returns the offer and what is left of it, if something was launched on it.
pub(super) fn accept_offer(
    state: &mut State,
    framework: FrameworkKey,
    accept: Accept,
) -> Option<(Offer, Resources)> {
    let number = state.offer_of(framework, accept.offer);
    let as_offered = number.and_then(|number| agent_if_as_offered(state, number, &accept));
    let current = number.map(|number| state.offer(number));
    let sizes = current.map(|it| size_launches(state, it, &accept.launches));
    let mut sizes = sizes.into_iter().flatten();
    let matched = current.map(|it| match_slots(state, it, &accept.launches)).unwrap_or_default();
    let mut spending = number.map(|number| Spending::begin(state, number, &accept.launches));
    let mut results = Vec::with_capacity(accept.launches.len());
    let mut unrequested = Vec::new();
    for (at, launch) in accept.launches.into_iter().enumerate() {
        let task = launch.task.id.clone();
        let funds = spending.as_mut().zip(sizes.next());
        let verdict = launch_task(state, framework, accept.offer, funds, launch).err();
        if verdict.is_none() && matched.get(at) == Some(&false) {
            unrequested
                .extend(state.tasks().get(&task).map(|it| it.record.resources.amounts().clone()));
        }
        results.push(LaunchResult { task, verdict: verdict.unwrap_or(Verdict::Accepted) });
    }
    if let Some(spent) = spending.as_ref().filter(|_| !unrequested.is_empty()) {
        state.note_unrequested(&spent.offer, unrequested);
    }
    let any_accepted = results.iter().any(|result| result.verdict == Verdict::Accepted);
    if let Some((agent, free)) = as_offered
        && results.iter().all(|result| result.verdict == Verdict::Accepted)
        && spending.as_ref().is_some_and(|spent| spent.left.is_empty())
        && *state.agent(agent).free.amounts() == free
    {
        state.unmark_freed(agent);
    }
    match &spending {
        Some(Spending { offer, left, .. }) if any_accepted => {
            let whole = offer.resources.amounts();
            let is_little = dominant_share(&whole.beyond(left.amounts()), whole) < 0.5;
            state.note_leftover(offer, left, is_little);
        }
        None if any_accepted => {}
        Some(unused) => {
            state.penalise(&unused.offer);
            if !results.is_empty() {
                // Without a filter, the same offer would at once bring the same failing launches
                // again.
                state.add_filter(&unused.offer, &unused.offer.resources, Duration::ZERO);
            }
        }
        None if results.is_empty() => {}
        None => state.learn_from_late_accept(framework, accept.offer),
    }
    let depends_on = if any_accepted { state.gate().written() } else { 0 };
    state.tell_after(depends_on, framework, Event::Launched { offer: accept.offer, results });
    spending.filter(|_| any_accepted).map(|spent| (spent.offer, spent.left))
}

/// The offer's agent and what is free there, if the accept launches exactly the tasks that the
/// offer was made for. If they use all of it, the allocator need not look at the agent again.
fn agent_if_as_offered(
    state: &State,
    number: u64,
    accept: &Accept,
) -> Option<(AgentKey, Quantities)> {
    let offer = state.offer(number);
    let host = state.agent(offer.agent);
    let (&demand, &slots) = offer.slots.iter().next()?;
    let key = Some(&state.demand(demand).spec.key);
    let is_as_offered =
        |it: &Launch| it.demand.as_ref() == key && it.task.kind == TaskKind::Command;
    let is_plain = state.protections().whole_offers
        && offer.slots.len() == 1
        && host.offer_filters.is_empty()
        && !host.info.containment.one_principal_per_user
        && !state.is_newly_freed(offer.agent);
    (is_plain && accept.launches.len() as u64 == slots && accept.launches.iter().all(is_as_offered))
        .then(|| (offer.agent, host.free.amounts().clone()))
}

fn launch_task(
    state: &mut State,
    framework: FrameworkKey,
    offer: OfferId,
    spending: Option<(&mut Spending, Sizing)>,
    mut launch: Launch,
) -> Result<(), Verdict> {
    // Check the id before the offer, so that a repeat after a failover gets the first answer.
    if let Some(known) = state.tasks().get(&launch.task.id) {
        let is_own = known.record.framework == state.framework(framework).record.id;
        return if is_own && known.record.offer == offer {
            Ok(())
        } else {
            Err(reused(&launch.task.id))
        };
    }
    check_launch_access(state, framework, &mut launch.task)?;
    launch.task.validate().map_err(|invalid| Verdict::Invalid(invalid.to_string()))?;
    let (spending, size) = spending.ok_or_else(|| {
        Verdict::Dropped(format!("offer {offer} is no longer valid; launch on a later offer"))
    })?;
    let agent = spending.offer.agent;
    check_agent_takes(state, agent, &launch.task)?;
    check_constraints(state, framework, agent, &launch)?;
    check_launch_limits(state, &spending.offer, &launch.task)?;
    let volumes = launch.task.volumes();
    let new_disk = check_launch_volumes(state, &spending.offer, &launch, &volumes)?;
    let mut needs = size.map_err(|name| {
        Verdict::Dropped(format!(
            "task {} asks for no {name}, and offer {offer} has too little left to give it the default",
            launch.task.id
        ))
    })?;
    let host = state.agent(agent);
    let overhead = host.info.overhead.clone();
    let overhead_policy = state.settings().overhead_policy;
    let overhead = match launch.task.executor() {
        Some(executor) => {
            check_executor(state, framework, agent, executor).map(|()| Quantities::default())?
        }
        None if !launch.task.policy().overcommits_overhead
            && state.is_below_overhead(&launch.task.resources, host) =>
        {
            return Err(Verdict::Invalid(format!(
                "task {} asks for {}, which is below the executor overhead of {overhead} on {}; \
                 ask for at least that",
                launch.task.id, launch.task.resources, host.info.hostname
            )));
        }
        None => overhead,
    };
    let added = if launch.task.policy().overcommits_overhead {
        Resources::default()
    } else {
        Resources::from(overhead_policy.added(&overhead))
    };
    needs += &added;
    if new_disk != 0 {
        needs += &disk(new_disk);
    }
    let mut resources = spending.take(&needs).ok_or_else(|| {
        let mut with = if added.is_empty() {
            String::new()
        } else {
            format!(" and executor overhead of {added}")
        };
        if new_disk != 0 {
            with += &format!(" and {} for its new volumes", disk(new_disk));
        }
        Verdict::Invalid(format!(
            "task {} needs {}{with}, and what is left of offer {offer} is {}; ask for less",
            launch.task.id, launch.task.resources, spending.left
        ))
    })?;
    resources -= &added;
    if new_disk != 0 {
        resources -= &disk(new_disk);
    }

    let owner = &state.framework(framework).record;
    let host = &state.agent(agent).info;
    let demands = &state.framework(framework).demands;
    let demand = launch.demand.as_ref().and_then(|key| demands.get(key));
    let demand = demand.map(|&demand| state.demand(demand));
    let record = Arc::new(TaskRecord {
        spec: launch.task,
        framework: owner.id.clone(),
        framework_name: owner.info.name.clone(),
        principal: owner.principal.clone(),
        role: state.account(spending.offer.member).role.clone(),
        agent: host.id.clone(),
        hostname: host.hostname.clone(),
        offer,
        priority: demand.map_or(0, |demand| demand.spec.priority),
        waited: demand.and_then(|demand| demand.arrivals.oldest()).map(|at| state.now().since(at)),
        demand: launch.demand,
        resources,
        overhead,
        overhead_policy,
        launched_at: state.now(),
    });
    state.place_volumes(&record.principal, &volumes, agent, &record.role);
    state.start_task(framework, agent, record);
    Ok(())
}

fn check_agent_takes(state: &State, agent: AgentKey, task: &TaskSpec) -> Result<(), Verdict> {
    let row = state.agent(agent);
    if row.allocations.contains_key(&task.id) {
        return Err(reused(&task.id));
    }
    // An executor's tasks have its user. An agent may ignore a user that is only a preference.
    let is_heeded = task.executor().is_none() && !task.policy().user_is_preference;
    if let Some(user) = task.command.user.as_deref().filter(|_| is_heeded)
        && !row.info.permits(Some(user))
    {
        return Err(Verdict::Invalid(format!(
            "task {} is to run as {user:?}, whom agent {} does not permit; name the user in \
             the demand too",
            task.id, row.info.hostname
        )));
    }
    let missing = task.requires.missing_from(row.info.enforces);
    if !missing.is_empty() {
        return Err(Verdict::Invalid(format!(
            "task {} requires limits on {missing}, which agent {} does not enforce; require \
             them in the demand too",
            task.id, row.info.hostname
        )));
    }
    let missing = task.needs().missing_from(row.info.features);
    if !missing.is_empty() {
        return Err(Verdict::Invalid(format!(
            "task {} needs {missing}, which agent {} does not support; set the demand's \
             `needs` too",
            task.id, row.info.hostname
        )));
    }
    Ok(())
}

/// The framework may launch more tasks than the offer was made for, so check them again.
fn check_constraints(
    state: &State,
    framework: FrameworkKey,
    agent: AgentKey,
    launch: &Launch,
) -> Result<(), Verdict> {
    let demands = &state.framework(framework).demands;
    let demand = launch.demand.as_ref().and_then(|key| demands.get(key));
    let host = state.agent(agent);
    let Some(demand) = demand.map(|&demand| state.demand(demand)) else { return Ok(()) };
    demand.constraints.first_violated(&host.location, 1).map_or(Ok(()), |index| {
        Err(Verdict::Invalid(format!(
            "task {} on {} would break the constraint '{}' of demand {}",
            launch.task.id, host.info.hostname, demand.spec.constraints[index], demand.spec.key
        )))
    })
}

fn check_launch_limits(state: &State, offer: &Offer, task: &TaskSpec) -> Result<(), Verdict> {
    let row = state.framework(offer.framework);
    let agent = state.agent(offer.agent);
    if let Some(most) = fit::exceeded_port_limit(state, offer.member, &task.resources, agent) {
        return Err(Verdict::Invalid(format!(
            "task {} may have at most {most} of the ports of {}; ask for fewer",
            task.id, agent.info.hostname
        )));
    }
    let tenant = state.tenant_of(offer.framework, offer.member);
    let cause = if state.gate().uncommitted() >= state.settings().max_uncommitted {
        "the master's storage is behind; launch again later".to_string()
    } else if row.tasks.len() as u64 - row.live_tasks >= UNACKNOWLEDGED_ENDS {
        format!("{UNACKNOWLEDGED_ENDS} ended tasks are not acknowledged; acknowledge them first")
    } else if fit::task_slots_left(state, tenant, agent) == 0 {
        let most = limits::TASKS_PER_AGENT;
        format!("the agent has its limit of {most} tasks, or keeps the rest for other tenants")
    } else if task.kind == TaskKind::Executor && !fit::may_add_executor(state, tenant, agent) {
        let role = &state.account(tenant).role;
        format!("{role} has its limit of {} executors on the agent", fit::EXECUTORS_PER_TENANT)
    } else if let Some(why) = fit::user_conflict(state, offer.framework, agent, task) {
        why
    } else {
        return Ok(());
    };
    Err(Verdict::Dropped(cause))
}

fn reused(id: &TaskId) -> Verdict {
    Verdict::Invalid(format!("task id {id} has been used; give each attempt an id of its own"))
}

fn check_executor(
    state: &State,
    framework: FrameworkKey,
    agent: AgentKey,
    id: &TaskId,
) -> Result<(), Verdict> {
    let host = state.agent(agent);
    if host.executors.get(&framework).is_some_and(|ids| ids.contains(id)) {
        return Ok(());
    }
    let owner = &state.framework(framework).record.id;
    let record = state.tasks().get(id).map(|task| &task.record);
    let was_one = record.is_none_or(|it| {
        it.spec.kind == TaskKind::Executor && it.framework == *owner && it.agent == host.info.id
    });
    let hostname = &host.info.hostname;
    // An unknown executor's own launch may just have been dropped, so the task can be retried.
    if was_one {
        return Err(Verdict::Dropped(format!("executor {id} is not running on {hostname}")));
    }
    Err(Verdict::Invalid(format!("task {id} is not an executor of this framework on {hostname}")))
}

/// For each launch, whether it is a task of a shape that the offer has a slot for.
fn match_slots(state: &State, offer: &Offer, launches: &[Launch]) -> Vec<bool> {
    let shape = |demand: DemandId| state.demand(demand).spec.shape.amounts();
    let mut taken = BTreeMap::<DemandId, u64>::new();
    let mut takes_slot = |launch: &Launch| {
        let slot = offer.slots.iter().find(|&(demand, slots)| {
            shape(*demand) == launch.task.resources.amounts()
                && taken.get(demand).is_none_or(|taken| taken < slots)
        });
        slot.map(|(&demand, _)| *taken.entry(demand).or_default() += 1).is_some()
    };
    launches.iter().map(&mut takes_slot).collect()
}
