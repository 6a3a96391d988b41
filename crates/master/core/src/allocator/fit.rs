//! Whether one want can be served on one agent, and if not, why.
//!
//! The allocator and `explain` both ask here, so the two cannot disagree.

use allot_model::{Quantities, Resources};

use super::room::Room;
use crate::Core;
use crate::agents::Agent;
use crate::books::Piece;
use crate::offers::Offer;
use crate::roles::Allowance;
use crate::wants::Want;

/// What the want would be given.
pub(crate) struct Fit {
    /// One, unless it takes more to get past a filter. None for an open offer.
    pub slots: u64,
    pub request: Piece,
    /// Whether another framework's ripe offer must be rescinded for it.
    pub reclaims: bool,
}

/// Why a want cannot be served on an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    /// The agent does not enforce a limit that is required.
    Unenforced,
    /// The agent does not run tasks as the demand's user.
    User,
    /// The agent cannot contain tasks, and another principal has the demand's user there.
    UserTaken,
    /// The demand's tasks have failed on the agent, or on the devices that are free there.
    Avoided,
    /// The demand's constraint with this index.
    Constraint(usize),
    /// The agent has as many tasks as it may, in all or of this tenant.
    Full,
    /// One task may have only this many of the agent's ports.
    Ports(u64),
    /// The demand is for executors, and the framework has none there.
    NoExecutor,
    /// The overhead must lie within the task, and is larger.
    BelowOverhead,
    NoRoom,
    /// The framework has refused that much there.
    Filtered,
    /// The allowance's bound with this index.
    Quota(usize),
}

impl Core {
    /// The checks that do not depend on what is free.
    #[inline]
    pub(crate) fn suits(&self, want: &Want, agent: &Agent) -> Result<(), Miss> {
        if !want.demand.requires.missing_from(agent.info.enforces).is_empty() {
            Err(Miss::Unenforced)
        } else if !agent.info.permits(want.demand.user.as_deref()) {
            Err(Miss::User)
        } else if let Some(index) = want.siting.broken(&agent.address, 1) {
            Err(Miss::Constraint(index))
        } else if want.demand.in_executors && !agent.executors.contains_key(&want.framework) {
            Err(Miss::NoExecutor)
        } else if !want.open
            && !want.demand.in_executors
            && self.is_below_overhead(&want.demand.shape, agent)
            && !self.overcommits(want.framework)
        {
            Err(Miss::BelowOverhead)
        } else if !want.open
            && let Some(most) = self.exceeded_port_limit(want.member, &want.demand.shape, agent)
        {
            Err(Miss::Ports(most))
        } else if self.task_room(want.tenant, agent) == 0 {
            Err(Miss::Full)
        } else if want.excludes(agent) {
            Err(Miss::Avoided)
        } else if self.is_user_taken(want, agent) {
            Err(Miss::UserTaken)
        } else {
            Ok(())
        }
    }

    /// Whether `fit` would succeed with no rescind, where nothing but size and constraints has a say.
    #[inline]
    pub(super) fn fits_plainly(
        &self,
        want: &Want,
        agent: &Agent,
        allowance: &Allowance,
    ) -> Option<bool> {
        let is_plain = !want.open
            && want.defaults.is_empty()
            && want.avoidance.is_none()
            && allowance.0.is_empty()
            && self.settings.protections.whole_offers
            && agent.ripe.is_empty()
            && agent.reserved.is_empty()
            && agent.standings.is_empty()
            && agent.info.overhead.is_empty();
        is_plain
            .then(|| want.demand.shape.fits_within(&agent.free) && self.suits(want, agent).is_ok())
    }

    pub(crate) fn fit(
        &self,
        want: &Want,
        agent: &Agent,
        allowance: &Allowance,
    ) -> Result<Fit, Miss> {
        self.suits(want, agent)?;
        let is_whole = self.settings.protections.whole_offers;
        if !is_whole && agent.offers.get(&want.member).is_some_and(|&it| self.offers.is_sent(it)) {
            return Err(Miss::NoRoom);
        }
        let is_enough = |offer: &Offer| match want.open {
            true => agent.free.is_empty() && agent.offers.len() == 1,
            false => want.demand.shape.fits_within(&offer.resources),
        };
        let may_reclaim = !agent.ripe.is_empty()
            && agent.last_until(want.framework).is_none()
            && self
                .offers_on(agent)
                .any(|(_, it)| want.may_reclaim(it) && (is_whole || is_enough(it)));
        let attempt = |reclaims: bool| {
            let returned = |offer: &_| want.may_reclaim(offer);
            let room = self.room(want.member, agent, reclaims.then_some(&returned));
            let (slots, request) = match want.open {
                true => (0, self.open_addition(want, agent, room, allowance)?),
                false => self.declared_addition(want, agent, &room, allowance)?,
            };
            Ok(Fit { slots, request, reclaims })
        };
        // An open offer is all that can be had. A task takes from others only if it must.
        match (may_reclaim, want.open) {
            (false, _) => attempt(false),
            (true, true) => attempt(true),
            (true, false) => attempt(false).or_else(|_: Miss| attempt(true)),
        }
    }

    fn declared_addition(
        &self,
        want: &Want,
        agent: &Agent,
        room: &Room,
        allowance: &Allowance,
    ) -> Result<(u64, Piece), Miss> {
        let shape = &want.demand.shape;
        if !shape.fits_within(&room.pool) {
            return Err(Miss::NoRoom);
        }
        let slots = self.slots_past_filters(want, agent);
        let mut request = self.needs(want, agent);
        if !request.resources.fits_within(&room.pool) {
            return Err(Miss::NoRoom);
        }
        if want.excluded_parts(agent).is_some_and(|it| !shape.fits_within(&room.pool.without(it))) {
            return Err(Miss::Avoided);
        }
        if slots > 1 {
            let times = |one: &Quantities| one.map(|_, amount| amount.saturating_mul(slots));
            request = Piece {
                resources: times(request.resources.amounts()).into(),
                waived: times(&request.waived),
            };
            let can_repeat = shape.named().is_empty()
                && slots <= want.unserved().min(self.task_room(want.tenant, agent))
                && want.siting.broken(&agent.address, slots).is_none();
            if !can_repeat || !request.resources.fits_within(&room.pool) {
                return Err(Miss::Filtered);
            }
        }
        match room.blocking(allowance, &request) {
            Some(bound) => Err(Miss::Quota(bound)),
            None => Ok((slots, request)),
        }
    }

    fn own_offer(&self, want: &Want, agent: &Agent) -> Option<&Resources> {
        agent.offers.get(&want.member).map(|number| &self.offers.rows[number].resources)
    }

    /// The fewest tasks that make the member's offer on the agent larger than all that it refused.
    pub(super) fn slots_past_filters(&self, want: &Want, agent: &Agent) -> u64 {
        let Some(standing) = agent.standings.get(&want.member) else { return 1 };
        let (shape, nothing) = (&self.needs(want, agent).resources, Resources::default());
        let own = self.own_offer(want, agent).unwrap_or(&nothing);
        let filters =
            standing.filters.iter().filter(|it| it.binds_demand && own.fits_within(&it.refused));
        let covered = filters.map(|filter| {
            let rest = filter.refused.without(own);
            let times =
                shape.amounts().iter().map(|(name, amount)| rest.amounts().get(name) / amount);
            times.min().filter(|_| shape.fits_within(&rest)).unwrap_or(0)
        });
        covered.max().unwrap_or(0) + 1
    }

    fn open_addition(
        &self,
        want: &Want,
        agent: &Agent,
        room: Room,
        allowance: &Allowance,
    ) -> Result<Piece, Miss> {
        let (mut minimum, own) = (self.needs(want, agent), self.own_offer(want, agent));
        let least = minimum.resources.amounts();
        let lacking = own.map_or_else(|| least.clone(), |own| least.beyond(own.amounts()));
        if room.pool.is_empty() || !lacking.fits_within(room.pool.amounts()) {
            return Err(Miss::NoRoom);
        }
        if let Some(bound) = room.blocking(allowance, &minimum) {
            return Err(Miss::Quota(bound));
        }
        if own.is_some() {
            // Only one launch is sure to come of an offer, so only one overhead is waived.
            minimum.waived = Quantities::default();
        }
        let all = minimum.part(room.pool.as_ref().clone());
        let cut_by = room.blocking(allowance, &all);
        let addition = room.cut(allowance, all);
        let added = &addition.resources;
        let is_refused = agent.standings.get(&want.member).is_some_and(|standing| {
            let mut whole = own.cloned().unwrap_or_default();
            whole += added;
            standing.filters.iter().any(|filter| whole.fits_within(&filter.refused))
        });
        if is_refused || added.is_empty() || !lacking.fits_within(added.amounts()) {
            return Err(cut_by.map_or(Miss::Filtered, Miss::Quota));
        }
        Ok(addition)
    }
}
