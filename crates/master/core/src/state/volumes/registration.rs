//! Compares the volumes that a registering agent has with the master's records.
//!
//! | The master's record | The agent has it | What happens |
//! |---|---|---|
//! | on this agent | yes | The agent's copy is brought up to date. |
//! | on this agent | no | It is listed as missing. The agent fails its tasks. |
//! | removed | either | The agent is told again to delete it. |
//! | on an agent that is gone | yes | It moves here: an operator has moved the directory. |
//! | on another agent | yes | This copy is ignored. |
//! | none, and it is older than a restore | yes | It is adopted, however late. |
//! | none | yes | It is ignored. Only a removal deletes data. |

use std::collections::BTreeMap;

use allot_model::{HeldVolume, TaskId, Volume, VolumeId, VolumePlacement, limits};

use super::{VolumeKey, key_of};
use crate::state::State;
use crate::table::AgentKey;

/// The volume under a name that no other has, for when two claim one name.
fn set_aside(volume: &Volume) -> Volume {
    let suffix = format!(".found-{}", volume.id);
    let name = format!("{:.1$}{suffix}", volume.name.as_str(), limits::NAME_BYTES - suffix.len());
    let name = name.parse().unwrap_or_else(|_| volume.name.clone());
    Volume { name, group: None, ..volume.clone() }
}

impl State {
    /// The agent must have no offers, and the caller then calls `count_agent`. Returns the volumes
    /// that each of the agent's tasks may write.
    pub fn compare_volumes(
        &mut self,
        agent: AgentKey,
        held: Vec<HeldVolume>,
    ) -> BTreeMap<TaskId, Vec<(VolumeKey, bool)>> {
        let mut held: BTreeMap<_, _> =
            held.into_iter().map(|it| (it.volume.id.clone(), it)).collect();
        let mut has_changed = false;
        for HeldVolume { volume, .. } in held.values() {
            has_changed |= self.take_in_volume(agent, volume);
        }
        let mut written = BTreeMap::<_, Vec<_>>::new();
        for id in self.agents.rows[agent].volumes.keys().cloned().collect::<Vec<_>>() {
            let found = held.remove(&id);
            if found.is_some() && !self.volumes.rows[&id].record.is_made {
                self.put_volume(Volume { is_made: true, ..self.volumes.rows[&id].record.clone() });
            }
            let Some(row) = self.volumes.rows.get_mut(&id) else { continue };
            row.is_missing = row.record.is_made && found.is_none();
            let is_outdated = found.as_ref().is_some_and(|it| it.volume != row.record);
            for task in found.into_iter().flat_map(|it| it.writers) {
                let key = (!row.record.is_removed).then(|| key_of(&row.record));
                written.entry(task).or_default().extend(key.map(|key| (key, true)));
            }
            if row.record.is_removed || is_outdated {
                self.send_volume(&id);
            }
        }
        if has_changed {
            self.review_all_volume_demands();
        }
        self.review_awaited_volumes();
        written
    }

    fn is_older_than_restore(&self, id: &VolumeId) -> bool {
        self.restore.zip(id.epoch()).is_some_and(|(restore, epoch)| epoch < restore.epoch)
    }

    /// Takes what the agent knows of a volume and the master does not. Returns whether there is any.
    fn take_in_volume(&mut self, agent: AgentKey, held: &Volume) -> bool {
        let host = self.agents.rows[agent].info.clone();
        let here = |volume: &Volume| {
            let move_here = |it: VolumePlacement| VolumePlacement {
                agent: host.id.clone(),
                hostname: host.hostname.clone(),
                ..it
            };
            let placement = Some(volume.placement.clone().map(move_here)?);
            Some(Volume { placement, is_made: true, is_removed: false, ..volume.clone() })
        };
        let record = match self.volumes.rows.get(&held.id).map(|it| &it.record) {
            // It has grown since the backup. Shrinking it again could make it overfull.
            Some(known) if self.agent_of(known) == Some(agent) => {
                let has_grown = self.is_adopting() && known.size < held.size;
                has_grown.then(|| Volume { size: held.size, ..known.clone() })
            }
            Some(known) if self.agent_of(known).is_none() => here(known),
            None if self.is_older_than_restore(&held.id) => {
                here(held).and_then(|found| self.name_adopted_volume(found))
            }
            Some(_) | None => None,
        };
        let Some(record) = record else { return false };
        // Volumes are booked before tasks, in case the agent has too little disk for both.
        self.uncount_agent(agent);
        if !self.agents.rows[agent].volumes.contains_key(&record.id) {
            self.log_volume(&record, "found", "is found on");
        }
        self.put_volume(record);
        true
    }

    /// Only one volume has a name at a time. So of two from before the restore, the later has the
    /// name. A volume from after the restore keeps its name, and never gets another's data.
    fn name_adopted_volume(&mut self, found: Volume) -> Option<Volume> {
        let Some(holder) = self.volumes.named(&found.owner, &found.name).cloned() else {
            return Some(found);
        };
        let is_free = |it: &Volume| self.volumes.named(&it.owner, &it.name).is_none();
        if !self.is_older_than_restore(&holder.id) || found.created_at < holder.created_at {
            return Some(set_aside(&found)).filter(is_free);
        }
        if holder.placement.is_none() {
            self.delete_volume(&holder.id);
        } else {
            let renamed = Some(set_aside(&holder)).filter(is_free)?;
            self.put_volume(renamed);
            self.send_volume(&holder.id);
        }
        Some(found)
    }
}
