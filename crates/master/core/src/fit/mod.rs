//! Whether one demand can be served on one agent, and if not, why. Nothing here changes the state.
//!
//! The allocator, revocation and `allot explain` all ask here, so they cannot disagree. `allocator`
//! defines the terms, such as *member*, *quota* and *allotment*.

mod lasting;
mod quota;
mod task_limits;
mod unix_users;
mod usable;
mod volumes;

use allot_model::units::MIB;
use allot_model::{OverheadPolicy, Quantities, ResourceName, Resources};

pub(crate) use self::lasting::{lasting_misfits, violated_constraints};
pub(crate) use self::quota::{Quota, QuotaBound, has_quota, owed_resources, quota_of};
pub(crate) use self::task_limits::{
    EXECUTORS_PER_TENANT, exceeded_port_limit, may_add_executor, ports_for_one_task_of,
    task_slots_left,
};
use self::unix_users::is_user_taken;
pub(crate) use self::unix_users::{other_owner, user_conflict, user_of};
use self::usable::Usable;
pub(crate) use self::usable::{capacity_for, usable_after, usable_on};
pub(crate) use self::volumes::{VolumeMisfit, check_volumes, volume_disk_left};
use crate::state::{Agent, Allotment, DemandEntry, Offer, State, disk};

/// The least memory in an open offer, unless the framework has an executor on the agent.
const OPEN_OFFER_MEM: u64 = 32 * MIB;

/// What the demand would be given.
pub(crate) struct Fit {
    /// The number of tasks to add to the offer, or zero for an open offer. It is normally one. It
    /// is more if the framework has declined an offer here, because the new offer must be larger:
    /// after it declined room for two tasks, this is three.
    pub slots: u64,
    pub request: Allotment,
    /// Whether another framework's offer must be rescinded for it.
    pub rescinds: bool,
}

/// Why a demand cannot be served on an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
    /// The agent does not enforce a limit that is required.
    Unenforced,
    /// The agent lacks a feature that the tasks need.
    Unsupported,
    /// The agent does not run tasks as the demand's user.
    User,
    /// The agent cannot contain tasks, and another principal has the demand's user there.
    UserTaken,
    /// The demand's tasks have failed on the agent, or on the devices that are free there.
    Avoided,
    /// The agent violates the demand's constraint with this index.
    Constraint(usize),
    Volume(VolumeMisfit),
    /// The agent is at its limit of tasks, in all or for this tenant.
    Full,
    /// One task may have only this many of the agent's ports.
    Ports(u64),
    /// The tasks are to run in an executor, and the framework has none on the agent.
    NoExecutor,
    /// The task is smaller than the executor overhead, and `--overhead-policy` is `minimum`, under
    /// which a task's own resources must include the overhead.
    BelowOverhead,
    TooLittle,
    /// The framework has declined that much on the agent.
    Filtered,
    /// The task exceeds the quota's bound with this index.
    Quota(usize),
}

/// A framework that *overcommits* has no resources set aside for its tasks' overhead, so its tasks
/// may be smaller than that overhead.
#[inline]
pub(crate) fn is_below_overhead(state: &State, demand: &DemandEntry, agent: &Agent) -> bool {
    !demand.open
        && !demand.spec.in_executors
        && state.is_below_overhead(&demand.spec.shape, agent)
        && !state.overcommits(demand.framework)
}

/// The checks that do not depend on what is free.
#[inline]
pub(crate) fn check_eligible(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
) -> Result<(), Misfit> {
    if let Some(needs) = &demand.volumes {
        check_volumes(state, &needs.owner, demand.member, &needs.availability, agent)
            .map_err(Misfit::Volume)?;
    }
    if !demand.spec.requires.missing_from(agent.info.enforces).is_empty() {
        Err(Misfit::Unenforced)
    } else if !demand.spec.needs.missing_from(agent.info.features).is_empty() {
        Err(Misfit::Unsupported)
    } else if !agent.info.permits(demand.spec.user.as_deref()) {
        Err(Misfit::User)
    } else if let Some(index) = demand.constraints.first_violated(&agent.location, 1) {
        Err(Misfit::Constraint(index))
    } else if demand.spec.in_executors && !agent.executors.contains_key(&demand.framework) {
        Err(Misfit::NoExecutor)
    } else if is_below_overhead(state, demand, agent) {
        Err(Misfit::BelowOverhead)
    } else if !demand.open
        && let Some(most) = exceeded_port_limit(state, demand.member, &demand.spec.shape, agent)
    {
        Err(Misfit::Ports(most))
    } else if task_slots_left(state, demand.tenant, agent) == 0 {
        Err(Misfit::Full)
    } else if demand.excludes(agent) {
        Err(Misfit::Avoided)
    } else if is_user_taken(state, demand, agent) {
        Err(Misfit::UserTaken)
    } else {
        Ok(())
    }
}

/// A fast path for [`check_fit`]. `None` unless only size and eligibility matter.
#[inline]
pub(crate) fn fits_plainly(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
    quota: &Quota,
) -> Option<bool> {
    let is_plain = !demand.open
        && demand.defaults.is_empty()
        && demand.avoidance.is_none()
        && demand.volumes.is_none()
        && quota.0.is_empty()
        && state.protections().whole_offers
        && agent.rescindable.is_empty()
        && agent.reserved.is_empty()
        && agent.offer_filters.is_empty()
        && agent.info.overhead.is_empty();
    is_plain.then(|| {
        demand.spec.shape.fits_within(&agent.free) && check_eligible(state, demand, agent).is_ok()
    })
}

pub(crate) fn check_fit(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
    quota: &Quota,
) -> Result<Fit, Misfit> {
    check_eligible(state, demand, agent)?;
    // Normally a member has one offer on an agent, which grows even after it has been sent. Only
    // the simulator switches that off.
    let whole_offers = state.protections().whole_offers;
    if !whole_offers
        && agent.offers.get(&demand.member).is_some_and(|&it| state.offers().is_sent(it))
    {
        return Err(Misfit::TooLittle);
    }
    let is_enough = |offer: &Offer| {
        if demand.open {
            agent.free.is_empty() && agent.offers.len() == 1
        } else {
            demand.spec.shape.fits_within(&offer.resources)
        }
    };
    let can_rescind = !agent.rescindable.is_empty()
        && agent.penalised_until(demand.framework).is_none()
        && state
            .offers_on(agent)
            .any(|(_, it)| may_rescind(demand, it) && (whole_offers || is_enough(it)));
    let attempt = |rescinds: bool| {
        let returned = |offer: &_| may_rescind(demand, offer);
        let usable = usable_on(state, demand.member, agent, rescinds.then_some(&returned));
        let (slots, request) = if demand.open {
            (0, open_addition(state, demand, agent, usable, quota)?)
        } else {
            declared_addition(state, demand, agent, &usable, quota)?
        };
        Ok(Fit { slots, request, rescinds })
    };
    // An open offer takes all that it can. A task has offers rescinded only if it needs them.
    match (can_rescind, demand.open) {
        (false, _) => attempt(false),
        (true, true) => attempt(true),
        (true, false) => attempt(false).or_else(|_: Misfit| attempt(true)),
    }
}

fn declared_addition(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
    usable: &Usable,
    quota: &Quota,
) -> Result<(u64, Allotment), Misfit> {
    let shape = &demand.spec.shape;
    if !shape.fits_within(&usable.pool) {
        return Err(Misfit::TooLittle);
    }
    let slots = slots_past_filters(state, demand, agent);
    let mut request = task_needs(state, demand, agent);
    if !request.resources.fits_within(&usable.pool) {
        return Err(Misfit::TooLittle);
    }
    // The task must fit without the *excluded parts* of the agent: the devices and ports on which
    // the demand's tasks keep failing.
    if demand.excluded_parts(agent).is_some_and(|it| !shape.fits_within(&usable.pool.without(it))) {
        return Err(Misfit::Avoided);
    }
    if slots > 1 {
        let times = |one: &Quantities| one.map(|_, amount| amount.saturating_mul(slots));
        request = Allotment {
            resources: times(request.resources.amounts()).into(),
            uncharged: times(&request.uncharged),
        };
        // `named` gives the specific ports and devices that the shape asks for, such as port 80.
        // Two tasks on one agent cannot both have those.
        let can_repeat = shape.named().is_empty()
            && demand.volumes.is_none()
            && slots <= demand.unserved().min(task_slots_left(state, demand.tenant, agent))
            && demand.constraints.first_violated(&agent.location, slots).is_none();
        if !can_repeat || !request.resources.fits_within(&usable.pool) {
            return Err(Misfit::Filtered);
        }
    }
    match usable.blocking(quota, &request) {
        Some(bound) => Err(Misfit::Quota(bound)),
        None => Ok((slots, request)),
    }
}

fn own_offer<'a>(state: &'a State, demand: &DemandEntry, agent: &Agent) -> Option<&'a Resources> {
    agent.offers.get(&demand.member).map(|number| &state.offer(*number).resources)
}

/// The fewest tasks that make the member's offer on the agent larger than all that it declined.
fn slots_past_filters(state: &State, demand: &DemandEntry, agent: &Agent) -> u64 {
    let Some(offer_filters) = agent.offer_filters.get(&demand.member) else { return 1 };
    let shape = &task_needs(state, demand, agent).resources;
    let nothing = Resources::default();
    let own = own_offer(state, demand, agent).unwrap_or(&nothing);
    let filters = offer_filters
        .filters
        .iter()
        .filter(|it| it.applies_to_demand && own.fits_within(&it.refused));
    let covered = filters.map(|filter| {
        let rest = filter.refused.without(own);
        let times = shape.amounts().iter().map(|(name, amount)| rest.amounts().get(name) / amount);
        times.min().filter(|_| shape.fits_within(&rest)).unwrap_or(0)
    });
    covered.max().unwrap_or(0) + 1
}

fn open_addition(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
    usable: Usable,
    quota: &Quota,
) -> Result<Allotment, Misfit> {
    let mut minimum = task_needs(state, demand, agent);
    let own = own_offer(state, demand, agent);
    let least = minimum.resources.amounts();
    let lacking = own.map_or_else(|| least.clone(), |own| least.beyond(own.amounts()));
    if usable.pool.is_empty() || !lacking.fits_within(usable.pool.amounts()) {
        return Err(Misfit::TooLittle);
    }
    if let Some(bound) = usable.blocking(quota, &minimum) {
        return Err(Misfit::Quota(bound));
    }
    if own.is_some() {
        // Under the `uncharged` policy, overhead does not count toward a quota. The master cannot
        // know how many tasks an open offer will be used for, so it exempts the overhead of just
        // one. The existing offer already has that exemption, so all that is added to it counts.
        minimum.uncharged = Quantities::default();
    }
    let all = minimum.narrowed_to(usable.pool.as_ref().clone());
    let cut_by = usable.blocking(quota, &all);
    let addition = usable.cut(quota, all);
    let added = &addition.resources;
    let is_refused = agent.offer_filters.get(&demand.member).is_some_and(|offer_filters| {
        let mut whole = own.cloned().unwrap_or_default();
        whole += added;
        offer_filters.filters.iter().any(|filter| whole.fits_within(&filter.refused))
    });
    if is_refused || added.is_empty() || !lacking.fits_within(added.amounts()) {
        return Err(cut_by.map_or(Misfit::Filtered, Misfit::Quota));
    }
    Ok(addition)
}

/// What one task of the demand takes on the agent, with defaults, executor overhead and the
/// volumes that it places.
pub(crate) fn task_needs(state: &State, demand: &DemandEntry, agent: &Agent) -> Allotment {
    let mut allotment = Allotment::from(demand.spec.shape.clone());
    if goes_into_executor(demand, agent) {
        return allotment;
    }
    if demand.new_volume_disk() != 0 {
        allotment.resources += &disk(demand.new_volume_disk());
    }
    if demand.needs_some_mem {
        allotment.resources = allotment.resources.with_amount(&ResourceName::Mem, OPEN_OFFER_MEM);
    } else if !demand.defaults.is_empty() {
        allotment.resources += &state.defaults_on(&demand.defaults, agent).into();
    }
    if !agent.info.overhead.is_empty()
        && state.protections().visible_overhead
        && !state.overcommits(demand.framework)
    {
        allotment.resources += &state.added_overhead(agent).into();
        if state.settings().overhead_policy == OverheadPolicy::Uncharged {
            allotment.uncharged = agent.info.overhead.clone();
        }
    }
    allotment
}

fn goes_into_executor(demand: &DemandEntry, agent: &Agent) -> bool {
    demand.spec.in_executors || (demand.open && agent.executors.contains_key(&demand.framework))
}

/// The part of [`task_needs`] that is executor overhead.
pub(crate) fn overhead_of(state: &State, demand: &DemandEntry, agent: &Agent) -> Quantities {
    if goes_into_executor(demand, agent) || state.overcommits(demand.framework) {
        Quantities::default()
    } else {
        state.added_overhead(agent)
    }
}

/// Whether the demand may have this offer rescinded, and take its resources.
pub(crate) fn may_rescind(demand: &DemandEntry, offer: &Offer) -> bool {
    offer.rescindable && offer.framework != demand.framework
}

/// Whether the demand would be offered the agent if the agent were empty.
pub(crate) fn could_start_on(state: &State, demand: &DemandEntry, agent: &Agent) -> bool {
    agent.is_open()
        && agent.penalised_until(demand.framework).is_none()
        && demand.excluded_parts(agent).is_none()
        && could_ever_fit(state, demand, agent)
        && slots_past_filters(state, demand, agent) == 1
}

/// Whether the agent is eligible for the demand, and large enough for one of its tasks.
pub(crate) fn could_ever_fit(state: &State, demand: &DemandEntry, agent: &Agent) -> bool {
    let capacity = || capacity_for(state, demand.member, agent);
    check_eligible(state, demand, agent).is_ok()
        && task_needs(state, demand, agent).resources.fits_within(&capacity())
}
