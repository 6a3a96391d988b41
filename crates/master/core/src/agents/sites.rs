//! Attributes and their values as small numbers, so that constraints compare no strings.
//!
//! A site is one value of one attribute, such as `rack:r1`. The attribute itself is a site too,
//! which stands for lacking it. A site exists while an agent is at it or a want names it.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use allot_model::agent::AgentInfo;
use smallvec::SmallVec;

use crate::table::{AgentKey, SiteKey, Table};

pub(crate) struct Site {
    name: Arc<str>,
    /// `None` for an attribute.
    attribute: Option<SiteKey>,
    /// In order. An attribute has none.
    pub agents: Vec<AgentKey>,
    /// For an attribute.
    pub values: BTreeMap<Arc<str>, SiteKey>,
    pub agents_with_it: usize,
    /// How many constraints name it.
    pub named_by: usize,
    /// How many agents it had when the first of those came.
    pub size_when_named: usize,
}

/// Each attribute of one agent, with its value.
#[derive(Default)]
pub(crate) struct Address(SmallVec<[(SiteKey, SiteKey); 5]>);

impl Address {
    pub fn site(&self, attribute: SiteKey) -> SiteKey {
        self.0.iter().find(|it| it.0 == attribute).map_or(attribute, |it| it.1)
    }

    pub fn sites(&self) -> impl Iterator<Item = SiteKey> {
        self.0.iter().map(|it| it.1)
    }
}

#[derive(Default)]
pub(crate) struct Sites {
    rows: Table<SiteKey, Site>,
    attributes: BTreeMap<Arc<str>, SiteKey>,
    names: usize,
}

impl Index<SiteKey> for Sites {
    type Output = Site;

    fn index(&self, key: SiteKey) -> &Site {
        &self.rows[key]
    }
}

pub(crate) fn attributes_of(info: &AgentInfo) -> impl Iterator<Item = (&str, &str)> {
    info.attributes.iter().chain([("hostname", info.hostname.as_str())])
}

impl Sites {
    pub fn iter(&self) -> impl Iterator<Item = (SiteKey, &Site)> {
        self.rows.iter()
    }

    pub fn any_named(&self) -> bool {
        self.names != 0
    }

    pub fn find(&self, attribute: Option<SiteKey>, name: &str) -> Option<SiteKey> {
        attribute.map_or(&self.attributes, |it| &self.rows[it].values).get(name).copied()
    }

    fn siblings(&mut self, attribute: Option<SiteKey>) -> &mut BTreeMap<Arc<str>, SiteKey> {
        attribute.map_or(&mut self.attributes, |it| &mut self.rows[it].values)
    }

    fn open(&mut self, attribute: Option<SiteKey>, name: &str) -> SiteKey {
        self.find(attribute, name).unwrap_or_else(|| {
            let (name, (agents, values)) = (Arc::<str>::from(name), Default::default());
            let site = self.rows.insert(Site {
                name: name.clone(),
                attribute,
                agents,
                values,
                agents_with_it: 0,
                named_by: 0,
                size_when_named: 0,
            });
            self.siblings(attribute).insert(name, site);
            site
        })
    }

    fn close_if_unused(&mut self, key: SiteKey) {
        if self.rows[key].is_unused() {
            let site = self.rows.remove(key);
            self.siblings(site.attribute).remove(&site.name);
            site.attribute.into_iter().for_each(|attribute| self.close_if_unused(attribute));
        }
    }

    /// Keeps an attribute, or a value of one, until it is released.
    pub fn name(&mut self, attribute: Option<SiteKey>, name: &str) -> SiteKey {
        let key = self.open(attribute, name);
        let site = &mut self.rows[key];
        if site.named_by == 0 {
            site.size_when_named = site.agents.len();
        }
        site.named_by += 1;
        self.names += 1;
        key
    }

    pub fn release(&mut self, key: SiteKey) {
        self.rows[key].named_by -= 1;
        self.names -= 1;
        self.close_if_unused(key);
    }

    pub fn move_in(&mut self, agent: AgentKey, info: &AgentInfo) -> Address {
        let enter = |(name, value)| {
            let attribute = self.open(None, name);
            let site = self.open(Some(attribute), value);
            self.rows[attribute].agents_with_it += 1;
            let agents = &mut self.rows[site].agents;
            agents.insert(agents.partition_point(|&other| other < agent), agent);
            (attribute, site)
        };
        Address(attributes_of(info).map(enter).collect())
    }

    pub fn move_out(&mut self, agent: AgentKey, address: &Address) {
        for &(attribute, site) in &address.0 {
            self.rows[attribute].agents_with_it -= 1;
            let agents = &mut self.rows[site].agents;
            agents.remove(agents.partition_point(|&other| other < agent));
            self.close_if_unused(site);
        }
    }
}

impl Site {
    fn is_unused(&self) -> bool {
        self.named_by == 0 && self.agents.is_empty() && self.values.is_empty()
    }
}
