//! Books each placed volume as used disk on its agent, and charges it to its role.
//!
//! It is charged to the role's own account and not to a member, because a volume outlives the
//! frameworks that use it. Like a task, it is booked only while its agent is counted.

use allot_model::{ResourceName, Resources, Volume, VolumeId};

use super::Owner;
use crate::state::{Agent, State, StateChange};
use crate::table::{AccountKey, AgentKey};

/// One volume on its agent.
pub(crate) struct VolumeBooking {
    pub owner: Owner,
    pub role: AccountKey,
    pub size: u64,
    /// Its size as disk, unless the agent is not counted, or came back with less.
    pub booked: Resources,
}

pub(crate) fn disk(bytes: u64) -> Resources {
    Resources::default().with_amount(&ResourceName::Disk, bytes)
}

impl Agent {
    /// The disk that its volumes have booked, which no task's end will free.
    pub fn volume_disk(&self) -> u64 {
        self.volumes.values().map(|it| it.booked.amounts().disk_bytes()).sum()
    }
}

impl State {
    pub(super) fn attach_volume(&mut self, agent: AgentKey, volume: &Volume) {
        let Some(placement) = &volume.placement else { return };
        let role = self.accounts.open_role(&placement.role);
        self.accounts.count_volume(role, true);
        let owner = volume.owner.clone();
        let mut booking =
            VolumeBooking { owner, role, size: volume.size, booked: Resources::default() };
        if self.agents.rows[agent].counted {
            self.book_volume(agent, &mut booking);
        }
        self.agents.rows[agent].volumes.insert(volume.id.clone(), booking);
        self.agent_changed(agent);
    }

    /// The caller must then call `rebook_volumes`, unless the agent is being removed.
    pub(super) fn detach_volume(&mut self, agent: AgentKey, id: &VolumeId) {
        let Some(mut booking) = self.agents.rows[agent].volumes.remove(id) else { return };
        self.unbook_volume(agent, &mut booking);
        self.accounts.count_volume(booking.role, false);
        self.accounts.close(booking.role);
    }

    /// Gives disk that has come free to the volumes and tasks that have less than they need.
    pub(super) fn rebook_volumes(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let is_short = |it: &VolumeBooking| it.booked.amounts().disk_bytes() < it.size;
        if row.counted && (row.overbooked || row.volumes.values().any(is_short)) {
            self.rebook_agent(agent);
        }
        self.agent_freed(agent);
    }

    pub(in crate::state) fn book_volumes(&mut self, agent: AgentKey, booked: bool) {
        let mut volumes = std::mem::take(&mut self.agents.rows[agent].volumes);
        for booking in volumes.values_mut() {
            if booked {
                self.book_volume(agent, booking)
            } else {
                self.unbook_volume(agent, booking)
            }
        }
        self.agents.rows[agent].volumes = volumes;
    }

    fn book_volume(&mut self, agent: AgentKey, booking: &mut VolumeBooking) {
        let row = &mut self.agents.rows[agent];
        booking.booked = row.free.pick_up_to(&disk(booking.size));
        let amounts = booking.booked.amounts();
        row.free -= &booking.booked;
        row.used += amounts;
        self.totals.free -= amounts;
        self.totals.used += amounts;
        self.accounts.post(booking.role, |account| {
            account.used += amounts;
            account.held += amounts;
        });
        self.record(StateChange::Account(booking.role));
    }

    fn unbook_volume(&mut self, agent: AgentKey, booking: &mut VolumeBooking) {
        let booked = std::mem::take(&mut booking.booked);
        let amounts = booked.amounts();
        let row = &mut self.agents.rows[agent];
        row.free += &booked;
        row.used -= amounts;
        self.totals.free += amounts;
        self.totals.used -= amounts;
        self.accounts.post(booking.role, |account| {
            account.used -= amounts;
            account.held -= amounts;
        });
        self.record(StateChange::Account(booking.role));
        self.quota_freed(booking.role);
    }

    /// The agent is gone for good. Its volumes keep their records, except those that are removed.
    pub(in crate::state) fn abandon_volumes(&mut self, agent: AgentKey) {
        for id in self.agents.rows[agent].volumes.keys().cloned().collect::<Vec<_>>() {
            if self.volumes.rows[&id].record.is_removed {
                self.delete_volume(&id);
            } else {
                self.detach_volume(agent, &id);
            }
        }
    }
}
