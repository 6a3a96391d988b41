//! Open offers: a member that takes them wants whatever it has not refused.

use std::collections::BTreeSet;

use allot_model::{Demand, Invalid, Quantities, ResourceName, Resources, RoleName};

use super::DemandEntry;
use crate::Core;
use crate::table::{AccountKey, DemandId, FrameworkKey};

impl Core {
    fn members_in(
        &mut self,
        framework: FrameworkKey,
        roles: Vec<RoleName>,
    ) -> Result<BTreeSet<AccountKey>, Invalid> {
        let all = || self.frameworks.rows[framework].record.info.roles.clone();
        let roles = if roles.is_empty() { all() } else { roles };
        let own = |role| self.own_role(framework, Some(role));
        let roles: Vec<_> = roles.into_iter().map(own).collect::<Result<_, _>>()?;
        Ok(roles.iter().map(|role| self.member(framework, role)).collect())
    }

    pub(crate) fn revive(
        &mut self,
        framework: FrameworkKey,
        roles: Vec<RoleName>,
        minimum: Option<Quantities>,
    ) -> Result<(), Invalid> {
        let needs_some_mem = minimum.is_none();
        let usual = || [(ResourceName::Cpus, 10)].into_iter().collect();
        let minimum = Resources::from(minimum.unwrap_or_else(usual));
        minimum.check_request()?;
        let members = self.members_in(framework, roles)?;
        for &member in &members {
            if let Some(&demand) = self.frameworks.rows[framework].open.get(&member) {
                self.stop_open_offers(demand);
            }
            let mut spec = Demand::new("open-offers".parse()?, minimum.clone(), 1);
            spec.role = Some(self.accounts[member].role.clone());
            // A member's own declared demand goes first, or the open offer would swallow its slots.
            spec.priority = i32::MIN;
            let last_shapes = &self.frameworks.rows[framework].last_shapes;
            let profile = last_shapes.get(&member).cloned().unwrap_or_default();
            let demand = DemandEntry {
                open: true,
                needs_some_mem,
                defaults: Quantities::default(),
                profile,
                active: false,
                ..self.new_demand(framework, member, spec)
            };
            let demand = self.demands.rows.insert(demand);
            self.frameworks.rows[framework].open.insert(member, demand);
            self.review_demand(demand);
        }
        self.drop_filters(framework, |member| members.contains(&member));
        Ok(())
    }

    pub(crate) fn suppress(
        &mut self,
        framework: FrameworkKey,
        roles: Vec<RoleName>,
    ) -> Result<(), Invalid> {
        for member in self.members_in(framework, roles)? {
            if let Some(&demand) = self.frameworks.rows[framework].open.get(&member) {
                self.stop_open_offers(demand);
            }
        }
        Ok(())
    }

    pub(super) fn stop_open_offers(&mut self, demand: DemandId) {
        self.demands.rows[demand].spec.count = 0;
        self.review_demand(demand);
        let row = self.demands.rows.remove(demand);
        self.frameworks.rows[row.framework].open.remove(&row.member);
    }

    /// The member has launched a task of this shape, which its open offers are now ranked by.
    pub(crate) fn note_launch(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        shape: &Quantities,
    ) {
        let row = &mut self.frameworks.rows[framework];
        row.last_shapes.insert(member, shape.clone());
        if let Some(&demand) = row.open.get(&member) {
            self.demands.rows[demand].since = self.now;
            self.change_profile(demand, shape.clone(), true);
        }
    }

    pub(crate) fn note_unused_offer(&mut self, framework: FrameworkKey, member: AccountKey) {
        if let Some(&demand) = self.frameworks.rows[framework].open.get(&member) {
            self.change_profile(demand, self.demands.rows[demand].profile.clone(), false);
        }
    }
}
