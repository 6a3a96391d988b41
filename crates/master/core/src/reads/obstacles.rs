//! Works out what stops a demand on one agent. `describe` puts that into words.

use allot_model::{ResourceName, Resources, RoleName, Time};

use super::space::{Space, When};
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
            // A closed agent is counted as that only if it would otherwise suit.
            let is_quota = it.kind >= CauseKind::Limit;
            (is_wanted, !it.is_permanent, is_quota, it.kind.is_closed(), it.kind, it.index)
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
pub(super) fn shortfall(shape: &Resources, pool: &Resources) -> Option<(ResourceName, u64)> {
    let lacking = (!shape.fits_within(pool)).then(|| shape.lacking(&pool.pick_up_to(shape)))?;
    lacking.amounts().iter().next().map(|(name, amount)| (name.clone(), amount))
}

/// `None` if the agent is open.
pub(super) fn why_not_open(agent: &Agent) -> Option<CauseKind> {
    if agent.cordoned {
        Some(CauseKind::Maintenance)
    } else if agent.session.is_none() {
        Some(CauseKind::Disconnected)
    } else if agent.condition.set_aside.is_some() {
        Some(CauseKind::SetAside)
    } else {
        agent.awaits_claimant.then_some(CauseKind::Earmarked)
    }
}

/// An obstacle, and by how much the agent falls short.
type Finding = (Obstacle, u64);

fn plain(kind: CauseKind, is_permanent: bool, index: usize) -> Finding {
    (Obstacle { is_permanent, kind, resource: None, index }, 0)
}

fn too_little(kind: CauseKind, is_permanent: bool, short: Option<(ResourceName, u64)>) -> Finding {
    let (resource, amount) = short.unzip();
    (Obstacle { is_permanent, kind, resource, index: 0 }, amount.unwrap_or(0))
}

impl<'a> Diagnosis<'a> {
    pub(super) fn space(&self, agent: &'a Agent) -> Space<'a> {
        Space { state: self.state, member: self.demand.member, quota: self.quota, agent }
    }

    /// The obstacle that is hardest to overcome, or `None` if the demand fits there.
    pub(super) fn obstacle_on(&self, agent: &'a Agent) -> Option<(Obstacle, Example<'a>)> {
        let Self { state, demand, quota, .. } = *self;
        let misfit = fit::check_fit(state, demand, agent, quota).err();
        if misfit.is_none() && agent.is_open() {
            return None;
        }
        let not_open = || why_not_open(agent).map(|kind| plain(kind, kind.is_closed(), 0));
        let above_quota = || {
            let needs = fit::task_needs(state, demand, agent);
            let bound = self.space(agent).exceeded_bound(&needs, When::Idle)?;
            Some(self.quota_obstacle(bound, agent, true))
        };
        let (obstacle, shortfall) = (self.why_unsuitable(agent))
            .or_else(not_open)
            .or_else(above_quota)
            .or_else(|| misfit.map(|it| self.finding_of(it, agent)))?;
        Some((obstacle, Example { agent, shortfall }))
    }

    /// What would keep the demand off the agent even if that were open and empty.
    fn why_unsuitable(&self, agent: &'a Agent) -> Option<Finding> {
        let Self { state, demand, .. } = *self;
        // Nothing else about the agent matters if the volume is not there.
        let volume = self.volume_misfit(agent).map(|it| self.finding_of(Misfit::Volume(it), agent));
        let volume = volume.filter(|(it, _)| it.is_permanent && it.index != VOLUME_TOO_MUCH);
        let constraint = || fit::violated_constraints(demand, agent).next();
        let misfit = || fit::lasting_misfits(state, demand, agent).next();
        volume
            .or_else(|| constraint().map(|index| plain(CauseKind::Constraint, true, index)))
            .or_else(|| misfit().map(|it| self.finding_of(it, agent)))
            .or_else(|| self.why_too_small(agent))
    }

    fn finding_of(&self, misfit: Misfit, agent: &'a Agent) -> Finding {
        let Self { state, demand, .. } = *self;
        match misfit {
            Misfit::NoExecutor => plain(CauseKind::NoExecutor, true, 0),
            Misfit::BelowOverhead => plain(CauseKind::Overhead, true, 0),
            Misfit::Unsupported => plain(CauseKind::Unsupported, true, 0),
            Misfit::Unenforced => plain(CauseKind::Unenforced, true, 0),
            Misfit::User => plain(CauseKind::User, true, 0),
            Misfit::UserTaken => {
                let user = fit::user_of(state, demand, agent);
                let owner = fit::other_owner(state, demand.framework, agent, user);
                plain(CauseKind::User, owner.is_some(), TAKEN_USER)
            }
            Misfit::Avoided if demand.spec.shape.fits_within(&agent.free) => {
                plain(CauseKind::Avoided, false, 0)
            }
            Misfit::Constraint(index) => plain(CauseKind::Constraint, false, index),
            Misfit::Ports(most) => (
                plain(CauseKind::TooSmall, true, PORT_LIMIT).0,
                demand.ranking_shape.get(&ResourceName::Ports) - most,
            ),
            Misfit::Volume(VolumeMisfit::Elsewhere) => {
                plain(CauseKind::Volume, true, VOLUME_ELSEWHERE)
            }
            Misfit::Volume(VolumeMisfit::TooMuch) => {
                plain(CauseKind::Volume, true, VOLUME_TOO_MUCH)
            }
            Misfit::Volume(VolumeMisfit::Waits) => {
                use VolumeWait::{AgentGone, ApartFrom, Unknown};
                let wait = demand.volumes.as_ref().and_then(|it| it.availability.wait.as_ref());
                let is_permanent = matches!(wait, Some((_, AgentGone | ApartFrom(_) | Unknown)));
                plain(CauseKind::Volume, is_permanent, 0)
            }
            Misfit::Full => plain(CauseKind::Full, false, 0),
            Misfit::Filtered => plain(CauseKind::Filter, false, 0),
            Misfit::Quota(index) => self.quota_obstacle(index, agent, false),
            Misfit::TooLittle | Misfit::Avoided => {
                let (kind, short) = self.why_too_little(agent);
                too_little(kind, false, short)
            }
        }
    }

    pub(super) fn volume_misfit(&self, agent: &Agent) -> Option<VolumeMisfit> {
        let needs = self.demand.volumes.as_ref()?;
        let member = self.demand.member;
        fit::check_volumes(self.state, &needs.owner, member, &needs.availability, agent).err()
    }

    pub(super) fn quota_obstacle(
        &self,
        index: usize,
        agent: &'a Agent,
        is_permanent: bool,
    ) -> Finding {
        let Self { state, demand, quota, .. } = *self;
        let bound = &quota.0[index];
        let kind =
            if bound.account == state.root() { CauseKind::Guarantee } else { CauseKind::Limit };
        let needs = fit::task_needs(state, demand, agent);
        let shortfall = self.space(agent).excess(bound, &needs, When::Now);
        (Obstacle { is_permanent, kind, resource: Some(bound.resource.clone()), index }, shortfall)
    }

    /// What one task takes on the agent, without its executor overhead.
    fn without_overhead(&self, agent: &Agent) -> Resources {
        let Self { state, demand, .. } = *self;
        let needs = fit::task_needs(state, demand, agent).resources;
        needs.without(&fit::overhead_of(state, demand, agent).into())
    }

    /// Starts from the whole agent and takes away one thing at a time, until the task no longer
    /// fits. `why_too_little` goes on with the things that end by themselves.
    fn why_too_small(&self, agent: &'a Agent) -> Option<Finding> {
        let shape = &fit::task_needs(self.state, self.demand, agent).resources;
        let whole = &agent.info.resources;
        let (kind, short) = if shape.fits_within(whole) {
            match shortfall(shape, &whole.without(&disk(agent.volume_disk()))) {
                Some(short) => (CauseKind::Volume, short),
                None => {
                    (CauseKind::Reserved, shortfall(shape, &self.space(agent).pool(When::Idle))?)
                }
            }
        } else {
            match shortfall(&self.without_overhead(agent), whole) {
                Some(short) => (CauseKind::TooSmall, short),
                None => (CauseKind::Overhead, shortfall(shape, whole)?),
            }
        };
        Some(too_little(kind, true, Some(short)))
    }

    fn why_too_little(&self, agent: &'a Agent) -> (CauseKind, Option<(ResourceName, u64)>) {
        let Self { state, demand, .. } = *self;
        let shape = &fit::task_needs(state, demand, agent).resources;
        let mut unused = self.space(agent).unused();
        agent.claimed.iter().for_each(|earmark| unused += &earmark.gathered.resources);
        if let short @ Some(_) = shortfall(&shape.named(), &unused) {
            return (CauseKind::Taken, short);
        }
        if let short @ Some(_) = shortfall(shape, &unused) {
            let policy = state.settings().overhead_policy;
            unused += &policy.added(&agent.overhead).into();
            let is_overhead = !demand.open && self.without_overhead(agent).fits_within(&unused);
            return (if is_overhead { CauseKind::Overhead } else { CauseKind::Busy }, short);
        }
        let mut pool = self.space(agent).pool(When::Now).into_owned();
        if shape.fits_within(&pool) {
            return (CauseKind::Offered, None);
        }
        agent.claimed.iter().for_each(|earmark| pool += &earmark.gathered.resources);
        match shortfall(shape, &pool) {
            None if agent.claimed.as_ref().is_some_and(|it| it.member == demand.member) => {
                (CauseKind::Busy, shortfall(shape, &agent.free))
            }
            None => (CauseKind::Earmarked, None),
            short => (CauseKind::Reserved, short),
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
