//! Open offers: a member that takes them is offered whatever it has not declined.

use allot_model::{Demand, Quantities};

use super::DemandEntry;
use crate::state::State;
use crate::table::{AccountKey, DemandId, FrameworkKey};

impl State {
    /// Replaces the member's entry for open offers. The shape of `spec` is the least to offer.
    pub fn start_open_offers(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        spec: Demand,
        needs_some_mem: bool,
    ) {
        self.suppress(framework, member);
        let ranking_shape =
            self.frameworks.rows[framework].last_shapes.get(&member).cloned().unwrap_or_default();
        let demand = DemandEntry {
            open: true,
            needs_some_mem,
            defaults: Quantities::default(),
            ranking_shape,
            active: false,
            ..self.new_demand(framework, member, spec)
        };
        let demand = self.demands.rows.insert(demand);
        self.frameworks.rows[framework].open.insert(member, demand);
        self.review_demand(demand);
    }

    pub fn suppress(&mut self, framework: FrameworkKey, member: AccountKey) {
        if let Some(&demand) = self.frameworks.rows[framework].open.get(&member) {
            self.stop_open_offers(demand);
        }
    }

    pub(super) fn stop_open_offers(&mut self, demand: DemandId) {
        self.demands.rows[demand].spec.count = 0;
        self.review_demand(demand);
        let row = self.demands.rows.remove(demand);
        self.frameworks.rows[row.framework].open.remove(&row.member);
    }

    /// The member has launched a task of this shape, so its open offers are now ranked by that
    /// shape.
    pub(in crate::state) fn note_launch(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        shape: &Quantities,
    ) {
        let row = &mut self.frameworks.rows[framework];
        row.last_shapes.insert(member, shape.clone());
        if let Some(&demand) = row.open.get(&member) {
            self.demands.rows[demand].since = self.now;
            self.change_ranking_shape(demand, shape.clone(), true);
        }
    }

    pub(in crate::state) fn note_unused_offer(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
    ) {
        if let Some(&demand) = self.frameworks.rows[framework].open.get(&member) {
            self.change_ranking_shape(
                demand,
                self.demands.rows[demand].ranking_shape.clone(),
                false,
            );
        }
    }
}
