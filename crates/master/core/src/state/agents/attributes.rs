//! The attribute index: attributes and their values as small numbers, so that checking a constraint
//! compares no strings.
//!
//! A *domain* is the set of agents with one value of one attribute, such as `rack:r1`. The
//! attribute itself also has a key, which stands for the agents that lack it. A domain exists while
//! it has an agent, or while a demand's constraint names it.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use allot_model::agent::AgentInfo;
use smallvec::SmallVec;

use crate::table::{AgentKey, DomainKey, Table};

#[derive(Default)]
pub(crate) struct Domain {
    name: Arc<str>,
    /// The attribute of which this is a value. `None` if this is an attribute.
    attribute: Option<DomainKey>,
    /// Sorted. Empty for an attribute.
    pub agents: Vec<AgentKey>,
    /// The values of an attribute.
    pub values: BTreeMap<Arc<str>, DomainKey>,
    pub agents_with_it: usize,
    /// How many constraints name it.
    pub named_by: usize,
    /// How many agents it had when a constraint first named it.
    pub size_when_named: usize,
}

/// The domains that one agent is in: each of its attributes, with the value.
#[derive(Default)]
pub(crate) struct Location(SmallVec<[(DomainKey, DomainKey); 5]>);

impl Location {
    pub fn domain(&self, attribute: DomainKey) -> DomainKey {
        self.0.iter().find(|it| it.0 == attribute).map_or(attribute, |it| it.1)
    }

    pub fn domains(&self) -> impl Iterator<Item = DomainKey> {
        self.0.iter().map(|it| it.1)
    }
}

#[derive(Default)]
pub(crate) struct AttributeIndex {
    rows: Table<DomainKey, Domain>,
    attributes: BTreeMap<Arc<str>, DomainKey>,
    names: usize,
}

impl Index<DomainKey> for AttributeIndex {
    type Output = Domain;

    fn index(&self, key: DomainKey) -> &Domain {
        &self.rows[key]
    }
}

pub(crate) fn attributes_of(info: &AgentInfo) -> impl Iterator<Item = (&str, &str)> {
    info.attributes.iter().chain([("hostname", info.hostname.as_str())])
}

impl AttributeIndex {
    pub fn iter(&self) -> impl Iterator<Item = (DomainKey, &Domain)> {
        self.rows.iter()
    }

    pub fn any_named(&self) -> bool {
        self.names != 0
    }

    pub fn find(&self, attribute: Option<DomainKey>, name: &str) -> Option<DomainKey> {
        attribute.map_or(&self.attributes, |it| &self.rows[it].values).get(name).copied()
    }

    fn siblings(&mut self, attribute: Option<DomainKey>) -> &mut BTreeMap<Arc<str>, DomainKey> {
        attribute.map_or(&mut self.attributes, |it| &mut self.rows[it].values)
    }

    fn open(&mut self, attribute: Option<DomainKey>, name: &str) -> DomainKey {
        self.find(attribute, name).unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            let domain =
                self.rows.insert(Domain { name: name.clone(), attribute, ..Domain::default() });
            self.siblings(attribute).insert(name, domain);
            domain
        })
    }

    fn close_if_unused(&mut self, key: DomainKey) {
        if self.rows[key].is_unused() {
            let domain = self.rows.remove(key);
            self.siblings(domain.attribute).remove(&domain.name);
            domain.attribute.into_iter().for_each(|attribute| self.close_if_unused(attribute));
        }
    }

    /// Keeps an attribute, or a value of one, until it is released.
    pub fn name(&mut self, attribute: Option<DomainKey>, name: &str) -> DomainKey {
        let key = self.open(attribute, name);
        let domain = &mut self.rows[key];
        if domain.named_by == 0 {
            domain.size_when_named = domain.agents.len();
        }
        domain.named_by += 1;
        self.names += 1;
        key
    }

    pub fn release(&mut self, key: DomainKey) {
        self.rows[key].named_by -= 1;
        self.names -= 1;
        self.close_if_unused(key);
    }

    pub fn move_in(&mut self, agent: AgentKey, info: &AgentInfo) -> Location {
        let enter = |(name, value)| {
            let attribute = self.open(None, name);
            let domain = self.open(Some(attribute), value);
            self.rows[attribute].agents_with_it += 1;
            let agents = &mut self.rows[domain].agents;
            agents.insert(agents.partition_point(|&other| other < agent), agent);
            (attribute, domain)
        };
        Location(attributes_of(info).map(enter).collect())
    }

    pub fn move_out(&mut self, agent: AgentKey, location: &Location) {
        for &(attribute, domain) in &location.0 {
            self.rows[attribute].agents_with_it -= 1;
            let agents = &mut self.rows[domain].agents;
            agents.remove(agents.partition_point(|&other| other < agent));
            self.close_if_unused(domain);
        }
    }
}

impl Domain {
    fn is_unused(&self) -> bool {
        self.named_by == 0 && self.agents.is_empty() && self.values.is_empty()
    }
}
