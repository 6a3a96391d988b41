//! Which agents have which images, and what they are pulling. Agents report it, and it is not stored.

use std::collections::BTreeMap;

use allot_model::{ImageKey, ImageReport, Pull};

use crate::state::State;
use crate::table::AgentKey;

#[derive(Default)]
pub(crate) struct ImageIndex {
    /// Each list is sorted, and none is empty.
    holders: BTreeMap<ImageKey, Vec<AgentKey>>,
    /// Only connected agents have entries, and none is empty.
    pub pulls: BTreeMap<AgentKey, Vec<Pull>>,
}

impl ImageIndex {
    /// The connected agents that have the image.
    pub fn holders(&self, image: ImageKey) -> &[AgentKey] {
        self.holders.get(&image).map_or(&[], Vec::as_slice)
    }
}

impl State {
    /// This frees nothing and rules nothing out, so the allocator need not be told.
    pub fn set_images(&mut self, agent: AgentKey, ImageReport { cached, pulls }: ImageReport) {
        let index = &mut self.agents.images;
        let known = &mut self.agents.rows[agent].images;
        for image in known.difference(&cached) {
            let holders = index.holders.entry(*image).or_default();
            if let Ok(at) = holders.binary_search(&agent) {
                holders.remove(at);
            }
            if holders.is_empty() {
                index.holders.remove(image);
            }
        }
        for image in cached.difference(known) {
            let holders = index.holders.entry(*image).or_default();
            holders.insert(holders.partition_point(|other| *other < agent), agent);
        }
        *known = cached;
        if pulls.is_empty() {
            index.pulls.remove(&agent);
        } else {
            index.pulls.insert(agent, pulls);
        }
    }
}
