//! Leans placement toward the agents that have a demand's image. It never rules an agent out.

use super::Search;
use crate::settings::PlacementPolicy;
use crate::state::Agent;
use crate::table::AgentKey;

/// Each search looks at this many of the agents that have the image, however many there are.
const HOLDERS_SEEN: usize = 32;
/// Of those with room, it compares this many with its usual sample.
const HOLDERS_TRIED: usize = 4;

impl Search<'_> {
    /// A few agents that have the image and seem to have room.
    pub fn image_holders(&self) -> impl Iterator<Item = AgentKey> {
        let images = &self.state.agents().images;
        let holders = self.image.map_or(&[][..], |image| images.holders(image));
        // Start somewhere else for each task, so that busy holders do not hide the others for good.
        let turn = self.state.now().as_micros().wrapping_add(self.demand.unserved());
        let start = turn.wrapping_mul(HOLDERS_SEEN as u64) % holders.len().max(1) as u64;
        let (before, after) = holders.split_at(start as usize);
        let has_room = |agent: &AgentKey| {
            let available = self.index.free_index.available(*agent);
            available.is_some_and(|it| it.may_have_room(self.shape())) && self.is_allowed(*agent)
        };
        after.iter().chain(before).copied().take(HOLDERS_SEEN).filter(has_room).take(HOLDERS_TRIED)
    }

    /// What having the image takes off an agent's [`placement_cost`](super::placement_cost). When
    /// packing, it outweighs any difference in that cost. When spreading, it is worth a quarter of
    /// the agent, so that tasks still reach the other agents.
    pub(super) fn image_bonus(&self, agent: &Agent) -> i64 {
        match self.policy() {
            _ if !self.image.is_some_and(|image| agent.images.contains(&image)) => 0,
            PlacementPolicy::Pack => 4_000_000_000,
            PlacementPolicy::Spread => 250_000_000,
        }
    }
}
