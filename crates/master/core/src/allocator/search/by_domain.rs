//! The search for a demand whose tasks are counted by site, among many agents. It takes one site at a
//! time, because each task changes what is best, or allowed, on all the agents of its site.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::sources::Source;
use super::{Candidate, FEW, Scope, Search};
use crate::table::DomainKey;

/// The sites that may have room, each under how many of the demand's tasks it has.
pub(super) type DomainHeap = BinaryHeap<Reverse<(u64, DomainKey)>>;

impl Search<'_> {
    /// The attribute by whose sites the demand is best searched for, if there is one.
    pub(super) fn counted_attribute(&self) -> Option<DomainKey> {
        let (constraints, domains) = (&self.demand.constraints, &self.core.agents.domains);
        let mut spreads = constraints.spreads();
        match (spreads.next(), spreads.next()) {
            (None, _) => {
                constraints.caps().map(|it| it.0).min_by_key(|&it| domains[it].values.len())
            }
            (first, second) => first.filter(|_| second.is_none()),
        }
    }

    /// The attribute's sites, unless the agents that might do are fewer.
    pub(super) fn list_domains(
        &self,
        attribute: DomainKey,
        sources: &[Source],
        scarce: bool,
    ) -> Option<DomainHeap> {
        let values = &self.core.agents.domains[attribute].values;
        let mut lacking = values.len().max(FEW);
        self.visit(sources, scarce, |_| {
            lacking -= 1;
            lacking != 0
        });
        let domains = values.values().copied().chain([attribute]);
        (lacking == 0).then(|| {
            domains.map(|it| Reverse((self.demand.constraints.tasks_at(it), it))).collect()
        })
    }

    /// Finds room at the site with the fewest of the demand's tasks that has any.
    pub(super) fn domain_by_domain(
        &self,
        attribute: DomainKey,
        scope: Scope,
        sources: &[Source],
        scarce: bool,
        domains: &mut DomainHeap,
    ) -> Option<Candidate> {
        let constraints = &self.demand.constraints;
        let cap = constraints.caps().filter(|it| it.0 == attribute).map(|it| it.1).min();
        let first_of = |sources: &[Source], domain| {
            let mut found = None;
            self.visit(sources, scarce, |agent| {
                if self.core.agents.rows[agent].location.domain(attribute) == domain {
                    found = self.candidate(agent);
                }
                found.is_none()
            });
            found
        };
        while let Some(mut top) = domains.peek_mut() {
            let Reverse((listed, domain)) = *top;
            let tasks = constraints.tasks_at(domain);
            if tasks > listed {
                *top = Reverse((tasks, domain));
                continue;
            }
            let candidate = match self.source_of(domain, scope) {
                _ if cap.is_some_and(|cap| tasks >= cap) => None,
                _ if domain == attribute => {
                    self.is_lacked(attribute).then(|| first_of(sources, domain)).flatten()
                }
                list @ Source::List(..) => self.sample_of(&[list], &[], scarce),
                buckets => {
                    self.sample_of(&[buckets], &[], scarce).or_else(|| first_of(&[buckets], domain))
                }
            };
            if candidate.is_some() {
                return candidate;
            }
            PeekMut::pop(top);
        }
        None
    }

    fn is_lacked(&self, attribute: DomainKey) -> bool {
        self.core.agents.domains[attribute].agents_with_it != self.core.agents.rows.len()
    }
}
