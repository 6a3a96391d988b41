//! Open offers: a member that takes them wants whatever it has not refused.

use std::collections::BTreeSet;

use allot_model::{Demand, Invalid, Quantities, ResourceName, Resources, RoleName};

use super::Want;
use crate::Core;
use crate::table::{AccountKey, FrameworkKey, WantKey};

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
            if let Some(&want) = self.frameworks.rows[framework].open.get(&member) {
                self.stop_open_offers(want);
            }
            let mut demand = Demand::new("open-offers".parse()?, minimum.clone(), 1);
            demand.role = Some(self.accounts[member].role.clone());
            // A member's own declared demand goes first, or the open offer would swallow its slots.
            demand.priority = i32::MIN;
            let last_shapes = &self.frameworks.rows[framework].last_shapes;
            let profile = last_shapes.get(&member).cloned().unwrap_or_default();
            let want = Want {
                open: true,
                needs_some_mem,
                defaults: Quantities::default(),
                profile,
                keen: false,
                ..self.new_want(framework, member, demand)
            };
            let want = self.wants.rows.insert(want);
            self.frameworks.rows[framework].open.insert(member, want);
            self.review_want(want);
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
            if let Some(&want) = self.frameworks.rows[framework].open.get(&member) {
                self.stop_open_offers(want);
            }
        }
        Ok(())
    }

    pub(super) fn stop_open_offers(&mut self, want: WantKey) {
        self.wants.rows[want].demand.count = 0;
        self.review_want(want);
        let row = self.wants.rows.remove(want);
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
        if let Some(&want) = row.open.get(&member) {
            self.wants.rows[want].since = self.now;
            self.change_profile(want, shape.clone(), true);
        }
    }

    pub(crate) fn note_unused_offer(&mut self, framework: FrameworkKey, member: AccountKey) {
        if let Some(&want) = self.frameworks.rows[framework].open.get(&member) {
            self.change_profile(want, self.wants.rows[want].profile.clone(), false);
        }
    }
}
