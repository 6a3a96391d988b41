//! The search for a demand with a `spread` or `max_per` constraint, among many agents. It tries one
//! domain at a time, because each task changes what is best, or allowed, on every agent of its
//! domain.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::sources::{FEW, Scope, Source};
use super::{Candidate, Search};
use crate::table::DomainKey;

/// The domains where a task may fit, the one with the fewest of the demand's tasks first.
pub(super) type DomainHeap = BinaryHeap<Reverse<(u64, DomainKey)>>;

impl Search<'_> {
    /// The attribute whose domains the search should try one by one, if there is one.
    pub(super) fn counted_attribute(&self) -> Option<DomainKey> {
        let constraints = &self.demand.constraints;
        let domains = &self.state.agents().domains;
        let mut spreads = constraints.spreads();
        match (spreads.next(), spreads.next()) {
            (None, _) => {
                constraints.caps().map(|it| it.0).min_by_key(|&it| domains[it].values.len())
            }
            (first, second) => first.filter(|_| second.is_none()),
        }
    }

    /// The attribute's domains. `None` if it is cheaper to visit each agent that might fit.
    pub(super) fn list_domains(
        &self,
        attribute: DomainKey,
        sources: &[Source],
        scarce: bool,
    ) -> Option<DomainHeap> {
        let values = &self.state.agents().domains[attribute].values;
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

    /// Finds an agent in the domain that has the fewest of the demand's tasks, among those with
    /// space.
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
                if self.state.agent(agent).location.domain(attribute) == domain {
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
        self.state.agents().domains[attribute].agents_with_it != self.state.agents().len()
    }
}
