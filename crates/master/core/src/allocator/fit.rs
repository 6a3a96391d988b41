//! Whether one demand can be served on one agent, and if not, why.
//!
//! The allocator and `explain` both ask here, so the two cannot disagree.

use allot_model::{Quantities, Resources};

use super::usable::Usable;
use crate::Core;
use crate::accounting::Slice;
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::offers::Offer;
use crate::roles::Quota;

/// What the demand would be given.
pub(crate) struct Fit {
    /// One, unless it takes more to get past a filter. None for an open offer.
    pub slots: u64,
    pub request: Slice,
    /// Whether another framework's ripe offer must be rescinded for it.
    pub reclaims: bool,
}

/// Why a demand cannot be served on an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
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
    TooLittle,
    /// The framework has refused that much there.
    Filtered,
    /// The allowance's bound with this index.
    Quota(usize),
}

impl Core {
    /// The checks that do not depend on what is free.
    #[inline]
    pub(crate) fn check_eligible(&self, demand: &DemandEntry, agent: &Agent) -> Result<(), Misfit> {
        if !demand.spec.requires.missing_from(agent.info.enforces).is_empty() {
            Err(Misfit::Unenforced)
        } else if !agent.info.permits(demand.spec.user.as_deref()) {
            Err(Misfit::User)
        } else if let Some(index) = demand.constraints.first_violated(&agent.location, 1) {
            Err(Misfit::Constraint(index))
        } else if demand.spec.in_executors && !agent.executors.contains_key(&demand.framework) {
            Err(Misfit::NoExecutor)
        } else if !demand.open
            && !demand.spec.in_executors
            && self.is_below_overhead(&demand.spec.shape, agent)
            && !self.overcommits(demand.framework)
        {
            Err(Misfit::BelowOverhead)
        } else if !demand.open
            && let Some(most) = self.exceeded_port_limit(demand.member, &demand.spec.shape, agent)
        {
            Err(Misfit::Ports(most))
        } else if self.task_slots_left(demand.tenant, agent) == 0 {
            Err(Misfit::Full)
        } else if demand.excludes(agent) {
            Err(Misfit::Avoided)
        } else if self.is_user_taken(demand, agent) {
            Err(Misfit::UserTaken)
        } else {
            Ok(())
        }
    }

    /// Whether `fit` would succeed with no rescind, where nothing but size and constraints has a say.
    #[inline]
    pub(super) fn fits_plainly(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        quota: &Quota,
    ) -> Option<bool> {
        let is_plain = !demand.open
            && demand.defaults.is_empty()
            && demand.avoidance.is_none()
            && quota.0.is_empty()
            && self.settings.protections.whole_offers
            && agent.rescindable.is_empty()
            && agent.reserved.is_empty()
            && agent.offer_filters.is_empty()
            && agent.info.overhead.is_empty();
        is_plain.then(|| {
            demand.spec.shape.fits_within(&agent.free) && self.check_eligible(demand, agent).is_ok()
        })
    }

    pub(crate) fn fit(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        quota: &Quota,
    ) -> Result<Fit, Misfit> {
        self.check_eligible(demand, agent)?;
        let is_whole = self.settings.protections.whole_offers;
        if !is_whole && agent.offers.get(&demand.member).is_some_and(|&it| self.offers.is_sent(it))
        {
            return Err(Misfit::TooLittle);
        }
        let is_enough = |offer: &Offer| match demand.open {
            true => agent.free.is_empty() && agent.offers.len() == 1,
            false => demand.spec.shape.fits_within(&offer.resources),
        };
        let may_reclaim = !agent.rescindable.is_empty()
            && agent.penalised_until(demand.framework).is_none()
            && self
                .offers_on(agent)
                .any(|(_, it)| demand.may_reclaim(it) && (is_whole || is_enough(it)));
        let attempt = |reclaims: bool| {
            let returned = |offer: &_| demand.may_reclaim(offer);
            let usable = self.usable(demand.member, agent, reclaims.then_some(&returned));
            let (slots, request) = match demand.open {
                true => (0, self.open_addition(demand, agent, usable, quota)?),
                false => self.declared_addition(demand, agent, &usable, quota)?,
            };
            Ok(Fit { slots, request, reclaims })
        };
        // An open offer is all that can be had. A task takes from others only if it must.
        match (may_reclaim, demand.open) {
            (false, _) => attempt(false),
            (true, true) => attempt(true),
            (true, false) => attempt(false).or_else(|_: Misfit| attempt(true)),
        }
    }

    fn declared_addition(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        usable: &Usable,
        quota: &Quota,
    ) -> Result<(u64, Slice), Misfit> {
        let shape = &demand.spec.shape;
        if !shape.fits_within(&usable.pool) {
            return Err(Misfit::TooLittle);
        }
        let slots = self.slots_past_filters(demand, agent);
        let mut request = self.needs(demand, agent);
        if !request.resources.fits_within(&usable.pool) {
            return Err(Misfit::TooLittle);
        }
        if demand
            .excluded_parts(agent)
            .is_some_and(|it| !shape.fits_within(&usable.pool.without(it)))
        {
            return Err(Misfit::Avoided);
        }
        if slots > 1 {
            let times = |one: &Quantities| one.map(|_, amount| amount.saturating_mul(slots));
            request = Slice {
                resources: times(request.resources.amounts()).into(),
                uncharged: times(&request.uncharged),
            };
            let can_repeat = shape.named().is_empty()
                && slots <= demand.unserved().min(self.task_slots_left(demand.tenant, agent))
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

    fn own_offer(&self, demand: &DemandEntry, agent: &Agent) -> Option<&Resources> {
        agent.offers.get(&demand.member).map(|number| &self.offers.rows[number].resources)
    }

    /// The fewest tasks that make the member's offer on the agent larger than all that it refused.
    pub(super) fn slots_past_filters(&self, demand: &DemandEntry, agent: &Agent) -> u64 {
        let Some(offer_filters) = agent.offer_filters.get(&demand.member) else { return 1 };
        let (shape, nothing) = (&self.needs(demand, agent).resources, Resources::default());
        let own = self.own_offer(demand, agent).unwrap_or(&nothing);
        let filters = offer_filters
            .filters
            .iter()
            .filter(|it| it.applies_to_demand && own.fits_within(&it.refused));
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
        demand: &DemandEntry,
        agent: &Agent,
        usable: Usable,
        quota: &Quota,
    ) -> Result<Slice, Misfit> {
        let (mut minimum, own) = (self.needs(demand, agent), self.own_offer(demand, agent));
        let least = minimum.resources.amounts();
        let lacking = own.map_or_else(|| least.clone(), |own| least.beyond(own.amounts()));
        if usable.pool.is_empty() || !lacking.fits_within(usable.pool.amounts()) {
            return Err(Misfit::TooLittle);
        }
        if let Some(bound) = usable.blocking(quota, &minimum) {
            return Err(Misfit::Quota(bound));
        }
        if own.is_some() {
            // Only one launch is sure to come of an offer, so only one overhead is waived.
            minimum.uncharged = Quantities::default();
        }
        let all = minimum.part(usable.pool.as_ref().clone());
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
}
