//! Open offers: which roles take them, and keeping them from blocking submitted tasks.
//!
//! The master never rescinds an offer in favour of the same framework's demand, so the SDK returns
//! such offers itself.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::scheduler::{Call, Offer};
use allot_model::{DemandKey, Invalid, Quantities, Resources, RoleName, limits};

use super::State;
use super::offers::MIN_REFUSAL;

#[derive(Default)]
pub(super) struct Open {
    pub(super) roles: BTreeSet<RoleName>,
    minimum: Option<Quantities>,
}

impl State {
    pub fn revive(&mut self, roles: Vec<RoleName>) -> Result<(), Invalid> {
        roles.iter().try_for_each(|role| self.check_role(Some(role)))?;
        self.open.roles.extend(roles.iter().cloned());
        self.send_revive(roles);
        Ok(())
    }

    pub fn suppress(&mut self, roles: Vec<RoleName>) -> Result<(), Invalid> {
        roles.iter().try_for_each(|role| self.check_role(Some(role)))?;
        let roles: Vec<_> = roles.into_iter().filter(|role| self.open.roles.remove(role)).collect();
        if !roles.is_empty() {
            self.call(Call::Suppress { roles });
            self.return_unwanted_offers();
        }
        Ok(())
    }

    pub fn set_minimum(&mut self, minimum: Quantities) -> Result<(), Invalid> {
        Resources::from(minimum.clone())
            .check_request()
            .map_err(|why| Invalid::value("minimum offer", &minimum.to_string(), why))?;
        self.open.minimum = Some(minimum);
        self.revive_open_roles();
        Ok(())
    }

    pub(super) fn revive_open_roles(&mut self) {
        self.send_revive(self.open.roles.iter().cloned().collect());
    }

    fn send_revive(&mut self, roles: Vec<RoleName>) {
        // The master would read an empty list as all roles.
        if roles.is_empty() || self.shutdown.is_some() {
            return;
        }
        // Demand goes first. Otherwise an open offer would take the resources that it needs.
        if self.has_changed_demand() {
            self.declare_changed_demand();
        }
        self.call(Call::Revive { roles, minimum: self.open.minimum.clone() });
    }

    /// Whether this is an open offer on which a submitted task of this kind could run.
    pub(super) fn could_serve(&self, offer: &Offer, key: &DemandKey) -> bool {
        offer.open
            && self.demands.queues.requirements(key).is_some_and(|(role, requirements)| {
                *role == offer.role
                    && requirements.taken_from(offer).fits_within(&offer.resources)
                    && !(requirements.in_executors && offer.executors.is_empty())
                    && requirements.unmet_on(offer).is_none()
            })
    }

    pub(super) fn blocks_submitted_tasks(&self, offer: &Offer) -> bool {
        offer.open && self.demands.queues.declared().any(|key| self.could_serve(offer, key))
    }

    /// How long to refuse an offer, given that the program asked for `asked`. The minimum applies
    /// while submitted tasks could run there.
    pub(super) fn refusal(&self, offer: &Offer, asked: Duration) -> Duration {
        if asked <= MIN_REFUSAL || self.blocks_submitted_tasks(offer) {
            return MIN_REFUSAL;
        }
        asked.min(limits::TIMEOUT)
    }
}
