//! The search for a want whose tasks are counted by site, among many agents. It takes one site at a
//! time, because each task changes what is best, or allowed, on all the agents of its site.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::sources::Source;
use super::{FEW, Scope, Search, Spot};
use crate::table::SiteKey;

/// The sites that may have room, each under how many of the want's tasks it has.
pub(super) type Sites = BinaryHeap<Reverse<(u64, SiteKey)>>;

impl Search<'_> {
    /// The attribute by whose sites the want is best searched for, if there is one.
    pub(super) fn counted_attribute(&self) -> Option<SiteKey> {
        let (siting, sites) = (&self.want.siting, &self.core.agents.sites);
        let mut spreads = siting.spreads();
        match (spreads.next(), spreads.next()) {
            (None, _) => siting.caps().map(|it| it.0).min_by_key(|&it| sites[it].values.len()),
            (first, second) => first.filter(|_| second.is_none()),
        }
    }

    /// The attribute's sites, unless the agents that might do are fewer.
    pub(super) fn list_sites(
        &self,
        attribute: SiteKey,
        sources: &[Source],
        scarce: bool,
    ) -> Option<Sites> {
        let values = &self.core.agents.sites[attribute].values;
        let mut lacking = values.len().max(FEW);
        self.visit(sources, scarce, |_| {
            lacking -= 1;
            lacking != 0
        });
        let sites = values.values().copied().chain([attribute]);
        (lacking == 0)
            .then(|| sites.map(|it| Reverse((self.want.siting.tasks_at(it), it))).collect())
    }

    /// Finds room at the site with the fewest of the want's tasks that has any.
    pub(super) fn site_by_site(
        &self,
        attribute: SiteKey,
        scope: Scope,
        sources: &[Source],
        scarce: bool,
        sites: &mut Sites,
    ) -> Option<Spot> {
        let siting = &self.want.siting;
        let cap = siting.caps().filter(|it| it.0 == attribute).map(|it| it.1).min();
        let first_of = |sources: &[Source], site| {
            let mut found = None;
            self.visit(sources, scarce, |agent| {
                if self.core.agents.rows[agent].address.site(attribute) == site {
                    found = self.spot(agent);
                }
                found.is_none()
            });
            found
        };
        while let Some(mut top) = sites.peek_mut() {
            let Reverse((listed, site)) = *top;
            let tasks = siting.tasks_at(site);
            if tasks > listed {
                *top = Reverse((tasks, site));
                continue;
            }
            let spot = match self.source_of(site, scope) {
                _ if cap.is_some_and(|cap| tasks >= cap) => None,
                _ if site == attribute => {
                    self.is_lacked(attribute).then(|| first_of(sources, site)).flatten()
                }
                list @ Source::List(..) => self.sample_of(&[list], &[], scarce),
                aisle => self.sample_of(&[aisle], &[], scarce).or_else(|| first_of(&[aisle], site)),
            };
            if spot.is_some() {
                return spot;
            }
            PeekMut::pop(top);
        }
        None
    }

    fn is_lacked(&self, attribute: SiteKey) -> bool {
        self.core.agents.sites[attribute].agents_with_it != self.core.agents.rows.len()
    }
}
