//! Volumes: their records, their names, and the tasks that use them.
//!
//! A volume is *placed* on the agent of its first task, and stays there. Only [`State::remove_volume`]
//! ends it: its record outlives an agent that is gone. `booking` charges its size as disk, `needs`
//! works out what it means for the demands that name it, and `registration` compares the records
//! with what an agent has.

pub(super) mod booking;
mod invariants;
pub(super) mod needs;
mod registration;

use std::collections::{BTreeMap, BTreeSet};

use allot_model::agent::Order;
use allot_model::records::{Record, RecordKey, TaskRecord};
use allot_model::{
    Principal, RoleName, TaskId, Volume, VolumeId, VolumeName, VolumePlacement, VolumeReport,
    VolumeUse,
};

use super::State;
use crate::table::{AgentKey, DemandId};
use crate::views::ClusterEvent;

/// `None` on a cluster without credentials.
pub(crate) type Owner = Option<Principal>;

/// An owner, and the name of one of its volumes or groups of volumes.
pub(crate) type VolumeKey = (Owner, VolumeName);

pub(crate) struct VolumeRow {
    pub record: Volume,
    /// The bytes that its agent last measured.
    pub used: Option<u64>,
    /// Its directory was made, and its agent has since registered without it.
    pub is_missing: bool,
}

/// The tasks and demands that name one volume, or the demands that count one group.
#[derive(Default, PartialEq)]
pub(crate) struct Users {
    /// Live tasks, with orphans among the writers.
    pub writers: BTreeSet<(AgentKey, TaskId)>,
    pub readers: BTreeSet<(AgentKey, TaskId)>,
    pub demands: BTreeSet<DemandId>,
    /// How many tasks of those demands are on offer, and how many of these would write.
    slots: u64,
    writing_slots: u64,
}

impl Users {
    /// The live tasks on the agent, writers first.
    pub fn tasks_on(&self, agent: AgentKey) -> impl Iterator<Item = &TaskId> {
        self.writers.iter().chain(&self.readers).filter(move |it| it.0 == agent).map(|it| &it.1)
    }
}

#[derive(Default)]
pub(crate) struct Volumes {
    pub rows: BTreeMap<VolumeId, VolumeRow>,
    /// Leaves out those that are removed, whose names are free again. No inner map is empty.
    by_name: BTreeMap<Owner, BTreeMap<VolumeName, VolumeId>>,
    /// Kept by name, because that is all that tasks and demands say. No entry is empty.
    pub users: BTreeMap<VolumeKey, Users>,
    groups: BTreeMap<VolumeKey, Users>,
    /// The ids given in this epoch.
    ids_given: u64,
}

fn change_users(
    all: &mut BTreeMap<VolumeKey, Users>,
    key: &VolumeKey,
    change: impl FnOnce(&mut Users),
) {
    let users = all.entry(key.clone()).or_default();
    change(users);
    if *users == Users::default() {
        all.remove(key);
    }
}

fn key_of(volume: &Volume) -> VolumeKey {
    (volume.owner.clone(), volume.name.clone())
}

impl Volumes {
    pub fn named(&self, owner: &Owner, name: &VolumeName) -> Option<&Volume> {
        Some(&self.rows[self.by_name.get(owner)?.get(name)?].record)
    }

    pub fn of(&self, owner: &Owner) -> impl Iterator<Item = &Volume> {
        self.by_name.get(owner).into_iter().flatten().map(|(_, id)| &self.rows[id].record)
    }

    /// `None` if nothing uses it.
    pub fn users_of(&self, volume: &Volume) -> Option<&Users> {
        self.users.get(&key_of(volume)).filter(|_| !volume.is_removed)
    }
}

impl State {
    /// `None` if the volume is not placed, or its agent is gone.
    pub fn agent_of(&self, volume: &Volume) -> Option<AgentKey> {
        self.agents.by_id.get(&volume.placement.as_ref()?.agent).copied()
    }

    fn new_volume_id(&mut self) -> VolumeId {
        self.volumes.ids_given += 1;
        VolumeId::numbered(self.epoch, self.volumes.ids_given)
    }

    /// The name must be free.
    pub fn create_volume(
        &mut self,
        (owner, name): VolumeKey,
        size: u64,
        shared: bool,
        group: Option<VolumeName>,
    ) -> VolumeId {
        let id = self.new_volume_id();
        self.put_volume(Volume {
            id: id.clone(),
            name,
            owner,
            size,
            shared,
            group,
            created_at: self.wall_now(),
            placement: None,
            is_made: false,
            is_removed: false,
        });
        id
    }

    /// Adds a volume without storing it. Its agent must have the disk free, or no offers.
    pub(super) fn insert_volume(&mut self, record: Volume) {
        let id = record.id.clone();
        if !record.is_removed {
            let names = self.volumes.by_name.entry(record.owner.clone()).or_default();
            names.insert(record.name.clone(), id.clone());
        }
        if let Some(agent) = self.agent_of(&record) {
            self.attach_volume(agent, &record);
        }
        self.volumes.rows.insert(id, VolumeRow { record, used: None, is_missing: false });
    }

    /// Undoes `insert_volume`.
    fn take_volume(&mut self, id: &VolumeId) -> Option<VolumeRow> {
        let row = self.volumes.rows.remove(id)?;
        let Volume { owner, name, is_removed, .. } = &row.record;
        if !is_removed
            && let Some(names) = self.volumes.by_name.get_mut(owner)
            && names.remove(name).is_some()
            && names.is_empty()
        {
            self.volumes.by_name.remove(owner);
        }
        if let Some(agent) = self.agent_of(&row.record) {
            self.detach_volume(agent, id);
        }
        Some(row)
    }

    /// Adds or replaces a volume, and stores it. The caller then reviews the demands concerned.
    fn put_volume(&mut self, record: Volume) {
        let id = record.id.clone();
        self.gate.put(Record::Volume(Box::new(record.clone())));
        let old = self.take_volume(&id);
        let agent = old.as_ref().and_then(|old| self.agent_of(&old.record));
        self.insert_volume(record);
        if let Some((old, new)) = old.zip(self.volumes.rows.get_mut(&id)) {
            new.used = old.used;
            new.is_missing = old.is_missing;
        }
        agent.into_iter().for_each(|agent| self.rebook_volumes(agent));
    }

    fn delete_volume(&mut self, id: &VolumeId) -> Option<Volume> {
        let record = self.take_volume(id)?.record;
        self.gate.delete(RecordKey::Volume(id.clone()));
        self.agent_of(&record).into_iter().for_each(|agent| self.rebook_volumes(agent));
        Some(record)
    }

    /// Sends the agent the record of one of its volumes, once that is stored.
    fn send_volume(&mut self, id: &VolumeId) {
        let record = &self.volumes.rows[id].record;
        if let Some(agent) = self.agent_of(record) {
            self.order_when_durable(agent, Order::Volume(Box::new(record.clone())));
        }
    }

    /// Places those of a task's volumes that are not placed yet. Their disk must be free.
    pub fn place_volumes(
        &mut self,
        owner: &Owner,
        volumes: &[VolumeUse],
        agent: AgentKey,
        role: &RoleName,
    ) {
        for VolumeUse { name, .. } in volumes {
            let unplaced = self.volumes.named(owner, name).filter(|it| it.placement.is_none());
            let id = unplaced.map(|it| it.id.clone());
            let Some(mut record) = id.and_then(|id| self.delete_volume(&id)) else { continue };
            let host = &self.agents.rows[agent].info;
            record.placement = Some(VolumePlacement {
                agent: host.id.clone(),
                hostname: host.hostname.clone(),
                role: role.clone(),
            });
            record.id = self.new_volume_id();
            self.put_volume(record.clone());
            self.log_volume(&record, "placed", "is placed on");
            self.count_in_group(&record, agent);
            self.review_users_of(&key_of(&record));
        }
    }

    /// A placed volume's agent must have the added disk free.
    pub fn resize_volume(&mut self, id: &VolumeId, size: u64) {
        let record = Volume { size, ..self.volumes.rows[id].record.clone() };
        self.put_volume(record.clone());
        self.send_volume(id);
        self.review_users_of(&key_of(&record));
    }

    /// No demand may name it. Its disk stays booked until its agent has deleted the data.
    pub fn remove_volume(&mut self, id: &VolumeId) {
        let record = Volume { is_removed: true, ..self.volumes.rows[id].record.clone() };
        if self.agent_of(&record).is_some() {
            self.put_volume(record.clone());
            self.send_volume(id);
        } else {
            self.delete_volume(id);
        }
        self.log_volume(&record, "removed", "is removed from");
        let group = record.group.and_then(|it| self.volumes.groups.get(&(record.owner, it)));
        for demand in group.map(|it| it.demands.clone()).into_iter().flatten() {
            self.recount_placed(demand);
            self.retry_demand(demand);
        }
    }

    pub fn record_volume_report(&mut self, agent: AgentKey, report: VolumeReport) {
        let (VolumeReport::Measured(id, _) | VolumeReport::Deleted(id)) = &report;
        let is_here = self.agents.rows[agent].volumes.contains_key(id);
        let Some(row) = self.volumes.rows.get_mut(id).filter(|_| is_here) else { return };
        match report {
            VolumeReport::Measured(_, bytes) => {
                row.is_missing = false;
                // Its excess has counted against its owner's part of the disk.
                if row.used.replace(bytes) > Some(bytes.max(row.record.size)) {
                    self.agent_freed(agent);
                }
            }
            VolumeReport::Deleted(id) if row.record.is_removed => drop(self.delete_volume(&id)),
            VolumeReport::Deleted(_) => {}
        }
    }

    /// The records of the task's volumes that are on its agent.
    pub(super) fn volumes_of(&self, task: &TaskRecord) -> Vec<Volume> {
        let uses = task.spec.volumes();
        let named = uses.iter().filter_map(|it| self.volumes.named(&task.principal, &it.name));
        let is_here = |it: &&Volume| it.placement.as_ref().is_some_and(|it| it.agent == task.agent);
        named.filter(is_here).cloned().collect()
    }

    /// The task has started, so its volumes exist and may hold data.
    pub(super) fn mark_volumes_made(&mut self, task: &TaskId) {
        for volume in self.volumes_of(&self.tasks.rows[task].record) {
            if !volume.is_made {
                self.put_volume(Volume { is_made: true, ..volume });
            }
        }
    }

    /// Lists a live task among the users of its volumes, or takes it off.
    pub(super) fn count_volume_user(
        &mut self,
        agent: AgentKey,
        task: &TaskId,
        volumes: &[(VolumeKey, bool)],
        added: bool,
    ) {
        for (key, writes) in volumes {
            change_users(&mut self.volumes.users, key, |users| {
                let tasks = if *writes { &mut users.writers } else { &mut users.readers };
                let entry = (agent, task.clone());
                _ = if added { tasks.insert(entry) } else { tasks.remove(&entry) };
            });
            // Only the writer of a volume that is not shared keeps other tasks waiting.
            if *writes && self.volumes.named(&key.0, &key.1).is_none_or(|it| !it.shared) {
                self.review_users_of(key);
            }
        }
    }

    /// Every tenant can read events, so they give a volume's id and not its name.
    fn log_volume(&mut self, volume: &Volume, what: &str, verb: &str) {
        let Some(VolumePlacement { hostname, .. }) = &volume.placement else { return };
        let owner = volume.owner.as_ref().map(|it| format!(" of {it}")).unwrap_or_default();
        let message = format!("volume {}{owner} {verb} {hostname}", volume.id);
        let event = ClusterEvent::new("agent", format!("volume_{what}"), message);
        self.log(ClusterEvent { hostname: Some(hostname.clone()), ..event });
    }
}
