//! What a demand's volumes mean for where and when its tasks can start.
//!
//! Each such demand keeps its [`Availability`], which is worked out again whenever one of its
//! volumes, or their users, change. So the allocator only reads it, and pays nothing for the other
//! demands.
//!
//! A task on offer counts like one that runs: it keeps other writers waiting, and keeps a volume
//! that is not placed from being offered on a second agent.

use allot_model::{Constraint, Demand, TaskId, Volume, VolumeName, VolumeUse};

use super::{Owner, VolumeKey, change_users, key_of};
use crate::state::{DemandEntry, State};
use crate::table::{AgentKey, DemandId, FrameworkKey};

/// Why a task cannot start on any agent yet, because of one of its volumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum VolumeWait {
    Unknown,
    AgentGone,
    /// It is on another agent than this volume, which the task mounts too.
    ApartFrom(VolumeName),
    /// It is not placed according to a backup, but an agent that is still away may have it.
    Restore,
    Writer(TaskId),
    /// A task that would write or place it is on offer, or one that would place another of its
    /// group.
    OnOffer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Availability {
    /// The only agent on which the task can run, and the first volume that is there.
    pub pinned: Option<(AgentKey, VolumeName)>,
    /// The size of the volumes that the task would place, and their number.
    pub new_disk: u64,
    pub new_volumes: usize,
    /// `OnOffer` only if nothing else is in the way.
    pub wait: Option<(VolumeName, VolumeWait)>,
}

pub(crate) struct VolumeNeeds {
    pub owner: Owner,
    /// The group whose placed volumes its constraints count, and its own volume in that group.
    pub(super) counted: Option<(VolumeKey, VolumeName)>,
    pub availability: Availability,
}

impl DemandEntry {
    /// The disk that its next task needs for volumes that are not placed yet.
    #[inline]
    pub fn new_volume_disk(&self) -> u64 {
        self.volumes.as_ref().map_or(0, |it| it.availability.new_disk)
    }
}

impl State {
    /// Whether a restored master may yet hear of volumes that its backup lacks.
    fn awaits_volumes(&self) -> bool {
        self.is_adopting() && self.agents.connected < self.agents.len() as u64
    }

    pub fn availability(&self, owner: &Owner, uses: &[VolumeUse]) -> Availability {
        let mut found = Availability::default();
        let mut on_offer = None;
        for VolumeUse { name, read_only, .. } in uses {
            let Some(volume) = self.volumes.named(owner, name) else {
                found.wait = Some((name.clone(), VolumeWait::Unknown));
                break;
            };
            let users = self.volumes.users_of(volume);
            let is_exclusive = !read_only && !volume.shared;
            let mut slots = users.filter(|_| is_exclusive).map_or(0, |it| it.writing_slots);
            let wait = match self.agent_of(volume) {
                None if volume.placement.is_some() => Some(VolumeWait::AgentGone),
                None => {
                    found.new_disk = found.new_disk.saturating_add(volume.size);
                    found.new_volumes += 1;
                    slots = users.map_or(0, |it| it.slots);
                    self.awaits_volumes().then_some(VolumeWait::Restore)
                }
                Some(agent) => match found.pinned.get_or_insert((agent, name.clone())) {
                    (first, other) if *first != agent => {
                        // This goes before any wait that may end.
                        found.wait = None;
                        Some(VolumeWait::ApartFrom(other.clone()))
                    }
                    _ => (users.filter(|_| is_exclusive))
                        .and_then(|it| it.writers.iter().find(|(on, _)| *on == agent))
                        .map(|(_, task)| VolumeWait::Writer(task.clone())),
                },
            };
            found.wait = found.wait.or(wait.map(|wait| (name.clone(), wait)));
            if slots != 0 {
                on_offer = Some((name.clone(), VolumeWait::OnOffer));
            }
        }
        found.wait = found.wait.or(on_offer);
        found
    }

    /// Like `availability`. A group's volumes are also placed one at a time, so that each counts
    /// for the next.
    pub(super) fn availability_for(&self, needs: &VolumeNeeds, spec: &Demand) -> Availability {
        let mut found = self.availability(&needs.owner, &spec.volumes);
        if let Some((group, own)) = &needs.counted
            && found.wait.is_none()
            && found.new_volumes != 0
            && self.volumes.groups.get(group).is_some_and(|it| it.slots != 0)
        {
            found.wait = Some((own.clone(), VolumeWait::OnOffer));
        }
        found
    }

    /// For a new demand. `link_volumes` works out the availability.
    pub(in crate::state) fn volume_needs(
        &self,
        framework: FrameworkKey,
        spec: &Demand,
    ) -> Option<Box<VolumeNeeds>> {
        if spec.volumes.is_empty() {
            return None;
        }
        let owner = self.frameworks.rows[framework].record.principal.clone();
        let grouped = spec.volumes.iter().find_map(|it| {
            let group = self.volumes.named(&owner, &it.name)?.group.clone()?;
            Some(((owner.clone(), group), it.name.clone()))
        });
        let counted = grouped.filter(|_| spec.constraints.iter().any(Constraint::counts_tasks));
        Some(Box::new(VolumeNeeds { owner, counted, availability: Availability::default() }))
    }

    /// Lists a demand with no offers among the users of its volumes, or takes it off.
    pub(in crate::state) fn link_volumes(&mut self, key: DemandId, linked: bool) {
        if self.demands.rows[key].volumes.is_none() {
            return;
        }
        self.change_users_of(key, |users, _| {
            _ = if linked { users.demands.insert(key) } else { users.demands.remove(&key) };
        });
        if linked {
            self.review_volume_needs(key);
        }
    }

    /// Changes the users of each of the demand's volumes, and of its group. `change` is told
    /// whether the demand's tasks write.
    fn change_users_of(&mut self, key: DemandId, change: impl Fn(&mut super::Users, bool)) {
        let demand = &self.demands.rows[key];
        let Some(needs) = &demand.volumes else { return };
        for volume in &demand.spec.volumes {
            let name = (needs.owner.clone(), volume.name.clone());
            change_users(&mut self.volumes.users, &name, |users| change(users, !volume.read_only));
        }
        if let Some((group, _)) = &needs.counted {
            change_users(&mut self.volumes.groups, group, |users| change(users, false));
        }
    }

    /// Counts tasks of the demand that have been offered, or whose offer has ended.
    pub(in crate::state) fn count_volume_slots(&mut self, key: DemandId, slots: u64, added: bool) {
        let demand = &self.demands.rows[key];
        let Some(needs) = &demand.volumes else { return };
        let names = demand.spec.volumes.iter().map(|it| (needs.owner.clone(), it.name.clone()));
        // Offers mean nothing for a shared volume that is placed.
        let names = names.filter(|(owner, name)| {
            self.volumes.named(owner, name).is_none_or(|it| !it.shared || it.placement.is_none())
        });
        let users = names.filter_map(|name| self.volumes.users.get(&name));
        let group = needs.counted.as_ref().and_then(|(group, _)| self.volumes.groups.get(group));
        let edge = if added { 0 } else { slots };
        let may_change = |it: &&super::Users| it.slots == edge || it.writing_slots == edge;
        let concerned = users.chain(group).filter(may_change).flat_map(|it| &it.demands);
        let concerned: std::collections::BTreeSet<_> = concerned.copied().collect();
        let count = |count: &mut u64| *count = if added { *count + slots } else { *count - slots };
        self.change_users_of(key, |users, writes| {
            count(&mut users.slots);
            if writes {
                count(&mut users.writing_slots);
            }
        });
        concerned.into_iter().for_each(|demand| self.review_volume_needs(demand));
    }

    pub(super) fn review_users_of(&mut self, volume: &VolumeKey) {
        let demands = self.volumes.users.get(volume).map(|it| it.demands.clone());
        demands.into_iter().flatten().for_each(|demand| self.review_volume_needs(demand));
    }

    /// For changes that are rare, and may concern any demand with volumes.
    pub(in crate::state) fn review_all_volume_demands(&mut self) {
        let demands = self.volumes.users.values().flat_map(|it| &it.demands);
        for demand in demands.copied().collect::<Vec<_>>() {
            self.review_volume_needs(demand);
        }
        let counting = self.volumes.groups.values().flat_map(|it| &it.demands);
        for demand in counting.copied().collect::<Vec<_>>() {
            self.recount_placed(demand);
            self.retry_demand(demand);
        }
    }

    /// An agent has connected, disconnected or been removed.
    pub(in crate::state) fn review_awaited_volumes(&mut self) {
        if self.is_adopting() {
            self.review_all_volume_demands();
        }
    }

    fn review_volume_needs(&mut self, key: DemandId) {
        let demand = &self.demands.rows[key];
        let Some(needs) = &demand.volumes else { return };
        let new = self.availability_for(needs, &demand.spec);
        if new == needs.availability {
            return;
        }
        let was_blocked = needs.availability.wait.is_some();
        let is_blocked = new.wait.is_some();
        self.drop_claims_of(key);
        if let Some(needs) = &mut self.demands.rows[key].volumes {
            needs.availability = new;
        }
        self.review_shape(key);
        if !is_blocked {
            self.retry_demand(key);
            self.changes.cluster_changed = true;
        }
        // Waiting for a volume earns no revocation of other tenants' tasks.
        if was_blocked && !is_blocked && self.demands.rows[key].waiting {
            self.restart_wait(key);
        }
    }

    /// The agents of the other volumes that the demand's constraints count.
    pub(in crate::state) fn group_agents(&self, demand: &DemandEntry) -> Vec<AgentKey> {
        let counted = demand.volumes.as_ref().and_then(|it| it.counted.as_ref());
        let Some(((owner, group), own)) = counted else { return Vec::new() };
        let is_other = |it: &&Volume| it.group.as_ref() == Some(group) && it.name != *own;
        self.volumes.of(owner).filter(is_other).filter_map(|it| self.agent_of(it)).collect()
    }

    /// Counts a volume that has just been placed, for the demands of the others in its group.
    pub(super) fn count_in_group(&mut self, volume: &Volume, agent: AgentKey) {
        let (owner, name) = key_of(volume);
        let group = volume.group.clone().and_then(|it| self.volumes.groups.get(&(owner, it)));
        for key in group.map(|it| it.demands.clone()).into_iter().flatten() {
            let counted =
                self.demands.rows[key].volumes.as_ref().and_then(|it| it.counted.as_ref());
            if counted.is_some_and(|(_, own)| *own != name) {
                self.count_placed(key, agent, 1, true);
            }
        }
    }
}
