//! Works out what stops a demand on one agent. `describe` puts that into words.

use allot_model::{ResourceName, Resources, RoleName, Time};

use crate::fit::{self, Misfit, Quota, QuotaBound, VolumeMisfit};
use crate::state::{Agent, DemandEntry, State, VolumeWait, disk};
use crate::views::CauseKind;

/// The `index` of a `User` obstacle when the user belongs to another principal.
pub(super) const TAKEN_USER: usize = 1;

/// The `index` of a `TooSmall` obstacle when the task exceeds the limit on ports.
pub(super) const PORT_LIMIT: usize = 1;

/// The `index` of a `Volume` obstacle when one of the demand's volumes is on another agent.
const VOLUME_ELSEWHERE: usize = 1;

/// The `index` of a `Volume` obstacle when the demand may not place its volumes on the agent.
const VOLUME_TOO_MUCH: usize = 2;

/// What is needed to say why one demand does not fit.
pub(super) struct Diagnosis<'a> {
    pub state: &'a State,
    pub now: Time,
    pub demand: &'a DemandEntry,
    pub quota: &'a Quota,
}

/// Agents with equal obstacles are counted together.
#[derive(PartialEq, Eq)]
pub(super) struct Obstacle {
    /// Whether it would remain even if every task ended.
    pub is_permanent: bool,
    pub kind: CauseKind,
    pub resource: Option<ResourceName>,
    /// Which constraint, or which bound of the quota.
    pub index: usize,
}

impl Ord for Obstacle {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let key = |it: &Self| {
            // An agent that the demand's own constraint or volume rules out is listed last.
            let is_ruled_out = it.is_permanent && it.kind == CauseKind::Constraint;
            let is_elsewhere = it.kind == CauseKind::Volume && it.index == VOLUME_ELSEWHERE;
            let is_wanted = !is_ruled_out && !is_elsewhere;
            (is_wanted, !it.is_permanent || it.kind >= CauseKind::Limit, it.kind, it.index)
        };
        key(self).cmp(&key(other)).then_with(|| other.resource.cmp(&self.resource))
    }
}

impl PartialOrd for Obstacle {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// One agent that has the obstacle.
#[derive(Clone, Copy)]
pub(super) struct Example<'a> {
    pub agent: &'a Agent,
    pub shortfall: u64,
}

/// The first resource of which `pool` lacks some.
fn shortfall(shape: &Resources, pool: &Resources) -> Option<(ResourceName, u64)> {
    let lacking = (!shape.fits_within(pool)).then(|| shape.lacking(&pool.pick_up_to(shape)))?;
    lacking.amounts().iter().next().map(|(name, amount)| (name.clone(), amount))
}

impl<'a> Diagnosis<'a> {
    /// `None` if the demand fits there.
    pub(super) fn obstacle_on(&self, agent: &'a Agent) -> Option<(Obstacle, Example<'a>)> {
        let Self { state, demand, quota, .. } = *self;
        let plain =
            |kind, is_permanent, index| (Obstacle { is_permanent, kind, resource: None, index }, 0);
        let wait = demand.volumes.as_ref().and_then(|it| it.availability.wait.as_ref());
        let is_on_gone_agent = wait.is_some_and(|(_, wait)| *wait == VolumeWait::AgentGone);
        let volume = |misfit| match misfit {
            VolumeMisfit::Elsewhere => plain(CauseKind::Volume, true, VOLUME_ELSEWHERE),
            VolumeMisfit::TooMuch => plain(CauseKind::Volume, true, VOLUME_TOO_MUCH),
            VolumeMisfit::Waits => plain(CauseKind::Volume, is_on_gone_agent, 0),
        };
        // Nothing else about the agent matters if the volume is not there.
        let misfit = self.volume_misfit(agent);
        if let Some(misfit) = misfit.filter(|&it| it == VolumeMisfit::Elsewhere || is_on_gone_agent)
        {
            let (obstacle, shortfall) = volume(misfit);
            return Some((obstacle, Example { agent, shortfall }));
        }
        let first_violated = demand.constraints.first_violated(&agent.location, 1);
        if let Some(index) =
            first_violated.filter(|&it| !demand.spec.constraints[it].counts_tasks())
        {
            let (obstacle, shortfall) = plain(CauseKind::Constraint, true, index);
            return Some((obstacle, Example { agent, shortfall }));
        }
        let (obstacle, shortfall) = match fit::check_fit(state, demand, agent, quota) {
            _ if agent.session.is_none() => plain(CauseKind::Disconnected, true, 0),
            _ if agent.cordoned => plain(CauseKind::Maintenance, true, 0),
            _ if agent.awaits_claimant => plain(CauseKind::Earmarked, false, 0),
            _ if !agent.is_open() => plain(CauseKind::SetAside, true, 0),
            Ok(_) => return None,
            Err(Misfit::NoExecutor) => plain(CauseKind::NoExecutor, true, 0),
            Err(Misfit::BelowOverhead) => plain(CauseKind::Overhead, true, 0),
            Err(Misfit::Unsupported) => plain(CauseKind::Unsupported, true, 0),
            Err(Misfit::Unenforced) => plain(CauseKind::Unenforced, true, 0),
            Err(Misfit::User) => plain(CauseKind::User, true, 0),
            Err(Misfit::UserTaken) => {
                let user = fit::user_of(state, demand, agent);
                let owner = fit::other_owner(state, demand.framework, agent, user);
                plain(CauseKind::User, owner.is_some(), TAKEN_USER)
            }
            Err(Misfit::Avoided) if demand.spec.shape.fits_within(&agent.free) => {
                plain(CauseKind::Avoided, false, 0)
            }
            Err(Misfit::Constraint(index)) => plain(CauseKind::Constraint, false, index),
            Err(Misfit::Ports(most)) => (
                plain(CauseKind::TooSmall, true, PORT_LIMIT).0,
                demand.ranking_shape.get(&ResourceName::Ports) - most,
            ),
            Err(Misfit::Volume(misfit)) => volume(misfit),
            Err(Misfit::Full) => plain(CauseKind::Full, false, 0),
            Err(Misfit::Filtered) => plain(CauseKind::Filter, false, 0),
            Err(Misfit::Quota(index)) => self.quota_obstacle(index),
            Err(Misfit::TooLittle | Misfit::Avoided) => {
                let (kind, is_permanent, short) = self.why_too_little(agent);
                let (resource, amount) = short.unzip();
                (Obstacle { is_permanent, kind, resource, index: 0 }, amount.unwrap_or(0))
            }
        };
        Some((obstacle, Example { agent, shortfall }))
    }

    pub(super) fn volume_misfit(&self, agent: &Agent) -> Option<VolumeMisfit> {
        let needs = self.demand.volumes.as_ref()?;
        let member = self.demand.member;
        fit::check_volumes(self.state, &needs.owner, member, &needs.availability, agent).err()
    }

    pub(super) fn quota_obstacle(&self, index: usize) -> (Obstacle, u64) {
        let Self { state, demand, quota, .. } = *self;
        let bound = &quota.0[index];
        let kind =
            if bound.account == state.root() { CauseKind::Guarantee } else { CauseKind::Limit };
        let shape = if demand.open { demand.spec.shape.amounts() } else { &demand.ranking_shape };
        let shortfall = shape.get(&bound.resource).saturating_sub(bound.headroom);
        let is_permanent = shape.get(&bound.resource) > bound.most;
        (Obstacle { is_permanent, kind, resource: Some(bound.resource.clone()), index }, shortfall)
    }

    /// Starts from the whole agent and takes away one thing at a time, until the task no longer fits.
    fn why_too_little(&self, agent: &Agent) -> (CauseKind, bool, Option<(ResourceName, u64)>) {
        let Self { state, demand, .. } = *self;
        let shape = &fit::task_needs(state, demand, agent).resources;
        let mut bare = demand.spec.shape.clone();
        bare += &state.defaults_on(&demand.defaults, agent).into();
        bare += &disk(demand.new_volume_disk());
        let has_overhead = !state.added_overhead(agent).is_empty()
            && !demand.spec.in_executors
            && !state.overcommits(demand.framework);
        if let short @ Some(_) = shortfall(shape, &agent.info.resources) {
            let is_overhead = has_overhead && bare.fits_within(&agent.info.resources);
            let kind = if is_overhead { CauseKind::Overhead } else { CauseKind::TooSmall };
            return (kind, true, short);
        }
        let beside_volumes = agent.info.resources.without(&disk(agent.volume_disk()));
        if let short @ Some(_) = shortfall(shape, &beside_volumes) {
            return (CauseKind::Volume, true, short);
        }
        if let short @ Some(_) = shortfall(shape, &fit::capacity_for(state, demand.member, agent)) {
            return (CauseKind::Reserved, true, short);
        }
        let mut unused = agent.free.clone();
        state.offers_on(agent).for_each(|(_, offer)| unused += &offer.resources);
        agent.claimed.iter().for_each(|earmark| unused += &earmark.gathered.resources);
        if let short @ Some(_) = shortfall(&shape.named(), &unused) {
            return (CauseKind::Taken, false, short);
        }
        if let short @ Some(_) = shortfall(shape, &unused) {
            let policy = state.settings().overhead_policy;
            unused += &policy.added(&agent.overhead).into();
            let is_overhead = !demand.open && bare.fits_within(&unused);
            return (if is_overhead { CauseKind::Overhead } else { CauseKind::Busy }, false, short);
        }
        let mut pool =
            fit::usable_on(state, demand.member, agent, Some(&|_| true)).pool.into_owned();
        if shape.fits_within(&pool) {
            return (CauseKind::Offered, false, None);
        }
        agent.claimed.iter().for_each(|earmark| pool += &earmark.gathered.resources);
        match shortfall(shape, &pool) {
            None if agent.claimed.as_ref().is_some_and(|it| it.member == demand.member) => {
                (CauseKind::Busy, false, shortfall(shape, &agent.free))
            }
            None => (CauseKind::Earmarked, false, None),
            short => (CauseKind::Reserved, false, short),
        }
    }

    /// The other role for which most of the bound's resource is held back, and the sum over all roles.
    pub(super) fn owed_to_others(&self, bound: &QuotaBound) -> Option<(&'a RoleName, u64)> {
        let Self { state, demand, .. } = *self;
        let name = &bound.resource;
        let own: Vec<_> =
            state.chain(demand.member).take_while(|&it| it != bound.account).collect();
        let siblings = own
            .iter()
            .filter_map(|&it| state.account(it).parent)
            .flat_map(|it| &state.account(it).children);
        let others = siblings
            .filter(|it| !own.contains(it))
            .map(|&it| state.account(it))
            .filter(|it| it.unmet.get(name) != 0);
        let most = others.clone().max_by_key(|it| it.unmet.get(name))?;
        Some((&most.role, others.map(|it| it.unmet.get(name)).sum()))
    }
}
