//! The rules about volumes that hold after every input. `state::invariants` sums their disk.

use std::collections::BTreeMap;

use allot_model::TaskId;

use super::{Users, VolumeKey};
use crate::state::{State, Violation};
use crate::table::AgentKey;

fn ensure(holds: bool, what: impl FnOnce() -> String) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(what())) }
}

impl State {
    pub(in crate::state) fn check_volumes(&self) -> Result<(), Violation> {
        let mut attached = 0;
        for (id, row) in &self.volumes.rows {
            let volume = &row.record;
            let is_named = self.volumes.named(&volume.owner, &volume.name) == Some(volume);
            ensure(is_named != volume.is_removed, || format!("{id}: its name is wrong"))?;
            let Some(agent) = self.agent_of(volume) else {
                let is_on_gone = volume.placement.as_ref().is_none_or(|it| self.is_gone(&it.agent));
                ensure(is_on_gone && !volume.is_removed, || format!("{id}: it has no agent"))?;
                continue;
            };
            let booking = self.agents.rows[agent].volumes.get(id);
            let is_booked = booking.is_some_and(|it| it.size == volume.size);
            ensure(is_booked, || format!("{id}: it is not booked"))?;
            attached += 1;
            // A backup may list a writer that has ended since, and so does not count.
            let is_sure = |(on, task): &&(AgentKey, TaskId)| {
                let task = self.tasks.get(task).filter(|it| it.agent == Some(*on));
                task.is_some_and(|it| *on == agent && !self.predates_restore(&it.record))
            };
            let writers = self.volumes.users_of(volume).into_iter().flat_map(|it| &it.writers);
            let writers: Vec<_> = writers.filter(is_sure).collect();
            ensure(volume.shared || writers.len() <= 1, || format!("{id}: {writers:?} write it"))?;
        }
        let on_agents: usize = self.agents.iter().map(|(_, it)| it.volumes.len()).sum();
        let on_roles: usize = self.accounts.iter().map(|(_, it)| it.volumes).sum();
        ensure([on_agents, on_roles] == [attached; 2], || "a booking outlived its volume".into())?;
        self.check_volume_users()
    }

    fn check_volume_users(&self) -> Result<(), Violation> {
        let mut users = BTreeMap::<VolumeKey, Users>::new();
        let mut groups = BTreeMap::<VolumeKey, Users>::new();
        for (key, agent) in self.agents.iter() {
            for (task, allocation) in agent.allocations.iter() {
                for (volume, writes) in &allocation.volumes {
                    let users = users.entry(volume.clone()).or_default();
                    let tasks = if *writes { &mut users.writers } else { &mut users.readers };
                    tasks.insert((key, task.clone()));
                }
            }
        }
        for (key, demand) in self.demands.iter() {
            let Some(needs) = &demand.volumes else { continue };
            let is_current = needs.availability == self.availability_for(needs, &demand.spec);
            ensure(is_current, || format!("{}: its volumes have changed", demand.spec.key))?;
            let count = |users: &mut Users, writes: bool| {
                users.demands.insert(key);
                users.slots += demand.offered;
                users.writing_slots += if writes { demand.offered } else { 0 };
            };
            for volume in &demand.spec.volumes {
                let name = (needs.owner.clone(), volume.name.clone());
                count(users.entry(name).or_default(), !volume.read_only);
            }
            if let Some((group, _)) = &needs.counted {
                count(groups.entry(group.clone()).or_default(), false);
            }
        }
        let is_right = users == self.volumes.users && groups == self.volumes.groups;
        ensure(is_right, || "the users of a volume have drifted".into())
    }
}
